//! What every kind of step has in common: it is loaded once, bound to sizes, and run.

use std::sync::OnceLock;

use einfuse_plan::{Buffer, BufferId};

use crate::Error;
use crate::access::Space;
use crate::memory::{Layout, Scratch};
use crate::pool::Pool;

/// Work worth handing to another thread, in elements that a pointwise kernel would touch.
const TASK_GRAIN: usize = 8192;

/// A step with all done that does not depend on sizes.
pub(crate) trait Loaded: Send + Sync {
    /// Fixes addresses and tiles. The space has no roles yet.
    fn bind(&self, space: Space, threads: usize, needs: &mut Needs) -> Result<Box<dyn Bound>, Error>;
}

/// The working memory of a step.
#[derive(Default)]
pub(crate) struct Needs {
    /// Each thread has its own.
    pub scratch: Layout,
    /// All threads see this.
    pub common: Layout,
}

/// A step at given sizes.
pub(crate) trait Bound: Send + Sync {
    /// The run must have every buffer at the length for those sizes, and the memory that the step needs.
    unsafe fn run(&self, run: &Run) -> Result<(), Error>;
}

/// The memory and threads of one run of a plan.
pub(crate) struct Run<'a> {
    pub buffers: &'a [Buffer],
    /// The address of each buffer.
    pub bases: &'a [*mut u8],
    pub common: Scratch,
    /// The first thread's scratch memory, and the bytes from one thread's to the next.
    pub scratch: (Scratch, usize),
    pub pool: &'a Pool,
}

// SAFETY: the tasks of a step write to different addresses, and read none that the step writes.
unsafe impl Sync for Run<'_> {}

impl Run<'_> {
    pub fn base(&self, buffer: BufferId) -> *mut u8 {
        self.bases[buffer]
    }

    /// Does every task, on any thread, and reports the first failure.
    pub fn each(
        &self,
        tasks: usize,
        work: &(dyn Fn(usize, Scratch) -> Result<(), Error> + Sync),
    ) -> Result<(), Error> {
        let failure = OnceLock::new();
        self.pool.run(tasks, &|task, thread| {
            if let Err(error) = work(task, self.scratch_of(thread)) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    pub fn scratch_of(&self, thread: usize) -> Scratch {
        Scratch(self.scratch.0.at(thread * self.scratch.1))
    }
}

/// Into how many tasks to cut `units` equal parts that together touch `elements`.
pub(crate) fn task_count(units: usize, elements: usize, threads: usize) -> usize {
    let worthwhile = (elements / TASK_GRAIN).min(8 * threads);
    (worthwhile - worthwhile % threads.min(worthwhile).max(1)).clamp(1, units)
}
