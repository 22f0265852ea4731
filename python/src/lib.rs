//! `einfuse._native`: the thin layer under the Python package. `einfuse/_native.pyi` has its types.

mod detached;
mod dlpack;
mod model;
mod onnx;
mod program;
mod session;
mod state;

use std::ffi::OsString;
use std::path::PathBuf;

use einfuse::{DType, Error};
use pyo3::exceptions::{
    PyIndexError, PyMemoryError, PyNotImplementedError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;

use crate::detached::detached;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    detached::register_fork_hooks(module)?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("SEED_INPUT", einfuse::SEED_INPUT)?;
    module.add("ALIGNMENT", einfuse::foreign::ALIGNMENT)?;
    module.add("DEFAULT_STREAM", einfuse::foreign::DEFAULT_STREAM)?;
    module.add_class::<model::Model>()?;
    module.add_class::<detached::Stop>()?;
    module.add_class::<session::Session>()?;
    module.add_class::<state::State>()?;
    module.add_class::<session::Plan>()?;
    module.add_class::<session::RunRecord>()?;
    module.add_class::<session::Listing>()?;
    module.add_class::<session::PyTensor>()?;
    module.add_class::<program::Program>()?;
    module.add_class::<program::PyPass>()?;
    module.add_class::<dlpack::Imported>()?;
    module.add_function(wrap_pyfunction!(onnx::encode, module)?)?;
    module.add_function(wrap_pyfunction!(command_line, module)?)?;
    module.add_function(wrap_pyfunction!(usable_gpus, module)?)?;
    module.add_function(wrap_pyfunction!(search_sites, module)?)
}

#[pyfunction]
fn command_line(py: Python, words: Vec<OsString>) -> u8 {
    py.detach(|| einfuse::cli::main(words))
}

#[pyfunction]
fn usable_gpus(py: Python) -> PyResult<usize> {
    detached(py, || Ok(einfuse::foreign::usable_gpus()))
}

#[pyfunction]
fn search_sites(folders: Vec<PathBuf>) {
    einfuse::foreign::search_python_sites(folders);
}

/// The built-in exception that a Python programmer would expect.
fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Io { source, .. } => std::io::Error::new(source.kind(), message).into(),
        Error::Unsupported(_) => PyNotImplementedError::new_err(message),
        Error::InputType { .. } => PyTypeError::new_err(message),
        Error::IndexOutOfRange(_) => PyIndexError::new_err(message),
        Error::OutOfMemory(_) => PyMemoryError::new_err(message),
        Error::InvalidModel(_)
        | Error::InvalidTensor(_)
        | Error::InvalidOption(_)
        | Error::UnknownName { .. }
        | Error::MissingInput { .. }
        | Error::InputShape { .. }
        | Error::DimensionConflict { .. }
        | Error::UnboundDimensions { .. }
        | Error::NeedsValues { .. } => PyValueError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

/// The name that NumPy and PyTorch share.
fn dtype_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::U8 => "uint8",
        DType::U16 => "uint16",
        DType::U32 => "uint32",
        DType::U64 => "uint64",
        DType::I8 => "int8",
        DType::I16 => "int16",
        DType::I32 => "int32",
        DType::I64 => "int64",
        DType::F16 => "float16",
        DType::Bf16 => "bfloat16",
        DType::F32 => "float32",
        DType::F64 => "float64",
    }
}

fn named_dtype(name: &str) -> PyResult<DType> {
    let found = DType::ALL.into_iter().find(|&dtype| dtype_name(dtype) == name);
    found.ok_or_else(|| PyTypeError::new_err(format!("elements of type {name} are not supported")))
}
