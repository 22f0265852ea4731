//! Finds races in global memory, among the threads of one launch.
//!
//! Blocks are ordered with each other only by a [handover](super::handover), and the threads of one block by its
//! [clocks](super::clocks). The shadow lasts for one launch, and covers only the pages that it touches.

use std::fmt;

use rustc_hash::FxHashMap;

use super::Block;
use super::clocks::Clocks;
use super::handover::{Fence, Handover};
use super::shared::Thread;
use crate::fault::{Result, fail};

const PAGE_SHIFT: u32 = 10;
/// A page starts with a cell for every 16 bytes, and is cut finer when a narrower access reaches it.
const COARSEST_SHIFT: u32 = 4;
const LONGEST_FLAG: usize = 8;

#[derive(Clone, Copy)]
pub enum Access<'a> {
    Read,
    /// By `ld.global.nc`, which need not see even the thread's own writes.
    ReadOnly,
    /// By a bulk copy, of which the same is true.
    BulkRead,
    Write(&'a [u8]),
    /// Atomic, volatile and relaxed accesses do not race with each other. Such a read leaves no trace.
    StrongRead,
    StrongWrite,
}

impl Access<'_> {
    pub fn is_read(self) -> bool {
        !matches!(self, Self::Write(_) | Self::StrongWrite)
    }
}

/// Accesses that are not ordered with each other: by some threads of a block, up to an epoch.
#[derive(Clone, Copy, Default)]
struct Visitors {
    /// Counted from 1, so that 0 is nobody.
    block: u32,
    /// The latest other block among them, which stands for all the others.
    earlier_block: u32,
    epoch: u32,
    threads: [u16; 2],
}

impl Visitors {
    #[inline(always)]
    fn precede(self, next: Self, warp: usize, clocks: &Clocks, handover: &Handover) -> bool {
        let [first, last] = self.threads.map(|thread| usize::from(thread) / 32);
        let is_over = |known: &[u32; 32]| known[first..=last].iter().all(|&known| self.epoch < known);
        if self.block == 0 {
            return true;
        }
        let latest_precede = self.block == next.block
            && (self.threads == next.threads || is_over(&clocks.warps[warp].known.warps))
            || handover.has_acquired(self.block, is_over, warp, clocks);
        latest_precede
            && (self.earlier_block == 0 || handover.has_acquired(self.earlier_block, |_| true, warp, clocks))
    }

    fn with(self, next: Self) -> Self {
        if self.block != next.block {
            return Self { earlier_block: self.block, ..next };
        }
        let threads = [self.threads[0].min(next.threads[0]), self.threads[1].max(next.threads[1])];
        Self { epoch: self.epoch.max(next.epoch), threads, ..self }
    }
}

impl fmt::Display for Visitors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.block, self.threads) {
            _ if self.earlier_block != 0 => write!(f, "several blocks"),
            (block, [first, last]) if first == last => write!(f, "thread {first} of block {}", block - 1),
            (block, _) => write!(f, "several threads of block {}", block - 1),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Cell {
    readers: Visitors,
    writers: Visitors,
    /// Whether every one of the writes is strong.
    is_strong: bool,
}

struct Page {
    cell_shift: u32,
    cells: Vec<Cell>,
}

#[derive(Default)]
pub struct Shadow {
    pages: Vec<Page>,
    positions: FxHashMap<u64, usize>,
    /// The number and position of the page last used.
    latest: Option<(u64, usize)>,
}

impl Shadow {
    #[inline(always)]
    fn cells(&mut self, address: u64, size: usize) -> &mut [Cell] {
        let (number, offset) = (address >> PAGE_SHIFT, address as usize % (1 << PAGE_SHIFT));
        let position = match self.latest {
            Some((latest, position)) if latest == number => position,
            _ => *self.positions.entry(number).or_insert_with(|| {
                let cells = vec![Cell::default(); 1 << (PAGE_SHIFT - COARSEST_SHIFT)];
                self.pages.push(Page { cell_shift: COARSEST_SHIFT, cells });
                self.pages.len() - 1
            }),
        };
        self.latest = Some((number, position));
        let (page, needed) = (&mut self.pages[position], (offset | size).trailing_zeros());
        if needed < page.cell_shift {
            let pieces = 1 << (page.cell_shift - needed);
            page.cells = page.cells.iter().flat_map(|&cell| std::iter::repeat_n(cell, pieces)).collect();
            page.cell_shift = needed;
        }
        &mut page.cells[offset >> page.cell_shift..(offset + size) >> page.cell_shift]
    }
}

impl Block<'_> {
    /// Adds an access to the launch's footprint. Fails if it races with a launch ahead, or in strict mode with an
    /// earlier access of this one. Its bytes must lie within an aligned 16, and a write must not have been made yet.
    #[inline]
    pub fn watch(&mut self, thread: Thread, address: u64, size: usize, access: Access<'_>) -> Result {
        let touched = if access.is_read() { &mut self.global.reads } else { &mut self.global.writes };
        touched.insert(address, size);
        self.overlap.check(
            thread,
            address..address.saturating_add(size as u64),
            access,
            &self.shared.clocks,
        )?;
        if self.strict { self.check_race(thread, address, size, access) } else { Ok(()) }
    }

    /// A fence among blocks, or the half of one that an access carries.
    pub fn fence(&mut self, fence: Fence, warp: usize) {
        if self.strict {
            self.handover.fence(fence, warp, &mut self.shared.clocks);
        }
    }

    fn check_race(&mut self, thread: Thread, address: u64, size: usize, access: Access<'_>) -> Result {
        let (warp, clocks, handover) = (thread.warp, &self.shared.clocks, &mut self.handover);
        let (epoch, threads) = (clocks.warps[warp].epoch, [thread.number() as u16; 2]);
        let own = Visitors { block: handover.own.number, earlier_block: 0, epoch, threads };
        match access {
            Access::StrongRead => handover.observe(address, warp, clocks),
            Access::StrongWrite if size <= LONGEST_FLAG => handover.release(address, warp, clocks),
            _ => {}
        }
        let is_read = access.is_read();
        let is_strong = matches!(access, Access::StrongRead | Access::StrongWrite);
        let race = |earlier: &str, visitors: Visitors| {
            let what = if is_read { "read" } else { "write" };
            fail!(
                Race,
                "race: {what} not ordered after a {earlier} by {visitors} at global address {address:#x}"
            )
        };
        for cell in self.shadow.cells(address, size) {
            let after_reads = cell.readers.precede(own, warp, clocks, handover);
            let after_writes = cell.writers.precede(own, warp, clocks, handover)
                || cell.is_strong && !is_strong && handover.has_observed(address, warp, clocks);
            let agrees = match access {
                Access::ReadOnly | Access::BulkRead => cell.writers.block == 0,
                _ if after_writes => true,
                Access::Read => false,
                Access::StrongRead | Access::StrongWrite => cell.is_strong,
                // Stores of the same value commute, as in shared memory.
                Access::Write(new) => {
                    let old = &mut [0; 16][..size];
                    !cell.is_strong
                        && self.global.allocation(address)?.read(address, old).is_ok()
                        && old == new
                }
            };
            if !agrees {
                return race("write", cell.writers);
            }
            if is_read && is_strong {
                continue;
            }
            if is_read {
                cell.readers = if after_reads { own } else { cell.readers.with(own) };
            } else if after_reads {
                cell.writers = if after_writes { own } else { cell.writers.with(own) };
                cell.is_strong = is_strong;
            } else {
                return race("read", cell.readers);
            }
        }
        Ok(())
    }
}
