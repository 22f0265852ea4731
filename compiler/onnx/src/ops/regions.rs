//! Pooling and convolution on pixels that are interpolated at positions from data.

use einfuse_core::{Affine, DType, Dim, Reduction};
use einfuse_ir::{Coordinate, Error, Result, Value, ensure};

use super::conv::{add_bias, check_filter};
use super::sample::Tap;
use super::window::{reach, stated_axes};
use crate::call::{Call, extents};
use crate::expr::{Expr, e};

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

pub(super) fn roi_align(c: &mut Call) -> Result<Value> {
    let [x, boxes, images] = c.inputs()?;
    let ([_, channels, height, width], [regions]) =
        (extents("the input", x)?, extents("the batch indices", images)?);
    c.expect_shape("the boxes", boxes, &[regions.clone(), Dim::new(4)])?;
    ensure!(x.dtype.is_float(), "it needs floats, not {}", x.dtype);
    let samples = c.attrs.int_or("sampling_ratio", 0)?;
    if samples <= 0 {
        return Err(Error::Unsupported(
            "with a `sampling_ratio` of 0 the number of samples depends on data, which is not supported"
                .into(),
        ));
    }
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let is_centred = c.opset >= 16 && c.attrs.choice("coordinate_transformation_mode", &modes)?;
    let (dtype, scale) = (x.dtype.computed(), c.attrs.float_or("spatial_scale", 1.0)?);
    let bins = [c.attrs.int_or("output_height", 1)?, c.attrs.int_or("output_width", 1)?];
    let shape =
        [regions.clone(), channels.clone(), bins[0].into(), bins[1].into(), samples.into(), samples.into()];

    let per_region = [&shape[..1], &vec![Dim::ONE; 5]].concat();
    let images = c.reshape(images, &per_region)?;
    let mut taps =
        Tap::at(vec![Coordinate::Lookup(c.unwrapped(&images)?), Coordinate::Affine(Affine::axis(1))]);
    for (n, pixels) in [height, width].into_iter().enumerate() {
        // A box is its left, top, right and bottom.
        let mut edge = |column: usize| {
            let edge = c.pick(boxes, 1, column as i64)?;
            c.reshape(&edge, &per_region)
                .map(|edge| e(edge).cast(dtype) * scale - if is_centred { 0.5 } else { 0.0 })
        };
        let (start, end) = (edge(1 - n)?, edge(3 - n)?);
        let span = if is_centred { end - &start } else { (end - &start).max(1.0) };
        let mut counter =
            |axis: usize| c.positions(&shape[axis], axis, 6).map(|counter| e(counter).cast(dtype));
        let pitch = span / bins[n] as f64;
        let at = start + counter(2 + n)? * &pitch + (counter(4 + n)? + 0.5) * pitch / samples as f64;
        // Up to a pixel outside the image, a sample is that of the border.
        let along = neighbours(c, at.clamp(0.0, pixels - 1), pixels, &(at.ge(-1.0) & at.le(pixels)))?;
        taps = Tap::crossed(&taps, &along);
    }
    let terms = Tap::terms(c, taps, x, &shape, dtype)?;
    let pooled = if c.attrs.choice("mode", &[("avg", false), ("max", true)])? {
        // As ONNX defines it, the maximum is over weighted pixels, and not over interpolated ones.
        let greatest =
            c.eval(terms[1..].iter().fold(terms[0].clone(), |greatest, term| greatest.max(term)))?;
        c.reduce(Reduction::Max, &greatest, &[4, 5])?
    } else {
        let interpolated = c.eval(Expr::sum(terms))?;
        c.mean(&interpolated, &[4, 5])?
    };
    let pooled = c.squeeze(&pooled, &[4, 5])?;
    c.cast(&pooled, x.dtype)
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
    let mut samples = Expr::sum(Tap::terms(c, taps, &image, &shape, dtype)?);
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
