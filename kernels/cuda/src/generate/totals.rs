//! A program's totals, as `totals.cuh` adds them up.

use einfuse_plan::{Axis, Dim, Program, Sizes, Store};

use super::index::{Run, role};
use super::launch::{EXTREMES, Grid, Launches, tiles};
use super::scalar::stored_type;
use super::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

const MERGING_WARPS: usize = 32;

pub(super) struct Totals {
    pub of_rows: Vec<Store>,
    pub of_columns: Vec<Store>,
    /// The row and column axes, and their extents.
    roles: [Vec<Axis>; 2],
    extents: [Dim; 2],
}

impl Totals {
    pub fn new(scope: &Scope, program: &Program, roles: [&[Axis]; 2]) -> Self {
        let (of_rows, of_columns) =
            program.totals.iter().cloned().partition(|total| total.is_per_row(roles[1]));
        Self {
            of_rows,
            of_columns,
            roles: roles.map(Vec::from),
            extents: roles.map(|role| scope.extent(role)),
        }
    }

    /// Adds what `totals.cuh` asks of a step, but for its extents.
    pub fn write(&self, out: &mut Writer) {
        out.take_totals();
        if !self.of_rows.is_empty() {
            out.take_counters();
        }
        for (kind, totals, axes) in
            [("row", &self.of_rows, &self.roles[0]), ("column", &self.of_columns, &self.roles[1])]
        {
            emit!(out, "static constexpr int {}_TOTALS = {};", kind.to_uppercase(), totals.len());
            emit!(out, "DEVICE void store_{kind}_total(int total, int {kind}, f32 sum) const {{");
            for (n, total) in totals.iter().enumerate() {
                let index = out.affine(&total.index, &[role(kind, axes)], Run::SINGLE);
                let stored = stored_type(out.scope.dtype(total.buffer));
                emit!(
                    out,
                    "if (total == {n}) {}[{index}] = convert<{stored}>(sum);",
                    out.target(total.buffer)
                );
            }
            out.line("}");
        }
    }

    /// The kernel that adds up the parts of columns, unless parts of `row_span` rows always cover them whole.
    pub fn merge_source(&self, scope: &Scope, row_span: usize) -> Option<KernelSource> {
        if self.of_columns.is_empty() || self.extents[0].at_scale(EXTREMES[1]) <= row_span as i64 {
            return None;
        }
        let mut out = Writer::new(scope);
        let (roles, extents) = (self.roles.clone(), self.extents.clone());
        Self { of_rows: Vec::new(), of_columns: self.of_columns.clone(), roles, extents }.write(&mut out);
        out.take_argument("parts");
        out.extent_function("columns", &self.roles[1]);
        emit!(out, "static constexpr int WARPS = {MERGING_WARPS};");
        Some(out.finish(Entry {
            name: "merge_totals",
            headers: &["totals.cuh"],
            call: "merge_column_totals<Step::WARPS>(step)",
            launch_bounds: (32 * MERGING_WARPS, 1),
            shared_bytes: 0,
        }))
    }

    /// Completes the launches of a product, whose parts cover so many rows and columns. `merge` is the position of the
    /// [`merge_source`](Self::merge_source).
    pub fn complete(
        &self,
        mut launches: Launches,
        spans: [usize; 2],
        merge: usize,
        sizes: &Sizes,
    ) -> Launches {
        let [rows, columns] = self.extents.each_ref().map(|extent| extent.eval(sizes));
        let [in_column, in_row] = [tiles(rows, spans[0]), tiles(columns, spans[1])];
        launches.total_bytes = part_bytes(&self.of_rows, rows, in_row).saturating_add(part_bytes(
            &self.of_columns,
            columns,
            in_column,
        ));
        if in_column > 1 && !self.of_columns.is_empty() {
            launches.grids.push(self.merge_grid(merge, in_column, sizes));
        }
        launches
    }

    /// Completes the launches of a loop, which leaves each column in so many parts.
    pub fn merge(&self, mut launches: Launches, parts: i64, merge: usize, sizes: &Sizes) -> Launches {
        launches.total_bytes = part_bytes(&self.of_columns, self.extents[1].eval(sizes), parts);
        launches.grids.push(self.merge_grid(merge, parts, sizes));
        launches
    }

    fn merge_grid(&self, source: usize, parts: i64, sizes: &Sizes) -> Grid {
        let columns = self.extents[1].eval(sizes);
        let blocks = tiles(columns, 32).saturating_mul(self.of_columns.len() as i64);
        let reason = format!("adds up the {parts} parts of each column's total");
        let helper_bytes = Some(part_bytes(&self.of_columns, columns, parts) as u64);
        Grid { argument: parts, helper_bytes, ..Grid::new(source, blocks, [32, MERGING_WARPS], reason) }
    }
}

/// The room for the parts of some totals, each of which has `length` sums.
fn part_bytes(totals: &[Store], length: i64, parts: i64) -> usize {
    (length.saturating_mul(parts) as usize).saturating_mul(totals.len() * size_of::<f32>())
}
