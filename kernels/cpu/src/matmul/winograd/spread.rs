//! Checks of the filters and the pixels that say whether Winograd's method is accurate enough.
//!
//! Each of its products mixes every pixel of a window with every tap, and the unwanted terms cancel only later. So
//! an output's rounding error follows the largest pixel times the largest tap, even if the two never meet in the
//! definition: a no-data value of −10⁹ under a tap of 0 would leave an error of about 60. That is harmless as long
//! as the taps of each filter are of like size, and so are the pixels of each square. The size of either is its
//! greatest magnitude over the input channels.

use crate::multiply::MAX_PANEL;
use crate::simd::{Vector, inlined};

/// The ratio of sizes up to which they are alike. It costs at most 8 of an `f32`'s 24 bits.
const MOST_SPREAD: f32 = 256.0;
const TAPS: usize = 9;
/// The rows in a survey of filters, which has a column for each: the size of each tap, and then 1 if on some
/// channel one tap is negligible beside another.
pub(super) const SURVEY_ROWS: usize = TAPS + 1;

/// The least and the greatest of some sizes.
#[derive(Clone, Copy)]
struct Spread(f32, f32);

impl Spread {
    const NONE: Self = Self(f32::INFINITY, 0.0);

    /// Passes over a NaN, which the sums will show.
    #[inline(always)]
    fn with(self, size: f32) -> Self {
        Self(if size < self.0 { size } else { self.0 }, if size > self.1 { size } else { self.1 })
    }

    #[inline(always)]
    fn is_narrow(self) -> bool {
        self.1 <= MOST_SPREAD * self.0
    }
}

/// Adds some channels to a survey. They are nine matrices of taps, end to end, with a column for each filter.
pub(super) fn survey_filters(taps: &[f32], survey: &mut [f32]) {
    let (width, len) = (survey.len() / SURVEY_ROWS, taps.len() / TAPS);
    let (sizes, gaps) = survey.split_at_mut(TAPS * width);
    for channel in (0..len).step_by(width) {
        let kernels = &mut [Spread::NONE; MAX_PANEL][..width];
        for (matrix, sizes) in taps.chunks(len).zip(sizes.chunks_mut(width)) {
            for ((tap, size), kernel) in matrix[channel..].iter().zip(sizes).zip(&mut *kernels) {
                (*size, *kernel) = (size.max(tap.abs()), kernel.with(tap.abs()));
            }
        }
        for (gap, Spread(least, greatest)) in gaps.iter_mut().zip(kernels) {
            *gap = gap.max(f32::from(*least < f32::EPSILON * *greatest));
        }
    }
}

/// How strictly an image must be checked, given the filters that it meets.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// Whether a pixel of zeros counts as small. If a channel has a tap of 0, an output that is 0 by definition may
    /// have a huge pixel in its window. Otherwise blank parts of an image need not cost any speed.
    counts_zeros: bool,
}

impl Demand {
    /// `None` unless each filter's taps are of like size. Those of a masked convolution are not.
    pub fn of<'a>(surveys: impl Iterator<Item = &'a [f32]>) -> Option<Self> {
        let mut counts_zeros = false;
        for survey in surveys {
            let width = survey.len() / SURVEY_ROWS;
            let (sizes, gaps) = survey.split_at(TAPS * width);
            let filter =
                |column| sizes[column..].iter().step_by(width).copied().fold(Spread::NONE, Spread::with);
            (0..width).map(filter).all(Spread::is_narrow).then_some(())?;
            counts_zeros |= gaps.contains(&1.0);
        }
        Some(Self { counts_zeros })
    }
}

/// `check(demand, pixels, channels)` takes the four rows of pixels under some squares that lie side by side.
pub(super) type Check = unsafe fn(Demand, &[*const f32], usize) -> bool;

/// A [`Check`] that the pixels of each square, padding apart, are of like size.
pub(super) unsafe fn pixels_are_alike<V: Vector>(
    demand: Demand,
    pixels: &[*const f32],
    channels: usize,
) -> bool {
    let (length, padding) = (pixels.len() / 4, crate::matmul::ZEROS.as_ptr().cast());
    // SAFETY: the caller vouches for the pixels' channels.
    V::enable(inlined!(move || unsafe {
        let size_of = inlined!(|pixel: *const f32| {
            let (rest, mut size) = (channels % V::LANES, V::zero());
            for vector in 0..channels / V::LANES {
                size = size.at_least(V::load(pixel.add(vector * V::LANES)).abs());
            }
            if rest > 0 {
                size = size.at_least(V::load_first(pixel.add(channels - rest), rest).abs());
            }
            size.fold(&inlined!(|a: V, b: V| a.at_least(b)))
        });
        // Neighbouring squares share two columns of pixels.
        let mut left = Spread::NONE;
        for x in (0..length).step_by(2) {
            let mut right = Spread::NONE;
            for at in 0..8 {
                let pixel = pixels[at / 2 * length + x + at % 2];
                let size = size_of(pixel);
                if size > 0.0 || (demand.counts_zeros && pixel != padding) {
                    right = right.with(size);
                }
            }
            if !Spread(left.0.min(right.0), left.1.max(right.1)).is_narrow() {
                return false;
            }
            left = right;
        }
        true
    }))
}
