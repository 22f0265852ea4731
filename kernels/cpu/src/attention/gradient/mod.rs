//! The gradients of attention, from probabilities that are recomputed a tile at a time.
//!
//! One [`pass`] over the queries and keys gives any of the gradients. A plan has a step for the queries' and
//! another for the keys' and values', as a GPU needs. Here the two are one pass: five products instead of seven.

mod kernels;
mod pass;
mod tile;

use std::sync::Arc;

use einfuse_plan::{
    Affine, AttentionGrad, Buffer, DType, Dim, Grads, Kernel, Op, Operand, Place, Plan, Program, Scalar, Step,
};

use self::kernels::GradientKernels;
pub(crate) use self::pass::split;
use super::LoadedAttention;
use super::softmax::{Float, RowKernels};
use crate::Error;
use crate::access::Space;
use crate::multiply::Multiplier;
use crate::program::{Code, Ending, lower};
use crate::simd::portable::Portable;
use crate::simd::{Isa, dispatch};
use crate::step::{Binder, Bound, Loaded, Method, Run};
use crate::view::{Copier, copier};

/// One of the plan's two steps: the one for the queries, or the one for the keys and values.
struct GradientHalf<T> {
    kernel: AttentionGrad,
    extents: Vec<Dim>,
    forward: Arc<LoadedAttention<T>>,
    kernels: GradientKernels<T>,
    copy: Copier,
    /// `None` if it is a constant, which the stores then apply.
    slope: Option<Arc<Code>>,
    dropout: Option<Arc<Code>>,
    // The stores of the gradients that are wanted.
    q: Option<Arc<Code>>,
    k: Option<Arc<Code>>,
    v: Option<Arc<Code>>,
    /// For each operand of the score, its derivative and its store.
    operands: Vec<[Arc<Code>; 2]>,
}

struct LoadedGradient<T> {
    own: Arc<GradientHalf<T>>,
    /// The step before, if it has left its work to this one.
    queries: Option<Arc<GradientHalf<T>>>,
}

/// Loads a step, and the deferred one before it if there is one.
pub(crate) fn load(
    own: GradientStep,
    before: Option<GradientStep>,
    buffers: &[Buffer],
    isa: Isa,
) -> Box<dyn Loaded> {
    if own.1.forward.math.accumulator() == DType::F64 {
        Box::new(LoadedGradient::new(own, before, |step, kernel| {
            let (multiplier, rows) = (Multiplier::new::<Portable<f64>>(), RowKernels::of_doubles());
            let forward = LoadedAttention::new(&kernel.forward, buffers, isa, multiplier, rows);
            GradientHalf::new(step, kernel, buffers, forward, GradientKernels::of_doubles())
        }))
    } else {
        Box::new(LoadedGradient::new(own, before, |step, kernel| {
            let (multiplier, rows, kernels) = dispatch!(isa, V =>
                (Multiplier::new::<V>(), RowKernels::new::<V>(), GradientKernels::new::<V>()));
            let forward = LoadedAttention::new(&kernel.forward, buffers, isa, multiplier, rows);
            GradientHalf::new(step, kernel, buffers, forward, kernels)
        }))
    }
}

type GradientStep<'a> = (&'a Step, &'a AttentionGrad);

/// The step at `position`, if it gives only the gradient of queries, and the next gives that of their keys.
///
/// The work goes to the later step, because only then does the arena hold the buffers of both.
pub(crate) fn deferred(plan: &Plan, position: usize) -> Option<GradientStep<'_>> {
    let [first, second, later @ ..] = &plan.steps[position..] else { return None };
    let (Kernel::AttentionGrad(queries), Kernel::AttentionGrad(keys)) = (&first.kernel, &second.kernel)
    else {
        return None;
    };
    let (Grads::Queries { q: Some(q), operands }, Grads::Keys { .. }) = (&queries.grads, &keys.grads) else {
        return None;
    };
    let outlives = !matches!(plan.buffers[q.buffer].place, Place::Arena)
        || later.iter().any(|step| step.reads().contains(&q.buffer));
    (operands.is_empty() && first.reads() == second.reads() && outlives).then_some((first, queries))
}

