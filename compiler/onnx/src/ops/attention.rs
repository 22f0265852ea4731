//! Attention, spelled as two products around a softmax, and rotary embeddings.
//!
//! The compiler recognises attention from that spelling, as it does in any other model.

use einfuse_core::{DType, Dim, Reduction, Scalar};
use einfuse_ir::{Error, Result, Value, ensure};

use super::{Operator, linear_attention, many, one};
use crate::attribute::Attributes;
use crate::call::{Call, expect_rank_from, extents};
use crate::emit::Item;
use crate::expr::{Expr, e};

pub(super) const OPERATORS: &[Operator] = &[
    many(
        "Attention",
        3..=7,
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale \
         softcap softmax_precision",
        attention,
    )
    .note(
        "Scores and the softmax are at least f32. A query that a mask or a window leaves no key gives zeros.",
    ),
    one("FlexAttention", 3..=3, "prob_mod scale score_mod softmax_precision", flex_attention)
        .domain("ai.onnx.preview"),
    many(
        "LinearAttention",
        3..=6,
        "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads",
        linear_attention::lower,
    )
    .note("Runs as products on chunks of up to 64 tokens. A few plans serve every length."),
    one("RotaryEmbedding", 3..=4, "interleaved num_heads rotary_embedding_dim", rotary_embedding),
];

// Labels of contractions. Query heads are split into the key head that they share, and their place in its group.
const BATCH: usize = 0;
const HEAD: usize = 1;
const GROUP: usize = 2;
const QUERY: usize = 3;
const KEY: usize = 4;
const WIDTH: usize = 5;

/// `[batch, position, heads·width]` as `[batch, head, position, width]`.
pub(super) fn split_heads(c: &mut Call, x: &Value, heads: i64) -> Result<Value> {
    extents::<3>("a tensor with its heads joined", x)?;
    let split = c.unflatten(x, 2, &heads.into())?;
    c.transpose(&split, &[0, 2, 1, 3])
}

pub(super) fn join_heads(c: &mut Call, x: &Value) -> Result<Value> {
    let moved = c.transpose(x, &[0, 2, 1, 3])?;
    c.merge(&moved, 2)
}

/// The scaled scores `[batch, head, query, key]`, in at least `f32`.
pub(super) fn scores(c: &mut Call, [q, k, v]: [&Value; 3], scale: Option<f64>) -> Result<Value> {
    let ([batch, _, _, depth], [_, heads, keys, _]) = (extents("Q", q)?, extents("K", k)?);
    let [_, _, _, width] = extents("V", v)?;
    ensure!(q.dtype.is_float(), "it needs floats, not {}", q.dtype);
    c.expect_shape("K", k, &[batch, heads, keys, depth].map(Dim::clone))?;
    c.expect_shape("V", v, &[batch, heads, keys, width].map(Dim::clone))?;
    let grouped = c.unflatten(q, 1, heads)?;
    let operands = [(&grouped, &[BATCH, HEAD, GROUP, QUERY, WIDTH][..]), (k, &[BATCH, HEAD, KEY, WIDTH])];
    let products = c.contract(operands, &[BATCH, HEAD, GROUP, QUERY, KEY])?;
    let products = c.merge(&products, 1)?;
    let wide = c.attrs.dtype("softmax_precision")? == Some(DType::F64);
    let scale = scale.map_or_else(|| e(1.0) / e(depth).sqrt(), e);
    c.eval(e(products).cast(if wide { DType::F64 } else { q.dtype.computed() }) * scale)
}

/// The values averaged by `probabilities`, as `[batch, head, query, width]`.
pub(super) fn weigh(c: &mut Call, probabilities: &Value, v: &Value) -> Result<Value> {
    let probabilities = c.cast(probabilities, v.dtype)?;
    let grouped = c.unflatten(&probabilities, 1, &v.shape[1])?;
    let operands = [(&grouped, &[BATCH, HEAD, GROUP, QUERY, KEY][..]), (v, &[BATCH, HEAD, KEY, WIDTH])];
    let output = c.contract(operands, &[BATCH, HEAD, GROUP, QUERY, WIDTH])?;
    c.merge(&output, 1)
}

pub(super) fn soft_cap(c: &mut Call, scores: &Value) -> Result<Value> {
    let cap = c.attrs.float_or("softcap", 0.0)?;
    c.eval(if cap > 0.0 { (e(scores) / cap).tanh() * cap } else { e(scores) })
}

pub(super) fn only_where(is_allowed: Expr, scores: Expr) -> Expr {
    is_allowed.select(scores, f64::NEG_INFINITY)
}

