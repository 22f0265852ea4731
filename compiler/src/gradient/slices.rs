//! Gradients of concatenations and of slices.
//!
//! Those of a tensor's slices, such as Q, K and V, are concatenated, so the step that makes each can write it in its
//! place. As a sum of padded views, they would be stored apart and copied.

use std::sync::Arc;

use einfuse_ir::{Contraction, NodeId, Op};
use einfuse_plan::{Affine, Axis, DType, Dim, Form, Func};

use super::Tape;
use super::partials::Algebra;
use super::views::Backflow;
use crate::uses::converts_input;

/// The gradient of the columns `start..start + width` of a tensor with this many rows.
pub struct Slice {
    rows: Dim,
    start: Dim,
    width: Dim,
    /// The digits of the flow, in the tensor's order.
    digits: Vec<Axis>,
    flow: Backflow,
}

impl Tape<'_> {
    pub(super) fn through_concat(&mut self, id: NodeId, rows: &Dim, gradient: NodeId) {
        let (pitch, mut start) = (self.graph[id].len.div_rem(rows).0, Dim::ZERO);
        for piece in self.graph[id].args.clone() {
            let extents = [rows.clone(), self.graph[piece].len.div_rem(rows).0];
            let index = Affine::new(&start, [(0, pitch.clone()), (1, Dim::ONE)]);
            let weight = (self.is_wanted[piece] && converts_input(self.graph, piece))
                .then(|| self.graph[piece].args[0]);
            match weight.and_then(|weight| {
                Some((weight, self.part_of(gradient, &extents, &start, self.dtype(weight))?))
            }) {
                Some((weight, part)) => self.accumulate(weight, |_| part),
                None => {
                    self.accumulate(piece, |tape| tape.graph.view_over(gradient, &extents, &[0, 1], &index))
                }
            }
            start = start + &extents[1];
        }
    }

    /// Some columns of a product or a reduction, as one of their own. The gradient of each weight that was merged with
    /// others is then stored from its `f32` sum, where a slice of the whole would be rounded and copied.
    fn part_of(&mut self, whole: NodeId, [rows, width]: &[Dim; 2], start: &Dim, to: DType) -> Option<NodeId> {
        let is_sum = matches!(self.graph[whole].op, Op::Reduce(..));
        let whole = if is_sum { self.through_cast(whole, to) } else { whole };
        let mut node = self.graph[whole].clone();
        match &mut node.op {
            Op::Reduce(_, length) if rows.is_one() => {
                let index = Affine::new(start * &*length, [(0, Dim::ONE)]);
                node.args[0] = self.graph.view_over(node.args[0], &[width * &*length], &[0], &index);
            }
            Op::Contract(product) if product.form == Form::Plain => {
                let Contraction { extents, kept, reads, .. } = Arc::make_mut(product);
                let digit = (0..*kept).find(|&digit| extents[..digit].iter().product::<Dim>() == *rows)?;
                let inner: Dim = extents[digit + 1..*kept].iter().product();
                let first = start.div_exact(&inner)?;
                extents[digit] = width.div_exact(&inner)?;
                for affine in reads.iter_mut().flat_map(|read| read.affines_mut()) {
                    affine.offset = &affine.offset + affine.stride(digit) * &first;
                }
            }
            _ => return None,
        }
        let part = self.graph.add(node.op, &node.args, node.dtype, rows * width);
        Some(self.convert(part, to))
    }

    /// The slice, if the flow reads a proper one of `source`.
    pub(super) fn as_slice(&self, flow: &Backflow, source: NodeId) -> Option<Slice> {
        let (space, len) = (self.graph.space(&flow.extents), &self.graph[source].len);
        let (digits, start) = (space.by_stride(&flow.read.index), flow.read.index.offset.clone());
        (flow.read.bounds.is_empty() && space.size(&digits) != *len).then_some(())?;
        let (rows, width) = (0..=digits.len()).find_map(|split| {
            let (outer, inner) = digits.split_at(split);
            let pitch = len.div_exact(&space.size(outer))?;
            let index = &space.position(outer) * pitch + &space.position(inner) + &Affine::constant(&start);
            space.equal(&index, &flow.read.index).then(|| (space.size(outer), space.size(inner)))
        })?;
        Some(Slice { rows, start, width, digits, flow: flow.clone() })
    }

    /// Adds the gradients of a node's slices, which have all arrived, to its own.
    pub(super) fn join_slices(&mut self, id: NodeId) {
        let Some(slices) = self.slices.remove(&id) else { return };
        match self.concatenation(id, &slices) {
            Some(whole) => self.accumulate(id, |_| whole),
            None => slices.iter().for_each(|slice| self.accumulate(id, |tape| tape.unread(&slice.flow, id))),
        }
    }

    /// A piece runs from one end of a slice to the next, so a slice with others inside it, as the part of a head that is
    /// rotated has its halves, is cut up. `None` if slices overlap otherwise, or leave gaps that are not worth writing
    /// zeros into.
    fn concatenation(&mut self, id: NodeId, slices: &[Slice]) -> Option<NodeId> {
        let (rows, dtype) = (&slices[0].rows, self.dtype(id));
        slices.iter().all(|slice| slice.rows == *rows).then_some(())?;
        let pitch = self.graph[id].len.div_exact(rows)?;
        let ends = |slice: &Slice| [slice.start.clone(), &slice.start + &slice.width];
        let mut cuts: Vec<Dim> = slices.iter().flat_map(ends).chain([Dim::ZERO, pitch.clone()]).collect();
        cuts.sort_by_key(Dim::generous);
        cuts.dedup();
        let number = |end: Dim| cuts.iter().position(|cut| *cut == end).unwrap_or_default();
        let spans: Vec<[usize; 2]> = slices.iter().map(|slice| ends(slice).map(number)).collect();
        let crosses = |[a, b]: [usize; 2]| spans.iter().any(|&[c, d]| a < c && c < b && b < d);
        let is_within = cuts[0].is_zero() && cuts.last() == Some(&pitch);
        (is_within && !spans.iter().copied().any(crosses)).then_some(())?;

        let (mut pieces, mut gaps) = (Vec::new(), Dim::ZERO);
        for (n, (start, end)) in cuts.iter().zip(&cuts[1..]).enumerate() {
            let width = end - start;
            (spans.contains(&[n, n + 1]) || self.graph.facts.proves_less(start, end)).then_some(())?;
            let covering = slices.iter().zip(&spans).filter(|&(_, &[a, b])| (a..b).contains(&n));
            let terms: Vec<NodeId> =
                covering.map(|(slice, _)| self.columns_of(slice, start, &width)).collect();
            let sum = terms.into_iter().reduce(|sum, term| self.apply(Func::Add, &[sum, term]));
            pieces.push(sum.unwrap_or_else(|| {
                gaps = &gaps + &width;
                self.splat(dtype, rows * &width, 0.0)
            }));
        }
        let are_gaps_small = self.adjoints[id].is_none() && gaps.generous() < pitch.generous() / 2;
        (gaps.is_zero() || are_gaps_small).then(|| self.add_like(id, Op::Concat(rows.clone()), &pieces))
    }

    /// A slice's gradient for some of the tensor's columns, which it must have.
    fn columns_of(&mut self, slice: &Slice, start: &Dim, width: &Dim) -> NodeId {
        let Slice { flow, digits, .. } = slice;
        let whole = self.graph.view_over(flow.gradient, &flow.extents, digits, &flow.at);
        if *width == slice.width {
            return whole;
        }
        let index = Affine::new(start - &slice.start, [(0, slice.width.clone()), (1, Dim::ONE)]);
        self.graph.view_over(whole, &[slice.rows.clone(), width.clone()], &[0, 1], &index)
    }
}
