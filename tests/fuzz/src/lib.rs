//! What the fuzz targets do with their bytes. Each panics on a fault, and says whether it got as far as checking
//! a result. `tests/einfuse/fuzzing.rs` includes this file, and runs each for a moment.

#[path = "../../../compiler/onnx/tests/onnx/author.rs"]
#[allow(dead_code)]
pub mod author;
mod differential;
mod generator;
mod templates;

use std::fs;

use einfuse::{Device, Model, Session, SessionOptions, Tensor, Tensors};
use einfuse_compiler::{Compiled, Options, compile_gradients};
use einfuse_cpu::Engine;
use einfuse_ir::{Graph, Request, Source, reference};
use einfuse_plan::{Math, Sizes, Symbol, Target};

pub use self::differential::differential;
use self::generator::{Generator, Numbers};

/// A model is run only if the reference could hold it in this many bytes.
const SMALL: usize = 1 << 20;
/// A loop may never end, so a run is stopped once it has asked this often whether to go on.
const MOST_POLLS: usize = 2000;

/// Any bytes as a program.
pub fn ein(data: &[u8]) -> bool {
    einfuse_ein::Program::parse("fuzz.ein", data).is_ok_and(|program| exercise(&program, data.len()))
}

/// Bytes that start as exporters' files do are a file. Others write a model with absurd numbers in it.
pub fn onnx(data: &[u8]) -> bool {
    let mut generator = Generator::new(data, Numbers::Absurd);
    let is_file = matches!(data, [8, ..]);
    let bytes = if is_file { data.to_vec() } else { generator.draft().bytes() };
    let Ok(model) = einfuse_onnx::Model::from_bytes(bytes.clone(), None) else { return false };
    let is_checked = exercise(&model, data.len());

    // Only a session runs a program. What memory that takes is known from the same model as one straight graph.
    let sizes = if is_file { sizes_for(&model, data.len()) } else { generator.sizes[0].clone() };
    let fits = match is_file {
        true => einfuse_ir::build(&model, &generator::request(&model, &sizes))
            .is_ok_and(|all| is_small(&all, &sizes)),
        false => generator.is_small,
    };
    let has_run = model.program().is_ok()
        && fits
        && run_for_a_while(&session(bytes), &generator::inputs(&model, &sizes, SMALL)).is_ok();
    is_checked || has_run
}

fn session(onnx: Vec<u8>) -> Session {
    let options = SessionOptions::new().device(Device::Cpu).threads(1);
    Session::with_options(&Model::from_onnx(onnx).unwrap(), &options).unwrap()
}

fn run_for_a_while(session: &Session, inputs: &[(Symbol, einfuse_plan::Tensor)]) -> einfuse::Result<Tensors> {
    let public =
        |x: &einfuse_plan::Tensor| Tensor::from_bytes(x.dtype(), x.shape(), x.bytes().clone()).unwrap();
    let mut polls = 0..MOST_POLLS;
    let run = || session.run(inputs.iter().map(|(name, x)| (name.to_string(), public(x))));
    einfuse::interruptible(move || polls.next().is_none(), run)
}

fn is_small(graph: &Graph, sizes: &Sizes) -> bool {
    let inputs =
        graph.inputs.iter().map(|input| graph[input.node].len.eval(sizes)).fold(0, i64::saturating_add);
    inputs <= SMALL as i64 && reference::peak_bytes(graph, sizes) <= SMALL
}

/// Any bytes as a file of tensors. What is read must be written and read back unchanged.
pub fn tensors(data: &[u8]) -> bool {
    thread_local!(static FOLDER: tempfile::TempDir = tempfile::tempdir().unwrap());
    let [given, copy] = ["given", "copy"].map(|name| FOLDER.with(|folder| folder.path().join(name)));
    fs::write(&given, data).unwrap();
    let single = || Tensor::load(&given).map(|tensor| Tensors::from_iter([("x", tensor)]));
    let Ok(mut tensors) = Tensors::load(&given).or_else(|_| single()) else { return false };
    tensors.remove("__metadata__");
    tensors.save(&copy).unwrap();
    let again = Tensors::load(&copy).unwrap();
    let contents = |tensor: &Tensor| (format!("{tensor:?}"), tensor.bytes().unwrap().into_owned());
    assert!(
        again.len() == tensors.len() && tensors.iter().all(|(name, x)| contents(x) == contents(&again[name]))
    );
    true
}

fn sizes_for(source: &dyn Source, variety: usize) -> Sizes {
    let size = |(position, &(name, own)): (usize, &(Symbol, Option<i64>))| {
        (name, own.filter(|&own| own <= 8).unwrap_or([3, 4, 1, 6, 2, 8, 0][(variety + position) % 7]))
    };
    source.signature().dims.iter().enumerate().map(size).collect()
}

/// Compiles a model in a way that `variety` chooses, prints the plan, and runs it if it is small.
fn exercise(source: &dyn Source, variety: usize) -> bool {
    let (signature, request) =
        (source.signature(), Request { sizes: sizes_for(source, variety), ..Request::default() });
    let options = match variety % 4 {
        0 => Options { precision: Some(Math::F16), ..Options::new(Target::Cuda(90)) },
        _ => Options::new(Target::Cpu),
    };
    let floats = signature.inputs.iter().filter(|input| input.dtype.is_float() && variety.is_multiple_of(5));
    let wrt: Vec<Symbol> = floats.map(|input| input.name).collect();
    let Ok(compiled) = compile_gradients(source, &request, &options, &wrt) else { return false };

    let (Compiled { plan, graph, report, .. }, sizes) = (&compiled, &request.sizes);
    assert!(plan.admits(sizes), "{}", plan.to_text(sizes));
    std::hint::black_box((
        plan.to_text(sizes),
        plan.to_json(sizes, &[]),
        report.to_text(sizes),
        report.to_json(sizes),
    ));
    options.target == Target::Cpu && is_small(graph, sizes) && run(&compiled, sizes)
}

/// An arbitrary model may be ill conditioned, so the values are not compared.
fn run(Compiled { plan, graph, .. }: &Compiled, sizes: &Sizes) -> bool {
    let inputs = einfuse_testkit::random_inputs(graph, sizes, 0);
    let given: Vec<&[u8]> = inputs.iter().map(|(_, tensor)| &tensor.bytes()[..]).collect();
    let mut outputs: Vec<Vec<u8>> =
        plan.outputs.iter().map(|port| vec![0; plan.buffers[port.buffer].bytes(sizes)]).collect();
    let mut places: Vec<&mut [u8]> = outputs.iter_mut().map(Vec::as_mut_slice).collect();
    match Engine::new(1).load(plan.clone()).and_then(|loaded| loaded.run(sizes, &given, &mut places)) {
        Ok(()) => reference::run(graph, sizes, &inputs).is_ok(),
        Err(einfuse_cpu::Error::Lookup { .. }) => false,
        Err(error) => panic!("{error}\n{}", plan.to_text(sizes)),
    }
}
