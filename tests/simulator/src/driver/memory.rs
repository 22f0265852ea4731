//! Allocating device memory.

use super::device::CONTEXT;
use super::handles::Handle;
use super::stream::Stream;
use super::work::Work;
use super::{Out, call_in_context, capture, pending, pinned, put};
use crate::counters::{Counter, count};
use crate::fault::{Result, Status, ensure, fail};
use crate::{memory, settings};

fn allocate(pointer: Out<'_, u64>, bytes: u64) -> Result<u64> {
    ensure!(pointer.is_some(), InvalidValue, "the pointer for the result is null");
    let address = memory::allocate(bytes)?;
    count(Counter::Allocations);
    count(Counter::HandlesCreated);
    put(pointer, address).map(|()| address)
}

/// The manual says that the driver *may* wait for the device. So this counts as a wait, but orders nothing.
pub fn free(address: u64) -> Result {
    let range = memory::free(address)?;
    count(Counter::HandlesDestroyed);
    count(Counter::HostWaits);
    pending::check_memory_idle(&range)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(pointer: Out<'_, u64>, bytes: u64) -> Status {
    call_in_context("cuMemAlloc_v2", || {
        capture::check_unsafe_call()?;
        ensure!(bytes > 0, InvalidValue, "cannot allocate 0 bytes");
        allocate(pointer, bytes).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(pointer: Out<'_, u64>, bytes: u64, stream: Handle) -> Status {
    call_in_context("cuMemAllocAsync", || {
        let stream = Stream::outside_capture(stream, "allocating")?;
        match bytes {
            0 => put(pointer, 0),
            _ => stream.submit(Work::Claim(allocate(pointer, bytes)?, bytes as usize), false),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    call_in_context("cuMemFree_v2", || {
        capture::check_unsafe_call()?;
        if address == 0 { Ok(()) } else { free(address) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    call_in_context("cuMemFreeAsync", || {
        let stream = Stream::outside_capture(stream, "freeing")?;
        if address == 0 {
            return Ok(());
        }
        let range = memory::free(address)?;
        count(Counter::HandlesDestroyed);
        stream.submit(Work::Claim(address, (range.end - address) as usize), false)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<'_, u64>, total: Out<'_, u64>) -> Status {
    call_in_context("cuMemGetInfo_v2", || {
        let capacity = settings::memory_bytes()?;
        put(free, capacity.saturating_sub(memory::used_bytes()))?;
        put(total, capacity)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(result: *mut u8, attribute: u32, address: u64) -> Status {
    call_in_context("cuPointerGetAttribute", || {
        let device = memory::find(address).ok().filter(|found| found.offset(address, 1).is_ok());
        let known = device.is_some() || pinned::device_address(address as usize).is_some();
        ensure!(known && !result.is_null(), InvalidValue, "{address:#x} is neither device nor pinned memory");
        let (value, size) = match (attribute, device) {
            (1, _) => (CONTEXT as u64, 8),
            (2, device) => (1 + u64::from(device.is_some()), 4), // Host or device.
            (3, Some(_)) | (4, None) => (address, 8),            // As a device or a host pointer.
            (8 | 9, _) => (0, 4),                                // Managed, and the device's number.
            (11, Some(allocation)) => (allocation.base, 8),
            (12, Some(allocation)) => (allocation.size, 8),
            _ => fail!(InvalidValue, "pointer attribute {attribute} is not simulated for {address:#x}"),
        };
        // SAFETY: the caller passes room for the attribute's type, which has this size.
        unsafe { result.copy_from_nonoverlapping(value.to_le_bytes().as_ptr(), size) };
        Ok(())
    })
}
