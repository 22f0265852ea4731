//! A warp's loads and stores, in any state space.

use super::global::Access;
use super::registers::{Mask, POISON, Register, Registers, each_lane, lanes};
use super::shared::Thread;
use super::{Block, Warp};
use crate::counters::Counter;
use crate::fault::{Result, ensure, fail};
use crate::ptx::Space;

/// Up to 16 bytes for each lane.
pub type Data = [[u32; 4]; 32];

const WINDOWED: [Space; 3] = [Space::Shared, Space::Local, Space::Param];

/// Where a state space starts among generic addresses.
pub fn window(space: Space) -> u64 {
    WINDOWED.iter().position(|&windowed| windowed == space).map_or(0, |index| (index as u64 + 1) << 32)
}

pub fn space_of(generic: u64) -> Space {
    WINDOWED.get(((generic >> 32) as usize).wrapping_sub(1)).copied().unwrap_or(Space::Global)
}

#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Register,
    pub offset: i64,
}

impl Address {
    #[inline]
    pub fn wide(&self, registers: &Registers) -> [u64; 32] {
        let base = self.base.read(registers);
        each_lane(|lane| base[lane].wrapping_add_signed(self.offset))
    }

    pub fn generic(&self, registers: &Registers) -> [u64; 32] {
        self.wide(registers).map(|address| address.wrapping_add(window(self.space)))
    }

    /// Addresses within a window, which are 32 bits wide.
    #[inline]
    pub fn narrow(&self, registers: &Registers) -> [u32; 32] {
        let base = &registers[self.base.slot];
        each_lane(|lane| base[lane].wrapping_add(self.offset as u32))
    }

    /// The addresses of an operand that has to be in shared memory.
    pub fn shared(&self, registers: &Registers, mask: Mask) -> Result<[u32; 32]> {
        if self.space == Space::Generic {
            let addresses = self.wide(registers);
            for_lanes(mask, |lane| {
                let address = addresses[lane];
                ensure!(
                    space_of(address) == Space::Shared,
                    OutOfBounds,
                    "{address:#x} is not in shared memory"
                );
                Ok(())
            })?;
        }
        Ok(self.narrow(registers))
    }

    /// Splits the lanes by the state space that they reach.
    pub fn spaces(&self, registers: &Registers, mask: Mask) -> impl Iterator<Item = (Space, Mask)> + use<> {
        let mut parts = [(self.space, mask), (Space::Shared, 0), (Space::Local, 0), (Space::Param, 0)];
        if self.space == Space::Generic {
            parts[0] = (Space::Global, 0);
            let addresses = self.wide(registers);
            lanes(mask)
                .for_each(|lane| parts[(window(space_of(addresses[lane])) >> 32) as usize].1 |= 1 << lane);
        }
        parts.into_iter().filter(|&(_, mask)| mask != 0)
    }
}

/// Does something in each lane, and says in which lane it failed.
#[inline(always)]
pub fn for_lanes(mask: Mask, mut work: impl FnMut(usize) -> Result) -> Result {
    for lane in lanes(mask) {
        work(lane).map_err(|fault| fault.in_lane(lane))?;
    }
    Ok(())
}

#[inline]
pub fn check_aligned(address: u64, align: usize) -> Result {
    let aligned = address & (align as u64 - 1) == 0;
    ensure!(aligned, Misaligned, "address {address:#x} is misaligned: not a multiple of {align}");
    Ok(())
}

fn within(space: &str, address: u32, size: usize, total: usize) -> Result<usize> {
    check_aligned(address.into(), size)?;
    let inside = address as usize + size <= total;
    ensure!(inside, OutOfBounds, "access of {size} bytes is out of bounds at {space} address {address:#x}");
    Ok(address as usize)
}

impl Warp {
    pub fn thread(&self, lane: usize) -> Thread {
        Thread { warp: self.index, lane }
    }

    fn local(&mut self, lane: usize, address: u32, size: usize) -> Result<&mut [Option<u8>]> {
        let frame = self.local.len() / 32;
        let start = lane * frame + within("local", address, size, frame)?;
        Ok(&mut self.local[start..start + size])
    }

