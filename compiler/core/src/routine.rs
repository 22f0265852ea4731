//! Routines: work that is not a loop nest. A routine takes whole contiguous buffers and gives one, in which several
//! results lie end to end. Nothing fuses with it.
//!
//! All that the compiler knows of a routine is in this file. Its element type is that of its first operand.

use std::fmt;

use crate::{DType, Dim, Reduction};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Routine {
    Scan(Scan),
}

/// An inclusive running fold along each row, in a computed type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    pub reduction: Reduction,
    pub rows: Dim,
    pub columns: Dim,
}

impl Routine {
    /// The kind of its step.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Scan(_) => "scan",
        }
    }

    /// Every length in it, by name. Each is at least 1, and they are the extents of its step.
    pub fn dims(&self) -> Vec<(&'static str, &Dim)> {
        match self {
            Self::Scan(Scan { rows, columns, .. }) => vec![("rows", rows), ("columns", columns)],
        }
    }

    /// The type and length of each operand.
    pub fn operands(&self, element: DType) -> Vec<(DType, Dim)> {
        match self {
            Self::Scan(Scan { rows, columns, .. }) => vec![(element.computed(), rows * columns)],
        }
    }

    /// The type and length of the result.
    pub fn result(&self, element: DType) -> (DType, Dim) {
        match self {
            Self::Scan(Scan { rows, columns, .. }) => (element, rows * columns),
        }
    }

    /// The least arithmetic that it needs, with a multiply-add as two operations.
    pub fn operations(&self) -> Dim {
        match self {
            Self::Scan(Scan { rows, columns, .. }) => rows * columns,
        }
    }

    pub fn extents(&self) -> Vec<Dim> {
        self.dims().into_iter().map(|(_, dim)| dim.clone()).collect()
    }
}

/// What it computes, in words that "of" and its operands can follow.
impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scan(scan) => write!(f, "running {}", scan.reduction.name()),
        }
    }
}
