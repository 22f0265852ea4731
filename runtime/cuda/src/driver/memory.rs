//! Memory on the device, and host memory that the device can reach.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use super::{Address, Context, Held, Stream, call};
use crate::error::{Error, Result};

/// Device memory, aligned to 256 bytes. It must be kept until all work that uses it has ended.
pub(crate) struct Allocation {
    context: Arc<Context>,
    pub address: Address,
    pub bytes: usize,
    source: Source,
}

/// Where memory came from, and so how it is freed.
enum Source {
    /// Freeing it waits for the whole device.
    Driver,
    /// The device's pool, in the order of this stream.
    Pool(Arc<Stream>),
    /// Another library, whose memory this keeps alive.
    Borrowed { _owner: Held },
}

/// Page-locked host memory, which copies and kernels reach while the host goes on.
pub(crate) struct Pinned {
    context: Arc<Context>,
    pub start: *mut u8,
}

// SAFETY: it only owns the memory. Whoever reads or writes through the pointer answers for that.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Allocation {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a live integer. The driver refuses a size of 0.
        allocated(unsafe { call!(cuMemAlloc_v2(&mut address, bytes.max(1))) }, bytes)?;
        Ok(Self { context: context.clone(), address, bytes, source: Source::Driver })
    }

    /// Memory for work that follows what is now on the stream. Where the device has a pool, freeing it takes no wait.
    pub fn in_order(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        let (context, mut address) = (&stream.context, 0);
        if !context.has_pool {
            return Self::new(context, bytes);
        }
        // SAFETY: the stream is live, and the pointer is to a live integer.
        allocated(unsafe { call!(cuMemAllocAsync(&mut address, bytes.max(1), stream.handle)) }, bytes)?;
        Ok(Self { context: context.clone(), address, bytes, source: Source::Pool(stream.clone()) })
    }

    /// Memory that something else frees, and may have aligned less strictly.
    ///
    /// # Safety
    /// The range must be this context's, and last as long as its owner.
    pub unsafe fn borrowed(context: &Arc<Context>, address: Address, bytes: usize, owner: Held) -> Self {
        Self { context: context.clone(), address, bytes, source: Source::Borrowed { _owner: owner } }
    }

    pub fn is_borrowed(&self) -> bool {
        matches!(self.source, Source::Borrowed { .. })
    }
}

impl Pinned {
    /// The memory starts as zeros.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let mut start = null_mut();
        // SAFETY: the first pointer is to a live one, which then has this many bytes.
        unsafe {
            allocated(call!(cuMemHostAlloc(&mut start, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)), bytes)?;
            start.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self { context: context.clone(), start: start.cast() })
    }

    /// Where kernels find it.
    pub fn address(&self) -> Result<Address> {
        let mut address = 0;
        // SAFETY: the memory is mapped, and the pointer is to a live integer.
        unsafe { call!(cuMemHostGetDevicePointer_v2(&mut address, self.start.cast(), 0))? };
        Ok(address)
    }
}

fn allocated(result: Result<()>, bytes: usize) -> Result<()> {
    match result {
        Err(error) if error.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => Err(Error::OutOfMemory { bytes }),
        result => result,
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address is this allocation's, and no work uses it any more.
        self.context.release(|| unsafe {
            match &self.source {
                Source::Driver => call!(cuMemFree_v2(self.address)),
                Source::Pool(stream) => call!(cuMemFreeAsync(self.address, stream.handle)),
                Source::Borrowed { .. } => Ok(()),
            }
        });
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: as for an allocation.
        self.context.release(|| unsafe { call!(cuMemFreeHost(self.start.cast())) });
    }
}
