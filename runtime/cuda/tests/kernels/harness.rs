//! Opens an engine on the simulator, and compares its results with the CPU's.

use std::fmt;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Once;

use einfuse_cuda::{Assembled, Engine, Executable, Options};
use einfuse_cuda_kernels::{Alternative, Libraries, Tuning, candidates, select};
use einfuse_plan::{DType, Hardware, Math, Plan, Sizes, Target, Tensor};
use einfuse_simulator::control;

use crate::sketch::{Sketch, random};

/// Poses as an A100, with `multiprocessors` of them. With 1, small problems take the large tiles.
/// Every step runs on our own kernels.
pub fn options(multiprocessors: u32) -> Options {
    static ENVIRONMENT: Once = Once::new();
    // SAFETY: every test that reads the environment waits here first.
    ENVIRONMENT.call_once(|| unsafe {
        std::env::set_var("EINFUSE_LIBCUDA", control::library_path());
        std::env::set_var("EINFUSE_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"));
    });
    control::set("ARCH", "sm_80");
    control::set("STRICT", "1");
    Options { multiprocessors: Some(multiprocessors), cudnn: false, cublaslt: false, ..Options::default() }
}

pub fn open(options: Options) -> Result<Engine, einfuse_cuda::Error> {
    Engine::new(options, einfuse_cpu::evaluate)
}

pub fn engine(multiprocessors: u32) -> Engine {
    engine_as("sm_80", multiprocessors)
}

pub fn engine_as(arch: &str, multiprocessors: u32) -> Engine {
    let options = options(multiprocessors);
    control::set("ARCH", arch);
    open(options).unwrap_or_else(|error| panic!("{error}"))
}

/// The launch that stands for a step at given sizes, and why it was chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Implementation {
    /// A kernel or a library, such as `flash_attention`.
    pub name: &'static str,
    pub reason: String,
}

impl fmt::Display for Implementation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.reason)
    }
}

pub trait Implementations {
    fn implementations(&self, sizes: &Sizes) -> Result<Vec<Implementation>, einfuse_cuda::Error>;
}

impl Implementations for Executable {
    /// A step that launches nothing has the name `none`.
    fn implementations(&self, sizes: &Sizes) -> Result<Vec<Implementation>, einfuse_cuda::Error> {
        let of_step = |alternatives: &Vec<Alternative>| match alternatives[0].main() {
            Some(launch) => Implementation { name: launch.name(), reason: launch.reason.clone() },
            None => Implementation { name: "none", reason: String::new() },
        };
        Ok(self.schedule(sizes)?.steps.iter().map(of_step).collect())
    }
}

fn no_libraries() -> Libraries {
    Options { cudnn: false, cublaslt: false, ..Options::default() }.libraries()
}

/// For each step, every kernel of ours that it may launch on a typical GPU.
pub fn assemble_steps(plan: &Plan, capability: u32) -> Result<Vec<Vec<Assembled>>, einfuse_cuda::Error> {
    let steps =
        candidates(plan, &Hardware::typical(Target::Cuda(capability)), &no_libraries(), &Tuning::default())?;
    steps
        .iter()
        .map(|step| einfuse_cuda::assemble(&Vec::from_iter(step.kernels().cloned()), capability))
        .collect()
}

pub fn assemble_plan(plan: &Plan, capability: u32) -> Result<Vec<Assembled>, einfuse_cuda::Error> {
    assemble_steps(plan, capability).map(|steps| steps.concat())
}

/// Needs `nvdisasm`, in `EINFUSE_CUDA_LIBS` or on the path.
pub fn disassemble(kernel: &Assembled) -> String {
    let beside = std::env::var_os("EINFUSE_CUDA_LIBS").map(|folder| PathBuf::from(folder).join("nvdisasm"));
    let tool = beside.filter(|tool| tool.exists()).unwrap_or("nvdisasm".into());
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&kernel.cubin).unwrap();
    let output = Command::new(tool).arg("--print-code").arg(file.path()).output();
    let output = output.expect("nvdisasm is missing: see docs/hopper.md");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn inputs(sketch: &Sketch, sizes: &Sizes) -> Vec<Tensor> {
    let plan = sketch.plan();
    let input = |id: usize| {
        let given = sketch.given.iter().find(|given| given.0 == id).map(|given| given.1.clone());
        given.unwrap_or_else(|| random(plan.buffers[id].dtype, plan.buffers[id].len.eval(sizes) as usize, id))
    };
    plan.inputs.iter().map(|port| input(port.buffer)).collect()
}

