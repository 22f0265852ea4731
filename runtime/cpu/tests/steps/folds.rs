//! The folds other than softmax attention, in both directions, and what any fold may have: reductions and `visible`.

use std::sync::Arc;

use einfuse_cpu::Engine;
use einfuse_plan::{
    Affine, Attention, Axis, Band, DType, Dim, FoldKind, Func, Kernel, KeyRange, Lookup, Math, Op, Operand,
    Port, Program, Reduction, Reg, RowSum, Scalar, Sizes, Store, Tensor,
};

use crate::attention::attention;
use crate::case::Case;
use crate::engine::measured;
use crate::gradients::{ALL, Wanted, differentiate, differentiate_with};

/// Each kind, and whether it has values.
const KINDS: [(FoldKind, bool); 5] = [
    (FoldKind::Softmax, true),
    (FoldKind::Sum, true),
    (FoldKind::Softmax, false),
    (FoldKind::Sum, false),
    (FoldKind::Max, false),
];

/// A fold with every result that its kind may have, but for row sums. Its score is the case's program.
fn fold(
    case: &mut Case,
    (kind, has_values): (FoldKind, bool),
    mut shapes: [&[i64]; 5],
    math: Math,
) -> Attention {
    if !has_values {
        shapes[4] = &[];
    }
    let mut kernel = Attention { fold: kind, ..attention(case, shapes, math) };
    if !has_values {
        (kernel.v, kernel.epilogue) = (None, Program::default());
        kernel.row_argmax =
            (kind != FoldKind::Sum).then(|| case.output(DType::I64, &[&kernel.batch, &kernel.queries]));
    }
    if kind == FoldKind::Sum {
        (kernel.row_max, kernel.row_log_sum) = (None, None);
    }
    kernel
}

/// A program that starts with the product, written beside the case's own.
fn program(case: &mut Case, dtype: DType, write: impl FnOnce(&mut Case)) -> Program {
    let own = case.take_program();
    case.program.push(dtype, Op::Product);
    write(case);
    std::mem::replace(&mut case.program, own)
}

fn position(case: &mut Case, role: &[Axis]) -> Reg {
    let extents: Vec<_> = case.extents.iter().map(|&extent| Dim::new(extent)).collect();
    case.program
        .push(DType::I64, Op::Index(Affine::row_major(role.iter().map(|&axis| (axis, &extents[axis])))))
}

/// The normaliser, and with no values a weighted sum of the products and a picked column too.
fn add_row_sums(case: &mut Case, kernel: &mut Attention) {
    let (dtype, rows) = (kernel.math.accumulator(), [&kernel.batch[..], &kernel.queries].concat());
    let keys: i64 = kernel.keys.iter().map(|&axis| case.extents[axis]).product();
    let normaliser = program(case, dtype, |case| _ = case.constant(dtype, 1.0));
    let picked = program(case, dtype, |case| {
        let labels = case.table(DType::I64, &[&rows], |row| Scalar::Int(row * 37 % keys));
        let args = [position(case, &kernel.keys), case.load(labels)];
        let args = [case.apply(Func::Eq, &args), 0, case.constant(dtype, 0.0)];
        case.apply(Func::Select, &args);
    });
    let sums = [(normaliser, true), (program(case, dtype, |_| {}), true), (picked, false)];
    let count = match (kernel.fold, &kernel.v) {
        (FoldKind::Sum, Some(_)) => 1,
        (FoldKind::Sum | FoldKind::Softmax, None) => 3,
        _ => 0,
    };
    for (term, is_weighted) in sums.into_iter().take(count) {
        kernel.row_sums.push(RowSum { term, is_weighted, to: case.output(dtype, &[&rows]) });
    }
}

fn bent_slope(case: &mut Case, dtype: DType) -> Option<Program> {
    Some(program(case, dtype, |case| {
        let scale = case.constant(dtype, 0.3);
        let scaled = case.apply(Func::Mul, &[0, scale]);
        let bent = case.apply(Func::Tanh, &[scaled]);
        case.apply(Func::Div, &[bent, scale]);
    }))
}

