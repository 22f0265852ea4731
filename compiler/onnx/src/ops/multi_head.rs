//! The attention that onnxruntime's optimisers write, with its projections or without them.

use einfuse_core::{DType, Dim};
use einfuse_ir::{Error, Result, Value, ensure};

use super::attention::{join_heads, only_where, scores, split_heads, weigh};
use super::contributed::refuse_unless;
use super::qlinear::scaled_matmul;
use super::slice::cut;
use crate::attribute::Attributes;
use crate::call::{Call, extents};
use crate::expr::{Expr, e};

pub(super) fn attention(c: &mut Call) -> Result<Vec<Value>> {
    let [x, weights] = c.inputs()?;
    extents::<2>("the weights", weights)?;
    let mut projected = c.matmul(x, weights)?;
    if let Some(bias) = c.optional(2)? {
        c.expect_shape("the bias", bias, &weights.shape[1..])?;
        projected = c.eval(e(projected) + bias)?;
    }
    self_attention(c, &projected, c.optional(3)?, c.optional(5)?, c.optional(4)?)
}

pub(super) fn quantised_attention(c: &mut Call) -> Result<Vec<Value>> {
    let x = [c.input(0)?, c.input(3)?].map(Value::clone);
    let projected = scaled_matmul(c, x, c.optional(6)?, [1, 4, 7, 2])?;
    self_attention(c, &projected, c.optional(5)?, None, c.optional(8)?)
}

/// Attention on Q, K and V that lie side by side. Past keys and values are stacked in one tensor, as are present ones.
fn self_attention(
    c: &mut Call,
    projected: &Value,
    mask: Option<&Value>,
    bias: Option<&Value>,
    past: Option<&Value>,
) -> Result<Vec<Value>> {
    for name in ["do_rotary", "past_present_share_buffer"] {
        refuse_unless(name, c.attrs.int(name)?, &[0])?;
    }
    let [_, _, total] = extents("the input", projected)?;
    let widths = match c.attrs.nonempty_ints("qkv_hidden_sizes")? {
        Some(widths) => widths.into_iter().map(Dim::new).collect(),
        None => vec![c.divide(total, &Dim::new(3))?; 3],
    };
    ensure!(widths.len() == 3, "attribute `qkv_hidden_sizes` needs 3 values, not {}", widths.len());
    let (parts, heads) = (cut(c, projected, 2, &widths)?, c.attrs.required("num_heads", Attributes::int)?);
    let operands = [
        split_heads(c, &parts[0], heads)?,
        split_heads(c, &parts[1], heads)?,
        split_heads(c, &parts[2], heads)?,
    ];
    let past = match past {
        Some(past) => {
            let [pair, ..] = extents::<5>("the past", past)?;
            ensure!(c.equate(pair, &Dim::new(2))?, "the past must hold keys and values along its first axis");
            Some([c.pick(past, 0, 0)?, c.pick(past, 0, 1)?])
        }
        None => None,
    };
    let [output, k, v, _] = attend(c, operands, past, mask, bias)?;
    Ok(if c.wants(1) { vec![output, c.stack(&[k, v], 0)?] } else { vec![output] })
}

pub(super) fn multi_head_attention(c: &mut Call) -> Result<Vec<Value>> {
    if c.optional(8)?.is_some() || c.optional(9)?.is_some() {
        return Err(Error::Unsupported(
            "`past_sequence_length` and `cache_indirection` are not supported".into(),
        ));
    }
    let operands = heads_of(c)?;
    let past = match (c.optional(6)?, c.optional(7)?) {
        (None, None) => None,
        (Some(k), Some(v)) => Some([k.clone(), v.clone()]),
        _ => return Err(Error::Invalid("past keys and values come together".into())),
    };
    attend(c, operands, past, c.optional(4)?, c.optional(5)?).map(Vec::from)
}

/// Q, K and V as `[batch, head, position, width]`, with their biases.
fn heads_of(c: &mut Call) -> Result<[Value; 3]> {
    let (q, heads) = (c.input(0)?, c.attrs.required("num_heads", Attributes::int)?);
    let unpack = |c: &mut Call, packed: &Value, part: i64| {
        extents::<5>("a tensor of packed heads", packed)?;
        let picked = c.pick(packed, 3, part)?;
        c.merge(&picked, 2)
    };
    let mut operands = match (c.optional(1)?, c.optional(2)?) {
        (Some(k), Some(v)) => [q, k, v].map(Value::clone),
        (Some(packed), None) => [q.clone(), unpack(c, packed, 0)?, unpack(c, packed, 1)?],
        (None, None) => [unpack(c, q, 0)?, unpack(c, q, 1)?, unpack(c, q, 2)?],
        (None, Some(_)) => return Err(Error::Invalid("it has values, but no keys".into())),
    };
    extents::<3>("Q", &operands[0])?;
    let mut start = Dim::ZERO;
    // Keys and values that come by head were kept from an earlier run, and have their biases.
    for x in operands.iter_mut().take_while(|x| x.rank() != 4) {
        if let Some(bias) = c.optional(3)? {
            extents::<1>("the bias", bias)?;
            let [_, _, width] = extents("a tensor with its heads joined", x)?;
            let own = c.slice(bias, 0, &start, width, 1)?;
            start = &start + width;
            *x = c.eval(e(&*x) + own)?;
        }
        *x = split_heads(c, x, heads)?;
    }
    Ok(operands)
}

