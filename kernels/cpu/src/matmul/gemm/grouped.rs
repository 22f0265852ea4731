//! A grouped product is cut into tasks at each run, once its groups are known. Each is a task of the ordinary kind.

use std::ops::Range;

use einfuse_plan::{Grouped, Groups};

use super::gemv::{self, Gemv};
use super::turned::Turned;
use super::{BoundGemm, Gemm, LeftSource, RightSource, Task, even_sides};
use crate::Error;
use crate::access::{Access, Space, Tile, chunks, share};
use crate::matmul::grid::Grid;
use crate::multiply::Ahead;
use crate::reader::Reader;
use crate::scratch::{Layout, Scratch};
use crate::simd::portable::Ring;
use crate::step::Run;
use crate::view::View;

/// Up to this many rows in a group, the time goes in reading its `B`, and a slice is then this deep.
const FEW_ROWS: usize = 16;
const SHALLOW: usize = 32;

pub(super) struct BoundGroups {
    along: Grouped,
    ends: Access,
    /// For the groups that have one or two rows, and a few more.
    gemv: Option<Gemv>,
    turned: Option<Turned>,
}

/// The most depth in a slice, if the time goes in reading a `B` whose rows are contiguous. A deep panel of that has one
/// line in each of many pages, where a shallow slice is a few streams.
pub(super) fn shallow_slice<T>(gemm: &Gemm<T>, space: Space) -> Option<usize> {
    let kernel = &gemm.kernel;
    let has_contiguous_rows = space.stride(&kernel.b.index, *kernel.columns.last()?) == 1;
    let is_streamed = kernel.grouped() == Some(Grouped::Rows) && gemm.packed.is_none() && has_contiguous_rows;
    (is_streamed && even_sides(kernel, space)[1] <= FEW_ROWS).then_some(SHALLOW)
}

impl BoundGroups {
    /// `None` unless the product has groups.
    pub fn new<T>(gemm: &Gemm<T>, space: Space, layout: &mut Layout) -> Result<Option<Self>, Error> {
        let Some(Groups { along, ends }) = &gemm.kernel.groups else { return Ok(None) };
        let (gemv, turned) = match along {
            Grouped::Rows => (Gemv::new(gemm, space, layout)?, Turned::new(gemm, space, layout)?),
            Grouped::Depth => (None, None),
        };
        Ok(Some(Self {
            along: *along,
            ends: space.with(&gemm.kernel.batch, &[], &[]).operand(ends)?,
            gemv,
            turned,
        }))
    }

    /// The run must have the buffer of ends, and the group must be one of the batch.
    unsafe fn end(&self, run: &Run, group: usize) -> i64 {
        let at = self.ends.address::<i64>(run.base(self.ends.buffer), group, 0, 0);
        // SAFETY: binding checked the access, to a buffer of `i32` or `i64`.
        unsafe {
            if self.ends.size == 4 { at.cast::<i32>().read_unaligned().into() } else { at.read_unaligned() }
        }
    }
}

impl<T: Ring> BoundGemm<T> {
    pub(super) unsafe fn run_groups(&self, run: &Run, groups: &BoundGroups) -> Result<(), Error> {
        // SAFETY: the caller vouches for the run.
        let ends = (0..self.batches).map(|group| unsafe { groups.end(run, group) });
        let tasks = self.tasks_of_groups(groups, ends, run.threads.count().min(self.bundles));
        let bundles = self.bundles.min(tasks.len());
        run.each(bundles, &|bundle, scratch| {
            // SAFETY: the caller vouches for the run, and whatever the ends are, the ranges lie within their role.
            tasks[share(tasks.len(), bundles, bundle)].iter().try_for_each(|task| unsafe {
                match self.turned(groups, task.tile.rows) {
                    _ if task.depths.is_empty() => self.finish_zeros(run, scratch, task.tile),
                    _ if let (Some(gemv), ..=gemv::MOST_ROWS) = (&groups.gemv, task.tile.rows) => {
                        self.gemv_task(run, scratch, gemv, task.tile)
                    }
                    Some(turned) => self.turned_task(run, scratch, turned, task.tile),
                    None => self.task(run, scratch, task),
                }
            })
        })
    }

