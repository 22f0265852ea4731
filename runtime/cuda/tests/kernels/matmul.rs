//! The tiled product, and products that run as row kernels.

use einfuse_plan::*;
use einfuse_simulator::control::count;

use crate::harness::{check, tolerance};
use crate::sketch::{Sketch, apply};

const MATHS: [Math; 6] = [Math::F16, Math::Bf16, Math::Tf32, Math::F32, Math::F64, Math::I64];

/// Adds a product with a bias and a residual, stored in two types. Its roles are `bg`, `myx`, `no` and `ijkc`.
pub fn product(s: &mut Sketch, math: Math, [a, b]: [Operand; 2], result: &str, form: Form) {
    let (mut epilogue, sum) = (Program::default(), math.accumulator());
    let mut value = epilogue.push(sum, Op::Product);
    for layout in ["no", result] {
        let term = s.input(sum, layout);
        let term = s.load(&mut epilogue, &term);
        value = apply(&mut epilogue, Func::Add, &[value, term]);
    }
    s.emit(&mut epilogue, value, sum, result);
    s.emit(&mut epilogue, value, math.storage(), result);
    let [batch, rows, columns, depth] = ["bg", "myx", "no", "ijkc"].map(|role| s.axes(role));
    let kernel =
        Matmul { batch, rows, columns, depth, a, b, paired: None, groups: None, math, epilogue, form };
    s.step(Kernel::Matmul(Box::new(kernel)));
}

pub fn plain(axes: &str, math: Math, [a, b, result]: [&str; 3]) -> Sketch {
    let mut s = Sketch::new(axes);
    let operands = [s.input(math.storage(), a), s.input(math.storage(), b)];
    product(&mut s, math, operands, result, Form::Plain);
    s
}

