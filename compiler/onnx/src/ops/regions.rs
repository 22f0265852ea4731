//! Pooling and convolution on pixels that are interpolated at positions from data.

use einfuse_core::{Affine, DType, Dim, Reduction, Scalar, Tensor};
use einfuse_ir::{Coordinate, Error, Result, Value, ensure};

use super::conv::{add_bias, check_filter};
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

/// The pixels across a bin, as a whole number that is at least 1.
fn pixels_across(c: &mut Call, sizes: &Value) -> Result<Value> {
    c.eval(e(sizes).ceil().saturate(DType::I32).cast(DType::I64).max(1.0))
}

/// Lists a sample for each pixel of each region's first bin, so that a large region adds no work to the small ones.
/// Gives each sample's region, its place in the bin as `(x, y)`, and the `parts`, of which the last are the bins' sizes.
fn list_samples(c: &mut Call, parts: [Value; 4]) -> Result<(Value, Value, [Value; 4])> {
    let counts = |c: &mut Call, sizes: &Value| {
        let across = pixels_across(c, sizes)?;
        let (columns, rows) = (c.pick(&across, 1, 0)?, c.pick(&across, 1, 1)?);
        // No tensor is this long, and the total cannot overflow.
        Ok::<_, Error>((c.eval((e(&columns) * rows).min(2_f64.powi(40)))?, columns))
    };
    let total = counts(c, &parts[3]).and_then(|(counts, _)| c.reduce(Reduction::Sum, &counts, &[0]))?;
    let (total, parts) = c.length_from_data(&total, parts)?;
    let (counts, columns) = counts(c, &parts[3])?;
    let firsts = c.scan(Reduction::Sum, &counts, 0).and_then(|ends| c.eval(e(ends) - &counts))?;

    let [zeros, ones] = [(0, total.clone()), (1, counts.size())]
        .map(|(value, length)| c.full(DType::I64, Scalar::Int(value), &[length]));
    let marks = c.scatter(&zeros?, &ones?, &[Coordinate::Lookup(firsts.clone())], None)?;
    let owners = c.scan(Reduction::Sum, &marks, 0).and_then(|seen| c.eval(e(seen) - 1.0))?;
    let within = e(c.positions(&total, 0, 1)?) - c.take(&firsts, 0, &owners)?;
    let columns = c.take(&columns, 0, &owners)?;
    let places = [c.eval(&within % &columns)?, c.eval(&within / &columns)?];
    Ok((owners, c.stack(&places, 1)?, parts))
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
    // Without a ratio, each sample is pooled as a region of its own, and then joins the one that it came from.
    let (listed, [x, images, starts, sizes]) = if ratio == 0 {
        let (owners, places, [x, images, starts, sizes]) = list_samples(c, parts)?;
        let [images, starts, sizes] = [images, starts, sizes].map(|part| c.take(&part, 0, &owners));
        (Some((owners, places)), [x, images?, starts?, sizes?])
    } else {
        (None, parts)
    };
    // A few samples are unrolled, since a sum along so short an axis would not fill a vector.
    let (samples, unrolled) = if (0..=3).contains(&ratio) { (1, ratio.max(1)) } else { (ratio, 1) };
    let shape =
        [images.size(), bins[0].into(), bins[1].into(), samples.into(), samples.into(), channels.clone()];

    let (mut taps, mut count) = (Tap::at(planes(c, &images)?), e(1.0));
    for (n, pixels) in [height, width].into_iter().enumerate() {
        let (start, size) = (along_axis(c, &starts, n)?, along_axis(c, &sizes, n)?);
        let across = if ratio == 0 { size.ceil().max(0.0) } else { e(c.scalar(dtype, ratio as f64)) };
        let sample = match &listed {
            Some((_, places)) => along_axis(c, places, n)?,
            None => e(c.positions(&shape[3 + n], 3 + n, 6)?),
        };
        let (bin, sample) = (e(c.positions(&shape[1 + n], 1 + n, 6)?).cast(dtype), sample.cast(dtype));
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
    let (reduction, identity, terms) = if c.attrs.choice("mode", &[("avg", false), ("max", true)])? {
        // As ONNX defines it, the maximum is over weighted pixels, and not over interpolated ones.
        let greatest = terms[1..].iter().fold(terms[0].clone(), |greatest, term| greatest.max(term));
        (Reduction::Max, f64::NEG_INFINITY, greatest)
    } else {
        (Reduction::Sum, 0.0, Expr::sum(terms) * (e(1.0) / &count))
    };
    let terms = c.eval(count.gt(0.0).select(terms, 0.0))?;
    let mut pooled = c.reduce(reduction, &terms, &[3, 4])?;
    if let Some((owners, _)) = listed {
        let shape = [std::slice::from_ref(regions), &pooled.shape[1..]].concat();
        let (table, owners) = (c.full(dtype, Scalar::Float(identity), &shape)?, by_region(c, &owners)?);
        let others = (1..6).map(|axis| Coordinate::Affine(Affine::axis(axis)));
        let at: Vec<_> = std::iter::once(Coordinate::Lookup(owners)).chain(others).collect();
        pooled = c.scatter(&table, &pooled, &at, Some(reduction))?;
    }
    let pooled = c.cast(&pooled, x.dtype)?;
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
    let (images, across) = (c.pick(boxes, 1, 0)?, pixels_across(c, &sizes)?);
    let most = e(c.reduce(Reduction::Max, &across, &[0, 1])?).max(1.0);
    // A bin may touch a pixel more than it covers, but none outside the image.
    let most = c.eval((most + 1.0).min(e(height).max(width)))?;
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
