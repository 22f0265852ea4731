//! Sees a step's axes as cuDNN's four: batch, heads, sequence, and the elements of a head.

use std::cmp::Reverse;

use einfuse_plan::{Affine, Attention, Axis, Dim, Operand};

use super::score::Score;
use crate::cudnn::graph::ALIGNMENT;
use crate::error::Refusal;

/// The 16-bit elements that a head's start and length must be multiples of.
const ALIGNED: i64 = ALIGNMENT as i64 / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    Queries,
    Keys,
    Values,
    Output,
    /// One number for each query.
    Rows,
}

#[derive(Clone)]
pub(super) struct Heads {
    pub extents: Vec<Dim>,
    /// The axes that have keys of their own. The first `batch_axes` are cuDNN's batch, and the rest its heads.
    outer: Vec<Axis>,
    batch_axes: usize,
    /// The heads that share keys.
    groups: Vec<Axis>,
    queries: Vec<Axis>,
    keys: Vec<Axis>,
    depth: Vec<Axis>,
    width: Vec<Axis>,
}

impl Heads {
    /// Chooses so that as many of `tensors` as possible can stay where they are.
    pub fn new(
        extents: &[Dim],
        kernel: &Attention,
        score: &Score,
        tensors: &[(Shape, &Operand)],
    ) -> Result<Self, Refusal> {
        let ordered = |axes: &[Axis], by: &Operand| {
            let mut axes: Vec<_> = axes.iter().copied().filter(|&axis| !extents[axis].is_one()).collect();
            axes.sort_by_key(|&axis| Reverse(by.index.stride(axis).generous()));
            axes
        };
        let has_own_keys = |&axis: &Axis| {
            let is_of_keys = |shape: &Shape| matches!(shape, Shape::Keys | Shape::Values);
            tensors.iter().any(|(shape, tensor)| is_of_keys(shape) && tensor.varies_along(axis))
        };
        let rows = ordered(&[&kernel.batch[..], &kernel.queries].concat(), &kernel.q);
        let (outer, mut groups): (Vec<_>, Vec<_>) = rows.into_iter().partition(has_own_keys);
        let longest = groups.iter().copied().max_by_key(|&axis| extents[axis].generous());
        let query = if score.has_band() { score.query } else { longest };
        if query.is_some_and(|query| !groups.contains(&query)) {
            return Err("the band moves with the batch".into());
        }
        groups.retain(|&axis| Some(axis) != query);

        let heads = Self {
            extents: extents.into(),
            outer,
            batch_axes: 0,
            groups,
            queries: Vec::from_iter(query),
            keys: ordered(&kernel.keys, &kernel.k),
            depth: ordered(&kernel.depth, &kernel.k),
            width: kernel.v.as_ref().map_or(Vec::new(), |v| ordered(&kernel.width, v)),
        };
        if ![&heads.depth, &heads.width].iter().all(|role| heads.extent(role).is_multiple_of(ALIGNED)) {
            return Err(format!("it takes heads whose size is a multiple of {ALIGNED}"));
        }
        let splits = (0..=heads.outer.len()).map(|batch_axes| Self { batch_axes, ..heads.clone() });
        let best = splits.min_by_key(|split| {
            let moved =
                tensors.iter().filter(|(shape, tensor)| split.strides(*shape, &tensor.index).is_none());
            // cuDNN's kernels are laid out for one of each.
            (moved.count(), split.batch_axes.abs_diff(1))
        });
        Ok(best.unwrap_or(heads))
    }

    fn extent(&self, axes: &[Axis]) -> Dim {
        axes.iter().map(|&axis| &self.extents[axis]).product()
    }

    /// For each of cuDNN's axes of a tensor, the axes whose row-major product it is.
    fn roles(&self, shape: Shape) -> [Vec<Axis>; 4] {
        let (batch, heads) = self.outer.split_at(self.batch_axes);
        let (groups, sequence, head): (&[_], &[_], &[_]) = match shape {
            Shape::Queries => (&self.groups, &self.queries, &self.depth),
            Shape::Keys => (&[], &self.keys, &self.depth),
            Shape::Values => (&[], &self.keys, &self.width),
            Shape::Output => (&self.groups, &self.queries, &self.width),
            Shape::Rows => (&self.groups, &self.queries, &[]),
        };
        [batch.into(), [heads, groups].concat(), sequence.into(), head.into()]
    }

    pub fn axes(&self, shape: Shape) -> Vec<Axis> {
        self.roles(shape).concat()
    }

    pub fn lengths(&self, shape: Shape) -> [Dim; 4] {
        self.roles(shape).map(|role| self.extent(&role))
    }

    fn row_major(&self, axes: &[Axis]) -> Affine {
        Affine::row_major(axes.iter().map(|&axis| (axis, &self.extents[axis])))
    }

    /// The index of a packed tensor.
    pub fn packed(&self, shape: Shape) -> Affine {
        self.row_major(&self.axes(shape))
    }

    pub fn packed_strides(&self, shape: Shape) -> [Dim; 4] {
        let lengths = self.lengths(shape);
        std::array::from_fn(|n| lengths[n + 1..].iter().product())
    }

    /// The strides with which cuDNN can use, in place, the 16-bit elements at `index`.
    pub fn strides(&self, shape: Shape, index: &Affine) -> Option<[Dim; 4]> {
        let (mut strides, mut rest) = (self.packed_strides(shape), index.clone());
        for (role, stride) in self.roles(shape).iter().zip(&mut strides) {
            if let Some(&innermost) = role.last() {
                *stride = index.stride(innermost);
                rest = rest - &(&self.row_major(role) * &*stride);
            }
        }
        let is_aligned = |stride: &Dim| stride.is_multiple_of(ALIGNED) && (stride - 1).is_non_negative();
        let fits = rest.axes().all(|axis| self.extents[axis].is_one())
            && rest.offset.is_multiple_of(ALIGNED)
            && strides[..3].iter().all(is_aligned)
            && strides[3].is_one();
        fits.then_some(strides)
    }
}
