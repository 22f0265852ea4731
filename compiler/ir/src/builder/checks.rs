//! Holds a graph within its limits as it grows.

use einfuse_core::{Affine, Dim};

use super::Builder;
use crate::limits::{ELEMENTS, GUARDS, OPERATIONS, RANK, REACH};
use crate::{Result, ensure};

/// The largest polynomial that a tensor's size may be. Proofs take time exponential in the degree.
const MOST_TERMS: usize = 128;
const HIGHEST_DEGREE: usize = 10;

pub(super) fn degree(dim: &Dim) -> usize {
    dim.terms().next().map_or(0, |(names, _)| names.len())
}

impl Builder<'_> {
    /// Fails once the graph has grown too large.
    pub fn check_room(&self) -> Result<()> {
        OPERATIONS.check(self.graph.node_count())?;
        GUARDS.check(self.graph.facts.guards().len())
    }

    /// Makes sure that each extent is either 0 or positive at every size, and that the whole is not absurd.
    pub(super) fn check_shape(&mut self, shape: &[Dim]) -> Result<()> {
        self.check_room()?;
        RANK.check(shape.len())?;
        let sizes = self.sizes_of(shape);
        ensure!(sizes.iter().all(|&size| size >= 0), "the shape {sizes:?} has a negative length");
        let elements = sizes.iter().fold(1_i64, |total, &size| total.saturating_mul(size.max(1)));
        ELEMENTS.check(elements).map_err(|error| error.at(format!("the shape {sizes:?}")))?;
        self.pin_if_involved(shape)?;
        for extent in shape {
            if !self.equate(extent, &Dim::ZERO)? {
                self.is_less(&Dim::ZERO, extent);
            }
        }
        Ok(())
    }

    /// Gives up generality, rather than multiply out lengths whose product would be a huge polynomial.
    pub fn pin_if_involved(&mut self, lengths: &[Dim]) -> Result<()> {
        let terms = lengths.iter().map(|length| length.terms().count().max(1)).fold(1, usize::saturating_mul);
        if terms <= MOST_TERMS && lengths.iter().map(degree).sum::<usize>() <= HIGHEST_DEGREE {
            return Ok(());
        }
        let pins: Vec<Result<i64>> = lengths.iter().map(|length| self.pin(length)).collect();
        pins.into_iter().try_for_each(|pin| pin.map(drop))
    }

    /// Padding lets an index point outside its tensor, but not so far that working it out could overflow.
    pub(super) fn check_reach(&self, extents: &[Dim], index: &Affine) -> Result<()> {
        let size = |dim: &Dim| self.size_of(dim).unsigned_abs();
        let spans = index.terms().iter().map(|(axis, by)| size(by).saturating_mul(size(&extents[*axis])));
        REACH.check(spans.fold(size(&index.offset), u64::saturating_add))
    }
}
