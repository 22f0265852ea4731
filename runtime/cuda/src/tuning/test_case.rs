//! A span of steps cut out of its plan, with data to try it on.
//!
//! The data is made up, weights too. A model's own could hide a fault, as a weight of zeros does, and the choice
//! will serve every step like this one.

use std::sync::Arc;

use einfuse_cuda_kernels::runs_in_blocks;
use einfuse_plan::{
    Attention, Buffer, BufferId, DType, FoldKind, Kernel, Math, Op, Place, Plan, Program, Scalar, Sizes,
    Step, Stored, Tensor, Weight,
};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

/// Data repeats after so many elements. A prime, so that no stride lines up with it.
const PERIOD: usize = 262_139;

pub(super) struct TestCase {
    /// Equal for steps that differ only in their names, and in which buffers they use.
    pub key: u128,
    pub math: Math,
    /// Has just these steps. Every buffer is marked as in the arena.
    pub blank: Plan,
    is_weight: Vec<bool>,
}

impl TestCase {
    /// `None` for steps that have nothing to choose between, and for those that scatter: with made-up positions their
    /// stores would collide, and no two candidates would agree. Nor is a grouped product timed, as its groups decide that.
    pub fn new(plan: &Plan, steps: &[Step]) -> Option<Self> {
        let math = steps[0].math().filter(|&math| math != Math::I64)?;
        let mut stores = steps.iter().flat_map(Step::programs).flat_map(|program| &program.stores);
        stores.all(|store| store.lookups.is_empty()).then_some(())?;
        let is_grouped =
            |step: &Step| matches!(&step.kernel, Kernel::Matmul(product) if product.groups.is_some());
        (!steps.iter().any(|step| is_grouped(step) || runs_in_blocks(step) || is_incomparable(step)))
            .then_some(())?;
        let mut steps: Vec<_> =
            steps.iter().map(|step| Step { sources: Vec::new(), ..step.clone() }).collect();
        let mut used = indexmap::IndexSet::new();
        steps.iter_mut().flat_map(Step::buffers_mut).for_each(|buffer| *buffer = used.insert_full(*buffer).0);
        let originals = || used.iter().map(|&buffer| &plan.buffers[buffer]);
        let is_weight: Vec<_> = originals().map(|buffer| matches!(buffer.place, Place::Weight(_))).collect();
        let blank = |&Buffer { dtype, ref len, .. }| Buffer {
            name: "test".into(),
            dtype,
            len: len.clone(),
            place: Place::Arena,
        };
        let buffers: Vec<_> = originals().map(blank).collect();
        // Only attention's gradients have a candidate that a deterministic plan may not take.
        let is_deterministic = plan.is_deterministic && matches!(steps[0].kernel, Kernel::AttentionGrad(_));
        let key = xxh3_128(format!("{steps:?} {buffers:?} {is_weight:?} {is_deterministic}").as_bytes());
        let (target, dims, (guards, inputs, outputs)) = (plan.target, plan.dims.clone(), Default::default());
        let blank = Plan { target, is_deterministic, dims, guards, inputs, outputs, buffers, steps };
        Some(Self { key, math, blank, is_weight })
    }

    /// The first of the steps that are being timed.
    pub fn step(&self) -> &Step {
        &self.blank.steps[0]
    }

    /// The plan of these steps, with their weights.
    pub fn plan(&self, sizes: &Sizes) -> Arc<Plan> {
        let mut plan = self.blank.clone();
        for (id, buffer) in plan.buffers.iter_mut().enumerate().filter(|&(id, _)| self.is_weight[id]) {
            buffer.place = Place::Weight(Weight::Stored(Stored(self.contents(id, sizes))));
        }
        Arc::new(plan)
    }

