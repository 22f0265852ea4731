//! `LinearAttention`, a chunk of tokens at a time.
//!
//! Each token decays a state `S`, adds `k ⊗ u` to it, and reads `qᵀS`. Within a chunk all that is matrix products,
//! which are done for every chunk at once. Only the state passes from chunk to chunk, in a [`DeltaRule`].
//!
//! Tensors are `[batch, head, group, chunk, token, width]`. Only queries have more than one head in a group.

use einfuse_core::{DType, DeltaRule, Dim, Reduction, Routine, Scalar, Tensor};
use einfuse_ir::{Result, Value, ensure};

use super::reduce::sum;
use crate::attribute::Attributes;
use crate::call::{Call, extents};
use crate::expr::{Expr, e};

const CHUNK: usize = 3;
const TOKEN: usize = 4;
const WIDTH: usize = 5;

const LONGEST_CHUNK: i64 = 64;
/// With a decay for each element of a key, a chunk's scores are no matrix product, and cost far more.
const LONGEST_CHUNK_BY_ELEMENT: i64 = 16;
/// Where the number of tokens is open, so few get a chunk that wastes less, and a plan of their own.
const SHORT_CHUNK: i64 = 8;
/// A log-decay that leaves nothing of a state. Unlike −∞, sums of it can be subtracted.
const TOTAL_DECAY: f64 = -1e3;

pub(super) fn lower(c: &mut Call) -> Result<Vec<Value>> {
    let [query, _, value] = c.inputs()?;
    let [batch, tokens, _] = extents("the query", query)?;
    let (chunks, chunk) = chunking(c, tokens)?;
    let Operands { q, k, v, decay, beta } = Operands::read(c, &chunks, chunk)?;
    let (heads, depth, width) = (&v.shape[1], &k.shape[WIDTH], &v.shape[WIDTH]);

    let decay = Decay::new(c, decay)?;
    let state_shape = [batch, heads, depth, width].map(Dim::clone);
    let (mut state, kept) = match c.optional(3)? {
        Some(past) => (c.cast(past, DType::F32)?, past.dtype),
        None => (c.full(DType::F32, Scalar::Float(0.0), &state_shape)?, query.dtype),
    };
    c.expect_shape("the past state", &state, &state_shape)?;
    state = c.reshape(&state, &[batch, heads, &Dim::ONE, &Dim::ONE, depth, width].map(Dim::clone))?;

    // What a chunk writes is `fresh − recall·S`, for the state at its start.
    let (fresh, recall) = match beta {
        None => (v.clone(), None),
        Some(beta) => {
            let overlaps = decay.products(c, &k, &k)?;
            let overlaps = c.eval(overlaps * &beta)?;
            let solver = inverse_of_unit_triangle(c, &overlaps, chunk)?;
            let (values, keys) = (c.eval(e(&v) * &beta)?, c.eval(e(&k) * &beta * &decay.from_start)?);
            (c.matmul(&solver, &values)?, Some(c.matmul(&solver, &keys)?))
        }
    };
    let lasting = c.eval(e(&k) * &decay.to_end)?;
    let written_over = |c: &mut Call, starts: &Value| match &recall {
        Some(recall) => c.matmul(recall, starts).and_then(|recalled| c.eval(e(&fresh) - recalled)),
        None => Ok(fresh.clone()),
    };
    let whole = decay.whole.clone().map_or(e(1.0).cast(DType::F32), e);
    // One chunk, as in decoding, is ordinary work, which fuses and stores no second state.
    let (starts, written, ends) = if chunks.is_one() {
        let (written, keys) = (written_over(c, &state)?, transposed(c, &lasting)?);
        let end = e(&state) * whole + c.matmul(&keys, &written)?;
        (state, written, c.eval(end)?)
    } else {
        let states = carry(c, &state, whole, &lasting, &fresh, recall.as_ref())?;
        let starts = c.slice(&states, CHUNK, &Dim::ZERO, &chunks, 1)?;
        let written = written_over(c, &starts)?;
        (starts, written, c.slice(&states, CHUNK, &Dim::ONE, &chunks, 1)?)
    };

    let (decayed, scores) = (c.eval(e(&q) * &decay.from_start)?, decay.products(c, &q, &k)?);
    let scores = c.eval(scores)?;
    let output = e(c.matmul(&decayed, &starts)?) + c.matmul(&scores, &written)?;
    let scale = c.attrs.float("scale")?.filter(|&scale| scale != 0.0);
    let output = c.eval_as(query.dtype, output * scale.map_or_else(|| e(1.0) / e(depth).sqrt(), e))?;
    let output = c.transpose(&output, &[0, CHUNK, TOKEN, 1, 2, WIDTH])?;
    let output = c.reshape(&output, &[batch.clone(), &chunks * chunk, &value.shape[2] * &q.shape[2]])?;
    let present = c.pick(&ends, CHUNK, &chunks - 1)?;
    let present = c.reshape(&present, &state_shape)?;
    let mut results = vec![c.slice(&output, 1, &Dim::ZERO, tokens, 1)?, c.cast(&present, kept)?];
    if c.wants(2) {
        let all = c.squeeze(&ends, &[2])?;
        let all = c.transpose(&all, &[0, 2, 1, 3, 4])?;
        let all = c.slice(&all, 1, &Dim::ZERO, tokens, 1)?;
        results.push(c.cast(&all, kept)?);
    }
    Ok(results)
}

