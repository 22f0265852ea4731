//! A convolution and the operations after it, on packed tensors, apart from their lengths.

use einfuse_plan::DType;

use crate::cudnn::graph::{GraphTensor, Operation, OperationGraph, Pointwise, Storage, TensorId, Windows};

/// The convolution's operands, and its result. For a filter's gradient, the second is the result's gradient.
pub(super) const IMAGE: TensorId = 0;
pub(super) const FILTER: TensorId = 1;
pub(super) const SUM: TensorId = 2;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Fusion {
    pub layout: Layout,
    pub tensors: Vec<ConvTensor>,
    /// What follows the convolution, in order.
    pub pointwise: Vec<Pointwise>,
    /// As in a [`OperationGraph`], as is the next.
    pub allows_tensor_cores: bool,
    pub is_compiled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    ChannelsLast,
    ChannelsFirst,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    Image,
    Filter,
    Result,
    /// One value for each channel of the result.
    Channels,
    Scalar,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ConvTensor {
    pub shape: Shape,
    pub dtype: DType,
    pub storage: Storage,
}

/// A convolution's numbers. Shapes are in cuDNN's order, whatever the layout: two axes, then the spatial ones.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Lengths {
    pub image: Vec<i64>,
    pub filter: Vec<i64>,
    pub result: Vec<i64>,
    pub windows: Windows,
}

impl Layout {
    /// Puts a tensor's axes from cuDNN's order into memory's, outermost first.
    pub fn arrange<T>(self, axes: &mut [T]) {
        if self == Self::ChannelsLast {
            axes[1..].rotate_left(1);
        }
    }

    fn strides(self, shape: &[i64]) -> Vec<i64> {
        let mut order: Vec<_> = (0..shape.len()).collect();
        self.arrange(&mut order);
        let (mut strides, mut stride) = (vec![0; shape.len()], 1);
        for axis in order.into_iter().rev() {
            strides[axis] = stride;
            stride *= shape[axis];
        }
        strides
    }
}

impl Lengths {
    fn of(&self, shape: Shape) -> Vec<i64> {
        let only =
            |kept| self.result.iter().enumerate().map(move |(n, &len)| if Some(n) == kept { len } else { 1 });
        match shape {
            Shape::Image => self.image.clone(),
            Shape::Filter => self.filter.clone(),
            Shape::Result => self.result.clone(),
            Shape::Channels => only(Some(1)).collect(),
            Shape::Scalar => only(None).collect(),
        }
    }
}

impl Fusion {
    pub fn at(&self, lengths: Lengths) -> OperationGraph {
        let tensor = |&ConvTensor { shape, dtype, storage }| {
            let shape = lengths.of(shape);
            GraphTensor { dtype, strides: self.layout.strides(&shape), shape, storage }
        };
        let tensors = self.tensors.iter().map(tensor).collect();
        let (image, windows) = (IMAGE, lengths.windows);
        let convolution = match self.tensors[SUM].shape {
            Shape::Filter => Operation::FilterGradient { image, result_grad: FILTER, sum: SUM, windows },
            _ => Operation::Convolution { image, filter: FILTER, sum: SUM, windows },
        };
        let operations =
            [convolution].into_iter().chain(self.pointwise.iter().copied().map(Operation::Pointwise));
        let Self { allows_tensor_cores, is_compiled, .. } = *self;
        OperationGraph { tensors, operations: operations.collect(), allows_tensor_cores, is_compiled }
    }
}
