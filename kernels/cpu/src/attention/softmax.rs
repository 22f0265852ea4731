//! The vector work of attention, other than its two products.
//!
//! Every step of the online softmax keeps two numbers for a query: the greatest score `m` so far, which is NaN
//! if any is, and `Σ exp(score − m)`. The subtraction comes first, so the lowest float is a score like any other.

use std::ops::Range;

use crate::simd::math::softmax_exp;
use crate::simd::portable::Ring;
use crate::simd::{MAX_LANES, Vector, inlined};
use crate::view::View;

pub(super) trait Float: Ring + Into<f64> {
    fn of(value: f64) -> Self;
}

impl Float for f32 {
    fn of(value: f64) -> Self {
        value as f32
    }
}

impl Float for f64 {
    fn of(value: f64) -> Self {
        value
    }
}

/// Folds a new greatest score into `max`, and gives what to subtract from scores and the factor for earlier sums.
pub(super) fn raise<T: Float>(max: &mut T, new: T) -> (T, T) {
    let (old, new): (f64, f64) = ((*max).into(), new.into());
    let greatest = if new > old || new.is_nan() { new } else { old };
    let shift = if greatest == f64::NEG_INFINITY { 0.0 } else { greatest };
    *max = T::of(greatest);
    (T::of(shift), T::of((old - shift).exp()))
}

/// Kernels whose lanes lie along a query's row.
pub(super) struct RowKernels<T> {
    pub scale: fn(&mut [T], T),
    /// `dots(query, keys, scores)`, where `keys` has a valid row for each score.
    pub dots: unsafe fn(&[T], View, &mut [T]),
    /// `softmax(scores, max, sum)` turns scores into weights, and gives the factor for earlier values.
    pub softmax: fn(&mut [T], &mut T, &mut T) -> T,
}

impl RowKernels<f32> {
    pub fn new<V: Vector>() -> Self {
        let scale = |values: &mut [f32], factor| V::enable(inlined!(move || scale::<V>(values, factor)));
        Self { scale, dots: dots::<V>, softmax: softmax_row::<V> }
    }
}

impl RowKernels<f64> {
    pub fn of_doubles() -> Self {
        Self {
            scale: |values, factor| values.iter_mut().for_each(|value| *value *= factor),
            dots: |query, keys, scores| {
                for (key, score) in scores.iter_mut().enumerate() {
                    // SAFETY: the caller vouches for the keys.
                    let term = |(i, q): (usize, &f64)| q * unsafe { keys.at::<f64>(key, i).read_unaligned() };
                    *score = query.iter().enumerate().map(term).sum();
                }
            },
            softmax: |scores, max, sum| {
                let greatest =
                    scores.iter().copied().fold(*max, |a, b| if b > a || b.is_nan() { b } else { a });
                let (shift, factor) = raise(max, greatest);
                scores.iter_mut().for_each(|score| *score = (*score - shift).exp());
                *sum = *sum * factor + scores.iter().sum::<f64>();
                factor
            },
        }
    }
}

#[inline(always)]
fn scale<V: Vector>(values: &mut [f32], factor: f32) {
    let (whole, rest) = values.split_at_mut(values.len() - values.len() % V::LANES);
    for lanes in whole.chunks_exact_mut(V::LANES) {
        // SAFETY: the chunk is a whole vector.
        unsafe { V::load(lanes.as_ptr()).mul(V::splat(factor)).store(lanes.as_mut_ptr()) }
    }
    rest.iter_mut().for_each(|value| *value *= factor);
}

unsafe fn dots<V: Vector>(query: &[f32], keys: View, scores: &mut [f32]) {
    let (whole, rest) = (query.len() - query.len() % V::LANES, query.len() % V::LANES);
    // SAFETY: the caller vouches for the keys.
    V::enable(inlined!(move || unsafe {
        for (key, score) in scores.iter_mut().enumerate() {
            let (query, key, mut total) = (query.as_ptr(), keys.at::<f32>(key, 0), V::zero());
            for i in (0..whole).step_by(V::LANES) {
                total = V::load(query.add(i)).mul_add(V::load(key.add(i)), total);
            }
            if rest > 0 {
                total =
                    V::load_first(query.add(whole), rest).mul_add(V::load_first(key.add(whole), rest), total);
            }
            *score = total.fold(&inlined!(|a: V, b: V| a.add(b)));
        }
    }))
}

fn softmax_row<V: Vector>(scores: &mut [f32], max: &mut f32, sum: &mut f32) -> f32 {
    // SAFETY: every chunk is a whole vector.
    V::enable(inlined!(move || unsafe {
        let (whole, rest) = scores.split_at_mut(scores.len() - scores.len() % V::LANES);
        let mut last = [f32::NEG_INFINITY; MAX_LANES];
        last[..rest.len()].copy_from_slice(rest);
        let mut greatest = V::load(last.as_ptr());
        for lanes in whole.chunks_exact(V::LANES) {
            greatest = greatest.max(V::load(lanes.as_ptr()));
        }
        let (shift, factor) = raise(max, greatest.fold(&inlined!(|a: V, b: V| a.max(b))));
        let mut total = V::zero();
        for lanes in whole.chunks_exact_mut(V::LANES).chain([&mut last[..]]) {
            let weights = softmax_exp(V::load(lanes.as_ptr()).sub(V::splat(shift)));
            weights.store(lanes.as_mut_ptr());
            total = total.add(weights);
        }
        rest.copy_from_slice(&last[..rest.len()]);
        *sum = *sum * factor + total.fold(&inlined!(|a: V, b: V| a.add(b)));
        factor
    }))
}

