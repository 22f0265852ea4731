//! Traces each chosen kernel back to the nodes that it replaced and the rules that found it.

use egg::Id;
use einfuse_ir::{Graph, NodeId, Op, Origin, Part};
use einfuse_plan::{Dim, Form, Symbol};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::rewrite::Extraction;
use crate::rewrite::egraph::EGraph;
use crate::rewrite::rule::Rule;
use crate::rewrite::rules::RULES;
use crate::rewrite::rules::association::ASSOCIATE;
use crate::rewrite::rules::attention::ATTENTION;
use crate::rewrite::rules::conv::CONV;
use crate::rewrite::rules::heads::HEAD_MATMUL;

#[derive(Clone, Debug)]
pub struct Fused {
    /// The kind of its step.
    pub kind: &'static str,
    pub origin: Option<Origin>,
    /// The operands', then the result's. A fold has none here, and takes those of its step's buffers.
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
            Op::Get(Part::Output) if graph[graph[id].args[0]].op.fold()?.is_softmax_attention() => {
                ("attention", &ATTENTION, &graph[graph[id].args[0]].args[..3])
            }
            Op::Contract(product) if product.form == Form::PerHead => {
                ("head_matmul", &HEAD_MATMUL, &graph[id].args[..])
            }
            Op::Contract(product) if product.form != Form::Plain => ("conv", &CONV, &graph[id].args[..]),
            _ => return None,
        };
        let names = operands.iter().map(|&operand| name(graph, under_views(graph, operand)));
        let names = names.chain([outputs.get(&id).copied().unwrap_or_else(|| name(graph, id))]).collect();
        let (sources, mut rules, bytes_saved) = replaced(egraph, extraction, &[member], &terms(graph, id));
        rules.retain(|other| !streams(other.name));
        rules.extend(egraph.history(member).parent.map(|_| rule));
        Some(Fused { kind, origin: graph.origin_of(id), names, sources, rules, bytes_saved })
    });
    regions.collect()
}

/// The folds of each product together, since they may yet be merged, with the names of the nodes that made them.
pub fn find_folds(
    egraph: &EGraph,
    extraction: &Extraction,
    chosen: &[(Id, NodeId)],
) -> Vec<(Vec<Symbol>, Fused)> {
    let graph = &extraction.graph;
    let mut products: IndexMap<[NodeId; 2], Vec<(Id, NodeId)>> = IndexMap::new();
    for &(member, id) in chosen.iter().filter(|(_, id)| matches!(graph[*id].op, Op::Get(_))) {
        let fold = &graph[graph[id].args[0]];
        if fold.op.fold().is_some_and(|fold| !fold.is_softmax_attention()) {
            let (q, k) = (fold.args[0], fold.args[1]);
            products.entry([q.min(k), q.max(k)]).or_default().push((member, id));
        }
    }
    let regions = products.into_values().map(|results| {
        let (members, results): (Vec<Id>, Vec<NodeId>) = results.into_iter().unzip();
        let makers =
            results.iter().flat_map(|&id| [id, graph[id].args[0]]).filter_map(|id| graph.origin_of(id));
        let (sources, rules, bytes_saved) = replaced(egraph, extraction, &members, &terms(graph, results[0]));
        let origin = graph.origin_of(results[0]);
        let region = Fused { kind: "fold", origin, names: Vec::new(), sources, rules, bytes_saved };
        (makers.map(|origin| origin.name).collect(), region)
    });
    regions.collect()
}

/// Whether a rule makes a fold other than attention.
pub fn streams(rule: &str) -> bool {
    rule.starts_with("fold-")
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

pub fn under_views(graph: &Graph, mut id: NodeId) -> NodeId {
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
    results: &[Id],
    terms: &[Dim],
) -> (Vec<Symbol>, Vec<&'static Rule>, Dim) {
    let ancestors =
        |&result: &Id| std::iter::successors(Some(result), |&member| egraph.history(member).parent);
    let mut seen = FxHashSet::default();
    let mut pending: Vec<Id> = results.iter().flat_map(ancestors).map(|member| egraph.find(member)).collect();
    pending.retain(|&class| seen.insert(class));
    let (mut imported, mut rules, mut bytes_saved) = (Vec::new(), Vec::<&str>::new(), Dim::ZERO);
    while let Some(class) = pending.pop() {
        // A fold of a value that nothing needs any more is no part of the kernel.
        let is_live = extraction.of(egraph, class).is_some();
        rules.extend(egraph.class(class).rewritten_by.iter().filter(|rule| is_live || !streams(rule)));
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
    let sources: IndexSet<Symbol> =
        imported.iter().filter_map(|&id| Some(egraph.history(id).origin?.name)).collect();
    // Another kernel, or another grouping, was only an alternative.
    rules
        .retain(|&rule| [&ATTENTION, &CONV, &HEAD_MATMUL, &ASSOCIATE].iter().all(|other| other.name != rule));
    (
        sources.into_iter().collect(),
        RULES.iter().copied().filter(|rule| rules.contains(&rule.name)).collect(),
        bytes_saved,
    )
}
