//! Cutting tensors apart, and joining them.

use einfuse_core::Dim;
use einfuse_ir::{Error, Result, Value, ensure};

use super::{ANY, Operator, many, one};
use crate::attribute::Attributes;
use crate::call::{Call, axes, axis};

pub(super) const OPERATORS: &[Operator] = &[
    one("Slice", 1..=5, "axes ends starts", slice),
    many("Split", 1..=2, "axis num_outputs split", split),
    one("Concat", 1..=ANY, "axis", concat),
];

/// No axis is this long, so a bound beyond it means "to the end" at every size.
const BEYOND_ANY_AXIS: i64 = 1 << 48;

fn slice(c: &mut Call) -> Result<Value> {
    let mut x = c.input(0)?.clone();
    let (Some(starts), Some(ends)) = (c.lengths_from(1, "starts")?, c.lengths_from(2, "ends")?) else {
        return Err(Error::Invalid("it needs starts and ends".into()));
    };
    let count = starts.len();
    let sliced = axes(&c.ints_from(3, "axes")?.unwrap_or_else(|| (0..count as i64).collect()), x.rank())?;
    let steps = c.ints_from(4, "steps")?.unwrap_or_else(|| vec![1; count]);
    let agree = [ends.len(), sliced.len(), steps.len()] == [count; 3];
    ensure!(agree, "its starts, ends, axes and steps differ in number");
    for (((axis, start), end), step) in sliced.into_iter().zip(starts).zip(ends).zip(steps) {
        ensure!(step != 0, "a step cannot be 0");
        let (extent, step) = (x.shape[axis].clone(), step.clamp(-BEYOND_ANY_AXIS, BEYOND_ANY_AXIS));
        if extent.is_zero() {
            continue;
        }
        let last = if step > 0 { extent.clone() } else { &extent - 1 };
        let start = bound(c, &start, &extent, Dim::ZERO, &last);
        let end = bound(c, &end, &extent, Dim::new(step.signum().min(0)), &last);
        let span = (end - &start) * step.signum();
        let count = if c.is_less(&Dim::ZERO, &span) { c.div_ceil(&span, step.abs())? } else { Dim::ZERO };
        x = c.slice(&x, axis, &start, &count, if count.is_one() { 1 } else { step })?;
    }
    Ok(x)
}

/// A start or an end, counted from the front and held within `low..=high`.
fn bound(c: &mut Call, given: &Dim, extent: &Dim, low: Dim, high: &Dim) -> Dim {
    match given.as_const() {
        Some(BEYOND_ANY_AXIS..) => high.clone(),
        Some(far) if far <= -BEYOND_ANY_AXIS => low,
        _ if c.is_less(given, &Dim::ZERO) => c.clamp(&(given + extent), &low, high),
        _ => c.clamp(given, &low, high),
    }
}

fn split(c: &mut Call) -> Result<Vec<Value>> {
    let x = c.input(0)?;
    let axis = axis(c.attrs.int_or("axis", 0)?, x.rank())?;
    let count = c.output_count() as i64;
    let lengths = match c.lengths_from(1, "split")? {
        Some(lengths) => lengths,
        None => {
            let stated = c.attrs.int_or("num_outputs", count)?;
            ensure!(stated == count, "attribute `num_outputs` is {stated}, but it has {count} outputs");
            // Only since opset 18 may the last piece be shorter.
            let each = match c.opset < 18 {
                true => c.divide(&x.shape[axis], &count.into())?,
                false => c.div_ceil(&x.shape[axis], count)?,
            };
            let end = |n: i64| c.clamp(&(&each * n), &Dim::ZERO, &x.shape[axis]);
            let ends: Vec<Dim> = (0..=count).map(end).collect();
            ends.windows(2).map(|pair| &pair[1] - &pair[0]).collect()
        }
    };
    ensure!(lengths.len() as i64 == count, "{} lengths are given for {count} outputs", lengths.len());
    cut(c, x, axis, &lengths)
}

/// Cuts an axis into pieces of the given lengths.
pub(super) fn cut(c: &mut Call, x: &Value, axis: usize, lengths: &[Dim]) -> Result<Vec<Value>> {
    let (pieces, whole) = (c.sizes_of(lengths), c.size_of(&x.shape[axis]));
    let fits = c.equate(&lengths.iter().sum(), &x.shape[axis])?;
    ensure!(fits, "an axis of length {whole} cannot be split into {pieces:?}");
    let mut start = Dim::ZERO;
    let piece = |length: &Dim| {
        let piece = c.slice(x, axis, &start, length, 1);
        start = &start + length;
        piece
    };
    lengths.iter().map(piece).collect()
}

fn concat(c: &mut Call) -> Result<Value> {
    let mut pieces = c.all_inputs()?;
    // PyTorch lets an empty vector join a tensor of any shape, and caches start out as one.
    if pieces.iter().any(|piece| piece.rank() > 1) {
        pieces.retain(|piece| piece.shape != [Dim::ZERO]);
    }
    let axis = axis(c.attrs.required("axis", Attributes::int)?, pieces[0].rank())?;
    c.concat(&pieces, axis)
}
