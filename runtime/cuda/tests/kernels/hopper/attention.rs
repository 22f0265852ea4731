//! Attention's forward pass.

use einfuse_plan::*;
use einfuse_simulator::control::count;

use super::{check, check_any, check_tilings};
use crate::attention::{attention, band, bias, extreme_rows};
use crate::harness::tolerance;
use crate::sketch::{Sketch, apply, with_constant};

/// Replaces the score by `3·tanh(product / 3)`, and gives its derivative.
pub fn soft_cap(kernel: &mut Attention) -> Program {
    let mut program = Program::default();
    let product = program.push(DType::F32, Op::Product);
    let scaled = with_constant(&mut program, Func::Div, product, 3.0);
    let tanh = apply(&mut program, Func::Tanh, &[scaled]);
    kernel.score = program.clone();
    with_constant(&mut kernel.score, Func::Mul, tanh, 3.0);
    let square = apply(&mut program, Func::Mul, &[tanh, tanh]);
    let negated = apply(&mut program, Func::Neg, &[square]);
    with_constant(&mut program, Func::Add, negated, 1.0);
    program
}

/// Adds each head's slope times the key's distance from the query.
pub fn alibi(s: &mut Sketch, kernel: &mut Attention) {
    let (slopes, program) = (s.input(DType::F32, "b"), &mut kernel.score);
    let score = program.insts.len() - 1;
    let distance = program.push(DType::I64, Op::Index(s.index("j") - &s.index("i")));
    let distance = apply(program, Func::Cast(DType::F32), &[distance]);
    let slope = s.load(program, &slopes);
    let term = apply(program, Func::Mul, &[slope, distance]);
    apply(program, Func::Add, &[score, term]);
}

/// Doubles half the probabilities and drops the rest, by a hash of their positions.
pub fn dropout(s: &Sketch, kernel: &mut Attention) {
    let mut program = Program::default();
    let position = program.push(DType::I64, Op::Index(s.index("bgij")));
    let mixed = with_constant(&mut program, Func::Mul, position, 2_654_435_761.0);
    let mixed = with_constant(&mut program, Func::Shr, mixed, 13.0);
    let factor = with_constant(&mut program, Func::And, mixed, 2.0);
    apply(&mut program, Func::Cast(DType::F32), &[factor]);
    kernel.dropout = Some(program);
}

#[test]
#[ignore = "needs NVRTC"]
fn every_tiling_is_right() {
    for head in [64, 128] {
        let s = attention(&format!("b=3 i=200 j=410 d={head} e={head}"), Math::F16, |_, _| {});
        check_tilings(&s, tolerance(Math::F16), &format!("heads of {head}"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn heads_of_any_size_are_right() {
    for head in ["d=80 e=96", "d=192 e=128", "d=256 e=256", "d=13 e=7", "d=264 e=64", "d=?64 e=64"] {
        let s = attention(&format!("i=130 j=170 {head}"), Math::Bf16, |_, _| {});
        let ran = check_any(&s, 1, tolerance(Math::Bf16), head);
        assert_eq!(ran.contains("wgmma"), !head.contains("264") && !head.contains('?'), "{ran}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn operands_are_read_through_any_strides() {
    let s = attention("b=2 g=3 i=40 j=5 l=16 d=16 e=32", Math::F16, |s, kernel| {
        kernel.q = s.input(DType::F32, "gbdi");
        let [k, v] = ["jbdl", "jlbe"].map(|layout| s.input(DType::F16, layout));
        (kernel.k, kernel.v) = (k, Some(v));
        (kernel.batch, kernel.queries) = (s.axes("b"), s.axes("gi"));
        s.emit(&mut kernel.epilogue, 0, DType::F16, "begi");
    });
    assert!(check(&s, 4, tolerance(Math::F16), "strides").contains("2 of its operands packed"));
}

#[test]
#[ignore = "needs NVRTC"]
fn bands_mask_their_edges_and_skip_the_rest() {
    let mut work = Vec::new();
    for (first, last) in
        [(None, None), (None, Some(0)), (Some(-100), Some(0)), (Some(150), None), (None, Some(-270))]
    {
        let s = attention("b=5 i=512 j=512 d=16 e=72", Math::F16, |s, kernel| {
            band(s, kernel, first, last);
            kernel.cleared = if first.is_none() { ClearedRows::Empty } else { ClearedRows::None };
        });
        let before = count("global_bytes_read");
        check(&s, 2, tolerance(Math::F16), &format!("{first:?} to {last:?}"));
        work.push((count("global_bytes_read") - before) as f64);
    }
    assert!(work[1] < 0.65 * work[0] && work[2] < 0.5 * work[0], "{work:?}");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_key_range_skips_tiles() {
    let work = [false, true].map(|ranged| {
        let s = attention("i=40 j=250 d=16 e=16", Math::F16, |s, kernel| {
            bias(s, kernel, |i, j| if (70..=90 + i).contains(&j) { 0.0 } else { f32::MIN.into() });
            let first = s.input_of(DType::I32, "", |_| Scalar::Int(70));
            let last = s.input_of(DType::I32, "i", |i| Scalar::Int(90 + i as i64));
            kernel.key_range = ranged.then_some(KeyRange { first, last });
        });
        let before = count("wgmma");
        check(&s, 4, tolerance(Math::F16), "key range");
        count("wgmma") - before
    });
    assert_eq!(work[0], 4 * work[1]);
}

#[test]
#[ignore = "needs NVRTC"]
fn modifiers_and_dropout_compile_in() {
    let axes = "b=2 i=140 j=300 d=32 e=32";
    for math in [Math::F16, Math::Bf16] {
        check(&attention(axes, math, |_, kernel| drop(soft_cap(kernel))), 2, tolerance(math), "soft cap");
    }
    check(&attention(axes, Math::F16, alibi), 2, tolerance(Math::F16), "ALiBi");
    check(&attention(axes, Math::F16, |s, kernel| dropout(s, kernel)), 2, tolerance(Math::F16), "dropout");
}

#[test]
#[ignore = "needs NVRTC"]
fn extreme_scores_keep_their_meaning() {
    for cleared in ClearedRows::ALL {
        let s = attention("i=40 j=400 d=16 e=16", Math::F16, |s, kernel| {
            bias(s, kernel, extreme_rows);
            kernel.cleared = cleared;
        });
        check(&s, 1, tolerance(Math::F16), "extreme rows");
    }
}