#[test]
#[ignore = "needs NVRTC"]
fn every_tile_is_right_in_every_type() {
    for math in MATHS {
        for (rows, multiprocessors, why) in
            [(5, 108, "few rows"), (70, 108, "too little"), (150, 1, "enough work")]
        {
            let s = plain(&format!("m=?{rows} n=136 k=328"), math, ["mk", "kn", "mn"]);
            let before = count("mma");
            let ran = check(&s, multiprocessors, 2.0 * tolerance(math), &format!("{math:?}"));
            // Sums of 64 bits have no kernel for few rows.
            let why = if rows == 5 && math.storage().size() == 8 { "too little" } else { why };
            assert!(ran.contains(why) && ran.contains("16-byte copies of A, 16-byte copies of B"), "{ran}");
            assert_eq!(count("mma") > before, matches!(math, Math::F16 | Math::Bf16 | Math::Tf32));
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_filter_s_gradient_shares_its_depth_among_blocks() {
    // The depth is the pixels, which both operands have outermost, and the image is padded along it.
    for math in [Math::F16, Math::F64] {
        let mut s = Sketch::new("m=3 y=8 n=16 k=?2100");
        let (mut a, b) = (s.input(math.storage(), "ky"), s.input(math.storage(), "kn"));
        let pixel = Affine::new(-1, [(s.axis("k"), Dim::ONE), (s.axis("m"), Dim::ONE)]);
        a.index = &pixel * 8 + &s.index("y");
        a.bounds.push(Bound { coordinate: pixel, limit: s.extent("k") });
        product(&mut s, math, [a, b], "nmy", Form::Plain);
        assert!(check(&s, 12, 5.0 * tolerance(math), "deep").contains("depth split"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn operands_and_results_may_lie_either_way() {
    for math in [Math::F16, Math::Tf32, Math::F32, Math::F64] {
        for (axes, layouts) in
            [("b=2 m=72 n=40 k=56", ["bkm", "bnk", "bnm"]), ("b=2 m=8 n=24 k=40", ["kmb", "bnk", "nbm"])]
        {
            check(&plain(axes, math, layouts), 1, tolerance(math), &format!("{math:?} {layouts:?}"));
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn ragged_and_empty_roles_are_right() {
    let cases =
        ["m=67 n=35 k=?19", "m=30 n=18 k=22", "m=3 y=7 x=2 n=3 o=5 k=3 c=4", "k=9", "m=20 n=7", "m=40 k=33"];
    for math in [Math::Bf16, Math::F32] {
        for axes in cases {
            let before = count("mma");
            check(
                &plain(axes, math, ["mkyxc", "nkco", "mnyox"]),
                108,
                tolerance(math),
                &format!("{math:?} {axes}"),
            );
            assert_eq!(count("mma") > before, math == Math::Bf16);
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn operands_are_converted_reversed_and_broadcast() {
    for (math, stored) in [(Math::F16, DType::F32), (Math::Bf16, DType::F16), (Math::F32, DType::Bf16)] {
        let mut s = Sketch::new("b=3 m=33 n=16 k=48");
        let (a, mut b) = (s.input(stored, "bmk"), s.input(stored, "nk"));
        b.index = Affine::new(47, [(s.axis("n"), Dim::new(48)), (s.axis("k"), Dim::new(-1))]);
        product(&mut s, math, [a, b], "mbn", Form::PerHead);
        let ran = check(&s, 108, tolerance(math), &format!("{math:?} from {stored}"));
        assert!(ran.starts_with("block_diagonal_gemm"), "{ran}");
    }
}

/// A 3 × 3 convolution with stride 2 and padding 1 of a channels-last image, with a channels-first filter.
pub fn convolution(axes: &str, math: Math) -> Sketch {
    let mut s = Sketch::new(&format!("{axes} i=3 j=3"));
    let (channels, side) = (s.extent("gc"), s.extent("y") * 2 - 1);
    let image = s.buffer(math.storage(), s.extent("m") * &side * &side * &channels, Place::Input(0));
    let mut a = Operand::new(image, s.index("gc"));
    a.index.add_term(s.axis("m"), &side * &side * &channels);
    let windows = [("y", "i", &side * &channels), ("x", "j", channels)].map(|(output, tap, pitch)| {
        let (output, tap) = (s.axis(output), s.axis(tap));
        let coordinate = Affine::new(-1, [(output, Dim::new(2)), (tap, Dim::ONE)]);
        a.index.add_scaled(&coordinate, &pitch);
        a.bounds.push(Bound { coordinate, limit: side.clone() });
        Window {
            output: Some(output),
            tap: Some(tap),
            stride: 2,
            dilation: 1,
            padding: Dim::ONE,
            pixels: side.clone(),
            pitch,
        }
    });
    let b = s.weight(math.storage(), "gncij");
    product(
        &mut s,
        math,
        [a, b],
        "myxgn",
        Form::Conv(Conv { windows: windows.into(), pass: einfuse_plan::ConvPass::Forward }),
    );
    s
}

#[test]
#[ignore = "needs NVRTC"]
fn convolutions_pad_with_zeros_and_repack_their_filters() {
    for math in [Math::F16, Math::F32] {
        for (axes, expected) in [
            ("m=3 y=5 x=5 g=2 n=24 c=16", "16-byte copies of A, 16-byte copies of B"),
            ("m=2 y=4 x=4 n=16 c=3", "runs of 1 of A, 16-byte copies of B"),
            ("m=?2 y=4 x=4 g=24", "depthwise_conv: teams of 1"),
        ] {
            let ran = check(&convolution(axes, math), 1, tolerance(math), &format!("{math:?} {axes}"));
            assert!(ran.contains(expected), "{ran}");
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn addresses_reach_past_32_bits() {
    let mut s = Sketch::new("m=3 n=16 k=16");
    let (near, mut copy) = (s.input(DType::F16, "mk"), Program::default());
    let pitch = Dim::new((1 << 30) + 64);
    let far = s.buffer(DType::F16, &pitch * 2 + 16, Place::Arena);
    let far = Operand::new(far, Affine::new(0, [(s.axis("m"), pitch), (s.axis("k"), Dim::ONE)]));
    let value = s.load(&mut copy, &near);
    copy.stores.push(Store::new(value, far.buffer, far.index.clone()));
    s.run_loop("mk", "", copy);
    let b = s.input(DType::F16, "kn");
    product(&mut s, Math::F16, [far, b], "mn", Form::Plain);
    check(&s, 108, tolerance(Math::F16), "far rows");
}
