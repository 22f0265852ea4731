//! Fourier transforms, and the mel scale.
//!
//! A short transform is one matrix product. A long one is a few products with small matrices, by Cooley and Tukey's
//! method, or by Bluestein's if its length has no small factor. The matrices are constants, worked out in `f64`.

use std::f64::consts::TAU;

use einfuse_core::{Affine, DType, Dim, Scalar};
use einfuse_ir::{Result, Value, ensure};

use super::{Operator, one};
use crate::call::{Call, axis, expect_rank_from, extents};
use crate::expr::{Expr, e};

pub(super) const OPERATORS: &[Operator] = &[
    one("DFT", 1..=3, "axis inverse onesided", dft)
        .note("Fixes the transform's length. Beyond 512 points the work grows as n log n, for any n."),
    one("STFT", 2..=4, "onesided", stft).note("As `DFT` for each frame. The signal's length stays open."),
    one("MelWeightMatrix", 5..=5, "output_datatype", mel_weights),
];

const LARGEST_RADIX: i64 = 32;
/// Up to this length one product is quicker than the passes of a split, unless both sides are complex.
const LONGEST_DIRECT: i64 = 512;
/// The squares of positions in Bluestein's convolution must fit an `i64`.
const LONGEST: i64 = 1 << 28;

/// The first `bins` sums `Σ x[j]·exp(sign·2πi·jk / length)`, with 1 part for their real parts alone, and otherwise 2.
#[derive(Clone, Copy)]
struct Transform {
    length: i64,
    sign: i64,
    bins: i64,
    parts: i64,
}

impl Transform {
    fn whole(length: i64, sign: i64) -> Self {
        Self { length, sign, bins: length, parts: 2 }
    }

    /// A transform as a node asks for it. One that is one-sided has a real signal, and half of its spectrum.
    fn stated(length: i64, inverse: bool, onesided: bool) -> Result<Self> {
        ensure!((1..=LONGEST).contains(&length), "a transform's length must be from 1 to 2^28, not {length}");
        let whole = Self::whole(length, if inverse { 1 } else { -1 });
        Ok(match (onesided, inverse) {
            (false, _) => whole,
            (true, false) => Self { bins: length / 2 + 1, ..whole },
            (true, true) => Self { parts: 1, ..whole },
        })
    }

    /// Transforms `x[row, part, sample]` into `[row, part, bin]`. Samples that it lacks are zeros.
    fn apply(self, c: &mut Call, x: &Value) -> Result<Value> {
        self.apply_windowed(c, x, None)
    }

    /// The same, with a factor for each sample.
    fn apply_windowed(self, c: &mut Call, x: &Value, window: Option<&Value>) -> Result<Value> {
        let radix = (2..=LARGEST_RADIX).rev().find(|radix| self.length % radix == 0);
        let is_real = x.shape[1].is_one() || self.parts == 1;
        if self.length <= if is_real || radix.is_none() { LONGEST_DIRECT } else { 2 * LARGEST_RADIX } {
            let mut matrix = self.matrix(c, x)?;
            // In the matrix, a window costs no pass, and its products are not rounded. Rounded ones often cancel
            // exactly in a faint bin, whose phase, written as atan(0 / 0), is then NaN.
            if let Some(window) = window {
                let window = c.spread(window, 1, &matrix)?;
                matrix = c.eval(e(matrix) * e(window).cast(x.dtype))?;
            }
            return c.contract([(x, &[0, 1, 2]), (&matrix, &[1, 2, 3, 4])], &[0, 3, 4]);
        }
        let x = &c.eval(window.map_or(e(x), |window| e(x) * e(window).cast(x.dtype)))?;
        let y = match radix {
            Some(radix) => self.split(c, x, radix)?,
            None => self.by_convolution(c, x)?,
        };
        let y = c.slice(&y, 1, &Dim::ZERO, &self.parts.into(), 1)?;
        c.slice(&y, 2, &Dim::ZERO, &self.bins.into(), 1)
    }

    /// The transform of axes 1 and 2 of `x`, as `[part, sample, part, bin]`.
    fn matrix(self, c: &mut Call, x: &Value) -> Result<Value> {
        let (from, sample) = (c.positions(&x.shape[1], 0, 4)?, c.positions(&x.shape[2], 1, 4)?);
        let (to, bin) = (c.positions(&self.parts.into(), 2, 4)?, c.positions(&self.bins.into(), 3, 4)?);
        c.eval_as(x.dtype, cosine(e(sample) * bin * self.sign as f64, self.length, e(from) - to))
    }

