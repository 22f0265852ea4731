//! Lengths stay symbolic, and are guarded or fixed only where they must be.

use einfuse_core::DType;
use einfuse_ir::{Graph, Source, reference};

use crate::author::*;

/// The first output's shape, and the guards.
fn summary(graph: &Graph) -> String {
    let guards: Vec<String> = graph.facts.guards().iter().map(ToString::to_string).collect();
    format!("{:?} {}", graph.outputs[0].shape, guards.join(", ")).trim().into()
}

fn slice(start: i64, end: i64, step: i64) -> Draft {
    let draft = Draft::new(&["y = Slice(x, start, end, , step)"]).input("x", DType::F32, "n");
    draft.weight("start", ints(&[start])).weight("end", ints(&[end])).weight("step", ints(&[step]))
}

#[test]
fn open_axes_get_names() {
    let draft = Draft::new(&["y = Neg(x)"]).input("x", DType::F32, "?, -1, past + 1, x_dim0");
    let dims: Vec<String> =
        draft.open().unwrap().signature().dims.iter().map(|dim| dim.0.to_string()).collect();
    assert_eq!(dims, ["x_dim0_", "x_dim1", "past + 1", "x_dim0"]);
}

#[test]
fn slices_to_the_end_need_no_guard() {
    for n in [1, 7] {
        let summary = |draft: Draft| summary(&draft.build(&[("n", n)]).unwrap());
        assert_eq!(summary(slice(0, i64::MAX, 1)), "[n]");
        assert_eq!(summary(slice(-1, i64::MAX, 1)), "[1]");
        assert_eq!(summary(slice(-1, i64::MIN, -1)), "[n]");
    }
    assert_eq!(summary(&slice(0, i64::MAX, 2).build(&[("n", 7)]).unwrap()), "[(n + 1)//2]");
}

/// What a slice takes, by the letter of the specification.
fn sliced(n: i64, start: i64, end: i64, step: i64) -> Vec<f64> {
    let from_front = |bound: i64| if bound < 0 { bound + n } else { bound };
    let (low, high) = if step > 0 { (0, n) } else { (-1, n - 1) };
    let (start, end) = (from_front(start).clamp(0, high), from_front(end).clamp(low, high));
    let taken = (0..).map(|i| start + i * step).take_while(|&at| if step > 0 { at < end } else { at > end });
    taken.map(|at| at as f64).collect()
}

#[test]
fn a_slice_is_right_at_every_size_that_its_guards_admit() {
    let bounds = [i64::MIN, -4, -2, -1, 0, 1, 3, i64::MAX];
    for (start, end) in bounds.into_iter().flat_map(|start| bounds.map(|end| (start, end))) {
        for (step, built_for) in [-2, -1, 1, 3].into_iter().flat_map(|step| [1, 3, 6].map(|n| (step, n))) {
            let graph = slice(start, end, step).build(&[("n", built_for)]).unwrap();
            for n in 1..8 {
                let sizes = [("n", n)].into_iter().collect();
                let is_admitted = graph.facts.guards().iter().all(|guard| guard.holds(&sizes));
                assert!(is_admitted || n != built_for);
                if is_admitted {
                    let y = reference::run(&graph, &sizes, &[("x".into(), counting(&[n as usize]))]).unwrap();
                    assert_eq!(values(&y[0].1), sliced(n, start, end, step), "{start}:{end}:{step} of {n}");
                }
            }
        }
    }
}

#[test]
fn exporters_shape_arithmetic_stays_symbolic_from_size_one() {
    let draft = Draft::new(&[
        "lead = Shape(x) end=2",
        "shape = Concat(lead, heads) axis=0",
        "split = Reshape(x, shape)",
        "length = Shape(x) start=1 end=2",
        "used = Slice(table, zero, length)",
        "sum = Add(split, used)",
        "target = Shape(sum)",
        "is_open = Equal(target, minus_one)",
        "filled = Where(is_open, one, target)",
        "y = Expand(sum, filled)",
    ]);
    let draft = draft.input("x", DType::F32, "batch, sequence, 8").weight("table", noise(&[512, 2, 4], 0));
    let draft = draft.weight("heads", ints(&[-1, 4])).weight("zero", ints(&[0]));
    let draft = draft.weight("minus_one", int(-1)).weight("one", int(1));
    for (batch, sequence) in [(1, 1), (3, 512)] {
        let graph = draft.build(&[("batch", batch), ("sequence", sequence)]).unwrap();
        assert_eq!(summary(&graph), "[batch, sequence, 2, 4] sequence <= 512");
    }
}

