//! Symbolic lengths: integer polynomials in the named dimensions.

use std::cmp::Ordering;
use std::sync::Arc;
use std::{fmt, iter, ops};

use smallvec::SmallVec;

use crate::Symbol;

/// A sorted product of dimensions.
type Monomial = SmallVec<[Symbol; 4]>;
type Term = (Monomial, i64);

/// An extent, stride or offset. Arithmetic saturates, so an absurd size fails a limit instead of wrapping.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Dim {
    constant: i64,
    /// Highest degree first, with no zero coefficient; `None` rather than empty.
    terms: Option<Arc<[Term]>>,
}

fn leading_first(a: &Monomial, b: &Monomial) -> Ordering {
    b.len().cmp(&a.len()).then_with(|| a.cmp(b))
}

impl Dim {
    pub const ZERO: Self = Self::new(0);
    pub const ONE: Self = Self::new(1);

    pub const fn new(constant: i64) -> Self {
        Self { constant, terms: None }
    }

    /// The named dimension, which is at least 1.
    pub fn named(name: Symbol) -> Self {
        Self::from_terms(vec![(iter::once(name).collect(), 1)])
    }

    fn from_terms(mut terms: Vec<Term>) -> Self {
        terms.sort_by(|a, b| leading_first(&a.0, &b.0));
        terms.dedup_by(|next, kept| {
            let alike = next.0 == kept.0;
            if alike {
                kept.1 = kept.1.saturating_add(next.1);
            }
            alike
        });
        let constant = terms.pop_if(|term| term.0.is_empty()).map_or(0, |term| term.1);
        terms.retain(|term| term.1 != 0);
        Self { constant, terms: (!terms.is_empty()).then(|| terms.into()) }
    }

    /// Each product of dimensions with its coefficient, highest degree first; the constant's is empty.
    pub fn terms(&self) -> impl Iterator<Item = (&[Symbol], i64)> {
        let symbolic = self.terms.iter().flat_map(|terms| terms.iter()).map(|(names, c)| (&names[..], *c));
        symbolic.chain((self.constant != 0).then_some((&[][..], self.constant)))
    }

    fn owned_terms(&self) -> impl Iterator<Item = Term> {
        self.terms().map(|(names, coefficient)| (names.into(), coefficient))
    }

