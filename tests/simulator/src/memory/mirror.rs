//! The host's side of pinned memory.
//!
//! The device works on a copy, which is an ordinary allocation. The host's writes reach that when work is
//! submitted, and the device's reach the host only when it has waited for them, so a read that comes too early
//! sees old bytes. Bytes that the host changes in between are a race.

use std::alloc::{Layout, alloc, dealloc};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::{Allocation, Footprint};
use crate::fault::{Kind, Result, fail, lock};

/// All ones is a NaN in every float type.
pub const FRESH_BYTE: u8 = 0xff;

pub struct Mirror {
    pub host: usize,
    layout: Layout,
    /// Whether the client has asked for the address by which a kernel can reach it.
    pub is_mapped: AtomicBool,
    /// What the host held when it was last looked at or written to.
    known: Mutex<Vec<u8>>,
}

impl Mirror {
    pub fn new(bytes: usize) -> Result<Self> {
        let too_much = || Kind::OutOfMemory.because(format!("cannot pin {bytes} bytes"));
        let layout = Layout::from_size_align(bytes.max(1), 256).map_err(|_| too_much())?;
        // SAFETY: the layout is not empty.
        let host = Some(unsafe { alloc(layout) }).filter(|host| !host.is_null()).ok_or_else(too_much)?;
        // SAFETY: the buffer has this size.
        unsafe { host.write_bytes(FRESH_BYTE, layout.size()) };
        let known = Mutex::new(vec![FRESH_BYTE; bytes]);
        Ok(Self { host: host.expose_provenance(), layout, is_mapped: false.into(), known })
    }

    /// Atomics, because the client's threads use the bytes when they like.
    fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the buffer has this size, and lives as long as `self`.
        unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.host), self.layout.size())
        }
    }

    fn check_holds(&self, offset: usize, expected: &[u8], user: &str) -> Result {
        let held = self.bytes()[offset..].iter().map(|byte| byte.load(Relaxed));
        if let Some(index) = held.zip(expected).position(|(held, &expected)| held != expected) {
            let address = self.host + offset + index;
            fail!(Race, "race: pinned memory at {address:#x} changed before the host had waited for {user}");
        }
        Ok(())
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { dealloc(std::ptr::with_exposed_provenance_mut(self.host), self.layout) };
    }
}

impl Allocation {
    /// Shows the device what the host has written. The other bytes may hold writes that have yet to land.
    pub(super) fn take_host_writes(&self, address: u64, length: usize) -> Result {
        let Some(mirror) = &self.mirror else { return Ok(()) };
        let (start, mut known) = (self.offset(address, length)?, lock(&mirror.known));
        let known = &mut known[start..start + length];
        let held: Vec<_> =
            mirror.bytes()[start..start + length].iter().map(|byte| byte.load(Relaxed)).collect();
        let mut at = 0;
        while let Some(same) = (at..length).position(|index| held[index] != known[index]) {
            let first = at + same;
            at = (first..length).find(|&index| held[index] == known[index]).unwrap_or(length);
            self.write(address + first as u64, &held[first..at])?;
        }
        known.copy_from_slice(&held);
        Ok(())
    }
}

/// Pinned bytes that pending work has used, as it left them.
pub struct Exchange {
    allocation: Arc<Allocation>,
    offset: usize,
    bytes: Vec<u8>,
    to_host: bool,
}

impl Exchange {
    /// The writes come first, since work may have read what it wrote.
    pub(super) fn all_in(allocation: &Arc<Allocation>, footprint: &Footprint) -> Vec<Self> {
        let writes = footprint.writes.iter().map(|range| (range, true));
        let ranges = writes.chain(footprint.reads.iter().map(|range| (range, false)));
        let exchange = |(range, to_host): (Range<u64>, bool)| {
            let length = (range.end - range.start) as usize;
            let (offset, mut bytes) = (allocation.offset(range.start, length).ok()?, vec![0; length]);
            allocation.read(range.start, &mut bytes).ok()?;
            Some(Self { allocation: allocation.clone(), offset, bytes, to_host })
        };
        ranges.filter_map(exchange).collect()
    }

    /// Gives the host what the work wrote, and fails if the host did not leave the bytes alone.
    pub fn complete(&self, user: &str) -> Result {
        let Some(mirror) = &self.allocation.mirror else { return Ok(()) };
        if !self.to_host {
            return mirror.check_holds(self.offset, &self.bytes, user);
        }
        let known = &mut lock(&mirror.known)[self.offset..][..self.bytes.len()];
        let untouched = mirror.check_holds(self.offset, known, user);
        known.copy_from_slice(&self.bytes);
        mirror.bytes()[self.offset..].iter().zip(&self.bytes).for_each(|(to, &from)| to.store(from, Relaxed));
        untouched
    }
}
