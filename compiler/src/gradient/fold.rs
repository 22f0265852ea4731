//! The gradient of a streamed fold.
//!
//! The fold's own code is differentiated, so a new weight function needs nothing here. With values, the kernels find the
//! gradient of each score from a second product. Without, it is a function of the score and a few numbers for each row.

use einfuse_ir::{Access, Attention, Given, NodeId, Op, Part, ScoreOp};
use einfuse_plan::{Affine, DType, FoldKind, Func, Reduction, Scalar};
use rustc_hash::FxHashMap;

use super::Tape;
use super::partials::{Algebra, partial};
use super::passes::Pass;
use super::views::{Backflow, position};
use crate::draft::Draft;

impl Algebra for Draft<NodeId> {
    fn apply(&mut self, func: Func, args: &[usize]) -> usize {
        // A derivative of the score keeps the score's own type, and is not rounded to 16 bits.
        Draft::apply(self, if let Func::Cast(to) = func { Func::Cast(to.computed()) } else { func }, args)
    }

    fn number(&mut self, like: usize, value: f64) -> usize {
        Draft::number(self, self.dtype(like), value)
    }

    fn dtype(&self, value: usize) -> DType {
        self.fold.code[value].1
    }
}

/// A fold's gradient under construction.
struct Derivation<'f> {
    id: NodeId,
    fold: &'f Attention,
    /// The gradients of the fold's results.
    parts: FxHashMap<Part, NodeId>,
    draft: Draft<NodeId>,
    /// By operation of the fold's code: its gradient so far.
    slopes: Vec<Option<usize>>,
    given: Vec<(Given, NodeId)>,
}