/// The output, the present keys and values, and the masked scores.
fn attend(
    c: &mut Call,
    [q, mut k, mut v]: [Value; 3],
    past: Option<[Value; 2]>,
    mask: Option<&Value>,
    bias: Option<&Value>,
) -> Result<[Value; 4]> {
    let mut earlier = Dim::ZERO;
    if let Some([past_k, past_v]) = past {
        earlier = extents::<4>("the past keys", &past_k)?[2].clone();
        (k, v) = (c.concat(&[past_k, k], 2)?, c.concat(&[past_v, v], 2)?);
    }
    let scaled = scores(c, [&q, &k, &v], c.attrs.float("scale")?.filter(|&scale| scale != 0.0))?;
    let mut masked = e(&scaled);
    if let Some(bias) = bias {
        c.expect_broadcast("the bias of the scores", bias, &scaled.shape)?;
        masked = masked + e(bias).cast(scaled.dtype);
    }
    let key = e(c.positions(&k.shape[2], 3, 4)?);
    if let Some(mask) = mask {
        // The penalty is finite, so a query with every key masked attends to them all.
        let penalty = c.attrs.float_or("mask_filter_value", -1e4)?;
        let penalty = c.scalar(scaled.dtype, penalty);
        masked = masked + is_kept(c, mask, &scaled, &key, &earlier)?.select(0.0, penalty);
    }
    if c.attrs.flag("unidirectional", false)? {
        let (queries, query) = (&q.shape[2], e(c.positions(&q.shape[2], 2, 4)?));
        let mut is_seen = key.le(&query + &earlier);
        // The last query sees every key, even if more keys are new than there are queries.
        if c.is_less(&(queries + earlier), &k.shape[2]) {
            is_seen = is_seen | query.eq(queries - 1);
        }
        masked = only_where(is_seen, masked);
    }
    let masked = c.eval(masked)?;
    let probabilities = c.softmax(&masked, &[3])?;
    let output = weigh(c, &probabilities, &v)?;
    Ok([join_heads(c, &output)?, k, v, c.cast(&masked, q.dtype)?])
}

/// Where a mask lets a query see a key. Its rank tells its form.
fn is_kept(c: &mut Call, mask: &Value, scores: &Value, key: &Expr, earlier: &Dim) -> Result<Expr> {
    let [batch, _, queries, keys] = extents("the scores", scores)?;
    ensure!(mask.dtype.is_integer(), "the mask must hold integers, not {}", mask.dtype);
    let flags = match &mask.shape[..] {
        [length] => {
            let limits = |c: &mut Call, first: &Dim| {
                let limits = c.slice(mask, 0, first, batch, 1)?;
                c.spread(&limits, 0, scores).map(|limits| e(limits).cast(DType::I64))
            };
            // Each sequence's end comes first. Then come their starts, or offsets that only a packed kernel needs.
            let has_starts = c.equate(length, &(batch * 2))?;
            ensure!(
                has_starts || c.equate(length, batch)? || c.equate(length, &(batch * 3 + 2))?,
                "a mask of {} positions does not fit a batch of {}",
                c.size_of(length),
                c.size_of(batch)
            );
            let is_before_end = key.lt(limits(c, &Dim::ZERO)?);
            return Ok(if has_starts { is_before_end & key.ge(limits(c, batch)?) } else { is_before_end });
        }
        [rows, columns] => c.reshape(mask, &[rows.clone(), Dim::ONE, Dim::ONE, columns.clone()])?,
        [_, _, _] => c.unsqueeze(mask, 1)?,
        [_, _, _, _] => {
            let rows = c.slice(mask, 2, earlier, queries, 1)?;
            c.slice(&rows, 3, &Dim::ZERO, keys, 1)?
        }
        _ => return Err(Error::Invalid(format!("the mask must have rank 1 to 4, not {}", mask.rank()))),
    };
    c.expect_broadcast("the mask", &flags, &scores.shape)?;
    Ok(e(flags).gt(0.0))
}
