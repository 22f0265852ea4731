//! The k greatest or least along an axis, from comparisons and reductions alone.

use einfuse_core::{DType, Dim, Reduction, Scalar};
use einfuse_ir::{Error, Result, Value, ensure};

use super::gather::lookup_along;
use super::reduce::sum;
use crate::call::{Call, axis};
use crate::expr::{Expr, e};

/// Axes up to this long are ranked in one step, whatever k is.
const SHORT: i64 = 64;
/// The most rounds of selection, each of which takes two reductions.
const MOST_ROUNDS: i64 = 128;

pub(super) fn lower(c: &mut Call) -> Result<Vec<Value>> {
    let x = c.input(0)?;
    let axis = axis(c.attrs.int_or("axis", -1)?, x.rank())?;
    let k = match (c.optional(1)?, c.attrs.int("k")?) {
        (Some(k), _) => c.known_length(k)?,
        (None, k) => k.ok_or_else(|| Error::Invalid("it needs k".into()))?.into(),
    };
    let n = &x.shape[axis];
    let fits = c.is_at_most(&Dim::ZERO, &k) && c.is_at_most(&k, n);
    ensure!(fits, "{} elements cannot be taken from {}", c.size_of(&k), c.size_of(n));

    // The wanted have the greatest keys and, among equal keys, the least turns. A turn is a position, modulo n.
    let largest = c.attrs.flag("largest", true)?;
    let (mut keys, mut turns) = (e(c.widen(x)?), e(c.positions(n, axis, x.rank())?));
    if x.dtype.is_float() {
        // NaN has the key of infinity, and a turn that ranks it above.
        turns = if largest { !keys.is_nan() } else { keys.is_nan() }.select(&turns + n, &turns);
        keys = keys.is_nan().select(f64::INFINITY, &keys) * if largest { 1.0 } else { -1.0 };
    } else if !largest {
        keys = !keys;
    }
    let order = [&c.eval(keys)?, &c.eval(turns)?];
    let is_short = n.as_const().is_some_and(|n| n <= SHORT);
    let positions = match k.as_const().filter(|k| (1..=MOST_ROUNDS).contains(k) && !is_short) {
        Some(k) => by_selection(c, order, axis, k)?,
        None => by_ranking(c, order, axis, &k)?,
    };
    Ok(vec![c.gather(x, &positions.shape, &lookup_along(x.rank(), axis, &positions))?, positions])
}

/// Whether one element comes before another, each given as its key and turn.
fn precedes([key, turn]: [&Value; 2], [other_key, other_turn]: [&Value; 2]) -> Expr {
    e(key).gt(other_key) | (e(key).eq(other_key) & e(turn).lt(other_turn))
}

/// k rounds, each finding the first element that comes after the last one found.
fn by_selection(c: &mut Call, [keys, turns]: [&Value; 2], axis: usize, k: i64) -> Result<Value> {
    let n = &keys.shape[axis];
    let lowest = c.full(keys.dtype, Reduction::Max.identity(keys.dtype), &[])?;
    let mut remains = e(1.0).cast(DType::Bool);
    let mut found = Vec::new();
    for _ in 0..k {
        let candidates = c.eval(remains.select(keys, &lowest))?;
        let best = c.reduce(Reduction::Max, &candidates, &[axis])?;
        let places = c.eval((remains & e(keys).eq(&best)).select(turns, n * 2 - 1))?;
        let first = c.reduce(Reduction::Min, &places, &[axis])?;
        remains = precedes([&best, &first], [keys, turns]);
        found.push(first);
    }
    let found = c.concat(&found, axis)?;
    c.eval(e(found) % n)
}

/// Counts the elements that come before each one, which is where it goes.
fn by_ranking(c: &mut Call, [keys, turns]: [&Value; 2], axis: usize, k: &Dim) -> Result<Value> {
    let (n, rank) = (&keys.shape[axis], keys.rank());
    let turns = c.broadcast(turns, &keys.shape)?;
    let own = [c.unsqueeze(keys, axis + 1)?, c.unsqueeze(&turns, axis + 1)?];
    let others = [c.unsqueeze(keys, axis)?, c.unsqueeze(&turns, axis)?];
    let ranks = sum(c, precedes(others.each_ref(), own.each_ref()).cast(DType::I32), &[axis + 1])?;
    let ranks = c.squeeze(&ranks, &[axis + 1])?;
    let positions = c.positions(n, axis, rank)?;
    let positions = c.broadcast(&positions, &keys.shape)?;
    let zeros = c.full(DType::I64, Scalar::Int(0), &keys.shape)?;
    let order = c.scatter(&zeros, &positions, &lookup_along(rank, axis, &ranks), None)?;
    c.slice(&order, axis, &Dim::ZERO, k, 1)
}
