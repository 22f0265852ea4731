//! What became of each candidate region, and why.

mod explain;
mod fused;
mod named;
mod spec;
mod unfused;

use std::collections::VecDeque;
use std::sync::Arc;

use egg::Id;
use einfuse_ir::limits::Limit;
use einfuse_ir::{Graph, NodeId, Origin};
use einfuse_plan::{Plan, Sizes, Symbol};
use rustc_hash::FxHashMap;

pub use self::explain::{Reason, Verdict};
use self::fused::Fused;
use self::named::Named;
pub use self::spec::{AttentionSpec, ConvSpec, HeadMatmulSpec, Mask, Region};
use self::unfused::Unfused;
use crate::options::Options;
use crate::prepare::quantised;
use crate::rewrite::egraph::EGraph;
use crate::rewrite::{Extraction, Saturation};

#[derive(Clone, Debug)]
pub struct Report {
    plan: Arc<Plan>,
    /// With the position of each one's step.
    fused: Vec<(usize, Fused)>,
    unfused: Vec<Unfused>,
    named: Named,
    /// A limit that the graph met while it was built, and where.
    limit_reached: Option<(Limit, Option<Origin>)>,
    pub saturation: Saturation,
}

/// What recognition found, before there is a plan.
pub(crate) struct Findings {
    fused: Vec<Fused>,
    unfused: Vec<Unfused>,
    named: Named,
    limit_reached: Option<(Limit, Option<Origin>)>,
    saturation: Saturation,
}

impl Findings {
    pub(crate) fn new(mut egraph: EGraph, extraction: &Extraction, saturation: Saturation) -> Self {
        let graph = &extraction.graph;
        let mut chosen: Vec<(Id, NodeId)> = extraction.chosen.iter().flatten().copied().collect();
        chosen.sort_by_key(|&(member, node)| (node, member));
        let fused = fused::find(&egraph, extraction, chosen.clone());
        chosen.retain(|&(member, _)| !egraph.class(member).is_fixed);
        let named = named::find(&mut egraph, graph, &chosen);
        let unfused = unfused::find(&mut egraph, graph, &chosen);
        Self { fused, unfused, named, limit_reached: egraph.limit_reached, saturation }
    }

    /// Adds what becomes of the quantised nodes of a graph.
    pub(crate) fn add_quantised(&mut self, graph: &Graph, options: &Options) {
        for (origin, outcome) in quantised::recognise(graph, options).1 {
            match outcome {
                Ok(kind) => self.named.entry(kind).or_insert((origin, 0)).1 += 1,
                Err(reason) => {
                    let reason = format!("it is unpacked at load, since {reason}");
                    self.unfused.push(Unfused { what: "quantised weight", origin, reason, culprit: None });
                }
            }
        }
    }

    /// Pairs each region with its step, whose sources then include the nodes that the region replaced.
    pub(crate) fn attach(self, mut plan: Plan) -> (Arc<Plan>, Report) {
        let mut waiting: FxHashMap<(&str, Option<Symbol>), VecDeque<Fused>> = FxHashMap::default();
        for region in self.fused {
            waiting
                .entry((region.kind, region.origin.map(|origin| origin.name)))
                .or_default()
                .push_back(region);
        }
        let mut fused = Vec::new();
        for (position, step) in plan.steps.iter_mut().enumerate() {
            let key = (step.kind(), step.sources.first().copied());
            if let Some(region) = waiting.get_mut(&key).and_then(VecDeque::pop_front) {
                step.sources.retain(|source| !region.sources.contains(source));
                step.sources.splice(..0, region.sources.iter().copied());
                fused.push((position, region));
            }
        }
        let plan = Arc::new(plan);
        let Self { unfused, named, limit_reached, saturation, .. } = self;
        (plan.clone(), Report { plan, fused, unfused, named, limit_reached, saturation })
    }
}

impl Report {
    /// The recognised regions, in the order that they run.
    pub fn regions(&self, sizes: &Sizes) -> Vec<Region> {
        self.fused
            .iter()
            .filter_map(|(step, region)| Region::of(&self.plan.steps[*step], &region.names, sizes))
            .collect()
    }
}
