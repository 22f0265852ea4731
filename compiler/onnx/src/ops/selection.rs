//! Operators that keep some of their input's elements, so that the length of the result depends on data.

use einfuse_core::{DType, Dim, Scalar, Tensor};
use einfuse_ir::{Result, Value, ensure};

use super::{Operator, many, one, suppression, unique};
use crate::call::{Call, axis, extents};
use crate::expr::e;

pub(super) const OPERATORS: &[Operator] = &[
    one("NonZero", 1..=1, "", non_zero),
    one("Compress", 2..=2, "axis", compress),
    many("Unique", 1..=1, "axis sorted", unique::lower)
        .note("All NaNs count as one value, which comes last."),
    one("NonMaxSuppression", 2..=5, "center_point_box", suppression::lower).note(
        "Of equal scores, the earlier box comes first. Only a constant `iou_threshold` is held to 0 to 1.",
    ),
];

/// The flat positions of the elements that are not zero.
fn places(c: &mut Call, x: &Value) -> Result<Value> {
    // Early exporters made a range from a tensor of ones, which should not fix its length.
    if c.as_scalar(x).is_some_and(|element| element.to_f64() != 0.0) {
        return c.positions(&x.size(), 0, 1);
    }
    if let Some(elements) = c.as_constant(x) {
        let places = (0_i64..).zip(elements.scalars()).filter(|(_, element)| element.to_f64() != 0.0);
        return Ok(c.constant(&Tensor::vector(places.map(|(place, _)| place).collect())));
    }
    let (places, count) = c.compact(x)?;
    let (count, [places]) = c.length_from_data(&count, [places])?;
    first(c, &places, &count)
}

/// The start of a vector of positions, as `i64`.
pub(super) fn first(c: &mut Call, positions: &Value, count: &Dim) -> Result<Value> {
    let start = c.slice(positions, 0, &Dim::ZERO, count, 1)?;
    c.cast(&start, DType::I64)
}

/// For each axis of a shape, the coordinates of some flat positions.
pub(super) fn coordinates(c: &mut Call, places: &Value, shape: &[Dim]) -> Result<Vec<Value>> {
    let along = |axis: usize| {
        let steps = e(places) / shape[axis + 1..].iter().product::<Dim>();
        c.eval(if axis == 0 { steps } else { steps % &shape[axis] })
    };
    (0..shape.len()).map(along).collect()
}

/// The input with the axis that the node names, or else flattened.
pub(super) fn with_axis(c: &mut Call) -> Result<(Value, usize)> {
    let x = c.input(0)?;
    match c.attrs.int("axis")? {
        Some(given) => Ok((x.clone(), axis(given, x.rank())?)),
        None => Ok((c.reshape(x, &[x.size()])?, 0)),
    }
}

fn non_zero(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    let places = places(c, x)?;
    if x.rank() == 0 {
        return c.full(DType::I64, Scalar::Int(0), &[Dim::ZERO, places.size()]);
    }
    let coordinates = coordinates(c, &places, &x.shape)?;
    c.stack(&coordinates, 0)
}

fn compress(c: &mut Call) -> Result<Value> {
    let ((x, axis), condition) = (with_axis(c)?, c.input(1)?);
    ensure!(condition.dtype == DType::Bool, "the condition must be bool, not {}", condition.dtype);
    // Either of the two may be the longer, and the rest of it counts for nothing.
    let [given] = extents("the condition", condition)?;
    let shared = c.clamp(given, &Dim::ZERO, &x.shape[axis]);
    let condition = c.slice(condition, 0, &Dim::ZERO, &shared, 1)?;
    let places = places(c, &condition)?;
    c.take(&x, axis, &places)
}
