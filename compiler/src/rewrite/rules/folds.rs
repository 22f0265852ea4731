//! Rules that stream a large product through the folds that read it, so that it is never stored.
//!
//! Each makes one fold, of `s = f(contract(q, k))` for any pointwise `f`. That may hold a softmax, whose statistics come
//! from an earlier fold. Extraction takes them only if nothing else needs the scores, and `prepare` then merges the folds
//! of one product.

use egg::Id;
use einfuse_ir::{Addressing, Contraction, Fold, Op, Part, RowSum, ScoreOp};
use einfuse_plan::{Affine, Axis, Dim, FoldKind, Form, Func, Reduction, Scalar};

use super::attention::ATTENTION;
use super::parts::SOFTMAX_BY_PARTS;
use super::probabilities::{DISTRIBUTE, GATE_OUT, KEYS_FIRST, MASK_OUT};
use super::products::SUM_OF_PRODUCTS;
use super::scores::{Scores, Sought, Streamed, as_log_softmax, folded_row};
use crate::rewrite::matcher::{At, Found, Matcher, Product, Row};
use crate::rewrite::rule::{Miss, OrMiss, Outcome, Rule, either_side, is_plain_product};
use crate::rewrite::streaming::leads_to_product;

const MIN: Fold = Fold::Plain(Reduction::Min);

/// Declines unless a class comes from a product that is worth folding along this many keys.
fn is_worth_folding(m: &Matcher, class: Id, keys: &Dim) -> Outcome<()> {
    leads_to_product(m.egraph, class, |product| m.egraph.streaming.may_pay(product, Some(keys))).or_miss()
}

/// The row of a reduction whose operand is worth folding.
fn large_row(m: &mut Matcher, root: &Found) -> Outcome<Row> {
    let Op::Reduce(_, length) = root.op() else { return Err(Miss::NotThePattern) };
    is_worth_folding(m, root.member.args[0], length)?;
    m.row_of(root).or_miss()
}

/// The element's code, and which operation of it the element is.
fn trace(m: &mut Matcher, element: &At, keys: &[Axis]) -> Outcome<(Scores, usize)> {
    let mut scores = Scores::over(keys, Sought::Fold);
    let score = scores.trace(m, element, 0).or_miss()?;
    Ok((scores, score))
}

/// The sum of one operation of the code over the keys.
fn sum_of(m: &mut Matcher, scores: &mut Scores, score: usize) -> Outcome {
    let one = scores.push(ScoreOp::Number(Scalar::Float(1.0)), scores.code[score].1);
    let sums = vec![RowSum { term: one, is_weighted: true }];
    let fold = scores.stream(m, (FoldKind::Sum, score), sums, None, m.whole)?;
    let sum = fold.part(m, Part::Sum(0));
    Ok(m.fold(Fold::SUM, &sum, &fold.unfolded))
}

pub static FOLD_VALUES: Rule = Rule::new(
    "fold-values",
    "contract(s, v) → fold(q, k, v, f), s = f(contract(q, k))",
    is_plain_product,
    values,
)
.terminal();

fn values(m: &mut Matcher, root: &Found) -> Outcome {
    let Op::Contract(product) = root.op() else { return Err(Miss::NotThePattern) };
    // A softmax would take a pass of its own here, where these rules need none.
    let rules = [&ATTENTION, &MASK_OUT, &GATE_OUT, &DISTRIBUTE, &SOFTMAX_BY_PARTS, &KEYS_FIRST];
    let rewritten_by = &m.egraph.class(root.member.id).rewritten_by;
    (!rules.iter().any(|rule| rewritten_by.contains(&rule.name))).or_miss()?;
    let keys: Dim = product.extents[product.kept..].iter().product();
    either_side(|side| {
        is_worth_folding(m, root.member.args[side], &keys)?;
        let outer = m.open(root, None).or_miss()?;
        let (weight, value) = (&outer.operands[side], &outer.operands[1 - side]);
        let (mut scores, score) = trace(m, weight, &outer.summed)?;
        // A value that is one number for each key is just another factor.
        if m.support(value).iter().all(|&digit| m.varies_along(weight, &[digit])) {
            let factor = scores.read(m, value);
            let term = scores.apply(Func::Mul, &[score, factor]);
            return sum_of(m, &mut scores, term);
        }
        let fold = scores.stream(m, (FoldKind::Sum, score), Vec::new(), Some(value), m.whole)?;
        let sum = fold.part(m, Part::Output);
        Ok(m.fold(Fold::SUM, &sum, &fold.unfolded))
    })
}

