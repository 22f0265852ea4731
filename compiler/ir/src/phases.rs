//! The polyphase form of a transposed convolution, which is also a convolution's gradient by its image.
//!
//! Along an axis, pixel `p` goes through tap `t` to pixel `p·stride + t·dilation`. Those with one remainder by the
//! stride, their phase, are reached by evenly spaced taps, and so are an ordinary convolution of stride 1.
//!
//! Phases with equally many taps are more output channels of one convolution. The others cannot join it by way of
//! a filter padded with zeros, as 0 × NaN would spoil pixels that no tap reaches.

use std::ops::Range;

/// Neighbouring phases of one axis. Pixel `q·stride + range.start + r` is the sum, over `j < taps`, of pixel
/// `q − delay − j·dilation` times tap `first_tap + r + j·tap_step`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Phases {
    pub range: Range<i64>,
    pub taps: i64,
    pub first_tap: i64,
    pub tap_step: i64,
    pub delay: i64,
    pub dilation: i64,
}

impl Phases {
    /// For the taps, stride and dilation of each axis: the phases that each convolution makes. Those that no tap
    /// reaches are left out.
    pub fn split(axes: impl IntoIterator<Item = [i64; 3]>) -> Vec<Vec<Self>> {
        axes.into_iter().fold(vec![Vec::new()], |convolutions, axis| {
            let along = Self::along(axis);
            let extended = |outer: Vec<Self>| {
                along.iter().map(move |next| [&outer[..], std::slice::from_ref(next)].concat())
            };
            convolutions.into_iter().flat_map(extended).collect()
        })
    }

    fn along([taps, stride, dilation]: [i64; 3]) -> Vec<Self> {
        let (mut common, mut rest) = (stride, dilation);
        while rest != 0 {
            (common, rest) = (rest, common % rest);
        }
        let tap_step = stride / common;
        let starting_with = |first_taps: Range<i64>| {
            let (first_tap, reach) = (first_taps.start, first_taps.start * dilation);
            Self {
                range: reach % stride..reach % stride + (first_taps.end - first_tap),
                taps: (taps - first_tap + tap_step - 1) / tap_step,
                first_tap,
                tap_step,
                delay: reach / stride,
                dilation: dilation / common,
            }
        };
        let reached = taps.min(tap_step);
        if dilation > 1 {
            return (0..reached).map(|tap| starting_with(tap..tap + 1)).collect();
        }
        let longer = taps % stride;
        [0..longer, longer..reached].into_iter().filter(|run| !run.is_empty()).map(starting_with).collect()
    }

    pub fn count(&self) -> i64 {
        self.range.end - self.range.start
    }

    /// How far behind its result the convolution reads.
    pub fn reach(&self) -> i64 {
        self.delay + (self.taps - 1) * self.dilation
    }
}