impl Derivation<'_> {
    fn add(&mut self, op: usize, slope: usize) {
        self.slopes[op] =
            Some(self.slopes[op].map_or(slope, |sum| self.draft.apply(Func::Add, &[sum, slope])));
    }

    /// The operation that reads a node which has an element for each row.
    fn per_row(&mut self, tape: &Tape, node: NodeId) -> usize {
        let row = position(&self.fold.extents, &self.fold.digits_of(Part::RowMax));
        self.draft.read(node, row, tape.dtype(node))
    }

    /// One of the fold's results.
    fn result(&self, tape: &mut Tape, part: Part) -> NodeId {
        let dtype = match part {
            Part::Output => tape.dtype(self.id),
            Part::ArgMax => DType::I64,
            _ => tape.dtype(self.id).computed(),
        };
        tape.graph.add(Op::Get(part), &[self.id], dtype, self.fold.size(&self.fold.digits_of(part)))
    }

    fn start_with_values(&mut self, tape: &mut Tape) {
        let (fold, one) = (self.fold, Algebra::number(&mut self.draft, self.fold.score, 1.0));
        self.add(fold.score, one);
        let output = self.result(tape, Part::Output);
        let output = tape.as_stored(output).unwrap_or(output);
        let of_output = self.parts.get(&Part::Output).copied().unwrap_or_else(|| tape.number(output, 0.0));
        self.given.push((Given::OutputGrad, of_output));
        if fold.fold == FoldKind::Sum {
            let of_normaliser = self.parts.get(&Part::Sum(0));
            return self
                .given
                .extend(of_normaliser.map(|&sum| (Given::RowDot, tape.apply(Func::Neg, &[sum]))));
        }
        let [max, log_sum] = [Part::RowMax, Part::RowLogSum].map(|part| self.result(tape, part));
        let by_row = [fold.digits_of(Part::RowMax), fold.width.clone()].concat();
        let stored = position(&fold.extents, &fold.digits_of(Part::Output));
        let factors = [output, of_output].map(|x| {
            let wide = tape.convert(x, tape.dtype(max));
            tape.graph.view_over(wide, &fold.extents, &by_row, &stored)
        });
        let terms = tape.apply(Func::Mul, &factors);
        let row_dot = tape.fold_rows(Reduction::Sum, terms, &fold.size(&fold.width));
        let of_total = self.parts.get(&Part::RowLogSum);
        let row_dot = of_total.map_or(row_dot, |&of_total| tape.apply(Func::Sub, &[row_dot, of_total]));
        self.given.extend([(Given::RowDot, row_dot), (Given::RowMax, max), (Given::RowLogSum, log_sum)]);
        self.given.extend(of_total.is_none().then_some((Given::Output, output)));
    }

    /// A softmax or a plain sum without values.
    fn start_with_sums(&mut self, tape: &mut Tape) {
        let (fold, is_softmax) = (self.fold, self.fold.fold == FoldKind::Softmax);
        let mut weight = fold.score;
        if is_softmax {
            let [max, log_sum] = [Part::RowMax, Part::RowLogSum].map(|part| self.result(tape, part));
            // A row whose maximum is infinite has a softmax of NaN, and m − m keeps that.
            let zero = tape.apply(Func::Sub, &[max, max]);
            for statistic in [max, tape.apply(Func::Add, &[log_sum, zero])] {
                let statistic = self.per_row(tape, statistic);
                weight = self.draft.apply(Func::Sub, &[weight, statistic]);
            }
            weight = self.draft.apply(Func::Exp, &[weight]);
        }
        // The gradient of each weight is the sum of these terms, and of one that is the same along a row.
        let (mut terms, mut common) = (Vec::new(), self.parts.get(&Part::RowLogSum).copied());
        for (n, sum) in fold.sums.iter().enumerate() {
            let Some(&gradient) = self.parts.get(&Part::Sum(n)) else { continue };
            let of_sum = self.per_row(tape, gradient);
            if !sum.is_weighted {
                self.add(sum.term, of_sum);
                continue;
            }
            let is_one = fold.code[sum.term].0 == ScoreOp::Number(Scalar::Float(1.0));
            terms.push(if is_one { of_sum } else { self.draft.apply(Func::Mul, &[of_sum, sum.term]) });
            let of_term = self.draft.apply(Func::Mul, &[of_sum, weight]);
            self.add(sum.term, of_term);
            if is_softmax {
                let mean = self.result(tape, Part::Sum(n));
                let (mean, so_far) = (
                    tape.apply(Func::Mul, &[gradient, mean]),
                    common.unwrap_or_else(|| tape.number(mean, 0.0)),
                );
                common = Some(tape.apply(Func::Sub, &[so_far, mean]));
            }
        }
        terms.extend(common.map(|common| self.per_row(tape, common)));
        if let Some(of_weight) = terms.into_iter().reduce(|a, b| self.draft.apply(Func::Add, &[a, b])) {
            let of_score =
                if is_softmax { self.draft.apply(Func::Mul, &[weight, of_weight]) } else { of_weight };
            self.add(fold.score, of_score);
        }
    }

    /// The winning key takes the gradient. Only where there is a tie are scores compared with the maximum.
    fn start_with_maximum(&mut self, tape: &mut Tape) {
        let (fold, winner) = (self.fold, self.result(tape, Part::ArgMax));
        let keys = fold.size(&fold.keys);
        let index = |tape: &mut Tape, access: Access| {
            let len = access.len();
            tape.graph.add(Op::Index(access), &[], DType::I64, len)
        };
        let key = index(tape, Access::new(vec![keys.clone()], Affine::axis(0)));
        let sides = [
            self.draft.read(key, position(&fold.extents, &fold.keys), DType::I64),
            self.per_row(tape, winner),
        ];
        let (is_first, mut last) = (self.draft.apply(Func::Eq, &sides), winner);
        let mut shares = Vec::from_iter(self.parts.get(&Part::Winner).map(|&whole| (is_first, whole)));
        if let Some(&gradient) = self.parts.get(&Part::RowMax) {
            let [max, log_ties] = [Part::RowMax, Part::RowLogSum].map(|part| self.result(tape, part));
            let [zero, hidden, nan] =
                [0.0, f64::NEG_INFINITY, f64::NAN].map(|number| tape.number(max, number));
            let tests = [tape.apply(Func::Lt, &[hidden, max]), tape.apply(Func::Lt, &[zero, log_ties])];
            let is_tied = tape.apply(Func::And, &tests);
            // All the keys of a hidden row are tied, but it seldom has a gradient that is worth visiting them for.
            let (is_hidden, is_idle) =
                (tape.apply(Func::Eq, &[max, hidden]), tape.apply(Func::Eq, &[gradient, zero]));
            let has_gradient = tape.apply(Func::Not, &[is_idle]);
            let is_tied = tape.apply(Func::Select, &[is_hidden, has_gradient, is_tied]);
            let all = Access { index: Affine::constant(&keys), ..Access::splat(tape.graph[max].len.clone()) };
            let all = index(tape, all);
            let all = tape.convert(all, tape.dtype(max));
            let ties = tape.apply(Func::Exp, &[log_ties]);
            let ties = tape.apply(Func::Round, &[ties]);
            let ties = tape.apply(Func::Select, &[is_hidden, all, ties]);
            let (shared, is_nan) =
                (tape.apply(Func::Div, &[gradient, ties]), tape.apply(Func::IsNan, &[max]));
            let whole = tape.apply(Func::Select, &[is_nan, nan, gradient]);
            // No score equals the NaN that a row without a tie has here.
            let tied_score = tape.apply(Func::Select, &[is_tied, max, nan]);
            let tied_score = self.per_row(tape, tied_score);
            let is_equal = self.draft.apply(Func::Eq, &[fold.score, tied_score]);
            let wins = self.draft.apply(Func::Or, &[is_first, is_equal]);
            shares.push((wins, tape.apply(Func::Select, &[is_tied, shared, whole])));
            let end =
                Access { index: Affine::constant(keys - 1), ..Access::splat(tape.graph[winner].len.clone()) };
            let end = index(tape, end);
            last = tape.apply(Func::Select, &[is_tied, end, winner]);
        }
        for (wins, share) in shares {
            let share = self.per_row(tape, share);
            let zero = Algebra::number(&mut self.draft, share, 0.0);
            let slope = self.draft.apply(Func::Select, &[wins, share, zero]);
            self.add(fold.score, slope);
        }
        let ends = [(Given::FirstKey, winner), (Given::LastKey, last)];
        self.given.extend(ends.map(|(end, key)| (end, tape.convert(key, DType::I32))));
    }

    /// Takes the slopes back through the code, to the product and to each operand that wants a gradient.
    fn differentiate(mut self, tape: &Tape) -> Pass {
        let (code, args) = (&self.fold.code, &tape.graph[self.id].args);
        let mut is_wanted: Vec<bool> = Vec::new();
        for (op, dtype) in code {
            is_wanted.push(match op {
                ScoreOp::Product => true,
                ScoreOp::Number(_) | ScoreOp::Apply(Func::Detach, _) => false,
                ScoreOp::Operand(n) | ScoreOp::Lookup(n, ..) => tape.is_wanted[args[*n]],
                ScoreOp::Apply(_, of) => dtype.is_float() && of.iter().any(|&value| is_wanted[value]),
            });
        }
        let hidden = Op::Scalar(Scalar::Float(f64::NEG_INFINITY));
        let is_hidden =
            |op: &usize| matches!(code[*op].0, ScoreOp::Operand(n) if tape.graph[args[n]].op == hidden);
        let (mut of_product, mut operand_slopes) = (Vec::new(), Vec::new());
        for value in (0..code.len()).rev().filter(|&value| is_wanted[value]) {
            let Some(outer) = self.slopes[value] else { continue };
            let ScoreOp::Apply(func, of) = &code[value].0 else {
                if code[value].0 == ScoreOp::Product {
                    of_product.push(outer)
                } else {
                    operand_slopes.push((value, outer))
                }
                continue;
            };
            // Where a final mask gives −∞ the probability is 0, so the derivative need not be masked too.
            let hides = self.fold.is_softmax_attention()
                && value == self.fold.score
                && *func == Func::Select
                && of.iter().any(is_hidden);
            let is_shared = of.iter().all(|&arg| is_wanted[arg]);
            for (position, &arg) in of.iter().enumerate().filter(|(_, arg)| is_wanted[**arg]) {
                let inner = match hides {
                    true => Some(outer),
                    false => partial(&mut self.draft, *func, of, value, position, is_shared, outer),
                };
                inner.into_iter().for_each(|inner| self.add(arg, inner));
            }
        }
        let Self { id, fold, mut draft, given, .. } = self;
        let slope = of_product.into_iter().reduce(|a, b| draft.apply(Func::Add, &[a, b]));
        let slope = slope.unwrap_or_else(|| Algebra::number(&mut draft, fold.score, 0.0));
        // The keys that the score hides may still count in a sum, and so the gradient's score hides none.
        if !fold.may_skip() {
            draft.fold.score = draft.push(ScoreOp::Product, tape.dtype(args[0]));
        }
        draft.fold.sums.clear();
        Pass { id, draft, slope, operand_slopes, given }
    }
}