/// The number of chunks, and the tokens in each.
fn chunking(c: &mut Call, tokens: &Dim) -> Result<(Dim, i64)> {
    let (key, decay) = (c.input(1)?, c.optional(4)?);
    let longest = match decay {
        // To give the state after each token, each is a chunk.
        _ if c.wants(2) => 1,
        Some(decay) if decay.size().generous() >= key.size().generous() => LONGEST_CHUNK_BY_ELEMENT,
        _ => LONGEST_CHUNK,
    };
    // Decoding gets a plan of its own, in which nothing is padded.
    let fixed = if c.is_at_most(tokens, &Dim::ONE) { Some(c.pin(tokens)?) } else { tokens.as_const() };
    let only = match fixed {
        Some(length) => (length <= longest).then_some(length.max(1)),
        None => (SHORT_CHUNK <= longest && c.is_at_most(tokens, &SHORT_CHUNK.into())).then_some(SHORT_CHUNK),
    };
    match only {
        Some(chunk) => Ok((Dim::ONE, chunk)),
        None => Ok((c.div_ceil(tokens, longest)?, longest)),
    }
}

/// The state before each chunk, and after the last.
fn carry(
    c: &mut Call,
    first: &Value,
    decays: Expr,
    keys: &Value,
    fresh: &Value,
    recall: Option<&Value>,
) -> Result<Value> {
    let (chunks, tokens, recalls) = (keys.shape[CHUNK].clone(), keys.shape[TOKEN].clone(), recall.is_some());
    let (depth, width) = (c.pin(&keys.shape[WIDTH])?.into(), c.pin(&fresh.shape[WIDTH])?.into());
    let mut shape = first.shape.clone();
    shape[CHUNK] = chunks.clone();
    let decays = c.eval(decays)?;
    let decays = c.broadcast(&decays, &[&shape[..WIDTH], &[Dim::ONE]].concat())?;
    let recall = recall.map(|recall| c.eval(-e(recall))).transpose()?;
    let operands = Vec::from_iter([first, &decays, keys, fresh].into_iter().chain(&recall));
    let rule = DeltaRule { heads: shape[..CHUNK].iter().product(), chunks, tokens, depth, width, recalls };
    shape[CHUNK] = &rule.chunks + 1;
    Ok(c.routine(Routine::DeltaRule(rule), &operands, shape))
}

/// The inputs in `f32`, by the heads of the state. The last chunk is filled with tokens that change nothing.
struct Operands {
    q: Value,
    k: Value,
    v: Value,
    decay: Option<Value>,
    beta: Option<Value>,
}

impl Operands {
    fn read(c: &mut Call, chunks: &Dim, chunk: i64) -> Result<Self> {
        let rules = [
            ("gated_delta", (true, true)),
            ("linear", (false, false)),
            ("gated", (true, false)),
            ("delta", (false, true)),
        ];
        let (decay, beta) = (c.optional(4)?, c.optional(5)?);
        ensure!(
            c.attrs.choice("update_rule", &rules)? == (decay.is_some(), beta.is_some()),
            "gated rules alone take a decay, delta rules alone take a beta, and each needs its own"
        );
        let queries = Dim::new(c.attrs.required("q_num_heads", Attributes::int)?);
        let stated = c.attrs.required("kv_num_heads", Attributes::int)?;
        let heads = Dim::new(c.attrs.int("v_num_heads")?.filter(|&heads| heads != 0).unwrap_or(stated));
        // onnxruntime's form states only the values' heads, and the keys may have fewer.
        let [query, key, value] = c.inputs()?;
        let depth = c.divide(&query.shape[2], &queries)?;
        let keys = c.divide(&extents::<3>("the key", key)?[2], &depth)?;
        let (group, copies) = (c.divide(&queries, &keys)?, c.divide(&heads, &keys)?);
        ensure!(c.size_of(&heads) > 0, "the number of value heads must be positive");
        ensure!(
            group.is_one() || copies.is_one(),
            "queries and values cannot both have more heads than keys"
        );

        let chunked = |c: &mut Call, x: &Value, heads: &Dim, group: &Dim| {
            let [_, tokens, packed] = extents("each input but the state", x)?;
            c.expect_shape("each input but the state", x, &[&query.shape[..2], &x.shape[2..]].concat())?;
            let width = c.divide(packed, &(heads * group))?;
            let mut amounts = vec![(Dim::ZERO, Dim::ZERO); 3];
            amounts[1].1 = chunks * chunk - tokens;
            let wide = c.cast(x, DType::F32)?;
            let whole = c.pad(&wide, &amounts, Scalar::Float(0.0))?;
            let shape =
                [x.shape[0].clone(), chunks.clone(), chunk.into(), heads.clone(), group.clone(), width];
            let split = c.reshape(&whole, &shape)?;
            c.transpose(&split, &[0, 3, 4, 1, 2, WIDTH])
        };
        let (q, k) = (chunked(c, query, &keys, &group)?, chunked(c, key, &keys, &Dim::ONE)?);
        let (q, k) = (c.repeat(&q, 1, &copies)?, c.repeat(&k, 1, &copies)?);
        let decay = decay.map(|decay| chunked(c, decay, &heads, &Dim::ONE)).transpose()?;
        let beta =
            beta.map(|beta| chunked(c, beta, &extents::<3>("beta", beta)?[2], &Dim::ONE)).transpose()?;
        for (what, gate) in [("the decay", &decay), ("beta", &beta)] {
            gate.iter().try_for_each(|gate| c.expect_broadcast(what, gate, &k.shape))?;
        }
        Ok(Self { q, k, v: chunked(c, value, &heads, &Dim::ONE)?, decay, beta })
    }
}