    /// Transforms of length `radix` across evenly spaced samples, and then transforms of the rest of the length.
    fn split(self, c: &mut Call, x: &Value, radix: i64) -> Result<Value> {
        let rest = self.length / radix;
        let x = resized(c, x, self.length)?;
        let grid = c.unflatten(&x, 2, &radix.into())?;
        let matrix = Self::whole(radix, self.sign).matrix(c, &grid)?;
        let coarse = c.contract([(&grid, &[0, 1, 2, 5]), (&matrix, &[1, 2, 3, 4])], &[0, 4, 3, 5])?;
        let turns = e(c.positions(&radix.into(), 0, 3)?) * c.positions(&rest.into(), 2, 3)?;
        let twiddles = roots(c, turns * self.sign as f64, self.length, x.dtype)?;
        let turned = multiply(c, &coarse, &twiddles)?;
        let rows = c.merge(&turned, 0)?;
        let fine = Self::whole(rest, self.sign).apply(c, &rows)?;
        let fine = c.reshape(&fine, &turned.shape)?;
        let ordered = c.transpose(&fine, &[0, 2, 3, 1])?;
        c.merge(&ordered, 2)
    }

    /// Since `2jk = j² + k² − (k − j)²`, it is a convolution with a chirp, which a power of two can hold.
    fn by_convolution(self, c: &mut Call, x: &Value) -> Result<Value> {
        let period = (2 * self.length as u64).next_power_of_two() as i64;
        let chirp = |c: &mut Call, count: &Dim, sign: i64| {
            let position = e(c.index(&[Dim::ONE, Dim::ONE, count.clone()], &Affine::axis(2))?);
            let distance = position.min(e(period as f64) - &position);
            roots(c, &distance * &distance * sign as f64, 2 * self.length, x.dtype)
        };
        let (before, filter) = (chirp(c, &x.shape[2], self.sign)?, chirp(c, &period.into(), -self.sign)?);
        let signal = multiply(c, x, &before)?;
        let forward = Self::whole(period, -1);
        let (signal, filter) = (forward.apply(c, &signal)?, forward.apply(c, &filter)?);
        let filter = c.eval(e(filter) / period as f64)?;
        let product = multiply(c, &signal, &filter)?;
        let convolved = Self { bins: self.bins, ..Self::whole(period, 1) }.apply(c, &product)?;
        let after = chirp(c, &self.bins.into(), self.sign)?;
        multiply(c, &convolved, &after)
    }
}

/// `cos(2π·(turns / period + quarters / 4))`, for integers. Its zeros are exact, since their signs decide phases.
fn cosine(turns: Expr, period: i64, quarters: Expr) -> Expr {
    let period = period as f64;
    let angle = ((turns * 4.0 + quarters * period) % (4.0 * period)).abs();
    (&angle % (2.0 * period)).eq(period).select(0.0, (angle.cast(DType::F64) * (TAU / 4.0 / period)).cos())
}

/// `exp(2πi·turns / period)`, with its parts along the last axis but one.
fn roots(c: &mut Call, turns: Expr, period: i64, dtype: DType) -> Result<Value> {
    let part = e(c.positions(&Dim::new(2), 0, 2)?);
    c.eval_as(dtype, cosine(turns, period, -part))
}

/// The product of complex numbers whose parts lie along the last axis but one. `x` may be real.
fn multiply(c: &mut Call, x: &Value, factor: &Value) -> Result<Value> {
    let axis = x.rank() - 2;
    if x.shape[axis].is_one() {
        return c.eval(e(x) * factor);
    }
    let mut part = |n: i64| c.slice(factor, factor.rank() - 2, &n.into(), &Dim::ONE, 1).map(e);
    let (real, imaginary) = (part(0)?, part(1)?);
    let (swapped, is_real) = (c.flip(x, axis)?, e(c.positions(&Dim::new(2), 0, 2)?).eq(0.0));
    c.eval(e(x) * real + e(swapped) * is_real.select(-&imaginary, &imaginary))
}

/// `x[row, part, sample]`, cut or filled with zeros to a length.
fn resized(c: &mut Call, x: &Value, length: i64) -> Result<Value> {
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); 3];
    amounts[2].1 = Dim::new(length) - &x.shape[2];
    c.pad(x, &amounts, Scalar::Float(0.0))
}

/// A signal in the type that it is transformed in, once its last axis is known to hold one or two parts.
fn widened_signal(c: &mut Call, x: &Value) -> Result<Value> {
    ensure!(x.dtype.is_float(), "it needs floats, not {}", x.dtype);
    let parts = c.pin(&x.shape[x.rank() - 1])?;
    ensure!(matches!(parts, 1 | 2), "the last axis must have length 1 (real) or 2 (complex), not {parts}");
    c.widen(x)
}

