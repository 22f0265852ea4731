//! A grouped product is cut into tasks at each run, once its groups are known. Each is a task of the ordinary kind.

use std::ops::Range;

use einfuse_plan::{Grouped, Groups};

use super::{BoundGemm, LeftSource, Task};
use crate::Error;
use crate::access::{Access, Space, Tile, chunks, share};
use crate::matmul::grid::Grid;
use crate::scratch::Scratch;
use crate::simd::portable::Ring;
use crate::step::Run;
use crate::view::View;

pub(super) struct BoundGroups {
    along: Grouped,
    ends: Access,
}

impl BoundGroups {
    /// The outer role of the space must be the product's batch.
    pub fn new(groups: &Groups, space: Space) -> Result<Self, Error> {
        Ok(Self { along: groups.along, ends: space.operand(&groups.ends)? })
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
        let tasks = self.tasks_of_groups(groups.along, ends, run.threads.count().min(self.bundles));
        let bundles = self.bundles.min(tasks.len());
        run.each(bundles, &|bundle, scratch| {
            // SAFETY: the caller vouches for the run, and whatever the ends are, the ranges lie within their role.
            tasks[share(tasks.len(), bundles, bundle)].iter().try_for_each(|task| unsafe {
                match task.depths.is_empty() {
                    true => self.finish_zeros(run, scratch, task.tile),
                    false => self.task(run, scratch, task),
                }
            })
        })
    }

    fn tasks_of_groups(&self, along: Grouped, ends: impl Iterator<Item = i64>, threads: usize) -> Vec<Task> {
        // Each is a batch, with its rows and its depth.
        let mut parts: Vec<(usize, Range<usize>, Range<usize>)> = Vec::new();
        if along == Grouped::Rows {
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
            let grid = Grid::new(parts.len(), rows.len(), self.columns, panel, threads, copies_a);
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
