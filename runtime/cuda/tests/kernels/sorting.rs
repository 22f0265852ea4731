//! Sorts, long scans, compaction and suppression.

use einfuse_plan::*;

use crate::harness::{check, check_on};
use crate::sketch::Sketch;

/// A number below `limit` that follows no pattern in `i`.
fn scattered(i: usize, limit: u64) -> u64 {
    ((i as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).swap_bytes().wrapping_mul(0xbf58_476d_1ce4_e5b9)
        >> 32)
        % limit
}

/// With many ties, and a few at the edges of the type.
fn key(dtype: DType, i: usize) -> Scalar {
    match scattered(i, 200) {
        0 => dtype.range().0,
        1 => dtype.range().1,
        2 => Scalar::of(dtype, f64::NAN),
        3 => Scalar::of(dtype, -0.0),
        number => Scalar::of(dtype, number as f64 - 100.0),
    }
}

fn sort(axes: &str, dtype: DType, is_descending: bool) -> Sketch {
    let mut s = Sketch::new(axes);
    let (input, output) = (s.input_of(dtype, "rc", |i| key(dtype, i)), s.output(DType::I64, "rk"));
    let sort = Sort { rows: s.extent("r"), columns: s.extent("c"), count: s.extent("k"), is_descending };
    s.routine(Routine::Sort(sort), &[input.buffer], output.buffer);
    s
}

#[test]
#[ignore = "needs NVRTC"]
fn short_rows_are_sorted_stably_in_every_kind_of_type() {
    for (axes, dtype, is_descending) in [
        ("r=70 c=8 k=2", DType::Bf16, true),
        ("r=3 c=128 k=8", DType::F16, true),
        ("r=5 c=45 k=45", DType::I8, false),
        ("r=2 c=300 k=300", DType::U64, true),
        ("r=2 c=200 k=200", DType::F64, false),
    ] {
        check(&sort(axes, dtype, is_descending), 108, 0.0, axes);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn the_tiles_of_long_rows_are_merged() {
    for axes in ["r=?3 c=?1 k=?1", "r=?2 c=?1025 k=?1025", "r=?2 c=?8300 k=?50", "r=?1 c=?9300 k=?8200"] {
        check_on("sm_90", &sort(axes, DType::F32, true), 132, 0.0, axes);
    }
    check(&sort("r=1 c=2100 k=2100", DType::I64, false), 108, 0.0, "64 bits");
}

#[test]
#[ignore = "needs NVRTC"]
fn blocks_share_a_long_scan() {
    let mut s = Sketch::new("r=2 c=?12301");
    let (input, output) = (s.input(DType::I64, "rc"), s.output(DType::I64, "rc"));
    let scan = Scan { reduction: Reduction::Sum, rows: s.extent("r"), columns: s.extent("c") };
    s.routine(Routine::Scan(scan), &[input.buffer], output.buffer);
    assert_eq!(check(&s, 108, 0.0, "a running sum"), "scan: 3 blocks to a row");
}

#[test]
#[ignore = "needs NVRTC"]
fn compaction_lists_the_flags_that_are_set() {
    for (axes, share) in [("c=?1", 0), ("c=?70", 10), ("c=?9001", 3)] {
        let mut s = Sketch::new(axes);
        let flags = s.input_of(DType::Bool, "c", |i| (scattered(i, 10) < share).into());
        let output = s.buffer(DType::I32, s.extent("c") + 1, Place::Output(0));
        s.routine(Routine::Compaction(s.extent("c")), &[flags.buffer], output);
        check(&s, 108, 0.0, axes);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn suppression_keeps_the_best_of_overlapping_boxes() {
    for (axes, most, thresholds) in [
        ("i=?1 c=?1 b=?700 k=?700", i64::MAX, [0.4, f64::NAN]),
        ("i=?2 c=?2 b=?1100 k=?90", 1000, [0.1, 80.0]),
        ("i=?1 c=?2 b=?40 k=?40", 3, [0.0, 0.0]),
    ] {
        let mut s = Sketch::new(&format!("{axes} x=4 t=2"));
        let corner =
            |i: usize| if i % 4 < 2 { scattered(i, 40) } else { scattered(i - 2, 40) + scattered(i, 9) };
        let inputs = [
            s.input_of(DType::F32, "icb", |i| key(DType::F32, i)),
            s.input_of(DType::F32, "ibx", |i| Scalar::Float(corner(i) as f64)),
            s.input_of(DType::F32, "t", |i| Scalar::Float(thresholds[i])),
            s.input_of(DType::I64, "", |_| Scalar::Int(most)),
        ];
        let [images, classes, boxes, capacity] = ["i", "c", "b", "k"].map(|axis| s.extent(axis));
        let routine = Routine::Suppression(Suppression { images, classes, boxes, capacity });
        let output = s.output(DType::I32, "ick").buffer;
        s.routine(routine, &inputs.map(|input| input.buffer), output);
        check(&s, 108, 0.0, axes);
    }
}
