//! Rules that find contractions and tidy their operands.

use std::ops::RangeInclusive;

use einfuse_ir::limits::Limit;
use einfuse_ir::{Fold, Op};
use einfuse_plan::{Axis, DType, Form, Func};

use crate::rewrite::matcher::{At, Found, Matcher, Product};
use crate::rewrite::rule::{Miss, OrMiss, Outcome, Rule, either_side, is_plain_product};

/// Every way to split them in two is tried, so there cannot be many.
const FACTORS: Limit =
    Limit::new(6, "factors of a sum's terms", "multiply out the factors of each operand first");

/// The scales that may move out of a product. They include 1/√d for any head's width d.
const MILD_SCALES: RangeInclusive<f64> = 1.0 / 256.0..=256.0;

#[derive(Clone)]
struct Factor {
    element: At,
    divides: bool,
}

pub static SUM_OF_PRODUCTS: Rule = Rule::new(
    "sum-of-products",
    "Σ a·b → contract(a, b); Σ contract(a, b) → contract(a, b) over both sums",
    |op| matches!(op, Op::Reduce(Fold::SUM, _)),
    sum_of_products,
);

fn sum_of_products(m: &mut Matcher, root: &Found) -> Outcome {
    let row = m.row_of(root).or_miss()?;
    let product =
        longer_sum(m, &row.element, row.digit).map_or_else(|| two_factors(m, &row.element, row.digit), Ok)?;
    Ok(m.contract(&[m.whole], &product, Form::Plain))
}

/// A sum of contractions, when both of their operands take part in the outer sum too.
fn longer_sum(m: &mut Matcher, element: &At, digit: Axis) -> Option<Product> {
    let mut product = m.forms(element).iter().find_map(|form| m.open(form, None))?;
    let supports = product.operands.each_ref().map(|operand| m.support(operand));
    let shared = |leaf: &Axis| supports.iter().all(|support| support.contains(leaf));
    product.summed.insert(0, digit);
    m.space.leaves(&[digit]).iter().all(shared).then_some(product)
}

/// Splits a product into the two smallest groups of factors. One must be smaller than the whole, or this is
/// just a dot product for each row.
fn two_factors(m: &mut Matcher, element: &At, digit: Axis) -> Outcome<Product> {
    let (factors, has_more) = factors(m, element, &[m.whole, digit]);
    // The first round may refine digits, so only the second one's results are comparable.
    factors.iter().for_each(|factor| drop(m.support(&factor.element)));
    let supports: Vec<Vec<Axis>> = factors.iter().map(|factor| m.support(&factor.element)).collect();
    let (all, summed) = (m.space.leaves(&[m.whole, digit]), m.space.leaves(&[digit]));
    let members = |group: u32| (0..factors.len()).filter(move |n| group >> n & 1 == 1);
    let price = |group: u32| {
        let mut digits = all.clone();
        digits.retain(|digit| members(group).any(|n| supports[n].contains(digit)));
        let usable =
            members(group).any(|n| !factors[n].divides) && digits.iter().any(|digit| summed.contains(digit));
        let work = m.space.size(&digits).generous().saturating_mul(group.count_ones().into());
        usable.then_some((work, digits.len() < all.len()))
    };
    let everything = (1 << factors.len()) - 1;
    let splits = (1..everything).step_by(2).filter_map(|group| {
        let (first, second) = (price(group)?, price(everything ^ group)?);
        (first.1 || second.1).then_some((first.0.saturating_add(second.0), group))
    });
    let (_, group) = splits
        .min()
        .ok_or_else(|| if has_more { Miss::at_limit(m.root, FACTORS) } else { Miss::NotThePattern })?;
    // Two factors that the model never multiplies by themselves may leave the range of `f16`.
    let is_new = |group: u32| members(group).filter(|&n| !supports[n].is_empty()).count() > 1;
    let dtype = match m.dtype(element) {
        DType::F16 if is_new(group) || is_new(everything ^ group) => DType::F32,
        own => own,
    };
    let operands = [group, everything ^ group].map(|group| {
        let mut group: Vec<&Factor> = members(group).map(|n| &factors[n]).collect();
        group.sort_by_key(|factor| factor.divides);
        let first = m.convert(&group[0].element, dtype);
        group[1..].iter().fold(first, |product, factor| {
            m.combine(if factor.divides { Func::Div } else { Func::Mul }, &product, &factor.element)
        })
    });
    Ok(Product { summed: vec![digit], operands })
}

