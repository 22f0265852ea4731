//! Gradients of reductions, softmax and scans.

use einfuse_ir::{Fold, NodeId, Op};
use einfuse_plan::{Affine, Dim, Func, Reduction, Routine, Scan};

use super::Tape;
use super::partials::Algebra;

impl Tape<'_> {
    /// Repeats each element along a row.
    fn spread(&mut self, per_row: NodeId, length: &Dim) -> NodeId {
        let extents = [self.graph[per_row].len.clone(), length.clone()];
        self.graph.view_over(per_row, &extents, &[0, 1], &Affine::axis(0))
    }

    pub(super) fn fold_rows(&mut self, reduction: Reduction, x: NodeId, length: &Dim) -> NodeId {
        if length.is_one() {
            return x;
        }
        let rows = self.graph[x].len.div_rem(length).0;
        self.graph.add(Op::Reduce(Fold::Plain(reduction), length.clone()), &[x], self.dtype(x), rows)
    }

    /// A row's fold, at each of its elements.
    fn across(&mut self, reduction: Reduction, x: NodeId, length: &Dim) -> NodeId {
        let per_row = self.fold_rows(reduction, x, length);
        self.spread(per_row, length)
    }

    pub(super) fn through_fold(&mut self, id: NodeId, fold: Fold, length: &Dim, gradient: NodeId) -> NodeId {
        let (x, gradient) = (self.graph[id].args[0], self.spread(gradient, length));
        let slope = match fold {
            Fold::SUM => return gradient,
            Fold::LogSumExp => self.add_like(x, Op::Softmax(length.clone()), &[x]),
            // Zeros are left out of the product, so that it can be divided by each element.
            Fold::Plain(Reduction::Product) => {
                let [zero, one] = [0.0, 1.0].map(|value| self.number(x, value));
                let is_zero = self.indicator(Func::Eq, [x, zero]);
                let zeros = self.across(Reduction::Sum, is_zero, length);
                let others_are_nonzero = self.apply(Func::Eq, &[zeros, is_zero]);
                let vanishes = self.apply(Func::Eq, &[x, zero]);
                let nonzero = self.apply(Func::Select, &[vanishes, one, x]);
                let product = self.across(Reduction::Product, nonzero, length);
                let others = self.apply(Func::Div, &[product, nonzero]);
                self.apply(Func::Select, &[others_are_nonzero, others, zero])
            }
            // Equal extremes share the gradient.
            Fold::Plain(_) => {
                let extreme = self.spread(id, length);
                let wins = self.indicator(Func::Eq, [x, extreme]);
                let winners = self.across(Reduction::Sum, wins, length);
                self.apply(Func::Div, &[wins, winners])
            }
        };
        self.apply(Func::Mul, &[gradient, slope])
    }

    pub(super) fn through_softmax(&mut self, id: NodeId, length: &Dim, gradient: NodeId) -> NodeId {
        let weighted = self.apply(Func::Mul, &[gradient, id]);
        let mean = self.across(Reduction::Sum, weighted, length);
        let centred = self.apply(Func::Sub, &[gradient, mean]);
        self.apply(Func::Mul, &[id, centred])
    }

    /// `x` and the length of its rows, if the node is `(x − m) − lse(x − m)` with `m = max x`.
    pub(super) fn as_log_softmax(&mut self, id: NodeId) -> Option<(NodeId, Dim)> {
        let (shifted, length) = self.less_fold(id, Fold::LogSumExp)?;
        self.less_fold(shifted, Fold::MAX).filter(|(_, same)| *same == length)
    }

    /// `x` and the length of its rows, if the node is `x` less this fold of each.
    fn less_fold(&mut self, id: NodeId, fold: Fold) -> Option<(NodeId, Dim)> {
        let (Op::Map(Func::Sub), &[x, spread]) = (&self.graph[id].op, &self.graph[id].args[..]) else {
            return None;
        };
        let per_row = *self.graph[spread].args.first()?;
        let Op::Reduce(own, length) = self.graph[per_row].op.clone() else { return None };
        (own == fold && self.graph[per_row].args[0] == x && self.spread(per_row, &length) == spread)
            .then_some((x, length))
    }

    /// The shift changes no result, so it has no gradient, and the probabilities need no reduction of their own.
    pub(super) fn through_log_softmax(&mut self, id: NodeId, length: &Dim, gradient: NodeId) -> NodeId {
        let total = self.across(Reduction::Sum, gradient, length);
        let probabilities = self.apply(Func::Exp, &[id]);
        let shares = self.apply(Func::Mul, &[probabilities, total]);
        self.apply(Func::Sub, &[gradient, shares])
    }

    pub(super) fn through_scan(&mut self, id: NodeId, scan: &Scan, gradient: NodeId) -> Option<NodeId> {
        let x = self.graph[id].args[0];
        match scan.reduction {
            Reduction::Sum => Some(self.sum_from_end(gradient, scan)),
            // With a row's first zero taken as 1, later products that hold it count only for that zero itself.
            Reduction::Product => {
                let [zero, one] = [0.0, 1.0].map(|value| self.number(x, value));
                let is_zero = self.indicator(Func::Eq, [x, zero]);
                let zeros_so_far = self.running(Reduction::Sum, is_zero, scan);
                let rank = self.apply(Func::Mul, &[zeros_so_far, is_zero]);
                let is_first_zero = self.apply(Func::Eq, &[rank, one]);
                let mended = self.apply(Func::Select, &[is_first_zero, one, x]);
                let mended = self.running(Reduction::Product, mended, scan);
                let [plain, at_zero] = [id, mended].map(|products| {
                    let weighted = self.apply(Func::Mul, &[gradient, products]);
                    self.sum_from_end(weighted, scan)
                });
                let (before_zero, is_past_zero) =
                    (self.apply(Func::Div, &[plain, x]), self.apply(Func::Lt, &[zero, zeros_so_far]));
                let elsewhere = self.apply(Func::Select, &[is_past_zero, zero, before_zero]);
                Some(self.apply(Func::Select, &[is_first_zero, at_zero, elsewhere]))
            }
            Reduction::Max | Reduction::Min => None,
        }
    }

    /// Another running fold along the rows of a scan.
    fn running(&mut self, reduction: Reduction, x: NodeId, like: &Scan) -> NodeId {
        self.add_like(x, Op::Routine(Routine::Scan(Scan { reduction, ..like.clone() })), &[x])
    }

    fn sum_from_end(&mut self, x: NodeId, scan: &Scan) -> NodeId {
        let (extents, length) = ([scan.rows.clone(), scan.columns.clone()], &scan.columns);
        let backwards = Affine::new(length - 1, [(0, length.clone()), (1, Dim::new(-1))]);
        let reversed = self.graph.view_over(x, &extents, &[0, 1], &backwards);
        let sums = self.running(Reduction::Sum, reversed, scan);
        self.graph.view_over(sums, &extents, &[0, 1], &backwards)
    }
}
