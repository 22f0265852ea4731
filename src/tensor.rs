//! Tensors, on the host or on a GPU.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use einfuse_plan::Scalar;
use einfuse_runtime::{DeviceBuffer, HostBuffer, Lease, check_room};
use half::{bf16, f16};

use crate::{DType, Device, Error, Result};

/// A Rust type that a [`Tensor`] can hold: the integers of 8 to 64 bits, [`f16`](struct@f16), [`bf16`], `f32`
/// and `f64`.
pub trait Element: einfuse_plan::Element {}

macro_rules! elements {
    ($($rust:ty),*) => {$(impl Element for $rust {})*};
}
elements!(u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64);

/// An immutable row-major tensor. Clones share its memory.
///
/// It is in host memory, unless it came from [`Session::upload`](crate::Session::upload),
/// [`Session::run_on_device`](crate::Session::run_on_device) or [`Session::enqueue`](crate::Session::enqueue). Reading
/// such a tensor waits for the work that makes it, and copies it to the host.
///
/// ```
/// use einfuse::{DType, Tensor};
///
/// let ids = Tensor::new([1, 3], vec![101_i64, 7592, 102])?;
/// assert_eq!((ids.dtype(), ids.shape()), (DType::I64, &[1, 3][..]));
/// assert_eq!(ids.values::<i64>()?[1], 7592);
/// # Ok::<(), einfuse::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(pub(crate) Storage);

#[derive(Clone)]
pub(crate) enum Storage {
    Host(einfuse_plan::Tensor),
    Cuda { dtype: DType, shape: Vec<usize>, buffer: Arc<Lease<Box<dyn DeviceBuffer>>> },
}