    /// The dimensions that this mentions, perhaps more than once.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol> {
        self.terms().flat_map(|(names, _)| names.iter().copied())
    }

    pub fn as_const(&self) -> Option<i64> {
        self.terms.is_none().then_some(self.constant)
    }

    pub fn is_zero(&self) -> bool {
        self.as_const() == Some(0)
    }

    pub fn is_one(&self) -> bool {
        self.as_const() == Some(1)
    }

    /// Whether this is a multiple of `divisor` at every size.
    pub fn is_multiple_of(&self, divisor: i64) -> bool {
        self.terms().all(|(_, coefficient)| coefficient.checked_rem(divisor) == Some(0))
    }

    pub fn eval(&self, sizes: &Sizes) -> i64 {
        self.eval_with(|name| sizes.get(name).unwrap_or(1))
    }

    pub fn eval_with(&self, size: impl Fn(Symbol) -> i64) -> i64 {
        let value =
            |(names, c): (&[Symbol], i64)| names.iter().fold(c, |x, &name| x.saturating_mul(size(name)));
        self.terms().map(value).fold(0, i64::saturating_add)
    }

    /// The value when every dimension is large. Passes use it to order strides and to compare lengths with
    /// thresholds, so that those choices do not tie a plan to one size.
    pub fn generous(&self) -> i64 {
        self.eval_with(|_| 509)
    }

    /// Replaces each dimension by a polynomial.
    pub fn substitute(&self, value: impl Fn(Symbol) -> Self) -> Self {
        self.terms().map(|(names, c)| names.iter().map(|&name| value(name)).product::<Self>() * c).sum()
    }

    /// Long division: `(q, r)` with `self = q·divisor + r`. Coefficients divide towards zero.
    pub fn div_rem(&self, divisor: &Self) -> (Self, Self) {
        if let (Some(a), Some(b)) = (self.as_const(), divisor.as_const()) {
            return (Self::new(a.checked_div(b).unwrap_or(0)), Self::new(a.checked_rem(b).unwrap_or(a)));
        }
        let (mut quotient, mut rest) = (Self::ZERO, self.clone());
        let Some((lead, lead_coefficient)) = divisor.terms().next() else { return (quotient, rest) };
        // Saturated coefficients may never cancel, hence the bound. No length has so many terms.
        for _ in 0..256 {
            let part = rest.terms().find_map(|(names, coefficient)| {
                let times = coefficient.checked_div(lead_coefficient).filter(|&times| times != 0)?;
                let mut names = Monomial::from(names);
                for name in lead {
                    names.remove(names.iter().position(|other| other == name)?);
                }
                Some(Self::from_terms(vec![(names, times)]))
            });
            let Some(part) = part else { break };
            rest = rest - &part * divisor;
            quotient = quotient + part;
        }
        (quotient, rest)
    }

    /// The quotient, if `divisor` divides this at every size.
    pub fn div_exact(&self, divisor: &Self) -> Option<Self> {
        let (quotient, rest) = self.div_rem(divisor);
        (rest.is_zero() && !divisor.is_zero()).then_some(quotient)
    }

    /// Whether this is provably at least 0, given that every dimension is at least 1.
    pub fn is_non_negative(&self) -> bool {
        if self.terms().all(|(names, coefficient)| coefficient > 0 || names.is_empty()) {
            return self.eval_with(|_| 1) >= 0;
        }
        self.substitute(|name| Self::named(name) + 1).terms().all(|(_, coefficient)| coefficient > 0)
    }

    fn plus(&self, other: &Self) -> Self {
        let constant = self.constant.saturating_add(other.constant);
        match (&self.terms, &other.terms) {
            (terms, None) | (None, terms) => Self { constant, terms: terms.clone() },
            _ => Self::from_terms(self.owned_terms().chain(other.owned_terms()).collect()),
        }
    }

    fn minus(&self, other: &Self) -> Self {
        self.plus(&other.scaled(-1))
    }

    fn scaled(&self, factor: i64) -> Self {
        let scale = |(names, coefficient): &Term| (names.clone(), coefficient.saturating_mul(factor));
        let terms = match factor {
            0 => None,
            1 => self.terms.clone(),
            _ => self.terms.as_ref().map(|terms| terms.iter().map(scale).collect()),
        };
        Self { constant: self.constant.saturating_mul(factor), terms }
    }

    fn times(&self, other: &Self) -> Self {
        match (self.as_const(), other.as_const()) {
            (Some(factor), _) => other.scaled(factor),
            (_, Some(factor)) => self.scaled(factor),
            _ => {
                let pairs = self.terms().flat_map(|a| other.terms().map(move |b| (a, b)));
                let products = pairs.map(|((a, x), (b, y))| {
                    let mut names: Monomial = a.iter().chain(b).copied().collect();
                    names.sort_unstable();
                    (names, x.saturating_mul(y))
                });
                Self::from_terms(products.collect())
            }
        }
    }
}

macro_rules! operator {
    ($trait:ident $method:ident $with:ident) => {
        operator!($trait $method $with: Dim);
        operator!($trait $method $with: &Dim);
    };
    ($trait:ident $method:ident $with:ident: $left:ty) => {
        impl<T: Into<Dim>> ops::$trait<T> for $left {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$with(&other.into())
            }
        }
    };
}
operator!(Add add plus);
operator!(Sub sub minus);
operator!(Mul mul times);

impl ops::Neg for &Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        self.scaled(-1)
    }
}

impl ops::Neg for Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        -&self
    }
}

impl<T: Into<Dim>> iter::Sum<T> for Dim {
    fn sum<I: Iterator<Item = T>>(dims: I) -> Self {
        dims.fold(Self::ZERO, |total, dim| total + dim)
    }
}

