//! Why the data made a run fail.

use std::fmt;

/// Kernels fail in one way, by a lookup out of range. So a graph that must refuse some other
/// value looks up a position that is far below any axis, and that position says why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Index { index: i64, extent: i64 },
    ZeroDivisor,
    SequenceLength { length: i64, frames: i64 },
}

impl Fault {
    /// The position for a zero divisor. Added to a negative index, it keeps that from counting from the end.
    pub const MARK: i64 = -(1 << 62);
    /// Added to a sequence's length, in a table with one more element than there are frames.
    pub const LENGTH_MARK: i64 = Self::MARK + (1 << 40);

    pub fn of_lookup(position: i64, extent: i64) -> Self {
        match position.wrapping_sub(Self::MARK) {
            0 => Self::ZeroDivisor,
            index if (Self::MARK / 2..0).contains(&index) => Self::Index { index, extent },
            _ if i32::try_from(position.wrapping_sub(Self::LENGTH_MARK)).is_ok() => {
                Self::SequenceLength { length: position - Self::LENGTH_MARK, frames: extent - 1 }
            }
            _ => Self::Index { index: position, extent },
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Index { index, extent } => {
                write!(f, "index {index} is out of range for an axis of length {extent}")
            }
            Self::ZeroDivisor => f.write_str("an integer is divided by zero"),
            Self::SequenceLength { length, frames } => {
                write!(f, "a sequence's length is {length}, but must be from 0 to the {frames} frames given")
            }
        }
    }
}
