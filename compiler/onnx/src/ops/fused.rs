//! The operators that onnxruntime's optimisers fuse. Each is spelled as its parts, which the compiler fuses again.

use einfuse_core::{DType, Dim, Scalar};
use einfuse_ir::{Error, Result, Value, ensure};

use super::activation::along_axis_in;
use super::contributed::plus;
use super::conv::{add_bias, convolve};
use super::matmul::{gemm, transposed_if};
use super::quantise::dequantised;
use super::reduce::sum;
use super::{Operator, find, many, multi_head, one};
use crate::attribute::{Attribute, Attributes};
use crate::call::{Call, axis, expect_rank_from, extents};
use crate::expr::{Expr, e};

const DOMAIN: &str = "com.microsoft";
const ATTENTION: &str = "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes \
                         rotary_embedding_dim scale unidirectional";
pub(super) const CONVOLUTION: &str =
    "activation activation_params auto_pad dilations group kernel_shape pads strides";

pub(super) const OPERATORS: &[Operator] = &[
    many("Attention", 2..=7, ATTENTION, multi_head::attention)
        .domain(DOMAIN)
        .note("With every form of mask. No `do_rotary` or `past_present_share_buffer`, as in `QAttention`."),
    many("QAttention", 5..=9, ATTENTION, multi_head::quantised_attention).domain(DOMAIN),
    many(
        "MultiHeadAttention",
        1..=10,
        "mask_filter_value num_heads scale unidirectional",
        multi_head::multi_head_attention,
    )
    .domain(DOMAIN)
    .note("No `past_sequence_length` or `cache_indirection`."),
    many("EmbedLayerNormalization", 7..=9, "epsilon mask_index_type", |c| {
        embed(c, c.optional(8)?, |_, _, floats| Ok(floats))
    })
    .domain(DOMAIN),
    many("QEmbedLayerNormalization", 18..=18, "epsilon", |c| {
        embed(c, None, |c, input, codes| {
            let (scale, zero) = (c.single(c.input(input + 6)?)?, c.single(c.input(input + 11)?)?);
            c.eval(dequantised(c, &codes, &scale, Some(&zero), DType::F32))
        })
    })
    .domain(DOMAIN),
    one("FusedMatMul", 2..=2, "alpha transA transB transBatchA transBatchB", fused_matmul).domain(DOMAIN),
    one("TransposeMatMul", 2..=2, "alpha transA transB", fused_matmul).domain(DOMAIN),
    one(
        "FusedGemm",
        2..=3,
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
        fused_gemm,
    )
    .domain(DOMAIN),
    one("FusedConv", 2..=4, CONVOLUTION, |c| fused_conv_of(c, c.input(0)?, c.input(1)?, c.optional(3)?))
        .domain(DOMAIN),
    one("GemmFastGelu", 2..=3, "", |c| {
        let [x, weights] = c.inputs()?;
        let product = c.matmul(x, weights)?;
        c.eval(plus(c, e(product), 2)?.gelu_tanh())
    })
    .domain(DOMAIN),
    one("BiasSoftmax", 2..=2, "axis is_inner_broadcast", bias_softmax).domain(DOMAIN),
];

/// The normalised sum of a token's embeddings, each sequence's count of tokens, and the sum itself. `decode` gives the
/// floats that some elements of an input stand for.
fn embed(
    c: &mut Call,
    positions: Option<&Value>,
    decode: fn(&mut Call, usize, Value) -> Result<Value>,
) -> Result<Vec<Value>> {
    let words = c.input(0)?;
    let ([batch, length], [_, width]) =
        (extents("the input", words)?, extents("a table of embeddings", c.input(2)?)?);
    let positions = positions.map_or_else(|| c.positions(length, 0, 1), |given| Ok(given.clone()))?;
    let mut terms = Vec::new();
    for (input, rows) in [(2, Some(words)), (3, Some(&positions)), (4, c.optional(1)?)] {
        let Some(rows) = rows else { continue };
        let table = c.input(input)?;
        let [height, _] = extents("a table of embeddings", table)?;
        c.expect_shape("a table of embeddings", table, &[height.clone(), width.clone()])?;
        c.expect_broadcast("a tensor of ids", rows, &words.shape)?;
        let rows = c.unwrapped(rows)?;
        let embedding = c.take(table, 0, &rows)?;
        terms.push(e(decode(c, input, embedding)?));
    }
    let total = c.eval(Expr::sum(terms))?;
    let wide = c.widen(&total)?;
    let parameter = |c: &mut Call, input: usize| {
        let parameter = decode(c, input, c.input(input)?.clone())?;
        c.spread(&parameter, 2, &wide).map(|parameter| e(parameter).cast(wide.dtype))
    };
    let normalised =
        c.attrs.float_or("epsilon", 1e-12).and_then(|epsilon| c.layer_norm(&wide, &[2], epsilon))?;
    let y = e(normalised) * parameter(c, 5)? + parameter(c, 6)?;
    let counts = match c.optional(7)? {
        Some(mask) => {
            c.expect_shape("the mask", mask, &words.shape)?;
            let counts = sum(c, e(mask).eq(1.0).cast(DType::I32), &[1])?;
            c.squeeze(&counts, &[1])?
        }
        None => c.full(DType::I32, Scalar::Int(0), std::slice::from_ref(batch))?,
    };
    Ok(vec![c.eval_as(total.dtype, y)?, counts, total])
}

