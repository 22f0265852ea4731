//! Steps through cuDNN. The simulator evaluates the graphs, and the real library says whether it takes them.

mod attention;
mod deviceless;
mod layers;
mod resnet;
mod simulated;

use einfuse_compiler::{Compiled, Options, compile_with};
use einfuse_cuda::{Engine, Executable};
use einfuse_ir::{Builder, Result};
use einfuse_plan::{Math, Sizes, Target};
use einfuse_simulator::control;
use einfuse_testkit::request;

use crate::harness::{Implementation, Implementations};

/// An engine whose cuDNN offers `engines`, as `EINFUSE_SIMULATOR_CUDNN` names them.
fn engine(engines: &str) -> Engine {
    let options = einfuse_cuda::Options { cudnn: true, ..crate::harness::options(4) };
    control::set("CUDNN", engines);
    crate::harness::open(options).unwrap_or_else(|error| panic!("{error}"))
}

fn sizes(length: i64) -> Sizes {
    request(length).sizes
}

fn compile(precision: Option<Math>, emit: impl Fn(&mut Builder) -> Result<()>) -> Compiled {
    compile_with(&request(3), &Options { precision, ..Options::new(Target::Cuda(80)) }, emit).unwrap()
}

/// What runs each convolution.
fn choices(executable: &Executable, sizes: &Sizes) -> Vec<Implementation> {
    let all = executable.implementations(sizes).unwrap().into_iter().zip(&executable.plan().steps);
    all.filter(|(_, step)| step.kind() == "conv").map(|(implementation, _)| implementation).collect()
}

/// A reason without what differs from one cuDNN to another: the engine's number, and its words for a refusal.
fn route_of(reason: &str) -> &str {
    let route = reason.split_once(", ").map_or(reason, |(_, rest)| rest);
    route.split_once("; it declined").map_or(route, |(route, _)| route)
}
