//! The kinds of failure that a caller can tell apart, whichever back end failed.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The device, its driver or a library is absent.
    #[error("{0}")]
    Unavailable(String),
    /// The plan is past a limit of the kernels.
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}")]
    OutOfMemory(String),
    /// A position lay outside its table. [`Fault::of_lookup`](einfuse_plan::Fault::of_lookup) says what that means.
    #[error("{message}")]
    Lookup { position: i64, extent: i64, message: String },
    #[error("the run was interrupted")]
    Interrupted,
    #[error("{0}")]
    Failed(String),
}
