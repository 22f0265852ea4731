//! The interface of the CUDA schedule. Selection itself moves here from `runtime/cuda` next.

use std::sync::Arc;

use einfuse_plan::{Hardware, LaunchSummary, Plan, Sizes};

/// Whether steps may be given to a library.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Availability {
    #[default]
    Available,
    /// With the reason, such as that it is turned off.
    Unavailable(String),
}

/// The default is a usual installation, with the default options.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Libraries {
    pub cublaslt: Availability,
    pub cudnn: Availability,
    /// Whether attention and its gradients are offered to cuDNN, as convolutions are.
    pub cudnn_attention: bool,
}

/// What tuning chose for a plan's steps. The default is nothing.
#[derive(Clone, Debug, Default)]
pub struct Tuning {}

/// A translation unit with one kernel.
#[derive(Debug)]
pub struct KernelSource {
    pub name: &'static str,
    pub text: String,
}

/// All that a plan launches at some sizes.
#[derive(Clone, Debug)]
pub struct Schedule {}

impl Schedule {
    /// Each step's launches, if no library declines.
    pub fn summary(&self) -> Vec<Vec<LaunchSummary>> {
        Vec::new()
    }

    /// The distinct kernels that it launches, in order.
    pub fn kernels(&self) -> Vec<Arc<KernelSource>> {
        Vec::new()
    }
}

/// `einfuse_cuda::Error` has `From<Error>`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("einfuse's CUDA kernels need sm_80 or later, not {0}")]
    Target(einfuse_plan::Target),

    #[error("step {step} has {count} {what}, past the CUDA kernels' limit of {limit}")]
    TooLarge { step: usize, what: &'static str, count: i64, limit: i64 },
}

/// Chooses every kernel and library call.
pub fn select(_: &Plan, _: &Hardware, _: &Libraries, _: &Sizes, _: &Tuning) -> Result<Schedule, Error> {
    Ok(Schedule {})
}
