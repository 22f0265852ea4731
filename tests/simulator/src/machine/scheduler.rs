//! Runs a launch: picks the next block, within it the next warp, and within that the next group of lanes.

use std::collections::VecDeque;
use std::mem::swap;

use super::barriers::Barriers;
use super::overlap::{self, Guarantees, Overlap};
use super::registers::{ALL_LANES, Mask, Registers, each_lane, lanes};
use super::shared::Shared;
use super::{Block, Kernel, Launch, Op, Warp, handover};
use crate::counters::{Counter, Counts};
use crate::fault::{Kind, Result, ensure, fail};
use crate::hopper;
use crate::memory::{Footprint, Memory};
use crate::settings;

/// A warp gives way after this many branches, so that one that spins lets the others run.
const BRANCHES_IN_A_TURN: u32 = 1 << 12;
/// A block that needs more such turns is taken never to end.
const LONGEST_BLOCK: u32 = 1 << 14;
/// So is one that sleeps more often.
const MOST_SLEEPS: u32 = 1 << 18;

/// Lanes of one warp that are at the same instruction.
#[derive(Clone, Copy)]
struct Group {
    pc: usize,
    mask: Mask,
    stalled: bool,
}

struct Task {
    warp: Warp,
    groups: Vec<Group>,
}

#[derive(PartialEq)]
enum Stop {
    Regroup,
    Stalled,
    TurnOver,
    Asleep,
}

/// Runs a launch, which may start while those `ahead` of it still run.
pub fn run(
    kernel: &Kernel,
    launch: &Launch,
    ahead: &[&Footprint],
    memory: &mut Memory,
    counts: &mut Counts,
) -> Result<Guarantees> {
    let mut block = Block {
        launch,
        global: memory,
        shadow: Default::default(),
        handover: Default::default(),
        overlap: Overlap::new(ahead),
        shared: shared_memory(kernel, launch),
        barriers: Barriers::default(),
        hopper: Default::default(),
        counts: Counts::default(),
        in_loop: false,
        strict: settings::strict()?,
    };
    block.counts[Counter::Launches] = 1;
    block.counts[Counter::DependentLaunches] = u64::from(!ahead.is_empty());
    let outcome = run_blocks(kernel, &mut block);
    *counts = block.counts;
    outcome.map(|()| block.overlap.guarantees)
}

/// A new block starts whenever there is room for it, and otherwise the one that has slept longest goes on.
fn run_blocks(kernel: &Kernel, block: &mut Block<'_>) -> Result {
    let [x, y, z] = block.launch.grid.map(u64::from);
    let (mut unstarted, room) = (0..(x * y * z).min(settings::block_limit()?), settings::resident_blocks()?);
    let (mut running, mut asleep) = (Progress::new(kernel, block.launch), VecDeque::<Sleeper>::new());
    loop {
        if let Some(number) = ((asleep.len() as u64) < room).then(|| unstarted.next()).flatten() {
            running.start(
                kernel,
                block,
                number,
                [number % x, number / x % y, number / x / y].map(|n| n as u32),
            );
        } else if let Some(mut sleeper) = asleep.pop_front() {
            sleeper.swap(&mut running, block);
        } else {
            return Ok(());
        }
        let has_ended = running.resume(kernel, block);
        let place = running.place;
        if !has_ended.map_err(|fault| fault.at(format_args!("kernel `{}`, block {place:?}", kernel.name)))? {
            let mut sleeper = Sleeper::default();
            sleeper.swap(&mut running, block);
            asleep.push_back(sleeper);
            // The sleeper has taken the registers and shared memory, so a block that starts next needs others.
            if !unstarted.is_empty() && (asleep.len() as u64) < room {
                (running, block.shared) =
                    (Progress::new(kernel, block.launch), shared_memory(kernel, block.launch));
            }
        }
    }
}

fn shared_memory(kernel: &Kernel, launch: &Launch) -> Shared {
    let warps = launch.threads().div_ceil(32) as usize;
    Shared::new(kernel.shared_bytes + launch.dynamic_shared_bytes, kernel.shared_grain, warps)
}

/// How far a block has come.
#[derive(Default)]
struct Progress {
    place: [u32; 3],
    tasks: Vec<Task>,
    long_turns: u32,
    sleeps: u32,
}

/// All that is a block's own, while others run.
#[derive(Default)]
struct Sleeper {
    progress: Progress,
    shared: Option<Shared>,
    barriers: Barriers,
    hopper: hopper::BlockState,
    handover: handover::BlockState,
    overlap: overlap::BlockState,
}

