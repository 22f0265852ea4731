//! A block's shared memory, with the shadow that finds races and reads of unwritten bytes.
//!
//! Each cell remembers its last write, and for each warp the last read. Two accesses race unless one thread
//! made both or the [clocks](super::clocks) order them, so the order in which warps happen to run is
//! irrelevant. An asynchronous copy stores its bytes at once, but they cannot be touched until it has landed.

mod asynchronous;

use std::ops::Range;

use super::clocks::{Clocks, EPOCH_BITS};
use super::registers::{Mask, lanes};
use crate::fault::{Fault, Kind, Result};
use asynchronous::AsyncReads;
pub use asynchronous::{Ticket, Unit};

/// The address of the first byte, as on an H100. It also makes a null address a fault.
pub const SHARED_START: u32 = 1024;

/// How a cell was written. A write stamp is an epoch, then one of these, then a thread or an mbarrier.
#[derive(Clone, Copy, PartialEq)]
pub enum Writer {
    Store = 0,
    AsyncCopy = 1 << 10,
    BulkCopy = 2 << 10,
    Atomic = 3 << 10,
}

const EPOCH_SHIFT: u32 = 32 - EPOCH_BITS;
const WRITER_BITS: u32 = 3 << 10;
const OWNER_BITS: u32 = (1 << 10) - 1;
/// Set for the writers that the quick check cannot vouch for.
const UNUSUAL: u32 = 2 << 10;
/// The write stamp of a `cp.async` that has not been waited for.
const IN_FLIGHT: u32 = u32::MAX;
/// A read stamp is an epoch, then a lane or this.
const SEVERAL_LANES: u32 = 32;

/// Who makes an access.
#[derive(Clone, Copy)]
pub struct Thread {
    pub warp: usize,
    pub lane: usize,
}

impl Thread {
    pub fn number(self) -> u32 {
        (32 * self.warp + self.lane) as u32
    }
}

struct Reads {
    stamps: Vec<u32>,
    latest_epoch: u32,
}

pub struct Shared {
    bytes: Vec<u8>,
    cell_shift: u32,
    writes: Vec<u32>,
    reads: Vec<Reads>,
    async_reads: AsyncReads,
    pub clocks: Clocks,
}

impl Shared {
    pub fn new(size: u32, grain: u32, warps: usize) -> Self {
        let cells = size.div_ceil(grain) as usize;
        Self {
            bytes: vec![0; size as usize],
            cell_shift: grain.ilog2(),
            writes: vec![0; cells],
            reads: (0..warps).map(|_| Reads { stamps: vec![0; cells], latest_epoch: 0 }).collect(),
            async_reads: AsyncReads::default(),
            clocks: Clocks::new(warps),
        }
    }

    pub fn start_block(&mut self) {
        if self.clocks.worn() {
            *self = Self::new(self.bytes.len() as u32, 1 << self.cell_shift, self.reads.len());
        }
        self.writes.iter_mut().for_each(|stamp| *stamp = if *stamp == IN_FLIGHT { 0 } else { *stamp });
        self.async_reads = AsyncReads::default();
        self.clocks.start_block();
    }

    /// The bytes of an access that must be aligned to `align`.
    #[inline]
    pub fn locate(&self, address: u32, size: usize, align: u32) -> Result<Range<usize>> {
        let start = address.wrapping_sub(SHARED_START) as usize;
        if start + size <= self.bytes.len() && address & (align - 1) == 0 {
            Ok(start..start + size)
        } else {
            Err(self.bad_address(address, size, align))
        }
    }

    #[cold]
    fn bad_address(&self, address: u32, size: usize, align: u32) -> Fault {
        if !address.is_multiple_of(align) {
            return Kind::Misaligned
                .because(format!("shared address {address:#x} is misaligned: not a multiple of {align}"));
        }
        let (offset, total) = (address.wrapping_sub(SHARED_START) as i32, self.bytes.len());
        Kind::OutOfBounds.because(format!(
            "access of {size} bytes is out of bounds at shared address {address:#x} \
             (offset {offset} of {total} bytes)"
        ))
    }

    #[inline]
    fn cells(&self, bytes: &Range<usize>) -> Range<usize> {
        bytes.start >> self.cell_shift..bytes.end >> self.cell_shift
    }

