//! The distinct elements or slices of a tensor. A stable sort brings equal ones together, with the earliest first.

use einfuse_core::{DType, Dim, Reduction, Scalar};
use einfuse_ir::{Result, Value};

use super::gather::lookup_along;
use super::selection::{first, with_axis};
use crate::call::Call;
use crate::expr::e;

const ZERO: Scalar = Scalar::Int(0);

pub(super) fn lower(c: &mut Call) -> Result<Vec<Value>> {
    let (x, axis) = with_axis(c)?;
    let n = &x.shape[axis];
    if n.is_zero() {
        let none = c.full(DType::I64, ZERO, &[Dim::ZERO])?;
        return Ok(vec![x, none.clone(), none.clone(), none]);
    }
    let keys = keys_of_slices(c, &x, axis)?;
    let (order, is_new) = grouped(c, &keys)?;
    let (starts, count) = c.compact(&is_new)?;
    let (count, [starts, order, is_new]) = c.length_from_data(&count, [starts, order, is_new])?;

    let (starts, groups) = (first(c, &starts, &count)?, c.positions(&count, 0, 1)?);
    let next = c.pad(&starts, &[(Dim::new(-1), Dim::ONE)], ZERO)?;
    let mut counts = c.eval(e(&groups).eq(&count - 1).select(n, next) - &starts)?;
    let (mut earliest, mut inverse) = (c.take(&order, 0, &starts)?, ranks(c, &order, &is_new)?);
    if !c.attrs.flag("sorted", true)? {
        let by_arrival = c.sort(&earliest, 0, &count, false)?;
        let renumbered = unsorted(c, &groups, &by_arrival)?;
        (earliest, counts) = (c.take(&earliest, 0, &by_arrival)?, c.take(&counts, 0, &by_arrival)?);
        inverse = c.take(&renumbered, 0, &inverse)?;
    }
    Ok(vec![c.take(&x, axis, &earliest)?, earliest, inverse, counts])
}

/// A number for each slice along an axis, which orders the slices as a dictionary would. Each round replaces the
/// numbers at one place in all the slices by their ranks, and then joins neighbouring places in pairs.
fn keys_of_slices(c: &mut Call, x: &Value, axis: usize) -> Result<Value> {
    let n = &x.shape[axis];
    let others: Vec<usize> = (0..x.rank()).filter(|&other| other != axis).collect();
    let mut places = c.pin(&others.iter().map(|&other| &x.shape[other]).product())?;
    if places == 0 {
        return c.full(DType::I64, ZERO, std::slice::from_ref(n));
    }
    let columns = c.transpose(x, &[others, vec![axis]].concat())?;
    let mut keys = c.reshape(&columns, &[Dim::new(places), n.clone()])?;
    while places > 1 {
        let (order, is_new) = grouped(c, &keys)?;
        let ranks = ranks(c, &order, &is_new)?;
        let ranks = c.pad(&ranks, &[(Dim::ZERO, Dim::new(places % 2)), (Dim::ZERO, Dim::ZERO)], ZERO)?;
        places = (places + 1) / 2;
        let [major, minor] = [0, 1].map(|start| c.slice(&ranks, 0, &Dim::new(start), &Dim::new(places), 2));
        keys = c.eval(e(major?) * n + minor?)?;
    }
    c.squeeze(&keys, &[0])
}

/// The order that sorts the last axis, and whether each key in that order differs from the one before.
fn grouped(c: &mut Call, keys: &Value) -> Result<(Value, Value)> {
    let (rank, axis) = (keys.rank(), keys.rank() - 1);
    let order = c.sort(keys, axis, &keys.shape[axis], false)?;
    let sorted = c.gather(keys, &keys.shape, &lookup_along(rank, axis, &order))?;
    let mut shift = vec![(Dim::ZERO, Dim::ZERO); rank];
    shift[axis] = (Dim::ONE, Dim::new(-1));
    let before = e(c.pad(&sorted, &shift, Scalar::of(keys.dtype, 0.0))?);
    // Only a NaN can follow a NaN.
    let is_same = if keys.dtype.is_float() { before.eq(sorted) | before.is_nan() } else { before.eq(sorted) };
    let is_first = e(c.positions(&keys.shape[axis], axis, rank)?).eq(0.0);
    Ok((order, c.eval(is_first | !is_same)?))
}

/// For each key, where it was before the sort: how many distinct keys are less.
fn ranks(c: &mut Call, order: &Value, is_new: &Value) -> Result<Value> {
    let steps = c.cast(is_new, DType::I64)?;
    let counts = c.scan(Reduction::Sum, &steps, order.rank() - 1)?;
    let ranks = c.eval(e(counts) - 1.0)?;
    unsorted(c, &ranks, order)
}

/// Puts integers back where a sort along the last axis took their keys from.
fn unsorted(c: &mut Call, sorted: &Value, order: &Value) -> Result<Value> {
    let table = c.full(DType::I64, ZERO, &order.shape)?;
    c.scatter(&table, sorted, &lookup_along(order.rank(), order.rank() - 1, order), None)
}
