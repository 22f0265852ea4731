//! What can go wrong.

use einfuse_plan::Symbol;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A library is absent or unusable.
    #[error("{library} is not available: {cause}. {remedy}")]
    Missing { library: &'static str, cause: String, remedy: String },

    #[error("there is no CUDA device {ordinal}: the driver lists {count}")]
    NoSuchDevice { ordinal: usize, count: usize },

    #[error("{name} is sm_{capability}, and einfuse's kernels need sm_80 or later; run on the CPU instead")]
    OldDevice { name: String, capability: u32 },

    #[error("{call} failed: {message} (CUDA error {code})")]
    Driver { call: &'static str, code: u32, message: String },

    #[error("the GPU has no room for {bytes} more bytes; try smaller inputs or a 16-bit precision")]
    OutOfMemory { bytes: usize },

    #[error("NVRTC could not compile the kernel {kernel}: {source}")]
    Compile { kernel: &'static str, source: LibraryError },

    #[error("cuDNN failed: {0}")]
    Cudnn(LibraryError),

    #[error("cuBLASLt failed: {0}")]
    Cublaslt(LibraryError),

    /// Why a candidate is dropped, or a step stays untuned.
    #[error("{0}")]
    Tuning(String),

    #[error("a weight could not be computed: {0}")]
    Weight(String),

    #[error("the plan does not admit the sizes {0}")]
    Sizes(String),

    #[error("the plan has {expected} {what}, but {given} were given")]
    Count { what: &'static str, expected: usize, given: usize },

    #[error("{name} needs {expected} bytes, but {given} were given")]
    Length { name: Symbol, expected: usize, given: usize },

    #[error("the buffer for {name} is on another device")]
    WrongDevice { name: Symbol },

    #[error(transparent)]
    Schedule(#[from] einfuse_cuda_kernels::Error),

    /// A gather or scatter met a position outside its table. The outputs mean nothing.
    #[error("{}, in {place}", einfuse_plan::Fault::of_lookup(*position, *extent))]
    IndexOutOfRange { position: i64, extent: i64, place: String },
}

impl Error {
    /// Says that a bad index is not the fault of the call that reports it.
    pub(crate) fn in_earlier_run(mut self) -> Self {
        if let Self::IndexOutOfRange { place, .. } = &mut self {
            *place += " of an earlier run";
        }
        self
    }
}

/// Why NVRTC, cuDNN or cuBLASLt did not do as it was asked. In the messages, "it" is the library.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LibraryError {
    /// `log` is what the library had to say, if anything.
    #[error("{call} gave status {status}{}", log.as_ref().map(|log| format!(": {log}")).unwrap_or_default())]
    Call { call: &'static str, status: u32, log: Option<String> },

    #[error("it is not installed")]
    NotInstalled,

    #[error("it does not know sm_{0}")]
    UnknownArchitecture(u32),

    #[error("attention needs version {}.{}", oldest.0, oldest.1)]
    TooOld { oldest: (u32, u32) },

    #[error("it has no {0}")]
    Lacks(String),

    #[error("it has no engine for the graph{}", log.as_ref().map(|log| format!(" ({log})")).unwrap_or_default())]
    NoEngine { log: Option<String> },

    #[error("no engine that it offers is precise, repeatable and small enough")]
    NoSuitableEngine,

    #[error("it has no algorithm for the product")]
    NoAlgorithm,

    #[error("its ReLU could not be tried on a NaN: {0}")]
    Probe(Box<Error>),

    #[error("it did not start: {0}")]
    Start(Box<Error>),
}

pub(crate) type LibraryResult<T = ()> = Result<T, LibraryError>;
pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
