//! Why a plan has no schedule.

use einfuse_plan::Target;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("einfuse's CUDA kernels need sm_80 or later, not {0}")]
    Target(Target),

    #[error("step {step} has {count} {what}, past the CUDA kernels' limit of {limit}")]
    TooLarge { step: usize, what: &'static str, count: i64, limit: i64 },
}

/// Why a step is not offered to a library, in words that end up in the reason for what runs instead.
pub(crate) type Refusal = String;
