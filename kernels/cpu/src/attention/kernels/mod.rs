//! The work of a fold on a tile, other than its products.
//!
//! Every step of the online softmax keeps two numbers for a query: the greatest score `m` so far, which is NaN
//! if any is, and `Σ exp(score − m)`. The subtraction comes first, so the lowest float is a score like any other.

mod scalar;
mod vector;

use super::sight::Bands;
use crate::multiply::{MAX_PANEL, Multiplier};
use crate::simd::portable::{Portable, Ring};
use crate::simd::{Isa, Lanes, dispatch, inlined};
use crate::view::{Copier, View, copier};

pub(super) trait Float: Ring + Into<f64> {
    fn of(value: f64) -> Self;
    fn arithmetic(isa: Isa) -> Arithmetic<Self>;
}

/// One instruction set's kernels.
pub(super) struct Arithmetic<T> {
    pub multiplier: Multiplier<T>,
    pub copy: Copier,
    pub scale: fn(&mut [T], T),
    /// `dots(query, keys, scores)`, where `keys` has a valid row for each score.
    pub dots: unsafe fn(&[T], View, &mut [T]),
    /// For tiles with a row for each key. Their queries are whole vectors.
    pub across: FoldKernels<T>,
    /// For tiles with a row for each query.
    pub along: FoldKernels<T>,
}

/// A tile with no gaps between its rows, and at most a panel of queries.
#[derive(Clone, Copy)]
pub(super) struct Scores<T> {
    pub start: *mut T,
    pub keys: usize,
    pub queries: usize,
}

/// For each query of a tile, its greatest score, how many keys have that, and the first of them or of its NaNs.
pub(super) struct Greatest<T> {
    pub maxima: [T; MAX_PANEL],
    pub ties: [T; MAX_PANEL],
    pub firsts: [T; MAX_PANEL],
}

type Softmax<T> = unsafe fn(Scores<T>, &mut [T], &mut [T], &mut [T]);
type Normalize<T> = unsafe fn(Scores<T>, &[T], &[T], [T; 2]);

/// The tiles must be valid, and each slice must have an element for each query.
#[derive(Clone, Copy)]
pub(super) struct FoldKernels<T> {
    /// Puts a value wherever a key is outside its query's band.
    pub hide: unsafe fn(Scores<T>, &Bands, T),
    /// `softmax(scores, maxima, sums, factors)` turns scores into weights, and gives the factors for earlier sums.
    pub softmax: Softmax<T>,
    pub greatest: unsafe fn(Scores<T>, &mut Greatest<T>),
    /// `add_up(terms, by, totals)` adds each query's terms to its total, times those of another tile if there is one.
    pub add_up: unsafe fn(Scores<T>, Option<*const T>, &mut [T]),
    /// `normalize(values, maxima, sums, otherwise)` divides each query's values by its sum, if its maximum is finite.
    /// The others take `otherwise[0]` if it is −∞, and else `otherwise[1]`.
    pub normalize: Normalize<T>,
}

impl Float for f32 {
    fn of(value: f64) -> Self {
        value as f32
    }

    fn arithmetic(isa: Isa) -> Arithmetic<Self> {
        dispatch!(isa, V => Arithmetic {
            multiplier: Multiplier::new::<V>(),
            copy: copier(isa, size_of::<Self>()),
            scale: |values, factor| V::enable(inlined!(move || vector::scale::<V>(values, factor))),
            dots: vector::dots::<V>,
            across: vector::across::<V>(),
            along: vector::along::<V>(),
        })
    }
}

impl Float for f64 {
    fn of(value: f64) -> Self {
        value
    }

    fn arithmetic(isa: Isa) -> Arithmetic<Self> {
        Arithmetic {
            multiplier: Multiplier::new::<Portable<Self>>(),
            copy: copier(isa, size_of::<Self>()),
            scale: |values, factor| values.iter_mut().for_each(|value| *value *= factor),
            dots: scalar::dots,
            across: scalar::kernels::<Self, true>(),
            along: scalar::kernels::<Self, false>(),
        }
    }
}

/// Whether a score takes the place of an earlier greatest one. A NaN does, and then stays.
pub(super) fn beats<T: Float>(new: T, old: T) -> bool {
    new > old || (new.into().is_nan() && !old.into().is_nan())
}

/// Folds a new greatest score into `max`, and gives what to subtract from scores and the factor for earlier sums.
pub(super) fn raise<T: Float>(max: &mut T, new: T) -> (T, T) {
    let old: f64 = (*max).into();
    if beats(new, *max) {
        *max = new;
    }
    let shift = if (*max).into() == f64::NEG_INFINITY { T::default() } else { *max };
    (shift, T::of((old - shift.into()).exp()))
}
