//! Finds out why each candidate stayed unfused, by running the rules again on what was chosen.

use egg::Id;
use einfuse_ir::{Graph, NodeId, Op, Origin, Part};
use einfuse_plan::{Form, Func, Routine};
use rustc_hash::FxHashMap;

use super::fused::streams;
use super::obstacles::Attempts;
use crate::rewrite::egraph::EGraph;
use crate::rewrite::matcher::Matcher;
use crate::rewrite::rule::{Miss, Rule};
use crate::rewrite::rules::attention::ATTENTION;
use crate::rewrite::rules::depths::JOIN_DEPTHS;
use crate::rewrite::rules_at;
use crate::uses::Uses;

#[derive(Clone, Debug)]
pub struct Unfused {
    /// What it is, such as a softmax, a product or a quotient.
    pub what: &'static str,
    pub origin: Option<Origin>,
    pub reason: String,
    /// The other node that the reason speaks of.
    pub culprit: Option<Origin>,
    /// The size of the large intermediate that is stored because of it.
    pub bytes: Option<u64>,
    /// In the graph that was extracted.
    pub node: Option<NodeId>,
    /// Whether the reason is a rule's own.
    pub is_near_miss: bool,
}

impl Unfused {
    pub fn new(what: &'static str, origin: Option<Origin>, reason: String) -> Self {
        Self { what, origin, reason, culprit: None, bytes: None, node: None, is_near_miss: false }
    }
}

/// How far past its limits a rule is tried again. Each step may be a level of recursion.
const SPARE_STEPS: usize = 256;

pub fn find(egraph: &mut EGraph, graph: &Graph, chosen: &[(Id, NodeId)]) -> (Vec<Unfused>, Attempts) {
    let is_streamable = |member: Id| {
        egraph.class(member).rewritten_by.iter().any(|&rule| streams(rule) || rule == ATTENTION.name)
    };
    let streamable =
        chosen.iter().filter(|(member, _)| is_streamable(*member)).map(|&(_, node)| node).collect();
    let mut misses: Vec<(Id, String, NodeId)> = Vec::new();
    // Why a fold was not made matters only if its scores turn out to be stored, and to be large.
    let mut objections = Vec::new();
    for &(member, node) in chosen {
        for rule in rules_at(egraph, member).into_iter().filter(|rule| !rule.is_last) {
            if let Some(Miss::Near { subject, reason }) = miss(rule, egraph, graph, member) {
                match streams(rule.name) || rule.name == JOIN_DEPTHS.name {
                    true => objections.push((node, reason)),
                    false => misses.push((subject, reason, node)),
                }
            }
        }
    }
    let misses =
        misses.into_iter().rev().map(|(subject, reason, node)| (egraph.find(subject), (reason, node)));
    let mut misses: FxHashMap<Id, (String, NodeId)> = misses.collect();

    let uses = Uses::new(graph);
    let unfused = chosen.iter().filter_map(|&(member, id)| {
        let miss = misses.remove(&egraph.find(member)).map(|(reason, other)| (reason, Some(other)));
        let is_near_miss = miss.is_some();
        let (what, (reason, other)) = match &graph[id].op {
            Op::Softmax(_) if miss.is_none() && is_ranked(graph, &uses, id) => return None,
            Op::Softmax(_) => ("softmax", miss.unwrap_or_else(|| why_stored(graph, &uses, id))),
            Op::Contract(product) if product.form == Form::Plain => ("product", miss?),
            // It is no softmax, but what it normalises has been streamed all the same.
            Op::Map(Func::Div | Func::Mul) if graph[id].args.iter().any(|&arg| is_streamed(graph, arg)) => {
                return None;
            }
            Op::Map(Func::Div | Func::Mul) => ("quotient", miss?),
            Op::Map(_) => ("expression", miss?),
            Op::Reduce(..) => ("sum", miss?),
            Op::Concat(_) => ("concatenation", miss?),
            _ => return None,
        };
        let culprit = other
            .and_then(|other| graph.origin_of(other))
            .filter(|&other| Some(other) != graph.origin_of(id));
        Some(Unfused {
            culprit,
            node: Some(id),
            is_near_miss,
            ..Unfused::new(what, graph.origin_of(id), reason)
        })
    });
    // Products come last, because a softmax that did not fuse matters more than the products around it.
    let mut unfused: Vec<Unfused> = unfused.collect();
    unfused.sort_by_key(|unfused| unfused.what == "product");
    (unfused, Attempts { graph: graph.clone(), streaming: egraph.streaming.clone(), streamable, objections })
}