impl Sleeper {
    fn swap(&mut self, running: &mut Progress, block: &mut Block<'_>) {
        swap(&mut self.progress, running);
        swap(self.shared.get_or_insert_with(|| Shared::new(0, 4, 0)), &mut block.shared);
        swap(&mut self.barriers, &mut block.barriers);
        swap(&mut self.hopper, &mut block.hopper);
        swap(&mut self.handover, &mut block.handover.own);
        swap(&mut self.overlap, &mut block.overlap.own);
    }
}

impl Progress {
    fn new(kernel: &Kernel, launch: &Launch) -> Self {
        let tasks = (0..launch.threads().div_ceil(32) as usize).map(|index| Task::new(kernel, index));
        Self { tasks: tasks.collect(), ..Self::default() }
    }

    fn start(&mut self, kernel: &Kernel, block: &mut Block<'_>, number: u64, place: [u32; 3]) {
        (self.place, self.long_turns, self.sleeps) = (place, 0, 0);
        block.counts[Counter::Blocks] += 1;
        block.handover.start_block(number as u32 + 1);
        block.shared.start_block();
        block.hopper = Default::default();
        block.barriers.start_block(self.tasks.len());
        self.tasks.iter_mut().for_each(|task| task.start_block(kernel, block.launch, place));
    }

    /// Runs the block until it ends, which gives `true`, or until a warp of it sleeps.
    fn resume(&mut self, kernel: &Kernel, block: &mut Block<'_>) -> Result<bool> {
        let Self { tasks, long_turns, sleeps, .. } = self;
        while tasks.iter().any(|task| task.warp.live != 0) {
            let (executed, slept) = (block.counts[Counter::Instructions], *sleeps);
            for task in tasks.iter_mut().filter(|task| task.warp.live != 0) {
                let stop = task.take_turn(kernel, block)?;
                *long_turns += u32::from(stop == Stop::TurnOver);
                *sleeps += u32::from(stop == Stop::Asleep);
            }
            if *long_turns > LONGEST_BLOCK || *sleeps > MOST_SLEEPS || block.shared.clocks.exhausted() {
                fail!(Deadlock, "deadlock: the block does not end; {}", whereabouts(kernel, block, tasks));
            }
            if block.counts[Counter::Instructions] == executed {
                fail!(Deadlock, "deadlock: every thread is waiting; {}", whereabouts(kernel, block, tasks));
            }
            if *sleeps > slept {
                return Ok(false);
            }
        }
        block.overlap.end_block();
        hopper::check_finished(&block.hopper, tasks.iter().map(|task| &task.warp.hopper)).map(|()| true)
    }
}

fn whereabouts(kernel: &Kernel, block: &Block<'_>, tasks: &[Task]) -> String {
    let places = tasks.iter().flat_map(|task| {
        task.groups.iter().map(|group| {
            let line = kernel.code[group.pc].line;
            format!("warp {} lanes {:#010x} at PTX line {line}", task.warp.index, group.mask)
        })
    });
    places.chain(block.hopper.mbarriers.describe()).collect::<Vec<_>>().join(", ")
}

impl Task {
    fn new(kernel: &Kernel, index: usize) -> Self {
        let mut registers = Registers::new(kernel.slots);
        for &(slot, value) in &kernel.constants {
            registers[slot] = [value; 32];
        }
        let local = vec![None; 32 * kernel.local_bytes as usize];
        Self {
            warp: Warp {
                index,
                registers,
                live: 0,
                local,
                copies: Default::default(),
                hopper: Default::default(),
            },
            groups: Vec::new(),
        }
    }

    fn start_block(&mut self, kernel: &Kernel, launch: &Launch, place: [u32; 3]) {
        let warp = &mut self.warp;
        let first = 32 * warp.index as u32;
        warp.live = ALL_LANES >> (first + 32).saturating_sub(launch.threads());
        for &(slot, special) in &kernel.specials {
            warp.registers[slot] = each_lane(|lane| special(launch, place, first + lane as u32));
        }
        warp.local.fill(None);
        warp.copies = Default::default();
        warp.hopper = hopper::WarpState::new(kernel);
        self.groups = vec![Group { pc: 0, mask: warp.live, stalled: false }];
    }

    fn take_turn(&mut self, kernel: &Kernel, block: &mut Block<'_>) -> Result<Stop> {
        self.groups.iter_mut().for_each(|group| group.stalled = false);
        let mut branches_left = BRANCHES_IN_A_TURN;
        let rank = |group: &Group| kernel.code[group.pc].rank;
        loop {
            let ready = self.groups.iter().enumerate().filter(|(_, group)| !group.stalled);
            let Some((index, _)) = ready.min_by_key(|(_, group)| rank(group)) else {
                return Ok(Stop::Stalled);
            };
            let mut group = self.groups.swap_remove(index);
            let horizon = self.groups.iter().map(rank).filter(|&other| other > rank(&group)).min();
            let stop =
                self.advance(kernel, block, &mut group, horizon.unwrap_or(u32::MAX), &mut branches_left);
            let stop = stop.map_err(|fault| {
                let lane = fault.lane().unwrap_or(group.mask.trailing_zeros() as usize);
                let (line, thread) = (kernel.code[group.pc].line, 32 * self.warp.index + lane);
                fault.at(format_args!("thread {thread}, PTX line {line}"))
            })?;
            self.add(Group { stalled: stop == Stop::Stalled, ..group });
            if matches!(stop, Stop::TurnOver | Stop::Asleep) {
                return Ok(stop);
            }
        }
    }

