//! `cp.async`: copies from global to shared memory that land only when their thread waits for them.

use super::decoder::Decoder;
use super::unknown;
use crate::counters::Counter;
use crate::fault::{Result, ensure};
use crate::machine::access::{check_aligned, for_lanes};
use crate::machine::global::Access;
use crate::machine::registers::{Mask, each_lane, lanes};
use crate::machine::{Block, Op, Warp};
use crate::ptx::{Space, Type};

struct Copy {
    /// The lanes that have not waited for it yet.
    mask: Mask,
    addresses: [u32; 32],
    size: usize,
    /// Each thread numbers its own groups.
    groups: [u32; 32],
}

#[derive(Default)]
pub struct PendingCopies {
    copies: Vec<Copy>,
    committed: [u32; 32],
}

fn commit(warp: &mut Warp, mask: Mask) {
    lanes(mask).for_each(|lane| warp.copies.committed[lane] += 1);
}

/// Lands every committed group but the `newest`.
fn wait(warp: &mut Warp, block: &mut Block<'_>, mask: Mask, newest: u32) {
    let mut copies = std::mem::take(&mut warp.copies.copies);
    for copy in &mut copies {
        for lane in lanes(copy.mask & mask) {
            if warp.copies.committed[lane] - copy.groups[lane] > newest {
                block.shared.land_copy(warp.thread(lane), copy.addresses[lane], copy.size);
                copy.mask &= !(1 << lane);
            }
        }
    }
    copies.retain(|copy| copy.mask != 0);
    warp.copies.copies = copies;
}

impl Decoder<'_> {
    pub(super) fn async_copy(&mut self) -> Result<Op> {
        let (commits, newest) = match self.take_one(&["commit_group", "wait_group", "wait_all", "ca", "cg"]) {
            Some("commit_group") => (true, None),
            Some("wait_group") => (false, Some(self.immediate(0)? as u32)),
            Some("wait_all") => (true, Some(0)),
            Some(cache) => return self.start_copy(cache == "cg"),
            None => return unknown(),
        };
        Ok(Op::Effect(Box::new(move |warp, block, mask| {
            if commits {
                commit(warp, mask);
            }
            if let Some(newest) = newest {
                wait(warp, block, mask, newest);
            }
            Ok(())
        })))
    }

    fn start_copy(&mut self, bypasses_l1: bool) -> Result<Op> {
        self.take_hints();
        if (self.take_space(), self.take_space()) != (Space::Shared, Space::Global) {
            return unknown();
        }
        let size = self.immediate(2)? as usize;
        ensure!(size == 16 || !bypasses_l1 && matches!(size, 4 | 8), InvalidPtx, "cannot copy {size} bytes");
        let (to, from) = (self.address(0, Space::Shared, 4)?, self.address(1, Space::Global, 4)?);
        let is_partial = self.operands.len() > 3 + usize::from(self.modifiers.contains(&"L2::cache_hint"));
        let ignores = is_partial && self.is_predicate(3)?;
        let wanted = if is_partial { self.source(3, Type::U32)? } else { self.constant(size as u64) };
        self.take_cache_policy()?;
        Ok(Op::Effect(Box::new(move |warp, block, mask| {
            let (addresses, sources) = (to.narrow(&warp.registers), from.wide(&warp.registers));
            let wanted = &warp.registers[wanted.slot];
            let wanted =
                each_lane(|lane| if ignores { !wanted[lane] & size as u32 } else { wanted[lane] } as usize);
            let mut reading = 0;
            for_lanes(mask, |lane| {
                let (mut data, source, wanted) = ([0; 4], sources[lane], wanted[lane]);
                ensure!(
                    wanted <= size,
                    IllegalInstruction,
                    "cp.async reads {wanted} bytes for a copy of {size}"
                );
                if wanted == size {
                    block.load_global(source, size, &mut data)?;
                } else if wanted > 0 {
                    check_aligned(source, size)?;
                    block.global.read(source, &mut bytemuck::bytes_of_mut(&mut data)[..wanted])?;
                }
                if wanted > 0 {
                    block.watch(warp.thread(lane), source, wanted, Access::Read)?;
                    reading |= 1 << lane;
                }
                block.shared.start_copy(
                    warp.thread(lane),
                    addresses[lane],
                    &bytemuck::bytes_of(&data)[..size],
                )
            })?;
            block.count_sectors(Counter::GlobalBytesRead, reading, &sources, size);
            block.count_bank_conflicts(mask, &addresses, size);
            warp.copies.copies.push(Copy { mask, addresses, size, groups: warp.copies.committed });
            Ok(())
        })))
    }
}
