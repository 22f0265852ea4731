//! Flash attention.

use einfuse_plan::*;
use einfuse_simulator::control::count;

use crate::harness::{check, tolerance};
use crate::sketch::{Sketch, apply, with_constant};

/// Attention with row statistics. Its roles are `bg` (where `g` shares keys), `i`, `jl`, `d` and `e`.
pub fn attention(axes: &str, math: Math, adjust: impl FnOnce(&mut Sketch, &mut Attention)) -> Sketch {
    let (mut s, mut kernel) = attention_kernel(axes, math);
    adjust(&mut s, &mut kernel);
    s.step(Kernel::Attention(Box::new(kernel)));
    s
}

/// The same, before it is a step.
pub fn attention_kernel(axes: &str, math: Math) -> (Sketch, Attention) {
    let (mut s, sum) = (Sketch::new(axes), math.accumulator());
    let [q, k, v] = ["bigd", "bjld", "bjle"].map(|layout| s.input(math.storage(), layout));
    let (mut score, mut epilogue) = (Program::default(), Program::default());
    let product = score.push(sum, Op::Product);
    with_constant(&mut score, Func::Mul, product, 0.6);
    let result = epilogue.push(sum, Op::Product);
    s.emit(&mut epilogue, result, sum, "bige");
    let [row_max, row_log_sum] = ["bgi"; 2].map(|layout| Some(s.output(sum, layout)));
    let [batch, queries, keys, depth, width] = ["bg", "i", "jl", "d", "e"].map(|role| s.axes(role));
    let (band, key_range, cleared) = (None, None, ClearedRows::None);
    #[rustfmt::skip]
    let kernel = Attention {
        batch, queries, keys, depth, width, q, k, v: Some(v), math, score, band, key_range, cleared, dropout: None, epilogue, row_max,
        row_log_sum, fold: Default::default(), visible: None, row_argmax: None, row_sums: Vec::new(),
    };
    (s, kernel)
}

/// Lets query `i` see the keys from `i + first` to `i + last`.
pub fn band(s: &Sketch, kernel: &mut Attention, first: Option<i64>, last: Option<i64>) {
    let end = |offset| Affine::new(offset, [(s.axis("i"), Dim::ONE)]);
    kernel.band = Some(Band { first: first.map(end), last: last.map(end) });
}

/// Adds `bias(query, key)` to the scores.
pub fn bias(s: &mut Sketch, kernel: &mut Attention, bias: impl Fn(usize, usize) -> f64) {
    let keys = s.extent("jl").eval(&s.sizes) as usize;
    let table = s.input_of(kernel.math.accumulator(), "ijl", |at| Scalar::Float(bias(at / keys, at % keys)));
    let score = kernel.score.insts.len() - 1;
    let term = s.load(&mut kernel.score, &table);
    apply(&mut kernel.score, Func::Add, &[score, term]);
}

