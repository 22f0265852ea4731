//! Vector clocks: which accesses to shared memory each warp is ordered after.
//!
//! One counter numbers the epochs of a block. A warp stamps its accesses with its current epoch, and takes a
//! new one whenever it publishes what it has done. The counter runs on from block to block, so stamps left by
//! an earlier block need no clearing.

/// Epochs fit in this many bits of a stamp.
pub const EPOCH_BITS: u32 = 20;
pub const MAX_MBARRIERS: usize = 64;

/// For each source of accesses, the first epoch that is not known to be over.
#[derive(Clone)]
pub struct Clock {
    pub warps: [u32; 32],
    /// The same for each warp's writes that a proxy fence has since passed on to the asynchronous units.
    pub fenced: [u32; 32],
    /// The same for the bulk copies that complete on each mbarrier.
    pub mbarriers: [u32; MAX_MBARRIERS],
}

impl Default for Clock {
    fn default() -> Self {
        Self::at(0)
    }
}

impl Clock {
    fn at(epoch: u32) -> Self {
        Self { warps: [epoch; 32], fenced: [epoch; 32], mbarriers: [epoch; MAX_MBARRIERS] }
    }

    pub fn join(&mut self, other: &Self) {
        let join =
            |ours: &mut [u32], theirs: &[u32]| ours.iter_mut().zip(theirs).for_each(|(a, b)| *a = *b.max(a));
        join(&mut self.warps, &other.warps);
        join(&mut self.fenced, &other.fenced);
        join(&mut self.mbarriers, &other.mbarriers);
    }
}

#[derive(Clone, Default)]
pub struct WarpClock {
    pub epoch: u32,
    pub known: Clock,
    /// The least of `known.warps`: any thread's access from before it is ordered.
    pub floor: u32,
}

pub struct Clocks {
    now: u32,
    /// The running block's first epoch.
    pub start: u32,
    pub warps: Vec<WarpClock>,
}

impl Clocks {
    pub fn new(warps: usize) -> Self {
        Self { now: 0, start: 0, warps: vec![WarpClock::default(); warps] }
    }

    pub fn start_block(&mut self) {
        self.start = self.tick();
        self.warps.fill(WarpClock { epoch: self.start, known: Clock::at(self.start), floor: self.start });
    }

    /// Whether so many epochs are used that the next block should start from a fresh counter.
    pub fn worn(&self) -> bool {
        self.now > 1 << (EPOCH_BITS - 4)
    }

    pub fn exhausted(&self) -> bool {
        self.now > 3 << (EPOCH_BITS - 2)
    }

    pub fn now(&self) -> u32 {
        self.now
    }

    pub fn tick(&mut self) -> u32 {
        self.now += 1;
        self.now
    }

    /// Starts a warp's next epoch, and gives it.
    pub fn renew(&mut self, warp: usize) -> u32 {
        self.warps[warp].epoch = self.tick();
        self.now
    }

    /// Adds all that a warp has done or knows of to `into`.
    pub fn release(&mut self, warp: usize, into: &mut Clock) {
        let epoch = self.renew(warp);
        into.join(&self.warps[warp].known);
        into.warps[warp] = epoch;
    }

    pub fn acquire(&mut self, warp: usize, from: &Clock) {
        let count = self.warps.len();
        let clock = &mut self.warps[warp];
        clock.known.join(from);
        clock.floor = clock.known.warps[..count].iter().copied().min().unwrap_or(0);
    }

    /// Shows the asynchronous units the warp's own writes, and all those that it is ordered after.
    pub fn fence_proxy(&mut self, warp: usize) {
        let epoch = self.renew(warp);
        let clock = &mut self.warps[warp];
        clock.known.fenced = clock.known.warps;
        clock.known.fenced[warp] = epoch;
    }

    /// Orders the lanes of a warp with each other.
    pub fn synchronise_lanes(&mut self, warp: usize) {
        self.warps[warp].known.warps[warp] = self.renew(warp);
    }
}
