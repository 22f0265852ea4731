//! A few rows through a packed weight, as in decoding, where all the time goes to reading the weight once.
//!
//! A core reads memory fastest in several long streams. A narrow panel is too short to be cut into those, so here
//! each panel is a stream, and a task takes a few steps down each of its panels in turn.

use std::sync::Arc;
use std::sync::atomic::{Ordering, compiler_fence};

use einfuse_plan::Matmul;

use super::gemm::{Gemm, sides};
use crate::Error;
use crate::access::{Map, Space, Tile, share};
use crate::multiply::{Ahead, Before, Finish, Left, Product, TileWidth, is_wide, step};
use crate::program::Routine;
use crate::program::fold::Direction;
use crate::reader::Reader;
use crate::scratch::Scratch;
use crate::simd::portable::Ring;
use crate::simd::{Lanes, inlined};
use crate::step::{Binder, Bound, Run, task_count};
use crate::view::View;

const MOST_ROWS: usize = 4;
/// A deeper sum is cut into slices, which round less.
const DEEPEST: usize = 1 << 14;
const STREAMS: usize = 8;
const STEPS_IN_A_TURN: usize = 2;
/// The width of the panels that this is for.
const VECTORS: usize = 2;

/// `sums = a · b`, where `b` is some whole panels, end to end.
pub(super) struct Streams {
    a: View,
    b: *const u8,
    depth: usize,
    panels: usize,
    sums: View,
}

/// The kernel at index `n` computes `n + 1` rows.
pub(super) type Kernels = [unsafe fn(&Streams); MOST_ROWS];

/// A wider panel is long enough to be several streams by itself.
const fn is_narrow(width: TileWidth, element_bytes: usize) -> bool {
    width.panel == VECTORS * width.lanes && !is_wide(width.panel * element_bytes)
}

/// `None` unless the panels are narrow.
pub(super) fn kernels<V: Lanes>() -> Option<Kernels> {
    let narrow = const { is_narrow(TileWidth::of::<V>(), size_of::<V::Element>()) };
    narrow.then_some([multiply::<V, 1>, multiply::<V, 2>, multiply::<V, 3>, multiply::<V, 4>])
}

/// Whether a product with a packed weight is of this kind.
pub(crate) fn suits(kernel: &Matmul, space: Space, width: TileWidth) -> bool {
    let [_, rows, columns, depth] = sides(kernel, space);
    is_narrow(width, kernel.math.accumulator().size())
        && kernel.groups.is_none()
        && rows <= MOST_ROWS
        && depth <= DEEPEST
        && columns.div_ceil(width.panel) >= STREAMS
}

/// The groups of panels in each batch, and the tasks.
pub(crate) fn split(kernel: &Matmul, space: Space, panel: usize, threads: usize) -> (usize, usize) {
    let [batches, _, columns, depth] = sides(kernel, space);
    let panels = columns.div_ceil(panel);
    let groups = panels.div_ceil(STREAMS).next_multiple_of(threads.div_ceil(batches)).min(panels);
    let is_shared = task_count(batches * groups, batches * columns * depth / 4, threads) > 1;
    (groups, if is_shared { batches * groups } else { 1 })
}

unsafe fn multiply<V: Lanes, const ROWS: usize>(streams: &Streams) {
    let &Streams { a, b, depth, panels, sums } = streams;
    // SAFETY: the caller vouches for the operands and the sums.
    V::enable(inlined!(move || unsafe {
        let width = VECTORS * V::LANES;
        let a: [_; ROWS] = std::array::from_fn(|row| a.at::<V::Element>(row, 0).cast_const());
        let turn = inlined!(|first: usize, steps: usize| {
            for panel in 0..panels {
                let b = b.cast::<V::Element>().add((panel * depth + first) * width);
                let mut part = [[V::zero(); VECTORS]; ROWS];
                for i in 0..steps {
                    step(&mut part, &a, (first + i) as isize, b.add(i * width));
                    // The processor fetches ahead of a stream only if its lines are read in order.
                    compiler_fence(Ordering::SeqCst);
                }
                for (row, vectors) in part.into_iter().enumerate() {
                    for (v, part) in vectors.into_iter().enumerate() {
                        let at = sums.at::<V::Element>(row, 0).add(panel * width + v * V::LANES);
                        V::load(at).add(part).store(at);
                    }
                }
            }
        });
        (0..ROWS).for_each(|row| sums.at::<V::Element>(row, 0).write_bytes(0, panels * width));
        for whole in 0..depth / STEPS_IN_A_TURN {
            turn(whole * STEPS_IN_A_TURN, STEPS_IN_A_TURN);
        }
        turn(depth - depth % STEPS_IN_A_TURN, depth % STEPS_IN_A_TURN);
    }))
}

