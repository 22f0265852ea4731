//! Turns an operation graph into cuDNN's descriptors.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
use cudarc::cudnn::sys::cudnnDataType_t::{self as DataType, *};
use cudarc::cudnn::sys::cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN;
use cudarc::cudnn::sys::cudnnPointwiseMode_t::{self as RawMode, *};
use cudarc::cudnn::sys::cudnnReduceTensorOp_t::{self as RawReduction, *};
use einfuse_cuda_kernels::cudnn::graph::{
    ALIGNMENT, GraphTensor, Mode, Operation, OperationGraph, Pointwise, Storage, TensorId, Windows,
};
use einfuse_plan::{DType, Func, Reduction};

use super::api::{Api, Descriptor};
use crate::driver::Address;
use crate::error::{LibraryError, LibraryResult};

/// Where a run finds each tensor. It points into the graph for the constants.
pub(super) fn pack(
    api: &'static Api,
    graph: &OperationGraph,
    on_device: impl Iterator<Item = (TensorId, Address)>,
    workspace: Address,
) -> LibraryResult<Descriptor> {
    let by_value = graph.tensors.iter().enumerate().filter_map(|(id, tensor)| match &tensor.storage {
        Storage::Constant(value) => Some((id, std::ptr::from_ref(value) as Address)),
        _ => None,
    });
    let (ids, pointers): (Vec<_>, Vec<_>) = on_device.chain(by_value).map(|(id, at)| (id as i64, at)).unzip();
    Descriptor::new(api, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
        .set_all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids)?
        .set_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &pointers)?
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace)?
        .finalize()
}

/// The descriptor of each operation. What they refer to is added to `parts`.
pub(super) fn operations(
    api: &'static Api,
    graph: &OperationGraph,
    parts: &mut Vec<Descriptor>,
) -> LibraryResult<Vec<Descriptor>> {
    let tensors = graph.tensors.iter().enumerate().map(|(id, each)| tensor(api, each, id));
    let mut describer = Describer { api, graph, tensors: tensors.collect::<LibraryResult<_>>()?, parts };
    let operations = graph.operations.iter().map(|operation| describer.operation(operation)?.finalize());
    let operations = operations.collect();
    describer.parts.extend(describer.tensors);
    operations
}

struct Describer<'a> {
    api: &'static Api,
    graph: &'a OperationGraph,
    tensors: Vec<Descriptor>,
    parts: &'a mut Vec<Descriptor>,
}

impl Describer<'_> {
    /// Describes an operation. The caller must still finalise the descriptor.
    fn operation(&mut self, operation: &Operation) -> LibraryResult<Descriptor> {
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
                let scales = scales.map(f32::from_bits);
                let math = Some(self.graph.tensors[y].dtype).filter(|dtype| !dtype.is_float());
                let function = self.function(pointwise_mode(mode)?, math.unwrap_or(DType::F32))?;
                let operation =
                    self.pointwise(function, x, y)?.set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, scales[0])?;
                let Some(b) = b else { return Ok(operation) };
                operation
                    .set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, &self.tensors[b])?
                    .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, scales[1])
            }
            Operation::Select { condition, x, otherwise, y } => self
                .pointwise(self.function(CUDNN_POINTWISE_BINARY_SELECT, DType::F32)?, x, y)?
                .set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, &self.tensors[otherwise])?
                .set(CUDNN_ATTR_OPERATION_POINTWISE_TDESC, &self.tensors[condition]),
            Operation::Coordinate { axis, x, y } => {
                let function = self.function(CUDNN_POINTWISE_GEN_INDEX, DType::F32)?;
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
                    .set(CUDNN_ATTR_REDUCTION_OPERATOR, reduction_operator(fold))?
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

    fn keep(&mut self, part: Descriptor) -> LibraryResult<&Descriptor> {
        self.parts.push(part.finalize()?);
        Ok(&self.parts[self.parts.len() - 1])
    }

    fn windows(&mut self, windows: &Windows) -> LibraryResult<&Descriptor> {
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

    fn function(&self, mode: RawMode, math: DType) -> LibraryResult<Descriptor> {
        Descriptor::new(self.api, CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
            .set(CUDNN_ATTR_POINTWISE_MODE, mode)?
            .set(CUDNN_ATTR_POINTWISE_MATH_PREC, data_type(math)?)?
            .set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_PROPAGATE_NAN)
    }

    fn pointwise(&mut self, function: Descriptor, x: TensorId, y: TensorId) -> LibraryResult<Descriptor> {
        Descriptor::new(self.api, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, self.keep(function)?)?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, &self.tensors[x])?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, &self.tensors[y])
    }
}

