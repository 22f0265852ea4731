//! The one form that every view takes.

use einfuse_core::{Affine, Bound, Dim, Scalar};

/// A rearrangement. The result runs row-major over the digits, and reads its source at `index`.
///
/// A transpose reorders digits, a broadcast is stride 0, a slice is an offset, a window is two digits on one
/// axis, and padding is a bound.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The extent of each digit, outermost first.
    pub extents: Vec<Dim>,
    pub index: Affine,
    pub bounds: Vec<Bound>,
    /// The result where a bound fails.
    pub fill: Scalar,
}

impl Access {
    pub fn new(extents: Vec<Dim>, index: Affine) -> Self {
        Self { extents, index, bounds: Vec::new(), fill: Scalar::Int(0) }
    }

    /// Repeats a source's first element.
    pub fn splat(len: Dim) -> Self {
        Self::new(if len.is_one() { Vec::new() } else { vec![len] }, Affine::default())
    }

    pub fn len(&self) -> Dim {
        self.extents.iter().product()
    }

    pub fn is_padded(&self) -> bool {
        !self.bounds.is_empty()
    }

    /// Whether this gives back, unchanged, a source of length `len`.
    pub fn is_identity(&self, len: &Dim) -> bool {
        !self.is_padded()
            && self.index == Affine::row_major(self.extents.iter().enumerate())
            && self.len() == *len
    }

    /// Whether some element of the source is read more than once because a digit has stride 0.
    pub fn broadcasts(&self) -> bool {
        self.index.terms().len() < self.extents.len()
    }
}

/// Finds digits whose index runs through a table of `len` integers, if there are any.
pub fn fit_digits(len: usize, table: impl Fn(usize) -> Dim) -> Option<Access> {
    if len == 0 {
        return None;
    }
    let first = table(0);
    let mut digits = Vec::new(); // innermost first
    let mut step = 1;
    while step < len {
        let (count, stride) = (len / step, table(step) - &first);
        let follows = |n: usize| table(n * step) - table((n - 1) * step) == stride;
        let extent = (2..count).find(|&n| !follows(n)).unwrap_or(count);
        if !count.is_multiple_of(extent) || !(extent..count).all(|n| n.is_multiple_of(extent) || follows(n)) {
            return None;
        }
        digits.push((Dim::new(extent as i64), stride));
        step *= extent;
    }
    let (extents, strides): (_, Vec<_>) = digits.into_iter().rev().unzip();
    Some(Access::new(extents, Affine::new(first, strides.into_iter().enumerate())))
}
