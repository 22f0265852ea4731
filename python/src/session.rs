//! What `einfuse.Session` is made of.

use std::path::PathBuf;
use std::sync::Arc;

use einfuse::foreign::{Language, Residence};
use einfuse::{Device, Error, Model, SessionOptions, Shapes, foreign};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::state::State;
use crate::{detached, dlpack, dtype_name, exception, named_dtype};

#[pyclass(frozen)]
pub struct Session(einfuse::Session);

#[pyclass(frozen)]
pub struct Plan(pub einfuse::Plan);

#[pyclass(frozen)]
pub struct RunRecord(foreign::RunRecord);

#[pyclass(frozen)]
pub struct Listing(Arc<foreign::Listing>);

#[pyclass(frozen, name = "Tensor")]
pub struct PyTensor(pub einfuse::Tensor);

#[derive(FromPyObject)]
enum ModelSource {
    Onnx(PyBackedBytes),
    File(PathBuf),
}

type Inputs<'py> = Vec<(String, PyRef<'py, PyTensor>)>;

fn unwrapped(inputs: Inputs) -> Vec<(String, einfuse::Tensor)> {
    inputs.into_iter().map(|(name, tensor)| (name, tensor.0.clone())).collect()
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        py: Python,
        source: ModelSource,
        device: &str,
        precision: Option<&str>,
        threads: usize,
        dims: Vec<(String, usize)>,
    ) -> PyResult<Self> {
        detached(py, || {
            let precision = precision.map(str::parse).transpose()?;
            let options = SessionOptions::new().device(device.parse()?).precision(precision).threads(threads);
            let options = dims.into_iter().fold(options, |options, (name, size)| options.dim(name, size));
            let model = match source {
                ModelSource::Onnx(bytes) => Model::from_onnx(bytes)?,
                ModelSource::File(path) => Model::load(path)?,
            };
            einfuse::Session::with_options(&model, &options).map(Self)
        })
    }

    fn device(&self) -> String {
        self.0.device().to_string()
    }

    /// Calls a function with the session's GPU as this thread's current device.
    fn on_device<'py>(&self, function: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        foreign::on_device(&self.0, || function.call0()).map_err(exception)?
    }

    /// The owner keeps the memory alive. The caller keeps it unchanged for as long as the result.
    fn borrow(
        &self,
        py: Python,
        kind: (String, Vec<usize>),
        device: &str,
        address: u64,
        stream: usize,
        owner: Py<PyAny>,
    ) -> PyResult<PyTensor> {
        let (dtype, shape, owner) = (named_dtype(&kind.0)?, kind.1, Arc::new(owner));
        // SAFETY: the package's one caller gives the memory's owner and its stream, and holds both until the run returns.
        detached(py, || unsafe {
            foreign::borrow(&self.0, dtype, shape, device.parse()?, address, stream, owner)
        })
        .map(PyTensor)
    }

    fn copy(&self, py: Python, tensor: &PyTensor) -> PyResult<PyTensor> {
        detached(py, || foreign::copy(&self.0, &tensor.0)).map(PyTensor)
    }

    fn wait(&self, py: Python) -> PyResult<()> {
        detached(py, || self.0.wait())
    }

    fn prepare(&self, py: Python, inputs: Inputs) -> PyResult<()> {
        let shapes = Shapes::new().inputs(unwrapped(inputs));
        detached(py, || self.0.prepare(&shapes))
    }

    fn state(&self, py: Python, pairs: Vec<(String, String)>, initial: Inputs) -> PyResult<State> {
        let initial = unwrapped(initial);
        detached(py, || self.0.state(pairs, initial)).map(State::new)
    }

    #[pyo3(signature = (inputs, on_device, waits, state = None))]
    fn run(
        &self,
        py: Python,
        inputs: Inputs,
        on_device: bool,
        waits: bool,
        state: Option<&State>,
    ) -> PyResult<(Vec<(String, PyTensor)>, RunRecord)> {
        let inputs = unwrapped(inputs);
        let residence = match (waits, on_device) {
            (false, _) => Residence::Queued,
            (true, true) => Residence::Device,
            (true, false) => Residence::Host,
        };
        let mut state = state.map(State::exclusive).transpose()?;
        let state = state.as_deref_mut();
        let (outputs, record) = detached(py, || foreign::run(&self.0, inputs, state, residence))?;
        Ok((outputs.into_iter().map(|(name, tensor)| (name, PyTensor(tensor))).collect(), RunRecord(record)))
    }

    /// With no inputs, a dimension that nothing gives is 1.
    fn plan(&self, py: Python, inputs: Inputs) -> PyResult<Plan> {
        let inputs = unwrapped(inputs);
        let is_open = inputs.is_empty();
        let shapes = Shapes::new().inputs(inputs);
        let plan = detached(py, || match self.0.plan(&shapes) {
            Err(Error::UnboundDimensions { names, .. }) if is_open => {
                self.0.plan(&names.into_iter().fold(shapes, |shapes, name| shapes.dim(name, 1)))
            }
            result => result,
        });
        plan.map(Plan)
    }
}

#[pymethods]
impl Plan {
    fn json(&self) -> String {
        self.0.to_json()
    }

    fn explain(&self) -> String {
        self.0.explain()
    }

    fn listing(&self) -> PyResult<Listing> {
        foreign::listing(&self.0).map(Listing).map_err(exception)
    }
}

#[pymethods]
impl RunRecord {
    fn plan(&self, py: Python) -> PyResult<Plan> {
        detached(py, || self.0.plan()).map(Plan)
    }
}

#[pymethods]
impl Listing {
    fn kernels(&self, py: Python, format: &str) -> PyResult<String> {
        let language = match format {
            "cuda" => Language::Cuda,
            "ptx" => Language::Ptx,
            _ => return Err(PyValueError::new_err(format!("expected cuda or ptx, found `{format}`"))),
        };
        detached(py, || Ok(self.0.print(language)?))
    }
}

#[pymethods]
impl PyTensor {
    fn dtype(&self) -> &'static str {
        dtype_name(self.0.dtype())
    }

    fn shape(&self) -> Vec<usize> {
        self.0.shape().into()
    }

    /// The GPU's number, or `None` on the host.
    fn gpu(&self) -> Option<usize> {
        if let Device::Cuda(ordinal) = self.0.device() { Some(ordinal) } else { None }
    }

    fn address(&self) -> u64 {
        foreign::address(&self.0)
    }

    fn to_host(&self, py: Python) -> PyResult<Self> {
        detached(py, || self.0.to_host()).map(Self)
    }

    fn capsule<'py>(&self, py: Python<'py>, stream: Option<usize>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: by DLPack's protocol, the consumer names a live stream.
        detached(py, || unsafe { foreign::lend(&self.0, stream) })?;
        dlpack::export(py, self.0.clone())
    }
}
