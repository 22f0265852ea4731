//! The rule that makes one product of a sum of several, so that a fold can stream their sum.

use einfuse_ir::limits::Limit;
use einfuse_ir::{Contraction, Op};
use einfuse_plan::{Axis, Dim, Form, Func};

use super::products::as_scaled;
use crate::rewrite::matcher::{At, Found, Matcher, Product};
use crate::rewrite::rule::{OrMiss, Outcome, Rule};
use crate::rewrite::streaming::leads_to_product;

const TERMS: Limit = Limit::new(4, "sums and scales between two products", "add the products first");

pub static JOIN_DEPTHS: Rule = Rule::new(
    "join-depths",
    "contract(a, b) + c·contract(x, y) → contract(concat(a, c·x), concat(b, y)), for a fold to read",
    |op| matches!(op, Op::Map(Func::Add | Func::Sub)),
    join_depths,
);

/// A sum as large products and other terms, each with a factor.
#[derive(Default)]
struct Terms {
    products: Vec<(f64, Product)>,
    others: Vec<(f64, At)>,
}

/// Whether a product is large along both of its sides. The projections that a residual stream adds up are not.
fn makes_scores(m: &Matcher, product: &Contraction) -> bool {
    let sides = product.reads.iter().map(|read| {
        let own = (0..product.kept).filter(|&digit| !read.varies_along(digit));
        own.map(|digit| &product.extents[digit]).product::<Dim>()
    });
    m.egraph.streaming.may_pay(product, sides.min_by_key(Dim::generous).as_ref())
}

fn is_large(m: &Matcher, at: &At) -> bool {
    leads_to_product(m.egraph, at.class, |product| makes_scores(m, product))
}

fn join_depths(m: &mut Matcher, root: &Found) -> Outcome {
    let mut terms = Terms::default();
    (root.member.operation.dtype.is_float() && is_large(m, &root.arg(1)) && is_large(m, &root.arg(0)))
        .or_miss()?;
    terms.add(m, &root.arg(0), 1.0, 0);
    terms.add(m, &root.arg(1), if *root.op() == Op::Map(Func::Sub) { -1.0 } else { 1.0 }, 0);
    let Terms { products, others } = terms;
    let [(scale, first), _, ..] = &products[..] else { return None.or_miss() };
    let (dtype, all) = (m.dtype(&first.operands[0]), m.space.leaves(&[m.whole]));

    // Each product is turned so that its operands vary along what the first one's do.
    let mut sides: [Vec<At>; 2] = Default::default();
    for (factor, Product { operands, .. }) in &products {
        let [a, b] = operands.each_ref();
        let spans = [[a, b], [b, a]].map(|turned| {
            let span = |side: usize| m.joint_support(&[first.operands[side].clone(), turned[side].clone()]);
            [0, 1].map(span).iter().flatten().filter(|digit| all.contains(digit)).count()
        });
        let [mut a, b] = if spans[0] <= spans[1] { [a, b] } else { [b, a] }.map(At::clone);
        (m.dtype(&a) == dtype).or_miss()?;
        if factor != scale {
            let ratio = m.number(dtype, factor / scale);
            a = m.combine(Func::Mul, &a, &ratio);
        }
        sides[0].push(a);
        sides[1].push(b);
    }
    let depth: Dim = products.iter().map(|(_, product)| m.space.size(&product.summed)).sum();
    let depth = m.space.add(depth);
    let [a, b] = sides.map(|pieces| {
        let support = m.joint_support(&pieces);
        let rows: Vec<Axis> =
            m.space.leaves(&[m.whole]).into_iter().filter(|d| support.contains(d)).collect();
        let summed = products.iter().map(|(_, product)| &product.summed[..]);
        let args: Vec<_> =
            pieces.iter().zip(summed).map(|(at, own)| m.lay_out(at, &[&rows, own].concat())).collect();
        let digits = [&rows[..], &[depth]].concat();
        let class = m.add(Op::Concat(m.space.size(&rows)), &args, dtype, m.space.size(&digits));
        (rows.len() < m.space.leaves(&[m.whole]).len())
            .then(|| At { class, index: m.space.position(&digits) })
    });
    let joined = Product { summed: vec![depth], operands: [a.or_miss()?, b.or_miss()?] };
    let joined = m.contract(&[m.whole], &joined, Form::Plain);

    m.is_only_for_matching = true;
    let terms = [(*scale, joined)].into_iter().chain(others).map(|(factor, term)| {
        let (term, by) =
            (m.convert(&term, root.member.operation.dtype), m.number(root.member.operation.dtype, factor));
        if factor == 1.0 { term } else { m.combine(Func::Mul, &term, &by) }
    });
    let terms: Vec<At> = terms.collect();
    terms.into_iter().reduce(|sum, term| m.combine(Func::Add, &sum, &term)).or_miss()
}

impl Terms {
    fn add(&mut self, m: &mut Matcher, at: &At, factor: f64, depth: usize) {
        let term = m.uncast(at);
        if is_large(m, &term)
            && let Some(depth) = m.deeper(depth, TERMS)
        {
            let large = m
                .forms(&term)
                .into_iter()
                .find(|form| matches!(form.op(), Op::Contract(product) if makes_scores(m, product)));
            if let Some(product) = large.and_then(|form| m.open(&form, None)) {
                return self.products.push((factor, product));
            }
            if let Some((func, x, scale)) = as_scaled(m, &term)
                && let Some(scale) = m.as_number(&scale)
            {
                return self.add(
                    m,
                    &x,
                    if func == Func::Mul { factor * scale } else { factor / scale },
                    depth,
                );
            }
            for (func, sign) in [(Func::Add, 1.0), (Func::Sub, -1.0)] {
                if let Some([a, b]) = m.as_map(func, &term) {
                    self.add(m, &a, factor, depth);
                    return self.add(m, &b, sign * factor, depth);
                }
            }
        }
        self.others.push((factor, at.clone()));
    }
}
