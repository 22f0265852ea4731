//! Products through cuBLASLt. The simulator computes them from the descriptors and pointers alone.

use einfuse_cuda::{Engine, Options};
use einfuse_plan::*;
use einfuse_simulator::control::{count, set};

use crate::harness::{
    Implementation, Implementations, assert_close, inputs, on_cpu, options, run, tolerance,
};
use crate::sketch::{Sketch, apply, with_constant};

/// Just large enough to be offered, on one multiprocessor.
const LARGE: &str = "m=136 n=248 k=256";
const ROW_MAJOR: [&str; 3] = ["mk", "kn", "mn"];

type Epilogue = fn(&mut Sketch, &mut Program, Reg, DType) -> Reg;

/// An input times a weight. `finish` is given the sum and the result's type.
pub fn product(axes: &str, math: Math, [a, b, result]: [&str; 3], finish: Epilogue) -> Sketch {
    let (mut s, mut epilogue, dtype) = (Sketch::new(axes), Program::default(), math.storage());
    let (a, b) = (s.input(dtype, a), s.weight(dtype, b));
    let sum = epilogue.push(DType::F32, Op::Product);
    let value = finish(&mut s, &mut epilogue, sum, dtype);
    s.emit(&mut epilogue, value, dtype, result);
    let ([batch, rows, columns, depth], form) = (["", "m", "n", "k"].map(|role| s.axes(role)), Form::Plain);
    let kernel =
        Matmul { batch, rows, columns, depth, a, b, paired: None, groups: None, math, epilogue, form };
    s.step(Kernel::Matmul(Box::new(kernel)));
    s
}

fn bare(_: &mut Sketch, _: &mut Program, sum: Reg, _: DType) -> Reg {
    sum
}

fn plus(s: &mut Sketch, program: &mut Program, x: Reg, term: Operand, scale: f64) -> Reg {
    let term = s.load(program, &term);
    let term = with_constant(program, Func::Mul, term, scale);
    apply(program, Func::Add, &[x, term])
}

pub fn biased(s: &mut Sketch, program: &mut Program, sum: Reg, dtype: DType) -> Reg {
    let bias = s.weight(dtype, "n");
    plus(s, program, sum, bias, 1.0)
}

fn blended(s: &mut Sketch, program: &mut Program, sum: Reg, dtype: DType) -> Reg {
    let (scaled, residual) = (with_constant(program, Func::Mul, sum, 0.5), s.input(dtype, "mn"));
    let sum = plus(s, program, scaled, residual, -2.0);
    biased(s, program, sum, dtype)
}

fn tanh_gelu(s: &mut Sketch, program: &mut Program, sum: Reg, dtype: DType) -> Reg {
    let x = biased(s, program, sum, dtype);
    apply(program, Func::GeluTanh, &[x])
}

fn erf_gelu(_: &mut Sketch, program: &mut Program, x: Reg, _: DType) -> Reg {
    apply(program, Func::Gelu, &[x])
}

fn engine() -> Engine {
    crate::harness::open(Options { cublaslt: true, ..options(1) }).unwrap()
}

fn implementation(sketch: &Sketch) -> Implementation {
    engine().load(sketch.plan()).unwrap().implementations(&sketch.sizes).unwrap().remove(0)
}

/// Checks a prepared graph against the CPU, and gives the reason.
fn check(sketch: &Sketch, math: Math) -> String {
    let executable = engine().load(sketch.plan()).unwrap();
    executable.prepare(&sketch.sizes).unwrap();
    let before = ["cublaslt", "launches", "graph_launches"].map(count);
    let actual = run(&executable, &sketch.sizes, &inputs(sketch, &sketch.sizes)).unwrap();
    let Implementation { reason, .. } = executable.implementations(&sketch.sizes).unwrap().remove(0);
    assert_eq!(["cublaslt", "launches", "graph_launches"].map(count), before.map(|n| n + 1), "{reason}");
    assert_close(&actual, &on_cpu(sketch, &sketch.sizes), 2.0 * tolerance(math), &reason);
    reason
}

#[test]
#[ignore = "needs NVRTC"]
fn any_type_and_layout_is_described_rightly() {
    for (math, layouts) in [
        (Math::F32, ROW_MAJOR),
        (Math::Tf32, ["km", "kn", "nm"]),
        (Math::F16, ["mk", "nk", "nm"]),
        (Math::Bf16, ["km", "nk", "mn"]),
    ] {
        assert!(check(&product(LARGE, math, layouts, bare), math).ends_with("no epilogue"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn epilogues_that_it_has_run_in_the_same_call() {
    for (epilogue, parts) in [(blended as Epilogue, "residual, bias"), (tanh_gelu, "bias, GELU")] {
        let reason = check(&product(LARGE, Math::F16, ROW_MAJOR, epilogue), Math::F16);
        assert!(reason.ends_with(&format!("; {parts} in the same call")), "{reason}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn epilogues_that_only_resemble_its_own_stay_on_our_kernel() {
    let relu: Epilogue = |_, program, sum, _| with_constant(program, Func::Max, sum, 0.0);
    for (case, math, result, epilogue) in [
        ("erf GELU", Math::F16, "mn", erf_gelu as Epilogue),
        ("GELU in f32", Math::F32, "mn", tanh_gelu),
        ("a ReLU that keeps NaN", Math::F16, "mn", relu),
        ("a bias along the other side", Math::F16, "nm", biased),
    ] {
        assert_eq!(
            implementation(&product(LARGE, math, ["mk", "kn", result], epilogue)).name,
            "gemm",
            "{case}"
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn our_kernel_takes_the_sizes_that_are_small_or_declined() {
    let at = |rows: i64| {
        implementation(&product(&format!("m=?{rows} n=248 k=256"), Math::F16, ["km", "kn", "mn"], bare))
    };
    assert_eq!([at(136).name, at(128).name], ["cublaslt", "gemm"]);
    assert!(at(137).reason.ends_with("not cuBLASLt: a matrix is not aligned to 16 bytes"), "{}", at(137));
    set("CUBLASLT", "none");
    let declined = at(136);
    set("CUBLASLT", "");
    assert!(declined.reason.ends_with("not cuBLASLt: it has no algorithm for the product"), "{declined}");
}
