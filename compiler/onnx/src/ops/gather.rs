//! Reading at positions that are data.

use einfuse_core::{Affine, Dim};
use einfuse_ir::{Coordinate, Result, Value, ensure};

use super::{Operator, one};
use crate::call::{Call, axis, expect_rank_from, extents};
use crate::expr::e;

pub(super) const OPERATORS: &[Operator] = &[
    one("Gather", 2..=2, "axis", gather),
    one("GatherElements", 2..=2, "axis", gather_elements),
    one("GatherND", 2..=2, "batch_dims", gather_nd),
    one("ReverseSequence", 2..=2, "batch_axis time_axis", reverse_sequence),
    one("Unwrapped", 1..=1, "", |c| {
        let [positions] = c.inputs()?;
        c.unwrapped(positions)
    })
    .domain("einfuse")
    .note("Positions for a gather or a scatter, which then refuses a negative one."),
];

fn gather(c: &mut Call) -> Result<Value> {
    let [table, positions] = c.inputs()?;
    let axis = axis(c.attrs.int_or("axis", 0)?, table.rank())?;
    c.take(table, axis, positions)
}

/// Coordinates that look `axis` up, and follow the result on every other axis.
pub(super) fn lookup_along(rank: usize, axis: usize, positions: &Value) -> Vec<Coordinate> {
    let coordinate = |other| match other == axis {
        true => Coordinate::Lookup(positions.clone()),
        false => Coordinate::Affine(Affine::axis(other)),
    };
    (0..rank).map(coordinate).collect()
}

/// The coordinates of `GatherElements` and `ScatterElements`.
pub(super) fn element_coordinates(c: &Call, table: &Value, positions: &Value) -> Result<Vec<Coordinate>> {
    let (rank, found) = (table.rank(), positions.rank());
    ensure!(found == rank, "the indices must have rank {rank}, not {found}");
    Ok(lookup_along(rank, axis(c.attrs.int_or("axis", 0)?, rank)?, positions))
}

fn gather_elements(c: &mut Call) -> Result<Value> {
    let [table, positions] = c.inputs()?;
    let coordinates = element_coordinates(c, table, positions)?;
    c.gather(table, &positions.shape, &coordinates)
}

/// The shape and the coordinates of the slices that tuples of positions name, after `batch` shared axes.
pub(super) fn tuple_coordinates(
    c: &mut Call,
    table: &Value,
    tuples: &Value,
    batch: usize,
) -> Result<(Vec<Dim>, Vec<Coordinate>)> {
    expect_rank_from("the indices", tuples, batch + 1)?;
    let outer = tuples.rank() - 1;
    let length = c.pin(&tuples.shape[outer])? as usize;
    expect_rank_from("the data", table, batch + length)?;
    let slice = &table.shape[batch + length..];
    let mut coordinates = Vec::new();
    for axis in 0..batch {
        ensure!(c.equate(&table.shape[axis], &tuples.shape[axis])?, "batch axis {axis} differs in length");
        coordinates.push(Coordinate::Affine(Affine::axis(axis)));
    }
    let aligned = [&tuples.shape[..outer], &vec![Dim::ONE; slice.len()]].concat();
    for component in 0..length as i64 {
        let positions = c.pick(tuples, outer, component)?;
        coordinates.push(Coordinate::Lookup(c.reshape(&positions, &aligned)?));
    }
    coordinates.extend((outer..outer + slice.len()).map(|axis| Coordinate::Affine(Affine::axis(axis))));
    Ok(([&tuples.shape[..outer], slice].concat(), coordinates))
}

fn gather_nd(c: &mut Call) -> Result<Value> {
    let [table, tuples] = c.inputs()?;
    let batch = c.attrs.int_or("batch_dims", 0)?;
    ensure!((0..table.rank() as i64).contains(&batch), "{batch} batch axes do not fit rank {}", table.rank());
    let (shape, coordinates) = tuple_coordinates(c, table, tuples, batch as usize)?;
    c.gather(table, &shape, &coordinates)
}

fn reverse_sequence(c: &mut Call) -> Result<Value> {
    let [x, lengths] = c.inputs()?;
    extents::<1>("the lengths", lengths)?;
    let batch = axis(c.attrs.int_or("batch_axis", 1)?, x.rank())?;
    let time = axis(c.attrs.int_or("time_axis", 0)?, x.rank())?;
    ensure!(batch != time, "the batch axis and the time axis are the same");
    let (length, step) = (e(c.spread(lengths, batch, x)?), e(c.positions(&x.shape[time], time, x.rank())?));
    let source = c.eval((step.lt(&length) | length.lt(0.0)).select(length - 1.0 - &step, &step))?;
    let source = c.unwrapped(&source)?;
    c.gather(x, &x.shape, &lookup_along(x.rank(), time, &source))
}
