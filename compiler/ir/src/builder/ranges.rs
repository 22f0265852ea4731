//! Keeps a concatenation of ranges a range, so that what is computed from positions folds at any length.

use einfuse_core::{Affine, DType, Dim};

use super::fold::is_moderate;
use super::views::axes;
use super::{Builder, Value};
use crate::Op;

impl Builder<'_> {
    /// The concatenation, of this shape, if the other pieces continue the range that `largest` is.
    pub(super) fn joined_range(
        &mut self,
        pieces: &[&Value],
        largest: &Value,
        axis: usize,
        shape: &[Dim],
    ) -> Option<Value> {
        (largest.dtype == DType::I64).then_some(())?;
        let moved = |range: &Affine, by: &Dim| range.clone() + &Affine::constant(range.stride(axis) * by);
        let before: Dim =
            pieces.iter().take_while(|&&piece| piece != largest).map(|piece| &piece.shape[axis]).sum();
        let (whole, mut start) = (moved(&self.range_of(largest)?, &-before), Dim::ZERO);
        for piece in pieces {
            self.graph
                .space(&piece.shape)
                .equal(&self.range_of(piece)?, &moved(&whole, &start))
                .then_some(())?;
            start = start + &piece.shape[axis];
        }
        let access = self.graph.space(shape).access(&axes(shape.len()), &whole);
        Some(self.add(Op::Index(access), &[], DType::I64, shape.to_vec()))
    }

    /// A tensor of integers as a function of its axes.
    fn range_of(&self, x: &Value) -> Option<Affine> {
        let range = match &self.graph[x.id].op {
            Op::Index(access) => {
                let mut space = self.graph.space(&x.shape);
                space.pull(&x.position(), access).map(|(range, _)| space.normal(&range))?
            }
            _ => Affine::constant(self.uniform(x.id)?.to_i64()),
        };
        (range.axes().all(|axis| axis < x.rank()) && range.dims().all(is_moderate)).then_some(range)
    }
}
