//! Traces each chosen kernel back to the nodes that it replaced and the rules that found it.

use egg::Id;
use einfuse_ir::{Graph, NodeId, Op, Origin, Part};
use einfuse_plan::{Dim, Form, Symbol};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::rewrite::Extraction;
use crate::rewrite::egraph::EGraph;
use crate::rewrite::rule::Rule;
use crate::rewrite::rules::RULES;
use crate::rewrite::rules::attention::ATTENTION;
use crate::rewrite::rules::conv::CONV;
use crate::rewrite::rules::heads::HEAD_MATMUL;

#[derive(Clone, Debug)]
pub struct Fused {
    /// The kind of its step.
    pub kind: &'static str,
    pub origin: Option<Origin>,
    /// The operands', then the result's.
    pub names: Vec<Symbol>,
    /// The model's nodes, in its order.
    pub sources: Vec<Symbol>,
    /// None if the model states the kernel outright.
    pub rules: Vec<&'static Rule>,
    /// The traffic of writing, and reading back, the values that no longer exist.
    pub bytes_saved: Dim,
}

pub fn find(egraph: &EGraph, extraction: &Extraction, mut chosen: Vec<(Id, NodeId)>) -> Vec<Fused> {
    let graph = &extraction.graph;
    let outputs = graph.outputs.iter().rev().map(|output| (under_views(graph, output.node), output.name));
    let outputs: FxHashMap<NodeId, Symbol> = outputs.collect();
    chosen.dedup_by_key(|&mut (_, node)| node);

    let regions = chosen.into_iter().filter_map(|(member, id)| {
        let (kind, rule, operands) = match &graph[id].op {
            Op::Get(Part::Output) => ("attention", &ATTENTION, &graph[graph[id].args[0]].args[..3]),
            Op::Contract(product) if product.form == Form::PerHead => {
                ("head_matmul", &HEAD_MATMUL, &graph[id].args[..])
            }
            Op::Contract(product) if product.form != Form::Plain => ("conv", &CONV, &graph[id].args[..]),
            _ => return None,
        };
        let names = operands.iter().map(|&operand| name(graph, under_views(graph, operand)));
        let names = names.chain([outputs.get(&id).copied().unwrap_or_else(|| name(graph, id))]).collect();
        let (sources, mut rules, bytes_saved) = replaced(egraph, extraction, member, &terms(graph, id));
        rules
            .retain(|other| [&ATTENTION, &CONV, &HEAD_MATMUL].iter().all(|kernel| kernel.name != other.name));
        rules.extend(egraph.history(member).parent.map(|_| rule));
        Some(Fused { kind, origin: graph.origin_of(id), names, sources, rules, bytes_saved })
    });
    regions.collect()
}

/// How many terms a kernel's products have.
fn terms(graph: &Graph, id: NodeId) -> Vec<Dim> {
    match (&graph[id].op, &graph[graph[id].args[0]].op) {
        (Op::Contract(product), _) => vec![product.extents.iter().product()],
        (_, Op::Attention(attention)) => [&attention.depth, &attention.width]
            .into_iter()
            .filter(|inner| !inner.is_empty())
            .map(|inner| {
                attention.size(&[&attention.batch[..], &attention.queries, &attention.keys, inner].concat())
            })
            .collect(),
        _ => Vec::new(),
    }
}

fn under_views(graph: &Graph, mut id: NodeId) -> NodeId {
    while let Op::View(_) = graph[id].op {
        id = graph[id].args[0];
    }
    id
}

/// The model's name for a value, or for the first thing that it is made from.
fn name(graph: &Graph, mut id: NodeId) -> Symbol {
    let origin = graph.origin_of(id).map(|origin| origin.name);
    while graph.name_of(id).is_none() && matches!(graph[id].op, Op::Concat(_) | Op::View(_)) {
        id = graph[id].args[0];
    }
    graph.name_of(id).or(origin).unwrap_or_else(|| Symbol::new("value"))
}

/// Walks down from everything that a rule started at on the way to the kernel, through the classes that died.
fn replaced(
    egraph: &EGraph,
    extraction: &Extraction,
    kernel: Id,
    terms: &[Dim],
) -> (Vec<Symbol>, Vec<&'static Rule>, Dim) {
    let ancestors = std::iter::successors(Some(kernel), |&member| egraph.history(member).parent);
    let mut pending: Vec<Id> = ancestors.map(|member| egraph.find(member)).collect();
    let mut seen: FxHashSet<Id> = pending.iter().copied().collect();
    let (mut imported, mut rules, mut bytes_saved) = (Vec::new(), Vec::new(), Dim::ZERO);
    while let Some(class) = pending.pop() {
        rules.extend_from_slice(&egraph.class(class).rewritten_by);
        for member in egraph.class(class).members.iter().map(|&id| egraph.member(id)) {
            let is_dead = |&arg: &Id| extraction.of(egraph, arg).is_none() && !egraph.class(arg).is_fixed;
            pending.extend(member.args.iter().copied().filter(is_dead).filter(|&arg| seen.insert(arg)));
            if egraph.history(member.id).parent.is_none() {
                imported.push(member.id);
                // No compiler would store the terms of a product that is written as a multiplication and a sum.
                let is_stored =
                    !matches!(member.operation.op, Op::View(_)) && !terms.contains(&member.operation.len);
                if extraction.of(egraph, class).is_none() && is_stored {
                    bytes_saved =
                        bytes_saved + &member.operation.len * (2 * member.operation.dtype.size() as i64);
                }
            }
        }
    }
    imported.sort_unstable();
    let sources: indexmap::IndexSet<Symbol> =
        imported.iter().filter_map(|&id| Some(egraph.history(id).origin?.name)).collect();
    (
        sources.into_iter().collect(),
        RULES.iter().copied().filter(|rule| rules.contains(&rule.name)).collect(),
        bytes_saved,
    )
}
