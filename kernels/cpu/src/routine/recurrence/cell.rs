//! Runs a stage's terms on a tile of rows and units, with one vectorised call for each.

use einfuse_plan::{DType, Func, Stage, Term};

use super::BLOCK;
use crate::program::kernel::{Call, Kernel};
use crate::program::pointwise;
use crate::scratch::{Layout, Scratch};
use crate::simd::portable::Ring;
use crate::simd::{Isa, dispatch};
use crate::view::View;

/// The most rows in a tile, so that all its terms stay in the first-level cache.
pub(super) const TILE_ROWS: usize = 4;

pub(super) struct Code<T> {
    pub stage: Stage,
    /// For each term.
    actions: Vec<Action<T>>,
}

enum Action<T> {
    Read,
    /// One row of a constant.
    Repeat(Vec<T>),
    Call(Kernel, (Func, DType), [usize; 3]),
}

/// Where the terms' views and elements are in scratch memory.
#[derive(Clone, Copy)]
pub(super) struct Room {
    views: usize,
    tiles: usize,
}

impl Room {
    pub fn reserve<T>(terms: usize, layout: &mut Layout) -> Self {
        Self { views: layout.reserve::<View>(terms), tiles: layout.reserve::<T>(terms * TILE_ROWS * BLOCK) }
    }

    /// A term of the tile that was last run.
    pub unsafe fn term(self, scratch: Scratch, term: usize) -> View {
        // SAFETY: the caller vouches that the term has been run.
        unsafe { scratch.at::<View>(self.views).add(term).read() }
    }
}

impl<T: Ring> Code<T> {
    pub fn new(stage: &Stage, dtype: DType, isa: Isa) -> Self {
        let action = |term: &Term| match term {
            Term::Const(value) => Action::Repeat(vec![T::number(*value).expect("no constant is NaN"); BLOCK]),
            Term::Apply(func, args) => {
                let (kernel, _) = dispatch!(isa, V => pointwise::kernel::<V>(*func, dtype));
                Action::Call(kernel, (*func, dtype), [0, 1, 2].map(|n| *args.get(n).unwrap_or(&args[0])))
            }
            _ => Action::Read,
        };
        Self { stage: stage.clone(), actions: stage.terms.iter().map(action).collect() }
    }

    /// `read` finds the tile of each term that is not computed.
    pub unsafe fn run(
        &self,
        scratch: Scratch,
        room: Room,
        [rows, columns]: [usize; 2],
        read: impl Fn(&Term) -> View,
    ) {
        // SAFETY: the caller vouches for the room and for what is read, and each term reads only earlier ones.
        unsafe {
            // The views come first, because a call that read one just after its stores would stall on them.
            for (position, (term, action)) in self.stage.terms.iter().zip(&self.actions).enumerate() {
                scratch.at::<View>(room.views).add(position).write(match action {
                    Action::Read => read(term),
                    Action::Repeat(row) => View::rows(row.as_ptr(), 0),
                    Action::Call(..) => {
                        View::rows(scratch.at::<T>(room.tiles).add(position * rows * columns), columns)
                    }
                });
            }
            for (position, action) in self.actions.iter().enumerate() {
                if let &Action::Call(kernel, meaning, [a, b, c]) = action {
                    let args = [room.term(scratch, a), room.term(scratch, b), room.term(scratch, c)];
                    kernel(&Call { rows, columns, out: room.term(scratch, position), args, meaning });
                }
            }
        }
    }
}
