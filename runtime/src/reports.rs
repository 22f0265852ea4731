//! What a back end tells of its work.

use std::time::Duration;

use einfuse_plan::LaunchSummary;

use crate::Result;

/// What a plan launches at some sizes. It keeps no weights or devices alive.
pub struct Listing {
    /// The launches of each step.
    pub launches: Vec<Vec<LaunchSummary>>,
    /// `None` if the kernels are compiled ahead of time, as the CPU's are.
    pub code: Option<Box<dyn GeneratedCode>>,
}

/// The kernels that were generated for a plan.
pub trait GeneratedCode: Send + Sync {
    fn print(&self, language: Language) -> Result<String>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Cuda,
    Ptx,
}

impl Listing {
    /// The generated kernels, or nothing if there are none.
    pub fn print(&self, language: Language) -> Result<String> {
        self.code.as_ref().map_or(Ok(String::new()), |code| code.print(language))
    }
}

/// What a session has done so far. The CPU compiles no kernels and makes no graphs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Runs that succeeded.
    pub runs: usize,
    /// Times that the model was compiled.
    pub plans_made: usize,
    /// Plans held now.
    pub plans_kept: usize,
    /// Kernels that NVRTC compiled.
    pub kernels_compiled: usize,
    /// Kernels that were found in the cache on disk instead.
    pub kernels_read_from_cache: usize,
    /// CUDA graphs made: one for each sequence of kernels that repeats or is prepared, whatever its sizes.
    pub graphs_captured: usize,
    /// Runs that replayed a CUDA graph.
    pub graphs_replayed: usize,
}

/// Where the time of one run went.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// One for each of the plan's steps.
    pub steps: Vec<Duration>,
    /// Copying the inputs to the device.
    pub upload: Duration,
    /// Copying the outputs back.
    pub download: Duration,
}

impl Profile {
    #[doc(hidden)]
    pub fn new(steps: Vec<Duration>, upload: Duration, download: Duration) -> Self {
        Self { steps, upload, download }
    }
}

/// What tuning tells its caller as it goes. Each `step` is the first in the plan of those that are alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It starts on a step, with `done` of `total` behind it.
    Trying { step: usize, kind: &'static str, done: usize, total: usize },
    /// A candidate failed, or gave a wrong result.
    Dropped { step: usize, candidate: String, cause: String },
    /// Nothing could be compared, so the step stays untuned.
    Skipped { step: usize, cause: String },
}
