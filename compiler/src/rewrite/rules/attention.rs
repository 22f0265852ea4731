//! The rule that finds attention: a product that sums over exactly what a softmax normalises, where the scores
//! are any pointwise function of another product.

use std::sync::Arc;

use egg::Id;
use einfuse_ir::limits::Limit;
use einfuse_ir::{Attention, Fold, Op, Part, ScoreOp};
use einfuse_plan::{Affine, Axis, DType, Dim, Func};
use rustc_hash::FxHashMap;

use super::guards::{Probability, as_probability};
use super::probabilities::without_dropout;
use crate::rewrite::egraph::Operation;
use crate::rewrite::matcher::{At, Found, Matcher, Product};
use crate::rewrite::rule::{Miss, OrMiss, Outcome, Rule, either_side, is_plain_product};

const MODIFIERS: Limit = Limit::new(48, "operations in a row on the scores", "simplify them");

pub static ATTENTION: Rule = Rule::new(
    "attention",
    "contract(softmax s, v) → attention(q, k, v, f), s = f(contract(q, k)); max s, lse s → its statistics",
    is_plain_product,
    recognise,
);

fn recognise(m: &mut Matcher, root: &Found) -> Outcome {
    let outer = m.open(root, None).or_miss()?;
    either_side(|side| {
        let (probability, dropout) = without_dropout(m, &outer.operands[side]);
        let Probability { softmax, cleared } = as_probability(m, &probability).or_miss()?;
        let near = |reason: &str| Miss::Near { subject: softmax.member.id, reason: reason.into() };
        let value = m.base(&outer.operands[1 - side]);
        let row = softmax_row(m, &softmax, &outer.summed, &value).map_err(near)?;

        let mut modifier = Modifier::over(&outer.summed);
        modifier.trace(m, &softmax.arg(0), 0);
        let (_, inner) = modifier
            .product
            .take()
            .ok_or_else(|| near("its scores do not come from a product of queries and keys"))?;
        let accumulator = m.dtype(&value).computed();
        if [&inner.operands[0]].into_iter().chain(&dropout).any(|at| m.dtype(at).computed() != accumulator) {
            return Err(near(
                "its two products are computed in types of different widths, which no kernel does",
            ));
        }
        let is_converted = softmax.member.operation.dtype.computed() != accumulator;
        let only_widens = matches!(modifier.ops.last(), Some((ScoreOp::Apply(Func::Cast(_), _), _)));
        if is_converted && softmax.member.operation.dtype == DType::F64 && !only_widens {
            return Err(near(
                "its scores are worked on in f64, but its products are not, which no kernel does",
            ));
        }
        if is_converted {
            modifier.push(
                ScoreOp::Apply(Func::Cast(accumulator), [modifier.ops.len() - 1].into_iter().collect()),
                accumulator,
            );
        }

        let operands = inner.operands.iter().chain([&value]).chain(&modifier.operands).chain(&dropout);
        let operands: Vec<At> = operands.map(|operand| m.base(operand)).collect();
        let dropout = dropout.as_ref().map(|_| operands.len() - 1);
        let roles = describe(m, &operands, [&outer.summed, &inner.summed], &row);
        let attention = Attention {
            has_values: true,
            score: modifier.ops.len() - 1,
            code: modifier.ops,
            cleared,
            dropout,
            ..roles
        };
        let is_per_score = |read: &Affine| attention.width.iter().all(|&digit| !read.varies_along(digit));
        if !attention.reads[3..].iter().all(is_per_score) {
            return Err(near("its probabilities are masked differently for each value"));
        }
        let classes: Vec<Id> = operands.iter().map(|operand| operand.class).collect();
        let Operation { dtype, len, .. } = &*root.member.operation;
        let kernel = m.add(Op::Attention(Arc::new(attention)), &classes, *dtype, len.clone());
        if !is_converted {
            share_statistics(m, kernel, &softmax, &row);
        }
        Ok(At {
            class: m.add(Op::Get(Part::Output), &[kernel], *dtype, len.clone()),
            index: root.index.clone(),
        })
    })
}

