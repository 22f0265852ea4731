//! Cuts a product into tasks.

use crate::access::{Tile, share};
use crate::multiply::TILE_ROWS;

/// The most rows and columns in a task: a slice of `A`, two of `B` and the sums share the second-level cache.
pub(super) const TASK_ROWS: usize = 256;
pub(super) const TASK_COLUMNS: usize = 512;
/// The tasks for each thread, when cutting the work more finely costs nothing.
const FINE_TASKS: usize = 24;

/// How one batch is cut into tasks.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub down: usize,
    pub across: usize,
    /// Whether neighbouring tasks share their rows, and so each thread reads only its part of `A`.
    pub by_rows: bool,
}

impl Grid {
    pub fn new(
        batches: usize,
        rows: usize,
        columns: usize,
        panel: usize,
        threads: usize,
        copies_a: bool,
    ) -> Self {
        let panels = columns.div_ceil(panel);
        let mut grid = Self {
            down: rows.div_ceil(TASK_ROWS),
            across: columns.div_ceil(TASK_COLUMNS),
            by_rows: rows > columns,
        };
        let balanced = |grid: Self| {
            // Whole panels are not shared evenly unless there are enough of them.
            let (tasks, even) = (batches * grid.down * grid.across, panels.is_multiple_of(grid.across));
            threads == 1 || tasks >= 8 * threads || (tasks % threads == 0 && tasks >= 3 * threads && even)
        };
        while !balanced(grid) {
            let (more_down, more_across) = (rows / (grid.down + 1) >= 4 * TILE_ROWS, grid.across < panels);
            match (more_down, more_across) {
                (true, true) if copies_a || grid.by_rows => grid.down += 1,
                (_, true) => grid.across += 1,
                (true, false) => grid.down += 1,
                (false, false) => break,
            }
        }
        // Threads seldom run at one speed, and a narrower task costs nothing if it reads `A` in place.
        if threads > 1 && !copies_a {
            grid.across = (FINE_TASKS * threads).div_ceil(batches * grid.down).clamp(grid.across, panels);
        }
        grid
    }

    /// A task's part of a product with these rows and columns. Tasks are numbered through the batches.
    pub fn tile(self, task: usize, rows: usize, columns: usize, panel: usize) -> Tile {
        let Self { down, across, by_rows } = self;
        let (batch, cell) = (task / (down * across), task % (down * across));
        let (y, x) = if by_rows { (cell / across, cell % across) } else { (cell % down, cell / down) };
        let panels = share(columns.div_ceil(panel), across, x);
        Tile::new(batch, share(rows, down, y), panels.start * panel..columns.min(panels.end * panel))
    }
}
