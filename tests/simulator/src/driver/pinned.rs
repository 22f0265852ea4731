//! Allocating pinned host memory. [`Mirror`] says when each side sees the other's writes.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::{Out, call_in_context, capture, memory::free, put};
use crate::counters::{Counter, count};
use crate::fault::{Result, Status, ensure, fail, lock};
use crate::memory::{self, Allocation, Mirror};

/// By their addresses on the host.
static BUFFERS: Mutex<BTreeMap<usize, Arc<Allocation>>> = Mutex::new(BTreeMap::new());

pub fn device_address(host: usize) -> Option<u64> {
    let buffers = lock(&BUFFERS);
    let (start, allocation) = buffers.range(..=host).next_back()?;
    let offset = (host - start) as u64;
    (offset < allocation.size).then_some(allocation.base + offset)
}

fn allocate(pointer: Out<'_, usize>, bytes: usize) -> Result {
    capture::check_unsafe_call()?;
    ensure!(pointer.is_some(), InvalidValue, "the pointer for the result is null");
    let mirror = Mirror::new(bytes)?;
    let (host, allocation) = (mirror.host, memory::allocate_pinned(bytes as u64, mirror)?);
    lock(&BUFFERS).insert(host, allocation);
    count(Counter::Allocations);
    count(Counter::HandlesCreated);
    put(pointer, host)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(pointer: Out<'_, usize>, bytes: usize, _flags: u32) -> Status {
    call_in_context("cuMemHostAlloc", || allocate(pointer, bytes))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(pointer: Out<'_, usize>, bytes: usize) -> Status {
    call_in_context("cuMemAllocHost_v2", || allocate(pointer, bytes))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(pointer: Out<'_, u64>, host: usize, flags: u32) -> Status {
    call_in_context("cuMemHostGetDevicePointer_v2", || {
        ensure!(flags == 0, InvalidValue, "flags must be 0");
        let Some(address) = device_address(host) else { fail!(InvalidValue, "{host:#x} is not pinned") };
        memory::find(address)?.mirror.iter().for_each(|mirror| mirror.is_mapped.store(true, Relaxed));
        put(pointer, address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(host: usize) -> Status {
    call_in_context("cuMemFreeHost", || {
        capture::check_unsafe_call()?;
        let Some(allocation) = lock(&BUFFERS).remove(&host) else {
            fail!(InvalidValue, "{host:#x} is not the start of a live pinned buffer")
        };
        free(allocation.base)
    })
}
