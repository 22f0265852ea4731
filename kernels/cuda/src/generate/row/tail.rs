//! Small loops that follow a product of few rows, and run in the last of its blocks to finish.
//!
//! A norm between two products then costs no launch. All the other blocks have done their reading by then, so the loops
//! may write memory that the arena has just taken back from the product.

use std::ops::Range;

use einfuse_plan::{Dim, Form, Kernel, Loop, Plan, Step};

use super::layout::{Layout, THREADS};
use super::levels::Levels;
use super::passes::Passes;
use crate::generate::launch::{EXTREMES, tiles};
use crate::generate::writer::{Scope, Writer, emit};
use crate::generate::{few_rows, scatter};

/// Each turn of the block waits for memory once, and a launch costs about as much as this many.
const MOST_TURNS: usize = 4;

pub(crate) struct Tail {
    /// The loops, as positions in the plan. The product comes just before them.
    pub steps: Range<usize>,
    /// At sizes where a length is past its limit, the loops have launches of their own.
    limits: Vec<(Dim, i64)>,
}

impl Tail {
    /// The loops that follow a step and continue its work, if it is a product that may have few rows.
    pub fn after(plan: &Plan, position: usize) -> Option<Self> {
        let (product, start) = (&plan.steps[position], position + 1);
        let Kernel::Matmul(kernel) = &product.kernel else { return None };
        let scope = Scope::new(plan, &product.extents);
        (few_rows::suits(&scope, kernel) && !matches!(kernel.form, Form::Conv(_))).then_some(())?;
        let mut tail =
            Self { steps: start..start, limits: vec![(scope.extent(&kernel.rows), few_rows::FEW_ROWS)] };

        // A loop that grew with anything else, such as a cache, would change the launches in the midst of decoding.
        let (outer, mut written) =
            (scope.extent(&kernel.batch) * scope.extent(&kernel.rows), product.writes());
        for step in &plan.steps[start..] {
            let grows_alike =
                step.extents.iter().flat_map(Dim::symbols).all(|name| outer.symbols().any(|own| own == name));
            let continues = grows_alike && step.reads().iter().any(|buffer| written.contains(buffer));
            let Some(part) = continues.then(|| Part::new(plan, step)).flatten() else { break };
            written.extend(step.writes());
            tail.limits.push(part.limit);
            tail.steps.end += 1;
        }
        (!tail.steps.is_empty()).then_some(tail)
    }

    /// Whether the product's launch runs the loops.
    pub fn runs(&self, size: impl Fn(&Dim) -> i64) -> bool {
        self.limits.iter().all(|(length, limit)| size(length) <= *limit)
    }

    pub fn always_runs(&self) -> bool {
        self.lengths().all(|length| length.as_const().is_some())
    }

    pub fn describe(&self) -> String {
        match self.steps.len() {
            1 => "its last block runs the next step".into(),
            count => format!("its last block runs the next {count} steps"),
        }
    }

    /// What [`runs`](Self::runs) depends on.
    pub fn lengths(&self) -> impl Iterator<Item = &Dim> {
        self.limits.iter().map(|(length, _)| length)
    }

    pub(in crate::generate) fn parts<'a>(&self, plan: &'a Plan) -> Vec<Part<'a>> {
        plan.steps[self.steps.clone()].iter().filter_map(|step| Part::new(plan, step)).collect()
    }

    /// Adds the functions `runs_tail` and `run_tail`, from the tail's [`parts`](Self::parts).
    pub(in crate::generate) fn write<'a>(&self, out: &mut Writer<'a>, parts: &'a [Part<'a>]) {
        let conditions = self.limits.iter().map(|(length, limit)| format!("{} <= {limit}", out.dim(length)));
        let conditions = Vec::from_iter(conditions);
        emit!(out, "DEVICE bool runs_tail() const {{ return {}; }}", conditions.join(" && "));
        out.line("DEVICE void run_tail() const {");
        let own = out.scope;
        for (n, part) in parts.iter().enumerate() {
            if n > 0 {
                out.line("__syncthreads();");
            }
            (out.scope, out.steps_ahead) = (&part.scope, n + 1);
            part.write(out);
        }
        (out.scope, out.steps_ahead) = (own, 0);
        out.line("}");
    }
}

/// One loop, laid out for a single block.
pub(in crate::generate) struct Part<'a> {
    scope: Scope<'a>,
    kernel: Loop,
    layout: Layout,
    team: usize,
    limit: (Dim, i64),
}

impl<'a> Part<'a> {
    /// `None` unless the step is a loop that one block would do quickly at some sizes, and in any order.
    fn new(plan: &'a Plan, step: &'a Step) -> Option<Self> {
        let Kernel::Loop(given @ Loop { rows, columns, program }) = &step.kernel else { return None };
        let scope = Scope::new(plan, &step.extents);
        (program.totals.is_empty() && !scatter::suits(&scope, given, plan.is_deterministic)).then_some(())?;
        // Pointwise work is one long row.
        let is_pointwise = columns.is_empty();
        let [rows, columns] = if is_pointwise { [columns, rows] } else { [rows, columns] }.map(Vec::clone);
        let kernel = Loop { rows, columns, program: program.clone() };
        let mut layout = Layout::new(&scope, &kernel, Levels::new(&kernel, false).passes);
        (!layout.along_rows && layout.skew.is_none() && (is_pointwise || layout.holding.is_some()))
            .then_some(())?;

        // Only a warp or the whole block can fold a row.
        let team = layout.holding.map_or(THREADS, |(team, _)| if team <= 32 { team } else { THREADS });
        let runs = layout.counts(Dim::generous)[1];
        layout.holding = layout
            .holding
            .filter(|&(wanted, _)| wanted <= THREADS)
            .map(|_| (team, tiles(runs, team) as usize));
        let (length, in_a_turn) = match is_pointwise {
            true => (scope.extent(&kernel.columns), THREADS * layout.run.length),
            false => (scope.extent(&kernel.rows), THREADS / team),
        };
        let limit = (MOST_TURNS * in_a_turn) as i64;
        (length.at_scale(EXTREMES[0]) <= limit).then_some(Self {
            scope,
            kernel,
            layout,
            team,
            limit: (length, limit),
        })
    }

    fn write(&self, out: &mut Writer) {
        let (Self { scope, kernel, layout, team, .. }, teams) = (self, THREADS / self.team);
        let [rows, columns] = [&layout.rows, &layout.columns].map(|role| out.dim(&scope.extent(role)));
        emit!(out, "ROLLED for (int first_row = 0; first_row < {rows}; first_row += {teams}) {{");
        emit!(out, "const int team = {team}, member = threadIdx.x % team, columns = {columns};");
        out.line("const int own_row = first_row + threadIdx.x / team;");
        emit!(out, "const bool stores = own_row < {rows};");
        out.line("if (!__any_sync(WHOLE_WARP, stores)) break;");
        out.line("const int row = stores ? own_row : first_row;");
        Passes::new(kernel, layout, &Levels::new(kernel, layout.holding.is_some()), "int", false).write(out);
        out.line("}");
    }
}
