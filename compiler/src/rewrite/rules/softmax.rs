//! Rules that bring exponentials and their sums to `Softmax` and log-sum-exp.

use einfuse_ir::limits::Limit;
use einfuse_ir::{Fold, Op};
use einfuse_plan::{Affine, Axis, DType, Form, Func};

use super::choices::{may_be_huge, only_hides};
use super::products::as_scaled;
use crate::rewrite::matcher::{At, Found, Matcher, Row};
use crate::rewrite::rule::{Miss, OrMiss, Outcome, Rule, either_side};

const AFTER_SHIFT: Limit =
    Limit::new(4, "scales, masks and biases after a shift", "subtract the maximum last");
const BEFORE_SHIFT: Limit =
    Limit::new(8, "values to match a shift with its scores", "subtract the maximum of the scores themselves");

fn exponent(m: &mut Matcher, at: &At) -> Option<At> {
    let at = m.uncast(at);
    m.as_map(Func::Exp, &at).map(|[exponent]| exponent)
}

/// The row, if the element is a sum of exponentials.
fn sum_of_exponentials(m: &mut Matcher, at: &At) -> Option<Row> {
    m.as_fold(Fold::SUM, at).filter(|row| exponent(m, &row.element).is_some())
}

/// The element at `index` of the softmax over every row of the class that `row` lies in, after `transform`.
fn softmax_of(
    m: &mut Matcher,
    row: &Row,
    index: Affine,
    transform: fn(&mut Matcher, &At) -> Option<At>,
) -> Outcome {
    let len = m.egraph.operation(row.element.class).len.clone();
    let every = m.space.add(len.clone());
    let scores = transform(m, &At { class: row.element.class, index: Affine::axis(every) }).or_miss()?;
    let arg = m.lay_out(&scores, &[every]);
    let class = m.add(Op::Softmax(m.space.extent(row.digit).clone()), &[arg], m.dtype(&scores), len);
    Ok(At { class, index })
}

fn is_quotient(op: &Op) -> bool {
    matches!(op, Op::Map(Func::Div | Func::Mul))
}

pub static BY_HAND: Rule = Rule::new(
    "softmax",
    "exp s / Σ exp s → softmax s; exp s / (c·Σ exp s) → softmax s / c",
    is_quotient,
    by_hand,
)
.superseding();

fn by_hand(m: &mut Matcher, root: &Found) -> Outcome {
    let [numerator, denominator] = m.as_quotient(&root.at()).or_miss()?;
    exponent(m, &numerator).or_miss()?;
    // A scaled sum, such as a mean, only scales the softmax.
    let scaled = as_scaled(m, &denominator);
    let denominator = scaled.as_ref().map_or(denominator, |(_, sum, _)| sum.clone());
    let near = |reason: &str| Miss::Near { subject: root.member.id, reason: reason.into() };
    let row = sum_of_exponentials(m, &denominator).ok_or_else(|| altered_sum(m, root, &denominator))?;
    let index = m.locate(&numerator, &row);
    let index = index.ok_or_else(|| near("the exponential is not one of those that the denominator sums"))?;
    let softmax = softmax_of(m, &row, index, exponent)?;
    let Some((func, _, scale)) = scaled else { return Ok(softmax) };
    Ok(m.combine(if func == Func::Mul { Func::Div } else { Func::Mul }, &softmax, &scale))
}

/// A near miss, if a denominator is a sum of exponentials with something done to it.
fn altered_sum(m: &mut Matcher, root: &Found, denominator: &At) -> Miss {
    let altered = m.form(denominator, |op| matches!(op, Op::Map(Func::Add | Func::Max | Func::Select)));
    if !altered.is_some_and(|form| form.args().iter().any(|term| sum_of_exponentials(m, term).is_some())) {
        return Miss::NotThePattern;
    }
    let reason = "the denominator is not just the sum of the exponentials, so this is not a softmax";
    Miss::Near { subject: root.member.id, reason: reason.into() }
}

pub static NORMALISE_FIRST: Rule = Rule::new(
    "normalise-first",
    "contract(exp s, v) / z → contract(softmax s, v), z = Σ exp s or exp lse s",
    is_quotient,
    normalise_first,
)
.superseding();

