//! The `sm_90a` kernels, on the simulator posing as an H100.

mod assembly;
mod attention;
mod gradient;
mod machine_code;
mod matmul;
mod random;

pub use assembly::faults_in;
use einfuse_cuda::{Engine, Executable};
use einfuse_cuda_kernels::tuning::{Choice, spans};
use einfuse_cuda_kernels::{Tuning, tilings};
use einfuse_plan::Tensor;
use einfuse_simulator::control::count;

use crate::harness::{Implementations, assert_close, engine_as, inputs, on_cpu, run};
use crate::sketch::Sketch;

fn engine(multiprocessors: u32) -> Engine {
    engine_as("sm_90", multiprocessors)
}

/// Gives what ran the last step.
fn compare(
    executable: &Executable,
    sketch: &Sketch,
    expected: &[Tensor],
    tolerance: f64,
    case: &str,
) -> String {
    let ran = executable.implementations(&sketch.sizes).unwrap().pop().unwrap().to_string();
    let before = count("wgmma");
    let actual = run(executable, &sketch.sizes, &inputs(sketch, &sketch.sizes));
    let case = format!("{case} ({ran})");
    assert_close(&actual.unwrap_or_else(|error| panic!("{case}: {error}")), expected, tolerance, &case);
    assert!(count("wgmma") > before || !ran.contains("wgmma"), "{case}");
    ran
}

/// Checks the untuned choice against the CPU, and gives what ran the last step.
fn check_any(sketch: &Sketch, multiprocessors: u32, tolerance: f64, case: &str) -> String {
    let executable =
        engine(multiprocessors).load(sketch.plan()).unwrap_or_else(|error| panic!("{case}: {error}"));
    compare(&executable, sketch, &on_cpu(sketch, &sketch.sizes), tolerance, case)
}

/// The same, where that must be one of Hopper's kernels.
fn check(sketch: &Sketch, multiprocessors: u32, tolerance: f64, case: &str) -> String {
    let ran = check_any(sketch, multiprocessors, tolerance, case);
    assert!(ran.contains("wgmma"), "{case}: {ran}");
    ran
}

/// Checks every tiling of the last step, on so few multiprocessors that a block takes several tiles.
fn check_tilings(sketch: &Sketch, tolerance: f64, case: &str) {
    let (engine, plan, expected) = (engine(2), sketch.plan(), on_cpu(sketch, &sketch.sizes));
    let span = spans(&plan).last().unwrap();
    let mut all: Vec<_> =
        plan.steps[span.clone()].iter().map(|step| tilings(&plan, step, engine.hardware())).collect();
    let last = all.pop().unwrap();
    assert!(last.len() > 1, "{case}: {last:?}");
    for tiling in last {
        let choice = all.iter().map(|earlier| earlier.first().copied()).chain([Some(tiling)]).collect();
        let executable = engine.load_with(plan.clone(), &Tuning::always(span.start, Choice::Hopper(choice)));
        let executable = executable.unwrap_or_else(|error| panic!("{case}, {tiling}: {error}"));
        let ran = compare(&executable, sketch, &expected, tolerance, case);
        assert!(ran.contains(&tiling.to_string()), "{case}: {ran}");
    }
}
