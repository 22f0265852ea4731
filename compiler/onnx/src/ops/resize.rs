//! Resizing, one axis at a time. Positions and weights are formulas of the coordinates, so sizes stay symbolic.

use einfuse_core::{Affine, DType, Dim};
use einfuse_ir::{Error, Result, Value, ensure};

use super::reduce::sum;
use super::{Operator, one};
use crate::call::{Call, axes};
use crate::expr::{Expr, e};

pub(super) const OPERATORS: &[Operator] = &[
    one(
        "Resize",
        1..=4,
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
         keep_aspect_ratio_policy mode nearest_mode",
        |c| resize(c, c.opset < 11),
    )
    .note(
        "Repeating each pixel a whole number of times is a view. Keeping the aspect ratio, antialiasing to given \
         sizes, or a scale that rounds unlike any simple fraction, fixes the image's size.",
    ),
    one("Upsample", 1..=2, "mode scales", |c| resize(c, true)),
];

/// The most taps that are added up in one formula, rather than by a reduction.
const UNROLLED_TAPS: i64 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filter {
    Nearest,
    Linear,
    /// The number is the coefficient `a` of Keys' cubic kernel.
    Cubic(f64),
}

impl Filter {
    pub fn radius(self) -> i64 {
        if matches!(self, Self::Cubic(_)) { 2 } else { 1 }
    }

    /// The weight of a pixel at some offset from the point that is sampled.
    pub fn weight(self, offset: Expr) -> Expr {
        let d = offset.abs();
        let Self::Cubic(a) = self else { return (e(1.0) - d).max(0.0) };
        let near = (&d * (a + 2.0) - (a + 3.0)) * &d * &d + 1.0;
        let far = (((&d - 5.0) * &d + 8.0) * &d - 4.0) * a;
        d.le(1.0).select(near, d.lt(2.0).select(far, 0.0))
    }
}

/// How a position in the result maps to one in the input.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    HalfPixelForNearest,
    Crop,
}

#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
    /// Before opset 11: up on an axis that shrinks, and otherwise down.
    ByScale,
}

#[derive(Clone, Copy)]
struct Method {
    filter: Filter,
    mapping: Mapping,
    rounding: Rounding,
}

/// What becomes of one axis.
struct Change {
    axis: usize,
    from: Dim,
    to: Dim,
    /// `None` where it is exactly `to / from`.
    scale: Option<f64>,
    /// The part of the axis to crop to, as fractions.
    region: (f64, f64),
}

impl Method {
    fn of(c: &Call, early: bool) -> Result<Self> {
        use {Mapping::*, Rounding::*};
        let cubic = Filter::Cubic(c.attrs.float_or("cubic_coeff_a", -0.75)?);
        let filters = [("nearest", Filter::Nearest), ("linear", Filter::Linear), ("cubic", cubic)];
        let filter = c.attrs.choice("mode", &filters)?;
        if early {
            return Ok(Self { filter, mapping: Asymmetric, rounding: ByScale });
        }
        let mappings = [
            ("half_pixel", HalfPixel),
            ("half_pixel_symmetric", HalfPixelSymmetric),
            ("pytorch_half_pixel", PytorchHalfPixel),
            ("align_corners", AlignCorners),
            ("asymmetric", Asymmetric),
            ("tf_half_pixel_for_nn", HalfPixelForNearest),
            ("tf_crop_and_resize", Crop),
        ];
        let roundings =
            [("round_prefer_floor", HalfDown), ("round_prefer_ceil", HalfUp), ("floor", Down), ("ceil", Up)];
        let mapping = c.attrs.choice("coordinate_transformation_mode", &mappings)?;
        Ok(Self { filter, mapping, rounding: c.attrs.choice("nearest_mode", &roundings)? })
    }

    /// Whether a whole scale just repeats each pixel.
    fn repeats(self) -> bool {
        use {Mapping::*, Rounding::*};
        let centred = matches!(self.mapping, HalfPixel | HalfPixelSymmetric | PytorchHalfPixel);
        self.filter == Filter::Nearest
            && if centred {
                matches!(self.rounding, HalfDown | HalfUp)
            } else {
                matches!(self.mapping, Asymmetric | HalfPixelForNearest)
                    && matches!(self.rounding, Down | ByScale)
            }
    }
}

