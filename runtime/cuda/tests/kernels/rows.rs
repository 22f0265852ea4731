//! Row kernels with totals, and long rows.

use einfuse_plan::*;
use einfuse_simulator::control::count;

use crate::harness::check;
use crate::loops::norm_and_softmax;
use crate::sketch::{Sketch, apply, reduce};

/// The shape of a norm's gradient: a store that needs a row's sums, and the totals of a gain and a bias. Without `folds`
/// it is the pointwise work before a bias's gradient.
pub fn norm_gradient(axes: &str, dtype: DType, layout: &str, folds: bool) -> Sketch {
    let (mut s, mut p) = (Sketch::new(axes), Program::default());
    let [x, dy, gain] = [layout, layout, "c"].map(|layout| s.input(dtype, layout));
    let [mut x, dy, gain] = [x, dy, gain].map(|operand| s.load(&mut p, &operand));
    let mut dx = apply(&mut p, Func::Mul, &[dy, gain]);
    if folds {
        let max = reduce(&mut p, Reduction::Max, x);
        x = apply(&mut p, Func::Sub, &[x, max]);
        let term = apply(&mut p, Func::Mul, &[dx, x]);
        let least = reduce(&mut p, Reduction::Min, term);
        let along = apply(&mut p, Func::Mul, &[x, least]);
        dx = apply(&mut p, Func::Sub, &[dx, along]);
    }
    s.emit(&mut p, dx, dtype, layout);
    for value in [apply(&mut p, Func::Mul, &[dy, x]), dy] {
        let to = s.output(DType::F32, "c");
        p.totals.push(Store::new(value, to.buffer, to.index));
    }
    s.run_loop("r", "c", p);
    s
}

#[test]
#[ignore = "needs NVRTC"]
fn a_loop_sums_its_columns() {
    for (axes, dtype, layout, folds, expected) in [
        ("r=?37 c=768", DType::Bf16, "rc", true, "teams of 64, runs of 8 along the columns, held"),
        ("r=301 c=10", DType::F32, "cr", true, "held"),
        ("r=75 c=?45", DType::F32, "rc", true, "teams of 32, runs of 1"),
        ("r=?2 c=8193", DType::F32, "rc", true, "pass 3 of 3"),
        ("r=?2100 c=16", DType::Bf16, "rc", false, "along the rows; split"),
        ("r=70 c=5", DType::F32, "cr", false, "along the columns"),
    ] {
        let ran = check(&norm_gradient(axes, dtype, layout, folds), 3, 1e-4, axes);
        assert!(ran.contains(expected), "{axes}: {ran}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn blocks_share_long_rows_that_take_several_passes() {
    for (axes, layout) in [("r=2 c=33001", "rc"), ("r=12 c=?2100", "cr")] {
        let ran = check(&norm_and_softmax(axes, DType::F32, layout), 108, 1e-5, axes);
        assert!(ran.contains("split") && ran.ends_with("pass 3 of 3"), "{axes}: {ran}");
    }
}

/// The log-sum-exp of each row, and then the softmax from it, as the two directions of a cross-entropy have them.
pub fn cross_entropy(axes: &str) -> Sketch {
    let (mut s, mut forward, mut backward) = (Sketch::new(axes), Program::default(), Program::default());
    let (logits, statistic) = (s.input(DType::Bf16, "rc"), s.output(DType::F32, "r"));
    let x = s.load(&mut forward, &logits);
    let max = reduce(&mut forward, Reduction::Max, x);
    let sum = forward.push(DType::F32, Op::SumExp { x, max });
    let log = apply(&mut forward, Func::Log, &[sum]);
    let total = apply(&mut forward, Func::Add, &[max, log]);
    forward.stores.push(Store::new(total, statistic.buffer, statistic.index.clone()));
    s.run_loop("r", "c", forward);

    let [x, total] = [&logits, &statistic].map(|operand| s.load(&mut backward, operand));
    let shifted = apply(&mut backward, Func::Sub, &[x, total]);
    let share = apply(&mut backward, Func::Exp, &[shifted]);
    s.emit(&mut backward, share, DType::Bf16, "rc");
    s.run_loop("rc", "", backward);
    s
}

#[test]
#[ignore = "needs NVRTC"]
fn rows_of_an_odd_length_are_read_once_and_in_wide_pieces() {
    let counters = || ["global_bytes_read", "instructions"].map(count);
    let before = counters();
    let ran = check(&cross_entropy("r=8 c=8191"), 2, 1e-6, "odd");
    let [read, instructions] = [0, 1].map(|n| (counters()[n] - before[n]) as f64 / (2.0 * 8.0 * 8191.0));
    assert!(ran.starts_with("pointwise") && ran.contains("skewed runs of 8"), "{ran}");
    // A warp's access that starts inside a sector touches 17 for 16.
    assert!(
        read < 2.3 && 32.0 * instructions < 25.0,
        "{read} bytes and {instructions} instructions an element"
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn pointwise_work_on_a_few_odd_rows_is_shared_among_blocks() {
    let ran = check(&cross_entropy("r=2 c=8191"), 108, 1e-6, "few");
    assert!(ran.starts_with("pointwise") && ran.contains("split 4 ways"), "{ran}");
}
