//! Loops with columns: norms, softmax, reductions and pooling. A team of threads takes each row.

mod passes;

use einfuse_plan::{Affine, Axis, Dim, Hardware, Loop, Sizes};

use super::index::{Run, ordered_by, role};
use super::launch::{EXTREMES, Grid, Kernels, Launches, power_of_two, tiles};
use super::program::{Printer, accesses, best_run};
use super::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;
use passes::{PARTIAL_BYTES, Passes, Share, Walk, can_split};

/// Threads in a block, unless one team has more.
const THREADS: usize = 256;
const LARGEST_TEAM: usize = 1024;
/// The most of a row that a thread keeps in registers.
const HELD_ELEMENTS: usize = 16;
/// The largest team that holds its row, which leaves each thread 128 registers.
const LARGEST_HOLDING_TEAM: usize = 512;

/// Sharing a row among blocks takes a second launch, which pays only if each thread keeps this many runs.
const RUNS_IN_A_SPLIT: i64 = 16;
const MERGING_TEAM: usize = 32;

/// How threads are spread over rows and columns, so that neighbouring threads touch neighbouring memory.
#[derive(Clone)]
struct Layout {
    rows: Vec<Axis>,
    columns: Vec<Axis>,
    /// Whether memory is contiguous along the rows. Then runs and `threadIdx.x` lie along them, and a team along
    /// `threadIdx.y`. Otherwise it is the other way about.
    along_rows: bool,
    run: Run,
    /// The numbers of runs, or of single points on the side that runs do not lie along.
    row_count: Dim,
    column_count: Dim,
}

impl Layout {
    fn new(scope: &Scope, kernel: &Loop) -> Self {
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
        let along_rows = window || step(&rows) < step(&columns);
        let run = best_run(scope, &kernel.program, if along_rows { &rows } else { &columns });
        let count = |role: &[Axis], has_runs: bool| {
            scope.extent(role).div_rem(&Dim::new(if has_runs { run.length as i64 } else { 1 })).0
        };
        let (row_count, column_count) = (count(&rows, along_rows), count(&columns, !along_rows));
        Self { rows, columns, along_rows, run, row_count, column_count }
    }

    /// The team and the runs for each thread, if a row of static length fits in registers.
    fn holding(&self) -> Option<(usize, usize)> {
        let runs = self.column_count.as_const().filter(|_| !self.along_rows)?;
        let most_items = HELD_ELEMENTS / self.run.length;
        // A warp needs no barrier, so it is filled before a second one is taken.
        let team = power_of_two(runs, 1, 32).max(power_of_two(tiles(runs, most_items), 1, LARGEST_TEAM));
        (team <= LARGEST_HOLDING_TEAM).then_some((team, tiles(runs, team) as usize))
    }

    /// The team for a row that is read once in each pass. It grows while threads would otherwise be idle.
    fn streaming_team(&self, rows: i64, columns: i64, hardware: &Hardware) -> usize {
        let to_fill = tiles(hardware.processors * 1024, rows.max(1) as usize);
        if self.along_rows {
            let most = THREADS / power_of_two(rows, 1, 8);
            power_of_two(to_fill.min(columns / 16), 1, most)
        } else {
            power_of_two(columns, 1, 32).max(power_of_two(
                tiles(columns, 4).min(to_fill.max(256)),
                1,
                LARGEST_TEAM,
            ))
        }
    }

    /// The blocks, and the threads of each.
    fn grid(&self, rows: i64, team: usize) -> (i64, [usize; 2]) {
        let teams = if team > 32 && !self.along_rows { 1 } else { THREADS / team };
        (tiles(rows, teams), if self.along_rows { [teams, team] } else { [team, teams] })
    }

    /// How many blocks should share a row, for a few long rows to fill the GPU.
    fn splits(&self, rows: i64, columns: i64, team: usize, hardware: &Hardware) -> i64 {
        let wanted = 2 * hardware.processors / self.grid(rows, team).0.max(1);
        wanted.min(columns / team as i64 / RUNS_IN_A_SPLIT).max(1)
    }
}

pub(super) fn kernels(
    scope: &Scope,
    kernel: &Loop,
    hardware: &Hardware,
    name: &'static str,
) -> Kernels<Geometry> {
    let layout = Layout::new(scope, kernel);
    let holding = layout.holding();
    let [few_rows, many_rows] = EXTREMES.map(|size| layout.row_count.eval_with(|_| size));
    let fixed_team = holding.map(|(team, _)| team).or_else(|| {
        // With no static count of rows, the team is still known if it is the same for few and for many.
        let columns = layout.column_count.as_const()?;
        let team = layout.streaming_team(few_rows, columns, hardware);
        (team == layout.streaming_team(many_rows, columns, hardware)).then_some(team)
    });
    let folds = kernel.program.insts.iter().filter(|inst| inst.op.is_reduction()).count();
    let may_split = holding.is_none() && folds > 0 && can_split(&kernel.program, &kernel.columns) && {
        let longest = layout.column_count.eval_with(|_| EXTREMES[1]);
        // The team shrinks over the first few rows, which leaves more for each thread.
        let team = layout.streaming_team(few_rows.max(8).min(many_rows), longest, hardware);
        layout.splits(few_rows, longest, team, hardware) > 1
    };

    let (items, share) =
        (holding.map(|(_, items)| items), if may_split { Share::Split } else { Share::Whole });
    let mut sources = vec![source(scope, kernel, &layout, name, (fixed_team, items), share)];
    if may_split {
        sources.push(source(
            scope,
            kernel,
            &layout,
            "merge_split_rows",
            (Some(MERGING_TEAM), None),
            Share::Merge,
        ));
    }
    let geometry =
        Geometry { layout, fixed_team, is_held: holding.is_some(), split_folds: may_split.then_some(folds) };
    Kernels { sources, limits: Vec::new(), geometry }
}