pub static FOLD_SUM: Rule = Rule::new(
    "fold-sum",
    "Σ s, Σ softmax(s)·t → fold(q, k, f), s and t functions of contract(q, k); Σ (s − r) → Σ s − Σ r, r = lse s",
    |op| matches!(op, Op::Reduce(Fold::SUM, _)),
    sum,
).terminal();

fn sum(m: &mut Matcher, root: &Found) -> Outcome {
    let Row { element, digit, .. } = large_row(m, root)?;
    let element = m.uncast(&element);
    let (term, probability, is_negated) = match as_expectation(m, &element, digit) {
        Some((term, scores, is_negated)) => (term, Some(scores), is_negated),
        None => (element, None, false),
    };
    // The statistics of a log-softmax come out of the sum, which can then share their pass.
    let (term, shift) = match as_log_softmax(m, &term, 0) {
        Some((x, [max, log_sum])) if !m.varies_along(&max, &[digit]) => (x, Some([max, log_sum])),
        _ => (term, None),
    };
    let (mut scores, term) = trace(m, &term, &[digit])?;
    // A factor with digits of its own is a matrix of values, and here the product would be computed for each column.
    let (product, _) = scores.product.clone().or_miss()?;
    let is_repeated = m.space.leaves(&[m.whole]).iter().any(|&row| !m.varies_along(&product, &[row]));
    (!is_repeated || !m.egraph.class(root.member.id).rewritten_by.contains(&SUM_OF_PRODUCTS.name))
        .or_miss()?;
    let (sum, weight) = match probability {
        Some(softmax_of) => {
            let score = scores.trace(m, &softmax_of, 0).or_miss()?;
            let sums = vec![RowSum { term, is_weighted: true }];
            let fold = scores.stream(m, (FoldKind::Softmax, score), sums, None, m.whole)?;
            fold.unfolded.is_empty().or_miss()?;
            (fold.part(m, Part::Sum(0)), Dim::ONE)
        }
        None => (sum_of(m, &mut scores, term)?, m.space.extent(digit).clone()),
    };
    let sum = shift.into_iter().flatten().fold(sum, |sum, statistic| {
        let weight = m.index(&Affine::constant(&weight));
        let total = m.combine(Func::Mul, &statistic, &weight);
        m.combine(Func::Sub, &sum, &total)
    });
    Ok(if is_negated { m.apply(Func::Neg, &[sum]) } else { sum })
}

/// `t`, `s` and the sign, if the element is `±softmax(s)·t` with the softmax along `digit`.
fn as_expectation(m: &mut Matcher, element: &At, digit: Axis) -> Option<(At, At, bool)> {
    let unsigned = |m: &mut Matcher, at: &At| {
        let at = m.uncast(at);
        m.as_negation(&at).map_or((at, false), |at| (m.uncast(&at), true))
    };
    let (element, outer) = unsigned(m, element);
    let factors = m.as_map::<2>(Func::Mul, &element)?.map(|factor| unsigned(m, &factor));
    (0..2).find_map(|side| {
        let softmax = m.form(&factors[side].0, |op| matches!(op, Op::Softmax(_)))?;
        let length = m.space.extent(digit).clone();
        let (_, column) = m.space.divide(&softmax.index, &length)?;
        let is_along = *softmax.op() == Op::Softmax(length) && m.space.equal(&column, &Affine::axis(digit));
        is_along.then(|| (factors[1 - side].0.clone(), softmax.arg(0), outer ^ factors[0].1 ^ factors[1].1))
    })
}

pub static FOLD_LOG_SUM_EXP: Rule = Rule::new(
    "fold-lse",
    "lse s → fold(q, k, f), s = f(contract(q, k))",
    |op| matches!(op, Op::Reduce(Fold::LogSumExp, _)),
    log_sum_exp,
)
.terminal();

fn log_sum_exp(m: &mut Matcher, root: &Found) -> Outcome {
    let Row { element, digit, .. } = large_row(m, root)?;
    let (scores, score) = trace(m, &element, &[digit])?;
    let fold = scores.stream(m, (FoldKind::Softmax, score), Vec::new(), None, m.whole)?;
    let [max, log_sum] = [Part::RowMax, Part::RowLogSum].map(|part| fold.part(m, part));
    let total = m.combine(Func::Add, &max, &log_sum);
    Ok(m.fold(Fold::LogSumExp, &total, &fold.unfolded))
}

pub static FOLD_EXTREME: Rule = Rule::new(
    "fold-max",
    "max s, argmax s → fold(q, k, f), s = f(contract(q, k)); min s → −max −s",
    |op| matches!(op, Op::Reduce(Fold::MAX | MIN, _)),
    extreme,
)
.terminal();