fn tensor(api: &'static Api, tensor: &GraphTensor, id: TensorId) -> LibraryResult<Descriptor> {
    let is_by_value = matches!(tensor.storage, Storage::Constant(_));
    Descriptor::new(api, CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
        .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id as i64)?
        .set(CUDNN_ATTR_TENSOR_DATA_TYPE, data_type(tensor.dtype)?)?
        .set_all(CUDNN_ATTR_TENSOR_DIMENSIONS, &tensor.shape)?
        .set_all(CUDNN_ATTR_TENSOR_STRIDES, &tensor.strides)?
        .set(
            CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT,
            if is_by_value { tensor.dtype.size() } else { ALIGNMENT } as i64,
        )?
        .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, tensor.storage == Storage::Virtual)?
        .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, is_by_value)?
        .finalize()
}

fn data_type(dtype: DType) -> LibraryResult<DataType> {
    Ok(match dtype {
        DType::F16 => CUDNN_DATA_HALF,
        DType::Bf16 => CUDNN_DATA_BFLOAT16,
        DType::F32 => CUDNN_DATA_FLOAT,
        DType::I32 => CUDNN_DATA_INT32,
        DType::Bool => CUDNN_DATA_BOOLEAN,
        _ => return Err(LibraryError::Lacks(format!("{dtype} tensors"))),
    })
}

fn pointwise_mode(mode: Mode) -> LibraryResult<RawMode> {
    Ok(match mode {
        Mode::Identity => CUDNN_POINTWISE_IDENTITY,
        Mode::Relu => CUDNN_POINTWISE_RELU_FWD,
        Mode::AtLeast => CUDNN_POINTWISE_CMP_GE,
        Mode::Greater => CUDNN_POINTWISE_CMP_GT,
        Mode::Apply(Func::Add) => CUDNN_POINTWISE_ADD,
        Mode::Apply(Func::Sub) => CUDNN_POINTWISE_SUB,
        Mode::Apply(Func::Mul) => CUDNN_POINTWISE_MUL,
        Mode::Apply(Func::Div) => CUDNN_POINTWISE_DIV,
        Mode::Apply(Func::Neg) => CUDNN_POINTWISE_NEG,
        Mode::Apply(Func::Abs) => CUDNN_POINTWISE_ABS,
        Mode::Apply(Func::Floor) => CUDNN_POINTWISE_FLOOR,
        Mode::Apply(Func::Ceil) => CUDNN_POINTWISE_CEIL,
        Mode::Apply(Func::Sqrt) => CUDNN_POINTWISE_SQRT,
        Mode::Apply(Func::Exp) => CUDNN_POINTWISE_EXP,
        Mode::Apply(Func::Log) => CUDNN_POINTWISE_LOG,
        Mode::Apply(Func::Erf) => CUDNN_POINTWISE_ERF,
        Mode::Apply(Func::Tanh) => CUDNN_POINTWISE_TANH_FWD,
        Mode::Apply(Func::Sigmoid) => CUDNN_POINTWISE_SIGMOID_FWD,
        Mode::Apply(Func::Gelu) => CUDNN_POINTWISE_GELU_FWD,
        Mode::Apply(Func::GeluTanh) => CUDNN_POINTWISE_GELU_APPROX_TANH_FWD,
        Mode::Apply(func) => return Err(LibraryError::Lacks(func.name().to_string())),
    })
}

fn reduction_operator(reduction: Reduction) -> RawReduction {
    match reduction {
        Reduction::Sum => CUDNN_REDUCE_TENSOR_ADD,
        Reduction::Product => CUDNN_REDUCE_TENSOR_MUL,
        Reduction::Max => CUDNN_REDUCE_TENSOR_MAX,
        Reduction::Min => CUDNN_REDUCE_TENSOR_MIN,
    }
}
