//! A cuDNN operation graph as plain data.
//!
//! A graph says all that an execution plan depends on. It holds no address, so identical layers give equal ones.

use einfuse_plan::{DType, Func, Reduction};

/// In bytes. The heuristics offer no engine for less.
pub const ALIGNMENT: usize = 16;

/// Many engines index in 32 bits.
pub const MOST_ELEMENTS: i64 = i32::MAX as i64;

/// A position in [`OperationGraph::tensors`], which cuDNN takes as the unique id.
pub type TensorId = usize;

/// Its arguments point to the `tensors`.
#[derive(Clone, Debug)]
pub struct CudnnCall {
    pub graph: OperationGraph,
    /// Those of the graph's that are on the device.
    pub tensors: Vec<TensorId>,
    /// How many of the engines that cuDNN offers for the graph are passed over.
    pub rank: usize,
    /// Where cuDNN's own part of the step's workspace starts.
    pub workspace_offset: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OperationGraph {
    pub tensors: Vec<GraphTensor>,
    /// Each reads only what is given, or computed before it.
    pub operations: Vec<Operation>,
    /// On `f32` operands, tensor cores mean TF32.
    pub allows_tensor_cores: bool,
    /// Whether it is meant for the engines that compile a kernel for each graph, or for the precompiled ones.
    pub is_compiled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GraphTensor {
    pub dtype: DType,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    pub storage: Storage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    Device,
    /// Never leaves the kernel.
    Virtual,
    /// The bits of an `f32` or `i32` that is passed by value.
    Constant(u32),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Convolution {
        image: TensorId,
        filter: TensorId,
        sum: TensorId,
        windows: Windows,
    },
    FilterGradient {
        image: TensorId,
        result_grad: TensorId,
        sum: TensorId,
        windows: Windows,
    },
    Pointwise(Pointwise),
    Select {
        condition: TensorId,
        x: TensorId,
        otherwise: TensorId,
        y: TensorId,
    },
    /// Each element's coordinate on an axis of `x`.
    Coordinate {
        axis: usize,
        x: TensorId,
        y: TensorId,
    },
    Matmul {
        a: TensorId,
        b: TensorId,
        c: TensorId,
    },
    /// Folds the axes that are shorter in `y`.
    Reduction {
        fold: Reduction,
        x: TensorId,
        y: TensorId,
    },
    /// The same elements, seen through the strides of `y`.
    Reshape {
        x: TensorId,
        y: TensorId,
    },
}

/// `y = mode(scales[0]·x, scales[1]·b)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pointwise {
    pub mode: Mode,
    pub x: TensorId,
    pub b: Option<TensorId>,
    pub y: TensorId,
    /// The bits of each `f32`.
    pub scales: [u32; 2],
}

/// The functions of cuDNN that we use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Has the meaning of the plan's function. Only those in [`Mode::FUNCTIONS`] are allowed.
    Apply(Func),
    Identity,
    Relu,
    AtLeast,
    Greater,
}

impl Mode {
    /// Left out: `Max`, `Min` and `Pow`, whose NaNs and signs cuDNN does not specify, and functions whose fast forms
    /// are poor for large arguments.
    pub const FUNCTIONS: &[Func] = {
        use Func::*;
        &[Add, Sub, Mul, Div, Neg, Abs, Floor, Ceil, Sqrt, Exp, Log, Erf, Tanh, Sigmoid, Gelu, GeluTanh]
    };
}

/// A number for each spatial axis of a convolution.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Windows {
    pub strides: Vec<i64>,
    pub dilations: Vec<i64>,
    pub padding_before: Vec<i64>,
    pub padding_after: Vec<i64>,
}

impl GraphTensor {
    /// The elements from its first to its last, with any gaps.
    pub fn span(&self) -> i64 {
        let reaches =
            self.shape.iter().zip(&self.strides).map(|(length, &stride)| (length - 1).saturating_mul(stride));
        reaches.fold(1, i64::saturating_add)
    }

    pub fn bytes(&self) -> usize {
        self.span() as usize * self.dtype.size()
    }
}

impl OperationGraph {
    pub fn has_relu(&self) -> bool {
        self.operations
            .iter()
            .any(|operation| matches!(operation, Operation::Pointwise(Pointwise { mode: Mode::Relu, .. })))
    }

    /// Enough to transpose every tensor, but not to write out an image's patches or attention's scores.
    pub fn most_workspace_bytes(&self) -> usize {
        let on_device = self.tensors.iter().filter(|tensor| tensor.storage == Storage::Device);
        (32 << 20) + 4 * on_device.map(GraphTensor::bytes).sum::<usize>()
    }
}