/// What is left of the state's rows over stretches of a chunk. No factor is the inverse of a decay, which could overflow.
struct Decay {
    /// The running sums of the log-decay. They are `f64`, so that their differences are exact enough.
    sums: Option<Value>,
    from_start: Expr,
    to_end: Expr,
    /// Over the whole chunk, as a column.
    whole: Option<Value>,
}

impl Decay {
    fn new(c: &mut Call, logs: Option<Value>) -> Result<Self> {
        let Some(logs) = logs else {
            return Ok(Self { sums: None, from_start: e(1.0), to_end: e(1.0), whole: None });
        };
        let logs = c.eval_as(DType::F64, e(logs).max(TOTAL_DECAY))?;
        let sums = if logs.shape[TOKEN].is_one() { logs } else { c.scan(Reduction::Sum, &logs, TOKEN)? };
        let last = c.slice(&sums, TOKEN, &(&sums.shape[TOKEN] - 1), &Dim::ONE, 1)?;
        let column = transposed(c, &last)?;
        Ok(Self {
            from_start: factor(e(&sums)),
            to_end: factor(e(last) - &sums),
            whole: Some(c.eval(factor(e(column)))?),
            sums: Some(sums),
        })
    }

    /// Each row of `x` times each key of its chunk, decayed since that key's token. Later keys give 0.
    fn products(&self, c: &mut Call, x: &Value, k: &Value) -> Result<Expr> {
        let (row, column) = (c.positions(&k.shape[TOKEN], 0, 2)?, c.positions(&k.shape[TOKEN], 1, 2)?);
        let is_seen = e(column).le(row);
        let products = match &self.sums {
            Some(sums) if !sums.shape[WIDTH].is_one() => {
                let is_seen = c.eval(is_seen.clone())?;
                let gap = e(c.unsqueeze(sums, TOKEN + 1)?) - c.unsqueeze(sums, TOKEN)?;
                let gap = e(c.unsqueeze(&is_seen, 2)?).select(gap, 0.0);
                let terms = e(c.unsqueeze(x, TOKEN + 1)?) * c.unsqueeze(k, TOKEN)? * factor(gap);
                let products = sum(c, terms, &[WIDTH + 1])?;
                e(c.squeeze(&products, &[WIDTH + 1])?)
            }
            sums => {
                let keys = transposed(c, k)?;
                let products = e(c.matmul(x, &keys)?);
                match sums {
                    Some(sums) => products * factor(is_seen.select(e(sums) - transposed(c, sums)?, 0.0)),
                    None => products,
                }
            }
        };
        Ok(is_seen.select(products, 0.0))
    }
}

fn factor(log: Expr) -> Expr {
    log.cast(DType::F32).exp()
}

fn transposed(c: &mut Call, x: &Value) -> Result<Value> {
    c.transpose(x, &[0, 1, 2, CHUNK, WIDTH, TOKEN])
}

/// The inverse of the identity plus what lies below the diagonal of `a`. Each round joins pairs of inverted diagonal
/// blocks, which is stable where a power series is not.
fn inverse_of_unit_triangle(c: &mut Call, a: &Value, side: i64) -> Result<Value> {
    let (row, column) = (e(c.positions(&side.into(), 0, 2)?), e(c.positions(&side.into(), 1, 2)?));
    // The round in which each element joins is a table. Shifts of its coordinates would cut the loops into axes of 2.
    let level_of = |row: i64, column: i64| if column < row { (row ^ column).ilog2() as f32 } else { -1.0 };
    let levels =
        c.constant(&Tensor::vector((0..side * side).map(|n| level_of(n / side, n % side)).collect()));
    let levels = e(c.reshape(&levels, &[side.into(), side.into()])?);
    let joining = |level: u32| levels.eq(f64::from(level)).select(a, 0.0);
    let mut inverse = c.eval(row.eq(&column).cast(DType::F32) - joining(0))?;
    for level in (1..).take_while(|level| 1 << level < side) {
        let corner = c.eval(joining(level))?;
        let left = c.matmul(&inverse, &corner)?;
        let correction = c.matmul(&left, &inverse)?;
        inverse = c.eval(e(inverse) - correction)?;
    }
    Ok(inverse)
}
