//! Pooling: a view of the windows, then a reduction.

use einfuse_core::{Affine, Dim, Reduction, Scalar};
use einfuse_ir::{ConvAxis, Error, Result, Value, ensure};

use super::reduce::sum;
use super::window::{AutoPad, Padding, moving_axes, per_axis, reach};
use super::{Operator, many, one};
use crate::attribute::Attributes;
use crate::call::{Call, expect_rank_from, identity};
use crate::expr::{Expr, e};

pub(super) const OPERATORS: &[Operator] = &[
    many("MaxPool", 1..=1, "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", max_pool),
    one(
        "AveragePool",
        1..=1,
        "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        |c| average_of(c, c.input(0)?),
    ),
    one("LpPool", 1..=1, "auto_pad ceil_mode dilations kernel_shape p pads strides", lp_pool),
    one("GlobalMaxPool", 1..=1, "", |c| global(c, |c, x, axes| c.reduce(Reduction::Max, x, axes))),
    one("GlobalAveragePool", 1..=1, "", |c| global(c, |c, x, axes| c.mean(x, axes))),
    one("GlobalLpPool", 1..=1, "p", |c| global(c, lp_norm)),
];

/// The windows of a pool. Its views have the axes image, channel, positions…, taps….
struct Windows {
    axes: Vec<ConvAxis>,
    padding: Vec<Padding>,
    pixels: Vec<Dim>,
    positions: Vec<Dim>,
    taps: Vec<Dim>,
}

impl Windows {
    fn of(c: &mut Call, x: &Value) -> Result<Self> {
        expect_rank_from("the input", x, 3)?;
        c.attrs.required("kernel_shape", Attributes::ints)?;
        let pixels = x.shape[2..].to_vec();
        let taps: Vec<Dim> =
            per_axis(c, "kernel_shape", pixels.len(), 1)?.into_iter().map(Dim::new).collect();
        let (axes, padding) = moving_axes(c, &pixels, &taps)?;
        let round_up = c.attrs.flag("ceil_mode", false)? && AutoPad::of(c)? == AutoPad::Explicit;
        let mut positions = Vec::new();
        for (n, axis) in axes.iter().enumerate() {
            let ((before, after), reach) = (&padding[n], reach(axis, &taps[n]));
            let mut slack = &pixels[n] + before + after - &reach;
            if round_up {
                // Rounding up must not add a window that starts past the image.
                slack = slack + c.clamp(&(reach - after - 1), &Dim::new(-1), &Dim::new(axis.stride - 1));
            }
            let last = c.div_floor(&slack, &axis.stride.into())?;
            ensure!(c.size_of(&last) >= -1, "the window is larger than the padded image");
            positions.push(last + 1);
        }
        Ok(Self { axes, padding, pixels, positions, taps })
    }

    fn tap_axes(&self) -> Vec<usize> {
        (2 + self.taps.len()..2 + 2 * self.taps.len()).collect()
    }

    /// The pixel under each tap, on spatial axis `n`.
    fn pixel(&self, n: usize) -> Affine {
        let ConvAxis { stride, dilation, .. } = self.axes[n];
        Affine::new(-&self.padding[n].0, [(2 + n, stride.into()), (2 + self.taps.len() + n, dilation.into())])
    }

    fn view(&self, c: &mut Call, x: &Value, fill: Scalar) -> Result<Value> {
        let mut coordinates = identity(2);
        coordinates.extend((0..self.taps.len()).map(|n| self.pixel(n)));
        c.reindex(x, &[&x.shape[..2], &self.positions, &self.taps].concat(), &coordinates, Some(fill))
    }

    /// [`pixel`](Self::pixel) as a tensor that broadcasts against a view.
    fn pixel_tensor(&self, c: &mut Call, n: usize) -> Result<Expr> {
        let mut shape = vec![Dim::ONE; 2 + 2 * self.taps.len()];
        (shape[2 + n], shape[2 + self.taps.len() + n]) = (self.positions[n].clone(), self.taps[n].clone());
        c.index(&shape, &self.pixel(n)).map(e)
    }

