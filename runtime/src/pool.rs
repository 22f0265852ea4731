//! Memory for outputs, reused once the caller drops them.
//!
//! Fresh host memory costs a page fault for each page, and fresh device memory a wait in the driver. A CUDA
//! graph also needs no update where its buffers' addresses repeat.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use crate::memory::{CACHE_LINE, DeviceBuffer, HostBuffer, Input, Memory, Output};
use crate::{Result, lock};

/// Bounds the search for a buffer.
const MOST_IDLE: usize = 1024;
const MOST_INPUT_BYTES: usize = 64 << 20;
/// This much may always be kept, so that lengths which come round again find their buffers.
const SPARE_BYTES: usize = 16 << 20;

pub struct Pool<M>(Arc<Mutex<Idle<M>>>);

struct Idle<M> {
    /// Oldest first.
    buffers: VecDeque<M>,
    bytes: usize,
    /// The bytes of the last two runs' outputs. No more than their sum, or [`SPARE_BYTES`], is kept idle.
    recent: [usize; 2],
}

/// A buffer that goes back to its pool when dropped. It may be longer than was asked for.
pub struct Lease<M: Memory> {
    /// `None` only while it is dropped.
    memory: Option<M>,
    len: usize,
    pool: Weak<Mutex<Idle<M>>>,
    has_left_pool: AtomicBool,
}

impl<M> Default for Pool<M> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Idle { buffers: VecDeque::new(), bytes: 0, recent: [0; 2] })))
    }
}

impl<M: Memory> Pool<M> {
    /// Notes a run whose outputs take these many bytes each.
    pub fn expect(&self, outputs: impl Iterator<Item = usize>) {
        let recent = &mut lock(&self.0).recent;
        *recent = [recent[1], outputs.map(capacity_for).fold(0, usize::saturating_add)];
    }

    /// Adds a buffer to the latest run's, as for an input that is put on the device for the next. Weights come that way
    /// too, and must not stay once they are dropped, so this has a limit.
    pub fn expect_more(&self, len: usize) {
        let latest = &mut lock(&self.0).recent[1];
        *latest = latest.saturating_add(capacity_for(len)).min(MOST_INPUT_BYTES).max(*latest);
    }

    pub fn lease(&self, len: usize, allocate: impl FnOnce(usize) -> Result<M>) -> Result<Lease<M>> {
        let capacity = capacity_for(len);
        let reused = lock(&self.0).take(capacity);
        let memory = reused.map_or_else(|| allocate(capacity), Ok)?;
        Ok(Lease { memory: Some(memory), len, pool: Arc::downgrade(&self.0), has_left_pool: false.into() })
    }
}

/// Four sizes to each doubling, so that a tensor which grows a little at each run seldom needs a new buffer.
fn capacity_for(len: usize) -> usize {
    let step = (1 << len.max(1).ilog2() >> 2).max(CACHE_LINE);
    len.max(1).checked_next_multiple_of(step).unwrap_or(len)
}

impl<M: Memory> Idle<M> {
    /// The lowest address, so that the choice does not depend on the order in which buffers came back.
    fn take(&mut self, capacity: usize) -> Option<M> {
        let fitting = self.buffers.iter().enumerate().filter(|(_, memory)| memory.capacity() == capacity);
        let (position, _) = fitting.min_by_key(|(_, memory)| memory.address())?;
        self.bytes -= capacity;
        self.buffers.remove(position)
    }

    fn put(&mut self, memory: M) {
        self.bytes += memory.capacity();
        self.buffers.push_back(memory);
        let most = self.recent[0].saturating_add(self.recent[1]).max(SPARE_BYTES);
        while (self.bytes > most || self.buffers.len() > MOST_IDLE)
            && let Some(oldest) = self.buffers.pop_front()
        {
            self.bytes -= oldest.capacity();
        }
    }
}

impl<M: Memory> Lease<M> {
    pub fn unpooled(memory: M) -> Self {
        Self { len: memory.capacity(), memory: Some(memory), pool: Weak::new(), has_left_pool: true.into() }
    }

    /// Has the buffer freed when it is dropped.
    pub fn leave_pool(&self) {
        self.has_left_pool.store(true, Ordering::Relaxed);
    }
}

impl<M: Memory> Drop for Lease<M> {
    fn drop(&mut self) {
        let pool = self.pool.upgrade().filter(|_| !*self.has_left_pool.get_mut());
        if let Some((pool, memory)) = pool.zip(self.memory.take()) {
            lock(&pool).put(memory);
        }
    }
}

impl<M: Memory> Deref for Lease<M> {
    type Target = M;
    fn deref(&self) -> &M {
        self.memory.as_ref().expect("a lease holds its memory until it is dropped")
    }
}

impl<M: Memory> DerefMut for Lease<M> {
    fn deref_mut(&mut self) -> &mut M {
        self.memory.as_mut().expect("a lease holds its memory until it is dropped")
    }
}

impl Lease<Box<dyn DeviceBuffer>> {
    pub fn as_input(&self) -> Input<'_> {
        Input::Device(self.deref().as_ref())
    }

    pub fn as_output(&mut self) -> Output<'_> {
        Output::Device(self.deref_mut().as_mut())
    }
}

impl AsRef<[u8]> for Lease<HostBuffer> {
    fn as_ref(&self) -> &[u8] {
        &self.deref().as_ref()[..self.len]
    }
}

impl AsMut<[u8]> for Lease<HostBuffer> {
    fn as_mut(&mut self) -> &mut [u8] {
        let len = self.len;
        &mut self.deref_mut().as_mut()[..len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_buffer_serves_a_slightly_longer_tensor() {
        let pool = Pool::default();
        pool.expect([5000].into_iter());
        drop(pool.lease(5000, HostBuffer::new).unwrap());
        let again = pool.lease(5100, |_| panic!("the idle buffer fits")).unwrap();
        assert_eq!((again.as_ref().len(), again.as_ref().as_ptr().addr() % CACHE_LINE), (5100, 0));
    }

    #[test]
    fn idle_memory_is_bounded_by_two_runs() {
        let pool = Pool::default();
        (0..5).for_each(|_| pool.expect([SPARE_BYTES].into_iter()));
        drop((0..5).map(|_| pool.lease(SPARE_BYTES, HostBuffer::new).unwrap()).collect::<Vec<_>>());
        assert_eq!(lock(&pool.0).bytes, 2 * SPARE_BYTES);
    }

    #[test]
    fn lengths_that_come_round_again_allocate_nothing() {
        let (pool, mut allocated) = (Pool::default(), Vec::new());
        for len in [5000, 9000, 1000, 20_000, 3000].repeat(3) {
            pool.expect([len].into_iter());
            drop(pool.lease(len, |bytes| HostBuffer::new(bytes).inspect(|_| allocated.push(len))).unwrap());
        }
        assert_eq!(allocated, [5000, 9000, 1000, 20_000, 3000]);
    }
}
