//! The attributes that convolutions and pools share: how a window moves over an image.

use einfuse_core::Dim;
use einfuse_ir::{ConvAxis, Result, ensure};

use crate::call::Call;

/// Far above any real stride or pad, and low enough that products of two cannot overflow.
const LIMIT: i64 = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AutoPad {
    Explicit,
    Valid,
    /// An odd pixel of padding goes after the image.
    SameUpper,
    SameLower,
}

impl AutoPad {
    pub fn of(c: &Call) -> Result<Self> {
        use AutoPad::*;
        let choices =
            [("NOTSET", Explicit), ("VALID", Valid), ("SAME_UPPER", SameUpper), ("SAME_LOWER", SameLower)];
        // Some exporters write an empty string for the default.
        if c.attrs.text("auto_pad")? == Some("") {
            Ok(Explicit)
        } else {
            c.attrs.choice("auto_pad", &choices)
        }
    }

    pub fn is_same(self) -> bool {
        matches!(self, Self::SameUpper | Self::SameLower)
    }

    /// Shares padding between the two sides.
    pub fn share(self, total: i64) -> (i64, i64) {
        let half = total.div_euclid(2);
        if self == Self::SameUpper { (half, total - half) } else { (total - half, half) }
    }
}

/// An attribute with `count` integers, each at least `least`, which is also their default.
pub(super) fn per_axis(c: &Call, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    let values = c.attrs.ints(name)?.unwrap_or_else(|| vec![least; count]);
    ensure!(values.len() == count, "attribute `{name}` needs {count} values, not {}", values.len());
    let are_sane = values.iter().all(|value| (least..LIMIT).contains(value));
    ensure!(are_sane, "attribute `{name}` is {values:?}, and its values must be from {least} to 2^30");
    Ok(values)
}

/// The strides, the dilations and the explicit padding.
pub(super) fn stated_axes(c: &Call, count: usize) -> Result<Vec<ConvAxis>> {
    let (strides, dilations) = (per_axis(c, "strides", count, 1)?, per_axis(c, "dilations", count, 1)?);
    let pads = match AutoPad::of(c)? {
        AutoPad::Explicit => per_axis(c, "pads", 2 * count, 0)?,
        _ => vec![0; 2 * count],
    };
    let axis = |n: usize| ConvAxis {
        stride: strides[n],
        dilation: dilations[n],
        padding: (pads[n], pads[n + count]),
    };
    Ok((0..count).map(axis).collect())
}

/// How a window of `taps` moves over `pixels`, with automatic padding worked out.
pub(super) fn moving_axes(c: &mut Call, pixels: &[Dim], taps: &[Dim]) -> Result<Vec<ConvAxis>> {
    ensure!(
        pixels.len() == taps.len(),
        "a window of {} axes does not fit an image of {}",
        taps.len(),
        pixels.len()
    );
    let (mut axes, auto_pad) = (stated_axes(c, pixels.len())?, AutoPad::of(c)?);
    if auto_pad.is_same() {
        for ((axis, pixels), taps) in axes.iter_mut().zip(pixels).zip(taps) {
            let covered = (c.div_ceil(pixels, axis.stride)? - 1) * axis.stride + reach(axis, taps);
            axis.padding = auto_pad.share(c.pin(&(covered - pixels))?.max(0));
        }
    }
    Ok(axes)
}

/// The pixels from a window's first tap to its last.
pub(super) fn reach(axis: &ConvAxis, taps: &Dim) -> Dim {
    (taps - 1) * axis.dilation + 1
}
