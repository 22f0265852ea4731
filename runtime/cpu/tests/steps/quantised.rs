//! Products of bytes, and products with encoded weights.

use std::sync::Arc;

use einfuse_plan::{
    Affine, Axis, Bound, DType, Dim, Encoded, Encoding, Form, Func, Kernel, Math, Matmul, Op, Operand, Place,
    Reg, Scalar, Stored, Tensor, Weight,
};

use crate::case::Case;
use crate::products::product;

/// Bytes from `-limit` to `limit`, wrapped to the type, of which one in `rarity` is at an end of the type's range.
fn bytes(case: &mut Case, dtype: DType, len: i64, (limit, rarity): (usize, usize)) -> Tensor {
    let (least, greatest) = dtype.range();
    let value = |_| match case.below(rarity) {
        0 => case.pick(&[least, greatest, greatest]),
        _ => Scalar::Int(case.below(2 * limit + 1) as i64 - limit as i64),
    };
    Tensor::from_scalars(dtype, (0..len).map(value))
}

/// Weights that never saturate, that seldom would, that often would, and that always would.
const SPREADS: [(usize, usize); 5] = [(15, 1 << 30), (20, 300), (60, 1 << 30), (127, 20), (0, 1)];

fn byte_operand(case: &mut Case, dtype: DType, roles: &[&[Axis]], is_weight: bool) -> Operand {
    let (index, len) = case.layout(roles);
    let spread = if dtype == DType::U8 { (127, 2) } else { case.pick(&SPREADS) };
    let tensor = bytes(case, dtype, len, spread);
    let buffer = match is_weight {
        true => case.buffer(dtype, len, Place::Weight(Weight::Stored(Stored(tensor)))),
        false => case.given(tensor),
    };
    Operand::new(buffer, index)
}

#[test]
fn products_of_bytes_never_saturate() {
    for seed in 0..150 {
        let mut case = Case::new(seed);
        let batch = case.role(&[&[], &[], &[2]]);
        let rows = case.role(&[&[], &[2], &[5], &[11], &[4, 3], &[70]]);
        let columns = case.role(&[&[], &[3], &[16], &[33], &[70], &[3, 7]]);
        let depth = case.role(&[&[], &[5], &[24], &[37], &[3, 8], &[64]]);
        let (shared, is_weight) = (case.pick(&[batch.len(), 0]), case.below(3) > 0);
        let a = byte_operand(&mut case, DType::U8, &[&batch, &rows, &depth], false);
        let b = byte_operand(&mut case, DType::I8, &[&batch[..shared], &depth, &columns], is_weight);
        product(&mut case, [batch, rows, columns, depth], a, b, Math::I8);
        case.check(0.0, 0.0);
    }
}

#[test]
fn convolutions_of_bytes() {
    let shapes: [[&[i64]; 3]; 5] =
        [[&[], &[3], &[9]], [&[], &[16], &[20]], [&[2], &[8], &[3]], [&[21], &[], &[]], [&[270], &[], &[]]];
    for seed in 0..40 {
        let (mut case, [groups, inputs, outputs]) = (Case::new(seed), shapes[seed as usize % 5]);
        let (stride, padding, side) = (case.pick(&[1, 2]), case.pick(&[0, 1]), 23);
        let (pixels, batch, channels) = (case.axes(&[side]), case.axes(groups), case.axes(inputs));
        let mut a = byte_operand(&mut case, DType::U8, &[&pixels, &batch, &channels], false);
        case.extents[0] = (side + 2 * padding - 3) / stride + 1;
        let (taps, columns) = (case.axes(&[3]), case.axes(outputs));
        let pixel = Affine::new(-padding, [(0, Dim::new(stride)), (taps[0], Dim::ONE)]);
        a.index = a.index.substitute(|axis| if axis == 0 { pixel.clone() } else { Affine::axis(axis) });
        a.bounds.extend((padding > 0).then(|| Bound { coordinate: pixel, limit: side.into() }));
        let b = byte_operand(&mut case, DType::I8, &[&batch, &columns, &channels, &taps], true);
        product(&mut case, [batch, pixels, columns, [taps, channels].concat()], a, b, Math::I8);
        case.check(0.0, 0.0);
    }
}

