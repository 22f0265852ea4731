//! Rules that bring a layer or RMS norm that is written by hand to the form that the IR's builder gives.

use einfuse_ir::{Fold, Op};
use einfuse_plan::{DType, Func};

use super::products::as_scaled;
use crate::rewrite::matcher::{At, Found, Matcher, Row};
use crate::rewrite::rule::{OrMiss, Outcome, Rule, is_plain_product};

pub static SUM_OF_SQUARES: Rule =
    Rule::new("sum-of-squares", "contract(x, x) → Σ x·x", is_plain_product, sum_of_squares);

/// A product is a step of its own, whereas a sum can share a kernel with the rest of its norm.
fn sum_of_squares(m: &mut Matcher, root: &Found) -> Outcome {
    (root.member.args[0] == root.member.args[1]).or_miss()?;
    let product = m.open(root, None).or_miss()?;
    let [a, b] = &product.operands;
    (m.is_identical(a, b)
        && m.space.leaves(&product.summed).iter().all(|&digit| m.varies_along(a, &[digit])))
    .or_miss()?;
    let square = m.apply(Func::Mul, &product.operands);
    Ok(m.fold(Fold::SUM, &square, &product.summed))
}

pub static NORM: Rule =
    Rule::new("norm", "x / √(mean x² + ε) → x·(1 / √(mean x² + ε))", |op| *op == Op::Map(Func::Div), norm)
        .superseding();

/// The right side divides once for each row. But in `f16` the reciprocal could be subnormal, and lose digits.
fn norm(m: &mut Matcher, root: &Found) -> Outcome {
    let dtype = root.member.operation.dtype;
    (dtype != DType::F16 && as_rms_norm(m, &root.at()).is_some()).or_miss()?;
    let one = m.number(dtype, 1.0);
    let inverse = m.apply(Func::Div, &[one, root.arg(1)]);
    Ok(m.apply(Func::Mul, &[root.arg(0), inverse]))
}

/// `layer_norm` or `rms_norm`, if the element is one.
pub fn name(m: &mut Matcher, at: &At) -> Option<&'static str> {
    let x = as_rms_norm(m, at).map(|x| m.uncast(&x))?;
    let is_centred =
        m.as_difference(&x).and_then(|[x, mean]| as_mean(m, &mean).and_then(|row| m.locate(&x, &row)));
    Some(if is_centred.is_some() { "layer_norm" } else { "rms_norm" })
}

/// `x`, if the element is `x / √(mean x² + ε)`. There may be no ε.
fn as_rms_norm(m: &mut Matcher, at: &At) -> Option<At> {
    let (x, padded) = match m.as_quotient(at) {
        Some([x, deviation]) => (x, as_power(m, &deviation, 0.5)?),
        None => {
            let factors: [At; 2] = m.as_map(Func::Mul, at)?;
            (0..2).find_map(|side| Some((factors[1 - side].clone(), as_power(m, &factors[side], -0.5)?)))?
        }
    };
    let variance = match m.as_map(Func::Add, &padded) {
        Some([variance, epsilon]) if m.is_scalar(&epsilon) => variance,
        Some([epsilon, variance]) if m.is_scalar(&epsilon) => variance,
        _ => padded,
    };
    let squares = as_mean(m, &variance)?;
    let row = Row { element: as_power(m, &squares.element, 2.0)?, ..squares };
    m.locate(&x, &row).map(|_| x)
}

/// The base, if the element is this power of one.
fn as_power(m: &mut Matcher, at: &At, exponent: f64) -> Option<At> {
    let at = m.uncast(at);
    m.beside(Func::Pow, &at, 1, exponent).or_else(|| match exponent {
        0.5 => m.as_map(Func::Sqrt, &at).map(|[base]| base),
        2.0 => m.as_map(Func::Mul, &at).filter(|[a, b]| m.same(a, b)).map(|[base, _]| base),
        _ => None,
    })
}

/// The row, if the element is its sum over its length. A symbolic length is taken on trust: no result depends on it.
fn as_mean(m: &mut Matcher, at: &At) -> Option<Row> {
    let at = m.uncast(at);
    let (func, sum, scale) = as_scaled(m, &at)?;
    let row = m.as_fold(Fold::SUM, &sum)?;
    let divisor = m.as_number(&scale).map(|scale| if func == Func::Div { scale } else { scale.recip() });
    let is_length = match (divisor, m.space.extent(row.digit).as_const()) {
        (Some(divisor), Some(length)) => divisor.round() == length as f64,
        (divisor, length) => divisor.is_none() && length.is_none(),
    };
    is_length.then_some(row)
}
