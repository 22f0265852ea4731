//! Loops with columns: norms, softmax, reductions and pooling. A team of threads takes each row.

mod layout;
mod levels;
mod passes;
pub(super) mod tail;

use einfuse_plan::{Dim, Hardware, Loop, Op, Reduction, Sizes, Store};

use super::index::{Run, ordered_by, role};
use super::launch::{EXTREMES, Grid, Kernels, Launches, Limit};
use super::totals::Totals;
use super::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;
use layout::{LARGEST_TEAM, Layout, SHORTEST_SKEWED, Shape, THREADS};
use levels::Levels;
use passes::{Passes, record_bytes};

/// A pointwise loop as rows, if they are long and only skewed runs can move them 16 bytes at a time. The gradient of
/// a cross-entropy over an odd vocabulary is one.
pub(super) fn of_pointwise(scope: &Scope, kernel: &Loop) -> Option<Loop> {
    let stores = &kernel.program.stores;
    let mut rows = ordered_by(&kernel.rows, &stores.first()?.index);
    let last = rows.pop().filter(|&axis| scope.extents[axis].as_const() >= Some(SHORTEST_SKEWED))?;
    (!rows.is_empty() && stores.iter().all(|store| store.lookups.is_empty())).then_some(())?;
    let as_rows = Loop { rows, columns: vec![last], program: kernel.program.clone() };
    Layout::new(scope, &as_rows, 1).skew.map(|_| as_rows)
}

/// With its rows and columns exchanged, a loop's totals are ordinary reductions. `None` unless it has totals, and no
/// other work that tells the two apart.
fn transposed(kernel: &Loop) -> Option<Loop> {
    let Loop { rows, columns, program } = kernel;
    let is_pointwise = !program.insts.iter().any(|inst| inst.op.is_reduction())
        && !program.stores.iter().any(|store| store.is_per_row(columns));
    (is_pointwise && !program.totals.is_empty()).then_some(())?;
    let mut program = program.clone();
    for total in std::mem::take(&mut program.totals) {
        let value = program.push(program.insts[total.value].dtype, Op::Reduce(Reduction::Sum, total.value));
        program.stores.push(Store { value, ..total });
    }
    Some(Loop { rows: columns.clone(), columns: rows.clone(), program })
}

pub(super) fn kernels(
    scope: &Scope,
    kernel: &Loop,
    hardware: &Hardware,
    name: &'static str,
) -> Kernels<Geometry> {
    let transposed = transposed(kernel);
    let kernel = transposed.as_ref().unwrap_or(kernel);
    let layout = Layout::new(scope, kernel, Levels::new(kernel, false).passes);
    let levels = Levels::new(kernel, layout.holding.is_some());
    let [[few_rows, shortest], [many_rows, longest]] =
        EXTREMES.map(|size| layout.counts(|dim| dim.at_scale(size)));
    // What a launch looks like changes only as a count passes a power of two.
    let row_counts = std::iter::successors(Some(few_rows.max(1)), |&rows| {
        (rows < many_rows).then(|| rows.saturating_mul(2).min(many_rows))
    });
    let shapes: Vec<_> = row_counts.map(|rows| layout.shape([rows, longest], hardware)).collect();
    let is_fixed = shortest == longest && shapes.iter().all(|shape| shape.team == shapes[0].team);
    let (fixed_team, may_split) =
        (is_fixed.then_some(shapes[0].team), shapes.iter().any(|shape| shape.splits > 1));

    let totals = Totals::new(scope, &kernel.program, [&layout.rows, &layout.columns]);
    let mut sources = vec![source(scope, kernel, &layout, &levels, name, fixed_team, may_split)];
    sources.extend(totals.merge_source(scope, 0));
    let limit = Limit { what: "columns with a total", count: scope.extent(&layout.columns) };
    let limits = Vec::from_iter((!totals.of_columns.is_empty()).then_some(limit));
    let (passes, record_bytes) = (levels.passes.max(1), record_bytes(&kernel.program, &layout));
    Kernels {
        sources,
        limits,
        geometry: Geometry { layout, fixed_team, may_split, passes, record_bytes, totals },
    }
}

