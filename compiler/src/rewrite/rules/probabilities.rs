//! What may stand between a softmax and the product that reads it.

use einfuse_ir::limits::Limit;
use einfuse_ir::{Fold, Op};
use einfuse_plan::{Axis, ClearedRows, DType, Form, Func, Reduction};

use super::choices::as_choice;
use super::guards::{Probability, as_probability};
use crate::rewrite::egraph::Operation;
use crate::rewrite::matcher::{At, Found, Matcher, Product};
use crate::rewrite::rule::{OrMiss, Outcome, Rule, either_side, is_plain_product};

const FACTORS: Limit =
    Limit::new(3, "scales, gates and dropouts on a softmax", "multiply them together first");

/// The element before it is multiplied by a choice between two constants, and that factor.
pub fn without_dropout(m: &mut Matcher, at: &At) -> (At, Option<At>) {
    let at = m.uncast(at);
    let dropped = m.as_map(Func::Mul, &at).and_then(|[a, b]| {
        let orders = [[&a, &b], [&b, &a]].into_iter();
        orders
            .map(|[p, factor]| (p.clone(), factor.clone()))
            .find(|(_, factor)| as_choice(m, factor).is_some())
    });
    dropped.map_or((at, None), |(probability, factor)| (probability, Some(factor)))
}

/// A probability, and what it is then multiplied or divided by, in order.
fn as_weighted(m: &mut Matcher, at: &At, depth: usize) -> Option<(At, Vec<(Func, At)>)> {
    let at = m.uncast(at);
    if as_probability(m, &at).is_some() {
        return Some((at, Vec::new()));
    }
    let depth = m.deeper(depth, FACTORS)?;
    [(Func::Mul, 0), (Func::Mul, 1), (Func::Div, 0)].into_iter().find_map(|(func, position)| {
        let operands: [At; 2] = m.as_map(func, &at)?;
        let (probability, mut factors) = as_weighted(m, &operands[position], depth)?;
        factors.push((func, operands[1 - position].clone()));
        Some((probability, factors))
    })
}

pub static MASK_OUT: Rule = Rule::new(
    "mask-out",
    "contract(where(c, p, 0), v) → where(any c, contract(p·c, v), 0), p a softmax or gated",
    is_plain_product,
    mask_out,
);

/// A factor of 0 does not clear a NaN as a choice does, so rows with nothing kept are cleared afterwards.
fn mask_out(m: &mut Matcher, root: &Found) -> Outcome {
    let (product, dtype) = (m.open(root, None).or_miss()?, root.member.operation.dtype);
    either_side(|side| {
        let operand = m.uncast(&product.operands[side]);
        as_probability(m, &operand).is_none().or_miss()?;
        let [condition, first, second] = m.as_map(Func::Select, &operand).or_miss()?;
        let is_negated = m.as_number(&first) == Some(0.0);
        let (weighted, zero) = if is_negated { (second, first) } else { (first, second) };
        (m.as_number(&zero) == Some(0.0)).or_miss()?;
        // The mask becomes one more factor.
        let (mut probability, factors) = as_weighted(m, &weighted, 1).or_miss()?;
        let mut nan_or_zero = None;
        if m.egraph.is_for_gradients {
            (probability, nan_or_zero) = with_nan_apart(m, &probability, &product.summed).or_miss()?;
        }
        let mut masked = factors.iter().fold(probability, |p, (func, factor)| m.combine(*func, &p, factor));

        let mut is_kept = if is_negated { m.apply(Func::Not, &[condition]) } else { condition };
        if m.varies_along(&is_kept, &product.summed) {
            masked = m.combine(Func::Mul, &masked, &is_kept);
            is_kept = m.fold(Fold::Plain(Reduction::Max), &is_kept, &product.summed);
        }
        let mut product = product.clone();
        product.operands[side] = m.convert(&masked, dtype);
        let sum = m.contract(&[m.whole], &product, Form::Plain);
        let (sum, zero) = (
            nan_or_zero.iter().fold(sum, |sum, nan_or_zero| m.combine(Func::Add, &sum, nan_or_zero)),
            m.number(dtype, 0.0),
        );
        Ok(m.apply(Func::Select, &[is_kept, sum, zero]))
    })
}

/// The probability with 0 in an empty row, and for each row a number that is NaN if the row was, and else 0.
/// Clearing a row after the product would leave its NaN in the gradients.
fn with_nan_apart(m: &mut Matcher, at: &At, keys: &[Axis]) -> Option<(At, Option<At>)> {
    let Probability { softmax, cleared } = as_probability(m, at)?;
    if cleared != ClearedRows::None {
        return Some((at.clone(), None));
    }
    let Operation { op: Op::Softmax(length), dtype, len } = &*softmax.member.operation else { return None };
    let ((index, _), rows) = (m.space.divide(&softmax.index, length)?, len.div_exact(length)?);
    let [max, total] = [Fold::MAX, Fold::LogSumExp].map(|fold| At {
        class: m.add(Op::Reduce(fold, length.clone()), &softmax.member.args, *dtype, rows.clone()),
        index: index.clone(),
    });
    (!m.varies_along(&total, keys)).then_some(())?;
    let (hidden, zero) = (m.number(*dtype, f64::NEG_INFINITY), m.number(m.dtype(at), 0.0));
    let (is_empty, nan_or_zero) = (m.combine(Func::Eq, &max, &hidden), m.combine(Func::Mul, &total, &zero));
    Some((m.apply(Func::Select, &[is_empty, zero, at.clone()]), Some(nan_or_zero)))
}

