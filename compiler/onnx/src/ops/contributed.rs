//! onnxruntime's own operators, which its model builder writes into published language models.

use std::fmt::Display;

use einfuse_core::{Affine, DType, Dim, Scalar};
use einfuse_ir::{Error, Result, Value, ensure};

use super::activation::swish;
use super::attention::{join_heads, only_where, rotate, scores, soft_cap, split_heads, weigh};
use super::gather::lookup_along;
use super::norm::rms_norm;
use super::slice::cut;
use super::{Operator, many, one};
use crate::attribute::Attributes;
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
    many(
        "GroupQueryAttention",
        7..=17,
        "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads \
         q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax \
         softcap v_quant_type",
        group_query_attention,
    )
    .domain(DOMAIN)
    .note("With growing or fixed caches. No sinks, norms or quantised caches."),
];

/// Adds the input at `position`, if there is one.
fn plus(c: &Call, sum: Expr, position: usize) -> Result<Expr> {
    Ok(c.optional(position)?.map_or(sum.clone(), |term| sum + term))
}

fn refuse_inputs(c: &Call, positions: std::ops::Range<usize>) -> Result<()> {
    for position in positions {
        if c.optional(position)?.is_some() {
            return Err(Error::Unsupported(format!("its optional input {position} is not supported")));
        }
    }
    Ok(())
}

/// Refuses an attribute unless it is absent, or has one of the values at which it changes nothing.
fn refuse_unless<T: PartialEq + Display>(name: &str, given: Option<T>, idle: &[T]) -> Result<()> {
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
fn rotate_at(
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
fn token_steps(c: &mut Call, length: &Dim) -> Result<Expr> {
    c.index(&[Dim::ONE, length.clone()], &Affine::axis(1)).map(e)
}

/// Q, K and V as `[batch, head, position, width]`. They may all be packed into the first input.
fn heads_of(c: &mut Call) -> Result<Vec<Value>> {
    let heads = c.attrs.required("num_heads", Attributes::int)?;
    let shared = c.attrs.required("kv_num_heads", Attributes::int)?;
    if c.optional(1)?.is_some() {
        return c
            .inputs::<3>()?
            .into_iter()
            .zip([heads, shared, shared])
            .map(|(x, n)| split_heads(c, x, n))
            .collect();
    }
    let all = split_heads(c, c.input(0)?, heads.saturating_add(shared.saturating_mul(2)))?;
    cut(c, &all, 1, &[heads, shared, shared].map(Dim::new))
}

fn group_query_attention(c: &mut Call) -> Result<Vec<Value>> {
    // The norms' epsilons and the cache's bit width mean nothing without these inputs.
    refuse_inputs(c, 11..17)?;
    for (name, idle) in [
        ("causal", &[1][..]),
        ("qk_output", &[0]),
        ("sliding_window_cache", &[0]),
        ("smooth_softmax", &[0, -1]),
    ] {
        refuse_unless(name, c.attrs.int(name)?, idle)?;
    }
    for name in ["k_quant_type", "v_quant_type"] {
        refuse_unless(name, c.attrs.text(name)?, &["NONE"])?;
    }
    let mut operands = heads_of(c)?;
    let [batch, _, length, _] = extents("Q", &operands[0])?.clone();
    let total = c.input(6)?;
    let total = c.known_length(total)?;
    let last = c.input(5)?;
    let last = e(c.reshape(last, &[batch.clone(), Dim::ONE])?).cast(DType::I64);
    // A prompt starts at 0, and any padding follows it. Later tokens end at each sequence's last position.
    let steps = token_steps(c, &length)?;
    let is_prompt = c.is_at_most(&total, &length);
    let positions = c.eval(if is_prompt { steps } else { steps + (last - (&length - 1)) })?;
    if c.attrs.flag("do_rotary", false)? {
        // onnxruntime, which defines the operator, ignores stated positions in a prompt.
        let at = c.optional(9)?.filter(|_| !is_prompt).unwrap_or(&positions);
        let tables = [c.input(7)?, c.input(8)?];
        for operand in &mut operands[..2] {
            *operand = rotate_at(c, operand, tables, at, c.attrs.flag("rotary_interleaved", false)?)?;
        }
    }
    let positions = c.reshape(&positions, &[positions.shape[0].clone(), Dim::ONE, length, Dim::ONE])?;
    let k = cached(c, 3, &operands[1], &positions, &total)?;
    let v = cached(c, 4, &operands[2], &positions, &total)?;

    let scale = c.attrs.float("scale")?.filter(|&scale| scale != 0.0);
    let scaled = scores(c, [&operands[0], &k, &v], scale)?;
    let mut biased = e(soft_cap(c, &scaled)?);
    if let Some(bias) = c.optional(10)? {
        c.expect_broadcast("the bias", bias, &scaled.shape)?;
        biased = biased + e(bias).cast(scaled.dtype);
    }
    let behind = e(positions) - c.positions(&k.shape[2], 3, 4)?;
    let is_allowed = match c.attrs.int_or("local_window_size", -1)? {
        window @ 1.. => behind.ge(0.0) & behind.lt(Dim::new(window)),
        _ => behind.ge(0.0),
    };
    let masked = c.eval(only_where(is_allowed, biased))?;
    let probabilities = c.softmax(&masked, &[3])?;
    let output = weigh(c, &probabilities, &v)?;
    Ok(vec![join_heads(c, &output)?, k, v])
}

/// The cache at an input, grown to `total` if it is shorter, with new entries written at their positions.
fn cached(c: &mut Call, input: usize, new: &Value, positions: &Value, total: &Dim) -> Result<Value> {
    let Some(past) = c.optional(input)?.filter(|past| !past.is_empty()) else {
        ensure!(
            c.equate(total, &new.shape[2])?,
            "the total length counts past tokens, but there is no cache"
        );
        return Ok(new.clone());
    };
    let [_, _, held, _] = extents("a cache", past)?;
    c.expect_shape("a cache", past, &[&new.shape[..2], &[held.clone(), new.shape[3].clone()]].concat())?;
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); 4];
    if c.is_less(held, total) {
        amounts[2].1 = total - held;
    }
    let grown = c.pad(past, &amounts, Scalar::of(past.dtype, 0.0))?;
    c.scatter(&grown, new, &lookup_along(4, 2, positions), None)
}