    #[cold]
    fn fault(&self, kind: Kind, cell: usize, what: &str) -> Fault {
        let offset = cell << self.cell_shift;
        kind.because(format!(
            "{what} at shared address {:#x} (offset {offset})",
            SHARED_START as usize + offset
        ))
    }

    /// Fails unless the last write to a cell is ordered before this thread's `access`.
    fn check_after_write(&self, thread: Thread, cell: usize, access: &str) -> Result {
        let stamp = self.writes[cell];
        let (epoch, owner) = (stamp >> EPOCH_SHIFT, stamp & OWNER_BITS);
        let known = &self.clocks.warps[thread.warp].known;
        let what = if stamp == IN_FLIGHT {
            format!("race: {access} before the wait for a cp.async that is in flight")
        } else if stamp & WRITER_BITS == Writer::BulkCopy as u32 {
            if epoch < known.mbarriers[owner as usize] {
                return Ok(());
            }
            format!("race: {access} with no wait for the mbarrier phase of a bulk copy")
        } else {
            if owner == thread.number() || epoch < known.warps[owner as usize / 32] {
                return Ok(());
            }
            format!("race: {access} with no barrier after a write by thread {owner}")
        };
        Err(self.fault(Kind::Race, cell, &what))
    }

    fn check_readable(&self, thread: Thread, cell: usize) -> Result {
        if self.writes[cell] >> EPOCH_SHIFT < self.clocks.start {
            return Err(self.fault(Kind::Unwritten, cell, "read of unwritten memory"));
        }
        self.check_after_write(thread, cell, "read")
    }

    /// Fails unless every read of these cells is ordered before this thread's write.
    #[inline]
    fn check_after_reads(&self, thread: Thread, cells: Range<usize>) -> Result {
        self.check_after_async_reads(thread, &cells)?;
        let known = &self.clocks.warps[thread.warp].known.warps;
        for (warp, (reads, &known)) in self.reads.iter().zip(known).enumerate() {
            if reads.latest_epoch < known {
                continue;
            }
            let own = if warp == thread.warp { thread.lane as u32 } else { u32::MAX };
            let races = |&stamp: &u32| stamp >> 6 >= known && stamp & 63 != own;
            if let Some(index) = reads.stamps[cells.clone()].iter().position(races) {
                let reader = match reads.stamps[cells.start + index] & 63 {
                    SEVERAL_LANES => format!("warp {warp}"),
                    lane => format!("thread {}", 32 * warp + lane as usize),
                };
                let what = format!("race: write with no barrier after a read by {reader}");
                return Err(self.fault(Kind::Race, cells.start + index, &what));
            }
        }
        Ok(())
    }

    /// Reads `size` bytes in each lane. A `collective` read is made by the warp as a whole.
    pub fn load(
        &mut self,
        warp: usize,
        mask: Mask,
        addresses: &[u32; 32],
        size: usize,
        collective: bool,
        into: &mut [[u32; 4]; 32],
    ) -> Result {
        let load = match (size, size >> self.cell_shift) {
            (16, 4) => Self::load_cells::<16, 4>,
            (16, 8) => Self::load_cells::<16, 8>,
            (16, _) => Self::load_cells::<16, 16>,
            (8, 2) => Self::load_cells::<8, 2>,
            (8, 4) => Self::load_cells::<8, 4>,
            (8, _) => Self::load_cells::<8, 8>,
            (4, 1) => Self::load_cells::<4, 1>,
            (4, 2) => Self::load_cells::<4, 2>,
            (4, _) => Self::load_cells::<4, 4>,
            (2, 1) => Self::load_cells::<2, 1>,
            (2, _) => Self::load_cells::<2, 2>,
            _ => Self::load_cells::<1, 1>,
        };
        load(self, warp, mask, addresses, collective, into)
    }

