//! What goes wrong, and the `CUresult` that reports it.

use std::ffi::CStr;
use std::fmt;

/// A `CUresult`.
pub type Status = u32;

pub type Result<T = ()> = std::result::Result<T, Fault>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    InvalidValue,
    OutOfMemory,
    NotInitialised,
    InvalidDevice,
    InvalidContext,
    NoBinary,
    InvalidPtx,
    UnsupportedPtxVersion,
    InvalidHandle,
    IllegalState,
    NotFound,
    NotReady,
    OutOfBounds,
    OutOfResources,
    Deadlock,
    IllegalInstruction,
    Misaligned,
    LaunchFailed,
    Unwritten,
    Race,
    NotPermitted,
    NotSupported,
    IllegalInCapture,
    CaptureInvalidated,
    CaptureMerge,
    CaptureUnmatched,
    CaptureUnjoined,
    CaptureIsolation,
    CaptureImplicit,
    CapturedEvent,
    CaptureWrongThread,
    UpdateRefused,
}

const STATUSES: [(Kind, Status, &CStr); 32] = [
    (Kind::InvalidValue, 1, c"CUDA_ERROR_INVALID_VALUE"),
    (Kind::OutOfMemory, 2, c"CUDA_ERROR_OUT_OF_MEMORY"),
    (Kind::NotInitialised, 3, c"CUDA_ERROR_NOT_INITIALIZED"),
    (Kind::InvalidDevice, 101, c"CUDA_ERROR_INVALID_DEVICE"),
    (Kind::InvalidContext, 201, c"CUDA_ERROR_INVALID_CONTEXT"),
    (Kind::NoBinary, 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU"),
    (Kind::InvalidPtx, 218, c"CUDA_ERROR_INVALID_PTX"),
    (Kind::UnsupportedPtxVersion, 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION"),
    (Kind::InvalidHandle, 400, c"CUDA_ERROR_INVALID_HANDLE"),
    (Kind::IllegalState, 401, c"CUDA_ERROR_ILLEGAL_STATE"),
    (Kind::NotFound, 500, c"CUDA_ERROR_NOT_FOUND"),
    (Kind::NotReady, 600, c"CUDA_ERROR_NOT_READY"),
    (Kind::OutOfBounds, 700, c"CUDA_ERROR_ILLEGAL_ADDRESS"),
    (Kind::OutOfResources, 701, c"CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"),
    (Kind::Deadlock, 702, c"CUDA_ERROR_LAUNCH_TIMEOUT"),
    (Kind::IllegalInstruction, 715, c"CUDA_ERROR_ILLEGAL_INSTRUCTION"),
    (Kind::Misaligned, 716, c"CUDA_ERROR_MISALIGNED_ADDRESS"),
    (Kind::LaunchFailed, 719, c"CUDA_ERROR_LAUNCH_FAILED"),
    // Hardware notices neither of these two, so they have no status of their own.
    (Kind::Unwritten, 719, c"CUDA_ERROR_LAUNCH_FAILED"),
    (Kind::Race, 719, c"CUDA_ERROR_LAUNCH_FAILED"),
    (Kind::NotPermitted, 800, c"CUDA_ERROR_NOT_PERMITTED"),
    (Kind::NotSupported, 801, c"CUDA_ERROR_NOT_SUPPORTED"),
    (Kind::IllegalInCapture, 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"),
    (Kind::CaptureInvalidated, 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"),
    (Kind::CaptureMerge, 902, c"CUDA_ERROR_STREAM_CAPTURE_MERGE"),
    (Kind::CaptureUnmatched, 903, c"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED"),
    (Kind::CaptureUnjoined, 904, c"CUDA_ERROR_STREAM_CAPTURE_UNJOINED"),
    (Kind::CaptureIsolation, 905, c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION"),
    (Kind::CaptureImplicit, 906, c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT"),
    (Kind::CapturedEvent, 907, c"CUDA_ERROR_CAPTURED_EVENT"),
    (Kind::CaptureWrongThread, 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD"),
    (Kind::UpdateRefused, 910, c"CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE"),
];

impl Kind {
    pub fn status(self) -> Status {
        STATUSES.iter().find(|entry| entry.0 == self).map_or(999, |entry| entry.1)
    }

    #[cold]
    pub fn because(self, message: impl Into<String>) -> Fault {
        Fault(Box::new(Details { kind: self, message: message.into(), lane: None }))
    }
}

pub(crate) fn status_name(status: Status) -> Option<&'static CStr> {
    match status {
        0 => Some(c"CUDA_SUCCESS"),
        _ => STATUSES.iter().find(|entry| entry.1 == status).map(|entry| entry.2),
    }
}

/// Boxed, so that the interpreter's results fit in a register.
#[derive(Clone, Debug)]
pub struct Fault(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: Kind,
    message: String,
    lane: Option<usize>,
}

impl Fault {
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    pub(crate) fn lane(&self) -> Option<usize> {
        self.0.lane
    }

    pub(crate) fn in_lane(mut self, lane: usize) -> Self {
        self.0.lane = Some(lane);
        self
    }

    /// Puts where it happened before what happened.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Fault {}

/// Returns a fault of a [`Kind`], with a formatted message.
macro_rules! fail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::fault::Kind::$kind.because(format!($($message)+)))
    };
}

/// Fails unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($fault:tt)+) => {
        if !$condition {
            $crate::fault::fail!($($fault)+);
        }
    };
}

pub(crate) use {ensure, fail};

/// Locks a mutex whose data stays valid even if another thread's test panicked while holding it.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
