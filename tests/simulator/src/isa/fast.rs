//! Vector forms of the commonest instructions. A test holds each to the general definition.

use super::compare::Relation;
use super::decoder::Decoder;
use super::float::{reciprocal, round, truncate};
use super::integer::permute;
use super::rounding::{f16_to_f32, f32_to_bf16, f32_to_f16};
use crate::fault::Result;
use crate::machine::Op;
use crate::machine::registers::{Slot, Value, each_lane, vectorised};
use crate::ptx::{Operand, Type};

/// The greater of two numbers, as `max.f32` has it.
#[inline(always)]
fn greater(a: f32, b: f32) -> f32 {
    if a == b { f32::from_bits(a.to_bits() & b.to_bits()) } else { a.max(b) }
}

#[inline(always)]
fn flush(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE { 0f32.copysign(value) } else { value }
}

/// `max.NaN.f32`, or with a negative sign `min.NaN.f32`.
#[inline(always)]
fn greater_or_nan(a: f32, b: f32, sign: f32) -> f32 {
    if a.is_nan() || b.is_nan() { f32::from_bits(0x7fff_ffff) } else { sign * greater(sign * a, sign * b) }
}

/// A neighbour of `a * b + c`, and what it falls short by.
#[inline(always)]
fn fma_with_error([a, b, c]: [f32; 3]) -> (f32, f64) {
    let (product, c) = (f64::from(a) * f64::from(b), f64::from(c));
    let sum = product + c;
    let (taken, nearest) = (sum - product, sum as f32);
    (nearest, (sum - f64::from(nearest)) + ((product - (sum - taken)) + (c - taken)))
}

/// Rounds the negation up, which gives an exact zero its proper sign.
#[inline(always)]
fn fma_down(a: f32, b: f32, c: f32) -> f32 {
    let (nearest, error) = fma_with_error([-a, b, -c]);
    -if error > 0.0 { nearest.next_up() } else { nearest }
}

/// Rounds to odd, after which a rounding to 16 bits is as if it were the only one.
#[inline(always)]
fn fma_to_odd(operands: [f32; 3]) -> f32 {
    let (nearest, error) = fma_with_error(operands);
    let is_inexact = error.abs() > 0.0 && nearest.is_finite();
    let is_too_large = is_inexact && error.is_sign_negative() != nearest.is_sign_negative();
    f32::from_bits(nearest.to_bits().wrapping_sub(is_too_large.into()) | u32::from(is_inexact))
}

#[inline(always)]
fn fma_f16x2(a: u32, b: u32, c: u32) -> u32 {
    let low = fma_to_odd([f16_to_f32(a), f16_to_f32(b), f16_to_f32(c)]);
    let high = fma_to_odd([f16_to_f32(a >> 16), f16_to_f32(b >> 16), f16_to_f32(c >> 16)]);
    f32_to_f16(high) << 16 | f32_to_f16(low)
}

#[inline(always)]
fn fma_bf16x2(a: u32, b: u32, c: u32) -> u32 {
    let widen = |word: u32| f32::from_bits(word & 0xffff_0000);
    let low = fma_to_odd([widen(a << 16), widen(b << 16), widen(c << 16)]);
    f32_to_bf16(fma_to_odd([widen(a), widen(b), widen(c)])) << 16 | f32_to_bf16(low)
}

pub(super) fn operation<D: Value, A: Value, B: Value, C: Value>(
    [d, a, b, c]: [Slot; 4],
    function: impl Fn(A, B, C) -> D + Copy + Send + Sync + 'static,
) -> Op {
    Op::Compute(Box::new(move |registers, mask| {
        vectorised(
            #[inline(always)]
            || {
                let (a, b, c) = (registers.get(a), registers.get(b), registers.get(c));
                registers.set(d, mask, each_lane(|lane| function(a[lane], b[lane], c[lane])));
            },
        );
    }))
}

