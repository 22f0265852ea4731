//! Orders the blocks of one launch by fences and atomics, as when the last block to arrive finishes a sum.
//!
//! A block *releases* the accesses that a fence has covered, by a strong write to a flag. A later warp
//! *observes* the flag by a strong read, and *acquires* those accesses by a fence of its own. Blocks take
//! turns, so an observer sees every release so far.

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

/// The first so many releases through a flag.
#[derive(Clone, Copy)]
struct Releases {
    flag: u64,
    count: usize,
}

impl Releases {
    fn includes(self, other: Self) -> bool {
        self.flag == other.flag && self.count >= other.count
    }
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
    count: usize,
    /// What each block has released in all, after each of its releases, with the count before that one.
    by_block: FxHashMap<u32, Vec<(usize, Epochs)>>,
    /// What those blocks had themselves acquired through other flags.
    inherited: Vec<Releases>,
}

#[derive(Default)]
pub struct Handover {
    flags: FxHashMap<u64, Flag>,
    pub own: BlockState,
}

/// What belongs to the running block.
#[derive(Default)]
pub struct BlockState {
    /// Counted from 1.
    pub number: u32,
    fences: Vec<Notice<Epochs>>,
    observed: Vec<Notice>,
    acquired: Vec<Notice>,
}

fn note(notices: &mut Vec<Notice>, new: Notice) {
    if !notices.iter().rev().any(|old| old.warp == new.warp && old.of.includes(new.of)) {
        notices.push(new);
    }
}

impl Handover {
    pub fn start_block(&mut self, number: u32) {
        self.own = BlockState { number, ..BlockState::default() };
    }

    pub fn fence(&mut self, fence: Fence, warp: usize, clocks: &mut Clocks) {
        if fence.releases {
            let (epoch, mut covered) = (clocks.renew(warp), clocks.warps[warp].known.warps);
            covered[warp] = epoch;
            self.own.fences.push(Notice { of: covered, warp, epoch });
        }
        for notice in
            self.own.observed.iter().filter(|notice| fence.acquires && notice.precedes(warp, clocks))
        {
            note(&mut self.own.acquired, Notice { warp, epoch: clocks.warps[warp].epoch, ..*notice });
        }
    }

    pub fn observe(&mut self, flag: u64, warp: usize, clocks: &Clocks) {
        let Some(Flag { inherited, count, .. }) = self.flags.get(&flag) else { return };
        for &of in inherited.iter().chain([&Releases { flag, count: *count }]) {
            note(&mut self.own.observed, Notice { of, warp, epoch: clocks.warps[warp].epoch });
        }
    }

    pub fn release(&mut self, flag: u64, warp: usize, clocks: &Clocks) {
        let mut covered: Option<Epochs> = None;
        for fence in self.own.fences.iter().filter(|fence| fence.precedes(warp, clocks)) {
            let covered = covered.get_or_insert_default();
            covered.iter_mut().zip(fence.of).for_each(|(covered, epoch)| *covered = epoch.max(*covered));
        }
        if let Some(mut covered) = covered {
            let Flag { count, by_block, .. } = self.flags.entry(flag).or_default();
            let history = by_block.entry(self.own.number).or_default();
            let earlier = history.last().map_or_else(Epochs::default, |last| last.1);
            covered.iter_mut().zip(earlier).for_each(|(covered, epoch)| *covered = epoch.max(*covered));
            history.push((*count, covered));
            *count += 1;
        }
        let Some(entry) = self.flags.get_mut(&flag) else { return };
        for notice in self.own.acquired.iter().filter(|notice| notice.precedes(warp, clocks)) {
            if notice.of.flag != flag && !entry.inherited.iter().any(|old| old.includes(notice.of)) {
                entry.inherited.retain(|&old| !notice.of.includes(old));
                entry.inherited.push(notice.of);
            }
        }
    }

    /// Whether a warp comes after the other blocks' strong writes to a flag, and so may reset it.
    pub fn has_observed(&self, flag: u64, warp: usize, clocks: &Clocks) -> bool {
        self.own.observed.iter().any(|notice| notice.of.flag == flag && notice.precedes(warp, clocks))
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
        if self.own.acquired.is_empty() {
            return false;
        }
        let mut tried: Option<Releases> = None;
        self.own.acquired.iter().rev().any(|notice @ &Notice { of, .. }| {
            if tried.is_some_and(|tried| tried.includes(of)) || !notice.precedes(warp, clocks) {
                return false;
            }
            tried = Some(of);
            let history = self.flags[&of.flag].by_block.get(&block).map_or(&[][..], Vec::as_slice);
            history.iter().rfind(|release| release.0 < of.count).is_some_and(|release| covers(&release.1))
        })
    }
}
