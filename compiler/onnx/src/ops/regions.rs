//! Pooling and convolution on pixels that are interpolated at positions from data.

use einfuse_core::{Affine, DType, Dim, Reduction, Tensor};
use einfuse_ir::{Coordinate, Error, Result, Value, ensure};

use super::conv::{add_bias, check_filter};
use super::reduce::sum;
use super::sample::Tap;
use super::window::{reach, stated_axes};
use crate::attribute::Attributes;
use crate::call::{Call, extents};
use crate::expr::{Expr, e};

/// Regions are read with their channels innermost, so that one position serves them all.
const CHANNELS_LAST: &[usize] = &[0, 2, 3, 1];

/// The two pixels around a position on one axis. One that is outside counts as 0.
fn neighbours(c: &mut Call, at: Expr, pixels: &Dim, is_wanted: &Expr) -> Result<Vec<Tap>> {
    // Beyond this both are outside, and a position may not fit an integer.
    let at = e(c.eval(at.clamp(-2.0, pixels + 1))?);
    let (before, fraction) = (at.floor().cast(DType::I64), &at - at.floor());
    let tap = |(pixel, weight): (Expr, Expr)| {
        let coordinates = vec![Coordinate::Lookup(c.eval(pixel.clamp(0.0, pixels - 1))?)];
        Ok(Tap { coordinates, weight, is_inside: is_wanted & pixel.ge(0.0) & pixel.lt(pixels) })
    };
    [(before.clone(), e(1.0) - &fraction), (before + 1.0, fraction)].into_iter().map(tap).collect()
}

/// The near and the far corners of boxes, scaled, as `[region, (x, y)]`. They are four columns from `first` on.
fn corners(c: &mut Call, boxes: &Value, first: i64, dtype: DType) -> Result<[Expr; 2]> {
    let scale = c.attrs.float_or("spatial_scale", 1.0)?;
    let mut corner = |column: i64| {
        c.slice(boxes, 1, &column.into(), &Dim::new(2), 1).map(|corner| e(corner).cast(dtype) * scale)
    };
    Ok([corner(first)?, corner(first + 2)?])
}

/// The size of a bin, for regions of these sizes that are cut into so many rows and columns.
fn bin_sizes(c: &mut Call, spans: Expr, [rows, columns]: [i64; 2], dtype: DType) -> Result<Value> {
    let counts = c.constant(&Tensor::vector(vec![columns, rows]));
    c.eval(spans / e(counts).cast(dtype))
}

/// A whole number, at least 1, that no bin's size exceeds.
fn largest(c: &mut Call, sizes: &Value) -> Result<Value> {
    let counts = c.eval(e(sizes).ceil().saturate(DType::I32).cast(DType::I64))?;
    let most = c.reduce(Reduction::Max, &counts, &[0, 1])?;
    c.eval(e(most).max(1.0))
}

/// A number for each region, shaped for `[region, bin, bin, sample, sample, channel]`.
fn by_region(c: &mut Call, numbers: &Value) -> Result<Value> {
    c.reshape(numbers, &[&numbers.shape[..1], &vec![Dim::ONE; 5]].concat())
}

/// The same for the part of each `(x, y)` that lies along an axis of the image.
fn along_axis(c: &mut Call, pairs: &Value, axis: usize) -> Result<Expr> {
    let numbers = c.pick(pairs, 1, 1 - axis as i64)?;
    by_region(c, &numbers).map(e)
}

/// The coordinates of each region's image, and of its channels.
fn planes(c: &mut Call, images: &Value) -> Result<Vec<Coordinate>> {
    let images = by_region(c, images)?;
    Ok(vec![Coordinate::Lookup(c.unwrapped(&images)?), Coordinate::Affine(Affine::axis(5))])
}

/// Pooled bins as `[region, channel, bin, bin]`.
fn by_channel(c: &mut Call, pooled: &Value) -> Result<Value> {
    let pooled = c.squeeze(pooled, &[3, 4])?;
    c.transpose(&pooled, &[0, 3, 1, 2])
}

