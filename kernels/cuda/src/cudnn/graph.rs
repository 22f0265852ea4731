//! A cuDNN operation graph as plain data, and its descriptors.
//!
//! A graph says all that an execution plan depends on. It holds no address, so identical layers give equal ones.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
use cudarc::cudnn::sys::cudnnDataType_t::{self as DataType, *};
use cudarc::cudnn::sys::cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN;
pub(super) use cudarc::cudnn::sys::{cudnnPointwiseMode_t as Mode, cudnnReduceTensorOp_t as Fold};
use einfuse_plan::DType;

use super::api::{Api, Descriptor, Outcome};
use crate::driver::Address;

/// In bytes. The heuristics offer no engine for less.
pub(super) const ALIGNMENT: usize = 16;

/// Many engines index in 32 bits.
pub(super) const MOST_ELEMENTS: i64 = i32::MAX as i64;

/// A position in [`Graph::tensors`], which cuDNN takes as the unique id.
pub(super) type TensorId = usize;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Graph {
    pub tensors: Vec<Tensor>,
    /// Each reads only what is given, or computed before it.
    pub operations: Vec<Operation>,
    /// On `f32` operands, tensor cores mean TF32.
    pub allows_tensor_cores: bool,
    /// Whether it is meant for the engines that compile a kernel for each graph, or for the precompiled ones.
    pub is_compiled: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Tensor {
    pub dtype: DType,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    pub storage: Storage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Storage {
    Device,
    /// Never leaves the kernel.
    Virtual,
    /// The bits of an `f32` or `i32` that is passed by value.
    Constant(u32),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Operation {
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
        fold: Fold,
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
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Pointwise {
    pub mode: Mode,
    pub x: TensorId,
    pub b: Option<TensorId>,
    pub y: TensorId,
    pub scales: [f32; 2],
}

/// A number for each spatial axis of a convolution.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Windows {
    pub strides: Vec<i64>,
    pub dilations: Vec<i64>,
    pub padding_before: Vec<i64>,
    pub padding_after: Vec<i64>,
}

impl Tensor {
    /// The elements from its first to its last, with any gaps.
    pub fn span(&self) -> i64 {
        let reaches =
            self.shape.iter().zip(&self.strides).map(|(length, &stride)| (length - 1).saturating_mul(stride));
        reaches.fold(1, i64::saturating_add)
    }

    pub fn bytes(&self) -> usize {
        self.span() as usize * self.dtype.size()
    }

    fn describe(&self, api: &'static Api, id: TensorId) -> Outcome<Descriptor> {
        let is_by_value = matches!(self.storage, Storage::Constant(_));
        Descriptor::new(api, CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id as i64)?
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, data_type(self.dtype)?)?
            .set_all(CUDNN_ATTR_TENSOR_DIMENSIONS, &self.shape)?
            .set_all(CUDNN_ATTR_TENSOR_STRIDES, &self.strides)?
            .set(
                CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT,
                if is_by_value { self.dtype.size() } else { ALIGNMENT } as i64,
            )?
            .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, self.storage == Storage::Virtual)?
            .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, is_by_value)?
            .finalize()
    }
}

fn data_type(dtype: DType) -> Outcome<DataType> {
    Ok(match dtype {
        DType::F16 => CUDNN_DATA_HALF,
        DType::Bf16 => CUDNN_DATA_BFLOAT16,
        DType::F32 => CUDNN_DATA_FLOAT,
        DType::I32 => CUDNN_DATA_INT32,
        DType::Bool => CUDNN_DATA_BOOLEAN,
        _ => return Err(format!("it takes no {} tensor", dtype.name())),
    })
}

impl Graph {
    /// Where a run finds each tensor. It points into the graph for the constants.
    pub fn pack(
        &self,
        api: &'static Api,
        on_device: impl Iterator<Item = (TensorId, Address)>,
        workspace: Address,
    ) -> Outcome<Descriptor> {
        let by_value = self.tensors.iter().enumerate().filter_map(|(id, tensor)| match &tensor.storage {
            Storage::Constant(value) => Some((id, std::ptr::from_ref(value) as Address)),
            _ => None,
        });
        let (ids, pointers): (Vec<_>, Vec<_>) =
            on_device.chain(by_value).map(|(id, at)| (id as i64, at)).unzip();
        Descriptor::new(api, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .set_all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids)?
            .set_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &pointers)?
            .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace)?
            .finalize()
    }

    /// Enough to transpose every tensor, but not to write out an image's patches or attention's scores.
    pub fn most_workspace_bytes(&self) -> usize {
        let on_device = self.tensors.iter().filter(|tensor| tensor.storage == Storage::Device);
        (32 << 20) + 4 * on_device.map(Tensor::bytes).sum::<usize>()
    }

    /// The descriptor of each operation. What they refer to is added to `parts`.
    pub fn describe(&self, api: &'static Api, parts: &mut Vec<Descriptor>) -> Outcome<Vec<Descriptor>> {
        let tensors = self.tensors.iter().enumerate().map(|(id, tensor)| tensor.describe(api, id));
        let mut describer = Describer { api, graph: self, tensors: tensors.collect::<Outcome<_>>()?, parts };
        let operations = self.operations.iter().map(|operation| describer.operation(operation)?.finalize());
        let operations = operations.collect();
        describer.parts.extend(describer.tensors);
        operations
    }
}

