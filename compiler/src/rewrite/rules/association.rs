//! The rule that regroups two products which have nothing between them.

use einfuse_ir::{Fold, Op};
use einfuse_plan::{Axis, DType, Form, Math};

use super::guards::as_probability;
use super::probabilities::without_dropout;
use super::products::as_scaled;
use crate::rewrite::matcher::{At, Found, Matcher, Product};
use crate::rewrite::rule::{OrMiss, Outcome, Rule, either_side, is_plain_product};

/// Regrouping must save this factor in arithmetic. Then it pays even if three readers shared the inner product.
const GAIN: i64 = 3;
/// A plain sum has to save more, since it shares a launch with its neighbours and a product does not.
const GAIN_OF_A_SUM: i64 = 8;

pub static ASSOCIATE: Rule = Rule::new(
    "associate",
    "contract(contract(a, b), x) → contract(a, contract(b, x)); Σ contract(a, b) → contract(a, Σ b)",
    |op| is_plain_product(op) || matches!(op, Op::Reduce(Fold::SUM, _)),
    associate,
)
.last();

fn associate(m: &mut Matcher, root: &Found) -> Outcome {
    // That precision would round the new intermediate to `f16`, whose range it may leave.
    (root.member.operation.dtype.is_float() && m.egraph.streaming.options.precision != Some(Math::F16))
        .or_miss()?;
    if let Some(row) = m.row_of(root) {
        return regroup(m, &row.element, None, &[row.digit]);
    }
    let Product { summed, operands } = m.open(root, None).or_miss()?;
    either_side(|side| regroup(m, &operands[side], Some(&operands[1 - side]), &summed))
}

/// `Σ inner·x` over `summed`, where `inner` is a product that may be scaled.
fn regroup(m: &mut Matcher, inner: &At, x: Option<&At>, summed: &[Axis]) -> Outcome {
    let inner = m.uncast(inner);
    let (inner, scale) = match as_scaled(m, &inner) {
        Some((func, unscaled, scale)) => (m.uncast(&unscaled), Some((func, scale))),
        None => (inner, None),
    };
    let form = m.form(&inner, is_plain_product).filter(|form| form.member.operation.dtype.is_float());
    let Product { summed: depth, operands } = form.and_then(|form| m.open(&form, None)).or_miss()?;
    operands.iter().chain(x).all(|operand| may_move(m, operand)).or_miss()?;
    // The first round may refine digits, so only the second one's results are comparable.
    operands.iter().chain(x).for_each(|operand| drop(m.support(operand)));
    let (supports, of_x) = (operands.each_ref().map(|operand| m.support(operand)), x.map(|x| m.support(x)));
    let (summed, of_x) = (m.space.leaves(summed), of_x.unwrap_or_default());

    either_side(|side| {
        let ([a, b], [of_a, of_b]) =
            ([side, 1 - side].map(|n| &operands[n]), [side, 1 - side].map(|n| &supports[n]));
        let (outside, inside): (Vec<Axis>, Vec<Axis>) = summed.iter().partition(|digit| of_a.contains(digit));
        let is_shared = |digit: &Axis| of_b.contains(digit) && (x.is_none() || of_x.contains(digit));
        let is_kept = |digit: &Axis| of_b.contains(digit) || of_x.contains(digit);
        (!inside.is_empty() && inside.iter().all(is_shared) && outside.iter().all(is_kept)).or_miss()?;

        let all = m.space.leaves(&[&[m.whole], &summed[..], &depth].concat());
        let work = |parts: &[&[Axis]], without: &[Axis]| {
            let is_counted =
                |digit: &&Axis| parts.iter().any(|part| part.contains(digit)) && !without.contains(digit);
            let extents = all.iter().filter(is_counted).map(|&digit| m.space.extent(digit).generous());
            extents.fold(1, i64::saturating_mul)
        };
        let before = work(&[of_a, of_b], &[]).saturating_add(work(&[&all], &m.space.leaves(&depth)));
        let after = work(&[of_b, &of_x], &[]).saturating_add(work(&[&all], &inside));
        (after <= before / if x.is_some() { GAIN } else { GAIN_OF_A_SUM }).or_miss()?;

        // The model never forms the new intermediate, so nothing says that it is within the range of `f16`.
        let types: Vec<DType> = [a, b].into_iter().chain(x).map(|at| m.dtype(at)).collect();
        types.iter().all(|own| own.computed() == types[0].computed()).or_miss()?;
        let dtype =
            if types.iter().all(|&own| own == DType::Bf16) { DType::Bf16 } else { types[0].computed() };
        let [a, b] = [a, b].map(|at| m.convert(at, dtype));
        let moved = match x.map(|x| m.convert(x, dtype)) {
            Some(x) => {
                let operands = [b, x];
                let mut kept = m.joint_support(&operands);
                kept.retain(|digit| !inside.contains(digit));
                m.contract(&kept, &Product { summed: inside, operands }, Form::Plain)
            }
            None => m.fold(Fold::SUM, &b, &inside),
        };
        let product = Product { summed: [&outside[..], &depth].concat(), operands: [a, moved] };
        let result = m.contract(&[m.whole], &product, Form::Plain);
        Ok(scale.as_ref().map_or(result.clone(), |(func, scale)| m.combine(*func, &result, scale)))
    })
}

/// A weight that is computed may be quantised, and stays packed only in its own product. A softmax belongs to its
/// attention.
fn may_move(m: &mut Matcher, operand: &At) -> bool {
    let operand = m.uncast(operand);
    if m.egraph.class(operand.class).is_fixed {
        return m.form(&operand, |op| matches!(op, Op::Const(_))).is_some();
    }
    let (undropped, _) = without_dropout(m, &operand);
    as_probability(m, &undropped).is_none()
}
