//! Sampling an image at positions that are data.

use einfuse_core::{Affine, DType, Dim};
use einfuse_ir::{Coordinate, Error, Result, Value, ensure};

use super::resize::Filter;
use super::{Operator, one, regions};
use crate::call::{Call, expect_rank_from};
use crate::expr::{Expr, e};

pub(super) const OPERATORS: &[Operator] = &[
    one("GridSample", 2..=2, "align_corners mode padding_mode", |c| grid_sample(c, true))
        .note("Up to three spatial axes."),
    one("GridSample", 2..=2, "align_corners mode padding_mode", |c| grid_sample(c, false))
        .domain("einfuse")
        .note("As in PyTorch, a position is reflected before it is rounded to the nearest pixel."),
    one("AffineGrid", 2..=2, "align_corners", affine_grid),
    one(
        "RoiAlign",
        3..=3,
        "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
        regions::roi_align,
    ),
    one("MaxRoiPool", 2..=2, "pooled_shape spatial_scale", regions::max_roi_pool)
        .note("Every region costs as much as the largest."),
];

#[derive(Clone, Copy, PartialEq)]
enum Padding {
    Zeros,
    Border,
    Reflection,
}

/// One of the pixels that a sample is made of, as far as some of the axes go.
#[derive(Clone)]
pub(super) struct Tap {
    pub coordinates: Vec<Coordinate>,
    pub weight: Expr,
    pub is_inside: Expr,
}

impl Tap {
    /// The one tap on the axes that are not interpolated.
    pub fn at(coordinates: Vec<Coordinate>) -> Vec<Self> {
        vec![Self { coordinates, weight: e(1.0), is_inside: e(1.0) }]
    }

    /// Each tap on some axes with each tap on the next.
    pub fn crossed(outer: &[Self], inner: &[Self]) -> Vec<Self> {
        let both = |a: &Self, b: &Self| Self {
            coordinates: [&a.coordinates[..], &b.coordinates].concat(),
            weight: &a.weight * &b.weight,
            is_inside: &a.is_inside & &b.is_inside,
        };
        outer.iter().flat_map(|a| inner.iter().map(move |b| both(a, b))).collect()
    }

    /// Each tap's weighted pixel, in this type.
    pub fn terms(
        taps: Vec<Self>,
        dtype: DType,
        mut gather: impl FnMut(&[Coordinate]) -> Result<Value>,
    ) -> Result<Vec<Expr>> {
        let term = |tap: Self| {
            let pixel = e(gather(&tap.coordinates)?).cast(dtype);
            Ok(tap.is_inside.select(pixel, 0.0) * tap.weight)
        };
        taps.into_iter().map(term).collect()
    }
}

fn grid_sample(c: &mut Call, rounds_first: bool) -> Result<Value> {
    let [x, grid] = c.inputs()?;
    expect_rank_from("the input", x, 3)?;
    let (rank, spatial) = (x.rank(), x.rank() - 2);
    if spatial > 3 {
        return Err(Error::Unsupported(format!("sampling along {spatial} axes is not supported")));
    }
    ensure!(grid.rank() == rank, "the grid must have rank {rank}, not {}", grid.rank());
    let points = &grid.shape[1..rank - 1];
    c.expect_shape("the grid", grid, &[&x.shape[..1], points, &[Dim::new(spatial as i64)]].concat())?;
    let dtype = if x.dtype.is_float() { x.dtype.computed() } else { DType::F64 };

    let mut taps = Tap::at([0, 1].map(|axis| Coordinate::Affine(Affine::axis(axis))).into());
    for (n, pixels) in x.shape[2..].iter().enumerate() {
        // The grid names the last axis first.
        let position = c.pick(grid, rank - 1, (spatial - 1 - n) as i64)?;
        let position = c.unsqueeze(&position, 1)?;
        let along = taps_along(c, e(position).cast(grid.dtype.computed()), pixels, dtype, rounds_first)?;
        taps = Tap::crossed(&taps, &along);
    }
    let terms = Tap::terms(taps, dtype, |at| c.gather(x, &[&x.shape[..2], points].concat(), at))?;
    c.eval_as(x.dtype, Expr::sum(terms))
}

