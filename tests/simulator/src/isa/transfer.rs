//! Moves, loads and stores.

use super::decoder::Decoder;
use super::{nothing, unknown};
use crate::fault::{Result, ensure};
use crate::machine::Op;
use crate::machine::access::{Data, space_of, window};
use crate::machine::global::Access;
use crate::machine::registers::{Mask, Register, Registers, Value, each_lane};
use crate::ptx::{Operand, Space, Type};

/// Registers that lie side by side in up to 16 bytes.
pub(super) struct Vector {
    pub registers: Vec<Register>,
    pub ty: Type,
}

impl Vector {
    pub fn bytes(&self) -> u32 {
        self.registers.len() as u32 * self.ty.bytes()
    }

    pub fn pack(&self, registers: &Registers) -> Data {
        let mut data = [[0; 4]; 32];
        let bits = self.ty.bits();
        for (index, register) in self.registers.iter().enumerate() {
            let (word, shift) = (index * bits as usize / 32 % 4, index as u32 * bits % 32);
            let kept = u32::MAX >> 32u32.saturating_sub(bits);
            for part in 0..bits.div_ceil(32) {
                let values = registers[register.slot + part].iter().zip(&mut data);
                values.for_each(|(value, data)| data[word + part as usize] |= (value & kept) << shift);
            }
        }
        data
    }

    /// A register wider than the type gets the value extended.
    pub fn unpack(&self, registers: &mut Registers, mask: Mask, data: &Data) {
        let bits = self.ty.bits();
        for (index, register) in self.registers.iter().enumerate() {
            let (word, shift) = (index * bits as usize / 32 % 4, index as u32 * bits % 32);
            if bits >= 32 && register.bits == bits {
                for part in 0..bits / 32 {
                    registers.set(
                        register.slot + part,
                        mask,
                        each_lane(|lane| data[lane][(word + part as usize) % 4]),
                    );
                }
            } else {
                let values = each_lane(|lane| self.ty.integer((data[lane][word] >> shift).into()) as u64);
                register.write(registers, mask, values);
            }
        }
    }
}

impl Decoder<'_> {
    pub(super) fn vector(&mut self, index: usize, ty: Type, count: usize, written: bool) -> Result<Vector> {
        let parts = self.parts(index)?;
        ensure!(parts.len() == count, InvalidPtx, "operand {index} must have {count} elements");
        let bytes = count as u32 * ty.bytes();
        ensure!(bytes <= 16, InvalidPtx, "a vector of {bytes} bytes is too long");
        let register = if written { Self::destination_of } else { Self::source_of };
        let mut registers = parts.iter().map(|part| register(self, part, ty)).collect::<Result<Vec<_>>>()?;
        // A sink is as wide as its element.
        registers
            .iter_mut()
            .filter(|register| register.slot == self.sink.slot)
            .for_each(|sink| sink.bits = ty.bits());
        Ok(Vector { registers, ty })
    }

    pub(super) fn take_vector_length(&mut self) -> usize {
        self.take_parsed(|word| word.strip_prefix('v')?.parse().ok().filter(|n| matches!(n, 2 | 4 | 8)))
            .unwrap_or(1)
    }

    pub(super) fn mov(&mut self) -> Result<Op> {
        let ty = self.take_type()?;
        if !self.operands.iter().any(|operand| matches!(operand, Operand::List(_))) {
            return self.lanewise(ty, &[ty], |[a, ..]| a);
        }
        let mut side = |index: usize| {
            let count = self.parts(index)?.len();
            ensure!(
                matches!(count, 1 | 2 | 4) && ty.bytes() >= count as u32,
                InvalidPtx,
                "cannot split {ty:?} so"
            );
            self.vector(index, Type::Bits(ty.bits() / count as u32), count, index == 0)
        };
        let (to, from) = (side(0)?, side(1)?);
        Ok(Op::Compute(Box::new(move |registers, mask| to.unpack(registers, mask, &from.pack(registers)))))
    }

    pub(super) fn cvta(&mut self) -> Result<Op> {
        let (from_generic, start) = (self.take("to"), window(self.take_space()));
        self.expect(&["u64"])?;
        let offset = if from_generic { start.wrapping_neg() } else { start };
        self.lanewise(Type::U64, &[Type::U64], move |[address, ..]| address.wrapping_add(offset))
    }

    pub(super) fn isspacep(&mut self) -> Result<Op> {
        let space = self.take_space();
        self.lanewise(Type::Pred, &[Type::U64], move |[address, ..]| (space_of(address) == space).to_raw())
    }

    pub(super) fn prefetch(&mut self) -> Result<Op> {
        let space = self.take_space();
        if self.take_one(&["L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"]).is_none() {
            return unknown();
        }
        self.address(0, space, 4).map(|_| nothing())
    }

    /// No cache is modelled, so a policy's value means nothing.
    pub(super) fn create_policy(&mut self) -> Result<Op> {
        self.expect(&["fractional", "b64"])?;
        self.take_hints();
        self.lanewise(Type::U64, &[Type::F32][..self.operands.len().clamp(1, 2) - 1], |_| 0)
    }

    fn is_strong(&self) -> bool {
        self.modifiers.iter().any(|word| matches!(*word, "volatile" | "relaxed" | "acquire" | "release"))
    }

    pub(super) fn load(&mut self) -> Result<Op> {
        let count = self.take_vector_length();
        // A vector is not read as one, so it cannot be a flag, and is checked as plain data.
        let access = match self.take("nc") {
            true => Access::ReadOnly,
            false if self.is_strong() && count == 1 => Access::StrongRead,
            false => Access::Read,
        };
        let fence = self.take_fence("weak");
        self.take_hints();
        let (space, ty) = (self.take_space(), self.take_type()?);
        let vector = self.vector(0, ty, count, true)?;
        let address = self.address(1, space, vector.bytes())?;
        self.take_cache_policy()?;
        Ok(Op::Effect(Box::new(move |warp, block, mask| {
            let mut data = [[0; 4]; 32];
            warp.load(block, mask, &address, vector.bytes() as usize, access, &mut data)?;
            if fence.acquires {
                block.fence(fence, warp.index);
            }
            vector.unpack(&mut warp.registers, mask, &data);
            Ok(())
        })))
    }

    pub(super) fn store(&mut self) -> Result<Op> {
        let (is_strong, fence) = (self.is_strong(), self.take_fence("weak"));
        self.take_hints();
        let (space, count, ty) = (self.take_space(), self.take_vector_length(), self.take_type()?);
        ensure!(space != Space::Const, InvalidPtx, "constants cannot be stored to");
        let vector = self.vector(1, ty, count, false)?;
        let address = self.address(0, space, vector.bytes())?;
        self.take_cache_policy()?;
        Ok(Op::Effect(Box::new(move |warp, block, mask| {
            if fence.releases {
                block.fence(fence, warp.index);
            }
            let data = vector.pack(&warp.registers);
            warp.store(block, mask, &address, vector.bytes() as usize, is_strong, &data)
        })))
    }
}
