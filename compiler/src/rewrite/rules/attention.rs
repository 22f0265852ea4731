//! The rule that finds attention: a product that sums over exactly what a softmax normalises, where the scores
//! are any pointwise function of another product.

use std::sync::Arc;

use egg::Id;
use einfuse_ir::{Attention, Fold, Op, Part, ScoreOp};
use einfuse_plan::{Affine, Axis, DType, Dim, Func};

use super::guards::{Probability, as_probability};
use super::probabilities::without_dropout;
use super::scores::{Scores, Sought};
use crate::rewrite::egraph::Operation;
use crate::rewrite::matcher::{At, Found, Matcher, Product};
use crate::rewrite::rule::{Miss, OrMiss, Outcome, Rule, either_side, is_plain_product};

pub static ATTENTION: Rule = Rule::new(
    "attention",
    "contract(softmax s, v) → attention(q, k, v, f), s = f(contract(q, k)); max s, lse s → its statistics",
    is_plain_product,
    recognise,
);

fn recognise(m: &mut Matcher, root: &Found) -> Outcome {
    let outer = m.open(root, None).or_miss()?;
    either_side(|side| {
        let (probability, dropout) = without_dropout(m, &outer.operands[side]);
        let Probability { softmax, cleared } = as_probability(m, &probability).or_miss()?;
        let near = |reason: &str| Miss::Near { subject: softmax.member.id, reason: reason.into() };
        let value = m.base(&outer.operands[1 - side]);
        let row = softmax_row(m, &softmax, &outer.summed, &value).map_err(near)?;

        let mut modifier = Scores::over(&outer.summed, Sought::Attention);
        modifier.trace(m, &softmax.arg(0), 0);
        let (_, inner) = modifier
            .product
            .take()
            .ok_or_else(|| near("its scores do not come from a product of queries and keys"))?;
        if mixes_heads(m, &inner, 1, &outer.summed) {
            return Err(near("its scores are mixed across the heads of an earlier product"));
        }
        let accumulator = m.dtype(&value).computed();
        if [&inner.operands[0]].into_iter().chain(&dropout).any(|at| m.dtype(at).computed() != accumulator) {
            return Err(near(
                "its two products are computed in types of different widths, which no kernel does",
            ));
        }
        let is_converted = softmax.member.operation.dtype.computed() != accumulator;
        let only_widens = matches!(modifier.code.last(), Some((ScoreOp::Apply(Func::Cast(_), _), _)));
        if is_converted && softmax.member.operation.dtype == DType::F64 && !only_widens {
            return Err(near(
                "its scores are worked on in f64, but its products are not, which no kernel does",
            ));
        }
        if is_converted {
            modifier.apply(Func::Cast(accumulator), &[modifier.code.len() - 1]);
        }

        let fold =
            Attention { has_values: true, score: modifier.code.len() - 1, cleared, ..Attention::default() };
        let mut draft = modifier.draft(m, fold, &[&inner.operands[0], &inner.operands[1], &value]);
        if let Some(At { class, index }) = dropout.map(|factor| m.base(&factor)) {
            draft.fold.dropout = Some(draft.add_operand(class, index));
        }
        draft.assign_roles(&m.space, [&[m.whole], &outer.summed, &inner.summed], row.clone());
        let is_per_score = |read: &Affine| draft.fold.width.iter().all(|&digit| !read.varies_along(digit));
        if !draft.fold.reads[3..].iter().all(is_per_score) {
            return Err(near("its probabilities are masked differently for each value"));
        }
        let Operation { dtype, len, .. } = &*root.member.operation;
        let kernel = m.add(Op::Attention(Arc::new(draft.fold)), &draft.args, *dtype, len.clone());
        if !is_converted {
            share_statistics(m, kernel, &softmax, &row);
        }
        Ok(At {
            class: m.add(Op::Get(Part::Output), &[kernel], *dtype, len.clone()),
            index: root.index.clone(),
        })
    })
}

