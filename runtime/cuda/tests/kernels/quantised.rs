//! Products of weights that stay packed, and of 8-bit integers.

use std::sync::Arc;

use einfuse_plan::*;
use einfuse_simulator::control::count;

use crate::decoding::{bytes_read, launches};
use crate::harness::{
    assemble_plan, assert_close, check_on, engine_as, inputs, on_cpu, options, run, tolerance,
};
use crate::matmul::{convolution, product};
use crate::sketch::{Sketch, apply, random};

/// Bits, block, and the types of the scales and of any zero points.
#[derive(Clone, Copy, Debug)]
struct Kind(usize, usize, DType, Option<DType>);

const INT4: Kind = Kind(4, 32, DType::F32, None);

fn bytes(dtype: DType, len: usize, seed: usize) -> Tensor {
    let value = |unit: Scalar| Scalar::Int(dtype.wrap((unit.to_f64() * 4096.0) as i64));
    Tensor::from_scalars(dtype, random(DType::F32, len, seed).scalars().map(value))
}

/// A weight within about ±1, with a row of whole blocks for each of `b` and `n`.
fn encoded(s: &mut Sketch, Kind(bits, block, scales, zeros): Kind, seed: usize) -> Operand {
    let pitch = (s.extent("k").eval(&s.sizes) as usize).next_multiple_of(block);
    let (len, levels) = (s.extent("bn").eval(&s.sizes) as usize * pitch, f64::from(1 << bits));
    let per_block = |dtype, seed, value: &dyn Fn(f64) -> f64| {
        let units = random(DType::F32, len / block, seed);
        Weight::Stored(Stored(Tensor::from_scalars(
            dtype,
            units.scalars().map(|unit| Scalar::of(dtype, value(unit.to_f64()))),
        )))
    };
    let weight = Encoded {
        encoding: Encoding { bits, block, may_round: false },
        dtype: DType::F32,
        codes: Weight::Stored(Stored(bytes(DType::U8, len * bits / 8, seed))),
        scales: per_block(scales, seed + 1, &|unit| unit / levels),
        zeros: zeros.map(|dtype| per_block(dtype, seed + 2, &|unit| unit.abs() * (levels - 1.0))),
    };
    let buffer = s.buffer(DType::F32, Dim::new(len as i64), Place::Weight(Weight::Encoded(Arc::new(weight))));
    Operand::new(buffer, &s.index("bn") * pitch as i64 + &s.index("k"))
}

fn packed(axes: &str, math: Math, kind: Kind) -> Sketch {
    let mut s = Sketch::new(axes);
    let operands = [s.input(math.storage(), "bmk"), encoded(&mut s, kind, 7)];
    product(&mut s, math, operands, "bmn", Form::Plain);
    s
}