fn add_band(case: &mut Case, kernel: &mut Attention) {
    let (slope, offset) = (case.pick(&[1, 1, -1, 3]), case.pick(&[0, -20, 60]));
    let end = |by: i64| Affine::new(offset + by, [(kernel.queries[0], Dim::new(slope))]);
    let (first, last) =
        case.pick(&[(None, Some(0)), (Some(-30), Some(9)), (Some(1), None), (Some(5), Some(4))]);
    kernel.band = Some(Band { first: first.map(end), last: last.map(end) });
}

/// Totals for a vector on each side, a table by distance and a table through a lookup, as each launch has them.
fn reductions(case: &mut Case, kernel: &Attention) -> [Program; 2] {
    let (dtype, Attention { batch, queries, keys, .. }) = (kernel.math.accumulator(), kernel);
    let total = |case: &mut Case, roles: &[&[Axis]], value| {
        let to = case.output(dtype, roles);
        case.program.totals.push(Store::new(value, to.buffer, to.index));
    };
    let for_queries = program(case, dtype, |case| {
        let (one, bent) = (case.constant(dtype, 1.0), case.apply(Func::Sigmoid, &[0]));
        total(case, &[batch, queries], bent);

        let (&[query], &[key]) = (&queries[..], &keys[..]) else { return };
        let (heads, count) = (&batch[..batch.len().min(1)], case.extents[query] + case.extents[key]);
        let mut table = |len: i64| {
            let entries = case.axes(&[len]);
            let scrambled = std::mem::replace(&mut case.scrambled, false);
            let Operand { buffer, index, .. } = case.output(dtype, &[heads, &entries]);
            case.scrambled = scrambled;
            case.extents.pop();
            (buffer, Affine::new(0, heads.iter().map(|&head| (head, index.stride(head)))))
        };
        let ((by_distance, head), (by_bucket, start)) = (table(count), table(5));
        let distance = Affine::new(case.extents[key], [(query, Dim::new(1)), (key, Dim::new(-1))]);
        let buckets = case.table(DType::I64, &[queries, keys], |i| Scalar::Int(i * i % 7 - 3));
        let lookup = Lookup { position: case.load(buckets), extent: Dim::new(5), stride: Dim::new(1) };
        let adding = |store| Store { combine: Some(Reduction::Sum), ..store };
        case.program.stores.push(adding(Store::new(one, by_distance, head + &distance)));
        case.program
            .stores
            .push(adding(Store { lookups: vec![lookup], ..Store::new(bent, by_bucket, start) }));
    });
    [for_queries, program(case, dtype, |case| total(case, &[&batch[..batch.len().min(1)], keys], 0))]
}

#[test]
fn any_kind_shape_type_and_layout() {
    for seed in 0..150 {
        let mut case = Case::new(seed);
        let shapes = [
            case.pick(&[&[][..], &[2], &[2, 2]]),
            case.pick(&[&[][..], &[3], &[2, 9], &[70]]),
            case.pick(&[&[][..], &[7], &[3, 10], &[71]]),
            case.pick(&[&[][..], &[16], &[3, 3]]),
            case.pick(&[&[][..], &[16], &[2, 5]]),
        ];
        let math = case.pick(&[Math::F32, Math::F32, Math::Bf16, Math::F64]);
        let (mut kernel, dtype) =
            (fold(&mut case, KINDS[seed as usize % 5], shapes, math), math.accumulator());
        let mut score = 0;
        for _ in 0..case.below(3) {
            let (func, other) = match case.below(3) {
                0 => (Func::Mul, case.constant(dtype, 0.3)),
                1 => (Func::Add, case.load_input(dtype, &[&kernel.batch, &kernel.keys])),
                _ => (Func::Mul, case.apply(Func::Sigmoid, &[0])),
            };
            score = case.apply(func, &[score, other]);
        }
        add_row_sums(&mut case, &mut kernel);
        let slope = bent_slope(&mut case, dtype).filter(|_| case.below(4) > 0);
        let reductions = if case.below(2) == 0 { reductions(&mut case, &kernel) } else { Default::default() };
        let some = Wanted([(); 3].map(|()| case.below(2) == 0), case.below(2) == 0);
        let wanted = case.pick(&[ALL, some]);
        differentiate_with(&mut case, kernel, slope, wanted, reductions);
        case.check(3e-5, 1e-4);
    }
}

