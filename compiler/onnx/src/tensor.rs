//! Decodes the tensors stored in a model.

use bytes::Bytes;
use einfuse_core::{DType, Dim, Scalar, Tensor};
use einfuse_ir::limits::{ELEMENTS, RANK};
use einfuse_ir::{Builder, Error, Result, Value, ensure};

use crate::expr::e;
use crate::limits::SPARSE_BYTES;
use crate::ops::unpack;
use crate::proto::{SparseTensorProto, TensorProto};
use crate::storage::ExternalData;

/// ONNX's element types, in order of their codes.
#[rustfmt::skip]
const TYPES: [Result<DType, &str>; 29] = {
    use DType::*;
    [
        Err("undefined"), Ok(F32), Ok(U8), Ok(I8), Ok(U16), Ok(I16), Ok(I32), Ok(I64), Err("string"), Ok(Bool),
        Ok(F16), Ok(F64), Ok(U32), Ok(U64), Err("complex64"), Err("complex128"), Ok(Bf16), Err("float8e4m3fn"),
        Err("float8e4m3fnuz"), Err("float8e5m2"), Err("float8e5m2fnuz"), Err("uint4"), Err("int4"),
        Err("float4e2m1"), Err("float8e8m0"), Err("uint2"), Err("int2"), Err("float6e2m3"), Err("float6e3m2"),
    ]
};

/// An element type that einfuse lacks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnsupportedType(i64);

impl std::fmt::Display for UnsupportedType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match usize::try_from(self.0).ok().and_then(|code| TYPES.get(code)) {
            Some(Err(name)) => write!(f, "the element type {name}"),
            _ => write!(f, "the element type with code {}", self.0),
        }
    }
}

impl From<UnsupportedType> for Error {
    fn from(dtype: UnsupportedType) -> Self {
        Self::Unsupported(format!("{dtype} is not supported"))
    }
}

/// A stored tensor. One of a type that we lack is no fault until something needs it.
pub(crate) type Decoded<T = Tensor> = Result<T, UnsupportedType>;

#[derive(Clone)]
pub(crate) enum Initializer {
    Tensor(Tensor),
    Nibbles(Nibbles),
}

/// Integers of 4 bits, two in a byte.
#[derive(Clone)]
pub(crate) struct Nibbles {
    bytes: Tensor,
    shape: Vec<Dim>,
    is_signed: bool,
}

impl Nibbles {
    /// The same values as `u8` or `i8`. They are spelled as arithmetic on the bytes, so nothing is unpacked yet.
    pub fn unpack(&self, builder: &mut Builder) -> Result<Value> {
        let bytes = builder.constant(&self.bytes);
        let mut codes = unpack(builder, &bytes, 4, &self.shape.iter().product())?;
        if self.is_signed {
            codes = ((e(codes) ^ 8.0).cast(DType::I8) - 8.0).lower(builder)?;
        }
        builder.reshape(&codes, &self.shape)
    }
}

pub(crate) fn decode_initializer(
    proto: TensorProto,
    external: &mut ExternalData,
) -> Result<Decoded<Initializer>> {
    let is_signed = match usize::try_from(proto.data_type).ok().and_then(|code| TYPES.get(code)) {
        Some(Err("uint4")) => false,
        Some(Err("int4")) => true,
        _ => return Ok(decode(proto, external)?.map(Initializer::Tensor)),
    };
    let (_, count) = extent(DType::U8, &proto.dims)?;
    let shape = proto.dims.iter().copied().map(Dim::new).collect();
    let bytes =
        decode_as(DType::U8, TensorProto { dims: vec![count.div_ceil(2) as i64], ..proto }, external)?;
    Ok(Ok(Initializer::Nibbles(Nibbles { bytes, shape, is_signed })))
}

pub(crate) fn dtype(code: i64) -> Result<DType, UnsupportedType> {
    let known = usize::try_from(code).ok().and_then(|code| TYPES.get(code)?.ok());
    known.ok_or(UnsupportedType(code))
}

pub(crate) fn decode(proto: TensorProto, external: &mut ExternalData) -> Result<Decoded> {
    match dtype(proto.data_type.into()) {
        Ok(dtype) => decode_as(dtype, proto, external).map(Ok),
        Err(unsupported) => Ok(Err(unsupported)),
    }
}