#[test]
fn a_range_of_floats_up_to_a_length_stays_symbolic() {
    let draft = Draft::new(&["size = Size(x)", "limit = Cast(size) to=1", "y = Range(zero, limit, one)"]);
    let draft = draft.input("x", DType::F32, "n").weight("zero", floats(&[], &[0.0]));
    assert_eq!(summary(&draft.weight("one", floats(&[], &[1.0])).build(&[("n", 5)]).unwrap()), "[n]");
}

#[test]
fn a_relation_between_names_is_solved() {
    let draft = Draft::new(&["keys = Concat(past, new) axis=0", "y = Mul(keys, mask)"]);
    let draft = draft.input("past", DType::F32, "past").input("new", DType::F32, "1");
    let graph = draft.input("mask", DType::F32, "total").build(&[("past", 4), ("total", 5)]).unwrap();
    assert_eq!(summary(&graph), "[past + 1] total = past + 1");
}

#[test]
fn images_stay_symbolic_through_unit_strides_and_whole_scales() {
    let draft = Draft::new(&[
        "a = Conv(x, w) auto_pad=SAME_UPPER",
        "b = AveragePool(a) kernel_shape=[3] pads=[1,1]",
        "c = ConvTranspose(b, w) strides=[2] pads=[1,0]",
        "y = Resize(c, , scales) mode=linear",
    ]);
    let draft = draft.input("x", DType::F32, "batch, 2, width").weight("w", noise(&[2, 2, 3], 0));
    let graph = draft.weight("scales", floats(&[3], &[1.0, 1.0, 2.0])).build(&[("batch", 1), ("width", 9)]);
    assert_eq!(summary(&graph.unwrap()), "[batch, 2, 4*width]");
}

#[test]
fn an_input_that_decides_a_shape_is_fixed() {
    let draft =
        Draft::new(&["y = Reshape(x, shape)"]).input("x", DType::F32, "6").input("shape", DType::I64, "2");
    let model = draft.open().unwrap();
    let graph = einfuse_ir::build(&model, &request(&model, &[("shape", ints(&[-1, 2]))])).unwrap();
    assert_eq!(summary(&graph), "[3, 2]");
    assert_eq!(graph.fixed_inputs, [("shape".into(), ints(&[-1, 2]))]);
}

#[test]
fn an_empty_cache_joins_nothing() {
    let draft = Draft::new(&["y = Concat(past, x) axis=0"]).input("past", DType::F32, "past, 2");
    let y = draft.run(&[("past", counting(&[0, 2])), ("x", counting(&[1, 2]))]).unwrap();
    assert_close(&y[0], &[1, 2], &[0.0, 1.0]);
}

#[test]
fn a_fixed_input_is_copied() {
    let draft = Draft::new(&["y = ConstantOfShape(shape)"]).input("shape", DType::I64, "2");
    let (model, given) = (draft.open().unwrap(), ints(&[3, 2]));
    let graph = einfuse_ir::build(&model, &request(&model, &[("shape", given.clone())])).unwrap();
    assert_ne!(graph.fixed_inputs[0].1.bytes().as_ptr(), given.bytes().as_ptr());
}

#[test]
fn only_the_strongest_of_like_guards_is_kept() {
    let draft = Draft::new(&["a = Gather(x, one)", "b = Gather(x, five)", "y = Add(a, b)"]);
    let draft = draft.input("x", DType::F32, "n").weight("one", int(1)).weight("five", int(5));
    assert_eq!(summary(&draft.build(&[("n", 9)]).unwrap()), "[] n >= 6");
}

#[test]
fn a_range_whose_length_would_overflow_is_refused() {
    assert_refused(try_apply("y = Range(a, b, c)", &[i64::MIN, i64::MAX, 1 << 62].map(int)), &["2^61"]);
}
