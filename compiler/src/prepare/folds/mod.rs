//! Tidies the streamed folds that extraction chose, before they are differentiated.

mod operands;
mod siblings;

use einfuse_ir::{Graph, Op};
use einfuse_plan::{Sizes, Symbol};

use crate::options::Options;

pub fn arrange(mut graph: Graph, options: &Options, sizes: &Sizes, trained: &[Symbol]) -> Graph {
    if !(0..graph.node_count()).any(|id| matches!(graph[id].op, Op::Attention(_))) {
        return graph;
    }
    while let Some(merged) = siblings::merge_pair(&graph, !trained.is_empty()) {
        graph = merged;
    }
    operands::absorb(&graph, options, sizes, trained).unwrap_or(graph)
}
