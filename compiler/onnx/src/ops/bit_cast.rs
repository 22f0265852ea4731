//! `BitCast`. Tensors are read only as their own type, so a float is taken apart and put together by exact arithmetic.

use einfuse_core::{DType, Func, Tensor};
use einfuse_ir::{Result, Value, ensure};

use crate::attribute::Attributes;
use crate::call::Call;
use crate::expr::{Expr, e};

pub(super) fn lower(c: &mut Call) -> Result<Value> {
    let (x, to) = (c.input(0)?, c.attrs.required("to", Attributes::dtype)?);
    ensure!(x.dtype.size() == to.size(), "{} and {to} differ in width", x.dtype);
    if x.dtype == to {
        return Ok(x.clone());
    }
    let bits = if x.dtype.is_float() { Format::of(x.dtype).bits(c, x)? } else { e(x).cast(DType::I64) };
    let result = if to.is_float() { float_of_bits(c, &bits, to)? } else { bits };
    c.eval_as(to, result)
}

/// The float whose bits an `i64` holds, as an `f64`.
pub(super) fn float_of_bits(c: &mut Call, bits: &Expr, dtype: DType) -> Result<Expr> {
    Format::of(dtype).number(c, bits)
}

/// How many bits a float stores after its leading one.
pub(super) fn fraction_bits(dtype: DType) -> i32 {
    match dtype {
        DType::Bf16 => 7,
        DType::F16 => 10,
        DType::F32 => 23,
        _ => 52,
    }
}

/// The widths of a float's fields. Numbers are handled as `f64`, and their bits as `i64`.
struct Format {
    fraction: i32,
    exponent: i32,
}

impl Format {
    fn of(dtype: DType) -> Self {
        let fraction = fraction_bits(dtype);
        Self { fraction, exponent: 8 * dtype.size() as i32 - 1 - fraction }
    }

    /// The exponent field of infinities and NaN.
    fn special(&self) -> f64 {
        2_f64.powi(self.exponent) - 1.0
    }

    fn bias(&self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    /// The leading one, as an integer.
    fn unit(&self) -> f64 {
        2_f64.powi(self.fraction)
    }

    /// The exponent field nearest to this one that belongs to normal numbers.
    fn normal(&self, field: &Expr) -> Expr {
        field.clamp(1.0, self.special() - 1.0)
    }

    /// The power of two of a normal exponent field. It is looked up, since `pow` need not be exact.
    fn power(&self, c: &mut Call, field: &Expr) -> Result<Expr> {
        let powers: Vec<f64> = (1 - self.bias()..=self.bias()).map(|exponent| 2_f64.powi(exponent)).collect();
        let (table, position) = (c.constant(&Tensor::vector(powers)), c.eval(field - 1.0)?);
        c.take(&table, 0, &position).map(e)
    }

    fn bits(&self, c: &mut Call, x: &Value) -> Result<Expr> {
        let x = e(x).cast(DType::F64);
        let is_finite = x.abs().lt(f64::INFINITY);
        let size = is_finite.select(x.abs(), 0.0);
        // Just below a power of two, the logarithm may round up to it.
        let guess = (size.apply(Func::Log2).floor() + f64::from(self.bias())).max(0.0);
        let guess = self.normal(&guess.cast(DType::I64));
        let field = self.normal(&(&guess - size.lt(self.power(c, &guess)?).cast(DType::I64)));
        // The leading one, which a subnormal number lacks, carries into the exponent.
        let significand = (size / self.power(c, &field)? * self.unit()).cast(DType::I64);
        let finite = (field - 1.0) * self.unit() + significand;
        let other = x.is_nan().cast(DType::I64) * (self.unit() / 2.0) + self.special() * self.unit();
        let is_negative = x.lt(0.0) | (e(1.0) / &x).lt(0.0);
        Ok(is_finite.select(finite, other)
            | (is_negative.cast(DType::I64) << f64::from(self.fraction + self.exponent)))
    }

    fn number(&self, c: &mut Call, bits: &Expr) -> Result<Expr> {
        let bits = e(c.eval(bits.clone())?);
        let (field, fraction) =
            ((&bits >> f64::from(self.fraction)) & self.special(), &bits & (self.unit() - 1.0));
        let significand = field.eq(0.0).select(&fraction, &fraction + self.unit()).cast(DType::F64);
        let finite = significand / self.unit() * self.power(c, &self.normal(&field))?;
        let size = field.eq(self.special()).select(fraction.eq(0.0).select(f64::INFINITY, f64::NAN), finite);
        let is_positive = ((bits >> f64::from(self.fraction + self.exponent)) & 1.0).eq(0.0);
        Ok(is_positive.select(&size, -&size))
    }
}