/// The number of the softmax's row, provided that the product sums over exactly one row.
fn softmax_row(m: &mut Matcher, softmax: &Found, keys: &[Axis], value: &At) -> Result<Affine, &'static str> {
    const TANGLED: &str = "its rows are cut or reshaped on the way to the next product";
    let Op::Softmax(length) = softmax.op() else { return Err(TANGLED) };
    let (row, column) = m.space.divide(&softmax.index, length).ok_or(TANGLED)?;
    let normalised = m
        .space
        .as_permutation(&column, length)
        .ok_or("the next product reads only a part of each of its rows")?;
    let (keys, row) = (m.space.leaves(keys), m.space.normal(&row));
    let kept: Vec<Axis> = normalised.iter().copied().filter(|digit| !keys.contains(digit)).collect();
    if kept.is_empty() && keys.len() == normalised.len() && keys.iter().all(|&key| !row.varies_along(key)) {
        Ok(row)
    } else if kept.is_empty() {
        Err("the next product sums over more than the keys that the softmax runs over")
    } else if kept.len() < normalised.len() {
        Err("the softmax runs over more than the keys that the next product sums over")
    } else if m.varies_along(value, &kept) {
        Err("the softmax runs over the batch or heads, but the next product sums over keys")
    } else {
        let scores = product_behind(m, &softmax.arg(0), &keys);
        Err(match scores.filter(|scores| !mixes_heads(m, scores, 0, &kept)) {
            Some(_) => "the softmax runs over queries, but the next product sums over keys",
            None => "the next product sums over another axis than the softmax runs over, such as the heads",
        })
    }
}

/// The product that an element is a pointwise function of, if only its second operand varies along `keys`.
fn product_behind(m: &mut Matcher, at: &At, keys: &[Axis]) -> Option<Product> {
    let mut modifier = Scores::over(keys, Sought::Attention);
    modifier.trace(m, at, 0);
    modifier.product.map(|(_, product)| product)
}

/// Whether a product sums over the heads of an earlier product of queries and keys on this side, as talking heads do.
fn mixes_heads(m: &mut Matcher, product: &Product, side: usize, keys: &[Axis]) -> bool {
    product_behind(m, &product.operands[side], keys)
        .is_some_and(|scores| scores.operands.iter().all(|operand| m.varies_along(operand, &product.summed)))
}

/// Offers the kernel's row statistics in place of any reductions of the same scores that the model has.
fn share_statistics(m: &mut Matcher, kernel: Id, softmax: &Found, row: &Affine) -> Option<()> {
    let Operation { op: Op::Softmax(length), dtype, len } = &*softmax.member.operation else { return None };
    let (scores, count) = (softmax.member.args[0], len.div_exact(length)?);
    let order = m.space.as_permutation(row, &count)?;
    let find = |m: &Matcher, op: Op, len: &Dim, args: &[Id]| {
        let dtype = if let Op::Map(func) = op { func.result_type(*dtype) } else { *dtype };
        m.egraph.lookup(&Operation { op, dtype, len: len.clone() }, args)
    };
    let fold = |m: &Matcher, fold: Fold, of: Id| find(m, Op::Reduce(fold, length.clone()), &count, &[of]);
    let (max, total) = (fold(m, Fold::MAX, scores), fold(m, Fold::LogSumExp, scores));
    max.or(total)?;

    let mut stored = m.space.leaves(&[m.whole]);
    stored.retain(|digit| order.contains(digit));
    let [row_max, log_sum] = [Part::RowMax, Part::RowLogSum].map(|part| At {
        class: m.add(Op::Get(part), &[kernel], dtype.computed(), count.clone()),
        index: m.space.position(&stored),
    });
    let offer = |m: &mut Matcher, class: Id, statistic: &At| {
        let statistic = m.convert(statistic, *dtype);
        let laid_out = m.lay_out(&statistic, &order);
        m.egraph.union(class, laid_out, ATTENTION.name);
    };
    if let Some(total) = total {
        let sum = m.combine(Func::Add, &row_max, &log_sum);
        offer(m, total, &sum);
    }
    // The kernel's maximum is only a shift, and passes no gradient.
    let max = if m.egraph.is_for_gradients { find(m, Op::Map(Func::Detach), &count, &[max?])? } else { max? };
    let column = m.space.add(length.clone());
    let digits = [&order[..], &[column]].concat();
    let spread = m.lay_out(&At { class: max, index: row.clone() }, &digits);
    // The kernel rounds its scores otherwise than a product that stores them, so none of those need equal its maximum.
    let is_compared = |func| {
        [[scores, spread], [spread, scores]].iter().any(|args| find(m, Op::Map(func), len, args).is_some())
    };
    if ![Func::Eq, Func::Le, Func::Lt].into_iter().any(is_compared) {
        offer(m, max, &row_max);
    }

    let shifted = find(m, Op::Map(Func::Sub), len, &[scores, spread])?;
    // The shifted scores are NaN where the maximum is infinite, and m − m keeps that.
    let zero = m.combine(Func::Sub, &row_max, &row_max);
    let log_sum = m.combine(Func::Add, &log_sum, &zero);
    if let Some(class) = fold(m, Fold::LogSumExp, shifted) {
        offer(m, class, &log_sum);
    }
    let class = fold(m, Fold::SUM, find(m, Op::Map(Func::Exp), len, &[shifted])?)?;
    let sum = m.apply(Func::Exp, &[log_sum]);
    offer(m, class, &sum);
    Some(())
}
