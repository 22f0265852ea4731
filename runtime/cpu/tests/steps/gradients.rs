//! The gradients of attention, each after its forward pass, and dropout in both.

use std::sync::Arc;

use einfuse_cpu::Engine;
use einfuse_plan::{
    Affine, Attention, AttentionGrad, Band, ClearedRows, DType, Dim, Func, Grads, Kernel, KeyRange, Math,
    Program, Scalar,
};

use crate::attention::attention;
use crate::case::Case;

/// Which of the gradients of the queries, keys and values to ask for, and whether that of a bias too.
#[derive(Clone, Copy)]
pub struct Wanted(pub [bool; 3], pub bool);

pub const ALL: Wanted = Wanted([true; 3], false);

fn constant(case: &mut Case, dtype: DType, value: f64) -> Program {
    case.constant(dtype, value);
    case.take_program()
}

/// Adds the forward step and its gradients' steps. The score is the case's program, unless that is empty.
pub fn differentiate(case: &mut Case, kernel: Attention, slope: Option<Program>, wanted: Wanted) {
    differentiate_with(case, kernel, slope, wanted, Default::default());
}

/// The same, with the reductions of the launch for queries and of that for keys.
pub fn differentiate_with(
    case: &mut Case,
    mut kernel: Attention,
    slope: Option<Program>,
    wanted: Wanted,
    reductions: [Program; 2],
) {
    let (has_values, is_attention) = (kernel.v.is_some(), kernel.is_softmax_attention());
    let reduces = reductions.each_ref().map(|program| program.writes().next().is_some());
    let [of_queries, of_keys] = reductions;
    let (Wanted([q, k, v], operand), dtype) = (wanted, kernel.math.accumulator());
    if !case.program.insts.is_empty() {
        kernel.score = case.take_program();
    }
    let slope = slope.unwrap_or_else(|| constant(case, dtype, 0.7));
    let Attention { batch, queries, keys, depth, width, math, .. } = &kernel;
    let (shared, groups) = batch.split_at(batch.len().min(1));
    let mut output = |wanted: bool, roles: &[&[usize]]| wanted.then(|| case.output(math.storage(), roles));
    let (q, k, v) = (
        output(q, &[batch, queries, depth]),
        output(k, &[shared, keys, depth]),
        output(v && has_values, &[shared, keys, width]),
    );
    let operands: Vec<_> =
        output(operand, &[batch, queries, keys]).map(|to| (slope.clone(), to)).into_iter().collect();
    let for_queries = AttentionGrad {
        forward: Attention {
            epilogue: Program::default(),
            row_max: None,
            row_log_sum: None,
            row_argmax: None,
            row_sums: Vec::new(),
            ..kernel.clone()
        },
        slope,
        output_grad: has_values.then(|| case.input(math.storage(), &[batch, queries, width])),
        row_max: kernel.row_max.clone().filter(|_| is_attention),
        row_log_sum: kernel.row_log_sum.clone().filter(|_| is_attention),
        row_dot: (is_attention || (has_values && case.below(2) == 0))
            .then(|| case.input(dtype, &[batch, queries])),
        reductions: of_queries,
        output: None,
        grads: Grads::Queries { q: q.clone(), operands },
    };
    let mut for_keys = AttentionGrad {
        grads: Grads::Keys { k: k.clone(), v: v.clone() },
        reductions: of_keys,
        ..for_queries.clone()
    };
    // With the groups innermost, the two steps meet the queries in different orders.
    let order = case.pick(&[[groups, queries], [groups, queries], [queries, groups]]);
    (for_keys.forward.batch, for_keys.forward.queries) = (shared.into(), order.concat());

    let mut kernels = vec![Kernel::Attention(Box::new(kernel))];
    kernels
        .extend((q.is_some() || operand || reduces[0]).then(|| Kernel::AttentionGrad(Box::new(for_queries))));
    kernels.extend((k.or(v).is_some() || reduces[1]).then(|| Kernel::AttentionGrad(Box::new(for_keys))));
    let extents = case.extents.clone();
    for kernel in kernels {
        case.extents.clone_from(&extents);
        case.step(kernel);
    }
}

