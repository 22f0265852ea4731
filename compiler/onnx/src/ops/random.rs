//! Random generators. Like dropout's mask, a draw is a function of the run's seed, the node and the position alone.

use std::f64::consts::TAU;

use einfuse_core::{Affine, DType, Dim, Reduction, Scalar, Symbol};
use einfuse_ir::{Builder, Result, SEED_INPUT, Value, ensure};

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

/// The increment and the mixing rounds of SplitMix64, and the distance between streams, which are dropout's.
const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
const ROUNDS: [(f64, u64); 2] = [(30.0, 0xbf58_476d_1ce4_e5b9), (27.0, 0x94d0_49bb_1331_11eb)];
const STREAM_LENGTH: u64 = 1 << 48;

fn seed(c: &mut Call) -> Result<Value> {
    let name = Symbol::new(SEED_INPUT);
    match c.graph().inputs.iter().find(|input| input.name == name) {
        Some(input) => {
            Ok(Value { id: input.node, dtype: c.graph()[input.node].dtype, shape: input.shape.to_vec() })
        }
        None => Builder::input(c, name, DType::U64, &[]),
    }
}

/// Numbers from 0 up to but not including 1, on the finest grid that `dtype` holds. They have its computed type.
fn draw(c: &mut Call, shape: &[Dim], dtype: DType) -> Result<Expr> {
    ensure!(dtype.is_float(), "it needs floats, not {dtype}");
    let bits = |c: &mut Call, bits: u64| c.full(DType::U64, Scalar::Int(bits as i64), &[]).map(e);
    // Making a tensor of the shape checks it, before its lengths are multiplied.
    let size = c.full(DType::Bool, false.into(), shape)?.size();
    let position = c.index(&[size], &Affine::axis(0))?;
    let stream = c.new_stream().wrapping_mul(STREAM_LENGTH);
    let counter = e(c.reshape(&position, shape)?).cast(DType::U64) + bits(c, stream)?;
    let mut state = counter * bits(c, GOLDEN_GAMMA)? + seed(c)?;
    for (shift, multiplier) in ROUNDS {
        state = (&state ^ (&state >> shift)) * bits(c, multiplier)?;
    }
    let state = &state ^ (&state >> 31.0);
    let digits = super::bit_cast::fraction_bits(dtype) + 1;
    c.eval((state >> f64::from(64 - digits)).cast(dtype.computed()) * 0.5_f64.powi(digits)).map(e)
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
