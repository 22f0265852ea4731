//! `Pack` and `Unpack`: codes of any width, end to end in words. The low bits come first.

use einfuse_core::{DType, Dim, Scalar, Tensor};
use einfuse_ir::{Error, Result, Value, ensure};

use super::reduce::sum;
use crate::call::{Call, axis};
use crate::expr::e;

/// Each field of the stream of bits is a number of `digits` codes in the base `radix`.
struct Field {
    radix: i64,
    digits: i64,
    bits: i64,
}

impl Field {
    fn stated(c: &Call) -> Result<Self> {
        let (radix, digits) = match (c.attrs.int("bits")?, c.attrs.int("radix")?, c.attrs.int("group_size")?)
        {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(digits @ 1..=62)) => (radix, digits),
            _ => {
                let needed = "it needs `bits` from 1 to 8, or else a `radix` from 2 to 256 and a `group_size` from 1 to 62";
                return Err(Error::Invalid(needed.into()));
            }
        };
        let count = radix.checked_pow(digits as u32);
        let count = count.ok_or_else(|| Error::Invalid(format!("{radix}^{digits} does not fit an i64")))?;
        Ok(Self { radix, digits, bits: i64::from((count - 1).ilog2()) + 1 })
    }
}

pub(super) fn pack(c: &mut Call) -> Result<Value> {
    let (codes, field) = (c.input(0)?, Field::stated(c)?);
    ensure!(codes.dtype == DType::U8, "the codes must be u8, not {}", codes.dtype);
    let dtype = c.attrs.dtype("output_type")?.unwrap_or(DType::U8);
    let (axis, word) = (axis(c.attrs.int_or("axis", -1)?, codes.rank())?, word_bits(dtype)?);
    let (codes, count) = (c.cast(codes, DType::I64)?, c.div_ceil(&codes.shape[axis], field.digits)?);
    let fields = join(c, &codes, axis, &count, field.radix, field.digits)?;
    let count = c.div_ceil(&(count * field.bits), word)?;
    let words = regroup(c, &fields, axis, &count, [field.bits, word])?;
    c.cast(&words, dtype)
}

pub(super) fn unpack(c: &mut Call) -> Result<Value> {
    let ([words, count], field) = (c.inputs()?, Field::stated(c)?);
    let (axis, word) = (axis(c.attrs.int_or("axis", -1)?, words.rank())?, word_bits(words.dtype)?);
    let count = c.known_length(count)?;
    ensure!((0..1 << 48).contains(&c.size_of(&count)), "there cannot be {} codes", c.size_of(&count));
    let (fields, mut needed) = (c.div_ceil(&count, field.digits)?, words.shape.clone());
    needed[axis] = c.div_ceil(&(&fields * field.bits), word)?;
    c.expect_shape("the words", words, &needed)?;
    let words = c.cast(words, DType::I64)?;
    let fields = regroup(c, &words, axis, &fields, [word, field.bits])?;
    let codes = split(c, &fields, axis, field.radix, field.digits)?;
    let codes = c.slice(&codes, axis, &Dim::ZERO, &count, 1)?;
    // The mask changes no code. It shows how narrow they are, so that a weight can stay in 4 bits.
    c.eval(e(codes).cast(DType::U8) & ((field.radix as u64).next_power_of_two() - 1) as f64)
}

fn word_bits(dtype: DType) -> Result<i64> {
    ensure!(matches!(dtype, DType::U8 | DType::U32), "packed words must be u8 or u32, not {dtype}");
    Ok(8 * dtype.size() as i64)
}

/// The same stream of bits, in `count` numbers of another width. One of the widths is a power of two.
fn regroup(c: &mut Call, x: &Value, axis: usize, count: &Dim, [from, to]: [i64; 2]) -> Result<Value> {
    let common = 1 << (from | to).trailing_zeros();
    let pieces = split(c, x, axis, 1 << common, from / common)?;
    join(c, &pieces, axis, count, 1 << common, to / common)
}

/// Replaces each number along an axis by its digits, the least significant first.
fn split(c: &mut Call, x: &Value, axis: usize, radix: i64, digits: i64) -> Result<Value> {
    if digits == 1 {
        return Ok(x.clone());
    }
    let spaced = c.unsqueeze(x, axis + 1)?;
    let digits = if radix.count_ones() == 1 {
        let shifts = e(c.positions(&digits.into(), axis + 1, spaced.rank())?) * f64::from(radix.ilog2());
        (e(&spaced) >> shifts) & (radix - 1) as f64
    } else {
        e(&spaced) / place_values(c, radix, digits, axis + 1, &spaced)? % radix as f64
    };
    let digits = c.eval(digits)?;
    c.merge(&digits, axis)
}

/// The inverse of [`split`], which gives `count` numbers. Digits that it lacks are zeros.
fn join(c: &mut Call, x: &Value, axis: usize, count: &Dim, radix: i64, digits: i64) -> Result<Value> {
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); x.rank()];
    amounts[axis].1 = count * digits - &x.shape[axis];
    let whole = c.pad(x, &amounts, Scalar::Int(0))?;
    if digits == 1 {
        return Ok(whole);
    }
    let shape = [&x.shape[..axis], &[count.clone(), digits.into()], &x.shape[axis + 1..]].concat();
    let grouped = c.reshape(&whole, &shape)?;
    let terms = e(&grouped) * place_values(c, radix, digits, axis + 1, &grouped)?;
    let numbers = sum(c, terms, &[axis + 1])?;
    c.squeeze(&numbers, &[axis + 1])
}

/// The powers of a radix, along an axis of `like`.
fn place_values(c: &mut Call, radix: i64, digits: i64, axis: usize, like: &Value) -> Result<Value> {
    let powers = c.constant(&Tensor::vector((0..digits as u32).map(|n| radix.pow(n)).collect::<Vec<i64>>()));
    c.reshape(&powers, &[vec![digits.into()], vec![Dim::ONE; like.rank() - axis - 1]].concat())
}
