//! What `einfuse.Session` is made of.

use std::sync::Arc;

use einfuse::foreign::{Language, Residence};
use einfuse::{Device, Error, SessionOptions, Shapes, foreign};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::detached::{Stop, detached_until};
use crate::model::Model;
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
#[pyo3(from_item_all)]
struct Options {
    device: String,
    precision: Option<String>,
    threads: Option<usize>,
    dims: Vec<(String, usize)>,
    max_plans: Option<usize>,
    cudnn: Option<String>,
    tune: bool,
    deterministic: bool,
    seed: u64,
}

impl Options {
    fn parse(self) -> einfuse::Result<SessionOptions> {
        let mut options = SessionOptions::new()
            .device(self.device.parse()?)
            .precision(self.precision.as_deref().map(str::parse).transpose()?)
            .threads(self.threads.unwrap_or(0))
            .cudnn(self.cudnn.as_deref().map(str::parse).transpose()?.unwrap_or_default())
            .tune(self.tune)
            .deterministic(self.deterministic)
            .seed(self.seed);
        if let Some(plans) = self.max_plans {
            options = options.max_plans(plans);
        }
        Ok(self.dims.into_iter().fold(options, |options, (name, size)| options.dim(name, size)))
    }
}

type Inputs<'py> = Vec<(String, PyRef<'py, PyTensor>)>;

fn unwrapped(inputs: Inputs) -> Vec<(String, einfuse::Tensor)> {
    inputs.into_iter().map(|(name, tensor)| (name, tensor.0.clone())).collect()
}

/// Example inputs, shapes of inputs, and dimensions.
type Sizes<'py> = (Inputs<'py>, Vec<(String, Vec<usize>)>, Vec<(String, usize)>);

fn shapes((inputs, shapes, dims): Sizes) -> Shapes {
    let all = Shapes::new().inputs(unwrapped(inputs));
    let all = shapes.into_iter().fold(all, |all, (name, shape)| all.shape(name, shape));
    dims.into_iter().fold(all, |all, (name, size)| all.dim(name, size))
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python, model: &Model, options: Options) -> PyResult<Self> {
        detached(py, || einfuse::Session::with_options(&model.0, &options.parse()?)).map(Self)
    }

    fn variant(&self, py: Python, model: &Model) -> PyResult<Self> {
        detached(py, || foreign::variant(&self.0, &model.0)).map(Self)
    }

    fn device_name(&self) -> String {
        self.0.device_name()
    }

    fn fallback_reason(&self) -> Option<String> {
        self.0.fallback_reason().map(Error::to_string)
    }

    fn counters(&self, py: Python) -> PyResult<Vec<(&'static str, usize)>> {
        let counters = detached(py, || Ok(self.0.counters()))?;
        Ok(vec![
            ("runs", counters.runs),
            ("plans_made", counters.plans_made),
            ("plans_kept", counters.plans_kept),
            ("kernels_compiled", counters.kernels_compiled),
            ("kernels_read_from_cache", counters.kernels_read_from_cache),
            ("graphs_captured", counters.graphs_captured),
            ("graphs_replayed", counters.graphs_replayed),
        ])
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

    fn store(
        &self,
        py: Python,
        tensor: &PyTensor,
        device: &str,
        address: u64,
        stream: usize,
    ) -> PyResult<()> {
        // SAFETY: the package's one caller checks the type and size against those that the memory was bound with.
        detached(py, || unsafe { foreign::store(&self.0, &tensor.0, device.parse()?, address, stream) })
    }

    fn wait(&self, py: Python) -> PyResult<()> {
        detached(py, || self.0.wait())
    }

    fn prepare(&self, py: Python, sizes: Sizes) -> PyResult<()> {
        let shapes = shapes(sizes);
        detached(py, || self.0.prepare(&shapes))
    }

    fn tune(&self, py: Python, sizes: Sizes) -> PyResult<()> {
        let shapes = shapes(sizes);
        detached(py, || foreign::tune(&self.0, &shapes))
    }

    /// The seconds of each step, of the upload and of the download.
    fn profile(&self, py: Python, inputs: Inputs) -> PyResult<(Vec<f64>, f64, f64)> {
        let inputs = unwrapped(inputs);
        let profile = detached(py, || self.0.profile(inputs))?;
        let steps = profile.steps.iter().map(|time| time.as_secs_f64()).collect();
        Ok((steps, profile.upload.as_secs_f64(), profile.download.as_secs_f64()))
    }

    fn state(&self, py: Python, pairs: Vec<(String, String)>, initial: Inputs) -> PyResult<State> {
        let initial = unwrapped(initial);
        detached(py, || self.0.state(pairs, initial)).map(State::new)
    }

    #[pyo3(signature = (inputs, on_device, waits, state = None, stop = None))]
    fn run(
        &self,
        py: Python,
        inputs: Inputs,
        on_device: bool,
        waits: bool,
        state: Option<&State>,
        stop: Option<&Stop>,
    ) -> PyResult<(Vec<(String, PyTensor)>, RunRecord)> {
        let inputs = unwrapped(inputs);
        let residence = match (waits, on_device) {
            (false, _) => Residence::Queued,
            (true, true) => Residence::Device,
            (true, false) => Residence::Host,
        };
        let mut state = state.map(State::exclusive).transpose()?;
        let state = state.as_deref_mut();
        let (outputs, record) = detached_until(py, stop, || foreign::run(&self.0, inputs, state, residence))?;
        Ok((outputs.into_iter().map(|(name, tensor)| (name, PyTensor(tensor))).collect(), RunRecord(record)))
    }

    /// With no sizes at all, a dimension that nothing gives is 1.
    fn plan(&self, py: Python, sizes: Sizes) -> PyResult<Plan> {
        let is_open = sizes.0.is_empty() && sizes.1.is_empty() && sizes.2.is_empty();
        let shapes = shapes(sizes);
        let plan = detached(py, || match self.0.plan(&shapes) {
            Err(Error::UnboundDimensions { names, .. }) if is_open => {
                let least = names.into_iter().fold(shapes, |shapes, name| shapes.dim(name, 1));
                self.0.plan(&least).map_err(|error| match error {
                    Error::InvalidModel(cause) => Error::InvalidModel(format!(
                        "{cause}; each open dimension was taken as 1, so give `shapes` or `dims`"
                    )),
                    error => error,
                })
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
