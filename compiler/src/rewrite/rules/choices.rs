//! What can be told of a value from how it is made: that it is one of two numbers, or that it is not huge.

use einfuse_ir::Op;
use einfuse_ir::limits::Limit;
use einfuse_plan::{DType, Func};

use crate::rewrite::matcher::{At, Matcher};

const ON_A_MASK: Limit = Limit::new(4, "operations on a mask", "choose between the two final numbers");
const IN_A_SCORE: Limit = Limit::new(96, "values in a score before its shift", "subtract the maximum last");
/// Far smaller in size than the lowest `f32`, and far larger than any real score.
const HUGE: f64 = 1e30;

/// A condition, and the finite numbers that an element is where it is true and where it is false.
pub fn as_choice(m: &mut Matcher, at: &At) -> Option<(At, [f64; 2])> {
    choice(m, at, 0).filter(|(_, numbers)| numbers.iter().all(|number| number.is_finite()))
}

/// Whether a bias is a choice between 0 and −∞.
pub fn only_hides(m: &mut Matcher, at: &At) -> bool {
    choice(m, at, 0).is_some_and(|(_, [a, b])| a.max(b) == 0.0 && a.min(b) == f64::NEG_INFINITY)
}

fn choice(m: &mut Matcher, at: &At, depth: usize) -> Option<(At, [f64; 2])> {
    if m.dtype(at) == DType::Bool {
        return Some((at.clone(), [1.0, 0.0]));
    }
    let (depth, form) = (m.deeper(depth, ON_A_MASK)?, m.forms(at).pop()?);
    let arithmetic: fn(f64, f64) -> f64 = match *form.op() {
        Op::Map(Func::Select) => {
            return Some((form.arg(0), [m.as_number(&form.arg(1))?, m.as_number(&form.arg(2))?]));
        }
        Op::Map(Func::Cast(to)) => {
            let is_kept = |number: &f64| to.is_float() || [0.0, 1.0].contains(number);
            return choice(m, &form.arg(0), depth).filter(|(_, numbers)| numbers.iter().all(is_kept));
        }
        // Integers may wrap or round, but not in `1 − mask`.
        Op::Map(Func::Sub) if !m.dtype(at).is_float() => {
            let (condition, [a, b]) = choice(m, &form.arg(1), depth)?;
            let is_flip = m.as_number(&form.arg(0)) == Some(1.0) && a + b == 1.0 && a * b == 0.0;
            return is_flip.then_some((condition, [b, a]));
        }
        _ if !m.dtype(at).is_float() => return None,
        Op::Map(Func::Sub) => |a, b| a - b,
        Op::Map(Func::Mul) => |a, b| a * b,
        Op::Map(Func::Div) => |a, b| a / b,
        _ => return None,
    };
    (0..2).find_map(|side| {
        let other = m.as_number(&form.arg(1 - side))?;
        let (condition, numbers) = choice(m, &form.arg(side), depth)?;
        Some((
            condition,
            numbers.map(|x| if side == 0 { arithmetic(x, other) } else { arithmetic(other, x) }),
        ))
    })
}

/// Whether a score may hold a mask of the lowest float, which overflows when scaled and absorbs what is added.
pub fn may_be_huge(m: &mut Matcher, at: &At) -> bool {
    let (mut pending, mut seen) = (vec![at.clone()], 0);
    while let Some(at) = pending.pop() {
        let Some(next) = m.deeper(seen, IN_A_SCORE) else { return true };
        seen = next;
        let forms = m.forms(&at);
        let is_tame = |op: &Op| matches!(op, Op::Contract(_) | Op::Map(Func::Tanh));
        match forms.last().map(|form| (form.op(), form.args())) {
            _ if !m.dtype(&at).is_float() || forms.iter().any(|form| is_tame(form.op())) => {}
            Some((Op::Scalar(number), _)) if !(HUGE..f64::INFINITY).contains(&number.to_f64().abs()) => {}
            Some((Op::Map(_), args)) => pending.extend(args),
            _ => return true,
        }
    }
    false
}
