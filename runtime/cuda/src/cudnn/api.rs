//! cuDNN's backend API: the library, its handles and its descriptors.
//!
//! cudarc supplies the constants. The functions are looked up here, because cudarc's loader panics and cannot be
//! pointed at a driver that exports them.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendDescriptorType_t as Kind, cudnnBackendHeurMode_t,
    cudnnConvolutionMode_t, cudnnDataType_t, cudnnNanPropagation_t, cudnnPointwiseMode_t,
    cudnnReduceTensorOp_t,
};

use crate::driver::{Address, Context, Driver, Stream};
use crate::error::{Error, LibraryError, LibraryResult};
use crate::libraries::{Library, find};

pub(crate) const FILE_NAME: &str = "libcudnn.so.9";
/// A driver that exports this supplies the library itself.
pub(crate) const MAIN_FUNCTION: &str = "cudnnBackendExecute";

type Status = u32;
type Raw = *mut c_void;

pub(crate) struct Api {
    pub library: Library,
    pub version: (u32, u32),
    create: unsafe extern "C" fn(*mut Raw) -> Status,
    destroy: unsafe extern "C" fn(Raw) -> Status,
    set_stream: unsafe extern "C" fn(Raw, Raw) -> Status,
    last_error: unsafe extern "C" fn(*mut c_char, usize),
    create_descriptor: unsafe extern "C" fn(Kind, *mut Raw) -> Status,
    destroy_descriptor: unsafe extern "C" fn(Raw) -> Status,
    set_attribute: unsafe extern "C" fn(Raw, Name, Type, i64, *const c_void) -> Status,
    get_attribute: unsafe extern "C" fn(Raw, Name, Type, i64, *mut i64, *mut c_void) -> Status,
    finalize: unsafe extern "C" fn(Raw) -> Status,
    execute: unsafe extern "C" fn(Raw, Raw, Raw) -> Status,
}

impl Api {
    /// The driver's cuDNN if it exports one, and else the installed one.
    pub fn get(driver: Option<&Driver>) -> Result<&'static Self, Error> {
        static SUPPLIED: OnceLock<Result<Api, String>> = OnceLock::new();
        static INSTALLED: OnceLock<Result<Api, String>> = OnceLock::new();
        let api = match driver.filter(|driver| driver.library.address(MAIN_FUNCTION).is_ok()) {
            Some(driver) => SUPPLIED.get_or_init(|| Self::bind(Library::open(&driver.library.path)?)),
            None => INSTALLED.get_or_init(|| {
                let library = find(&[FILE_NAME.into()], &["libcudnn_graph.so"])?;
                // It forwards every call to this one, and aborts the process if that is missing.
                Library::open(Path::new("libcudnn_graph.so.9"))?;
                Self::bind(library)
            }),
        };
        api.as_ref().map_err(|cause| Error::Missing {
            library: "cuDNN",
            cause: cause.clone(),
            remedy: "Everything runs without it; to get it, pip install nvidia-cudnn-cu13 (or -cu12, to match the \
                     driver)"
                .into(),
        })
    }

    fn bind(library: Library) -> Result<Self, String> {
        // SAFETY: the types are those of `cudnn_graph.h`.
        unsafe {
            let version = library.function::<unsafe extern "C" fn() -> usize>("cudnnGetVersion")?() as u32;
            Ok(Self {
                version: (version / 10000, version % 10000 / 100),
                create: library.function("cudnnCreate")?,
                destroy: library.function("cudnnDestroy")?,
                set_stream: library.function("cudnnSetStream")?,
                last_error: library.function("cudnnGetLastErrorString")?,
                create_descriptor: library.function("cudnnBackendCreateDescriptor")?,
                destroy_descriptor: library.function("cudnnBackendDestroyDescriptor")?,
                set_attribute: library.function("cudnnBackendSetAttribute")?,
                get_attribute: library.function("cudnnBackendGetAttribute")?,
                finalize: library.function("cudnnBackendFinalize")?,
                execute: library.function(MAIN_FUNCTION)?,
                library,
            })
        }
    }

    /// Whether the cuBLASLt that some engines call is now in the process. Without it they abort.
    pub(super) fn opens_cublaslt(&self) -> bool {
        static IS_OPEN: OnceLock<bool> = OnceLock::new();
        *IS_OPEN.get_or_init(|| {
            // SAFETY: the type is that of `cudnn_graph.h`.
            let version =
                unsafe { self.library.function::<extern "C" fn() -> usize>("cudnnGetCudartVersion") };
            version.and_then(|version| find(&[format!("libcublasLt.so.{}", version() / 1000)], &[])).is_ok()
        })
    }

    /// The gist of this thread's latest complaint, which is then forgotten.
    pub(super) fn take_complaint(&self) -> Option<String> {
        let mut text = [0u8; 4096];
        // SAFETY: the room is given, less a byte that stays zero.
        unsafe { (self.last_error)(text.as_mut_ptr().cast(), text.len() - 1) };
        gist(&CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy()).map(String::from)
    }

    fn check(&self, call: &'static str, status: Status) -> LibraryResult {
        if status == 0 {
            Ok(())
        } else {
            Err(LibraryError::Call { call, status, log: self.take_complaint() })
        }
    }
}

