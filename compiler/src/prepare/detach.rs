//! Removes the marks that stop or steer gradients, which mean nothing once the graph is differentiated.

use std::borrow::Cow;

use einfuse_ir::{Graph, NodeId, Op, Part};
use einfuse_plan::Func;

use crate::rebuild::Rebuild;
use crate::uses::Uses;

pub fn remove(graph: &Graph) -> Cow<'_, Graph> {
    let is_mark = |id: NodeId| matches!(graph[id].op, Op::Map(Func::Detach) | Op::Get(Part::Winner));
    if !(0..graph.node_count()).any(is_mark) {
        return Cow::Borrowed(graph);
    }
    let operand = |rebuild: &mut Rebuild, id: NodeId| {
        let (node, operand) = is_mark(id).then(|| (&graph[id], rebuild.of(graph[id].args[0])))?;
        Some(match node.op {
            Op::Get(_) => rebuild.new.add(Op::Get(Part::RowMax), &[operand], node.dtype, node.len.clone()),
            _ => operand,
        })
    };
    Cow::Owned(Rebuild::run(graph, &Uses::new(graph), operand))
}
