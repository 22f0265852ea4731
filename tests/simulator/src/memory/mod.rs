//! Global memory. Every access is checked for bounds and lifetime, and every read for unwritten bytes.
//!
//! An address carries its allocation's number, which is never reused, so a stray or stale pointer cannot
//! land in a neighbour. Words are atomics because streams on several threads share the memory.

mod footprint;
mod mirror;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::sync::{Arc, Mutex};

pub use self::footprint::{ByteSet, Footprint};
pub use self::mirror::{Exchange, Mirror};
use crate::fault::{Fault, Kind, Result, ensure, fail, lock};
use crate::settings;

const NUMBER_SHIFT: u32 = 38;
/// Keeps device addresses above every host address.
const FIRST_NUMBER: u64 = 1 << 10;
/// Gives the 256-byte alignment that CUDA promises and no more, and puts a carry into the high half of the
/// address inside nearly every allocation.
const START: u64 = (1 << 32) - 256;
const LARGEST: u64 = 1 << (NUMBER_SHIFT - 1);

struct Heap {
    live: BTreeMap<u64, Arc<Allocation>>,
    next: u64,
    used: u64,
}

static HEAP: Mutex<Heap> = Mutex::new(Heap { live: BTreeMap::new(), next: FIRST_NUMBER, used: 0 });

pub(crate) struct Allocation {
    pub base: u64,
    pub size: u64,
    words: Box<[AtomicU32]>,
    /// For each word, one bit for each byte that has been written.
    written: Box<[AtomicU8]>,
    /// For the device's view of pinned memory.
    pub mirror: Option<Mirror>,
}

/// Untouched pages cost nothing, so a large arena is as cheap as the part of it that is used.
fn zeroed<T: bytemuck::Zeroable>(length: usize) -> Result<Box<[T]>> {
    bytemuck::try_zeroed_slice_box(length)
        .map_err(|()| Kind::OutOfMemory.because("the host is out of memory"))
}

impl Heap {
    fn insert(&mut self, size: u64, mirror: Option<Mirror>) -> Result<Arc<Allocation>> {
        let (base, words) = ((self.next << NUMBER_SHIFT) + START, size.div_ceil(4) as usize);
        let allocation =
            Arc::new(Allocation { base, size, words: zeroed(words)?, written: zeroed(words)?, mirror });
        self.live.insert(self.next, allocation.clone());
        self.next += 1;
        self.used += allocation.device_bytes();
        Ok(allocation)
    }
}

pub(crate) fn allocate(size: u64) -> Result<u64> {
    let capacity = settings::memory_bytes()?;
    let mut heap = lock(&HEAP);
    let free = capacity.saturating_sub(heap.used).min(LARGEST);
    ensure!(size <= free, OutOfMemory, "{size} bytes asked for, {free} free");
    Ok(heap.insert(size, None)?.base)
}

pub(crate) fn allocate_pinned(size: u64, mirror: Mirror) -> Result<Arc<Allocation>> {
    let allocation = lock(&HEAP).insert(size, Some(mirror))?;
    allocation.words.iter().for_each(|word| word.store(u32::from_le_bytes([mirror::FRESH_BYTE; 4]), Relaxed));
    allocation.written.iter().for_each(|written| written.store(15, Relaxed));
    Ok(allocation)
}

/// Gives the addresses that the allocation had.
pub(crate) fn free(address: u64) -> Result<Range<u64>> {
    let mut heap = lock(&HEAP);
    let number = address >> NUMBER_SHIFT;
    let Some(allocation) = heap.live.get(&number).filter(|found| found.base == address).cloned() else {
        fail!(InvalidValue, "{address:#x} is not the start of a live allocation")
    };
    heap.live.remove(&number);
    heap.used -= allocation.device_bytes();
    Ok(address..address + allocation.size)
}

pub(crate) fn is_on_device(address: u64) -> bool {
    address >> NUMBER_SHIFT >= FIRST_NUMBER
}

