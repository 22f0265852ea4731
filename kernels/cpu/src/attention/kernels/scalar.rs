//! A fold's kernels an element at a time, for either type and either way round.

use super::{Float, FoldKernels, Greatest, Scores, beats, raise};
use crate::attention::sight::Bands;
use crate::view::View;

/// `ACROSS` says that a tile has a row for each key.
pub(super) fn kernels<T: Float, const ACROSS: bool>() -> FoldKernels<T> {
    FoldKernels {
        hide: hide::<T, ACROSS>,
        softmax: softmax::<T, ACROSS>,
        greatest: greatest::<T, ACROSS>,
        add_up: add_up::<T, ACROSS>,
        normalize: normalize::<T, ACROSS>,
    }
}

/// A query's elements. The tile must be valid, and nothing else may be using them.
#[inline(always)]
unsafe fn of_query<'a, T: 'a, const ACROSS: bool>(
    Scores { start, keys, queries }: Scores<T>,
    query: usize,
) -> impl Iterator<Item = &'a mut T> {
    // SAFETY: the caller's promise.
    (0..keys).map(move |key| unsafe {
        &mut *start.add(if ACROSS { key * queries + query } else { query * keys + key })
    })
}

pub(super) unsafe fn dots(query: &[f64], keys: View, scores: &mut [f64]) {
    for (key, score) in scores.iter_mut().enumerate() {
        // SAFETY: the caller vouches for the keys.
        let term = |(i, q): (usize, &f64)| q * unsafe { keys.at::<f64>(key, i).read_unaligned() };
        *score = query.iter().enumerate().map(term).sum();
    }
}

unsafe fn hide<T: Float, const ACROSS: bool>(scores: Scores<T>, bands: &Bands, hidden: T) {
    for query in 0..scores.queries {
        let band = bands.starts[query] as usize..bands.ends[query] as usize;
        // SAFETY: the caller vouches for the scores.
        let row = unsafe { of_query::<T, ACROSS>(scores, query) };
        row.enumerate().filter(|(key, _)| !band.contains(key)).for_each(|(_, score)| *score = hidden);
    }
}

unsafe fn softmax<T: Float, const ACROSS: bool>(
    scores: Scores<T>,
    maxima: &mut [T],
    sums: &mut [T],
    factors: &mut [T],
) {
    for query in 0..scores.queries {
        // SAFETY: the caller vouches for the scores.
        let row = || unsafe { of_query::<T, ACROSS>(scores, query) };
        let greatest =
            row().fold(maxima[query], |max, &mut score| if beats(score, max) { score } else { max });
        let (shift, factor) = raise(&mut maxima[query], greatest);
        row().for_each(|score| *score = T::of(((*score).into() - shift.into()).exp()));
        sums[query] = sums[query].times_plus(factor, T::of(row().map(|weight| (*weight).into()).sum()));
        factors[query] = factor;
    }
}

unsafe fn greatest<T: Float, const ACROSS: bool>(scores: Scores<T>, found: &mut Greatest<T>) {
    for query in 0..scores.queries {
        let (mut max, mut ties, mut first) = (T::of(f64::NEG_INFINITY), 0, 0);
        // SAFETY: the caller vouches for the scores.
        for (key, &mut score) in unsafe { of_query::<T, ACROSS>(scores, query) }.enumerate() {
            if beats(score, max) {
                (max, ties, first) = (score, 0, key);
            }
            ties += u32::from(score == max);
        }
        (found.maxima[query], found.ties[query]) = (max, T::of(ties.into()));
        found.firsts[query] = T::of(first as f64);
    }
}

unsafe fn add_up<T: Float, const ACROSS: bool>(terms: Scores<T>, by: Option<*const T>, totals: &mut [T]) {
    for (query, total) in totals.iter_mut().enumerate().take(terms.queries) {
        let row = |start| {
            // SAFETY: the caller vouches for both tiles.
            unsafe { of_query::<T, ACROSS>(Scores { start, ..terms }, query) }.map(|term| (*term).into())
        };
        let sum: f64 = match by {
            Some(by) => row(terms.start).zip(row(by.cast_mut())).map(|(term, by)| term * by).sum(),
            None => row(terms.start).sum(),
        };
        *total = T::of((*total).into() + sum);
    }
}

unsafe fn normalize<T: Float, const ACROSS: bool>(
    values: Scores<T>,
    maxima: &[T],
    sums: &[T],
    otherwise: [T; 2],
) {
    for query in 0..values.queries {
        let (max, factor) = (maxima[query].into(), T::of(sums[query].into().recip()));
        // SAFETY: the caller vouches for the values.
        let row = unsafe { of_query::<T, ACROSS>(values, query) };
        if max.is_finite() {
            row.for_each(|value| *value = value.times_plus(factor, T::of(-0.0)));
        } else {
            row.for_each(|value| *value = otherwise[usize::from(max != f64::NEG_INFINITY)]);
        }
    }
}
