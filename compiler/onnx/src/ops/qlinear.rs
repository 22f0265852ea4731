//! The operators that onnxruntime's quantiser and optimiser write for 8-bit models. Each is its float counterpart
//! between a dequantisation and a quantisation, or a product of integers that is then scaled.

use einfuse_core::{DType, Func};
use einfuse_ir::{Result, Value, ensure};

use super::matmul::transposed_if;
use super::quantise::{self, along, centred, dequantised, quantised_by_range, to_integers};
use super::{ANY, Operator, activation, find, one, pool};
use crate::attribute::Attributes;
use crate::call::{Call, axes, axis, expect_rank_from, extents};
use crate::expr::{Expr, e};

const DOMAIN: &str = "com.microsoft";
const CONVOLUTION: &str = "auto_pad channels_last dilations group kernel_shape pads strides";
const POOL: &str = "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides";

pub(super) const OPERATORS: &[Operator] = &[
    one("QuantizeLinear", 2..=3, "axis", quantise::quantize).domain(DOMAIN),
    one("DequantizeLinear", 2..=3, "axis", quantise::dequantize).domain(DOMAIN),
    one("QLinearAdd", 7..=8, "", |c| binary(c, Func::Add)).domain(DOMAIN),
    one("QLinearMul", 7..=8, "", |c| binary(c, Func::Mul)).domain(DOMAIN),
    one("QLinearSigmoid", 4..=5, "", |c| unary(c, |c, x| c.eval(e(x).sigmoid()))).domain(DOMAIN),
    one("QLinearLeakyRelu", 4..=5, "alpha", |c| unary(c, leaky_relu)).domain(DOMAIN),
    one("QLinearSoftmax", 4..=5, "axis opset", |c| unary(c, softmax)).domain(DOMAIN),
    one("QLinearReduceMean", 4..=5, "axes keepdims", |c| unary(c, mean)).domain(DOMAIN),
    one("QLinearAveragePool", 4..=5, POOL, |c| unary(c, |c, x| channels_first(c, x, pool::average_of)))
        .domain(DOMAIN),
    one("QLinearGlobalAveragePool", 5..=5, "channels_last", |c| {
        unary(c, |c, x| channels_first(c, x, |c, x| c.mean(x, &(2..x.rank()).collect::<Vec<_>>())))
    })
    .domain(DOMAIN),
    one("QLinearConv", 8..=9, CONVOLUTION, |c| channels_first(c, c.input(0)?, quantise::linear_conv))
        .domain(DOMAIN),
    one("NhwcMaxPool", 1..=1, "auto_pad ceil_mode dilations kernel_shape pads strides", |c| {
        let max_pool = find("", "MaxPool").expect("it is a standard operator");
        channels_moved(c, c.input(0)?, 1, |c, x| c.apply(max_pool, x.clone(), c.attrs))
    })
    .domain(DOMAIN),
    one("QLinearConcat", 5..=ANY, "axis", concat).domain(DOMAIN),
    one("QLinearWhere", 9..=9, "", choose).domain(DOMAIN),
    one("QGemm", 6..=9, "alpha transA transB", gemm).domain(DOMAIN),
    one("MatMulIntegerToFloat", 4..=7, "", |c| {
        let a = [c.input(0)?, c.input(2)?].map(Value::clone);
        scaled_matmul(c, a, c.optional(4)?, [1, 3, 5, 6])
    })
    .domain(DOMAIN),
    one("DynamicQuantizeMatMul", 3..=5, "", |c| {
        let [codes, scale, zero] = quantised_by_range(c, c.input(0)?)?;
        scaled_matmul(c, [codes, scale], Some(&zero), [1, 2, 3, 4])
    })
    .domain(DOMAIN),
];

/// The one scale at a position, and the zero point after it.
fn parameters(c: &mut Call, position: usize) -> Result<(Value, Option<Value>)> {
    let zero = c.optional(position + 1)?.map(|zero| c.single(zero)).transpose()?;
    Ok((c.single(c.input(position)?)?, zero))
}

/// The floats that the codes at a position stand for. Their scale and zero point come next.
fn operand(c: &mut Call, position: usize) -> Result<Value> {
    let (scale, zero) = parameters(c, position + 1)?;
    c.eval(dequantised(c, c.input(position)?, &scale, zero.as_ref(), DType::F32))
}

/// A result as codes, by the scale at a position. Without a zero point they have the type of the input at `like`.
fn result(c: &mut Call, value: Expr, position: usize, like: usize) -> Result<Value> {
    let (scale, zero) = parameters(c, position)?;
    let dtype = zero.as_ref().unwrap_or(c.input(like)?).dtype;
    to_integers(c, value / e(scale).cast(DType::F32), zero, dtype)
}

fn unary(c: &mut Call, apply: fn(&mut Call, &Value) -> Result<Value>) -> Result<Value> {
    let x = operand(c, 0)?;
    let y = apply(c, &x)?;
    result(c, e(y), 3, 0)
}

