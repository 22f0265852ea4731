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

    /// Shares padding between the two sides. There is none if the total is negative.
    pub fn share(self, c: &mut Call, total: &Dim) -> Result<Padding> {
        let is_none = c.proves_at_most(total, &Dim::ZERO) || c.is_less(total, &Dim::ZERO);
        let total = if is_none { &Dim::ZERO } else { total };
        let half = c.div_floor(total, &Dim::new(2))?;
        Ok(if self == Self::SameUpper { (half.clone(), total - half) } else { (total - &half, half) })
    }
}

/// What is added before an image and after it.
pub(super) type Padding = (Dim, Dim);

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

/// How a window of `taps` moves over `pixels`, and all of its padding. With a stride, automatic padding depends on the
/// image's size.
pub(super) fn moving_axes(
    c: &mut Call,
    pixels: &[Dim],
    taps: &[Dim],
) -> Result<(Vec<ConvAxis>, Vec<Padding>)> {
    ensure!(
        pixels.len() == taps.len(),
        "a window of {} axes does not fit an image of {}",
        taps.len(),
        pixels.len()
    );
    let (axes, auto_pad) = (stated_axes(c, pixels.len())?, AutoPad::of(c)?);
    let padding = axes.iter().zip(pixels).zip(taps).map(|((axis, pixels), taps)| {
        if !auto_pad.is_same() {
            return Ok((Dim::new(axis.padding.0), Dim::new(axis.padding.1)));
        }
        let covered = (c.div_ceil(pixels, axis.stride)? - 1) * axis.stride + reach(axis, taps);
        auto_pad.share(c, &(covered - pixels))
    });
    let padding = padding.collect::<Result<_>>()?;
    Ok((axes, padding))
}

/// The pixels from a window's first tap to its last.
pub(super) fn reach(axis: &ConvAxis, taps: &Dim) -> Dim {
    (taps - 1) * axis.dilation + 1
}
