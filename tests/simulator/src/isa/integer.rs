//! Integer and bit instructions of every width, defined on numbers wide enough never to overflow.

use super::atomic::integer_update;
use super::decoder::Decoder;
use super::fast::operation;
use super::operands::per_lane;
use super::unknown;
use crate::fault::{Result, ensure};
use crate::machine::Op;
use crate::ptx::Type;

const U32: Type = Type::U32;

fn low_bits(count: u64) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

fn extract_field(ty: Type, value: u64, position: u64, length: u64) -> u64 {
    let bits = u64::from(ty.bits());
    let inside = length.min(bits.saturating_sub(position));
    let negative = ty.is_signed() && length > 0 && value >> (position + length - 1).min(bits - 1) & 1 != 0;
    value.unbounded_shr(position as u32) & low_bits(inside) | if negative { !low_bits(inside) } else { 0 }
}

#[inline(always)]
pub(super) fn permute(a: u32, b: u32, selectors: u32) -> u32 {
    let bytes = u64::from(b) << 32 | u64::from(a);
    (0..4).fold(0, |result, index| {
        let selector = selectors >> (4 * index);
        let byte = (bytes >> (8 * (selector & 7))) as u8;
        let byte = if selector & 8 != 0 { (byte as i8 >> 7) as u8 } else { byte };
        result | u32::from(byte) << (8 * index)
    })
}

