//! A fold's kernels on vectors of `f32`.

use super::{FoldKernels, Greatest, Scores, raise, scalar};
use crate::attention::sight::Bands;
use crate::simd::math::softmax_exp;
use crate::simd::{MAX_LANES, Vector, inlined};
use crate::view::View;

/// The kernels whose lanes are queries.
pub(super) fn across<V: Vector>() -> FoldKernels<f32> {
    FoldKernels {
        hide: hide::<V>,
        softmax: softmax_columns::<V>,
        greatest: greatest::<V>,
        add_up: add_up::<V>,
        normalize: normalize::<V>,
    }
}

/// The kernels for a few queries. Beside the products, only the exponentials take long enough to need vectors.
pub(super) fn along<V: Vector>() -> FoldKernels<f32> {
    FoldKernels { softmax: softmax_rows::<V>, ..scalar::kernels::<f32, false>() }
}

#[inline(always)]
pub(super) fn scale<V: Vector>(values: &mut [f32], factor: f32) {
    let (whole, rest) = values.split_at_mut(values.len() - values.len() % V::LANES);
    for lanes in whole.chunks_exact_mut(V::LANES) {
        // SAFETY: the chunk is a whole vector.
        unsafe { V::load(lanes.as_ptr()).mul(V::splat(factor)).store(lanes.as_mut_ptr()) }
    }
    rest.iter_mut().for_each(|value| *value *= factor);
}

pub(super) unsafe fn dots<V: Vector>(query: &[f32], keys: View, scores: &mut [f32]) {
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

unsafe fn softmax_rows<V: Vector>(
    scores: Scores<f32>,
    maxima: &mut [f32],
    sums: &mut [f32],
    factors: &mut [f32],
) {
    for query in 0..scores.queries {
        // SAFETY: the caller vouches for the scores.
        let row =
            unsafe { std::slice::from_raw_parts_mut(scores.start.add(query * scores.keys), scores.keys) };
        factors[query] = softmax_row::<V>(row, &mut maxima[query], &mut sums[query]);
    }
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

unsafe fn hide<V: Vector>(Scores { start, keys, queries }: Scores<f32>, bands: &Bands, hidden: f32) {
    // SAFETY: the caller vouches for the scores, which are no wider than a panel.
    V::enable(inlined!(move || unsafe {
        let hidden = V::splat(hidden);
        for query in (0..queries).step_by(V::LANES) {
            let (first, end) =
                (V::load(bands.starts.as_ptr().add(query)), V::load(bands.ends.as_ptr().add(query)));
            let mut position = V::zero();
            for key in 0..keys {
                let scores = start.add(key * queries + query);
                V::select(position.lt(first), hidden, V::select(position.lt(end), V::load(scores), hidden))
                    .store(scores);
                position = position.add(V::splat(1.0));
            }
        }
    }))
}

/// Folds one vector for each key into `first`, in four chains that hide the latency.
#[inline(always)]
fn fold_keys<V: Vector>(keys: usize, first: V, value: impl Fn(usize) -> V, fold: impl Fn(V, V) -> V) -> V {
    let mut chains = [first; 4];
    for key in (0..keys - keys % 4).step_by(4) {
        for (i, chain) in chains.iter_mut().enumerate() {
            *chain = fold(*chain, value(key + i));
        }
    }
    let mut total = fold(fold(chains[0], chains[1]), fold(chains[2], chains[3]));
    for key in keys - keys % 4..keys {
        total = fold(total, value(key));
    }
    total
}

unsafe fn greatest<V: Vector>(scores: Scores<f32>, found: &mut Greatest<f32>) {
    let Scores { start, keys, queries } = scores;
    // SAFETY: the caller vouches for the scores, which are no wider than a panel.
    V::enable(inlined!(|| unsafe {
        for query in (0..queries).step_by(V::LANES) {
            let score = inlined!(|key: usize| V::load(start.add(key * queries + query)));
            let max = fold_keys(keys, V::splat(f32::NEG_INFINITY), score, inlined!(|a: V, b: V| a.max(b)));
            // Each key's distance from the end, so that the greatest among the winners is the first.
            let (one, zero) = (V::splat(1.0), V::zero());
            let (mut ties, mut farthest, mut distance) = (zero, zero, V::splat(keys as f32));
            for key in 0..keys {
                let wins = V::select(score(key).eq(max), one, zero);
                (ties, farthest) = (ties.add(wins), farthest.at_least(wins.mul(distance)));
                distance = distance.sub(one);
            }
            max.store(found.maxima.as_mut_ptr().add(query));
            ties.store(found.ties.as_mut_ptr().add(query));
            V::splat(keys as f32).sub(farthest).store(found.firsts.as_mut_ptr().add(query));
        }
    }));
    for query in (0..queries).filter(|&query| found.maxima[query].is_nan()) {
        // SAFETY: as above.
        let first = (0..keys).position(|key| unsafe { *start.add(key * queries + query) }.is_nan());
        found.firsts[query] = first.unwrap_or(0) as f32;
    }
}

unsafe fn add_up<V: Vector>(
    Scores { start, keys, queries }: Scores<f32>,
    by: Option<*const f32>,
    totals: &mut [f32],
) {
    // SAFETY: the caller vouches for the tiles and the slice.
    V::enable(inlined!(move || unsafe {
        for query in (0..queries).step_by(V::LANES) {
            let term = inlined!(|key: usize| {
                let (at, term) = (key * queries + query, V::load(start.add(key * queries + query)));
                if let Some(by) = by { term.mul(V::load(by.add(at))) } else { term }
            });
            let (sum, total) = (
                fold_keys(keys, V::zero(), term, inlined!(|a: V, b: V| a.add(b))),
                totals.as_mut_ptr().add(query),
            );
            V::load(total).add(sum).store(total);
        }
    }))
}

unsafe fn softmax_columns<V: Vector>(
    Scores { start, keys, queries }: Scores<f32>,
    maxima: &mut [f32],
    sums: &mut [f32],
    factors: &mut [f32],
) {
    // SAFETY: the caller vouches for the scores and the slices.
    V::enable(inlined!(move || unsafe {
        for query in (0..queries).step_by(V::LANES) {
            let (max, sum) = (maxima.as_mut_ptr().add(query), sums.as_mut_ptr().add(query));
            let (column, old) = (start.add(query), V::load(max));
            let score = inlined!(|key: usize| V::load(column.add(key * queries)));
            let greatest = fold_keys(keys, old, score, inlined!(|a: V, b: V| a.max(b)));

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

unsafe fn normalize<V: Vector>(
    values: Scores<f32>,
    maxima: &[f32],
    sums: &[f32],
    [if_empty, if_nan]: [f32; 2],
) {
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
