//! Pinned host memory, whose copies really are asynchronous.
//!
//! A copy to it lands only when the host waits for the stream, and the source of a copy from it must not
//! change before then.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use super::handles::Handle;
use super::{Out, call_in_context, put, stream};
use crate::counters::{Counter, count};
use crate::fault::{Kind, Result, Status, ensure, fail, lock};
use crate::memory::Memory;

struct Transfer {
    stream: Handle,
    thread: ThreadId,
    position: u64,
    host: usize,
    bytes: Vec<u8>,
    to_host: bool,
}

struct Pinned {
    buffers: BTreeMap<usize, Layout>,
    transfers: Vec<Transfer>,
    started: u64,
}

static PINNED: Mutex<Pinned> =
    Mutex::new(Pinned { buffers: BTreeMap::new(), transfers: Vec::new(), started: 0 });

impl Pinned {
    /// The bytes from `host` to the end of its buffer.
    fn room(&self, host: usize) -> Option<usize> {
        let (start, layout) = self.buffers.range(..=host).next_back()?;
        (start + layout.size()).checked_sub(host).filter(|&room| room > 0)
    }

    fn bytes(&mut self, host: usize, length: usize) -> Result<&mut [u8]> {
        let inside = self.room(host).is_some_and(|room| length <= room);
        ensure!(
            inside,
            OutOfBounds,
            "{length} bytes at {host:#x} are out of bounds of any live pinned buffer"
        );
        // SAFETY: the range lies in a live buffer, which cannot be freed while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(host), length) })
    }

    fn settle(&mut self, due: impl Fn(&Transfer) -> bool) -> Result {
        let transfers: Vec<_> = self.transfers.extract_if(.., |transfer| due(transfer)).collect();
        for Transfer { host, bytes, to_host, .. } in transfers {
            let buffer = self.bytes(host, bytes.len())?;
            if to_host {
                buffer.copy_from_slice(&bytes);
            }
            ensure!(
                *buffer == *bytes,
                Race,
                "race: pinned memory at {host:#x} changed before its copy was waited for"
            );
        }
        Ok(())
    }

    fn start(&mut self, stream: Handle, host: usize, bytes: Vec<u8>, to_host: bool) {
        self.transfers.push(Transfer {
            stream,
            thread: thread::current().id(),
            position: self.started,
            host,
            bytes,
            to_host,
        });
        self.started += 1;
    }
}

pub fn contains(host: usize) -> bool {
    lock(&PINNED).room(host).is_some()
}

/// A position after every copy that has been started.
pub fn now() -> u64 {
    lock(&PINNED).started
}

/// Completes a stream's copies from before a position.
pub fn settle(stream: Handle, position: u64) -> Result {
    lock(&PINNED).settle(|transfer| transfer.stream == stream && transfer.position < position)
}

/// Completes the copies that this thread started, so that no thread is told of another's fault.
pub fn settle_thread() -> Result {
    lock(&PINNED).settle(|transfer| transfer.thread == thread::current().id())
}

pub fn start_upload(stream: Handle, device: u64, host: usize, length: usize) -> Result {
    let mut pinned = lock(&PINNED);
    // What the stream has downloaded here comes first.
    let overlaps = |other: &Transfer| other.host < host + length && host < other.host + other.bytes.len();
    pinned.settle(|other| other.stream == stream && other.to_host && overlaps(other))?;
    let bytes = pinned.bytes(host, length)?.to_vec();
    Memory::default().write(device, &bytes)?;
    pinned.start(stream, host, bytes, false);
    Ok(())
}

pub fn start_download(stream: Handle, host: usize, device: u64, length: usize) -> Result {
    let mut pinned = lock(&PINNED);
    let mut bytes = vec![0; pinned.bytes(host, length)?.len()];
    Memory::default().read(device, &mut bytes)?;
    pinned.start(stream, host, bytes, true);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(pointer: Out<'_, *mut u8>, bytes: usize, _flags: u32) -> Status {
    call_in_context("cuMemHostAlloc", || {
        stream::forbid_during_capture()?;
        ensure!(pointer.is_some(), InvalidValue, "the pointer for the result is null");
        let too_much = || Kind::OutOfMemory.because(format!("cannot pin {bytes} bytes"));
        let layout = Layout::from_size_align(bytes.max(1), 256).map_err(|_| too_much())?;
        // SAFETY: the layout is not empty.
        let buffer =
            Some(unsafe { alloc(layout) }).filter(|buffer| !buffer.is_null()).ok_or_else(too_much)?;
        // SAFETY: the buffer has this size. All ones is a NaN in every float type.
        unsafe { buffer.write_bytes(0xff, layout.size()) };
        lock(&PINNED).buffers.insert(buffer.expose_provenance(), layout);
        count(Counter::Allocations);
        count(Counter::HandlesCreated);
        put(pointer, buffer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(pointer: Out<'_, *mut u8>, bytes: usize) -> Status {
    cuMemHostAlloc(pointer, bytes, 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemFreeHost(buffer: *mut u8) -> Status {
    call_in_context("cuMemFreeHost", || {
        stream::forbid_during_capture()?;
        let mut pinned = lock(&PINNED);
        let Some(layout) = pinned.buffers.remove(&buffer.addr()) else {
            fail!(InvalidValue, "{buffer:?} is not the start of a live pinned buffer")
        };
        pinned.transfers.retain(|transfer| transfer.host.wrapping_sub(buffer.addr()) >= layout.size());
        // SAFETY: it was allocated with this layout, and has just left the table of live buffers.
        unsafe { dealloc(buffer, layout) };
        count(Counter::HandlesDestroyed);
        Ok(())
    })
}