    fn add(&mut self, group: Group) {
        match self.groups.iter_mut().find(|other| other.pc == group.pc) {
            _ if group.mask == 0 => {}
            Some(other) => *other = Group { mask: other.mask | group.mask, stalled: false, ..group },
            None => self.groups.push(group),
        }
    }

    /// Moves some of a group's lanes to another instruction.
    fn split(&mut self, group: &mut Group, mask: Mask, pc: usize) {
        group.mask &= !mask;
        self.add(Group { pc, mask, stalled: false });
    }

    /// Runs a group until it splits, has to wait, or catches up with the lanes at rank `horizon`.
    fn advance(
        &mut self,
        kernel: &Kernel,
        block: &mut Block<'_>,
        group: &mut Group,
        horizon: u32,
        branches_left: &mut u32,
    ) -> Result<Stop> {
        loop {
            let instruction = &kernel.code[group.pc];
            if instruction.rank >= horizon {
                return Ok(Stop::Regroup);
            }
            let warp = &mut self.warp;
            let mask =
                instruction.guard.map_or(group.mask, |guard| group.mask & guard.holds(&warp.registers));
            if kernel.has_wgmma && mask != 0 {
                warp.hopper.products.observe(instruction)?;
            }
            let (mut next, mut stop) = (group.pc + 1, None);
            match &instruction.op {
                _ if mask == 0 => {}
                Op::Compute(compute) => compute(&mut warp.registers, mask),
                Op::Effect(effect) => {
                    block.in_loop = instruction.in_loop;
                    effect(warp, block, mask)?;
                }
                Op::Collective(..) | Op::Wait(_) if mask != group.mask => {
                    self.split(group, group.mask & !mask, next);
                    return Ok(Stop::Regroup);
                }
                Op::Collective(members, effect) => {
                    let needed = members.map_or(Ok(ALL_LANES), |slot| named(&warp.registers[slot], mask))?;
                    if needed & warp.live & !mask != 0 {
                        return Ok(Stop::Stalled);
                    }
                    block.in_loop = instruction.in_loop;
                    effect(warp, block, mask)?;
                }
                Op::Wait(is_over) => {
                    if !is_over(warp, block, mask)? {
                        return Ok(Stop::Stalled);
                    }
                }
                Op::Sleep => stop = Some(Stop::Asleep),
                Op::Branch(target) => {
                    if mask == group.mask {
                        next = *target as usize;
                    } else {
                        self.split(group, mask, *target as usize);
                    }
                    *branches_left -= 1;
                    if *branches_left == 0 {
                        stop = Some(Stop::TurnOver);
                    } else if !self.groups.is_empty() {
                        stop = Some(Stop::Regroup);
                    }
                }
                Op::Switch(index, targets) => {
                    let indices = warp.registers[*index];
                    if let Some(lane) = lanes(mask).find(|&lane| indices[lane] as usize >= targets.len()) {
                        let message = format!("branch index {} is past its table", indices[lane]);
                        return Err(Kind::IllegalInstruction.because(message).in_lane(lane));
                    }
                    for lane in lanes(mask) {
                        self.split(group, 1 << lane, targets[indices[lane] as usize] as usize);
                    }
                    stop = Some(Stop::Regroup);
                }
                Op::Exit => {
                    warp.live &= !mask;
                    group.mask &= !mask;
                    if warp.live == 0 {
                        block.barriers.exit(warp.index, &mut block.shared.clocks);
                    }
                    stop = Some(Stop::Regroup);
                }
            }
            block.counts[Counter::Instructions] += 1;
            group.pc = next;
            if let Some(stop) = stop {
                return Ok(stop);
            }
        }
    }
}

/// All the lanes that the member masks of the active lanes name.
fn named(members: &[Mask; 32], active: Mask) -> Result<Mask> {
    if *members == [ALL_LANES; 32] {
        return Ok(ALL_LANES);
    }
    lanes(active).try_fold(0, |all, lane| {
        let mask = members[lane];
        ensure!(mask & 1 << lane != 0, IllegalInstruction, "lane {lane} is not in its member mask {mask:#x}");
        Ok(all | mask)
    })
}