/// Flattens the multiplications and divisions that are done at every point of `digits`, and says whether the
/// limit left some unflattened.
fn factors(m: &mut Matcher, element: &At, digits: &[Axis]) -> (Vec<Factor>, bool) {
    let mut factors = vec![Factor { element: element.clone(), divides: false }];
    let mut next = 0;
    while next < factors.len() {
        let Factor { element, divides } = factors[next].clone();
        let is_whole = m.support(&element).len() == m.space.leaves(digits).len();
        let quotient =
            |m: &mut Matcher| m.as_map(Func::Div, &element).filter(|_| m.dtype(&element).is_float());
        let parts =
            m.as_map(Func::Mul, &element).map(|ab| (ab, false)).or_else(|| Some((quotient(m)?, true)));
        match parts.filter(|_| is_whole && !divides) {
            Some(_) if factors.len() == FACTORS.most => return (factors, true),
            Some(([a, b], divides)) => {
                factors[next].element = a;
                factors.insert(next + 1, Factor { element: b, divides });
            }
            None => next += 1,
        }
    }
    (factors, false)
}

pub static NO_SUM: Rule = Rule::new(
    "no-sum",
    "contract(a, b) over nothing → a·b",
    |op| matches!(op, Op::Contract(product) if product.kept == product.extents.len()),
    no_sum,
);

fn no_sum(m: &mut Matcher, root: &Found) -> Outcome {
    let product = m.open(root, None).or_miss()?;
    Ok(m.apply(Func::Mul, &product.operands))
}

pub static SCALAR_OUT: Rule = Rule::new(
    "scalar-out",
    "contract(c·a, b) → c·contract(a, b); contract(c, b) → c·Σ b",
    is_plain_product,
    scalar_out,
);

fn scalar_out(m: &mut Matcher, root: &Found) -> Outcome {
    root.member.operation.dtype.is_float().or_miss()?;
    let product = m.open(root, None).or_miss()?;
    either_side(|side| {
        let (operand, other) = (&product.operands[side], &product.operands[1 - side]);
        if is_safe_scale(m, operand) {
            let sum = m.fold(Fold::SUM, other, &product.summed);
            return Ok(if m.as_number(operand) == Some(1.0) {
                sum
            } else {
                m.combine(Func::Mul, &sum, operand)
            });
        }
        // A scaled weight is folded once, which is better still.
        (!m.egraph.class(operand.class).is_fixed).or_miss()?;
        let (func, unscaled, scale) = as_scaled(m, operand).or_miss()?;
        // A scale may be what keeps an operand, or the product, within the range of `f16`. An attention has its
        // scores in `f32`, so it can still use this form.
        m.as_number(&scale).is_none_or(|scale| MILD_SCALES.contains(&scale.abs())).or_miss()?;
        m.is_only_for_matching = root.member.operation.dtype == DType::F16;
        let mut product = product.clone();
        product.operands[side] = m.convert(&unscaled, m.dtype(operand));
        let inner = m.contract(&[m.whole], &product, Form::Plain);
        Ok(m.combine(func, &inner, &scale))
    })
}

/// The function, the other operand and the scalar, if the element is multiplied or divided by one.
pub fn as_scaled(m: &mut Matcher, at: &At) -> Option<(Func, At, At)> {
    [(Func::Mul, 1), (Func::Mul, 0), (Func::Div, 1)].into_iter().find_map(|(func, position)| {
        let operands: [At; 2] = m.as_map(func, at)?;
        is_safe_scale(m, &operands[position])
            .then(|| (func, operands[1 - position].clone(), operands[position].clone()))
    })
}

/// Zero and the infinities do not distribute over a sum.
fn is_safe_scale(m: &mut Matcher, at: &At) -> bool {
    m.is_scalar(at) && m.as_number(at).is_none_or(f64::is_normal)
}