fn normalise_first(m: &mut Matcher, root: &Found) -> Outcome {
    let by_sum = m
        .as_quotient(&root.at())
        .and_then(|[numerator, total]| Some((numerator, sum_of_exponentials(m, &total)?)));
    let is_in_log_space = by_sum.is_none();
    let Some((numerator, row)) = by_sum.or_else(|| over_exp_of_log_sum(m, root)) else {
        let [_, denominator] = m.as_quotient(&root.at()).or_miss()?;
        return Err(altered_sum(m, root, &denominator));
    };
    let score = if is_in_log_space { itself } else { exponent };
    let numerator = m.uncast(&numerator);
    let product = m.forms(&numerator).iter().rev().find_map(|form| m.open(form, None)).or_miss()?;
    either_side(|side| {
        let operand = &product.operands[side];
        let needle = if is_in_log_space { exponent(m, operand).or_miss()? } else { operand.clone() };
        let index = m.locate(&needle, &row).or_miss()?;
        let probability = softmax_of(m, &row, index, score)?;
        let mut product = product.clone();
        product.operands[side] = m.convert(&probability, m.dtype(&numerator));
        Ok(m.contract(&[m.whole], &product, Form::Plain))
    })
}

/// `x` and the row, if the root is `x / exp(lse row)` or `x·exp(−lse row)`.
fn over_exp_of_log_sum(m: &mut Matcher, root: &Found) -> Option<(At, Row)> {
    let divides = *root.op() == Op::Map(Func::Div);
    (usize::from(divides)..2).find_map(|side| {
        let power = exponent(m, &root.arg(side))?;
        let total = if divides { power } else { m.as_negation(&power)? };
        Some((root.arg(1 - side), m.as_fold(Fold::LogSumExp, &total)?))
    })
}

fn itself(_: &mut Matcher, at: &At) -> Option<At> {
    Some(at.clone())
}

pub static FROM_LOG_SPACE: Rule = Rule::new(
    "softmax-from-log",
    "exp(s − lse s) → softmax s; exp(s − lse(s − m) − m) → softmax(s − m)",
    |op| *op == Op::Map(Func::Exp),
    from_log_space,
)
.superseding();

fn from_log_space(m: &mut Matcher, root: &Found) -> Outcome {
    let exponent = m.uncast(&root.arg(0));
    let [mut score, subtrahend] = m.as_difference(&exponent).or_miss()?;
    let row = match m.as_fold(Fold::LogSumExp, &subtrahend) {
        Some(row) => row,
        // (s − lse(s − m)) − m
        None => {
            let [unshifted, total] = m.as_difference(&score).or_miss()?;
            let row = m.as_fold(Fold::LogSumExp, &total).or_miss()?;
            score = m.combine(Func::Sub, &unshifted, &subtrahend);
            row
        }
    };
    let index = m.locate(&score, &row).or_miss()?;
    softmax_of(m, &row, index, itself)
}

pub static LOG_SUM_EXP: Rule =
    Rule::new("log-sum-exp", "log Σ exp x → lse x", |op| *op == Op::Map(Func::Log), log_sum_exp)
        .superseding();

fn log_sum_exp(m: &mut Matcher, root: &Found) -> Outcome {
    let row = m.as_fold(Fold::SUM, &root.arg(0)).or_miss()?;
    let exponent = exponent(m, &row.element).or_miss()?;
    Ok(m.fold(Fold::LogSumExp, &exponent, &[row.digit]))
}

pub static LOG_OF_SOFTMAX: Rule = Rule::new(
    "log-softmax",
    "log softmax x → (x − m) − lse(x − m), m = max x",
    |op| *op == Op::Map(Func::Log),
    log_of_softmax,
)
.superseding();

