//! A few rows through a `B` whose depth is contiguous, as an expert's weights are in PyTorch.
//!
//! Transposing `B` into panels would take longer than multiplying by it. So the sides are exchanged: `B` is read where
//! it lies, and the few rows of `A` become the one panel.

use einfuse_plan::Matmul;

use super::{BoundGemm, Gemm};
use crate::Error;
use crate::access::{Space, Tile, chunks};
use crate::matmul::grid::TASK_COLUMNS;
use crate::multiply::{Ahead, Before, Finish, Left, Product, TILE_ROWS};
use crate::reader::Reader;
use crate::scratch::{Layout, Scratch};
use crate::simd::portable::Ring;
use crate::step::Run;
use crate::view::{Copier, View, copier};

/// The most depth in a slice. A longer one would round more, and its panel would not stay in cache.
const DEEPEST: usize = 2048;

pub(super) struct Turned {
    /// `A` by depth and row, and `B` by column and depth.
    a: Reader,
    b: Reader,
    copy: Copier,
    // In scratch memory.
    panel: usize,
    converted: usize,
    sums: usize,
}

impl Turned {
    /// `None` unless the depth is what is contiguous.
    pub fn new<T>(gemm: &Gemm<T>, space: Space, layout: &mut Layout) -> Result<Option<Self>, Error> {
        let Matmul { batch, rows, columns, depth, a, b, math, .. } = &gemm.kernel;
        if gemm.packed.is_some() || depth.last().is_none_or(|&axis| space.stride(&b.index, axis) != 1) {
            return Ok(None);
        }
        let (slice, width) = (space.count(depth).min(DEEPEST), gemm.multiplier.panel);
        let mut reader =
            |space, from, capacity| Reader::new(space, from, math.accumulator(), gemm.isa, capacity, layout);
        Ok(Some(Self {
            a: reader(space.with(batch, depth, rows), a, slice * width)?,
            b: reader(space.with(batch, columns, depth), b, TILE_ROWS * slice)?,
            copy: copier(gemm.isa, size_of::<T>()),
            panel: layout.reserve::<T>(slice * width),
            converted: layout.reserve::<T>(TILE_ROWS * slice),
            sums: layout.reserve::<T>(TASK_COLUMNS * width),
        }))
    }
}

impl<T: Ring> BoundGemm<T> {
    /// Does a task over the whole depth, whose rows are no more than a panel is wide.
    pub(super) unsafe fn turned_task(
        &self,
        run: &Run,
        scratch: Scratch,
        turned: &Turned,
        tile: Tile,
    ) -> Result<(), Error> {
        let (multiplier, all) = (&self.gemm.multiplier, tile.column..tile.column + tile.columns);
        let [of_a, of_b] = [&turned.a, &turned.b].map(|reader| run.base(reader.access.buffer));
        let width = multiplier.padded(tile.rows);
        let sums_from = |column: usize| {
            View::rows(scratch.at::<T>(turned.sums).wrapping_add((column - tile.column) * width), width)
        };
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            for depths in chunks(0..self.depth, DEEPEST) {
                let rows = Tile::new(tile.outer, depths.clone(), tile.row..tile.row + tile.rows);
                let panel = turned.a.read_padded::<T>(of_a, scratch, rows, scratch.at(turned.panel), width);
                for columns in chunks(all.clone(), TILE_ROWS) {
                    let (part, sums) =
                        (Tile::new(tile.outer, columns.clone(), depths.clone()), sums_from(columns.start));
                    let converted = || {
                        turned.b.read::<T>(of_b, scratch, part, scratch.at(turned.converted), depths.len())
                    };
                    let View { start, row, .. } = turned.b.view(of_b, part).unwrap_or_else(converted);
                    let next = turned.b.access.address(of_b, tile.outer, columns.end, depths.start);
                    let bytes = TILE_ROWS.min(all.end - columns.end) * depths.len() * turned.b.access.size;
                    multiplier.multiply(&Product {
                        rows: columns.len(),
                        columns: tile.rows,
                        run: depths.len(),
                        a: Left::Strided { start: start.cast(), row, step: 1 },
                        b: panel,
                        before: if depths.start == 0 { Before::Nothing } else { Before::Sums(sums) },
                        finish: Finish::to(sums),
                        ahead: Ahead::Bytes(next, bytes),
                        soon: &[],
                    });
                }
            }
            chunks(all, multiplier.panel).try_for_each(|columns| {
                let sums = View::rows(scratch.at::<T>(self.sums), multiplier.padded(columns.len()));
                (turned.copy)(sums, sums_from(columns.start).transposed(), tile.rows, columns.len());
                self.epilogue.run_on::<T>(
                    run,
                    scratch,
                    Tile { column: columns.start, columns: columns.len(), ..tile },
                    sums,
                )
            })
        }
    }
}
