//! Random generators. Like dropout's mask, a draw is a function of the run's seed, the node and the position alone.

use std::f64::consts::TAU;

use einfuse_core::{DType, Dim, Reduction};
use einfuse_ir::{Result, Value, ensure};

use super::reduce::sum;
use super::{Operator, one};
use crate::attribute::Attributes;
use crate::call::{Call, extents};
use crate::expr::{Expr, e};

pub(super) const OPERATORS: &[Operator] = &[
    one("RandomUniform", 0..=0, "dtype high low seed shape", uniform).note(
        "As with the others here, each run has new numbers whatever `seed` says. To repeat a run, give it a `u64` as \
         the input `einfuse.seed`.",
    ),
    one("RandomUniformLike", 1..=1, "dtype high low seed", uniform),
    one("RandomNormal", 0..=0, "dtype mean scale seed shape", normal),
    one("RandomNormalLike", 1..=1, "dtype mean scale seed", normal),
    one("Bernoulli", 1..=1, "dtype seed", bernoulli),
    one("Multinomial", 1..=1, "dtype sample_size seed", multinomial),
];

/// Numbers from 0 up to but not including 1, on the finest grid that `dtype` holds. They have its computed type.
fn draw(c: &mut Call, shape: &[Dim], dtype: DType) -> Result<Expr> {
    ensure!(dtype.is_float(), "it needs floats, not {dtype}");
    let stream = c.new_stream();
    let bits = e(c.random_bits(shape, stream)?);
    let digits = super::bit_cast::fraction_bits(dtype) + 1;
    c.eval((bits >> f64::from(64 - digits)).cast(dtype.computed()) * 0.5_f64.powi(digits)).map(e)
}

/// The shape and the type of a result, which are stated or else those of the input.
fn result_type(c: &Call) -> Result<(Vec<Dim>, DType)> {
    let (shape, dtype) = match c.optional(0)? {
        Some(like) => (like.shape.clone(), like.dtype),
        None => {
            (c.attrs.required("shape", Attributes::ints)?.into_iter().map(Dim::new).collect(), DType::F32)
        }
    };
    Ok((shape, c.attrs.dtype("dtype")?.unwrap_or(dtype)))
}

fn uniform(c: &mut Call) -> Result<Value> {
    let (shape, dtype) = result_type(c)?;
    let (low, high) = (c.attrs.float_or("low", 0.0)?, c.attrs.float_or("high", 1.0)?);
    let unit = draw(c, &shape, dtype)?;
    c.eval_as(dtype, unit * (high - low) + low)
}

/// By Box and Muller's transform.
fn normal(c: &mut Call) -> Result<Value> {
    let (shape, dtype) = result_type(c)?;
    let radius = ((e(1.0) - draw(c, &shape, dtype.computed())?).log() * -2.0).sqrt();
    let standard = radius * (draw(c, &shape, dtype.computed())? * TAU).cos();
    c.eval_as(dtype, standard * c.attrs.float_or("scale", 1.0)? + c.attrs.float_or("mean", 0.0)?)
}

fn bernoulli(c: &mut Call) -> Result<Value> {
    let (shape, dtype) = result_type(c)?;
    let chance = c.widen(c.input(0)?)?;
    let unit = draw(c, &shape, chance.dtype)?;
    c.eval_as(dtype, unit.lt(chance))
}

/// A sample's class is the number of running totals that do not exceed a draw. They are `f64`, so that rare classes
/// among many keep their chances.
fn multinomial(c: &mut Call) -> Result<Value> {
    let logits = c.input(0)?;
    let ([batch, classes], samples) = (extents("the input", logits)?, c.attrs.int_or("sample_size", 1)?);
    ensure!(!classes.is_zero(), "there is no class to draw");
    let wide = c.widen(logits)?;
    let chances = c.softmax(&wide, &[1])?;
    let chances = c.cast(&chances, DType::F64)?;
    let totals = c.scan(Reduction::Sum, &chances, 1)?;
    let totals = c.unsqueeze(&totals, 1)?;
    let (whole, partial) = (
        c.slice(&totals, 2, &(classes - 1), &Dim::ONE, 1)?,
        c.slice(&totals, 2, &Dim::ZERO, &(classes - 1), 1)?,
    );
    let point = draw(c, &[batch.clone(), samples.into(), Dim::ONE], DType::F64)? * whole;
    let class = sum(c, e(partial).le(point).cast(DType::I64), &[2])?;
    let class = c.squeeze(&class, &[2])?;
    c.attrs.dtype("dtype").and_then(|dtype| c.cast(&class, dtype.unwrap_or(DType::I32)))
}