fn binary(c: &mut Call, func: Func) -> Result<Value> {
    let (a, b) = (operand(c, 0)?, operand(c, 3)?);
    result(c, e(a).with(func, b), 6, 0)
}

fn leaky_relu(c: &mut Call, x: &Value) -> Result<Value> {
    c.eval(e(x).lt(0.0).select(e(x) * c.attrs.float_or("alpha", 0.01)?, x))
}

fn softmax(c: &mut Call, x: &Value) -> Result<Value> {
    let (opset, axis) = (c.attrs.required("opset", Attributes::int)?, c.attrs.int_or("axis", -1)?);
    activation::along_axis_in(c, x, axis, opset, |c, x, axis| c.softmax(x, &[axis]))
}

fn mean(c: &mut Call, x: &Value) -> Result<Value> {
    let axes =
        c.attrs.nonempty_ints("axes")?.map_or(Ok((0..x.rank()).collect()), |given| axes(&given, x.rank()))?;
    let mean = c.mean(x, &axes)?;
    if c.attrs.flag("keepdims", true)? { Ok(mean) } else { c.squeeze(&mean, &axes) }
}

/// Works on an image, whose channels come last if the node says so.
fn channels_first(c: &mut Call, x: &Value, apply: fn(&mut Call, &Value) -> Result<Value>) -> Result<Value> {
    channels_moved(c, x, c.attrs.flag("channels_last", false)?.into(), apply)
}

/// Works on an image with its last axis, if `turns` is 1, as its channels.
fn channels_moved(
    c: &mut Call,
    x: &Value,
    turns: usize,
    apply: impl FnOnce(&mut Call, &Value) -> Result<Value>,
) -> Result<Value> {
    expect_rank_from("the input", x, 3)?;
    let mut there: Vec<usize> = (0..x.rank()).collect();
    let mut back = there.clone();
    there[1..].rotate_right(turns);
    back[1..].rotate_left(turns);
    let image = c.transpose(x, &there)?;
    let result = apply(c, &image)?;
    c.transpose(&result, &back)
}

/// Each piece is requantised by itself, so that only codes are joined.
fn concat(c: &mut Call) -> Result<Value> {
    ensure!(c.items.len() % 3 == 2, "each tensor must come with a scale and a zero point");
    let mut pieces = Vec::new();
    for position in (2..c.items.len()).step_by(3) {
        let piece = operand(c, position)?;
        pieces.push(result(c, e(piece), 0, position)?);
    }
    let axis = axis(c.attrs.required("axis", Attributes::int)?, pieces[0].rank())?;
    c.concat(&pieces, axis)
}

fn choose(c: &mut Call) -> Result<Value> {
    let (yes, no) = (operand(c, 1)?, operand(c, 4)?);
    result(c, e(c.input(0)?).select(yes, no), 7, 1)
}

fn gemm(c: &mut Call) -> Result<Value> {
    let [a, b] = [("transA", 0), ("transB", 3)].map(|(flag, position)| {
        extents::<2>("each operand", c.input(position)?)?;
        let x = transposed_if(c, flag, c.input(position)?)?;
        centred(c, &x, c.optional(position + 2)?, usize::from(position > 0))
    });
    let mut sums = c.matmul(&a?, &b?)?;
    if let Some(addend) = c.optional(6)? {
        c.expect_broadcast("C", addend, &sums.shape)?;
        sums = c.eval(e(sums) + addend)?;
    }
    let scale =
        e(c.single(c.input(1)?)?) * along(c, c.input(4)?, 1, &sums)? * c.attrs.float_or("alpha", 1.0)?;
    let y = e(sums).cast(DType::F32) * scale;
    if c.optional(7)?.is_some() { result(c, y, 7, 0) } else { c.eval(y) }
}

/// Codes and their scale, times the inputs at `b`: its codes, scale and zero point, and a bias.
pub(super) fn scaled_matmul(
    c: &mut Call,
    [a, scale]: [Value; 2],
    zero: Option<&Value>,
    b: [usize; 4],
) -> Result<Value> {
    let weights = c.input(b[0])?;
    let a = centred(c, &a, zero, a.rank().saturating_sub(2))?;
    let weights = centred(c, weights, c.optional(b[2])?, weights.rank().saturating_sub(1))?;
    let sums = c.matmul(&a, &weights)?;
    let columns = sums.rank().saturating_sub(1);
    let [first, second] = [along(c, &scale, columns, &sums)?, along(c, c.input(b[1])?, columns, &sums)?];
    let mut y = e(&sums).cast(DType::F32) * (e(first).cast(DType::F32) * e(second).cast(DType::F32));
    if let Some(bias) = c.optional(b[3])? {
        y = y + e(c.spread(bias, columns, &sums)?).cast(DType::F32);
    }
    c.eval_as(scale.dtype, y)
}