/// Whether a deferred step meets the same queries as the next, and the same columns of the keys, in the same order.
/// Grouped heads may be a batch axis in one and a query axis in the other.
pub(crate) fn can_share_pass(own: &AttentionGrad, space: Space, (step, deferred): GradientStep) -> bool {
    let order = |AttentionGrad { forward, row_max, .. }: &AttentionGrad, space: Space| {
        let rows = [&forward.batch[..], &forward.queries].concat();
        let along =
            |role: &[usize], index: &Affine| (space.count(role), space.with(&[], role, &[]).map(index));
        [along(&rows, &row_max.as_ref().unwrap().index), along(&forward.depth, &forward.k.index)]
    };
    let extents: Vec<_> = step.extents.iter().map(|extent| space.eval(extent) as usize).collect();
    order(own, space) == order(deferred, Space { extents: &extents, ..space })
}

impl<T> LoadedGradient<T> {
    fn new(
        own: GradientStep,
        before: Option<GradientStep>,
        half: impl Fn(&Step, &AttentionGrad) -> GradientHalf<T>,
    ) -> Self {
        let half = |(step, kernel)| Arc::new(half(step, kernel));
        Self { own: half(own), queries: before.map(half) }
    }
}

impl<T: Float> GradientHalf<T> {
    fn new(
        step: &Step,
        kernel: &AttentionGrad,
        buffers: &[Buffer],
        forward: Arc<LoadedAttention<T>>,
        kernels: GradientKernels<T>,
    ) -> Self {
        let (isa, dtype) = (forward.isa, kernel.forward.math.accumulator());
        let yielding = |program: &Program| lower(program, buffers, isa, Ending::Yields);
        let storing = |to: &Operand, factor: Option<f64>| {
            lower(&Program::store_product(dtype, factor.map(Scalar::Float), to), buffers, isa, Ending::Stores)
        };
        let constant = match kernel.slope.insts.last().map(|inst| &inst.op) {
            Some(Op::Const(slope)) => Some(slope.to_f64()),
            _ => None,
        };
        let (q, k, v, operands) = match &kernel.grads {
            Grads::Queries { q, operands } => (q, &None, &None, &operands[..]),
            Grads::Keys { k, v } => (&None, k, v, &[][..]),
        };
        Self {
            kernel: kernel.clone(),
            extents: step.extents.clone(),
            forward,
            kernels,
            copy: copier(isa, size_of::<T>()),
            slope: constant.is_none().then(|| yielding(&kernel.slope)),
            dropout: kernel.forward.dropout.as_ref().map(yielding),
            q: q.as_ref().map(|to| storing(to, constant)),
            k: k.as_ref().map(|to| storing(to, constant)),
            v: v.as_ref().map(|to| storing(to, None)),
            operands: operands.iter().map(|(slope, to)| [yielding(slope), storing(to, None)]).collect(),
        }
    }
}

impl<T: Float> Loaded for LoadedGradient<T> {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let own = (&self.own, space);
        let Some(queries) = &self.queries else { return pass::bind(own, own, binder) };
        let extents: Vec<_> = queries.extents.iter().map(|extent| space.eval(extent) as usize).collect();
        let before = (queries, Space { extents: &extents, ..space });
        if binder.method == Method::MergedGradients {
            return pass::bind(own, before, binder);
        }
        let passes = [before, own].map(|half| pass::bind(half, half, binder));
        Ok(Box::new(Sequence(passes.into_iter().collect::<Result<_, _>>()?)))
    }
}

/// Passes that run one after another.
struct Sequence(Vec<Box<dyn Bound>>);

/// A step whose work another does.
pub(crate) struct Deferred;

impl Loaded for Deferred {
    fn bind(&self, _: Space, _: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        Ok(Box::new(Sequence(Vec::new())))
    }
}

impl Bound for Sequence {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        // SAFETY: the caller vouches for the run.
        self.0.iter().try_for_each(|pass| unsafe { pass.run(run) })
    }
}
