//! The sixteen named barriers of a block.

use super::clocks::{Clock, Clocks};
use super::registers::lanes;
use crate::fault::{Result, ensure};

/// One bit for each warp.
type Warps = u32;

/// How many threads arrived, and in how many of them the predicate held.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub threads: u32,
    pub held: u32,
}

#[derive(Default)]
struct Barrier {
    /// Without a thread count, the barrier is for every warp that has not exited.
    expected: Option<u32>,
    arrived: Warps,
    waiting: Warps,
    tally: Tally,
    clock: Clock,
}

#[derive(Default)]
pub struct Barriers {
    named: [Barrier; 16],
    /// The warps that each barrier last let go, and the epoch that they then began.
    released: [(Warps, u32); 16],
    live: Warps,
    exited: Warps,
    waiting: Warps,
    results: [Tally; 32],
}

pub struct Arrival {
    pub warp: usize,
    pub barrier: u32,
    pub expected: Option<u32>,
    pub waits: bool,
    pub tally: Tally,
}

impl Barriers {
    pub fn start_block(&mut self, warps: usize) {
        self.named.iter_mut().filter(|barrier| barrier.arrived != 0).for_each(|b| *b = Barrier::default());
        self.released = Default::default();
        (self.live, self.exited, self.waiting) = (u32::MAX >> (32 - warps), 0, 0);
    }

    pub fn arrive(&mut self, arrival: Arrival, clocks: &mut Clocks) -> Result {
        let Arrival { warp, barrier: id, expected, waits, tally } = arrival;
        ensure!(id < 16, IllegalInstruction, "there is no barrier {id}");
        let whole_warps = expected.is_none_or(|threads| threads > 0 && threads % 32 == 0);
        ensure!(whole_warps, IllegalInstruction, "barrier {id} must be for a multiple of 32 threads");
        let barrier = &mut self.named[id as usize];
        // Hardware only counts, so it could take an early arrival for one of the round before.
        let ((waiters, epoch), known) = (self.released[id as usize], &clocks.warps[warp].known);
        let is_ordered =
            waiters == 0 || lanes(waiters).any(|other| other == warp || known.warps[other] > epoch);
        let is_new = barrier.arrived & 1 << warp == 0;
        ensure!(
            is_ordered && is_new,
            Race,
            "race: an arrival at barrier {id} can come before its last round ends"
        );
        let agreed = barrier.arrived == 0 || barrier.expected == expected;
        ensure!(agreed, IllegalInstruction, "warps disagree on the number of threads at barrier {id}");
        barrier.expected = expected;
        barrier.arrived |= 1 << warp;
        barrier.tally.threads += tally.threads;
        barrier.tally.held += tally.held;
        if waits {
            barrier.clock.join(&clocks.warps[warp].known);
            barrier.waiting |= 1 << warp;
            self.waiting |= 1 << warp;
        } else {
            clocks.release(warp, &mut barrier.clock);
        }
        self.complete_if_full(id as usize, clocks);
        Ok(())
    }

    /// What the warp's barrier counted, once it has let the warp go.
    pub fn outcome(&self, warp: usize) -> Option<Tally> {
        (self.waiting & 1 << warp == 0).then_some(self.results[warp])
    }

    pub fn exit(&mut self, warp: usize, clocks: &mut Clocks) {
        self.live &= !(1 << warp);
        self.exited |= 1 << warp;
        (0..16).for_each(|id| self.complete_if_full(id, clocks));
    }

    fn complete_if_full(&mut self, id: usize, clocks: &mut Clocks) {
        let barrier = &mut self.named[id];
        let needed = barrier.expected.map_or(self.live.count_ones(), |threads| threads / 32);
        if barrier.arrived == 0 || barrier.arrived.count_ones() < needed {
            return;
        }
        let mut barrier = std::mem::take(barrier);
        let epoch = clocks.tick();
        self.released[id] = (barrier.waiting, epoch);
        let finished = if barrier.expected.is_none() { self.exited } else { 0 };
        lanes(barrier.waiting | finished).for_each(|warp| barrier.clock.warps[warp] = epoch);
        for warp in lanes(barrier.waiting) {
            clocks.warps[warp].epoch = epoch;
            clocks.acquire(warp, &barrier.clock);
            self.results[warp] = barrier.tally;
        }
        self.waiting &= !barrier.waiting;
    }
}
