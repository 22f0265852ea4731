//! The work of a fold's gradients between the products. A tile has a row for each key, and lanes are queries.
//!
//! A probability of 0 passes no gradient, whatever it is multiplied by. So skipping a tile changes nothing.

use crate::attention::sight::Bands;
use crate::multiply::MAX_PANEL;
use crate::simd::math::softmax_exp;
use crate::simd::{Vector, inlined};

/// What is known of each query of a panel.
pub(super) struct Statistics<T> {
    /// NaN in a row that has no softmax.
    pub maxima: [T; MAX_PANEL],
    pub log_sums: [T; MAX_PANEL],
    pub dots: [T; MAX_PANEL],
}

/// Tiles of one shape. `queries` is whole vectors, and is the pitch.
#[derive(Clone, Copy)]
pub(super) struct Tiles<'a, T> {
    pub keys: usize,
    pub queries: usize,
    /// Scores, which become the probabilities after dropout.
    pub scores: *mut T,
    /// The gradients of those probabilities, which become the scores'.
    pub grads: *mut T,
    pub dropout: Option<*mut T>,
    pub bands: Option<&'a Bands>,
}

#[derive(Clone, Copy)]
pub(super) struct GradientKernels<T> {
    /// Takes a gradient back through the softmax. The tiles must be valid.
    pub softmax: unsafe fn(Tiles<T>, &Statistics<T>),
    /// `subtract(grads, dots)` takes each query's dot from its column. Both are whole vectors.
    pub subtract: fn(&mut [T], &[T]),
    /// `chain(slopes, grads)` multiplies slopes by the scores' gradients. Both are whole vectors.
    pub chain: fn(&mut [T], &[T]),
}

impl GradientKernels<f32> {
    pub fn new<V: Vector>() -> Self {
        Self { softmax: softmax::<V>, subtract: subtract::<V>, chain: chain::<V> }
    }
}

impl GradientKernels<f64> {
    pub fn of_doubles() -> Self {
        let chain = |slopes: &mut [f64], grads: &[f64]| {
            for (slope, &grad) in slopes.iter_mut().zip(grads) {
                *slope = if grad == 0.0 { 0.0 } else { *slope * grad };
            }
        };
        let subtract = |grads: &mut [f64], dots: &[f64]| {
            grads.iter_mut().zip(dots.iter().cycle()).for_each(|(grad, dot)| *grad -= dot);
        };
        Self { softmax: softmax_of_doubles, subtract, chain }
    }
}

unsafe fn softmax<V: Vector>(tiles: Tiles<f32>, statistics: &Statistics<f32>) {
    // SAFETY: the caller vouches for the tiles, which are no wider than a panel.
    V::enable(inlined!(move || unsafe {
        for query in (0..tiles.queries).step_by(V::LANES) {
            let lanes = inlined!(|values: &[f32; MAX_PANEL]| V::load(values.as_ptr().add(query)));
            let (max, log_sum) = (lanes(&statistics.maxima), lanes(&statistics.log_sums));
            let (dot, zero) = (lanes(&statistics.dots), V::zero());
            for key in 0..tiles.keys {
                let at = key * tiles.queries + query;
                // The forward pass may have summed this score in another order, and found it a little less.
                let mut probability =
                    softmax_exp(V::load(tiles.scores.add(at)).sub(max).sub(log_sum).at_most(zero));
                if let Some(bands) = tiles.bands {
                    let key = V::splat(key as f32);
                    probability = V::select(key.lt(lanes(&bands.ends)), probability, zero);
                    probability = V::select(key.lt(lanes(&bands.starts)), zero, probability);
                }
                let (mut kept, mut grad) = (probability, V::load(tiles.grads.add(at)));
                if let Some(dropout) = tiles.dropout {
                    let factor = V::load(dropout.add(at));
                    (kept, grad) = (kept.mul(factor), grad.mul(factor));
                }
                kept.store(tiles.scores.add(at));
                V::select(probability.eq(zero), zero, probability.mul(grad.sub(dot)))
                    .store(tiles.grads.add(at));
            }
        }
    }))
}

unsafe fn softmax_of_doubles(tiles: Tiles<f64>, statistics: &Statistics<f64>) {
    for at in 0..tiles.keys * tiles.queries {
        let (key, query) = ((at / tiles.queries) as f32, at % tiles.queries);
        let seen = tiles.bands.is_none_or(|bands| (bands.starts[query]..bands.ends[query]).contains(&key));
        // SAFETY: the caller vouches for the tiles.
        let (score, grad, factor) = unsafe {
            let factor = tiles.dropout.map_or(1.0, |dropout| *dropout.add(at));
            (&mut *tiles.scores.add(at), &mut *tiles.grads.add(at), factor)
        };
        let exponent = (*score - statistics.maxima[query]) - statistics.log_sums[query];
        let probability = if seen { exponent.clamp(f64::NEG_INFINITY, 0.0).exp() } else { 0.0 };
        *score = probability * factor;
        *grad =
            if probability == 0.0 { 0.0 } else { probability * (*grad * factor - statistics.dots[query]) };
    }
}

fn subtract<V: Vector>(grads: &mut [f32], dots: &[f32]) {
    // SAFETY: every chunk is a whole vector.
    V::enable(inlined!(move || unsafe {
        for row in grads.chunks_exact_mut(dots.len()) {
            for (grads, dots) in row.chunks_exact_mut(V::LANES).zip(dots.chunks_exact(V::LANES)) {
                V::load(grads.as_ptr()).sub(V::load(dots.as_ptr())).store(grads.as_mut_ptr());
            }
        }
    }))
}

fn chain<V: Vector>(slopes: &mut [f32], grads: &[f32]) {
    // SAFETY: every chunk is a whole vector.
    V::enable(inlined!(move || unsafe {
        for (slopes, grads) in slopes.chunks_exact_mut(V::LANES).zip(grads.chunks_exact(V::LANES)) {
            let (slope, grad) = (V::load(slopes.as_ptr()), V::load(grads.as_ptr()));
            V::select(grad.eq(V::zero()), grad, slope.mul(grad)).store(slopes.as_mut_ptr());
        }
    }))
}