impl Tape<'_> {
    pub(super) fn through_streamed_fold(&mut self, id: NodeId, fold: &Attention) {
        let Some(parts) = self.parts.remove(&id) else { return };
        let (args, slopes) = (self.graph[id].args.clone(), vec![None; fold.code.len()]);
        let mut derivation =
            Derivation { id, fold, parts, draft: Draft::new(fold, &args), slopes, given: Vec::new() };
        match fold.fold {
            _ if fold.has_values => derivation.start_with_values(self),
            FoldKind::Max => derivation.start_with_maximum(self),
            FoldKind::Softmax | FoldKind::Sum => derivation.start_with_sums(self),
        }
        let pass = derivation.differentiate(self);
        self.add_pass(pass);
    }

    /// An attention's output as a view of the copy with merged heads, if that is all that the forward pass stores.
    fn as_stored(&mut self, output: NodeId) -> Option<NodeId> {
        let view = self.uses.sole_reader(Some(output).filter(|&id| id < self.adjoints.len())?)?;
        let copy = self.uses.sole_reader(view)?;
        let Op::View(access) = &self.graph[view].op else { return None };
        (self.graph[copy].op == Op::Map(Func::Cast(self.dtype(view)))).then_some(())?;
        let flow = Backflow::of_view(access, copy);
        Some(self.unread(&flow, output))
    }
}
