//! The compiler: from a graph to a [`Plan`], with a report of every decision.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! `rewrite` recognises kernels in an e-graph and extracts the cheapest graph; `gradient` differentiates it;
//! `prepare` arranges its weights and precision; `lower` fuses it into steps; `report` says what became of each
//! candidate. With debug assertions, `verify` checks the result of each.

mod arguments;
mod draft;
mod gradient;
mod lower;
mod options;
mod prepare;
mod rebuild;
mod report;
mod rewrite;
mod uses;
mod verify;

use std::sync::Arc;

use einfuse_ir::{Argument, Builder, Graph, Op, Request, Result, Source};
use einfuse_plan::{Plan, Sizes, Symbol, Target};

pub use self::arguments::add_dimension;
pub use self::gradient::OUTPUT_GRADIENT;
pub use self::options::{Options, Tf32};
pub use self::prepare::in_place::Journal;
use self::report::Findings;
pub use self::report::{
    AttentionSpec, ConvSpec, FoldOp, FoldSpec, HeadMatmulSpec, Mask, Reason, Region, Report, Verdict,
};
use self::rewrite::Extraction;
pub use self::rewrite::{Equalities, Equality, Saturation};
pub use self::verify::{verify_graph, verify_plan};

/// A plan for all the sizes that it admits, as long as the graph's fixed inputs keep their values.
#[derive(Clone, Debug)]
pub struct Compiled {
    pub plan: Arc<Plan>,
    /// The graph as the model states it, for the reference interpreter.
    pub graph: Graph,
    pub report: Report,
    /// The request's sizes, with those of any arguments and capacities.
    pub sizes: Sizes,
    /// The inputs whose values are dimensions of the plan.
    pub arguments: Vec<Argument>,
    /// Found only if the plan overwrites a part of a state.
    pub journal: Option<Journal<Arc<Plan>>>,
}

#[derive(Clone, Debug)]
pub struct Backward {
    /// Each input is, by name, a `grad_output.Y`, or an input or output of the forward plan.
    pub plan: Arc<Plan>,
    graph: Graph,
    options: Options,
    sizes: Sizes,
}

impl Backward {
    /// The plan for when these `grad_output.Y` are not given. It has only the ports that it still needs.
    pub fn without(&self, absent: &[Symbol]) -> Plan {
        let pruned = gradient::prune(&self.graph, absent);
        verify::graph_after("pruning gradients", &pruned, &self.sizes);
        plan(&pruned, &self.options, &self.sizes)
    }
}

pub fn compile(source: &dyn Source, request: &Request, options: &Options) -> Result<Compiled> {
    compile_gradients(source, request, options, &[])
}

/// Compiles what `emit` builds. It declares its own inputs and outputs.
pub fn compile_with(
    request: &Request,
    options: &Options,
    emit: impl Fn(&mut Builder) -> Result<()>,
) -> Result<Compiled> {
    compile_gradients_with(request, options, &[], emit)
}

/// One plan for the outputs and for their gradients by the inputs or weights `wrt`, if there are any.
pub fn compile_gradients(
    source: &dyn Source,
    request: &Request,
    options: &Options,
    wrt: &[Symbol],
) -> Result<Compiled> {
    Recognised::new(request, options, wrt, |request| einfuse_ir::build(source, request))?.compile()
}

pub fn compile_gradients_with(
    request: &Request,
    options: &Options,
    wrt: &[Symbol],
    emit: impl Fn(&mut Builder) -> Result<()>,
) -> Result<Compiled> {
    Recognised::new(request, options, wrt, |request| einfuse_ir::build_with(request, &emit))?.compile()
}

/// A model whose kernels have been chosen, and that is yet to be differentiated and lowered.
pub struct Recognised<'a> {
    options: &'a Options,
    sizes: Sizes,
    wrt: &'a [Symbol],
    stated: Graph,
    fused: Graph,
    findings: Findings,
    arguments: Vec<Argument>,
    journal: Option<Journal<Graph>>,
}

