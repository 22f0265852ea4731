//! Plain and per-head products.

use einfuse_plan::*;

use super::{check, check_any, check_tilings, compare, engine};
use crate::harness::{on_cpu, tolerance};
use crate::matmul::{plain, product};
use crate::sketch::{Sketch, apply, with_constant};

#[test]
#[ignore = "needs NVRTC"]
fn every_tiling_is_right() {
    let streamed = plain("m=270 n=264 k=584", Math::F16, ["mk", "kn", "mn"]);
    check_tilings(&streamed, 3.0 * tolerance(Math::F16), "streamed");
}

#[test]
#[ignore = "needs NVRTC"]
fn operands_and_results_may_lie_either_way() {
    for (axes, layouts) in [
        ("b=2 m=72 n=40 k=56", ["bkm", "bnk", "bmn"]),
        ("b=2 g=3 m=200 n=136 k=264", ["gkbm", "bkn", "nbgm"]),
        ("b=3 m=?700 n=128 k=128", ["mbk", "bkn", "mbn"]),
        ("m=50 n=70 k=16", ["mk", "nk", "mn"]),
        ("m=?50 n=71 k=?320", ["mk", "nk", "mn"]),
    ] {
        let ran = check_any(&plain(axes, Math::Bf16, layouts), 4, tolerance(Math::Bf16), axes);
        // Rows of a named length might not be aligned, and cannot be padded.
        assert_eq!(ran.contains("wgmma"), !axes.contains("k=?"), "{ran}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn operands_that_no_map_describes_are_packed() {
    let mut s = Sketch::new("b=2 m=9 y=7 n=48 k=27");
    let operands = [s.input(DType::F32, "ybmk"), s.input(DType::F16, "bnk")];
    product(&mut s, Math::F16, operands, "bmyn", Form::PerHead);
    assert!(check(&s, 4, tolerance(Math::F16), "inputs").contains("2 of its operands packed"));

    // A long row of an odd length is packed in wide pieces, beside a product that splits its depth.
    let ran = check(
        &plain("m=20 n=16 k=2101", Math::F16, ["mk", "kn", "mn"]),
        4,
        5.0 * tolerance(Math::F16),
        "odd",
    );
    assert!(ran.contains("1 of its operands packed") && ran.contains("depth split"), "{ran}");

    let mut s = Sketch::new("m=40 n=48 k=27");
    let operands = [s.input(DType::F16, "km"), s.weight(DType::F32, "nk")];
    product(&mut s, Math::F16, operands, "mn", Form::Plain);
    assert!(!check(&s, 4, tolerance(Math::F16), "a weight").contains("packed"));
}

#[test]
#[ignore = "needs NVRTC"]
fn maps_follow_new_sizes_and_a_moving_arena_into_graphs() {
    let mut s = Sketch::new("b=?1 m=?1 n=64 k=72");
    let operands = [s.input(DType::F32, "bmk"), s.input(DType::F16, "bkn")];
    product(&mut s, Math::F16, operands, "bmn", Form::Plain);
    let engine = engine(4);
    let executable = engine.load(s.plan()).unwrap();
    let loaded = engine.counters();
    for (batch, rows) in [(1, 40), (2, 3), (3, 300), (1, 40)] {
        s.sizes = [("b", batch), ("m", rows)].into_iter().collect();
        for _ in 0..3 {
            let ran = compare(&executable, &s, &on_cpu(&s, &s.sizes), tolerance(Math::F16), "rebound");
            assert_eq!(ran.contains("wgmma"), rows > 16, "{ran}");
        }
    }
    assert!(engine.counters().graphs_replayed >= 4);
    assert_eq!(engine.counters().kernels_compiled, loaded.kernels_compiled);
}

#[test]
#[ignore = "needs NVRTC"]
fn only_compute_capability_9_0_gets_wgmma() {
    engine(1);
    let plan = plain("m=64 n=64 k=64", Math::Bf16, ["mk", "kn", "mn"]).plan();
    for capability in [89, 90, 100, 120] {
        let kernels = crate::harness::assemble_plan(&plan, capability).unwrap();
        assert_eq!(kernels.iter().any(|kernel| kernel.ptx.contains("wgmma")), capability == 90);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_quotient_that_is_floored_is_exact() {
    // In f32, 41 times the reciprocal of 41 is below 1.
    let (mut s, mut epilogue) = (Sketch::new("m=40 n=16 k=41"), Program::default());
    let [a, b] = ["mk", "kn"].map(|layout| s.input_of(DType::F16, layout, |_| Scalar::Float(1.0)));
    let sum = epilogue.push(DType::F32, Op::Product);
    let quotient = with_constant(&mut epilogue, Func::Div, sum, 41.0);
    let floor = apply(&mut epilogue, Func::Floor, &[quotient]);
    s.emit(&mut epilogue, floor, DType::F16, "mn");
    let [batch, rows, columns, depth] = ["", "m", "n", "k"].map(|role| s.axes(role));
    let (math, form) = (Math::F16, Form::Plain);
    let kernel =
        Matmul { batch, rows, columns, depth, a, b, paired: None, groups: None, math, epilogue, form };
    s.step(Kernel::Matmul(Box::new(kernel)));
    check(&s, 1, 0.0, "floor");
}