fn log_of_softmax(m: &mut Matcher, root: &Found) -> Outcome {
    let softmax = m.form(&root.arg(0), |op| matches!(op, Op::Softmax(_))).or_miss()?;
    let (rows, column) = rows_of(m, &softmax)?;
    let scores = At { class: softmax.member.args[0], index: m.space.position(&[rows, column]) };
    let max = m.fold(Fold::MAX, &scores, &[column]);
    let shifted = m.combine(Func::Sub, &scores, &max);
    let log_sum = m.fold(Fold::LogSumExp, &shifted, &[column]);
    let result = m.combine(Func::Sub, &shifted, &log_sum);
    Ok(At { class: m.lay_out(&result, &[rows, column]), index: softmax.index })
}

/// New digits that run over a softmax's rows and along one of them.
fn rows_of(m: &mut Matcher, softmax: &Found) -> Outcome<(Axis, Axis)> {
    let Op::Softmax(length) = softmax.op() else { return Err(Miss::NotThePattern) };
    let rows = softmax.member.operation.len.div_exact(length).or_miss()?;
    Ok((m.space.add(rows), m.space.add(length.clone())))
}

pub static UNSHIFT_LOG_SUM_EXP: Rule = Rule::new(
    "lse-unshift",
    "m + lse(x − m) → lse x, m made from max x or lse x",
    |op| *op == Op::Map(Func::Add),
    unshift_log_sum_exp,
);

fn unshift_log_sum_exp(m: &mut Matcher, root: &Found) -> Outcome {
    root.member.operation.dtype.is_float().or_miss()?;
    either_side(|side| {
        let row = m.as_fold(Fold::LogSumExp, &root.arg(side)).or_miss()?;
        let [x, shift] = m.as_difference(&row.element).or_miss()?;
        (m.same(&shift, &root.arg(1 - side)) && is_shift_by_maximum(m, &shift, &x, row.digit)).or_miss()?;
        Ok(m.fold(Fold::LogSumExp, &x, &[row.digit]))
    })
}

pub static UNSHIFT: Rule = Rule::new(
    "softmax-unshift",
    "softmax f(s − m) → softmax f(s), m made from max s or lse s, f a scale, bias or mask",
    |op| matches!(op, Op::Softmax(_)),
    unshift,
);

fn unshift(m: &mut Matcher, root: &Found) -> Outcome {
    let (rows, column) = rows_of(m, root)?;
    let scores = At { class: root.member.args[0], index: m.space.position(&[rows, column]) };
    let unshifted = without_shift(m, &scores, column, 0).or_miss()?;
    let unshifted = m.convert(&unshifted, m.dtype(&scores));
    let arg = m.lay_out(&unshifted, &[rows, column]);
    let class = m.add(root.op().clone(), &[arg], m.dtype(&scores), root.member.operation.len.clone());
    Ok(At { class, index: root.index.clone() })
}

/// The scores without a shift by their maximum. Scaling, adding a bias and masking by −∞ keep it a shift.
fn without_shift(m: &mut Matcher, scores: &At, column: Axis, depth: usize) -> Option<At> {
    let scores = m.uncast(scores);
    if let Some([x, shift]) = m.as_difference(&scores)
        && is_shift_by_maximum(m, &shift, &x, column)
    {
        return Some(x);
    }
    let depth = m.deeper(depth, AFTER_SHIFT)?;
    let scale = as_scaled(m, &scores).map(|(func, x, scale)| (func, vec![x, scale], 0));
    let mut wrappers = Vec::from_iter(scale);
    for form in m.forms(&scores) {
        let args = form.args();
        let positions: &[usize] = match form.op() {
            Op::Map(Func::Add) => &[0, 1],
            Op::Map(Func::Sub) => &[0],
            Op::Map(Func::Select) if m.as_number(&args[2]) == Some(f64::NEG_INFINITY) => &[1],
            Op::Map(Func::Select) if m.as_number(&args[1]) == Some(f64::NEG_INFINITY) => &[2],
            _ => &[],
        };
        if let Op::Map(func) = *form.op() {
            wrappers.extend(positions.iter().map(|&position| (func, args.clone(), position)));
        }
    }
    wrappers.into_iter().find_map(|(func, mut args, position)| {
        let inner = without_shift(m, &args[position], column, depth)?;
        args[position] = m.convert(&inner, m.dtype(&scores));
        let masks = func == Func::Select || (func == Func::Add && only_hides(m, &args[1 - position]));
        if masks || !may_be_huge(m, &inner) {
            return Some(m.apply(func, &args));
        }
        // The shift made a row of the lowest float all 0. Without it, only a scale can be applied safely.
        let scale =
            m.as_number(&args[1]).filter(|&scale| scale > 0.0 && matches!(func, Func::Mul | Func::Div))?;
        let scaled = m.apply(func, &args);
        let shrinks = if func == Func::Mul { scale <= 1.0 } else { scale >= 1.0 };
        Some(if shrinks { scaled } else { without_overflow(m, &scaled, &args[0]) })
    })
}

