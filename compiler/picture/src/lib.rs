//! Pictures of a plan: the model's nodes, beside the steps that they became.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! `nodes` recovers the model's graph, `repeats` finds its repeated layers, and `outline` orders both by step.
//! `svg` and `dot` draw an outline, and `page` sets it beside the reasons and the `arena`.

mod arena;
mod dot;
mod lanes;
mod nodes;
mod outline;
mod page;
mod repeats;
mod style;
mod svg;

use einfuse_compiler::{Compiled, Reason, Verdict};
use einfuse_plan::{LaunchSummary, Plan, Sizes, Symbol, human_bytes, printable};
use rustc_hash::FxHashMap;

use self::nodes::Node;
use self::outline::Outline;
use self::repeats::Repeat;

pub struct Picture<'a> {
    title: String,
    plan: &'a Plan,
    sizes: &'a Sizes,
    /// The launches of each step.
    launches: &'a [Vec<LaunchSummary>],
    kinds: Vec<&'static str>,
    nodes: Vec<Node>,
    repeats: Vec<Repeat>,
    reasons: Vec<Reason>,
    /// Positions in `reasons`, by the step that a region became.
    fused: FxHashMap<usize, usize>,
    /// Positions in `reasons`, by the node that stayed unfused.
    unfused: FxHashMap<Symbol, usize>,
}

impl<'a> Picture<'a> {
    pub fn new(
        title: &str,
        compiled: &'a Compiled,
        sizes: &'a Sizes,
        launches: &'a [Vec<LaunchSummary>],
    ) -> Self {
        let (plan, reasons) = (&*compiled.plan, compiled.report.reasons(sizes));
        let (mut fused, mut unfused) = (FxHashMap::default(), FxHashMap::default());
        for (position, reason) in reasons.iter().enumerate() {
            match &reason.verdict {
                Verdict::Fused(steps) => fused.extend(steps.iter().map(|&step| (step, position))),
                Verdict::Unfused(nodes) => unfused.extend(nodes.iter().map(|&node| (node, position))),
            }
        }
        let kinds = plan.kinds();
        let work = plan.steps.iter().zip(&kinds).map(|(step, kind)| (kind, &step.extents, step.flops(sizes)));
        let repeats = repeats::find(&work.collect::<Vec<_>>());
        let nodes = nodes::of(&compiled.graph, plan);
        Self { title: plain(title), plan, sizes, launches, kinds, nodes, repeats, reasons, fused, unfused }
    }

    fn folded(&self) -> Outline {
        Outline::new(&self.nodes, self.plan.steps.len(), &self.repeats)
    }

    fn unfolded(&self) -> Outline {
        Outline::new(&self.nodes, self.plan.steps.len(), &[])
    }

    fn step_heading(&self, position: usize) -> String {
        let heading = self.plan.steps[position].heading(self.kinds[position], self.launches_of(position));
        format!("{position} {heading}")
    }

    /// The step's work, and then a line for each launch.
    fn step_lines(&self, position: usize) -> impl Iterator<Item = String> {
        std::iter::once(self.step_work(position))
            .chain(self.launches_of(position).iter().map(ToString::to_string))
    }

    fn launches_of(&self, position: usize) -> &[LaunchSummary] {
        self.launches.get(position).map_or(&[], Vec::as_slice)
    }

    fn total_floor(&self) -> String {
        format!("{} ({})", LaunchSummary::total(self.launches.iter().flatten()), LaunchSummary::CAVEAT)
    }

    fn step_work(&self, position: usize) -> String {
        let step = &self.plan.steps[position];
        let flops = step.flops(self.sizes);
        let power = (flops.max(1).ilog10() / 3).min(5);
        let (count, unit) =
            (flops as f64 / 1e3_f64.powi(power as i32), ["", "k", "M", "G", "T", "P"][power as usize]);
        let bytes = human_bytes(step.bytes(self.plan, self.sizes));
        format!("{count:.*} {unit}FLOP, {bytes} moved", usize::from(power > 0))
    }

    fn why_fused(&self, step: usize) -> Option<&Reason> {
        self.fused.get(&step).map(|&position| &self.reasons[position])
    }

    fn why_unfused(&self, node: &Node) -> Option<String> {
        let reason = &self.reasons[*self.unfused.get(&node.name).filter(|_| !node.is_input)?];
        Some(format!("not fused: {}", plain(&reason.facts[0].1)))
    }
}

/// Text from a model, on one line and without control characters. Each format still has to quote it.
fn plain(text: impl ToString) -> String {
    printable(&text.to_string()).replace('\n', "\\n")
}
