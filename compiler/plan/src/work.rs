//! What kind of work a step is, and how much arithmetic and memory traffic a step needs.

use crate::{
    Affine, Attention, Axis, BufferId, ConvPass, Dim, Form, Grads, Grouped, Kernel, Op, Plan, Sizes, Step,
};

impl Step {
    /// The number of points in a role.
    pub fn extent(&self, role: &[Axis]) -> Dim {
        role.iter().map(|&axis| &self.extents[axis]).product()
    }

    /// What the step is, taken by itself.
    pub fn kind(&self) -> &'static str {
        match &self.kernel {
            Kernel::Loop(kernel) if !kernel.columns.is_empty() => "row",
            Kernel::Loop(kernel) if kernel.program.stores.iter().any(|to| !to.lookups.is_empty()) => {
                "scatter"
            }
            Kernel::Loop(_) => "pointwise",
            Kernel::Routine { routine, .. } => routine.name(),
            Kernel::Matmul(kernel) if kernel.groups.is_some() => "grouped_matmul",
            Kernel::Matmul(kernel) => match &kernel.form {
                Form::Plain => "matmul",
                Form::PerHead => "head_matmul",
                Form::Conv(conv) if conv.pass == ConvPass::Forward => "conv",
                Form::Conv(_) => "conv_backward",
            },
            Kernel::Attention(kernel) if kernel.is_softmax_attention() => "attention",
            Kernel::Attention(_) => "fold",
            Kernel::AttentionGrad(kernel) if kernel.forward.is_softmax_attention() => "attention_backward",
            Kernel::AttentionGrad(_) => "fold_backward",
        }
    }

    /// Floating-point operations, with a multiply-add as two, and before any masked tiles are skipped.
    pub fn flops(&self, sizes: &Sizes) -> u64 {
        let size = |role: &[Axis]| self.extent(role).eval(sizes).unsigned_abs();
        let points = self
            .extents
            .iter()
            .fold(1_u64, |total, extent| total.saturating_mul(extent.eval(sizes).unsigned_abs()));
        let products = |kernel: &Attention, over_depth: u64, over_width: u64| {
            let scores = size(&[&kernel.batch[..], &kernel.queries, &kernel.keys].concat());
            let width = if kernel.v.is_some() { size(&kernel.width) } else { 0 };
            scores.saturating_mul(2 * (over_depth * size(&kernel.depth) + over_width * width))
        };
        match &self.kernel {
            Kernel::Loop(kernel) => {
                let is_work = |op: &Op| matches!(op, Op::Apply(..)) || op.is_reduction();
                let varies = kernel.program.varies_along(&kernel.columns);
                let insts = kernel.program.insts.iter().zip(varies).filter(|(inst, _)| is_work(&inst.op));
                let is_per_row = |op: &Op, varies: bool| !varies && !op.is_reduction();
                let times = insts.map(
                    |(inst, varies)| if is_per_row(&inst.op, varies) { size(&kernel.rows) } else { points },
                );
                times.fold(0, u64::saturating_add)
            }
            Kernel::Routine { routine, .. } => routine.operations().eval(sizes).unsigned_abs(),
            Kernel::Matmul(kernel) => {
                // Each term belongs to one group at most.
                let terms =
                    if kernel.groups.is_some() { points / size(&kernel.batch).max(1) } else { points };
                terms.saturating_mul(if kernel.paired.is_some() { 4 } else { 2 })
            }
            Kernel::Attention(kernel) => products(kernel, 1, 1),
            Kernel::AttentionGrad(kernel) => match kernel.grads {
                Grads::Queries { .. } => products(&kernel.forward, 2, 1),
                Grads::Keys { .. } => products(&kernel.forward, 2, 2),
            },
        }
    }

    /// The share of an attention's scores that its band leaves, from evenly spaced queries. Otherwise 1.
    pub(crate) fn share_in_band(&self, sizes: &Sizes) -> f64 {
        const SAMPLES: u32 = 64;
        let Some(Attention { band: Some(band), keys, .. }) = self.kernel.attention() else { return 1.0 };
        let size = |dim: &Dim| dim.eval(sizes) as f64;
        let keys = size(&self.extent(keys));
        let visible = |sample: u32| {
            let fraction = (f64::from(sample) + 0.5) / f64::from(SAMPLES);
            let key = |end: &Affine| {
                let term = |(axis, stride): &(Axis, Dim)| {
                    (fraction * size(&self.extents[*axis])).floor() * size(stride)
                };
                size(&end.offset) + end.terms().iter().map(term).sum::<f64>()
            };
            let first = band.first.as_ref().map_or(0.0, key).max(0.0);
            let end = band.last.as_ref().map_or(keys, |last| key(last) + 1.0).min(keys);
            (end - first).max(0.0)
        };
        (0..SAMPLES).map(visible).sum::<f64>() / f64::from(SAMPLES) / keys
    }

    /// The bytes read and written, if each element that the step touches moves once.
    pub fn bytes(&self, plan: &Plan, sizes: &Sizes) -> u64 {
        let along = |index: &Affine| index.axes().collect::<Vec<_>>();
        let all: Vec<Axis> = (0..self.extents.len()).collect();
        let mut accesses: Vec<(BufferId, Vec<Axis>)> =
            self.operands().iter().map(|from| (from.buffer, along(&from.index))).collect();
        for program in self.programs() {
            accesses.extend(
                program.writes().map(|to| {
                    (to.buffer, if to.lookups.is_empty() { along(&to.index) } else { all.clone() })
                }),
            );
            for inst in &program.insts {
                if let Op::Load { from, lookups, .. } = &inst.op
                    && !lookups.is_empty()
                {
                    accesses.retain(|access| access.0 != from.buffer);
                    accesses.push((from.buffer, all.clone()));
                }
            }
        }
        let bytes = |buffer: BufferId| {
            let own = accesses.iter().filter(|access| access.0 == buffer);
            let touched = own.map(|(_, axes)| self.extent(axes).eval(sizes)).reduce(i64::saturating_add);
            let (used, groups) = self.groups_read(buffer, sizes).unwrap_or((1, 1));
            let buffer = &plan.buffers[buffer];
            let elements = buffer.len.eval(sizes).min(touched.unwrap_or(i64::MAX)) / groups * used;
            match buffer.encoded() {
                Some(_) => {
                    let share = elements as f64 / buffer.len.eval(sizes) as f64;
                    (share * buffer.packed_bytes(sizes) as f64) as u64
                }
                None => elements.unsigned_abs().saturating_mul(buffer.dtype.size() as u64),
            }
        };
        self.reads().into_iter().chain(self.writes()).map(bytes).fold(0, u64::saturating_add)
    }

    /// If a buffer has a matrix for each group of rows: the most of them that the rows can need, and how many it has.
    fn groups_read(&self, buffer: BufferId, sizes: &Sizes) -> Option<(i64, i64)> {
        let Kernel::Matmul(kernel) = &self.kernel else { return None };
        let is_b = kernel.paired.iter().chain([&kernel.b]).any(|b| b.buffer == buffer);
        let [groups, rows] = [&kernel.batch, &kernel.rows].map(|role| self.extent(role).eval(sizes).max(1));
        (is_b && kernel.grouped() == Some(Grouped::Rows)).then_some((groups.min(rows), groups))
    }
}

impl Plan {
    /// The `kind` of each step in the JSON: its own, except that the row sums that an attention's gradient reads
    /// count as a part of that gradient.
    pub fn kinds(&self) -> Vec<&'static str> {
        let mut is_row_dot = vec![false; self.buffers.len()];
        for step in &self.steps {
            if let Kernel::AttentionGrad(kernel) = &step.kernel
                && let Some(row_dot) =
                    kernel.row_dot.as_ref().filter(|_| kernel.forward.is_softmax_attention())
            {
                is_row_dot[row_dot.buffer] = true;
            }
        }
        let kind = |step: &Step| match step.kind() {
            "row" if step.writes().into_iter().any(|buffer| is_row_dot[buffer]) => "attention_backward",
            kind => kind,
        };
        self.steps.iter().map(kind).collect()
    }
}