fn attention(c: &mut Call) -> Result<Vec<Value>> {
    let given = c.inputs::<3>()?;
    let joined = given[0].rank() == 3;
    let mut with_heads = |x: &Value, attribute: &str| match joined {
        true => split_heads(c, x, c.attrs.required(attribute, Attributes::int)?),
        false => Ok(x.clone()),
    };
    let q = with_heads(given[0], "q_num_heads")?;
    let (mut k, mut v) = (with_heads(given[1], "kv_num_heads")?, with_heads(given[2], "kv_num_heads")?);
    let past = match (c.optional(4)?, c.optional(5)?, c.optional(6)?) {
        (None, None, _) => Dim::ZERO,
        (Some(past_k), Some(past_v), None) => {
            (k, v) = (c.concat(&[past_k.clone(), k], 2)?, c.concat(&[past_v.clone(), v], 2)?);
            past_k.shape[2].clone()
        }
        _ => return Err(Error::Invalid("past keys and values come together, and without key counts".into())),
    };

    let scaled = scores(c, [&q, &k, &v], c.attrs.float("scale")?)?;
    let capped = soft_cap(c, &scaled)?;
    let (masked, may_empty_a_row) = mask(c, &capped, past)?;
    let probabilities = if may_empty_a_row { safe_softmax(c, &masked)? } else { c.softmax(&masked, &[3])? };
    let output = weigh(c, &probabilities, &v)?;
    let output = if joined { join_heads(c, &output)? } else { output };
    let mut results = vec![c.cast(&output, q.dtype)?, k, v];
    if c.wants(3) {
        let mode = c.attrs.int_or("qk_matmul_output_mode", 0)?;
        ensure!((0..4).contains(&mode), "attribute `qk_matmul_output_mode` must be from 0 to 3, not {mode}");
        results.push(c.cast(&[scaled, capped, masked, probabilities][mode as usize], q.dtype)?);
    }
    Ok(results)
}

/// A softmax over the keys that gives zeros for a row of −∞. Replacing such scores first keeps NaN out of gradients.
fn safe_softmax(c: &mut Call, scores: &Value) -> Result<Value> {
    let is_empty = e(c.reduce(Reduction::Max, scores, &[3])?).eq(f64::NEG_INFINITY);
    let scores = c.eval(is_empty.select(0.0, scores))?;
    let probabilities = c.softmax(&scores, &[3])?;
    c.eval(is_empty.select(0.0, probabilities))
}

/// The scores under every mask of an `Attention` node, and whether a query may be left with no key.
fn mask(c: &mut Call, scores: &Value, past: Dim) -> Result<(Value, bool)> {
    let [batch, _, queries, keys] = extents("the scores", scores)?;
    let mut masked = e(scores);
    if let Some(given) = c.optional(3)? {
        expect_rank_from("the mask", given, 1)?;
        // A mask that stops short of the keys rules out the rest.
        let mut amounts = vec![(Dim::ZERO, Dim::ZERO); given.rank()];
        let length = &given.shape[given.rank() - 1];
        if !c.equate(length, keys)? && c.is_less(length, keys) && (c.opset > 23 || !length.is_one()) {
            amounts[given.rank() - 1].1 = keys - length;
        }
        let is_logical = given.dtype == DType::Bool;
        let given =
            if is_logical || given.dtype.is_float() { given.clone() } else { c.cast(given, scores.dtype)? };
        let full = c.pad(
            &given,
            &amounts,
            if is_logical { false.into() } else { Scalar::Float(f64::NEG_INFINITY) },
        )?;
        c.expect_broadcast("the mask", &full, &scores.shape)?;
        masked = if is_logical { only_where(e(full), masked) } else { masked + e(full).cast(scores.dtype) };
    }
    let key = e(c.positions(keys, 3, 4)?);
    let mut query = e(c.positions(queries, 2, 4)?) + past;
    if let Some(counts) = c.optional(6)? {
        c.expect_shape("the key counts", counts, std::slice::from_ref(batch))?;
        let count = e(c.spread(counts, 0, scores)?).cast(DType::I64);
        masked = only_where(key.lt(&count), masked);
        query = query + (count - queries);
    }
    let window = |name: &str| {
        let size = c.attrs.int_or(name, -1)?;
        ensure!(size >= -1, "attribute `{name}` must be -1 or more, not {size}");
        Ok::<_, Error>((size >= 0).then(|| Dim::new(size)))
    };
    let (behind, ahead) = (window("left_window_size")?, window("right_window_size")?);
    let may_empty_a_row = c.optional(3)?.is_some() || c.optional(6)?.is_some() || behind.is_some();
    if let Some(ahead) = if c.attrs.flag("is_causal", false)? { Some(Dim::ZERO) } else { ahead } {
        masked = only_where((&key - &query).le(ahead), masked);
    }
    if let Some(behind) = behind {
        masked = only_where((query - key).le(behind), masked);
    }
    Ok((c.eval(masked)?, may_empty_a_row))
}

