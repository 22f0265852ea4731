//! Pointwise and row kernels, lookups and scans.

use std::sync::Arc;

use einfuse_cpu::{Engine, Error};
use einfuse_plan::{
    Affine, Bound, DType, Dim, Func, Kernel, Lookup, Op, Operand, Reduction, Routine, Scalar, Scan, Store,
};

use crate::case::Case;

const REDUCTIONS: [Reduction; 4] = [Reduction::Sum, Reduction::Product, Reduction::Max, Reduction::Min];

#[test]
fn pointwise_work_in_any_layout() {
    for seed in 0..120 {
        let mut case = Case::new(seed);
        let axes =
            case.role(&[&[], &[5], &[4099], &[700, 3], &[37, 70], &[3, 2, 32], &[2, 19, 1, 45], &[130, 150]]);
        let dtype = case.pick(&[DType::F32, DType::F32, DType::F16, DType::F64, DType::I32, DType::U8]);
        let some: Vec<_> = axes.iter().copied().filter(|_| case.below(2) == 0).collect();
        let (x, y) = (case.load_input(dtype, &[&axes]), case.load_input(dtype, &[&some]));
        let index = case.layout(&[&some]).0;
        let (index, limit) =
            (case.program.push(DType::I64, Op::Index(index)), case.constant(DType::I64, 9.0));
        let (early, product) = (case.apply(Func::Lt, &[index, limit]), case.apply(Func::Mul, &[x, y]));
        let chosen = case.apply(Func::Select, &[early, y, product]);
        [x, y, chosen, product].into_iter().for_each(|value| case.store(value, dtype, &[&axes]));
        case.loop_step(&axes, &[]);
        case.check(0.0, 0.0);
    }
}

#[test]
fn columns_are_totalled_beside_the_work_on_rows() {
    for seed in 0..40 {
        let mut case = Case::new(seed);
        let (rows, columns): (&[i64], &[i64]) =
            case.pick(&[(&[3][..], &[5000][..]), (&[4, 90], &[70]), (&[700], &[2, 19]), (&[1], &[33])]);
        let (rows, columns) = (case.axes(rows), case.axes(columns));
        let (mut x, by_row) =
            (case.load_input(DType::Bf16, &[&rows, &columns]), case.load_input(DType::F32, &[&rows]));
        if case.below(2) == 0 {
            let max = case.program.push(DType::F32, Op::Reduce(Reduction::Max, x));
            x = case.apply(Func::Mul, &[x, max]);
            case.store(max, DType::F32, &[&rows]);
        }
        for (value, dtype) in [(x, DType::F32), (by_row, DType::Bf16)] {
            let to = case.output(dtype, &[&columns]);
            case.program.totals.push(Store::new(value, to.buffer, to.index));
        }
        case.loop_step(&rows, &columns);
        case.check(1e-5, 1e-4);
    }
}

#[test]
fn padded_windows_are_pooled() {
    for seed in 0..60 {
        let mut case = Case::new(seed);
        let (pixels, channels) = (case.pick(&[5, 12, 40]), case.pick(&[1, 3, 20, 70]));
        let (stride, padding, dtype) =
            (case.pick(&[1, 2, -1]), case.pick(&[0, 1, 4]), case.pick(&[DType::F32, DType::F16, DType::I8]));
        let (rows, taps) = (case.axes(&[6, pixels, channels]), case.axes(&[3, 2]));
        let image = case.input(dtype, &[&rows]);
        let pixel = |axis: usize| {
            Affine::new(
                if stride < 0 { 5 } else { -padding },
                [(axis, Dim::new(stride)), (taps[axis], Dim::ONE)],
            )
        };
        let index = image.index.substitute(|axis| if axis < 2 { pixel(axis) } else { Affine::axis(axis) });
        let bounds =
            [0, 1].map(|axis| Bound { coordinate: pixel(axis), limit: case.extents[axis].into() }).into();
        let fill = if dtype.is_float() { Scalar::Float(f32::MIN.into()) } else { Scalar::Int(-128) };
        let from = Operand { buffer: image.buffer, index, bounds };
        let x = case.program.push(dtype.computed(), Op::Load { from, lookups: vec![], fill });
        let max = case.program.push(dtype.computed(), Op::Reduce(Reduction::Max, x));
        case.store(max, dtype.computed(), &[&rows]);
        case.loop_step(&rows, &taps);
        case.check(0.0, 0.0);
    }
}