pub(super) fn resize(c: &mut Call, early: bool) -> Result<Value> {
    let (given, method) = (c.input(0)?, Method::of(c, early)?);
    let changes = changes(c, given, early, method.mapping == Mapping::Crop)?;
    // A scale too near 1 to change any length changes no pixel, in onnxruntime and in PyTorch.
    let mut keeps_length = |change: &Change| match change.scale {
        Some(_) => c.is_at_most(&change.from, &change.to) && c.is_at_most(&change.to, &change.from),
        None => change.from == change.to,
    };
    if changes.iter().all(|change| keeps_length(change) && change.region == (0.0, 1.0)) {
        return Ok(given.clone());
    }
    let mut x = given.clone();
    let (mut is_outside, mut nearest_pixels): (Option<Expr>, _) = (None, Vec::new());
    for change in changes {
        let Change { axis, from, to, .. } = &change;
        if from == to && change.scale.is_none() && change.region == (0.0, 1.0) {
            continue;
        }
        ensure!(!from.is_zero(), "axis {axis} is empty, so it cannot be resized");
        if let Some(times) = to.div_exact(from).filter(|_| method.repeats() && change.scale.is_none()) {
            x = c.repeat(&x, *axis, &times)?;
            continue;
        }
        let source = source_positions(c, &change, method)?;
        match method.filter {
            Filter::Nearest => nearest_pixels.push((*axis, nearest(c, &change, &source, method.rounding)?)),
            filter => x = interpolate(c, &x, &change, &source, filter)?,
        }
        if method.mapping == Mapping::Crop {
            let shape = [vec![to.clone()], vec![Dim::ONE; x.rank() - axis - 1]].concat();
            let source = e(c.reshape(&source, &shape)?);
            let here = source.lt(0.0) | source.gt(from - 1);
            is_outside = Some(is_outside.map_or(here.clone(), |elsewhere| elsewhere | here));
        }
    }
    // One lookup serves all the axes, so nothing is stored between them.
    if !nearest_pixels.is_empty() {
        x = c.resample(&x, &nearest_pixels)?;
    }
    let mut y = e(&x);
    if let Some(is_outside) = is_outside {
        y = is_outside.select(c.attrs.float_or("extrapolation_value", 0.0)?, y);
    }
    if x.dtype.is_float() && !given.dtype.is_float() {
        y = y.round().saturate(given.dtype);
    }
    c.eval_as(given.dtype, y)
}

fn changes(c: &mut Call, x: &Value, early: bool, crops: bool) -> Result<Vec<Change>> {
    let resized =
        c.attrs.nonempty_ints("axes")?.map_or(Ok((0..x.rank()).collect()), |given| axes(&given, x.rank()))?;
    let count = resized.len();
    let given = |position: usize| c.optional(position).map(|input| input.filter(|input| !input.is_empty()));
    let (region, scales, sizes) =
        if early { (None, given(1)?, None) } else { (given(1)?, given(2)?, given(3)?) };
    let region = match region.filter(|_| crops) {
        Some(region) => c.known_floats(region)?,
        None => [vec![0.0; count], vec![1.0; count]].concat(),
    };
    ensure!(region.len() == 2 * count, "the region needs {} values, not {}", 2 * count, region.len());
    let scales = match scales {
        Some(scales) => Some(c.known_floats(scales)?),
        None => c.attrs.floats("scales")?,
    };
    let from: Vec<Dim> = resized.iter().map(|&axis| x.shape[axis].clone()).collect();
    let targets = match (scales, sizes) {
        (Some(scales), None) => by_scales(c, &from, &scales)?,
        (None, Some(sizes)) => by_sizes(c, &from, sizes)?,
        _ => return Err(Error::Invalid("it needs either scales or sizes".into())),
    };
    let change = |(n, (to, scale))| Change {
        axis: resized[n],
        from: Dim::clone(&from[n]),
        to,
        scale,
        region: (region[n], region[n + count]),
    };
    Ok(targets.into_iter().enumerate().map(change).collect())
}

fn by_scales(c: &mut Call, from: &[Dim], scales: &[f64]) -> Result<Vec<(Dim, Option<f64>)>> {
    ensure!(scales.len() == from.len(), "{} scales are given for {} axes", scales.len(), from.len());
    let target = |(from, &scale): (&Dim, &f64)| {
        ensure!(scale > 0.0 && scale.is_finite(), "a scale must be positive, not {scale}");
        if scale.fract() == 0.0 {
            return Ok((from * scale as i64, None));
        }
        // In f32, as the scale is: 10 × 0.7 is then 7, as the model's author meant, and not just under.
        let to = c.eval_as(DType::I64, e(from).cast(DType::F32) * scale)?;
        Ok((c.known_length(&to)?, Some(scale)))
    };
    from.iter().zip(scales).map(target).collect()
}

fn by_sizes(c: &mut Call, from: &[Dim], sizes: &Value) -> Result<Vec<(Dim, Option<f64>)>> {
    type Choose = Option<fn(f64, f64) -> f64>;
    let sizes = c.known_lengths(sizes)?;
    ensure!(sizes.len() == from.len(), "{} sizes are given for {} axes", sizes.len(), from.len());
    let policies: [(_, Choose); 3] =
        [("stretch", None), ("not_larger", Some(f64::min)), ("not_smaller", Some(f64::max))];
    let Some(choose) = c.attrs.choice("keep_aspect_ratio_policy", &policies)? else {
        return Ok(sizes.into_iter().map(|size| (size, None)).collect());
    };
    let (from, sizes) = (c.pin_all(from)?, c.pin_all(&sizes)?);
    let scale = from.iter().zip(sizes).map(|(&from, to)| to as f64 / from as f64).reduce(choose);
    Ok(from
        .iter()
        .map(|&from| (Dim::new((from as f64 * scale.unwrap_or(1.0) + 0.5) as i64), scale))
        .collect())
}