#[test]
#[ignore = "needs NVRTC"]
fn encoded_weights_are_unpacked_in_registers_for_any_rows() {
    for (arch, math, kind, sides) in [
        ("sm_90", Math::Bf16, INT4, "n=72 k=608"),
        ("sm_80", Math::F16, Kind(4, 16, DType::F16, Some(DType::U8)), "b=2 n=19 k=100"),
        ("sm_80", Math::Bf16, Kind(8, 208, DType::Bf16, Some(DType::U8)), "n=40 k=200"),
        ("sm_90", Math::Tf32, Kind(4, 48, DType::F32, Some(DType::F32)), "n=64 k=288"),
        ("sm_86", Math::F32, Kind(4, 16, DType::F32, Some(DType::U8)), "n=136 k=272"),
        ("sm_80", Math::F32, Kind(8, 128, DType::F16, None), "n=24 k=256"),
    ] {
        for rows in [if kind.0 == 4 && kind.1 > 16 { 1 } else { 10 }, 70] {
            let (s, case) = (
                packed(&format!("m={rows} {sides}"), math, kind),
                format!("{rows} rows of {math:?} by {kind:?}"),
            );
            let ran = check_on(arch, &s, if rows == 1 { 4 } else { 1 }, 2.0 * tolerance(math), &case);
            assert!(ran.contains(&format!("packed {}-bit", kind.0)), "{case}: {ran}");
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn both_sides_of_a_pair_stay_packed() {
    // The CPU has no pairs, so its plan takes the second product in a step of its own.
    let gated = |rows: usize, is_paired: bool| {
        let mut s = Sketch::new(&format!("m={rows} n=40 k=128"));
        let (a, [b, paired]) = (s.input(DType::F16, "mk"), [1, 5].map(|seed| encoded(&mut s, INT4, seed)));
        let [rows, columns, depth] = ["m", "n", "k"].map(|role| s.axes(role));
        let (batch, mut epilogue, math, form) = (Vec::new(), Program::default(), Math::F16, Form::Plain);
        let kernel = Matmul {
            batch,
            rows,
            columns,
            depth,
            a,
            b,
            paired: None,
            groups: None,
            math,
            epilogue: epilogue.clone(),
            form,
        };
        let value = if is_paired {
            epilogue.push(DType::F32, Op::PairedProduct)
        } else {
            let to = s.temporary(DType::F32, "mn");
            let stores = Program::store_product(DType::F32, None, &to);
            s.step(Kernel::Matmul(Box::new(Matmul {
                b: paired.clone(),
                epilogue: stores,
                ..kernel.clone()
            })));
            s.load(&mut epilogue, &to)
        };
        let gate = epilogue.push(DType::F32, Op::Product);
        let result = apply(&mut epilogue, Func::Sub, &[gate, value]);
        s.emit(&mut epilogue, result, DType::F32, "mn");
        s.step(Kernel::Matmul(Box::new(Matmul { paired: is_paired.then_some(paired), epilogue, ..kernel })));
        s
    };
    for rows in [2, 20] {
        let [s, apart] = [true, false].map(|is_paired| gated(rows, is_paired));
        assert!(launches(&s)[0].reason.contains("packed 4-bit codes of B, paired"));
        let executable = engine_as("sm_90", 1).load(s.plan()).unwrap();
        let actual = run(&executable, &s.sizes, &inputs(&s, &s.sizes)).unwrap();
        assert_close(&actual, &on_cpu(&apart, &s.sizes), tolerance(Math::F16), &format!("{rows} rows"));
    }
}

#[test]
fn no_size_needs_a_weight_unpacked() {
    for rows in [1, 16, 17, 300, 1 << 15] {
        let s =
            packed(&format!("m=?{rows} n=256 k=512"), Math::Tf32, Kind(4, 32, DType::F16, Some(DType::U8)));
        let [launch] = &launches(&s)[..] else { panic!("{rows} rows take several launches") };
        let weights = launch.kernel().unwrap().memory().filter_map(|memory| memory.weight());
        assert_eq!(weights.map(|weight| weight.size() * weight.dtype().size()).sum::<usize>(), 256 * 16 * 19);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_row_reads_little_but_its_packed_weights() {
    let s = packed("m=1 n=128 k=1024", Math::Bf16, INT4);
    let read = bytes_read(|| _ = check_on("sm_90", &s, 4, tolerance(Math::Bf16), "a row"));
    assert!(read <= 128 * 32 * 20 * 11 / 10, "{read} bytes");
}

#[test]
#[ignore = "needs NVRTC"]
fn quantised_kernels_assemble_without_spills() {
    options(1);
    let with_zeros = Kind(4, 32, DType::F16, Some(DType::U8));
    let sides = "m=?1 n=2048 k=2048";
    for s in
        [packed(sides, Math::Bf16, with_zeros), packed(sides, Math::F32, INT4), integers(sides, "nk", true)]
    {
        let spills =
            Vec::from_iter(assemble_plan(&s.plan(), 90).unwrap().iter().map(|kernel| kernel.spill_bytes));
        assert_eq!(spills, [0; 4], "{}", launches(&s)[0].reason);
    }
}

/// Gives the step's own `a` and `b` every value of their types, and stores its sums.
fn with_bytes(mut s: Sketch, mut kernel: Matmul, result: &str) -> Sketch {
    for (operand, dtype) in [(&kernel.a, DType::U8), (&kernel.b, DType::I8)] {
        s.retype(operand.buffer, dtype);
        let buffer = &s.plan().buffers[operand.buffer];
        if matches!(buffer.place, Place::Input(_)) {
            s.given.push((operand.buffer, bytes(dtype, buffer.len.eval(&s.sizes) as usize, operand.buffer)));
        }
    }
    (kernel.math, kernel.epilogue) =
        (Math::I8, Program::store_product(DType::I32, None, &s.output(DType::I32, result)));
    s.step(Kernel::Matmul(Box::new(kernel)));
    s
}

fn weight_of_bytes(s: &mut Sketch, layout: &str) -> Operand {
    let tensor = bytes(DType::I8, s.extent(layout).eval(&s.sizes) as usize, 3);
    Operand::new(
        s.buffer(DType::I8, s.extent(layout), Place::Weight(Weight::Stored(Stored(tensor)))),
        s.index(layout),
    )
}

fn integers(axes: &str, layout: &str, is_weight: bool) -> Sketch {
    let mut s = Sketch::new(axes);
    let (a, b) = (
        s.input(DType::U8, "mk"),
        if is_weight { weight_of_bytes(&mut s, layout) } else { s.input(DType::I8, layout) },
    );
    let [batch, rows, columns, depth] = ["", "m", "n", "k"].map(|role| s.axes(role));
    let (epilogue, math, form) = (Program::default(), Math::I8, Form::Plain);
    with_bytes(
        s,
        Matmul { batch, rows, columns, depth, a, b, paired: None, groups: None, math, epilogue, form },
        "mn",
    )
}

#[test]
#[ignore = "needs NVRTC"]
fn bytes_are_multiplied_exactly_on_the_tensor_cores() {
    let convolved = |axes: &str| {
        let Kernel::Matmul(kernel) = convolution(axes, Math::F16).plan().steps[0].kernel.clone() else {
            unreachable!()
        };
        let mut s = Sketch::new(&format!("{axes} i=3 j=3"));
        let side = s.extent("y") * 2 - 1;
        s.buffer(DType::U8, s.extent("mc") * &side * &side, Place::Input(0));
        let b = weight_of_bytes(&mut s, "ncij");
        with_bytes(s, Matmul { b, ..*kernel }, "myxn")
    };
    for (arch, s, multiprocessors) in [
        ("sm_90", integers("m=3 n=48 k=1200", "kn", true), 6),
        ("sm_80", integers("m=12 n=32 k=77", "kn", false), 1),
        ("sm_90", integers("m=140 n=136 k=208", "nk", true), 1),
        ("sm_80", integers("m=20 n=48 k=2304", "kn", false), 4),
        ("sm_90", convolved("m=2 y=5 x=5 n=24 c=16"), 1),
        ("sm_80", convolved("m=2 y=4 x=4 n=16 c=3"), 1),
    ] {
        let before = count("mma");
        let ran = check_on(arch, &s, multiprocessors, 0.0, "bytes");
        assert!(count("mma") > before, "{ran}");
    }
}
