//! Applies the rules to an e-graph until they find nothing new.

use egg::Id;
use einfuse_ir::{Facts, Graph};
use einfuse_plan::Sizes;

use super::egraph::EGraph;
use super::matcher::Matcher;
use super::rule::Rule;
use super::rules::RULES;
use super::streaming::Streaming;
use crate::options::Options;

/// Real models grow by a fraction and settle in two passes, so these only stop a runaway.
const GROWTH_LIMIT: usize = 16;
const SPARE_NODES: usize = 10_000;
const PASS_LIMIT: usize = 16;

/// How saturation went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Saturation {
    pub passes: usize,
    pub imported_nodes: usize,
    pub nodes: usize,
    /// Whether a limit on size or passes ended it. The plan is then still right, but may be less fused than it could be.
    pub stopped_at_limit: bool,
}

/// Applies every rule until none adds anything.
///
/// E-nodes are visited in the model's order, and what a rule adds is visited before moving on, so a chain of
/// rules usually completes in one pass. There is no time limit: a plan must not depend on the machine.
pub fn saturate(
    graph: &Graph,
    is_for_gradients: bool,
    options: &Options,
    sizes: &Sizes,
) -> (EGraph, Saturation) {
    let mut egraph = EGraph::import(graph, Streaming::new(graph, options, sizes));
    egraph.is_for_gradients = is_for_gradients;
    let imported_nodes = egraph.size();
    let node_limit = imported_nodes * GROWTH_LIMIT + SPARE_NODES;
    let (mut passes, mut changed) = (0, true);
    while changed && passes < PASS_LIMIT && egraph.size() < node_limit {
        (passes, changed) = (passes + 1, false);
        for start in 0..egraph.size() {
            let mut pending = vec![start];
            while let Some(id) = pending.pop().filter(|_| egraph.size() < node_limit) {
                let before = egraph.size();
                for rule in rules_at(&egraph, id.into()).into_iter().filter(|rule| !rule.is_last) {
                    changed |= apply(rule, &mut egraph, &graph.facts, id.into());
                }
                pending.extend((before..egraph.size()).rev());
            }
        }
        egraph.rebuild();
    }
    egraph.settled = egraph.size();
    let mut id = 0;
    while id < egraph.size() && egraph.size() < node_limit {
        for rule in rules_at(&egraph, id.into()).into_iter().filter(|rule| rule.is_last) {
            apply(rule, &mut egraph, &graph.facts, id.into());
        }
        id += 1;
    }
    egraph.rebuild();
    let saturation = Saturation { passes, imported_nodes, nodes: egraph.size(), stopped_at_limit: changed };
    (egraph, saturation)
}

/// The rules to try at an e-node. Work on weights alone is done once, so it is not worth rewriting.
pub fn rules_at(egraph: &EGraph, root: Id) -> Vec<&'static Rule> {
    let (op, is_fixed) = (&egraph.operation(root).op, egraph.class(root).is_fixed);
    RULES.iter().copied().filter(|rule| !is_fixed && (rule.starts_at)(op)).collect()
}

/// Whether the rule found a new equality.
fn apply(rule: &Rule, egraph: &mut EGraph, facts: &Facts, root: Id) -> bool {
    let before = egraph.size();
    let (mut matcher, found) = Matcher::new(egraph, facts, root);
    let Ok(result) = (rule.rewrite)(&mut matcher, &found) else { return false };
    let result = matcher.convert(&result, found.member.operation.dtype);
    let class = matcher.lay_out(&result, &[matcher.whole]);
    if matcher.is_only_for_matching && usize::from(class) >= before {
        egraph.supersede(class);
    }
    if rule.is_terminal && usize::from(class) >= before {
        egraph.hide_from_rules(class);
    }
    if rule.supersedes {
        egraph.supersede(root);
    }
    egraph.union(root, class, rule.name)
}
