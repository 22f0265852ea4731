//! Takes tensors from DLPack capsules, and puts them into others.

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor};
use dlpark::metadata::Dynamic;
use dlpark::python::{ImportedDlpack, from_dlpack};
use einfuse::{DType, Device, Tensor, foreign};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::dtype_name;

/// Another library's tensor, which lives as long as this does.
#[pyclass(frozen)]
pub struct Imported(ImportedDlpack);

/// The type, the shape, the strides in elements if there are any, the device and the address.
type Description = (&'static str, Vec<i64>, Option<Vec<i64>>, String, u64);

#[pymethods]
impl Imported {
    #[new]
    fn new(capsule: &Bound<PyCapsule>) -> PyResult<Self> {
        from_dlpack(capsule.as_any().as_borrowed(), None, None).map(Self)
    }

    fn describe(&self) -> PyResult<Description> {
        let tensor = self.0.validate().map_err(buffer_error)?;
        let Some(dtype) = DType::ALL.into_iter().find(|&dtype| element(dtype).matches(tensor.dtype())) else {
            let DLDataType { code: DLDataTypeCode(code), bits, .. } = tensor.dtype();
            let message = format!("elements of DLPack type {code} with {bits} bits are not supported");
            return Err(PyTypeError::new_err(message));
        };
        let device = match tensor.device().device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST => Device::Cpu,
            DLDeviceType::CUDA => Device::Cuda(tensor.device().device_id as usize),
            DLDeviceType(other) => {
                return Err(PyTypeError::new_err(format!("DLPack device type {other} is not supported")));
            }
        };
        let (shape, strides) = (tensor.shape().to_vec(), tensor.strides().map(<[i64]>::to_vec));
        Ok((
            dtype_name(dtype),
            shape,
            strides,
            device.to_string(),
            tensor.data_ptr() as u64 + tensor.byte_offset(),
        ))
    }
}

/// In the unversioned form, which every framework reads.
pub fn export(py: Python, tensor: Tensor) -> PyResult<Bound<PyAny>> {
    let (address, dtype) = (foreign::address(&tensor), element(tensor.dtype()));
    let device = match tensor.device() {
        Device::Cuda(ordinal) => DLDevice::cuda(ordinal as i32),
        _ => DLDevice::CPU,
    };
    let layout = Dynamic::compact(tensor.shape().to_vec());
    let mut exported = layout.initialize_as::<DLManagedTensor>(Box::new(tensor)).map_err(buffer_error)?;
    exported.set_data(address as *mut _).set_dtype(dtype).set_device(device);
    // SAFETY: it describes the tensor, which it owns.
    unsafe { exported.finish() }.into_pyobject(py)
}

fn element(dtype: DType) -> DLDataType {
    let code = match dtype {
        DType::Bool => DLDataTypeCode::BOOL,
        DType::Bf16 => DLDataTypeCode::BFLOAT,
        _ if dtype.is_float() => DLDataTypeCode::FLOAT,
        _ if dtype.is_unsigned() => DLDataTypeCode::UINT,
        _ => DLDataTypeCode::INT,
    };
    DLDataType::scalar(code, 8 * dtype.size() as u8)
}

fn buffer_error(error: impl ToString) -> PyErr {
    PyBufferError::new_err(error.to_string())
}