/// `scaled`, but no lower than the lowest float unless `unscaled` is −∞.
fn without_overflow(m: &mut Matcher, scaled: &At, unscaled: &At) -> At {
    let dtype = m.dtype(scaled);
    let lowest = if dtype == DType::F64 { f64::MIN } else { f32::MIN.into() };
    let [lowest, hidden] = [lowest, f64::NEG_INFINITY].map(|number| m.number(dtype, number));
    let (raised, is_hidden) = (m.combine(Func::Max, scaled, &lowest), m.combine(Func::Eq, unscaled, &hidden));
    m.apply(Func::Select, &[is_hidden, hidden, raised])
}

/// Whether `shift` is constant along a row and comes from the maximum of the scores `x`. Any other shift could
/// be infinite or huge on a row where the scores are not, and dropping it would change the result.
fn is_shift_by_maximum(m: &mut Matcher, shift: &At, x: &At, column: Axis) -> bool {
    if m.varies_along(shift, &[column]) {
        return false;
    }
    let maxima = ingredients(m, shift, false);
    let rows =
        maxima.iter().flat_map(|maximum| [Fold::MAX, Fold::LogSumExp].map(|fold| m.as_fold(fold, maximum)));
    let Some(row) = rows.flatten().next() else { return false };
    let (needles, elements) = (ingredients(m, x, true), ingredients(m, &row.element, true));
    elements.into_iter().any(|element| {
        let row = Row { element, ..row.clone() };
        m.varies_along(&row.element, &[row.digit])
            && needles.iter().any(|needle| m.locate(needle, &row).is_some())
    })
}

/// Whether a choice is `a == b || isnan b ? a : b`. That is the value of `b` with the gradient of `a`, as when one of
/// several equal maxima takes it all.
fn only_borrows_gradient(m: &mut Matcher, choice: &Found) -> bool {
    let (a, b) = (choice.arg(1), choice.arg(2));
    let Some([equal, unordered]) = m.as_map(Func::Or, &choice.arg(0)) else { return false };
    m.as_map(Func::Eq, &equal).is_some_and(|[x, y]| m.is_identical(&x, &a) && m.is_identical(&y, &b))
        && m.as_map(Func::IsNan, &unordered).is_some_and(|[y]| m.is_identical(&y, &b))
}

/// An element, and what it is made from by scaling, clamping, masking and, if asked, adding.
fn ingredients(m: &mut Matcher, at: &At, through_sums: bool) -> Vec<At> {
    let mut ingredients = vec![m.uncast(at)];
    let mut next = 0;
    while let Some(value) = ingredients.get(next).cloned()
        && let Some(after) = m.deeper(next, BEFORE_SHIFT)
    {
        let mut inner = Vec::from_iter(as_scaled(m, &value).map(|(_, x, _)| x));
        for form in m.forms(&value) {
            match form.op() {
                Op::Map(Func::Add | Func::Sub) if through_sums => inner.extend(form.args()),
                Op::Map(Func::Detach) => inner.extend(form.args()),
                Op::Map(Func::Select) if only_borrows_gradient(m, &form) => inner.push(form.arg(2)),
                Op::Map(Func::Max | Func::Min | Func::Select) => {
                    let mut values = form.args().split_off(form.member.args.len() - 2);
                    values.retain(|value| !m.is_scalar(value));
                    inner.extend(values.pop().filter(|_| values.is_empty()));
                }
                _ => {}
            }
        }
        ingredients.extend(inner.iter().map(|at| m.uncast(at)));
        next = after;
    }
    ingredients
}
