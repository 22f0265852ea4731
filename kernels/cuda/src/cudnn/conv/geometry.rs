//! Sees a step's axes as cuDNN's: images, channels, and two or three spatial axes.
//!
//! A filter's gradient has the axes of its forward pass here. As a convolution of its own it would be a few very
//! long sums, which only the engines made for it share among blocks.

use std::cmp::Reverse;

use einfuse_plan::{
    Affine, Axis, Bound, Conv, ConvPass, DType, Dim, Matmul, Operand, Program, Sizes, Step, Window,
};

use super::fusion::{Layout, Lengths, Shape};
use crate::cudnn::graph::{ALIGNMENT, MOST_ELEMENTS};
use crate::error::Refusal;
use crate::steps::pointwise;

const MOST_WINDOWS: usize = 3;

pub(super) struct Geometry {
    /// The step's, and then each window's pixels.
    extents: Vec<Dim>,
    images: Vec<Axis>,
    groups: Vec<Axis>,
    /// Within a group, as are the next.
    input_channels: Vec<Axis>,
    output_channels: Vec<Axis>,
    slides: Vec<Slide>,
    /// The image with no padding, along the axes of [`Shape::Image`].
    pub image: Operand,
    pub finds_filter: bool,
}

/// A window, with any constant cropping taken off its image.
struct Slide {
    output: Option<Axis>,
    tap: Option<Axis>,
    pixel: Option<Axis>,
    stride: i64,
    dilation: i64,
    padding: Dim,
    /// Whether the step reads zeros outside the pixels, and not whatever lies there.
    is_bounded: bool,
}

impl Geometry {
    pub fn new(step: &Step, product: &Matmul, conv: &Conv) -> Result<Self, Refusal> {
        if conv.windows.len() > MOST_WINDOWS {
            return Err(format!("it takes {MOST_WINDOWS} spatial axes, not {}", conv.windows.len()));
        }
        let (a, mut extents) = (&product.a, step.extents.clone());
        let is_free =
            |axis| !conv.windows.iter().any(|window| [window.output, window.tap].contains(&Some(axis)));
        // Axes that become one of cuDNN's go in the order of a tensor that has them, so that it can be used in place.
        let role = |axes: &[Axis], index: &Affine| {
            let mut axes: Vec<_> = axes.iter().copied().filter(|&axis| is_free(axis)).collect();
            axes.sort_by_key(|&axis| Reverse(index.stride(axis).generous()));
            axes
        };
        let stored = product.epilogue.stores.first().map_or(&product.b.index, |store| &store.index);

        let finds_filter = conv.pass == ConvPass::FilterGrad;
        let (images, channels) =
            if finds_filter { (&product.depth, &product.rows) } else { (&product.rows, &product.depth) };

        // The operand is taken apart into windows and the rest. Whatever is left over is no convolution.
        let (mut index, mut bounds, mut slides) = (a.index.clone(), a.bounds.clone(), Vec::new());
        for window in &conv.windows {
            let Window { output, tap, stride, dilation, ref pitch, .. } = *window;
            let (output, tap, stride, dilation) =
                if finds_filter { (tap, output, dilation, stride) } else { (output, tap, stride, dilation) };
            let moves = [(output, stride), (tap, dilation)].map(|(axis, by)| Some((axis?, Dim::new(by))));
            let coordinate = Affine::new(-&window.padding, moves.into_iter().flatten());
            let bound = Bound { coordinate, limit: window.pixels.clone() };
            let is_bounded = bounds.extract_if(.., |other| *other == bound).count() > 0;

            let cropped = window.padding.as_const().map_or(0, |padding| (-padding).max(0));
            let padding = &window.padding + cropped;
            let last = |axis: Option<Axis>| axis.map_or(Dim::ZERO, |axis| &extents[axis] - 1);
            let reach = last(output) * stride + last(tap) * dilation + 1 - &padding;
            let mut pixels = &window.pixels - cropped;
            // With a whole stride to spare, cuDNN would find another output position.
            if (&pixels - &reach).as_const().is_some_and(|spare| spare >= stride) {
                pixels = reach;
            }
            if pixels.as_const().is_some_and(|pixels| pixels < 1) {
                return Err("a window sees only padding".into());
            }
            let pixel = extents.len();
            extents.push(pixels);
            index =
                index - &(&bound.coordinate * pitch) + &(&Affine::new(cropped, [(pixel, Dim::ONE)]) * pitch);
            let dilation = if tap.is_some() { dilation } else { 1 };
            slides.push(Slide { output, tap, pixel: Some(pixel), stride, dilation, padding, is_bounded });
        }
        if !bounds.is_empty() || !index.axes().all(is_free) {
            return Err("the image is read through more than its windows".into());
        }
        // cuDNN's fast engines want two spatial axes.
        while slides.len() < 2 {
            let (output, tap, pixel) = (None, None, None);
            slides.insert(
                0,
                Slide { output, tap, pixel, stride: 1, dilation: 1, padding: Dim::ZERO, is_bounded: false },
            );
        }
        Ok(Self {
            extents,
            images: role(images, &a.index),
            groups: role(&product.batch, &a.index),
            input_channels: role(channels, &a.index),
            output_channels: role(&product.columns, stored),
            slides,
            image: Operand::new(a.buffer, index),
            finds_filter,
        })
    }