/// The number of the softmax's row, provided that the product sums over exactly one row.
fn softmax_row(m: &mut Matcher, softmax: &Found, keys: &[Axis], value: &At) -> Result<Affine, &'static str> {
    const TANGLED: &str = "its rows are cut or reshaped on the way to the next product";
    let Op::Softmax(length) = softmax.op() else { return Err(TANGLED) };
    let (row, column) = m.space.divide(&softmax.index, length).ok_or(TANGLED)?;
    let normalised = m
        .space
        .as_permutation(&column, length)
        .ok_or("the next product reads only a part of each of its rows")?;
    let (keys, row) = (m.space.leaves(keys), m.space.normal(&row));
    let kept: Vec<Axis> = normalised.iter().copied().filter(|digit| !keys.contains(digit)).collect();
    if kept.is_empty() && keys.len() == normalised.len() && keys.iter().all(|&key| !row.varies_along(key)) {
        Ok(row)
    } else if kept.is_empty() {
        Err("the next product sums over more than the keys that the softmax runs over")
    } else if kept.len() < normalised.len() {
        Err("the softmax runs over more than the keys that the next product sums over")
    } else if m.varies_along(value, &kept) {
        Err("the softmax runs over the batch or heads, but the next product sums over keys")
    } else {
        let scores = product_behind(m, &softmax.arg(0), &keys);
        Err(match scores.filter(|scores| !mixes_heads(m, scores, &kept)) {
            Some(_) => "the softmax runs over queries, but the next product sums over keys",
            None => "the next product sums over another axis than the softmax runs over, such as the heads",
        })
    }
}

/// The product that an element is a pointwise function of, if only its second operand varies along `keys`.
fn product_behind(m: &mut Matcher, at: &At, keys: &[Axis]) -> Option<Product> {
    let mut modifier = Modifier::over(keys);
    modifier.trace(m, at, 0);
    modifier.product.map(|(_, product)| product)
}

/// Whether a product sums over the heads of an earlier product of queries and keys, as talking heads do.
fn mixes_heads(m: &mut Matcher, product: &Product, keys: &[Axis]) -> bool {
    product_behind(m, &product.operands[0], keys)
        .is_some_and(|scores| scores.operands.iter().all(|operand| m.varies_along(operand, &product.summed)))
}

/// The scores as a scalar expression of one product and other operands.
#[derive(Default)]
struct Modifier {
    keys: Vec<Axis>,
    ops: Vec<(ScoreOp, DType)>,
    operands: Vec<At>,
    /// The product's element, and its operands with the queries first.
    product: Option<(At, Product)>,
    traced: FxHashMap<At, Option<usize>>,
}

impl Modifier {
    fn over(keys: &[Axis]) -> Self {
        Self { keys: keys.to_vec(), ..Self::default() }
    }

    /// The operation that computes an element, if that depends on the product.
    fn trace(&mut self, m: &mut Matcher, at: &At, depth: usize) -> Option<usize> {
        let base = m.base(at);
        let at = At { class: base.class, index: m.space.normal(&base.index) };
        if m.egraph.class(at.class).is_fixed
            || !m.space.leaves(&self.keys).iter().all(|&key| at.index.varies_along(key))
        {
            return None;
        }
        if let Some(&known) = self.traced.get(&at) {
            return known;
        }
        self.traced.insert(at.clone(), None);
        let op = m.forms(&at).iter().find_map(|form| match form.op() {
            Op::Contract(_) => self.accept_product(m, form).then_some(ScoreOp::Product),
            Op::Map(func) if let Some(depth) = m.deeper(depth, MODIFIERS) => {
                self.trace_map(m, *func, &form.args(), depth)
            }
            _ => None,
        });
        let position = op.map(|op| self.push(op, m.dtype(&at)));
        self.traced.insert(at, position);
        position
    }

    fn trace_map(&mut self, m: &mut Matcher, func: Func, args: &[At], depth: usize) -> Option<ScoreOp> {
        let mut traced: Vec<Option<usize>> = args.iter().map(|arg| self.trace(m, arg, depth)).collect();
        if func.is_discontinuous() {
            // A threshold such as a row's k-th score must meet the stored scores, since the kernel's differ in rounding.
            args.iter().zip(&traced).all(|(arg, op)| op.is_some() || is_given(m, arg)).then_some(())?;
            let dtype = m.dtype(&args[0]);
            for op in traced.iter_mut().flatten().filter(|_| dtype.is_half()) {
                *op = self.push(ScoreOp::Apply(Func::Cast(dtype), [*op].into_iter().collect()), dtype);
            }
        }
        traced.iter().any(Option::is_some).then(|| {
            let inputs = args.iter().zip(traced).map(|(arg, traced)| {
                traced.unwrap_or_else(|| {
                    self.operands.push(arg.clone());
                    self.push(ScoreOp::Operand(2 + self.operands.len()), m.dtype(arg))
                })
            });
            ScoreOp::Apply(func, inputs.collect())
        })
    }

    /// Takes the first product of which only one operand varies along the keys.
    fn accept_product(&mut self, m: &mut Matcher, form: &Found) -> bool {
        if let Some((chosen, _)) = &self.product {
            return m.egraph.find(chosen.class) == m.egraph.find(form.member.id)
                && m.space.equal(&chosen.index, &form.index);
        }
        let Some(mut product) = m.open(form, None).filter(|_| form.member.operation.dtype.is_float()) else {
            return false;
        };
        if m.varies_along(&product.operands[0], &self.keys) {
            product.operands.swap(0, 1);
        }
        self.product = (!m.varies_along(&product.operands[0], &self.keys)).then(|| (form.at(), product));
        self.product.is_some()
    }

