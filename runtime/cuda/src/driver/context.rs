//! A device's primary context, and memory in it.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Arc, PoisonError, RwLock};

use cudarc::driver::sys::{self, CUresult};

use super::{Address, Driver, call};
use crate::error::{Error, Result};

/// Each capture in the process holds this for reading.
pub(super) static CAPTURES: RwLock<()> = RwLock::new(());

/// The context that other CUDA libraries in the process use too. Each resource keeps it alive.
pub(crate) struct Context {
    pub driver: &'static Driver,
    device: sys::CUdevice,
    handle: sys::CUcontext,
}

// SAFETY: the driver lets any number of threads use a context at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Keeps a context current on this thread, then restores the caller's.
pub(crate) struct Current<'a>(PhantomData<(&'a Context, *const ())>);

impl Context {
    pub fn retain(driver: &'static Driver, ordinal: usize) -> Result<Arc<Self>> {
        let (device, mut handle) = (driver.handle(ordinal)?, null_mut());
        // SAFETY: the device came from the driver.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, device))? };
        Ok(Arc::new(Self { driver, device, handle }))
    }

    /// Every call on a resource needs its context to be current.
    pub fn enter(&self) -> Result<Current<'_>> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle))? };
        Ok(Current(PhantomData))
    }

    /// Frees a resource. A failure means that the context is lost, and the resource with it.
    pub fn release(&self, free: impl FnOnce() -> Result<()>) {
        let _ = self.enter().and_then(|_current| free());
    }

    /// Destroys a library's handle. That waits for the whole device, which would void a capture on any thread.
    pub fn release_library(&self, destroy: impl FnOnce()) {
        let _alone = CAPTURES.write().unwrap_or_else(PoisonError::into_inner);
        let _ = self.enter().map(|_current| destroy());
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the context.
        let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut null_mut())) };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and no resource is left.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

/// Device memory, aligned to 256 bytes.
pub(crate) struct Allocation {
    context: Arc<Context>,
    pub address: Address,
    pub bytes: usize,
    is_owned: bool,
}

impl Allocation {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a live integer. The driver refuses a size of 0.
        match unsafe { call!(cuMemAlloc_v2(&mut address, bytes.max(1))) } {
            Err(error) if error.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => Err(Error::OutOfMemory { bytes }),
            result => result.map(|()| Self { context: context.clone(), address, bytes, is_owned: true }),
        }
    }

    /// Memory that something else frees, and may have aligned less strictly.
    ///
    /// # Safety
    /// The range must be this context's, and outlive the result.
    pub unsafe fn borrowed(context: &Arc<Context>, address: Address, bytes: usize) -> Self {
        Self { context: context.clone(), address, bytes, is_owned: false }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: the address is this allocation's, and the driver waits for work that uses it.
            self.context.release(|| unsafe { call!(cuMemFree_v2(self.address)) });
        }
    }
}