fn flex_attention(c: &mut Call) -> Result<Value> {
    let [q, k, v] = c.inputs()?;
    let scores = scores(c, [q, k, v], c.attrs.float("scale")?)?;
    let scores = modified(c, "score_mod", scores)?;
    let probabilities = c.softmax(&scores, &[3])?;
    let probabilities = modified(c, "prob_mod", probabilities)?;
    weigh(c, &probabilities, v)
}

/// `x` after the subgraph in an attribute, which works in the node's `softmax_precision`.
fn modified(c: &mut Call, attribute: &str, x: Value) -> Result<Value> {
    let Some(graph) = c.attrs.graph(attribute)? else { return Ok(x) };
    let dtype = c.attrs.dtype("softmax_precision")?.unwrap_or(x.dtype);
    let argument = c.cast(&x, dtype)?;
    let results = c.subgraph(graph, vec![Item::Tensor(argument)])?;
    ensure!(results.len() == 1, "`{attribute}` must give one result, not {}", results.len());
    let result = results[0].tensor()?;
    c.expect_shape(&format!("the result of `{attribute}`"), result, &x.shape)?;
    c.cast(result, x.dtype)
}

fn rotary_embedding(c: &mut Call) -> Result<Value> {
    let [given, cos, sin] = c.inputs()?;
    let joined = given.rank() == 3;
    let x = if joined {
        split_heads(c, given, c.attrs.required("num_heads", Attributes::int)?)?
    } else {
        given.clone()
    };
    let [_, _, _, width] = extents("the input", &x)?;
    let turned = c.attrs.int("rotary_embedding_dim")?.filter(|&turned| turned != 0);
    let pairs = c.divide(&turned.map_or_else(|| width.clone(), Dim::new), &Dim::new(2))?;
    let mut at_positions = |table: &Value| match c.optional(3)? {
        Some(positions) => c.take(table, 0, positions),
        None => Ok(table.clone()),
    };
    let angles = [at_positions(cos)?, at_positions(sin)?];
    let y = rotate(c, &x, &angles, &pairs, c.attrs.flag("interleaved", false)?)?;
    if joined { join_heads(c, &y) } else { Ok(y) }
}

/// Turns the first `pairs` pairs of each head of `x[batch, head, position, width]`, by angles whose cosines and
/// sines are `[batch, position, pair]`.
pub(super) fn rotate(
    c: &mut Call,
    x: &Value,
    angles: &[Value; 2],
    pairs: &Dim,
    interleaved: bool,
) -> Result<Value> {
    let [batch, _, positions, width] = extents("the input", x)?;
    let turned = pairs * 2;
    // Each pair lies along an axis of length 2, so the whole rotation is one formula, with no join.
    let (side, outer) = if interleaved { (4, pairs.clone()) } else { (3, Dim::new(2)) };
    let head = c.slice(x, 3, &Dim::ZERO, &turned, 1)?;
    let own = c.unflatten(&head, 3, &outer)?;
    let other = c.flip(&own, side)?;
    let mut aligned = |table: &Value| {
        let [_, _, found] = extents("the cosines and sines", table)?;
        ensure!(
            c.equate(found, pairs)?,
            "{} angles are given for {} pairs",
            c.size_of(found),
            c.size_of(pairs)
        );
        c.expect_broadcast("a table of angles", table, &[batch, positions, pairs].map(Dim::clone))?;
        let with_heads = c.unsqueeze(table, 1)?;
        c.unsqueeze(&with_heads, side)
    };
    let (cos, sin) = (aligned(&angles[0])?, e(aligned(&angles[1])?));
    let is_first = e(c.positions(&Dim::new(2), side, 5)?).eq(0.0);
    let rotated = c.eval(e(own) * cos + e(other) * is_first.select(-&sin, &sin))?;
    let rotated = c.merge(&rotated, 3)?;
    let rest = c.slice(x, 3, &turned, &(width - &turned), 1)?;
    c.concat(&[rotated, rest], 3)
}