pub static GATE_OUT: Rule = Rule::new(
    "gate-out",
    "contract(p·g, v) → g·contract(p, v), or contract(p, g·v), p a softmax",
    is_plain_product,
    gate_out,
);

/// A gate on heads or queries moves after the product, and one on keys moves to the values. One dropout or mask
/// stays, since the kernel applies that itself.
fn gate_out(m: &mut Matcher, root: &Found) -> Outcome {
    let (product, dtype) = (m.open(root, None).or_miss()?, root.member.operation.dtype);
    either_side(|side| {
        let (mut probability, mut factors) = as_weighted(m, &product.operands[side], 0).or_miss()?;
        let stays = factors.iter().position(|(func, factor)| {
            *func == Func::Mul && m.varies_along(factor, &product.summed) && as_choice(m, factor).is_some()
        });
        let dropout = stays.map(|position| factors.remove(position).1);
        (!factors.is_empty()).or_miss()?;

        let (mut value, rows) = (product.operands[1 - side].clone(), m.support(&probability));
        let (on_keys, on_rows): (Vec<_>, Vec<_>) =
            factors.into_iter().partition(|(_, gate)| m.varies_along(gate, &product.summed));
        for (func, gate) in on_keys {
            // A gate on each score would give every query values of its own, and `f16` has no range to spare.
            let fits_values = m.support(&gate).iter().all(|&digit| m.varies_along(&value, &[digit]));
            let is_shared =
                |&digit: &Axis| !m.varies_along(&gate, &[digit]) && !m.varies_along(&value, &[digit]);
            (dtype != DType::F16 && (fits_values || rows.iter().any(is_shared))).or_miss()?;
            value = m.combine(func, &value, &gate);
        }
        if let Some(dropout) = dropout {
            probability = m.combine(Func::Mul, &probability, &dropout);
        }
        let mut ungated = product.clone();
        (ungated.operands[side], ungated.operands[1 - side]) = (m.convert(&probability, dtype), value);
        let sum = m.contract(&[m.whole], &ungated, Form::Plain);
        Ok(on_rows.iter().fold(sum, |sum, (func, gate)| m.combine(*func, &sum, gate)))
    })
}

pub static DISTRIBUTE: Rule = Rule::new(
    "distribute",
    "contract(p ± q, v) → contract(p, v) ± contract(q, v), p and q softmaxes or gated",
    is_plain_product,
    distribute,
);

fn distribute(m: &mut Matcher, root: &Found) -> Outcome {
    let product = m.open(root, None).or_miss()?;
    either_side(|side| {
        let operand = m.uncast(&product.operands[side]);
        let sum =
            [Func::Add, Func::Sub].into_iter().find_map(|func| Some((func, m.as_map::<2>(func, &operand)?)));
        let (func, terms) = sum.or_miss()?;
        terms.iter().all(|term| as_weighted(m, term, 0).is_some()).or_miss()?;
        let sums = terms.map(|term| {
            let mut product = product.clone();
            product.operands[side] = m.convert(&term, root.member.operation.dtype);
            m.contract(&[m.whole], &product, Form::Plain)
        });
        Ok(m.apply(func, &sums))
    })
}

pub static KEYS_FIRST: Rule = Rule::new(
    "keys-first",
    "contract(p, v) over keys and h → Σₕ contract(p, v) over keys, p a softmax",
    is_plain_product,
    keys_first,
);

fn keys_first(m: &mut Matcher, root: &Found) -> Outcome {
    let product = m.open(root, None).or_miss()?;
    either_side(|side| {
        let (probability, _) = without_dropout(m, &product.operands[side]);
        let softmax = as_probability(m, &probability).or_miss()?.softmax;
        let Op::Softmax(length) = softmax.op() else { return None.or_miss() };
        let (_, column) = m.space.divide(&softmax.index, length).or_miss()?;
        let keys = m.space.as_permutation(&column, length).or_miss()?;
        let (inner, outer): (Vec<_>, Vec<_>) =
            m.space.leaves(&product.summed).iter().partition(|digit| keys.contains(digit));
        (inner.len() == keys.len() && !outer.is_empty()).or_miss()?;
        let kept = [&[m.whole], &outer[..]].concat();
        let partial = m.contract(&kept, &Product { summed: inner, ..product.clone() }, Form::Plain);
        Ok(m.fold(Fold::SUM, &partial, &outer))
    })
}
