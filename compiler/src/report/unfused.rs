//! Finds out why each candidate stayed unfused, by running the rules again on what was chosen.

use egg::Id;
use einfuse_ir::{Graph, NodeId, Op, Origin};
use einfuse_plan::{Form, Func};
use rustc_hash::FxHashMap;

use crate::rewrite::Extraction;
use crate::rewrite::egraph::EGraph;
use crate::rewrite::matcher::Matcher;
use crate::rewrite::rules::{Miss, RULES};
use crate::uses::Uses;

#[derive(Clone, Debug)]
pub struct Unfused {
    /// What it is: a softmax, a product or a quotient.
    pub what: &'static str,
    pub origin: Option<Origin>,
    pub reason: String,
    /// The other node that the reason speaks of.
    pub culprit: Option<Origin>,
}

pub fn find(egraph: &mut EGraph, extraction: &Extraction) -> Vec<Unfused> {
    let graph = &extraction.graph;
    let mut chosen: Vec<(Id, NodeId)> = extraction.chosen.iter().flatten().copied().collect();
    chosen.sort_by_key(|&(member, node)| (node, member));
    chosen.retain(|&(member, _)| !egraph.class(member).is_fixed);

    let mut misses: Vec<(Id, String, NodeId)> = Vec::new();
    for &(member, node) in &chosen {
        for rule in RULES {
            if (rule.starts_at)(&egraph.operation(member).op) {
                let (mut matcher, root) = Matcher::new(egraph, &graph.facts, member);
                if let Err(Miss::Near { subject, reason }) = (rule.rewrite)(&mut matcher, &root) {
                    misses.push((subject, reason, node));
                }
            }
        }
    }
    let misses =
        misses.into_iter().rev().map(|(subject, reason, node)| (egraph.find(subject), (reason, node)));
    let mut misses: FxHashMap<Id, (String, NodeId)> = misses.collect();

    let uses = Uses::new(graph);
    let unfused = chosen.into_iter().filter_map(|(member, id)| {
        let miss = misses.remove(&egraph.find(member)).map(|(reason, other)| (reason, Some(other)));
        let (what, (reason, other)) = match &graph[id].op {
            Op::Softmax(_) => ("softmax", miss.unwrap_or_else(|| why_stored(graph, &uses, id))),
            Op::Contract(product) if product.form == Form::Plain => ("product", miss?),
            Op::Map(_) => ("quotient", miss?),
            _ => return None,
        };
        let culprit = other
            .and_then(|other| graph.origin_of(other))
            .filter(|&other| Some(other) != graph.origin_of(id));
        Some(Unfused { what, origin: graph.origin_of(id), reason, culprit })
    });
    // Next to a softmax that did not fuse, its products are the lesser news.
    let mut unfused: Vec<Unfused> = unfused.collect();
    unfused.sort_by_key(|unfused| unfused.what == "product");
    unfused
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
