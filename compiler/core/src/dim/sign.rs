//! Proves that a length is never negative.

use super::{Atom, Dim, Nesting, Quotient};
use crate::Symbol;

/// Each atom that a proof eliminates doubles its cases.
const MOST_ELIMINATED: usize = 8;

impl Dim {
    /// Whether this is provably at least 0, given that every dimension is at least 1.
    pub fn is_non_negative(&self) -> bool {
        self.is_non_negative_from(&|_| 1)
    }

    /// The same, given the least size of each dimension.
    pub fn is_non_negative_from(&self, least: &impl Fn(Symbol) -> i64) -> bool {
        self.prove(least, MOST_ELIMINATED)
    }

    /// Whether it plainly never falls as a dimension grows.
    pub fn is_rising(&self) -> bool {
        self.variable_terms().all(|term| term.1 > 0)
    }

    fn prove(&self, least: &impl Fn(Symbol) -> i64, budget: usize) -> bool {
        if self.value(least) < 0 {
            return false;
        }
        let from_least = |atom: &Atom| Self::from(atom) + atom.eval_with(least);
        self.is_rising()
            || self.replace(from_least).terms().all(|term| term.1 > 0)
            || (budget > 0
                && self.extremes().is_some_and(|ends| ends.iter().all(|end| end.prove(least, budget - 1))))
    }

    /// Two lengths without one of the atoms, such that this is not negative if neither is. They are its values at
    /// the ends of the atom's range, which bound it because it is linear in that atom.
    fn extremes(&self) -> Option<[Self; 2]> {
        // A relation between two roundings is exact, so it goes first, unless one of them may be within a third.
        let atom = self.atoms().max_by_key(|atom| atom.depth())?;
        let may_hide = |pair: &Nesting| atom.depth() > pair.coarse.depth();
        if let Some(Nesting { fine, coarse, ratio, excess }) = self.nesting().filter(|pair| !may_hide(pair)) {
            let (slope, rest) = self.linear_in(fine)?;
            let at = |excess: i64| &slope * (Self::from(coarse) * ratio + excess) + &rest;
            return Some([at(*excess.start()), at(*excess.end())]);
        }
        // Otherwise the outermost quotient goes, since the atoms of its dividend may then cancel.
        let Quotient { dividend, divisor } = atom.quotient()?;
        let (slope, rest) = self.linear_in(atom)?;
        // This is scaled by the divisor, and a whole number that is above −1 is not negative.
        let at = |remainder: i64| &slope * (dividend - remainder) + &rest * *divisor + (divisor - 1);
        Some([at(0), at(divisor - 1)]).filter(|ends| ends.iter().all(Self::is_exact))
    }

    /// `(slope, rest)`, of which neither has the atom as a factor, with `self = slope·atom + rest`.
    fn linear_in(&self, atom: &Atom) -> Option<(Self, Self)> {
        let (slope, rest) = self.div_rem(&atom.into());
        let is_linear = slope.atoms().chain(rest.atoms()).all(|other| other != atom);
        is_linear.then_some((slope, rest))
    }

    /// Whether no coefficient has come near to saturating.
    fn is_exact(&self) -> bool {
        self.terms().all(|term| term.1.unsigned_abs() < 1 << 61)
    }
}
