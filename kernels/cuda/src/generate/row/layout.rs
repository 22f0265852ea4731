//! How threads are spread over a loop's rows and columns, so that neighbouring threads touch neighbouring memory.

use einfuse_plan::{Affine, Axis, Dim, Hardware, Loop};

use crate::generate::index::{Run, ordered_by};
use crate::generate::launch::{power_of_two, tiles};
use crate::generate::program::{Access, accesses, best_run, in_16_bytes};
use crate::generate::writer::Scope;

/// Threads in a block, unless one team has more.
pub(super) const THREADS: usize = 256;
pub(super) const LARGEST_TEAM: usize = 1024;
/// The most of a row that a thread keeps in registers.
const HELD_ELEMENTS: usize = 16;
/// The largest team that holds its row, which leaves each thread 128 registers.
const LARGEST_HOLDING_TEAM: usize = 512;
/// A shorter row gains less from wide accesses than it loses on its ragged ends.
pub(super) const SHORTEST_SKEWED: i64 = 1024;
/// One block reads a row of fewer runs before several could meet.
const SHORTEST_SPLIT: i64 = 8192;
/// The runs that a thread keeps at least, when blocks share its row.
const RUNS_IN_A_SPLIT: i64 = 4;

#[derive(Clone)]
pub(super) struct Layout {
    pub rows: Vec<Axis>,
    pub columns: Vec<Axis>,
    /// Whether memory is contiguous along the rows. Then runs and `threadIdx.x` lie along them, and a team along
    /// `threadIdx.y`. Otherwise it is the other way about.
    pub along_rows: bool,
    pub run: Run,
    /// For rows that do not all start and end on a run, as those of an odd length do: the index that the runs are
    /// aligned with. What lies before the first and after the last is taken an element at a time.
    pub skew: Option<Affine>,
    /// The team and the runs for each thread, if a row stays in registers.
    pub holding: Option<(usize, usize)>,
    has_totals: bool,
    /// Whether blocks that share a row need never meet.
    is_pointwise: bool,
    /// Of the rows and the columns.
    extents: [Dim; 2],
}

/// A launch at given sizes.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub team: usize,
    pub teams_in_block: usize,
    /// The blocks that take different rows, and how many share each one's columns.
    pub blocks: i64,
    pub splits: i64,
}

impl Layout {
    /// `passes` is how often the program goes over a row that is not held.
    pub fn new(scope: &Scope, kernel: &Loop, passes: usize) -> Self {
        // The access that covers the most points decides.
        let in_columns =
            accesses(&kernel.program).filter(|a| kernel.columns.iter().any(|&c| a.index.varies_along(c)));
        let points = |index: &&Affine| scope.extent(&index.axes().collect::<Vec<_>>()).generous();
        let largest = in_columns.map(|access| access.index).max_by_key(points).cloned().unwrap_or_default();
        let (rows, columns) = (ordered_by(&kernel.rows, &largest), ordered_by(&kernel.columns, &largest));
        let step = |role: &[Axis]| {
            let stride = role.last().map_or(0, |&axis| largest.stride(axis).generous().unsigned_abs());
            if stride == 0 { u64::MAX } else { stride }
        };
        // A short window is not worth a team, and its neighbours' windows overlap it or lie next to it.
        let short = |&axis: &Axis| scope.extents[axis].as_const().is_some_and(|extent| extent < 8);
        let window = columns.last().is_some_and(short) && step(&rows) < 8;
        // A thread adds up its own columns' totals, row after row.
        let has_totals = !kernel.program.totals.is_empty();
        let along_rows = (window || step(&rows) < step(&columns)) && !has_totals;
        let run = best_run(scope, &kernel.program, if along_rows { &rows } else { &columns });
        let extents = [scope.extent(&rows), scope.extent(&columns)];
        let holding = extents[1].as_const().filter(|_| !along_rows).and_then(|columns| holding(columns, run));
        let is_pointwise = !has_totals && !kernel.program.insts.iter().any(|inst| inst.op.is_reduction());
        let layout =
            Self { rows, columns, along_rows, run, skew: None, holding, has_totals, is_pointwise, extents };

        // Reading a row once matters more than reading it in wide pieces.
        let may_skew = !along_rows && !has_totals && (holding.is_none() || passes == 1);
        match layout
            .skewed_run(scope, kernel, &largest)
            .filter(|(wider, _)| may_skew && wider.length > run.length)
        {
            Some((run, index)) => Self { run, skew: Some(index), holding: None, ..layout },
            None => layout,
        }
    }