pub(super) fn roi_align(c: &mut Call) -> Result<Value> {
    let [x, boxes, images] = c.inputs()?;
    let ([_, channels, height, width], [regions]) =
        (extents("the input", x)?, extents("the batch indices", images)?);
    c.expect_shape("the boxes", boxes, &[regions.clone(), Dim::new(4)])?;
    ensure!(x.dtype.is_float(), "it needs floats, not {}", x.dtype);
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let is_centred = c.opset >= 16 && c.attrs.choice("coordinate_transformation_mode", &modes)?;
    let (dtype, ratio) = (x.dtype.computed(), c.attrs.int_or("sampling_ratio", 0)?);
    let bins = [c.attrs.int_or("output_height", 1)?, c.attrs.int_or("output_width", 1)?];
    let [starts, ends] =
        corners(c, boxes, 0, dtype)?.map(|corner| corner - if is_centred { 0.5 } else { 0.0 });
    let spans = if is_centred { ends - &starts } else { (ends - &starts).max(1.0) };
    let parts = [x.clone(), images.clone(), c.eval(starts)?, bin_sizes(c, spans, bins, dtype)?];
    // Without a ratio, a bin has a sample for each pixel across it. The bins that need fewer mask the rest.
    // A few samples are unrolled, since a sum along so short an axis would not fill a vector.
    let (samples, unrolled, [x, images, starts, sizes]) = match ratio {
        0 => {
            let (most, parts) = largest(c, &parts[3]).and_then(|most| c.length_from_data(&most, parts))?;
            (most, 1, parts)
        }
        1..=3 => (Dim::ONE, ratio, parts),
        _ => (ratio.into(), 1, parts),
    };
    let shape = [regions.clone(), bins[0].into(), bins[1].into(), samples.clone(), samples, channels.clone()];

    let (mut taps, mut count, mut is_sample) = (Tap::at(planes(c, &images)?), e(1.0), e(1.0));
    for (n, pixels) in [height, width].into_iter().enumerate() {
        let (start, size) = (along_axis(c, &starts, n)?, along_axis(c, &sizes, n)?);
        let across = if ratio == 0 { size.ceil().max(0.0) } else { e(c.scalar(dtype, ratio as f64)) };
        let mut counter =
            |axis: usize| c.positions(&shape[axis], axis, 6).map(|counter| e(counter).cast(dtype));
        let (bin, sample) = (counter(1 + n)?, counter(3 + n)?);
        if ratio == 0 {
            is_sample = is_sample & sample.lt(&across);
        }
        let mut along = Vec::new();
        for first in 0..unrolled {
            let at = &start + &bin * &size + (&sample + (first as f64 + 0.5)) * &size / across.max(1.0);
            // Up to a pixel outside the image, a sample is that of the border.
            along.extend(neighbours(c, at.clamp(0.0, pixels - 1), pixels, &(at.ge(-1.0) & at.le(pixels)))?);
        }
        count = count * across;
        taps = Tap::crossed(&taps, &along);
    }
    let terms = Tap::terms(taps, dtype, |at| c.gather_in_order(&x, CHANNELS_LAST, &shape, at))?;
    let is_sample = is_sample.cast(DType::Bool);
    let pooled = if c.attrs.choice("mode", &[("avg", false), ("max", true)])? {
        // As ONNX defines it, the maximum is over weighted pixels, and not over interpolated ones.
        let greatest = terms[1..].iter().fold(terms[0].clone(), |greatest, term| greatest.max(term));
        let greatest = c.eval(is_sample.select(greatest, f64::NEG_INFINITY))?;
        count.eq(0.0).select(0.0, c.reduce(Reduction::Max, &greatest, &[3, 4])?)
    } else {
        e(sum(c, is_sample.select(Expr::sum(terms), 0.0), &[3, 4])?) / count.max(1.0)
    };
    let pooled = c.eval_as(x.dtype, pooled)?;
    by_channel(c, &pooled)
}

/// A region's corners are rounded to pixels, and both belong to it. A bin has every pixel that it touches.
pub(super) fn max_roi_pool(c: &mut Call) -> Result<Value> {
    let [x, boxes] = c.inputs()?;
    let ([_, channels, height, width], [regions, _]) =
        (extents("the input", x)?, extents("the boxes", boxes)?);
    c.expect_shape("the boxes", boxes, &[regions.clone(), Dim::new(5)])?;
    ensure!(x.dtype.is_float(), "it needs floats, not {}", x.dtype);
    let (dtype, bins) = (x.dtype.computed(), c.attrs.required("pooled_shape", Attributes::ints)?.try_into());
    let bins: [i64; 2] =
        bins.map_err(|_| Error::Invalid("attribute `pooled_shape` needs 2 values".into()))?;
    let [starts, ends] =
        corners(c, boxes, 1, dtype)?.map(|at| at.lt(0.0).select((&at - 0.5).ceil(), (&at + 0.5).floor()));
    let sizes = bin_sizes(c, (ends - &starts + 1.0).max(1.0), bins, dtype)?;
    let (images, most) = (c.pick(boxes, 1, 0)?, largest(c, &sizes)?);
    // A bin may touch a pixel more than it covers, but none outside the image.
    let most = c.eval((e(most) + 1.0).min(e(height).max(width)))?;
    let parts = [x.clone(), c.cast(&images, DType::I64)?, c.eval(starts)?, sizes];
    let (reach, [x, images, starts, sizes]) = c.length_from_data(&most, parts)?;
    let shape = [regions.clone(), bins[0].into(), bins[1].into(), reach.clone(), reach, channels.clone()];

    let (mut coordinates, mut is_empty) = (planes(c, &images)?, e(0.0));
    for (n, pixels) in [height, width].into_iter().enumerate() {
        let (start, size) = (along_axis(c, &starts, n)?, along_axis(c, &sizes, n)?);
        let bin = e(c.positions(&shape[1 + n], 1 + n, 6)?).cast(dtype);
        let [first, end] = [(&bin * &size).floor(), ((bin + 1.0) * size).ceil()]
            .map(|edge| (edge + &start).clamp(0.0, pixels).cast(DType::I64));
        is_empty = is_empty | end.le(&first);
        // A small bin reads its last pixel again, which changes no maximum.
        let pixel = (first + c.positions(&shape[3 + n], 3 + n, 6)?).min(end - 1.0).clamp(0.0, pixels - 1);
        coordinates.push(Coordinate::Lookup(c.eval(pixel)?));
    }
    let pixels = c.gather_in_order(&x, CHANNELS_LAST, &shape, &coordinates)?;
    let greatest = c.reduce(Reduction::Max, &pixels, &[3, 4])?;
    let pooled = c.eval(is_empty.select(0.0, greatest))?;
    by_channel(c, &pooled)
}

