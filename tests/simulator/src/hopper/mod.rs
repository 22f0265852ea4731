//! The state behind Hopper's asynchronous instructions. The instructions themselves are in `isa`.

pub mod mbarrier;
pub mod products;
pub mod tensor_map;

use crate::fault::{Result, ensure};
use crate::machine::Kernel;
use crate::machine::shared::Ticket;
use mbarrier::Mbarriers;
use products::Products;

/// Where a 16-byte chunk lies under a swizzle of `span` bytes. A span of 16 is no swizzle.
pub fn swizzle(address: u32, span: u32) -> u32 {
    address ^ address >> 3 & (span - 16)
}

/// A bulk store that may still be reading shared memory.
pub struct BulkStore {
    pub lane: usize,
    pub group: u32,
    pub ticket: Ticket,
}

#[derive(Default)]
pub struct WarpState {
    pub products: Products,
    pub stores: Vec<BulkStore>,
    /// How many bulk groups each lane has committed.
    pub store_groups: [u32; 32],
    /// Registers for each thread, as `setmaxnreg` leaves them.
    pub registers: u32,
}

impl WarpState {
    pub fn new(kernel: &Kernel) -> Self {
        Self {
            products: Products::new(kernel),
            registers: kernel.entry_registers().unwrap_or(0),
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub struct BlockState {
    pub mbarriers: Mbarriers,
    /// What warps have given up with `setmaxnreg`, in registers for each thread of one warp.
    pub spare_registers: u32,
}

/// Shared memory goes to another block when this one ends, so nothing may still be using it.
pub fn check_finished<'a>(block: &BlockState, warps: impl Iterator<Item = &'a WarpState>) -> Result {
    let warps: Vec<_> = warps.collect();
    for (index, warp) in warps.iter().enumerate() {
        ensure!(warp.stores.is_empty(), Race, "race: warp {index} exits with no wait for its bulk store");
        ensure!(warp.products.is_idle(), Race, "race: warp {index} exits with no wait for its wgmma");
        let leader = index / 4 * 4;
        let alike = warp.products.history == warps[leader].products.history;
        ensure!(alike, IllegalInstruction, "warps {leader} and {index} of a warpgroup ran different wgmma");
    }
    block.mbarriers.check_finished()
}