/// Where in the input each position of the result lies, as a vector of `f64`.
fn source_positions(c: &mut Call, change: &Change, method: Method) -> Result<Value> {
    let Change { from, to, scale, region: (start, end), .. } = change;
    let at = e(c.positions(to, 0, 1)?).cast(DType::F64);
    // A whole quotient must stay whole, for it decides the nearest pixel. Multiplying first sees to that. A scale
    // such as 0.2 was rounded to f32, so a quotient by it is too, as in onnxruntime.
    let precision = if method.filter == Filter::Nearest { DType::F32 } else { DType::F64 };
    let shrink = |position: Expr| match *scale {
        Some(scale) => (position / scale).cast(precision).cast(DType::F64),
        None => position * from / to,
    };
    let centred = shrink(&at + 0.5) - 0.5;
    let is_single = e(to).eq(1.0);
    let across = &at * (from - 1) / e(to - 1).max(1.0);
    c.eval(match method.mapping {
        Mapping::HalfPixel => centred,
        Mapping::HalfPixelSymmetric => centred + (e(from) - shrink(e(to))) * 0.5,
        Mapping::PytorchHalfPixel => is_single.select(0.0, centred),
        Mapping::AlignCorners => across,
        Mapping::Asymmetric => shrink(at),
        Mapping::HalfPixelForNearest => shrink(at + 0.5),
        Mapping::Crop => is_single.select(e(from - 1) * 0.5, across) * (end - start) + e(from - 1) * *start,
    })
}

/// Whole positions as indices of an axis, with the edges repeated.
fn indices(c: &mut Call, change: &Change, positions: Expr) -> Result<Value> {
    c.eval(positions.cast(DType::I64).clamp(0.0, &change.from - 1))
}

fn pixels(c: &mut Call, x: &Value, change: &Change, positions: Expr) -> Result<Value> {
    let positions = indices(c, change, positions)?;
    if positions.rank() == 1 {
        c.resample(x, &[(change.axis, positions)])
    } else {
        c.take(x, change.axis, &positions)
    }
}

/// The index of the pixel that each position takes.
fn nearest(c: &mut Call, change: &Change, source: &Value, rounding: Rounding) -> Result<Value> {
    // Under a rounded scale, onnxruntime takes what is this near to a half for one.
    let half = if change.scale.is_some() { 0.5 + 1e-6 } else { 0.5 };
    let positions = match rounding {
        Rounding::HalfDown => (e(source) - half).ceil(),
        Rounding::HalfUp => (e(source) + half).floor(),
        Rounding::ByScale if c.is_less(&change.to, &change.from) => e(source).ceil(),
        Rounding::Down | Rounding::ByScale => e(source).floor(),
        Rounding::Up => e(source).ceil(),
    };
    indices(c, change, positions)
}

fn interpolate(c: &mut Call, x: &Value, change: &Change, source: &Value, filter: Filter) -> Result<Value> {
    let Change { axis, from, to, .. } = change;
    // Antialiasing widens the filter by as much as the axis shrinks.
    let mut narrowing = 1.0;
    if c.attrs.flag("antialias", false)? && c.is_less(to, from) && !to.is_zero() {
        narrowing = match change.scale {
            Some(scale) => scale.min(1.0),
            None => c.pin(to)? as f64 / c.pin(from)? as f64,
        };
    }
    let reach = (filter.radius() as f64 / narrowing).ceil() as i64;
    let offsets = c.index(&[Dim::new(reach) * 2], &Affine::new(1 - reach, [(0, Dim::ONE)]))?;
    let source = e(c.unsqueeze(source, 1)?);
    let taps = c.eval(source.floor() + e(offsets).cast(DType::F64))?;
    let mut weights = filter.weight((e(&taps) - source) * narrowing);
    let excludes_outside = c.attrs.flag("exclude_outside", false)?;
    if excludes_outside {
        weights = (e(&taps).ge(0.0) & e(&taps).lt(from)).select(weights, 0.0);
    }
    if excludes_outside || narrowing < 1.0 {
        let total = e(sum(c, weights.clone(), &[1])?);
        weights = weights / total.eq(0.0).select(1.0, &total);
    }

    let dtype = if x.dtype.is_float() { x.dtype.computed() } else { DType::F64 };
    let weights = c.eval_as(dtype, weights)?;
    let weights =
        c.reshape(&weights, &[weights.shape.clone(), vec![Dim::ONE; x.rank() - axis - 1]].concat())?;
    if 2 * reach > UNROLLED_TAPS {
        let terms = e(pixels(c, x, change, e(taps))?).cast(dtype) * weights;
        let total = sum(c, terms, &[axis + 1])?;
        return c.squeeze(&total, &[axis + 1]);
    }
    let term = |tap: i64| {
        let positions = c.pick(&taps, 1, tap)?;
        Ok(e(pixels(c, x, change, e(positions))?).cast(dtype) * c.pick(&weights, 1, tap)?)
    };
    let terms: Vec<Expr> = (0..2 * reach).map(term).collect::<Result<_>>()?;
    c.eval(Expr::sum(terms))
}