struct Streamed<T> {
    gemm: Arc<Gemm<T>>,
    multiply: unsafe fn(&Streams),
    a: Reader,
    /// Where each batch's matrix starts.
    matrix: Map,
    epilogue: Routine,
    rows: usize,
    columns: usize,
    depth: usize,
    /// The groups of panels in each batch, and in all.
    groups: usize,
    units: usize,
    tasks: usize,
    // In scratch memory.
    left: usize,
    sums: usize,
}

pub(super) fn bind<T: Ring>(
    gemm: &Arc<Gemm<T>>,
    space: Space,
    binder: &mut Binder,
) -> Result<Box<dyn Bound>, Error> {
    let Gemm { kernel, multiplier, packed: Some(packed), streams: Some(kernels), .. } = &**gemm else {
        unreachable!("selection streams only packed weights with narrow panels");
    };
    let ([batches, rows, columns, depth], layout) = (sides(kernel, space), &mut binder.scratch);
    let seen_from = |rows, columns| space.with(&kernel.batch, rows, columns);
    let (a_space, accumulator) = (seen_from(&kernel.rows, &kernel.depth), kernel.math.accumulator());
    let (groups, tasks) = split(kernel, space, multiplier.panel, binder.threads);
    Ok(Box::new(Streamed {
        gemm: Arc::clone(gemm),
        multiply: kernels[rows - 1],
        a: Reader::new(a_space, &kernel.a, accumulator, gemm.isa, rows * depth, layout)?,
        matrix: seen_from(&[], &[]).map(&packed.matrix),
        epilogue: gemm.epilogue.bind(seen_from(&kernel.rows, &kernel.columns), Direction::Along, layout)?,
        rows,
        columns,
        depth,
        groups,
        units: batches * groups,
        tasks,
        left: layout.reserve::<T>(rows * depth),
        sums: layout.reserve::<T>(rows * STREAMS * multiplier.panel),
    }))
}

impl<T: Ring> Streamed<T> {
    unsafe fn group(&self, run: &Run, scratch: Scratch, unit: usize) -> Result<(), Error> {
        let Self { rows, depth, .. } = *self;
        let (multiplier, batch) = (&self.gemm.multiplier, unit / self.groups);
        let panel = multiplier.panel;
        let mine = share(self.columns.div_ceil(panel), self.groups, unit % self.groups);
        let columns = mine.start * panel..self.columns.min(mine.end * panel);
        let (whole, rest) = (columns.len() / panel, columns.len() % panel);
        let matrix = self.gemm.packed.as_ref().expect("`b` is packed").start::<T>();
        let b = matrix.wrapping_add(self.matrix.patch(batch, 0, 0).value as usize + columns.start * depth);
        let sums = View::rows(scratch.at::<T>(self.sums), mine.len() * panel);
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            let (base, tile) = (run.base(self.a.access.buffer), Tile::new(batch, 0..rows, 0..depth));
            let copied = || self.a.read::<T>(base, scratch, tile, scratch.at(self.left), depth);
            let a = self.a.view(base, tile).unwrap_or_else(copied);
            (self.multiply)(&Streams { a, b: b.cast(), depth, panels: whole, sums });
            if rest > 0 {
                let b = View::rows(b.add(whole * panel * depth), multiplier.padded(rest));
                multiplier.multiply(&Product {
                    rows,
                    columns: rest,
                    run: depth,
                    a: Left::Strided { start: a.start.cast(), row: a.row, step: 1 },
                    b,
                    before: Before::Nothing,
                    finish: Finish::to(sums.from(0, whole * panel, size_of::<T>())),
                    ahead: Ahead::Bytes(b.start, 0),
                    soon: &[],
                });
            }
            self.epilogue.run_on::<T>(run, scratch, Tile::new(batch, 0..rows, columns), sums)
        }
    }
}

impl<T: Ring> Bound for Streamed<T> {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        run.each(self.tasks, &|task, scratch| {
            // SAFETY: the caller vouches for the run.
            share(self.units, self.tasks, task).try_for_each(|unit| unsafe { self.group(run, scratch, unit) })
        })
    }
}