#[test]
fn bands_hide_scores_terms_and_reductions() {
    for seed in 0..30 {
        let mut case = Case::new(seed);
        let (queries, keys) = case.pick(&[(2, 400), (20, 280), (150, 70)]);
        let math = case.pick(&[Math::F32, Math::F32, Math::F64]);
        let mut kernel =
            fold(&mut case, KINDS[seed as usize % 5], [&[], &[queries], &[keys], &[3], &[2]], math);
        add_band(&mut case, &mut kernel);
        add_row_sums(&mut case, &mut kernel);
        let (slope, reductions) = (bent_slope(&mut case, math.accumulator()), reductions(&mut case, &kernel));
        differentiate_with(&mut case, kernel, slope, ALL, reductions);
        case.check(3e-5, 1e-4);
    }
}

#[test]
fn ties_infinities_and_nan_keep_their_meaning() {
    for seed in 0..24 {
        let mut case = Case::new(seed);
        let ((batches, queries), keys) = ([(7, 1), (1, 7), (1, 21)][seed as usize % 3], 600);
        let kind = [FoldKind::Softmax, FoldKind::Max][seed as usize / 12];
        let math = case.pick(&[Math::F32, Math::F32, Math::F64]);
        let mut kernel = fold(&mut case, (kind, false), [&[batches], &[queries], &[keys], &[2], &[]], math);
        let scores = case.table(math.accumulator(), &[&kernel.batch, &kernel.queries, &kernel.keys], |i| {
            Scalar::Float(match (i / keys % 7, i % keys) {
                (0, _) | (1, ..330) => f64::NEG_INFINITY,
                (2, _) => f32::MIN.into(),
                (4 | 6, 300 | 590) => f64::INFINITY,
                (5, 3) | (5 | 6, 410) => f64::NAN,
                _ => (i * i % 101) as f64 / 8.0,
            })
        });
        case.load(scores);
        add_row_sums(&mut case, &mut kernel);
        kernel.score = case.take_program();
        case.step(Kernel::Attention(Box::new(kernel)));
        case.check(1e-5, 1e-5);
    }
}

/// The slope that is 1 only where a product has the very bits of its row's greatest.
fn winning_slope(case: &mut Case, kernel: &Attention) -> Option<Program> {
    let dtype = kernel.math.accumulator();
    Some(program(case, dtype, |case| {
        let max = case.load(kernel.row_max.clone().unwrap());
        let wins = case.apply(Func::Eq, &[0, max]);
        case.apply(Func::Cast(dtype), &[wins]);
    }))
}

#[test]
fn the_gradient_of_a_maximum_finds_the_same_products() {
    for (seed, (queries, depth)) in (0..).zip([(1, 40), (2, 300), (20, 40), (20, 300)].repeat(2)) {
        let mut case = Case::new(seed);
        let math = if seed < 4 { Math::F32 } else { Math::F64 };
        let kernel = fold(&mut case, KINDS[4], [&[], &[queries], &[30], &[depth], &[]], math);
        let slope = winning_slope(&mut case, &kernel);
        differentiate(&mut case, kernel, slope, ALL);
        case.check(1e-5, 1e-5);
    }
}

