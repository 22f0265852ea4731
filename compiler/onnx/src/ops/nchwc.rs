//! What onnxruntime writes at its highest level of optimisation: images whose channels lie in blocks.
//!
//! Such an image has the shape `[n, c, h, w]`, but its elements are in the order `[n, c / block, h, w, block]`. The
//! standard operators between these ones rely on that order, so each of these reads and writes it by a view.

use einfuse_core::{Dim, Scalar, Tensor};
use einfuse_ir::{Error, Result, Value, ensure};

use super::fused::{CONVOLUTION, fused_conv_of};
use super::{Operator, find, one, pool, resize};
use crate::attribute::{Attribute, Attributes};
use crate::call::{Call, extents};

const DOMAIN: &str = "com.microsoft.nchwc";
const POOL: &str = "auto_pad ceil_mode count_include_pad dilations kernel_shape pads storage_order strides";

pub(super) const OPERATORS: &[Operator] = &[
    one("ReorderInput", 1..=1, "channels_last", reorder_input).domain(DOMAIN),
    one("ReorderOutput", 1..=1, "channels channels_last", reorder_output).domain(DOMAIN),
    one("Conv", 2..=4, CONVOLUTION, conv).domain(DOMAIN).note(
        "The file does not say how its channels are blocked. As in onnxruntime, it is right only on the kind of x86 \
         processor that saved it: with AVX-512, or without.",
    ),
    one("MaxPool", 1..=1, POOL, |c| as_standard(c, "MaxPool")).domain(DOMAIN),
    one("AveragePool", 1..=1, POOL, |c| on_image(c, pool::average_of)).domain(DOMAIN),
    one("GlobalMaxPool", 1..=1, "", |c| as_standard(c, "GlobalMaxPool")).domain(DOMAIN),
    one("GlobalAveragePool", 1..=1, "", |c| as_standard(c, "GlobalAveragePool")).domain(DOMAIN),
    one("Upsample", 1..=1, "coordinate_transformation_mode mode scales", |c| on_image(c, upsample)).domain(DOMAIN),
];

/// The floats in one of this processor's vectors, as onnxruntime counts them.
fn block() -> Result<Dim> {
    #[cfg(target_arch = "x86_64")]
    return Ok(Dim::new(if is_x86_feature_detected!("avx512f") { 16 } else { 8 }));
    #[cfg(not(target_arch = "x86_64"))]
    Err(Error::Unsupported(
        "its layout is for x86 processors; save the model at `ORT_ENABLE_EXTENDED`".into(),
    ))
}

fn blocks(c: &mut Call, channels: &Dim) -> Result<Dim> {
    c.divide(channels, &block()?).map_err(|error| match error {
        Error::Invalid(_) => Error::Unsupported(
            "its layout is for another kind of processor; save the model at `ORT_ENABLE_EXTENDED`".into(),
        ),
        _ => error,
    })
}

/// A tensor whose elements lie in the order of `parts`, once those are rearranged.
fn rearranged(c: &mut Call, x: &Value, parts: &[Dim], order: &[usize]) -> Result<Value> {
    let split = c.reshape(x, parts)?;
    let moved = c.transpose(&split, order)?;
    c.reshape(&moved, &x.shape)
}

fn unblocked(c: &mut Call, x: &Value) -> Result<Value> {
    let [images, channels, height, width] = extents("the input", x)?.clone();
    let parts = [images, blocks(c, &channels)?, height * width, block()?];
    rearranged(c, x, &parts, &[0, 1, 3, 2])
}

fn blocked(c: &mut Call, x: &Value) -> Result<Value> {
    let [images, channels, height, width] = extents("the input", x)?.clone();
    let parts = [images, blocks(c, &channels)?, block()?, height * width];
    rearranged(c, x, &parts, &[0, 1, 3, 2])
}

fn on_image(c: &mut Call, apply: impl FnOnce(&mut Call, &Value) -> Result<Value>) -> Result<Value> {
    let x = unblocked(c, c.input(0)?)?;
    let y = apply(c, &x)?;
    blocked(c, &y)
}

fn as_standard(c: &mut Call, name: &str) -> Result<Value> {
    on_image(c, |c, x| c.apply(find("", name).expect("it is a standard operator"), x.clone(), c.attrs))
}

fn reorder_input(c: &mut Call) -> Result<Value> {
    let order = if c.attrs.flag("channels_last", false)? { [0, 3, 1, 2] } else { [0, 1, 2, 3] };
    let [given] = c.inputs()?;
    let x = c.transpose(given, &order)?;
    let (channels, block) = (c.pin(&x.shape[1])?, c.pin(&block()?)?);
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); 4];
    amounts[1].1 = Dim::new((-channels).rem_euclid(block));
    let whole = c.pad(&x, &amounts, Scalar::of(x.dtype, 0.0))?;
    blocked(c, &whole)
}

fn reorder_output(c: &mut Call) -> Result<Value> {
    let (x, channels) = (c.input(0)?, c.attrs.required("channels", Attributes::int)?);
    let whole = unblocked(c, x)?;
    let y = c.slice(&whole, 1, &Dim::ZERO, &channels.into(), 1)?;
    if c.attrs.flag("channels_last", false)? { c.transpose(&y, &[0, 2, 3, 1]) } else { Ok(y) }
}

/// A filter is `[outputs / block, inputs / block, h, w, block of inputs, block of outputs]`. Inputs that are fewer than
/// a block are not blocked, in the filter or in the image.
fn conv(c: &mut Call) -> Result<Value> {
    let [x, w] = c.inputs()?;
    let ([_, channels, _, _], [outputs, inputs, height, width]) =
        (extents("the input", x)?, extents("the filter", w)?);
    let (block, taps) = (block()?, height * width);
    let (outer, inner) = if c.is_less(inputs, &block) {
        (inputs.clone(), Dim::ONE)
    } else {
        (blocks(c, inputs)?, block.clone())
    };
    let parts = [blocks(c, outputs)?, outer, taps, inner, block.clone()];
    let w = rearranged(c, w, &parts, &[0, 4, 1, 3, 2])?;
    let x = if c.is_less(channels, &block) { x.clone() } else { unblocked(c, x)? };
    let addend = c.optional(3)?.map(|addend| unblocked(c, addend)).transpose()?;
    let y = fused_conv_of(c, &x, &w, addend.as_ref())?;
    blocked(c, &y)
}

fn upsample(c: &mut Call, x: &Value) -> Result<Value> {
    const RESIZE: Operator = one("Resize", 1..=1, "", |c| resize::resize(c, false));
    let scales = c.attrs.required("scales", Attributes::ints)?;
    ensure!(scales.len() == 4, "attribute `scales` needs 4 values, not {}", scales.len());
    let scales = Tensor::vector(scales.into_iter().map(|scale| scale as f32).collect::<Vec<_>>());
    let defaults = [("coordinate_transformation_mode", "asymmetric"), ("nearest_mode", "floor")];
    // The first attribute of a name counts.
    let mut attributes = vec![("scales".into(), Attribute::Floats(scales))];
    attributes.extend(c.attrs.0.iter().cloned());
    attributes.extend(defaults.map(|(name, text)| (name.into(), Attribute::Text(text.into()))));
    c.apply(&RESIZE, x.clone(), &Attributes(attributes))
}
