//! Prints a row's passes over its columns.

use einfuse_plan::{Loop, Op, Program, Reduction, Reg, Store};

use super::layout::{Layout, THREADS};
use super::levels::Levels;
use crate::generate::index::{Run, role};
use crate::generate::program::Printer;
use crate::generate::scalar::{constant, fold};
use crate::generate::writer::{Writer, emit};

/// Room in the workspace for the accumulator of one reduction. The largest at one point is a `Peak<f64>`.
fn accumulator_bytes(layout: &Layout) -> usize {
    16 * if layout.along_rows { layout.run.length } else { 1 }
}

/// Room for all the accumulators of a team that shares its row with others.
pub(super) fn record_bytes(program: &Program, layout: &Layout) -> usize {
    program.insts.iter().filter(|inst| inst.op.is_reduction()).count() * accumulator_bytes(layout)
}

/// The variable `a<reg>`, in which a reduction is found.
struct Accumulator {
    reg: Reg,
    scalar: String,
    first: String,
    fold: &'static str,
}

pub(super) struct Passes<'a> {
    program: &'a Program,
    layout: &'a Layout,
    levels: &'a Levels,
    /// Prints whole runs, and the values that a row has once.
    printer: Printer<'a>,
    /// Prints the ends of a row with skewed runs.
    single: Printer<'a>,
    column_type: &'static str,
    /// Whether `splits` teams may share a row. If they do, a launch runs only the one `pass`.
    may_split: bool,
    /// By value: whether a pass has left it in registers.
    kept: Vec<bool>,
    /// How many accumulators the earlier rounds have.
    recorded: usize,
}

impl<'a> Passes<'a> {
    pub fn new(
        kernel: &'a Loop,
        layout: &'a Layout,
        levels: &'a Levels,
        column_type: &'static str,
        may_split: bool,
    ) -> Self {
        let (program, roles) =
            (&kernel.program, [role("row", &layout.rows), role("column", &layout.columns)]);
        let [mut printer, single] = [layout.run, Run::SINGLE].map(|run| Printer::new(program, &roles, run));
        printer.aligned_with = layout.skew.as_ref();
        if layout.along_rows {
            // Each point of the run is another row, so a fold differs along it as its operand does.
            for (reg, inst) in program.insts.iter().enumerate() {
                printer.packed[reg] |= inst.op.args().iter().any(|&arg| printer.packed[arg]);
            }
        }
        if layout.holding.is_some() {
            printer.held.clone_from(&levels.varies);
        }
        let kept = vec![false; program.insts.len()];
        Self { program, layout, levels, printer, single, column_type, may_split, kept, recorded: 0 }
    }

    pub fn write(&mut self, out: &mut Writer) {
        let (regs, levels) = (0..self.program.insts.len(), self.levels);
        if let Some((_, items)) = self.layout.holding {
            for reg in regs.clone().filter(|&reg| levels.varies[reg]) {
                emit!(out, "{} v{reg}[{items}];", self.printer.type_of(reg));
            }
        }
        for level in 0..=levels.rounds {
            let known_now = regs.clone().filter(|&reg| levels.level[reg] == level && !levels.varies[reg]);
            if level > 0 {
                let accumulators: Vec<_> =
                    known_now.clone().filter_map(|reg| self.accumulator(reg)).collect();
                self.reduce(out, level - 1, &accumulators);
            }
            known_now.for_each(|reg| self.row_value(out, reg));
        }
        // Only a last pass that folds nothing brings all the teams of a row this far.
        let has_plain_pass = levels.passes > levels.rounds || levels.rounds == 0;
        if levels.passes > levels.rounds {
            self.pass(out, levels.rounds, &[]);
        }
        let mut by_row =
            self.program.stores.iter().filter(|store| levels.pass_of(store).is_none()).peekable();
        if by_row.peek().is_some() {
            emit!(
                out,
                "if (stores && member == 0{}) {{",
                if self.may_split && has_plain_pass { " && split == 0" } else { "" }
            );
            by_row.for_each(|store| self.printer.store(out, store));
            out.line("}");
        }
    }

