//! What `einfuse.State` is made of.

use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError, TryLockResult};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::detached;
use crate::session::PyTensor;

#[pyclass(frozen)]
pub struct State(RwLock<einfuse::State>);

/// Two runs on one state would have no order. Waiting could also deadlock, since a run lets signal handlers in.
fn unless_busy<G>(attempt: TryLockResult<G>) -> PyResult<G> {
    match attempt {
        Ok(guard) => Ok(guard),
        Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => {
            Err(PyRuntimeError::new_err("the state is in use; give each thread a state of its own"))
        }
    }
}

impl State {
    pub fn new(state: einfuse::State) -> Self {
        Self(RwLock::new(state))
    }

    pub fn exclusive(&self) -> PyResult<RwLockWriteGuard<'_, einfuse::State>> {
        unless_busy(self.0.try_write())
    }

    fn shared(&self) -> PyResult<RwLockReadGuard<'_, einfuse::State>> {
        unless_busy(self.0.try_read())
    }
}

#[pymethods]
impl State {
    fn length(&self, py: Python) -> PyResult<usize> {
        let state = &*self.shared()?;
        detached(py, || state.length())
    }

    fn read(&self, py: Python) -> PyResult<Vec<(String, PyTensor)>> {
        let state = &*self.shared()?;
        Ok(detached(py, || state.read())?
            .into_iter()
            .map(|(name, tensor)| (name, PyTensor(tensor)))
            .collect())
    }

    fn copy(&self, py: Python) -> PyResult<Self> {
        let state = &*self.shared()?;
        detached(py, || state.try_clone()).map(Self::new)
    }

    fn truncate(&self, py: Python, length: usize) -> PyResult<()> {
        let state = &mut *self.exclusive()?;
        detached(py, || state.truncate(length))
    }

    fn reorder(&self, py: Python, entries: Vec<usize>) -> PyResult<()> {
        let state = &mut *self.exclusive()?;
        detached(py, || state.reorder(&entries))
    }

    fn describe(&self, py: Python) -> PyResult<String> {
        let state = &*self.shared()?;
        detached(py, || Ok(format!("{state:?}")))
    }
}
