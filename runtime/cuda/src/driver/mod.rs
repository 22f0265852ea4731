//! The CUDA driver, through cudarc's bindings: opened without panics, with a handle type for each resource.

mod context;
mod graph;
mod memory;
mod module;
mod stream;
mod tensor_map;

use std::any::Any;
use std::ffi::{CStr, c_char, c_int};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

pub(crate) use context::Context;
pub(crate) use graph::{Graph, GraphExec, Node, release_abandoned};
pub(crate) use memory::{Allocation, Pinned};
pub(crate) use module::{Function, KernelCall, Parameter};
pub(crate) use stream::{Event, Stream};
pub(crate) use tensor_map::encode_map;

use crate::error::{Error, Result};
use crate::libraries::{Library, path_variable};

/// An address in device memory.
pub(crate) type Address = sys::CUdeviceptr;

/// Something that is kept only so that it stays alive.
pub(crate) type Held = Arc<dyn Any + Send + Sync>;

/// Calls the driver, and names the function if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use call;

/// Every function that goes through cudarc, which panics on a missing one.
const FUNCTIONS: &str = "cuInit cuDriverGetVersion cuGetErrorString cuDeviceGetCount cuDeviceGet \
    cuDeviceGetName cuDeviceTotalMem_v2 cuDeviceGetAttribute cuDevicePrimaryCtxRetain \
    cuDevicePrimaryCtxRelease_v2 cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuStreamCreate cuStreamSynchronize \
    cuStreamDestroy_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemsetD8Async cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 \
    cuModuleLoadData cuModuleGetFunction cuModuleUnload cuFuncSetAttribute cuLaunchKernelEx \
    cuStreamBeginCapture_v2 cuStreamEndCapture cuGraphInstantiateWithFlags cuGraphLaunch cuGraphExecDestroy \
    cuGraphDestroy cuEventCreate cuEventRecord cuEventDestroy_v2 cuStreamWaitEvent cuTensorMapEncodeTiled \
    cuEventQuery cuEventSynchronize cuCtxSynchronize cuThreadExchangeStreamCaptureMode cuMemHostAlloc \
    cuMemHostGetDevicePointer_v2 cuMemFreeHost cuMemcpyDtoDAsync_v2 cuMemcpy2DAsync_v2 cuGraphCreate \
    cuGraphAddKernelNode_v2 cuGraphAddChildGraphNode cuGraphExecKernelNodeSetParams_v2 cuUserObjectCreate \
    cuUserObjectRelease cuGraphRetainUserObject cuMemAllocAsync cuMemFreeAsync";

const OLDEST_VERSION: (u32, u32) = (12, 0);
/// The first driver whose graphs let a kernel start before the one ahead of it has ended.
const OVERLAPPING_VERSION: (u32, u32) = (12, 3);

type ElapsedTime = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
type CaptureInfo = unsafe extern "C" fn(
    sys::CUstream,
    *mut sys::CUstreamCaptureStatus,
    *mut u64,
    *mut sys::CUgraph,
    *mut *const sys::CUgraphNode,
    *mut usize,
) -> CUresult;
type AddEdges = unsafe extern "C" fn(
    sys::CUgraph,
    *const sys::CUgraphNode,
    *const sys::CUgraphNode,
    *const sys::CUgraphEdgeData,
    usize,
) -> CUresult;
type MarkUnwritten = unsafe extern "C" fn(Address, usize, sys::CUstream) -> CUresult;

/// Proof that the driver is open and initialised.
pub(crate) struct Driver {
    pub library: Library,
    /// The newest CUDA that it runs.
    pub version: (u32, u32),
    /// cudarc binds only the form that drivers before 12.8 lack.
    elapsed_time: ElapsedTime,
    /// cudarc binds only the form that drivers before 12.3 lack.
    capture_info: CaptureInfo,
    /// `None` for a driver that is too old for programmatic edges.
    add_edges: Option<AddEdges>,
    /// Exported by a driver that checks for reads of stale memory.
    mark_unwritten: Option<MarkUnwritten>,
}

/// A GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub ordinal: usize,
    pub name: String,
    /// 80 for `sm_80`.
    pub capability: u32,
    pub multiprocessors: u32,
    pub memory_bytes: usize,
    /// The most shared memory that a block can ask for.
    pub shared_bytes: usize,
}

