//! The variables of a length: named dimensions, and rounded quotients of them.

use std::cmp::Ordering;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::{Dim, Sizes};
use crate::Symbol;

/// A factor of a term. It is never negative, and never falls as a dimension grows.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    /// A dimension of the model, which is at least 1.
    Named(Symbol),
    /// A derived dimension, which may be 0.
    Quotient(Arc<Quotient>),
}

/// `⌊dividend / divisor⌋`, in the canonical form that [`Dim::div_floor`] gives. The dividend's coefficients are
/// positive and below the divisor.
#[derive(Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Quotient {
    pub dividend: Dim,
    pub divisor: i64,
}

impl Ord for Quotient {
    fn cmp(&self, other: &Self) -> Ordering {
        self.dividend.terms().cmp(other.dividend.terms()).then(self.divisor.cmp(&other.divisor))
    }
}

impl PartialOrd for Quotient {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Two roundings of one length. At every size, `fine − ratio·coarse` is within `excess`.
pub struct Nesting<'a> {
    pub fine: &'a Atom,
    pub coarse: &'a Atom,
    pub ratio: i64,
    pub excess: RangeInclusive<i64>,
}

impl Atom {
    pub fn quotient(&self) -> Option<&Quotient> {
        if let Self::Quotient(quotient) = self { Some(quotient) } else { None }
    }

    /// The dimensions that it mentions, perhaps more than once.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol> + use<> {
        let (own, inner) = match self {
            Self::Named(name) => (Some(*name), Vec::new()),
            Self::Quotient(quotient) => (None, quotient.dividend.symbols().collect()),
        };
        own.into_iter().chain(inner)
    }

    pub fn eval(&self, sizes: &Sizes) -> i64 {
        self.eval_with(&|name| sizes.get(name).unwrap_or(1))
    }

    pub(super) fn eval_with(&self, size: &impl Fn(Symbol) -> i64) -> i64 {
        match self {
            Self::Named(name) => size(*name),
            Self::Quotient(quotient) => quotient.dividend.value(size).div_euclid(quotient.divisor),
        }
    }

    /// How many quotients lie within each other in it.
    pub(super) fn depth(&self) -> usize {
        self.quotient()
            .map_or(0, |quotient| 1 + quotient.dividend.atoms().map(Self::depth).max().unwrap_or(0))
    }

    /// The atom as `⌊(length + offset) / divisor⌋`.
    fn parts(&self) -> (Dim, i64, i64) {
        match self.quotient() {
            Some(Quotient { dividend, divisor }) => {
                (dividend - dividend.constant, dividend.constant, *divisor)
            }
            None => (self.into(), 0, 1),
        }
    }

    /// `None` unless `coarse` is another rounding of the same length, by a multiple of this one's divisor.
    pub fn nesting<'a>(&'a self, coarse: &'a Self) -> Option<Nesting<'a>> {
        (self != coarse && coarse.quotient().is_some()).then_some(())?;
        let ((length, offset, divisor), (other, other_offset, period)) = (self.parts(), coarse.parts());
        (length == other && period % divisor == 0).then(|| {
            let first = offset - other_offset;
            let excess = first.div_euclid(divisor)..=(first + period - 1).div_euclid(divisor);
            Nesting { fine: self, coarse, ratio: period / divisor, excess }
        })
    }
}

impl Dim {
    /// `⌊self / divisor⌋`, for a positive divisor.
    ///
    /// Multiples move out, common factors cancel, and nested quotients collapse. So the arms of a residual block spell
    /// one length alike, and five halvings are one quotient by 32.
    pub fn div_floor(&self, divisor: i64) -> Self {
        let whole = self.map_coefficients(|coefficient| coefficient.div_euclid(divisor));
        match self.variable_terms().find(|term| term.1 % divisor != 0) {
            None => return whole,
            Some((_, ..0)) => return -(-self).div_ceil(divisor),
            Some(_) => {}
        }
        let rest = self.map_coefficients(|coefficient| coefficient.rem_euclid(divisor));
        let common = rest.variable_terms().map(|term| term.1).fold(divisor, greatest_common_divisor);
        if common > 1 {
            return whole
                + rest.map_coefficients(|coefficient| coefficient / common).div_floor(divisor / common);
        }
        // ⌊(⌊a / m⌋ + b) / d⌋ = ⌊(a + m·b) / (m·d)⌋
        let collapsed = rest.variable_terms().find_map(|(atoms, coefficient)| {
            let ([atom @ Atom::Quotient(inner)], 1) = (atoms, coefficient) else { return None };
            let divisor = divisor.checked_mul(inner.divisor).filter(|&product| product < 1 << 48)?;
            Some(((&rest - atom) * inner.divisor + &inner.dividend).div_floor(divisor))
        });
        whole
            + collapsed
                .unwrap_or_else(|| (&Atom::Quotient(Arc::new(Quotient { dividend: rest, divisor }))).into())
    }

    /// `⌈self / divisor⌉`, for a positive divisor.
    pub fn div_ceil(&self, divisor: i64) -> Self {
        (self + (divisor - 1)).div_floor(divisor)
    }

    /// Whether nothing in it is rounded.
    pub fn is_polynomial(&self) -> bool {
        self.atoms().all(|atom| atom.quotient().is_none())
    }

    /// The finest atom that another one rounds further, with the nearest such.
    pub fn nesting(&self) -> Option<Nesting<'_>> {
        let pairs = self.atoms().flat_map(|fine| self.atoms().filter_map(|coarse| fine.nesting(coarse)));
        pairs.min_by_key(|pair| (pair.fine.quotient().map(|quotient| quotient.divisor), pair.ratio))
    }

    /// How far a dimension must grow for each quotient of it to grow by 1. Without quotients that is 1.
    pub fn coarseness(&self, name: Symbol) -> i64 {
        let of_quotient = |Quotient { dividend, divisor }: &Quotient| {
            let mentions = |atoms: &[Atom]| atoms.iter().flat_map(Atom::symbols).any(|other| other == name);
            let pace = dividend.terms().filter(|term| mentions(term.0)).map(|term| term.1).min()?;
            Some(dividend.coarseness(name).saturating_mul((divisor - 1) / pace + 1))
        };
        self.atoms().filter_map(Atom::quotient).filter_map(of_quotient).fold(1, i64::max)
    }
}

/// Of two numbers that are not negative.
pub fn greatest_common_divisor(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// A quotient is written as in `.ein` and Python.
impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => write!(f, "{name}"),
            Self::Quotient(quotient) => match &**quotient {
                Quotient { dividend, divisor } if dividend.terms().count() > 1 => {
                    write!(f, "({dividend})//{divisor}")
                }
                Quotient { dividend, divisor } => write!(f, "{dividend}//{divisor}"),
            },
        }
    }
}
