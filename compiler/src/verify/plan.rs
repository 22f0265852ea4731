//! Checks a plan: its ports, the life of each buffer, and each step's accesses and programs.

use einfuse_plan::{
    Affine, Axis, BufferId, DType, Dim, Grads, Groups, Kernel, Lookup, Op, Operand, Place, Plan, Program,
    Sizes, Step, Weight,
};

use super::bounds::Points;
use super::{Checked, result_type, routine_result};

pub fn check(plan: &Plan, sizes: &Sizes) -> Checked {
    check_ports(plan, sizes)?;
    let len = |buffer: BufferId| plan.buffers[buffer].len.eval(sizes);
    let name = |buffer: BufferId| plan.buffers[buffer].name;
    let is_given =
        |buffer: BufferId| matches!(plan.buffers[buffer].place, Place::Input(_) | Place::Weight(_));
    // By buffer: how many of its elements have been written.
    let mut written: Vec<i64> =
        (0..plan.buffers.len()).map(|id| if is_given(id) { len(id) } else { 0 }).collect();
    let in_place = plan.outputs.iter().filter(|port| port.in_place.is_some());
    let in_place: Vec<BufferId> = in_place.map(|port| port.buffer).collect();
    in_place.iter().for_each(|&id| written[id] = len(id));
    let mut run = |step: &Step| {
        let (reads, writes) = (step.reads(), step.writes());
        require!(
            reads.iter().chain(&writes).all(|&id| id < written.len()),
            "it uses a buffer that is not there"
        );
        for &id in &reads {
            require!(!writes.contains(&id), "it reads and writes `{}`", name(id));
            require!(written[id] == len(id), "it reads `{}` before all of it is written", name(id));
        }
        require!(!writes.iter().any(|&id| is_given(id)), "it writes to an input or a weight");
        // A part of a complete buffer may be updated in place, and so may all of an input's memory.
        let mut stores = StepChecker::run(plan, step, sizes)?;
        stores.retain(|&(id, count)| written[id] < len(id) || (count == len(id) && !in_place.contains(&id)));
        for (id, count) in stores {
            written[id] = written[id].saturating_add(count);
            require!(written[id] <= len(id), "it writes elements of `{}` again", name(id));
        }
        Ok(())
    };
    for (number, step) in plan.steps.iter().enumerate() {
        run(step).map_err(|fault| format!("step {number} ({}): {fault}", step.kind()))?;
    }

    let mut is_needed = vec![false; plan.buffers.len()];
    for port in &plan.outputs {
        require!(written[port.buffer] == len(port.buffer), "not all of output `{}` is written", port.name);
        is_needed[port.buffer] = true;
    }
    for (number, step) in plan.steps.iter().enumerate().rev() {
        require!(step.writes().iter().any(|&id| is_needed[id]), "nothing reads what step {number} writes");
        step.reads().into_iter().for_each(|id| is_needed[id] = true);
    }
    plan.buffers.iter().try_for_each(|buffer| match &buffer.place {
        Place::Weight(Weight::Derived(recipe)) => {
            check(recipe, sizes).map_err(|fault| format!("the recipe of `{}`: {fault}", buffer.name))
        }
        _ => Ok(()),
    })
}

fn check_ports(plan: &Plan, sizes: &Sizes) -> Checked {
    let inputs = plan.inputs.iter().enumerate().map(|(position, port)| (port, Place::Input(position)));
    let outputs = plan.outputs.iter().enumerate().map(|(position, port)| (port, Place::Output(position)));
    for (port, place) in inputs.chain(outputs) {
        let buffer = plan.buffers.get(port.buffer).filter(|buffer| buffer.place == place);
        let buffer = buffer.ok_or_else(|| format!("`{}` has no buffer of its own", port.name))?;
        let len = Points::new(&port.shape, sizes).count(0..port.shape.len());
        require!(len == buffer.len.eval(sizes), "`{}` does not fill its buffer", port.name);
    }
    Ok(())
}

struct StepChecker<'a> {
    plan: &'a Plan,
    step: &'a Step,
    points: Points<'a>,
    /// For each store but a scatter's: its buffer, and how many elements it writes.
    written: Vec<(BufferId, i64)>,
}

