//! What became of each candidate region, and why.

mod explain;
mod fused;
mod named;
mod obstacles;
mod spec;
mod stored;
mod unfused;

use std::collections::VecDeque;
use std::sync::Arc;

use egg::Id;
use einfuse_ir::limits::Limit;
use einfuse_ir::{NodeId, Origin};
use einfuse_plan::{Dim, Plan, Sizes, Symbol};
use rustc_hash::FxHashMap;

pub use self::explain::{Reason, Verdict};
use self::fused::Fused;
use self::named::Named;
use self::obstacles::Attempts;
pub use self::spec::{AttentionSpec, ConvSpec, FoldOp, FoldSpec, HeadMatmulSpec, Mask, Region};
use self::unfused::Unfused;
use crate::prepare::quantised;
use crate::rewrite::egraph::EGraph;
use crate::rewrite::{Extraction, Saturation};
use crate::uses::Uses;

#[derive(Clone, Debug)]
pub struct Report {
    plan: Arc<Plan>,
    /// The plan for the gradients, if they have one of their own.
    pub(crate) backward: Option<Arc<Plan>>,
    /// With the position of each one's step.
    fused: Vec<(usize, Fused)>,
    unfused: Vec<Unfused>,
    attempts: Attempts,
    named: Named,
    /// A limit that the graph met while it was built, and where.
    limit_reached: Option<(Limit, Option<Origin>)>,
    pub saturation: Saturation,
}

/// What recognition found, before there is a plan.
pub(crate) struct Findings {
    fused: Vec<Fused>,
    /// One for each product that is streamed through other folds than attention, with the nodes that made them.
    folds: Vec<(Vec<Symbol>, Fused)>,
    unfused: Vec<Unfused>,
    attempts: Attempts,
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
        let folds = fused::find_folds(&egraph, extraction, &chosen);
        chosen.retain(|&(member, _)| !egraph.class(member).is_fixed);
        let named = named::find(&mut egraph, graph, &chosen);
        let (unfused, attempts) = unfused::find(&mut egraph, graph, &chosen);
        Self { fused, folds, unfused, attempts, named, limit_reached: egraph.limit_reached, saturation }
    }

    /// Adds what became of the quantised nodes of a graph.
    pub(crate) fn add_quantised(&mut self, outcomes: Vec<quantised::Outcome>) {
        for (origin, outcome) in outcomes {
            match outcome {
                Ok(kind) => self.named.entry(kind).or_insert((origin, 0)).1 += 1,
                Err(reason) => {
                    let reason = format!("it is unpacked at load, since {reason}");
                    self.unfused.push(Unfused::new("quantised weight", origin, reason));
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
        let (mut fused, mut folds) = (Vec::new(), self.folds);
        for (position, step) in plan.steps.iter_mut().enumerate() {
            let key = (step.kind(), step.sources.first().copied());
            let region = if key.0 == "fold" {
                let is_own = |makers: &[Symbol]| {
                    makers.is_empty() || makers.iter().any(|name| step.sources.contains(name))
                };
                let fold = folds.iter_mut().find(|(makers, _)| is_own(makers));
                // A product may be folded by several steps, and the first is credited with what that saves.
                fold.map(|(_, fold)| Fused {
                    bytes_saved: std::mem::replace(&mut fold.bytes_saved, Dim::ZERO),
                    ..fold.clone()
                })
            } else {
                waiting.get_mut(&key).and_then(VecDeque::pop_front)
            };
            if let Some(region) = region {
                step.sources.retain(|source| !region.sources.contains(source));
                step.sources.splice(..0, region.sources.iter().copied());
                fused.push((position, region));
            }
        }
        let plan = Arc::new(plan);
        let Self { unfused, attempts, named, limit_reached, saturation, .. } = self;
        (
            plan.clone(),
            Report { plan, backward: None, fused, unfused, attempts, named, limit_reached, saturation },
        )
    }
}

impl Report {
    /// The recognised regions, in the order that they run.
    pub fn regions(&self, sizes: &Sizes) -> Vec<Region> {
        self.fused
            .iter()
            .filter_map(|(step, region)| Region::of(&self.plan, *step, &region.names, sizes))
            .collect()
    }

    /// The candidates that stayed unfused, with the intermediates that are large at these sizes.
    fn unfused(&self, sizes: &Sizes) -> Vec<Unfused> {
        let (mut entries, uses) = (self.unfused.clone(), Uses::new(&self.attempts.graph));
        let forward = stored::find(&self.plan, sizes);
        forward.iter().for_each(|stored| self.attempts.report(&uses, stored, sizes, &mut entries));
        // The gradient of a stored intermediate is stored too, for the same reason.
        let is_new =
            |gradient: &stored::Stored| forward.iter().all(|own| own.writers.is_disjoint(&gradient.writers));
        let gradients = self.backward.iter().flat_map(|plan| stored::find(plan, sizes)).filter(is_new);
        entries.extend(gradients.map(|stored| self.attempts.gradient(&stored)));
        entries
    }
}
