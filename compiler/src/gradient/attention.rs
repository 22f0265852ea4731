//! The gradient of a fused attention.

use std::sync::Arc;

use einfuse_ir::{Attention, AttentionGrad, Given, NodeId, Op, Part, Read, ScoreOp};
use einfuse_plan::{DType, Func, Reduction, Scalar};

use super::Tape;
use super::partials::{Algebra, partial};
use super::views::{Backflow, position};

struct ScoreOps(Vec<(ScoreOp, DType)>);

impl ScoreOps {
    fn push(&mut self, op: ScoreOp, dtype: DType) -> usize {
        self.0.push((op, dtype));
        self.0.len() - 1
    }
}

impl Algebra for ScoreOps {
    fn apply(&mut self, func: Func, args: &[usize]) -> usize {
        // A derivative of the score keeps the score's own type, and is not rounded to 16 bits.
        let func = if let Func::Cast(to) = func { Func::Cast(to.computed()) } else { func };
        self.push(ScoreOp::Apply(func, args.into()), func.result_type(self.dtype(args[args.len() - 1])))
    }

    fn number(&mut self, like: usize, value: f64) -> usize {
        self.push(ScoreOp::Number(Scalar::Float(value)), self.dtype(like))
    }

    fn dtype(&self, value: usize) -> DType {
        self.0[value].1
    }
}

impl Tape<'_> {
    pub(super) fn through_attention(&mut self, id: NodeId, attention: &Arc<Attention>) {
        // The statistics are only ever read as their sum, so either one's gradient is the log-sum-exp's.
        let Some(parts) = self.parts.remove(&id) else { return };
        let [of_output, of_total] = [Part::Output, Part::RowLogSum].map(|part| parts.get(&part).copied());
        let (args, dtype) = (self.graph[id].args.clone(), self.dtype(id));
        let part = |tape: &mut Self, of: NodeId, part: Part, dtype: DType| {
            tape.graph.add(Op::Get(part), &[of], dtype, attention.size(&attention.digits_of(part)))
        };
        let output = part(self, id, Part::Output, dtype);
        let output = self.as_stored(output).unwrap_or(output);
        let [max, log_sum] =
            [Part::RowMax, Part::RowLogSum].map(|statistic| part(self, id, statistic, dtype.computed()));
        let of_output = of_output.unwrap_or_else(|| self.number(output, 0.0));

        let by_row = [attention.digits_of(Part::RowMax), attention.width.clone()].concat();
        let stored = position(&attention.extents, &attention.digits_of(Part::Output));
        let factors = [output, of_output].map(|x| {
            let wide = self.convert(x, dtype.computed());
            self.graph.view_over(wide, &attention.extents, &by_row, &stored)
        });
        let terms = self.apply(Func::Mul, &factors);
        let row_dot = self.fold_rows(Reduction::Sum, terms, &attention.size(&attention.width));
        let row_dot = of_total.map_or(row_dot, |of_total| self.apply(Func::Sub, &[row_dot, of_total]));

        let mut gradient = self.score_slopes(attention, &args);
        let mut operands = [&args[..], &[of_output, row_dot, max, log_sum]].concat();
        operands.extend(of_total.is_none().then_some(output));
        gradient.given.extend(of_total.is_none().then_some(Given::Output));
        let has_gradient = |n: usize| {
            n < 3
                || gradient.operand_slopes.iter().any(|slope| attention.code[slope.0].0.operand() == Some(n))
        };
        let wanted: Vec<usize> = (0..args.len()).filter(|&n| has_gradient(n)).collect();
        let kernel = self.add_like(id, Op::AttentionGrad(Arc::new(gradient)), &operands);
        for n in wanted {
            self.send_back(args[n], |tape| {
                let gradient = part(tape, kernel, Part::Grad(n), tape.dtype(args[n]));
                let read = Read::new(attention.reads[n].clone());
                Backflow::new(&attention.extents, &attention.digits_of(Part::Grad(n)), gradient, read)
            });
        }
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

    /// Differentiates the score modifier by the product, and by each of its operands that wants a gradient.
    fn score_slopes(&self, attention: &Arc<Attention>, args: &[NodeId]) -> AttentionGrad {
        let score = &attention.code;
        let mut is_wanted: Vec<bool> = Vec::new();
        for (op, dtype) in score {
            is_wanted.push(match op {
                ScoreOp::Product => true,
                ScoreOp::Number(_) => false,
                ScoreOp::Operand(n) | ScoreOp::Lookup(n, ..) => self.is_wanted[args[*n]],
                ScoreOp::Apply(_, of) => dtype.is_float() && of.iter().any(|&value| is_wanted[value]),
            });
        }
        let is_minus_infinity = |value: usize| matches!(score[value].0, ScoreOp::Operand(n) if self.graph[args[n]].op == Op::Scalar(Scalar::Float(f64::NEG_INFINITY)));
        let (mut ops, mut slopes) = (ScoreOps(score.clone()), vec![None; score.len()]);
        slopes[score.len() - 1] = Some(ops.number(score.len() - 1, 1.0));
        let (mut slope, mut operand_slopes) = (None, Vec::new());
        for value in (0..score.len()).rev() {
            let Some(outer) = slopes[value] else { continue };
            match &score[value].0 {
                ScoreOp::Product => {
                    slope = Some(slope.map_or(outer, |sum| ops.apply(Func::Add, &[sum, outer])))
                }
                ScoreOp::Operand(_) | ScoreOp::Lookup(..) => operand_slopes.push((value, outer)),
                ScoreOp::Number(_) => {}
                ScoreOp::Apply(func, of) => {
                    // Where a final mask gives −∞ the probability is 0, so the derivative need not be masked too.
                    let hides = value == score.len() - 1
                        && *func == Func::Select
                        && of.iter().any(|&arg| is_minus_infinity(arg));
                    let is_shared = of.iter().all(|&arg| is_wanted[arg]);
                    for (position, &arg) in of.iter().enumerate().filter(|(_, arg)| is_wanted[**arg]) {
                        let inner = if hides {
                            Some(outer)
                        } else {
                            partial(&mut ops, *func, of, value, position, is_shared, outer)
                        };
                        slopes[arg] = [slopes[arg], inner]
                            .into_iter()
                            .flatten()
                            .reduce(|a, b| ops.apply(Func::Add, &[a, b]));
                    }
                }
            }
        }
        let slope = slope.unwrap_or_else(|| ops.number(score.len() - 1, 0.0));
        let given = vec![Given::OutputGrad, Given::RowDot, Given::RowMax, Given::RowLogSum];
        AttentionGrad {
            forward: Arc::new(Attention { code: ops.0, ..(**attention).clone() }),
            slope,
            operand_slopes,
            given,
        }
    }
}
