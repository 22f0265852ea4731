//! Allocating, copying and filling device memory.

use std::sync::Arc;

use super::device::CONTEXT;
use super::handles::Handle;
use super::{Out, call_in_context, pinned, put, stream};
use crate::counters::{Counter, count};
use crate::fault::{Result, Status, ensure, fail};
use crate::memory::{self, Memory};
use crate::settings;

/// Long copies and fills go through a buffer of this size.
const CHUNK: usize = 1 << 16;

fn allocate(pointer: Out<'_, u64>, bytes: u64) -> Result {
    ensure!(pointer.is_some(), InvalidValue, "the pointer for the result is null");
    let address = memory::allocate(bytes)?;
    count(Counter::Allocations);
    count(Counter::HandlesCreated);
    put(pointer, address)
}

fn free(address: u64) -> Result {
    if address == 0 { Ok(()) } else { memory::free(address).map(|()| count(Counter::HandlesDestroyed)) }
}

/// A call without a stream: it uses the default one, and waits for it.
fn blocking(work: impl FnOnce(Handle) -> Result) -> Result {
    stream::forbid_during_capture()?;
    work(0)?;
    pinned::settle_thread()
}

/// # Safety
/// `host` must point to `length` readable bytes.
unsafe fn upload(device: u64, host: *const u8, length: usize, stream: Handle) -> Result {
    let address = host.addr();
    if length > 0 && pinned::contains(address) {
        return stream::submit(
            stream,
            Arc::new(move |stream| pinned::start_upload(stream, device, address, length)),
        );
    }
    stream::forbid_if_capturing(stream, "a copy from pageable memory")?;
    if length == 0 {
        return Ok(());
    }
    ensure!(!host.is_null(), InvalidValue, "the source is null");
    Memory::default().check(device, length)?;
    // SAFETY: the caller's promise.
    Memory::default().write(device, unsafe { std::slice::from_raw_parts(host, length) })
}

/// # Safety
/// `host` must point to `length` writable bytes.
unsafe fn download(host: *mut u8, device: u64, length: usize, stream: Handle) -> Result {
    let address = host.addr();
    if length > 0 && pinned::contains(address) {
        return stream::submit(
            stream,
            Arc::new(move |stream| pinned::start_download(stream, address, device, length)),
        );
    }
    stream::forbid_if_capturing(stream, "a copy to pageable memory")?;
    if length == 0 {
        return Ok(());
    }
    ensure!(!host.is_null(), InvalidValue, "the destination is null");
    Memory::default().check(device, length)?;
    // SAFETY: the caller's promise. The bytes may be uninitialised until they are zeroed.
    let bytes = unsafe {
        host.write_bytes(0, length);
        std::slice::from_raw_parts_mut(host, length)
    };
    Memory::default().read(device, bytes)
}

fn copy(to: u64, from: u64, length: usize, stream: Handle) -> Result {
    ensure!(to.abs_diff(from) >= length as u64, InvalidValue, "the source and the destination overlap");
    stream::enqueue(stream, move |memory| {
        let mut buffer = vec![0; CHUNK.min(length)];
        (0..length).step_by(CHUNK).try_for_each(|done| {
            let buffer = &mut buffer[..CHUNK.min(length - done)];
            memory.read(from + done as u64, buffer)?;
            memory.write(to + done as u64, buffer)
        })
    })
}

fn fill<const N: usize>(to: u64, pattern: [u8; N], count: usize, stream: Handle) -> Result {
    ensure!(
        to.is_multiple_of(N as u64),
        InvalidValue,
        "address {to:#x} is misaligned: not a multiple of {N}"
    );
    let length = count.saturating_mul(N);
    stream::enqueue(stream, move |memory| {
        let buffer = pattern.repeat(count.min(CHUNK / N));
        let mut starts = (0..length).step_by(CHUNK);
        starts.try_for_each(|done| memory.write(to + done as u64, &buffer[..CHUNK.min(length - done)]))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(pointer: Out<'_, u64>, bytes: u64) -> Status {
    call_in_context("cuMemAlloc_v2", || {
        stream::forbid_during_capture()?;
        ensure!(bytes > 0, InvalidValue, "cannot allocate 0 bytes");
        allocate(pointer, bytes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(pointer: Out<'_, u64>, bytes: u64, stream: Handle) -> Status {
    call_in_context("cuMemAllocAsync", || {
        stream::forbid_if_capturing(stream, "allocating")?;
        if bytes == 0 { put(pointer, 0) } else { allocate(pointer, bytes) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    call_in_context("cuMemFree_v2", || stream::forbid_during_capture().and_then(|()| free(address)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    call_in_context("cuMemFreeAsync", || {
        stream::forbid_if_capturing(stream, "freeing").and_then(|()| free(address))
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
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) -> Status {
    // SAFETY: the caller passes a buffer of this size.
    call_in_context("cuMemcpyHtoD_v2", || blocking(|stream| unsafe { upload(to, from, bytes, stream) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle) -> Status {
    // SAFETY: the caller passes a buffer of this size.
    call_in_context("cuMemcpyHtoDAsync_v2", || unsafe { upload(to, from, bytes, stream) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) -> Status {
    // SAFETY: the caller passes a buffer of this size.
    call_in_context("cuMemcpyDtoH_v2", || blocking(|stream| unsafe { download(to, from, bytes, stream) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Status {
    // SAFETY: the caller passes a buffer of this size.
    call_in_context("cuMemcpyDtoHAsync_v2", || unsafe { download(to, from, bytes, stream) })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(to: u64, from: u64, bytes: usize) -> Status {
    call_in_context("cuMemcpyDtoD_v2", || blocking(|stream| copy(to, from, bytes, stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) -> Status {
    call_in_context("cuMemcpyDtoDAsync_v2", || copy(to, from, bytes, stream))
}

macro_rules! memsets {
    ($($blocking:ident, $ordered:ident: $ty:ty;)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $blocking(to: u64, value: $ty, count: usize) -> Status {
            let work = |stream| fill(to, value.to_le_bytes(), count, stream);
            call_in_context(stringify!($blocking), || blocking(work))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $ordered(to: u64, value: $ty, count: usize, stream: Handle) -> Status {
            call_in_context(stringify!($ordered), || fill(to, value.to_le_bytes(), count, stream))
        }
    )+};
}

memsets! {
    cuMemsetD8_v2, cuMemsetD8Async: u8;
    cuMemsetD16_v2, cuMemsetD16Async: u16;
    cuMemsetD32_v2, cuMemsetD32Async: u32;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(result: *mut u8, attribute: u32, address: u64) -> Status {
    call_in_context("cuPointerGetAttribute", || {
        let device = memory::find(address).ok().filter(|found| found.offset(address, 1).is_ok());
        let known = device.is_some() || pinned::contains(address as usize);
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
