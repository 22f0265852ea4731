//! Folds a constant scale and shift for each channel, such as a batch norm, into a convolution's filter and bias.

use std::sync::Arc;

use einfuse_ir::{Contraction, Graph, NodeId, Op, Read};
use einfuse_plan::{Affine, Axis, DType, Form, Func};
use rustc_hash::FxHashMap;

use super::siblings::per_column;
use crate::rebuild::Rebuild;
use crate::uses::Uses;

/// `conv(x, w) + bias`, in the new graph. The bias has one element for each channel.
#[derive(Clone)]
struct Folded {
    /// The convolution as it was stated, in the old graph.
    stated: NodeId,
    conv: Arc<Contraction>,
    x: NodeId,
    w: NodeId,
    bias: Option<NodeId>,
}

pub fn fold(graph: &Graph) -> Graph {
    let uses = Uses::new(graph);
    let mut folded: FxHashMap<NodeId, Folded> = FxHashMap::default();
    Rebuild::run(graph, &uses, |rebuild, id| {
        let node = &graph[id];
        match (&node.op, &node.args[..]) {
            // A filter of 16-bit floats could lose its range, and an encoded one its packing, so they are left alone.
            (Op::Contract(conv), &[x, w])
                if matches!(conv.form, Form::Conv(_))
                    && uses.is_constant[w]
                    && !matches!(graph[w].op, Op::Decode(_))
                    && !uses.is_constant[x]
                    && matches!(node.dtype, DType::F32 | DType::F64) =>
            {
                folded.insert(
                    id,
                    Folded { stated: id, conv: conv.clone(), x: rebuild.of(x), w: rebuild.of(w), bias: None },
                );
                None
            }
            (&Op::Map(func @ (Func::Add | Func::Sub | Func::Mul | Func::Div)), &[a, b]) => {
                let commutes = matches!(func, Func::Add | Func::Mul);
                let (inner, other) = if commutes && folded.contains_key(&b) { (b, a) } else { (a, b) };
                let mut layer = folded.get(&inner).filter(|_| uses.sole_reader(inner).is_some())?.clone();
                let kept = &layer.conv.extents[..layer.conv.kept];
                let (source, row) = per_column(graph, &uses, other, kept, &layer.channels())?;
                let operand = rebuild.new.view(rebuild.of(source), row);
                rebuild.merge_origins([layer.stated, id]);
                layer.absorb(&mut rebuild.new, func, operand);
                let result = layer.emit(&mut rebuild.new);
                folded.insert(id, layer);
                Some(result)
            }
            _ => None,
        }
    })
}

impl Folded {
    /// The digits of the groups and of the channels within one.
    fn channels(&self) -> Vec<Axis> {
        (0..self.conv.kept).filter(|&digit| self.conv.reads[1].varies_along(digit)).collect()
    }

    fn position(&self, digits: &[Axis]) -> Affine {
        Affine::row_major(digits.iter().map(|&digit| (digit, &self.conv.extents[digit])))
    }

    fn absorb(&mut self, graph: &mut Graph, func: Func, operand: NodeId) {
        if matches!(func, Func::Mul | Func::Div) {
            let digits: Vec<Axis> =
                self.channels().into_iter().chain(self.conv.kept..self.conv.extents.len()).collect();
            let channel = self.position(&self.channels());
            let filter = graph.view_over(self.w, &self.conv.extents, &digits, &self.conv.reads[1].index);
            let scale = graph.view_over(operand, &self.conv.extents, &digits, &channel);
            self.w = graph.map(func, &[filter, scale]);
            Arc::make_mut(&mut self.conv).reads[1] = Read::new(self.position(&digits));
        }
        self.bias = match (self.bias, func) {
            (Some(bias), _) => Some(graph.map(func, &[bias, operand])),
            (None, Func::Add) => Some(operand),
            (None, Func::Sub) => Some(graph.map(Func::Neg, &[operand])),
            (None, _) => None,
        };
    }

    fn emit(&self, graph: &mut Graph) -> NodeId {
        let kept: Vec<Axis> = (0..self.conv.kept).collect();
        let (dtype, len) = (graph[self.x].dtype, self.conv.extents[..self.conv.kept].iter().product());
        let conv = graph.add(Op::Contract(self.conv.clone()), &[self.x, self.w], dtype, len);
        let Some(bias) = self.bias else { return conv };
        let bias = graph.view_over(bias, &self.conv.extents, &kept, &self.position(&self.channels()));
        graph.map(Func::Add, &[conv, bias])
    }
}
