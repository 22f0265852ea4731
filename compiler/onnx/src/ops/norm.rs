//! Normalisation. Statistics of 16-bit floats are always computed in `f32`.

use einfuse_core::{Affine, DType, Dim, Scalar};
use einfuse_ir::{Error, Moments, Result, Value, ensure};

use super::reduce::sum;
use super::{Operator, many, one};
use crate::attribute::Attributes;
use crate::call::{Call, axes, axis, expect_rank_from, identity};
use crate::expr::{Expr, e};

pub(super) const OPERATORS: &[Operator] = &[
    many("LayerNormalization", 2..=3, "axis epsilon stash_type", layer_norm),
    one("RMSNormalization", 2..=2, "axis epsilon stash_type", rms_norm),
    many("BatchNormalization", 5..=5, "epsilon is_test momentum spatial training_mode", batch_norm),
    one("InstanceNormalization", 3..=3, "epsilon", instance_norm),
    one("GroupNormalization", 3..=3, "epsilon num_groups stash_type", group_norm),
    one("MeanVarianceNormalization", 1..=1, "axes epsilon", mean_variance_norm),
    one("LpNormalization", 1..=1, "axis p", lp_norm),
    one("LRN", 1..=1, "alpha beta bias size", local_response_norm),
];

/// The input in the type that its statistics take: the wider of its own and the one that the node asks for.
fn stashed(c: &mut Call, x: &Value) -> Result<Value> {
    ensure!(x.dtype.is_float(), "it needs floats, not {}", x.dtype);
    let wide = c.attrs.dtype("stash_type")? == Some(DType::F64);
    c.cast(x, if wide { DType::F64 } else { x.dtype.computed() })
}

fn epsilon(c: &Call) -> Result<f64> {
    c.attrs.float_or("epsilon", 1e-5)
}

fn trailing_axes(c: &Call, x: &Value) -> Result<Vec<usize>> {
    Ok((axis(c.attrs.int_or("axis", -1)?, x.rank())?..x.rank()).collect())
}

/// The input at `position` as a scale or a bias of `x`.
fn parameter(c: &mut Call, position: usize, x: &Value) -> Result<Expr> {
    let parameter = c.input(position)?;
    c.expect_broadcast(&format!("input {position}"), parameter, &x.shape)?;
    Ok(e(parameter).cast(x.dtype))
}

/// The input at `position`, which has a value for each channel of `x`.
fn per_channel(c: &mut Call, position: usize, x: &Value) -> Result<Expr> {
    let parameter = c.input(position)?;
    Ok(e(c.spread(parameter, 1, x)?).cast(x.dtype))
}

/// The input at `position`, which has a value for each element of an example in `x`.
fn per_feature(c: &mut Call, position: usize, x: &Value) -> Result<Expr> {
    expect_rank_from("the input", x, 1)?;
    let parameter = c.input(position)?;
    Ok(e(c.reshape(parameter, &x.shape[1..])?).cast(x.dtype))
}

fn layer_norm(c: &mut Call) -> Result<Vec<Value>> {
    let given = c.input(0)?;
    let x = stashed(c, given)?;
    let (axes, epsilon) = (trailing_axes(c, &x)?, epsilon(c)?);
    let mut y = e(c.layer_norm(&x, &axes, epsilon)?) * parameter(c, 1, &x)?;
    if c.optional(2)?.is_some() {
        y = y + parameter(c, 2, &x)?;
    }
    let mut results = vec![c.eval_as(given.dtype, y)?];
    if c.wants(1) {
        let stash = c.attrs.dtype("stash_type")?.unwrap_or(DType::F32);
        let Moments { mean, variance, .. } = c.moments(&x, &axes)?;
        let inverse = c.inverse_deviation(&variance, epsilon)?;
        results.extend([c.cast(&mean, stash)?, c.cast(&inverse, stash)?]);
    }
    Ok(results)
}

pub(super) fn rms_norm(c: &mut Call) -> Result<Value> {
    let [x, scale] = c.inputs()?;
    let x = stashed(c, x)?;
    let (axes, epsilon) = (trailing_axes(c, &x)?, epsilon(c)?);
    let y = e(c.rms_norm(&x, &axes, epsilon)?) * parameter(c, 1, &x)?;
    c.eval_as(scale.dtype, y)
}

