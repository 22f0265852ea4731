//! onnxruntime's `GroupQueryAttention`, which also norms and rotates its heads, and keeps their cache.

use einfuse_core::{DType, Dim, Scalar};
use einfuse_ir::{Error, Result, Value, ensure};

use super::attention::{join_heads, only_where, scores, soft_cap, split_heads, weigh};
use super::contributed::{refuse_unless, rotate_at, token_steps};
use super::gather::lookup_along;
use super::slice::cut;
use crate::attribute::Attributes;
use crate::call::{Call, extents};
use crate::expr::{Expr, e};

/// The inputs that hold past keys and past values.
const PAST: [usize; 2] = [3, 4];

pub(super) fn group_query_attention(c: &mut Call) -> Result<Vec<Value>> {
    refuse_variants(c)?;
    let mut operands = heads_of(c)?;
    norm_heads(c, &mut operands)?;
    let [batch, _, length, _] = extents("Q", &operands[0])?.clone();
    let total = c.input(6)?;
    let total = c.known_length(total)?;
    let last = c.input(5)?;
    let last = c.reshape(last, &[batch.clone(), Dim::ONE])?;
    let last = c.cast(&last, DType::I64)?;
    // A prompt starts at 0, and any padding follows it. Later tokens end at each sequence's last position.
    let steps = token_steps(c, &length)?;
    let is_prompt = c.is_at_most(&total, &length);
    let positions = c.eval(if is_prompt { steps } else { steps + (e(&last) - (&length - 1)) })?;
    if c.attrs.flag("do_rotary", false)? {
        // onnxruntime, which defines the operator, ignores stated positions in a prompt.
        let at = c.optional(9)?.filter(|_| !is_prompt).unwrap_or(&positions);
        let tables = [c.input(7)?, c.input(8)?];
        for operand in &mut operands[..2] {
            *operand = rotate_at(c, operand, tables, at, c.attrs.flag("rotary_interleaved", false)?)?;
        }
    }
    let positions = c.reshape(&positions, &[positions.shape[0].clone(), Dim::ONE, length, Dim::ONE])?;
    let window = c.attrs.int("local_window_size")?.filter(|&size| size > 0).map(Dim::new);
    let Caches { present, attended: [k, v], key_positions } =
        match Sliding::new(c, window.as_ref(), &positions, &last, &total)? {
            Some(sliding) => sliding.caches(c, [&operands[1], &operands[2]])?,
            None => {
                let k = cached(c, PAST[0], &operands[1], &positions, &total)?;
                let v = cached(c, PAST[1], &operands[2], &positions, &total)?;
                let key_positions = e(c.positions(&k.shape[2], 3, 4)?);
                Caches { present: [k.clone(), v.clone()], attended: [k, v], key_positions }
            }
        };

    let scale = c.attrs.float("scale")?.filter(|&scale| scale != 0.0);
    let scaled = scores(c, [&operands[0], &k, &v], scale)?;
    let mut biased = e(soft_cap(c, &scaled)?);
    if let Some(bias) = c.optional(10)? {
        c.expect_broadcast("the bias", bias, &scaled.shape)?;
        biased = biased + e(bias).cast(scaled.dtype);
    }
    let behind = e(positions) - key_positions;
    let is_allowed = window.map_or(behind.ge(0.0), |window| behind.ge(0.0) & behind.lt(window));
    let masked = c.eval(only_where(is_allowed, biased))?;
    let probabilities = c.softmax(&masked, &[3])?;
    let output = weigh(c, &probabilities, &v)?;
    Ok([join_heads(c, &output)?].into_iter().chain(present).collect())
}

