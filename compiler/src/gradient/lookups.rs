//! Gradients of gathers and scatters.

use einfuse_ir::{Addressing, NodeId, Op, Result};
use einfuse_plan::{Affine, Axis, DType, Func, Reduction};

use super::Tape;
use super::partials::Algebra;
use super::views::position;

impl Tape<'_> {
    pub(super) fn through_gather(&mut self, id: NodeId, addressing: &Addressing, gradient: NodeId) {
        let args = self.graph[id].args.clone();
        let (table, positions) = (args[0], &args[1..]);
        if !self.is_wanted[table] {
            return;
        }
        if let Some(chosen) = self.one_hot(table, addressing, positions, gradient) {
            return self.accumulate(table, |_| chosen);
        }
        // What the table has gathered so far, as from a head that shares an embedding's weights, is added to in place.
        let so_far = self.adjoints[table].unwrap_or_else(|| self.number(table, 0.0));
        let scatter = Op::Scatter(addressing.clone(), Some(Reduction::Sum));
        self.adjoints[table] =
            Some(self.add_like(table, scatter, &[&[so_far, gradient], positions].concat()));
    }

    /// The gradient of a gather that takes one element from each row of its table, as a loss does. It is a comparison
    /// of each column with its row's position, so its reader computes it and nothing is scattered.
    fn one_hot(
        &mut self,
        table: NodeId,
        Addressing { base, axes }: &Addressing,
        positions: &[NodeId],
        gradient: NodeId,
    ) -> Option<NodeId> {
        let ([(length, stride)], &[chosen]) = (&axes[..], positions) else { return None };
        let (rows, column): (Vec<Axis>, Axis) = ((0..base.extents.len()).collect(), base.extents.len());
        let extents = [&base.extents[..], std::slice::from_ref(length)].concat();
        let address = base.index.clone() + &Affine::new(0, [(column, stride.clone())]);
        let (space, len) = (self.graph.space(&extents), self.graph[table].len.clone());
        let order = space.as_permutation(&address, &len).filter(|_| base.len() * length == len)?;
        let columns = space.access(&order, &Affine::axis(column));
        let lengths = space.access(&rows, &Affine::constant(length));

        // A negative position counts from the end.
        let lengths = self.add_like(chosen, Op::Index(lengths), &[]);
        let zero = self.number(chosen, 0.0);
        let (is_negative, wrapped) =
            (self.apply(Func::Lt, &[chosen, zero]), self.apply(Func::Add, &[chosen, lengths]));
        let chosen = self.apply(Func::Select, &[is_negative, wrapped, chosen]);

        let [chosen, gradient] = [chosen, gradient]
            .map(|per_row| self.graph.view_over(per_row, &extents, &order, &position(&extents, &rows)));
        let columns = self.graph.add(Op::Index(columns), &[], DType::I64, len);
        let (is_chosen, zero) = (self.apply(Func::Eq, &[columns, chosen]), self.number(table, 0.0));
        Some(self.apply(Func::Select, &[is_chosen, gradient, zero]))
    }

    pub(super) fn through_scatter(
        &mut self,
        id: NodeId,
        addressing: &Addressing,
        combine: Option<Reduction>,
        gradient: NodeId,
    ) -> Result<()> {
        let args = self.graph[id].args.clone();
        let (table, updates, positions) = (args[0], args[1], &args[2..]);
        let gather = |tape: &mut Self, from: NodeId| {
            tape.add_like(updates, Op::Gather(addressing.clone()), &[&[from], positions].concat())
        };
        let scatter = |tape: &mut Self, into: NodeId, values: NodeId, combine: Option<Reduction>| {
            tape.add_like(
                table,
                Op::Scatter(addressing.clone(), combine),
                &[&[into, values], positions].concat(),
            )
        };
        let (of_table, of_updates) = match combine {
            None => {
                let zeros = self.number(updates, 0.0);
                (scatter(self, gradient, zeros, None), gather(self, gradient))
            }
            Some(Reduction::Sum) => (gradient, gather(self, gradient)),
            Some(Reduction::Max | Reduction::Min) => {
                let chosen = gather(self, id);
                let [table_wins, update_wins] =
                    [[table, id], [updates, chosen]].map(|pair| self.indicator(Func::Eq, pair));
                let winners = scatter(self, table_wins, update_wins, Some(Reduction::Sum));
                let share = self.apply(Func::Div, &[gradient, winners]);
                let gathered = gather(self, share);
                (self.apply(Func::Mul, &[share, table_wins]), self.apply(Func::Mul, &[gathered, update_wins]))
            }
            Some(Reduction::Product) => return Err(self.unsupported(id, "multiplying scatter")),
        };
        self.accumulate(table, |_| of_table);
        self.accumulate(updates, |_| of_updates);
        Ok(())
    }
}
