//! Starts a step for each product and routine.

use einfuse_ir::{Contraction, GroupedProduct, NodeId, Read};
use einfuse_plan::{Affine, Axis, Form, Func, Groups, Kernel, Math, Matmul, Op, Operand, Program, Routine};

use super::Lowering;
use super::emit::Refusal;
use super::group::{Group, Kind};

impl<'g> Lowering<'g> {
    pub(super) fn place_product(&mut self, id: NodeId, product: &Contraction) -> Result<usize, Refusal> {
        let (node, math) = (&self.graph[id], self.options.math_of(self.graph, id));
        let mut group = self.new_group(&product.extents);
        let depth = group.rows.split_off(product.kept);
        let mut emitter = self.emitter(&mut group, self.groups.len());
        emitter.add_source(id);
        let mut operand = |side: usize| {
            let operand =
                emitter.operand(node.args[side], product.reads[side].clone(), product.form == Form::Plain)?;
            // A convolution's windows name its digits, so no view may refine them, or move its image.
            let is_moved = side == 0 && operand.buffer != node.args[0];
            let is_refined = emitter.group.space.leaves(&[&emitter.group.rows[..], &depth].concat()).len()
                > product.extents.len();
            match matches!(product.form, Form::Conv(_)) && (is_moved || is_refined) {
                true => Err(Refusal::MustStore(node.args[side])),
                false => Ok(operand),
            }
        };
        let mut operands = [operand(0)?, operand(1)?];

        let kept = group.space.leaves(&group.rows);
        let varies = |operands: &[Operand; 2], side: usize, digit: Axis| {
            let read = &product.reads[side];
            let stated =
                std::iter::once(&read.index).chain(read.bounds.iter().map(|bound| &bound.coordinate));
            let affines: Vec<_> = if product.form == Form::Plain {
                operands[side].affines().collect()
            } else {
                stated.collect()
            };
            affines.into_iter().any(|affine| group.space.normal(affine).varies_along(digit))
        };
        if product.form == Form::Plain && math != Math::I8 {
            let [a_is_weight, b_is_weight] =
                operands.each_ref().map(|operand| self.uses.is_constant[operand.buffer]);
            let a_is_innermost = kept.last().is_some_and(|&digit| !varies(&operands, 1, digit));
            let b_has_own = kept.iter().any(|&digit| !varies(&operands, 0, digit));
            if if a_is_weight == b_is_weight { a_is_innermost && b_has_own } else { a_is_weight } {
                operands.swap(0, 1);
            }
        }
        let (of_b, rows): (Vec<Axis>, Vec<Axis>) =
            kept.iter().partition(|&&digit| varies(&operands, 1, digit));
        let (batch, columns) = of_b.iter().partition(|&&digit| varies(&operands, 0, digit));
        let ([a, b], form, epilogue) = (operands, product.form.clone(), Program::default());
        let (paired, groups) = (None, None);
        Ok(self.push_product(
            id,
            group,
            Matmul { batch, rows, columns, depth, a, b, paired, groups, math, epilogue, form },
        ))
    }

    pub(super) fn place_grouped(&mut self, id: NodeId, product: &GroupedProduct) -> Result<usize, Refusal> {
        let (args, math) = (&self.graph[id].args, self.options.math_of(self.graph, id));
        let mut group = self.new_group(&product.extents);
        group.rows = product.kept().to_vec();
        let mut emitter = self.emitter(&mut group, self.groups.len());
        emitter.add_source(id);
        let mut operand =
            |n: usize, index: &Affine| emitter.operand(args[n], Read::new(index.clone()), false);
        let (a, b) = (operand(0, &product.reads[0])?, operand(1, &product.reads[1])?);
        let groups =
            Some(Groups { along: product.along, ends: operand(2, &Affine::axis(GroupedProduct::GROUP))? });
        let [batch, rows, columns, depth] = std::array::from_fn(|digit| vec![digit]);
        let (paired, epilogue, form) = (None, Program::default(), Form::Plain);
        Ok(self.push_product(
            id,
            group,
            Matmul { batch, rows, columns, depth, a, b, paired, groups, math, epilogue, form },
        ))
    }

    /// Starts the step of a product, whose result runs over the group's rows.
    fn push_product(&mut self, id: NodeId, mut group: Group<'g>, kernel: Matmul) -> usize {
        let sum = group.code.push(kernel.math.accumulator(), Op::Product);
        let sum = group.code.apply(Func::Cast(self.graph[id].dtype.computed()), &[sum]);
        group.hold(id, group.space.position(&group.space.leaves(&group.rows)), sum);
        group.kind = Kind::Kernel(Kernel::Matmul(Box::new(kernel)));
        self.push(group)
    }

    pub(super) fn place_routine(&mut self, id: NodeId, routine: &Routine) -> Result<usize, Refusal> {
        let (node, mut group) = (&self.graph[id], self.new_group(&[]));
        let mut emitter = self.emitter(&mut group, self.groups.len());
        node.args.iter().try_for_each(|&arg| emitter.require_stored(arg))?;
        emitter.add_source(id);
        group.kind = Kind::Routine(routine.clone(), node.args.to_vec(), id);
        Ok(self.push(group))
    }
}