pub(super) struct Geometry {
    layout: Layout,
    /// The team, if the kernel is compiled for just one size.
    fixed_team: Option<usize>,
    /// Whether the kernel lets blocks share a row. Each pass is then a launch of its own.
    may_split: bool,
    passes: usize,
    /// What one of those blocks leaves in the workspace for each of its teams.
    record_bytes: usize,
    totals: Totals,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        let layout = &self.layout;
        let counts = layout.counts(|dim: &Dim| dim.eval(sizes));
        let mut shape = layout.shape(counts, hardware);
        if self.fixed_team.is_some_and(|team| team != shape.team) || (shape.splits > 1 && !self.may_split) {
            shape = layout.with_team(self.fixed_team.unwrap_or(shape.team), counts[0]);
        }
        let Shape { team, teams_in_block, blocks, splits } = shape;
        let mut reason = format!(
            "teams of {team}, {}runs of {} along the {}{}",
            if layout.skew.is_some() { "skewed " } else { "" },
            layout.run.length,
            if layout.along_rows { "rows" } else { "columns" },
            if layout.holding.is_some() { ", held in registers" } else { "" }
        );
        if splits > 1 {
            reason += &format!("; split {splits} ways, since the rows would not fill the GPU");
        }
        let (launches, threads) = (
            if splits > 1 { self.passes } else { 1 },
            if layout.along_rows { [teams_in_block, team] } else { [team, teams_in_block] },
        );
        let grid = |pass: usize| {
            let reason = if launches > 1 {
                format!("{reason}; pass {} of {launches}", pass + 1)
            } else {
                reason.clone()
            };
            Grid { argument: pass as i64, ..Grid::new(0, blocks.saturating_mul(splits), threads, reason) }
        };
        let partial_bytes = if splits > 1 { (counts[0] * splits) as usize * self.record_bytes } else { 0 };
        let launches = Launches { splits, partial_bytes, ..Launches::of((0..launches).map(grid)) };
        if self.totals.of_columns.is_empty() {
            return launches;
        }
        let parts = if layout.holding.is_some() { blocks } else { blocks * teams_in_block as i64 };
        self.totals.merge(launches, parts, 1, sizes)
    }
}

/// `team` is its size, if that is fixed.
fn source(
    scope: &Scope,
    kernel: &Loop,
    layout: &Layout,
    levels: &Levels,
    name: &'static str,
    team: Option<usize>,
    may_split: bool,
) -> KernelSource {
    let Layout { rows, columns, along_rows, run, .. } = layout;
    let (across, down) = if *along_rows { ("y", "x") } else { ("x", "y") };
    let row_run = if *along_rows { run.length } else { 1 };
    let (row_type, column_type) = (scope.position_type(rows), scope.position_type(columns));
    let has_totals = !kernel.program.totals.is_empty();
    let mut passes = Passes::new(kernel, layout, levels, column_type, may_split);

    let mut out = Writer::new(scope);
    out.line("DEVICE void run() const {");
    let size = team.map_or(format!("blockDim.{across}"), |team| team.to_string());
    emit!(out, "const int team = {size}, member = threadIdx.{across};");
    emit!(out, "const {column_type} columns = {};", out.dim(&scope.extent(columns)));
    emit!(out, "const {row_type} last_row = {} - {row_run};", out.dim(&scope.extent(rows)));
    out.line("int first_block = blockIdx.x;");
    if may_split {
        out.take_splits();
        out.take_argument("pass");
        out.line("const int split = take_digit(first_block, splits);");
    }
    if has_totals {
        // A block goes on to further rows, unless it shares its rows with others.
        emit!(out, "const int blocks = gridDim.x{};", if may_split { " / int(splits)" } else { "" });
        passes.begin_totals(&mut out);
        emit!(
            out,
            "ROLLED for ({row_type} block = first_block; block * blockDim.y <= last_row; block += blocks) {{"
        );
    } else {
        out.line("const int block = first_block;");
    }
    emit!(
        out,
        "const {row_type} own_row = ({row_type}(block) * blockDim.{down} + threadIdx.{down}) * {row_run};"
    );
    out.line(
        "// A team past the end repeats the last row without storing it, since folds need every thread.",
    );
    out.line("const bool stores = own_row <= last_row;");
    emit!(out, "const {row_type} row = least(own_row, last_row);");
    if let Some(index) = &layout.skew {
        let (start, length) = (out.affine(index, &[role("row", rows)], Run::SINGLE), run.length);
        emit!(
            out,
            "const {column_type} runs_begin = least<{column_type}>(-({start}) & {}, columns);",
            length - 1
        );
        emit!(out, "const {column_type} runs_end = columns - (columns - runs_begin) % {length};");
    }
    passes.write(&mut out);
    if has_totals {
        out.line("}");
        passes.end_totals(&mut out);
    }
    out.line("}");

    let most_threads = if *along_rows { THREADS } else { team.unwrap_or(LARGEST_TEAM).max(THREADS) };
    // A block with totals stays until the end, so two must fit.
    let launch_bounds = (most_threads, if has_totals && most_threads == THREADS { 2 } else { 1 });
    out.finish(Entry { name, headers: &["totals.cuh"], call: "step.run()", launch_bounds, shared_bytes: 0 })
}
