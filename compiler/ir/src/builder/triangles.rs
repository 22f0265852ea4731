//! Reads a stored triangle or band, as an exporter leaves a causal mask, back into the comparison that made it.

use einfuse_core::{Affine, Dim, Func, Tensor};

use super::{Builder, Value};
use crate::Result;

/// A smaller mask has no tile to skip.
const FEWEST_ELEMENTS: usize = 65;

/// A matrix that is one element where `first < column − row ≤ last`, and another elsewhere.
struct Band {
    first: Option<i64>,
    last: i64,
    /// Positions of the two elements.
    inside: usize,
    outside: usize,
}

impl Builder<'_> {
    /// The tensor as a function of its coordinates, if it is a band.
    pub(super) fn as_band(&mut self, tensor: &Tensor, shape: &[Dim]) -> Option<Value> {
        self.emit_band(&Band::of(tensor)?, tensor, shape).ok()
    }

    fn emit_band(&mut self, band: &Band, tensor: &Tensor, shape: &[Dim]) -> Result<Value> {
        let (row, column) = (shape.len() - 2, shape.len() - 1);
        let diagonal = self.index(shape, &Affine::new(0, [(row, Dim::new(-1)), (column, Dim::ONE)]))?;
        let last = self.length(&Dim::new(band.last));
        let mut is_inside = self.binary(Func::Le, &diagonal, &last)?;
        if let Some(first) = band.first {
            let first = self.length(&Dim::new(first));
            let is_past = self.binary(Func::Lt, &first, &diagonal)?;
            is_inside = self.binary(Func::And, &is_past, &is_inside)?;
        }
        let [inside, outside] =
            [band.inside, band.outside].map(|at| self.splat(tensor.dtype(), tensor.get(at), Vec::new()));
        self.select(&is_inside, &inside, &outside)
    }
}

impl Band {
    fn of(tensor: &Tensor) -> Option<Self> {
        let [.., rows, columns] = *tensor.shape() else { return None };
        (rows * columns == tensor.len() && rows.min(columns) > 1 && tensor.len() >= FEWEST_ELEMENTS)
            .then_some(())?;
        let size = tensor.dtype().size();
        let elements = |start: usize, count: usize| &tensor.bytes()[start * size..][..count * size];
        // A weight fails at its second row, and is read no further.
        let is_shifted = |row: usize| {
            elements(row * columns + 1, columns - 1) == elements((row - 1) * columns, columns - 1)
        };
        (1..rows).all(is_shifted).then_some(())?;

        let start_of =
            |diagonal: i64| diagonal.unsigned_abs() as usize * if diagonal < 0 { columns } else { 1 };
        let is_same = |a: i64, b: i64| elements(start_of(a), 1) == elements(start_of(b), 1);
        let ends = (1 - rows as i64..columns as i64 - 1).filter(|&diagonal| !is_same(diagonal, diagonal + 1));
        let (first, last) = match ends.take(3).collect::<Vec<_>>()[..] {
            [last] => (None, last),
            [first, last] if is_same(first, last + 1) => (Some(first), last),
            _ => return None,
        };
        Some(Self { first, last, inside: start_of(last), outside: start_of(last + 1) })
    }
}
