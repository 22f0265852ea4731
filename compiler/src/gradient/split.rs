//! Cuts a differentiated graph into a forward and a backward one.

use einfuse_ir::{Binding, Graph, NodeId, Op, SEED_INPUT};
use einfuse_plan::Symbol;

use super::saved;
use crate::rebuild::Rebuild;

/// `whole` is `forward` with the gradients' nodes, inputs and outputs appended.
pub fn split(forward: &Graph, whole: &Graph) -> (Graph, Graph) {
    let (seeds, gradients) = (&whole.inputs[forward.inputs.len()..], &whole.outputs[forward.outputs.len()..]);
    let mut is_backward = vec![false; whole.node_count()];
    // By node: whether it depends on data. What follows from dropout's seed alone is cheaper to compute than to load.
    let (mut varies, seed) = (is_backward.clone(), Symbol::new(SEED_INPUT));
    seeds.iter().for_each(|seed| is_backward[seed.node] = true);
    for id in 0..whole.node_count() {
        is_backward[id] |= whole[id].args.iter().any(|&arg| is_backward[arg]);
        varies[id] = matches!(whole[id].op, Op::Input(name) if name != seed)
            || whole[id].args.iter().any(|&arg| varies[arg]);
    }
    let chosen = saved::choose(forward, whole);
    // The gradients add to the graph the statistics of each attention, which are results of the forward pass too.
    let is_chosen = |id: NodeId| {
        varies[id]
            && !is_backward[id]
            && chosen.get(id).copied().unwrap_or(matches!(whole[id].op, Op::Get(_)))
    };
    let mut is_needed = vec![false; whole.node_count()];
    gradients.iter().for_each(|gradient| is_needed[gradient.node] = true);
    for id in (0..whole.node_count()).rev() {
        if is_needed[id] && !is_chosen(id) {
            whole[id].args.iter().for_each(|&arg| is_needed[arg] = true);
        }
    }
    // A slice needs no copy of its own if the whole is saved after all.
    let is_saved =
        |id: NodeId| is_chosen(id) && !(matches!(whole[id].op, Op::View(_)) && is_needed[whole[id].args[0]]);

    let mut first = whole.clone();
    first.inputs.truncate(forward.inputs.len());
    first.outputs.truncate(forward.outputs.len());
    let mut second = Rebuild::new(whole);
    let mut is_pending = vec![false; whole.node_count()];
    for id in (0..whole.node_count()).filter(|&id| is_needed[id]) {
        let ports = if is_saved(id) { &first.outputs } else { &whole.inputs };
        let port = match ports.iter().find(|port| port.node == id) {
            Some(port) => port.clone(),
            None if is_saved(id) => {
                let name = Symbol::new(&format!("saved.{}", first.outputs.len() - forward.outputs.len()));
                first.outputs.push(Binding::new(name, vec![whole[id].len.clone()], id));
                first.outputs[first.outputs.len() - 1].clone()
            }
            None => {
                is_pending[id] = true;
                continue;
            }
        };
        let node = second.new.add(Op::Input(port.name), &[], whole[id].dtype, whole[id].len.clone());
        second.record(id, node);
        second.new.inputs.push(Binding::new(port.name, port.shape, node));
    }
    // Work that is done again waits for its first reader, or every layer's would be held at once.
    let readers = (0..whole.node_count()).filter(|&id| is_backward[id]);
    for id in readers.chain(gradients.iter().map(|gradient| gradient.node)) {
        take_with_operands(whole, id, &mut is_pending).into_iter().for_each(|id| _ = second.copy(id));
    }
    second.new.outputs =
        gradients.iter().map(|port| Binding { node: second.of(port.node), ..port.clone() }).collect();
    (first, second.new)
}

/// The pending nodes that `root` needs, itself included and in order. They are then no longer pending.
fn take_with_operands(graph: &Graph, root: NodeId, is_pending: &mut [bool]) -> Vec<NodeId> {
    let (mut taken, mut open) = (Vec::new(), vec![root]);
    while let Some(id) = open.pop() {
        if std::mem::take(&mut is_pending[id]) {
            taken.push(id);
            open.extend(&graph[id].args);
        }
    }
    taken.sort_unstable();
    taken
}
