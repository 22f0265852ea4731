//! A warp's `wgmma` operations in flight, and the registers that they hold.
//!
//! A product is computed when it is issued, but its result cannot be read until its group has been waited
//! for. Compilers scatter `mov`s that the assembler later removes, so a `mov` hands a register's state on
//! instead.

use std::collections::VecDeque;

use crate::fault::{Result, ensure};
use crate::machine::registers::Slot;
use crate::machine::shared::Ticket;
use crate::machine::{Instruction, Kernel};

/// Groups are numbered from 1, so that 0 is one that has long been waited for.
#[derive(Clone, Copy, Default)]
struct Hold {
    written_by: u32,
    read_by: u32,
    /// How many fences there must have been before a product may read the register.
    fences_needed: u32,
}

#[derive(Default)]
pub struct Products {
    /// Empty in a kernel without `wgmma`.
    holds: Vec<Hold>,
    fences: u32,
    committed: u32,
    retired: u32,
    reading: VecDeque<(u32, Ticket)>,
    /// A hash of the operations issued, in which the warps of a warpgroup must agree.
    pub history: u64,
}

impl Products {
    pub fn new(kernel: &Kernel) -> Self {
        let slots = if kernel.has_wgmma { kernel.slots as usize } else { 0 };
        Self { holds: vec![Hold::default(); slots], ..Self::default() }
    }

    fn check_landed(&self, slots: &[Slot]) -> Result {
        let landed = slots.iter().all(|&slot| self.holds[slot as usize].written_by <= self.retired);
        ensure!(landed, Race, "race: an accumulator is read before the wait for its wgmma");
        Ok(())
    }

    /// Follows any instruction other than a product.
    pub fn observe(&mut self, instruction: &Instruction) -> Result {
        if let (true, [to]) = (instruction.is_move, &instruction.writes[..]) {
            let from = instruction.reads.first().map_or(Hold::default(), |&from| self.holds[from as usize]);
            self.holds[*to as usize] = Hold { read_by: 0, ..from };
            return Ok(());
        }
        self.check_landed(&instruction.reads)?;
        for &slot in &instruction.writes {
            let hold = &mut self.holds[slot as usize];
            let free = hold.read_by.max(hold.written_by) <= self.retired;
            ensure!(free, Race, "race: an operand is overwritten before the wait for its wgmma");
            hold.fences_needed = self.fences + 1;
        }
        Ok(())
    }

    pub fn fence(&mut self) {
        self.fences += 1;
    }

    pub fn issue(&mut self, accumulator: &[Slot], accumulates: bool, a: &[Slot], ticket: Ticket) -> Result {
        self.check_landed(a)?;
        let mut inputs = a.iter().chain(if accumulates { accumulator } else { &[] });
        let fenced =
            self.fences > 0 && inputs.all(|&slot| self.holds[slot as usize].fences_needed <= self.fences);
        ensure!(fenced, Race, "race: no wgmma.fence since the operands' registers were written");
        let group = self.committed + 1;
        a.iter().for_each(|&slot| self.holds[slot as usize].read_by = group);
        for &slot in accumulator {
            self.holds[slot as usize] = Hold { written_by: group, ..Hold::default() };
        }
        self.reading.push_back((group, ticket));
        Ok(())
    }

    pub fn remember(&mut self, operands: &[u64]) {
        for operand in operands {
            self.history = (self.history.rotate_left(5) ^ operand).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
    }

    pub fn commit(&mut self) {
        self.committed += 1;
    }

    /// Retires every committed group but the `newest`, and gives the reads of shared memory that end with
    /// them.
    pub fn wait(&mut self, newest: u32) -> impl Iterator<Item = Ticket> {
        self.retired = self.retired.max(self.committed.saturating_sub(newest));
        let ended = self.reading.partition_point(|&(group, _)| group <= self.retired);
        self.reading.drain(..ended).map(|(_, ticket)| ticket)
    }

    pub fn is_idle(&self) -> bool {
        self.reading.is_empty()
    }
}
