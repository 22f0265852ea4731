//! Convolutions.

use einfuse_core::{Affine, Dim, Scalar};
use einfuse_ir::{ConvAxis, Phases, Result, Value, ensure};

use super::activation::swish;
use super::window::{AutoPad, moving_axes, per_axis, reach, stated_axes};
use super::{Operator, many, one, regions};
use crate::call::{Call, expect_rank_from, extents};
use crate::expr::e;
use crate::limits::DILATED_TAPS;

pub(super) const ATTRIBUTES: &str = "auto_pad dilations group kernel_shape pads strides";

pub(super) const OPERATORS: &[Operator] = &[
    one("Conv", 2..=3, ATTRIBUTES, conv),
    one(
        "ConvTranspose",
        2..=3,
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        conv_transpose,
    )
    .note("Runs as convolutions of stride 1, with a set of output channels for each phase of the stride."),
    one("DeformConv", 3..=5, "dilations group kernel_shape offset_group pads strides", regions::deform_conv),
    many("CausalConvWithState", 2..=4, "activation dilation", causal_conv),
];

fn conv(c: &mut Call) -> Result<Value> {
    let [x, w] = c.inputs()?;
    let y = convolve(c, x, w)?;
    add_bias(c, y, 2)
}

/// The convolution that the node's attributes describe.
pub(super) fn convolve(c: &mut Call, x: &Value, w: &Value) -> Result<Value> {
    let groups = check_filter(c, x, w)?;
    let (mut axes, padding) = moving_axes(c, &x.shape[2..], &w.shape[2..])?;
    // Padding that varies is a view, which the convolution then takes in.
    let mut varying = vec![(Dim::ZERO, Dim::ZERO); x.rank()];
    for (n, (before, after)) in padding.into_iter().enumerate() {
        match before.as_const().zip(after.as_const()) {
            Some(fixed) => axes[n].padding = fixed,
            None => varying[n + 2] = (before, after),
        }
    }
    let x = c.pad(x, &varying, Scalar::of(x.dtype, 0.0))?;
    c.conv(&x, w, groups, &axes)
}

/// Checks the ranks and the stated size of the filter, and gives the number of groups.
pub(super) fn check_filter(c: &mut Call, x: &Value, w: &Value) -> Result<i64> {
    expect_rank_from("the input", x, 3)?;
    ensure!(w.rank() == x.rank(), "the filter must have rank {}, not {}", x.rank(), w.rank());
    if let Some(taps) = c.attrs.ints("kernel_shape")? {
        let stated: Vec<Dim> = w.shape[..2].iter().cloned().chain(taps.into_iter().map(Dim::new)).collect();
        c.expect_shape("by `kernel_shape`, the filter", w, &stated)?;
    }
    let groups = c.attrs.int_or("group", 1)?;
    ensure!(groups > 0, "attribute `group` must be positive, not {groups}");
    Ok(groups)
}

/// Adds the input at `position`, if there is one, to each channel.
pub(super) fn add_bias(c: &mut Call, y: Value, position: usize) -> Result<Value> {
    let Some(bias) = c.optional(position)? else { return Ok(y) };
    let bias = c.spread(bias, 1, &y)?;
    c.eval(e(y) + bias)
}

/// Runs by [`Phases`], so no product is spent on the zeros that upsampling the image would insert.
fn conv_transpose(c: &mut Call) -> Result<Value> {
    let [x, w] = c.inputs()?;
    let groups = check_filter(c, x, w)?;
    let axes = stated_axes(c, x.rank() - 2)?;
    let mut runs = Vec::new();
    for (axis, taps) in axes.iter().zip(&w.shape[2..]) {
        let taps = c.pin(taps)?;
        // Each tap of a dilated filter may be a convolution of its own.
        DILATED_TAPS.check(if axis.dilation > 1 { taps } else { 0 })?;
        let mut along = Phases::split([[taps, axis.stride, axis.dilation]]).concat();
        ensure!(!along.is_empty(), "the filter has no taps");
        along.sort_by_key(|phases| phases.range.start);
        runs.push(along);
    }
    let mut y =
        interleave(c, &axes, &runs, &[], &|c, phases| convolve_phases(c, [x, w], groups, &axes, phases))?;

    // Channels stay last in memory, as a convolution leaves them.
    let count = axes.len();
    for axis in 1..count + 2 {
        y = c.merge(&y, axis)?;
    }
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); count + 2];
    for (n, (skipped, length)) in output_windows(c, x, w, &axes)?.into_iter().enumerate() {
        amounts[1 + n] = (-&skipped, length + skipped - &y.shape[1 + n]);
    }
    y = c.pad(&y, &amounts, Scalar::of(y.dtype, 0.0))?;
    y = c.transpose(&y, &[0, count + 1].into_iter().chain(1..=count).collect::<Vec<_>>())?;
    add_bias(c, y, 2)
}

