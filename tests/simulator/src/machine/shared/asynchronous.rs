//! Accesses by Hopper's asynchronous units, in chunks of 16 bytes.
//!
//! A read by `wgmma` or by a bulk store lasts until its wait, and sees a thread's writes only through a proxy
//! fence. A bulk load's bytes belong to its mbarrier until the phase is over.

use std::ops::Range;

use super::{EPOCH_SHIFT, OWNER_BITS, Shared, Thread, WRITER_BITS, Writer};
use crate::fault::{Kind, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Wgmma,
    BulkStore,
}

/// Names one operation's reads.
#[derive(Clone, Copy)]
pub struct Ticket(usize);

struct Reader {
    unit: Unit,
    thread: Thread,
    /// The epoch of the wait.
    ended: Option<u32>,
}

/// A unit ends one warp's operations in order, so for each chunk only the latest matters.
struct Plane {
    warp: usize,
    unit: Unit,
    /// For each chunk, a ticket plus one.
    latest: Vec<u32>,
}

#[derive(Default)]
pub(super) struct AsyncReads {
    readers: Vec<Reader>,
    /// The plane of each reader.
    homes: Vec<usize>,
    planes: Vec<Plane>,
}

impl Shared {
    pub fn start_reading(&mut self, unit: Unit, thread: Thread) -> Ticket {
        let AsyncReads { readers, homes, planes } = &mut self.async_reads;
        let home = planes.iter().position(|plane| (plane.warp, plane.unit) == (thread.warp, unit));
        homes.push(home.unwrap_or(planes.len()));
        if home.is_none() {
            planes.push(Plane { warp: thread.warp, unit, latest: vec![0; self.bytes.len().div_ceil(16)] });
        }
        readers.push(Reader { unit, thread, ended: None });
        Ticket(readers.len() - 1)
    }

    pub fn stop_reading(&mut self, ticket: Ticket) {
        let reader = &mut self.async_reads.readers[ticket.0];
        reader.ended = Some(self.clocks.warps[reader.thread.warp].epoch);
    }

    /// Reads the chunk at each address. Unless `strict`, what `cp.async` wrote needs no proxy fence.
    pub fn read_chunks(
        &mut self,
        ticket: Ticket,
        addresses: &[u32],
        strict: bool,
        into: &mut [[u32; 4]],
    ) -> Result {
        let (thread, home) = (self.async_reads.readers[ticket.0].thread, self.async_reads.homes[ticket.0]);
        let mut vouched = None;
        for (&address, into) in addresses.iter().zip(into) {
            let bytes = self.locate(address, 16, 16)?;
            for cell in self.cells(&bytes) {
                if vouched.replace(self.writes[cell]) != Some(self.writes[cell]) {
                    self.check_readable(thread, cell)?;
                    self.check_fenced(thread, cell, strict)?;
                }
            }
            self.async_reads.planes[home].latest[bytes.start / 16] = ticket.0 as u32 + 1;
            *into = bytemuck::pod_read_unaligned(&self.bytes[bytes]);
        }
        Ok(())
    }

    fn check_fenced(&self, thread: Thread, cell: usize, strict: bool) -> Result {
        let stamp = self.writes[cell];
        let (writer, owner) = (stamp & WRITER_BITS, stamp & OWNER_BITS);
        let excused = writer == Writer::BulkCopy as u32 || writer == Writer::AsyncCopy as u32 && !strict;
        if excused || stamp >> EPOCH_SHIFT < self.clocks.warps[thread.warp].known.fenced[owner as usize / 32]
        {
            return Ok(());
        }
        let what =
            format!("race: asynchronous read with no fence.proxy.async after a write by thread {owner}");
        Err(self.fault(Kind::Race, cell, &what))
    }

    #[inline]
    pub(super) fn check_after_async_reads(&self, thread: Thread, cells: &Range<usize>) -> Result {
        for plane in &self.async_reads.planes {
            let Some(ticket) = plane.latest[(cells.start << self.cell_shift) / 16].checked_sub(1) else {
                continue;
            };
            let reader = &self.async_reads.readers[ticket as usize];
            // A whole warp waits for a product, but only one thread for a store.
            let own = plane.warp == thread.warp
                && (reader.unit == Unit::Wgmma || reader.thread.lane == thread.lane);
            let problem = match reader.ended {
                Some(epoch) if own || epoch < self.clocks.warps[thread.warp].known.warps[plane.warp] => {
                    continue;
                }
                Some(_) => "with no barrier after",
                None => "before",
            };
            let unit = if reader.unit == Unit::Wgmma { "wgmma" } else { "bulk store" };
            let what = format!("race: write {problem} the wait for a {unit} by warp {}", plane.warp);
            return Err(self.fault(Kind::Race, cells.start, &what));
        }
        Ok(())
    }

    /// Writes a chunk of a bulk load that completes on the mbarrier with this index.
    pub fn write_chunk(
        &mut self,
        thread: Thread,
        mbarrier: usize,
        address: u32,
        values: &[u8; 16],
    ) -> Result {
        let stamp = self.clocks.now() << EPOCH_SHIFT | Writer::BulkCopy as u32 | mbarrier as u32;
        self.write(thread, self.locate(address, 16, 16)?, values, stamp)
    }

    /// Reads an mbarrier's bytes without leaving a trace, since operations on it do not race with each other.
    pub fn peek(&self, thread: Thread, address: u32) -> Result<u64> {
        let bytes = self.locate(address, 8, 8)?;
        self.check_each_readable(thread, self.cells(&bytes))?;
        Ok(bytemuck::pod_read_unaligned(&self.bytes[bytes]))
    }
}