    /// Of the product's second operand, and of its sum.
    pub fn shapes(&self) -> [Shape; 2] {
        if self.finds_filter { [Shape::Result, Shape::Filter] } else { [Shape::Filter, Shape::Result] }
    }

    /// Whether the lengths are the same at every size.
    pub fn is_static(&self) -> bool {
        self.extents.iter().all(|extent| extent.as_const().is_some())
    }

    pub fn is_depthwise(&self) -> bool {
        !self.extent(&self.groups).is_one() && self.extent(&self.input_channels).is_one()
    }

    pub fn extent(&self, axes: &[Axis]) -> Dim {
        axes.iter().map(|&axis| &self.extents[axis]).product()
    }

    /// For each of cuDNN's axes of a tensor, the axes whose row-major product it is.
    fn roles(&self, shape: Shape) -> Vec<Vec<Axis>> {
        let grouped = |channels: &[Axis]| [&self.groups, channels].concat();
        let (outer, channels, spatial): (_, _, fn(&Slide) -> Option<Axis>) = match shape {
            Shape::Image => (self.images.clone(), grouped(&self.input_channels), |slide| slide.pixel),
            Shape::Filter => (grouped(&self.output_channels), self.input_channels.clone(), |slide| slide.tap),
            Shape::Result => (self.images.clone(), grouped(&self.output_channels), |slide| slide.output),
            Shape::Channels => (Vec::new(), grouped(&self.output_channels), |_| None),
            Shape::Scalar => (Vec::new(), Vec::new(), |_| None),
        };
        [outer, channels]
            .into_iter()
            .chain(self.slides.iter().map(|slide| Vec::from_iter(spatial(slide))))
            .collect()
    }

    /// The axes along which a packed tensor varies, outermost first.
    pub fn axes(&self, shape: Shape, layout: Layout) -> Vec<Axis> {
        let mut roles = self.roles(shape);
        layout.arrange(&mut roles);
        roles.into_iter().flatten().filter(|&axis| !self.extents[axis].is_one()).collect()
    }

    /// The index of a packed tensor.
    pub fn packed(&self, shape: Shape, layout: Layout) -> Affine {
        Affine::row_major(self.axes(shape, layout).into_iter().map(|axis| (axis, &self.extents[axis])))
    }

    /// Whether cuDNN can use, in place, the `dtype` elements at `index`.
    pub fn is_packed(&self, index: &Affine, dtype: DType, shape: Shape, layout: Layout) -> bool {
        let difference = index.clone() - &self.packed(shape, layout);
        difference.axes().all(|axis| self.extents[axis].is_one())
            && difference.offset.is_multiple_of((ALIGNMENT / dtype.size()) as i64)
    }

    /// The step that runs a program at each point of a tensor.
    pub fn pointwise(&self, program: Program, shape: Shape, layout: Layout) -> Step {
        pointwise(program, &self.extents, &self.axes(shape, layout))
    }

    pub fn lengths(&self, sizes: &Sizes) -> Result<Lengths, Refusal> {
        let [image, filter, result] = [Shape::Image, Shape::Filter, Shape::Result].map(|shape| {
            self.roles(shape).iter().map(|role| self.extent(role).eval(sizes)).collect::<Vec<_>>()
        });
        for shape in [&image, &filter, &result] {
            if shape.iter().fold(1i64, |elements, &length| elements.saturating_mul(length)) > MOST_ELEMENTS {
                return Err(format!("a tensor of shape {shape:?} has 2^31 elements or more"));
            }
        }
        let mut lengths = Lengths { image, filter, result, ..Lengths::default() };
        for (n, slide) in self.slides.iter().enumerate() {
            let [pixels, taps, outputs] =
                [&lengths.image, &lengths.filter, &lengths.result].map(|shape| shape[n + 2]);
            let before = slide.padding.eval(sizes);
            let Some(after) = slide.padding_after(before, pixels, taps, outputs) else {
                return Err(format!("no padding gives {outputs} positions from {pixels} pixels"));
            };
            lengths.windows.strides.push(slide.stride);
            lengths.windows.dilations.push(slide.dilation);
            lengths.windows.padding_before.push(before);
            lengths.windows.padding_after.push(after);
        }
        Ok(lengths)
    }
}

impl Slide {
    /// cuDNN works out the number of outputs from the padding, where a step states it.
    fn padding_after(&self, before: i64, pixels: i64, taps: i64, outputs: i64) -> Option<i64> {
        let least = (outputs - 1) * self.stride + (taps - 1) * self.dilation + 1 - before - pixels;
        let reads_padding = before > 0 || least > 0;
        if pixels < 1 || before < 0 || (reads_padding && !self.is_bounded) {
            return None;
        }
        // More engines take even padding.
        [before, least.max(0)].into_iter().find(|after| (least..least + self.stride).contains(after))
    }
}
