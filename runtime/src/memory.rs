//! Memory on the host and on a device, and how a run is given either.

use einfuse_plan::human_bytes;

use crate::{Error, Result, host_memory};

pub(crate) const CACHE_LINE: usize = 64;

/// A buffer that a [`Pool`](crate::Pool) can keep.
pub trait Memory {
    /// In bytes.
    fn capacity(&self) -> usize;
    fn address(&self) -> u64;
}

/// The memory of a device that does not share the host's.
pub trait DeviceMemory {
    /// The device's number, in its driver's order.
    fn ordinal(&self) -> usize;

    fn allocate(&self, bytes: usize) -> Result<Box<dyn DeviceBuffer>>;

    /// A buffer in memory that another library owns.
    ///
    /// # Safety
    /// The range must be on this device and outlive the result. A run needs it to be aligned to 16 bytes.
    unsafe fn borrow(&self, address: u64, bytes: usize) -> Box<dyn DeviceBuffer>;

    /// Makes later runs and copies follow the work that is now on another library's stream.
    fn wait_for(&self, stream: usize) -> Result<()>;

    /// Does another library's work with this as the thread's current device.
    fn while_current(&self, work: Box<dyn FnOnce() + '_>) -> Result<()>;
}

/// Bytes on a device. It may be longer than the tensor at its start.
pub trait DeviceBuffer: Memory + Send + Sync {
    /// Its device's number.
    fn ordinal(&self) -> usize;
    /// Overwrites the start of the buffer.
    fn write(&mut self, from: &[u8]) -> Result<()>;
    /// Fills `to` from the start of the buffer.
    fn read(&self, to: &mut [u8]) -> Result<()>;
}

impl Memory for Box<dyn DeviceBuffer> {
    fn capacity(&self) -> usize {
        (**self).capacity()
    }

    fn address(&self) -> u64 {
        (**self).address()
    }
}

/// Where a run finds an input.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    Host(&'a [u8]),
    Device(&'a dyn DeviceBuffer),
}

/// Where a run leaves an output.
pub enum Output<'a> {
    Host(&'a mut [u8]),
    Device(&'a mut dyn DeviceBuffer),
}

/// Gives `work` the bytes of ports that must all be on the host.
pub fn on_host<T>(
    inputs: &[Input],
    outputs: &mut [Output],
    work: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) -> Result<T>,
) -> Result<T> {
    let inputs = inputs.iter().map(|input| if let Input::Host(bytes) = input { Some(*bytes) } else { None });
    let outputs = outputs
        .iter_mut()
        .map(|output| if let Output::Host(bytes) = output { Some(&mut **bytes) } else { None });
    match (inputs.collect::<Option<Vec<_>>>(), outputs.collect::<Option<Vec<_>>>()) {
        (Some(inputs), Some(mut outputs)) => work(&inputs, &mut outputs),
        _ => Err(Error::Failed("a tensor that must be on the host is on a device".into())),
    }
}

/// Fails unless the host could give this many bytes, for code that would abort if it did not. It touches no page.
pub fn check_room(bytes: usize, purpose: &str) -> Result<()> {
    zeroed(bytes, purpose).map(drop)
}

fn zeroed(bytes: usize, purpose: &str) -> Result<Box<[u8]>> {
    // A system may grant more than it has, and then kill the process that uses it.
    let memory = (bytes <= host_memory()).then(|| bytemuck::try_zeroed_slice_box(bytes).ok());
    let no_room = || format!("there is no room in memory for the {} of {purpose}", human_bytes(bytes as u64));
    memory.flatten().ok_or_else(|| Error::OutOfMemory(no_room()))
}

/// Zeroed bytes that start on a cache line.
pub struct HostBuffer {
    memory: Box<[u8]>,
    start: usize,
}

impl HostBuffer {
    pub fn new(len: usize) -> Result<Self> {
        // Asking the allocator for the alignment would make it write the zeros, and touch every page.
        let memory = zeroed(len.saturating_add(CACHE_LINE), "a tensor; use smaller sizes")?;
        Ok(Self { start: memory.as_ptr().addr().wrapping_neg() % CACHE_LINE, memory })
    }
}

impl Memory for HostBuffer {
    fn capacity(&self) -> usize {
        self.memory.len() - CACHE_LINE
    }

    fn address(&self) -> u64 {
        self.memory.as_ptr().addr() as u64
    }
}

impl AsRef<[u8]> for HostBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.memory[self.start..][..self.capacity()]
    }
}

impl AsMut<[u8]> for HostBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        let len = self.capacity();
        &mut self.memory[self.start..][..len]
    }
}
