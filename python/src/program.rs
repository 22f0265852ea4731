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

#[pyclass(frozen, name = "Pass")]
pub struct PyPass(foreign::LoadedPass);

#[pymethods]
impl Program {
    #[new]
    fn new(
        py: Python,
        onnx: Vec<u8>,
        gradients: Vec<String>,
        device: &str,
        threads: usize,
        tf32: (bool, bool),
        deterministic: bool,
    ) -> PyResult<Self> {
        static FIRST: LazyLock<Mutex<HashMap<(Device, usize), Session>>> = LazyLock::new(Mutex::default);
        detached(py, || {
            let (model, device) = (Model::from_onnx(onnx)?.with_gradients(gradients), device.parse()?);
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

    /// The backward pass without these gradients of outputs, and whether a plan had to be made.
    fn without(&self, py: Python, absent: Vec<String>) -> PyResult<(Self, bool)> {
        detached(py, || self.0.without(&absent).map(|(pass, is_new)| (Self(pass), is_new)))
    }

    fn plan(&self, py: Python) -> PyResult<Plan> {
        detached(py, || self.0.plan()).map(Plan)
    }

    fn run(&self, py: Python, inputs: Vec<u64>, outputs: Vec<u64>, stream: Option<usize>) -> PyResult<()> {
        // SAFETY: the package's one caller checks each input against its port, and allocates the outputs.
        detached(py, || unsafe { self.0.run(&inputs, &outputs, stream) })
    }
}