impl Driver {
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        let open = || {
            let chosen = path_variable("EINFUSE_LIBCUDA");
            let remedy = match chosen {
                Some(_) => "Set EINFUSE_LIBCUDA to the path of a CUDA driver library, or unset it",
                None => {
                    "Install NVIDIA's driver, 525 or later (in a container, pass --gpus all), or run on the CPU"
                }
            };
            let opened = Self::open(chosen.as_deref().unwrap_or(Path::new("libcuda.so.1")));
            opened.map_err(|cause| Error::Missing {
                library: "the CUDA driver",
                cause,
                remedy: remedy.into(),
            })
        };
        DRIVER.get_or_init(open).as_ref().map_err(Clone::clone)
    }

    fn open(path: &Path) -> Result<Self, String> {
        let library = Library::open(path)?;
        FUNCTIONS.split_whitespace().try_for_each(|name| library.address(name).map(drop))?;
        // cudarc opens the driver by bare name, which gives the library above if that is its SONAME.
        // SAFETY: as for `Library::open`; `culib` cannot panic once the library is known to be present.
        let bound = unsafe { sys::is_culib_present().then(|| sys::culib().get::<usize>(b"cuInit").ok()) };
        if bound.flatten().map(|address| *address) != library.address("cuInit").ok() {
            return Err(format!(
                "the loader does not resolve libcuda.so to {}; if LD_LIBRARY_PATH has a folder of stubs, remove it",
                path.display()
            ));
        }
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        let started = unsafe { call!(cuInit(0)).and_then(|()| call!(cuDriverGetVersion(&mut version))) };
        started.map_err(|error| error.to_string())?;
        let version = (version as u32 / 1000, version as u32 % 1000 / 10);
        if version < OLDEST_VERSION {
            return Err(format!("it runs only CUDA {}.{}", version.0, version.1));
        }
        // SAFETY: the types are those of `cuda.h`, and of the checking driver's hook.
        unsafe {
            Ok(Self {
                version,
                elapsed_time: library.function("cuEventElapsedTime")?,
                capture_info: library.function("cuStreamGetCaptureInfo_v2")?,
                add_edges: (version >= OVERLAPPING_VERSION)
                    .then(|| library.function("cuGraphAddDependencies_v2"))
                    .transpose()?,
                mark_unwritten: library.function("einfuseSimulatorMarkUnwritten").ok(),
                library,
            })
        }
    }

    /// Whether kernels can overlap, in streams and graphs alike.
    pub fn has_dependent_launch(&self) -> bool {
        self.add_edges.is_some()
    }

    pub fn device_count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(cuDeviceGetCount(&mut count))? };
        Ok(count as usize)
    }

    fn handle(&self, ordinal: usize) -> Result<sys::CUdevice> {
        let (count, mut handle) = (self.device_count()?, 0);
        if ordinal >= count {
            return Err(Error::NoSuchDevice { ordinal, count });
        }
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(cuDeviceGet(&mut handle, ordinal as c_int))? };
        Ok(handle)
    }

    pub fn device(&self, ordinal: usize) -> Result<Device> {
        let handle = self.handle(ordinal)?;
        let attribute = |name| attribute(handle, name);
        let (mut name, mut memory_bytes) = ([0u8; 256], 0);
        // SAFETY: the name's length is given, and the other pointer is to a live integer.
        unsafe {
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, handle))?;
            call!(cuDeviceTotalMem_v2(&mut memory_bytes, handle))?;
        }
        Ok(Device {
            ordinal,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            capability: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            memory_bytes,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
        })
    }
}

fn attribute(device: sys::CUdevice, name: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { call!(cuDeviceGetAttribute(&mut value, name, device)) }.map(|()| value as u32)
}

fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text: *const c_char = std::ptr::null();
    // SAFETY: the driver leaves null or a terminated string.
    let message = unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy().into() }
    };
    Err(Error::Driver { call, code: status as u32, message })
}

impl Error {
    fn is(&self, status: CUresult) -> bool {
        matches!(self, Self::Driver { code, .. } if *code == status as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_no_driver_is_refused_with_the_cause() {
        let cause = |path| Driver::open(Path::new(path)).err().unwrap();
        assert!(cause("/absent/libcuda.so.1").contains("/absent/libcuda.so.1"));
        assert_eq!(cause("libm.so.6"), "libm.so.6 has no cuInit");
    }

    #[test]
    fn every_function_called_is_probed() {
        let sources = [
            include_str!("context.rs"),
            include_str!("graph.rs"),
            include_str!("memory.rs"),
            include_str!("module.rs"),
            include_str!("stream.rs"),
            include_str!("tensor_map.rs"),
        ];
        for call in sources.iter().flat_map(|source| source.split("call!(").skip(1)) {
            let name = call.trim_start().split('(').next().unwrap();
            assert!(FUNCTIONS.split_whitespace().any(|probed| probed == name), "{name} is not probed");
        }
    }
}
