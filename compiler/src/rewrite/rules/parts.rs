//! Splits a softmax over concatenated scores, such as a prefix's and the sequence's, or those and a sink.
//!
//! Each part is an attention by itself. Their results are averaged, each weighted by its sum of exponentials.

use einfuse_ir::limits::Limit;
use einfuse_ir::{Fold, Op};
use einfuse_plan::{Affine, Axis, ClearedRows, Dim, Form, Func};

use super::guards::as_probability;
use super::stacks::{widths, within_piece};
use crate::rewrite::matcher::{At, Found, Matcher, Product};
use crate::rewrite::rule::{Miss, OrMiss, Outcome, Rule, either_side, is_plain_product};

/// Each part is a launch, so more would cost more than they save.
const PARTS: Limit = Limit::new(4, "concatenated parts of the scores", "concatenate the keys instead");

/// One part of a row of scores.
struct Part {
    max: At,
    /// ln Σ exp(score − max).
    log_sum: At,
    /// The product of its own softmax with its values, if the product reads it.
    sum: Option<At>,
}

pub static SOFTMAX_BY_PARTS: Rule = Rule::new(
    "softmax-by-parts",
    "contract(softmax concat(s₁, …, sₙ), v) → Σₖ exp(lse sₖ − lse s)·contract(softmax sₖ, vₖ)",
    is_plain_product,
    softmax_by_parts,
);

fn softmax_by_parts(m: &mut Matcher, root: &Found) -> Outcome {
    let product = m.open(root, None).or_miss()?;
    either_side(|side| {
        let probability = as_probability(m, &product.operands[side])
            .filter(|p| p.cleared == ClearedRows::None)
            .or_miss()?;
        let softmax = probability.softmax;
        let Op::Softmax(length) = softmax.op() else { return None.or_miss() };
        let lengths = part_lengths(m, &softmax, length).or_miss()?;
        let (row, column) = m.space.divide(&softmax.index, length).or_miss()?;
        let [key] = m.space.leaves(&product.summed)[..] else { return None.or_miss() };
        let first = column.offset.clone();
        (m.space.equal(&column, &Affine::new(&first, [(key, Dim::ONE)])) && !row.varies_along(key))
            .or_miss()?;

        let (mut parts, mut start, mut read) = (Vec::new(), Dim::ZERO, Dim::ZERO);
        for own_length in lengths {
            let own_key = m.space.add(own_length.clone());
            let position = Affine::new(&start, [(own_key, Dim::ONE)]);
            let scores = m.uncast(&At { class: softmax.member.args[0], index: &row * length + &position });
            let scores = within_piece(m, &scores).or_miss()?;
            PARTS.check(parts.len() + 1).map_err(|_| Miss::at_limit(softmax.member.id, PARTS))?;
            let scores = m.convert(&scores, softmax.member.operation.dtype);

            let is_read = start == &first + &read && read != *m.space.extent(key);
            let value = is_read.then(|| {
                let At { class, index } = &product.operands[1 - side];
                let moved = Affine::new(&read, [(own_key, Dim::ONE)]);
                let index = m
                    .space
                    .normal(index)
                    .substitute(|d| if d == key { moved.clone() } else { Affine::axis(d) });
                At { class: *class, index }
            });
            // Reading past the keys that the product has would index past its values.
            if is_read {
                read = &read + &own_length;
                m.space.facts().proves_non_negative(&(m.space.extent(key) - &read)).or_miss()?;
            }
            parts.push(part(m, &scores, &row, own_key, value));
            start = start + own_length;
        }
        (read == *m.space.extent(key) && m.space.leaves(&[key]) == [key]).or_miss()?;
        merge(m, &parts).or_miss()
    })
}

/// How the scores of a row are divided among the pieces of a concatenation.
fn part_lengths(m: &mut Matcher, softmax: &Found, length: &Dim) -> Option<Vec<Dim>> {
    let scores = m.uncast(&softmax.arg(0));
    let concat = m.forms(&scores).into_iter().rfind(|form| matches!(form.op(), Op::Concat(_)))?;
    let is_stated = m.egraph.history(concat.member.id).parent.is_none();
    let widths = widths(m, &concat).filter(|_| is_stated)?;
    let inner = widths.iter().sum::<Dim>().div_exact(length)?;
    widths.iter().map(|width| width.div_exact(&inner)).collect()
}