impl Decoder<'_> {
    pub(super) fn integer(&mut self, name: &str) -> Result<Op> {
        if let Some(half) = self.take_parsed(|word| Type::named(word.strip_suffix("x2")?)) {
            return self.packed_integer(name, half);
        }
        let ty = self.take_type()?;
        let (bits, n) = (ty.bits(), move |value: u64| ty.integer(value));
        let unsigned = move |value: u64| value & low_bits(bits.into());
        match name {
            "add" | "addc" | "sub" | "subc" | "mul" | "mad" | "madc" => self.arithmetic(name, ty),
            // Division by zero gives an unspecified value, not a trap.
            "div" => {
                self.lanewise(ty, &[ty; 2], move |[a, b, ..]| n(a).checked_div(n(b)).unwrap_or(-1) as u64)
            }
            "rem" => {
                self.lanewise(ty, &[ty; 2], move |[a, b, ..]| n(a).checked_rem(n(b)).unwrap_or(-1) as u64)
            }
            "min" => self.lanewise(ty, &[ty; 2], move |[a, b, ..]| n(a).min(n(b)) as u64),
            "max" => self.lanewise(ty, &[ty; 2], move |[a, b, ..]| n(a).max(n(b)) as u64),
            "abs" => self.lanewise(ty, &[ty], move |[a, ..]| n(a).unsigned_abs() as u64),
            "neg" => self.lanewise(ty, &[ty], |[a, ..]| a.wrapping_neg()),
            "sad" => self.lanewise(ty, &[ty; 3], move |[a, b, c, _]| ((n(a) - n(b)).abs() + n(c)) as u64),
            "mul24" | "mad24" => {
                let shift = if self.take("hi") { 16 } else { self.expect(&["lo"]).map(|()| 0)? };
                let narrow = move |value: u64| n(value << 8) >> 8;
                let sources = if name == "mul24" { 2 } else { 3 };
                self.lanewise(ty, &[ty; 3][..sources], move |[a, b, c, _]| {
                    (((narrow(a) * narrow(b)) >> shift) + n(c)) as u64
                })
            }
            "dp2a" | "dp4a" => self.dot_product(ty, if name == "dp2a" { 2 } else { 4 }),
            "and" => self.lanewise(ty, &[ty; 2], |[a, b, ..]| a & b),
            "or" => self.lanewise(ty, &[ty; 2], |[a, b, ..]| a | b),
            "xor" => self.lanewise(ty, &[ty; 2], |[a, b, ..]| a ^ b),
            "not" => self.lanewise(ty, &[ty], |[a, ..]| !a),
            "cnot" => self.lanewise(ty, &[ty], move |[a, ..]| (n(a) == 0).into()),
            "lop3" => self.logic(ty),
            "shl" => self.lanewise(ty, &[ty, U32], |[a, b, ..]| a.unbounded_shl(b as u32)),
            "shr" => self.lanewise(ty, &[ty, U32], move |[a, b, ..]| (n(a) >> (b as u32).min(64)) as u64),
            "shf" => self.funnel_shift(ty),
            "popc" => self.lanewise(U32, &[ty], move |[a, ..]| unsigned(a).count_ones().into()),
            "clz" => {
                self.lanewise(U32, &[ty], move |[a, ..]| (unsigned(a).leading_zeros() + bits - 64).into())
            }
            "brev" => self.lanewise(ty, &[ty], move |[a, ..]| a.reverse_bits() >> (64 - bits)),
            "bfind" => {
                let from_top = self.take("shiftamt");
                self.lanewise(U32, &[ty], move |[a, ..]| {
                    let top = unsigned(if n(a) < 0 { !a } else { a }).checked_ilog2();
                    top.map_or(u32::MAX, |top| if from_top { bits - 1 - top } else { top }).into()
                })
            }
            "bfe" => {
                self.lanewise(ty, &[ty, U32, U32], move |[a, b, c, _]| extract_field(ty, a, b & 255, c & 255))
            }
            "bfi" => self.lanewise(ty, &[ty, ty, U32, U32], |[a, b, position, length]| {
                let position = position as u32 & 255;
                let field = low_bits(length & 255).unbounded_shl(position);
                b & !field | a.unbounded_shl(position) & field
            }),
            "prmt" => {
                self.lanewise(ty, &[ty; 3], |[a, b, c, _]| permute(a as u32, b as u32, c as u32).into())
            }
            _ => unknown(),
        }
    }

    /// Any function of three bits, by its truth table.
    fn logic(&mut self, ty: Type) -> Result<Op> {
        let (result, sources) = (self.destination(0, ty)?, self.sources(&[ty; 3])?);
        let table = self.immediate(4)?;
        let rows: [u32; 8] = std::array::from_fn(|row| (table as u32 >> row & 1).wrapping_neg());
        let select = |bits: u32, set: u32, clear: u32| bits & set | !bits & clear;
        Ok(operation([result.slot, sources[0].slot, sources[1].slot, sources[2].slot], move |a, b, c| {
            let by_c = |row: usize| select(c, rows[row + 1], rows[row]);
            select(a, select(b, by_c(6), by_c(4)), select(b, by_c(2), by_c(0)))
        }))
    }

    fn packed_integer(&mut self, name: &str, half: Type) -> Result<Op> {
        self.require(90)?;
        let known = half.bits() == 16 && matches!(name, "add" | "min" | "max");
        let Some(combine) = integer_update(name).filter(|_| known) else { return unknown() };
        let one = move |a: u64, b: u64| combine(half, a, [b, 0]) & 0xffff;
        self.lanewise(U32, &[U32; 2], move |[a, b, ..]| one(a, b) | one(a >> 16, b >> 16) << 16)
    }

    /// Multiplies the `terms` parts of one word by as many bytes of another.
    fn dot_product(&mut self, left: Type, terms: u32) -> Result<Op> {
        let right = self.take_type()?;
        let first_byte = match (terms, self.take_one(&["lo", "hi"])) {
            (4, None) | (2, Some("lo")) => 0,
            (2, Some(_)) => 2,
            _ => return unknown(),
        };
        let part = |ty: Type, word: u64, bits: u32, index: u32| {
            if ty.is_signed() { Type::Signed(bits) } else { Type::Unsigned(bits) }
                .integer(word >> (bits * index))
        };
        self.lanewise(U32, &[U32; 3], move |[a, b, c, _]| {
            let products =
                (0..terms).map(|i| part(left, a, 32 / terms, i) * part(right, b, 8, first_byte + i));
            c.wrapping_add(products.sum::<i128>() as u64)
        })
    }

    fn funnel_shift(&mut self, ty: Type) -> Result<Op> {
        let (Some(direction), Some(mode)) = (self.take_one(&["l", "r"]), self.take_one(&["wrap", "clamp"]))
        else {
            return unknown();
        };
        let (left, wrap) = (direction == "l", mode == "wrap");
        self.lanewise(ty, &[ty, ty, U32], move |[low, high, count, _]| {
            let both = high << 32 | low & low_bits(32);
            let count = if wrap { count as u32 & 31 } else { (count as u32).min(32) };
            if left { both << count >> 32 } else { both >> count }
        })
    }

    /// Sums and products, with the carry flag of multi-word arithmetic.
    fn arithmetic(&mut self, name: &str, ty: Type) -> Result<Op> {
        let (stem, carries_in) = name.strip_suffix('c').map_or((name, false), |stem| (stem, true));
        let (carries_out, saturates) = (self.take("cc"), self.take("sat"));
        let (subtracts, multiplies) = (stem == "sub", matches!(stem, "mul" | "mad"));
        let half = if multiplies { self.take_one(&["lo", "hi", "wide"]) } else { Some("lo") };
        let (result, shift) = match half {
            Some("lo") => (ty, 0),
            Some("hi") => (ty, ty.bits()),
            Some(_) if ty.bits() < 64 => (Type::Bits(2 * ty.bits()), 0),
            _ => return unknown(),
        };
        ensure!(!saturates || !multiplies, InvalidPtx, "unknown instruction");
        let mut sources = self.sources(&[ty, ty, result][..if stem == "mad" { 3 } else { 2 }])?;
        sources.resize(3, self.constant(0));
        sources.extend(carries_in.then_some(self.carry));
        let mut results = vec![self.destination(0, result)?];
        results.extend(carries_out.then_some(self.carry));
        let word = if saturates { ty } else { Type::Bits(result.bits()) };
        let function = move |[a, b, c, carry]: [u64; 4]| {
            let product = || (ty.integer(a).wrapping_mul(ty.integer(b)) >> shift) as u64;
            let (x, y) = if multiplies { (product(), c) } else { (a, b) };
            let (x, y) = (word.integer(x), word.integer(y) + i128::from(carry & 1));
            let sum = if subtracts { x - y } else { x + y };
            [if saturates { ty.saturate(sum) } else { sum } as u64, (sum >> word.bits()) as u64 & 1]
        };
        Ok(per_lane(results, sources, Box::new(function)))
    }
}
