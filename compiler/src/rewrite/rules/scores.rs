//! Follows an element back to a product, and makes a streamed fold of what lies between them.

use std::sync::Arc;

use egg::Id;
use einfuse_ir::limits::Limit;
use einfuse_ir::{Attention, Fold, Op, Part, RowSum, ScoreOp};
use einfuse_plan::{Affine, Axis, DType, Dim, FoldKind, Func};
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::folds::FOLD_SLICE;
use super::joins::as_one_product;
use crate::draft::Draft;
use crate::rewrite::matcher::{At, Found, Matcher, Product, Row};
use crate::rewrite::rule::{Miss, OrMiss, Outcome};
use crate::rewrite::streaming::leads_to_product;

const MODIFIERS: Limit = Limit::new(48, "operations in a row on the scores", "simplify them");
/// What a softmax counts as towards that limit. Its scores are traced twice, so few may nest.
const SOFTMAX_DEPTH: usize = 8;

/// The product that a trace is looking for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sought {
    /// Any of which only one operand varies along the keys.
    Attention,
    /// A large one, with some digit of the keys that only one operand varies along.
    Fold,
    /// Any large one.
    Large,
}

/// Elements as scalar code on one product and on other operands.
pub struct Scores {
    sought: Sought,
    keys: Vec<Axis>,
    /// An operand's number is its position in `operands`.
    pub code: Vec<(ScoreOp, DType)>,
    pub operands: Vec<At>,
    /// The product's element, and its operands with the queries first.
    pub product: Option<(At, Product)>,
    traced: IndexMap<At, Option<usize>, FxBuildHasher>,
}

/// A fold that has been added to the e-graph.
pub struct Streamed {
    kernel: Id,
    /// The digits that its output runs over, and those that its statistics do.
    kept: Vec<Axis>,
    rows: Vec<Axis>,
    /// The digits that were to be folded but are not keys, and so are left to a reduction of its results.
    pub unfolded: Vec<Axis>,
}

impl Streamed {
    pub fn part(&self, m: &mut Matcher, part: Part) -> At {
        let own = m.egraph.operation(self.kernel).dtype;
        let (digits, dtype) = match part {
            Part::Output => (&self.kept, own),
            Part::ArgMax => (&self.rows, DType::I64),
            _ => (&self.rows, own.computed()),
        };
        At {
            class: m.add(Op::Get(part), &[self.kernel], dtype, m.space.size(digits)),
            index: m.space.position(digits),
        }
    }
}

impl Scores {
    pub fn over(keys: &[Axis], sought: Sought) -> Self {
        let (code, operands, product, traced) = Default::default();
        Self { sought, keys: keys.to_vec(), code, operands, product, traced }
    }

