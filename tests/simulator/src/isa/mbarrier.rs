//! `mbarrier`.

use super::decoder::Decoder;
use super::unknown;
use crate::fault::Result;
use crate::machine::Op;
use crate::machine::access::{Address, for_lanes};
use crate::machine::registers::{Register, each_lane};
use crate::ptx::{Space, Type};

impl Decoder<'_> {
    pub(super) fn mbarrier(&mut self) -> Result<Op> {
        let relaxed = self.take("relaxed");
        self.take_hints();
        self.expect(&["b64"])?;
        let space = self.take_space();
        let action = self.take_one(&["init", "inval", "expect_tx", "arrive", "try_wait", "test_wait"]);
        // A relaxed operation orders nothing, which the clocks have no way to say.
        if relaxed || !matches!(space, Space::Shared | Space::Generic) {
            return unknown();
        }
        let gives_result = matches!(action, Some("arrive" | "try_wait" | "test_wait"));
        let address = self.address(usize::from(gives_result), space, 8)?;
        match action {
            Some("init") => self.mbarrier_init(address),
            Some("inval") => Ok(Op::Effect(Box::new(move |warp, block, mask| {
                let addresses = address.shared(&warp.registers, mask)?;
                for_lanes(mask, |lane| {
                    block.hopper.mbarriers.find(&block.shared, warp.thread(lane), addresses[lane])?;
                    block.shared.store(warp.thread(lane), addresses[lane], &[0; 8])
                })
            }))),
            Some("expect_tx") => {
                self.require(90)?;
                let bytes = self.source(1, Type::U32)?.slot;
                Ok(Op::Effect(Box::new(move |warp, block, mask| {
                    let addresses = address.shared(&warp.registers, mask)?;
                    for_lanes(mask, |lane| {
                        let barrier =
                            block.hopper.mbarriers.find(&block.shared, warp.thread(lane), addresses[lane])?;
                        barrier.expect_bytes(warp.registers[bytes][lane])
                    })
                })))
            }
            Some("arrive") => self.mbarrier_arrive(address),
            Some(wait) => self.mbarrier_wait(address, wait == "try_wait"),
            None => unknown(),
        }
    }

    fn mbarrier_init(&mut self, address: Address) -> Result<Op> {
        let count = self.source(1, Type::U32)?.slot;
        Ok(Op::Effect(Box::new(move |warp, block, mask| {
            let (addresses, counts) = (address.shared(&warp.registers, mask)?, warp.registers[count]);
            for_lanes(mask, |lane| {
                block.hopper.mbarriers.init(
                    &mut block.shared,
                    warp.thread(lane),
                    addresses[lane],
                    counts[lane],
                )
            })
        })))
    }

    fn mbarrier_arrive(&mut self, address: Address) -> Result<Op> {
        let state = self.destination(0, Type::U64)?;
        let (bytes, count) = match (self.take("expect_tx"), self.operands.len()) {
            (true, _) => (self.source(2, Type::U32)?, self.constant(1)),
            (false, 2) => (self.constant(0), self.constant(1)),
            (false, _) => (self.constant(0), self.source(2, Type::U32)?),
        };
        Ok(Op::Effect(Box::new(move |warp, block, mask| {
            let (addresses, mut phases) = (address.shared(&warp.registers, mask)?, [0; 32]);
            let mut released_to = None;
            for_lanes(mask, |lane| {
                let barrier =
                    block.hopper.mbarriers.find(&block.shared, warp.thread(lane), addresses[lane])?;
                if released_to.replace(barrier.index) != Some(barrier.index) {
                    barrier.release(&mut block.shared, warp.index);
                }
                phases[lane] = barrier.phase;
                barrier.expect_bytes(warp.registers[bytes.slot][lane])?;
                barrier.arrive(&mut block.shared, warp.registers[count.slot][lane])
            })?;
            state.write(&mut warp.registers, mask, phases);
            Ok(())
        })))
    }

    /// `try_wait` may block, and here it does so until the phase is over, which makes a deadlock plain.
    fn mbarrier_wait(&mut self, address: Address, blocks: bool) -> Result<Op> {
        let result = self.destination(0, Type::Pred)?.slot;
        let ty = if self.take("parity") { Type::U32 } else { Type::U64 };
        let phase: Register = self.source(2, ty)?;
        if blocks {
            self.require(90)?;
            if self.operands.len() > 3 {
                self.source(3, Type::U32)?;
            }
        }
        Ok(Op::Wait(Box::new(move |warp, block, mask| {
            let (addresses, phases) = (address.shared(&warp.registers, mask)?, warp.registers[phase.slot]);
            let (mut over, mut previous) = (0, None);
            for_lanes(mask, |lane| {
                let question = (addresses[lane], phases[lane]);
                let answer = match previous {
                    Some((asked, answer)) if asked == question => answer,
                    _ => {
                        let barrier =
                            block.hopper.mbarriers.find(&block.shared, warp.thread(lane), question.0)?;
                        barrier.test(&mut block.shared, warp.index, question.1.into())?
                    }
                };
                previous = Some((question, answer));
                over |= u32::from(answer) << lane;
                Ok(())
            })?;
            warp.registers.set(result, mask, each_lane(|lane| over >> lane & 1 != 0));
            Ok(over != 0 || !blocks)
        })))
    }
}
