//! Finds a softmax behind its guards: the choices that put zeros in a row that is NaN, or has no visible key.

use einfuse_ir::limits::Limit;
use einfuse_ir::{Fold, Op};
use einfuse_plan::{Affine, ClearedRows, DType, Func, Reduction};

use crate::rewrite::matcher::{At, Found, Matcher, Row};

/// The limit leaves room for `nan_to_num`, which puts three guards on its operand.
const GUARDS: Limit = Limit::new(4, "guards on a softmax", "clear its rows once");

/// An element that is a softmax's, after casts and guards.
pub struct Probability {
    /// Its operand is the scores themselves, also where the model puts a stand-in for an empty row's.
    pub softmax: Found,
    pub cleared: ClearedRows,
}

pub fn as_probability(m: &mut Matcher, at: &At) -> Option<Probability> {
    through_guards(m, at, 0)
}

fn through_guards(m: &mut Matcher, at: &At, depth: usize) -> Option<Probability> {
    let at = m.uncast(at);
    if let Some(softmax) = m.form(&at, |op| matches!(op, Op::Softmax(_))) {
        return Some(Probability { softmax, cleared: ClearedRows::None });
    }
    let (Guard { condition, holds, replacement, kept }, depth) =
        (as_guard(m, &at)?, m.deeper(depth, GUARDS)?);
    let Probability { softmax, cleared } = through_guards(m, &kept, depth)?;
    if holds && needs_infinite_probability(m, &condition, depth) {
        return Some(Probability { softmax, cleared });
    }
    (replacement == 0.0).then_some(())?;
    let tested_for_nan = match holds {
        true => m.as_map(Func::IsNan, &condition).map(|[x]| x),
        false => m.as_map(Func::Eq, &condition).filter(|[a, b]| m.is_identical(a, b)).map(|[x, _]| x),
    };
    if let Some(tested) = tested_for_nan {
        return m.same(&tested, &kept).then_some(Probability { softmax, cleared: ClearedRows::Nan });
    }
    let row = tested_for_emptiness(m, &condition, holds)?;
    let softmax = without_stand_in(m, softmax, &condition, holds)?;
    let cleared = if cleared == ClearedRows::Nan { cleared } else { ClearedRows::Empty };
    normalises(m, &softmax, &row).then_some(Probability { softmax, cleared })
}

/// A number where `condition == holds`, and else `kept`.
struct Guard {
    condition: At,
    holds: bool,
    replacement: f64,
    kept: At,
}

fn as_guard(m: &mut Matcher, at: &At) -> Option<Guard> {
    let [condition, first, second] = m.as_map(Func::Select, at)?;
    let (holds, replacement, kept) = match m.as_number(&first) {
        Some(number) => (true, number, second),
        None => (false, m.as_number(&second)?, first),
    };
    let (condition, holds) = without_negation(m, condition, holds);
    Some(Guard { condition, holds, replacement, kept })
}

/// Restates `condition == holds` for a condition that is not a negation.
fn without_negation(m: &mut Matcher, mut condition: At, mut holds: bool) -> (At, bool) {
    while let Some([inner]) = m.as_map(Func::Not, &condition) {
        (condition, holds) = (inner, !holds);
    }
    (condition, holds)
}

/// Whether a condition is false because no probability is infinite.
fn needs_infinite_probability(m: &mut Matcher, condition: &At, depth: usize) -> bool {
    if let Some([inner]) = m.as_map(Func::Cast(DType::Bool), condition) {
        return m.dtype(&inner) == DType::Bool && needs_infinite_probability(m, &inner, depth);
    }
    let parts = m.as_map::<2>(Func::And, condition).map_or(vec![condition.clone()], Vec::from);
    parts.iter().any(|part| {
        let Some([x, limit]) = m.as_map(Func::Eq, part) else { return false };
        let x = m.as_map(Func::Abs, &x).map_or(x, |[inner]| inner);
        m.as_number(&limit).is_some_and(f64::is_infinite) && through_guards(m, &x, depth).is_some()
    })
}

/// The row, if `condition == holds` says that its maximum, or each of its elements, is −∞.
fn tested_for_emptiness(m: &mut Matcher, condition: &At, holds: bool) -> Option<Row> {
    if let Some(max) = tested_for_hiding(m, condition, holds) {
        return m.as_fold(Fold::MAX, &max);
    }
    let row = m.as_fold(Fold::Plain(if holds { Reduction::Min } else { Reduction::Max }), condition)?;
    let (condition, holds) = without_negation(m, row.element.clone(), holds);
    Some(Row { element: tested_for_hiding(m, &condition, holds)?, ..row })
}

/// The element, if `condition == holds` says that it is −∞.
fn tested_for_hiding(m: &mut Matcher, condition: &At, holds: bool) -> Option<At> {
    let [x, limit] = m.as_map(Func::Eq, condition).filter(|_| holds)?;
    (m.as_number(&limit)? == f64::NEG_INFINITY).then_some(x)
}

/// A model may replace the scores of the rows that it clears, to keep their NaN out of its gradients. The kernels
/// do that by themselves.
fn without_stand_in(m: &mut Matcher, mut softmax: Found, condition: &At, holds: bool) -> Option<Found> {
    let inner = as_guard(m, &softmax.arg(0));
    if inner.is_some_and(|inner| inner.holds == holds && m.is_identical(&inner.condition, condition)) {
        let every = m.space.add(softmax.member.operation.len.clone());
        let scores = as_guard(m, &At { class: softmax.member.args[0], index: Affine::axis(every) })?.kept;
        softmax.member.args[0] = m.lay_out(&scores, &[every]);
    }
    Some(softmax)
}

/// Whether `row` is the very one that a softmax's element lies in.
fn normalises(m: &mut Matcher, softmax: &Found, row: &Row) -> bool {
    let Op::Softmax(length) = softmax.op() else { return false };
    let Some((number, _)) = m.space.divide(&softmax.index, length) else { return false };
    let score = At { class: softmax.member.args[0], index: &number * length + &Affine::axis(row.digit) };
    m.space.extent(row.digit) == length && m.same(&score, &row.element)
}
