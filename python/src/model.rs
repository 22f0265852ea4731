//! A model that has been read, and what it says about itself.

use std::collections::HashMap;
use std::path::PathBuf;

use einfuse::foreign::{self, Interface};
use einfuse::{Dim, Error};
use einfuse_onnx::{Declaration, Length};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::{detached, dtype_name, named_dtype};

#[pyclass(frozen)]
pub struct Model(pub einfuse::Model);

#[derive(FromPyObject)]
enum ModelSource {
    Onnx(PyBackedBytes),
    File(PathBuf),
}

#[derive(FromPyObject, IntoPyObject)]
enum Axis {
    Fixed(i64),
    Named(String),
}

/// A name, an element type and a shape, with `None` for whatever is not known.
type Declared = (String, Option<&'static str>, Option<Vec<Option<Axis>>>);

#[derive(IntoPyObject)]
struct Header {
    producer_name: String,
    domain: String,
    version: Option<i64>,
    description: String,
    graph_name: String,
    graph_description: String,
    properties: HashMap<String, String>,
    inputs: Vec<Declared>,
    overridable: Vec<Declared>,
    outputs: Vec<Declared>,
}

fn declared(declarations: Vec<Declaration>) -> Vec<Declared> {
    let axis = |length| match length {
        Length::Fixed(length) => Some(Axis::Fixed(length)),
        Length::Named(name) => Some(Axis::Named(name)),
        Length::Open => None,
    };
    let convert = |Declaration { name, dtype, shape }| {
        (name, dtype.map(dtype_name), shape.map(|shape| shape.into_iter().map(axis).collect()))
    };
    declarations.into_iter().map(convert).collect()
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, source: ModelSource, outputs: Option<Vec<String>>) -> PyResult<Self> {
        let model = detached(py, || match (source, outputs) {
            (ModelSource::Onnx(bytes), Some(names)) => foreign::decode_outputs(bytes, &names),
            (ModelSource::Onnx(bytes), None) => einfuse::Model::from_onnx(bytes),
            (ModelSource::File(path), Some(names)) => einfuse::Model::load_outputs(path, names),
            (ModelSource::File(path), None) => einfuse::Model::load(path),
        });
        model.map(Self)
    }

    /// Reads ONNX, whatever the file is called. The folder has the external data of a model that is given as bytes.
    #[staticmethod]
    fn onnx(py: Python, source: ModelSource, folder: Option<PathBuf>) -> PyResult<Self> {
        let model = detached(py, || match source {
            ModelSource::Onnx(bytes) => foreign::decode_onnx(bytes, folder.as_deref()),
            ModelSource::File(path) => foreign::open_onnx(&path),
        });
        model.map(Self)
    }

    /// Where an ONNX file keeps its external data.
    #[staticmethod]
    fn external_files(py: Python, path: PathBuf) -> PyResult<Vec<String>> {
        detached(py, || einfuse_onnx::external_files(&path).map_err(|x| Error::InvalidModel(x.to_string())))
    }

    fn select_outputs(&self, py: Python, names: Vec<String>) -> PyResult<Self> {
        detached(py, || self.0.select_outputs(names)).map(Self)
    }

    fn with_inputs(&self, py: Python, inputs: Vec<(String, String, Vec<Axis>)>) -> PyResult<Self> {
        let extent = |axis| match axis {
            Axis::Fixed(length) => Dim::from(length),
            Axis::Named(name) => Dim::from(&*name),
        };
        let inputs = inputs.into_iter().map(|(name, dtype, shape)| {
            Ok((name, named_dtype(&dtype)?, shape.into_iter().map(extent).collect()))
        });
        let inputs = inputs.collect::<PyResult<_>>()?;
        detached(py, || foreign::with_inputs(&self.0, inputs)).map(Self)
    }

    fn dims(&self) -> Vec<(String, Option<usize>)> {
        self.0.dims()
    }

    fn inputs(&self, py: Python, dims: Vec<(String, usize)>) -> PyResult<Vec<Declared>> {
        detached(py, || Ok(declared(Interface::new(&self.0, &dims).inputs())))
    }

    fn outputs(&self, py: Python, dims: Vec<(String, usize)>) -> PyResult<Vec<Declared>> {
        detached(py, || Ok(declared(Interface::new(&self.0, &dims).outputs())))
    }

    /// It is empty unless the model is ONNX.
    fn header(&self) -> Header {
        let header = foreign::header(&self.0).cloned().unwrap_or_default();
        Header {
            producer_name: header.producer,
            domain: header.domain,
            version: header.version,
            description: header.description,
            graph_name: header.graph_name,
            graph_description: header.graph_description,
            properties: header.properties.into_iter().collect(),
            inputs: declared(header.inputs),
            overridable: declared(header.overridable),
            outputs: declared(header.outputs),
        }
    }
}
