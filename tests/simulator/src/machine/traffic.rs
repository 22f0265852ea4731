//! What an access would cost on hardware: sectors of global memory, and passes through shared memory.

use super::Block;
use super::registers::{Mask, lanes};
use crate::counters::Counter;

impl Block<'_> {
    /// Counts a warp's access of `size` bytes in each lane, as `direction` says.
    pub fn count_sectors(&mut self, direction: Counter, mask: Mask, addresses: &[u64; 32], size: usize) {
        let mut sorted = [0; 32];
        lanes(mask).zip(&mut sorted).for_each(|(lane, address)| *address = addresses[lane]);
        let sorted = &mut sorted[..mask.count_ones() as usize];
        if !sorted.is_sorted() {
            sorted.sort_unstable();
        }
        let distinct = |shift: u32| {
            u64::from(mask != 0)
                + sorted.windows(2).filter(|pair| (pair[0] ^ pair[1]) >> shift != 0).count() as u64
        };
        let (sectors, fewest) = (distinct(5), (distinct(0) * size as u64).div_ceil(32));
        self.counts[direction] += 32 * sectors;
        self.counts[Counter::UncoalescedSectors] += sectors.saturating_sub(fewest);
    }

    /// Shared memory serves 128 bytes a pass, so wide accesses go by half or quarter warps. Lanes of one such
    /// phase conflict when they want different words of one bank.
    pub fn count_bank_conflicts(&mut self, mask: Mask, addresses: &[u32; 32], size: usize) {
        let shift = size.max(4).ilog2();
        let width = 128 >> shift;
        let mut conflicts = 0;
        for first in (0..32).step_by(width) {
            let phase = mask & (u32::MAX >> (32 - width) << first);
            let (mut wanted, mut used, mut clash) = ([0; 32], 0u32, false);
            for lane in lanes(phase) {
                let unit = addresses[lane] >> shift;
                let bank = unit as usize & (width - 1) & 31;
                clash |= (used >> bank & 1 != 0) & (wanted[bank] != unit);
                wanted[bank] = unit;
                used |= 1 << bank;
            }
            if clash {
                conflicts += passes(lanes(phase).map(|lane| addresses[lane] >> shift), width) - 1;
            }
        }
        self.counts[Counter::BankConflicts] += conflicts;
        self.counts[Counter::BankConflictsInLoops] += if self.in_loop { conflicts } else { 0 };
    }
}

/// The most distinct units that fall in one bank.
fn passes(units: impl Iterator<Item = u32>, banks: usize) -> u64 {
    let (mut seen, mut count, mut depth) = ([0; 32], 0, [0; 32]);
    for unit in units {
        if !seen[..count].contains(&unit) {
            seen[count] = unit;
            count += 1;
            depth[unit as usize % banks] += 1;
        }
    }
    depth.into_iter().max().unwrap_or(1)
}
