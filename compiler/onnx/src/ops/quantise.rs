//! Quantisation to integers, and products of quantised tensors.

use einfuse_core::{DType, Dim, Reduction, Scalar};
use einfuse_ir::{Result, Value, ensure};

use super::conv::{ATTRIBUTES, add_bias, convolve};
use super::{Operator, bit_fields, gguf, many, one};
use crate::call::{Call, axis};
use crate::expr::{Expr, e};

pub(super) const OPERATORS: &[Operator] = &[
    one("QuantizeLinear", 2..=3, "axis block_size output_dtype precision saturate", quantize)
        .note("To integers of 8 or 16 bits, by tensor, by axis or in blocks."),
    one("DequantizeLinear", 2..=3, "axis block_size output_dtype", dequantize)
        .note("Also from stored `int4` and `uint4`."),
    one("DequantizePacked", 1..=1, "format output_dtype shape", gguf::dequantize)
        .note("Every GGUF format but those with codebooks, which are `iq1_*`, `iq2_*` and `iq3_*`."),
    one("Pack", 1..=1, "axis bits group_size output_type radix", bit_fields::pack),
    one("Unpack", 2..=2, "axis bits group_size radix", bit_fields::unpack),
    many("DynamicQuantizeLinear", 1..=1, "", |c| quantised_by_range(c, c.input(0)?).map(Vec::from)),
    one("MatMulInteger", 2..=4, "", |c| integer_matmul(c, [0, 2], [1, 3])),
    one("ConvInteger", 2..=4, ATTRIBUTES, |c| integer_conv(c, c.input(0)?, 2, [1, 3])),
    one("QLinearMatMul", 8..=8, "", linear_matmul),
    one("QLinearConv", 8..=9, ATTRIBUTES, |c| linear_conv(c, c.input(0)?)),
];

/// A scale or a zero point, shaped to broadcast against `x`.
fn parameter(c: &mut Call, given: &Value, x: &Value) -> Result<Value> {
    if given.size().is_one() {
        return c.single(given);
    }
    let axis = axis(c.attrs.int_or("axis", 1)?, x.rank())?;
    let block = c.attrs.int_or("block_size", 0)?;
    if block <= 0 { c.spread(given, axis, x) } else { by_block(c, given, x, (axis, block)) }
}

/// The same, when there is one for each block of so many elements along an axis.
fn by_block(c: &mut Call, given: &Value, x: &Value, (axis, block): (usize, i64)) -> Result<Value> {
    if given.size().is_one() {
        return c.single(given);
    }
    let mut blocks = x.shape.clone();
    blocks[axis] = c.div_ceil(&x.shape[axis], block)?;
    c.expect_shape("a scale or a zero point", given, &blocks)?;
    let repeated = c.repeat(given, axis, &block.into())?;
    c.slice(&repeated, axis, &Dim::ZERO, &x.shape[axis], 1)
}

/// `steps` rounded, moved by a zero point and held within the type.
pub(super) fn to_integers(c: &mut Call, steps: Expr, zero: Option<Value>, dtype: DType) -> Result<Value> {
    ensure!(
        dtype.is_integer() && dtype.size() <= 2,
        "it quantises to integers of 8 or 16 bits, not to {dtype}"
    );
    let steps = c.eval(steps.round())?;
    let moved =
        zero.filter(|zero| !is_zero(c, zero)).map_or(e(&steps), |zero| e(&steps) + e(zero).cast(steps.dtype));
    c.eval(moved.saturate(dtype))
}

fn is_zero(c: &Call, x: &Value) -> bool {
    c.as_scalar(x).is_some_and(|x| x.to_f64() == 0.0)
}

pub(super) fn quantize(c: &mut Call) -> Result<Value> {
    let [x, scale] = c.inputs()?;
    let zero = c.optional(2)?.map(|zero| parameter(c, zero, x)).transpose()?;
    let dtype = zero.as_ref().map(|zero| zero.dtype).or(c.attrs.dtype("output_dtype")?).unwrap_or(DType::U8);
    let precision = c.attrs.dtype("precision")?.or(Some(scale.dtype)).filter(|dtype| dtype.is_float());
    let precision = precision.unwrap_or(DType::F64);
    let operand = |value: &Value| e(value).cast(precision).cast(precision.computed());
    let quotient = operand(x) / operand(&parameter(c, scale, x)?);
    // The quotient is rounded to its own type first, which decides the cases near a half.
    to_integers(c, quotient.cast(precision).cast(precision.computed()), zero, dtype)
}

pub(super) fn dequantize(c: &mut Call) -> Result<Value> {
    let (x, scale, zero) = (c.codes(0)?, c.input(1)?, c.optional_codes(2)?);
    let dtype = c.attrs.dtype("output_dtype")?.unwrap_or(scale.dtype);
    let block = c.attrs.int_or("block_size", 0)?;
    if block > 0 && !scale.size().is_one() {
        let axis = axis(c.attrs.int_or("axis", 1)?, x.rank())?;
        return in_blocks(c, x, scale, zero, (axis, block), dtype);
    }
    let (scale, zero) = (parameter(c, scale, x)?, zero.map(|zero| parameter(c, zero, x)).transpose()?);
    c.eval(dequantised(c, x, &scale, zero.as_ref(), dtype))
}