fn fused_matmul(c: &mut Call) -> Result<Value> {
    let [a, b] =
        [(0, "transBatchA", "transA"), (1, "transBatchB", "transB")].map(|(input, batch, matrix)| {
            let x = c.input(input)?;
            let mut order: Vec<usize> = (0..x.rank()).collect();
            if c.attrs.flag(batch, false)? {
                expect_rank_from("an operand whose rows come before its batch", x, 3)?;
                order[..x.rank() - 1].rotate_left(1);
            }
            let batched = c.transpose(x, &order)?;
            transposed_if(c, matrix, &batched)
        });
    let product = c.matmul(&a?, &b?)?;
    c.eval(e(product) * c.attrs.float_or("alpha", 1.0)?)
}

fn fused_gemm(c: &mut Call) -> Result<Value> {
    let mut parameters = Vec::new();
    for name in ["alpha", "beta", "gamma"] {
        parameters.extend(c.attrs.float(&format!("activation_{name}"))?.map(|value| (name, value)));
    }
    let y = gemm(c)?;
    activate(c, y, parameters)
}

/// The node's convolution, with its bias, an addend and its activation.
pub(super) fn fused_conv_of(c: &mut Call, x: &Value, w: &Value, addend: Option<&Value>) -> Result<Value> {
    let y = convolve(c, x, w)?;
    let mut y = add_bias(c, y, 2)?;
    if let Some(addend) = addend {
        c.expect_broadcast("Z", addend, &y.shape)?;
        y = c.eval(e(y) + addend)?;
    }
    let names = if c.attrs.text("activation")? == Some("Clip") { ["min", "max"] } else { ["alpha", "beta"] };
    let values = c.attrs.floats("activation_params")?.unwrap_or_default();
    ensure!(values.len() <= names.len(), "attribute `activation_params` has more than two values");
    activate(c, y, names.into_iter().zip(values).collect())
}

/// `x` after the standard operator that the node names as its activation, with these attributes.
fn activate(c: &mut Call, x: Value, parameters: Vec<(&str, f64)>) -> Result<Value> {
    const ACTIVATIONS: &str =
        "Clip Elu HardSigmoid HardSwish LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu";
    let Some(name) = c.attrs.text("activation")?.filter(|name| !name.is_empty()) else { return Ok(x) };
    let operator = ACTIVATIONS.split(' ').find(|&known| known == name).and_then(|name| find("", name));
    let operator =
        operator.ok_or_else(|| Error::Unsupported(format!("the activation `{name}` is not supported")))?;
    let attributes =
        parameters.into_iter().map(|(name, value)| (name.into(), Attribute::Float(value as f32)));
    c.apply(operator, x, &Attributes(attributes.collect()))
}

/// The bias has whole rows. Each serves neighbouring rows of the input, or else they repeat in turn.
fn bias_softmax(c: &mut Call) -> Result<Value> {
    let [x, bias] = c.inputs()?;
    let given = c.attrs.int_or("axis", 1)?;
    let row: Dim = x.shape[axis(given, x.rank())?..].iter().product();
    if x.is_empty() {
        return Ok(x.clone());
    }
    let (own, repeats) = (c.divide(&bias.size(), &row)?, c.divide(&x.size(), &bias.size())?);
    let mut shapes = [[repeats, own.clone(), row.clone()], [Dim::ONE, own, row]];
    if c.attrs.required("is_inner_broadcast", Attributes::int)? != 0 {
        shapes.iter_mut().for_each(|shape| shape.swap(0, 1));
    }
    let bias = c.reshape(bias, &shapes[1])?;
    let bias = c.broadcast(&bias, &shapes[0])?;
    let bias = c.reshape(&bias, &x.shape)?;
    let biased = c.eval(e(x) + bias)?;
    along_axis_in(c, &biased, given, 1, |c, x, axis| c.softmax(x, &[axis]))
}
