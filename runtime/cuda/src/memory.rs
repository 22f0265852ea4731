//! Memory that stays on the device between runs.

use einfuse_runtime::{DeviceBuffer, DeviceMemory, Memory, Result};

use crate::driver::Allocation;
use crate::engine::Engine;
use crate::error::Error;

/// Bytes on an engine's GPU. It may be longer than the tensor that a run keeps at its start, so one buffer can
/// serve a cache that grows.
struct GpuBuffer {
    engine: Engine,
    memory: Allocation,
}

impl DeviceMemory for Engine {
    fn ordinal(&self) -> usize {
        self.device().ordinal
    }

    /// The buffer starts as zeros.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn DeviceBuffer>> {
        let _current = self.0.context.enter()?;
        let memory = Allocation::new(&self.0.context, bytes)?;
        self.queue().stream.zero(&memory)?;
        Ok(Box::new(GpuBuffer { engine: self.clone(), memory }))
    }

    unsafe fn borrow(&self, address: u64, bytes: usize) -> Box<dyn DeviceBuffer> {
        // SAFETY: the caller's promise.
        let memory = unsafe { Allocation::borrowed(&self.0.context, address, bytes) };
        Box::new(GpuBuffer { engine: self.clone(), memory })
    }

    /// `stream` must be a live `CUstream`.
    fn wait_for(&self, stream: usize) -> Result<()> {
        let _current = self.0.context.enter()?;
        Ok(self.queue().stream.wait_for(stream as _)?)
    }

    fn while_current(&self, work: Box<dyn FnOnce() + '_>) -> Result<()> {
        Ok(self.0.context.enter().map(|_current| work())?)
    }
}

impl Memory for GpuBuffer {
    fn capacity(&self) -> usize {
        self.memory.bytes
    }

    /// The pointer belongs to the GPU's primary context.
    fn address(&self) -> u64 {
        self.memory.address
    }
}

impl DeviceBuffer for GpuBuffer {
    fn ordinal(&self) -> usize {
        self.engine.ordinal()
    }

    fn write(&mut self, from: &[u8]) -> Result<()> {
        self.check_room(from.len())?;
        let _current = self.engine.0.context.enter()?;
        Ok(self.engine.queue().stream.write(&self.memory, from)?)
    }

    fn read(&self, to: &mut [u8]) -> Result<()> {
        self.check_room(to.len())?;
        let _current = self.engine.0.context.enter()?;
        Ok(self.engine.queue().stream.read(to, &self.memory)?)
    }
}

impl GpuBuffer {
    fn check_room(&self, bytes: usize) -> Result<(), Error> {
        if bytes > self.capacity() {
            return Err(Error::Length { name: "the copy".into(), expected: bytes, given: self.capacity() });
        }
        Ok(())
    }
}
