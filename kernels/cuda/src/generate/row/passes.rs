//! Orders a row's program into passes over the columns: one for each round of reductions, and one to store.

use einfuse_plan::{Axis, Inst, Op, Program, Reduction, Reg, Store};

use crate::generate::program::Printer;
use crate::generate::scalar::{constant, fold};
use crate::generate::writer::{Writer, emit};

/// Room in the workspace for an accumulator at one point. The largest is a `Peak<f64>`.
pub(super) const PARTIAL_BYTES: usize = 16;

/// Which columns of a row a team takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Share {
    Whole,
    /// One of `splits` teams. If there are several, it leaves its folds in the workspace, at `partials`.
    Split,
    /// None: it folds what the splits left.
    Merge,
}

/// Whether one pass of reductions is all the work along the columns, so that blocks can share a row.
pub(super) fn can_split(program: &Program, columns: &[Axis]) -> bool {
    let varies = program.varies_along(columns);
    let mut is_late = Vec::new();
    for Inst { op, .. } in &program.insts {
        let waits = match op {
            Op::SumExp { x, .. } => is_late[*x],
            _ => op.args().iter().any(|&arg| is_late[arg]),
        };
        if waits && op.is_reduction() {
            return false;
        }
        is_late.push(waits || op.is_reduction());
    }
    !program.stores.iter().any(|store| is_by_column(store, &varies, columns))
}

fn is_by_column(store: &Store, varies: &[bool], columns: &[Axis]) -> bool {
    varies[store.value] || columns.iter().any(|&axis| store.index.varies_along(axis))
}

/// How a thread goes through its share of a row.
pub(super) struct Walk {
    pub column_type: &'static str,
    /// Columns taken at once.
    pub run: usize,
    /// The number of runs, if the row is held in registers. Otherwise each pass works its values out again.
    pub items: Option<usize>,
    /// The function that folds across the team.
    pub across: String,
    pub share: Share,
}

pub(super) struct Passes<'a> {
    printer: Printer<'a>,
    columns: &'a [Axis],
    walk: Walk,
    /// By value: whether it changes along the columns.
    varies: Vec<bool>,
    /// By value: how many passes must end before it is known.
    level: Vec<usize>,
    /// By value: whether it is a maximum that is found together with its `SumExp`.
    online: Vec<bool>,
    /// By value: whether a pass has left it in registers.
    kept: Vec<bool>,
}

impl<'a> Passes<'a> {
    pub fn new(mut printer: Printer<'a>, columns: &'a [Axis], walk: Walk) -> Self {
        let insts = &printer.program.insts;
        let varies = printer.program.varies_along(columns);
        let (mut level, mut online) = (Vec::<usize>::new(), vec![false; insts.len()]);
        for inst in insts {
            let latest = inst.op.args().iter().map(|&arg| level[arg]).max().unwrap_or(0);
            level.push(match inst.op {
                // A second pass over registers costs less than rescaling the sum, and one over memory more.
                Op::SumExp { max, .. } if walk.items.is_none() => {
                    online[max] = true;
                    level[max]
                }
                _ => latest + usize::from(inst.op.is_reduction()),
            });
        }
        if walk.items.is_some() {
            printer.held.clone_from(&varies);
        }
        Self { kept: vec![false; insts.len()], printer, columns, walk, varies, level, online }
    }

    pub fn write(mut self, out: &mut Writer) {
        let program = self.printer.program;
        let regs = 0..program.insts.len();
        if let Some(items) = self.walk.items {
            for reg in regs.clone().filter(|&reg| self.varies[reg]) {
                emit!(out, "{} v{reg}[{items}];", self.printer.type_of(reg));
            }
        }
        for level in 0..=self.level.iter().copied().max().unwrap_or(0) {
            let known_now: Vec<_> =
                regs.clone().filter(|&reg| self.level[reg] == level && !self.varies[reg]).collect();
            let folded: Vec<_> =
                known_now.iter().copied().filter(|&reg| self.accumulator(reg).is_some()).collect();
            if !folded.is_empty() {
                self.reduce(out, &folded);
            }
            known_now.into_iter().for_each(|reg| self.row_value(out, reg));
        }

        let in_columns = |store: &&Store| is_by_column(store, &self.varies, self.columns);
        let (by_column, by_row): (Vec<_>, Vec<_>) = program.stores.iter().partition(in_columns);
        out.line("if (!stores) return;");
        if !by_row.is_empty() {
            out.line("if (member == 0) {");
            by_row.iter().for_each(|store| self.printer.store(out, store));
            out.line("}");
        }
        if !by_column.is_empty() {
            self.open_pass(out, by_column.iter().map(|store| store.value));
            by_column.iter().for_each(|store| self.printer.store(out, store));
            out.line("}");
        }
    }