#[test]
#[ignore = "needs NVRTC"]
fn both_tiles_are_right_in_every_type() {
    for math in [Math::F16, Math::Bf16, Math::Tf32, Math::F32, Math::F64] {
        for multiprocessors in [1, 108] {
            let s = attention("b=2 i=141 j=150 d=64 e=64", math, |_, _| {});
            let before = count("mma");
            let ran = check(&s, multiprocessors, tolerance(math), &format!("{math:?}"));
            assert_eq!(ran.contains("128 queries"), multiprocessors == 1 && math != Math::F64, "{ran}");
            assert_eq!(count("mma") > before, !matches!(math, Math::F32 | Math::F64));
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn heads_of_any_size_are_right() {
    let halves = ["d=80 e=96", "d=128 e=128", "d=256 e=256", "d=13 e=7", "d=264 e=300", "d=?70 e=?66", ""];
    let others = [
        (Math::F32, "d=256 e=256"),
        (Math::F32, "d=13 e=7"),
        (Math::Tf32, "d=48 e=40"),
        (Math::F64, "d=300 e=70"),
    ];
    for (math, head) in halves.map(|head| (Math::F16, head)).into_iter().chain(others) {
        let s = attention(&format!("i=70 j=75 {head}"), math, |_, _| {});
        check(&s, 1, tolerance(math), &format!("{math:?} {head}"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn operands_are_read_through_any_strides() {
    for (math, stored) in
        [(Math::F16, DType::F16), (Math::Tf32, DType::F32), (Math::F32, DType::F32), (Math::Bf16, DType::F32)]
    {
        let s = attention("b=2 g=3 i=24 j=5 l=16 d=16 e=32", math, |s, kernel| {
            let [q, k, v] = ["gbdi", "jbdl", "bejl"].map(|layout| s.input(stored, layout));
            (kernel.q, kernel.k, kernel.v) = (q, k, Some(v));
            s.emit(&mut kernel.epilogue, 0, math.storage(), "begi");
            kernel.epilogue.stores.reverse();
        });
        check(&s, 108, tolerance(math), &format!("{math:?}"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn bands_mask_their_edges_and_skip_the_rest() {
    let mut work = Vec::new();
    for (first, last) in
        [(None, None), (None, Some(0)), (Some(-20), Some(0)), (Some(150), None), (None, Some(-70))]
    {
        let s = attention("i=250 j=250 d=16 e=16", Math::F16, |s, kernel| {
            band(s, kernel, first, last);
            kernel.cleared = if first.is_none() { ClearedRows::Empty } else { ClearedRows::None };
        });
        let before = count("mma");
        check(&s, 108, tolerance(Math::F16), &format!("{first:?} to {last:?}"));
        work.push((count("mma") - before) as f64);
    }
    assert_eq!([work[1] / work[0], work[2] / work[0]], [10.0 / 16.0, 7.0 / 16.0]);
}

#[test]
#[ignore = "needs NVRTC"]
fn a_key_range_skips_tiles() {
    let work = [false, true].map(|ranged| {
        let s = attention("i=20 j=250 d=16 e=16", Math::F16, |s, kernel| {
            bias(s, kernel, |i, j| if (70..=100 + i).contains(&j) { 0.0 } else { f32::MIN.into() });
            let first = s.input_of(DType::I32, "", |_| Scalar::Int(70));
            let last = s.input_of(DType::I32, "i", |i| Scalar::Int(100 + i as i64));
            kernel.key_range = ranged.then_some(KeyRange { first, last });
        });
        let before = count("mma");
        check(&s, 108, tolerance(Math::F16), "key range");
        count("mma") - before
    });
    assert_eq!(work[0], 4 * work[1]);
}

/// Rows that are masked throughout in each way, hold a NaN or +∞, start masked, or are huge.
pub fn extreme_rows(i: usize, j: usize) -> f64 {
    match i {
        0 => f32::MIN.into(),
        1 => f64::NEG_INFINITY,
        2 if j == 77 => f64::NAN,
        3 if j == 77 => f64::INFINITY,
        4 if j < 200 => f64::NEG_INFINITY,
        5 if j >= 3 => f32::MIN.into(),
        6 => 1e30 * (j % 100) as f64,
        _ => 0.0,
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn extreme_scores_keep_their_meaning_with_and_without_splits() {
    for (math, cleared) in [Math::F16, Math::F16, Math::F32].into_iter().zip(ClearedRows::ALL) {
        for (queries, multiprocessors, ways) in [(20, 1, None), (8, 1, Some(4)), (8, 108, Some(16))] {
            let s = attention(&format!("b=3 i={queries} j=?400 d=16 e=16"), math, |s, kernel| {
                bias(s, kernel, extreme_rows);
                kernel.cleared = cleared;
            });
            let ran = check(&s, multiprocessors, tolerance(math), &format!("{math:?}"));
            assert!(
                ways.map_or(!ran.contains("split"), |ways| ran.contains(&format!("split {ways} ways"))),
                "{ran}"
            );
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn decoding_splits_the_keys_and_reads_them_once_for_a_group() {
    for (math, last) in [(Math::Bf16, 998), (Math::F32, 150), (Math::F64, 600)] {
        let s =
            attention("b=2 g=4 i=2 j=?1000 d=64 e=64", math, |s, kernel| band(s, kernel, None, Some(last)));
        let [launches, blocks, read] = ["launches", "blocks", "global_bytes_read"].map(count);
        let ran = check(&s, 108, tolerance(math), &format!("{math:?}"));
        assert!(ran.contains("keys split") && count("blocks") - blocks >= 16, "{ran}");
        assert_eq!(count("launches") - launches, 1);
        let keys_and_values = 2 * 2 * 1000 * 64 * math.storage().size() as u64;
        assert!(count("global_bytes_read") - read < 2 * keys_and_values);
    }
}
