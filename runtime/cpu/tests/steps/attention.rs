//! Attention, both ways round.

use std::sync::Arc;

use einfuse_cpu::Engine;
use einfuse_plan::{
    Affine, Attention, Band, ClearedRows, DType, Dim, Func, Kernel, KeyRange, Math, Op, Scalar, Sizes,
};

use crate::case::Case;
use crate::engine::measured;

/// Plain attention with row statistics, whose score program is left to the caller and starts with the product.
pub fn attention(case: &mut Case, shapes: [&[i64]; 5], math: Math) -> Attention {
    let [batch, queries, keys, depth, width] = shapes.map(|shape| case.axes(shape));
    let (stored, dtype, grouped) = (math.storage(), math.accumulator(), &batch[..batch.len().min(1)]);
    let q = case.input(stored, &[&batch, &queries, &depth]);
    let (k, v) =
        (case.input(stored, &[grouped, &keys, &depth]), case.input(stored, &[grouped, &keys, &width]));
    let value = case.program.push(dtype, Op::Product);
    case.store(value, stored, &[&queries, &batch, &width]);
    let epilogue = case.take_program();
    let [row_max, row_log_sum] = [(); 2].map(|()| Some(case.output(dtype, &[&batch, &queries])));
    case.program.push(dtype, Op::Product);
    let score = case.program.clone();
    Attention {
        batch,
        queries,
        keys,
        depth,
        width,
        q,
        k,
        v: Some(v),
        fold: Default::default(),
        visible: None,
        row_argmax: None,
        row_sums: Vec::new(),
        math,
        score,
        band: None,
        key_range: None,
        cleared: ClearedRows::None,
        dropout: None,
        epilogue,
        row_max,
        row_log_sum,
    }
}

fn check(mut case: Case, kernel: Attention) {
    let score = case.take_program();
    case.step(Kernel::Attention(Box::new(Attention { score, ..kernel })));
    case.check(1e-5, 1e-5);
}

#[test]
fn any_shape_type_layout_and_score() {
    for seed in 0..160 {
        let mut case = Case::new(seed);
        let shapes = [
            case.pick(&[&[][..], &[2], &[2, 2]]),
            case.pick(&[&[][..], &[3], &[11], &[2, 9], &[70]]),
            case.pick(&[&[][..], &[7], &[3, 10], &[131]]),
            case.pick(&[&[][..], &[16], &[3, 7]]),
            case.pick(&[&[][..], &[16], &[2, 5], &[67]]),
        ];
        let math = case.pick(&[Math::F32, Math::F32, Math::F16, Math::Bf16, Math::F64]);
        let (kernel, dtype) = (attention(&mut case, shapes, math), math.accumulator());
        let mut score = 0;
        for _ in 0..case.below(4) {
            let (func, other) = match case.below(5) {
                0 => (Func::Mul, case.constant(dtype, 0.3)),
                1 => (Func::Div, case.constant(dtype, 1.7)),
                2 => (Func::Add, case.load_input(dtype, &[&kernel.queries, &kernel.keys])),
                3 => (Func::Sub, case.load_input(dtype, &[&kernel.batch, &kernel.keys])),
                _ => (Func::Max, case.apply(Func::Tanh, &[0])),
            };
            score = case.apply(func, &[score, other]);
        }
        check(case, kernel);
    }
}

#[test]
fn bands_hide_keys_and_may_hide_all() {
    for seed in 0..40 {
        let mut case = Case::new(seed);
        let (queries, keys) = case.pick(&[(2, 700), (40, 250), (290, 210)]);
        let mut kernel = attention(&mut case, [&[], &[queries], &[keys], &[4], &[3]], Math::F32);
        let (slope, offset) = (case.pick(&[1, 1, -1, 3]), case.pick(&[0, -20, keys - queries]));
        let end = |offset: i64| Affine::new(offset, [(kernel.queries[0], Dim::new(slope))]);
        let (first, last) =
            case.pick(&[(None, Some(0)), (Some(-30), Some(0)), (Some(1), None), (Some(5), Some(4))]);
        kernel.band =
            Some(Band { first: first.map(|by| end(offset + by)), last: last.map(|by| end(offset + by)) });
        kernel.cleared = case.pick(&ClearedRows::ALL);
        check(case, kernel);
    }
}

#[test]
fn masks_keep_their_meaning() {
    for seed in 0..24 {
        let mut case = Case::new(seed);
        let ((batches, queries), keys) = (case.pick(&[(7, 1), (1, 7), (1, 35)]), 400);
        let math = case.pick(&[Math::F32, Math::F32, Math::F64]);
        let mut kernel = attention(&mut case, [&[batches], &[queries], &[keys], &[4], &[3]], math);
        let bias = case.table(math.accumulator(), &[&kernel.batch, &kernel.queries, &kernel.keys], |i| {
            Scalar::Float(match (i / keys % 7, i % keys) {
                (0, _) | (1, ..330) => f64::NEG_INFINITY,
                (2, _) | (3, ..200) => f32::MIN.into(),
                (4 | 6, 300) => f64::INFINITY,
                (5 | 6, 3) => f64::NAN,
                _ => 0.0,
            })
        });
        let bias = case.load(bias);
        case.apply(Func::Add, &[0, bias]);
        kernel.cleared = case.pick(&ClearedRows::ALL);
        check(case, kernel);
    }
}

#[test]
fn skipping_by_key_range_changes_nothing() {
    for queries in [1, 3, 100] {
        let mut case = Case::new(0);
        let mut kernel = attention(&mut case, [&[2], &[queries], &[500], &[4], &[3]], Math::F32);
        let range = |row: i64| (100 + row % 50, 380 + row % 7);
        let mask = case.table(DType::Bool, &[&kernel.batch, &kernel.queries, &kernel.keys], |i| {
            (range(i / 500).0..=range(i / 500).1).contains(&(i % 500)).into()
        });
        let first =
            case.table(DType::I32, &[&kernel.batch, &kernel.queries], |row| Scalar::Int(range(row).0));
        let last = case.table(DType::I32, &[&kernel.batch, &kernel.queries], |row| Scalar::Int(range(row).1));
        kernel.key_range = Some(KeyRange { first, last });
        let args = [case.load(mask), 0, case.constant(DType::F32, f64::NEG_INFINITY)];
        case.apply(Func::Select, &args);
        check(case, kernel);
    }
}

#[test]
fn memory_does_not_grow_with_the_square_of_the_sequence() {
    const TOKENS: i64 = 2048;
    let mut case = Case::new(0);
    let kernel = attention(&mut case, [&[], &[TOKENS], &[TOKENS], &[4], &[4]], Math::F32);
    case.step(Kernel::Attention(Box::new(kernel)));
    let executable = Engine::new(2).load(Arc::new(case.plan.clone())).unwrap();
    let (outcome, allocated, _) = measured(|| executable.prepare(&Sizes::default()));
    assert!(outcome.is_ok() && allocated < (TOKENS * TOKENS) as usize / 4, "{allocated}");
}