    fn push(&mut self, op: ScoreOp, dtype: DType) -> usize {
        self.ops.push((op, dtype));
        self.ops.len() - 1
    }
}

/// Whether an element is a constant or an input, and so cannot have been computed from the scores.
fn is_given(m: &mut Matcher, at: &At) -> bool {
    let at = m.uncast(at);
    m.egraph.class(at.class).is_fixed || m.forms(&at).iter().any(|form| matches!(form.op(), Op::Input(_)))
}

/// Gives each digit its role, from which operands vary along it.
fn describe(m: &Matcher, operands: &[At], [keys, depth]: [&[Axis]; 2], row: &Affine) -> Attention {
    let (mut reads, mut row): (Vec<Affine>, _) =
        (operands.iter().map(|operand| operand.index.clone()).collect(), row.clone());
    let mut affines: Vec<_> = reads.iter_mut().chain([&mut row]).collect();
    let digits = m.space.compact([&[m.whole], keys, depth], &mut affines, true);
    let [kept, keys, depth] = digits.roles;
    let (rows, width): (Vec<Axis>, Vec<Axis>) = kept.iter().partition(|&&digit| row.varies_along(digit));
    let (batch, queries) =
        rows.iter().partition(|&&digit| reads[1].varies_along(digit) || reads[2].varies_along(digit));
    Attention { extents: digits.extents, batch, queries, width, keys, depth, reads, ..Attention::default() }
}

/// Offers the kernel's row statistics in place of any reductions of the same scores that the model has.
fn share_statistics(m: &mut Matcher, kernel: Id, softmax: &Found, row: &Affine) -> Option<()> {
    let Operation { op: Op::Softmax(length), dtype, len } = &*softmax.member.operation else { return None };
    let (scores, count) = (softmax.member.args[0], len.div_exact(length)?);
    let order = m.space.as_permutation(row, &count)?;
    let find = |m: &Matcher, op: Op, len: &Dim, args: &[Id]| {
        let dtype = if let Op::Map(func) = op { func.result_type(*dtype) } else { *dtype };
        m.egraph.lookup(&Operation { op, dtype, len: len.clone() }, args)
    };
    let fold = |m: &Matcher, fold: Fold, of: Id| find(m, Op::Reduce(fold, length.clone()), &count, &[of]);
    let (max, total) = (fold(m, Fold::MAX, scores), fold(m, Fold::LogSumExp, scores));
    max.or(total)?;

    let mut stored = m.space.leaves(&[m.whole]);
    stored.retain(|digit| order.contains(digit));
    let [row_max, log_sum] = [Part::RowMax, Part::RowLogSum].map(|part| At {
        class: m.add(Op::Get(part), &[kernel], dtype.computed(), count.clone()),
        index: m.space.position(&stored),
    });
    let offer = |m: &mut Matcher, class: Id, statistic: &At| {
        let statistic = m.convert(statistic, *dtype);
        let laid_out = m.lay_out(&statistic, &order);
        m.egraph.union(class, laid_out, ATTENTION.name);
    };
    if let Some(total) = total {
        let sum = m.combine(Func::Add, &row_max, &log_sum);
        offer(m, total, &sum);
    }
    // The backward kernels know the gradient of the log-sum-exp, but not that of its two parts.
    let max = max.filter(|_| !m.egraph.is_for_gradients)?;
    let column = m.space.add(length.clone());
    let digits = [&order[..], &[column]].concat();
    let spread = m.lay_out(&At { class: max, index: row.clone() }, &digits);
    // The kernel rounds its scores otherwise than a product that stores them, so none of those need equal its maximum.
    let is_compared = |func| {
        [[scores, spread], [spread, scores]].iter().any(|args| find(m, Op::Map(func), len, args).is_some())
    };
    if ![Func::Eq, Func::Le, Func::Lt].into_iter().any(is_compared) {
        offer(m, max, &row_max);
    }

    let shifted = find(m, Op::Map(Func::Sub), len, &[scores, spread])?;
    // The shifted scores are NaN where the maximum is infinite, and m − m keeps that.
    let zero = m.combine(Func::Sub, &row_max, &row_max);
    let log_sum = m.combine(Func::Add, &log_sum, &zero);
    if let Some(class) = fold(m, Fold::LogSumExp, shifted) {
        offer(m, class, &log_sum);
    }
    let class = fold(m, Fold::SUM, find(m, Op::Map(Func::Exp), len, &[shifted])?)?;
    let sum = m.apply(Func::Exp, &[log_sum]);
    offer(m, class, &sum);
    Some(())
}
