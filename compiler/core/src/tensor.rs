//! Tensors in host memory.

use std::borrow::Cow;
use std::fmt;

use bytemuck::{Pod, pod_read_unaligned};
use bytes::Bytes;
use half::{bf16, f16};

use crate::{DType, Scalar};

/// A Rust type that tensors can hold.
pub trait Element: Pod + Send + Sync {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(impl Element for $rust { const DTYPE: DType = DType::$dtype; })*};
}
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);

/// An immutable row-major tensor. Clones share its bytes, which may lie unaligned in a mapped file.
#[derive(Clone, PartialEq, Eq)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Bytes,
}

struct Owned<T>(Vec<T>);

impl<T: Pod> AsRef<[u8]> for Owned<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// `None` unless `bytes` is exactly as long as the shape and type need.
    pub fn from_bytes(dtype: DType, shape: Vec<usize>, bytes: Bytes) -> Option<Self> {
        let needed = shape.iter().try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent))?;
        (needed == bytes.len()).then_some(Self { dtype, shape, bytes })
    }

    /// A vector of `values`, not copied.
    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self { dtype: T::DTYPE, shape: vec![values.len()], bytes: Bytes::from_owner(Owned(values)) }
    }

    /// A vector of `values`, each rounded or wrapped to `dtype`.
    pub fn from_scalars(dtype: DType, values: impl IntoIterator<Item = Scalar>) -> Self {
        let values = values.into_iter();
        macro_rules! collect {
            ($read:ident, $convert:expr) => {
                Self::vector(values.map(Scalar::$read).map($convert).collect())
            };
        }
        let tensor = match dtype {
            DType::Bool => collect!(to_i64, |x| u8::from(x != 0)),
            DType::U8 | DType::I8 => collect!(to_i64, |x| x as u8),
            DType::U16 | DType::I16 => collect!(to_i64, |x| x as u16),
            DType::U32 | DType::I32 => collect!(to_i64, |x| x as u32),
            DType::U64 | DType::I64 => collect!(to_i64, |x| x),
            DType::F16 => collect!(to_f64, f16::from_f64),
            DType::Bf16 => collect!(to_f64, bf16::from_f64),
            DType::F32 => collect!(to_f64, |x| x as f32),
            DType::F64 => collect!(to_f64, |x| x),
        };
        Self { dtype, ..tensor }
    }

    /// The same elements under another shape; `None` if their number differs.
    pub fn reshaped(&self, shape: Vec<usize>) -> Option<Self> {
        Self::from_bytes(self.dtype, shape, self.bytes.clone())
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The elements, copied only if they are unaligned; `None` if they are of another type.
    pub fn values<T: Element>(&self) -> Option<Cow<'_, [T]>> {
        let copied = || Cow::Owned(self.bytes.chunks_exact(size_of::<T>()).map(pod_read_unaligned).collect());
        (self.dtype == T::DTYPE)
            .then(|| bytemuck::try_cast_slice(&self.bytes).map_or_else(|_| copied(), Cow::Borrowed))
    }

    /// The element at a row-major position, which must be below [`len`](Self::len).
    pub fn get(&self, position: usize) -> Scalar {
        let size = self.dtype.size();
        let bytes = &self.bytes[position * size..][..size];
        match self.dtype {
            DType::Bool => Scalar::from(bytes[0] != 0),
            DType::U8 | DType::I8 => Scalar::Int(self.dtype.wrap(bytes[0].into())),
            DType::U16 | DType::I16 => Scalar::Int(self.dtype.wrap(pod_read_unaligned::<u16>(bytes).into())),
            DType::U32 | DType::I32 => Scalar::Int(self.dtype.wrap(pod_read_unaligned::<u32>(bytes).into())),
            DType::U64 | DType::I64 => Scalar::Int(pod_read_unaligned(bytes)),
            DType::F16 => Scalar::Float(pod_read_unaligned::<f16>(bytes).into()),
            DType::Bf16 => Scalar::Float(pod_read_unaligned::<bf16>(bytes).into()),
            DType::F32 => Scalar::Float(pod_read_unaligned::<f32>(bytes).into()),
            DType::F64 => Scalar::Float(pod_read_unaligned(bytes)),
        }
    }

    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        (0..self.len()).map(|position| self.get(position))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