/// Why a rule does not apply at an e-node, if it does not.
///
/// Many a look-through meets its limit on the way to nothing, so a limit is blamed only if the rule applies once it
/// may go further, or if it still comes to no end.
fn miss(rule: &Rule, egraph: &mut EGraph, graph: &Graph, member: Id) -> Option<Miss> {
    let (mut matcher, root) = Matcher::new(egraph, &graph.facts, member);
    let miss = (rule.rewrite)(&mut matcher, &root).err()?;
    if matcher.limit_met.is_none() {
        return Some(miss);
    }
    let (mut matcher, root) = Matcher::new(egraph, &graph.facts, member);
    matcher.spare_steps = SPARE_STEPS;
    match ((rule.rewrite)(&mut matcher, &root), miss) {
        (Err(further), _) if matcher.spare_steps > 0 => Some(further),
        (_, Miss::Near { subject, .. }) => Some(Miss::at_limit(subject, matcher.limit_met?)),
        (_, Miss::NotThePattern) => Some(Miss::at_limit(member, matcher.limit_met?)),
    }
}

/// Whether a node is a fold's weighted values, but for views and conversions.
fn is_streamed(graph: &Graph, id: NodeId) -> bool {
    match graph[id].op {
        Op::View(_) | Op::Map(Func::Cast(_)) => is_streamed(graph, graph[id].args[0]),
        ref op => *op == Op::Get(Part::Output),
    }
}

/// Whether a softmax is sorted, or is of elements that a sort has picked, as a router's is. It is then no attention.
fn is_ranked(graph: &Graph, uses: &Uses, softmax: NodeId) -> bool {
    let is_transparent =
        |id: NodeId| matches!(graph[id].op, Op::View(_) | Op::Map(Func::Cast(_) | Func::Detach));
    let is_sort = |id: NodeId| matches!(graph[id].op, Op::Routine(Routine::Sort(_)));
    let source = |mut id: NodeId| {
        while is_transparent(id) {
            id = graph[id].args[0];
        }
        id
    };
    let scores = &graph[source(graph[softmax].args[0])];
    let is_picked =
        matches!(scores.op, Op::Gather(_)) && scores.args[1..].iter().any(|&at| is_sort(source(at)));
    is_picked || uses.live.iter().any(|&id| is_sort(id) && source(graph[id].args[0]) == softmax)
}

/// Why a softmax that no rule objects to is still computed by itself.
fn why_stored(graph: &Graph, uses: &Uses, softmax: NodeId) -> (String, Option<NodeId>) {
    let (mut pending, mut readers, mut is_output) = (vec![softmax], Vec::new(), false);
    while let Some(id) = pending.pop() {
        is_output |= uses.is_output(id);
        for &reader in uses.readers(id) {
            let is_transparent = matches!(&graph[reader].op, Op::Map(Func::Cast(_)) | Op::View(_));
            if is_transparent { &mut pending } else { &mut readers }.push(reader);
        }
    }
    let (products, others): (Vec<NodeId>, Vec<NodeId>) =
        readers.iter().partition(|&&id| matches!(graph[id].op, Op::Contract(_)));
    let reason = match (products.is_empty(), others.first()) {
        (true, None) => "it is an output, and no product reads it",
        (true, Some(&other)) if matches!(graph[other].op, Op::Map(_)) => {
            "its probabilities are changed after they are normalised, rather than read by a product"
        }
        (true, Some(_)) => "no product reads it",
        (false, Some(_)) => {
            "its probabilities have another reader and must be stored, so fusing would cost more"
        }
        (false, None) if is_output => {
            "its probabilities are an output and must be stored, so fusing would cost more"
        }
        (false, None) => "its scores or probabilities are needed elsewhere too, so fusing would cost more",
    };
    (reason.into(), others.first().or(products.first().filter(|_| !is_output)).copied())
}
