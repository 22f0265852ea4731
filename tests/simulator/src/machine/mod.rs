//! The machine that runs a decoded kernel: each block in turn until it ends or sleeps, and in a block each warp in turn
//! until it has to wait.

pub mod access;
pub mod barriers;
pub mod clocks;
pub mod global;
pub mod handover;
pub mod overlap;
pub mod registers;
mod scheduler;
pub mod shared;
mod traffic;

use crate::counters::Counts;
use crate::fault::Result;
use crate::hopper;
use crate::isa::async_copy::PendingCopies;
use crate::memory::Memory;
use barriers::Barriers;
use registers::{Mask, Registers, Slot};
pub use scheduler::run;
use shared::Shared;

pub type Compute = Box<dyn Fn(&mut Registers, Mask) + Send + Sync>;
pub type Effect<T = ()> = Box<dyn Fn(&mut Warp, &mut Block<'_>, Mask) -> Result<T> + Send + Sync>;

/// What the scheduler has to know about an instruction. The rest is in the closure.
pub enum Op {
    /// Touches registers only.
    Compute(Compute),
    Effect(Effect),
    /// Runs once the lanes named in a register have all arrived, or without one, all the live lanes.
    Collective(Option<Slot>, Effect),
    /// Is tried again until it gives `true`.
    Wait(Effect<bool>),
    /// Lets other blocks run.
    Sleep,
    Branch(u32),
    Switch(Slot, Box<[u32]>),
    Exit,
}

/// A predicate, or its negation.
#[derive(Clone, Copy)]
pub struct Condition {
    pub slot: Slot,
    pub negated: bool,
}

impl Condition {
    #[inline]
    pub fn holds(self, registers: &Registers) -> Mask {
        if self.negated { !registers.holds(self.slot) } else { registers.holds(self.slot) }
    }
}

pub struct Instruction {
    pub op: Op,
    pub guard: Option<Condition>,
    /// Of the lanes that have diverged, those at the lowest rank run first, which makes them meet again.
    pub rank: u32,
    pub in_loop: bool,
    pub line: u32,
    /// Kept to check the registers that `wgmma` holds.
    pub reads: Box<[Slot]>,
    pub writes: Box<[Slot]>,
    pub is_move: bool,
}

/// A special register's value, from the launch, the block's coordinates and the thread's number.
pub type Special = fn(&Launch, [u32; 3], u32) -> u32;

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub code: Vec<Instruction>,
    pub slots: u32,
    pub constants: Vec<(Slot, u32)>,
    pub specials: Vec<(Slot, Special)>,
    /// The offset and size of each parameter.
    pub parameters: Vec<(usize, usize)>,
    /// Static shared memory, padded up to where the dynamic part starts.
    pub shared_bytes: u32,
    pub local_bytes: u32,
    /// The narrowest access that can reach shared memory, up to 4 bytes: races are tracked at this grain.
    pub shared_grain: u32,
    pub required_block: Option<[u32; 3]>,
    pub max_threads: Option<u32>,
    pub max_registers: Option<u32>,
    /// How many blocks must fit on a multiprocessor.
    pub min_blocks: u32,
    pub has_wgmma: bool,
}

impl Kernel {
    fn bounded_threads(&self) -> Option<u32> {
        self.required_block.map(|block| block.into_iter().fold(1, u32::saturating_mul)).or(self.max_threads)
    }

    /// The most threads that a block can have. Registers are shared out by warpgroup, in eights.
    pub fn thread_limit(&self) -> u32 {
        let by_registers =
            self.max_registers.map(|count| 65536 / count.max(1).next_multiple_of(8) / 128 * 128);
        self.bounded_threads().into_iter().chain(by_registers).fold(1024, u32::min)
    }

    /// The registers that each thread may start with, if the kernel's bounds say.
    pub fn entry_registers(&self) -> Option<u32> {
        let threads = self.bounded_threads().map(|threads| threads.clamp(1, 1024).next_multiple_of(128));
        self.max_registers
            .or(threads.map(|threads| (65536 / threads / self.min_blocks.max(1) / 8 * 8).min(256)))
    }
}

pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: u32,
    pub parameters: Vec<u8>,
}

impl Launch {
    pub fn threads(&self) -> u32 {
        self.block.iter().product()
    }

    pub fn thread_coordinates(&self, thread: u32) -> [u32; 3] {
        let [x, y, _] = self.block;
        [thread % x, thread / x % y, thread / x / y]
    }
}

/// What a warp keeps to itself.
pub struct Warp {
    pub index: usize,
    pub registers: Registers,
    /// The lanes that have not exited.
    pub live: Mask,
    /// Each lane's local memory in turn; `None` until written.
    pub local: Vec<Option<u8>>,
    pub copies: PendingCopies,
    pub hopper: hopper::WarpState,
}

/// What the warps of a block have in common.
pub struct Block<'a> {
    pub launch: &'a Launch,
    pub global: &'a mut Memory,
    pub shadow: global::Shadow,
    pub handover: handover::Handover,
    pub overlap: overlap::Overlap<'a>,
    pub shared: Shared,
    pub barriers: Barriers,
    pub hopper: hopper::BlockState,
    pub counts: Counts,
    /// Whether the running instruction is inside a loop.
    pub in_loop: bool,
    pub strict: bool,
}
