//! Writing at positions that are data.

use einfuse_core::{Affine, DType, Dim, Reduction, Scalar};
use einfuse_ir::{Coordinate, Result, Value, ensure};

use super::gather::{element_coordinates, lookup_along, tuple_coordinates};
use super::window::{per_axis, reach, stated_axes};
use super::{Operator, one};
use crate::attribute::Attributes;
use crate::call::{Call, axis, expect_rank_from, extents};
use crate::expr::e;

pub(super) const OPERATORS: &[Operator] = &[
    one("Scatter", 3..=3, "axis", scatter_elements),
    one("ScatterElements", 3..=3, "axis reduction", scatter_elements),
    one("ScatterND", 3..=3, "reduction", scatter_nd),
    one("TensorScatter", 2..=3, "axis mode", tensor_scatter),
    one("MaxUnpool", 2..=3, "kernel_shape pads strides", max_unpool),
    one("Col2Im", 3..=3, "dilations pads strides", col2im),
];

fn scatter_elements(c: &mut Call) -> Result<Value> {
    let [table, positions, updates] = c.inputs()?;
    c.expect_shape("the updates", updates, &positions.shape)?;
    let coordinates = element_coordinates(c, table, positions)?;
    combine(c, table, updates, &coordinates)
}

fn scatter_nd(c: &mut Call) -> Result<Value> {
    let [table, tuples, updates] = c.inputs()?;
    let (shape, mut coordinates) = tuple_coordinates(c, table, tuples, 0)?;
    c.expect_shape("the updates", updates, &shape)?;
    if !tuples.shape[tuples.rank() - 1].is_zero() {
        return combine(c, table, updates, &coordinates);
    }
    // An empty tuple names the whole table.
    coordinates.insert(0, Coordinate::Lookup(c.scalar(DType::I64, 0.0)));
    let single = c.unsqueeze(table, 0)?;
    let result = combine(c, &single, updates, &coordinates)?;
    c.squeeze(&result, &[0])
}

fn combine(c: &mut Call, table: &Value, updates: &Value, coordinates: &[Coordinate]) -> Result<Value> {
    use Reduction::*;
    let ways = [
        ("none", None),
        ("add", Some(Sum)),
        ("mul", Some(Product)),
        ("max", Some(Max)),
        ("min", Some(Min)),
        ("mean", Some(Sum)),
    ];
    let way = c.attrs.choice("reduction", &ways)?;
    if c.attrs.text("reduction")? == Some("mean") {
        return mean(c, table, updates, coordinates);
    }
    let way = match (table.dtype, way) {
        (DType::Bool, Some(Sum)) => Some(Max),
        (DType::Bool, Some(Product)) => Some(Min),
        _ => way,
    };
    c.scatter(table, updates, coordinates, way)
}

/// Each element's mean with the updates that reach it. Integers round down.
fn mean(c: &mut Call, table: &Value, updates: &Value, coordinates: &[Coordinate]) -> Result<Value> {
    ensure!(table.dtype != DType::Bool, "a mean is not defined on bool");
    let wide = match table.dtype {
        DType::U64 => DType::U64,
        dtype if dtype.is_float() => dtype.computed(),
        _ => DType::I64,
    };
    let values = [c.cast(table, wide)?, c.cast(updates, wide)?];
    let one = Scalar::of(wide, 1.0);
    let ones = [c.full(wide, one, &table.shape)?, c.full(wide, one, &updates.shape)?];
    let mut add =
        |[table, updates]: [Value; 2]| c.scatter(&table, &updates, coordinates, Some(Reduction::Sum));
    let (total, count) = (e(add(values)?), add(ones)?);
    let total = if wide.is_float() { total } else { &total - total.modulo(&count) };
    c.eval_as(table.dtype, total / count)
}