#[test]
fn any_shape_type_layout_score_and_choice_of_gradients() {
    for seed in 0..150 {
        let mut case = Case::new(seed);
        let shapes = [
            case.pick(&[&[][..], &[2], &[2, 2]]),
            case.pick(&[&[][..], &[3], &[2, 9], &[70]]),
            case.pick(&[&[][..], &[7], &[3, 10], &[71]]),
            case.pick(&[&[][..], &[16], &[3, 7], &[66]]),
            case.pick(&[&[][..], &[16], &[2, 5], &[67]]),
        ];
        let math = case.pick(&[Math::F32, Math::F32, Math::F16, Math::Bf16, Math::F64]);
        let (mut kernel, dtype) = (attention(&mut case, shapes, math), math.accumulator());
        let scale = case.constant(dtype, 0.3);
        let mut score = case.apply(Func::Mul, &[0, scale]);
        if case.below(2) == 0 {
            let bias = case.load_input(dtype, &[&kernel.queries, &kernel.keys]);
            score = case.apply(Func::Add, &[score, bias]);
        }
        let mut slope = None;
        if case.below(2) == 0 {
            let before = case.program.clone();
            case.apply(Func::Sigmoid, &[score]);
            slope = Some(std::mem::replace(&mut case.program, before));
            case.apply(Func::Tanh, &[score]);
        }
        kernel.score = case.take_program();
        if case.below(2) == 0 {
            case.load_input(dtype, &[&kernel.batch, &kernel.queries, &kernel.keys]);
            kernel.dropout = Some(case.take_program());
        }
        let some = Wanted([(); 3].map(|()| case.below(2) == 0), case.below(2) == 0);
        let wanted = case.pick(&[ALL, some]);
        differentiate(&mut case, kernel, slope, wanted);
        case.check(2e-5, 2e-5);
    }
}

#[test]
fn bands_hide_keys_and_may_hide_all() {
    for seed in 0..40 {
        let mut case = Case::new(seed);
        let (queries, keys) = case.pick(&[(2, 300), (40, 250), (290, 150)]);
        let math = case.pick(&[Math::F32, Math::F32, Math::F64]);
        let mut kernel = attention(&mut case, [&[], &[queries], &[keys], &[4], &[3]], math);
        let (slope, offset) = (case.pick(&[1, 1, -1, 3]), case.pick(&[0, -20, keys - queries]));
        let end = |by: i64| Affine::new(offset + by, [(kernel.queries[0], Dim::new(slope))]);
        let (first, last) =
            case.pick(&[(None, Some(0)), (Some(-30), Some(9)), (Some(1), None), (Some(5), Some(4))]);
        kernel.band = Some(Band { first: first.map(end), last: last.map(end) });
        kernel.cleared = case.pick(&ClearedRows::ALL);
        differentiate(&mut case, kernel, None, ALL);
        case.check(2e-5, 2e-5);
    }
}

#[test]
fn rows_with_no_softmax_give_nan_or_nothing() {
    for seed in 0..24 {
        let mut case = Case::new(seed);
        let math = case.pick(&[Math::F32, Math::F32, Math::F64]);
        let mut kernel = attention(&mut case, [&[6], &[3], &[90], &[4], &[3]], math);
        let bias = case.table(math.accumulator(), &[&kernel.batch, &kernel.queries, &kernel.keys], |i| {
            Scalar::Float(match (i / 270, i / 90 % 3, i % 90) {
                (0, 1, _) | (1, _, ..70) => f64::NEG_INFINITY,
                (2, 1, _) | (3, _, ..20) => f32::MIN.into(),
                (4, 1, 80) => f64::INFINITY,
                (5, 1, 3) => f64::NAN,
                _ => 0.0,
            })
        });
        let bias = case.load(bias);
        case.apply(Func::Add, &[0, bias]);
        kernel.cleared = case.pick(&ClearedRows::ALL);
        differentiate(&mut case, kernel, None, Wanted([true; 3], seed % 3 == 0));
        case.check(2e-5, 2e-5);
    }
}

#[test]
fn skipping_by_key_range_changes_nothing() {
    let mut case = Case::new(0);
    let mut kernel = attention(&mut case, [&[2], &[70], &[300], &[4], &[3]], Math::F32);
    let range = |row: i64| (100 + row % 50, 180 + row % 7);
    let mask = case.table(DType::Bool, &[&kernel.batch, &kernel.queries, &kernel.keys], |i| {
        (range(i / 300).0..=range(i / 300).1).contains(&(i % 300)).into()
    });
    let first = case.table(DType::I32, &[&kernel.batch, &kernel.queries], |row| Scalar::Int(range(row).0));
    let last = case.table(DType::I32, &[&kernel.batch, &kernel.queries], |row| Scalar::Int(range(row).1));
    kernel.key_range = Some(KeyRange { first, last });
    let args = [case.load(mask), 0, case.constant(DType::F32, f64::NEG_INFINITY)];
    case.apply(Func::Select, &args);
    differentiate(&mut case, kernel, None, ALL);
    case.check(2e-5, 2e-5);
}

#[test]
fn threads_that_share_a_head_give_the_same_bits_every_time() {
    let mut case = Case::new(0);
    let kernel = attention(&mut case, [&[], &[700], &[200], &[16], &[16]], Math::F32);
    differentiate(&mut case, kernel, None, ALL);
    let executable = Engine::new(3).load(Arc::new(case.plan.clone())).unwrap();
    let bits =
        || case.run(&executable).unwrap().iter().map(|output| output.bytes().clone()).collect::<Vec<_>>();
    let first = bits();
    assert!((0..10).all(|_| bits() == first));
}