/// Samples the image for each tap of the filter, and multiplies the samples by it.
pub(super) fn deform_conv(c: &mut Call) -> Result<Value> {
    let [x, w, offsets] = c.inputs()?;
    let groups = Dim::new(check_filter(c, x, w)?);
    ensure!(x.dtype.is_float(), "it needs floats, not {}", x.dtype);
    let (spatial, dtype) = (x.rank() - 2, x.dtype.computed());
    if spatial > 3 {
        return Err(Error::Unsupported(format!("sampling along {spatial} axes is not supported")));
    }
    ensure!(c.equate(&x.shape[1], &(&w.shape[1] * &groups))?, "the filter does not fit the image's channels");
    let (axes, window) = (stated_axes(c, spatial)?, &w.shape[2..]);
    let mut points = Vec::new();
    for ((axis, pixels), taps) in axes.iter().zip(&x.shape[2..]).zip(window) {
        let slack = pixels + axis.padding.0 + axis.padding.1 - reach(axis, taps);
        points.push(c.div_floor(&slack, &axis.stride.into())? + 1);
    }
    let sets = Dim::new(c.attrs.int_or("offset_group", 1)?);
    let image = c.unflatten(x, 1, &sets)?;
    let shape = [&image.shape[..3], window, &points].concat();
    // Offsets and the mask serve every channel of a set.
    let by_tap = |c: &mut Call, what: &str, given: &Value, parts: Dim| {
        let channels = window.iter().chain([&sets, &parts]).product();
        c.expect_shape(what, given, &[&[x.shape[0].clone(), channels], &points[..]].concat())?;
        c.reshape(given, &[&shape[..2], &[Dim::ONE], window, &[parts], &points].concat())
    };
    let offsets = by_tap(c, "the offsets", offsets, Dim::new(spatial as i64))?;

    let mut taps = Tap::at([0, 1, 2].map(|axis| Coordinate::Affine(Affine::axis(axis))).into());
    for (n, axis) in axes.iter().enumerate() {
        let mut counter = |axis: usize| c.positions(&shape[axis], axis, shape.len()).map(e);
        let undeformed =
            counter(3 + spatial + n)? * axis.stride as f64 + counter(3 + n)? * axis.dilation as f64;
        let offset = e(c.pick(&offsets, 3 + spatial, n as i64)?).cast(dtype);
        let at = (undeformed - axis.padding.0 as f64).cast(dtype) + offset;
        taps = Tap::crossed(&taps, &neighbours(c, at, &x.shape[2 + n], &e(1.0))?);
    }
    let mut samples = Expr::sum(Tap::terms(taps, dtype, |at| c.gather(&image, &shape, at))?);
    if let Some(mask) = c.optional(4)? {
        let mask = by_tap(c, "the mask", mask, Dim::ONE)?;
        samples = samples * e(c.squeeze(&mask, &[3 + spatial])?).cast(dtype);
    }
    let samples = c.eval_as(x.dtype, samples)?;
    let (depth, outputs): (Dim, _) = (w.shape[1..].iter().product(), c.divide(&w.shape[0], &groups)?);
    let columns =
        c.reshape(&samples, &[x.shape[0].clone(), groups.clone(), depth.clone(), points.iter().product()])?;
    let filter = c.reshape(w, &[groups, outputs, depth])?;
    let y = c.matmul(&filter, &columns)?;
    let y = c.reshape(&y, &[&x.shape[..1], &w.shape[..1], &points].concat())?;
    add_bias(c, y, 3)
}
