//! A stream, the copies that go on it, and the events that mark its progress.

use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent_flags, CUmemorytype, CUresult, CUstream_flags};
use einfuse_runtime::Rows;

use super::{Address, Allocation, Context, call, check};
use crate::error::Result;

pub(crate) struct Stream {
    pub(super) context: Arc<Context>,
    pub handle: sys::CUstream,
    is_owned: bool,
}

/// A point in a stream's work.
pub(crate) struct Event {
    context: Arc<Context>,
    handle: sys::CUevent,
    /// The address of that stream's handle.
    stream: usize,
}

// SAFETY: a stream belongs to its context, and the driver lets any number of threads use it at once.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}
// SAFETY: as for a stream.
unsafe impl Send for Event {}
// SAFETY: as for a stream.
unsafe impl Sync for Event {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(cuStreamCreate(&mut handle, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Self { context: context.clone(), handle, is_owned: true })
    }

    /// Another library's stream.
    ///
    /// # Safety
    /// It must be a `CUstream` of this context, and outlive the result.
    pub unsafe fn borrowed(context: &Arc<Context>, handle: usize) -> Self {
        Self { context: context.clone(), handle: handle as _, is_owned: false }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.handle)) }
    }

    /// # Safety
    /// `to` must have room, and both sides must last until the copy ends.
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

    /// # Safety
    /// Both sides must have all the rows, and last until the copy ends.
    pub unsafe fn copy(&self, to: Address, from: Address, rows: Rows) -> Result<()> {
        let (to, from) = (to + rows.to.0 as u64, from + rows.from.0 as u64);
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: null(),
            srcDevice: from,
            srcArray: null_mut(),
            srcPitch: rows.from.1,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: null_mut(),
            dstDevice: to,
            dstArray: null_mut(),
            dstPitch: rows.to.1,
            WidthInBytes: rows.bytes,
            Height: rows.count,
        };
        // SAFETY: the caller's promise.
        unsafe {
            match (rows.count, rows.bytes) {
                (0, _) | (_, 0) => Ok(()),
                (1, bytes) => call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle)),
                _ => call!(cuMemcpy2DAsync_v2(&copy, self.handle)),
            }
        }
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
    /// The range must be the caller's to overwrite, until the work ends.
    pub unsafe fn fill_with_zeros(&self, address: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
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

    /// Lets a copy under a checking driver pass over this padding, which nothing has written.
    ///
    /// # Safety
    /// As for [`fill_with_zeros`](Self::fill_with_zeros).
    pub unsafe fn excuse(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.driver.mark_unwritten.map_or(Ok(()), |_| unsafe { self.fill_with_zeros(address, bytes) })
    }

    /// Makes later work on this stream follow an event. The host does not wait.
    pub fn follow(&self, event: &Event) -> Result<()> {
        if event.stream == self.handle.addr() {
            return Ok(());
        }
        // SAFETY: both handles are live, and a wait outlasts its event.
        unsafe { call!(cuStreamWaitEvent(self.handle, event.handle, 0)) }
    }

    /// Marks the end of the work so far.
    pub fn record(&self) -> Result<Event> {
        self.record_with(CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// As [`record`](Self::record), with the time, which costs the device a few microseconds.
    pub fn record_time(&self) -> Result<Event> {
        self.record_with(CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn record_with(&self, flags: CUevent_flags) -> Result<Event> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(cuEventCreate(&mut handle, flags as u32))? };
        let event = Event { context: self.context.clone(), handle, stream: self.handle.addr() };
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(handle, self.handle))? };
        Ok(event)
    }

    /// The device's time for the work that `enqueue` puts on this stream. It waits for that, even after a failure.
    pub fn time(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = self.record_time()?;
        let end = enqueue().and_then(|()| self.record_time());
        self.synchronize()?;
        start.until(&end?)
    }
}

impl Event {
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        match unsafe { sys::cuEventQuery(self.handle) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { call!(cuEventSynchronize(self.handle)) }
    }

    pub fn shares_stream_with(&self, other: &Self) -> bool {
        self.stream == other.stream
    }

    /// The device's time from this event to a later one. Both must have been recorded with their time, and reached.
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
        if self.is_owned {
            // Only a wait makes the device's pool give back the memory that was freed on this stream.
            self.context.release(|| self.synchronize());
            // SAFETY: the handle is this value's alone.
            self.context.release(|| unsafe { call!(cuStreamDestroy_v2(self.handle)) });
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's alone.
        self.context.release(|| unsafe { call!(cuEventDestroy_v2(self.handle)) });
    }
}
