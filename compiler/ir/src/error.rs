//! Why a graph could not be built or evaluated.

use einfuse_core::{Fault, Symbol};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The model, or the sizes given for it, break a rule.
    #[error("{0}")]
    Invalid(String),
    /// The model is valid, but needs something that einfuse lacks.
    #[error("{0}")]
    Unsupported(String),
    #[error("the values of input `{0}` decide a shape, so they are needed to make a plan")]
    NeedsValue(Symbol),
    /// Only where the request allows [`Cuts`](crate::Cuts): the graph cannot go on until what it has so far has run.
    #[error("{0}")]
    NeedsRun(&'static str),
    #[error("{}", Fault::of_lookup(*index, *extent))]
    IndexOutOfRange { index: i64, extent: i64 },
    /// The builder has learnt something about the dimensions, and [`build`](crate::build) will start again.
    /// Pass it up like any other error.
    #[error("the graph must be built again")]
    Restart,
    #[error("{place}: {cause}")]
    At { place: String, cause: Box<Error> },
}

impl Error {
    /// Says where in the model this happened.
    pub fn at(self, place: impl Into<String>) -> Self {
        Self::At { place: place.into(), cause: Box::new(self) }
    }

    /// What went wrong, without its places.
    pub fn root(&self) -> &Self {
        if let Self::At { cause, .. } = self { cause.root() } else { self }
    }
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)).into());
        }
    };
}
