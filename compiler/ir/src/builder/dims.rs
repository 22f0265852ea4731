//! Decisions about symbolic lengths: proved where possible, else settled at the requested sizes and guarded.

use einfuse_core::{Atom, Dim, Func, Guard, Nesting, Quotient, Symbol, greatest_common_divisor};

use super::Builder;
use crate::{Error, Result, ensure};

/// Beyond these a quotient is pinned. Each nested one would otherwise be able to double a length's spelling.
const LARGEST_DIVISOR: i64 = 1 << 30;
const MOST_MENTIONS: usize = 32;

impl Builder<'_> {
    /// A length written in the model's own dimensions, in terms of those that are still free.
    pub fn dim(&self, declared: &Dim) -> Dim {
        let value = |name| self.lessons.value(name).cloned().unwrap_or_else(|| Dim::named(name));
        self.lessons.spelling(&declared.substitute(value))
    }

    /// A length at the requested sizes. For messages: a decision made on it would not be guarded.
    pub fn size_of(&self, dim: &Dim) -> i64 {
        dim.eval(&self.request.sizes)
    }

    /// A shape at the requested sizes, for messages.
    pub fn sizes_of(&self, shape: &[Dim]) -> Vec<i64> {
        shape.iter().map(|extent| self.size_of(extent)).collect()
    }

    /// Whether `a ≤ b`, guarding the answer if it depends on the sizes.
    pub fn is_at_most(&mut self, a: &Dim, b: &Dim) -> bool {
        let holds = self.size_of(a) <= self.size_of(b);
        let margin = if holds { b - a } else { a - b - 1 };
        // No length comes near 2^31·2^31, which is how exporters write "to the end".
        let unbounded = margin.terms().any(|(names, coefficient)| names.is_empty() && coefficient >= 1 << 62);
        if !unbounded && !self.graph.facts.proves_non_negative(&margin) {
            self.graph.facts.assume(Guard::NonNegative(margin));
        }
        holds
    }

    /// Whether `a < b`, guarding the answer if it depends on the sizes.
    pub fn is_less(&mut self, a: &Dim, b: &Dim) -> bool {
        !self.is_at_most(b, a)
    }

    /// Whether `a ≤ b` at every size that the guards admit.
    pub fn proves_at_most(&self, a: &Dim, b: &Dim) -> bool {
        self.graph.facts.proves_non_negative(&(b - a))
    }

    /// The `Max` or the `Min` of two lengths, if it is the same one at every size.
    pub(super) fn proved_extreme(&self, func: Func, a: &Dim, b: &Dim) -> Option<Dim> {
        let (low, high) = [(a, b), (b, a)].into_iter().find(|(low, high)| self.proves_at_most(low, high))?;
        Some(if func == Func::Max { high } else { low }.clone())
    }

    /// `value` held within `low..=high`. A tie keeps `value`, so that a size of 1 is not a special case.
    pub fn clamp(&mut self, value: &Dim, low: &Dim, high: &Dim) -> Dim {
        // A rounded length may touch a bound at some sizes and pass it at the rest, and then needs no guard.
        let never_above = !value.is_polynomial() && self.proves_at_most(value, low);
        let raised = if !never_above && self.is_at_most(low, value) { value } else { low };
        if !(raised - high).is_polynomial() && self.proves_at_most(high, raised) {
            return high.clone();
        }
        if self.is_at_most(raised, high) { raised.clone() } else { high.clone() }
    }

    /// For lengths that must be equal: `false` if they differ at the requested sizes, which is not guarded.
    /// If they merely agree there, one atom is solved for, under a guard, and the build restarts.
    pub fn equate(&mut self, a: &Dim, b: &Dim) -> Result<bool> {
        if a == b || self.size_of(a) != self.size_of(b) {
            return Ok(a == b);
        }
        let difference = self.without_common_factors(a - b);
        let solutions = difference.terms().filter_map(|(atoms, coefficient)| {
            let (&[Atom::Named(name)], 1) = (atoms, coefficient.unsigned_abs()) else { return None };
            let value = Dim::named(name) - &difference * coefficient;
            let isolated = value.symbols().all(|other| other != name);
            (isolated && (!value.is_polynomial() || (&value - 1).is_non_negative())).then_some((name, value))
        });
        let (solution, multiple) = (solutions.last(), self.as_multiple(&difference));
        if let Some((atom, value)) = multiple.filter(|_| solution.is_none() && self.lessons.may_respell()) {
            self.lessons.respell(atom, &value);
        } else if let Some((name, value)) = solution.or_else(|| self.twins(a, b)) {
            self.lessons.solve(name, value);
        } else {
            let at_size = |atom: &Atom| {
                difference.replace(|other| {
                    if other == atom { atom.eval(&self.request.sizes).into() } else { other.into() }
                })
            };
            let enough = difference.atoms().find(|&atom| at_size(atom).is_zero()).map(Dim::from);
            return self.pin(enough.as_ref().unwrap_or(&difference)).map(|_| true);
        }
        Err(self.restart())
    }

    /// A length that is 0 where this one is, without the factors that all its terms have and that are not 0.
    fn without_common_factors(&self, difference: Dim) -> Dim {
        let factors = difference.terms().next().map_or(&[][..], |term| term.0).iter().map(Dim::from);
        let number = difference.terms().map(|term| term.1.saturating_abs()).fold(0, greatest_common_divisor);
        let factors = factors.filter(|factor| self.size_of(factor) != 0).chain([Dim::new(number)]);
        // A product that has saturated may agree with another that it does not equal.
        let divided = |rest: Dim, factor: Dim| {
            rest.div_exact(&factor).filter(|part| part.as_const().is_none()).unwrap_or(rest)
        };
        factors.fold(difference.clone(), divided)
    }

    /// An atom that occurs both by itself and rounded further, as a multiple of its rounding plus its remainder at the
    /// requested sizes. The two then cancel, as where an upsampled image meets its skip connection.
    fn as_multiple<'d>(&self, difference: &'d Dim) -> Option<(&'d Atom, Dim)> {
        let size = |atom: &Atom| atom.eval(&self.request.sizes);
        let (atom, multiple) = match difference.nesting() {
            Some(Nesting { fine, coarse, ratio, .. }) => (fine, Dim::from(coarse) * ratio),
            None => difference.atoms().filter_map(Atom::quotient).find_map(
                |Quotient { dividend, divisor, .. }| {
                    let (factors, coefficient) = dividend.terms().next()?;
                    let period = divisor / greatest_common_divisor(*divisor, coefficient);
                    // Of a product's factors, the one that supplies most of the divisor is taken to be a multiple.
                    let share = |atom| {
                        if factors.len() == 1 { period } else { greatest_common_divisor(period, size(atom)) }
                    };
                    let unrounded =
                        factors.iter().filter(|&atom| difference.atoms().any(|other| other == atom));
                    let atom = unrounded.max_by_key(|&atom| share(atom)).filter(|&atom| share(atom) > 1)?;
                    Some((atom, Dim::from(atom).div_floor(share(atom)) * share(atom)))
                },
            )?,
        };
        Some((atom, &multiple + (size(atom) - self.size_of(&multiple))))
    }

    /// A dimension of `a` alone, and one of `b` alone that has the same size. Equal products, such as those of
    /// flattened tokens and labels, usually have equal factors, and a guard on that admits more than a pin does.
    fn twins(&self, a: &Dim, b: &Dim) -> Option<(Symbol, Dim)> {
        let alone = |own: &Dim, other: &Dim| -> Vec<Symbol> {
            own.symbols().filter(|&name| other.symbols().all(|theirs| theirs != name)).collect()
        };
        let (ours, theirs, sizes) = (alone(a, b), alone(b, a), &self.request.sizes);
        ours.into_iter().find_map(|name| {
            let twin = theirs.iter().find(|&&twin| sizes.get(twin) == sizes.get(name))?;
            Some((name, Dim::named(*twin)))
        })
    }

    /// A length as a number, for what cannot be expressed symbolically. Its atoms become constants.
    pub fn pin(&mut self, dim: &Dim) -> Result<i64> {
        if let Some(constant) = dim.as_const() {
            return Ok(constant);
        }
        for atom in dim.atoms() {
            if atom.quotient().is_some() && self.lessons.may_respell() {
                self.lessons.respell(atom, &Dim::new(atom.eval(&self.request.sizes)));
                self.must_restart = true;
            } else {
                self.pin_dimensions(&atom.into());
            }
        }
        Err(Error::Restart)
    }

    fn pin_dimensions(&mut self, dim: &Dim) {
        for name in dim.symbols() {
            if self.lessons.value(name).is_none() {
                self.lessons.solve(name, Dim::new(self.size_of(&Dim::named(name))));
                self.must_restart = true;
            }
        }
    }

    /// `⌊dim / divisor⌋`. A divisor that leaves a remainder is pinned.
    pub fn div_floor(&mut self, dim: &Dim, divisor: &Dim) -> Result<Dim> {
        ensure!(self.size_of(divisor) > 0, "a length cannot be divided by {}", self.size_of(divisor));
        if let Some(quotient) = dim.div_exact(divisor) {
            return Ok(quotient);
        }
        let divisor = self.pin(divisor)?;
        self.quotient(dim, divisor).ok_or_else(|| {
            self.pin_dimensions(dim);
            Error::Restart
        })
    }

    /// `⌊dim / divisor⌋` for a positive divisor, unless that is too involved to keep symbolic.
    pub(super) fn quotient(&self, dim: &Dim, divisor: i64) -> Option<Dim> {
        let is_plain = divisor <= LARGEST_DIVISOR && dim.symbols().count() <= MOST_MENTIONS;
        (is_plain || dim.as_const().is_some()).then(|| self.lessons.spelling(&dim.div_floor(divisor)))
    }

    /// The shape that NumPy's broadcasting gives.
    pub fn broadcast_shapes(&mut self, a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
        let rank = a.len().max(b.len());
        let extent = |shape: &[Dim], axis: usize| {
            (axis + shape.len()).checked_sub(rank).map_or(Dim::ONE, |axis| shape[axis].clone())
        };
        let mut shape = Vec::with_capacity(rank);
        for axis in 0..rank {
            let Some(joint) = self.broadcast_extents(&extent(a, axis), &extent(b, axis))? else {
                let (a, b) = (self.sizes_of(a), self.sizes_of(b));
                return Err(Error::Invalid(format!(
                    "the shapes {a:?} and {b:?} cannot be broadcast together"
                )));
            };
            shape.push(joint);
        }
        Ok(shape)
    }

    pub(super) fn broadcast_extents(&mut self, a: &Dim, b: &Dim) -> Result<Option<Dim>> {
        Ok(if a.is_one() {
            Some(b.clone())
        } else if b.is_one() || self.equate(a, b)? || self.equate(b, &Dim::ONE)? {
            Some(a.clone())
        } else {
            self.equate(a, &Dim::ONE)?.then(|| b.clone())
        })
    }

    pub(super) fn restart(&mut self) -> Error {
        self.must_restart = true;
        Error::Restart
    }
}
