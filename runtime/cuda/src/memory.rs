//! Memory that stays on the device between runs, and that orders the work which uses it.

use std::any::Any;
use std::sync::{Arc, Mutex};

use einfuse_plan::Symbol;
use einfuse_runtime::{self as runtime, DEFAULT_STREAM, DeviceBuffer, DeviceMemory, Memory, Owner, Rows};

use crate::driver::{Allocation, Event, Stream};
use crate::engine::{Engine, Shared};
use crate::error::{Error, Result};
use crate::lock;
use crate::queue::{Queue, Usage};

/// Bytes on an engine's GPU. It may be longer than the tensor that a run keeps at its start, so one buffer can
/// serve a cache that grows.
pub(crate) struct GpuBuffer {
    pub memory: Arc<Allocation>,
    uses: Mutex<Uses>,
    engine: Engine,
}

/// The work on a buffer that may not have ended.
#[derive(Default)]
struct Uses {
    write: Option<Arc<Event>>,
    /// The last read since then on each stream.
    reads: Vec<Arc<Event>>,
    /// The stream on which another library may use it at any time.
    shared_with: Option<usize>,
    /// Whether it was also lent to a stream that may be gone by now, and so cannot be asked.
    is_lent_out: bool,
}

impl DeviceMemory for Engine {
    fn ordinal(&self) -> usize {
        self.device().ordinal
    }

    fn allocate(&self, bytes: usize) -> runtime::Result<Box<dyn DeviceBuffer>> {
        let _current = self.0.context.enter()?;
        let buffer =
            GpuBuffer { memory: self.0.allocate(bytes)?, uses: Mutex::default(), engine: self.clone() };
        // SAFETY: the range is the buffer's.
        let clear = |queue: &mut Queue| unsafe { queue.stream.fill_with_zeros(buffer.address(), bytes) };
        buffer.change(Vec::new(), clear)?;
        Ok(Box::new(buffer))
    }

    unsafe fn borrow(
        &self,
        address: u64,
        bytes: usize,
        stream: usize,
        owner: Owner,
    ) -> Box<dyn DeviceBuffer> {
        // SAFETY: the caller's promise.
        let memory = Arc::new(unsafe { Allocation::borrowed(&self.0.context, address, bytes, owner) });
        let uses = Uses { shared_with: Some(stream), ..Uses::default() }.into();
        Box::new(GpuBuffer { memory, uses, engine: self.clone() })
    }

    fn wait(&self) -> runtime::Result<()> {
        let _current = self.0.context.enter()?;
        self.0.pending.wait()?;
        Ok(self.0.check()?)
    }

    fn drain(&self) {
        self.0.context.release(|| self.0.pending.wait());
    }