    fn load_cells<const SIZE: usize, const CELLS: usize>(
        &mut self,
        warp: usize,
        mask: Mask,
        addresses: &[u32; 32],
        collective: bool,
        into: &mut [[u32; 4]; 32],
    ) -> Result {
        let clock = &self.clocks.warps[warp];
        let (epoch, unordered) = (clock.epoch, clock.known.warps[warp] << 6);
        let (oldest, span) =
            (self.clocks.start << EPOCH_SHIFT, (clock.floor - self.clocks.start) << EPOCH_SHIFT);
        self.reads[warp].latest_epoch = epoch;
        for lane in lanes(mask) {
            let start = self.locate(addresses[lane], SIZE, SIZE as u32).map_err(|f| f.in_lane(lane))?.start;
            let first = start / (SIZE / CELLS);
            let settled =
                |all, &stamp: &u32| all & (stamp.wrapping_sub(oldest) < span) & (stamp & UNUSUAL == 0);
            if !self.writes[first..first + CELLS].iter().fold(true, settled) {
                self.check_each_readable(Thread { warp, lane }, first..first + CELLS)?;
            }
            let reader = if collective { SEVERAL_LANES } else { lane as u32 };
            for stamp in &mut self.reads[warp].stamps[first..first + CELLS] {
                let shared_with_another = (*stamp >= unordered) & (*stamp & 63 != reader);
                *stamp = epoch << 6 | if shared_with_another { SEVERAL_LANES } else { reader };
            }
            bytemuck::bytes_of_mut(&mut into[lane])[..SIZE].copy_from_slice(&self.bytes[start..start + SIZE]);
        }
        Ok(())
    }

    #[inline(never)]
    fn check_each_readable(&self, thread: Thread, cells: Range<usize>) -> Result {
        let mut previous = None;
        for cell in cells {
            if previous.replace(self.writes[cell]) != Some(self.writes[cell]) {
                self.check_readable(thread, cell).map_err(|fault| fault.in_lane(thread.lane))?;
            }
        }
        Ok(())
    }

    fn stamp(&self, thread: Thread, writer: Writer) -> u32 {
        self.clocks.warps[thread.warp].epoch << EPOCH_SHIFT | writer as u32 | thread.number()
    }

    #[inline]
    fn write(&mut self, thread: Thread, bytes: Range<usize>, values: &[u8], stamp: u32) -> Result {
        let cells = self.cells(&bytes);
        self.check_after_reads(thread, cells.clone())?;
        let settled_before = self.clocks.warps[thread.warp].floor << EPOCH_SHIFT;
        for cell in cells.clone() {
            let old = self.writes[cell];
            if old >= settled_before || old & UNUSUAL != 0 {
                // Stores of the same value commute, and compilers emit them for replicated data.
                let plain = (old | stamp) & WRITER_BITS == 0;
                if !(plain && self.bytes[bytes.clone()] == *values) {
                    self.check_after_write(thread, cell, "write")?;
                }
            }
        }
        self.writes[cells].fill(stamp);
        self.bytes[bytes].copy_from_slice(values);
        Ok(())
    }

    pub fn store(&mut self, thread: Thread, address: u32, values: &[u8]) -> Result {
        let bytes = self.locate(address, values.len(), values.len() as u32)?;
        self.write(thread, bytes, values, self.stamp(thread, Writer::Store))
    }

    /// Starts a `cp.async`. Nothing may touch its bytes until [`Self::land_copy`].
    pub fn start_copy(&mut self, thread: Thread, address: u32, values: &[u8]) -> Result {
        let bytes = self.locate(address, values.len(), values.len() as u32)?;
        self.write(thread, bytes, values, IN_FLIGHT)
    }

    pub fn land_copy(&mut self, thread: Thread, address: u32, size: usize) {
        let start = (address - SHARED_START) as usize;
        let (cells, stamp) = (self.cells(&(start..start + size)), self.stamp(thread, Writer::AsyncCopy));
        self.writes[cells].fill(stamp);
    }

    /// An atomic read-modify-write, which races with anything but another of its kind. Gives the old value.
    pub fn update(
        &mut self,
        thread: Thread,
        address: u32,
        size: usize,
        new: impl Fn(u64) -> u64,
    ) -> Result<u64> {
        let bytes = self.locate(address, size, size as u32)?;
        let cells = self.cells(&bytes);
        self.check_after_reads(thread, cells.clone())?;
        for cell in cells.clone() {
            let stamp = self.writes[cell];
            let atomic = stamp != IN_FLIGHT && stamp & WRITER_BITS == Writer::Atomic as u32;
            if !atomic || stamp >> EPOCH_SHIFT < self.clocks.start {
                self.check_readable(thread, cell)?;
            }
        }
        let mut old = [0; 8];
        old[..size].copy_from_slice(&self.bytes[bytes.clone()]);
        let (old, stamp) = (u64::from_le_bytes(old), self.stamp(thread, Writer::Atomic));
        self.bytes[bytes].copy_from_slice(&new(old).to_le_bytes()[..size]);
        self.writes[cells].fill(stamp);
        Ok(old)
    }
}
