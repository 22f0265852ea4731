//! Looks elements up before the work that is done on each row, rather than after it.
//!
//! A loss reads one log-probability from each row. It then reads one logit and the row's statistics instead, and the
//! log-probabilities are never stored.

use std::borrow::Cow;

use einfuse_ir::{Addressing, Graph, NodeId, Op};
use einfuse_plan::Affine;

use crate::rebuild::Rebuild;
use crate::uses::{Uses, only_widens};

/// The most operations that one lookup moves past.
const DEEPEST: usize = 8;

pub fn hoist(graph: &Graph) -> Cow<'_, Graph> {
    let table_of = |id: NodeId| match &graph[id].op {
        Op::Gather(addressing) if matches!(graph[graph[id].args[0]].op, Op::Map(_)) => {
            Some((graph[id].args[0], addressing))
        }
        _ => None,
    };
    if (0..graph.node_count()).all(|id| table_of(id).is_none()) {
        return Cow::Borrowed(graph);
    }
    let uses = Uses::new(graph);
    Cow::Owned(Rebuild::run(graph, &uses, |rebuild, id| {
        let (table, addressing) = table_of(id)?;
        let [taken, elements] = graph[id].len.generous_with(&graph[table].len);
        (taken < elements).then(|| pick(rebuild, &uses, id, table, addressing, 0))
    }))
}

/// The elements of `table` at `addressing`, with the positions of `gather`.
fn pick(
    rebuild: &mut Rebuild,
    uses: &Uses,
    gather: NodeId,
    table: NodeId,
    addressing: &Addressing,
    depth: usize,
) -> NodeId {
    let (graph, node) = (rebuild.old, &rebuild.old[table]);
    let Some(operands) = operands(graph, uses, table, addressing).filter(|_| depth < DEEPEST) else {
        let args = [table].into_iter().chain(graph[gather].args[1..].iter().copied());
        let args: Vec<NodeId> = args.map(|arg| rebuild.of(arg)).collect();
        return rebuild.new.add(Op::Gather(addressing.clone()), &args, node.dtype, graph[gather].len.clone());
    };
    let picked = operands.into_iter().map(|(source, at)| match is_looked_up(&at) {
        true => pick(rebuild, uses, gather, source, &at, depth + 1),
        false => rebuild.new.view(rebuild.of(source), at.base),
    });
    let picked: Vec<NodeId> = picked.collect();
    rebuild.new.add(node.op.clone(), &picked, node.dtype, graph[gather].len.clone())
}

/// Where the operands of a pointwise table are read, if just one of them needs the lookup and nothing else needs the
/// table in memory.
fn operands(graph: &Graph, uses: &Uses, table: NodeId, at: &Addressing) -> Option<Vec<(NodeId, Addressing)>> {
    let can_recompute =
        |&reader: &NodeId| matches!(graph[reader].op, Op::Map(_) | Op::Reduce(..) | Op::Gather(_));
    // A widened copy is never stored: each reader loads its source.
    let is_shared = !only_widens(graph, table) && !uses.readers(table).iter().all(can_recompute);
    let is_stored = uses.is_constant[table] || uses.is_output(table) || is_shared;
    (matches!(graph[table].op, Op::Map(_)) && !is_stored).then_some(())?;
    let operands: Vec<_> =
        graph[table].args.iter().map(|&arg| under_views(graph, arg, at)).collect::<Option<_>>()?;
    (operands.iter().filter(|(_, at)| is_looked_up(at)).count() == 1).then_some(operands)
}

fn is_looked_up(at: &Addressing) -> bool {
    at.axes.iter().any(|(_, stride)| !stride.is_zero())
}

/// The same elements, as addresses in the node that `id` is a view of.
fn under_views(
    graph: &Graph,
    id: NodeId,
    Addressing { base, axes }: &Addressing,
) -> Option<(NodeId, Addressing)> {
    let mut space = graph.space(&base.extents);
    let looked_up: Vec<_> =
        axes.iter().map(|(extent, stride)| (space.add(extent.clone()), stride.clone())).collect();
    let (source, index) =
        graph.look_through(&mut space, id, base.index.clone() + &Affine::new(0, looked_up.clone()));
    let is_whole = looked_up.iter().all(|&(digit, _)| space.leaves(&[digit]) == [digit]);
    (is_whole && !matches!(graph[source].op, Op::View(_))).then_some(())?;
    let index = space.normal(&index);
    let axes =
        looked_up.iter().map(|&(digit, _)| (space.extent(digit).clone(), index.stride(digit))).collect();
    let base = space.access(&Vec::from_iter(0..base.extents.len()), &index);
    Some((source, Addressing { base, axes }))
}
