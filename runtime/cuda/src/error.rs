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

    #[error("NVRTC could not compile the kernel {kernel}:\n{log}")]
    Compile { kernel: &'static str, log: String },

    #[error("cuDNN failed: {0}")]
    Cudnn(String),

    #[error("cuBLASLt failed: {0}")]
    Cublaslt(String),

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

    #[error("step {step} has {count} {what}, past the CUDA kernels' limit of {limit}")]
    TooLarge { step: usize, what: &'static str, count: i64, limit: i64 },

    /// A gather or scatter met a position outside its table. The outputs mean nothing.
    #[error("{}, in {place}", einfuse_plan::Fault::of_lookup(*position, *extent))]
    IndexOutOfRange { position: i64, extent: i64, place: String },
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl From<einfuse_cuda_kernels::Error> for Error {
    fn from(error: einfuse_cuda_kernels::Error) -> Self {
        match error {
            einfuse_cuda_kernels::Error::Target(target) => {
                let capability =
                    if let einfuse_plan::Target::Cuda(capability) = target { capability } else { 0 };
                Self::OldDevice { name: "the target".into(), capability }
            }
            einfuse_cuda_kernels::Error::TooLarge { step, what, count, limit } => {
                Self::TooLarge { step, what, count, limit }
            }
        }
    }
}
