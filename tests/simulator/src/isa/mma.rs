//! Warp-wide matrix instructions: `mma.sync` and the loads and stores of its fragments.
//!
//! Across a warp, one register is a row-major matrix of 8 rows and 4 words. Every fragment is a few of those.

use super::decoder::Decoder;
use super::rounding::f16_to_f32;
use super::unknown;
use crate::counters::Counter;
use crate::fault::{Result, ensure};
use crate::machine::access::{Address, for_lanes};
use crate::machine::registers::{ALL_LANES, Mask, Registers, Slot, each_lane, vectorised};
use crate::machine::{Block, Op, Warp};
use crate::ptx::{Space, Type};

/// An instruction that all 32 lanes must execute together.
pub(super) fn whole_warp(work: impl Fn(&mut Warp, &mut Block<'_>) -> Result + Send + Sync + 'static) -> Op {
    Op::Collective(
        None,
        Box::new(move |warp, block, mask| {
            ensure!(mask == ALL_LANES, IllegalInstruction, "needs a whole warp, but has lanes {mask:#010x}");
            work(warp, block)
        }),
    )
}

/// The numbers in some words: two to a word, or one of tf32, of which tensor cores ignore the low bits.
#[inline(always)]
pub(super) fn widen(ty: Type, words: &[u32], into: &mut [f32]) {
    let pairs = into.as_chunks_mut().0.iter_mut().zip(words);
    match ty {
        Type::F16 => pairs.for_each(|(pair, &word)| *pair = [f16_to_f32(word), f16_to_f32(word >> 16)]),
        Type::Bf16 => {
            pairs.for_each(|(pair, &word)| *pair = [word << 16, word & 0xffff_0000].map(f32::from_bits))
        }
        _ => into.iter_mut().zip(words).for_each(|(value, &word)| *value = f32::from_bits(word & !0x1fff)),
    }
}

/// A 16 × 8 accumulator from its four registers.
#[inline(always)]
pub(super) fn read_accumulator(registers: &Registers, slots: &[Slot]) -> [[f32; 8]; 16] {
    let mut tile = [[0.0; 8]; 16];
    for (rows, slots) in tile.as_chunks_mut::<8>().0.iter_mut().zip(slots.chunks_exact(2)) {
        let (even, odd) = (&registers[slots[0]], &registers[slots[1]]);
        for (lane, pair) in rows.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
            *pair = [f32::from_bits(even[lane]), f32::from_bits(odd[lane])];
        }
    }
    tile
}

#[inline(always)]
pub(super) fn write_accumulator(registers: &mut Registers, slots: &[Slot], tile: &[[f32; 8]; 16]) {
    for (rows, slots) in tile.as_chunks::<8>().0.iter().zip(slots.chunks_exact(2)) {
        let values = rows.as_flattened();
        registers[slots[0]] = each_lane(|lane| values[2 * lane].to_bits());
        registers[slots[1]] = each_lane(|lane| values[2 * lane + 1].to_bits());
    }
}

/// Adds `a` times the transpose of `b` to eight rows of an accumulator. Each is 8 rows of `DEPTH` numbers.
#[inline(always)]
pub(super) fn accumulate<const DEPTH: usize>(rows: &mut [[f32; 8]], a: &[f32; 64], b: &[[f32; 8]; DEPTH]) {
    for (row, a) in rows.iter_mut().zip(a.as_chunks::<DEPTH>().0) {
        let mut sums = *row;
        for (a, b) in a.iter().zip(b) {
            for column in 0..8 {
                sums[column] = a.mul_add(b[column], sums[column]);
            }
        }
        *row = sums;
    }
}

#[inline(always)]
pub(super) fn transposed<const DEPTH: usize>(values: &[f32; 64]) -> [[f32; 8]; DEPTH] {
    let mut result = [[0.0; 8]; DEPTH];
    for (k, row) in result.iter_mut().enumerate() {
        for (column, value) in row.iter_mut().enumerate() {
            *value = values[column * DEPTH + k];
        }
    }
    result
}

#[inline(always)]
fn multiply<const DEPTH: usize>(registers: &mut Registers, ty: Type, [d, a, b, c]: &[Vec<Slot>; 4]) {
    let mut tile = read_accumulator(registers, c);
    let mut values = [0.0; 64];
    for (a, &b) in a.chunks_exact(2).zip(b) {
        widen(ty, &registers[b], &mut values);
        let b = transposed::<DEPTH>(&values);
        for (rows, &a) in tile.as_chunks_mut::<8>().0.iter_mut().zip(a) {
            widen(ty, &registers[a], &mut values);
            accumulate(rows, &values, &b);
        }
    }
    write_accumulator(registers, d, &tile);
}

/// The same for 8-bit integers, of which a register holds 8 rows of 16.
#[inline(always)]
fn multiply_bytes(
    registers: &mut Registers,
    types: [Type; 2],
    saturates: bool,
    [d, a, b, c]: &[Vec<Slot>; 4],
) {
    let widen = |slot: Slot, ty: Type| -> [[i16; 16]; 8] {
        let (bytes, mut values) = (bytemuck::bytes_of(&registers[slot]), [0; 128]);
        let sign = if ty.is_signed() { 128 } else { 0 };
        values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = (i16::from(byte) ^ sign) - sign);
        bytemuck::cast(values)
    };
    let mut sums = [[0i32; 64]; 2];
    for (a, &b) in a.chunks_exact(2).zip(b) {
        let columns = widen(b, types[1]);
        for (sums, &a) in sums.iter_mut().zip(a) {
            let rows = widen(a, types[0]);
            for (index, sum) in sums.iter_mut().enumerate() {
                let terms = rows[index / 8].iter().zip(&columns[index % 8]);
                *sum = terms.fold(*sum, |sum, (&a, &b)| sum.wrapping_add(i32::from(a) * i32::from(b)));
            }
        }
    }
    let add = if saturates { i32::saturating_add } else { i32::wrapping_add };
    let results: [[u32; 32]; 4] = std::array::from_fn(|index| {
        let old = &registers[c[index]];
        each_lane(|lane| add(old[lane] as i32, sums[index / 2][2 * lane + index % 2]) as u32)
    });
    d.iter().zip(results).for_each(|(&slot, result)| registers[slot] = result);
}

