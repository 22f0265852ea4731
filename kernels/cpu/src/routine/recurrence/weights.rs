//! Recurrent weights, packed by direction and gate into whole panels of units, and their products with the states.

#![expect(clippy::needless_range_loop, reason = "the indices are register numbers")]

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use einfuse_plan::{Affine, Buffer, BufferId, Dim, Operand, Place, Symbol};

use crate::Error;
use crate::access::{Space, Tile, chunks};
use crate::matmul::packed::{Loader, PackJob, Packing};
use crate::multiply::{Ahead, Before, Finish, Left, Multiplier, Product, TILE_ROWS};
use crate::reader::Reader;
use crate::scratch::{CACHE_LINE, Layout, Scratch};
use crate::simd::{Isa, Lanes, inlined, prefetch};
use crate::view::View;

/// So many sums must be under way to hide the latency of a multiply-add.
const LEAST_SUMS: usize = 8;
/// The bytes of the next panel that a register tile can fetch in each step without slowing down.
const FETCHED_IN_A_STEP: usize = 16;
/// The steps in one turn of a strip's loop.
const UNROLL: usize = 4;

/// `strip(states, first panel, depth, sums)`.
type Strip<T> = unsafe fn(View, *const T, usize, View);

pub(super) struct Weights<T> {
    pub buffer: BufferId,
    /// `None` for weights that are known only in a run, which then packs them.
    pub packed: Option<Arc<Bytes>>,
    /// The matrices of all gates and directions, and the side of each.
    pub matrices: usize,
    hidden: usize,
    /// The units, rounded up to whole panels.
    padded: usize,
    multiplier: Multiplier<T>,
    /// For one row and for two, which would leave a register tile waiting on its own sums.
    strips: [Strip<T>; 2],
    isa: Isa,
}

impl<T: Copy> Weights<T> {
    pub fn new<V: Lanes<Element = T>>(
        buffer: BufferId,
        [matrices, hidden]: [usize; 2],
        loader: &mut Loader,
    ) -> Result<Self, Error> {
        let strips = [strip::<V, 1, LEAST_SUMS>, strip::<V, 2, { LEAST_SUMS / 2 }>];
        let (multiplier, isa) = (Multiplier::new::<V>(), loader.isa);
        let padded = hidden.next_multiple_of(multiplier.panel);
        let mut weights = Self { buffer, packed: None, matrices, hidden, padded, multiplier, strips, isa };
        if let Place::Weight(weight) = &loader.buffers[buffer].place {
            let mut layout = Layout::default();
            let reader = weights.reader(loader.buffers, &|_| 1, &mut layout)?;
            // SAFETY: the source has the buffer's length, and the job asks for the memory that packing needs.
            let task = |matrix: usize, sources: &[Bytes], to: Scratch, scratch| unsafe {
                weights.pack(&reader, sources[0].as_ptr().cast_mut(), matrix, to.at(0), scratch);
            };
            let bytes = weights.len() * size_of::<T>();
            let job = PackJob { bytes, scratch_bytes: layout.bytes, tasks: matrices, task: &task };
            weights.packed =
                Some(loader.weights.get_or_pack(Packing::of_squares(weight, matrices, hidden), job)?);
        }
        Ok(weights)
    }

    pub fn panel(&self) -> usize {
        self.multiplier.panel
    }

    /// The elements of the packed form.
    pub fn len(&self) -> usize {
        self.start(self.matrices, 0)
    }

    /// Where the panel that begins with a unit lies.
    fn start(&self, matrix: usize, unit: usize) -> usize {
        (matrix * self.padded + unit) * self.hidden
    }

    /// Reads the buffer by matrix, depth and unit.
    pub fn reader(
        &self,
        buffers: &[Buffer],
        size: &dyn Fn(Symbol) -> i64,
        layout: &mut Layout,
    ) -> Result<Reader, Error> {
        let (side, extents) = (self.hidden as i64, [self.matrices, self.hidden, self.hidden]);
        let index = Affine::new(0, [(0, Dim::new(side * side)), (1, Dim::ONE), (2, Dim::new(side))]);
        let space = Space { buffers, size, extents: &extents, roles: [&[0], &[1], &[2]] };
        let (operand, dtype) = (Operand::new(self.buffer, index), buffers[self.buffer].dtype.computed());
        Reader::new(space, &operand, dtype, self.isa, self.hidden * self.panel(), layout)
    }

