//! What products and attentions were recognised as, which the graph and the plan both record.

use std::ops::Range;

use crate::{Axis, Dim};

/// What a product was recognised as. The operands alone always say what to compute.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    Plain,
    /// Block-diagonal: the batch axes are the heads.
    PerHead,
    Conv(Conv),
}

/// The role of a product that is cut into groups, at ends that are data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grouped {
    /// Each group of rows has a `b` of its own, as each expert has weights for its tokens.
    Rows,
    /// Each group has a result of its own, as the gradient of those weights does.
    Depth,
}

impl Grouped {
    /// Each group's part of `0..extent`. It starts where the one before ends, and an end that is out of order or out
    /// of range is moved to the nearest place that is neither.
    pub fn ranges(ends: impl Iterator<Item = i64>, extent: usize) -> impl Iterator<Item = Range<usize>> {
        ends.scan(0, move |start: &mut usize, end| {
            let end = end.clamp(*start as i64, extent as i64) as usize;
            Some(std::mem::replace(start, end)..end)
        })
    }

    /// The batches, rows, columns and depth of the plain product that this would be if its groups were equal.
    pub fn evenly(self, [groups, rows, columns, depth]: [i64; 4]) -> [i64; 4] {
        let share = |extent: i64| (extent - 1) / groups.max(1) + 1;
        match self {
            Self::Rows => [groups.min(rows), share(rows), columns, depth],
            Self::Depth => [groups, rows, columns, share(depth)],
        }
    }
}

/// A product as a convolution of the image `a` with the filter `b`.
///
/// The batch axes are groups and the columns are output channels. Rows that no window names are images, and
/// depth axes that no window names are input channels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    pub windows: Vec<Window>,
    pub pass: ConvPass,
}

/// What a convolution is for. It computes the same whichever this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvPass {
    Forward,
    /// The image is an output's gradient, and the filter is flipped. A strided convolution's phases are columns.
    DataGrad,
    /// The filter is an output's gradient. So a window's output and tap, and its stride and dilation, are the
    /// other way round from the forward pass, whose images are the channels here, and whose input channels are
    /// the images.
    FilterGrad,
}

/// One spatial axis of a convolution. It reads pixel `output·stride + tap·dilation − padding`, and zero
/// outside `0..pixels`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// A row axis; `None` if there is one output position.
    pub output: Option<Axis>,
    /// A depth axis; `None` if there is one tap.
    pub tap: Option<Axis>,
    pub stride: i64,
    pub dilation: i64,
    pub padding: Dim,
    pub pixels: Dim,
    /// Elements between neighbouring pixels of the image. Its first pixel lies `Σ padding·pitch` past the
    /// offset of `a`.
    pub pitch: Dim,
}

/// How a streamed fold turns a row of scores into weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum FoldKind {
    /// The weights are the softmax of the scores.
    #[default]
    Softmax,
    /// The weights are the scores themselves.
    Sum,
    /// There are no weights: only the greatest score counts.
    Max,
}

impl FoldKind {
    /// The score of a key that a mask hides.
    pub fn hidden(self) -> f64 {
        if self == Self::Sum { 0.0 } else { f64::NEG_INFINITY }
    }
}

/// The rows of an attention that give zeros where their softmax is NaN, and pass no gradient.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum ClearedRows {
    #[default]
    None,
    /// Those with no visible key: every score is −∞.
    Empty,
    /// Those, and the ones with a score that is NaN or +∞.
    Nan,
}

impl ClearedRows {
    pub const ALL: [Self; 3] = [Self::None, Self::Empty, Self::Nan];

    /// Whether a row with this greatest score is cleared.
    pub fn includes(self, max: f64) -> bool {
        match self {
            Self::None => false,
            Self::Empty => max == f64::NEG_INFINITY,
            Self::Nan => !max.is_finite(),
        }
    }
}
