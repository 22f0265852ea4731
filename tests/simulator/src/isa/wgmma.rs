//! Warpgroup instructions: `wgmma` and `setmaxnreg`. Each warp computes its own 16 rows of a product.

use super::decoder::Decoder;
use super::mma::{
    accumulate, read_accumulator, transpose_halves, transposed, whole_warp, widen, write_accumulator,
};
use super::unknown;
use crate::counters::Counter;
use crate::fault::{Result, ensure, fail};
use crate::hopper::swizzle;
use crate::machine::registers::{Register, Registers, Slot, vectorised};
use crate::machine::shared::{Ticket, Unit};
use crate::machine::{Block, Condition, Op, Warp};
use crate::ptx::{Operand, Type};

/// A matrix descriptor. Only forms that Triton's code has confirmed are accepted.
struct Descriptor {
    bits: u64,
    start: u32,
    leading: u32,
    stride: u32,
    span: u32,
    /// Whether M or N, rather than K, runs along a row of shared memory.
    transposed: bool,
}

impl Descriptor {
    fn new(registers: &Registers, register: Register, transposed: bool) -> Result<Self> {
        let lanes = register.read(registers);
        let bits = lanes[0];
        ensure!(lanes == [bits; 32], IllegalInstruction, "the lanes have different matrix descriptors");
        let span = match (bits >> 62, bits >> 49 & 7) {
            (mode @ 1.., 0) => 256 >> mode,
            _ => fail!(NotSupported, "descriptor {bits:#x}: no swizzle, or a base offset, is not simulated"),
        };
        let [start, leading, stride] = [0, 16, 32].map(|shift| (bits >> shift & 0x3fff) as u32 * 16);
        let aligned = swizzle(start, span) == start;
        ensure!(aligned, Misaligned, "shared address {start:#x} is misaligned for a swizzle of {span} bytes");
        Ok(Self { bits, start, leading, stride, span, transposed })
    }

    /// The 8 rows by 16 bytes at this place, counted in such tiles, laid out like a fragment register.
    fn tile(&self, block: &mut Block<'_>, ticket: Ticket, across: u32, deep: u32) -> Result<[u32; 32]> {
        let in_row = self.span / 16;
        let corner = match self.transposed {
            false => across * self.stride + deep * 16,
            true => across / in_row * self.leading + across % in_row * 16 + deep * self.stride,
        };
        let addresses: [u32; 8] =
            std::array::from_fn(|row| swizzle(self.start + corner + row as u32 * self.span, self.span));
        let mut words = [0; 32];
        block.shared.read_chunks(ticket, &addresses, block.strict, words.as_chunks_mut().0)?;
        Ok(if self.transposed { transpose_halves(&words) } else { words })
    }
}

enum Left {
    Registers(Vec<Slot>),
    Shared(Register, bool),
}

struct Product {
    ty: Type,
    accumulator: Vec<Slot>,
    a: Left,
    b: (Register, bool),
    accumulates: Condition,
    sign: f32,
}

impl Product {
    #[inline(always)]
    fn issue<const DEPTH: usize>(&self, warp: &mut Warp, block: &mut Block<'_>) -> Result {
        let whole = (warp.index / 4 + 1) * 128 <= block.launch.threads() as usize;
        ensure!(whole, IllegalInstruction, "wgmma needs a whole warpgroup of 128 threads");
        block.counts[Counter::Wgmma] += 1;
        let accumulates = self.accumulates.holds(&warp.registers) != 0;
        let ticket = block.shared.start_reading(Unit::Wgmma, warp.thread(0));
        let b = Descriptor::new(&warp.registers, self.b.0, self.b.1)?;
        warp.hopper.products.remember(&[b.bits, accumulates.into()]);
        let (mut words, mut a_slots) = ([[0; 32]; 4], &[][..]);
        match &self.a {
            Left::Registers(slots) => {
                words.iter_mut().zip(slots).for_each(|(words, &slot)| *words = warp.registers[slot]);
                a_slots = slots;
            }
            &Left::Shared(register, transposed) => {
                let a = Descriptor::new(&warp.registers, register, transposed)?;
                warp.hopper.products.remember(&[a.bits]);
                for (index, words) in (0..).zip(&mut words) {
                    *words = a.tile(block, ticket, warp.index as u32 % 4 * 2 + index % 2, index / 2)?;
                }
            }
        }
        warp.hopper.products.issue(&self.accumulator, accumulates, a_slots, ticket)?;
        let (mut a, mut values) = ([[0.0; 64]; 4], [0.0; 64]);
        for (a, words) in a.iter_mut().zip(&words) {
            widen(self.ty, words, a);
            a.iter_mut().for_each(|value| *value *= self.sign);
        }
        for (across, slots) in (0..).zip(self.accumulator.chunks_exact(4)) {
            let mut tile =
                if accumulates { read_accumulator(&warp.registers, slots) } else { [[0.0; 8]; 16] };
            for (deep, a) in (0..).zip(a.chunks_exact(2)) {
                widen(self.ty, &b.tile(block, ticket, across, deep)?, &mut values);
                let b = transposed::<DEPTH>(&values);
                for (rows, a) in tile.as_chunks_mut::<8>().0.iter_mut().zip(a) {
                    accumulate(rows, a, &b);
                }
            }
            write_accumulator(&mut warp.registers, slots, &tile);
        }
        Ok(())
    }
}

