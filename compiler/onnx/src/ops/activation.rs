//! Activation functions, dropout, and the softmax family.

use einfuse_core::{DType, Func, Reduction, Scalar};
use einfuse_ir::{Result, Value};

use super::{Operator, many, one, reduce};
use crate::call::{Call, axis};
use crate::expr::{Expr, e};

/// A function of one tensor and some float attributes, each with its default.
macro_rules! formula {
    ($name:literal, |$x:ident $(, $attribute:ident = $default:literal)*| $body:expr) => {
        one($name, 1..=1, concat!($(stringify!($attribute), " "),*), |c| {
            let $x = &e(c.input(0)?);
            $(let $attribute = c.attrs.float_or(stringify!($attribute), $default)?;)*
            c.eval($body)
        })
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    formula!("Celu", |x, alpha = 1.0| x.gt(0.0).select(x, (x / alpha).expm1() * alpha)),
    formula!("Elu", |x, alpha = 1.0| x.lt(0.0).select(x.expm1() * alpha, x)),
    formula!("HardSigmoid", |x, alpha = 0.2, beta = 0.5| (x * alpha + beta).clamp(0.0, 1.0)),
    formula!("HardSwish", |x| x * (x * (1.0 / 6.0) + 0.5).clamp(0.0, 1.0)),
    formula!("LeakyRelu", |x, alpha = 0.01| x.lt(0.0).select(x * alpha, x)),
    formula!("Mish", |x| x * softplus(x).tanh()),
    formula!("Relu", |x| x.max(0.0)),
    formula!("Selu", |x, alpha = 1.673_263_2, gamma = 1.050_701| x.gt(0.0).select(x, x.expm1() * alpha) * gamma),
    formula!("Shrink", |x, bias = 0.0, lambd = 0.5| shrink(x, bias, lambd)),
    formula!("Sigmoid", |x| x.sigmoid()),
    formula!("Softplus", |x| softplus(x)),
    formula!("Softsign", |x| x / (x.abs() + 1.0)),
    formula!("Swish", |x, alpha = 1.0| swish(x, alpha)),
    formula!("ThresholdedRelu", |x, alpha = 1.0| x.gt(alpha).select(x, 0.0)),
    one("Gelu", 1..=1, "approximate", |c| c.eval(chosen_gelu(c)?)),
    one("GeGLU", 2..=2, "approximate", |c| gated(c, chosen_gelu(c)?)),
    one("SwiGLU", 2..=2, "alpha", |c| gated(c, swish(&e(c.input(0)?), c.attrs.float_or("alpha", 1.0)?))),
    many("Dropout", 1..=3, "is_test ratio seed einfuse.stream", dropout).note(
        "Does nothing unless `training_mode` is true. Each run then has a new mask, whatever `seed` says.",
    ),
    one("PRelu", 2..=2, "", prelu),
    one("Softmax", 1..=1, "axis", |c| along_axis(c, |c, x, axis| c.softmax(x, &[axis]))),
    one("LogSoftmax", 1..=1, "axis", |c| along_axis(c, log_softmax)),
    one("Hardmax", 1..=1, "axis", |c| along_axis(c, hardmax)),
];

pub(super) fn softplus(x: &Expr) -> Expr {
    x.max(0.0) + (-x.abs()).exp().log1p()
}

pub(super) fn swish(x: &Expr, alpha: f64) -> Expr {
    x * (x * alpha).sigmoid()
}

fn shrink(x: &Expr, bias: f64, lambd: f64) -> Expr {
    x.gt(lambd).select(x - bias, (x.lt(0.0) & x.lt(-lambd)).select(x + bias, 0.0))
}

fn chosen_gelu(c: &Call) -> Result<Expr> {
    let func = c.attrs.choice("approximate", &[("none", Func::Gelu), ("tanh", Func::GeluTanh)])?;
    Ok(e(c.input(0)?).apply(func))
}

fn gated(c: &mut Call, gate: Expr) -> Result<Value> {
    let [a, b] = c.inputs()?;
    c.expect_shape("input 1", b, &a.shape)?;
    c.eval(gate * b)
}

fn dropout(c: &mut Call) -> Result<Vec<Value>> {
    let x = c.input(0)?;
    let mut number = |position: usize, default: f64| match c.optional(position)? {
        Some(input) => c.known_scalar(input).map(Scalar::to_f64),
        None => Ok(default),
    };
    let ratio = if number(2, 0.0)? == 0.0 { 0.0 } else { number(1, 0.5)? };
    if ratio == 0.0 && !c.wants(1) {
        return Ok(vec![x.clone()]);
    }
    // `torch.compile` numbers the streams itself, since it cuts one graph into several models.
    let next = c.new_stream();
    let stream = c.attrs.int_or("einfuse.stream", next as i64)? as u64;
    let mut results = vec![c.dropout(x, ratio, stream)?];
    if c.wants(1) {
        let ones = c.full(x.dtype, Scalar::Float(1.0), &x.shape)?;
        let kept = c.dropout(&ones, ratio, stream)?;
        results.push(if c.opset < 10 { kept } else { c.cast(&kept, DType::Bool)? });
    }
    Ok(results)
}

fn prelu(c: &mut Call) -> Result<Value> {
    let [x, slope] = c.inputs()?;
    // Before opset 7, a vector of slopes was one for each channel.
    let slope = if c.opset < 7 && slope.rank() == 1 { c.spread(slope, 1, x)? } else { slope.clone() };
    c.expect_broadcast("the slope", &slope, &x.shape)?;
    c.eval(e(x).lt(0.0).select(e(x) * slope, x))
}

type AlongAxis = fn(&mut Call, &Value, usize) -> Result<Value>;

fn along_axis(c: &mut Call, apply: AlongAxis) -> Result<Value> {
    let axis = c.attrs.int_or("axis", if c.opset < 13 { 1 } else { -1 })?;
    along_axis_in(c, c.input(0)?, axis, c.opset, apply)
}

/// Before opset 13, the axis stands for itself and all those after it.
pub(super) fn along_axis_in(
    c: &mut Call,
    x: &Value,
    given: i64,
    opset: i64,
    apply: AlongAxis,
) -> Result<Value> {
    let axis = axis(given, x.rank())?;
    if opset >= 13 {
        return apply(c, x, axis);
    }
    let rows = c.reshape(x, &[&x.shape[..axis], &[x.shape[axis..].iter().product()]].concat())?;
    let result = apply(c, &rows, axis)?;
    c.reshape(&result, &x.shape)
}

fn log_softmax(c: &mut Call, x: &Value, axis: usize) -> Result<Value> {
    let wide = c.widen(x)?;
    let result = c.log_softmax(&wide, &[axis])?;
    c.cast(&result, x.dtype)
}

fn hardmax(c: &mut Call, x: &Value, axis: usize) -> Result<Value> {
    if x.is_empty() {
        return Ok(x.clone());
    }
    let first = reduce::position_of_extreme(c, Reduction::Max, x, axis, false)?;
    let positions = c.positions(&x.shape[axis], axis, x.rank())?;
    c.eval_as(x.dtype, e(positions).eq(first))
}
