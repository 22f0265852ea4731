//! Element types, and single values of them.

use std::fmt;
use std::hash::{Hash, Hasher};

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

impl DType {
    pub const ALL: [Self; 13] = {
        use DType::*;
        [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, Bf16, F32, F64]
    };

    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// Whether this is a 16-bit float.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    pub fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// The type that arithmetic on this one is done in: 16-bit floats are for storage only.
    pub fn computed(self) -> Self {
        if self.is_half() { Self::F32 } else { self }
    }

    pub fn name(self) -> &'static str {
        ["bool", "u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"]
            [self as usize]
    }

    /// Keeps the bits of `value` that this integer type holds.
    pub fn wrap(self, value: i64) -> i64 {
        match self {
            Self::Bool => i64::from(value != 0),
            Self::U8 => i64::from(value as u8),
            Self::U16 => i64::from(value as u16),
            Self::U32 => i64::from(value as u32),
            Self::I8 => i64::from(value as i8),
            Self::I16 => i64::from(value as i16),
            Self::I32 => i64::from(value as i32),
            _ => value,
        }
    }

    /// The nearest value that this float type holds.
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::F16 => f16::from_f64(value).to_f64(),
            Self::Bf16 => bf16::from_f64(value).to_f64(),
            Self::F32 => f64::from(value as f32),
            _ => value,
        }
    }

    /// The least and greatest values; the infinities for a float type.
    pub fn range(self) -> (Scalar, Scalar) {
        let unused_bits = 64 - 8 * self.size();
        match self {
            Self::Bool => (Scalar::Int(0), Scalar::Int(1)),
            _ if self.is_float() => (Scalar::Float(f64::NEG_INFINITY), Scalar::Float(f64::INFINITY)),
            _ if self.is_unsigned() => (Scalar::Int(0), Scalar::Int((u64::MAX >> unused_bits) as i64)),
            _ => (Scalar::Int(i64::MIN >> unused_bits), Scalar::Int(i64::MAX >> unused_bits)),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One value, whose [`DType`] is kept elsewhere. Booleans are 0 and 1, and a `u64` is its bits.
///
/// Equality is of bits: NaN equals itself, and the two zeros differ.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    Int(i64),
    Float(f64),
}

impl Scalar {
    /// `value` as a `dtype`.
    pub fn of(dtype: DType, value: f64) -> Self {
        Self::Float(value).cast(DType::F64, dtype)
    }

    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    pub fn to_i64(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    /// Floats round to nearest even, and truncate towards zero on the way to an integer. Integers wrap.
    pub fn cast(self, from: DType, to: DType) -> Self {
        match self {
            Self::Int(value) if to.is_float() && from == DType::U64 => {
                Self::Float(to.round(value as u64 as f64))
            }
            Self::Int(value) if to.is_float() => Self::Float(to.round(value as f64)),
            Self::Int(value) => Self::Int(to.wrap(value)),
            Self::Float(value) if to.is_float() => Self::Float(to.round(value)),
            Self::Float(value) if to == DType::Bool => Self::from(value != 0.0),
            Self::Float(value) if to == DType::U64 && value >= 0.0 => Self::Int(value as u64 as i64),
            Self::Float(value) => Self::Int(to.wrap(value as i64)),
        }
    }

    fn bits(self) -> (bool, u64) {
        match self {
            Self::Int(value) => (false, value as u64),
            Self::Float(value) => (true, value.to_bits()),
        }
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Int(value.into())
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) if f64::from(value as f32) == value => write!(f, "{:?}", value as f32),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}