impl Tensor {
    /// Takes the values without copying them. It is an error if their number does not fit the shape.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Result<Self> {
        Self::host(einfuse_plan::Tensor::vector(values)).reshape(shape)
    }

    /// A tensor of rank 0.
    pub fn scalar<T: Element>(value: T) -> Self {
        let vector = einfuse_plan::Tensor::vector(vec![value]);
        Self::host(vector.reshaped(Vec::new()).unwrap_or(vector))
    }

    /// A tensor of [`DType::Bool`].
    pub fn from_bools(shape: impl Into<Vec<usize>>, values: &[bool]) -> Result<Self> {
        Self::from_bytes(DType::Bool, shape, values.iter().copied().map(u8::from).collect::<Vec<_>>())
    }

    /// A tensor of zeros, or of `false`.
    pub fn zeros(dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        let bytes = byte_count(dtype, &shape)?;
        Self::from_bytes(dtype, shape, HostBuffer::new(bytes)?)
    }

    /// Shares little-endian bytes that something else owns, such as a vector or a mapped file. They need not be
    /// aligned. A boolean is one byte, which is true unless it is 0.
    pub fn from_bytes(
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        bytes: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Self> {
        let (shape, mut bytes) = (shape.into(), Bytes::from_owner(bytes));
        if dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
            bytes = bytes.iter().map(|&byte| byte.min(1)).collect();
        }
        let (needed, given) = (byte_count(dtype, &shape)?, bytes.len());
        let tensor = einfuse_plan::Tensor::from_bytes(dtype, shape.clone(), bytes);
        tensor.map(Self::host).ok_or_else(|| {
            Error::InvalidTensor(format!("a tensor of {dtype}{shape:?} takes {needed} bytes, not {given}"))
        })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        match &self.0 {
            Storage::Host(tensor) => tensor.dtype(),
            Storage::Cuda { dtype, .. } => *dtype,
        }
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        match &self.0 {
            Storage::Host(tensor) => tensor.shape(),
            Storage::Cuda { shape, .. } => shape,
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether some axis has length 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        match &self.0 {
            Storage::Host(_) => Device::Cpu,
            Storage::Cuda { buffer, .. } => Device::Cuda(buffer.ordinal()),
        }
    }

    /// The elements, which must be of type `T`. They are copied only if they are unaligned or on a GPU.
    pub fn values<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        let values = match self.on_host()? {
            Cow::Borrowed(tensor) => tensor.values(),
            Cow::Owned(tensor) => tensor.values().map(|values| values.into_owned().into()),
        };
        values.ok_or_else(|| {
            let (held, asked) = (self.dtype(), T::DTYPE);
            Error::InvalidTensor(format!("the tensor holds {held}, not {asked}; `cast` converts it"))
        })
    }

    /// The elements as little-endian bytes. They are copied only if they are on a GPU.
    pub fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        Ok(match self.on_host()? {
            Cow::Borrowed(tensor) => Cow::Borrowed(tensor.bytes()),
            Cow::Owned(tensor) => Cow::Owned(tensor.bytes().to_vec()),
        })
    }

    /// Each element, of whatever type, as the nearest `f64`.
    pub fn iter_f64(&self) -> Result<impl ExactSizeIterator<Item = f64> + Clone + use<>> {
        let tensor = self.on_host()?.into_owned();
        Ok((0..tensor.len())
            .map(move |position| tensor.get(position).cast(tensor.dtype(), DType::F64).to_f64()))
    }

    /// The same tensor in host memory.
    pub fn to_host(&self) -> Result<Self> {
        Ok(Self::host(self.on_host()?.into_owned()))
    }

    /// The same elements under another shape, without a copy.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let (shape, len) = (shape.into(), self.len());
        let fits = byte_count(self.dtype(), &shape)? == len * self.dtype().size();
        let storage = match &self.0 {
            Storage::Host(tensor) => tensor.reshaped(shape.clone()).map(Storage::Host),
            Storage::Cuda { dtype, buffer, .. } => {
                fits.then(|| Storage::Cuda { dtype: *dtype, shape: shape.clone(), buffer: buffer.clone() })
            }
        };
        storage
            .map(Self)
            .ok_or_else(|| Error::InvalidTensor(format!("{len} elements do not fit the shape {shape:?}")))
    }

    /// Converts each element, on the host. Floats round to the nearest, and towards zero on the way to an
    /// integer. Integers wrap.
    pub fn cast(&self, to: DType) -> Result<Self> {
        let from = self.dtype();
        if from == to {
            return Ok(self.clone());
        }
        Self::from_scalars(to, self.shape(), self.on_host()?.scalars().map(|element| element.cast(from, to)))
    }

    pub(crate) fn from_scalars(
        dtype: DType,
        shape: &[usize],
        values: impl Iterator<Item = Scalar>,
    ) -> Result<Self> {
        check_room(byte_count(dtype, shape)?, "a tensor; use smaller sizes")?;
        Self::host(einfuse_plan::Tensor::from_scalars(dtype, values)).reshape(shape)
    }

    pub(crate) fn host(tensor: einfuse_plan::Tensor) -> Self {
        Self(Storage::Host(tensor))
    }

    pub(crate) fn on_host(&self) -> Result<Cow<'_, einfuse_plan::Tensor>> {
        match &self.0 {
            Storage::Host(tensor) => Ok(Cow::Borrowed(tensor)),
            Storage::Cuda { dtype, shape, buffer } => {
                let mut copy = HostBuffer::new(byte_count(*dtype, shape)?)?;
                buffer.read(copy.as_mut())?;
                Ok(Cow::Owned(Self::from_bytes(*dtype, shape.clone(), copy)?.on_host()?.into_owned()))
            }
        }
    }
}

/// Also makes sure that the other axes of an empty tensor cannot overflow a product.
pub(crate) fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent.max(1)));
    match bytes.filter(|&bytes| isize::try_from(bytes).is_ok()) {
        Some(bytes) => Ok(if shape.contains(&0) { 0 } else { bytes }),
        None => Err(Error::InvalidTensor(format!("a tensor of shape {shape:?} is too large"))),
    }
}

/// The type and shape, as in `f32[2, 384]`.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.shape())?;
        if self.device() == Device::Cpu { Ok(()) } else { write!(f, " on {}", self.device()) }
    }
}
