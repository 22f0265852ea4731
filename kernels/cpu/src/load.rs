//! Carries out selection's choice for a step: loads it once, and binds it to each set of sizes.

use std::cell::RefCell;

use einfuse_plan::{Kernel, Plan, Sizes, Symbol};
use smallvec::SmallVec;

use crate::Error;
use crate::access::{Space, extents};
use crate::attention::{self, gradient};
use crate::loops::LoadedLoop;
use crate::matmul::depthwise::Depthwise;
use crate::matmul::packed::{Loader, PackedWeights};
use crate::matmul::{as_loop, encoded, gemm, integer, winograd};
use crate::routine;
use crate::select::{Choice, Processor};
use crate::simd::Isa;
use crate::step::{Binder, Bound, Loaded, Method, Run};

/// A step with its programs lowered and its weight packed.
pub struct LoadedStep {
    /// [`Choice::of`] the step, or its fallback.
    pub choice: Choice,
    position: usize,
    loaded: Box<dyn Loaded>,
}

/// A step at given sizes.
pub struct BoundStep {
    /// The working memory that all threads see.
    pub common_bytes: usize,
    /// The working memory of each thread.
    pub scratch_bytes: usize,
    bound: Box<dyn Bound>,
    /// The sizes that binding asked for.
    depends_on: SmallVec<[(Symbol, i64); 3]>,
}

impl LoadedStep {
    pub fn new(
        plan: &Plan,
        position: usize,
        isa: Isa,
        weights: &mut dyn PackedWeights,
    ) -> Result<Self, Error> {
        let (step, buffers, mut choice) =
            (&plan.steps[position], &plan.buffers[..], Choice::of(plan, position));
        let loader = &mut Loader { buffers, isa, weights };
        let loaded: Box<dyn Loaded> = match (&step.kernel, choice.method) {
            (_, Method::Deferred) => Box::new(gradient::Deferred),
            (Kernel::Loop(kernel), _) => Box::new(LoadedLoop::new(kernel, &step.extents, buffers, isa)),
            (Kernel::Routine { routine, inputs, output }, _) => {
                routine::load(routine, inputs, *output, loader)?
            }
            (Kernel::Attention(kernel), _) => attention::load(kernel, buffers, isa),
            (Kernel::AttentionGrad(kernel), Method::Gradient) => {
                gradient::load((step, kernel), None, buffers, isa)
            }
            (Kernel::AttentionGrad(kernel), _) => {
                gradient::load((step, kernel), gradient::deferred(plan, position - 1), buffers, isa)
            }
            (Kernel::Matmul(kernel), Method::DotProducts) => {
                Box::new(LoadedLoop::new(&as_loop(kernel), &step.extents, buffers, isa))
            }
            (Kernel::Matmul(kernel), Method::Depthwise(channel)) => {
                Box::new(Depthwise::new(kernel, channel, buffers, isa))
            }
            (Kernel::Matmul(kernel), Method::Winograd(axes)) => {
                match winograd::load(step, kernel, axes, loader)? {
                    Some(loaded) => loaded,
                    None => {
                        choice = Choice::DIRECT;
                        gemm::load(step, kernel, true, loader)?
                    }
                }
            }
            (Kernel::Matmul(kernel), Method::IntegerGemm { packs }) => {
                integer::load(step, kernel, packs, loader)?
            }
            (Kernel::Matmul(kernel), Method::DecodedPanels | Method::Unpacking { .. }) => {
                let weight = kernel.encoded(&kernel.b, step, buffers).expect("selection found it");
                encoded::load(step, kernel, weight, loader)?
            }
            (Kernel::Matmul(kernel), method) => {
                gemm::load(step, kernel, method == Method::Gemm { packs: true }, loader)?
            }
        };
        Ok(Self { choice, position, loaded })
    }

    /// The plan, and the processor's instruction set, must be those that the step was loaded with.
    pub fn bind(&self, plan: &Plan, processor: &Processor, sizes: &Sizes) -> Result<BoundStep, Error> {
        let depends_on = RefCell::new(SmallVec::new());
        let size = &|name: Symbol| {
            let entry = (name, sizes.get(name).unwrap_or(1));
            if !depends_on.borrow().contains(&entry) {
                depends_on.borrow_mut().push(entry);
            }
            entry.1
        };
        let extents = extents(&plan.steps[self.position], size)?;
        let space = Space { buffers: &plan.buffers, size, extents: &extents, roles: [&[]; 3] };
        let method = self.choice.at(plan, self.position, space, processor).method;
        let (scratch, common) = Default::default();
        let mut binder = Binder { method, threads: processor.threads(), scratch, common };
        let bound = self.loaded.bind(space, &mut binder)?;
        let (common_bytes, scratch_bytes) = (binder.common.bytes, binder.scratch.bytes);
        Ok(BoundStep { common_bytes, scratch_bytes, bound, depends_on: depends_on.into_inner() })
    }
}

impl BoundStep {
    /// Whether it is also right for other sizes. While a cache grows, most steps see no change.
    pub fn serves(&self, sizes: &Sizes) -> bool {
        self.depends_on.iter().all(|&(name, size)| sizes.get(name) == Some(size))
    }

    /// # Safety
    /// The run must have every buffer at its length for the step's sizes, and the working memory that it needs.
    pub unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.bound.run(run) }
    }
}