/// The statistics are spelled as the rule `attention` looks for them, so that its kernel can supply them. The maximum is
/// only a shift, so the whole gradient goes through the log-sum.
fn part(m: &mut Matcher, scores: &At, row: &Affine, key: Axis, value: Option<At>) -> Part {
    let (rows, dtype, length) = (m.space.by_stride(row), m.dtype(scores), m.space.extent(key).clone());
    if length.is_one() {
        let max = as_shift(m, scores.clone());
        let log_sum = if max == *scores { m.number(dtype, 0.0) } else { m.combine(Func::Sub, scores, &max) };
        return Part { max, log_sum, sum: value };
    }
    let digits = [&rows[..], &[key]].concat();
    let (count, len, all) = (m.space.size(&rows), m.space.size(&digits), m.lay_out(scores, &digits));
    let fold = |m: &mut Matcher, fold, of| At {
        class: m.add(Op::Reduce(fold, length.clone()), &[of], dtype, count.clone()),
        index: m.space.position(&rows),
    };
    let greatest = fold(m, Fold::MAX, all);
    let max = as_shift(m, greatest.clone());
    let spread = m.lay_out(&max, &digits);
    let shifted = m.add(Op::Map(Func::Sub), &[all, spread], dtype, len.clone());
    let log_sum = fold(m, Fold::LogSumExp, shifted);
    let sum = value.map(|value| {
        let class = m.add(Op::Softmax(length), &[all], dtype, len);
        let mut probability = At { class, index: m.space.position(&digits) };
        // The NaN of a part that is hidden throughout would reach the gradients.
        if m.egraph.is_for_gradients {
            let [zero, hidden] = [0.0, f64::NEG_INFINITY].map(|number| m.number(dtype, number));
            let is_hidden = m.combine(Func::Eq, &greatest, &hidden);
            probability = m.apply(Func::Select, &[is_hidden, zero, probability]);
        }
        let probability = m.convert(&probability, m.dtype(&value));
        let value = within_piece(m, &value).unwrap_or(value);
        m.contract(&[m.whole], &Product { summed: vec![key], operands: [probability, value] }, Form::Plain)
    });
    Part { max, log_sum, sum }
}

fn as_shift(m: &mut Matcher, max: At) -> At {
    if m.egraph.is_for_gradients { m.apply(Func::Detach, &[max]) } else { max }
}

/// A part that is −∞ throughout has NaN for its statistics and its sum, but no weight.
fn merge(m: &mut Matcher, parts: &[Part]) -> Option<At> {
    let dtype = m.dtype(&parts[0].max);
    let [zero, hidden] = [0.0, f64::NEG_INFINITY].map(|number| m.number(dtype.computed(), number));
    let maxima: Vec<At> = parts.iter().map(|part| m.convert(&part.max, dtype.computed())).collect();
    let top = maxima.iter().cloned().reduce(|a, b| m.combine(Func::Max, &a, &b))?;
    let (mut weights, mut terms) = (Vec::new(), Vec::new());
    for (Part { log_sum, sum, .. }, max) in parts.iter().zip(maxima) {
        let (gap, is_hidden) = (m.combine(Func::Sub, &max, &top), m.combine(Func::Eq, &max, &hidden));
        let exponent = m.combine(Func::Add, &gap, log_sum);
        let exponent = m.apply(Func::Select, &[is_hidden.clone(), hidden.clone(), exponent]);
        let weight = m.apply(Func::Exp, &[exponent]);
        let term = sum.as_ref().map(|sum| m.combine(Func::Mul, &weight, sum));
        terms.extend(term.map(|term| m.apply(Func::Select, &[is_hidden, zero.clone(), term])));
        weights.push(weight);
    }
    let [numerator, total] =
        [terms, weights].map(|all| all.into_iter().reduce(|a, b| m.combine(Func::Add, &a, &b)));
    Some(m.combine(Func::Div, &numerator?, &total?))
}
