//! Floating-point formats, and correct rounding into them in every mode.

use crate::ptx::Type;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    NearestEven,
    NearestAway,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn named(word: &str) -> Option<Self> {
        Some(match word {
            "rn" => Self::NearestEven,
            "rna" => Self::NearestAway,
            "rz" => Self::Zero,
            "rm" => Self::Down,
            "rp" => Self::Up,
            _ => return None,
        })
    }

    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::NearestEven => value.round_ties_even(),
            Self::NearestAway => value.round(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

/// A real number, as the nearest `f64` and the side of it on which the number lies.
#[derive(Clone, Copy)]
pub struct Exact {
    nearest: f64,
    /// Only its sign matters.
    error: f64,
}

fn two_sum(a: f64, b: f64) -> (f64, f64) {
    let sum = a + b;
    let part = sum - a;
    (sum, (a - (sum - part)) + (b - part))
}

impl From<f64> for Exact {
    fn from(nearest: f64) -> Self {
        Self { nearest, error: 0.0 }
    }
}

impl Exact {
    fn new(nearest: f64, error: f64, operands: &[f64]) -> Self {
        match operands.iter().all(|operand| operand.is_finite()) {
            true if nearest.is_infinite() => Self { nearest, error: -nearest },
            true => Self { nearest, error },
            false => nearest.into(),
        }
    }

    pub fn integer(value: i128) -> Self {
        let nearest = value as f64;
        Self { nearest, error: (value - nearest as i128) as f64 }
    }

    /// `a * b + c`, with the error term of Boldo and Muller. The mode decides only the sign of a zero.
    pub fn fma(a: f64, b: f64, c: f64, mode: Rounding) -> Self {
        let (nearest, product) = (a.mul_add(b, c), a * b);
        if nearest == 0.0 && mode == Rounding::Down {
            return (-(-a).mul_add(b, -c)).into();
        }
        let (low, lowest) = two_sum(c, a.mul_add(b, -product));
        let (high, middle) = two_sum(product, low);
        Self::new(nearest, ((high - nearest) + middle) + lowest, &[a, b, c])
    }

    pub fn product(a: f64, b: f64) -> Self {
        Self::new(a * b, a.mul_add(b, -(a * b)), &[a, b])
    }

    pub fn quotient(a: f64, b: f64) -> Self {
        let nearest = a / b;
        if b == 0.0 {
            nearest.into()
        } else {
            Self::new(nearest, (-nearest).mul_add(b, a) * b.signum(), &[a, b])
        }
    }

    pub fn root(a: f64) -> Self {
        let nearest = a.sqrt();
        Self::new(nearest, (-nearest).mul_add(nearest, a), &[a])
    }

    fn below(self) -> f64 {
        if self.error < 0.0 { self.nearest.next_down() } else { self.nearest }
    }

    fn above(self) -> f64 {
        if self.error > 0.0 { self.nearest.next_up() } else { self.nearest }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
    /// Unused low bits.
    padding: u32,
}

impl Format {
    pub const F16: Self = Self { exponent_bits: 5, fraction_bits: 10, padding: 0 };
    pub const BF16: Self = Self { exponent_bits: 8, fraction_bits: 7, padding: 0 };
    pub const TF32: Self = Self { exponent_bits: 8, fraction_bits: 10, padding: 13 };
    pub const F32: Self = Self { exponent_bits: 8, fraction_bits: 23, padding: 0 };
    pub const F64: Self = Self { exponent_bits: 11, fraction_bits: 52, padding: 0 };

    /// The format of a type, or of each half of a packed one.
    pub fn of(ty: Type) -> Option<Self> {
        Some(match ty {
            Type::F16 | Type::F16x2 => Self::F16,
            Type::Bf16 | Type::Bf16x2 => Self::BF16,
            Type::Tf32 => Self::TF32,
            Type::F32 => Self::F32,
            Type::F64 => Self::F64,
            _ => return None,
        })
    }

    pub fn sign_bit(self) -> u64 {
        1 << (self.exponent_bits + self.fraction_bits + self.padding)
    }

    pub fn infinity(self) -> u64 {
        ((1 << self.exponent_bits) - 1) << (self.fraction_bits + self.padding)
    }

    pub fn largest(self) -> u64 {
        self.infinity() - (1 << self.padding)
    }

    /// Replaces a subnormal number by a zero of its sign.
    pub fn flush(self, bits: u64) -> u64 {
        if bits & self.infinity() == 0 { bits & self.sign_bit() } else { bits }
    }

    pub fn value(self, bits: u64) -> f64 {
        match self {
            Self::F16 => f16_to_f32(bits as u32).into(),
            Self::BF16 => f32::from_bits((bits as u32) << 16).into(),
            Self::F64 => f64::from_bits(bits),
            _ => f32::from_bits(bits as u32).into(),
        }
    }

    pub fn nearest(self, value: f64) -> u64 {
        self.round(value.into(), Rounding::NearestEven)
    }

    pub fn round(self, exact: Exact, mode: Rounding) -> u64 {
        let negative = exact.nearest.is_sign_negative();
        if self == Self::F64 {
            return f64::to_bits(match mode {
                Rounding::NearestEven | Rounding::NearestAway => exact.nearest,
                Rounding::Zero if negative => exact.above(),
                Rounding::Zero | Rounding::Down => exact.below(),
                Rounding::Up => exact.above(),
            });
        }
        if exact.nearest.is_nan() {
            return self.sign_bit() - (1 << self.padding);
        }
        let sign = if negative { self.sign_bit() } else { 0 };
        // Of the two neighbours, the odd one can be rounded again without a double-rounding error.
        let odd = if exact.below().to_bits() & 1 == 1 { exact.below() } else { exact.above() };
        if odd.is_infinite() {
            return sign | self.infinity();
        }
        let bits = odd.abs().to_bits();
        let significand = bits & ((1 << 52) - 1) | u64::from(bits >> 52 != 0) << 52;
        let exponent = (bits >> 52) as i64 - 1023 + (1 << (self.exponent_bits - 1)) - 1;
        let dropped = (52 - i64::from(self.fraction_bits) + (1 - exponent).max(0)).min(60);
        let (kept, rest, half) =
            (significand >> dropped, significand & ((1 << dropped) - 1), 1 << (dropped - 1));
        let outward = mode == if negative { Rounding::Down } else { Rounding::Up };
        let (increment, overflow) = match mode {
            Rounding::NearestEven => (rest + (kept & 1) > half, self.infinity()),
            Rounding::NearestAway => (rest >= half, self.infinity()),
            _ if outward => (rest > 0, self.infinity()),
            _ => (false, self.largest()),
        };
        let magnitude = ((exponent.max(1) as u64 - 1) << self.fraction_bits) + kept + u64::from(increment);
        sign | (magnitude << self.padding).min(overflow)
    }
}

/// Widens the low half of a word, without branches or subnormal arithmetic, so that loops of it vectorise.
#[inline(always)]
pub fn f16_to_f32(bits: u32) -> f32 {
    let shifted = (bits & 0x7fff) << 13;
    let normal = shifted + if shifted >= 31 << 23 { 224 << 23 } else { 112 << 23 };
    let subnormal = f32::from_bits(shifted + (113 << 23)) - f32::from_bits(113 << 23);
    f32::from_bits(if shifted < 1 << 23 { subnormal.to_bits() } else { normal } | (bits & 0x8000) << 16)
}

/// Rounds to nearest even, in the same manner.
#[inline(always)]
pub fn f32_to_f16(value: f32) -> u32 {
    let (sign, bits) = (value.to_bits() >> 16 & 0x8000, value.to_bits() & 0x7fff_ffff);
    let normal = (bits.wrapping_sub(112 << 23).wrapping_add(0xfff + (bits >> 13 & 1)) >> 13).min(0x7c00);
    // Adding one half leaves units of 2^-24 in the low bits.
    let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    if value.is_nan() { 0x7fff } else { sign | if bits < 113 << 23 { subnormal } else { normal } }
}

#[inline(always)]
pub fn f32_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fff } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16 }
}