    /// Puts one matrix in its place in the packed form.
    pub unsafe fn pack(&self, reader: &Reader, from: *mut u8, matrix: usize, to: *mut T, scratch: Scratch) {
        for units in chunks(0..self.hidden, self.panel()) {
            let (start, tile) = (self.start(matrix, units.start), Tile::new(matrix, 0..self.hidden, units));
            // SAFETY: the caller vouches for the buffer, the packed form and the reader's scratch memory.
            unsafe { reader.read_padded(from, scratch, tile, to.add(start), self.panel()) };
        }
    }

    /// Multiplies some rows of states by one matrix's columns for some units, which start a panel. The sums need room
    /// for whole panels. The `inputs` that will be added to them are fetched meanwhile.
    pub unsafe fn multiply(
        &self,
        packed: *const T,
        (matrix, units): (usize, Range<usize>),
        (states, rows): (View, usize),
        (sums, inputs): (View, View),
        is_backwards: bool,
    ) {
        let (panel, depth) = (self.panel(), self.hidden);
        let b = |column: usize| packed.wrapping_add(self.start(matrix, units.start + column));
        let to = |column: usize| sums.from(0, column, size_of::<T>());
        // Widths are powers of two, and a division would show in the time of a small layer.
        let (strip, shift) = match self.strips.get(rows - 1) {
            Some(strip) => (Some(strip), (LEAST_SUMS * self.multiplier.lanes).ilog2() + 1 - rows as u32),
            None => (None, panel.ilog2()),
        };
        for piece in super::in_turn(0..((units.len() - 1) >> shift) + 1, is_backwards) {
            let (first, end) = (piece << shift, (piece + 1) << shift);
            // SAFETY: the caller vouches for the operands and the sums.
            unsafe {
                if let Some(strip) = strip.filter(|_| end < units.len() + panel) {
                    for row in 0..rows {
                        let lines = (first..end).step_by(CACHE_LINE / size_of::<T>());
                        lines.for_each(|column| prefetch(inputs.at::<T>(row, column).cast()));
                    }
                    strip(states, b(first), depth, to(first));
                    continue;
                }
                for columns in chunks(first..end.min(units.len()), panel) {
                    let own = b(columns.start);
                    let next = if is_backwards {
                        own.wrapping_sub(panel * depth)
                    } else {
                        own.wrapping_add(panel * depth)
                    };
                    let fetched = (panel * size_of::<T>()).min(rows.div_ceil(TILE_ROWS) * FETCHED_IN_A_STEP);
                    self.multiplier.multiply(&Product {
                        rows,
                        columns: columns.len(),
                        run: depth,
                        a: Left::Strided { start: states.start.cast(), row: states.row, step: 1 },
                        b: View::rows(own, panel),
                        before: Before::Nothing,
                        finish: Finish::to(to(columns.start)),
                        ahead: Ahead::Bytes(next.cast_mut().cast(), fetched * depth),
                        soon: &[inputs.from(0, columns.start, size_of::<T>())],
                    });
                }
            }
        }
    }
}

/// A register tile that is low and wide, and so goes down several neighbouring panels at once.
unsafe fn strip<V: Lanes, const ROWS: usize, const VECTORS: usize>(
    states: View,
    panels: *const V::Element,
    depth: usize,
    to: View,
) {
    // SAFETY: the caller vouches for the operands and the sums.
    V::enable(inlined!(move || unsafe {
        let (mut sums, panel) = ([[V::zero(); VECTORS]; ROWS], V::TILE_VECTORS * V::LANES);
        let mut step = inlined!(|k: usize| {
            let mut factors = [V::zero(); ROWS];
            for r in 0..ROWS {
                factors[r] = V::splat(states.at::<V::Element>(r, 0).add(k).read_unaligned());
            }
            for v in 0..VECTORS {
                let line = (v / V::TILE_VECTORS * depth + k) * panel;
                let weights = V::load(panels.add(line + v % V::TILE_VECTORS * V::LANES));
                for r in 0..ROWS {
                    sums[r][v] = factors[r].mul_add(weights, sums[r][v]);
                }
            }
        });
        for turn in 0..depth / UNROLL {
            for i in 0..UNROLL {
                step(turn * UNROLL + i);
            }
        }
        for k in depth - depth % UNROLL..depth {
            step(k);
        }
        for r in 0..ROWS {
            for v in 0..VECTORS {
                sums[r][v].store(to.at::<V::Element>(r, 0).add(v * V::LANES));
            }
        }
    }))
}
