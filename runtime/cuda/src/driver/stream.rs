//! A stream, with the graphs and events that are recorded on it.

use std::ptr::null_mut;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::{self, CUstream_flags, CUstreamCaptureMode};

use super::context::CAPTURES;
use super::{Address, Allocation, Context, call, check};
use crate::error::Result;

pub(crate) struct Stream {
    context: Arc<Context>,
    pub handle: sys::CUstream,
}

/// Captured work. It keeps neither its memory nor its kernels alive.
pub(crate) struct CudaGraph {
    context: Arc<Context>,
    handle: sys::CUgraphExec,
}

/// A point in a stream's work.
pub(crate) struct Event {
    context: Arc<Context>,
    handle: sys::CUevent,
}

// SAFETY: a stream belongs to its context, and may be used from any one thread at a time.
unsafe impl Send for Stream {}
// SAFETY: as for a stream.
unsafe impl Send for CudaGraph {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(cuStreamCreate(&mut handle, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Self { context: context.clone(), handle })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.handle)) }
    }

    /// # Safety
    /// `to` must have room, and both sides must last until the stream is synchronised.
    pub unsafe fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.handle)) }
    }

    /// # Safety
    /// `from` must be as long as `to`, which must be left alone until the stream is synchronised.
    pub unsafe fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.handle)) }
    }

    /// Fills the start of an allocation, and waits.
    pub fn write(&self, to: &Allocation, from: &[u8]) -> Result<()> {
        // SAFETY: the length is clamped, and both sides are borrowed until the copy ends.
        unsafe { self.upload(to.address, &from[..from.len().min(to.bytes)])? };
        self.synchronize()
    }

    /// Reads the start of an allocation, and waits.
    pub fn read(&self, to: &mut [u8], from: &Allocation) -> Result<()> {
        let bytes = to.len().min(from.bytes);
        // SAFETY: the length is clamped, and both sides are borrowed until the copy ends.
        unsafe { self.download(&mut to[..bytes], from.address)? };
        self.synchronize()
    }

    pub fn zero(&self, memory: &Allocation) -> Result<()> {
        self.set_all(memory, 0)
    }

    /// Sets every byte of an allocation, and waits.
    pub fn set_all(&self, memory: &Allocation, byte: u8) -> Result<()> {
        // SAFETY: the range is the allocation's, which is never less than a byte.
        unsafe { call!(cuMemsetD8Async(memory.address, byte, memory.bytes.max(1), self.handle))? };
        self.synchronize()
    }

    /// # Safety
    /// The range must be the caller's to overwrite, until the stream is synchronised.
    pub unsafe fn fill_with_zeros(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemsetD8Async(address, 0, bytes, self.handle)) }
    }

    /// Tells a checking driver that nothing may read this range before writing it again.
    pub fn discard(&self, address: Address, bytes: usize) -> Result<()> {
        match self.context.driver.mark_unwritten {
            // SAFETY: the hook checks the range, and touches no memory.
            Some(mark) if bytes > 0 => check("marking memory", unsafe { mark(address, bytes, self.handle) }),
            _ => Ok(()),
        }
    }

    /// Records the work that `enqueue` puts on this stream, instead of running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        let (mut graph, mut handle) = (null_mut(), null_mut());
        let _capturing = CAPTURES.read().unwrap_or_else(PoisonError::into_inner);
        // Other threads stay free to allocate.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live, and the pointers are to live handles.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.handle, mode))?;
            let enqueued = enqueue();
            // The capture must end even after a failure, or the stream is of no further use.
            let ended = call!(cuStreamEndCapture(self.handle, &mut graph));
            let built =
                enqueued.and(ended).and_then(|()| call!(cuGraphInstantiateWithFlags(&mut handle, graph, 0)));
            if !graph.is_null() {
                let _ = call!(cuGraphDestroy(graph));
            }
            built.map(|()| CudaGraph { context: self.context.clone(), handle })
        }
    }

    /// # Safety
    /// The memory and kernels that the graph captured must be live.
    pub unsafe fn replay(&self, graph: &CudaGraph) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuGraphLaunch(graph.handle, self.handle)) }
    }

    /// Makes later work on this stream wait for the work that is now on another.
    pub fn wait_for(&self, other: sys::CUstream) -> Result<()> {
        let event = self.record_on(other)?;
        // SAFETY: both handles are live, and a wait outlasts its event.
        unsafe { call!(cuStreamWaitEvent(self.handle, event.handle, 0)) }
    }

    pub fn record(&self) -> Result<Event> {
        self.record_on(self.handle)
    }

    fn record_on(&self, stream: sys::CUstream) -> Result<Event> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(cuEventCreate(&mut handle, 0))? };
        let event = Event { context: self.context.clone(), handle };
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(handle, stream))? };
        Ok(event)
    }

    /// The device's time for the work that `enqueue` puts on this stream. It waits for that, even after a failure.
    pub fn time(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = self.record()?;
        let end = enqueue().and_then(|()| self.record());
        self.synchronize()?;
        start.until(&end?)
    }
}

impl Event {
    /// The device's time from this event to a later one. Both must have been reached.
    pub fn until(&self, later: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both handles are live.
        let status =
            unsafe { (self.context.driver.elapsed_time)(&mut milliseconds, self.handle, later.handle) };
        check("cuEventElapsedTime", status)?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's alone.
        self.context.release(|| unsafe { call!(cuStreamDestroy_v2(self.handle)) });
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's alone.
        self.context.release(|| unsafe { call!(cuGraphExecDestroy(self.handle)) });
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's alone.
        self.context.release(|| unsafe { call!(cuEventDestroy_v2(self.handle)) });
    }
}
