//! What can go wrong.

use std::io;
use std::path::{Path, PathBuf};

use crate::DType;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Each prints as a full message, which names the cause and, where there is one, the mend.
///
/// Messages quote names from the model, which may hold any character.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("{}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system said.
        source: io::Error,
    },

    /// A model named `hf:…` is not in the cache, and could not be downloaded.
    #[error("{0}")]
    Download(String),

    /// The model, or the sizes given for it, break a rule. The message names the node or line.
    #[error("{0}")]
    InvalidModel(String),

    /// The model is valid, but needs something that einfuse lacks, or is past one of its limits.
    #[error("{0}")]
    Unsupported(String),

    /// A tensor, or a file of them, is not what it claims or is asked to be.
    #[error("{0}")]
    InvalidTensor(String),

    /// An option's value makes no sense.
    #[error("{0}")]
    InvalidOption(String),

    /// The model has no input, output or dimension of this name.
    #[error("the model has no {what} `{name}`{}", alternatives(what, name, known))]
    #[non_exhaustive]
    UnknownName {
        /// `"input"`, `"output"` or `"dimension"`.
        what: &'static str,
        /// The name that was given.
        name: String,
        /// The names that the model has.
        known: Vec<String>,
    },

    /// No tensor was given for an input.
    #[error("input `{name}` is missing; the model takes {}", listed(expected))]
    #[non_exhaustive]
    MissingInput {
        /// The first input that is missing.
        name: String,
        /// All of the model's inputs.
        expected: Vec<String>,
    },

    /// An input's elements are of the wrong type.
    #[error("input `{name}` must be {expected}, but is {given}")]
    #[non_exhaustive]
    InputType {
        /// The input.
        name: String,
        /// The type that the model declares.
        expected: DType,
        /// The tensor's type.
        given: DType,
    },

    /// An input has the wrong rank, or a length that the model does not allow.
    #[error("input `{name}` has shape {given:?}, but must be {expected}")]
    #[non_exhaustive]
    InputShape {
        /// The input.
        name: String,
        /// The shape that the model declares, in words.
        expected: String,
        /// The tensor's shape.
        given: Vec<usize>,
    },

    /// Two sources disagree on the size of a dimension.
    #[error("dimension `{name}` is {} {}, but {} {}", sizes[0], sources[0], sizes[1], sources[1])]
    #[non_exhaustive]
    DimensionConflict {
        /// The dimension.
        name: String,
        /// The two sizes.
        sizes: [usize; 2],
        /// Where each came from, in words.
        sources: [String; 2],
    },

    /// Nothing says how large these dimensions are.
    #[error("no size is given for {} {}", if names.len() == 1 { "dimension" } else { "dimensions" }, listed(names))]
    #[non_exhaustive]
    UnboundDimensions {
        /// The dimensions.
        names: Vec<String>,
    },

    /// An input's values decide a shape, and only its shape was given.
    #[error("the values of input `{name}` decide a shape, so they are needed to make a plan")]
    #[non_exhaustive]
    NeedsValues {
        /// The input.
        name: String,
    },

    /// A run met a position outside its table, such as a token past the vocabulary.
    #[error("{0}")]
    IndexOutOfRange(String),

    /// A run divided an integer by zero.
    #[error("{0}")]
    DivisionByZero(String),

    /// The device, its driver or a library that it needs is absent. The message says how to get it.
    #[error("{0}")]
    DeviceUnavailable(String),

    /// The device, or a back end, failed.
    #[error("{0}")]
    Device(String),

    /// The host or the device has no room.
    #[error("{0}")]
    OutOfMemory(String),

    /// The caller stopped a run or a download, through [`interruptible`](crate::interruptible).
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Io { path: path.into(), source }
    }

    pub(crate) fn unknown<S: ToString>(
        what: &'static str,
        name: &str,
        known: impl IntoIterator<Item = S>,
    ) -> Self {
        Self::UnknownName {
            what,
            name: name.into(),
            known: known.into_iter().map(|s| s.to_string()).collect(),
        }
    }

    pub(crate) fn no_gradients() -> Self {
        Self::InvalidOption("the model has no gradients; name them with `Model::with_gradients`".into())
    }

    fn of_lookup(position: i64, extent: i64, message: String) -> Self {
        match einfuse_plan::Fault::of_lookup(position, extent) {
            einfuse_plan::Fault::Index { .. } | einfuse_plan::Fault::SequenceLength { .. } => {
                Self::IndexOutOfRange(message)
            }
            einfuse_plan::Fault::ZeroDivisor => Self::DivisionByZero(message),
        }
    }

    /// It is not `From`, which would make the inner type part of this crate's interface.
    pub(crate) fn from_ir(error: einfuse_ir::Error) -> Self {
        use einfuse_ir::Error as Inner;
        match error.root() {
            Inner::NeedsValue(name) => Self::NeedsValues { name: name.to_string() },
            Inner::Unsupported(_) => Self::Unsupported(error.to_string()),
            Inner::IndexOutOfRange { index, extent } => Self::of_lookup(*index, *extent, error.to_string()),
            _ => Self::InvalidModel(error.to_string()),
        }
    }
}

#[doc(hidden)]
impl From<einfuse_runtime::Error> for Error {
    fn from(error: einfuse_runtime::Error) -> Self {
        use einfuse_runtime::Error as Inner;
        match error {
            Inner::Unavailable(message) => Self::DeviceUnavailable(message),
            Inner::Unsupported(message) => Self::Unsupported(message),
            Inner::OutOfMemory(message) => Self::OutOfMemory(message),
            Inner::Lookup { position, extent, message } => Self::of_lookup(position, extent, message),
            Inner::Interrupted => Self::Interrupted,
            Inner::Failed(message) => Self::Device(message),
        }
    }
}

fn alternatives(what: &str, name: &str, known: &[String]) -> String {
    let nearest = einfuse_ein::nearest(name, known.iter().map(String::as_str));
    let guess = nearest.map(|name| format!(" (did you mean `{name}`?)")).unwrap_or_default();
    if known.is_empty() {
        format!("; it has no {what}s")
    } else {
        format!("{guess}; it has {}", listed(known))
    }
}

fn listed(names: &[String]) -> String {
    const MOST_SHOWN: usize = 12;
    let mut shown: Vec<String> = names.iter().take(MOST_SHOWN).map(|name| format!("`{name}`")).collect();
    if names.len() > MOST_SHOWN {
        shown.push(format!("{} more", names.len() - MOST_SHOWN));
    }
    match shown.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => shown.concat(),
    }
}