/// A weight with a row of whole blocks for each batch and column.
fn encoded(case: &mut Case, encoding: Encoding, channels: &[Axis], depth: &[Axis]) -> Operand {
    let extents: Vec<Dim> = case.extents.iter().copied().map(Dim::new).collect();
    let position = |axes: &[Axis]| Affine::row_major(axes.iter().map(|&axis| (axis, &extents[axis])));
    let [rows, width] =
        [channels, depth].map(|axes| axes.iter().map(|&axis| case.extents[axis] as usize).product::<usize>());
    let pitch = width.next_multiple_of(encoding.block);
    let blocks = (rows * pitch / encoding.block) as i64;
    let codes = bytes(case, DType::U8, blocks * encoding.block_bytes() as i64, (127, 3));
    let [scale_type, zero_type] =
        [[DType::F32, DType::F16], [DType::U8, DType::F32]].map(|types| case.pick(&types));
    let scales = case.random(scale_type, blocks);
    let zeros = Tensor::from_scalars(
        zero_type,
        (0..blocks).map(|_| Scalar::Int(case.below(1 << encoding.bits) as i64)),
    );
    let [codes, scales, zeros] = [codes, scales, zeros].map(|part| Weight::Stored(Stored(part)));
    let weight =
        Encoded { encoding, dtype: DType::F32, codes, scales, zeros: (case.below(2) == 0).then_some(zeros) };
    let buffer =
        case.buffer(DType::F32, (rows * pitch) as i64, Place::Weight(Weight::Encoded(Arc::new(weight))));
    Operand::new(buffer, &position(channels) * pitch as i64 + &position(depth))
}

fn check_encoded(mut case: Case, roles: [Vec<Axis>; 4]) {
    let [batch, rows, columns, depth] = &roles;
    let encoding = Encoding {
        bits: case.pick(&[4, 8]),
        block: case.pick(&[16, 32, 48, 128]),
        may_round: case.below(2) == 0,
    };
    // Every sixteen of these include the greatest size, so rounding them to 8 bits changes nothing.
    let (width, mut others) = (depth.iter().map(|&axis| case.extents[axis]).product::<i64>(), Case::new(1));
    let mut step =
        |at: i64| if at % width % 16 == 0 || at % 3 == 0 { 127 } else { others.below(255) as i64 - 127 };
    let a = match encoding.may_round {
        true => case.table(DType::F32, &[batch, rows, depth], |at| Scalar::Float(step(at) as f64 / 128.0)),
        false => case.input(DType::F32, &[batch, rows, depth]),
    };
    let shared = case.pick(&[batch.len(), 0]);
    let b = encoded(&mut case, encoding, &[&batch[..shared], columns].concat(), depth);
    product(&mut case, roles, a, b, Math::F32);
    case.check(1e-5, 1e-5 * (width as f64).sqrt() * f64::from(1 << encoding.bits));
}

#[test]
fn encoded_weights_of_any_shape() {
    for seed in 0..150 {
        let mut case = Case::new(seed);
        let batch = case.role(&[&[], &[], &[2]]);
        let rows = case.role(&[&[], &[], &[3], &[7], &[2, 3]]);
        let columns = case.role(&[&[], &[3], &[16], &[47], &[3, 11]]);
        let depth = case.role(&[&[5], &[32], &[100], &[3, 32], &[4, 9]]);
        check_encoded(case, [batch, rows, columns, depth]);
    }
}

#[test]
fn encoded_weights_larger_than_a_task() {
    let shapes: [[&[i64]; 4]; 3] =
        [[&[], &[], &[1100], &[40]], [&[], &[70], &[20], &[32]], [&[], &[7], &[18], &[1111]]];
    for seed in 0..24 {
        let mut case = Case::new(seed);
        let roles = shapes[seed as usize % 3].map(|shape| case.axes(shape));
        check_encoded(case, roles);
    }
}

#[test]
fn a_rounded_input_keeps_nan_and_zero() {
    for value in [f64::NAN, 0.0] {
        let mut case = Case::new(0);
        let [columns, depth] = [9, 64].map(|extent| case.axes(&[extent]));
        let a = case.table(DType::F32, &[&depth], |at| Scalar::Float(if at == 40 { value } else { 0.0 }));
        let b = encoded(&mut case, Encoding { bits: 4, block: 32, may_round: true }, &columns, &depth);
        product(&mut case, [vec![], vec![], columns, depth], a, b, Math::F32);
        case.check(1e-6, 1e-6);
    }
}