#[test]
fn every_reduction_along_and_across_short_and_long_rows() {
    for seed in 0..160 {
        let mut case = Case::new(seed);
        let (rows, columns): (&[i64], &[i64]) = case.pick(&[
            (&[][..], &[9001][..]),
            (&[3], &[5000]),
            (&[40], &[300]),
            (&[2, 150], &[3]),
            (&[7], &[5, 13]),
            (&[5], &[1]),
        ]);
        let (rows, columns) = (case.axes(rows), case.axes(columns));
        let dtype = case.pick(&[DType::F32, DType::F32, DType::F64, DType::I16, DType::U64, DType::Bool]);
        let x = case.load_input(dtype, &[&rows, &columns]);
        let per_row = case.load_input(dtype, &[&rows]);
        for reduction in REDUCTIONS.into_iter().filter(|reduction| reduction.func().accepts(dtype)) {
            for x in [x, per_row].into_iter().take(if reduction == Reduction::Product { 1 } else { 2 }) {
                let folded = case.program.push(dtype, Op::Reduce(reduction, x));
                case.store(folded, dtype, &[&rows]);
            }
        }
        case.loop_step(&rows, &columns);
        case.check(1e-5, 1e-4);
    }
}

#[test]
fn a_layer_norm_reduces_twice() {
    for seed in 0..40 {
        let mut case = Case::new(seed);
        let (rows, columns) = (case.role(&[&[2], &[2, 9]]), case.role(&[&[7], &[384], &[5, 900]]));
        let x = case.load_input(DType::F32, &[&rows, &columns]);
        let count =
            case.constant(DType::F32, columns.iter().map(|&axis| case.extents[axis] as f64).product());
        let mean_of = |case: &mut Case, x| {
            let sum = case.program.push(DType::F32, Op::Reduce(Reduction::Sum, x));
            case.apply(Func::Div, &[sum, count])
        };
        let mean = mean_of(&mut case, x);
        let centred = case.apply(Func::Sub, &[x, mean]);
        let square = case.apply(Func::Mul, &[centred, centred]);
        let variance = mean_of(&mut case, square);
        let deviation = case.apply(Func::Sqrt, &[variance]);
        let (normal, gain) =
            (case.apply(Func::Div, &[centred, deviation]), case.load_input(DType::F32, &[&columns]));
        let y = case.apply(Func::Mul, &[normal, gain]);
        case.store(y, DType::F32, &[&rows, &columns]);
        case.store(y, DType::Bf16, &[&rows, &columns]);
        case.store(mean, DType::F32, &[&rows]);
        case.loop_step(&rows, &columns);
        case.check(1e-5, 1e-6);
    }
}

#[test]
fn neighbouring_channels_are_reduced_with_their_pixels() {
    for (seed, sizes) in
        (0..).zip([[9, 2, 3], [40, 5, 10], [200, 33, 4], [100, 3, 64], [130, 70, 3]].repeat(4))
    {
        let mut case = Case::new(seed);
        let (images, axes) = (case.axes(&[2]), case.axes(&sizes));
        let (rows, columns) = ([images[0], axes[1]], [axes[0], axes[2]]);
        let dtype = case.pick(&[DType::F32, DType::F32, DType::F64]);
        let from = case.table(dtype, &[&images, &axes], |i| Scalar::Float((i * i % 101) as f64 / 50.0));
        let x = case.load(from);
        let max = case.program.push(dtype, Op::Reduce(Reduction::Max, x));
        let exponentials = case.program.push(dtype, Op::SumExp { x, max });
        let shifted = case.apply(Func::Sub, &[x, max]);
        let sum = case.program.push(dtype, Op::Reduce(Reduction::Sum, shifted));
        let y = case.apply(Func::Div, &[shifted, sum]);
        case.store(y, dtype, &[&images, &axes]);
        [max, exponentials, sum].into_iter().for_each(|value| case.store(value, dtype, &[&rows]));
        case.loop_step(&rows, &columns);
        case.check(1e-5, 0.0);
    }
}

#[test]
fn a_softmax_keeps_infinities_and_nan_apart() {
    for (length, across, dtype) in [
        (20, false, DType::F32),
        (9000, false, DType::F32),
        (300, true, DType::F32),
        (5000, false, DType::F64),
    ] {
        let mut case = Case::new(0);
        let (rows, columns) = (case.axes(&[16]), case.axes(&[length]));
        let roles = if across { [&columns[..], &rows] } else { [&rows[..], &columns] };
        let from = case.table(dtype, &roles, |i| {
            let (row, column) = if across { (i % 16, i / 16) } else { (i / length, i % length) };
            Scalar::Float(match (row, column == length - 2) {
                (0, _) | (1, false) => f64::NEG_INFINITY,
                (2, true) => f64::INFINITY,
                (3, true) => f64::NAN,
                (4, _) => f32::MIN.into(),
                _ => (column * (row - 10)) as f64 / length as f64,
            })
        });
        let x = case.load(from);
        let max = case.program.push(dtype, Op::Reduce(Reduction::Max, x));
        let sum = case.program.push(dtype, Op::SumExp { x, max });
        let shifted = case.apply(Func::Sub, &[x, max]);
        let weight = case.apply(Func::Exp, &[shifted]);
        let y = case.apply(Func::Div, &[weight, sum]);
        case.store(y, dtype, &roles);
        [max, sum].into_iter().for_each(|value| case.store(value, dtype, &[&rows]));
        case.loop_step(&rows, &columns);
        case.check(3e-6, 0.0);
    }
}