    /// The operation that computes an element, if that depends on the product.
    pub fn trace(&mut self, m: &mut Matcher, at: &At, depth: usize) -> Option<usize> {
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
        let may_normalise = self.sought != Sought::Attention;
        let op = m.forms(&at).iter().find_map(|form| match form.op() {
            Op::Contract(_) => self.accept_product(m, form).then_some(ScoreOp::Product),
            Op::Softmax(length) if may_normalise => {
                let (number, _) = m.space.divide(&form.index, length)?;
                let statistics = statistics(m, form.member.args[0], length, &number, depth)?;
                let exponent = self.trace_normalised(m, &form.arg(0), statistics, depth)?;
                let exponent = self.push(exponent, m.dtype(&at).computed());
                Some(ScoreOp::Apply(Func::Exp, [exponent][..].into()))
            }
            Op::Map(Func::Sub)
                if may_normalise && let Some((x, statistics)) = as_log_softmax(m, &form.at(), depth) =>
            {
                self.trace_normalised(m, &x, statistics, depth)
            }
            Op::Map(func) if let Some(depth) = m.deeper(depth, MODIFIERS) => {
                self.trace_map(m, *func, &form.args(), depth)
            }
            Op::Concat(_) | Op::View(_) if may_normalise => {
                let depth = m.deeper(depth + SOFTMAX_DEPTH, MODIFIERS)?;
                let class = as_one_product(m, form, depth)?;
                let joined = self.trace(m, &At { class, index: form.index.clone() }, depth)?;
                Some(self.code[joined].0.clone())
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
                *op = self.apply(Func::Cast(dtype), &[*op]);
            }
        }
        traced.iter().any(Option::is_some).then(|| {
            let inputs =
                args.iter().zip(traced).map(|(arg, traced)| traced.unwrap_or_else(|| self.read(m, arg)));
            ScoreOp::Apply(func, inputs.collect())
        })
    }

    /// `(x − max) − log_sum`.
    fn trace_normalised(
        &mut self,
        m: &mut Matcher,
        x: &At,
        statistics: [At; 2],
        depth: usize,
    ) -> Option<ScoreOp> {
        let x = self.trace(m, x, depth + SOFTMAX_DEPTH)?;
        let [max, log_sum] = statistics.map(|statistic| self.read(m, &statistic));
        Some(ScoreOp::Apply(Func::Sub, [self.apply(Func::Sub, &[x, max]), log_sum][..].into()))
    }

    /// Takes the first product that is of the kind sought.
    fn accept_product(&mut self, m: &mut Matcher, form: &Found) -> bool {
        if let Some((chosen, _)) = &self.product {
            return m.egraph.find(chosen.class) == m.egraph.find(form.member.id)
                && m.space.equal(&chosen.index, &form.index);
        }
        let is_large =
            matches!(form.op(), Op::Contract(product) if m.egraph.streaming.may_pay(product, None));
        if !form.member.operation.dtype.is_float() || !(is_large || self.sought == Sought::Attention) {
            return false;
        }
        let Some(mut product) = m.open(form, None) else { return false };
        // The first round may refine digits, so only the second one's results are comparable.
        product.operands.iter().for_each(|operand| drop(m.support(operand)));
        let [a, b] = product.operands.each_ref().map(|operand| m.support(operand));
        let keys = m.space.leaves(&self.keys);
        let has_none = |support: &[Axis]| !keys.iter().any(|key| support.contains(key));
        let swaps = match self.sought {
            Sought::Attention => [&a, &b].iter().position(|support| has_none(support)).map(|side| side == 1),
            Sought::Fold => {
                keys.iter().rfind(|key| a.contains(key) != b.contains(key)).map(|key| a.contains(key))
            }
            Sought::Large => Some(false),
        };
        if swaps == Some(true) {
            product.operands.swap(0, 1);
        }
        self.product = swaps.map(|_| (form.at(), product));
        self.product.is_some()
    }

    pub fn push(&mut self, op: ScoreOp, dtype: DType) -> usize {
        self.code.push((op, dtype));
        self.code.len() - 1
    }

    pub fn apply(&mut self, func: Func, args: &[usize]) -> usize {
        self.push(ScoreOp::Apply(func, args.into()), func.result_type(self.code[args[args.len() - 1]].1))
    }

    pub fn read(&mut self, m: &Matcher, at: &At) -> usize {
        self.operands.push(at.clone());
        self.push(ScoreOp::Operand(self.operands.len() - 1), m.dtype(at))
    }

    /// Counts what another trace passed through among the classes that this one does away with.
    pub fn replaces(&mut self, other: &Self) {
        self.traced
            .extend(other.traced.iter().filter(|(_, op)| op.is_some()).map(|(at, op)| (at.clone(), *op)));
    }

    /// The classes that streaming does away with.
    pub fn classes(&self) -> Vec<Id> {
        self.traced.iter().filter(|(_, op)| op.is_some()).map(|(at, _)| at.class).collect()
    }

    /// `fold` with this code, on these matrices. Its reads are on the matcher's digits.
    pub fn draft(&self, m: &mut Matcher, fold: Attention, matrices: &[&At]) -> Draft<Id> {
        let mut draft = Draft { fold, args: Vec::new() };
        for operand in matrices.iter().copied().chain(&self.operands) {
            let At { class, index } = apart_from_scores(m, operand);
            draft.add_operand(class, index);
        }
        let moved = |(op, dtype): &(ScoreOp, DType)| match op {
            ScoreOp::Operand(n) => (ScoreOp::Operand(n + matrices.len()), *dtype),
            op => (op.clone(), *dtype),
        };
        draft.fold.code = self.code.iter().map(moved).collect();
        draft
    }

    /// The code as ordinary nodes, on another element in place of the product, and gives the operation `result`.
    pub fn rebuild(&self, m: &mut Matcher, result: usize, product: &At, operands: &[At]) -> Option<At> {
        let mut values: Vec<At> = Vec::new();
        for (op, _) in &self.code[..=result] {
            let value = match op {
                ScoreOp::Product => product.clone(),
                ScoreOp::Operand(n) => operands[*n].clone(),
                ScoreOp::Apply(func, args) => {
                    m.apply(*func, &args.iter().map(|&arg| values[arg].clone()).collect::<Vec<_>>())
                }
                ScoreOp::Number(_) | ScoreOp::Lookup(..) => return None,
            };
            let dtype = m.dtype(&value);
            values.push(if dtype.is_half() { m.convert(&value, DType::F32) } else { value });
        }
        values.pop()
    }

    /// Adds the fold of the operation `score` over the keys, for each point of `kept`, if that pays.
    pub fn stream(
        &self,
        m: &mut Matcher,
        (kind, score): (FoldKind, usize),
        sums: Vec<RowSum>,
        value: Option<&At>,
        kept: Axis,
    ) -> Outcome<Streamed> {
        let (_, Product { summed: depth, operands: [q, k] }) = self.product.as_ref().or_miss()?;
        let matrices: Vec<&At> = [q, k].into_iter().chain(value).collect();
        let dtype = m.dtype(value.unwrap_or(q));
        let fold = Attention { fold: kind, has_values: value.is_some(), score, sums, ..Attention::default() };
        let mut draft = self.draft(m, fold, &matrices);

        let reads: Vec<Affine> = draft.fold.reads.iter().map(|read| m.space.normal(read)).collect();
        let is_key = |&digit: &Axis| reads[1].varies_along(digit) && !reads[0].varies_along(digit);
        let (keys, unfolded): (Vec<Axis>, Vec<Axis>) =
            m.space.leaves(&self.keys).into_iter().partition(is_key);
        let kept = [m.space.leaves(&[kept]), unfolded.clone()].concat();
        let is_row = |&digit: &Axis| {
            value.is_none() || reads.iter().enumerate().any(|(n, read)| n != 2 && read.varies_along(digit))
        };
        let rows: Vec<Axis> = kept.iter().copied().filter(is_row).collect();
        draft.assign_roles(&m.space, [&kept, &keys, depth], m.space.position(&rows));

        let weights: Vec<&At> =
            matrices.iter().copied().filter(|at| m.egraph.class(at.class).is_fixed).collect();
        m.egraph.streaming.pays(&draft.fold, !weights.is_empty()).or_miss()?;
        let near = |m: &Matcher, reason: &str| Miss::Near { subject: m.root, reason: reason.into() };
        if weights.into_iter().any(|weight| is_quantised(m, weight)) {
            return Err(near(m, "its weight is quantised, and only an ordinary product keeps it packed"));
        }
        let results = draft.fold.sums.iter().map(|sum| sum.term).chain([score]);
        if results.map(|op| self.code[op].1).chain([m.dtype(q)]).any(|own| own.computed() != dtype.computed())
        {
            return Err(near(
                m,
                "it is computed in another width of type than its product, which no kernel does",
            ));
        }
        let is_other_product = |n: usize| {
            draft.fold.sides_of(n) == [true; 2]
                && leads_to_product(m.egraph, draft.args[n], |other| m.egraph.streaming.may_pay(other, None))
        };
        if (matrices.len()..draft.args.len()).any(is_other_product) {
            return Err(near(
                m,
                "it reads a second product, or compares the first with a computed threshold, so a matrix is stored",
            ));
        }
        let kernel = m.add(Op::Attention(Arc::new(draft.fold)), &draft.args, dtype, m.space.size(&kept));
        m.egraph.streamed.insert(kernel, self.classes());
        Ok(Streamed { kernel, kept, rows, unfolded })
    }
}

/// The element where it is first computed, unless that is a large product of which a slice, such as the diagonal, has
/// been computed by itself.
fn apart_from_scores(m: &mut Matcher, at: &At) -> At {
    let mut aliases = m.aliases(at).into_iter();
    let Some(slice) =
        aliases.find(|alias| m.egraph.class(alias.class).rewritten_by.contains(&FOLD_SLICE.name))
    else {
        return m.base(at);
    };
    // A slice that is broadcast has become a view of a smaller class.
    let unspread = m.egraph.class(slice.class).members.iter().find_map(|&id| {
        let member = m.egraph.member(id);
        let Op::View(view) = &member.operation.op else { return None };
        let is_smaller = m.egraph.operation(member.args[0]).len.generous() < member.operation.len.generous();
        (is_smaller && !view.is_padded()).then_some(())?;
        Some(At { class: member.args[0], index: m.space.pull(&slice.index, view)?.0 })
    });
    unspread.unwrap_or(slice)
}

/// Whether an element is a constant or an input, and so cannot have been computed from the scores.
fn is_given(m: &mut Matcher, at: &At) -> bool {
    let at = m.uncast(at);
    m.egraph.class(at.class).is_fixed || m.forms(&at).iter().any(|form| matches!(form.op(), Op::Input(_)))
}

/// Whether a weight is decoded, or scaled as one is from its levels.
fn is_quantised(m: &mut Matcher, weight: &At) -> bool {
    let weight = m.uncast(weight);
    m.form(&weight, |op| matches!(op, Op::Decode(_) | Op::Map(Func::Mul))).is_some()
}

/// The shift and the log-sum of the softmax of row `number` of `scores`, from a fold of their own.
fn statistics(m: &mut Matcher, scores: Id, length: &Dim, number: &Affine, depth: usize) -> Option<[At; 2]> {
    let depth = m.deeper(depth + SOFTMAX_DEPTH, MODIFIERS)?;
    let rows = m.egraph.operation(scores).len.div_exact(length)?;
    let [rows, column] = [rows, length.clone()].map(|extent| m.space.add(extent));
    let mut traced = Scores::over(&[column], Sought::Fold);
    let score = traced.trace(m, &At { class: scores, index: m.space.position(&[rows, column]) }, depth)?;
    let fold = traced.stream(m, (FoldKind::Softmax, score), Vec::new(), None, rows).ok()?;
    fold.unfolded.is_empty().then_some(())?;
    let [max, log_sum] = [Part::RowMax, Part::RowLogSum].map(|part| fold.part(m, part));
    // The shifted scores are NaN where the maximum is infinite, and m − m keeps that.
    let zero = m.combine(Func::Sub, &max, &max);
    let log_sum = m.combine(Func::Add, &log_sum, &zero);
    Some([max, log_sum].map(|statistic| At { class: m.lay_out(&statistic, &[rows]), index: number.clone() }))
}

/// `x` and the [`statistics`] of its row, if the element is `(x − max x) − lse(x − max x)`.
pub fn as_log_softmax(m: &mut Matcher, at: &At, depth: usize) -> Option<(At, [At; 2])> {
    let [shifted, total] = m.as_map(Func::Sub, at)?;
    let row = m.as_fold(Fold::LogSumExp, &total)?;
    let ([x, _], [along, shift]) = (m.as_map(Func::Sub, &shifted)?, m.as_map(Func::Sub, &row.element)?);
    let shift = m.as_map(Func::Detach, &shift).map_or(shift, |[max]| max);
    let of_max = folded_row(m, Fold::MAX, &shift, &along, row.digit)?;
    m.locate(&shifted, &row)?;
    let length = m.space.extent(row.digit).clone();
    let (number, _) = m.space.divide(&of_max.start, &length)?;
    Some((x, statistics(m, of_max.element.class, &length, &number, depth)?))
}

/// The row that `result` folds, if that is this fold of `element` along `digit`.
pub fn folded_row(m: &mut Matcher, fold: Fold, result: &At, element: &At, digit: Axis) -> Option<Row> {
    let row = m.as_fold(fold, result)?;
    let folded = At { class: row.element.class, index: row.start.clone() + &Affine::axis(digit) };
    let is_same = m.space.extent(row.digit) == m.space.extent(digit)
        && !m.varies_along(result, &[digit])
        && m.same(element, &folded);
    is_same.then_some(row)
}
