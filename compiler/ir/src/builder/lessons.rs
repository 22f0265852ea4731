//! What earlier attempts at a graph found out. Applying it from the start keeps one spelling for each length.

use einfuse_core::{Atom, Dim, Guard, Symbol, Tensor};

use crate::{Graph, Request};

/// After this many, dimensions are pinned instead, so that the attempts end.
const MOST_RESPELLINGS: usize = 64;

#[derive(Clone, Debug, Default)]
pub(crate) struct Lessons {
    /// Dimensions that are functions of the free ones.
    solved: Vec<(Symbol, Dim)>,
    /// Atoms that are written in another way, such as `width` as `8*(width//8)`. Their dimensions stay free, and
    /// quotients still mention them.
    respelled: Vec<(Atom, Dim)>,
    respellings: usize,
    /// Whether a shape needs a choice that turns on a remainder, so that such choices must be guarded.
    pub(super) guards_remainders: bool,
    pub(super) fixed_inputs: Vec<(Symbol, Tensor)>,
}

impl Lessons {
    pub(crate) fn new(request: &Request) -> Self {
        let pinned = request.sizes.iter().filter(|(name, size)| *size < 1 || request.pinned.contains(name));
        Self { solved: pinned.map(|(name, size)| (name, Dim::new(size))).collect(), ..Self::default() }
    }

    pub(super) fn value(&self, name: Symbol) -> Option<&Dim> {
        self.solved.iter().find(|entry| entry.0 == name).map(|entry| &entry.1)
    }

    pub(super) fn spelling(&self, dim: &Dim) -> Dim {
        let respelled = |atom: &Atom| self.respelled.iter().find(|entry| entry.0 == *atom);
        dim.replace(|atom| respelled(atom).map_or_else(|| atom.into(), |entry| entry.1.clone()))
    }

    pub(super) fn solve(&mut self, name: Symbol, value: Dim) {
        for (_, earlier) in &mut self.solved {
            *earlier =
                earlier.substitute(|other| if other == name { value.clone() } else { Dim::named(other) });
        }
        self.solved.push((name, value));
        self.forget_respellings_of_solved();
    }

    pub(super) fn may_respell(&self) -> bool {
        self.respellings < MOST_RESPELLINGS
    }

    pub(super) fn respell(&mut self, atom: &Atom, value: &Dim) {
        let value = self.spelling(value);
        // Coarser roundings are now taken of the new spelling, so they need no lessons and no guards of their own.
        let is_implied = |other: &Atom| atom.nesting(other).is_some_and(|nesting| nesting.ratio > 1);
        self.respelled.retain(|entry| entry.0 != *atom && !is_implied(&entry.0));
        for (_, earlier) in &mut self.respelled {
            *earlier = earlier.replace(|other| if other == atom { value.clone() } else { other.into() });
        }
        self.respelled.push((atom.clone(), value));
        self.respellings += 1;
        self.forget_respellings_of_solved();
    }

    /// Those that are still needed are found again, in terms of the free dimensions.
    fn forget_respellings_of_solved(&mut self) {
        let is_free = |name: Symbol| self.solved.iter().all(|entry| entry.0 != name);
        self.respelled.retain(|(atom, value)| atom.symbols().chain(value.symbols()).all(is_free));
    }

    pub(super) fn record_in(&self, graph: &mut Graph, request: &Request) {
        graph.dims =
            request.sizes.iter().map(|entry| entry.0).filter(|&name| self.value(name).is_none()).collect();
        let solved = self.solved.iter().map(|(name, value)| Dim::named(*name) - value);
        let respelled = self.respelled.iter().map(|(atom, value)| Dim::from(atom) - value);
        solved.chain(respelled).for_each(|difference| graph.facts.assume(Guard::Zero(difference)));
        graph.fixed_inputs.clone_from(&self.fixed_inputs);
    }
}
