//! Rounded lengths are derived dimensions: one graph gives, at each size, what a graph for that size alone gives.

use einfuse_core::{DType, Sizes};
use einfuse_ir::{Graph, reference};

use crate::author::*;

/// A model of `x[1, 2, n]`, with filters `w1` to `w3` of that many taps.
fn model(nodes: &[&str]) -> Draft {
    let draft = Draft::new(nodes).input("x", DType::F32, "1, 2, n");
    let draft =
        (1..4).fold(draft, |draft, taps| draft.weight(&format!("w{taps}"), noise(&[2, 2, taps], taps)));
    [0, 1, 2, 7].into_iter().fold(draft, |draft, n| draft.weight(&format!("i{n}"), ints(&[n])))
}

/// Checks the graph that is built for one size at all the small sizes that it admits, and gives its guards.
#[track_caller]
fn guards(draft: &Draft, built_for: i64) -> String {
    let (graph, source) = (draft.build(&[("n", built_for)]).unwrap(), draft.open().unwrap());
    for n in 1..45 {
        let sizes = Sizes::from_iter([("n", n)]);
        if graph.facts.guards().iter().all(|guard| guard.holds(&sizes)) {
            let pinned =
                einfuse_ir::Request { sizes: sizes.clone(), pinned: vec!["n".into()], ..Default::default() };
            let run = |graph: &Graph| {
                reference::run(graph, &sizes, &[("x".into(), noise(&[1, 2, n as usize], 0))])
                    .unwrap()
                    .remove(0)
                    .1
            };
            let expected = run(&einfuse_ir::build(&source, &pinned).unwrap());
            assert_close(&run(&graph), expected.shape(), &values(&expected));
        }
    }
    graph.facts.guards().iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

#[test]
fn the_arms_of_a_residual_block_agree() {
    let draft = model(&[
        "a = Conv(x, w3) strides=[2] pads=[1,1]",
        "b = Conv(a, w3) strides=[2] auto_pad=SAME_UPPER",
        "c = Conv(x, w1) strides=[4] auto_pad=SAME_LOWER",
        "y = Add(b, c)",
    ]);
    assert_eq!([1, 8, 13].map(|n| guards(&draft, n)), ["", "", ""]);
}

#[test]
fn pools_need_only_room_for_a_window() {
    for pool in ["MaxPool", "LpPool", "AveragePool"] {
        for (options, guard) in [
            ("kernel_shape=[3] strides=[2]", "n >= 3"),
            ("kernel_shape=[2] strides=[3] ceil_mode=1", ""),
            ("kernel_shape=[2] strides=[2] pads=[1,1] ceil_mode=1", ""),
            ("kernel_shape=[3] strides=[2] dilations=[2] pads=[2,2]", ""),
            ("kernel_shape=[3] strides=[2] auto_pad=SAME_LOWER", ""),
        ] {
            assert_eq!(guards(&model(&[&format!("y = {pool}(x) {options}")]), 12), guard, "{pool} {options}");
        }
    }
}

#[test]
fn a_skip_connection_asks_for_a_multiple() {
    let draft = model(&[
        "half = MaxPool(x) kernel_shape=[2] strides=[2]",
        "quarter = MaxPool(half) kernel_shape=[2] strides=[2]",
        "up = ConvTranspose(quarter, w2) strides=[2]",
        "joined = Add(half, up)",
        "whole = ConvTranspose(joined, w2) strides=[2]",
        "y = Concat(x, whole) axis=1",
    ]);
    assert_eq!(guards(&draft, 8), "n = 4*(n//4), n >= 4");
}

#[test]
fn a_reshape_into_patches_asks_for_a_multiple() {
    let draft = model(&["y = Reshape(x, shape)"]).weight("shape", ints(&[-1, 6]));
    assert_eq!(guards(&draft, 9), "n = 3*(n//3), n >= 3");
}

#[test]
fn padding_to_whole_windows_needs_no_guard() {
    let draft = model(&[
        "a = Conv(x, w3) strides=[2] pads=[1,1]",
        "length = Shape(a) start=2",
        "rest = Mod(length, i7)",
        "missing = Sub(i7, rest)",
        "amount = Mod(missing, i7)",
        "pads = Concat(i0, amount) axis=0",
        "padded = Pad(a, pads, , i2)",
        "whole = Shape(padded) start=2",
        "count = Div(whole, i7)",
        "shape = Concat(i1, i2, count, i7) axis=0",
        "windows = Reshape(padded, shape)",
        "mixed = Softmax(windows)",
        "flat = Concat(i1, i2, whole) axis=0",
        "row = Reshape(mixed, flat)",
        "y = Slice(row, i0, length, i2)",
    ]);
    assert_eq!([1, 14, 20].map(|n| guards(&draft, n)), ["", "", ""]);
}

#[test]
fn the_remainder_of_a_negative_length_needs_no_guard() {
    let draft = model(&[
        "length = Shape(x) start=2",
        "negative = Neg(length)",
        "amount = Mod(negative, i7)",
        "pads = Concat(i0, amount) axis=0",
        "y = Pad(x, pads, , i2)",
    ]);
    assert_eq!([7, 10].map(|n| guards(&draft, n)), ["", ""]);
    assert_eq!(draft.build(&[("n", 7)]).unwrap().outputs[0].shape[2].to_string(), "7*((n + 6)//7)");
}

#[test]
fn a_length_comes_back_from_floats() {
    for (arithmetic, rounding) in [("Div", "Ceil"), ("Div", "Floor"), ("Mul", "Identity")] {
        let draft = model(&[
            "length = Shape(x) start=2",
            "float = Cast(length) to=1",
            &format!("scaled = {arithmetic}(float, factor)"),
            &format!("rounded = {rounding}(scaled)"),
            "amount = Cast(rounded) to=7",
            "pads = Concat(i0, amount) axis=0",
            "y = Pad(x, pads, , i2)",
        ]);
        let found = guards(&draft.weight("factor", floats(&[], &[1.75])), 10);
        assert!(found.split(", ").all(|guard| guard.contains("<=")), "{found}");
    }
}

#[test]
fn a_whole_number_may_be_added_to_a_rounded_float() {
    let draft = model(&[
        "length = Shape(x) start=2",
        "float = Cast(length) to=1",
        "frames = Div(float, five)",
        "more = Add(frames, five)",
        "rounded = Ceil(more)",
        "amount = Cast(rounded) to=7",
        "pads = Concat(i0, amount) axis=0",
        "y = Pad(x, pads, , i2)",
    ]);
    assert_eq!(guards(&draft.weight("five", floats(&[], &[5.0])), 10), "n <= 4194279");
}

#[test]
fn a_shift_below_its_length_is_its_own_remainder() {
    let draft =
        model(&["length = Shape(x) start=2", "shift = Mod(i2, length)", "y = Slice(x, shift, length, i2)"]);
    assert_eq!(guards(&draft, 10), "n >= 3");
}

#[test]
fn pads_stay_open_however_many_terms_they_have() {
    let draft = model(&[
        "a = Conv(x, w3) strides=[4] pads=[1,1]",
        "length = Shape(a) start=2",
        "odd = Mod(length, i2)",
        "amount = Add(odd, i1)",
        "pads = Concat(amount, amount, amount, amount, amount, amount) axis=0",
        "y = Pad(a, pads)",
    ]);
    assert_eq!(guards(&draft, 10), "");
}

#[test]
fn a_scale_is_a_fraction_only_if_it_rounds_like_one() {
    for (scale, is_open) in
        [(0.5, true), (1.5, true), (0.7, true), (0.6, true), (1.0 / 3.0, true), (1.3, false)]
    {
        let draft = model(&["y = Resize(x, , scales) mode=linear"]);
        let draft = draft.weight("scales", floats(&[3], &[1.0, 1.0, scale]));
        assert_eq!(!guards(&draft, 10).contains("n = 10"), is_open, "{scale}");
        let length = &draft.build(&[("n", 10)]).unwrap().outputs[0].shape[2];
        let is_exact = |n: i64| length.eval_with(|_| n) == (n as f32 * scale as f32) as i64;
        assert!(!is_open || (1..100_000).all(is_exact), "{scale}");
    }
}

#[test]
fn a_pinned_quotient_admits_every_size_that_rounds_to_it() {
    let draft = model(&["a = MaxPool(x) kernel_shape=[4] strides=[4]", "y = MatMul(a, w2)"]);
    assert_eq!(guards(&draft, 9), "n//4 = 2");
}

#[test]
fn only_the_factor_that_must_be_one_is_pinned() {
    let draft = Draft::new(&[
        "a = MaxPool(x) kernel_shape=[3,2] strides=[3,2]",
        "width = Shape(a) start=3",
        "shape = Concat(lead, width) axis=0",
        "y = Reshape(a, shape)",
    ]);
    let draft = draft.input("x", DType::F32, "batch, 2, h, w").weight("lead", ints(&[0, 2]));
    let graph = draft.build(&[("batch", 1), ("h", 4), ("w", 9)]).unwrap();
    assert_eq!(format!("{:?}", graph.outputs[0].shape), "[batch, 2, w//2]");
}

#[test]
fn a_choice_by_a_remainder_is_guarded_only_for_a_shape() {
    let with = |last: &[&str]| {
        let choice = ["length = Shape(x) start=2", "rest = Mod(length, i7)", "few = Min(rest, i2)"];
        model(&[&choice, last].concat())
    };
    assert_eq!(guards(&with(&["factor = Cast(few) to=1", "y = Mul(x, factor)"]), 12), "");
    let padded = with(&["pads = Concat(i0, few) axis=0", "y = Pad(x, pads, , i2)"]);
    assert_eq!(guards(&padded, 12), "7*(n//7) + 3 <= n");
}