    pub fn load(
        &mut self,
        block: &mut Block<'_>,
        mask: Mask,
        from: &Address,
        size: usize,
        access: Access<'_>,
        into: &mut Data,
    ) -> Result {
        for (space, mask) in from.spaces(&self.registers, mask) {
            let offsets = from.narrow(&self.registers);
            match space {
                Space::Shared => {
                    block.shared.load(self.index, mask, &offsets, size, false, into)?;
                    block.count_bank_conflicts(mask, &offsets, size);
                }
                Space::Param => {
                    let parameters = &block.launch.parameters;
                    let uniform = offsets == [offsets[0]; 32];
                    for_lanes(if uniform { 1 } else { mask }, |lane| {
                        let start = within("parameter", offsets[lane], size, parameters.len())?;
                        bytemuck::bytes_of_mut(&mut into[lane])[..size]
                            .copy_from_slice(&parameters[start..][..size]);
                        Ok(())
                    })?;
                    if uniform {
                        *into = [into[0]; 32];
                    }
                }
                Space::Local => for_lanes(mask, |lane| {
                    // Compilers copy structures whole, padding and all, so part of a read may be unwritten.
                    let bytes = self.local(lane, offsets[lane], size)?;
                    let written = bytes.iter().any(Option::is_some);
                    ensure!(
                        written,
                        Unwritten,
                        "read of unwritten memory at local address {:#x}",
                        offsets[lane]
                    );
                    let into = bytemuck::bytes_of_mut(&mut into[lane]);
                    into.iter_mut().zip(bytes).for_each(|(to, from)| *to = from.unwrap_or(POISON as u8));
                    Ok(())
                })?,
                _ => {
                    let addresses = from.wide(&self.registers);
                    for_lanes(mask, |lane| {
                        block.load_global(addresses[lane], size, &mut into[lane])?;
                        block.watch(self.thread(lane), addresses[lane], size, access)
                    })?;
                    if space == Space::Global {
                        block.count_sectors(Counter::GlobalBytesRead, mask, &addresses, size);
                    }
                }
            }
        }
        Ok(())
    }

    pub fn store(
        &mut self,
        block: &mut Block<'_>,
        mask: Mask,
        to: &Address,
        size: usize,
        is_strong: bool,
        data: &Data,
    ) -> Result {
        let bytes = |lane: usize| &bytemuck::bytes_of(&data[lane])[..size];
        for (space, mask) in to.spaces(&self.registers, mask) {
            let offsets = to.narrow(&self.registers);
            match space {
                Space::Shared => {
                    for_lanes(mask, |lane| {
                        block.shared.store(self.thread(lane), offsets[lane], bytes(lane))
                    })?;
                    block.count_bank_conflicts(mask, &offsets, size);
                }
                Space::Local => for_lanes(mask, |lane| {
                    let local = self.local(lane, offsets[lane], size)?;
                    local.iter_mut().zip(bytes(lane)).for_each(|(to, &from)| *to = Some(from));
                    Ok(())
                })?,
                Space::Global => {
                    let addresses = to.wide(&self.registers);
                    for_lanes(mask, |lane| {
                        let address = addresses[lane];
                        check_aligned(address, size)?;
                        let access = if is_strong { Access::StrongWrite } else { Access::Write(bytes(lane)) };
                        block.watch(self.thread(lane), address, size, access)?;
                        let allocation = block.global.allocation(address)?;
                        match size {
                            ..4 => allocation.write(address, bytes(lane)),
                            _ => allocation.write_words(address, &data[lane][..size / 4]),
                        }
                    })?;
                    block.count_sectors(Counter::GlobalBytesWritten, mask, &addresses, size);
                }
                _ => fail!(OutOfBounds, "a store to read-only {space:?} memory"),
            }
        }
        Ok(())
    }
}

impl Block<'_> {
    #[inline]
    pub fn load_global(&mut self, address: u64, size: usize, into: &mut [u32; 4]) -> Result {
        check_aligned(address, size)?;
        let allocation = self.global.allocation(address)?;
        match size {
            16 => allocation.read_words(address, into),
            8 => allocation.read_words(address, &mut into[..2]),
            4 => allocation.read_words(address, &mut into[..1]),
            _ => allocation.read(address, &mut bytemuck::bytes_of_mut(into)[..size]),
        }
    }
}
