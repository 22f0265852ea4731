//! The rule that finds convolutions: a contraction in which a summed digit slides along a kept one.

use std::sync::Arc;

use einfuse_ir::{Contraction, Op, Read, Space};
use einfuse_plan::{Affine, Axis, Bound, Conv, ConvPass, Dim, Form, Window, greatest_common_divisor};

use crate::rewrite::matcher::{At, Found, Matcher};
use crate::rewrite::rule::{OrMiss, Outcome, Rule, either_side, is_plain_product};

pub static CONV: Rule =
    Rule::new("conv", "contract(windows of x, w) → conv(x, w)", is_plain_product, recognise);

fn recognise(m: &mut Matcher, root: &Found) -> Outcome {
    let product = m.open(root, None).or_miss()?;
    either_side(|side| {
        let filter = m.base(&product.operands[1 - side]);
        let (image, read) = m.unpadded(&product.operands[side]);
        let (kept, mut summed) = (m.space.leaves(&[m.whole]), m.space.leaves(&product.summed));
        let reads = [read, Read::new(filter.index)].map(|read| read.map(|affine| m.space.normal(affine)));
        let mut reads = forwards(&m.space, reads, &summed);
        let [x, w] = &reads;
        summed.iter().all(|&digit| x.varies_along(digit) && w.varies_along(digit)).or_miss()?;
        let rows: Vec<Axis> = kept.iter().copied().filter(|&digit| !w.varies_along(digit)).collect();
        let mut windows = windows(&m.space, x, &rows, &summed).or_miss()?;

        summed.sort_by_key(|&digit| std::cmp::Reverse(x.index.stride(digit).generous()));
        let number = |digit: Axis| kept.iter().chain(&summed).position(|&other| other == digit);
        for window in &mut windows {
            (window.output, window.tap) = (window.output.and_then(number), window.tap.and_then(number));
        }
        let mut affines: Vec<_> = reads.iter_mut().flat_map(Read::affines_mut).collect();
        let extents = m.space.compact([&kept, &summed], &mut affines, false).extents;
        let conv = Contraction {
            extents,
            kept: kept.len(),
            reads,
            form: Form::Conv(Conv { windows, pass: ConvPass::Forward }),
        };
        let (dtype, len) = (root.member.operation.dtype, root.member.operation.len.clone());
        let class = m.add(Op::Contract(Arc::new(conv)), &[image, filter.class], dtype, len);
        Ok(At { class, index: root.index.clone() })
    })
}

/// Reverses the taps that run backwards through the image, as in a convolution proper.
fn forwards(space: &Space, reads: [Read; 2], summed: &[Axis]) -> [Read; 2] {
    let coordinate =
        |digit: Axis| match summed.contains(&digit) && reads[0].index.stride(digit).generous() < 0 {
            true => Affine::new(space.extent(digit) - 1, [(digit, Dim::new(-1))]),
            false => Affine::axis(digit),
        };
    reads.each_ref().map(|read| read.map(|affine| affine.substitute(coordinate)))
}

/// The spatial axes, outermost first, if there is enough evidence of any.
///
/// A window that is padded or overlaps is evidence. Patches that merely tile are not, unless there are two such
/// axes and a channel besides: merging a transformer's heads looks just like one.
fn windows(space: &Space, x: &Read, rows: &[Axis], summed: &[Axis]) -> Option<Vec<Window>> {
    let padded = x.bounds.iter().map(|bound| padded_window(x, bound, rows, summed));
    let mut windows: Vec<Window> = padded.collect::<Option<_>>()?;
    let mut patches: Vec<Window> = Vec::new();
    for &tap in summed {
        for &output in rows {
            if windows.iter().any(|window| window.tap == Some(tap) || window.output == Some(output)) {
                continue;
            }
            let Some(window) = unpadded_window(space, x, output, tap) else { continue };
            let [taps, outputs] = [tap, output].map(|digit| space.extent(digit).generous());
            let (span, reach) = (window.dilation.saturating_mul(taps), window.stride.saturating_mul(outputs));
            if window.stride < span && window.dilation < reach {
                windows.push(window);
            } else if window.stride == span {
                patches.push(window);
            }
        }
    }
    if windows.is_empty() && patches.len() >= 2 && summed.len() > 2 {
        patches.sort_by_key(|window| window.pitch.generous());
        windows.extend(patches.into_iter().take(2));
    }
    windows.sort_by_key(|window| std::cmp::Reverse(window.pitch.generous()));
    let mut digits: Vec<Axis> =
        windows.iter().flat_map(|window| window.output.into_iter().chain(window.tap)).collect();
    digits.sort_unstable();
    let distinct = digits.windows(2).all(|pair| pair[0] != pair[1]);
    (distinct && windows.iter().any(|window| window.tap.is_some() && window.output.is_some()))
        .then_some(windows)
}

fn padded_window(x: &Read, bound: &Bound, rows: &[Axis], summed: &[Axis]) -> Option<Window> {
    let pixel = &bound.coordinate;
    let [output, tap] = [rows, summed].map(|role| pixel.axes().find(|digit| role.contains(digit)));
    let digits: Vec<Axis> = output.into_iter().chain(tap).collect();
    let pitch = x.index.stride(*digits.first()?).div_exact(&pixel.stride(digits[0]))?;
    let follows_pixel = digits.iter().all(|&digit| x.index.stride(digit) == pixel.stride(digit) * &pitch);
    let step = |digit: Option<Axis>| {
        digit.map_or(Some(1), |digit| pixel.stride(digit).as_const().filter(|&n| n > 0))
    };
    let (stride, dilation, padding) = (step(output)?, step(tap)?, -&pixel.offset);
    (follows_pixel && digits.len() == pixel.terms().len()).then(|| Window {
        output,
        tap,
        stride,
        dilation,
        padding,
        pixels: bound.limit.clone(),
        pitch,
    })
}

fn unpadded_window(space: &Space, x: &Read, output: Axis, tap: Axis) -> Option<Window> {
    let steps = [output, tap].map(|digit| x.index.stride(digit));
    let [(a_names, a), (b_names, b)] = [steps[0].terms().next()?, steps[1].terms().next()?];
    (a > 0 && b > 0 && a_names == b_names).then_some(())?;
    let unit = greatest_common_divisor(a, b);
    let (stride, dilation) = (a / unit, b / unit);
    let pitch = steps[0].div_exact(&Dim::new(stride)).filter(|pitch| pitch * dilation == steps[1])?;
    let pixels = (space.extent(output) - 1) * stride + (space.extent(tap) - 1) * dilation + 1;
    Some(Window { output: Some(output), tap: Some(tap), stride, dilation, padding: Dim::ZERO, pixels, pitch })
}
