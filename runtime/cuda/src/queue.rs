//! An engine's own stream, with the memory that its runs take turns to use.

use std::sync::Arc;

use einfuse_cuda_kernels::COUNTER_BYTES;

use crate::binding::{Binding, Residence};
use crate::driver::{Allocation, Context, Held, Stream};
use crate::engine::Shared;
use crate::error::{Error, Result};
use crate::memory::GpuBuffer;
use crate::staging::Staging;
use crate::step::Addresses;

pub(crate) struct Queue {
    pub stream: Arc<Stream>,
    pub staging: Staging,
    arena: Option<Arc<Allocation>>,
    /// Every launch leaves its arrival counters zero, so they are cleared only when they are new.
    counters: Option<Arc<Allocation>>,
}

/// What a piece of work uses.
#[derive(Default)]
pub(crate) struct Usage<'a> {
    pub reads: Vec<&'a GpuBuffer>,
    pub writes: Vec<&'a GpuBuffer>,
    /// All else that must last until it has ended.
    pub held: Vec<Held>,
}

/// The context must be current for all of these.
impl Queue {
    pub fn new(context: &Arc<Context>, stream: Arc<Stream>) -> Self {
        Self { stream, staging: Staging::new(context), arena: None, counters: None }
    }

    /// Makes room for a run, adds that memory to what it holds, and says where its buffers lie.
    pub fn reserve(
        &mut self,
        shared: &Shared,
        binding: &Binding,
        residence: &Residence,
        held: &mut Vec<Held>,
    ) -> Result<Addresses> {
        let needed = binding.bytes(residence);
        // Room to spare, so that a length that creeps up does not move the arena at every run.
        let generous = self.arena.as_ref().map_or(0, |arena| arena.bytes + arena.bytes / 2).max(needed);
        let arena = match self.arena.take().filter(|arena| arena.bytes >= needed) {
            Some(arena) => arena,
            None => match shared.allocate(generous) {
                Err(Error::OutOfMemory { .. }) if generous > needed => shared.allocate(needed),
                result => result,
            }?,
        };
        let mut addresses = binding.addresses(arena.address, residence);
        held.push(self.arena.insert(arena).clone());
        if binding.has_counters() {
            let counters = match self.counters.take() {
                Some(counters) => counters,
                None => {
                    let counters = shared.allocate(COUNTER_BYTES)?;
                    // SAFETY: the range is the allocation's, which is freed in this stream's order or else with a wait.
                    unsafe { self.stream.fill_with_zeros(counters.address, COUNTER_BYTES)? };
                    counters
                }
            };
            addresses.counters = counters.address;
            held.push(self.counters.insert(counters).clone());
        }
        Ok(addresses)
    }

    /// Has `enqueue` put work on the stream, behind whatever else is using its buffers. Either it `waits` for the end
    /// of that, or what the work uses is kept until then. That holds after a failure too.
    pub fn submit(
        &mut self,
        shared: &Shared,
        Usage { reads, writes, mut held }: Usage,
        waits: bool,
        enqueue: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let accesses = || reads.iter().map(|&it| (it, false)).chain(writes.iter().map(|&it| (it, true)));
        let others = GpuBuffer::order_before(shared, &self.stream, accesses())?;
        let enqueued = enqueue(self);
        let waited = waits.then(|| self.stream.synchronize());
        if enqueued.is_err() || matches!(waited, Some(Err(_))) {
            // A launch that stopped halfway may have left them counting.
            self.counters = None;
        }
        if matches!(waited, Some(Ok(()))) {
            self.staging.rewind();
            accesses().for_each(|(buffer, is_written)| buffer.note(None, is_written));
            return enqueued;
        }
        held.extend(accesses().map(|(buffer, _)| buffer.memory.clone() as Held));
        let noted = shared.pending.hold(&self.stream, held).and_then(|end| {
            accesses().for_each(|(buffer, is_written)| buffer.note(Some(&end), is_written));
            // The library that shares a buffer may change it next.
            others.iter().try_for_each(|other| other.follow(&end))
        });
        enqueued.and(waited.unwrap_or(Ok(()))).and(noted)
    }
}
