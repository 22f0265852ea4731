//! Padding and cropping.

use einfuse_core::{DType, Dim, Scalar};
use einfuse_ir::{Error, Result, Value, ensure};

use super::{Operator, one};
use crate::call::{Call, axes};
use crate::expr::e;

pub(super) const OPERATORS: &[Operator] =
    &[one("Pad", 1..=4, "mode pads value", pad), one("CenterCropPad", 2..=2, "axes", center_crop_pad)];

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Constant,
    Reflect,
    Edge,
    Wrap,
}

/// The axes that a list of lengths refers to.
fn named_axes(given: Option<Vec<i64>>, rank: usize) -> Result<Vec<usize>> {
    given.map_or_else(|| Ok((0..rank).collect()), |given| axes(&given, rank))
}

fn pad(c: &mut Call) -> Result<Value> {
    use Mode::*;
    let x = c.input(0)?;
    let mode = c
        .attrs
        .choice("mode", &[("constant", Constant), ("reflect", Reflect), ("edge", Edge), ("wrap", Wrap)])?;
    let pads = c.lengths_from(1, "pads")?.ok_or_else(|| Error::Invalid("it needs pads".into()))?;
    let padded = named_axes(c.ints_from(3, "axes")?, x.rank())?;
    ensure!(pads.len() == 2 * padded.len(), "{} pads are given for {} axes", pads.len(), padded.len());
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); x.rank()];
    for (n, &axis) in padded.iter().enumerate() {
        amounts[axis] = (pads[n].clone(), pads[n + padded.len()].clone());
    }
    if mode != Constant {
        return padded.iter().try_fold(x.clone(), |x, &axis| extend(c, &x, axis, &amounts[axis], mode));
    }
    let Some(fill) = c.optional(2)?.filter(|fill| !fill.is_empty()) else {
        let fill = Scalar::of(x.dtype, c.attrs.float_or("value", 0.0)?);
        return c.pad(x, &amounts, fill);
    };
    let fill = c.single(fill)?;
    let fill = c.cast(&fill, x.dtype)?;
    if let Some(fill) = c.as_scalar(&fill) {
        return c.pad(x, &amounts, fill);
    }
    let inside = c.full(DType::Bool, true.into(), &x.shape)?;
    let inside = c.pad(&inside, &amounts, false.into())?;
    let zero_padded = c.pad(x, &amounts, Scalar::of(x.dtype, 0.0))?;
    c.select(&inside, &zero_padded, &fill)
}

/// Pads one axis with the tensor's own elements, after any cropping.
fn extend(c: &mut Call, x: &Value, axis: usize, amounts: &(Dim, Dim), mode: Mode) -> Result<Value> {
    let mut parts = |amount: &Dim| match c.is_at_most(&Dim::ZERO, amount) {
        true => (Dim::ZERO, amount.clone()),
        false => (-amount, Dim::ZERO),
    };
    let ((skipped, before), (dropped, after)) = (parts(&amounts.0), parts(&amounts.1));
    let n = &x.shape[axis] - &skipped - dropped;
    let x = c.slice(x, axis, &skipped, &n, 1)?;
    if before.is_zero() && after.is_zero() {
        return Ok(x);
    }
    ensure!(!n.is_zero(), "axis {axis} is empty, so it has nothing to be padded with");
    let position = e(c.positions(&(&n + &before + after), 0, 1)?) - before;
    let source = match mode {
        Mode::Wrap => position.modulo(&n),
        // The triangle wave between 0 and n − 1. A remainder by 0 is 0, which is right for one element.
        Mode::Reflect => e(&n - 1) - (position.abs() % ((&n - 1) * 2) - (&n - 1)).abs(),
        _ => position.clamp(0.0, &n - 1),
    };
    let source = c.eval(source)?;
    c.resample(&x, &[(axis, source)])
}

fn center_crop_pad(c: &mut Call) -> Result<Value> {
    let [x, shape] = c.inputs()?;
    let (lengths, changed) = (c.known_lengths(shape)?, named_axes(c.attrs.ints("axes")?, x.rank())?);
    ensure!(lengths.len() == changed.len(), "{} lengths are given for {} axes", lengths.len(), changed.len());
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); x.rank()];
    for (axis, length) in changed.into_iter().zip(lengths) {
        let change = length - &x.shape[axis];
        let sign = if c.is_at_most(&Dim::ZERO, &change) { 1 } else { -1 };
        let before = c.div_floor(&(&change * sign), &Dim::new(2))? * sign;
        amounts[axis] = (before.clone(), change - before);
    }
    c.pad(x, &amounts, Scalar::of(x.dtype, 0.0))
}
