//! Decisions about symbolic lengths: proved where possible, else settled at the requested sizes and guarded.

use einfuse_core::{Dim, Guard, Symbol, Tensor};

use super::Builder;
use crate::{Error, Graph, Request, Result, ensure};

/// What earlier attempts at a graph found out. Applying it from the start keeps one spelling for each length.
#[derive(Clone, Debug, Default)]
pub(crate) struct Lessons {
    /// Dimensions that are functions of the free ones.
    solved: Vec<(Symbol, Dim)>,
    pub(super) fixed_inputs: Vec<(Symbol, Tensor)>,
}

impl Lessons {
    pub(crate) fn new(request: &Request) -> Self {
        let pinned = request.sizes.iter().filter(|(name, size)| *size < 1 || request.pinned.contains(name));
        Self { solved: pinned.map(|(name, size)| (name, Dim::new(size))).collect(), fixed_inputs: Vec::new() }
    }

    fn value(&self, name: Symbol) -> Option<&Dim> {
        self.solved.iter().find(|entry| entry.0 == name).map(|entry| &entry.1)
    }

    fn solve(&mut self, name: Symbol, value: Dim) {
        for (_, earlier) in &mut self.solved {
            *earlier =
                earlier.substitute(|other| if other == name { value.clone() } else { Dim::named(other) });
        }
        self.solved.push((name, value));
    }

    pub(super) fn record_in(&self, graph: &mut Graph, request: &Request) {
        graph.dims =
            request.sizes.iter().map(|entry| entry.0).filter(|&name| self.value(name).is_none()).collect();
        self.solved
            .iter()
            .for_each(|(name, value)| graph.facts.assume(Guard::Zero(Dim::named(*name) - value)));
        graph.fixed_inputs.clone_from(&self.fixed_inputs);
    }
}

impl Builder<'_> {
    /// A length written in the model's own dimensions, in terms of those that are still free.
    pub fn dim(&self, declared: &Dim) -> Dim {
        declared.substitute(|name| self.lessons.value(name).cloned().unwrap_or_else(|| Dim::named(name)))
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

    /// `value` held within `low..=high`. A tie keeps `value`, so that a size of 1 is not a special case.
    pub fn clamp(&mut self, value: &Dim, low: &Dim, high: &Dim) -> Dim {
        let raised = if self.is_at_most(low, value) { value } else { low };
        if self.is_at_most(raised, high) { raised.clone() } else { high.clone() }
    }

    /// For lengths that must be equal: `false` if they differ at the requested sizes, which is not guarded.
    /// If they merely agree there, one dimension is solved for and the build restarts.
    pub fn equate(&mut self, a: &Dim, b: &Dim) -> Result<bool> {
        if a == b || self.size_of(a) != self.size_of(b) {
            return Ok(a == b);
        }
        let difference = a - b;
        let solutions = difference.terms().filter_map(|(names, coefficient)| {
            let (&[name], 1) = (names, coefficient.unsigned_abs()) else { return None };
            let value = Dim::named(name) - &difference * coefficient;
            let isolated = value.symbols().all(|other| other != name);
            (isolated && (&value - 1).is_non_negative()).then_some((name, value))
        });
        match solutions.last().or_else(|| self.twins(a, b)) {
            Some((name, value)) => {
                self.lessons.solve(name, value);
                Err(self.restart())
            }
            None => self.pin(&difference).map(|_| true),
        }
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

    /// A length as a number, for what cannot be expressed symbolically. Its dimensions become constants.
    pub fn pin(&mut self, dim: &Dim) -> Result<i64> {
        if let Some(constant) = dim.as_const() {
            return Ok(constant);
        }
        for name in dim.symbols() {
            if self.lessons.value(name).is_none() {
                self.lessons.solve(name, Dim::new(self.size_of(&Dim::named(name))));
                self.must_restart = true;
            }
        }
        Err(Error::Restart)
    }

    /// `⌊dim / divisor⌋`, pinning dimensions unless that is a polynomial.
    pub fn div_floor(&mut self, dim: &Dim, divisor: &Dim) -> Result<Dim> {
        ensure!(self.size_of(divisor) > 0, "a length cannot be divided by {}", self.size_of(divisor));
        let (quotient, rest) = dim.div_rem(divisor);
        Ok(if rest.is_zero() { quotient } else { quotient + self.pin(&rest)?.div_euclid(self.pin(divisor)?) })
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
