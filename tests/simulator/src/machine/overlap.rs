//! Programmatic dependent launch: what a thread may touch while the launches ahead of its own still run.

use std::cell::OnceCell;
use std::ops::Range;

use super::clocks::Clocks;
use super::global::Access;
use super::registers::{ALL_LANES, Mask, lanes};
use super::shared::Thread;
use crate::fault::{Result, fail};
use crate::memory::Footprint;

/// What the progress of a launch says about those ahead of it.
#[derive(Clone, Copy)]
pub struct Guarantees {
    /// Every block waits, so they have ended when this one has.
    pub at_end: bool,
    /// Every block waits before it signals, so they have ended when a dependent starts.
    pub at_signal: bool,
}

pub struct Overlap<'a> {
    ahead: &'a [&'a Footprint],
    /// All of `ahead` in one, so that an access is one search.
    union: OnceCell<Footprint>,
    pub own: BlockState,
    pub guarantees: Guarantees,
}

/// What belongs to the running block.
#[derive(Default)]
pub struct BlockState {
    /// In each warp, the lanes that are known to be past the wait.
    past: [Mask; 32],
    /// The epoch in which each warp first waited.
    waits: [Option<u32>; 32],
}

impl<'a> Overlap<'a> {
    pub fn new(ahead: &'a [&'a Footprint]) -> Self {
        let guarantees = Guarantees { at_end: true, at_signal: true };
        Self { ahead, union: OnceCell::new(), own: BlockState::default(), guarantees }
    }

    pub fn end_block(&mut self) {
        if self.own.waits == [None; 32] {
            self.guarantees = Guarantees { at_end: false, at_signal: false };
        }
        self.own = BlockState::default();
    }

    pub fn wait(&mut self, warp: usize, mask: Mask, clocks: &Clocks) {
        self.own.past[warp] |= mask;
        self.own.waits[warp].get_or_insert(clocks.warps[warp].epoch);
    }

    pub fn signal(&mut self, warp: usize, mask: Mask, clocks: &Clocks) {
        self.guarantees.at_signal &= lanes(mask).all(|lane| self.is_past(Thread { warp, lane }, clocks));
    }

    /// Whether a thread has waited, or a barrier orders it after one that has.
    #[inline]
    fn is_past(&mut self, Thread { warp, lane }: Thread, clocks: &Clocks) -> bool {
        if self.own.past[warp] >> lane & 1 != 0 {
            return true;
        }
        let mut waits = self.own.waits.iter().zip(&clocks.warps[warp].known.warps);
        let follows = waits.any(|(wait, &known)| wait.is_some_and(|epoch| epoch < known));
        if follows {
            self.own.past[warp] = ALL_LANES;
        }
        follows
    }

    #[inline]
    pub fn check(
        &mut self,
        thread: Thread,
        range: Range<u64>,
        access: Access<'_>,
        clocks: &Clocks,
    ) -> Result {
        // The assembler may move a read-only load above the wait, wherever the PTX has it.
        let may_move = matches!(access, Access::ReadOnly);
        if self.ahead.is_empty() || !may_move && self.is_past(thread, clocks) {
            return Ok(());
        }
        let union = self.union.get_or_init(|| Footprint {
            name: String::new(),
            reads: self.ahead.iter().flat_map(|launch| launch.reads.iter()).collect(),
            writes: self.ahead.iter().flat_map(|launch| launch.writes.iter()).collect(),
        });
        let conflict = |launch: &Footprint| launch.conflict(&range, !access.is_read());
        let Some(address) = conflict(union) else { return Ok(()) };
        let culprit = self.ahead.iter().rfind(|launch| conflict(launch).is_some());
        let name = culprit.map_or("", |launch| &launch.name);
        let what = match access {
            Access::ReadOnly => "an ld.global.nc, which may move",
            _ if access.is_read() => "a read",
            _ => "a write",
        };
        fail!(
            Race,
            "race: {what} before griddepcontrol.wait conflicts with {name}, which may still be running, at \
             global address {address:#x}"
        )
    }
}