    fn accumulator(&self, reg: Reg) -> Option<Accumulator> {
        let (op, dtype) = (&self.program.insts[reg].op, self.program.insts[reg].dtype);
        let identity = |by: Reduction| constant(by.identity(dtype), dtype);
        let plain = |by| Accumulator { reg, scalar: dtype.to_string(), first: identity(by), fold: fold(by) };
        match *op {
            Op::Reduce(..) if self.levels.online[reg] => {
                let scalar = format!("Peak<{dtype}>");
                let first = format!("{scalar}{{{}, 0}}", identity(Reduction::Max));
                Some(Accumulator { reg, scalar, first, fold: "Online()" })
            }
            Op::Reduce(by, _) => Some(plain(by)),
            Op::SumExp { max, .. } if !self.levels.online[max] => Some(plain(Reduction::Sum)),
            _ => None,
        }
    }

    fn accumulated(&self, reg: Reg) -> String {
        format!("a{reg}{}", if self.printer.packed[reg] { "[e]" } else { "" })
    }

    /// Sets each accumulator to an expression in what it holds.
    fn assign(
        &self,
        out: &mut Writer,
        accumulators: &[Accumulator],
        value: impl Fn(&Accumulator, &str) -> String,
    ) {
        for accumulator in accumulators {
            let (own, each) =
                (self.accumulated(accumulator.reg), self.printer.each(self.printer.packed[accumulator.reg]));
            emit!(out, "{each}{own} = {};", value(accumulator, &own));
        }
    }

    fn declare(&self, out: &mut Writer, accumulators: &[Accumulator]) {
        for Accumulator { reg, scalar, .. } in accumulators {
            emit!(out, "{} a{reg};", self.printer.shaped_like(*reg, scalar));
        }
    }

    fn fold_across_team(&self, out: &mut Writer, accumulators: &[Accumulator]) {
        let across = if self.layout.along_rows { format!("across_y<{THREADS}>") } else { "across_x".into() };
        self.assign(out, accumulators, |accumulator, own| {
            format!("{across}({own}, team, {})", accumulator.fold)
        });
    }