/// The taps on one axis, for positions that run from −1 to 1 across it.
fn taps_along(
    c: &mut Call,
    position: Expr,
    pixels: &Dim,
    dtype: DType,
    rounds_first: bool,
) -> Result<Vec<Tap>> {
    use {Filter::*, Padding::*};
    let filters = [
        ("linear", Linear),
        ("nearest", Nearest),
        ("cubic", Cubic(-0.75)),
        ("bilinear", Linear),
        ("bicubic", Cubic(-0.75)),
    ];
    let filter = c.attrs.choice("mode", &filters)?;
    let padding = c
        .attrs
        .choice("padding_mode", &[("zeros", Zeros), ("border", Border), ("reflection", Reflection)])?;
    let aligned = c.attrs.flag("align_corners", false)?;
    let last = pixels - 1;
    let mut at =
        if aligned { (position + 1.0) * 0.5 * &last } else { ((position + 1.0) * pixels - 1.0) * 0.5 };
    if filter == Nearest && rounds_first {
        at = at.round();
    }
    // A cubic's taps are brought into the image one by one. Otherwise the position is, so that its slope on a
    // pixel is that towards the next one, and 0 on the border.
    let is_cubic = matches!(filter, Cubic(_));
    let at = e(c.eval(match padding {
        Reflection if is_cubic => at,
        Reflection => reflected(&at, pixels, aligned).clamp(0.0, &last),
        Border if !is_cubic => at.clamp(0.0, &last),
        // Beyond this every tap is outside, and a position may not fit an integer.
        _ => at.clamp(-3.0, pixels + 2),
    })?);
    let (base, offsets) = match filter {
        Nearest => (at.round(), 0..=0),
        _ => (at.floor(), 1 - filter.radius()..=filter.radius()),
    };
    let tap = |offset: i64| {
        let (mut pixel, fraction) = (&base + offset as f64, &at - &base);
        if is_cubic && padding == Reflection {
            pixel = reflected(&pixel, pixels, aligned);
        }
        let pixel = pixel.cast(DType::I64);
        let weight = match filter {
            Nearest => e(1.0),
            Linear => e(c.eval_as(dtype, if offset == 0 { e(1.0) - fraction } else { fraction })?),
            Cubic(_) => e(c.eval_as(dtype, filter.weight(fraction - offset as f64))?),
        };
        let is_inside = if padding == Zeros { pixel.ge(0.0) & pixel.lt(pixels) } else { e(1.0) };
        let coordinates = vec![Coordinate::Lookup(c.eval(pixel.clamp(0.0, &last))?)];
        Ok(Tap { coordinates, weight, is_inside: is_inside.cast(DType::Bool) })
    };
    offsets.map(tap).collect()
}

/// A position mirrored at the centres of the outer pixels if those are aligned, and otherwise at their edges.
fn reflected(at: &Expr, pixels: &Dim, aligned: bool) -> Expr {
    let (margin, span) = if aligned { (0.0, pixels - 1) } else { (0.5, pixels.clone()) };
    let moved = (at + margin).abs();
    // A single aligned pixel has no span.
    let period = e(span * 2).max(1.0);
    let phase = moved % &period;
    phase.min(period - &phase) - margin
}

fn affine_grid(c: &mut Call) -> Result<Value> {
    let [theta, size] = c.inputs()?;
    let size = c.known_lengths(size)?;
    ensure!(matches!(size.len(), 4 | 5), "the size needs 4 or 5 values, not {}", size.len());
    let (spatial, count) = (size.len() - 2, Dim::new(size.len() as i64 - 2));
    c.expect_shape("theta", theta, &[size[0].clone(), count.clone(), &count + 1])?;
    let column_shape = [&size[..1], &vec![Dim::ONE; spatial], &[count]].concat();
    let column = |c: &mut Call, n: usize| {
        let column = c.pick(theta, 2, n as i64)?;
        c.reshape(&column, &column_shape).map(|column| e(column).cast(theta.dtype.computed()))
    };
    let mut terms = Vec::new();
    for (n, pixels) in size[2..].iter().enumerate() {
        let at = e(c.positions(pixels, n + 1, size.len())?).cast(theta.dtype.computed()) * 2.0;
        let at = match c.attrs.flag("align_corners", false)? {
            true => at / e(pixels - 1).max(1.0) - 1.0,
            false => (at + 1.0) / pixels - 1.0,
        };
        terms.push(at * column(c, spatial - 1 - n)?);
    }
    terms.push(column(c, spatial)?);
    c.eval_as(theta.dtype, Expr::sum(terms))
}