#[test]
fn rows_with_one_key_go_by_themselves() {
    for seed in 0..6 {
        let mut case = Case::new(seed);
        let math = [Math::F32, Math::F16, Math::F64][seed as usize % 3];
        let (mut kernel, dtype) =
            (fold(&mut case, KINDS[4], [&[2], &[70], &[90], &[5], &[]], math), math.accumulator());
        let rows = [&kernel.batch[..], &kernel.queries].concat();
        // The second batch has a few rows with more keys.
        let range = |row: i64| (row * 7 % 60, row * 7 % 60 + if row > 70 && row % 9 == 0 { 25 } else { 0 });
        let first = case.table(DType::I32, &[&rows], |row| Scalar::Int(range(row).0));
        let last = case.table(DType::I32, &[&rows], |row| Scalar::Int(range(row).1));
        kernel.key_range = Some(KeyRange { first, last });
        let mask = case.table(DType::Bool, &[&rows, &kernel.keys], |i| {
            (range(i / 90).0..=range(i / 90).1).contains(&(i % 90)).into()
        });
        let masked = |case: &mut Case, hidden| {
            let args = [case.load(mask.clone()), 0, case.constant(dtype, hidden)];
            case.apply(Func::Select, &args)
        };
        masked(&mut case, f64::NEG_INFINITY);
        let slope = program(&mut case, dtype, |case| _ = masked(case, 0.0));
        let for_keys = program(&mut case, dtype, |case| {
            let (value, to) = (masked(case, 0.0), case.output(dtype, &[&kernel.batch, &kernel.keys]));
            case.program.totals.push(Store::new(value, to.buffer, to.index));
        });
        if seed >= 3 {
            add_band(&mut case, &mut kernel);
        }
        differentiate_with(&mut case, kernel, Some(slope), ALL, [Program::default(), for_keys]);
        case.check(2e-5, 2e-5);
    }
}

#[test]
fn tiles_that_are_not_visible_are_skipped() {
    for seed in 0..10 {
        let mut case = Case::new(seed);
        let ((kind, has_values), keys) = (KINDS[seed as usize % 5], 300);
        let queries = [70, 3][seed as usize / 5];
        let mut kernel =
            fold(&mut case, (kind, has_values), [&[2, 2], &[queries], &[keys], &[2], &[2]], Math::F32);
        // Each batch has its own mask, for all its heads. One score is alone in its tile, and others share none.
        let is_visible = |i: i64| match (i / keys / queries, i / keys % queries, i % keys) {
            (0, query, key) => key < 5 || key > 260 + query / 2 || (query, key) == (2, 191),
            (_, query, key) => key / 64 == 1 + query / 64 * 2,
        };
        let roles: [&[Axis]; 3] = [&kernel.batch[..1], &kernel.queries, &kernel.keys];
        let mask = case.table(DType::Bool, &roles, |i| is_visible(i).into());
        let masked = |case: &mut Case, hidden| {
            let args = [case.load(mask.clone()), 0, case.constant(DType::F32, hidden)];
            case.apply(Func::Select, &args);
        };
        masked(&mut case, kind.hidden());
        let slope = program(&mut case, DType::F32, |case| masked(case, 0.0));
        let score = case.take_program();
        case.load(mask.clone());
        kernel.visible = Some(std::mem::replace(&mut case.program, score));
        differentiate(&mut case, kernel.clone(), Some(slope), ALL);
        case.check(2e-5, 2e-5);

        // No query sees these keys' tiles, so they are never multiplied.
        let executable = Engine::new(2).load(Arc::new(case.plan.clone())).unwrap();
        let clean = case.run(&executable).unwrap();
        let port = case.plan.inputs.iter().position(|port| port.buffer == kernel.k.buffer).unwrap();
        let mut values: Vec<_> = case.inputs[port].scalars().collect();
        let [start, step] =
            [&kernel.k.index.offset, &kernel.k.index.stride(kernel.keys[0])].map(Dim::generous);
        (64..128).for_each(|key| values[(start + key * step) as usize] = Scalar::Float(f64::NAN));
        case.inputs[port] = Tensor::from_scalars(DType::F32, values);
        let outputs = case.run(&executable).unwrap();
        assert!(outputs.iter().zip(&clean).all(|(got, clean)| got.bytes() == clean.bytes()), "seed {seed}");
    }
}

