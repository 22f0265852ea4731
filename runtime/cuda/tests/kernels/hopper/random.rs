//! Seeded random steps, forced onto Hopper's kernels at sizes that the untuned choice would leave to others.

use einfuse_cuda_kernels::tuning::{Choice, Tuned, spans};
use einfuse_cuda_kernels::{Tuning, tilings};
use einfuse_plan::*;

use super::gradient::{constant_slope, gradient};
use super::{compare, engine};
use crate::attention::{band, bias};
use crate::harness::{on_cpu, tolerance};
use crate::matmul::product;
use crate::random::{Dice, seeds};
use crate::sketch::Sketch;

/// Gives each step one of its tilings, if it has any. Says whether the last had.
fn check_forced(dice: &mut Dice, sketch: &Sketch, tolerance: f64, case: &str) -> bool {
    let (engine, plan) = (engine(dice.pick(&[1, 3, 132])), sketch.plan());
    let mut choose = |step| {
        let all = tilings(&plan, step, engine.hardware());
        all.get(dice.below(all.len().max(1))).copied()
    };
    let tuned = spans(&plan).map(|span| {
        (span.start, Tuned::Always(Choice::Hopper(plan.steps[span].iter().map(&mut choose).collect())))
    });
    let executable = engine.load_with(plan.clone(), &Tuning(tuned.collect()));
    let executable = executable.unwrap_or_else(|error| panic!("{case}: {error}"));
    compare(&executable, sketch, &on_cpu(sketch, &sketch.sizes), tolerance, case).contains("wgmma")
}

#[test]
#[ignore = "needs NVRTC"]
fn random_products() {
    let on_hopper = seeds().filter(|&seed| {
        let mut dice = Dice(seed);
        let [n, k] = [0; 2].map(|_| dice.pick(&[16, 23, 40, 130, 264]));
        let (axes, math) =
            (format!("{}n={n} k={k}", dice.axes("m", "byoc")), dice.pick(&[Math::F16, Math::Bf16]));
        let mut s = Sketch::new(&axes);
        let operands = ["bmykc", "bkcno"].map(|axes| dice.operand(&mut s, math, axes));
        product(&mut s, math, operands, &dice.shuffle("bmyno"), Form::Plain);
        check_forced(&mut dice, &s, 6.0 * tolerance(math), &format!("seed {seed}: {math:?} {axes}"))
    });
    assert!(on_hopper.count() > 0);
}

#[test]
#[ignore = "needs NVRTC"]
fn random_attention_with_its_gradient() {
    let on_hopper = seeds().filter(|&seed| {
        let mut dice = Dice(seed);
        let [d, e] = [0; 2].map(|_| dice.pick(&[7, 16, 40, 72]));
        let (axes, math) = (format!("{}d={d} e={e}", dice.axes("ij", "bgl")), Math::F16);
        let s = gradient(&axes, math, "qkv", |s, kernel| {
            let [q, k, v] = ["bgid", "bjld", "bjle"].map(|axes| dice.operand(s, math, axes));
            (kernel.q, kernel.k, kernel.v) = (q, k, Some(v));
            kernel.cleared = ClearedRows::Nan;
            if kernel.keys.len() == 1 && !kernel.queries.is_empty() {
                let ends = (dice.pick(&[None, Some(-9), Some(70)]), dice.pick(&[None, Some(0), Some(75)]));
                band(s, kernel, ends.0, ends.1);
            }
            if dice.below(2) == 0 {
                bias(s, kernel, |i, j| if (i + j) % 3 == 0 { f32::MIN.into() } else { (j % 5) as f64 });
            }
            constant_slope()
        });
        check_forced(&mut dice, &s, 12.0 * tolerance(math), &format!("seed {seed}: {axes}"))
    });
    assert!(on_hopper.count() > 0);
}