/// Joins the `runs` of phases of each axis after those that are `chosen`, with zeros where no tap reaches.
fn interleave(
    c: &mut Call,
    axes: &[ConvAxis],
    runs: &[Vec<Phases>],
    chosen: &[Phases],
    convolve: &dyn Fn(&mut Call, &[Phases]) -> Result<Value>,
) -> Result<Value> {
    c.check_room()?;
    let n = chosen.len();
    let Some(along) = runs.get(n) else { return convolve(c, chosen) };
    let ends = along[1..].iter().map(|next| next.range.start).chain([axes[n].stride]);
    let mut pieces = Vec::new();
    for (phases, end) in along.iter().zip(ends) {
        let piece = interleave(c, axes, runs, &[chosen, std::slice::from_ref(phases)].concat(), convolve)?;
        let mut gaps = vec![(Dim::ZERO, Dim::ZERO); piece.rank()];
        gaps[2 + 2 * n].1 = Dim::new(end - phases.range.end);
        pieces.push(c.pad(&piece, &gaps, Scalar::of(piece.dtype, 0.0))?);
    }
    c.concat(&pieces, 2 + 2 * n)
}

/// Some phases of a transposed convolution: `[image, (position, phase)…, group, channel]`.
fn convolve_phases(
    c: &mut Call,
    [x, w]: [&Value; 2],
    groups: i64,
    axes: &[ConvAxis],
    phases: &[Phases],
) -> Result<Value> {
    // The filter is flipped, and laid out as [group, phases…, output, input, taps…].
    let (count, grouped) = (axes.len(), c.unflatten(w, 0, &groups.into())?);
    let mut shape = vec![Dim::new(groups)];
    shape.extend(phases.iter().map(|phases| Dim::new(phases.count())));
    shape.extend([&grouped.shape[2], &grouped.shape[1]].map(Dim::clone));
    let mut coordinates = [0, count + 2, count + 1].map(Affine::axis).to_vec();
    let mut moves = Vec::new();
    for (n, (axis, phases)) in axes.iter().zip(phases).enumerate() {
        let last_tap = phases.first_tap + (phases.taps - 1) * phases.tap_step;
        coordinates
            .push(Affine::new(last_tap, [(1 + n, Dim::ONE), (shape.len(), Dim::new(-phases.tap_step))]));
        shape.push(Dim::new(phases.taps));
        let margin = c.pin(&(reach(axis, &w.shape[2 + n]) - 1))? / axis.stride;
        let padding = (phases.reach(), margin - phases.delay);
        moves.push(ConvAxis { stride: 1, dilation: phases.dilation, padding });
    }
    let filter = c.reindex(&grouped, &shape, &coordinates, None)?;
    let (outputs, rest) = shape.split_at(count + 2);
    let filter = c.reshape(&filter, &[&[outputs.iter().product()], rest].concat())?;
    let y = c.conv(x, &filter, groups, &moves)?;
    let y = c.reshape(&y, &[&y.shape[..1], outputs, &y.shape[2..]].concat())?;
    let pixels = (0..count).flat_map(|n| [count + 3 + n, 2 + n]);
    c.transpose(&y, &[0].into_iter().chain(pixels).chain([1, count + 2]).collect::<Vec<_>>())
}

/// On each axis, where the output starts within the uncropped result, and its length.
fn output_windows(c: &mut Call, x: &Value, w: &Value, axes: &[ConvAxis]) -> Result<Vec<(Dim, Dim)>> {
    let (auto_pad, extra) = (AutoPad::of(c)?, per_axis(c, "output_padding", axes.len(), 0)?);
    let stated = c.attrs.ints("output_shape")?;
    let fits = stated.as_ref().is_none_or(|stated| [axes.len(), x.rank()].contains(&stated.len()));
    ensure!(fits, "attribute `output_shape` needs {} values", axes.len());
    let window = |(n, axis): (usize, &ConvAxis)| {
        let full = (&x.shape[n + 2] - 1) * axis.stride + reach(axis, &w.shape[n + 2]) + extra[n];
        let length = match &stated {
            Some(stated) => Dim::new(stated[stated.len() - axes.len() + n]),
            None if auto_pad.is_same() => &x.shape[n + 2] * axis.stride,
            None => return Ok((axis.padding.0.into(), full - axis.padding.0 - axis.padding.1)),
        };
        Ok((auto_pad.share(c, &(full - &length))?.0, length))
    };
    axes.iter().enumerate().map(window).collect()
}

pub(super) fn causal_conv(c: &mut Call) -> Result<Vec<Value>> {
    let [x, w] = c.inputs()?;
    let ([batch, channels, length], [_, _, taps]) = (extents("the input", x)?, extents("the filter", w)?);
    c.expect_shape("the filter", w, &[channels.clone(), Dim::ONE, taps.clone()])?;
    let axis = ConvAxis { stride: 1, dilation: c.attrs.int_or("dilation", 1)?, padding: (0, 0) };
    let history = reach(&axis, taps) - 1;
    let shape = [batch, channels, &history].map(Dim::clone);
    let past = match c.optional(3)? {
        Some(past) => past.clone(),
        None => c.full(x.dtype, Scalar::of(x.dtype, 0.0), &shape)?,
    };
    c.expect_shape("the past state", &past, &shape)?;
    let samples = c.concat(&[past, x.clone()], 2)?;
    let state = c.slice(&samples, 2, length, &history, 1)?;
    if x.is_empty() {
        return Ok(vec![x.clone(), state]);
    }
    let groups = c.pin(channels)?;
    let y = c.conv(&samples, w, groups, &[axis])?;
    let y = e(add_bias(c, y, 2)?);
    let activates = c.attrs.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    Ok(vec![c.eval(if activates { swish(&y, 1.0) } else { y })?, state])
}
