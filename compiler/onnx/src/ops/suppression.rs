//! Non-maximum suppression.

use einfuse_core::{DType, Dim, Routine, Scalar, Suppression};
use einfuse_ir::{Result, Value, ensure};

use super::selection::{coordinates, first};
use crate::call::{Call, extents};
use crate::expr::{Expr, e};

/// A maximum up to this is given its room even if there may be fewer boxes, so that one plan serves any number of them.
const SMALL_MAXIMUM: i64 = 4096;

pub(super) fn lower(c: &mut Call) -> Result<Value> {
    let [boxes, scores] = c.inputs()?;
    ensure!(boxes.dtype.is_float() && scores.dtype.is_float(), "the boxes and the scores must be floats");
    let [images, classes, n] = extents("the scores", scores)?;
    c.expect_shape("the boxes", boxes, &[images.clone(), n.clone(), Dim::new(4)])?;
    let (most, thresholds) = (number(c, 2, DType::I64)?, thresholds(c)?);
    let capacity = match c.as_scalar(&most).map(Scalar::to_i64) {
        Some(most) if most <= n.as_const().unwrap_or(SMALL_MAXIMUM) => Dim::new(most.max(0)),
        _ => n.clone(),
    };
    if scores.is_empty() || capacity.is_zero() {
        return c.full(DType::I64, Scalar::Int(0), &[Dim::ZERO, Dim::new(3)]);
    }

    let (scores, corners) = (c.cast(scores, DType::F32)?, corners(c, boxes)?);
    let shape = vec![images.clone(), classes.clone(), capacity.clone()];
    let suppression =
        Suppression { images: images.clone(), classes: classes.clone(), boxes: n.clone(), capacity };
    let operands = [&scores, &corners, &thresholds, &most];
    let kept = c.routine(Routine::Suppression(suppression), &operands, shape);
    let is_taken = c.eval(e(&kept).ge(0.0))?;
    let (slots, count) = c.compact(&is_taken)?;
    let (count, [slots, kept]) = c.length_from_data(&count, [slots, kept])?;

    let (slots, flat) = (first(c, &slots, &count)?, c.reshape(&kept, &[kept.size()])?);
    let (mut columns, positions) = (coordinates(c, &slots, &kept.shape)?, c.take(&flat, 0, &slots)?);
    columns[2] = c.cast(&positions, DType::I64)?;
    c.stack(&columns, 1)
}

/// An optional input of one element, which is 0 by default.
fn number(c: &mut Call, position: usize, dtype: DType) -> Result<Value> {
    let Some(given) = c.optional(position)? else { return Ok(c.scalar(dtype, 0.0)) };
    let given = c.single(given)?;
    c.cast(&given, dtype)
}

fn thresholds(c: &mut Call) -> Result<Value> {
    let overlap = number(c, 3, DType::F32)?;
    if let Some(overlap) = c.as_scalar(&overlap) {
        ensure!(
            (0.0..=1.0).contains(&overlap.to_f64()),
            "`iou_threshold` is {overlap}, and must be from 0 to 1"
        );
    }
    // No score exceeds a NaN that is given, but to the routine NaN means that there is no threshold.
    let score = e(number(c, 4, DType::F32)?);
    let score =
        if c.optional(4)?.is_some() { score.is_nan().select(f64::INFINITY, score) } else { e(f64::NAN) };
    let score = c.eval_as(DType::F32, score)?;
    c.stack(&[overlap, score], 0)
}

/// Each box as its least coordinates, and then its greatest.
fn corners(c: &mut Call, boxes: &Value) -> Result<Value> {
    let boxes = c.cast(boxes, DType::F32)?;
    let [a, b] = [0, 2].map(|start| c.slice(&boxes, 2, &Dim::new(start), &Dim::new(2), 1).map(Expr::from));
    let (a, b) = (a?, b?);
    let ends = match c.attrs.flag("center_point_box", false)? {
        true => [&a - &b * 0.5, &a + &b * 0.5],
        false => [a.min(&b), a.max(&b)],
    };
    let [least, greatest] = ends.map(|end| c.eval(end));
    c.concat(&[least?, greatest?], 2)
}