struct Describer<'a> {
    api: &'static Api,
    graph: &'a Graph,
    tensors: Vec<Descriptor>,
    parts: &'a mut Vec<Descriptor>,
}

impl Describer<'_> {
    /// Not yet finalised.
    fn operation(&mut self, operation: &Operation) -> Outcome<Descriptor> {
        let api = self.api;
        match *operation {
            Operation::Convolution { image, filter, sum, ref windows } => {
                Descriptor::new(api, CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, self.windows(windows)?)?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, &self.tensors[image])?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, &self.tensors[filter])?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, &self.tensors[sum])?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, 1f32)?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, 0f32)
            }
            Operation::FilterGradient { image, result_grad, sum, ref windows } => {
                Descriptor::new(api, CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR)?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC, self.windows(windows)?)?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, &self.tensors[image])?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, &self.tensors[result_grad])?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, &self.tensors[sum])?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA, 1f32)?
                    .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA, 0f32)
            }
            Operation::Pointwise(Pointwise { mode, x, b, y, scales }) => {
                let math = Some(self.graph.tensors[y].dtype).filter(|dtype| !dtype.is_float());
                let function = self.function(mode, math.unwrap_or(DType::F32))?;
                let operation =
                    self.pointwise(function, x, y)?.set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, scales[0])?;
                let Some(b) = b else { return Ok(operation) };
                operation
                    .set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, &self.tensors[b])?
                    .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, scales[1])
            }
            Operation::Select { condition, x, otherwise, y } => self
                .pointwise(self.function(Mode::CUDNN_POINTWISE_BINARY_SELECT, DType::F32)?, x, y)?
                .set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, &self.tensors[otherwise])?
                .set(CUDNN_ATTR_OPERATION_POINTWISE_TDESC, &self.tensors[condition]),
            Operation::Coordinate { axis, x, y } => {
                let function = self.function(Mode::CUDNN_POINTWISE_GEN_INDEX, DType::F32)?;
                self.pointwise(function.set(CUDNN_ATTR_POINTWISE_AXIS, axis as i64)?, x, y)
            }
            Operation::Matmul { a, b, c } => {
                let product = Descriptor::new(api, CUDNN_BACKEND_MATMUL_DESCRIPTOR)?
                    .set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_DATA_FLOAT)?;
                Descriptor::new(api, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)?
                    .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, self.keep(product)?)?
                    .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, &self.tensors[a])?
                    .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, &self.tensors[b])?
                    .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, &self.tensors[c])
            }
            Operation::Reduction { fold, x, y } => {
                let fold = Descriptor::new(api, CUDNN_BACKEND_REDUCTION_DESCRIPTOR)?
                    .set(CUDNN_ATTR_REDUCTION_OPERATOR, fold)?
                    .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_DATA_FLOAT)?;
                Descriptor::new(api, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)?
                    .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, self.keep(fold)?)?
                    .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, &self.tensors[x])?
                    .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, &self.tensors[y])
            }
            Operation::Reshape { x, y } => Descriptor::new(api, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)?
                .set(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, &self.tensors[x])?
                .set(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, &self.tensors[y]),
        }
    }

    fn keep(&mut self, part: Descriptor) -> Outcome<&Descriptor> {
        self.parts.push(part.finalize()?);
        Ok(&self.parts[self.parts.len() - 1])
    }

    fn windows(&mut self, windows: &Windows) -> Outcome<&Descriptor> {
        let convolution = Descriptor::new(self.api, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
            .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT)?
            .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)?
            .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, windows.strides.len() as i64)?
            .set_all(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &windows.strides)?
            .set_all(CUDNN_ATTR_CONVOLUTION_DILATIONS, &windows.dilations)?
            .set_all(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &windows.padding_before)?
            .set_all(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &windows.padding_after)?;
        self.keep(convolution)
    }

    fn function(&self, mode: Mode, math: DType) -> Outcome<Descriptor> {
        Descriptor::new(self.api, CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
            .set(CUDNN_ATTR_POINTWISE_MODE, mode)?
            .set(CUDNN_ATTR_POINTWISE_MATH_PREC, data_type(math)?)?
            .set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_PROPAGATE_NAN)
    }

    fn pointwise(&mut self, function: Descriptor, x: TensorId, y: TensorId) -> Outcome<Descriptor> {
        Descriptor::new(self.api, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, self.keep(function)?)?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, &self.tensors[x])?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, &self.tensors[y])
    }
}