#[test]
fn quantising_rounds_halves_to_even_and_saturates() {
    let special = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e30, -1e30];
    for (dtype, scale, zero) in [(DType::U8, 0.5, 3.0), (DType::I8, 1.0, -7.0), (DType::I8, 0.3, 0.0)] {
        let mut case = Case::new(0);
        let points = case.axes(&[1203]);
        let value = |at: i64| {
            Scalar::Float(special.get(at as usize % 601).copied().unwrap_or((at - 600) as f64 / 4.0))
        };
        let x = case.table(DType::F32, &[&points], value);
        let mut value = case.load(x);
        let (least, greatest) = dtype.range();
        let [scale, zero, least, greatest] =
            [scale, zero, least.to_f64(), greatest.to_f64()].map(|number| case.constant(DType::F32, number));
        value = case.apply(Func::Div, &[value, scale]);
        value = case.apply(Func::Round, &[value]);
        for (func, other) in [(Func::Add, zero), (Func::Max, least), (Func::Min, greatest)] {
            value = case.apply(func, &[value, other]);
        }
        let code = case.apply(Func::Cast(dtype), &[value]);
        case.store(code, dtype, &[&points]);
        value = case.apply(Func::Cast(DType::F32), &[code]);
        for (func, other) in [(Func::Sub, zero), (Func::Mul, scale)] {
            value = case.apply(func, &[value, other]);
        }
        case.store(value, DType::F32, &[&points]);
        case.loop_step(&points, &[]);
        case.check(0.0, 0.0);
    }
}

/// `u8(clamp(round(x / scale) + zero))`.
fn quantise(case: &mut Case, x: Reg, scale: f64, zero: f64) -> Reg {
    let divided = with_constants(case, x, &[(Func::Div, scale)]);
    let whole = case.apply(Func::Round, &[divided]);
    let clamped = with_constants(case, whole, &[(Func::Add, zero), (Func::Max, 0.0), (Func::Min, 255.0)]);
    case.apply(Func::Cast(DType::U8), &[clamped])
}

fn dequantise(case: &mut Case, code: Reg, scale: f64, zero: f64) -> Reg {
    let converted = case.apply(Func::Cast(DType::F32), &[code]);
    with_constants(case, converted, &[(Func::Sub, zero), (Func::Mul, scale)])
}

fn with_constants(case: &mut Case, x: Reg, steps: &[(Func, f64)]) -> Reg {
    steps.iter().fold(x, |x, &(func, number)| {
        let number = case.constant(DType::F32, number);
        case.apply(func, &[x, number])
    })
}

#[test]
fn requantised_sums_have_the_bits_that_their_program_gives() {
    for seed in 0..80 {
        let mut case = Case::new(seed);
        case.scrambled &= seed % 4 == 1;
        let (rows, channels) = (case.role(&[&[], &[7], &[3, 5]]), case.role(&[&[16], &[21], &[80]]));
        let (depth, is_depthwise) = (case.axes(&[9]), case.below(3) == 0);
        let (batch, columns) =
            if is_depthwise { (channels.clone(), vec![]) } else { (vec![], channels.clone()) };
        let a = byte_operand(&mut case, DType::U8, &[&rows, &depth, &batch], false);
        let b = byte_operand(&mut case, DType::I8, &[&depth, &channels], true);

        let mut value = case.program.push(DType::I32, Op::Product);
        for (func, dtype) in [
            (Func::Sub, DType::I32),
            (Func::Add, DType::I32),
            (Func::Mul, DType::F32),
            (Func::Add, DType::F32),
        ] {
            if case.program.insts[value].dtype != dtype {
                value = case.apply(Func::Cast(dtype), &[value]);
            }
            let term = match case.below(4) {
                0 => continue,
                1 => case.constant(dtype, 3.0),
                _ => case.load_input(dtype, &[&channels]),
            };
            value = case.apply(func, &[value, term]);
        }
        let floors = case.pick(&[&[][..], &[(Func::Max, 0.0)]]);
        let (active, scale) = (with_constants(&mut case, value, floors), case.pick(&[1.0, 2.0, 77.7]));
        let mut code = quantise(&mut case, active, scale, 101.0);
        if case.below(2) == 0 {
            let other = case.load_input(DType::U8, &[&rows, &channels]);
            let terms = [dequantise(&mut case, other, 0.25, 30.0), dequantise(&mut case, code, 0.7, 101.0)];
            let sum = case.apply(Func::Add, &terms);
            code = quantise(&mut case, sum, 0.5, 8.0);
        }
        case.store(code, DType::U8, &[&rows, &channels]);
        let (epilogue, math, form) = (case.take_program(), Math::I8, Form::Plain);
        case.step(Kernel::Matmul(Box::new(Matmul {
            batch,
            rows,
            columns,
            depth,
            a,
            b,
            paired: None,
            groups: None,
            math,
            epilogue,
            form,
        })));
        case.check(0.0, 0.0);
    }
}