fn refuse_variants(c: &Call) -> Result<()> {
    // The cache's bit width means nothing without its scales.
    for (position, name) in [(11, "head_sink"), (12, "k_scale"), (13, "v_scale"), (16, "query_seqlens")] {
        if c.optional(position)?.is_some() {
            return Err(Error::Unsupported(format!("its optional input `{name}` is not supported")));
        }
    }
    for (name, idle) in [("causal", &[1][..]), ("qk_output", &[0]), ("smooth_softmax", &[0, -1])] {
        refuse_unless(name, c.attrs.int(name)?, idle)?;
    }
    for name in ["k_quant_type", "v_quant_type"] {
        refuse_unless(name, c.attrs.text(name)?, &["NONE"])?;
    }
    Ok(())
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

/// An RMS norm of each head of Q and of K, if they have gains.
fn norm_heads(c: &mut Call, operands: &mut [Value]) -> Result<()> {
    let shared = c.attrs.float_or("qk_norm_epsilon", 1e-6)?;
    for (x, (input, epsilon)) in operands.iter_mut().zip([(14, "q_norm_epsilon"), (15, "k_norm_epsilon")]) {
        let Some(gain) = c.optional(input)? else { continue };
        c.expect_shape("the gain of a head", gain, &x.shape[3..])?;
        let (wide, epsilon) = (c.widen(x)?, c.attrs.float(epsilon)?.unwrap_or(shared));
        let normalised = e(c.rms_norm(&wide, &[3], epsilon)?);
        *x = c.eval_as(x.dtype, normalised * e(gain).cast(wide.dtype))?;
    }
    Ok(())
}

/// Keys and values, with the new ones among them.
struct Caches {
    present: [Value; 2],
    /// What the queries read.
    attended: [Value; 2],
    /// Where in its sequence each of those is, along the scores' last axis.
    key_positions: Expr,
}

/// The cache at an input, unless it is absent or empty.
fn past<'a>(c: &mut Call<'a, '_>, input: usize, new: &Value) -> Result<Option<&'a Value>> {
    let Some(past) = c.optional(input)?.filter(|past| !past.is_empty()) else { return Ok(None) };
    let [_, _, held, _] = extents("a cache", past)?;
    c.expect_shape("a cache", past, &[&new.shape[..2], &[held.clone(), new.shape[3].clone()]].concat())?;
    Ok(Some(past))
}

/// The cache at an input, grown to `total` if it is shorter, with new entries written at their positions.
fn cached(c: &mut Call, input: usize, new: &Value, positions: &Value, total: &Dim) -> Result<Value> {
    let Some(past) = past(c, input, new)? else {
        ensure!(
            c.equate(total, &new.shape[2])?,
            "the total length counts past tokens, but there is no cache"
        );
        return Ok(new.clone());
    };
    let (held, mut amounts) = (&past.shape[2], vec![(Dim::ZERO, Dim::ZERO); 4]);
    if c.is_less(held, total) {
        amounts[2].1 = total - held;
    }
    let grown = c.pad(past, &amounts, Scalar::of(past.dtype, 0.0))?;
    c.scatter(&grown, new, &lookup_along(4, 2, positions), None)
}

/// A cache that its sequence has outgrown. It holds the latest tokens, in order from its first row.
struct Sliding {
    capacity: Dim,
    /// How many tokens leave it at a time.
    stride: Dim,
    /// The length of each sequence, without and with the new tokens.
    before: Expr,
    after: Expr,
    is_prompt: bool,
}

impl Sliding {
    /// `None` while the cache is like any other. One that is shorter than the window first grows to that length, so it
    /// may start empty.
    fn new(
        c: &mut Call,
        window: Option<&Dim>,
        positions: &Value,
        last: &Value,
        total: &Dim,
    ) -> Result<Option<Self>> {
        if !c.attrs.flag("sliding_window_cache", false)? {
            return Ok(None);
        }
        let Some(window) = window else {
            return Err(Error::Invalid("a sliding cache needs a `local_window_size`".into()));
        };
        let held = match c.optional(PAST[0])? {
            Some(past) => extents::<4>("a cache", past)?[2].clone(),
            None => Dim::ZERO,
        };
        let is_short = c.is_less(&held, window);
        let capacity = if is_short { window } else { &held }.clone();
        if c.is_at_most(total, &capacity) {
            return Ok(None);
        }
        if c.optional(10)?.is_some() {
            return Err(Error::Unsupported("a bias is not supported once a cache slides".into()));
        }
        let earlier = total - &positions.shape[2];
        ensure!(
            !is_short || c.is_at_most(&earlier, &held),
            "the cache has room for {} tokens, which is less than the window",
            c.size_of(&held)
        );
        let before = e(c.slice(positions, 2, &Dim::ZERO, &Dim::ONE, 1)?);
        let after = e(c.reshape(last, &[last.shape[0].clone(), Dim::ONE, Dim::ONE, Dim::ONE])?) + 1.0;
        let (stride, is_prompt) = (&capacity - window + 1, c.is_at_most(&earlier, &Dim::ZERO));
        Ok(Some(Self { capacity, stride, before, after, is_prompt }))
    }

    /// How many tokens have left the cache of a sequence of this length.
    fn evicted(&self, length: &Expr) -> Expr {
        let excess = (length - self.capacity.clone()).max(0.0);
        (excess + (&self.stride - 1)) / self.stride.clone() * self.stride.clone()
    }

    fn caches(&self, c: &mut Call, new: [&Value; 2]) -> Result<Caches> {
        let past = [past(c, PAST[0], new[0])?, past(c, PAST[1], new[1])?];
        let past = past.map(|past| past.filter(|_| !self.is_prompt));
        let present = [self.advanced(c, past[0], new[0])?, self.advanced(c, past[1], new[1])?];
        // A lone token's window is all that is left. The first of several may need tokens that the last one evicts.
        if new[0].shape[2].is_one() {
            let key_positions = self.evicted(&self.after) + c.positions(&self.capacity, 3, 4)?;
            return Ok(Caches { attended: present.clone(), present, key_positions });
        }
        let mut joined =
            |n: usize| c.concat(&Vec::from_iter(past[n].into_iter().chain([new[n]]).cloned()), 2);
        let attended = [joined(0)?, joined(1)?];
        let (keys, held) = (&attended[0].shape[2], past[0].map_or(Dim::ZERO, |past| past.shape[2].clone()));
        let row = e(c.positions(keys, 3, 4)?);
        // A row that is not in use gets a position beyond every query's.
        let old = self.evicted(&self.before) + &row;
        let old = old.lt(&self.before).select(&old, &self.after);
        let key_positions = row.lt(held.clone()).select(old, &self.before + (&row - held));
        Ok(Caches { present, attended, key_positions })
    }

    /// The cache after the step. The rows that it does not use repeat a new token.
    fn advanced(&self, c: &mut Call, past: Option<&Value>, new: &Value) -> Result<Value> {
        let tokens = self.evicted(&self.after) + c.positions(&self.capacity, 2, 4)?;
        let shape = [&new.shape[..2], &[self.capacity.clone(), new.shape[3].clone()]].concat();
        let mut rows_of = |table: &Value, first: Expr| {
            let rows = c.eval((&tokens - first).clamp(0.0, &table.shape[2] - 1))?;
            c.gather(table, &shape, &lookup_along(4, 2, &rows))
        };
        let fresh = rows_of(new, self.before.clone())?;
        let Some(past) = past else { return Ok(fresh) };
        let kept = rows_of(past, self.evicted(&self.before))?;
        c.eval(tokens.lt(&self.before).select(kept, fresh))
    }
}
