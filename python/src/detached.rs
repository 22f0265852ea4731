//! Work that runs without the GIL, and still gives way to Ctrl-C and to `os.fork`.
//!
//! A forked child has only the thread that forked, so a lock that another thread held would stay locked there.
//! A fork therefore waits until each call has ended or is between two steps, where it holds none.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::exception;

/// Looking for signals takes the GIL, which a busy thread gives up only after 5 ms.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);
const NAP: Duration = Duration::from_micros(200);

/// The calls that may hold a lock, and the forks that are under way. They are not a lock themselves, so that a
/// child can simply start again from zero.
static CALLS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// A flag by which another thread stops runs.
#[pyclass(frozen)]
pub struct Stop(Arc<AtomicBool>);

#[pymethods]
impl Stop {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    fn set(&self, is_set: bool) {
        self.0.store(is_set, SeqCst);
    }

    fn is_set(&self) -> bool {
        self.0.load(SeqCst)
    }
}

/// Does work that needs no Python, and lets other threads run meanwhile. If a signal's handler raises an
/// exception, as Ctrl-C's does, a run stops at its next step.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> einfuse::Result<T> + Send) -> PyResult<T> {
    detached_until(py, None, work)
}

/// As [`detached`], and a run also stops once the flag is set.
pub fn detached_until<T: Send>(
    py: Python,
    stop: Option<&Stop>,
    work: impl FnOnce() -> einfuse::Result<T> + Send,
) -> PyResult<T> {
    let stop = stop.map(|stop| Stop(stop.0.clone()));
    py.detach(|| {
        let raised = Rc::new(Cell::new(None));
        let (mut signals, slot) =
            (Signals { due: Some(Instant::now() + SIGNAL_INTERVAL) }, Rc::clone(&raised));
        let should_stop = move || {
            between(leave, || signals.handle(), enter).map_err(|error| slot.set(Some(error))).is_err()
                || stop.as_ref().is_some_and(Stop::is_set)
        };
        let result = between(enter, || einfuse::interruptible(should_stop, work), leave);
        result.map_err(|error| raised.take().unwrap_or_else(|| exception(error)))
    })
}

struct Signals {
    /// `None` once this thread is known not to be the main one, which alone runs handlers.
    due: Option<Instant>,
}

impl Signals {
    fn handle(&mut self) -> PyResult<()> {
        if self.due.is_none_or(|due| Instant::now() < due) {
            return Ok(());
        }
        let handle = |py: Python| {
            py.check_signals()?;
            let threading = py.import("threading")?;
            threading.call_method0("main_thread")?.getattr("ident")?.eq(threading.call_method0("get_ident")?)
        };
        let is_main = Python::try_attach(handle).unwrap_or(Ok(false))?;
        self.due = is_main.then(|| Instant::now() + SIGNAL_INTERVAL);
        Ok(())
    }
}

/// Does `work` between two calls, of which the second is made also after a panic.
fn between<T>(before: fn(), work: impl FnOnce() -> T, after: fn()) -> T {
    struct Finally(fn());
    impl Drop for Finally {
        fn drop(&mut self) {
            self.0();
        }
    }
    before();
    let _finally = Finally(after);
    work()
}

fn enter() {
    CALLS.fetch_add(1, SeqCst);
    while FORKS.load(SeqCst) > 0 {
        leave();
        thread::sleep(NAP);
        CALLS.fetch_add(1, SeqCst);
    }
}

fn leave() {
    CALLS.fetch_sub(1, SeqCst);
}

pub fn register_fork_hooks(module: &Bound<PyModule>) -> PyResult<()> {
    let hooks = [
        ("before", wrap_pyfunction!(before_fork, module)?),
        ("after_in_parent", wrap_pyfunction!(after_fork_in_parent, module)?),
        ("after_in_child", wrap_pyfunction!(after_fork_in_child, module)?),
    ];
    if cfg!(unix) {
        let py = module.py();
        py.import("os")?.call_method("register_at_fork", (), Some(&hooks.into_py_dict(py)?))?;
    }
    Ok(())
}

#[pyfunction]
fn before_fork(py: Python) {
    FORKS.fetch_add(1, SeqCst);
    py.detach(|| {
        while CALLS.load(SeqCst) > 0 {
            thread::sleep(NAP);
        }
    });
}

#[pyfunction]
fn after_fork_in_parent() {
    // The hooks may have been registered in the middle of this fork.
    let _ = FORKS.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
}

#[pyfunction]
fn after_fork_in_child() {
    CALLS.store(0, SeqCst);
    FORKS.store(0, SeqCst);
}