impl Decoder<'_> {
    /// The slots of the operands, if there are as many as `wide` describes and the result is as wide as it
    /// says.
    fn slots(&mut self, wide: &[bool]) -> Result<Option<[Slot; 4]>> {
        let plain = |operand: &Operand<'_>| !matches!(operand, Operand::List(_) | Operand::Not(_));
        let stated = self.modifiers.last().and_then(|word| Type::named(word));
        let (Some(stated), true) =
            (stated, self.operands.len() == wide.len() && self.operands.iter().all(plain))
        else {
            return Ok(None);
        };
        // The opcode's type says how to read a literal.
        let ty = |wide: bool| match (wide, stated.bits() == 64) {
            (true, false) => Type::U64,
            (false, true) => Type::Bits(16),
            _ => stated,
        };
        let result = self.destination(0, if wide[0] { Type::U64 } else { Type::Bits(8) })?;
        if (result.bits == 64) != wide[0] {
            return Ok(None);
        }
        let mut slots = [result.slot; 4];
        for index in 1..wide.len() {
            let is_selector = index == 3 && self.name == "selp";
            slots[index] = self.source(index, if is_selector { Type::Pred } else { ty(wide[index]) })?.slot;
        }
        self.modifiers.clear();
        Ok(Some(slots))
    }

    fn unary<D: Value, A: Value>(
        &mut self,
        f: impl Fn(A) -> D + Copy + Send + Sync + 'static,
    ) -> Result<Option<Op>> {
        Ok(self.slots(&[D::WIDE, A::WIDE])?.map(|slots| operation(slots, move |a, _: u32, _: u32| f(a))))
    }

    fn binary<D: Value, A: Value, B: Value>(
        &mut self,
        f: impl Fn(A, B) -> D + Copy + Send + Sync + 'static,
    ) -> Result<Option<Op>> {
        Ok(self
            .slots(&[D::WIDE, A::WIDE, B::WIDE])?
            .map(|slots| operation(slots, move |a, b, _: u32| f(a, b))))
    }

    fn ternary<D: Value, A: Value, C: Value>(
        &mut self,
        f: impl Fn(A, A, C) -> D + Copy + Send + Sync + 'static,
    ) -> Result<Option<Op>> {
        Ok(self.slots(&[D::WIDE, A::WIDE, A::WIDE, C::WIDE])?.map(|slots| operation(slots, f)))
    }

    fn fast_comparison(&mut self) -> Result<Option<Op>> {
        let [relation, ty] = self.modifiers[..] else { return Ok(None) };
        let Some(relation) = Relation::named(relation) else { return Ok(None) };
        match ty {
            "b32" | "u32" => self.binary(move |a: u32, b| relation.holds(a, b)),
            "s32" => self.binary(move |a: i32, b| relation.holds(a, b)),
            "b64" | "u64" => self.binary(move |a: u64, b| relation.holds(a, b)),
            "s64" => self.binary(move |a: i64, b| relation.holds(a, b)),
            "f32" => self.binary(move |a: f32, b| relation.holds(a, b)),
            _ => Ok(None),
        }
    }

    pub(super) fn fast(&mut self, opcode: &str) -> Result<Option<Op>> {
        match opcode {
            _ if !self.uses_fast_forms => Ok(None),
            "mov.pred" | "mov.b16" | "mov.u16" | "mov.b32" | "mov.u32" | "mov.s32" | "mov.f32"
            | "cvt.u32.u64" => self.unary(|a: u32| a),
            "mov.b64" | "mov.u64" | "mov.f64" | "cvta.to.global.u64" | "cvta.global.u64" => {
                self.unary(|a: u64| a)
            }
            "selp.b16" | "selp.b32" | "selp.u32" | "selp.s32" | "selp.f32" => {
                self.ternary(|a: u32, b, c: bool| if c { a } else { b })
            }
            "selp.b64" | "selp.f64" => self.ternary(|a: u64, b, c: bool| if c { a } else { b }),
            "and.pred" | "and.b16" | "and.b32" => self.binary(|a: u32, b: u32| a & b),
            "or.pred" | "or.b16" | "or.b32" => self.binary(|a: u32, b: u32| a | b),
            "xor.pred" | "xor.b32" => self.binary(|a: u32, b: u32| a ^ b),
            "not.pred" | "not.b32" => self.unary(|a: u32| !a),
            "and.b64" => self.binary(|a: u64, b: u64| a & b),
            "or.b64" => self.binary(|a: u64, b: u64| a | b),
            "shl.b32" => self.binary(u32::unbounded_shl),
            "shr.u32" => self.binary(u32::unbounded_shr),
            "shr.s32" => self.binary(|a: i32, b: u32| a >> b.min(31)),
            "shl.b64" => self.binary(u64::unbounded_shl),
            "shr.u64" => self.binary(u64::unbounded_shr),
            "prmt.b32" => self.ternary(permute),
            "add.s32" | "add.u32" => self.binary(u32::wrapping_add),
            "sub.s32" | "sub.u32" => self.binary(u32::wrapping_sub),
            "mul.lo.s32" | "mul.lo.u32" => self.binary(u32::wrapping_mul),
            "mad.lo.s32" | "mad.lo.u32" => self.ternary(|a: u32, b, c| a.wrapping_mul(b).wrapping_add(c)),
            "mul.hi.u32" => self.binary(|a: u32, b: u32| (u64::from(a).wrapping_mul(b.into()) >> 32) as u32),
            "mul.wide.u32" => self.binary(|a: u32, b: u32| u64::from(a).wrapping_mul(b.into())),
            "mul.wide.s32" => self.binary(|a: i32, b: i32| i64::from(a).wrapping_mul(b.into())),
            "mad.wide.s32" => {
                self.ternary(|a: i32, b, c: i64| i64::from(a).wrapping_mul(b.into()).wrapping_add(c))
            }
            "div.u32" => self.binary(|a: u32, b| a.checked_div(b).unwrap_or(u32::MAX)),
            "rem.u32" => self.binary(|a: u32, b| a.checked_rem(b).unwrap_or(u32::MAX)),
            "min.s32" => self.binary(|a: i32, b| a.min(b)),
            "max.s32" => self.binary(|a: i32, b| a.max(b)),
            "add.s64" | "add.u64" => self.binary(u64::wrapping_add),
            "sub.s64" | "sub.u64" => self.binary(u64::wrapping_sub),
            "mul.lo.s64" | "mul.lo.u64" => self.binary(u64::wrapping_mul),
            "mad.lo.s64" => self.ternary(|a: u64, b, c| a.wrapping_mul(b).wrapping_add(c)),
            "min.s64" => self.binary(|a: i64, b| a.min(b)),
            "max.s64" => self.binary(|a: i64, b| a.max(b)),
            "cvt.u32.u16" | "cvt.u16.u32" => self.unary(|a: u32| a & 0xffff),
            "cvt.u64.u32" => self.unary(|a: u32| u64::from(a)),
            "cvt.s64.s32" => self.unary(|a: i32| i64::from(a)),
            "add.f32" | "add.rn.f32" => self.binary(|a: f32, b: f32| a + b),
            "sub.f32" | "sub.rn.f32" => self.binary(|a: f32, b: f32| a - b),
            "mul.f32" | "mul.rn.f32" => self.binary(|a: f32, b: f32| a * b),
            "div.rn.f32" => self.binary(|a: f32, b: f32| a / b),
            "div.full.f32" => self.binary(|a: f32, b: f32| (f64::from(a) * reciprocal(b.into())) as f32),
            "rcp.approx.ftz.f32" => {
                self.unary(|a: f32| flush(truncate::<24>(1.0 / f64::from(flush(a))) as f32))
            }
            "tanh.approx.f32" => self.unary(|a: f32| round::<11>(f64::from(a).tanh()) as f32),
            "fma.rn.f32" => self.ternary(f32::mul_add),
            "fma.rm.f32" => self.ternary(fma_down),
            "rcp.rn.f32" => self.unary(|a: f32| 1.0 / a),
            "copysign.f32" => self.binary(|a: f32, b: f32| b.copysign(a)),
            "max.NaN.f32" => self.binary(|a, b| greater_or_nan(a, b, 1.0)),
            "min.NaN.f32" => self.binary(|a, b| greater_or_nan(a, b, -1.0)),
            "cvt.sat.f32.f32" => self.unary(|a: f32| if a > 0.0 { a.min(1.0) } else { 0.0 }),
            "cvt.rn.f32.s32" => self.unary(|a: i32| a as f32),
            "neg.f32" => self.unary(|a: f32| -a),
            "abs.f32" => self.unary(f32::abs),
            "max.f32" => self.binary(greater),
            "min.f32" => self.binary(|a: f32, b: f32| -greater(-a, -b)),
            "ex2.approx.ftz.f32" => {
                self.unary(|a: f32| flush(truncate::<23>(f64::from(flush(a)).exp2()) as f32))
            }
            "fma.rn.f16x2" => self.ternary(fma_f16x2),
            "fma.rn.bf16x2" => self.ternary(fma_bf16x2),
            "sub.f16x2" | "sub.rn.f16x2" => self.binary(|a, b| fma_f16x2(b, 0xbc00_bc00, a)),
            "sub.bf16x2" | "sub.rn.bf16x2" => self.binary(|a, b| fma_bf16x2(b, 0xbf80_bf80, a)),
            "mul.f16x2" | "mul.rn.f16x2" => self.binary(|a, b| fma_f16x2(a, b, 0x8000_8000)),
            "mul.bf16x2" | "mul.rn.bf16x2" => self.binary(|a, b| fma_bf16x2(a, b, 0x8000_8000)),
            "add.f64" | "add.rn.f64" => self.binary(|a: f64, b: f64| a + b),
            "mul.f64" | "mul.rn.f64" => self.binary(|a: f64, b: f64| a * b),
            "fma.rn.f64" => self.ternary(f64::mul_add),
            "cvt.f32.f16" => self.unary(f16_to_f32),
            "cvt.f32.bf16" => self.unary(|a: u32| f32::from_bits(a << 16)),
            "cvt.rn.f16.f32" => self.unary(f32_to_f16),
            "cvt.rn.bf16.f32" => self.unary(f32_to_bf16),
            "cvt.rn.f16x2.f32" => self.binary(|a, b| f32_to_f16(a) << 16 | f32_to_f16(b)),
            "cvt.rn.bf16x2.f32" => self.binary(|a, b| f32_to_bf16(a) << 16 | f32_to_bf16(b)),
            "cvt.rna.tf32.f32" => {
                self.unary(
                    |a: f32| {
                        if a.is_nan() { 0x7fff_e000 } else { a.to_bits().wrapping_add(0x1000) & !0x1fff }
                    },
                )
            }
            _ if self.name == "setp" => self.fast_comparison(),
            _ => Ok(None),
        }
    }
}