impl Decoder<'_> {
    pub(super) fn wgmma(&mut self) -> Result<Op> {
        self.require_sm_90a()?;
        self.expect(&["sync", "aligned"])?;
        self.kernel.has_wgmma = true;
        Ok(match self.take_one(&["fence", "commit_group", "wait_group", "mma_async"]) {
            Some("fence") => whole_warp(|warp, _| {
                warp.hopper.products.fence();
                Ok(())
            }),
            Some("commit_group") => whole_warp(|warp, _| {
                warp.hopper.products.commit();
                Ok(())
            }),
            Some("wait_group") => {
                let newest = self.immediate(0)? as u32;
                whole_warp(move |warp, block| {
                    warp.hopper.products.wait(newest).for_each(|ticket| block.shared.stop_reading(ticket));
                    Ok(())
                })
            }
            Some(_) => {
                let product = self.product()?;
                whole_warp(move |warp, block| {
                    vectorised(
                        #[inline(always)]
                        || match product.ty {
                            Type::Tf32 => product.issue::<4>(warp, block),
                            _ => product.issue::<8>(warp, block),
                        },
                    )
                })
            }
            None => return unknown(),
        })
    }

    fn product(&mut self) -> Result<Product> {
        let (result, ty, other) = (self.take_type()?, self.take_type()?, self.take_type()?);
        let depth = if ty == Type::Tf32 { "k8" } else { "k16" };
        let width =
            self.take_parsed(|word| word.strip_prefix("m64n")?.strip_suffix(depth)?.parse::<usize>().ok());
        let known = result == Type::F32 && ty == other && matches!(ty, Type::F16 | Type::Bf16 | Type::Tf32);
        let Some(width) = width.filter(|width| known && (8..=256).contains(width) && width % 8 == 0) else {
            return unknown();
        };
        let (a_in_registers, can_transpose) =
            (matches!(self.operand(1)?, Operand::List(_)), ty != Type::Tf32);
        let a = match a_in_registers {
            true => Left::Registers(self.words(1, 4, false)?),
            false => Left::Shared(self.source(1, Type::U64)?, can_transpose && self.immediate(6)? != 0),
        };
        let b = (
            self.source(2, Type::U64)?,
            can_transpose && self.immediate(7 - usize::from(a_in_registers))? != 0,
        );
        let signs = [self.immediate(4)?, self.immediate(5)?];
        ensure!(signs.iter().all(|sign| matches!(sign, 1 | -1)), InvalidPtx, "a scale must be 1 or -1");
        let (accumulator, accumulates) = (self.words(0, width / 2, true)?, self.condition(3)?);
        // A product keeps its own account of the registers that it holds.
        self.reads.clear();
        self.writes.clear();
        Ok(Product { ty, accumulator, a, b, accumulates, sign: (signs[0] * signs[1]) as f32 })
    }

    /// A warp that asks for more registers waits until others have given up enough.
    pub(super) fn set_register_count(&mut self) -> Result<Op> {
        self.require_sm_90a()?;
        self.expect(&["sync", "aligned", "u32"])?;
        let Some(grows) = self.take_one(&["inc", "dec"]).map(|way| way == "inc") else { return unknown() };
        let count = self.immediate(0)? as u32;
        ensure!(
            (24..=256).contains(&count) && count.is_multiple_of(8),
            InvalidPtx,
            "cannot have {count} registers"
        );
        let known = self.kernel.entry_registers().is_some();
        ensure!(known, InvalidPtx, "needs launch bounds or .maxnreg, to know the registers at entry");
        Ok(Op::Wait(Box::new(move |warp, block, _| {
            let held = warp.hopper.registers;
            let right_way = count == held || grows == (count > held);
            ensure!(right_way, IllegalInstruction, "setmaxnreg goes the wrong way, from {held} to {count}");
            let Some(spare) = (block.hopper.spare_registers + held).checked_sub(count) else {
                return Ok(false);
            };
            (block.hopper.spare_registers, warp.hopper.registers) = (spare, count);
            Ok(true)
        })))
    }
}