    /// How many taps of each window count, when those on the padding do or do not.
    fn counts(&self, c: &mut Call, with_padding: bool) -> Result<Expr> {
        let mut total = e(1.0);
        for (n, axis) in self.axes.iter().enumerate() {
            let padding = &self.padding[n];
            let (before, after) = if with_padding { padding.clone() } else { Padding::default() };
            let end = &self.pixels[n] + after;
            let covered = (&self.positions[n] - 1) * axis.stride + reach(axis, &self.taps[n]) - &padding.0;
            if before == padding.0 && c.proves_at_most(&covered, &end) {
                total = total * &self.taps[n];
            } else {
                // Whether such a window's overhang counts is unspecified. Undilated, PyTorch settles it: it does not.
                if with_padding && axis.dilation > 1 && c.is_less(&end, &covered) {
                    let message = "a dilated window that `ceil_mode` takes past the padding is not supported with \
   `count_include_pad`: implementations disagree on its divisor";
                    return Err(Error::Unsupported(message.into()));
                }
                let position = c.positions(&self.positions[n], 2 + n, 2 + 2 * self.taps.len())?;
                let start = e(position) * axis.stride as f64 - &padding.0;
                let taps_before = |pixel: Dim| {
                    ((e(pixel + (axis.dilation - 1)) - &start) / axis.dilation as f64)
                        .clamp(0.0, &self.taps[n])
                };
                total = total * (taps_before(end) - taps_before(-before));
            }
        }
        Ok(total)
    }
}

fn max_pool(c: &mut Call) -> Result<Vec<Value>> {
    let x = c.input(0)?;
    let windows = Windows::of(c, x)?;
    let (view, taps) = (windows.view(c, x, Reduction::Max.identity(x.dtype))?, windows.tap_axes());
    let greatest = c.reduce(Reduction::Max, &view, &taps)?;
    let mut results = vec![c.squeeze(&greatest, &taps)?];
    if c.wants(1) {
        let positions = positions_of_greatest(c, &windows, &view, &greatest)?;
        results.push(c.squeeze(&positions, &taps)?);
    }
    Ok(results)
}

/// The position in the whole input of each window's first maximum or, as in PyTorch, of its last NaN.
fn positions_of_greatest(c: &mut Call, windows: &Windows, view: &Value, greatest: &Value) -> Result<Value> {
    let area: Dim = windows.pixels.iter().product();
    let mut is_greatest =
        if view.dtype.is_float() { e(view).eq(greatest) | e(view).is_nan() } else { e(view).eq(greatest) };
    let mut position = e(0.0);
    for (n, pixels) in windows.pixels.iter().enumerate() {
        let pixel = windows.pixel_tensor(c, n)?;
        is_greatest = is_greatest & pixel.ge(0.0) & pixel.lt(pixels);
        position = position * pixels + pixel;
    }
    if view.dtype.is_float() {
        position = e(view).is_nan().select(-&position, &position);
    }
    let candidates = c.eval(is_greatest.select(position, &area - 1))?;
    let mut first = e(c.reduce(Reduction::Min, &candidates, &windows.tap_axes())?).abs();
    if c.attrs.flag("storage_order", false)? {
        let (mut transposed, mut stride) = (e(0.0), Dim::ONE);
        for pixels in windows.pixels.iter().rev() {
            transposed = transposed * pixels + &first / &stride % pixels;
            stride = stride * pixels;
        }
        first = transposed;
    }
    let mut planes = vec![Dim::ONE; view.rank()];
    planes[..2].clone_from_slice(&view.shape[..2]);
    let plane = c.index(&planes, &Affine::new(0, [(0, &view.shape[1] * &area), (1, area.clone())]))?;
    c.eval(first + plane)
}

pub(super) fn average_of(c: &mut Call, x: &Value) -> Result<Value> {
    let windows = Windows::of(c, x)?;
    let (view, taps) = (windows.view(c, x, Scalar::of(x.dtype, 0.0))?, windows.tap_axes());
    let total = sum(c, e(view).cast(x.dtype.computed()), &taps)?;
    let counts = windows.counts(c, c.attrs.flag("count_include_pad", false)?)?;
    let mean = c.eval_as(x.dtype, e(&total) / counts.cast(total.dtype))?;
    c.squeeze(&mean, &taps)
}

fn lp_pool(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    let windows = Windows::of(c, x)?;
    let (view, taps) = (windows.view(c, x, Scalar::of(x.dtype, 0.0))?, windows.tap_axes());
    let norm = lp_norm(c, &view, &taps)?;
    c.squeeze(&norm, &taps)
}

fn lp_norm(c: &mut Call, x: &Value, axes: &[usize]) -> Result<Value> {
    let wide = e(c.widen(x)?);
    let norm = match c.attrs.int_or("p", 2)? {
        2 => e(sum(c, &wide * &wide, axes)?).sqrt(),
        p => e(sum(c, wide.abs().pow(p as f64), axes)?).pow(1.0 / p as f64),
    };
    c.eval_as(x.dtype, norm)
}

fn global(c: &mut Call, fold: fn(&mut Call, &Value, &[usize]) -> Result<Value>) -> Result<Value> {
    let x = c.input(0)?;
    expect_rank_from("the input", x, 2)?;
    fold(c, x, &(2..x.rank()).collect::<Vec<_>>())
}
