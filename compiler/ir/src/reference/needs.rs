//! What the reference will need, found before it starts.

use einfuse_core::{Axis, Scalar, Sizes};
use rustc_hash::FxHashMap;

use super::evaluation_order;
use crate::{Contraction, Graph, Node, NodeId, Op};

/// While a node is evaluated, each element also has tables of addresses, or a copy in another order.
const WORKING_BYTES: i64 = 40;
const HELD_BYTES: i64 = size_of::<Scalar>() as i64;

/// How many elements or products evaluating a node takes.
pub(crate) fn work(node: &Node, sizes: &Sizes) -> i64 {
    match &node.op {
        Op::Contract(product) => points(product, sizes, |_| true),
        Op::Grouped(product) => product.terms().eval(sizes).max(node.len.eval(sizes)),
        Op::Routine(routine) => routine.operations().eval(sizes),
        _ => node.len.eval(sizes),
    }
}

/// About the most memory that [`run`](super::run) holds at once.
pub fn peak_bytes(graph: &Graph, sizes: &Sizes) -> usize {
    let roots: Vec<NodeId> = graph.outputs.iter().map(|output| output.node).collect();
    let order = evaluation_order(graph, &roots);
    let readers = order.iter().flat_map(|&id| graph[id].args.iter().map(move |&arg| (arg, id)));
    let mut last_reader: FxHashMap<NodeId, NodeId> = readers.collect();
    roots.iter().for_each(|root| _ = last_reader.remove(root));

    let bytes = |elements: i64, each: i64| i128::from(elements) * i128::from(each);
    let stored = |id: NodeId| bytes(graph[id].len.eval(sizes), HELD_BYTES);
    let (mut held, mut peak) = (0, 0);
    for id in order {
        peak = peak.max(held + bytes(laid_out(&graph[id], sizes), WORKING_BYTES));
        held += stored(id);
        for arg in &graph[id].args {
            if last_reader.get(arg) == Some(&id) {
                last_reader.remove(arg);
                held -= stored(*arg);
            }
        }
    }
    // The outputs are copied at the end.
    peak.max(held + roots.into_iter().map(stored).sum::<i128>()).try_into().unwrap_or(usize::MAX)
}

/// The elements of a node, and of the dense operands that it makes.
fn laid_out(node: &Node, sizes: &Sizes) -> i64 {
    let len = node.len.eval(sizes);
    let Op::Contract(product) = &node.op else { return len };
    let Contraction { kept, reads: [first, second], .. } = &**product;
    let a = points(product, sizes, |n| n >= *kept || first.varies_along(n) || !second.varies_along(n));
    let b = points(product, sizes, |n| n >= *kept || second.varies_along(n));
    len.saturating_add(a).saturating_add(b)
}

fn points(product: &Contraction, sizes: &Sizes, counts: impl Fn(Axis) -> bool) -> i64 {
    let extents = product.extents.iter().enumerate().filter(|&(digit, _)| counts(digit));
    extents.map(|(_, extent)| extent.eval(sizes)).fold(1, i64::saturating_mul)
}
