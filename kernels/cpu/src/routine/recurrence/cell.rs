//! Runs a stage's terms on a tile of rows and units, with one vectorised call for each.

use einfuse_plan::{DType, Func, Stage, Term};

use super::BLOCK;
use crate::program::kernel::{Call, Kernel, vectors};
use crate::program::pointwise;
use crate::scratch::{Layout, Scratch};
use crate::simd::portable::Ring;
use crate::simd::{Isa, Vector, dispatch, inlined, math};
use crate::view::{Copier, View, copier};

/// The most elements in a tile, so that all its terms stay in the first-level cache.
pub(super) const TILE: usize = 4 * BLOCK;

pub(super) struct Code<T> {
    pub stage: Stage,
    /// Where each term is.
    places: Vec<Place<T>>,
    calls: Vec<Instruction>,
    copy: Copier,
}

enum Place<T> {
    Operand,
    /// One row of a constant.
    Repeated(Vec<T>),
    Scratch,
    /// It is computed straight into this new state.
    State(usize),
}

struct Instruction {
    kernel: Kernel,
    meaning: (Func, DType),
    term: usize,
    args: [usize; 3],
}

/// Where the terms' views and elements are in scratch memory.
#[derive(Clone, Copy)]
pub(super) struct Room {
    views: usize,
    tiles: usize,
}

impl Room {
    pub fn reserve<T>(terms: usize, layout: &mut Layout) -> Self {
        Self { views: layout.reserve::<View>(terms), tiles: layout.reserve::<T>(terms * TILE) }
    }
}

impl<T: Ring> Code<T> {
    pub fn new(stage: &Stage, dtype: DType, isa: Isa) -> Self {
        let place = |(position, term): (usize, &Term)| match term {
            Term::Const(value) => {
                Place::Repeated(vec![T::number(*value).expect("no constant is NaN"); BLOCK])
            }
            Term::Apply(..) => {
                stage.states.iter().position(|&state| state == position).map_or(Place::Scratch, Place::State)
            }
            _ => Place::Operand,
        };
        // From the last term back, so that a sum which an activation takes over is not computed again.
        let (mut needed, mut calls) = (stage.states.clone(), Vec::new());
        for (term, applied) in stage.terms.iter().enumerate().rev() {
            let (Term::Apply(func, args), true) = (applied, needed.contains(&term)) else { continue };
            let (kernel, args) = match (dispatch!(isa, V => of_sum::<V>(*func)), &stage.terms[args[0]]) {
                (Some(kernel), Term::Apply(Func::Add, addends)) if dtype == DType::F32 => (kernel, addends),
                _ => (dispatch!(isa, V => pointwise::kernel::<V>(*func, dtype).0), args),
            };
            needed.extend(args);
            let args = [0, 1, 2].map(|n| *args.get(n).unwrap_or(&args[0]));
            calls.insert(0, Instruction { kernel, meaning: (*func, dtype), term, args });
        }
        let places = stage.terms.iter().enumerate().map(place).collect();
        Self { stage: stage.clone(), places, calls, copy: copier(isa, dtype.size()) }
    }

    /// `operand` finds the tile of each term that is not computed, and `state` that of each new state.
    pub unsafe fn run(
        &self,
        (scratch, room): (Scratch, Room),
        [rows, columns]: [usize; 2],
        operand: impl Fn(&Term) -> View,
        state: impl Fn(usize) -> View,
    ) {
        let views = scratch.at::<View>(room.views);
        // SAFETY: the caller vouches for the room and for the tiles, and each term reads only earlier ones.
        unsafe {
            for (position, (term, place)) in self.stage.terms.iter().zip(&self.places).enumerate() {
                views.add(position).write(match place {
                    Place::Operand => operand(term),
                    Place::Repeated(row) => View::rows(row.as_ptr(), 0),
                    Place::Scratch => {
                        View::rows(scratch.at::<T>(room.tiles).add(position * rows * columns), columns)
                    }
                    Place::State(number) => state(*number),
                });
            }
            let view = |term: usize| views.add(term).read();
            for &Instruction { kernel, meaning, term, args: [a, b, c] } in &self.calls {
                kernel(&Call { rows, columns, out: view(term), args: [view(a), view(b), view(c)], meaning });
            }
            for (number, &term) in self.stage.states.iter().enumerate() {
                if !matches!(self.places[term], Place::State(own) if own == number) {
                    (self.copy)(state(number), view(term), rows, columns);
                }
            }
        }
    }
}

/// The kernel for a function of a sum, where that is common.
fn of_sum<V: Vector>(func: Func) -> Option<Kernel> {
    macro_rules! kernel {
        ($function:path) => {
            // SAFETY: the kernel's caller vouches for the call.
            Some(|call| unsafe { vectors(call, inlined!(|a: V, b: V| $function(a.add(b)))) })
        };
    }
    match func {
        Func::Sigmoid => kernel!(math::sigmoid),
        Func::Tanh => kernel!(math::tanh),
        _ => None,
    }
}
