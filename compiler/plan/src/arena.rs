//! Lays out the intermediate buffers in one block of memory, by liveness.

use std::ops::Range;

use crate::{BufferId, Place, Plan, Sizes};

/// Every buffer in the arena starts at a multiple of this many bytes.
pub const ARENA_ALIGNMENT: usize = 256;

/// Where each intermediate buffer lies, at given sizes. Buffers that one step touches never overlap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arena {
    pub bytes: usize,
    /// By buffer, in bytes; empty for a buffer that lives elsewhere.
    pub ranges: Vec<Range<usize>>,
    /// By step: the buffers that no later step touches.
    pub dead_after: Vec<Vec<BufferId>>,
}

impl Arena {
    pub fn new(plan: &Plan, sizes: &Sizes) -> Self {
        let in_arena = |&buffer: &BufferId| matches!(plan.buffers[buffer].place, Place::Arena);
        let mut lives: Vec<Option<(usize, usize)>> = vec![None; plan.buffers.len()];
        for (now, step) in plan.steps.iter().enumerate() {
            for buffer in step.writes().into_iter().chain(step.reads()).filter(in_arena) {
                lives[buffer].get_or_insert((now, now)).1 = now;
            }
        }
        let mut born = vec![Vec::new(); plan.steps.len()];
        let mut dead_after = born.clone();
        for (buffer, life) in lives.into_iter().enumerate() {
            if let Some((first, last)) = life {
                born[first].push(buffer);
                dead_after[last].push(buffer);
            }
        }

        let mut ranges = vec![0..0; plan.buffers.len()];
        let mut live: Vec<BufferId> = Vec::new(); // in order of address
        let mut bytes = 0;
        for (born, dead) in born.iter().zip(&dead_after) {
            for &buffer in born {
                let needed = plan.buffers[buffer].bytes(sizes);
                let (position, start) = tightest_gap(live.iter().map(|&other| &ranges[other]), needed);
                ranges[buffer] = start..start.saturating_add(needed);
                bytes = bytes.max(aligned(ranges[buffer].end));
                live.insert(position, buffer);
            }
            live.retain(|buffer| !dead.contains(buffer));
        }
        Self { bytes, ranges, dead_after }
    }

    /// Whether each buffer would start at the same place at other sizes. A length that grows by a token seldom moves
    /// any, and laying them out takes far longer than this test.
    pub fn serves(&self, plan: &Plan, sizes: &Sizes) -> bool {
        plan.buffers.iter().zip(&self.ranges).all(|(buffer, range)| {
            !matches!(buffer.place, Place::Arena) || aligned(buffer.bytes(sizes)) == aligned(range.len())
        })
    }
}

/// Rounds up to the alignment. It saturates, so an absurd size fails to allocate.
pub fn aligned(address: usize) -> usize {
    address.checked_next_multiple_of(ARENA_ALIGNMENT).unwrap_or(usize::MAX)
}

/// The number of ranges before the smallest gap that fits, and its start.
fn tightest_gap<'a>(taken: impl ExactSizeIterator<Item = &'a Range<usize>>, needed: usize) -> (usize, usize) {
    let (count, mut free) = (taken.len(), 0);
    let gaps = taken.enumerate().filter_map(|(position, range)| {
        let start = std::mem::replace(&mut free, aligned(range.end));
        Some((range.start.saturating_sub(start).checked_sub(needed)?, position, start))
    });
    gaps.min().map_or((count, free), |(_, position, start)| (position, start))
}
