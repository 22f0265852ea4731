//! Compiled kernels on the device.

use std::ffi::{CString, c_int};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};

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

    /// # Safety
    /// The arguments must be the kernel's, and the memory they name must last until it ends.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        blocks: u32,
        threads: [u32; 2],
        arguments: &[Parameter],
    ) -> Result<()> {
        let pointer = |argument: &Parameter| match argument {
            Parameter::Word(word) => (&raw const *word).cast_mut().cast(),
            Parameter::Map(map) => (&raw const **map).cast_mut().cast(),
        };
        let mut pointers: Vec<_> = arguments.iter().map(pointer).collect();
        let ([x, y], shared, pointers) = (threads, self.shared_bytes, pointers.as_mut_ptr());
        // SAFETY: the driver copies the arguments before it returns, and the caller vouches for them.
        unsafe {
            call!(cuLaunchKernel(
                self.handle,
                blocks,
                1,
                1,
                x,
                y,
                1,
                shared,
                stream.handle,
                pointers,
                null_mut()
            ))
        }
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: runs end before they return, and a graph keeps its functions alive.
        self.context.release(|| unsafe { call!(cuModuleUnload(self.module)) });
    }
}
