//! Weights that are held as small integers.

use crate::{DType, Scalar};

/// How a flat run of floats is held as unsigned codes: element `i` is
/// `(code[i] − zero[i / block]) · scale[i / block]`.
///
/// The codes are packed into bytes, the earlier in the low bits. Scales are floats of any type but `f64`. Zero points
/// are `u8` or `f32`, and where there are none, each is [`middle`](Self::middle).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    /// 4 or 8.
    pub bits: usize,
    /// A multiple of [`SMALLEST_BLOCK`](Self::SMALLEST_BLOCK). With one scale for each channel it is a whole row.
    pub block: usize,
    /// Whether the model lets a product round its other operand to 8-bit integers, with a scale for each block.
    pub may_round: bool,
}

impl Encoding {
    pub const SMALLEST_BLOCK: usize = 16;

    /// The zero point of a symmetric encoding.
    pub fn middle(self) -> u8 {
        1 << (self.bits - 1)
    }

    /// The bytes that a block's codes take.
    pub fn block_bytes(self) -> usize {
        self.block * self.bits / 8
    }

    /// The number of floats, if parts of these types and lengths are its codes, its scales and any zero points.
    pub fn decoded_len(self, parts: &[(DType, i64)]) -> Option<i64> {
        let &[(DType::U8, bytes), (scales, blocks), ref zeros @ ..] = parts else { return None };
        let is_valid = [4, 8].contains(&self.bits)
            && self.block.is_multiple_of(Self::SMALLEST_BLOCK)
            && scales.computed() == DType::F32
            && blocks.checked_mul(self.block_bytes() as i64) == Some(bytes)
            && (zeros.is_empty() || zeros == [(DType::U8, blocks)] || zeros == [(DType::F32, blocks)]);
        is_valid.then(|| blocks * self.block as i64)
    }

    /// The elements of one block, given its bytes.
    pub fn decode(
        self,
        bytes: impl Iterator<Item = u8>,
        scale: Scalar,
        zero: Option<Scalar>,
    ) -> impl Iterator<Item = Scalar> {
        let (zero, mask) = (zero.map_or(self.middle().into(), Scalar::to_f64), u8::MAX >> (8 - self.bits));
        let codes =
            bytes.flat_map(move |byte| (0..8).step_by(self.bits).map(move |shift| byte >> shift & mask));
        codes.map(move |code| Scalar::Float((f64::from(code) - zero) * scale.to_f64()))
    }
}