    /// Prints a pass that folds. Afterwards every thread of the team has the accumulators of the whole row.
    fn reduce(&mut self, out: &mut Writer, pass: usize, accumulators: &[Accumulator]) {
        let first = |accumulator: &Accumulator, _: &str| accumulator.first.clone();
        self.declare(out, accumulators);
        self.assign(out, accumulators, first);
        if self.may_split {
            emit!(out, "if (splits == 1 || pass == {pass}) {{");
        }
        self.pass(out, pass, accumulators);
        self.fold_across_team(out, accumulators);
        if !self.may_split {
            return;
        }
        out.line("}");

        out.line("if (splits > 1) {");
        out.line("struct alignas(16) Part {");
        self.declare(out, accumulators);
        out.line("};");
        let (record, before) =
            (record_bytes(self.program, self.layout), self.recorded * accumulator_bytes(self.layout));
        let row_run = if self.layout.along_rows { self.layout.run.length } else { 1 };
        self.recorded += accumulators.len();
        emit!(out, "const i64 start = (i64(row / {row_run}) * {record} + {before}) * splits;");
        out.line("Part* parts = reinterpret_cast<Part*>(static_cast<char*>(workspace) + start);");
        emit!(out, "if (pass == {pass}) {{");
        let all: Vec<_> = accumulators.iter().map(|accumulator| format!("a{}", accumulator.reg)).collect();
        emit!(out, "if (stores && member == 0) store_part(parts + split, Part{{{}}});", all.join(", "));
        if pass + 1 == self.levels.passes {
            out.take_counters();
            out.line("if (!WholeBlock::is_last(counters + block, splits)) return;");
        } else {
            out.line("return;");
        }
        out.line("}");
        self.assign(out, accumulators, first);
        out.line(r#"_Pragma("unroll 4")"#);
        out.line("for (int n = member; n < splits; n += team) {");
        out.line("const Part part = load_part(parts + n);");
        self.assign(out, accumulators, |accumulator, own| format!("{}({own}, part.{own})", accumulator.fold));
        out.line("}");
        self.fold_across_team(out, accumulators);
        out.line("}");
    }

    /// Prints a value that is the same all along the row.
    fn row_value(&self, out: &mut Writer, reg: Reg) {
        let online = &self.levels.online;
        let expression = match self.program.insts[reg].op {
            Op::Reduce(..) if online[reg] => self.accumulated(reg) + ".max",
            Op::Reduce(..) => self.accumulated(reg),
            Op::SumExp { max, .. } => {
                let sum = if online[max] { self.accumulated(max) + ".sum" } else { self.accumulated(reg) };
                format!("sum_exp({}, {sum})", self.printer.element(max))
            }
            _ => return self.printer.value(out, reg),
        };
        self.printer.define(out, reg, &expression);
    }

    /// Prints the loops of one pass over the thread's columns.
    fn pass(&mut self, out: &mut Writer, pass: usize, accumulators: &[Accumulator]) {
        let (program, levels) = (self.program, self.levels);
        let stores: Vec<_> =
            program.stores.iter().filter(|store| levels.pass_of(store) == Some(pass)).collect();
        let totals = program.totals.iter().enumerate().filter(|(_, total)| levels.level[total.value] == pass);
        let folded = accumulators.iter().flat_map(|accumulator| program.insts[accumulator.reg].op.args());
        let positions = stores.iter().flat_map(|store| &store.lookups).map(|lookup| lookup.position);
        let written =
            stores.iter().copied().chain(totals.clone().map(|(_, total)| total)).map(|store| store.value);
        let values = self.values_for(folded.chain(positions).chain(written));
        let compute = |out: &mut Writer, printer: &Printer| {
            values.iter().for_each(|&reg| printer.value(out, reg));
            accumulators.iter().for_each(|accumulator| self.absorb(out, printer, accumulator));
            totals.clone().for_each(|(n, total)| self.add_to_total(out, n, total));
        };
        let store = |out: &mut Writer, printer: &Printer| {
            if !stores.is_empty() {
                out.line("if (stores) {");
                stores.iter().for_each(|store| printer.store(out, store));
                out.line("}");
            }
        };

        self.open_runs(out);
        compute(out, &self.printer);
        if self.layout.holding.is_some() && !stores.is_empty() {
            // No load moves above a store, so the stores have a loop of their own.
            out.line("}");
            self.open_runs(out);
        }
        store(out, &self.printer);
        out.line("}");
        if self.layout.skew.is_some() {
            let (first, all) = self.members();
            emit!(out, "ROLLED for (int n = {first}; n < runs_begin + columns - runs_end; n += {all}) {{");
            emit!(out, "const {} column = n < runs_begin ? n : runs_end + n - runs_begin;", self.column_type);
            compute(out, &self.single);
            store(out, &self.single);
            out.line("}");
        }
        values.iter().for_each(|&reg| self.kept[reg] = self.layout.holding.is_some());
    }

    /// The thread's number among all that share its row, and how many they are.
    fn members(&self) -> (&str, &str) {
        if self.may_split { ("(split * team + member)", "int(splits) * team") } else { ("member", "team") }
    }

    /// Opens a loop over the thread's runs.
    fn open_runs(&self, out: &mut Writer) {
        let run = if self.layout.along_rows { 1 } else { self.layout.run.length };
        if let Some((_, items)) = self.layout.holding {
            emit!(out, "UNROLL for (int item = 0; item < {items}; ++item) {{");
            emit!(out, "const int column = (item * team + member % u32(team)) * {run};");
            return out.line("if (column >= columns) break;");
        }
        let ((first, all), column_type) = (self.members(), self.column_type);
        let (begin, end) =
            if self.layout.skew.is_some() { ("runs_begin + ", "runs_end") } else { ("", "columns") };
        // Unrolling overlaps loads only where no store comes between them.
        emit!(out, r#"_Pragma("unroll {}")"#, if self.program.totals.is_empty() { 4 } else { 1 });
        emit!(
            out,
            "for ({column_type} column = {begin}{first} * {run}; column < {end}; column += {all} * {run}) {{"
        );
    }

    /// What a pass must work out for the `wanted` values, in order.
    fn values_for(&self, wanted: impl Iterator<Item = Reg>) -> Vec<Reg> {
        let insts = &self.program.insts;
        let mut needed = vec![false; insts.len()];
        wanted.for_each(|reg| needed[reg] = true);
        for reg in (0..insts.len()).rev() {
            needed[reg] &= self.levels.varies[reg] && !self.kept[reg];
            if needed[reg] {
                insts[reg].op.args().iter().for_each(|&arg| needed[arg] = true);
            }
        }
        (0..insts.len()).filter(|&reg| needed[reg]).collect()
    }

    /// Folds a run into an accumulator.
    fn absorb(
        &self,
        out: &mut Writer,
        printer: &Printer,
        &Accumulator { reg, ref scalar, fold, .. }: &Accumulator,
    ) {
        let (own, op) = (self.accumulated(reg), &self.program.insts[reg].op);
        let x = op.args()[0];
        let term = match *op {
            Op::SumExp { max, .. } => {
                format!("term_of_sum_exp({}, {})", printer.element(x), printer.element(max))
            }
            _ if !self.levels.online[reg] => printer.element(x),
            _ if printer.packed[x] && !printer.packed[reg] => {
                return emit!(out, "{own}.absorb({});", printer.name(x));
            }
            _ => format!("{scalar}{{{}, 1}}", printer.element(x)),
        };
        // A value that is the same all along a run of columns still counts once for each.
        let each = printer.each(printer.packed[reg] || (!self.layout.along_rows && printer.run.length > 1));
        emit!(out, "{each}{own} = {fold}({own}, {term});");
    }

    /// Declares where a thread adds up its columns' totals: in registers if it holds its row, and else in its team's part.
    pub fn begin_totals(&self, out: &mut Writer) {
        let (count, length) = (self.program.totals.len(), self.layout.run.length);
        out.take_totals();
        if let Some((_, items)) = self.layout.holding {
            emit!(out, "Pack<f32, {length}> own_totals[{count}][{items}] = {{}};");
            out.line("const i64 all_parts = blocks, own_part = first_block;");
        } else {
            out.line("const i64 all_parts = blocks * blockDim.y;");
            out.line("const i64 own_part = first_block * blockDim.y + threadIdx.y;");
        }
    }

    fn add_to_total(&self, out: &mut Writer, n: usize, total: &Store) {
        let (term, length) = (self.printer.element(total.value), self.layout.run.length);
        if self.layout.holding.is_some() {
            return emit!(out, "if (stores) EACH({length}) own_totals[{n}][item][e] += {term};");
        }
        emit!(out, "Pack<f32, {length}> terms{n};");
        emit!(out, "EACH({length}) terms{n}[e] = stores ? {term} : 0;");
        emit!(out, "add_to_part({}, terms{n}, block == first_block);", place_of_total(n));
    }

    /// Adds up what the block's teams hold of the totals, and leaves it as the block's part.
    pub fn end_totals(&self, out: &mut Writer) {
        let (Some((team, items)), length) = (self.layout.holding, self.layout.run.length) else { return };
        let teams = (THREADS / team).max(1);
        emit!(out, "UNROLL for (int item = 0; item < {items}; ++item) {{");
        emit!(out, "const int column = (item * team + member) * {length};");
        for n in 0..self.program.totals.len() {
            let own = format!("own_totals[{n}][item]");
            emit!(out, "EACH({length}) {own}[e] = across_y<{THREADS}>({own}[e], {teams}, Sum());");
            emit!(
                out,
                "if (threadIdx.y == 0 && column < columns) store<{length}>({}, {own});",
                place_of_total(n)
            );
        }
        out.line("}");
    }
}

fn place_of_total(n: usize) -> String {
    format!("totals + ({n} * all_parts + own_part) * columns + column")
}
