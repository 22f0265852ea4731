//! Epilogues, as `epilogue.cuh` and `hopper/drain.cuh` run them.

use std::collections::BTreeSet;

use einfuse_plan::{Axis, DType, Op, Operand, Program, Reg};

use super::index::{Run, role};
use super::program::{Printer, best_run};
use super::totals::Totals;
use super::writer::{Scope, Writer, emit};

/// What a thread of Hopper's largest tile has left beside its sums and its addresses.
const SPARE_REGISTERS: usize = 48;

/// An epilogue with its roles, and the runs that it takes.
pub(super) struct Finish<'a> {
    program: &'a Program,
    /// The batch, row and column axes.
    roles: [&'a [Axis]; 3],
    pub along_rows: bool,
    pub run: Run,
    /// The most runs that are evaluated before any is written, as a power of two.
    pub at_once: usize,
}

impl<'a> Finish<'a> {
    /// With runs along the side on which the results are contiguous, unless there are totals.
    pub fn new(scope: &Scope, program: &'a Program, roles: [&'a [Axis]; 3]) -> Self {
        let contiguous = |role: &[Axis]| {
            role.last()
                .zip(program.stores.first())
                .is_some_and(|(&axis, store)| store.index.stride(axis).is_one())
        };
        let along_rows = contiguous(roles[1]) && !contiguous(roles[2]) && program.totals.is_empty();
        let (lines, positions) = if along_rows { (roles[2], roles[1]) } else { (roles[1], roles[2]) };
        // A bias comes from the cache, but a residual or a row's factor has the latency of memory.
        let streams = |load: &Operand| lines.iter().any(|&axis| load.varies_along(axis));
        let at_once = if program.loads().any(streams) { 4 } else { 1 };
        Self { program, roles, along_rows, run: best_run(scope, program, positions), at_once }
    }

    /// For sums that stay in registers, where a thread has many runs of one row.
    pub fn in_registers(scope: &Scope, program: &'a Program, roles: [&'a [Axis]; 3]) -> Self {
        let run = best_run(scope, program, roles[2]);
        // Evaluating a run past the end is harmless, unless its sums choose a position that is then out of range.
        let from_sums = program.varies_along(&[]);
        let looks_up_sums =
            program.insts.iter().zip(from_sums).any(|(inst, is)| is && matches!(inst.op, Op::Load { .. }));
        // A run holds registers for its loads, then for the values that wait to be written, of which the first takes
        // the place of its sums, and throughout for its columns' totals.
        let varies = program.varies_along(roles[2]);
        let loads = program.loads().filter(|load| roles[2].iter().any(|&axis| load.varies_along(axis)));
        let loaded: usize =
            loads.map(|load| (run.length * scope.dtype(load.buffer).size()).div_ceil(4)).sum();
        let stored =
            BTreeSet::from_iter(program.stores.iter().map(|store| store.value).filter(|&reg| varies[reg]));
        let totals = program.totals.iter().filter(|total| !total.is_per_row(roles[2])).count();
        let registers = loaded.max(run.length * stored.len().saturating_sub(1)) + run.length * totals;
        let fits = |at_once: &usize| at_once * registers <= SPARE_REGISTERS && !looks_up_sums;
        let at_once = [8, 4, 2].into_iter().find(fits).unwrap_or(1);
        Self { program, roles, along_rows: false, run, at_once }
    }

    /// How many sums each point has: two in a paired product.
    pub fn sides(&self) -> usize {
        1 + usize::from(self.program.insts.iter().any(|inst| inst.op == Op::PairedProduct))
    }

    /// The bytes of shared memory that `Staging` takes in the headers, for each part. The two must agree.
    pub fn staging_bytes(&self, rows: usize, columns: usize, sum: DType) -> usize {
        self.sides() * sum.size() * if self.along_rows { columns * (rows + 4) } else { rows * (columns + 8) }
    }

    /// The rows and the columns that a part of a total covers, when `Staging` holds a tile of this size.
    pub fn spans(&self, rows: usize, columns: usize) -> [usize; 2] {
        [rows, columns.min(32 * self.run.length)]
    }

    /// Adds the type `Finish` and its functions.
    pub fn write(&self, out: &mut Writer, sum: DType) {
        self.write_as(out, sum, "Finish", |printer, out, reg| printer.value(out, reg));
    }

    /// Adds them under another name. `print` adds one value.
    pub fn write_as(&self, out: &mut Writer, sum: DType, shape: &str, print: fn(&Printer, &mut Writer, Reg)) {
        let Self { program, roles: [batch, rows, columns], along_rows, at_once, .. } = *self;
        let roles = [role("batch", batch), role("row", rows), role("column", columns)];
        let (printer, length) = (Printer::new(program, &roles, self.run), self.run.length);
        let totals = Totals::new(out.scope, program, [rows, columns]);
        let (has_totals, terms) =
            (!program.totals.is_empty(), [("row", &totals.of_rows), ("column", &totals.of_columns)]);
        let positions = program.stores.iter().flat_map(|store| &store.lookups).map(|lookup| lookup.position);
        let written: BTreeSet<_> = program.stores.iter().map(|store| store.value).chain(positions).collect();

        emit!(
            out,
            "struct {shape} : Epilogue<{along_rows}, {length}, {at_once}, {}, {has_totals}> {{",
            self.sides()
        );
        out.line("struct Values {");
        written.iter().for_each(|&reg| emit!(out, "{} v{reg};", printer.type_of(reg)));
        for (kind, totals) in terms.iter().filter(|(_, totals)| !totals.is_empty()) {
            emit!(out, "Pack<f32, {length}> {kind}_terms[{}];", totals.len());
        }
        out.line("};");
        out.line("};");

        let (point, sums) =
            (format!("{shape}, int batch, int row, int column"), format!("Pack<{sum}, {length}>"));
        emit!(out, "DEVICE {shape}::Values evaluate({point}, {sums} product, {sums} paired) const {{");
        (0..program.insts.len()).for_each(|reg| print(&printer, out, reg));
        emit!(out, "{shape}::Values values;");
        written.iter().for_each(|reg| emit!(out, "values.v{reg} = v{reg};"));
        for (kind, totals) in terms {
            for (n, total) in totals.iter().enumerate() {
                emit!(out, "EACH({length}) values.{kind}_terms[{n}][e] = {};", printer.element(total.value));
            }
        }
        out.line("return values;");
        out.line("}");

        emit!(out, "DEVICE void write({point}, const {shape}::Values& values) const {{");
        written.iter().for_each(|reg| emit!(out, "const auto v{reg} = values.v{reg};"));
        printer.stores(out);
        out.line("}");
        if has_totals {
            totals.write(out);
        }
    }
}
