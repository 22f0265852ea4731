//! Rules that leave an exponential outermost, where the softmax rules look for one.

use einfuse_ir::Op;
use einfuse_plan::Func;

use super::choices::as_choice;
use crate::rewrite::matcher::{At, Found, Matcher};
use crate::rewrite::rule::{OrMiss, Outcome, Rule, either_side};

pub static CHOICE: Rule = Rule::new(
    "exp-choice",
    "where(c, exp s, 0) → exp where(c, s, −∞)",
    |op| *op == Op::Map(Func::Select),
    choice,
);

fn choice(m: &mut Matcher, root: &Found) -> Outcome {
    either_side(|side| {
        let (kept, other, mut args) = (1 + side, 2 - side, root.args());
        (m.as_number(&args[other]) == Some(0.0)).or_miss()?;
        [args[kept]] = m.as_map(Func::Exp, &args[kept]).or_miss()?;
        args[other] = m.number(root.member.operation.dtype, f64::NEG_INFINITY);
        Ok(exp_of(m, Func::Select, &args))
    })
}

pub static PRODUCT: Rule = Rule::new(
    "exp-product",
    "exp a · exp b → exp(a + b); exp a / exp b → exp(a − b)",
    |op| matches!(op, Op::Map(Func::Mul | Func::Div)),
    product,
);

fn product(m: &mut Matcher, root: &Found) -> Outcome {
    let [a] = m.as_map(Func::Exp, &root.arg(0)).or_miss()?;
    let [b] = m.as_map(Func::Exp, &root.arg(1)).or_miss()?;
    Ok(exp_of(m, if *root.op() == Op::Map(Func::Mul) { Func::Add } else { Func::Sub }, &[a, b]))
}

pub static WEIGHT: Rule = Rule::new(
    "exp-weight",
    "w·exp s → exp(s + ln w), w a mask of 0 and 1, or constants that are not negative",
    |op| *op == Op::Map(Func::Mul),
    weight,
);

fn weight(m: &mut Matcher, root: &Found) -> Outcome {
    either_side(|side| {
        let ([score], factor) = (m.as_map(Func::Exp, &root.arg(side)).or_miss()?, root.arg(1 - side));
        // A factor of 0 keeps a NaN. So does adding −∞, whereas choosing −∞ would not.
        let bias = if let Some((condition, numbers @ ([1.0, 0.0] | [0.0, 1.0]))) = as_choice(m, &factor) {
            let [first, second] = numbers.map(|number| m.number(root.member.operation.dtype, number.ln()));
            m.apply(Func::Select, &[condition, first, second])
        } else {
            is_table_of_weights(m, &factor).or_miss()?;
            m.apply(Func::Log, &[factor])
        };
        Ok(exp_of(m, Func::Add, &[score, bias]))
    })
}

/// Whether the element is from a constant that has a logarithm throughout, such as a triangle of ones.
fn is_table_of_weights(m: &mut Matcher, at: &At) -> bool {
    let (at, weights) = (m.uncast(at), 0.0..f64::INFINITY);
    m.forms(&at).iter().any(|form| {
        matches!(form.op(), Op::Const(table) if table.0.scalars().all(|x| weights.contains(&x.to_f64())))
    })
}

pub static MAGNITUDE: Rule =
    Rule::new("exp-abs", "|exp s| → exp s", |op| *op == Op::Map(Func::Abs), magnitude);

fn magnitude(m: &mut Matcher, root: &Found) -> Outcome {
    let score: [At; 1] = m.as_map(Func::Exp, &root.arg(0)).or_miss()?;
    Ok(m.apply(Func::Exp, &score))
}

pub static POWER: Rule =
    Rule::new("exp-power", "bˢ → exp(s·ln b), b a number above 1", |op| *op == Op::Map(Func::Pow), power);

fn power(m: &mut Matcher, root: &Found) -> Outcome {
    let dtype = root.member.operation.dtype;
    let base = m.as_number(&root.arg(0)).filter(|&base| dtype.is_float() && base > 1.0 && base.is_finite());
    let scale = m.number(dtype, base.or_miss()?.ln());
    Ok(exp_of(m, Func::Mul, &[root.arg(1), scale]))
}

/// `exp func(args)`.
fn exp_of(m: &mut Matcher, func: Func, args: &[At]) -> At {
    let exponent = m.apply(func, args);
    m.apply(Func::Exp, &[exponent])
}