/// `(x − zero) · scale`, whose parts broadcast against each other.
pub(super) fn dequantised(c: &Call, x: &Value, scale: &Value, zero: Option<&Value>, dtype: DType) -> Expr {
    // A float holds the difference of two short integers exactly.
    let exact = if x.dtype.size() <= 2 { dtype.computed() } else { DType::I32 };
    let zero = zero.filter(|zero| !is_zero(c, zero));
    let steps = zero.map_or(e(x).cast(exact), |zero| e(x).cast(exact) - e(zero).cast(exact));
    (steps.cast(dtype.computed()) * e(scale).cast(dtype.computed())).cast(dtype)
}

/// The same, with a scale for each block along an axis. A last block that is short is filled out, so that the result
/// is a slice of whole blocks.
pub(super) fn in_blocks(
    c: &mut Call,
    x: &Value,
    scale: &Value,
    zero: Option<&Value>,
    (axis, block): (usize, i64),
    dtype: DType,
) -> Result<Value> {
    let length = &x.shape[axis];
    let block = length.as_const().map_or(block, |length| block.min(length.max(1)));
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); x.rank()];
    amounts[axis].1 = c.div_ceil(length, block)? * block - length;
    let whole = c.pad(x, &amounts, Scalar::of(x.dtype, 0.0))?;
    let zero = zero.map(|zero| by_block(c, zero, &whole, (axis, block))).transpose()?;
    let scale = by_block(c, scale, &whole, (axis, block))?;
    let floats = c.eval(dequantised(c, &whole, &scale, zero.as_ref(), dtype))?;
    c.slice(&floats, axis, &Dim::ZERO, length, 1)
}

/// Codes that span the range of `x` and 0, with their scale and zero point.
pub(super) fn quantised_by_range(c: &mut Call, x: &Value) -> Result<[Value; 3]> {
    let mut extreme = |reduction: Reduction| {
        let extreme = c.reduce(reduction, x, &(0..x.rank()).collect::<Vec<_>>())?;
        c.single(&extreme).map(|extreme| e(extreme).with(reduction.func(), 0.0))
    };
    let (least, greatest) = (extreme(Reduction::Min)?, extreme(Reduction::Max)?);
    let scale = c.eval(greatest.eq(&least).select(1.0, (&greatest - &least) / 255.0))?;
    let zero = to_integers(c, -least / &scale, None, DType::U8)?;
    Ok([to_integers(c, e(x) / &scale, Some(zero.clone()), DType::U8)?, scale, zero])
}

/// The input at one position less the zero point at another.
fn centred_input(c: &mut Call, [value, zero]: [usize; 2], axis: usize) -> Result<Value> {
    centred(c, c.input(value)?, c.optional(zero)?, axis)
}

/// Codes less their zero point, as `i32`. A vector of zero points lies along `axis`.
pub(super) fn centred(c: &mut Call, x: &Value, zero: Option<&Value>, axis: usize) -> Result<Value> {
    let mut centred = e(x).cast(DType::I32);
    if let Some(zero) = zero {
        centred = centred - e(along(c, zero, axis, x)?).cast(DType::I32);
    }
    c.eval(centred)
}

pub(super) fn along(c: &mut Call, parameter: &Value, axis: usize, x: &Value) -> Result<Value> {
    if parameter.rank() <= 1 {
        return c.spread(parameter, axis, x);
    }
    c.expect_broadcast("a scale or a zero point", parameter, &x.shape)?;
    Ok(parameter.clone())
}

fn integer_matmul(c: &mut Call, a: [usize; 2], b: [usize; 2]) -> Result<Value> {
    let (rows, columns) = (c.input(a[0])?.rank().saturating_sub(2), c.input(b[0])?.rank().saturating_sub(1));
    let (a, b) = (centred_input(c, a, rows)?, centred_input(c, b, columns)?);
    c.matmul(&a, &b)
}

fn integer_conv(c: &mut Call, x: &Value, zero: usize, w: [usize; 2]) -> Result<Value> {
    let (x, w) = (centred(c, x, c.optional(zero)?, 1)?, centred_input(c, w, 0)?);
    convolve(c, &x, &w)
}

fn linear_matmul(c: &mut Call) -> Result<Value> {
    let sums = integer_matmul(c, [0, 2], [3, 5])?;
    let (rows, columns) = (sums.rank().saturating_sub(2), sums.rank().saturating_sub(1));
    requantize(c, &sums, [rows, columns, rows])
}

pub(super) fn linear_conv(c: &mut Call, x: &Value) -> Result<Value> {
    let sums = integer_conv(c, x, 2, [3, 5])?;
    let sums = add_bias(c, sums, 8)?;
    requantize(c, &sums, [1; 3])
}

/// Rescales the sums of a `QLinear` product. The axes are those of the operands' scales and the result's.
fn requantize(c: &mut Call, sums: &Value, [a, b, y]: [usize; 3]) -> Result<Value> {
    let mut scale = |position: usize, axis: usize| {
        along(c, c.input(position)?, axis, sums).map(|scale| e(scale).cast(DType::F32))
    };
    let factor = scale(1, a)? * scale(4, b)? / scale(6, y)?;
    let zero = along(c, c.input(7)?, y, sums)?;
    let dtype = zero.dtype;
    to_integers(c, e(sums).cast(DType::F32) * factor, Some(zero), dtype)
}
