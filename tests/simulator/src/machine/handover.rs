//! Orders the blocks of one launch by fences and atomics, as when the last block to arrive finishes a sum.
//!
//! A block *releases* the accesses that a fence has covered, by a strong write to a flag. A later warp
//! *observes* the flag by a strong read, and *acquires* those accesses by a fence of its own. Blocks run in turn,
//! so an observer sees every earlier block's release.

use rustc_hash::FxHashMap;

use super::clocks::Clocks;

/// For each warp of a block, the first epoch that is not covered.
type Epochs = [u32; 32];

/// Which halves of a fence an instruction has, at the scope of the device or wider.
#[derive(Clone, Copy, Default)]
pub struct Fence {
    pub releases: bool,
    pub acquires: bool,
}

/// The releases through a flag by all blocks up to one.
#[derive(Clone, Copy, PartialEq)]
struct Releases {
    flag: u64,
    last_block: u32,
}

/// The point at which a warp of the running block learnt of something, or did it.
#[derive(Clone, Copy)]
struct Notice<T = Releases> {
    of: T,
    warp: usize,
    epoch: u32,
}

impl<T> Notice<T> {
    fn precedes(&self, warp: usize, clocks: &Clocks) -> bool {
        self.warp == warp || self.epoch < clocks.warps[warp].known.warps[self.warp]
    }
}

#[derive(Default)]
struct Flag {
    by_block: FxHashMap<u32, Epochs>,
    /// What those blocks had themselves acquired through other flags.
    inherited: Vec<Releases>,
}

#[derive(Default)]
pub struct Handover {
    /// The running block, counted from 1.
    pub block: u32,
    flags: FxHashMap<u64, Flag>,
    fences: Vec<Notice<Epochs>>,
    observed: Vec<Notice>,
    acquired: Vec<Notice>,
}

fn note(notices: &mut Vec<Notice>, new: Notice) {
    if !notices.iter().any(|old| (old.of, old.warp) == (new.of, new.warp)) {
        notices.push(new);
    }
}

impl Handover {
    pub fn start_block(&mut self) {
        self.block += 1;
        self.fences.clear();
        self.observed.clear();
        self.acquired.clear();
    }

    pub fn fence(&mut self, fence: Fence, warp: usize, clocks: &mut Clocks) {
        if fence.releases {
            let (epoch, mut covered) = (clocks.renew(warp), clocks.warps[warp].known.warps);
            covered[warp] = epoch;
            self.fences.push(Notice { of: covered, warp, epoch });
        }
        for notice in self.observed.iter().filter(|notice| fence.acquires && notice.precedes(warp, clocks)) {
            note(&mut self.acquired, Notice { warp, epoch: clocks.warps[warp].epoch, ..*notice });
        }
    }

    pub fn observe(&mut self, flag: u64, warp: usize, clocks: &Clocks) {
        let Some(Flag { inherited, .. }) = self.flags.get(&flag) else { return };
        for &of in inherited.iter().chain([&Releases { flag, last_block: self.block }]) {
            note(&mut self.observed, Notice { of, warp, epoch: clocks.warps[warp].epoch });
        }
    }

    pub fn release(&mut self, flag: u64, warp: usize, clocks: &Clocks) {
        for fence in self.fences.iter().filter(|fence| fence.precedes(warp, clocks)) {
            let covered = self.flags.entry(flag).or_default().by_block.entry(self.block).or_default();
            covered.iter_mut().zip(fence.of).for_each(|(covered, epoch)| *covered = epoch.max(*covered));
        }
        let Some(entry) = self.flags.get_mut(&flag) else { return };
        for notice in self.acquired.iter().filter(|notice| notice.precedes(warp, clocks)) {
            if notice.of.flag != flag {
                entry
                    .inherited
                    .retain(|old| old.flag != notice.of.flag || old.last_block > notice.of.last_block);
                entry.inherited.push(notice.of);
            }
        }
    }

    /// Whether a warp comes after the other blocks' strong writes to a flag, and so may reset it.
    pub fn has_observed(&self, flag: u64, warp: usize, clocks: &Clocks) -> bool {
        self.observed.iter().any(|notice| notice.of.flag == flag && notice.precedes(warp, clocks))
    }

    /// Whether a warp has acquired a release by a block that `covers` what is wanted.
    #[inline(always)]
    pub fn has_acquired(
        &self,
        block: u32,
        covers: impl Fn(&Epochs) -> bool,
        warp: usize,
        clocks: &Clocks,
    ) -> bool {
        if self.acquired.is_empty() {
            return false;
        }
        let notices = self.acquired.iter().filter(|notice| notice.precedes(warp, clocks));
        let mut releases = notices.map(|notice| notice.of).filter(|of| block <= of.last_block);
        releases.any(|of| self.flags[&of.flag].by_block.get(&block).is_some_and(&covers))
    }
}
