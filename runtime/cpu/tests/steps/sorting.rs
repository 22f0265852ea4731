//! Sorts, compaction and suppression.

use einfuse_plan::{DType, Dim, Kernel, Place, Routine, Scalar, Sort, Suppression, Tensor};

use crate::case::Case;

/// An even seed leaves the layouts alone, and these three take each number of threads on each instruction set.
fn check(routine: Routine, operands: &[Tensor]) {
    for seed in [0, 2, 4] {
        let mut case = Case::new(seed);
        let inputs = operands.iter().map(|operand| case.given(operand.clone())).collect();
        let (dtype, len) = routine.result(operands[0].dtype());
        let output = case.buffer(dtype, len.generous(), Place::Output(0));
        case.axes(&routine.extents().iter().map(Dim::generous).collect::<Vec<_>>());
        case.step(Kernel::Routine { routine: routine.clone(), inputs, output });
        case.check(0.0, 0.0);
    }
}

fn sort(rows: i64, columns: i64, count: i64, is_descending: bool) -> Routine {
    Routine::Sort(Sort { rows: rows.into(), columns: columns.into(), count: count.into(), is_descending })
}

/// With many ties, and one in eight at an edge of the type.
fn keys(dtype: DType, len: i64) -> Tensor {
    let (mut case, (least, greatest)) = (Case::new(len as u64), dtype.range());
    let edges = [0.0, -0.0, f64::NAN, -f64::NAN, 1e-40].map(|edge| Scalar::of(dtype, edge));
    let edges = [&edges[..], &[least, greatest]].concat();
    let plain = case.random(dtype, len);
    Tensor::from_scalars(
        dtype,
        plain.scalars().map(|key| if case.below(8) == 0 { case.pick(&edges) } else { key }),
    )
}

#[test]
fn every_way_of_sorting_is_stable_in_every_type() {
    for dtype in DType::ALL.into_iter().filter(|&dtype| dtype != DType::Bool) {
        for (rows, columns, count) in [(3, 1, 1), (5, 37, 8), (2, 45, 45), (2, 1300, 150), (1, 500, 480)] {
            for is_descending in [false, true] {
                check(sort(rows, columns, count, is_descending), &[keys(dtype, rows * columns)]);
            }
        }
    }
}

#[test]
fn threads_share_a_long_row() {
    const COLUMNS: i64 = 98_309;
    // In a rising row, every element passes the threshold.
    let rising = Tensor::from_scalars(DType::I64, (0..COLUMNS).map(|i| Scalar::Int(i / 3)));
    check(sort(1, COLUMNS, 300, true), &[rising]);
    for count in [40_000, COLUMNS] {
        check(sort(1, COLUMNS, count, false), &[keys(DType::F32, COLUMNS)]);
    }
}

#[test]
fn compaction_lists_the_flags_that_are_set() {
    for (len, every) in [(1, 1), (1, 2), (64, 1), (129, 3), (1000, 170)] {
        let flags = Tensor::from_scalars(DType::Bool, (1..=len).map(|i| (i % every == 0).into()));
        check(Routine::Compaction(len.into()), &[flags]);
    }
}

#[test]
fn suppression_keeps_the_best_of_overlapping_boxes() {
    let mut case = Case::new(0);
    let mut corners = |_| {
        let [top, left, height, width] = [30, 30, 9, 9].map(|limit| case.below(limit) as f32);
        [top, left, top + height, left + width]
    };
    let boxes = Tensor::vector((0..2 * 403).flat_map(&mut corners).collect());
    for (capacity, most, thresholds) in
        [(403, i64::MAX, [0.25, f32::NAN]), (403, 20, [0.0, -0.5]), (17, 99, [0.5, 0.9]), (5, -1, [0.5, 0.0])]
    {
        let [images, classes, n, capacity] = [2, 3, 403, capacity].map(Dim::new);
        let routine = Routine::Suppression(Suppression { images, classes, boxes: n, capacity });
        let limits = [Tensor::vector(thresholds.to_vec()), Tensor::vector(vec![most])];
        check(routine, &[[keys(DType::F32, 6 * 403), boxes.clone()], limits].concat());
    }
}
