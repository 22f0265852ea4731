//! The states of linear attention. A state's columns are independent, so a task takes a panel of them through all chunks.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use einfuse_plan::BufferId;

use crate::Error;
use crate::access::{Space, chunks, share};
use crate::multiply::{Ahead, Before, Finish, Left, MAX_PANEL, Multiplier, Product};
use crate::scratch::Scratch;
use crate::simd::{Isa, dispatch};
use crate::step::{Binder, Bound, Loaded, Run, task_count};
use crate::view::{Copier, View, copier};

#[derive(Clone)]
pub(super) struct LoadedDeltaRule {
    inputs: Vec<BufferId>,
    output: BufferId,
    multiplier: Arc<Multiplier<f32>>,
    copy: Copier,
}

impl LoadedDeltaRule {
    pub fn new(inputs: &[BufferId], output: BufferId, isa: Isa) -> Self {
        let multiplier = Arc::new(dispatch!(isa, V => Multiplier::new::<V>()));
        Self { inputs: inputs.into(), output, multiplier, copy: copier(isa, size_of::<f32>()) }
    }
}

/// The pieces of work, each of which is the widest panel of one head.
fn pieces(space: Space) -> usize {
    space.extents[0] * space.extents[4].div_ceil(MAX_PANEL)
}

pub(super) fn tasks(space: Space, threads: usize) -> usize {
    task_count(pieces(space), space.count(&[0, 1, 2, 3, 4]) / 8, threads)
}

impl Loaded for LoadedDeltaRule {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let [_, chunks, tokens, depth, width] = [0, 1, 2, 3, 4].map(|axis| space.extents[axis]);
        let [state, updates] =
            [depth, tokens].map(|rows| binder.scratch.reserve::<f32>(rows * self.multiplier.panel));
        let (step, pieces, tasks) = (self.clone(), pieces(space), tasks(space, binder.threads));
        Ok(Box::new(BoundDeltaRule { step, chunks, tokens, depth, width, pieces, tasks, state, updates }))
    }
}

struct BoundDeltaRule {
    step: LoadedDeltaRule,
    chunks: usize,
    tokens: usize,
    depth: usize,
    width: usize,
    pieces: usize,
    tasks: usize,
    // In scratch memory, each a panel wide.
    state: usize,
    updates: usize,
}

impl BoundDeltaRule {
    unsafe fn panel(&self, run: &Run, scratch: Scratch, head: usize, columns: Range<usize>) {
        let &Self { chunks, tokens, depth, width, .. } = self;
        let LoadedDeltaRule { inputs, output, multiplier, copy } = &self.step;
        let (first, columns, pitch) = (columns.start, columns.len(), multiplier.panel);
        let at = |buffer: BufferId, offset: usize| {
            run.base(buffer).cast::<f32>().wrapping_add(offset).cast_const()
        };
        let from_row = |buffer: BufferId, row: usize| View::rows(at(buffer, row * width + first), width);
        let [state, updates] =
            [self.state, self.updates].map(|room| View::rows(scratch.at::<f32>(room), pitch));
        let adding = |to: View, rows: usize, a: Left<f32>, run: usize, b: View| {
            let (before, finish, ahead) = (Before::Sums(to), Finish::to(to), Ahead::Bytes(b.start, 0));
            Product { rows, columns, run, a, b, before, finish, ahead, soon: &[] }
        };
        // SAFETY: the buffers have the routine's lengths, and binding reserved whole panels.
        unsafe {
            // Stale values beyond the last column might be slow subnormals.
            state.at::<f32>(0, 0).write_bytes(0, depth * pitch);
            updates.at::<f32>(0, 0).write_bytes(0, tokens * pitch);
            copy(state, from_row(inputs[0], head * depth), depth, columns);
            copy(from_row(*output, head * (chunks + 1) * depth), state, depth, columns);
            for chunk in head * chunks..(head + 1) * chunks {
                let of_tokens = |buffer: BufferId, row: usize, step: usize| Left::Strided {
                    start: at(buffer, chunk * tokens * depth),
                    row: row as isize,
                    step: step as isize,
                };
                copy(updates, from_row(inputs[3], chunk * tokens), tokens, columns);
                if let Some(&recall) = inputs.get(4) {
                    multiplier.multiply(&adding(updates, tokens, of_tokens(recall, depth, 1), depth, state));
                }
                for (k, row) in slice::from_raw_parts_mut(state.at::<f32>(0, 0), depth * pitch)
                    .chunks_mut(pitch)
                    .enumerate()
                {
                    let decay = at(inputs[1], chunk * depth + k).read_unaligned();
                    row.iter_mut().for_each(|element| *element *= decay);
                }
                multiplier.multiply(&adding(state, depth, of_tokens(inputs[2], 1, depth), tokens, updates));
                copy(from_row(*output, (chunk + head + 1) * depth), state, depth, columns);
            }
        }
    }
}

impl Bound for BoundDeltaRule {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        let across = self.width.div_ceil(MAX_PANEL);
        run.each(self.tasks, &|task, scratch| {
            for piece in share(self.pieces, self.tasks, task) {
                let first = piece % across * MAX_PANEL;
                for columns in chunks(first..self.width.min(first + MAX_PANEL), self.step.multiplier.panel) {
                    // SAFETY: the caller vouches for the run, and each piece has its own part of the result.
                    unsafe { self.panel(run, scratch, piece / across, columns) };
                }
            }
            Ok(())
        })
    }
}