pub(super) struct Geometry {
    layout: Layout,
    fixed_team: Option<usize>,
    /// Whether a team keeps its row in registers.
    is_held: bool,
    /// The number of reductions, if blocks may share a row.
    split_folds: Option<usize>,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        let layout = &self.layout;
        let (rows, columns) = (layout.row_count.eval(sizes), layout.column_count.eval(sizes));
        let team = self.fixed_team.unwrap_or_else(|| layout.streaming_team(rows, columns, hardware));
        let reason = format!(
            "teams of {team}, runs of {} along the {}{}",
            layout.run.length,
            if layout.along_rows { "rows" } else { "columns" },
            if self.is_held { ", held in registers" } else { "" }
        );
        let grid = |source, team, reason| {
            let (blocks, threads) = layout.grid(rows, team);
            Grid::new(source, blocks, threads, reason)
        };
        let splits = layout.splits(rows, columns, team, hardware);
        let Some(folds) = self.split_folds.filter(|_| splits > 1) else {
            return Launches::of([grid(0, team, reason)]);
        };
        let main =
            grid(0, team, format!("{reason}; split {splits} ways, since the rows would not fill the GPU"));
        let merge = grid(1, MERGING_TEAM, format!("merges the {splits} parts of each row"));
        Launches::split(
            main,
            splits,
            merge,
            (rows * splits) as usize * folds * layout.run.length * PARTIAL_BYTES,
        )
    }
}

/// `team` is its size if that is fixed, and `items` the runs that a thread holds, if it does.
fn source(
    scope: &Scope,
    kernel: &Loop,
    layout: &Layout,
    name: &'static str,
    (team, items): (Option<usize>, Option<usize>),
    share: Share,
) -> KernelSource {
    let Layout { rows, columns, along_rows, run, .. } = layout;
    let (across, down) = if *along_rows { ("y", "x") } else { ("x", "y") };
    let (row_run, column_run) = if *along_rows { (run.length, 1) } else { (1, run.length) };
    let (row_type, column_type) = (scope.position_type(rows), scope.position_type(columns));

    let mut out = Writer::new(scope);
    out.line("DEVICE void run() const {");
    let size = team.map_or(format!("blockDim.{across}"), |team| team.to_string());
    emit!(out, "const int team = {size}, member = threadIdx.{across};");
    out.line("int block = blockIdx.x;");
    if share == Share::Split {
        out.line("const int split = take_digit(block, splits);");
    }
    emit!(out, "const {column_type} columns = {};", out.dim(&scope.extent(columns)));
    emit!(out, "const {row_type} last_row = {} - {row_run};", out.dim(&scope.extent(rows)));
    emit!(
        out,
        "const {row_type} own_row = ({row_type}(block) * blockDim.{down} + threadIdx.{down}) * {row_run};"
    );
    out.line(
        "// A team past the end repeats the last row without storing it, since folds need every thread.",
    );
    out.line("const bool stores = own_row <= last_row;");
    emit!(out, "const {row_type} row = least(own_row, last_row);");
    if share != Share::Whole {
        out.take_splits();
        emit!(out, "const i64 first_partial = row / {row_run} * splits;");
    }

    let mut printer = Printer::new(&kernel.program, &[role("row", rows), role("column", columns)], *run);
    if *along_rows {
        // Each point of the run is another row, so a fold differs along it as its operand does.
        for (reg, inst) in kernel.program.insts.iter().enumerate() {
            printer.packed[reg] |= inst.op.args().iter().any(|&arg| printer.packed[arg]);
        }
    }
    let across = if *along_rows { format!("across_y<{THREADS}>") } else { "across_x".into() };
    Passes::new(printer, columns, Walk { column_type, run: column_run, items, across, share })
        .write(&mut out);
    out.line("}");

    let most_threads = if *along_rows { THREADS } else { team.unwrap_or(LARGEST_TEAM).max(THREADS) };
    let (headers, launch_bounds) = (&["fold.cuh", "index.cuh"], (most_threads, 1));
    out.finish(Entry { name, headers, call: "step.run()", launch_bounds, shared_bytes: 0 })
}