    fn turned<'g>(&self, groups: &'g BoundGroups, rows: usize) -> Option<&'g Turned> {
        groups.turned.as_ref().filter(|_| rows <= self.gemm.multiplier.panel)
    }

    /// What to fetch during a panel of a [`shallow_slice`]: the next.
    pub(super) fn next_panel(
        &self,
        run: &Run,
        tile: Tile,
        columns: &Range<usize>,
        depths: &Range<usize>,
    ) -> Option<Ahead> {
        let RightSource::Read { reader: Reader { access, .. }, .. } = &self.right else { return None };
        let is_last = columns.end == tile.column + tile.columns;
        let (depth, column) = if is_last { (depths.end, tile.column) } else { (depths.start, columns.end) };
        let start = access.address(run.base(access.buffer), tile.outer, depth, column);
        // A fetch counts in the type of the sums.
        let narrowing = size_of::<T>() / access.size;
        let view = View { start, row: access.index.rows.step() / narrowing as isize, column: 1 };
        (depth < self.depth).then_some(Ahead::Rows(view, columns.len() / narrowing))
    }

    fn tasks_of_groups(
        &self,
        groups: &BoundGroups,
        ends: impl Iterator<Item = i64>,
        threads: usize,
    ) -> Vec<Task> {
        // Each is a batch, with its rows and its depth.
        let mut parts: Vec<(usize, Range<usize>, Range<usize>)> = Vec::new();
        if groups.along == Grouped::Rows {
            parts.extend(
                Grouped::ranges(ends, self.rows).enumerate().map(|(n, rows)| (n, rows, 0..self.depth)),
            );
            parts.push((0, parts.last().map_or(0, |last| last.1.end)..self.rows, 0..0));
            parts.retain(|part| !part.1.is_empty());
        } else {
            parts.extend(
                Grouped::ranges(ends, self.depth).enumerate().map(|(n, depths)| (n, 0..self.rows, depths)),
            );
        }
        let (panel, copies_a) = (self.gemm.multiplier.panel, matches!(self.left, LeftSource::Copied { .. }));
        let mut tasks: Vec<Task> = Vec::new();
        for (batch, rows, depths) in &parts {
            // A narrow task would transpose the same rows again, or cut the streams short.
            let is_wide = copies_a || self.is_shallow || self.turned(groups, rows.len()).is_some();
            let grid = Grid::new(parts.len(), rows.len(), self.columns, panel, threads, is_wide);
            for cell in 0..grid.down * grid.across {
                let tile = grid.tile(cell, rows.len(), self.columns, panel);
                let tile = Tile { outer: *batch, row: rows.start + tile.row, ..tile };
                if let Some(last) = tasks.last_mut() {
                    last.next = tile;
                }
                tasks.push(Task { tile, depths: depths.clone(), next: tile });
            }
        }
        tasks
    }

    /// Runs the epilogue on sums that have no terms.
    unsafe fn finish_zeros(&self, run: &Run, scratch: Scratch, tile: Tile) -> Result<(), Error> {
        let (multiplier, sums) = (&self.gemm.multiplier, scratch.at::<T>(self.sums));
        chunks(tile.column..tile.column + tile.columns, multiplier.panel).try_for_each(|columns| {
            let width = multiplier.padded(columns.len());
            let panel = Tile { column: columns.start, columns: columns.len(), ..tile };
            // SAFETY: the tile lies within the step's axes, and binding reserved room for a panel of its sums.
            unsafe {
                sums.write_bytes(0, tile.rows * width);
                self.epilogue.run_on::<T>(run, scratch, panel, View::rows(sums, width))
            }
        })
    }
}
