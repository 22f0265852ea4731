//! Moves an RMS norm's factor past the products that read it: `(x·r·g)·W = ((x·g)·W)·r`.
//!
//! The product that makes `x` can then store `x·g` and sum the squares, and the norm needs no launch of its own.

use std::borrow::Cow;

use einfuse_ir::{Access, Fold, Graph, NodeId, Op};
use einfuse_plan::{Affine, DType, Dim, Form, Func, Math, Target};
use rustc_hash::FxHashMap;

use crate::options::Options;
use crate::rebuild::Rebuild;
use crate::uses::Uses;

/// How far to look through pointwise work, for a factor and for the nodes that it comes from.
const DEPTH: usize = 8;

/// A product's operand that has a factor for each row.
struct Scaled {
    /// The multiplication by the factor, and its other operand.
    product: NodeId,
    unscaled: NodeId,
    factor: NodeId,
    width: Dim,
}

pub fn defer<'g>(graph: &'g Graph, options: &Options) -> Cow<'g, Graph> {
    if options.target == Target::Cpu {
        return Cow::Borrowed(graph);
    }
    let uses = Uses::new(graph);
    let operands = uses.live.iter().filter_map(|&id| {
        let readers = uses.readers(id);
        (!uses.is_output(id) && readers.iter().all(|&reader| is_wide_product(graph, options, reader)))
            .then_some(())?;
        let scaled = as_scaled(graph, &uses, id, DEPTH)?;
        readers
            .iter()
            .all(|&reader| row_of(graph, reader, id, &scaled.width).is_some())
            .then_some((id, scaled))
    });
    let operands: FxHashMap<NodeId, Scaled> = operands.collect();
    if operands.is_empty() {
        return Cow::Borrowed(graph);
    }
    let unscaled = operands.values().map(|scaled| (scaled.product, scaled.unscaled));
    let unscaled: FxHashMap<NodeId, NodeId> = unscaled.collect();
    Cow::Owned(Rebuild::run(graph, &uses, |rebuild, id| {
        let node = &graph[id];
        if let Some(&x) = unscaled.get(&id) {
            return Some(rebuild.of(x));
        }
        let scaled = node.args.iter().filter_map(|arg| Some((*arg, operands.get(arg)?)));
        let scaled: Vec<(NodeId, &Scaled)> = scaled.collect();
        scaled.first()?;
        let mut sum = rebuild.copy(id);
        if node.dtype != DType::F32 {
            sum = rebuild.new.map(Func::Cast(DType::F32), &[sum]);
        }
        for (operand, Scaled { factor, width, .. }) in scaled {
            let factor = rebuild.of(*factor);
            let factors = rebuild.new.view(factor, row_of(graph, id, operand, width)?);
            sum = rebuild.new.map(Func::Mul, &[sum, factors]);
        }
        Some(if node.dtype == DType::F32 { sum } else { rebuild.new.map(Func::Cast(node.dtype), &[sum]) })
    }))
}

/// Whether this is a product whose operands have the range of `f32`. In `f16`, a row could overflow before its factor.
fn is_wide_product(graph: &Graph, options: &Options, id: NodeId) -> bool {
    matches!(&graph[id].op, Op::Contract(product) if product.form == Form::Plain)
        && matches!(graph[id].dtype, DType::F32 | DType::Bf16)
        && matches!(options.math_of(graph, id), Math::F32 | Math::Tf32 | Math::Bf16)
}

/// Which row of an operand each of a product's results comes from, if it sums along the rows and not across them.
fn row_of(graph: &Graph, id: NodeId, operand: NodeId, width: &Dim) -> Option<Access> {
    let (Op::Contract(product), &[a, b]) = (&graph[id].op, &graph[id].args[..]) else { return None };
    let read =
        Some(&product.reads[usize::from(b == operand)]).filter(|read| a != b && read.bounds.is_empty())?;
    let mut space = graph.space(&product.extents);
    let (row, _) = space.divide(&read.index, width)?;
    let kept: Vec<_> = (0..product.kept).collect();
    space
        .normal(&row)
        .axes()
        .all(|digit| space.leaves(&kept).contains(&digit))
        .then(|| space.access(&kept, &row))
}

fn as_scaled(graph: &Graph, uses: &Uses, id: NodeId, depth: usize) -> Option<Scaled> {
    let node = &graph[id];
    let is_linear =
        matches!(node.op, Op::Map(Func::Mul | Func::Cast(_))) && node.args.first() != node.args.get(1);
    (depth > 0 && is_linear && matches!(node.dtype, DType::F32 | DType::Bf16)).then_some(())?;
    let own = (0..2).filter(|_| node.args.len() == 2).find_map(|side| {
        let (factor, width) = as_row_factor(graph, node.args[side])?;
        Some(Scaled { product: id, unscaled: node.args[1 - side], factor, width })
    });
    own.or_else(|| {
        let mut operands = node.args.iter().filter(|&&arg| uses.sole_reader(arg).is_some());
        operands.find_map(|&arg| as_scaled(graph, uses, arg, depth - 1))
    })
}

/// The factor and the length of a row, if the node repeats along each row a function of a sum over it, whose terms a
/// product's epilogue can make.
fn as_row_factor(graph: &Graph, id: NodeId) -> Option<(NodeId, Dim)> {
    let (Op::View(access), DType::F32) = (&graph[id].op, graph[id].dtype) else { return None };
    let factor = graph[id].args[0];
    let sum = source(graph, factor, DEPTH, &|op| matches!(op, Op::Reduce(Fold::SUM, _)))?;
    let Op::Reduce(_, width) = &graph[sum].op else { return None };
    source(graph, graph[sum].args[0], DEPTH, &|op| matches!(op, Op::Contract(_)))?;
    let repeats = graph.space(&[graph[factor].len.clone(), width.clone()]).access(&[0, 1], &Affine::axis(0));
    (*access == repeats).then(|| (factor, width.clone()))
}

/// A node of the wanted kind that this one is a pointwise function of.
fn source(graph: &Graph, id: NodeId, depth: usize, is_wanted: &dyn Fn(&Op) -> bool) -> Option<NodeId> {
    match &graph[id].op {
        op if is_wanted(op) => Some(id),
        Op::Map(_) if depth > 0 => {
            graph[id].args.iter().find_map(|&arg| source(graph, arg, depth - 1, is_wanted))
        }
        _ => None,
    }
}
