//! What is known about the named dimensions.

use einfuse_core::{Atom, Dim, Guard, Symbol};

/// The guards of a graph. Its nodes are right only where they hold, so proofs may use them.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    guards: Vec<Guard>,
}

impl Facts {
    pub fn guards(&self) -> &[Guard] {
        &self.guards
    }

    pub fn assume(&mut self, guard: Guard) {
        let guard = as_least_size(&guard).unwrap_or(guard);
        // A loop that is unrolled along an axis would otherwise leave a guard for each round.
        if let Guard::NonNegative(new) = &guard {
            let is_weaker = |old: &Dim| (old - new).as_const().is_some_and(|slack| slack > 0);
            self.guards.retain(|old| !matches!(old, Guard::NonNegative(old) if is_weaker(old)));
        }
        if !self.guards.contains(&guard) {
            self.guards.push(guard);
        }
    }

    /// Whether `dim ≥ 0` follows from one guard, or from the least size of each dimension.
    pub fn proves_non_negative(&self, dim: &Dim) -> bool {
        if let Some(constant) = dim.as_const() {
            return constant >= 0;
        }
        let follows_from = |guard: &Guard| {
            let Guard::NonNegative(known) = guard else { return false };
            let (times, rest) = dim.div_rem(known);
            (times.is_non_negative() && rest.is_non_negative()) || (dim - known).is_non_negative()
        };
        let from_least_sizes = || {
            dim.symbols().any(|name| self.least(name) > 1)
                && dim.is_non_negative_from(&|name| self.least(name))
        };
        dim.is_non_negative() || from_least_sizes() || self.guards.iter().any(follows_from)
    }

    fn least(&self, name: Symbol) -> i64 {
        let bounds = self.guards.iter().filter_map(|guard| {
            let Guard::NonNegative(known) = guard else { return None };
            let mut terms = known.terms();
            match (terms.next()?, terms.next()?) {
                (([Atom::Named(bounded)], 1), ([], constant)) if *bounded == name => constant.checked_neg(),
                _ => None,
            }
        });
        bounds.fold(1, i64::max)
    }

    pub fn proves_less(&self, a: &Dim, b: &Dim) -> bool {
        self.proves_non_negative(&(b - a - 1))
    }
}

/// A lower bound on quotients of one dimension, as a bound on that dimension: `n//8 >= 1` is `n >= 8`.
fn as_least_size(guard: &Guard) -> Option<Guard> {
    let Guard::NonNegative(dim) = guard else { return None };
    let name = dim.symbols().next()?;
    let holds = |size: i64| dim.eval_with(|_| size) >= 0;
    let (mut low, mut high) = (1, 1 << 48);
    let is_plain = dim.is_rising() && dim.symbols().all(|other| other == name);
    (is_plain && !dim.is_polynomial() && holds(high)).then_some(())?;
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if holds(middle) { (low, middle) } else { (middle + 1, high) };
    }
    Some(Guard::NonNegative(Dim::named(name) - low))
}