    /// For softmax attention's gradient, the forward pass, storing only its row statistics. Made-up ones would give
    /// probabilities above 1, which each kernel may treat as it likes.
    pub fn preparation(&self) -> Option<Step> {
        let Kernel::AttentionGrad(gradient) = &self.step().kernel else { return None };
        gradient.forward.is_softmax_attention().then_some(())?;
        let mut epilogue = Program::default();
        epilogue.push(self.math.accumulator(), Op::Product);
        let [row_max, row_log_sum] = [gradient.row_max.clone(), gradient.row_log_sum.clone()];
        let forward = Attention { epilogue, row_max, row_log_sum, ..gradient.forward.clone() };
        Some(Step { kernel: Kernel::Attention(Box::new(forward)), ..self.step().clone() })
    }

    /// What a buffer holds before the steps run.
    pub fn contents(&self, id: BufferId, sizes: &Sizes) -> Tensor {
        let buffer = &self.blank.buffers[id];
        let (len, size) = (buffer.bytes(sizes) / buffer.dtype.size(), buffer.dtype.size());
        let (fixed, amplitude) = (self.fixed(id, sizes), self.amplitude(id, sizes));
        let has_lookups = self
            .blank
            .steps
            .iter()
            .flat_map(Step::programs)
            .flat_map(|program| &program.insts)
            .any(|inst| matches!(&inst.op, Op::Load { lookups, .. } if !lookups.is_empty()));
        let element = |position: usize| {
            let bits = xxh3_64_with_seed(&position.to_le_bytes(), id as u64) >> 40;
            match (fixed, buffer.dtype) {
                (Some(value), dtype) => Scalar::of(dtype.computed(), value as f64),
                (_, dtype) if dtype.is_float() => {
                    Scalar::Float(amplitude * (bits as f64 / f64::from(1 << 23) - 1.0))
                }
                // An integer may be a position in a table, and every table has a first row.
                (_, dtype) if has_lookups && dtype != DType::Bool => Scalar::Int(0),
                _ => Scalar::Int(bits as i64 & 1),
            }
        };
        let period = Tensor::from_scalars(buffer.dtype, (0..len.min(PERIOD)).map(element));
        let mut bytes = period.bytes().repeat(len.div_ceil(PERIOD));
        bytes.truncate(len * size);
        Tensor::from_bytes(buffer.dtype, vec![len], bytes.into()).unwrap_or(period)
    }

    /// A key range that is true of any mask: all of the keys. And an output of zeros, which makes the row sums zero,
    /// whether a kernel reads those or works them out.
    fn fixed(&self, id: BufferId, sizes: &Sizes) -> Option<i64> {
        if let Kernel::AttentionGrad(gradient) = &self.step().kernel
            && let (Some(output), Some(row_dot)) = (&gradient.output, &gradient.row_dot)
            && [output.buffer, row_dot.buffer].contains(&id)
        {
            return Some(0);
        }
        let attention = self.step().kernel.attention()?;
        let (range, keys) = (attention.key_range.as_ref()?, self.step().extent(&attention.keys).eval(sizes));
        [(&range.first, 0), (&range.last, keys - 1)]
            .into_iter()
            .find(|end| end.0.buffer == id)
            .map(|end| end.1)
    }

    /// Keeps sums near 1, where a bias still shows and an activation is not flat.
    fn amplitude(&self, id: BufferId, sizes: &Sizes) -> f64 {
        let over = |depth| 3.0 / (self.step().extent(depth).eval(sizes) as f64).sqrt();
        match &self.step().kernel {
            Kernel::Matmul(product) if product.paired.iter().chain([&product.b]).any(|b| b.buffer == id) => {
                over(&product.depth)
            }
            _ => 1.0,
        }
    }
}

/// Whether candidates for a fold cannot be checked against each other. A last bit may decide which score wins, no score
/// equals a made-up maximum, and a table's gradient grows with each run.
fn is_incomparable(step: &Step) -> bool {
    match &step.kernel {
        Kernel::Attention(fold) => fold.row_argmax.is_some(),
        Kernel::AttentionGrad(gradient) => {
            gradient.forward.fold == FoldKind::Max || !gradient.reductions.stores.is_empty()
        }
        _ => false,
    }
}
