//! `cp.async.bulk`: the tensor memory accelerator's copies, of boxes or of plain ranges.

use super::decoder::Decoder;
use super::{nothing, unknown};
use crate::counters::Counter;
use crate::fault::{Result, ensure, fail};
use crate::hopper::BulkStore;
use crate::hopper::tensor_map::{Chunk, TensorMap};
use crate::machine::access::{Address, check_aligned, for_lanes, space_of};
use crate::machine::global::Access;
use crate::machine::registers::{Slot, lanes};
use crate::machine::shared::Unit;
use crate::machine::{Block, Op, Warp};
use crate::ptx::{Operand, Space, Type};

/// The global side of a copy.
enum Region {
    Box { map: Address, corner: Vec<Slot> },
    Range { start: Address, bytes: Slot },
}

fn read_map(block: &mut Block<'_>, address: u64) -> Result<TensorMap> {
    check_aligned(address, 64)?;
    let mut bytes = [0; size_of::<TensorMap>()];
    let offset = address as u32 as usize;
    match (space_of(address), block.launch.parameters.get(offset..offset + bytes.len())) {
        (Space::Global, _) => block.global.read(address, &mut bytes)?,
        (Space::Param, Some(parameter)) => bytes.copy_from_slice(parameter),
        _ => fail!(
            OutOfBounds,
            "the tensor map at {address:#x} is neither a grid constant nor in global memory"
        ),
    }
    Ok(bytemuck::pod_read_unaligned(&bytes))
}

impl Region {
    fn chunks(
        &self,
        warp: &Warp,
        block: &mut Block<'_>,
        lane: usize,
        shared: u32,
        stores: bool,
    ) -> Result<Vec<Chunk>> {
        let chunks: Vec<_> = match self {
            Self::Box { map, corner } => {
                let corner: Vec<_> = corner.iter().map(|&slot| warp.registers[slot][lane] as i32).collect();
                let legal = !stores || corner.iter().all(|&index| index >= 0);
                ensure!(legal, IllegalInstruction, "a bulk store cannot start at {corner:?}");
                read_map(block, map.generic(&warp.registers)[lane])?.chunks(&corner, shared)?
            }
            Self::Range { start, bytes } => {
                let (start, bytes) = (start.wide(&warp.registers)[lane], warp.registers[*bytes][lane]);
                check_aligned(start, 16)?;
                ensure!(
                    bytes % 16 == 0,
                    Misaligned,
                    "a bulk copy of {bytes} bytes is misaligned: not a multiple of 16"
                );
                block.shared.locate(shared, bytes as usize, 16)?;
                let chunk = |at: u32| Chunk {
                    shared: shared + at,
                    global: start.wrapping_add(at.into()),
                    inside: 16,
                };
                (0..bytes).step_by(16).map(chunk).collect()
            }
        };
        let touched = chunks.iter().filter(|chunk| chunk.inside > 0);
        let mut sectors: Vec<_> = touched.map(|chunk| chunk.global / 32).collect();
        let fewest = sectors.len().div_ceil(2);
        sectors.dedup();
        let direction = if stores { Counter::GlobalBytesWritten } else { Counter::GlobalBytesRead };
        block.counts[direction] += 32 * sectors.len() as u64;
        block.counts[Counter::UncoalescedSectors] += sectors.len().saturating_sub(fewest) as u64;
        block.counts[Counter::Tma] += 1;
        Ok(chunks)
    }
}

fn load(shared: Address, region: Region, mbarrier: Address) -> Op {
    Op::Effect(Box::new(move |warp, block, mask| {
        let (starts, mbarriers) = (shared.narrow(&warp.registers), mbarrier.narrow(&warp.registers));
        for_lanes(mask, |lane| {
            let (thread, chunks) =
                (warp.thread(lane), region.chunks(warp, block, lane, starts[lane], false)?);
            for chunk in chunks.iter().filter(|chunk| chunk.inside > 0) {
                block.watch(thread, chunk.global, chunk.inside, Access::BulkRead)?;
            }
            let barrier = block.hopper.mbarriers.find(&block.shared, thread, mbarriers[lane])?;
            let ready = barrier.fenced || !block.strict;
            ensure!(
                ready,
                Race,
                "race: no fence.mbarrier_init or fence.proxy.async after the mbarrier's init"
            );
            for chunk in &chunks {
                let mut words = [0u32; 4];
                match chunk.inside {
                    0 => {}
                    16 => block.global.allocation(chunk.global)?.read_words(chunk.global, &mut words)?,
                    part => {
                        block.global.read(chunk.global, &mut bytemuck::bytes_of_mut(&mut words)[..part])?
                    }
                }
                block.shared.write_chunk(thread, barrier.index, chunk.shared, bytemuck::cast_ref(&words))?;
            }
            barrier.complete_copy(&mut block.shared, 16 * chunks.len())
        })
    }))
}

