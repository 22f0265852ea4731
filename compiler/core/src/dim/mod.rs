//! Symbolic lengths: integer polynomials in the named dimensions, and in rounded quotients of them.

mod atom;
mod sign;

use std::cmp::Ordering;
use std::sync::Arc;
use std::{fmt, iter, ops};

use smallvec::SmallVec;

pub use self::atom::{Atom, Nesting, Quotient, greatest_common_divisor};
use crate::Symbol;

/// A sorted product of atoms.
type Monomial = SmallVec<[Atom; 3]>;
type Term = (Monomial, i64);

/// An extent, stride or offset. Arithmetic saturates, so an absurd size fails a limit instead of wrapping.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Dim {
    constant: i64,
    /// Highest degree first, with no zero coefficient; `None` rather than empty.
    terms: Option<Arc<[Term]>>,
}

/// Large, and a prime, so that it divides nothing by chance.
const GENEROUS: i64 = 509;

/// The least size whose quotient by `coarseness`, rounded up, is `size`.
fn enlarged(size: i64, coarseness: i64) -> i64 {
    (size - 1).saturating_mul(coarseness).saturating_add(1)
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
        Self::from(&Atom::Named(name))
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

    /// Each product of atoms with its coefficient, highest degree first; the constant's is empty.
    pub fn terms(&self) -> impl Iterator<Item = (&[Atom], i64)> {
        self.variable_terms().chain((self.constant != 0).then_some((&[][..], self.constant)))
    }

    fn variable_terms(&self) -> impl Iterator<Item = (&[Atom], i64)> {
        self.terms
            .iter()
            .flat_map(|terms| terms.iter())
            .map(|(atoms, coefficient)| (&atoms[..], *coefficient))
    }

    fn owned_terms(&self) -> impl Iterator<Item = Term> {
        self.terms().map(|(atoms, coefficient)| (atoms.into(), coefficient))
    }

    fn map_coefficients(&self, map: impl Fn(i64) -> i64) -> Self {
        Self::from_terms(self.owned_terms().map(|(atoms, coefficient)| (atoms, map(coefficient))).collect())
    }

    /// The factors of its terms, perhaps more than once.
    pub fn atoms(&self) -> impl Iterator<Item = &Atom> {
        self.variable_terms().flat_map(|term| term.0)
    }

    /// The dimensions that this mentions, in quotients too, and perhaps more than once.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol> {
        self.atoms().flat_map(Atom::symbols)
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
        self.value(&size)
    }

    fn value(&self, size: &impl Fn(Symbol) -> i64) -> i64 {
        let of_term = |(atoms, coefficient): (&[Atom], i64)| {
            atoms.iter().map(|atom| atom.eval_with(size)).fold(coefficient, i64::saturating_mul)
        };
        self.terms().map(of_term).fold(0, i64::saturating_add)
    }

    /// The value when every dimension is `size`, or is so much larger that its coarsest quotient is about `size`.
    pub fn at_scale(&self, size: i64) -> i64 {
        self.eval_with(|name| enlarged(size, self.coarseness(name)))
    }

    /// The value when every dimension is large, and every quotient too. Passes use it to order strides and to compare
    /// lengths with thresholds, so that those choices do not tie a plan to one size.
    pub fn generous(&self) -> i64 {
        self.at_scale(GENEROUS)
    }

    /// As [`generous`](Self::generous), but at the same sizes, for lengths that may be rounded differently.
    pub fn generous_with(&self, other: &Self) -> [i64; 2] {
        let size = |name| enlarged(GENEROUS, self.coarseness(name).max(other.coarseness(name)));
        [self, other].map(|dim| dim.value(&size))
    }

    /// Replaces each dimension by a length, in quotients too.
    pub fn substitute(&self, value: impl Fn(Symbol) -> Self) -> Self {
        self.substituted(&value)
    }

    fn substituted(&self, value: &impl Fn(Symbol) -> Self) -> Self {
        self.replace(|atom| match atom {
            Atom::Named(name) => value(*name),
            Atom::Quotient(quotient) => quotient.dividend.substituted(value).div_floor(quotient.divisor),
        })
    }

    /// Replaces each atom by a length.
    pub fn replace(&self, value: impl Fn(&Atom) -> Self) -> Self {
        self.terms()
            .map(|(atoms, coefficient)| atoms.iter().map(&value).product::<Self>() * coefficient)
            .sum()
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
                    let mut names: Monomial = a.iter().chain(b).cloned().collect();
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

impl From<&Atom> for Dim {
    fn from(atom: &Atom) -> Self {
        Self { constant: 0, terms: Some(Arc::new([(iter::once(atom.clone()).collect(), 1)])) }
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
            let is_alone = names.len() == 1 && number.is_none() && (position > 0 || coefficient > 0);
            let factor = |atom: &Atom| match atom {
                Atom::Quotient(_) if !is_alone => format!("({atom})"),
                _ => atom.to_string(),
            };
            let factors = number.iter().map(u64::to_string).chain(names.iter().map(factor));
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
    fn quotients_have_one_spelling() {
        let n = dim("n");
        let halved = |length: &Dim| (length - 1).div_floor(2) + 1;
        assert_eq!((0..5).fold(n.clone(), |length, _| halved(&length)).to_string(), "(n + 31)//32");
        assert_eq!((&n * 6 + 5).div_floor(4).to_string(), "n + n//2 + 1");
        assert_eq!((-&n).div_floor(7), -n.div_ceil(7));
        assert_eq!((&n - n.div_floor(2) * 2).div_floor(2), Dim::ZERO);
        assert_eq!((n.div_floor(2) * &n * -3).to_string(), "-3*n*(n//2)");
        assert_ne!(n.div_floor(2), dim("n//2"));
    }

    /// Chains of roundings, each with its value at given sizes.
    fn roundings(n: i64, m: i64) -> Vec<(Dim, i64)> {
        let mut all = vec![(dim("n"), n), (dim("n") + dim("m"), n + m), (dim("n") * dim("m"), n * m)];
        for _ in 0..2 {
            let steps = [(1, 0, 2), (1, 1, 2), (1, -3, 4), (3, 1, 4), (-1, 2, 3)];
            let next = all.iter().flat_map(|(length, value)| {
                steps.map(|(a, b, d)| ((length * a + b).div_floor(d), (value * a + b).div_euclid(d)))
            });
            all.extend(next.collect::<Vec<_>>());
        }
        all
    }

    #[test]
    fn quotients_and_proofs_about_them_hold_at_every_size() {
        let lengths = roundings(1, 1);
        let pairs = (0..lengths.len()).flat_map(|a| (0..lengths.len()).step_by(3).map(move |b| (a, b)));
        let claims = pairs.flat_map(|(a, b)| [(1, 0), (2, 0), (2, -1), (4, 1)].map(|(k, c)| (a, b, k, c)));
        let proved: Vec<_> = claims
            .filter(|&(a, b, k, c)| (&lengths[a].0 - &lengths[b].0 * k + c).is_non_negative())
            .collect();
        assert!(proved.len() > 1000);
        for (n, m) in (1..70).flat_map(|n| [(n, 1), (n, 6)]) {
            let (sizes, all) = (Sizes::from_iter([("n", n), ("m", m)]), roundings(n, m));
            assert!(all.iter().all(|(length, value)| length.eval(&sizes) == *value));
            assert!(proved.iter().all(|&(a, b, k, c)| all[a].1 - all[b].1 * k + c >= 0));
        }
    }

    #[test]
    fn a_quotient_is_within_a_divisor_of_its_dividend() {
        let (rows, width) = (dim("h").div_ceil(4), dim("w").div_floor(2) * 64);
        let spare = rows.div_ceil(7) * 7 - &rows;
        assert!((&spare * &width).is_non_negative() && (Dim::new(6) - &spare).is_non_negative());
        assert!(!(Dim::new(5) - &spare).is_non_negative() && !(width - 1).is_non_negative());
        assert!((&rows * 2 - (&rows * 2).div_floor(3) * 3).is_non_negative());
    }

    #[test]
    fn printing_does_not_depend_on_construction_order() {
        let (z, y) = (dim("z"), dim("y"));
        assert_eq!((Dim::new(-3) + &z * &y * 2 - &z).to_string(), "2*y*z - z - 3");
        assert_eq!(Guard::NonNegative(Dim::new(512) - z).to_string(), "z <= 512");
    }
}
