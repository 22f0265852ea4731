//! The k greatest or least along an axis.

use einfuse_core::Reduction;
use einfuse_ir::{Error, Result, Value};

use super::gather::lookup_along;
use super::reduce::position_of_extreme;
use crate::call::{Call, axis};
use crate::expr::e;

pub(super) fn lower(c: &mut Call) -> Result<Vec<Value>> {
    let x = c.input(0)?;
    let axis = axis(c.attrs.int_or("axis", -1)?, x.rank())?;
    let k = match (c.optional(1)?, c.attrs.int("k")?) {
        (Some(k), _) => c.known_length(k)?,
        (None, k) => k.ok_or_else(|| Error::Invalid("it needs k".into()))?.into(),
    };
    // Unlike a sort, the reductions that find one element fuse with the work around them.
    let positions = match (k.is_one() && !x.is_empty(), c.attrs.flag("largest", true)?) {
        (true, true) => position_of_extreme(c, Reduction::Max, x, axis, false)?,
        (true, false) => position_of_least(c, x, axis)?,
        (false, largest) => c.sort(x, axis, &k, largest)?,
    };
    Ok(vec![c.gather(x, &positions.shape, &lookup_along(x.rank(), axis, &positions))?, positions])
}

/// Here NaN is the greatest, so it is chosen only from a row that has nothing else.
fn position_of_least(c: &mut Call, x: &Value, axis: usize) -> Result<Value> {
    if !x.dtype.is_float() {
        return position_of_extreme(c, Reduction::Min, x, axis, false);
    }
    let (n, wide) = (&x.shape[axis], e(c.widen(x)?));
    let numbers = c.eval(wide.is_nan().select(f64::INFINITY, &wide))?;
    let least = c.reduce(Reduction::Min, &numbers, &[axis])?;
    let positions = c.positions(n, axis, x.rank())?;
    let candidates = c.eval(wide.eq(least).select(positions, n))?;
    let first = c.reduce(Reduction::Min, &candidates, &[axis])?;
    c.eval(e(first) % n)
}