#[test]
fn a_sum_of_a_million_terms_stays_accurate() {
    let mut case = Case::new(0);
    let columns = case.axes(&[1 << 20]);
    let from = case.table(DType::F32, &[&columns], |_| Scalar::Float(0.1));
    let x = case.load(from);
    let sum = case.program.push(DType::F32, Op::Reduce(Reduction::Sum, x));
    case.store(sum, DType::F32, &[]);
    case.loop_step(&[], &columns);
    case.check(2e-6, 0.0);
}

/// A lookup in a table of 11 rows, by positions that vary along `axes`.
fn lookup(case: &mut Case, axes: &[usize], stride: i64, position: impl Fn(i64) -> i64) -> Lookup {
    let from = case.table(DType::I64, &[axes], |i| Scalar::Int(position(i)));
    Lookup { position: case.load(from), extent: 11.into(), stride: stride.into() }
}

fn gather(seed: u64, position: impl Fn(i64) -> i64) -> Case {
    let mut case = Case::new(seed);
    let (axes, dtype) = (case.axes(&[3, 9, 40]), case.pick(&DType::ALL));
    let (looked_up, direct) =
        case.pick(&[(&axes[..2], &axes[2..]), (&axes[..], &axes[..1]), (&axes[2..], &axes[..2])]);
    let (index, len) = case.layout(&[direct]);
    let table = case.random(dtype, 11 * len);
    let (from, lookups) =
        (Operand::new(case.given(table), index), vec![lookup(&mut case, looked_up, len, position)]);
    let value = case.program.push(dtype.computed(), Op::Load { from, lookups, fill: Scalar::Int(0) });
    case.store(value, dtype, &[&axes]);
    case.loop_step(&axes, &[]);
    case
}

#[test]
fn lookups_count_from_either_end() {
    (0..60).for_each(|seed| gather(seed, |i| i * 7 % 22 - 11).check(0.0, 0.0));
}

#[test]
fn a_lookup_out_of_range_fails_the_run() {
    for (seed, position) in (0..12).zip([11, -12, i64::MAX, i64::MIN].into_iter().cycle()) {
        let case = gather(seed, |i| if i == 20 { position } else { 0 });
        let outcome = case.run(&Engine::new(2).load(Arc::new(case.plan.clone())).unwrap());
        let (buffer, place) = ("b0".into(), "step 0".into());
        assert_eq!(outcome, Err(Error::Lookup { buffer, position, extent: 11, place }));
    }
}

#[test]
fn scatters_replace_or_combine_in_order() {
    for seed in 0..80 {
        let mut case = Case::new(seed);
        let (axes, dtype) =
            (case.axes(&[30, 300]), case.pick(&[DType::F32, DType::F16, DType::I8, DType::I64]));
        let combine = case.pick(&[None, Some(Reduction::Sum), Some(Reduction::Max)]);
        let (value, (index, len)) = (case.load_input(dtype, &[&axes]), case.layout(&[&axes[1..]]));
        let along = case.pick(&[&axes[..1], &axes[..]]);
        let lookups = vec![lookup(&mut case, along, len, |i| i * 5 % 22 - 11)];
        let buffer = case.buffer(dtype, 11 * len, einfuse_plan::Place::Output(0));
        case.program.stores.push(Store { lookups, combine, ..Store::new(value, buffer, index) });
        case.loop_step(&axes, &[]);
        case.check(0.0, 0.0);
    }
}

#[test]
fn scans_carry_from_tile_to_tile() {
    for (dtype, reduction) in [DType::F32, DType::F64, DType::I32, DType::U64]
        .into_iter()
        .flat_map(|dtype| REDUCTIONS.map(|fold| (dtype, fold)))
    {
        let mut case = Case::new(0);
        let axes = case.axes(&[5, 4500]);
        let (input, output) = (case.input(dtype, &[&axes]).buffer, case.output(dtype, &[&axes]).buffer);
        let routine = Routine::Scan(Scan { reduction, rows: Dim::new(5), columns: Dim::new(4500) });
        case.step(Kernel::Routine { routine, inputs: vec![input], output });
        case.check(1e-7, 1e-40);
    }
}