    /// The run of 16 bytes, and the index that it must be aligned with. The cache mends narrow loads but not narrow
    /// stores, so that is the stores' index if they go along the columns.
    fn skewed_run(&self, scope: &Scope, kernel: &Loop, largest: &Affine) -> Option<(Run, Affine)> {
        let [axis] = self.columns[..] else { return None };
        scope.extents[axis].as_const().is_none_or(|extent| extent >= SHORTEST_SKEWED).then_some(())?;
        let stores = kernel.program.stores.iter().filter(|store| store.index.varies_along(axis));
        let stores: Vec<_> = stores.map(Access::of_store).collect();
        let index = stores.first().map_or(largest, |store| store.index);
        index.stride(axis).is_one().then_some(())?;
        let width = |access: &Access| access.width_beside(index, axis, in_16_bytes(scope, access.buffer));
        let widest = accesses(&kernel.program).map(|access| width(&access)).max()?;
        Some((Run::new(axis, stores.iter().map(width).fold(widest, usize::min)), index.clone()))
    }

    /// The numbers of runs, or of single points on the side that runs do not lie along.
    pub fn counts(&self, size: impl Fn(&Dim) -> i64) -> [i64; 2] {
        let lengths = if self.along_rows { [self.run.length, 1] } else { [1, self.run.length] };
        [0, 1].map(|side| tiles(size(&self.extents[side]), lengths[side]))
    }

    pub fn shape(&self, counts @ [rows, columns]: [i64; 2], hardware: &Hardware) -> Shape {
        let team = self.holding.map_or_else(|| self.streaming_team(counts, hardware), |(team, _)| team);
        let whole = self.with_team(team, rows);
        // A few long rows fill the GPU only if blocks share them.
        let shared = self.with_team(team.min(THREADS), rows);
        let (wanted, runs) = (4 * hardware.processors / shared.blocks.max(1), columns / shared.team as i64);
        let (most, is_long) = match (self.along_rows, self.is_pointwise) {
            (true, _) => (runs / RUNS_IN_A_SPLIT, runs >= 8 * RUNS_IN_A_SPLIT),
            (false, true) => (runs, runs > 1),
            (false, false) => (runs / RUNS_IN_A_SPLIT, columns >= SHORTEST_SPLIT),
        };
        if self.holding.is_none() && is_long && whole.blocks < hardware.processors {
            return Shape { splits: wanted.min(most), ..shared };
        }
        // Each block leaves its own part of the totals, so there are then only as many as run at once.
        let threads = if self.holding.is_some() { LARGEST_HOLDING_TEAM } else { LARGEST_TEAM };
        let resident = hardware.processors * (threads / team.max(THREADS)) as i64;
        Shape { blocks: if self.has_totals { whole.blocks.min(resident) } else { whole.blocks }, ..whole }
    }

    pub fn with_team(&self, team: usize, rows: i64) -> Shape {
        // Teams of several warps that share a block wait for one another, which pays only to leave fewer parts.
        let is_alone = team > 32 && !self.along_rows && !self.has_totals;
        let teams_in_block = if is_alone { 1 } else { (THREADS / team).max(1) };
        Shape { team, teams_in_block, blocks: tiles(rows, teams_in_block), splits: 1 }
    }

    /// The team for a row that is read once in each pass. It grows while threads would otherwise be idle.
    fn streaming_team(&self, [rows, columns]: [i64; 2], hardware: &Hardware) -> usize {
        let to_fill = tiles(hardware.processors * 1024, rows.max(1) as usize);
        if self.along_rows {
            return power_of_two(to_fill.min(columns / 16), 1, THREADS / power_of_two(rows, 1, 8));
        }
        // Each team keeps a whole row of totals in memory, so there should be few.
        let most = if self.has_totals { LARGEST_TEAM as i64 } else { to_fill.max(256) };
        let ends = if self.skew.is_some() { 2 * self.run.length as i64 } else { 1 };
        power_of_two(columns.max(ends), 1, 32).max(power_of_two(tiles(columns, 4).min(most), 1, LARGEST_TEAM))
    }
}

/// The team and the runs for each thread, if a row fits in registers.
fn holding(columns: i64, run: Run) -> Option<(usize, usize)> {
    let (runs, most_items) = (tiles(columns, run.length), HELD_ELEMENTS / run.length);
    // A warp needs no barrier, so it is filled before a second one is taken.
    let team = power_of_two(runs, 1, 32).max(power_of_two(tiles(runs, most_items), 1, LARGEST_TEAM));
    (team <= LARGEST_HOLDING_TEAM).then_some((team, tiles(runs, team) as usize))
}