#[test]
fn the_gradient_of_a_matrix_is_stored_at_hidden_keys_too() {
    for (seed, (kind, depth)) in (0..).zip([(0, 2), (1, 2), (4, 2), (2, 260)]) {
        let mut case = Case::new(2 * seed);
        let mut kernel = fold(&mut case, KINDS[kind], [&[], &[3], &[70], &[depth], &[2]], Math::F32);
        kernel.band = Some(Band { first: None, last: Some(Affine::axis(kernel.queries[0])) });
        differentiate(&mut case, kernel, None, Wanted([false; 3], true));
        let executable = Engine::new(1).load(Arc::new(case.plan.clone())).unwrap();
        let (sizes, plan) = (Sizes::default(), &case.plan);
        let inputs: Vec<_> = case.inputs.iter().map(|input| &input.bytes()[..]).collect();
        let spoiled = |port: &Port| vec![0xff; plan.buffers[port.buffer].bytes(&sizes)];
        let mut outputs: Vec<_> = plan.outputs.iter().map(spoiled).collect();
        executable
            .run(&sizes, &inputs, &mut outputs.iter_mut().map(|bytes| &mut bytes[..]).collect::<Vec<_>>())
            .unwrap();
        let rows = outputs.last().unwrap().chunks(4 * 70);
        assert!(
            rows.len() == 3
                && rows.flat_map(|row| row[4 * 3..].as_chunks().0).all(|&x| f32::from_ne_bytes(x) == 0.0)
        );
    }
}

#[test]
fn a_wide_depth_goes_in_slices_and_blocks() {
    let shapes: [[&[i64]; 3]; 5] = [
        [&[], &[2], &[2050]],
        [&[], &[2050], &[1]],
        [&[2, 2], &[9], &[11]],
        [&[], &[18], &[70]],
        [&[2], &[5], &[2, 6]],
    ];
    for (seed, [batch, queries, keys]) in (0..).zip(shapes) {
        let mut case = Case::new(seed);
        let (math, depth) =
            [(Math::F32, 257), (Math::F32, 260), (Math::Bf16, 300), (Math::F32, 515), (Math::F64, 270)]
                [seed as usize];
        let mut kernel = fold(&mut case, KINDS[2], [batch, queries, keys, &[depth], &[]], math);
        if seed == 3 {
            kernel.band =
                Some(Band { first: None, last: Some(Affine::new(20, [(kernel.queries[0], Dim::new(2))])) });
        }
        add_row_sums(&mut case, &mut kernel);
        let (slope, reductions) = (bent_slope(&mut case, math.accumulator()), reductions(&mut case, &kernel));
        differentiate_with(&mut case, kernel, slope, Wanted([true; 3], seed == 4), reductions);
        case.check(1e-4, 5e-4);
    }
}

#[test]
fn a_head_takes_less_memory_than_its_weights() {
    const WORDS: i64 = 40_000;
    let mut case = Case::new(0);
    let [queries, keys, depth] = [4096, WORDS, 512].map(|extent| case.axes(&[extent]));
    // Binding reads no values, so one row of each matrix stands for them all.
    let mut kernel = fold(&mut case, KINDS[2], [&[], &[], &[], &[], &[]], Math::F32);
    let [q, k] = [(); 2].map(|()| case.input(DType::F32, &[&depth]));
    (kernel.row_max, kernel.row_log_sum, kernel.row_argmax) =
        (Some(case.output(DType::F32, &[&queries])), None, None);
    let slope = bent_slope(&mut case, DType::F32);
    differentiate(&mut case, Attention { queries, keys, depth, q, k, ..kernel }, slope, ALL);
    let executable = Engine::new(4).load(Arc::new(case.plan.clone())).unwrap();
    let (outcome, allocated, _) = measured(|| executable.prepare(&Sizes::default()));
    assert!(outcome.is_ok() && allocated < WORDS as usize * 512 * 4, "{allocated}");
}

#[test]
fn reductions_give_the_same_bits_every_time() {
    let mut case = Case::new(0);
    let kernel = fold(&mut case, KINDS[1], [&[5], &[200], &[100], &[8], &[8]], Math::F32);
    let reductions = reductions(&mut case, &kernel);
    differentiate_with(&mut case, kernel, None, ALL, reductions);
    let executable = Engine::new(3).load(Arc::new(case.plan.clone())).unwrap();
    let bits =
        || case.run(&executable).unwrap().iter().map(|output| output.bytes().clone()).collect::<Vec<_>>();
    let first = bits();
    assert!((0..10).all(|_| bits() == first));
}
