//! Plans that run on tensors which PyTorch owns.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use einfuse::foreign::{self, Tf32};
use einfuse::{Device, Model, Port, Session, SessionOptions, Shapes};
use pyo3::prelude::*;

use crate::session::Plan;
use crate::{detached, dtype_name};

/// A model that shares its device's threads or arena with every other.
#[pyclass(frozen)]
pub struct Program {
    session: Session,
    /// Held while a plan is made, so that each is reported as new just once.
    planning: Mutex<()>,
}

/// The device, the threads, whether products and convolutions may use tf32, and whether runs must repeat exactly.
type Settings = (String, usize, (bool, bool), bool);

#[pyclass(frozen, name = "Pass")]
pub struct PyPass(foreign::LoadedPass);

#[pymethods]
impl Program {
    #[new]
    #[pyo3(signature = (onnx, gradients, settings, tunes, in_place = Vec::new()))]
    fn new(
        py: Python,
        onnx: Vec<u8>,
        gradients: Vec<String>,
        settings: Settings,
        tunes: bool,
        in_place: Vec<(String, String)>,
    ) -> PyResult<Self> {
        static FIRST: LazyLock<Mutex<HashMap<(Device, usize), Session>>> = LazyLock::new(Mutex::default);
        let (device, threads, tf32, deterministic) = settings;
        detached(py, || {
            let (model, device) = (Model::from_onnx(onnx)?.with_gradients(gradients), device.parse()?);
            let model = foreign::in_place(&model, &in_place);
            let mut first = FIRST.lock().unwrap_or_else(PoisonError::into_inner);
            let opened = match first.remove(&(device, threads)) {
                Some(opened) => opened,
                None => {
                    Session::with_options(&model, &SessionOptions::new().device(device).threads(threads))?
                }
            };
            let tf32 = Tf32 { products: tf32.0, convolutions: tf32.1 };
            let session = foreign::sibling(
                first.entry((device, threads)).or_insert(opened),
                &model,
                tf32,
                deterministic,
                tunes,
            )?;
            Ok(Self { session, planning: Mutex::default() })
        })
    }

    /// The passes for these shapes of the inputs, and whether a plan had to be made.
    fn passes(&self, py: Python, shapes: Vec<(String, Vec<usize>)>) -> PyResult<(Vec<PyPass>, bool)> {
        let shapes =
            shapes.into_iter().fold(Shapes::new(), |shapes, (name, shape)| shapes.shape(name, shape));
        detached(py, || {
            let _planning = self.planning.lock().unwrap_or_else(PoisonError::into_inner);
            let before = self.session.counters().plans_made;
            let passes = foreign::passes(&self.session, &shapes)?.into_iter().map(PyPass).collect();
            Ok((passes, self.session.counters().plans_made > before))
        })
    }
}

type Described = Vec<(String, &'static str, Vec<usize>)>;

fn described(ports: &[Port]) -> Described {
    ports.iter().map(|port| (port.name.clone(), dtype_name(port.dtype), port.shape.clone())).collect()
}

#[pymethods]
impl PyPass {
    fn inputs(&self) -> Described {
        described(&self.0.inputs)
    }

    fn outputs(&self) -> Described {
        described(&self.0.outputs)
    }

    /// For each output that is in place, the input that it replaces.
    fn replaced_inputs(&self) -> Vec<String> {
        self.0.replaced_inputs()
    }

    /// The backward pass without these gradients of outputs, and whether a plan had to be made.
    fn without(&self, py: Python, absent: Vec<String>) -> PyResult<(Self, bool)> {
        detached(py, || self.0.without(&absent).map(|(pass, is_new)| (Self(pass), is_new)))
    }

    fn plan(&self, py: Python) -> PyResult<Plan> {
        detached(py, || self.0.plan()).map(Plan)
    }

    fn run(&self, py: Python, ports: Vec<u64>) -> PyResult<()> {
        // SAFETY: the package's one caller checks each input against its port, and allocates the outputs.
        detached(py, || unsafe { self.0.run(&ports) })
    }

    fn workspace_bytes(&self, py: Python) -> PyResult<usize> {
        detached(py, || self.0.workspace_bytes())
    }

    fn enqueue(
        &self,
        py: Python,
        ports: Vec<u64>,
        stream: usize,
        workspace: u64,
        bytes: u64,
    ) -> PyResult<()> {
        // SAFETY: as for `run`. PyTorch's allocator gives freed memory only to later work on the same stream.
        detached(py, || unsafe { self.0.enqueue(&ports, stream, workspace..workspace.saturating_add(bytes)) })
    }
}
