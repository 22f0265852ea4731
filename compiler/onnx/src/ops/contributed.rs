//! onnxruntime's own operators, which its model builder writes into published language models.

use std::fmt::Display;

use einfuse_core::{Affine, Dim};
use einfuse_ir::{Error, Result, Value, ensure};

use super::activation::swish;
use super::attention::{join_heads, rotate, split_heads};
use super::conv::causal_conv;
use super::group_query::group_query_attention;
use super::norm::rms_norm;
use super::{Operator, linear_attention, many, one};
use crate::call::{Call, expect_rank_from, extents};
use crate::expr::{Expr, e};

const DOMAIN: &str = "com.microsoft";

pub(super) const OPERATORS: &[Operator] = &[
    one("Gelu", 1..=1, "", |c| c.eval(e(c.input(0)?).gelu())).domain(DOMAIN),
    one("BiasGelu", 2..=2, "", |c| c.eval(plus(c, e(c.input(0)?), 1)?.gelu())).domain(DOMAIN),
    one("FastGelu", 1..=2, "", |c| c.eval(plus(c, e(c.input(0)?), 1)?.gelu_tanh())).domain(DOMAIN),
    one("QuickGelu", 1..=1, "alpha", |c| c.eval(swish(&e(c.input(0)?), c.attrs.float_or("alpha", 1.702)?)))
        .domain(DOMAIN),
    one("SimplifiedLayerNormalization", 2..=2, "axis epsilon stash_type", rms_norm),
    many("SkipLayerNormalization", 3..=5, "epsilon", |c| skip_norm(c, true)).domain(DOMAIN),
    many("SkipSimplifiedLayerNormalization", 3..=4, "epsilon", |c| skip_norm(c, false)).domain(DOMAIN),
    one("RotaryEmbedding", 4..=4, "interleaved is_packed_batching num_heads rotary_embedding_dim scale", rotary_embedding)
        .domain(DOMAIN),
    many("CausalConvWithState", 2..=4, "activation dilation ndim", causal_conv).domain(DOMAIN),
    many("LinearAttention", 3..=6, "chunk_size kv_num_heads q_num_heads scale update_rule", linear_attention::lower)
        .domain(DOMAIN),
    many(
        "GroupQueryAttention",
        7..=17,
        "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads \
         q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax \
         softcap v_quant_type",
        group_query_attention,
    )
    .domain(DOMAIN)
    .note("With growing, fixed or sliding caches. No sinks, quantised caches or `query_seqlens`."),
];

/// Adds the input at `position`, if there is one.
pub(super) fn plus(c: &Call, sum: Expr, position: usize) -> Result<Expr> {
    Ok(c.optional(position)?.map_or(sum.clone(), |term| sum + term))
}

/// Refuses an attribute unless it is absent, or has one of the values at which it changes nothing.
pub(super) fn refuse_unless<T: PartialEq + Display>(name: &str, given: Option<T>, idle: &[T]) -> Result<()> {
    match given.filter(|value| !idle.contains(value)) {
        Some(value) => Err(Error::Unsupported(format!(
            "attribute `{name}` is {value}, and only {} is supported",
            idle[0]
        ))),
        None => Ok(()),
    }
}

fn skip_norm(c: &mut Call, centres: bool) -> Result<Vec<Value>> {
    let [x, skip, scale] = c.inputs()?;
    expect_rank_from("the input", x, 1)?;
    let sum = c.eval(plus(c, e(x) + skip, if centres { 4 } else { 3 })?)?;
    let (wide, last, epsilon) = (c.widen(&sum)?, [sum.rank() - 1], c.attrs.float_or("epsilon", 1e-12)?);
    let normalised =
        if centres { c.layer_norm(&wide, &last, epsilon) } else { c.rms_norm(&wide, &last, epsilon) };
    let mut y = e(normalised?) * e(scale).cast(wide.dtype);
    if let Some(bias) = c.optional(3)?.filter(|_| centres) {
        y = y + e(bias).cast(wide.dtype);
    }
    if c.names_output(1) || c.names_output(2) {
        return Err(Error::Unsupported("its statistics, which are for training, are not supported".into()));
    }
    // The sum is the fourth output. It also fills the two unnamed places before that.
    Ok(vec![c.eval_as(x.dtype, y)?, sum.clone(), sum.clone(), sum])
}

/// Turns `x[batch, head, position, width]` by the rows of two tables at `positions[batch, position]`.
pub(super) fn rotate_at(
    c: &mut Call,
    x: &Value,
    tables: [&Value; 2],
    positions: &Value,
    interleaved: bool,
) -> Result<Value> {
    let [_, pairs] = extents("the table of cosines", tables[0])?;
    let angles = [c.take(tables[0], 0, positions)?, c.take(tables[1], 0, positions)?];
    rotate(c, x, &angles, pairs, interleaved)
}

fn rotary_embedding(c: &mut Call) -> Result<Value> {
    refuse_unless("scale", c.attrs.float("scale")?, &[1.0])?;
    refuse_unless("is_packed_batching", c.attrs.int("is_packed_batching")?, &[0])?;
    let [given, positions, cos, sin] = c.inputs()?;
    let turned = &extents::<2>("the table of cosines", cos)?[1] * 2;
    let stated = c.attrs.int_or("rotary_embedding_dim", 0)?;
    ensure!(
        stated == 0 || c.equate(&turned, &stated.into())?,
        "the tables do not fit `rotary_embedding_dim`"
    );
    let joined = given.rank() == 3;
    let x = match c.attrs.int_or("num_heads", 0)? {
        _ if !joined => given.clone(),
        0 => {
            let heads = c.divide(&given.shape[2], &turned)?;
            let heads = c.pin(&heads)?;
            split_heads(c, given, heads)?
        }
        heads => split_heads(c, given, heads)?,
    };
    let [_, _, length, _] = extents("the input", &x)?;
    // A lone number is the position of the first token.
    let positions = match positions.rank() {
        2 => positions.clone(),
        _ => {
            let (first, steps) = (c.single(positions)?, token_steps(c, length)?);
            c.eval(steps + first)?
        }
    };
    let y = rotate_at(c, &x, [cos, sin], &positions, c.attrs.flag("interleaved", false)?)?;
    if joined { join_heads(c, &y) } else { Ok(y) }
}

/// `0..length` as a matrix of one row.
pub(super) fn token_steps(c: &mut Call, length: &Dim) -> Result<Expr> {
    c.index(&[Dim::ONE, length.clone()], &Affine::axis(1)).map(e)
}