/// Gives `run` the bytes of the inputs and room for the outputs.
pub fn call<E>(
    plan: &Plan,
    sizes: &Sizes,
    inputs: &[Tensor],
    run: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) -> Result<(), E>,
) -> Result<Vec<Tensor>, E> {
    let buffers = || plan.outputs.iter().map(|port| &plan.buffers[port.buffer]);
    let mut outputs: Vec<_> = buffers().map(|buffer| vec![0xab; buffer.bytes(sizes)]).collect();
    let inputs: Vec<_> = inputs.iter().map(|tensor| &tensor.bytes()[..]).collect();
    run(&inputs, &mut outputs.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>())?;
    let tensor = |dtype: DType, bytes: Vec<u8>| {
        Tensor::from_bytes(dtype, vec![bytes.len() / dtype.size()], bytes.into())
    };
    Ok(buffers().zip(outputs).map(|(buffer, bytes)| tensor(buffer.dtype, bytes).unwrap()).collect())
}

pub fn run(
    executable: &Executable,
    sizes: &Sizes,
    inputs: &[Tensor],
) -> Result<Vec<Tensor>, einfuse_cuda::Error> {
    call(executable.plan(), sizes, inputs, |inputs, outputs| executable.run(sizes, inputs, outputs))
}

pub fn on_cpu(sketch: &Sketch, sizes: &Sizes) -> Vec<Tensor> {
    let executable = einfuse_cpu::Engine::new(1).load(sketch.plan()).unwrap();
    call(&sketch.plan(), sizes, &inputs(sketch, sizes), |inputs, outputs| {
        executable.run(sizes, inputs, outputs)
    })
    .unwrap()
}

/// Integers, infinities and NaNs must match exactly. Other floats may be off by `tolerance` of 1 + their size, and
/// by the last place of their type.
pub fn assert_close(actual: &[Tensor], expected: &[Tensor], tolerance: f64, case: &str) {
    assert_eq!(actual.len(), expected.len());
    for (output, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_eq!((actual.dtype(), actual.len()), (expected.dtype(), expected.len()), "{case}");
        let last_place = match expected.dtype() {
            DType::F16 => 1e-3,
            DType::Bf16 => 8e-3,
            DType::F32 => 2e-7,
            _ => 0.0,
        };
        for (position, (got, wanted)) in actual.scalars().zip(expected.scalars()).enumerate() {
            let (a, b) = (got.to_f64(), wanted.to_f64());
            let close = (a - b).abs() <= tolerance + (tolerance + last_place) * b.abs() && b.is_finite();
            let agrees =
                got == wanted || (expected.dtype().is_float() && (close || (a.is_nan() && b.is_nan())));
            assert!(agrees, "{case}: output {output} has {got} at {position}, not {wanted}");
        }
    }
}

/// Checks a sketch against the CPU, and its launches against its schedule. Gives what ran its last step.
pub fn check(sketch: &Sketch, multiprocessors: u32, tolerance: f64, case: &str) -> String {
    check_on("sm_80", sketch, multiprocessors, tolerance, case)
}

pub fn check_on(arch: &str, sketch: &Sketch, multiprocessors: u32, tolerance: f64, case: &str) -> String {
    let fail = |error| -> ! { panic!("{case}: {error}") };
    let (engine, before) = (engine_as(arch, multiprocessors), control::count("launches"));
    let executable = engine.load(sketch.plan()).unwrap_or_else(|error| fail(error));
    let ran = executable.implementations(&sketch.sizes).unwrap().pop().unwrap().to_string();
    let actual =
        run(&executable, &sketch.sizes, &inputs(sketch, &sketch.sizes)).unwrap_or_else(|error| fail(error));
    let schedule =
        select(&sketch.plan(), engine.hardware(), &no_libraries(), &sketch.sizes, &Tuning::default());
    let listed = schedule.unwrap().summary().concat();
    assert_eq!(listed.len() as u64, control::count("launches") - before, "{case}: {listed:#?}");
    assert_close(&actual, &on_cpu(sketch, &sketch.sizes), tolerance, &format!("{case} ({ran})"));
    ran
}

/// For a sum of about a hundred products of values below 1, each rounded to `math`.
pub fn tolerance(math: Math) -> f64 {
    match math {
        Math::F16 | Math::Tf32 => 6e-3,
        Math::Bf16 => 5e-2,
        Math::F32 => 1e-5,
        Math::F64 | Math::I64 | Math::I8 => 1e-13,
    }
}
