//! What is known about the named dimensions.

use einfuse_core::{Dim, Guard, Symbol};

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
                && dim.substitute(|name| Dim::named(name) + (self.least(name) - 1)).is_non_negative()
        };
        dim.is_non_negative() || self.guards.iter().any(follows_from) || from_least_sizes()
    }

    fn least(&self, name: Symbol) -> i64 {
        let bounds = self.guards.iter().filter_map(|guard| match guard {
            Guard::NonNegative(known) => (Dim::named(name) - known).as_const(),
            Guard::Zero(_) => None,
        });
        bounds.fold(1, i64::max)
    }

    pub fn proves_less(&self, a: &Dim, b: &Dim) -> bool {
        self.proves_non_negative(&(b - a - 1))
    }
}
