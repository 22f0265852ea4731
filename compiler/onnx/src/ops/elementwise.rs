//! Arithmetic, comparisons, logic and casts.

use einfuse_core::{DType, Func};
use einfuse_ir::{Result, Value, ensure};

use super::{ANY, Operator, bit_cast, one};
use crate::attribute::Attributes;
use crate::call::Call;
use crate::expr::e;

macro_rules! unary {
    ($name:literal, $func:ident) => {
        one($name, 1..=1, "", |c| c.eval(e(c.input(0)?).apply(Func::$func)))
    };
}

macro_rules! binary {
    ($name:literal, $func:ident) => {
        one($name, 2..=2, "", |c| fold(c, Func::$func))
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    unary!("Abs", Abs),
    unary!("Acos", Acos),
    unary!("Acosh", Acosh),
    unary!("Asin", Asin),
    unary!("Asinh", Asinh),
    unary!("Atan", Atan),
    unary!("Atanh", Atanh),
    unary!("BitwiseNot", Not),
    unary!("Ceil", Ceil),
    unary!("Cos", Cos),
    unary!("Cosh", Cosh),
    unary!("Erf", Erf),
    unary!("Exp", Exp),
    unary!("Expm1", Expm1),
    unary!("Floor", Floor),
    unary!("IsNaN", IsNan),
    unary!("Log", Log),
    unary!("Log1p", Log1p),
    unary!("Neg", Neg),
    unary!("Not", Not),
    unary!("Round", Round),
    unary!("Sin", Sin),
    unary!("Sinh", Sinh),
    unary!("Sqrt", Sqrt),
    unary!("Tan", Tan),
    unary!("Tanh", Tanh),
    unary!("Detach", Detach).domain("einfuse").note("Its input, through which no gradient passes."),
    unary!("Log2", Log2).domain("einfuse"),
    unary!("Log10", Log10).domain("einfuse"),
    binary!("Add", Add),
    binary!("And", And),
    binary!("BitwiseAnd", And),
    binary!("BitwiseOr", Or),
    binary!("BitwiseXor", Xor),
    binary!("Equal", Eq),
    binary!("Less", Lt),
    binary!("LessOrEqual", Le),
    binary!("Mul", Mul),
    binary!("Or", Or),
    binary!("Sub", Sub),
    binary!("Xor", Xor),
    one("Div", 2..=2, "", divide).note("An integer divided by zero fails the run, as it does in `Mod`."),
    one("Greater", 2..=2, "", |c| c.eval(e(c.input(0)?).gt(c.input(1)?))),
    one("GreaterOrEqual", 2..=2, "", |c| c.eval(e(c.input(0)?).ge(c.input(1)?))),
    one("Max", 1..=ANY, "", |c| fold(c, Func::Max)),
    one("Min", 1..=ANY, "", |c| fold(c, Func::Min)),
    one("Sum", 1..=ANY, "", |c| fold(c, Func::Add)),
    one("Mean", 1..=ANY, "", mean),
    one("Reciprocal", 1..=1, "", |c| c.eval(e(1.0) / c.input(0)?)),
    one("Where", 3..=3, "", |c| c.eval(e(c.input(0)?).select(c.input(1)?, c.input(2)?))),
    one("BitShift", 2..=2, "direction", bit_shift),
    one("Clip", 1..=3, "max min", clip),
    one("IsInf", 1..=1, "detect_negative detect_positive", is_inf),
    one("Mod", 2..=2, "fmod", modulo),
    one("Pow", 2..=2, "", pow),
    one("Sign", 1..=1, "", sign),
    // `saturate` and `round_mode` concern only 8-bit floats.
    one("Cast", 1..=1, "round_mode saturate to", |c| {
        c.eval_as(c.attrs.required("to", Attributes::dtype)?, e(c.codes(0)?))
    }),
    one("BitCast", 1..=1, "to", bit_cast::lower)
        .note("Exact, except that a NaN keeps neither its sign nor its payload."),
    one("CastLike", 2..=2, "round_mode saturate", |c| c.eval_as(c.input(1)?.dtype, e(c.input(0)?))),
];

fn fold(c: &mut Call, func: Func) -> Result<Value> {
    (1..c.items.len()).try_fold(c.input(0)?.clone(), |total, position| {
        let next = c.input(position)?;
        c.binary(func, &total, next)
    })
}

fn divide(c: &mut Call) -> Result<Value> {
    let [a, b] = c.inputs()?;
    let b = c.divisor(b)?;
    c.eval(e(a) / b)
}

fn mean(c: &mut Call) -> Result<Value> {
    let sum = fold(c, Func::Add)?;
    c.eval(e(sum) / c.items.len() as f64)
}

fn bit_shift(c: &mut Call) -> Result<Value> {
    c.attrs.required("direction", Attributes::text)?;
    fold(c, c.attrs.choice("direction", &[("LEFT", Func::Shl), ("RIGHT", Func::Shr)])?)
}

fn clip(c: &mut Call) -> Result<Value> {
    let mut x = e(c.input(0)?);
    let limits = [(1, "min", Func::Max, f32::MIN), (2, "max", Func::Min, f32::MAX)];
    for (position, attribute, func, default) in limits {
        if let Some(limit) = c.optional(position)? {
            x = x.with(func, c.single(limit)?);
        } else if c.opset < 11 || c.attrs.get(attribute).is_some() {
            // As attributes the limits have finite defaults, which clip an infinity.
            x = x.with(func, c.attrs.float_or(attribute, default)?);
        }
    }
    c.eval(x)
}

fn is_inf(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    ensure!(x.dtype.is_float(), "it needs floats, not {}", x.dtype);
    match (c.attrs.flag("detect_negative", true)?, c.attrs.flag("detect_positive", true)?) {
        (true, true) => c.eval(e(x).abs().eq(f64::INFINITY)),
        (true, false) => c.eval(e(x).eq(f64::NEG_INFINITY)),
        (false, true) => c.eval(e(x).eq(f64::INFINITY)),
        (false, false) => c.full(DType::Bool, false.into(), &x.shape),
    }
}

fn modulo(c: &mut Call) -> Result<Value> {
    let [a, b] = c.inputs()?;
    let b = &c.divisor(b)?;
    if c.attrs.flag("fmod", false)? || a.dtype.is_unsigned() {
        return c.eval(e(a) % b);
    }
    let rest = e(a).modulo(b);
    // A zero takes the divisor's sign too. Adding zero sets that, and keeps the slope.
    c.eval(if a.dtype.is_float() { e(b).lt(0.0).select(-(e(0.0) - &rest), &rest + 0.0) } else { rest })
}

fn pow(c: &mut Call) -> Result<Value> {
    let [base, exponent] = c.inputs()?;
    let x = e(base);
    let is_plain = exponent.size().is_one() && exponent.rank() <= base.rank();
    match c.as_scalar(exponent).filter(|_| is_plain).map(|power| power.to_f64()) {
        Some(2.0) => return c.eval(&x * &x),
        Some(3.0) => return c.eval(&x * &x * &x),
        _ => {}
    }
    let common = match (base.dtype.is_float(), exponent.dtype.is_float()) {
        _ if base.dtype == exponent.dtype => base.dtype,
        (true, _) => base.dtype.computed(),
        (false, true) => DType::F64,
        (false, false) => DType::I64,
    };
    c.eval_as(base.dtype, x.cast(common).pow(e(exponent).cast(common)))
}

fn sign(c: &mut Call) -> Result<Value> {
    // Zeros and NaN pass through.
    let x = e(c.input(0)?);
    c.eval(x.gt(0.0).select(1.0, x.lt(0.0).select(-1.0, &x)))
}