pub(crate) fn used_bytes() -> u64 {
    lock(&HEAP).used
}

pub(crate) fn find(address: u64) -> Result<Arc<Allocation>> {
    let heap = lock(&HEAP);
    let number = address >> NUMBER_SHIFT;
    match heap.live.get(&number) {
        Some(allocation) => Ok(allocation.clone()),
        None if (FIRST_NUMBER..heap.next).contains(&number) => {
            fail!(OutOfBounds, "global address {address:#x} is in an allocation that was freed")
        }
        None => fail!(OutOfBounds, "global address {address:#x} is out of bounds: it is in no allocation"),
    }
}

/// Splits a range of bytes into (word, first byte in the word, bytes).
fn pieces(offset: usize, length: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    let end = offset + length;
    let words = if length == 0 { 0..0 } else { offset / 4..end.div_ceil(4) };
    words.map(move |word| {
        let first = offset.max(word * 4);
        (word, first % 4, end.min(word * 4 + 4) - first)
    })
}

fn byte_bits(first: usize, count: usize) -> u8 {
    ((1 << count) - 1) << first
}

impl Allocation {
    fn device_bytes(&self) -> u64 {
        if self.mirror.is_some() { 0 } else { self.size }
    }

    #[inline]
    pub fn offset(&self, address: u64, length: usize) -> Result<usize> {
        let offset = address.wrapping_sub(self.base);
        if offset <= self.size && length as u64 <= self.size - offset {
            Ok(offset as usize)
        } else {
            Err(Kind::OutOfBounds
                .because(format!("access of {length} bytes is out of bounds at {}", self.describe(address))))
        }
    }

    #[cold]
    fn describe(&self, address: u64) -> String {
        let offset = address.wrapping_sub(self.base) as i64;
        format!("global address {address:#x} (offset {offset} in an allocation of {} bytes)", self.size)
    }

    #[cold]
    fn unwritten(&self, word: usize, wanted: u8) -> Fault {
        let byte = (wanted & !self.written[word].load(Relaxed)).trailing_zeros() as usize;
        let place = self.describe(self.base + (word * 4 + byte) as u64);
        Kind::Unwritten.because(format!("read of unwritten memory at {place}"))
    }

    /// Reads whole words from an address that is a multiple of 4.
    #[inline]
    pub fn read_words(&self, address: u64, into: &mut [u32]) -> Result {
        let first = self.offset(address, into.len() * 4)? / 4;
        let range = first..first + into.len();
        let sources = self.words[range.clone()].iter().zip(&self.written[range]);
        for (index, (value, (word, written))) in into.iter_mut().zip(sources).enumerate() {
            if written.load(Relaxed) != 15 {
                return Err(self.unwritten(first + index, 15));
            }
            *value = word.load(Relaxed);
        }
        Ok(())
    }

    /// Writes whole words to an address that is a multiple of 4.
    #[inline]
    pub fn write_words(&self, address: u64, values: &[u32]) -> Result {
        let first = self.offset(address, values.len() * 4)? / 4;
        for ((word, written), &value) in self.words[first..].iter().zip(&self.written[first..]).zip(values) {
            word.store(value, Relaxed);
            written.store(15, Relaxed);
        }
        Ok(())
    }

    pub fn read(&self, address: u64, mut into: &mut [u8]) -> Result {
        for (word, first, count) in pieces(self.offset(address, into.len())?, into.len()) {
            let wanted = byte_bits(first, count);
            if self.written[word].load(Relaxed) & wanted != wanted {
                return Err(self.unwritten(word, wanted));
            }
            let bytes = self.words[word].load(Relaxed).to_le_bytes();
            match count {
                4 => into[..4].copy_from_slice(&bytes),
                _ => into[..count].copy_from_slice(&bytes[first..first + count]),
            }
            into = &mut into[count..];
        }
        Ok(())
    }