fn extreme(m: &mut Matcher, root: &Found) -> Outcome {
    let row = large_row(m, root)?;
    let Op::Reduce(which, _) = *root.op() else { return Err(Miss::NotThePattern) };
    if !root.member.operation.dtype.is_float() {
        let (which, row) = as_argmax(m, &root.at()).or_miss()?;
        let fold = maximum(m, which, &row)?;
        fold.unfolded.is_empty().or_miss()?;
        return Ok(fold.part(m, Part::ArgMax));
    }
    let fold = maximum(m, which, &row)?;
    // A maximum of maxima would share its gradient unevenly among ties.
    (fold.unfolded.is_empty() || !m.egraph.is_for_gradients).or_miss()?;
    let best = signed(m, which, &fold, Part::RowMax);
    Ok(m.fold(which, &best, &fold.unfolded))
}

/// The fold that finds a row's maximum, or that of its negation.
fn maximum(m: &mut Matcher, which: Fold, row: &Row) -> Outcome<Streamed> {
    let (mut scores, mut score) = trace(m, &row.element, &[row.digit])?;
    // Rounding decides which scores tie.
    let narrow = m.uncast(&row.element);
    if m.dtype(&narrow).is_half() {
        score = scores.apply(Func::Cast(m.dtype(&narrow)), &[score]);
    }
    if which == MIN {
        score = scores.apply(Func::Neg, &[score]);
    }
    scores.stream(m, (FoldKind::Max, score), Vec::new(), None, m.whole)
}

fn signed(m: &mut Matcher, which: Fold, fold: &Streamed, part: Part) -> At {
    let best = fold.part(m, part);
    if which == MIN { m.apply(Func::Neg, &[best]) } else { best }
}

/// Which extreme of which row, if the element is the least `j` where `x[j]` is that extreme or is NaN.
fn as_argmax(m: &mut Matcher, at: &At) -> Option<(Fold, Row)> {
    let row = m.as_fold(MIN, at)?;
    let [is_best, position, otherwise] = m.as_map(Func::Select, &row.element)?;
    let [is_equal, is_nan] = m.as_map(Func::Or, &is_best)?;
    let ([x, best], [tested]) = (m.as_map(Func::Eq, &is_equal)?, m.as_map(Func::IsNan, &is_nan)?);
    let (position, otherwise) = (m.as_index(&position)?, m.as_index(&otherwise)?);
    let is_first = m.space.equal(&position, &Affine::axis(row.digit))
        && otherwise == Affine::constant(m.space.extent(row.digit) - 1)
        && m.is_identical(&x, &tested);
    let which =
        [Fold::MAX, MIN].into_iter().find(|&fold| folded_row(m, fold, &best, &x, row.digit).is_some())?;
    is_first.then_some((which, Row { element: x, ..row }))
}

pub static FOLD_PICK: Rule = Rule::new(
    "fold-pick",
    "f(p)[n] → f(Σⱼ where(j = n, p[j], 0)) or f(contract(q, k[n])), p = contract(q, k); s[argmax s] → max s",
    |op| matches!(op, Op::Gather(addressing) if addressing.axes.len() == 1),
    pick,
)
.terminal();

