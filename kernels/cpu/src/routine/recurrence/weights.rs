//! Recurrent weights, packed by direction and gate into whole panels of units, and their products with the states.

#![expect(clippy::needless_range_loop, reason = "the indices are register numbers")]

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use einfuse_plan::{Affine, Buffer, BufferId, Dim, Operand, Place, Symbol};

use crate::Error;
use crate::access::{Space, Tile, chunks};
use crate::matmul::packed::{Loader, PackJob, Packing};
use crate::multiply::{Ahead, Before, Finish, Left, Multiplier, Product};
use crate::reader::Reader;
use crate::scratch::{Layout, Scratch};
use crate::simd::{Isa, Lanes, inlined};
use crate::view::View;

/// So many sums must be under way to hide the latency of a multiply-add.
const LEAST_SUMS: usize = 8;

/// `strip(states, first panel, depth, sums)`.
type Strip<T> = unsafe fn(View, *const T, usize, View);

pub(super) struct Weights<T> {
    pub buffer: BufferId,
    /// `None` for weights that are known only in a run, which then packs them.
    pub packed: Option<Arc<Bytes>>,
    /// The matrices of all gates and directions, and the side of each.
    pub matrices: usize,
    hidden: usize,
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
        let mut weights = Self { buffer, packed: None, matrices, hidden, multiplier, strips, isa };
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
        (matrix * self.hidden.next_multiple_of(self.panel()) + unit) * self.hidden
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
    /// for whole panels.
    pub unsafe fn multiply(
        &self,
        packed: *const T,
        (matrix, units): (usize, Range<usize>),
        (states, rows): (View, usize),
        sums: View,
        is_backwards: bool,
    ) {
        let (panel, depth) = (self.panel(), self.hidden);
        let strip = self.strips.get(rows - 1);
        let width = strip.map_or(panel, |_| LEAST_SUMS / rows * self.multiplier.lanes);
        for piece in super::in_turn(0..units.len().div_ceil(width), is_backwards) {
            let (first, end) = (piece * width, units.len().min((piece + 1) * width));
            let b = |column: usize| packed.wrapping_add(self.start(matrix, units.start + column));
            let to = |column: usize| sums.from(0, column, size_of::<T>());
            // SAFETY: the caller vouches for the operands and the sums.
            unsafe {
                if let Some(strip) = strip.filter(|_| (end - first).next_multiple_of(panel) == width) {
                    strip(states, b(first), depth, to(first));
                    continue;
                }
                for columns in chunks(first..end, panel) {
                    let next = if is_backwards {
                        b(columns.start).wrapping_sub(panel * depth)
                    } else {
                        b(columns.end)
                    };
                    self.multiplier.multiply(&Product {
                        rows,
                        columns: columns.len(),
                        run: depth,
                        a: Left::Strided { start: states.start.cast(), row: states.row, step: 1 },
                        b: View::rows(b(columns.start), panel),
                        before: Before::Nothing,
                        finish: Finish::to(to(columns.start)),
                        ahead: Ahead::Bytes(next.cast_mut().cast(), panel * depth * size_of::<T>()),
                        soon: &[],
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
        for k in 0..depth {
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
        }
        for r in 0..ROWS {
            for v in 0..VECTORS {
                sums[r][v].store(to.at::<V::Element>(r, 0).add(v * V::LANES));
            }
        }
    }))
}
