//! A device's primary context.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Arc, PoisonError, RwLock};

use cudarc::driver::sys::{self, CUstreamCaptureMode};

use super::{Attribute, Driver, attribute, call};
use crate::error::Result;

/// Each capture in the process holds this for reading.
pub(super) static CAPTURES: RwLock<()> = RwLock::new(());

/// The context that other CUDA libraries in the process use too. Each resource keeps it alive.
pub(crate) struct Context {
    pub driver: &'static Driver,
    device: sys::CUdevice,
    handle: sys::CUcontext,
    /// Whether the device allocates in stream order, as some virtual GPUs do not.
    pub(super) has_pool: bool,
}

// SAFETY: the driver lets any number of threads use a context at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Keeps a context current on this thread, then restores the caller's.
pub(crate) struct Current<'a> {
    /// The thread's own, to be put back.
    capture_mode: CUstreamCaptureMode,
    _context: PhantomData<(&'a Context, *const ())>,
}

impl Context {
    pub fn retain(driver: &'static Driver, ordinal: usize) -> Result<Arc<Self>> {
        let (device, mut handle) = (driver.handle(ordinal)?, null_mut());
        let has_pool = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        // SAFETY: the device came from the driver.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, device))? };
        Ok(Arc::new(Self { driver, device, handle, has_pool }))
    }

    /// Every call on a resource needs its context to be current.
    pub fn enter(&self) -> Result<Current<'_>> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle))? };
        // In any other mode, asking about an event or allocating would void a capture by PyTorch, on any thread.
        let mut capture_mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a live mode. The call fails only for a mode that does not exist.
        let _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut capture_mode)) };
        Ok(Current { capture_mode, _context: PhantomData })
    }

    /// Waits for every stream, other libraries' too.
    pub fn synchronize(&self) -> Result<()> {
        let _alone = CAPTURES.write().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: it takes no arguments.
        unsafe { call!(cuCtxSynchronize()) }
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
        // SAFETY: the mode came from the driver.
        let _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut self.capture_mode)) };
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