/// A refusal lists each engine that was tried, as JSON, and then a trace with the cause first. Engine −1 is only a
/// placeholder.
fn gist(complaint: &str) -> Option<&str> {
    let mut traces = complaint.split("\n\n").filter(|trace| !trace.starts_with("{\"engineId\":-1"));
    let cause = traces.next()?.lines().find(|line| !line.starts_with('{'))?;
    Some(cause.trim_start_matches("Warning: ").trim_start_matches("Error: "))
}

/// cuDNN's state on one device.
pub(super) struct Handle {
    api: &'static Api,
    pub context: Arc<Context>,
    raw: Raw,
}

// SAFETY: a handle may be used from any one thread at a time.
unsafe impl Send for Handle {}

impl Handle {
    /// The context must be current.
    pub fn new(api: &'static Api, context: &Arc<Context>) -> LibraryResult<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live handle.
        api.check("cudnnCreate", unsafe { (api.create)(&mut raw) })?;
        Ok(Self { api, context: context.clone(), raw })
    }

    /// # Safety
    /// The pack must point to memory that fits the plan's tensors and workspace, and lasts until the work ends.
    pub unsafe fn execute(&self, stream: &Stream, plan: &Descriptor, pack: &Descriptor) -> LibraryResult {
        let api = self.api;
        // SAFETY: all four are live, and the caller vouches for memory.
        unsafe {
            api.check("cudnnSetStream", (api.set_stream)(self.raw, stream.handle.cast()))?;
            api.check(MAIN_FUNCTION, (api.execute)(self.raw, plan.raw, pack.raw))
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's alone.
        self.context.release_library(|| _ = unsafe { (self.api.destroy)(self.raw) });
    }
}

/// What an attribute is an array of.
pub(super) trait Element {
    const TYPE: Type;
    type Raw;
    fn raw(&self) -> Self::Raw;
}

macro_rules! elements {
    ($($type:ty: $name:ident,)*) => {$(
        impl Element for $type {
            const TYPE: Type = $name;
            type Raw = Self;
            fn raw(&self) -> Self {
                *self
            }
        }
    )*};
}

elements! {
    bool: CUDNN_TYPE_BOOLEAN,
    u8: CUDNN_TYPE_CHAR,
    i64: CUDNN_TYPE_INT64,
    f32: CUDNN_TYPE_FLOAT,
    Address: CUDNN_TYPE_VOID_PTR,
    cudnnBackendHeurMode_t: CUDNN_TYPE_HEUR_MODE,
    cudnnConvolutionMode_t: CUDNN_TYPE_CONVOLUTION_MODE,
    cudnnDataType_t: CUDNN_TYPE_DATA_TYPE,
    cudnnNanPropagation_t: CUDNN_TYPE_NAN_PROPOGATION,
    cudnnPointwiseMode_t: CUDNN_TYPE_POINTWISE_MODE,
    cudnnReduceTensorOp_t: CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
}

impl Element for &Handle {
    const TYPE: Type = CUDNN_TYPE_HANDLE;
    type Raw = Raw;
    fn raw(&self) -> Raw {
        self.raw
    }
}

impl Element for &Descriptor {
    const TYPE: Type = CUDNN_TYPE_BACKEND_DESCRIPTOR;
    type Raw = Raw;
    fn raw(&self) -> Raw {
        self.raw
    }
}

pub(super) struct Descriptor {
    api: &'static Api,
    raw: Raw,
}

// SAFETY: a descriptor is host memory that no thread owns.
unsafe impl Send for Descriptor {}
// SAFETY: only calls that take `self` by value change one.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    pub fn new(api: &'static Api, kind: Kind) -> LibraryResult<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live handle.
        api.check("cudnnBackendCreateDescriptor", unsafe { (api.create_descriptor)(kind, &mut raw) })?;
        Ok(Self { api, raw })
    }

    pub fn set<T: Element>(self, name: Name, value: T) -> LibraryResult<Self> {
        self.set_all(name, &[value])
    }

    pub fn set_all<T: Element>(self, name: Name, values: &[T]) -> LibraryResult<Self> {
        let raw: Vec<_> = values.iter().map(T::raw).collect();
        // SAFETY: the array has the type and the length that are stated.
        let status = unsafe {
            (self.api.set_attribute)(self.raw, name, T::TYPE, raw.len() as i64, raw.as_ptr().cast())
        };
        self.api.check("cudnnBackendSetAttribute", status).map(|()| self)
    }

    pub fn finalize(self) -> LibraryResult<Self> {
        // SAFETY: the descriptor is live.
        self.api.check("cudnnBackendFinalize", unsafe { (self.api.finalize)(self.raw) }).map(|()| self)
    }

    /// Gives the number of elements written, or with no room, the number there are.
    ///
    /// # Safety
    /// `T` must be the representation of `element`.
    unsafe fn get<T>(&self, name: Name, element: Type, into: &mut [T]) -> LibraryResult<usize> {
        let (room, mut count) = (into.len() as i64, 0);
        let into = if room == 0 { null_mut() } else { into.as_mut_ptr().cast() };
        // SAFETY: the room is stated, and the caller vouches for the type.
        let status = unsafe { (self.api.get_attribute)(self.raw, name, element, room, &mut count, into) };
        self.api.check("cudnnBackendGetAttribute", status).map(|()| count as usize)
    }

    pub fn integer(&self, name: Name) -> LibraryResult<i64> {
        let mut value = [0];
        // SAFETY: the type matches.
        unsafe { self.get(name, CUDNN_TYPE_INT64, &mut value) }.map(|_| value[0])
    }

    /// An engine's notes of either kind. They are numbers, since a later library may know more than we do.
    pub fn notes(&self, name: Name) -> LibraryResult<Vec<u32>> {
        let is_numerical = name == Name::CUDNN_ATTR_ENGINE_NUMERICAL_NOTE;
        let element = if is_numerical { CUDNN_TYPE_NUMERICAL_NOTE } else { CUDNN_TYPE_BEHAVIOR_NOTE };
        let mut notes = [0u32; 32];
        // SAFETY: both types are C enumerations.
        let count = unsafe { self.get(name, element, &mut notes)? };
        Ok(notes.into_iter().take(count).collect())
    }

    pub fn child(&self, name: Name, kind: Kind) -> LibraryResult<Self> {
        self.fill(name, kind, 1)?.pop().ok_or_else(|| LibraryError::Lacks(format!("{name:?}")))
    }

    pub fn children(&self, name: Name, kind: Kind) -> LibraryResult<Vec<Self>> {
        // SAFETY: nothing is written.
        match unsafe { self.get::<Raw>(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut [])? } {
            0 => Ok(Vec::new()),
            count => self.fill(name, kind, count),
        }
    }

    /// cuDNN gives descriptors by filling blank ones.
    fn fill(&self, name: Name, kind: Kind, most: usize) -> LibraryResult<Vec<Self>> {
        let mut children = (0..most).map(|_| Self::new(self.api, kind)).collect::<LibraryResult<Vec<_>>>()?;
        let mut raw: Vec<_> = children.iter().map(|child| child.raw).collect();
        // SAFETY: the array holds live descriptors.
        children.truncate(unsafe { self.get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut raw)? });
        Ok(children)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's alone.
        unsafe { (self.api.destroy_descriptor)(self.raw) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_cut_down_to_its_first_cause() {
        let refusal = "{\"engineId\":-1}\nWarning: not found\n\n{\"engineId\":45}\nWarning: bad type\nWarning: finalize";
        assert_eq!([refusal, "bad size", ""].map(gist), [Some("bad type"), Some("bad size"), None]);
    }

    #[test]
    fn a_library_that_is_not_cudnn_is_refused() {
        let cause = Api::bind(Library::open(Path::new("libm.so.6")).unwrap()).err().unwrap();
        assert_eq!(cause, "libm.so.6 has no cudnnGetVersion");
    }
}
