//! The gradients of a fold with no values, a square block of scores at a time, as for a language model's head.
//!
//! A thread cannot have its own sums for every key when the depth is a model's whole width. So the threads first fill
//! a shared block with `dS`, both ways round, and then share out `dQ += dS·K` and `dK += dSᵀ·Q` as ordinary products.
//! The blocks go along the longer side, whose gradient is complete block by block. Only the other is summed whole.

use std::ops::Range;

use einfuse_plan::Attention;

use super::HalfInSpace;
use super::chain::Chain;
use crate::Error;
use crate::access::{Space, Tile, chunks, share};
use crate::attention::group::{self, Group, Panel, Products, SLICE};
use crate::attention::kernels::{Float, Scores};
use crate::attention::{BoundAttention, worthwhile_tasks};
use crate::multiply::{Ahead, Before, Finish, Left, Product, TILE_ROWS};
use crate::program::Routine;
use crate::program::fold::Direction;
use crate::reader::Reader;
use crate::scratch::Scratch;
use crate::step::{Binder, Bound, Run};
use crate::view::View;

/// The side of a block: long enough that copying the operands of its products costs about a hundredth.
const BLOCK: usize = 8 * SLICE;
/// The columns of a gradient that one task makes. Their slice of the right operand stays in the second-level cache.
const STRIP: usize = 256;
/// The rows that sweep over each panel of that slice in turn.
const SWEEP: usize = 12 * TILE_ROWS;
/// The rows of the right operand that are dealt out to its panels at a time, so that it is read in order.
const DEALT: usize = 16;

struct Blocks<T> {
    common: BoundAttention<T>,
    group: Group,
    chain: Chain,
    /// The gradients of the queries and of the keys, if they are wanted.
    sides: [Option<Side>; 2],
    /// The most groups of queries in a block, and the tasks that fill it.
    groups: usize,
    tasks: usize,
    threads: usize,
    /// In scratch memory, the panels of a slice of the right operand.
    packed: usize,
}

/// One gradient, whose rows are the queries or the keys.
struct Side {
    /// The other side's matrix.
    other: Reader,
    /// It sees a row for each batch and row.
    store: Routine,
    /// The rows of a block, and the rows that have sums.
    block_rows: usize,
    held_rows: usize,
    // In common memory. A block's `dS` is cut into slices of the other side, and the sums into strips.
    slopes: usize,
    sums: usize,
}

/// The most groups of queries in a block, and the tasks. Each task has its own copy of any reductions.
pub(super) fn split(
    kernel: &Attention,
    space: Space,
    panel: usize,
    threads: usize,
    reduces: bool,
) -> (usize, usize) {
    let groups = group::groups(space.count(&kernel.queries).min(BLOCK), panel, 2 * threads);
    (groups, groups.min(worthwhile_tasks(kernel, space)).min(if reduces { threads } else { usize::MAX }))
}

pub(super) fn bind<T: Float>(
    halves: &[HalfInSpace<T>],
    binder: &mut Binder,
) -> Result<Box<dyn Bound>, Error> {
    let (half, space) = halves[halves.len() - 1];
    let (forward, panel) = (&half.kernel.forward, half.forward.arithmetic.multiplier.panel);
    let common = BoundAttention::new(&half.forward, space, binder)?;
    let reduces = halves.iter().any(|half| half.0.reductions.is_some());
    let (groups, tasks) = split(forward, space, panel, binder.threads, reduces);
    let counts = [common.queries, common.keys];

    let mut side = |side: usize, (owner, own_space): HalfInSpace<T>| {
        let own = &owner.kernel.forward;
        let (store, role, other, other_role) = match side {
            0 => (&owner.q, &own.queries, &forward.k, &forward.keys),
            _ => (&owner.k, &own.keys, &forward.q, &forward.queries),
        };
        let Some(store) = store else { return Ok(None) };
        let (rows, layout) = ([&own.batch[..], role].concat(), &mut binder.scratch);
        let block_rows = counts[side].min(BLOCK);
        let held_rows = if side == longer(counts) { block_rows } else { counts[side] };
        Ok::<_, Error>(Some(Side {
            other: common.reader(other, [other_role, &forward.depth], DEALT * panel, space, layout)?,
            store: store.bind(own_space.with(&[], &rows, &own.depth), Direction::Along, layout)?,
            block_rows,
            held_rows,
            slopes: binder
                .common
                .reserve::<T>(block_rows * counts[1 - side].min(BLOCK).next_multiple_of(SLICE)),
            sums: binder.common.reserve::<T>(held_rows * common.depth.next_multiple_of(STRIP)),
        }))
    };
    let sides = [side(0, halves[0])?, side(1, (half, space))?];
    let panels = common.queries.min(BLOCK).div_ceil(panel).div_ceil(groups);
    Ok(Box::new(Blocks {
        group: Group::new(&common, [panels, SLICE], space, &mut binder.scratch)?,
        chain: Chain::new(halves, tasks, binder)?,
        sides,
        groups,
        tasks,
        threads: binder.threads,
        packed: binder.scratch.reserve::<T>(SLICE * STRIP),
        common,
    }))
}

