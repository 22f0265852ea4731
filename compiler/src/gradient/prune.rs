//! Removes the work that follows from gradients which were not given.
//!
//! Giving zeros instead would not do, since 0 times an infinite slope is NaN.

use einfuse_ir::{Binding, Graph, NodeId, Op};
use einfuse_plan::{Func, Symbol};

use super::{OUTPUT_GRADIENT, splat};
use crate::rebuild::Rebuild;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// A value of the forward pass, or one computed from those alone.
    Primal,
    /// A gradient that only absent ones contribute to. Gradients are linear in each other, so it is zero.
    Absent,
    Given,
}

/// A backward graph without the inputs `absent`, and without the inputs and outputs that only they gave a purpose.
pub fn prune(backward: &Graph, absent: &[Symbol]) -> Graph {
    let mut roles = vec![Role::Primal; backward.node_count()];
    let mut pruned = Rebuild::new(backward);
    for id in backward.live() {
        let node = &backward[id];
        roles[id] = match node.op {
            Op::Input(name) if absent.contains(&name) => Role::Absent,
            Op::Input(name) if name.to_string().starts_with(OUTPUT_GRADIENT) => Role::Given,
            _ => node.args.iter().map(|&arg| roles[arg]).max().unwrap_or(Role::Primal),
        };
        let present: Vec<NodeId> =
            node.args.iter().copied().filter(|&arg| roles[arg] != Role::Absent).collect();
        let replacement = match present[..] {
            _ if roles[id] == Role::Absent => splat(&mut pruned.new, node.dtype, node.len.clone(), 0.0),
            [term] if node.op == Op::Map(Func::Add) => pruned.of(term),
            _ => pruned.copy(id),
        };
        pruned.record(id, replacement);
    }
    let is_present = |port: &&Binding| roles[port.node] != Role::Absent;
    let moved = |port: &Binding| Binding { node: pruned.of(port.node), ..port.clone() };
    let outputs = backward.outputs.iter().filter(is_present).map(moved).collect();
    let inputs: Vec<Binding> = backward.inputs.iter().filter(is_present).map(moved).collect();
    let mut graph = pruned.new;
    graph.outputs = outputs;
    let read = graph.live();
    graph.inputs = inputs.into_iter().filter(|port| read.binary_search(&port.node).is_ok()).collect();
    graph
}