    /// For a value that has an accumulator `a<reg>`: its type, first value and fold, and what is folded in.
    fn accumulator(&self, reg: Reg) -> Option<[String; 4]> {
        let inst = &self.printer.program.insts[reg];
        let (dtype, element) = (inst.dtype, |reg| self.printer.element(reg));
        let identity = |reduction: Reduction| constant(reduction.identity(dtype), dtype);
        match inst.op {
            Op::Reduce(_, x) if self.online[reg] => {
                let peak = format!("Peak<{dtype}>");
                let (first, term) = (format!("{peak}{{{}, 0}}", identity(Reduction::Max)), element(x));
                Some([peak.clone(), first, "Online()".into(), format!("{peak}{{{term}, 1}}")])
            }
            Op::Reduce(by, x) => Some([dtype.to_string(), identity(by), fold(by).into(), element(x)]),
            Op::SumExp { x, max } if !self.online[max] => {
                let term = format!("exp(op::sub({}, {}))", element(x), element(max));
                Some([dtype.to_string(), identity(Reduction::Sum), fold(Reduction::Sum).into(), term])
            }
            _ => None,
        }
    }

    fn accumulated(&self, reg: Reg) -> String {
        format!("a{reg}{}", if self.printer.packed[reg] { "[e]" } else { "" })
    }

    fn reduce(&mut self, out: &mut Writer, folded: &[Reg]) {
        let accumulators: Vec<_> =
            folded.iter().filter_map(|&reg| Some((reg, self.accumulator(reg)?))).collect();
        for (reg, [scalar, first, ..]) in &accumulators {
            emit!(out, "{} a{reg};", self.printer.shaped_like(*reg, scalar));
            emit!(
                out,
                "{}{} = {first};",
                self.printer.each(self.printer.packed[*reg]),
                self.accumulated(*reg)
            );
        }
        if self.walk.share != Share::Whole {
            out.line("struct Partial {");
            for (reg, [scalar, ..]) in &accumulators {
                emit!(out, "{} a{reg};", self.printer.shaped_like(*reg, scalar));
            }
            out.line("};");
            out.line("Partial* partials = static_cast<Partial*>(workspace) + first_partial;");
        }
        let merges = self.walk.share == Share::Merge;
        if merges {
            out.line("for (int split = member; split < splits; split += team) {");
        } else {
            let program = self.printer.program;
            self.open_pass(out, folded.iter().flat_map(|&reg| program.insts[reg].op.args()));
        }
        for (reg, [_, _, fold, term]) in &accumulators {
            let own = self.accumulated(*reg);
            // A value that is the same all along a run of columns still counts once for each.
            let each = self.printer.each(self.printer.packed[*reg] || (self.walk.run > 1 && !merges));
            let term = if merges { &format!("partials[split].{own}") } else { term };
            emit!(out, "{each}{own} = {fold}({own}, {term});");
        }
        out.line("}");
        for (reg, [_, _, fold, _]) in &accumulators {
            let (each, across) = (self.printer.each(self.printer.packed[*reg]), &self.walk.across);
            emit!(out, "{each}{0} = {across}({0}, team, {fold});", self.accumulated(*reg));
        }
        if self.walk.share == Share::Split {
            let all: Vec<_> = folded.iter().map(|reg| format!("a{reg}")).collect();
            out.line("if (splits > 1) {");
            emit!(out, "if (stores && member == 0) partials[split] = {{{}}};", all.join(", "));
            out.line("return;");
            out.line("}");
        }
    }

    /// Prints a value that is the same all along the row.
    fn row_value(&self, out: &mut Writer, reg: Reg) {
        let expression = match self.printer.program.insts[reg].op {
            Op::Reduce(..) if self.online[reg] => self.accumulated(reg) + ".max",
            Op::Reduce(..) => self.accumulated(reg),
            Op::SumExp { max, .. } => {
                let sum =
                    if self.online[max] { self.accumulated(max) + ".sum" } else { self.accumulated(reg) };
                format!("sum_exp({}, {sum})", self.printer.element(max))
            }
            _ => return self.printer.value(out, reg),
        };
        self.printer.define(out, reg, &expression);
    }

    /// Opens a loop over the thread's columns, and prints what `wanted` needs in it.
    fn open_pass(&mut self, out: &mut Writer, wanted: impl Iterator<Item = Reg>) {
        let Walk { column_type, run, items, .. } = self.walk;
        match items {
            Some(items) => {
                emit!(out, "UNROLL for (int item = 0; item < {items}; ++item) {{");
                emit!(out, "const int column = (item * team + member % u32(team)) * {run};");
                out.line("if (column >= columns) break;");
            }
            None => {
                let (first, all) = match self.walk.share {
                    Share::Split => ("(split * team + member)", "int(splits) * team"),
                    _ => ("member", "team"),
                };
                out.line(r#"_Pragma("unroll 4")"#);
                emit!(
                    out,
                    "for ({column_type} column = {first} * {run}; column < columns; column += {all} * {run}) {{"
                );
            }
        }
        let insts = &self.printer.program.insts;
        let mut needed = vec![false; insts.len()];
        wanted.for_each(|reg| needed[reg] = true);
        for reg in (0..insts.len()).rev() {
            needed[reg] &= self.varies[reg] && !self.kept[reg];
            if needed[reg] {
                insts[reg].op.args().iter().for_each(|&arg| needed[arg] = true);
            }
        }
        for reg in (0..insts.len()).filter(|&reg| needed[reg]) {
            self.printer.value(out, reg);
            self.kept[reg] = items.is_some();
        }
    }
}
