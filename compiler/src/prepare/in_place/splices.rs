//! Turns a chain of assignments back into scatters, which lowering does in one buffer.
//!
//! The builder spells an assignment to a slice as a concatenation, so that rules can see through it. Those that no
//! rule has removed would each copy the whole tensor.

use std::borrow::Cow;

use einfuse_ir::{Graph, NodeId, Op};

use super::trace::{runs, whole};
use crate::rebuild::Rebuild;
use crate::uses::Uses;

pub fn as_scatters(graph: &Graph) -> Cow<'_, Graph> {
    if (0..graph.node_count()).all(|id| table_of(graph, id).is_none()) {
        return Cow::Borrowed(graph);
    }
    // Views are made in a copy, only to see whether they are nodes that the graph has.
    let (uses, mut scratch) = (Uses::new(graph), graph.clone());
    Cow::Owned(Rebuild::run(graph, &uses, |rebuild, id| {
        let (table, node) = (table_of(graph, id).filter(|_| !uses.is_constant[id])?, &graph[id]);
        let pieces = node.args.iter().zip(runs(graph, id)?);
        let changed: Vec<_> =
            pieces.filter(|(piece, run)| scratch.view(table, run.clone()) != **piece).collect();
        (changed.len() < node.args.len()).then(|| {
            changed.into_iter().fold(rebuild.of(table), |table, (&piece, run)| {
                let args = [table, rebuild.of(piece)];
                rebuild.new.add(Op::Scatter(whole(run), None), &args, node.dtype, node.len.clone())
            })
        })
    }))
}

/// The latest result of an assignment that a concatenation of the same length takes a piece from.
fn table_of(graph: &Graph, id: NodeId) -> Option<NodeId> {
    matches!(graph[id].op, Op::Concat(_)).then_some(())?;
    let views = graph[id].args.iter().filter(|&&piece| matches!(graph[piece].op, Op::View(_)));
    let is_assigned = |&source: &NodeId| {
        matches!(graph[source].op, Op::Concat(_) | Op::Scatter(..)) && graph[source].len == graph[id].len
    };
    views.map(|&piece| graph[piece].args[0]).filter(is_assigned).max()
}
