//! The grouped product: a block-diagonal one, whose blocks have boundaries that are data.

use einfuse_core::{Affine, Axis, Dim, Grouped};

/// A product of two operands, whose rows or depth are cut into groups at the positions that a third one lists.
///
/// | `along` | Result |
/// |---|---|
/// | `Rows` | `y[row, column] = Σ_depth a[row, depth] · b[the row's group, depth, column]`, or 0 for a row in no group |
/// | `Depth` | `y[group, row, column] = Σ a[row, depth] · b[depth, column]`, over the group's part of the depth |
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GroupedProduct {
    pub along: Grouped,
    /// Of the digits `GROUP`, `ROW`, `COLUMN` and `DEPTH`.
    pub extents: [Dim; 4],
    /// Where `a` and `b` are read.
    pub reads: [Affine; 2],
}

impl GroupedProduct {
    pub const GROUP: Axis = 0;
    pub const ROW: Axis = 1;
    pub const COLUMN: Axis = 2;
    pub const DEPTH: Axis = 3;

    /// The digits that the result runs over.
    pub fn kept(&self) -> &'static [Axis] {
        match self.along {
            Grouped::Rows => &[Self::ROW, Self::COLUMN],
            Grouped::Depth => &[Self::GROUP, Self::ROW, Self::COLUMN],
        }
    }

    /// The digit that is cut into groups.
    pub fn ragged(&self) -> Axis {
        match self.along {
            Grouped::Rows => Self::ROW,
            Grouped::Depth => Self::DEPTH,
        }
    }

    /// The number of elements in the result.
    pub fn size(&self) -> Dim {
        self.kept().iter().map(|&digit| &self.extents[digit]).product()
    }

    /// The most multiply-adds that it takes. That does not depend on the number of groups.
    pub fn terms(&self) -> Dim {
        self.extents[Self::ROW..].iter().product()
    }
}
