//! The nodes of the graph.

use std::sync::Arc;

use einfuse_core::{
    Affine, Axis, Bound, DType, Dim, Encoding, Form, Func, Reduction, Routine, Scalar, Stored, Symbol,
};
use smallvec::SmallVec;

use crate::{Access, Attention, AttentionGrad, GroupedProduct, Part};

/// A position in a [`Graph`](crate::Graph). A node's operands come before it.
pub type NodeId = usize;

/// A flat sequence of `len` elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub op: Op,
    pub args: SmallVec<[NodeId; 3]>,
    pub dtype: DType,
    pub len: Dim,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Input(Symbol),
    Const(Stored),
    /// A weight of floats that stays packed. The operands are constants: its codes, scales and any zero points.
    Decode(Encoding),
    /// One element.
    Scalar(Scalar),
    /// The values of an access's index: ranges, coordinates and lengths.
    Index(Access),
    View(Access),
    /// Elementwise, on operands of one length.
    Map(Func),
    /// Folds each run of this many elements into one.
    Reduce(Fold, Dim),
    /// Normalises each run of this many elements.
    Softmax(Dim),
    Routine(Routine),
    Contract(Arc<Contraction>),
    /// Operands: the two matrices, then where each group ends, in `i32` or `i64`.
    Grouped(Arc<GroupedProduct>),
    /// Each operand has this many rows, and the result's row is their rows end to end.
    Concat(Dim),
    /// Operands: the table, then the positions on each looked-up axis, which are as long as the result.
    Gather(Addressing),
    /// Operands: the table, the updates, then the positions, which are as long as the updates. With no looked-up axes,
    /// it replaces a part of the table that the sizes alone decide.
    Scatter(Addressing, Option<Reduction>),
    /// A streamed fold. It has no elements of its own: its results are read with `Get`.
    Attention(Arc<Attention>),
    /// Like `Attention`, its results are read with `Get`.
    AttentionGrad(Arc<AttentionGrad>),
    Get(Part),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    Plain(Reduction),
    LogSumExp,
}

impl Fold {
    pub const SUM: Self = Self::Plain(Reduction::Sum);
    pub const MAX: Self = Self::Plain(Reduction::Max);
}

/// An operand of a contraction, on the contraction's digits. It is 0 where a bound fails.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Read {
    pub index: Affine,
    pub bounds: Vec<Bound>,
}

impl Read {
    pub fn new(index: Affine) -> Self {
        Self { index, bounds: Vec::new() }
    }

    pub fn affines_mut(&mut self) -> impl Iterator<Item = &mut Affine> {
        std::iter::once(&mut self.index).chain(self.bounds.iter_mut().map(|bound| &mut bound.coordinate))
    }

    pub fn map(&self, transform: impl Fn(&Affine) -> Affine) -> Self {
        Self {
            index: transform(&self.index),
            bounds: self.bounds.iter().map(|bound| bound.map(&transform)).collect(),
        }
    }

    pub fn varies_along(&self, digit: Axis) -> bool {
        self.index.varies_along(digit) || self.bounds.iter().any(|bound| bound.coordinate.varies_along(digit))
    }
}

/// A sum of products of two operands. The result runs over the first `kept` digits; the rest are summed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Contraction {
    pub extents: Vec<Dim>,
    pub kept: usize,
    /// In a per-head product or a convolution, the weights come second.
    pub reads: [Read; 2],
    pub form: Form,
}

/// Addresses in a table: `base` plus, for each looked-up axis, its position times its stride.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Addressing {
    pub base: Access,
    /// The extent and stride of each looked-up axis. A negative position counts from the end.
    pub axes: Vec<(Dim, Dim)>,
}

impl Op {
    /// Whether it is a contraction or a grouped product. Its first two operands are then what it multiplies.
    pub fn is_product(&self) -> bool {
        matches!(self, Self::Contract(_) | Self::Grouped(_))
    }

    /// The forward pass, in a streamed fold or its gradient.
    pub fn fold(&self) -> Option<&Attention> {
        match self {
            Self::Attention(fold) => Some(fold),
            Self::AttentionGrad(gradient) => Some(&gradient.forward),
            _ => None,
        }
    }

    /// Every length, stride and offset in the operation.
    pub fn dims(&self) -> Vec<&Dim> {
        fn of_read<'a>(index: &'a Affine, bounds: &'a [Bound]) -> impl Iterator<Item = &'a Dim> {
            index.dims().chain(bounds.iter().flat_map(|bound| bound.coordinate.dims().chain([&bound.limit])))
        }
        match self {
            Self::Input(_) | Self::Const(_) | Self::Scalar(_) | Self::Map(_) | Self::Get(_) => Vec::new(),
            Self::Decode(_) => Vec::new(),
            Self::Index(access) | Self::View(access) => {
                access.extents.iter().chain(of_read(&access.index, &access.bounds)).collect()
            }
            Self::Reduce(_, n) | Self::Softmax(n) | Self::Concat(n) => vec![n],
            Self::Routine(routine) => routine.dims().into_iter().map(|(_, dim)| dim).collect(),
            Self::Contract(product) => {
                let reads = product.reads.iter().flat_map(|read| of_read(&read.index, &read.bounds));
                product.extents.iter().chain(reads).collect()
            }
            Self::Grouped(product) => {
                product.extents.iter().chain(product.reads.iter().flat_map(Affine::dims)).collect()
            }
            Self::Gather(Addressing { base, axes }) | Self::Scatter(Addressing { base, axes }, _) => {
                let axes = axes.iter().flat_map(|(extent, stride)| [extent, stride]);
                base.extents.iter().chain(base.index.dims()).chain(axes).collect()
            }
            Self::Attention(attention) => attention.dims(),
            Self::AttentionGrad(gradient) => gradient.forward.dims(),
        }
    }
}