fn tensor_scatter(c: &mut Call) -> Result<Value> {
    let [cache, update] = c.inputs()?;
    let axis = axis(c.attrs.int_or("axis", -2)?, cache.rank())?;
    ensure!(axis > 0, "the sequence axis cannot be the batch axis");
    expect_rank_from("the update", update, cache.rank())?;
    let mut shape = cache.shape.clone();
    shape[axis] = update.shape[axis].clone();
    c.expect_shape("the update", update, &shape)?;
    let mut position = e(c.positions(&shape[axis], axis, shape.len())?);
    if let Some(starts) = c.optional(2)? {
        position = position + e(c.spread(starts, 0, cache)?).cast(DType::I64);
    }
    if c.attrs.choice("mode", &[("linear", false), ("circular", true)])? {
        position = position.modulo(&cache.shape[axis]);
    }
    let position = c.eval(position)?;
    let position = c.unwrapped(&position)?;
    c.scatter(cache, update, &lookup_along(shape.len(), axis, &position), None)
}

fn max_unpool(c: &mut Call) -> Result<Value> {
    let [x, positions] = c.inputs()?;
    expect_rank_from("the input", x, 2)?;
    c.expect_shape("the indices", positions, &x.shape)?;
    c.attrs.required("kernel_shape", Attributes::ints)?;
    let (taps, axes) = (per_axis(c, "kernel_shape", x.rank() - 2, 1)?, stated_axes(c, x.rank() - 2)?);
    let mut shape = x.shape.clone();
    for ((pixels, axis), taps) in shape[2..].iter_mut().zip(axes).zip(taps) {
        *pixels = (&*pixels - 1) * axis.stride + taps - axis.padding.0 - axis.padding.1;
    }
    if let Some(stated) = c.optional(2)? {
        shape = c.known_lengths(stated)?;
    }
    let zeros = c.full(x.dtype, Scalar::of(x.dtype, 0.0), &shape)?;
    let zeros = c.reshape(&zeros, &[zeros.size()])?;
    let positions = c.unwrapped(positions)?;
    let flat = c.scatter(&zeros, x, &[Coordinate::Lookup(positions)], None)?;
    c.reshape(&flat, &shape)
}

/// Adds each block into a padded image, and then crops the padding.
fn col2im(c: &mut Call) -> Result<Value> {
    let [columns, pixels, taps] = c.inputs()?;
    let [images, depth, _] = extents("the input", columns)?;
    let (pixels, taps) = (c.known_lengths(pixels)?, c.known_lengths(taps)?);
    let count = pixels.len();
    ensure!(count > 0 && taps.len() == count, "blocks of {} axes do not fit an image of {count}", taps.len());
    let axes = stated_axes(c, count)?;
    let planes = [images.clone(), c.divide(depth, &taps.iter().product())?];
    let (mut padded, mut blocks, mut crop) = (planes.to_vec(), taps.clone(), vec![(Dim::ZERO, Dim::ZERO); 2]);
    for (n, axis) in axes.iter().enumerate() {
        padded.push(&pixels[n] + axis.padding.0 + axis.padding.1);
        blocks.push(c.div_floor(&(&padded[n + 2] - reach(axis, &taps[n])), &axis.stride.into())? + 1);
        crop.push((Dim::new(-axis.padding.0), Dim::new(-axis.padding.1)));
    }
    let mut coordinates: Vec<Coordinate> = [0, 1].map(|axis| Coordinate::Affine(Affine::axis(axis))).into();
    for (n, axis) in axes.iter().enumerate() {
        let pixel = Affine::new(0, [(n, axis.dilation.into()), (count + n, axis.stride.into())]);
        coordinates.push(Coordinate::Lookup(c.index(&blocks, &pixel)?));
    }
    let updates = c.reshape(columns, &[&planes[..], &blocks].concat())?;
    let zero = Scalar::of(columns.dtype, 0.0);
    let zeros = c.full(columns.dtype, zero, &padded)?;
    let image = c.scatter(&zeros, &updates, &coordinates, Some(Reduction::Sum))?;
    c.pad(&image, &crop, zero)
}
