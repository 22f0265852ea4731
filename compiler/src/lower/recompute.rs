//! Finds the values that the steps of a gradient recompute, even for several readers.
//!
//! A gradient reads many values of the forward pass, and most of them more than once. Were each a root, it would start
//! a step or fill a buffer. Recomputed, they leave a norm's gradient one row kernel, and an activation's an epilogue.

use einfuse_ir::{Access, Graph, NodeId, Op};
use einfuse_plan::Dim;

use super::storage::{Storage, is_costly};
use crate::gradient::OUTPUT_GRADIENT;
use crate::uses::{Uses, only_widens};

/// The tensors, other than broadcast ones, that are read to get a value's element.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sources {
    None,
    One(NodeId),
    /// There are several, or the work is costly.
    Dear,
}

pub struct Recomputation<'g> {
    graph: &'g Graph,
    uses: &'g Uses,
    /// By node: whether it depends on the gradient of an output.
    is_gradient: Vec<bool>,
    /// By node: whether it is a gradient, or only gradients need it.
    is_backward: Vec<bool>,
    /// By node that has been decided.
    sources: Vec<Sources>,
}

impl<'g> Recomputation<'g> {
    pub fn new(graph: &'g Graph, uses: &'g Uses) -> Self {
        let mut is_gradient = vec![false; graph.node_count()];
        for seed in graph.inputs.iter().filter(|input| input.name.to_string().starts_with(OUTPUT_GRADIENT)) {
            is_gradient[seed.node] = true;
        }
        for &id in &uses.live {
            is_gradient[id] |= graph[id].args.iter().any(|&arg| is_gradient[arg]);
        }
        let mut is_backward = is_gradient.clone();
        for &id in uses.live.iter().rev().filter(|&&id| !uses.is_output(id)) {
            is_backward[id] |= uses.readers(id).iter().all(|&reader| is_backward[reader]);
        }
        Self { graph, uses, is_gradient, is_backward, sources: vec![Sources::None; graph.node_count()] }
    }

    /// By node: whether it is a view that only spreads a gradient's value along the rows of a reduction, or over such
    /// a value. A row kernel computes that once for each row, so the repetition costs nothing.
    pub fn spreads_along_rows(&self) -> Vec<bool> {
        let count = self.graph.node_count();
        let (mut spreads, mut is_per_row) = (vec![false; count], vec![false; count]);
        let mut row_length: Vec<Option<&Dim>> = vec![None; count];
        let is_along = |view: &Access, length: Option<&Dim>| {
            length.is_some()
                && view.extents.last() == length
                && !view.index.varies_along(view.extents.len() - 1)
        };
        for &id in self.uses.live.iter().rev().filter(|&&id| self.is_backward[id]) {
            let (node, readers) = (&self.graph[id], self.uses.readers(id));
            row_length[id] = readers.iter().find_map(|&reader| match &self.graph[reader].op {
                Op::Reduce(_, length) => Some(length),
                Op::Map(_) => row_length[reader],
                _ => None,
            });
            is_per_row[id] = !self.uses.is_output(id)
                && readers.iter().all(|&reader| match self.graph[reader].op {
                    Op::Map(_) => is_per_row[reader],
                    _ => spreads[reader],
                });
            spreads[id] = matches!(&node.op, Op::View(view) if is_per_row[id] || is_along(view, row_length[id]))
                && self.is_backward[node.args[0]];
        }
        spreads
    }

    /// Whether each reader should compute this node for itself. Its operands have been recorded.
    pub fn is_better(&self, id: NodeId) -> bool {
        if self.is_backward[id] && !self.is_gradient[id] {
            return true;
        }
        let size = |id: NodeId| self.graph[id].dtype.size();
        let (backward, forward): (Vec<NodeId>, Vec<NodeId>) =
            self.uses.readers(id).iter().partition(|&&reader| self.is_backward[reader]);
        !backward.is_empty()
            && match self.sources_of(id) {
                Sources::None => true,
                // A source that nothing else needs is better finished by its own step, which then stores this instead.
                Sources::One(source) if size(source) == size(id) => self.uses.is_shared(self.graph, source),
                Sources::One(source) => size(source) < size(id),
                // In one plan for both passes, what the forward pass alone would not store is not stored for the other.
                Sources::Dear => {
                    !self.is_gradient[id]
                        && matches!(forward[..], [reader] if !only_widens(self.graph, reader))
                }
            }
    }

    /// Whether a value has to be stored whatever its other readers do: it is an output, or the backward pass reads it.
    pub fn is_kept(&self, id: NodeId) -> bool {
        let is_read_back = self.uses.readers(id).iter().any(|&reader| self.is_backward[reader]);
        self.uses.is_output(id) || (is_read_back && !self.is_backward[id])
    }

    pub fn record(&mut self, id: NodeId, storage: Storage) {
        self.sources[id] = if storage == Storage::Inline { self.sources_of(id) } else { Sources::One(id) };
    }

    fn sources_of(&self, id: NodeId) -> Sources {
        let node = &self.graph[id];
        let merge = |a: Sources, b: Sources| match (a, b) {
            (Sources::None, other) | (other, Sources::None) => other,
            _ if a == b => a,
            _ => Sources::Dear,
        };
        match node.op {
            Op::Map(func) if is_costly(func) => Sources::Dear,
            Op::Gather(_) => Sources::Dear,
            Op::View(_)
                if let [reads, elements] = node.len.generous_with(&self.graph[node.args[0]].len)
                    && reads / 2 >= elements =>
            {
                Sources::None
            }
            _ => node.args.iter().map(|&arg| self.sources[arg]).fold(Sources::None, merge),
        }
    }
}
