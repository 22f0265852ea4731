//! Memory that stays on the device between runs.

use std::fmt;

use crate::driver::Allocation;
use crate::engine::Engine;
use crate::error::{Error, Result};

/// Bytes on an engine's GPU. It may be longer than the tensor that a run keeps at its start, so one buffer can
/// serve a cache that grows.
pub struct DeviceBuffer {
    engine: Engine,
    memory: Allocation,
}

impl Engine {
    /// A buffer of zeros.
    pub fn allocate(&self, bytes: usize) -> Result<DeviceBuffer> {
        let _current = self.0.context.enter()?;
        let memory = Allocation::new(&self.0.context, bytes)?;
        self.queue().stream.zero(&memory)?;
        Ok(DeviceBuffer { engine: self.clone(), memory })
    }

    /// A buffer in memory that another library owns.
    ///
    /// # Safety
    /// The range must be on this GPU and outlive the result. A run needs it to be aligned to 16 bytes.
    pub unsafe fn borrow(&self, address: u64, bytes: usize) -> DeviceBuffer {
        // SAFETY: the caller's promise.
        let memory = unsafe { Allocation::borrowed(&self.0.context, address, bytes) };
        DeviceBuffer { engine: self.clone(), memory }
    }

    /// Does another library's work with this GPU as the thread's current device.
    pub fn while_current<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.0.context.enter().map(|_current| work())
    }

    /// Makes later runs and copies follow the work that is now on another library's stream, a live `CUstream`.
    pub fn wait_for(&self, stream: usize) -> Result<()> {
        let _current = self.0.context.enter()?;
        self.queue().stream.wait_for(stream as _)
    }
}

impl DeviceBuffer {
    /// In bytes.
    pub fn len(&self) -> usize {
        self.memory.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device pointer, in the primary context of the GPU at [`ordinal`](Self::ordinal).
    pub fn address(&self) -> u64 {
        self.memory.address
    }

    pub fn ordinal(&self) -> usize {
        self.engine.device().ordinal
    }

    /// Overwrites the start of the buffer.
    pub fn write(&mut self, from: &[u8]) -> Result<()> {
        self.check_room(from.len())?;
        let _current = self.engine.0.context.enter()?;
        self.engine.queue().stream.write(&self.memory, from)
    }

    /// Fills `to` from the start of the buffer.
    pub fn read(&self, to: &mut [u8]) -> Result<()> {
        self.check_room(to.len())?;
        let _current = self.engine.0.context.enter()?;
        self.engine.queue().stream.read(to, &self.memory)
    }

    fn check_room(&self, bytes: usize) -> Result<()> {
        if bytes > self.len() {
            return Err(Error::Length { name: "the copy".into(), expected: bytes, given: self.len() });
        }
        Ok(())
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} bytes on cuda:{})", self.len(), self.ordinal())
    }
}