impl<'a> StepChecker<'a> {
    fn run(plan: &'a Plan, step: &'a Step, sizes: &'a Sizes) -> Checked<Vec<(BufferId, i64)>> {
        let mut checker = Self { plan, step, points: Points::new(&step.extents, sizes), written: Vec::new() };
        require!(checker.points.extents.iter().all(|&extent| extent >= 1), "an extent is below 1");
        checker.check_kernel(sizes)?;
        step.programs().into_iter().try_for_each(|program| checker.check_program(program))?;
        Ok(checker.written)
    }

    fn check_kernel(&mut self, sizes: &Sizes) -> Checked {
        match &self.step.kernel {
            Kernel::Loop(kernel) => self.check_roles(&[&kernel.rows, &kernel.columns])?,
            Kernel::Routine { routine, inputs, output } => {
                require!(self.step.extents == routine.extents(), "its extents are not its routine's");
                let of = |id: &BufferId| (self.plan.buffers[*id].dtype, &self.plan.buffers[*id].len);
                let (dtype, len) =
                    routine_result(routine, &inputs.iter().map(of).collect::<Vec<_>>(), sizes)?;
                require!(of(output).0 == dtype, "its result is not {dtype}");
                self.written.push((*output, len));
            }
            Kernel::Matmul(kernel) => {
                self.check_roles(&[&kernel.batch, &kernel.rows, &kernel.columns, &kernel.depth])?;
                let [of_a, of_b] = kernel.math.operands();
                for (operand, dtype, foreign) in
                    [(&kernel.a, of_a, &kernel.columns), (&kernel.b, of_b, &kernel.rows)]
                {
                    self.read(operand, dtype)?;
                    let varies = foreign.iter().any(|&axis| operand.varies_along(axis));
                    require!(!varies, "an operand varies along the other's own axes");
                }
                kernel.paired.iter().try_for_each(|paired| self.read(paired, of_b))?;
                if let Some(Groups { ends, .. }) = &kernel.groups {
                    self.read(
                        ends,
                        if self.dtype(ends.buffer) == DType::I32 { DType::I32 } else { DType::I64 },
                    )?;
                    require!(kernel.epilogue.totals.is_empty(), "a grouped product has totals");
                }
            }
            Kernel::Attention(_) => {}
            Kernel::AttentionGrad(kernel) => {
                let saved = [&kernel.output_grad, &kernel.row_max, &kernel.row_log_sum, &kernel.row_dot];
                for operand in saved.into_iter().flatten().chain(&kernel.output) {
                    self.read(operand, kernel.forward.math.accumulator())?;
                }
                let grads: Vec<&Operand> = match &kernel.grads {
                    Grads::Queries { q, operands } => {
                        q.iter().chain(operands.iter().map(|to| &to.1)).collect()
                    }
                    Grads::Keys { k, v } => k.iter().chain(v).collect(),
                };
                grads.into_iter().try_for_each(|to| self.write(to.buffer, &to.index))?;
            }
        }
        let Some(kernel) = self.step.kernel.attention() else { return Ok(()) };
        self.check_roles(&[&kernel.batch, &kernel.queries, &kernel.keys, &kernel.depth, &kernel.width])?;
        let sum = kernel.math.accumulator();
        [&kernel.q, &kernel.k]
            .into_iter()
            .chain(&kernel.v)
            .try_for_each(|operand| self.read(operand, sum))?;
        require!(kernel.score.insts.last().is_some_and(|inst| inst.dtype == sum), "the score is not {sum}");
        let is_condition =
            |program: &Program| program.insts.last().is_some_and(|inst| inst.dtype == DType::Bool);
        require!(kernel.visible.iter().all(is_condition), "what is visible is not a condition");
        require!(kernel.v.is_some() || kernel.width.is_empty(), "it has a width but no values");
        require!(kernel.band.is_none() || kernel.keys.len() == 1, "a band needs one axis of keys");
        let mut ends = kernel.key_range.iter().flat_map(|range| [&range.first, &range.last]);
        ends.try_for_each(|end| self.read(end, DType::I32))?;
        let statistics = [&kernel.row_max, &kernel.row_log_sum, &kernel.row_argmax].into_iter().flatten();
        let mut results = statistics.chain(kernel.row_sums.iter().map(|sum| &sum.to));
        results.try_for_each(|to| self.write(to.buffer, &to.index))
    }

