//! Barriers in shared memory, which count arrivals and bytes through a sequence of phases.
//!
//! A wait names a phase only by its parity. So it must be ordered after the end of the phase before, and before the
//! end of the phase after, or at another pace it would pass early or never.

use crate::fault::{Result, ensure, fail};
use crate::machine::clocks::{Clock, MAX_MBARRIERS};
use crate::machine::shared::{Shared, Thread};

/// What a live mbarrier's bytes hold, so that a store over it is noticed.
const LIVE: u64 = u64::from_le_bytes(*b"mbarrier");
const LARGEST_COUNT: u32 = (1 << 20) - 1;

/// What ends a phase.
#[derive(Clone, Copy, Default)]
struct Ending {
    /// The epoch of each warp's last arrival, or 0.
    arrivals: [u32; 32],
    has_copies: bool,
    epoch: u32,
}

pub struct Mbarrier {
    /// Its number in clocks and stamps.
    pub index: usize,
    address: u32,
    maker: usize,
    /// Whether a fence has shown it to the asynchronous units.
    pub fenced: bool,
    expected: u32,
    pending: u32,
    bytes: i64,
    pub phase: u64,
    /// All that has been released into it so far, and what had been when the last phase ended.
    gathered: Clock,
    completed: Clock,
    /// Of the current phase, the last one and the one before.
    endings: [Ending; 3],
    /// The epoch at which each warp last saw the last phase to be over, or 0.
    sightings: [u32; 32],
    /// The phase of the latest bulk copy, until someone has waited for it.
    unawaited: Option<u64>,
}

impl Mbarrier {
    fn advance(&mut self, shared: &mut Shared) -> Result {
        if self.pending != 0 || self.bytes != 0 {
            return Ok(());
        }
        let sightings = std::mem::take(&mut self.sightings);
        let may_lag = |&warp: &usize| sightings[warp] != 0 && sightings[warp] >= self.gathered.warps[warp];
        if let Some(warp) = (0..32).find(may_lag) {
            let (phase, address) = (self.phase, self.address);
            fail!(
                Race,
                "race: phase {phase} of mbarrier {address:#x} can end before warp {warp} sees the one before"
            );
        }
        let epoch = shared.clocks.tick();
        self.endings = [Ending::default(), Ending { epoch, ..self.endings[0] }, self.endings[1]];
        self.gathered.mbarriers[self.index] = epoch;
        self.completed = self.gathered.clone();
        (self.phase, self.pending) = (self.phase + 1, self.expected);
        Ok(())
    }

    /// Publishes what a warp has done, ahead of its lanes' arrivals.
    pub fn release(&mut self, shared: &mut Shared, warp: usize) {
        shared.clocks.release(warp, &mut self.gathered);
        self.endings[0].arrivals[warp] = self.gathered.warps[warp];
    }

    pub fn expect_bytes(&mut self, bytes: u32) -> Result {
        self.bytes += i64::from(bytes);
        ensure!(
            self.bytes <= LARGEST_COUNT.into(),
            IllegalInstruction,
            "an mbarrier cannot expect {} bytes",
            self.bytes
        );
        Ok(())
    }

    pub fn arrive(&mut self, shared: &mut Shared, count: u32) -> Result {
        let (address, pending) = (self.address, self.pending);
        let fits = (1..=pending).contains(&count);
        ensure!(
            fits,
            IllegalInstruction,
            "{count} arrive at the mbarrier at {address:#x}, whose phase has room for {pending}"
        );
        self.pending -= count;
        self.advance(shared)
    }

    pub fn complete_copy(&mut self, shared: &mut Shared, bytes: usize) -> Result {
        self.unawaited = Some(self.phase);
        self.endings[0].has_copies = true;
        self.bytes -= bytes as i64;
        self.advance(shared)
    }

    /// Whether the latest phase of this parity is over. If so, the warp is ordered after it.
    pub fn test(&mut self, shared: &mut Shared, warp: usize, parity: u64) -> Result<bool> {
        if self.phase & 1 == parity & 1 {
            return Ok(false);
        }
        let (clock, before) = (&shared.clocks.warps[warp], &self.endings[2]);
        let has_arrived = |other: usize| other == warp || clock.known.warps[other] >= before.arrivals[other];
        let is_ordered = clock.known.mbarriers[self.index] >= before.epoch
            || !before.has_copies && (0..32).all(has_arrived);
        ensure!(
            is_ordered,
            Race,
            "race: a wait for phase {} of mbarrier {:#x} can come a phase early, and would then pass at once",
            self.phase - 1,
            self.address
        );
        self.sightings[warp] = clock.epoch;
        shared.clocks.acquire(warp, &self.completed);
        self.unawaited.take_if(|phase| *phase < self.phase);
        Ok(true)
    }
}

#[derive(Default)]
pub struct Mbarriers(Vec<Mbarrier>);

impl Mbarriers {
    pub fn init(&mut self, shared: &mut Shared, thread: Thread, address: u32, count: u32) -> Result {
        ensure!(
            (1..=LARGEST_COUNT).contains(&count),
            IllegalInstruction,
            "an mbarrier cannot count to {count}"
        );
        shared.store(thread, address, &LIVE.to_le_bytes())?;
        let index = self.0.iter().position(|old| old.address == address).unwrap_or(self.0.len());
        ensure!(index < MAX_MBARRIERS, NotSupported, "more than {MAX_MBARRIERS} mbarriers are not simulated");
        let fresh = Mbarrier {
            index,
            address,
            maker: thread.warp,
            fenced: false,
            expected: count,
            pending: count,
            bytes: 0,
            phase: 0,
            gathered: Clock::default(),
            completed: Clock::default(),
            endings: Default::default(),
            sightings: [0; 32],
            unawaited: None,
        };
        match self.0.get_mut(index) {
            Some(old) => *old = fresh,
            None => self.0.push(fresh),
        }
        Ok(())
    }

    /// The mbarrier at an address, provided that its initialisation is ordered before this thread's use.
    pub fn find(&mut self, shared: &Shared, thread: Thread, address: u32) -> Result<&mut Mbarrier> {
        let live = shared.peek(thread, address)? == LIVE;
        match self.0.iter_mut().find(|barrier| barrier.address == address) {
            Some(barrier) if live => Ok(barrier),
            _ => fail!(IllegalInstruction, "there is no live mbarrier at shared address {address:#x}"),
        }
    }

    pub fn fence(&mut self, warp: usize) {
        self.0.iter_mut().for_each(|barrier| barrier.fenced |= barrier.maker == warp);
    }

    /// The unfinished phases, for the report of a deadlock.
    pub fn describe(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|Mbarrier { address, phase, pending, bytes, .. }| {
            format!("mbarrier {address:#x} in phase {phase} lacks {pending} arrivals and {bytes} bytes")
        })
    }

    pub fn check_finished(&self) -> Result {
        match self.0.iter().find(|barrier| barrier.unawaited.is_some()) {
            Some(Mbarrier { address, .. }) => {
                fail!(
                    Race,
                    "race: the block ends with no wait for a bulk copy on the mbarrier at {address:#x}"
                )
            }
            None => Ok(()),
        }
    }
}