/// Scores with a row for each key and a column for each query. `queries` is whole vectors, and is the pitch.
#[derive(Clone, Copy)]
pub(super) struct Scores {
    pub start: *mut f32,
    pub keys: usize,
    pub queries: usize,
}

/// Kernels whose lanes are queries. Each slice has an element for each column of the scores.
pub(super) struct PanelKernels {
    /// `mask(scores, starts, ends)` sets to −∞ all but each query's rows `start..end`.
    pub mask: unsafe fn(Scores, &[f32], &[f32]),
    /// `softmax(scores, maxima, sums, factors)` turns scores into weights, and gives the factors for earlier values.
    pub softmax: unsafe fn(Scores, &mut [f32], &mut [f32], &mut [f32]),
    /// `normalize(values, maxima, sums, otherwise)` divides each column by its sum, if its maximum is finite. The
    /// others take `otherwise[0]` if it is −∞, and else `otherwise[1]`.
    pub normalize: unsafe fn(Scores, &[f32], &[f32], [f32; 2]),
}

impl PanelKernels {
    pub fn new<V: Vector>() -> Self {
        Self { mask: mask::<V>, softmax: softmax_columns::<V>, normalize: normalize::<V> }
    }
}

/// The part of `keys` that lies in `block`, counted from the block's start.
pub(super) fn within(keys: &Range<usize>, block: &Range<usize>) -> Range<usize> {
    let place = |key: usize| key.clamp(block.start, block.end) - block.start;
    place(keys.start)..place(keys.end)
}

unsafe fn mask<V: Vector>(Scores { start, keys, queries }: Scores, starts: &[f32], ends: &[f32]) {
    // SAFETY: the caller vouches for the scores and the slices.
    V::enable(inlined!(move || unsafe {
        let nothing = V::splat(f32::NEG_INFINITY);
        for query in (0..queries).step_by(V::LANES) {
            let (first, end) = (V::load(starts.as_ptr().add(query)), V::load(ends.as_ptr().add(query)));
            let mut position = V::zero();
            for key in 0..keys {
                let scores = start.add(key * queries + query);
                V::select(position.lt(first), nothing, V::select(position.lt(end), V::load(scores), nothing))
                    .store(scores);
                position = position.add(V::splat(1.0));
            }
        }
    }))
}

unsafe fn softmax_columns<V: Vector>(
    Scores { start, keys, queries }: Scores,
    maxima: &mut [f32],
    sums: &mut [f32],
    factors: &mut [f32],
) {
    // SAFETY: the caller vouches for the scores and the slices.
    V::enable(inlined!(move || unsafe {
        for query in (0..queries).step_by(V::LANES) {
            let (max, sum) = (maxima.as_mut_ptr().add(query), sums.as_mut_ptr().add(query));
            let (column, old) = (start.add(query), V::load(max));
            let mut chains = [old; 4];
            for key in (0..keys - keys % 4).step_by(4) {
                for (i, chain) in chains.iter_mut().enumerate() {
                    *chain = chain.max(V::load(column.add((key + i) * queries)));
                }
            }
            let mut greatest = chains[0].max(chains[1]).max(chains[2].max(chains[3]));
            for key in keys - keys % 4..keys {
                greatest = greatest.max(V::load(column.add(key * queries)));
            }

            let shift = V::select(greatest.eq(V::splat(f32::NEG_INFINITY)), V::zero(), greatest);
            let weigh = inlined!(|key: usize| {
                let weights = softmax_exp(V::load(column.add(key * queries)).sub(shift));
                weights.store(column.add(key * queries));
                weights
            });
            let mut total = if keys % 2 == 1 { weigh(keys - 1) } else { V::zero() };
            for pair in 0..keys / 2 {
                total = total.add(weigh(2 * pair).add(weigh(2 * pair + 1)));
            }
            let factor = softmax_exp(old.sub(shift));
            factor.store(factors.as_mut_ptr().add(query));
            V::load(sum).mul_add(factor, total).store(sum);
            greatest.store(max);
        }
    }))
}

unsafe fn normalize<V: Vector>(values: Scores, maxima: &[f32], sums: &[f32], [if_empty, if_nan]: [f32; 2]) {
    // SAFETY: the caller vouches for the values and the slices.
    V::enable(inlined!(move || unsafe {
        for query in (0..values.queries).step_by(V::LANES) {
            let max = V::load(maxima.as_ptr().add(query));
            let finite = max.abs().lt(V::splat(f32::INFINITY));
            let otherwise =
                V::select(max.eq(V::splat(f32::NEG_INFINITY)), V::splat(if_empty), V::splat(if_nan));
            let factor = V::splat(1.0).div(V::load(sums.as_ptr().add(query)));
            for row in 0..values.keys {
                let at = values.start.add(row * values.queries + query);
                V::select(finite, V::load(at).mul(factor), otherwise).store(at);
            }
        }
    }))
}
