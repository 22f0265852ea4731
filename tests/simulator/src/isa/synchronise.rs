//! Barriers, fences and the instructions by which the lanes of a warp talk to each other.

use super::atomic::integer_update;
use super::decoder::Decoder;
use super::{nothing, unknown};
use crate::fault::Result;
use crate::machine::Op;
use crate::machine::barriers::{Arrival, Tally};
use crate::machine::overlap::Overlap;
use crate::machine::registers::{Mask, POISON, Registers, Slot, Value, each_lane, lanes};
use crate::ptx::{Space, Type};

const U32: Type = Type::U32;

/// A collective instruction that touches only registers.
fn exchange(members: Slot, work: impl Fn(&mut Registers, Mask) + Send + Sync + 'static) -> Result<Op> {
    Ok(Op::Collective(
        Some(members),
        Box::new(move |warp, _, mask| {
            work(&mut warp.registers, mask);
            Ok(())
        }),
    ))
}

impl Decoder<'_> {
    pub(super) fn barrier(&mut self) -> Result<Op> {
        if self.take("warp") {
            self.expect(&["sync"])?;
            return Ok(Op::Collective(
                Some(self.source(0, U32)?.slot),
                Box::new(|warp, block, _| {
                    block.shared.clocks.synchronise_lanes(warp.index);
                    Ok(())
                }),
            ));
        }
        self.take("cta");
        self.take("aligned");
        let Some(kind) = self.take_one(&["sync", "arrive", "red"]) else { return unknown() };
        let (waits, reduces) = (kind != "arrive", kind == "red");
        let first = usize::from(reduces);
        let id = self.source(first, U32)?.slot;
        let counted = self.operands.len() > 1 + 2 * first || !waits;
        let expected = if counted { Some(self.source(first + 1, U32)?.slot) } else { None };
        let condition = if reduces { Some(self.condition(2 + usize::from(counted))?) } else { None };
        let arrive = Op::Collective(
            None,
            Box::new(move |warp, block, mask| {
                let uniform = |slot: Slot| warp.registers[slot][mask.trailing_zeros() as usize];
                let held = condition.map_or(0, |condition| condition.holds(&warp.registers) & mask);
                let tally = Tally { threads: mask.count_ones(), held: held.count_ones() };
                let arrival = Arrival {
                    warp: warp.index,
                    barrier: uniform(id),
                    expected: expected.map(uniform),
                    waits,
                    tally,
                };
                block.barriers.arrive(arrival, &mut block.shared.clocks)
            }),
        );
        if !waits {
            return Ok(arrive);
        }
        self.emit(arrive);
        let result = if reduces { Some(self.barrier_reduction()?) } else { None };
        Ok(Op::Wait(Box::new(move |warp, block, mask| {
            let outcome = block.barriers.outcome(warp.index);
            if let (Some(tally), Some((slot, reduce))) = (outcome, result) {
                warp.registers.set(slot, mask, [reduce(tally); 32]);
            }
            Ok(outcome.is_some())
        })))
    }

    fn barrier_reduction(&mut self) -> Result<(Slot, Reduction)> {
        let reduce: Reduction = match self.take_one(&["popc", "and", "or"]) {
            Some("popc") => |tally| tally.held,
            Some("and") => |tally| (tally.held == tally.threads).to_raw() as u32,
            Some(_) => |tally| (tally.held > 0).to_raw() as u32,
            None => return unknown(),
        };
        let ty = self.take_type()?;
        Ok((self.destination(0, ty)?.slot, reduce))
    }

    pub(super) fn fence(&mut self) -> Result<Op> {
        let fence = self.take_fence("acq_rel");
        self.take_hints();
        if self.modifiers.is_empty() {
            return Ok(Op::Effect(Box::new(move |warp, block, _| {
                block.fence(fence, warp.index);
                Ok(())
            })));
        }
        let proxy = self.take("proxy") && self.take("async");
        let covers_shared = proxy && self.take_space() != Space::Global;
        if !covers_shared && !self.take("mbarrier_init") {
            return Ok(nothing());
        }
        self.require(90)?;
        Ok(Op::Effect(Box::new(move |warp, block, _| {
            block.hopper.mbarriers.fence(warp.index);
            if covers_shared {
                block.shared.clocks.fence_proxy(warp.index);
            }
            Ok(())
        })))
    }

    pub(super) fn grid_dependency(&mut self) -> Result<Op> {
        self.require(90)?;
        let Some(action) = self.take_one(&["wait", "launch_dependents"]) else { return unknown() };
        let waits = action == "wait";
        Ok(Op::Effect(Box::new(move |warp, block, mask| {
            let action = if waits { Overlap::wait } else { Overlap::signal };
            action(&mut block.overlap, warp.index, mask, &block.shared.clocks);
            Ok(())
        })))
    }

    pub(super) fn shuffle(&mut self) -> Result<Op> {
        self.expect(&["sync", "b32"])?;
        let Some(mode) = self.take_one(&["up", "down", "bfly", "idx"]) else { return unknown() };
        let mode = mode.as_bytes()[0];
        let [result, in_range] = self.destination_and_predicate(U32)?.map(|register| register.slot);
        let sources = self.sources(&[Type::Bits(32); 4])?;
        let [value, offset, bounds, members] = std::array::from_fn(|index| sources[index].slot);
        exchange(members, move |registers, mask| {
            let (values, offsets, bounds) = (&registers[value], &registers[offset], &registers[bounds]);
            let picks = each_lane(|lane| {
                let (own, offset) = (lane as i32, offsets[lane] as i32 & 31);
                let (clamp, segment) = (bounds[lane] as i32 & 31, bounds[lane] as i32 >> 8 & 31);
                let limit = own & segment | clamp & !segment;
                let other = match mode {
                    b'u' => own - offset,
                    b'd' => own + offset,
                    b'b' => own ^ offset,
                    _ => own & segment | offset & !segment,
                };
                let inside = if mode == b'u' { other >= limit } else { other <= limit };
                (if inside { other as usize % 32 } else { lane }, inside)
            });
            let members = &registers[members];
            let shuffled = each_lane(|lane| {
                let other = picks[lane].0;
                if (mask & members[lane]) >> other & 1 != 0 { values[other] } else { POISON }
            });
            registers.set(result, mask, shuffled);
            registers.set(in_range, mask, each_lane(|lane| picks[lane].1));
        })
    }

    pub(super) fn vote(&mut self) -> Result<Op> {
        self.expect(&["sync"])?;
        let decide: fn(Mask, Mask) -> u32 = match self.take_one(&["all", "any", "uni", "ballot"]) {
            Some("all") => |ayes, voters| (ayes == voters).to_raw() as u32,
            Some("any") => |ayes, _| (ayes != 0).to_raw() as u32,
            Some("uni") => |ayes, voters| (ayes == 0 || ayes == voters).to_raw() as u32,
            Some(_) => |ayes, _| ayes,
            None => return unknown(),
        };
        let ty = self.take_type()?;
        let (result, condition, members) =
            (self.destination(0, ty)?, self.condition(1)?, self.source(2, U32)?.slot);
        exchange(members, move |registers, mask| {
            let (ayes, voters) =
                (condition.holds(registers), registers[members].map(|members| members & mask));
            registers.set(result.slot, mask, voters.map(|voters| decide(ayes & voters, voters)));
        })
    }

    pub(super) fn match_any(&mut self) -> Result<Op> {
        self.expect(&["any", "sync"])?;
        let ty = self.take_type()?;
        let (result, value, members) =
            (self.destination(0, U32)?, self.source(1, ty)?, self.source(2, U32)?.slot);
        exchange(members, move |registers, mask| {
            let values = value.read(registers).map(|value| ty.integer(value));
            let peers = each_lane(|lane| {
                let alike =
                    lanes(registers[members][lane] & mask).filter(|&other| values[other] == values[lane]);
                alike.fold(0u32, |peers, other| peers | 1 << other)
            });
            registers.set(result.slot, mask, peers);
        })
    }

    pub(super) fn reduce_lanes(&mut self) -> Result<Op> {
        self.expect(&["sync"])?;
        let ty = self.take_type()?;
        let Some(combine) = self.take_parsed(integer_update).filter(|_| !ty.is_float()) else {
            return unknown();
        };
        let (result, value, members) =
            (self.destination(0, ty)?, self.source(1, ty)?, self.source(2, U32)?.slot);
        exchange(members, move |registers, mask| {
            let values = value.read(registers);
            let totals = registers[members].map(|members| {
                lanes(members & mask)
                    .map(|lane| values[lane])
                    .reduce(|a, b| combine(ty, a, [b, 0]))
                    .unwrap_or(0)
            });
            result.write(registers, mask, totals);
        })
    }

    pub(super) fn elect(&mut self) -> Result<Op> {
        self.require(90)?;
        self.expect(&["sync"])?;
        let [leader, elected] = self.destination_and_predicate(U32)?.map(|register| register.slot);
        let members = self.source(1, U32)?.slot;
        exchange(members, move |registers, mask| {
            let leaders = registers[members].map(|members| (members & mask).trailing_zeros());
            registers.set(leader, mask, leaders);
            registers.set(elected, mask, each_lane(|lane| leaders[lane] == lane as u32));
        })
    }

    pub(super) fn active_mask(&mut self) -> Result<Op> {
        self.expect(&["b32"])?;
        let result = self.destination(0, U32)?.slot;
        Ok(Op::Compute(Box::new(move |registers, mask| registers.set(result, mask, [mask; 32]))))
    }
}

type Reduction = fn(Tally) -> u32;