fn decode_as(dtype: DType, proto: TensorProto, external: &mut ExternalData) -> Result<Tensor> {
    let (shape, needed) = extent(dtype, &proto.dims)?;
    let bytes = if proto.data_location == 1 {
        external.slice(&proto.external_data, needed)?
    } else if proto.raw_data.is_empty() {
        typed_field(dtype, proto)
    } else {
        proto.raw_data
    };
    // Kernels take a boolean to be 0 or 1.
    let is_loose = dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1);
    let bytes = if is_loose { bytes.iter().map(|&byte| byte.min(1)).collect() } else { bytes };
    let found = bytes.len();
    Tensor::from_bytes(dtype, shape.clone(), bytes).ok_or_else(|| {
        Error::Invalid(format!("{dtype}{shape:?} takes {needed} bytes, but the model holds {found}"))
    })
}

/// The shape, and the bytes that it takes.
fn extent(dtype: DType, dims: &[i64]) -> Result<(Vec<usize>, usize)> {
    RANK.check(dims.len())?;
    ensure!(dims.iter().all(|&extent| extent >= 0), "the shape {dims:?} has a negative length");
    // Empty axes count as 1 in this check, since strides are still worked out across them.
    let room = dims.iter().fold(1_i64, |room, &extent| room.saturating_mul(extent.max(1)));
    ELEMENTS.check(room).map_err(|error| error.at(format!("the shape {dims:?}")))?;
    let shape: Vec<usize> = dims.iter().map(|&extent| extent as usize).collect();
    let bytes = shape.iter().product::<usize>() * dtype.size();
    Ok((shape, bytes))
}

fn typed_field(dtype: DType, proto: TensorProto) -> Bytes {
    let narrow = proto.int32_data.iter().map(|&value| Scalar::Int(value.into()));
    let tensor = match dtype {
        DType::F32 => Tensor::vector(proto.float_data),
        DType::F64 => Tensor::vector(proto.double_data),
        DType::I64 => Tensor::vector(proto.int64_data),
        DType::U64 => Tensor::vector(proto.uint64_data),
        DType::U32 => Tensor::vector(proto.uint64_data.iter().map(|&value| value as u32).collect()),
        // The field holds their bits.
        DType::F16 | DType::Bf16 => Tensor::from_scalars(DType::U16, narrow),
        _ => Tensor::from_scalars(dtype, narrow),
    };
    tensor.bytes().clone()
}

/// A sparse tensor, filled out with zeros.
pub(crate) fn decode_sparse(proto: SparseTensorProto, external: &mut ExternalData) -> Result<Decoded> {
    let values = match decode(proto.values.unwrap_or_default(), external)? {
        Ok(values) => values,
        unsupported => return Ok(unsupported),
    };
    let indices = decode(proto.indices.unwrap_or_default(), external)??;
    let (dtype, size) = (values.dtype(), values.dtype().size());
    let (shape, bytes) = extent(dtype, &proto.dims)?;
    external.sparse_bytes += bytes;
    SPARSE_BYTES.check(external.sparse_bytes)?;
    // Each value has either one row-major position, or a coordinate on every axis.
    let extents = if indices.shape().len() == 1 { vec![bytes / size] } else { shape.clone() };
    ensure!(indices.len() == values.len() * extents.len(), "{values:?} does not fit the indices {indices:?}");
    let no_room = |()| Error::Unsupported(format!("there is no memory to fill out its {bytes} bytes"));
    let mut dense: Vec<u8> = bytemuck::try_zeroed_vec(bytes).map_err(no_room)?;
    for (n, value) in values.bytes().chunks(size).enumerate() {
        let mut position = 0;
        for (axis, &extent) in extents.iter().enumerate() {
            let index = indices.get(n * extents.len() + axis).to_i64();
            if !(0..extent as i64).contains(&index) {
                return Err(Error::IndexOutOfRange { index, extent: extent as i64 });
            }
            position = position * extent + index as usize;
        }
        dense[position * size..][..size].copy_from_slice(value);
    }
    Ok(Ok(Tensor::from_bytes(dtype, shape, dense.into()).expect("it was sized from the shape")))
}
