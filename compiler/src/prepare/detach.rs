//! Removes the marks that stop gradients, which mean nothing once the graph is differentiated.

use std::borrow::Cow;

use einfuse_ir::{Graph, NodeId, Op};
use einfuse_plan::Func;

use crate::rebuild::Rebuild;
use crate::uses::Uses;

pub fn remove(graph: &Graph) -> Cow<'_, Graph> {
    let is_mark = |id: NodeId| graph[id].op == Op::Map(Func::Detach);
    if !(0..graph.node_count()).any(is_mark) {
        return Cow::Borrowed(graph);
    }
    let operand = |rebuild: &mut Rebuild, id| is_mark(id).then(|| rebuild.of(graph[id].args[0]));
    Cow::Owned(Rebuild::run(graph, &Uses::new(graph), operand))
}
