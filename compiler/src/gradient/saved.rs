//! Chooses the values that the forward pass saves for the backward one.
//!
//! It saves the results of kernels, and what it stores for kernels to read. Other pointwise work is done again wherever
//! that reads no more memory, and so a dropout mask, a norm's centred input and a widened copy are never saved.

use einfuse_ir::{Graph, NodeId, Op};
use smallvec::SmallVec;

use crate::uses::Uses;

/// Recomputing a value from this many tensors reads more than loading it would, whatever their types.
const MANY_SOURCES: usize = 9;

/// By node of `forward`: whether it is saved if the backward pass needs it. `whole` has the gradients too.
pub fn choose(forward: &Graph, whole: &Graph) -> Vec<bool> {
    let (uses, all_uses) = (Uses::new(forward), Uses::new(whole));
    let is_stored = stored_anyway(forward, &uses);
    let size = |id: NodeId| forward[id].dtype.size();
    let mut is_saved = vec![false; forward.node_count()];
    // By node: the inputs and saved values that the backward pass would read for it, less those that are broadcast.
    let mut sources: Vec<SmallVec<[NodeId; 2]>> = vec![SmallVec::new(); forward.node_count()];
    for &id in uses.live.iter().filter(|&&id| !uses.is_constant[id]) {
        let node = &forward[id];
        let mut read: SmallVec<[NodeId; 2]> = SmallVec::new();
        for &source in node.args.iter().flat_map(|&arg| &sources[arg]) {
            if read.len() < MANY_SOURCES && !read.contains(&source) {
                read.push(source);
            }
        }
        is_saved[id] = match &node.op {
            Op::Input(_) | Op::Scalar(_) | Op::Index(_) => false,
            // Where a rotation replaces the Q and K of one product, V is all of it that the backward pass reads.
            Op::View(_) => {
                let whole = node.args[0];
                let parts = uses.readers(whole).iter().filter(|&&part| is_stored[part]);
                let kept =
                    parts.fold(0_i64, |total, &part| total.saturating_add(forward[part].len.generous()));
                is_stored[id] && is_saved[whole] && kept <= forward[whole].len.generous() / 2
            }
            Op::Map(_) => {
                // A residual stream would otherwise be summed again from all the branches before it.
                let is_dear =
                    uses.is_shared(forward, id) && read.iter().copied().map(size).sum::<usize>() > size(id);
                // Saving a product after its bias, or a mean rather than a sum, costs no more and leaves less to do.
                let replaces_source = matches!(read[..], [source] if is_saved[source]
                    && !is_stored[source]
                    && all_uses.sole_reader(source) == Some(id)
                    && size(id) <= size(source));
                is_stored[id] || is_dear || replaces_source
            }
            _ => true,
        };
        sources[id] = match &node.op {
            Op::View(view) if view.broadcasts() => SmallVec::new(),
            op if is_saved[id] || matches!(op, Op::Input(_)) => [id].into_iter().collect(),
            _ => read,
        };
    }
    is_saved
}

/// By node: whether the forward pass stores it for a product to read, or to broadcast it. Attention computes the
/// operands of its scores in place, however they are broadcast.
fn stored_anyway(graph: &Graph, uses: &Uses) -> Vec<bool> {
    let mut is_stored = vec![false; graph.node_count()];
    let is_attention = |&reader: &NodeId| matches!(graph[reader].op, Op::Attention(_));
    for &id in uses.live.iter().rev() {
        let args = &graph[id].args;
        let operands = match &graph[id].op {
            Op::Attention(fold) => &args[..fold.matrices()],
            Op::Contract(_) | Op::Grouped(_) => args,
            Op::View(_) if is_stored[id] => args,
            Op::View(_) if uses.is_adjusted_input(graph, args[0]) => &[],
            Op::View(view) if view.broadcasts() && !uses.readers(id).iter().any(is_attention) => args,
            _ => &[],
        };
        operands.iter().for_each(|&arg| is_stored[arg] = true);
    }
    is_stored
}