/// As a sum, a picked column shares the pass of the row's other folds, and its gradient needs no scatter. Where a row has
/// several, their keys are looked up.
fn pick(m: &mut Matcher, root: &Found) -> Outcome {
    let Op::Gather(Addressing { base, axes }) = root.op() else { return Err(Miss::NotThePattern) };
    let ((length, stride), position) = (&axes[0], root.arg(1));
    is_worth_folding(m, root.member.args[0], length)?;
    let (start, _) = m.space.pull(&root.index, base).or_miss()?;
    let along = |digit| At {
        class: root.member.args[0],
        index: start.clone() + &Affine::new(0, [(digit, stride.clone())]),
    };

    if let Some((which, row)) = as_argmax(m, &position)
        && m.space.extent(row.digit) == length
        && m.same(&along(row.digit), &row.element)
    {
        let fold = maximum(m, which, &row)?;
        fold.unfolded.is_empty().or_miss()?;
        return Ok(signed(m, which, &fold, Part::Winner));
    }

    let column = m.space.add(length.clone());
    let (scores, result) = trace(m, &along(column), &[column])?;
    let (product, Product { summed, operands: [q, k] }) = scores.product.clone().or_miss()?;
    let picked = if m.space.leaves(&[m.whole]).iter().all(|&digit| m.varies_along(&product, &[digit])) {
        // Looking the position up among the columns wraps a negative one, and fails the run on one that is out of range.
        let columns = m.index(&Affine::axis(column));
        let checked = looked_up(m, &columns, &[], column, &position).or_miss()?;
        let (mut picking, raw) = trace(m, &product, &[column])?;
        picking.replaces(&scores);
        let sides = [&columns, &checked].map(|side| picking.read(m, side));
        let is_picked = picking.apply(Func::Eq, &sides);
        let zero = picking.push(ScoreOp::Number(Scalar::Float(0.0)), picking.code[raw].1);
        let term = picking.apply(Func::Select, &[is_picked, raw, zero]);
        sum_of(m, &mut picking, term)?
    } else {
        let gathered = m.space.size(&[&[m.whole], &summed[..]].concat()).generous();
        if gathered > m.egraph.operation(product.class).len.generous() / 4 {
            let reason =
                "so many of each row's elements are looked up that their keys are as large as the scores";
            return Err(Miss::Near { subject: m.root, reason: reason.into() });
        }
        let operands = [&q, &k].map(|operand| looked_up(m, operand, &summed, column, &position));
        let [Some(q), Some(k)] = operands else { return Err(Miss::NotThePattern) };
        let dots = m.contract(&[m.whole], &Product { summed, operands: [q, k] }, Form::Plain);
        m.egraph.streamed.insert(dots.class, scores.classes());
        dots
    };
    let operands = scores.operands.iter().map(|operand| looked_up(m, operand, &[], column, &position));
    let operands: Vec<At> = operands.collect::<Option<_>>().or_miss()?;
    scores.rebuild(m, result, &picked, &operands).or_miss()
}

/// The element where the coordinate of `column` is `position`. It runs over the root's digits and `inner`.
pub fn looked_up(m: &mut Matcher, at: &At, inner: &[Axis], column: Axis, position: &At) -> Option<At> {
    if !m.varies_along(at, &[column]) {
        return Some(at.clone());
    }
    let At { class, index } = m.base(at);
    let index = m.space.normal(&index);
    let stride = index.stride(*m.space.leaves(&[column]).last()?);
    let start = m.space.normal(&(index - &(&Affine::axis(column) * &stride)));
    m.space.leaves(&[column]).iter().all(|&digit| !start.varies_along(digit)).then_some(())?;
    let digits = [&[m.whole], inner].concat();
    let base = m.space.access(&digits, &start);
    let (len, positions) = (base.len(), m.lay_out(position, &digits));
    let gather = Op::Gather(Addressing { base, axes: vec![(m.space.extent(column).clone(), stride)] });
    Some(At { class: m.add(gather, &[class, positions], m.dtype(at), len), index: m.space.position(&digits) })
}

pub static FOLD_SLICE: Rule = Rule::new(
    "fold-slice",
    "f(contract(q, k))[i] → f(contract(q[i], k[i])), i one element of each row, as on a diagonal",
    |op| matches!(op, Op::View(view) if !view.is_padded()),
    slice,
)
.terminal();

fn slice(m: &mut Matcher, root: &Found) -> Outcome {
    let Op::View(view) = root.op() else { return Err(Miss::NotThePattern) };
    let len = view.index.axes().map(|digit| &view.extents[digit]).product::<Dim>().generous();
    let source = root.member.args[0];
    (len < m.egraph.operation(source).len.generous()).or_miss()?;
    let is_thin = |product: &Contraction| {
        let vary =
            |side: usize| (0..product.kept).filter(move |&digit| product.reads[side].varies_along(digit));
        (0..2).any(|side| len <= vary(side).map(|digit| &product.extents[digit]).product::<Dim>().generous())
    };
    leads_to_product(m.egraph, source, |product| {
        m.egraph.streaming.may_pay(product, None) && is_thin(product)
    })
    .or_miss()?;
    let (index, _) = m.space.pull(&root.index, view).or_miss()?;
    let mut scores = Scores::over(&m.space.by_stride(&index), Sought::Large);
    let result = scores.trace(m, &At { class: source, index }, 0).or_miss()?;
    let (_, product) = scores.product.as_ref().or_miss()?;
    // A weight may be packed or quantised for the whole product.
    let has_weight = product.operands.iter().any(|operand| m.egraph.class(operand.class).is_fixed);
    (!has_weight).or_miss()?;
    let dots = m.contract(&[m.whole], product, Form::Plain);
    m.egraph.streamed.insert(dots.class, scores.classes());
    scores.rebuild(m, result, &dots, &scores.operands).or_miss()
}
