//! Attention's gradient.

use std::cell::Cell;

use einfuse_plan::*;

use super::attention::{alibi, dropout, soft_cap};
use super::{check, check_tilings};
use crate::attention::{band, bias, extreme_rows};
use crate::gradients::gradients;
use crate::harness::tolerance;
use crate::sketch::Sketch;

/// The slope of the score that `attention` makes.
pub fn constant_slope() -> Program {
    let mut program = Program::default();
    program.push(DType::F32, Op::Const(Scalar::Float(0.6)));
    program
}

/// A forward pass, and the gradients that `wanted` names among `qkv`. `adjust` gives the slope.
pub fn gradient(
    axes: &str,
    math: Math,
    wanted: &str,
    adjust: impl FnOnce(&mut Sketch, &mut Attention) -> Program,
) -> Sketch {
    let slope = Cell::default();
    gradients(
        axes,
        math,
        |s, kernel| slope.set(adjust(s, kernel)),
        |_, kernel, layouts| {
            kernel.slope = slope.take();
            for (layout, name) in layouts.iter_mut().zip("qkv".chars()) {
                layout.take_if(|_| !wanted.contains(name));
            }
        },
    )
}

#[test]
#[ignore = "needs NVRTC"]
fn every_tiling_is_right() {
    for (head, launch) in [(64, "q"), (64, "kv"), (128, "q"), (128, "kv")] {
        let axes = format!("b=2 g=2 i=150 j=270 d={head} e={head}");
        let s = gradient(&axes, Math::F16, launch, |_, _| constant_slope());
        check_tilings(&s, 2.0 * tolerance(Math::F16), &format!("d{launch} for heads of {head}"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn any_head_and_any_choice_of_gradients_are_right() {
    for (head, wanted) in [("d=80 e=24", "qkv"), ("d=13 e=7", "k"), ("d=16 e=72", "v")] {
        let s = gradient(&format!("i=70 j=75 {head}"), Math::Bf16, wanted, |_, _| constant_slope());
        check(&s, 1, tolerance(Math::Bf16), head);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn bands_mask_their_edges() {
    for (first, last) in [(None, Some(0)), (Some(-100), Some(-30))] {
        let s = gradient("b=3 g=2 i=400 j=560 d=16 e=16", Math::F16, "qkv", |s, kernel| {
            band(s, kernel, first, last);
            kernel.cleared = ClearedRows::Nan;
            constant_slope()
        });
        check(&s, 2, 2.0 * tolerance(Math::F16), &format!("{first:?} to {last:?}"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_key_range_loses_nothing() {
    let s = gradient("i=200 j=400 d=16 e=16", Math::F16, "qkv", |s, kernel| {
        let end = |i: usize| 20 + i * 37 % 100 + i;
        bias(s, kernel, |i, j| if (i..=end(i)).contains(&j) { 0.0 } else { f32::MIN.into() });
        let first = s.input_of(DType::I32, "i", |i| Scalar::Int(i as i64));
        let last = s.input_of(DType::I32, "i", |i| Scalar::Int(end(i) as i64));
        kernel.key_range = Some(KeyRange { first, last });
        constant_slope()
    });
    check(&s, 2, tolerance(Math::F16), "key range");
}

#[test]
#[ignore = "needs NVRTC"]
fn modifiers_and_dropout_compile_in() {
    let axes = "b=2 i=140 j=200 d=32 e=32";
    let capped = gradient(axes, Math::F16, "qkv", |s, kernel| {
        dropout(s, kernel);
        soft_cap(kernel)
    });
    check(&capped, 2, 2.0 * tolerance(Math::F16), "soft cap and dropout");
    let biased = gradient(axes, Math::F16, "qkv", |s, kernel| {
        alibi(s, kernel);
        constant_slope()
    });
    check(&biased, 2, 10.0 * tolerance(Math::F16), "ALiBi");
}

#[test]
#[ignore = "needs NVRTC"]
fn extreme_scores_keep_their_meaning() {
    for cleared in ClearedRows::ALL {
        let s = gradient("i=40 j=300 d=16 e=16", Math::F16, "qkv", |s, kernel| {
            bias(s, kernel, extreme_rows);
            kernel.cleared = cleared;
            constant_slope()
        });
        check(&s, 1, tolerance(Math::F16), "extreme rows");
    }
}
