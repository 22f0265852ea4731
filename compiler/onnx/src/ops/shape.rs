//! Operators that read a shape, or change it without moving data.

use einfuse_core::Dim;
use einfuse_ir::{Result, Value, ensure};

use super::{Operator, items, one};
use crate::attribute::Attributes;
use crate::call::{Call, axes, extents};

pub(super) const OPERATORS: &[Operator] = &[
    items("Identity", 1..=1, "", |c| Ok(c.items.to_vec())),
    one("Shape", 1..=1, "end start", shape),
    one("Size", 1..=1, "", |c| {
        let size = c.input(0)?.size();
        Ok(c.length(&size))
    }),
    one("Reshape", 1..=2, "allowzero shape", reshape),
    one("Flatten", 1..=1, "axis", flatten),
    one("Squeeze", 1..=2, "axes", squeeze),
    one("Unsqueeze", 1..=2, "axes", unsqueeze),
    one("Transpose", 1..=1, "perm", transpose),
    one("Expand", 2..=2, "", expand),
    one("Tile", 2..=2, "", tile),
    one("DepthToSpace", 1..=1, "blocksize mode", depth_to_space),
    one("SpaceToDepth", 1..=1, "blocksize mode", space_to_depth),
];

fn shape(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    let rank = x.rank() as i64;
    let clamp = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let (start, end) = (clamp(c.attrs.int_or("start", 0)?), clamp(c.attrs.int_or("end", rank)?));
    Ok(c.lengths(&x.shape[start..end.max(start)]))
}

fn reshape(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    let Some(mut shape) = c.lengths_from(1, "shape")? else { return c.input(1).cloned() };
    c.pin_if_involved(&shape)?;
    let (from, to) = (c.sizes_of(&x.shape), c.sizes_of(&shape));
    let misfit = || format!("a tensor of shape {from:?} cannot be reshaped to {to:?}");
    let zero_copies = !c.attrs.flag("allowzero", false)?;
    let mut open = None;
    for (axis, extent) in shape.iter_mut().enumerate() {
        if zero_copies && c.equate(extent, &Dim::ZERO)? {
            ensure!(axis < x.rank(), "{}", misfit());
            *extent = x.shape[axis].clone();
        } else if c.equate(extent, &Dim::new(-1))? {
            ensure!(open.replace(axis).is_none(), "{}", misfit());
            *extent = Dim::ONE;
        }
    }
    if let Some(axis) = open {
        let rest: Dim = shape.iter().product();
        ensure!(c.size_of(&rest) > 0 && c.size_of(&x.size()) % c.size_of(&rest) == 0, "{}", misfit());
        shape[axis] = c.div_floor(&x.size(), &rest)?;
    }
    c.reshape(x, &shape)
}

fn flatten(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    let (axis, rank) = (c.attrs.int_or("axis", 1)?, x.rank() as i64);
    ensure!((-rank..=rank).contains(&axis), "a tensor of rank {rank} cannot be cut at axis {axis}");
    let (outer, inner) = x.shape.split_at(if axis < 0 { axis + rank } else { axis } as usize);
    c.reshape(x, &[outer.iter().product(), inner.iter().product()])
}

fn squeeze(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    // An empty input names no axis, but an empty attribute is an absent one.
    let given =
        if c.optional(1)?.is_some() { c.ints_from(1, "axes")? } else { c.attrs.nonempty_ints("axes")? };
    let axes = match given {
        Some(given) => axes(&given, x.rank())?,
        None => {
            (0..x.rank()).filter(|&a| !x.shape[a].is_zero() && c.is_at_most(&x.shape[a], &Dim::ONE)).collect()
        }
    };
    for &axis in &axes {
        let length = c.size_of(&x.shape[axis]);
        ensure!(
            c.equate(&x.shape[axis], &Dim::ONE)?,
            "axis {axis} has length {length}, so it cannot be removed"
        );
    }
    c.squeeze(x, &axes)
}

fn unsqueeze(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    let Some(given) = c.ints_from(1, "axes")? else { return c.input(1).cloned() };
    let mut added = axes(&given, x.rank() + given.len())?;
    added.sort_unstable();
    let mut shape = x.shape.clone();
    added.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
    c.reshape(x, &shape)
}

fn transpose(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    let order = match c.attrs.ints("perm")? {
        Some(order) => axes(&order, x.rank())?,
        None => (0..x.rank()).rev().collect(),
    };
    c.transpose(x, &order)
}

fn expand(c: &mut Call) -> Result<Value> {
    let [x, shape] = c.inputs()?;
    let shape = c.known_lengths(shape)?;
    let shape = c.broadcast_shapes(&x.shape, &shape)?;
    c.broadcast(x, &shape)
}

fn tile(c: &mut Call) -> Result<Value> {
    let [x, repeats] = c.inputs()?;
    let repeats = c.known_lengths(repeats)?;
    ensure!(
        repeats.len() == x.rank(),
        "{} repeats are given for a tensor of rank {}",
        repeats.len(),
        x.rank()
    );
    let pairs = || repeats.iter().zip(&x.shape);
    let spaced = c.reshape(x, &pairs().flat_map(|(_, n)| [Dim::ONE, n.clone()]).collect::<Vec<_>>())?;
    let copies =
        c.broadcast(&spaced, &pairs().flat_map(|(r, n)| [r.clone(), n.clone()]).collect::<Vec<_>>())?;
    c.reshape(&copies, &pairs().map(|(r, n)| r * n).collect::<Vec<_>>())
}

/// The side of a block, and whether a block's pixels lie outside the channels in the depth.
fn blocks(c: &Call) -> Result<(Dim, bool)> {
    let side = c.attrs.required("blocksize", Attributes::int)?;
    ensure!(side > 0, "attribute `blocksize` must be positive, not {side}");
    Ok((Dim::new(side), c.attrs.choice("mode", &[("DCR", true), ("CRD", false)])?))
}

fn depth_to_space(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    let ([images, depth, height, width], (side, pixels_outside)) = (extents("the input", x)?, blocks(c)?);
    let channels = c.divide(depth, &(&side * &side))?;
    let (shape, order) = match pixels_outside {
        true => ([images, &side, &side, &channels, height, width], [0, 3, 4, 1, 5, 2]),
        false => ([images, &channels, &side, &side, height, width], [0, 1, 4, 2, 5, 3]),
    };
    let split = c.reshape(x, &shape.map(Dim::clone))?;
    let moved = c.transpose(&split, &order)?;
    c.reshape(&moved, &[images.clone(), channels, height * &side, width * &side])
}

fn space_to_depth(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    let ([images, channels, height, width], (side, pixels_outside)) = (extents("the input", x)?, blocks(c)?);
    let (rows, columns) = (c.divide(height, &side)?, c.divide(width, &side)?);
    let split = c.reshape(x, &[images, channels, &rows, &side, &columns, &side].map(Dim::clone))?;
    let moved =
        c.transpose(&split, if pixels_outside { &[0, 3, 5, 1, 2, 4] } else { &[0, 1, 3, 5, 2, 4] })?;
    c.reshape(&moved, &[images.clone(), channels * &side * &side, rows, columns])
}
