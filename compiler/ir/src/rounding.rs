//! Where a 16-bit float must be rounded.
//!
//! Arithmetic on 16-bit floats is done in `f32`, and most results never need to be rounded. But a program can tell in
//! two ways: by a decision that the extra bits would change, such as a test for infinity, and by setting a stored
//! value beside something that was computed from it, as a compensated sum does.

use einfuse_core::{Func, Reduction, Routine};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Fold, Graph, NodeId, Op};

/// The 16-bit nodes whose readers must see them rounded, of `nodes`, which are in order and hold all their operands.
pub fn observed(
    graph: &Graph,
    nodes: &[NodeId],
    stored: impl IntoIterator<Item = NodeId>,
) -> FxHashSet<NodeId> {
    let mut inexact = FxHashSet::default();
    for &id in nodes.iter().filter(|&&id| graph[id].dtype.is_half()) {
        let may_have_extra_bits = match (&graph[id].op, chosen_from(graph, id)) {
            (Op::Input(_) | Op::Const(_) | Op::Map(Func::Cast(_)), []) => false,
            (Op::Scalar(number), _) => graph[id].dtype.round(number.to_f64()) != number.to_f64(),
            (_, []) => true,
            (_, sources) => sources.iter().any(|source| inexact.contains(source)),
        };
        inexact.extend(may_have_extra_bits.then_some(id));
    }
    if !inexact.is_empty() {
        let (deciding, shared) = (deciding(graph, nodes), stored_and_read(graph, nodes, stored));
        inexact.retain(|id| deciding.contains(id) || shared.contains(id));
    }
    inexact
}

/// The operands that a node takes its elements from, if it makes no new magnitudes. Rounding commutes with it.
fn chosen_from(graph: &Graph, id: NodeId) -> &[NodeId] {
    let (node, args) = (&graph[id], &graph[id].args[..]);
    match node.op {
        Op::View(_) | Op::Concat(_) | Op::Reduce(Fold::Plain(Reduction::Max | Reduction::Min), _) => args,
        Op::Map(Func::Neg | Func::Abs | Func::Max | Func::Min | Func::Detach) => args,
        Op::Map(Func::Select) => &args[1..],
        Op::Map(Func::Cast(to)) if to == graph[args[0]].dtype || widens(graph, id) => args,
        Op::Gather(_) => &args[..1],
        Op::Scatter(_, None) => &args[..2],
        _ => &[],
    }
}

fn widens(graph: &Graph, id: NodeId) -> bool {
    let Op::Map(Func::Cast(to)) = graph[id].op else { return false };
    let from = graph[graph[id].args[0]].dtype;
    from.is_float() && to.is_float() && from.size() < to.size()
}

/// How near a value is to a decision.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// It leads to one by plain arithmetic, as in `floor(255·x + 0.5)`.
    Term,
    Operand,
}

/// The nodes that are compared, made whole or widened into an output, and their terms. A product is no term, since
/// its bias or scale belongs to its `f32` sum, and nor is a number, which an operator may hold more precisely.
fn deciding(graph: &Graph, nodes: &[NodeId]) -> FxHashSet<NodeId> {
    let mut roles: FxHashMap<NodeId, Role> = FxHashMap::default();
    let outputs = graph.outputs.iter().map(|output| match graph[output.node].op {
        Op::View(_) => graph[output.node].args[0],
        _ => output.node,
    });
    roles.extend(outputs.filter(|&id| widens(graph, id)).map(|id| (id, Role::Term)));

    let mut deciding = FxHashSet::default();
    for &id in nodes.iter().rev() {
        let (node, own, sources) = (&graph[id], roles.get(&id).copied(), chosen_from(graph, id));
        let can_be_term = !node.op.is_product() && !matches!(node.op, Op::Get(_) | Op::Scalar(_));
        if sources.is_empty() && own.is_some_and(|role| role == Role::Operand || can_be_term) {
            deciding.insert(id);
        }
        let (args, role) = match node.op {
            Op::Map(func) if func.is_discontinuous() => (&node.args[..], Role::Operand),
            Op::Routine(Routine::Sort(_)) => (&node.args[..], Role::Operand),
            // Its gradient finds the winners by comparing them with the result.
            Op::Scatter(_, Some(Reduction::Max | Reduction::Min)) => (&node.args[..2], Role::Operand),
            _ if own.is_none() => continue,
            _ if let Some(role) = own.filter(|_| !sources.is_empty()) => (sources, role),
            Op::Map(Func::Add | Func::Sub | Func::Mul | Func::Div | Func::Cast(_)) => {
                (&node.args[..], Role::Term)
            }
            _ => continue,
        };
        for &arg in args.iter().filter(|&&arg| graph[arg].dtype.is_float()) {
            roles.entry(arg).and_modify(|known| *known = role.max(*known)).or_insert(role);
        }
    }
    deciding
}

/// The nodes whose elements reach memory unchanged, and that have another use too.
fn stored_and_read(
    graph: &Graph,
    nodes: &[NodeId],
    stored: impl IntoIterator<Item = NodeId>,
) -> FxHashSet<NodeId> {
    let mut shown: FxHashSet<NodeId> = stored.into_iter().filter(|&id| graph[id].dtype.is_half()).collect();
    let mut uses: FxHashMap<NodeId, usize> = shown.iter().map(|&id| (id, 1)).collect();
    for &id in nodes.iter().rev() {
        graph[id].args.iter().for_each(|&arg| *uses.entry(arg).or_default() += 1);
        if shown.contains(&id) {
            shown.extend(chosen_from(graph, id));
        }
    }
    shown.retain(|id| uses.get(id).is_some_and(|&count| count > 1));
    shown
}
