//! The gradients of a fold, from scores that are recomputed a tile at a time.
//!
//! One [`pass`] over the queries and keys gives any of the gradients. A plan has a step for the queries' and
//! another for the keys' and values', as a GPU needs. Here the two are one pass: five products instead of seven.
//! Where the sums of the keys' gradients are too large for each thread to have its own, it goes in [`blocks`].

mod blocks;
mod chain;
mod kernels;
mod pass;
mod reductions;
mod tile;

use std::sync::Arc;

use einfuse_plan::{
    Affine, AttentionGrad, Buffer, DType, Dim, FoldKind, Grads, Kernel, Operand, Place, Plan, Program,
    Scalar, Step,
};

use self::chain::Derivatives;
use self::kernels::GradientKernels;
use self::reductions::LoadedReductions;
use super::kernels::Float;
use super::{LoadedAttention, group};
use crate::Error;
use crate::access::Space;
use crate::multiply::TileWidth;
use crate::program::{Code, Ending, lower};
use crate::simd::{Isa, dispatch};
use crate::step::{Binder, Bound, Loaded, Method, Run};

/// One of the plan's two steps: the one for the queries, or the one for the keys and values.
struct GradientHalf<T> {
    kernel: AttentionGrad,
    extents: Vec<Dim>,
    forward: Arc<LoadedAttention<T>>,
    kernels: GradientKernels<T>,
    derivatives: Derivatives,
    reductions: Option<LoadedReductions>,
    // The stores of the gradients that are wanted.
    q: Option<Arc<Code>>,
    k: Option<Arc<Code>>,
    v: Option<Arc<Code>>,
}

struct LoadedGradient<T> {
    own: Arc<GradientHalf<T>>,
    /// The step before, if it has left its work to this one.
    queries: Option<Arc<GradientHalf<T>>>,
}

type GradientStep<'a> = (&'a Step, &'a AttentionGrad);
type HalfInSpace<'a, T> = (&'a Arc<GradientHalf<T>>, Space<'a>);

/// Loads a step, and the deferred one before it if there is one.
pub(crate) fn load(
    own: GradientStep,
    before: Option<GradientStep>,
    buffers: &[Buffer],
    isa: Isa,
) -> Box<dyn Loaded> {
    if own.1.forward.math.accumulator() == DType::F64 {
        Box::new(LoadedGradient::new(own, before, buffers, isa, GradientKernels::of_doubles()))
    } else {
        let kernels = dispatch!(isa, V => GradientKernels::new::<V>());
        Box::new(LoadedGradient::new(own, before, buffers, isa, kernels))
    }
}

/// The step at `position`, if it is the launch for queries and can leave its work to the one for keys.
///
/// The work goes to the later step, because only then does the arena hold the buffers of both.
pub(crate) fn deferred(plan: &Plan, position: usize) -> Option<GradientStep<'_>> {
    let [first, later @ ..] = &plan.steps[position..] else { return None };
    let (Kernel::AttentionGrad(queries), Kernel::AttentionGrad(keys)) =
        (&first.kernel, &later.first()?.kernel)
    else {
        return None;
    };
    let (Grads::Queries { operands, .. }, Grads::Keys { .. }) = (&queries.grads, &keys.grads) else {
        return None;
    };
    let outlives = |buffer: usize| {
        !matches!(plan.buffers[buffer].place, Place::Arena)
            || later.iter().any(|step| step.reads().contains(&buffer))
    };
    let is_awaited = first.writes().iter().any(|buffer| later[0].reads().contains(buffer));
    let can_wait = !is_awaited && first.reads().into_iter().chain(first.writes()).all(outlives);
    (operands.is_empty() && can_wait).then_some((first, queries))
}

/// Whether a deferred step meets the same scores as the next, in the same order. Grouped heads may be a batch axis in
/// one and a query axis in the other.
pub(crate) fn can_share_pass(own: &AttentionGrad, space: Space, (step, deferred): GradientStep) -> bool {
    // What a step computes at each score, with its functions of the axes set apart as functions of the flat roles.
    let meaning = |kernel: &AttentionGrad, space: Space| {
        let grads = Grads::Keys { k: None, v: None };
        let mut bare =
            AttentionGrad { grads, reductions: Program::default(), output: None, ..kernel.clone() };
        let forward = &mut bare.forward;
        let [batch, queries, keys, depth, width] = [
            &mut forward.batch,
            &mut forward.queries,
            &mut forward.keys,
            &mut forward.depth,
            &mut forward.width,
        ]
        .map(std::mem::take);
        let (rows, columns) = ([batch, queries].concat(), [&depth[..], &width].concat());
        let map = |affine: &mut Affine| space.with(&rows, &keys, &columns).map(&std::mem::take(affine));
        let band = forward.band.iter_mut().flat_map(|band| band.first.iter_mut().chain(&mut band.last));
        let mut maps: Vec<_> = band.map(map).collect();
        let mut bare = Kernel::AttentionGrad(Box::new(bare));
        maps.extend(bare.affines_mut().into_iter().map(map));
        (bare, maps, [&rows, &keys, &depth, &width].map(|role| space.count(role)))
    };
    let extents: Vec<_> = step.extents.iter().map(|extent| space.eval(extent) as usize).collect();
    meaning(own, space) == meaning(deferred, Space { extents: &extents, ..space })
}

