//! Gives each product its operands in the type, and the order, that it wants.
//!
//! Both are a `Cast` node, which lowering fuses into whatever step makes the value, or into a weight's recipe.

use einfuse_ir::{Graph, NodeId, Op, Part, Space};
use einfuse_plan::{DType, Func, Math, Recurrence, Routine, Target};

use super::in_place::unconverted;
use crate::options::Options;
use crate::rebuild::Rebuild;
use crate::uses::{Uses, only_widens};

pub fn convert(graph: &Graph, options: &Options) -> Graph {
    let uses = Uses::new(graph);
    Rebuild::run(graph, &uses, |rebuild, id| {
        let node = &graph[id];
        let operands = match &node.op {
            Op::Contract(_) | Op::Grouped(_) => vec![0, 1],
            Op::Attention(fold) if fold.has_values => vec![0, 1, 2],
            Op::AttentionGrad(gradient) if gradient.forward.has_values => {
                vec![0, 1, 2, gradient.forward.reads.len()]
            }
            Op::Attention(_) | Op::AttentionGrad(_) => vec![0, 1],
            Op::Map(Func::Cast(_)) => return narrow_pieces(rebuild, &uses, id),
            Op::Routine(Routine::Recurrence(recurrence)) => {
                return narrow_weights(rebuild, options, id, recurrence);
            }
            _ => return None,
        };
        // A product of constants is done once, so it keeps its precision.
        let own = Options::new(options.target);
        let math = if uses.is_constant[id] { &own } else { options }.math_of(graph, id);
        let mut args: Vec<NodeId> = node.args.iter().map(|&arg| rebuild.of(arg)).collect();
        for position in operands.into_iter().filter(|_| math != Math::I8) {
            let (arg, old) = (&mut args[position], node.args[position]);
            if let Some(cache) = as_cache(&mut rebuild.new, *arg) {
                *arg = cache;
                continue;
            }
            // The step that makes an operand also converts it.
            rebuild.new.origin = graph.origin_of(old);
            // Widening on the way to the multiplier is free, and halves the traffic.
            let stored =
                if matches!(math, Math::F32 | Math::Tf32) { graph[old].dtype } else { math.storage() };
            *arg = match merges_heads(graph, &uses, old) {
                true => cast(&mut rebuild.new, *arg, stored),
                false => cast_under_views(&mut rebuild.new, *arg, stored),
            };
        }
        rebuild.new.origin = graph.origin_of(id);
        Some(rebuild.new.add(node.op.clone(), &args, node.dtype, node.len.clone()))
    })
}

/// A recurrence whose weights have the 16 bits that the precision asks for, so that a GPU keeps twice as many on chip.
fn narrow_weights(
    rebuild: &mut Rebuild,
    options: &Options,
    id: NodeId,
    recurrence: &Recurrence,
) -> Option<NodeId> {
    let (node, to) = (&rebuild.old[id], options.precision?.storage());
    (options.target != Target::Cpu && recurrence.weights == DType::F32 && to.is_half()).then_some(())?;
    let mut operands = recurrence.named(&Vec::from_iter(node.args.iter().map(|&arg| rebuild.of(arg))));
    operands.weights = cast(&mut rebuild.new, operands.weights, to);
    let op = Op::Routine(Routine::Recurrence(Recurrence { weights: to, ..recurrence.clone() }));
    Some(rebuild.new.add(op, &operands.into_list(), node.dtype, node.len.clone()))
}

/// A concatenation that is wanted only in 16 bits, as one of pieces in that type. The wide one is then never stored.
fn narrow_pieces(rebuild: &mut Rebuild, uses: &Uses, id: NodeId) -> Option<NodeId> {
    let (old, to) = (rebuild.old, rebuild.old[id].dtype);
    let whole = old[id].args[0];
    let is_narrowed =
        matches!(old[whole].op, Op::Concat(_)) && old[whole].dtype == DType::F32 && to.is_half();
    (is_narrowed && uses.sole_reader(whole).is_some()).then_some(())?;
    let pieces: Vec<NodeId> = old[whole].args.iter().map(|&piece| rebuild.of(piece)).collect();
    let pieces: Vec<NodeId> = pieces.into_iter().map(|piece| cast(&mut rebuild.new, piece, to)).collect();
    Some(rebuild.new.add(old[whole].op.clone(), &pieces, to, old[id].len.clone()))
}

/// Has each attention store its output in the order that the next product reads. The gradients then read that copy.
pub fn merge_heads(graph: &Graph) -> Graph {
    let uses = Uses::new(graph);
    let is_operand =
        |id: NodeId| uses.readers(id).iter().any(|&reader| matches!(graph[reader].op, Op::Contract(_)));
    Rebuild::run(graph, &uses, |rebuild, id| {
        let view = (merges_heads(graph, &uses, id) && is_operand(id)).then(|| rebuild.copy(id))?;
        Some(cast(&mut rebuild.new, view, graph[id].dtype))
    })
}

/// An operand that is part of an input which has just been written to, in the type that it is stored in. Kernels convert
/// it as they load it, where a step of its own would copy the whole cache for each token.
fn as_cache(graph: &mut Graph, operand: NodeId) -> Option<NodeId> {
    let stored = unconverted(graph, operand);
    let source =
        |&id: &NodeId| matches!(graph[id].op, Op::View(_) | Op::Scatter(..)).then(|| graph[id].args[0]);
    let mut path = std::iter::successors(Some(stored), source).map(|id| &graph[id].op);
    let is_cache = path.any(|op| matches!(op, Op::Scatter(..))) && matches!(path.last(), Some(Op::Input(_)));
    (is_cache && graph[stored].dtype.is_float()).then_some(stored)
}

/// Whether this is the only use of an attention's output, and just reorders its rows. The attention can then
/// store them in that order, and the product reads a plain matrix.
fn merges_heads(graph: &Graph, uses: &Uses, id: NodeId) -> bool {
    let Op::View(access) = &graph[id].op else { return false };
    let source = graph[id].args[0];
    let mut space = Space::new(&graph.facts);
    let digits = space.add_all(&access.extents);
    graph[source].op == Op::Get(Part::Output)
        && uses.sole_reader(source).is_some()
        && !access.is_padded()
        && space
            .as_permutation(&access.index, &graph[source].len)
            .is_some_and(|order| order.last() == digits.last())
}

pub(super) fn cast(graph: &mut Graph, id: NodeId, to: DType) -> NodeId {
    if only_widens(graph, id) && graph[graph[id].args[0]].dtype == to {
        return graph[id].args[0];
    }
    let cast = graph.map(Func::Cast(to), &[id]);
    graph.name_of(id).into_iter().for_each(|name| graph.name(cast, name));
    cast
}

fn cast_under_views(graph: &mut Graph, id: NodeId, to: DType) -> NodeId {
    let (mut views, mut base) = (Vec::new(), id);
    while let Op::View(access) = &graph[base].op
        && (!access.is_padded() || access.fill.to_f64() == 0.0)
    {
        views.push(access.clone());
        base = graph[base].args[0];
    }
    // Kernels convert a float input or an encoded weight as they load it, which saves a step.
    if graph[id].dtype == to || (to.is_float() && matches!(graph[base].op, Op::Input(_) | Op::Decode(_))) {
        return id;
    }
    let cast = cast(graph, base, to);
    views.into_iter().rev().fold(cast, |source, access| graph.view(source, access))
}
