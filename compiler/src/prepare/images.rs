//! Under a 16-bit precision, keeps the images between convolutions only in that type.
//!
//! A convolution's operand is rounded anyway, so a residual connection reads the same copy rather than one in `f32`.
//! A transformer's residual stream is no operand, and stays in `f32`, which its outliers need.

use std::borrow::Cow;

use einfuse_ir::{Fold, Graph, NodeId, Op};
use einfuse_plan::{DType, Form, Func, Math};
use rustc_hash::FxHashMap;

use super::operands::cast;
use crate::options::Options;
use crate::rebuild::Rebuild;
use crate::uses::Uses;

pub fn narrow<'g>(graph: &'g Graph, options: &Options) -> Cow<'g, Graph> {
    let half = options.precision.map(Math::storage).filter(|dtype| dtype.is_half());
    let Some(half) = half.filter(|_| (0..graph.node_count()).any(|id| is_convolution(graph, id))) else {
        return Cow::Borrowed(graph);
    };
    let uses = Uses::new(graph);
    let is_narrowed = stored_images(graph, &uses);
    // By old node: its value in 16 bits. Views are taken of that, since a padded one needs its source in memory.
    let mut halves: FxHashMap<NodeId, NodeId> = FxHashMap::default();
    Cow::Owned(Rebuild::run(graph, &uses, |rebuild, id| {
        let node = &graph[id];
        let narrow = match &node.op {
            Op::View(access) => rebuild.new.view(*halves.get(&node.args[0])?, access.clone()),
            _ if !is_narrowed[id] => return None,
            Op::Concat(_) => {
                let pieces: Vec<NodeId> = node.args.iter().map(|&piece| rebuild.of(piece)).collect();
                let pieces: Vec<NodeId> =
                    pieces.into_iter().map(|piece| cast(&mut rebuild.new, piece, half)).collect();
                rebuild.new.add(node.op.clone(), &pieces, half, node.len.clone())
            }
            _ => {
                let wide = rebuild.copy(id);
                cast(&mut rebuild.new, wide, half)
            }
        };
        halves.insert(id, narrow);
        Some(rebuild.new.map(Func::Cast(DType::F32), &[narrow]))
    }))
}

fn is_convolution(graph: &Graph, id: NodeId) -> bool {
    let is_conv = matches!(&graph[id].op, Op::Contract(product) if matches!(product.form, Form::Conv(_)));
    is_conv && graph[id].dtype == DType::F32
}

/// By node: whether it is a convolution's operand, is pooled into one by a maximum, or is a convolution's result that
/// waits in memory for a later one, as a shortcut does. Inputs and outputs keep their precision.
fn stored_images(graph: &Graph, uses: &Uses) -> Vec<bool> {
    let source = |mut id: NodeId| {
        while let Op::View(_) = graph[id].op {
            id = graph[id].args[0];
        }
        id
    };
    let mut is_image = vec![false; graph.node_count()];
    for &id in uses.live.iter().rev() {
        if is_convolution(graph, id) || (is_image[id] && matches!(graph[id].op, Op::Reduce(Fold::MAX, _))) {
            is_image[source(graph[id].args[0])] = true;
        }
    }
    // By node: the last convolution whose epilogue it would be a part of.
    let mut convolution: Vec<Option<NodeId>> = vec![None; graph.node_count()];
    for &id in &uses.live {
        let args = if let Op::Map(_) = graph[id].op { &graph[id].args[..] } else { &[] };
        let last = args.iter().filter_map(|&arg| convolution[arg]).max();
        for &arg in args.iter().filter(|&&arg| convolution[arg].is_some() && convolution[arg] != last) {
            is_image[arg] = true;
        }
        convolution[id] = is_convolution(graph, id).then_some(id).or(last).filter(|_| !is_image[id]);
    }
    let ports = graph.inputs.iter().chain(&graph.outputs).map(|port| source(port.node));
    for id in ports
        .chain(uses.live.iter().copied().filter(|&id| uses.is_constant[id] || graph[id].dtype != DType::F32))
    {
        is_image[id] = false;
    }
    is_image
}