impl<T: Into<Dim>> iter::Product<T> for Dim {
    fn product<I: Iterator<Item = T>>(dims: I) -> Self {
        dims.fold(Self::ONE, |total, dim| total * dim)
    }
}

impl From<i64> for Dim {
    fn from(constant: i64) -> Self {
        Self::new(constant)
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_zero() {
            return f.write_str("0");
        }
        for (position, (names, coefficient)) in self.terms().enumerate() {
            f.write_str(match (position, coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let number = Some(coefficient.unsigned_abs()).filter(|&n| n != 1 || names.is_empty());
            let factors = number.iter().map(u64::to_string).chain(names.iter().map(Symbol::to_string));
            f.write_str(&factors.collect::<Vec<_>>().join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A value for each named dimension.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sizes(Vec<(Symbol, i64)>);

impl Sizes {
    pub fn get(&self, name: Symbol) -> Option<i64> {
        self.0.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    pub fn set(&mut self, name: Symbol, size: i64) {
        match self.0.binary_search_by(|entry| entry.0.cmp(&name)) {
            Ok(position) => self.0[position].1 = size,
            Err(position) => self.0.insert(position, (name, size)),
        }
    }

    /// In order of name.
    pub fn iter(&self) -> impl Iterator<Item = (Symbol, i64)> + '_ {
        self.0.iter().copied()
    }
}

impl<S: Into<Symbol>> FromIterator<(S, i64)> for Sizes {
    fn from_iter<I: IntoIterator<Item = (S, i64)>>(entries: I) -> Self {
        let mut sizes = Self::default();
        entries.into_iter().for_each(|(name, size)| sizes.set(name.into(), size));
        sizes
    }
}

/// A fact about the dimensions that a plan relies on. Sizes that break one need another plan.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Guard {
    Zero(Dim),
    NonNegative(Dim),
}

impl Guard {
    pub fn holds(&self, sizes: &Sizes) -> bool {
        match self {
            Self::Zero(dim) => dim.eval(sizes) == 0,
            Self::NonNegative(dim) => dim.eval(sizes) >= 0,
        }
    }
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Zero(dim) | Self::NonNegative(dim)) = self;
        let positive = Dim::from_terms(dim.owned_terms().filter(|term| term.1 > 0).collect());
        let negative = &positive - dim;
        match self {
            Self::Zero(_) => write!(f, "{positive} = {negative}"),
            Self::NonNegative(_) if negative.as_const().is_some() => write!(f, "{positive} >= {negative}"),
            Self::NonNegative(_) => write!(f, "{negative} <= {positive}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dim(name: &str) -> Dim {
        Dim::named(name.into())
    }

    #[test]
    fn division_is_exact_only_when_it_holds_at_every_size() {
        let (batch, total) = (dim("batch"), dim("past") + 1);
        assert_eq!((&batch * &total * 64).div_exact(&(&total * 8)), Some(&batch * 8));
        assert_eq!((&batch * 3).div_exact(&Dim::new(2)), None);
        assert_eq!(batch.div_exact(&total), None);
        assert_eq!(batch.div_exact(&Dim::ZERO), None);
    }

    #[test]
    fn signs_are_proved_from_dimensions_being_positive() {
        let (a, b) = (dim("a"), dim("b"));
        assert!((&a * &b - &a).is_non_negative());
        assert!((&a - 1).is_non_negative());
        assert!(!(&a - 2).is_non_negative());
        assert!(!(Dim::new(512) - &a).is_non_negative());
    }

    #[test]
    fn printing_does_not_depend_on_construction_order() {
        let (z, y) = (dim("z"), dim("y"));
        assert_eq!((Dim::new(-3) + &z * &y * 2 - &z).to_string(), "2*y*z - z - 3");
        assert_eq!(Guard::NonNegative(Dim::new(512) - z).to_string(), "z <= 512");
    }
}