fn batch_norm(c: &mut Call) -> Result<Vec<Value>> {
    let given = c.input(0)?;
    let training = c.attrs.flag("training_mode", false)?;
    let is_spatial = c.attrs.flag("spatial", true)?;
    if (training && !is_spatial) || (c.wants(1) && !training) {
        return Err(Error::Unsupported("training before opset 14 is not supported".into()));
    }
    let x = stashed(c, given)?;
    let read = if is_spatial { per_channel } else { per_feature };
    let (scale, bias, epsilon) = (read(c, 1, &x)?, read(c, 2, &x)?, epsilon(c)?);
    if !training {
        // One multiplier for each channel, which can be folded into a convolution's filter.
        let variance = read(c, 4, &x)?.lower(c)?;
        let factor = scale * c.inverse_deviation(&variance, epsilon)?;
        let y = (e(&x) - read(c, 3, &x)?) * factor + bias;
        return Ok(vec![c.eval_as(given.dtype, y)?]);
    }
    let axes: Vec<usize> = (0..x.rank()).filter(|&axis| axis != 1).collect();
    let Moments { mean, centred, variance } = c.moments(&x, &axes)?;
    let y = e(centred) * (scale * c.inverse_deviation(&variance, epsilon)?) + bias;
    let mut results = vec![c.eval_as(given.dtype, y)?];
    let momentum = c.attrs.float_or("momentum", 0.9)?;
    for (position, current) in [(3, mean), (4, variance)] {
        let running = c.input(position)?;
        let current = c.reshape(&current, &running.shape)?;
        let blend = e(running).cast(x.dtype) * momentum + e(current) * (1.0 - momentum);
        results.push(c.eval_as(running.dtype, blend)?);
    }
    Ok(results)
}

/// `x` with mean 0 and variance 1 over all its axes but the first two.
fn standardised_planes(c: &mut Call, x: &Value) -> Result<Value> {
    let epsilon = epsilon(c)?;
    c.layer_norm(x, &(2..x.rank()).collect::<Vec<_>>(), epsilon)
}

fn scale_channels(c: &mut Call, x: &Value) -> Result<Value> {
    let y = e(x) * per_channel(c, 1, x)? + per_channel(c, 2, x)?;
    c.eval_as(c.input(0)?.dtype, y)
}

fn instance_norm(c: &mut Call) -> Result<Value> {
    let x = stashed(c, c.input(0)?)?;
    expect_rank_from("the input", &x, 2)?;
    let standardised = standardised_planes(c, &x)?;
    scale_channels(c, &standardised)
}

fn group_norm(c: &mut Call) -> Result<Value> {
    let x = stashed(c, c.input(0)?)?;
    expect_rank_from("the input", &x, 2)?;
    let grouped = c.unflatten(&x, 1, &c.attrs.required("num_groups", Attributes::int)?.into())?;
    let standardised = standardised_planes(c, &grouped)?;
    // Opset 18 scales each group, and opset 21 each channel.
    if c.opset < 21 && c.input(1)?.size() != x.shape[1] {
        let scaled = scale_channels(c, &standardised)?;
        return c.merge(&scaled, 1);
    }
    let merged = c.merge(&standardised, 1)?;
    scale_channels(c, &merged)
}

fn mean_variance_norm(c: &mut Call) -> Result<Value> {
    let given = c.input(0)?;
    let x = stashed(c, given)?;
    let mut axes = axes(&c.attrs.ints("axes")?.unwrap_or_else(|| vec![0, 2, 3]), x.rank())?;
    if axes.is_empty() {
        axes = (0..x.rank()).collect();
    }
    let Moments { centred, variance, .. } = c.moments(&x, &axes)?;
    c.eval_as(given.dtype, e(centred) / (e(variance).sqrt() + c.attrs.float_or("epsilon", 1e-9)?))
}

fn lp_norm(c: &mut Call) -> Result<Value> {
    let given = c.input(0)?;
    let (x, axis) = (e(stashed(c, given)?), axis(c.attrs.int_or("axis", -1)?, given.rank())?);
    let norm = match c.attrs.int_or("p", 2)? {
        1 => e(sum(c, x.abs(), &[axis])?),
        2 => e(sum(c, &x * &x, &[axis])?).sqrt(),
        p => return Err(Error::Invalid(format!("attribute `p` must be 1 or 2, not {p}"))),
    };
    c.eval_as(given.dtype, norm.eq(0.0).select(0.0, x / &norm))
}

fn local_response_norm(c: &mut Call) -> Result<Value> {
    let given = c.input(0)?;
    let (x, size) = (stashed(c, given)?, c.attrs.required("size", Attributes::int)?);
    expect_rank_from("the input", &x, 2)?;
    ensure!(size > 0, "attribute `size` must be positive, not {size}");
    let mut coordinates = identity(x.rank());
    coordinates[1] = Affine::new(-((size - 1) / 2), [(1, Dim::ONE), (x.rank(), Dim::ONE)]);
    let shape = [&x.shape[..], &[size.into()]].concat();
    let near = e(c.reindex(&x, &shape, &coordinates, Some(Scalar::Float(0.0)))?);
    let energy = sum(c, &near * &near, &[x.rank()])?;
    let energy = e(c.squeeze(&energy, &[x.rank()])?) * (c.attrs.float_or("alpha", 1e-4)? / size as f64);
    let divisor = (energy + c.attrs.float_or("bias", 1.0)?).pow(c.attrs.float_or("beta", 0.75)?);
    c.eval_as(given.dtype, e(x) / divisor)
}
