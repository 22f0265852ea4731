//! Memory on the host and on a device, and how a run is given either.

use std::any::Any;
use std::sync::Arc;

use einfuse_plan::human_bytes;

use crate::{Error, Result, host_memory};

pub(crate) const CACHE_LINE: usize = 64;

/// `CU_STREAM_LEGACY`.
pub const DEFAULT_STREAM: usize = 1;

/// What keeps another library's memory alive.
pub type Owner = Arc<dyn Any + Send + Sync>;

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

    /// The buffer starts as zeros.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn DeviceBuffer>>;

    /// A buffer in memory that another library owns, and uses on `stream`. Our work on it follows what is then on
    /// that stream, whose later work follows ours. The owner is kept until ours has ended.
    ///
    /// # Safety
    /// The range must be on this device and last as long as its owner, and the stream must outlive the result. A run
    /// needs the range to be aligned to 16 bytes.
    unsafe fn borrow(&self, address: u64, bytes: usize, stream: usize, owner: Owner)
    -> Box<dyn DeviceBuffer>;

    /// Waits for all queued work, and reports a bad index that it met.
    fn wait(&self) -> Result<()>;

    /// Waits for all queued work and lets go of what that held. A bad index is left for whoever reads a result.
    fn drain(&self);

    /// Does another library's work with this as the thread's current device.
    fn while_current(&self, work: Box<dyn FnOnce() + '_>) -> Result<()>;
}

/// Bytes on a device. It may be longer than the tensor at its start.
///
/// All work on it takes effect in the order of the calls, and keeps the memory alive. Only `read` waits.
pub trait DeviceBuffer: Memory + Any + Send + Sync {
    /// Its device's number.
    fn ordinal(&self) -> usize;

    /// Overwrites the start of the buffer.
    fn write(&mut self, from: &[u8]) -> Result<()>;

    /// Copies from another buffer on the same device.
    fn copy_from(&mut self, from: &dyn DeviceBuffer, rows: Rows) -> Result<()>;

    /// Fills `to` from the start of the buffer. It fails if a run that did not wait has met a bad index.
    fn read(&self, to: &mut [u8]) -> Result<()>;

    /// Lets another library use it from now on, on that stream. With none, this waits until any stream may. Unless the
    /// stream is [`DEFAULT_STREAM`], nothing tells when that use ends: the buffer must not be written again, and
    /// is freed only after a wait for the whole device.
    ///
    /// # Safety
    /// The stream must be live.
    unsafe fn lend(&self, stream: Option<usize>) -> Result<()>;
}

/// What a copy moves: `count` rows of so many bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    pub count: usize,
    pub bytes: usize,
    /// Each side's offset and pitch, in bytes.
    pub from: (usize, usize),
    pub to: (usize, usize),
}

impl Rows {
    /// The first bytes of both sides.
    pub fn first(bytes: usize) -> Self {
        Self { count: 1, bytes, from: (0, bytes), to: (0, bytes) }
    }

    /// How long the source and the target must be.
    pub fn ends(&self) -> [usize; 2] {
        [self.from, self.to].map(|(offset, pitch)| {
            match self.count.checked_sub(1).filter(|_| self.bytes > 0) {
                Some(last) => pitch.saturating_mul(last).saturating_add(offset).saturating_add(self.bytes),
                None => 0,
            }
        })
    }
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