    fn while_current(&self, work: Box<dyn FnOnce() + '_>) -> runtime::Result<()> {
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

    fn write(&mut self, from: &[u8]) -> runtime::Result<()> {
        self.check_room(from.len())?;
        // SAFETY: there is room, and a single part has no padding.
        let upload =
            |queue: &mut Queue| unsafe { queue.staging.upload(&queue.stream, &[(self.address(), from)]) };
        Ok(self.change(Vec::new(), upload)?)
    }

    fn copy_from(&mut self, from: &dyn DeviceBuffer, rows: Rows) -> runtime::Result<()> {
        let from = Self::on(&self.engine, from, "the copy".into())?;
        let [source_end, target_end] = rows.ends();
        from.check_room(source_end).and(self.check_room(target_end))?;
        // SAFETY: both sides have all the rows.
        let copy = |queue: &mut Queue| unsafe { queue.stream.copy(self.address(), from.address(), rows) };
        Ok(self.change(vec![from], copy)?)
    }

    fn read(&self, to: &mut [u8]) -> runtime::Result<()> {
        self.check_room(to.len())?;
        let shared = &*self.engine.0;
        let _current = shared.context.enter()?;
        // The engine's own stream may have later runs on it, which this need not wait for.
        Self::order_before(shared, &shared.copies, [(self, false)].into_iter())?;
        shared.copies.read(to, &self.memory)?;
        Ok(shared.check()?)
    }

    unsafe fn lend(&self, stream: Option<usize>) -> runtime::Result<()> {
        let context = &self.engine.0.context;
        let (_current, mut uses) = (context.enter()?, lock(&self.uses));
        // SAFETY: the caller's promise.
        let borrower = stream.map(|stream| unsafe { Stream::borrowed(context, stream) });
        for event in uses.write.iter().chain(&uses.reads) {
            borrower.as_ref().map_or_else(|| event.synchronize(), |stream| stream.follow(event))?;
        }
        match stream {
            Some(DEFAULT_STREAM) => uses.shared_with = stream,
            _ => uses.is_lent_out = true,
        }
        Ok(())
    }
}

impl GpuBuffer {
    /// The buffer, if an engine can reach it. `name` says what it is for.
    pub fn on<'a>(engine: &Engine, buffer: &'a dyn DeviceBuffer, name: Symbol) -> Result<&'a Self> {
        let buffer = (buffer as &dyn Any).downcast_ref::<Self>();
        buffer.filter(|buffer| buffer.ordinal() == engine.ordinal()).ok_or(Error::WrongDevice { name })
    }

    /// Makes a stream follow the work that its next reads and writes of buffers must not overtake. Gives the streams
    /// of the other libraries that share those buffers.
    pub fn order_before<'a>(
        shared: &Shared,
        stream: &Stream,
        accesses: impl Iterator<Item = (&'a Self, bool)>,
    ) -> Result<Vec<Stream>> {
        let mut others: Vec<Stream> = Vec::new();
        for (buffer, is_written) in accesses {
            let uses = lock(&buffer.uses);
            let reads = uses.reads.iter().filter(|_| is_written);
            uses.write.iter().chain(reads).try_for_each(|event| stream.follow(event))?;
            if let Some(handle) = uses.shared_with
                && others.iter().all(|other| other.handle.addr() != handle)
            {
                // SAFETY: it is the default stream, or else whoever lent the memory vouched for it.
                let other = unsafe { Stream::borrowed(&shared.context, handle) };
                stream.follow(&other.record()?)?;
                others.push(other);
            }
        }
        Ok(others)
    }

    /// Notes work on the buffer, with its end unless that has been waited for.
    pub fn note(&self, end: Option<&Arc<Event>>, is_written: bool) {
        let mut uses = lock(&self.uses);
        if is_written {
            // Our own memory is written only once its borrowers have let go of it.
            let shared_with = uses.shared_with.filter(|_| self.memory.is_borrowed());
            *uses = Uses { write: end.cloned(), reads: Vec::new(), shared_with, ..*uses };
        } else if let Some(end) = end {
            uses.reads.retain(|read| !read.shares_stream_with(end));
            uses.reads.push(end.clone());
        }
    }

    /// Queues work that writes the buffer.
    fn change(&self, reads: Vec<&Self>, enqueue: impl FnOnce(&mut Queue) -> Result<()>) -> Result<()> {
        let shared = &*self.engine.0;
        let _current = shared.context.enter()?;
        shared.pending.release_finished()?;
        self.engine.queue().submit(
            shared,
            Usage { reads, writes: vec![self], held: Vec::new() },
            false,
            enqueue,
        )
    }

    fn check_room(&self, bytes: usize) -> Result<()> {
        if bytes > self.capacity() {
            return Err(Error::Length { name: "the copy".into(), expected: bytes, given: self.capacity() });
        }
        Ok(())
    }
}

/// Our own pending work holds the memory by itself. This sees to that of the libraries that it was lent to.
impl Drop for GpuBuffer {
    fn drop(&mut self) {
        let (Shared { context, pending, .. }, uses) = (&*self.engine.0, lock(&self.uses));
        if uses.is_lent_out {
            context.release(|| pending.hold_lent(self.memory.clone()));
        } else if uses.shared_with.is_some() && !self.memory.is_borrowed() {
            // SAFETY: the default stream is always there.
            let borrower = unsafe { Stream::borrowed(context, DEFAULT_STREAM) };
            context.release(|| pending.hold(&borrower, vec![self.memory.clone()]).map(drop));
        }
    }
}