    fn check_roles(&self, roles: &[&[Axis]]) -> Checked {
        let mut axes = roles.concat();
        axes.sort_unstable();
        require!(axes.into_iter().eq(0..self.step.extents.len()), "each axis must have one role: {roles:?}");
        Ok(())
    }

    fn check_program(&mut self, program: &Program) -> Checked {
        for (reg, inst) in program.insts.iter().enumerate() {
            require!(inst.op.args().iter().all(|&arg| arg < reg), "value {reg} reads a later one");
            let dtype = self.check_op(program, &inst.op).map_err(|fault| format!("value {reg}: {fault}"))?;
            let expected = dtype.unwrap_or(inst.dtype).computed();
            require!(
                inst.dtype == expected,
                "value {reg} is {}, but its operation gives {expected}",
                inst.dtype
            );
        }
        for store in program.writes() {
            let dtype = program.insts.get(store.value).ok_or("a stored value is not there")?.dtype;
            let to = &self.plan.buffers[store.buffer];
            require!(
                dtype == self.dtype(store.buffer),
                "it stores {dtype} to `{}`, which is {}",
                to.name,
                to.dtype
            );
            let may_collide = !store.lookups.is_empty()
                || (store.combine.is_some() && self.step.kernel.attention().is_some());
            if !may_collide && store.bounds.is_empty() {
                self.write(store.buffer, &store.index)?;
                continue;
            }
            self.points.check(&store.index, &store.bounds, &lookups(program, &store.lookups)?, &to.len)?;
            if !may_collide {
                self.written.push((store.buffer, self.points.count_within(&store.index, &store.bounds)));
            }
        }
        Ok(())
    }

    /// Gives the type of the result, if the operation decides it.
    fn check_op(&self, program: &Program, op: &Op) -> Checked<Option<DType>> {
        let types: Vec<DType> = op.args().iter().map(|&arg| program.insts[arg].dtype).collect();
        Ok(Some(match op {
            Op::Const(_) => return Ok(None),
            Op::Index(index) => self.points.check_axes(index).map(|()| DType::I64)?,
            Op::Load { from, lookups: positions, .. } => {
                require!(from.bounds.is_empty() || positions.is_empty(), "it has both bounds and lookups");
                let buffer = &self.plan.buffers[from.buffer];
                self.points.check(&from.index, &from.bounds, &lookups(program, positions)?, &buffer.len)?;
                buffer.dtype
            }
            Op::Apply(func, _) => result_type(*func, &types)?,
            Op::PairedProduct if !matches!(&self.step.kernel, Kernel::Matmul(product) if product.paired.is_some()) =>
            {
                return Err("the product is not paired".into());
            }
            Op::Product | Op::PairedProduct => {
                self.step.math().ok_or("the step has no product")?.accumulator()
            }
            Op::Reduce(..) | Op::SumExp { .. } => {
                require!(matches!(self.step.kernel, Kernel::Loop(_)), "only a loop can reduce");
                types[0]
            }
        }))
    }

    fn dtype(&self, buffer: BufferId) -> DType {
        self.plan.buffers[buffer].dtype.computed()
    }

    fn read(&self, from: &Operand, dtype: DType) -> Checked {
        let buffer = &self.plan.buffers[from.buffer];
        require!(
            self.dtype(from.buffer) == dtype,
            "it reads {dtype} from `{}`, which is {}",
            buffer.name,
            buffer.dtype
        );
        self.points.check(&from.index, &from.bounds, &[], &buffer.len)
    }

    fn write(&mut self, buffer: BufferId, index: &Affine) -> Checked {
        self.points.check(index, &[], &[], &self.plan.buffers[buffer].len)?;
        self.points.check_distinct(index)?;
        self.written.push((buffer, self.points.count(index.axes())));
        Ok(())
    }
}

/// The extent and the stride of each lookup.
fn lookups(program: &Program, lookups: &[Lookup]) -> Checked<Vec<(Dim, Dim)>> {
    let is_position = |reg: usize| program.insts.get(reg).is_some_and(|inst| inst.dtype == DType::I64);
    require!(lookups.iter().all(|lookup| is_position(lookup.position)), "a position is not an i64");
    Ok(lookups.iter().map(|lookup| (lookup.extent.clone(), lookup.stride.clone())).collect())
}