fn dft(c: &mut Call) -> Result<Value> {
    let given = c.input(0)?;
    expect_rank_from("the input", given, 2)?;
    let (x, last) = (widened_signal(c, given)?, given.rank() - 1);
    let stated = match c.optional(2)? {
        Some(stated) => c.known_int(stated)?,
        None => c.attrs.int_or("axis", if c.opset < 20 { 1 } else { -2 })?,
    };
    let axis = axis(stated, x.rank())?;
    ensure!(axis != last, "the last axis holds the parts of a number, and cannot be transformed");
    let (inverse, onesided) = (c.attrs.flag("inverse", false)?, c.attrs.flag("onesided", false)?);
    let samples = c.pin(&x.shape[axis])?;
    let length = match c.optional(1)? {
        Some(length) => c.known_int(length)?,
        None if inverse && onesided => 2 * (samples - 1),
        None => samples,
    };
    let transform = Transform::stated(length, inverse, onesided)?;

    let order: Vec<usize> = (0..=last).filter(|&other| other != axis).chain([axis]).collect();
    let moved = c.transpose(&x, &order)?;
    let (outer, inner) = moved.shape.split_at(last - 1);
    let rows = c.reshape(&moved, &[&[outer.iter().product()], inner].concat())?;
    let mut rows = resized(c, &rows, samples.min(if inverse && onesided { length / 2 + 1 } else { length }))?;
    if inverse && onesided {
        // A bin also stands for its mirror image, unless it is its own.
        let is_own_image = ((e(c.positions(&rows.shape[2], 2, 3)?) * 2.0) % length as f64).eq(0.0);
        rows = c.eval(is_own_image.select(&rows, e(&rows) * 2.0))?;
    }
    let y = transform.apply(c, &rows)?;
    let y = c.eval_as(given.dtype, e(y) / if inverse { length as f64 } else { 1.0 })?;
    let y = c.reshape(&y, &[outer, &y.shape[1..]].concat())?;
    c.transpose(&y, &(0..axis).chain([last]).chain(axis..last).collect::<Vec<_>>())
}

fn stft(c: &mut Call) -> Result<Value> {
    let [given, step] = c.inputs()?;
    // PyTorch exports a real signal without its last axis.
    let x = if given.rank() == 2 { c.unsqueeze(given, 2)? } else { given.clone() };
    let [batch, samples, parts] = extents("the signal", &x)?.clone();
    let (x, step) = (widened_signal(c, &x)?, c.known_int(step)?);
    ensure!((1..=LONGEST).contains(&step), "the step must be from 1 to 2^28, not {step}");
    let length = match (c.optional(3)?, c.optional(2)?) {
        (Some(length), _) => c.known_int(length)?,
        (None, Some(window)) => c.pin(&window.size())?,
        (None, None) => c.pin(&samples)?,
    };
    let transform = Transform::stated(length, false, c.attrs.flag("onesided", true)?)?;
    ensure!(
        c.is_at_most(&length.into(), &samples),
        "a frame of {length} samples is longer than the signal, which has {}",
        c.size_of(&samples)
    );
    let count = c.div_floor(&(samples - length), &step.into())? + 1;
    let coordinates = [Affine::axis(0), Affine::new(0, [(1, step.into()), (3, Dim::ONE)]), Affine::axis(2)];
    let frames = c.reindex(&x, &[batch, count, parts, length.into()], &coordinates, None)?;
    let window = c.optional(2)?;
    if let Some(window) = window {
        c.expect_shape("the window", window, &[length.into()])?;
    }
    let rows = c.merge(&frames, 0)?;
    let y = transform.apply_windowed(c, &rows, window)?;
    let y = c.reshape(&y, &[&frames.shape[..2], &y.shape[1..]].concat())?;
    let y = c.transpose(&y, &[0, 1, 3, 2])?;
    c.cast(&y, given.dtype)
}

/// A triangle for each band, whose corners are whole bins and evenly spaced on the mel scale.
fn mel_weights(c: &mut Call) -> Result<Value> {
    let [bands, length, rate, lowest, highest] = c.inputs()?;
    let (bands, length) = (c.known_int(bands)?, c.known_int(length)?);
    let are_sane = [bands, length].iter().all(|count| (0..=LONGEST).contains(count));
    ensure!(are_sane, "the number of bands and the transform's length must be from 0 to 2^28");
    let mut number = |x: &Value| c.single(x).map(|x| e(x).cast(DType::F64));
    let (rate, low, high) =
        (number(rate)?, (number(lowest)? / 700.0).log1p(), (number(highest)? / 700.0).log1p());
    let band = e(c.positions(&bands.into(), 1, 2)?).cast(DType::F64);
    let [left, peak, right] = [0.0, 1.0, 2.0].map(|corner| {
        let mel = (&band + corner) * ((&high - &low) / (bands + 2) as f64) + &low;
        (mel.expm1() * 700.0 * (length + 1) as f64 / &rate).floor()
    });
    let bin = e(c.positions(&(length / 2 + 1).into(), 0, 2)?).cast(DType::F64);
    let foot = bin.lt(&peak).select(left, right);
    let slope = e(1.0) - (bin - &peak).abs() / (foot - peak).abs().max(1.0);
    c.eval_as(c.attrs.dtype("output_datatype")?.unwrap_or(DType::F32), slope.max(0.0))
}