    pub fn write(&self, address: u64, mut bytes: &[u8]) -> Result {
        for (word, first, count) in pieces(self.offset(address, bytes.len())?, bytes.len()) {
            if let (4, Some(whole)) = (count, bytes.first_chunk()) {
                self.words[word].store(u32::from_le_bytes(*whole), Relaxed);
                self.written[word].store(15, Relaxed);
            } else {
                let mut value = [0; 4];
                value[first..first + count].copy_from_slice(&bytes[..count]);
                let kept = !(u32::MAX >> (32 - 8 * count) << (8 * first));
                self.words[word].update(Relaxed, Relaxed, |old| old & kept | u32::from_le_bytes(value));
                self.written[word].fetch_or(byte_bits(first, count), Relaxed);
            }
            bytes = &bytes[count..];
        }
        Ok(())
    }

    pub fn forget(&self, address: u64, length: usize) -> Result {
        let start = self.offset(address, length)?;
        let head = (start.wrapping_neg() % 4).min(length);
        let (first_word, words) = ((start + head) / 4, (length - head) / 4);
        for (word, first, count) in
            pieces(start, head).chain(pieces(start + head + 4 * words, (length - head) % 4))
        {
            self.written[word].fetch_and(!byte_bits(first, count), Relaxed);
        }
        // Looking first leaves the untouched pages of a sparse arena unmapped.
        for written in self.written[first_word..][..words].iter().filter(|written| written.load(Relaxed) != 0)
        {
            written.store(0, Relaxed);
        }
        Ok(())
    }
}

/// Checked access to global memory for one launch or one piece of host work. It remembers the allocations
/// that it has met, so it must not outlive that work.
#[derive(Default)]
pub struct Memory {
    met: Vec<Arc<Allocation>>,
    pub reads: ByteSet,
    pub writes: ByteSet,
}

impl Memory {
    #[inline]
    pub(crate) fn allocation(&mut self, address: u64) -> Result<&Allocation> {
        let known = self.met.iter().position(|met| (met.base ^ address) >> NUMBER_SHIFT == 0);
        if known.is_none() {
            self.meet(address)?;
        }
        Ok(&self.met[known.unwrap_or(self.met.len() - 1)])
    }

    /// A kernel may read any part of mapped memory.
    #[cold]
    fn meet(&mut self, address: u64) -> Result {
        let allocation = find(address)?;
        if allocation.mirror.as_ref().is_some_and(|mirror| mirror.is_mapped.load(Relaxed)) {
            allocation.take_host_writes(allocation.base, allocation.size as usize)?;
        }
        self.met.push(allocation);
        Ok(())
    }

    /// Fails unless the whole range lies in one live allocation.
    pub fn check(&mut self, address: u64, length: usize) -> Result {
        self.allocation(address)?.offset(address, length).map(drop)
    }

    pub fn read(&mut self, address: u64, into: &mut [u8]) -> Result {
        let allocation = self.allocation(address)?;
        allocation.take_host_writes(address, into.len())?;
        allocation.read(address, into).map(|()| self.reads.insert(address, into.len()))
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result {
        let allocation = self.allocation(address)?;
        allocation.take_host_writes(address, bytes.len())?;
        allocation.write(address, bytes).map(|()| self.writes.insert(address, bytes.len()))
    }

    /// Uses these bytes as scratch, so that a read of them is a fault until they are written again.
    pub fn mark_unwritten(&mut self, address: u64, length: usize) -> Result {
        self.allocation(address)?.forget(address, length).map(|()| self.writes.insert(address, length))
    }

    /// What the work touched, and the pinned part of that.
    pub fn finish(self, name: String) -> (Footprint, Vec<Exchange>) {
        let footprint =
            Footprint { name, reads: self.reads.into_ranges(), writes: self.writes.into_ranges() };
        let pinned = self.met.iter().filter(|allocation| allocation.mirror.is_some());
        let exchanges = pinned.flat_map(|allocation| Exchange::all_in(allocation, &footprint)).collect();
        (footprint, exchanges)
    }
}