impl<'a> Recognised<'a> {
    /// `build` gives the graph, and is called again if a dimension turns out to need pinning.
    pub fn new(
        given: &'a Request,
        options: &'a Options,
        wrt: &'a [Symbol],
        build: impl Fn(&Request) -> Result<Graph>,
    ) -> Result<Self> {
        let mut request = given.clone();
        request.trained.extend(wrt);
        loop {
            let stated = build(&request)?;
            verify::graph_after("building", &stated, &request.sizes);
            if arguments::promote(&stated, &mut request) {
                continue;
            }
            let mut sizes = request.sizes.clone();
            let (stated, journal) = prepare::in_place::apply(stated, &request, &mut sizes);
            verify::graph_after("writing in place", &stated, &sizes);
            let (egraph, saturation) = rewrite::saturate(&stated, !wrt.is_empty(), options, &sizes);
            let extraction = Extraction::new(&egraph, &stated, options, &sizes);
            verify::graph_after("rewriting", &extraction.graph, &sizes);
            let widths = symbolic_head_widths(&extraction.graph);
            if options.target == Target::Cpu || widths.is_empty() {
                let findings = Findings::new(egraph, &extraction, saturation);
                let fused = prepare::folds::arrange(extraction.graph, options, &sizes, wrt);
                verify::graph_after("arranging folds", &fused, &sizes);
                let fused = if wrt.is_empty() { fused } else { prepare::before_gradients(&fused) };
                return Ok(Self {
                    options,
                    sizes,
                    wrt,
                    stated,
                    fused,
                    findings,
                    arguments: request.arguments,
                    journal,
                });
            }
            request.pinned.extend(widths);
        }
    }

    /// Makes one plan for the outputs and any gradients.
    pub fn compile(mut self) -> Result<Compiled> {
        if !self.wrt.is_empty() {
            for graph in [&mut self.stated, &mut self.fused] {
                gradient::differentiate(graph, self.wrt, self.options)?;
                verify::graph_after("differentiating", graph, &self.sizes);
            }
        }
        let planned = |graph: &Graph| plan(graph, self.options, &self.sizes);
        let journal = self.journal.map(|journal| journal.map(|graph| Arc::new(planned(graph))));
        let (prepared, quantised) = prepare::prepare(&self.fused, self.options, &self.sizes);
        self.findings.add_quantised(quantised);
        let (plan, report) = self.findings.attach(lower::lower(&prepared, self.options, &self.sizes));
        Ok(Compiled {
            plan,
            graph: self.stated,
            report,
            sizes: self.sizes,
            arguments: self.arguments,
            journal,
        })
    }

    /// Makes a forward plan, which has the extra outputs `saved.N`, and a backward plan.
    pub fn split(mut self) -> Result<(Compiled, Backward)> {
        let mut whole = self.fused.clone();
        gradient::differentiate(&mut whole, self.wrt, self.options)?;
        verify::graph_after("differentiating", &whole, &self.sizes);
        let (forward, graph) = gradient::split(&self.fused, &whole);
        [&forward, &graph].into_iter().for_each(|half| verify::graph_after("splitting", half, &self.sizes));
        (self.fused, self.wrt) = (forward, &[]);
        let (options, sizes) = (*self.options, self.sizes.clone());
        let backward = Backward { plan: Arc::new(plan(&graph, &options, &sizes)), graph, options, sizes };
        let mut forward = self.compile()?;
        forward.report.backward = Some(backward.plan.clone());
        Ok((forward, backward))
    }
}

fn plan(graph: &Graph, options: &Options, sizes: &Sizes) -> Plan {
    lower::lower(&prepare::prepare(graph, options, sizes).0, options, sizes)
}

/// A GPU kernel keeps a head in registers, so its width must be a constant.
fn symbolic_head_widths(graph: &Graph) -> Vec<Symbol> {
    let attentions = graph.live().into_iter().filter_map(|id| match &graph[id].op {
        Op::Attention(attention) => Some(attention.size(&attention.depth) * attention.size(&attention.width)),
        _ => None,
    });
    attentions.flat_map(|widths| widths.symbols().collect::<Vec<_>>()).collect()
}