/// Whether a step goes in blocks. A maximum has a pass whenever it can, since that visits only each row's winner.
pub(crate) fn goes_in_blocks(kernel: &AttentionGrad, space: Space, threads: usize) -> bool {
    let forward = &kernel.forward;
    let sums = space.count(&forward.keys) * space.count(&forward.depth) * forward.math.accumulator().size();
    let is_large = forward.v.is_none() && sums.saturating_mul(threads) > pass::SUMS_BUDGET;
    group::is_wide(forward, space) || (is_large && forward.fold != FoldKind::Max)
}

/// The tasks of a step, which may do the work of a deferred one too.
pub(crate) fn tasks(
    kernel: &AttentionGrad,
    deferred: Option<GradientStep>,
    space: Space,
    tile: TileWidth,
    threads: usize,
) -> usize {
    let mut halves = deferred.iter().map(|step| step.1).chain([kernel]);
    let reduces = halves.any(|half| half.reductions.writes().next().is_some());
    if goes_in_blocks(kernel, space, threads) {
        blocks::split(&kernel.forward, space, tile.panel, threads, reduces).1
    } else {
        pass::split(kernel, space, tile.lanes, threads, reduces)[2]
    }
}

impl<T: Float> LoadedGradient<T> {
    fn new(
        own: GradientStep,
        before: Option<GradientStep>,
        buffers: &[Buffer],
        isa: Isa,
        kernels: GradientKernels<T>,
    ) -> Self {
        let half = |step| Arc::new(GradientHalf::new(step, buffers, isa, kernels));
        Self { own: half(own), queries: before.map(half) }
    }
}

impl<T: Float> GradientHalf<T> {
    fn new((step, kernel): GradientStep, buffers: &[Buffer], isa: Isa, kernels: GradientKernels<T>) -> Self {
        let storing = |to: &Option<Operand>, factor: Option<f64>| {
            let program = Program::store_product(
                kernel.forward.math.accumulator(),
                factor.map(Scalar::Float),
                to.as_ref()?,
            );
            Some(lower(&program, buffers, isa, Ending::Stores))
        };
        let (q, k, v, operands) = match &kernel.grads {
            Grads::Queries { q, operands } => (q, &None, &None, &operands[..]),
            Grads::Keys { k, v } => (&None, k, v, &[][..]),
        };
        let derivatives = Derivatives::new(kernel, operands, buffers, isa);
        let constant = Some(derivatives.factor).filter(|&factor| factor != 1.0);
        Self {
            kernel: kernel.clone(),
            extents: step.extents.clone(),
            forward: LoadedAttention::new(&kernel.forward, operands.is_empty(), buffers, isa),
            kernels,
            reductions: LoadedReductions::new(&kernel.reductions, derivatives.scale, buffers, isa),
            derivatives,
            q: storing(q, constant),
            k: storing(k, constant),
            v: storing(v, None),
        }
    }
}

/// Binds one pass for the work of one or both halves, of which the last says how it goes.
fn bind<T: Float>(halves: &[HalfInSpace<T>], binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
    let (half, space) = halves[halves.len() - 1];
    if goes_in_blocks(&half.kernel, space, binder.threads) {
        blocks::bind(halves, binder)
    } else {
        pass::bind(halves, binder)
    }
}

impl<T: Float> Loaded for LoadedGradient<T> {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let own = (&self.own, space);
        let Some(queries) = &self.queries else { return bind(&[own], binder) };
        let extents: Vec<_> = queries.extents.iter().map(|extent| space.eval(extent) as usize).collect();
        let before = (queries, Space { extents: &extents, ..space });
        if binder.method == Method::MergedGradients {
            return bind(&[before, own], binder);
        }
        let passes = [before, own].map(|half| bind(&[half], binder));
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
