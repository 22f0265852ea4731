//! The scores that cuDNN treats exactly as the plan does: a scaled product, under a band that leaves each query a key.
//!
//! Anything that depends on a tensor's contents is left out. A bias may hide a whole row, and cuDNN gives zeros for
//! such a row where a graph gives NaN or the mean of the values.

use einfuse_plan::{Affine, Attention, Axis, Dim, Sizes};

use crate::error::Refusal;

/// cuDNN finds a window's first key in `f32`.
const MOST_KEYS: i64 = 1 << 23;

/// A band as cuDNN takes it: query `i` sees the keys from `i + diagonal − before` to `i + diagonal + after`.
#[derive(Clone, Copy)]
pub(super) struct Window {
    /// Whether the diagonal ends at the last key. Otherwise it starts at the first.
    pub is_at_end: bool,
    /// Not negative, as is the next.
    pub before: Option<i64>,
    pub after: Option<i64>,
}

pub(super) struct Score {
    pub scale: f32,
    /// The axis along which the band moves.
    pub query: Option<Axis>,
    /// Query `i` sees the keys from `i + first` to `i + last`.
    first: Option<Dim>,
    last: Option<Dim>,
}

impl Score {
    pub fn new(kernel: &Attention, extents: &[Dim]) -> Result<Self, Refusal> {
        if kernel.dropout.is_some() {
            return Err("its dropout would draw another mask".into());
        }
        if kernel.modifier().is_some() {
            return Err("the scores have more than a positive scale and a band".into());
        }
        let ends = kernel.band.as_ref().map_or([None; 2], |band| [band.first.as_ref(), band.last.as_ref()]);
        let moves = |end: &Affine| {
            Vec::from_iter(end.terms().iter().filter(|term| !extents[term.0].is_one()).cloned())
        };
        let moves: Vec<_> = ends.into_iter().flatten().map(moves).collect();
        let query = moves.iter().flatten().next().map(|term| term.0);
        let diagonal = Vec::from_iter(query.map(|axis| (axis, Dim::ONE)));
        if moves.iter().any(|end| *end != diagonal) {
            return Err("the band does not run along a diagonal".into());
        }
        let [first, last] = ends.map(|end| end.map(|end| end.offset.clone()));
        Ok(Self { scale: kernel.scale() as f32, query, first, last })
    }

    pub fn has_band(&self) -> bool {
        self.dims().next().is_some()
    }

    pub fn dims(&self) -> impl Iterator<Item = &Dim> {
        self.first.iter().chain(&self.last)
    }

    /// Has only the ends that hide anything.
    pub fn window(&self, sizes: &Sizes, queries: i64, keys: i64) -> Result<Window, Refusal> {
        let first = self.first.as_ref().map(|first| first.eval(sizes)).filter(|&first| first > 1 - queries);
        let last = self.last.as_ref().map(|last| last.eval(sizes)).filter(|&last| last < keys - 1);
        let leaves_a_key = last.is_none_or(|last| last >= 0)
            && first.is_none_or(|first| first <= keys - queries && last.is_none_or(|last| first <= last));
        let is_at_end = keys > queries && last.is_none_or(|last| last >= keys - queries);
        let diagonal = if is_at_end { keys - queries } else { 0 };
        if !leaves_a_key {
            Err("the band hides every key from some query".into())
        } else if keys == 1 || (queries == 1 && first.or(last).is_some()) {
            // NVIDIA's release notes list faults in both.
            Err("there is one key, or one query under a band".into())
        } else if first.is_some_and(|first| !(queries..=MOST_KEYS).contains(&keys) || first > diagonal) {
            Err("a window has fewer keys than queries or over 2^23, or holds neither diagonal".into())
        } else {
            let (before, after) = (first.map(|first| diagonal - first), last.map(|last| last - diagonal));
            Ok(Window { is_at_end, before, after })
        }
    }
}
