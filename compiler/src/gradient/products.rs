//! Gradients of contractions, which are contractions of the same form.

use std::sync::Arc;

use einfuse_ir::{Contraction, NodeId, Op, Phases, Read};
use einfuse_plan::{Affine, Axis, Bound, Conv, ConvPass, Dim, Form, Func, Scalar, Window};

use super::Tape;
use super::partials::Algebra;
use super::views::{Backflow, position, size};

impl Tape<'_> {
    /// The gradient of one operand of a contraction.
    pub(super) fn through_product(
        &mut self,
        id: NodeId,
        product: &Contraction,
        side: usize,
        gradient: NodeId,
    ) -> Backflow {
        let (args, extents) = (self.graph[id].args.clone(), &product.extents);
        let of_result = (gradient, Read::new(position(extents, &(0..product.kept).collect::<Vec<_>>())));
        let form = match &product.form {
            Form::Conv(conv) if side == 0 => match self.image_gradient(product, conv, args[1], &of_result) {
                Some(flow) => return flow,
                None => Form::Plain,
            },
            Form::Conv(conv) => {
                let exchange = |w: &Window| Window {
                    output: w.tap,
                    tap: w.output,
                    stride: w.dilation,
                    dilation: w.stride,
                    ..w.clone()
                };
                Form::Conv(Conv {
                    windows: conv.windows.iter().map(exchange).collect(),
                    pass: ConvPass::FilterGrad,
                })
            }
            form => form.clone(),
        };
        // The result lies as the operand does, so that sending it back is usually the identity.
        let (own, other) = (&product.reads[side], (args[1 - side], product.reads[1 - side].clone()));
        let (mut digits, summed): (Vec<Axis>, Vec<Axis>) =
            (0..extents.len()).partition(|&digit| own.varies_along(digit));
        digits.sort_by_key(|&digit| std::cmp::Reverse(own.index.stride(digit).generous().unsigned_abs()));
        let mut kept = digits.clone();
        kept.retain(|&digit| of_result.1.varies_along(digit) || other.1.varies_along(digit));
        let operands = if side == 0 { [of_result, other] } else { [other, of_result] };
        let result = self.contract(extents, &kept, &summed, operands, form);
        Backflow { digits, ..Backflow::new(extents, &kept, result, own.clone()) }
    }

    fn contract(
        &mut self,
        extents: &[Dim],
        kept: &[Axis],
        summed: &[Axis],
        operands: [(NodeId, Read); 2],
        mut form: Form,
    ) -> NodeId {
        let space = self.graph.space(extents);
        if let Form::Conv(conv) = &mut form {
            let order = space.leaves(&[kept, summed].concat());
            let digits = conv.windows.iter_mut().flat_map(|window| [&mut window.output, &mut window.tap]);
            digits.for_each(|digit| *digit = order.iter().position(|&other| Some(other) == *digit));
        }
        let (args, mut reads) =
            (operands.each_ref().map(|operand| operand.0), operands.map(|operand| operand.1));
        let mut affines: Vec<_> = reads.iter_mut().flat_map(Read::affines_mut).collect();
        let digits = space.compact([kept, summed], &mut affines, !matches!(form, Form::Conv(_)));
        let product = Contraction { kept: digits.roles[0].len(), extents: digits.extents, reads, form };
        self.graph.add(Op::Contract(Arc::new(product)), &args, self.dtype(args[0]), size(extents, kept))
    }

    /// The gradient of a convolution's image, as convolutions of the result's gradient with the flipped filter, by
    /// [`Phases`]. `None` if a window has both a stride and a dilation.
    fn image_gradient(
        &mut self,
        product: &Contraction,
        conv: &Conv,
        filter: NodeId,
        of_result: &(NodeId, Read),
    ) -> Option<Backflow> {
        let geometry = |window: &Window| {
            let [stride, dilation] = moves(window);
            (stride == 1 || (dilation == 1 && self.graph.facts.proves_non_negative(&window.padding)))
                .then_some(())?;
            Some([size(&product.extents, window.tap.as_slice()).as_const()?, stride, dilation])
        };
        let mut sum: Option<Backflow> = None;
        for phases in Phases::split(conv.windows.iter().map(geometry).collect::<Option<Vec<_>>>()?) {
            let mut flow = self.phases_of_image_gradient(product, conv, &phases, filter, of_result)?;
            if let Some(sum) = sum {
                flow.gradient = self.apply(Func::Add, &[sum.gradient, flow.gradient]);
            }
            sum = Some(flow);
        }
        sum
    }

    /// The gradient at some phases of the padded image, and zeros at the rest.
    fn phases_of_image_gradient(
        &mut self,
        product: &Contraction,
        conv: &Conv,
        phases: &[Phases],
        filter: NodeId,
        (gradient, of_result): &(NodeId, Read),
    ) -> Option<Backflow> {
        let [x, w] = &product.reads;
        let mut extents = product.extents.clone();
        let is_spatial = |digit: Axis| {
            conv.windows.iter().any(|window| [window.output, window.tap].contains(&Some(digit)))
        };
        let role = |range: std::ops::Range<Axis>, in_x: bool, in_w: bool| -> Vec<Axis> {
            range
                .filter(|&d| !is_spatial(d) && x.varies_along(d) == in_x && w.varies_along(d) == in_w)
                .collect()
        };
        let (images, groups) = (role(0..product.kept, true, false), role(0..product.kept, true, true));
        let (outputs, channels) =
            (role(0..product.kept, false, true), role(product.kept..extents.len(), true, true));
        let roles = images.len() + groups.len() + outputs.len() + channels.len();
        (roles == (0..extents.len()).filter(|&digit| !is_spatial(digit)).count()).then_some(())?;

        let not_spatial = |affine: &Affine| affine.renumber(|digit| (!is_spatial(digit)).then_some(digit));
        let (mut g_read, mut w_index) = (Read::new(not_spatial(&of_result.index)), not_spatial(&w.index));
        let (mut x_index, mut windows, mut spatial) = (not_spatial(&x.index), Vec::new(), Vec::new());
        for (window, phases) in conv.windows.iter().zip(phases) {
            let stride_in =
                |affine: &Affine, digit: Option<Axis>| digit.map_or(Dim::ZERO, |digit| affine.stride(digit));
            let (count, [stride, dilation]) =
                (size(&product.extents, window.output.as_slice()), moves(window));
            let (positions, crop) = match stride {
                1 => (window.pixels.clone(), Dim::ZERO),
                _ => ((&window.pixels + &window.padding).div_ceil(stride), window.padding.clone()),
            };
            // A phase is one of those made here, and a slot is one of them all.
            let [u, phase, turn, pixel, slot] = [0, 1, 2, 3, 4].map(|n| extents.len() + n);
            let [made, turns, slots] = [phases.count(), phases.taps, stride].map(Dim::new);
            extents.extend([positions, made, turns, window.pixels.clone(), slots]);

            let padding = &crop - &window.padding + phases.reach();
            let output = Affine::new(-&padding, [(u, Dim::ONE), (turn, Dim::new(dilation))]);
            let last_tap = phases.first_tap + stride * (phases.taps - 1);
            let tap = Affine::new(last_tap, [(turn, Dim::new(-stride)), (phase, Dim::ONE)]);
            // With one output there is no stride to take, and any pitch will do.
            let pitch = Some(stride_in(&of_result.index, window.output))
                .filter(|pitch| !pitch.is_zero())
                .unwrap_or(Dim::ONE);
            g_read.index.add_scaled(&output, &pitch);
            w_index.add_scaled(&tap, &stride_in(&w.index, window.tap));
            if !self.graph.space(&extents).proves_within(&output, &count) {
                g_read.bounds.push(Bound { coordinate: output, limit: count.clone() });
            }
            x_index.add_scaled(&Affine::new(&window.padding, [(pixel, Dim::ONE)]), &window.pitch);
            windows.push(Window {
                output: Some(u),
                tap: Some(turn),
                stride: 1,
                dilation,
                padding,
                pixels: count,
                pitch,
            });
            spatial.push(([u, phase, turn, pixel, slot], crop));
        }
        let each = |n: usize| spatial.iter().map(|(digits, _)| digits[n]).collect::<Vec<_>>();
        let (columns, summed) = ([&groups[..], &each(1), &channels].concat(), [each(2), outputs].concat());
        let filter_digits = [&columns[..], &summed].concat();
        let flipped = self.graph.view_over(filter, &extents, &filter_digits, &w_index);
        let flipped = (flipped, Read::new(position(&extents, &filter_digits)));
        let kept = [&images[..], &each(0), &columns].concat();
        let form = Form::Conv(Conv { windows, pass: ConvPass::DataGrad });
        let made = self.contract(&extents, &kept, &summed, [(*gradient, g_read), flipped], form);

        let pixels: Vec<Axis> = spatial.iter().flat_map(|(digits, _)| [digits[0], digits[4]]).collect();
        let interleaved = [&images[..], &pixels, &groups, &channels].concat();
        let (mut index, mut bounds) = (position(&extents, &kept), Vec::new());
        for (&([_, phase, _, _, slot], _), phases) in spatial.iter().zip(phases) {
            let coordinate = Affine::new(-phases.range.start, [(slot, Dim::ONE)]);
            index = index
                .substitute(|digit| if digit == phase { coordinate.clone() } else { Affine::axis(digit) });
            if extents[phase] != extents[slot] {
                bounds.push(Bound { coordinate, limit: extents[phase].clone() });
            }
        }
        let access =
            self.graph.space(&extents).padded_access(&interleaved, &index, bounds, Scalar::Float(0.0));
        let padded = self.graph.view(made, access);
        let mut at = not_spatial(
            &position(&extents, &interleaved).renumber(|digit| (!pixels.contains(&digit)).then_some(digit)),
        );
        for ([.., pixel, slot], crop) in &spatial {
            at.add_scaled(
                &Affine::new(crop, [(*pixel, Dim::ONE)]),
                &position(&extents, &interleaved).stride(*slot),
            );
        }
        Some(Backflow {
            digits: [images, each(3), groups, channels].concat(),
            extents,
            gradient: padded,
            at,
            read: Read::new(x_index),
        })
    }
}

/// A window's stride and dilation, where they matter.
fn moves(window: &Window) -> [i64; 2] {
    [window.output.map_or(1, |_| window.stride), window.tap.map_or(1, |_| window.dilation)]
}