/// Transposes an 8 × 8 matrix of 16-bit elements.
pub(super) fn transpose_halves(words: &[u32; 32]) -> [u32; 32] {
    let elements: &[[u16; 8]; 8] = bytemuck::cast_ref(words);
    let mut result = [[0u16; 8]; 8];
    for (row, values) in result.iter_mut().enumerate() {
        for (column, value) in values.iter_mut().enumerate() {
            *value = elements[column][row];
        }
    }
    bytemuck::cast(result)
}

struct Matrices {
    slots: Vec<Slot>,
    address: Address,
    /// The lanes that give the address of a row.
    rows: Mask,
    transposes: bool,
}

impl Decoder<'_> {
    pub(super) fn mma(&mut self) -> Result<Op> {
        self.expect(&["sync", "aligned", "row", "col"])?;
        let types = [self.take_type()?, self.take_type()?, self.take_type()?, self.take_type()?];
        let ty = types[1];
        let is_byte = |ty| matches!(ty, Type::Signed(8) | Type::Unsigned(8));
        let is_integer =
            types == [Type::Signed(32), ty, types[2], Type::Signed(32)] && is_byte(ty) && is_byte(types[2]);
        let saturates = is_integer && self.take("satfinite");
        let steps = match (self.take_one(&["m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"]), ty) {
            (Some("m16n8k32"), _) if is_integer => 2,
            _ if types != [Type::F32, ty, ty, Type::F32] => return unknown(),
            (Some("m16n8k8"), Type::F16 | Type::Bf16) | (Some("m16n8k4"), Type::Tf32) => 1,
            (Some("m16n8k16"), Type::F16 | Type::Bf16) | (Some("m16n8k8"), Type::Tf32) => 2,
            _ => return unknown(),
        };
        let slots = [
            self.words(0, 4, true)?,
            self.words(1, 2 * steps, false)?,
            self.words(2, steps, false)?,
            self.words(3, 4, false)?,
        ];
        Ok(whole_warp(move |warp, block| {
            block.counts[Counter::Mma] += 1;
            vectorised(
                #[inline(always)]
                || match ty {
                    _ if is_integer => multiply_bytes(&mut warp.registers, [ty, types[2]], saturates, &slots),
                    Type::Tf32 => multiply::<4>(&mut warp.registers, ty, &slots),
                    _ => multiply::<8>(&mut warp.registers, ty, &slots),
                },
            );
            Ok(())
        }))
    }

    fn matrices(&mut self, loads: bool) -> Result<Matrices> {
        self.expect(&["sync", "aligned", "m8n8", "b16"])?;
        let count =
            self.take_parsed(|word| word.strip_prefix('x')?.parse().ok().filter(|n| matches!(n, 1 | 2 | 4)));
        let (Some(count), space @ (Space::Shared | Space::Generic)) = (count, self.take_space()) else {
            return unknown();
        };
        Ok(Matrices {
            slots: self.words(usize::from(!loads), count, loads)?,
            address: self.address(usize::from(loads), space, 16)?,
            rows: ALL_LANES >> (32 - 8 * count),
            transposes: self.take("trans"),
        })
    }

    pub(super) fn load_matrices(&mut self) -> Result<Op> {
        let Matrices { slots, address, rows, transposes } = self.matrices(true)?;
        Ok(whole_warp(move |warp, block| {
            let (addresses, mut data) = (address.shared(&warp.registers, rows)?, [[0; 4]; 32]);
            block.shared.load(warp.index, rows, &addresses, 16, true, &mut data)?;
            block.count_bank_conflicts(rows, &addresses, 16);
            for (&slot, words) in slots.iter().zip(data.as_flattened().as_chunks().0) {
                warp.registers[slot] = if transposes { transpose_halves(words) } else { *words };
            }
            Ok(())
        }))
    }

    pub(super) fn store_matrices(&mut self) -> Result<Op> {
        self.require(90)?;
        let Matrices { slots, address, rows, transposes } = self.matrices(false)?;
        Ok(whole_warp(move |warp, block| {
            let (addresses, mut data) = (address.shared(&warp.registers, rows)?, [[0u32; 4]; 32]);
            for (&slot, words) in slots.iter().zip(data.as_flattened_mut().as_chunks_mut().0) {
                *words =
                    if transposes { transpose_halves(&warp.registers[slot]) } else { warp.registers[slot] };
            }
            block.count_bank_conflicts(rows, &addresses, 16);
            for_lanes(rows, |lane| {
                block.shared.store(warp.thread(lane), addresses[lane], bytemuck::bytes_of(&data[lane]))
            })
        }))
    }

    pub(super) fn transpose_matrix(&mut self) -> Result<Op> {
        self.expect(&["sync", "aligned", "m8n8", "trans", "b16"])?;
        let (to, from) = (self.destination(0, Type::U32)?.slot, self.source(1, Type::U32)?.slot);
        Ok(whole_warp(move |warp, _| {
            warp.registers[to] = transpose_halves(&warp.registers[from]);
            Ok(())
        }))
    }
}
