//! Finds races in global memory, among the threads of one launch.
//!
//! Blocks are never ordered with each other, and the threads of one block are ordered by its
//! [clocks](super::clocks). The shadow lasts for one launch, and covers only the pages that it touches.

use std::collections::HashMap;
use std::fmt;

use super::Block;
use super::clocks::Clock;
use super::shared::Thread;
use crate::fault::{Result, fail};

const PAGE_SHIFT: u32 = 10;
/// A page starts with a cell for every 16 bytes, and is cut finer when a narrower access reaches it.
const COARSEST_SHIFT: u32 = 4;
const SEVERAL_BLOCKS: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub enum Access<'a> {
    Read,
    /// By `ld.global.nc` or a bulk copy, which need not see even the thread's own writes.
    IncoherentRead,
    Write(&'a [u8]),
    /// Atomic, volatile and relaxed accesses do not race with each other. Such a read leaves no trace.
    StrongRead,
    StrongWrite,
}

/// Accesses that are not ordered with each other: by some threads of a block, up to an epoch.
#[derive(Clone, Copy, Default)]
struct Visitors {
    /// Counted from 1, so that 0 is nobody.
    block: u32,
    epoch: u32,
    threads: [u16; 2],
}

impl Visitors {
    fn precede(self, next: Self, known: &Clock) -> bool {
        let [first, last] = self.threads.map(|thread| usize::from(thread) / 32);
        let is_over = || known.warps[first..=last].iter().all(|&known| self.epoch < known);
        self.block == 0 || self.block == next.block && (self.threads == next.threads || is_over())
    }

    fn with(self, other: Self) -> Self {
        Self {
            block: if self.block == other.block { self.block } else { SEVERAL_BLOCKS },
            epoch: self.epoch.max(other.epoch),
            threads: [self.threads[0].min(other.threads[0]), self.threads[1].max(other.threads[1])],
        }
    }
}

impl fmt::Display for Visitors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.block, self.threads) {
            (SEVERAL_BLOCKS, _) => write!(f, "several blocks"),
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
    positions: HashMap<u64, usize>,
    /// The number and position of the page last used.
    latest: Option<(u64, usize)>,
    block: u32,
}

impl Shadow {
    pub fn start_block(&mut self) {
        self.block += 1;
    }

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
    /// In strict mode, fails if an access races with an earlier one. Its bytes must lie within an aligned 16, and
    /// a write must not have been made yet.
    #[inline]
    pub fn watch(&mut self, thread: Thread, address: u64, size: usize, access: Access<'_>) -> Result {
        if self.strict { self.check_race(thread, address, size, access) } else { Ok(()) }
    }

    fn check_race(&mut self, thread: Thread, address: u64, size: usize, access: Access<'_>) -> Result {
        let clock = &self.shared.clocks.warps[thread.warp];
        let own =
            Visitors { block: self.shadow.block, epoch: clock.epoch, threads: [thread.number() as u16; 2] };
        let is_read = matches!(access, Access::Read | Access::IncoherentRead | Access::StrongRead);
        let is_strong = matches!(access, Access::StrongRead | Access::StrongWrite);
        let race = |earlier: &str, visitors: Visitors| {
            let what = if is_read { "read" } else { "write" };
            fail!(
                Race,
                "race: {what} not ordered after a {earlier} by {visitors} at global address {address:#x}"
            )
        };
        for cell in self.shadow.cells(address, size) {
            let after_reads = cell.readers.precede(own, &clock.known);
            let after_writes = cell.writers.precede(own, &clock.known);
            let agrees = match access {
                Access::IncoherentRead => cell.writers.block == 0,
                _ if after_writes => true,
                Access::Read => false,
                Access::StrongRead | Access::StrongWrite => cell.is_strong,
                // Stores of the same value commute, as in shared memory.
                Access::Write(new) => {
                    let old = &mut [0; 16][..size];
                    !cell.is_strong && self.global.read(address, old).is_ok() && old == new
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
