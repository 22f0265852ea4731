//! Compiled kernels on the device.

use std::ffi::{CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute, CUlaunchAttributeID, CUresult};

use super::{Context, Stream, call};
use crate::error::Result;
use crate::nvrtc::Image;

/// An argument's value.
pub(crate) enum Parameter {
    /// An address or a number.
    Word(u64),
    Map(Box<sys::CUtensorMap>),
}

/// A module and its one kernel.
pub(crate) struct Function {
    context: Arc<Context>,
    module: sys::CUmodule,
    handle: sys::CUfunction,
    shared_bytes: u32,
    /// As [`Image::is_serialised`] says.
    pub is_serialised: bool,
    /// Whether it may start before the kernel ahead of it has ended, since it waits for that by itself.
    pub can_overlap: bool,
}

/// A kernel with its grid and arguments.
pub(crate) struct KernelCall<'a> {
    pub function: &'a Function,
    pub blocks: u32,
    pub threads: [u32; 2],
    pub parameters: Vec<Parameter>,
}

// SAFETY: both handles belong to the context, not to a thread, and nothing changes them after `load`.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// Loads the machine code, or the PTX if the device cannot run that.
    pub fn load(context: &Arc<Context>, image: &Image, name: &str, shared_bytes: usize) -> Result<Self> {
        let load = |code: &[u8]| {
            let mut module = null_mut();
            // SAFETY: the code is a whole CUBIN or terminated PTX, from NVRTC or checked against its sum.
            unsafe { call!(cuModuleLoadData(&mut module, code.as_ptr().cast())) }.map(|()| module)
        };
        let module = match (!image.cubin.is_empty()).then(|| load(&image.cubin)) {
            Some(Err(error)) if error.is(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU) => load(&image.ptx),
            None => load(&image.ptx),
            Some(result) => result,
        }?;
        let mut function = Self {
            context: context.clone(),
            module,
            handle: null_mut(),
            shared_bytes: shared_bytes as u32,
            is_serialised: image.is_serialised(),
            can_overlap: context.driver.has_dependent_launch() && image.awaits_predecessor(),
        };
        let name = CString::new(name).unwrap_or_default();
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded, and the name is terminated.
        unsafe {
            call!(cuModuleGetFunction(&mut function.handle, module, name.as_ptr()))?;
            call!(cuFuncSetAttribute(function.handle, attribute, shared_bytes as c_int))?;
        }
        Ok(function)
    }
}

impl KernelCall<'_> {
    /// If it `overlaps`, it is a programmatic dependent launch.
    ///
    /// # Safety
    /// The arguments must be the kernel's, and the memory they name must last until it ends.
    pub unsafe fn launch(&self, stream: &Stream, overlaps: bool) -> Result<()> {
        let mut attribute = sys::CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads[0],
            blockDimY: self.threads[1],
            blockDimZ: 1,
            sharedMemBytes: self.function.shared_bytes,
            hStream: stream.handle,
            attrs: &mut attribute,
            numAttrs: overlaps.into(),
        };
        let mut pointers = self.pointers();
        // SAFETY: the driver copies the arguments before it returns, and the caller vouches for them.
        unsafe { call!(cuLaunchKernelEx(&config, self.function.handle, pointers.as_mut_ptr(), null_mut())) }
    }

    /// Gives `take` the call as a node of a graph.
    pub(super) fn as_node<T>(&self, take: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
        let mut pointers = self.pointers();
        take(&sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.function.handle,
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads[0],
            blockDimY: self.threads[1],
            blockDimZ: 1,
            sharedMemBytes: self.function.shared_bytes,
            kernelParams: pointers.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        })
    }

    fn pointers(&self) -> Vec<*mut c_void> {
        let pointer = |parameter: &Parameter| match parameter {
            Parameter::Word(word) => (&raw const *word).cast_mut().cast(),
            Parameter::Map(map) => (&raw const **map).cast_mut().cast(),
        };
        self.parameters.iter().map(pointer).collect()
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: pending work, and any graph that may be launched, keeps its functions alive.
        self.context.release(|| unsafe { call!(cuModuleUnload(self.module)) });
    }
}