fn longer([queries, keys]: [usize; 2]) -> usize {
    usize::from(keys >= queries)
}

impl Side {
    /// Its slopes from a row and a position on the other side on, both counted from the block's corner.
    fn slopes<T>(&self, run: &Run, row: usize, position: usize) -> View {
        let offset = (position / SLICE * self.block_rows + row) * SLICE + position % SLICE;
        View::rows(run.common.at::<T>(self.slopes).wrapping_add(offset), SLICE)
    }
}

/// The queries and the keys of one block.
type Block = [Range<usize>; 2];

impl<T: Float> Blocks<T> {
    /// Fills a block's slopes for some of its queries.
    unsafe fn fill(
        &self,
        run: &Run,
        worker @ (_, scratch): (usize, Scratch),
        (batch, block): (usize, &Block),
        queries: Range<usize>,
    ) -> Result<(), Error> {
        let (common, arithmetic, zero) = (&self.common, &self.common.loaded.arithmetic, T::default());
        // SAFETY: the block has room for any tile that lies within one slice of each side, and these queries are this
        // task's. Every tile lies within the step's axes.
        unsafe {
            let put = |from: View, tile: [&Range<usize>; 2]| {
                let corner = [0, 1].map(|side| tile[side].start - block[side].start);
                for (side, from) in [(0, from.transposed()), (1, from)] {
                    let Some(own) = &self.sides[side] else { continue };
                    let to = own.slopes::<T>(run, corner[side], corner[1 - side]);
                    (arithmetic.copy)(to, from, tile[side].len(), tile[1 - side].len());
                }
            };
            let panels = self.group.pack(common, run, scratch, (batch, queries), T::of(1.0));
            for keys in chunks(block[1].clone(), SLICE) {
                if !common.masks.is_empty() {
                    panels.iter().for_each(|panel| put(View::uniform(&zero), [&panel.sight.queries, &keys]));
                }
                if !Panel::any_needs(&panels, common, run, &keys) {
                    continue;
                }
                self.group.multiply(common, run, scratch, &panels, keys, None, |products| {
                    let (Products { keys, scores, .. }, sight) = (&products, &panels[products.place].sight);
                    let (tile, bands) = (
                        Tile::new(batch, keys.clone(), sight.queries.clone()),
                        common.masks.bands(sight, keys),
                    );
                    let hide = |start| {
                        bands.iter().for_each(|bands| {
                            (arithmetic.across.hide)(Scores { start, ..*scores }, bands, zero)
                        })
                    };
                    self.chain.evaluate(run, scratch, tile, *scores)?;
                    self.chain.distribute(run, worker, tile, scores.queries, &hide)?;
                    hide(scores.start);
                    put(View::rows(scores.start, scores.queries), [&sight.queries, keys]);
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// Adds a block's part to a tile of one side's gradient, which lies in one strip, and stores it if that is the last.
    unsafe fn multiply(
        &self,
        run: &Run,
        scratch: Scratch,
        block: &Block,
        side: usize,
        tile: Tile,
    ) -> Result<(), Error> {
        let (Some(own), counts) = (&self.sides[side], [self.common.queries, self.common.keys]) else {
            return Ok(());
        };
        let (multiplier, size) = (&self.common.loaded.arithmetic.multiplier, size_of::<T>());
        let (base, others) = (run.base(own.other.access.buffer), &block[1 - side]);
        let panels = chunks(tile.column..tile.column + tile.columns, multiplier.panel);
        let packed = |columns: &Range<usize>| {
            let start = scratch.at::<T>(self.packed).wrapping_add((columns.start - tile.column) * SLICE);
            View::rows(start, multiplier.padded(columns.len()))
        };
        let strip = View::rows(run.common.at::<T>(own.sums).wrapping_add(tile.column * own.held_rows), STRIP);
        // SAFETY: the block is full, the tile is this task's, and binding reserved room for a slice.
        unsafe {
            for slice in chunks(others.clone(), SLICE) {
                for (rows, columns) in chunks(slice.clone(), DEALT)
                    .flat_map(|rows| panels.clone().map(move |columns| (rows.clone(), columns)))
                {
                    let to = packed(&columns).from(rows.start - slice.start, 0, size);
                    own.other.read_padded::<T>(
                        base,
                        scratch,
                        Tile::new(tile.outer, rows, columns),
                        to.start.cast(),
                        to.row as usize,
                    );
                }
                for rows in chunks(tile.row..tile.row + tile.rows, SWEEP) {
                    let a = own.slopes::<T>(run, rows.start - block[side].start, slice.start - others.start);
                    let (sums, next) =
                        (strip.from(rows.start % own.held_rows, 0, size), a.from(rows.len(), 0, size));
                    for (place, columns) in panels.clone().enumerate() {
                        let sums = sums.from(0, columns.start - tile.column, size);
                        let ahead =
                            share(SWEEP * SLICE * size, tile.columns.div_ceil(multiplier.panel), place);
                        multiplier.multiply(&Product {
                            rows: rows.len(),
                            columns: columns.len(),
                            run: slice.len(),
                            a: Left::Strided { start: a.start.cast(), row: a.row, step: 1 },
                            b: packed(&columns),
                            before: if slice.start == 0 { Before::Nothing } else { Before::Sums(sums) },
                            finish: Finish::to(sums),
                            ahead: Ahead::Bytes(next.start.wrapping_add(ahead.start), ahead.len()),
                            soon: &[sums],
                        });
                    }
                    if slice.end == counts[1 - side] {
                        let row = tile.outer * counts[side] + rows.start;
                        own.store.run_on::<T>(
                            run,
                            scratch,
                            Tile { outer: 0, row, rows: rows.len(), ..tile },
                            sums,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }

    unsafe fn block(&self, run: &Run, batch: usize, block: &Block) -> Result<(), Error> {
        let (panel, depth) = (self.common.loaded.arithmetic.multiplier.panel, self.common.depth);
        let groups = self.groups.min(block[0].len().div_ceil(panel));
        run.each(self.tasks, &|task, scratch| {
            let mut mine =
                share(groups, self.tasks, task).map(|group| group::members(&block[0], panel, groups, group));
            // SAFETY: the caller vouches for the run.
            mine.try_for_each(|queries| unsafe { self.fill(run, (task, scratch), (batch, block), queries) })
        })?;

        // Each part of a strip copies the right operand again, so there are only enough to share the work evenly.
        let strips = depth.div_ceil(STRIP);
        let units = strips * self.sides.iter().flatten().count();
        let is_even =
            |parts: &usize| (parts * units).is_multiple_of(self.threads) || parts * units >= 4 * self.threads;
        let parts = (1..BLOCK / SWEEP).find(is_even).unwrap_or(BLOCK / SWEEP);
        run.each(2 * strips * parts, &|task, scratch| {
            let (side, strip, part) = (task % 2, task / 2 / parts, task / 2 % parts);
            let (first, rows) = (block[side].start, share(block[side].len(), parts, part));
            let tile = Tile::new(
                batch,
                first + rows.start..first + rows.end,
                strip * STRIP..depth.min((strip + 1) * STRIP),
            );
            // SAFETY: as above, and the block is full.
            unsafe { self.multiply(run, scratch, block, side, tile) }
        })
    }
}

impl<T: Float> Bound for Blocks<T> {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        let counts = [self.common.queries, self.common.keys];
        let outer = longer(counts);
        // SAFETY: the caller vouches for the run.
        unsafe {
            self.common.masks.survey(run)?;
            self.chain.around::<T>(run, || {
                for batch in 0..self.common.batches {
                    for long in chunks(0..counts[outer], BLOCK) {
                        for short in chunks(0..counts[1 - outer], BLOCK) {
                            let mut block = [long.clone(), short];
                            block.swap(0, outer);
                            self.block(run, batch, &block)?;
                        }
                    }
                }
                Ok(())
            })
        }
    }
}