fn store(region: Region, shared: Address) -> Op {
    Op::Effect(Box::new(move |warp, block, mask| {
        let starts = shared.narrow(&warp.registers);
        for_lanes(mask, |lane| {
            let ticket = block.shared.start_reading(Unit::BulkStore, warp.thread(lane));
            warp.hopper.stores.push(BulkStore { lane, group: warp.hopper.store_groups[lane], ticket });
            for chunk in
                region.chunks(warp, block, lane, starts[lane], true)?.iter().filter(|chunk| chunk.inside > 0)
            {
                let mut words = [[0; 4]];
                block.shared.read_chunks(ticket, &[chunk.shared], block.strict, &mut words)?;
                let bytes = &bytemuck::bytes_of(&words)[..chunk.inside];
                block.watch(warp.thread(lane), chunk.global, chunk.inside, Access::Write(bytes))?;
                block.global.write(chunk.global, bytes)?;
            }
            Ok(())
        })
    }))
}

/// A prefetch moves no value, and so races with nothing.
fn prefetch(start: Address, bytes: Slot) -> Op {
    Op::Effect(Box::new(move |warp, block, mask| {
        let starts = start.wide(&warp.registers);
        for_lanes(mask, |lane| {
            let bytes = warp.registers[bytes][lane];
            check_aligned(starts[lane], 16)?;
            ensure!(
                bytes % 16 == 0,
                Misaligned,
                "a prefetch of {bytes} bytes is misaligned: not a multiple of 16"
            );
            block.global.check(starts[lane], bytes as usize)
        })
    }))
}

impl Decoder<'_> {
    pub(super) fn bulk_copy(&mut self) -> Result<Op> {
        self.require(90)?;
        if self.take("commit_group") {
            return Ok(Op::Effect(Box::new(|warp, _, mask| {
                lanes(mask).for_each(|lane| warp.hopper.store_groups[lane] += 1);
                Ok(())
            })));
        }
        if self.take("wait_group") {
            self.take("read");
            let newest = self.immediate(0)? as u32;
            return Ok(Op::Effect(Box::new(move |warp, block, mask| {
                let groups = warp.hopper.store_groups;
                let due = |store: &mut BulkStore| {
                    mask >> store.lane & 1 != 0 && groups[store.lane] - store.group > newest
                };
                warp.hopper
                    .stores
                    .extract_if(.., due)
                    .for_each(|store| block.shared.stop_reading(store.ticket));
                Ok(())
            })));
        }
        let op = match (self.take_space(), self.take_space()) {
            (Space::Global, Space::Generic) if self.take("prefetch") && self.take("L2") => {
                if self.modifiers.contains(&"tensor") {
                    self.region(0).map(|_| nothing())?
                } else {
                    prefetch(self.address(0, Space::Global, 16)?, self.source(1, Type::U32)?.slot)
                }
            }
            (Space::Shared, Space::Global) if self.take("mbarrier::complete_tx::bytes") => {
                let (shared, region) = (self.address(0, Space::Shared, 16)?, self.region(1)?);
                load(shared, region, self.address(self.operands_used, Space::Shared, 8)?)
            }
            (Space::Global, Space::Shared) if self.take("bulk_group") => {
                store(self.region(0)?, self.address(1, Space::Shared, 16)?)
            }
            _ => return unknown(),
        };
        self.take_cache_policy().map(|()| op)
    }

    fn region(&mut self, index: usize) -> Result<Region> {
        if !self.take("tensor") {
            let start = self.address(index, Space::Global, 16)?;
            return Ok(Region::Range { start, bytes: self.source(2, Type::U32)?.slot });
        }
        self.take("tile");
        let rank = self.take_parsed(|word| word.strip_suffix('d')?.parse().ok());
        match self.operand(index)? {
            Operand::Address(parts) => match &parts[..] {
                [map, Operand::List(corner)] if rank == Some(corner.len()) => Ok(Region::Box {
                    map: self.address_of(map, Space::Generic, 16)?,
                    corner: corner
                        .iter()
                        .map(|x| Ok(self.source_of(x, Type::U32)?.slot))
                        .collect::<Result<_>>()?,
                }),
                _ => fail!(InvalidPtx, "expected a tensor map and one coordinate for each axis"),
            },
            _ => fail!(InvalidPtx, "expected an address"),
        }
    }
}
