//! Keeps a 16-bit running total in `f32` wherever it passes through memory. Rounded after each term, a sum of ones
//! stalls at 256 in `bf16`.
//!
//! Reductions, scans and products need nothing here: their totals are in registers.

use std::borrow::Cow;

use einfuse_ir::{Graph, NodeId, Op};
use einfuse_plan::{DType, Func, Reduction};

use crate::rebuild::Rebuild;
use crate::uses::Uses;

/// A sum of no more terms than this, such as a bias and a residual, gains too little to pay for the traffic.
const FEW_TERMS: usize = 8;

pub fn widen(graph: &Graph) -> Cow<'_, Graph> {
    let uses = Uses::new(graph);
    let is_total = totals(graph, &uses);
    if !is_total.contains(&true) {
        return Cow::Borrowed(graph);
    }
    let mut wide = vec![None; graph.node_count()];
    Cow::Owned(Rebuild::run(graph, &uses, |rebuild, id| {
        let node = is_total[id].then(|| &graph[id])?;
        let mut args: Vec<NodeId> = node.args.iter().map(|&arg| rebuild.of(arg)).collect();
        // A scatter's positions come after its two terms.
        for (arg, &old) in args.iter_mut().zip(&node.args[..2]) {
            let partial_total = wide[old].filter(|_| uses.sole_reader(old).is_some());
            *arg = partial_total.unwrap_or_else(|| rebuild.new.map(Func::Cast(DType::F32), &[*arg]));
        }
        let total = *wide[id].insert(rebuild.new.add(node.op.clone(), &args, DType::F32, node.len.clone()));
        Some(rebuild.new.map(Func::Cast(node.dtype), &[total]))
    }))
}

/// By node: whether it is a 16-bit scatter that accumulates, or an addition in a long 16-bit sum, as that of the
/// gradients of a weight which a loop uses again and again.
fn totals(graph: &Graph, uses: &Uses) -> Vec<bool> {
    let is_narrow = |id: NodeId| matches!(graph[id].dtype, DType::F16 | DType::Bf16);
    let adds = |id: NodeId| is_narrow(id) && matches!(graph[id].op, Op::Map(Func::Add | Func::Sub));
    let whole_of = |id: NodeId| uses.sole_reader(id).filter(|&reader| adds(id) && adds(reader));

    let mut additions = vec![0; graph.node_count()];
    for &id in uses.live.iter().filter(|&&id| adds(id)) {
        additions[id] += 1;
        if let Some(whole) = whole_of(id) {
            additions[whole] += additions[id];
        }
    }
    let mut is_total = vec![false; graph.node_count()];
    for &id in uses.live.iter().rev() {
        is_total[id] = match graph[id].op {
            Op::Scatter(_, Some(Reduction::Sum | Reduction::Product)) => is_narrow(id),
            _ => whole_of(id).map_or(additions[id] >= FEW_TERMS, |whole| is_total[whole]),
        };
    }
    is_total
}
