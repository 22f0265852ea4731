//! What every kind of step has in common: it is loaded once, bound to sizes, and run.

use std::sync::OnceLock;

use einfuse_plan::{Axis, Buffer, BufferId};

use crate::Error;
use crate::access::Space;
use crate::scratch::{Layout, Scratch};

/// Work worth handing to another thread, in elements that a pointwise kernel would touch.
const TASK_GRAIN: usize = 8192;

/// What runs a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Pointwise work, row reductions or a scatter.
    Loop,
    Routine,
    /// A product that is rewritten as a loop.
    DotProducts,
    /// With the axis that the lanes lie along.
    Depthwise(Axis),
    /// `packs` says whether `b` is a weight that is packed at load.
    Gemm {
        packs: bool,
    },
    /// It reads the packed weight of a `Gemm`.
    Streamed,
    /// A product of `u8` by `i8`. `packs` is as for `Gemm`.
    IntegerGemm {
        packs: bool,
    },
    /// A `Gemm` that decodes an encoded weight a panel at a time.
    DecodedPanels,
    /// An encoded weight is unpacked in registers. `rounds` says whether `a` is rounded to 8-bit integers.
    Unpacking {
        rounds: bool,
    },
    Winograd(WinogradAxes),
    /// A fold whose lanes are queries.
    PanelAttention,
    /// A fold whose lanes are keys.
    RowAttention,
    /// One pass, for this step's gradients of a fold.
    Gradient,
    /// One pass, for the gradients of this step and of the deferred one before it.
    MergedGradients,
    /// A pass for each of those two steps.
    GradientsInTurn,
    /// Nothing: the next step does the work.
    Deferred,
}

impl Method {
    /// Whether a step that is loaded for this method keeps a form of its weights of its own, and never reads their buffer.
    pub fn packs(self) -> bool {
        use Method::*;
        matches!(
            self,
            Gemm { packs: true } | IntegerGemm { packs: true } | DecodedPanels | Unpacking { .. } | Routine
        )
    }
}

/// The parts that a 3 × 3 convolution's axes play. Its other row axes count images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WinogradAxes {
    /// Down and across.
    pub pixels: [Axis; 2],
    pub taps: [Axis; 2],
    pub channel: [Axis; 1],
}

/// A step with all the work done that does not depend on sizes.
pub(crate) trait Loaded: Send + Sync {
    /// Fixes addresses and tiles. The space has no roles yet.
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error>;
}

/// What binding a step is told, and the working memory that it reserves.
pub(crate) struct Binder {
    /// The method that was chosen for the step at these sizes.
    pub method: Method,
    pub threads: usize,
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

/// The threads that share a step's tasks.
///
/// # Safety
/// `run` must do each task once and wait for all. Calls that overlap must get different threads below `count`.
pub unsafe trait Threads: Sync {
    fn count(&self) -> usize;
    /// Calls `work(task, thread)` for each task.
    fn run(&self, tasks: usize, work: &(dyn Fn(usize, usize) + Sync));
}

/// The memory and threads of one run of a plan.
pub struct Run<'a> {
    pub buffers: &'a [Buffer],
    /// The address of each buffer.
    pub bases: &'a [*mut u8],
    pub common: Scratch,
    /// The first thread's scratch memory, and the bytes from one thread's to the next.
    pub scratch: (Scratch, usize),
    pub threads: &'a dyn Threads,
}

// SAFETY: the tasks of a step write to different addresses, and read none that the step writes.
unsafe impl Sync for Run<'_> {}

impl Run<'_> {
    pub(crate) fn base(&self, buffer: BufferId) -> *mut u8 {
        self.bases[buffer]
    }

    /// Does every task, on any thread, and reports the first failure.
    pub(crate) fn each(
        &self,
        tasks: usize,
        work: &(dyn Fn(usize, Scratch) -> Result<(), Error> + Sync),
    ) -> Result<(), Error> {
        let failure = OnceLock::new();
        self.threads.run(tasks, &|task, thread| {
            if let Err(error) = work(task, self.scratch_of(thread)) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    pub(crate) fn scratch_of(&self, thread: usize) -> Scratch {
        Scratch(self.scratch.0.at(thread * self.scratch.1))
    }
}

/// Into how many tasks to cut `units` equal parts that together touch `elements`.
pub(crate) fn task_count(units: usize, elements: usize, threads: usize) -> usize {
    let worthwhile = (elements / TASK_GRAIN).min(8 * threads);
    (worthwhile - worthwhile % threads.min(worthwhile).max(1)).clamp(1, units)
}
