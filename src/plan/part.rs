//! One straight plan at given sizes: a whole model, or a stage of its program.

use std::sync::{Arc, OnceLock};

use einfuse_cpu::Processor;
use einfuse_cuda_kernels::Libraries;
use einfuse_plan::{LaunchSummary, Math, Sizes, Target};
use einfuse_runtime::Listing;

use super::{Compiled, Launch, Step};
use crate::session::LoadedPlan;
use crate::{DType, Result};

#[derive(Clone)]
pub(crate) struct Part {
    pub compiled: Arc<Compiled>,
    /// The compiled plan, or its backward plan.
    pub lowered: Arc<einfuse_plan::Plan>,
    pub sizes: Sizes,
    /// Made when it is first needed. It is an error if the sizes are past the kernels' limits.
    listing: OnceLock<einfuse_runtime::Result<Arc<Listing>>>,
    /// How often a run went through it.
    pub runs: usize,
    /// Why it is followed by another.
    pub reason: Option<String>,
}

impl Part {
    pub fn new(compiled: Arc<Compiled>, sizes: Sizes) -> Self {
        Self {
            lowered: compiled.inner.plan.clone(),
            compiled,
            sizes,
            listing: OnceLock::new(),
            runs: 1,
            reason: None,
        }
    }

    /// With the launches that a device makes.
    pub fn loaded(compiled: Arc<Compiled>, pass: &LoadedPlan, sizes: Sizes) -> Result<Self> {
        let listing = Ok(Arc::new(pass.executable.listing(&sizes)?)).into();
        Ok(Self { lowered: pass.plan.clone(), listing, ..Self::new(compiled, sizes) })
    }

    pub fn backward(&self) -> Option<Self> {
        let lowered = self.compiled.backward.as_ref()?.plan.clone();
        Some(Self { lowered, listing: OnceLock::new(), ..self.clone() })
    }

    pub fn in_program(self, runs: usize, reason: Option<String>) -> Self {
        Self { runs, reason, ..self }
    }

    /// Lists the launches for this machine's processor or libraries, rather than for typical ones.
    #[cfg(feature = "cli")]
    pub fn on_this_machine(self) -> Self {
        let listing = self.select(|| einfuse_cpu::Engine::new(0).processor(), einfuse_cuda::libraries);
        Self { listing: listing.into(), ..self }
    }

    pub fn listing(&self) -> Result<&Arc<Listing>> {
        let listing = self.listing.get_or_init(|| self.select(Processor::typical, Libraries::default));
        listing.as_ref().map_err(|error| error.clone().into())
    }

    /// By step, or empty if the plan cannot run.
    pub fn launches(&self) -> &[Vec<LaunchSummary>] {
        self.listing().map_or(&[], |listing| &listing.launches)
    }

    pub fn steps(&self) -> impl Iterator<Item = Step> {
        let (plan, sizes) = (&self.lowered, &self.sizes);
        plan.steps.iter().zip(plan.kinds()).enumerate().map(|(position, (step, kind))| Step {
            kind,
            flops: step.flops(sizes),
            bytes: step.bytes(plan, sizes),
            sources: step.sources.iter().map(ToString::to_string).collect(),
            launches: self.launches().get(position).into_iter().flatten().map(Launch::new).collect(),
        })
    }

    pub fn tolerance(&self) -> f64 {
        let of_type = |dtype| match dtype {
            DType::Bf16 => 6e-2,
            DType::F16 => 1e-2,
            DType::F32 => 1e-4,
            _ => 1e-9,
        };
        let products = self.lowered.steps.iter().filter_map(|step| step.math());
        let graph = &self.compiled.inner.graph;
        let products = products.map(|math| if math == Math::Tf32 { 5e-3 } else { of_type(math.storage()) });
        products.chain(graph.live().into_iter().map(|id| of_type(graph[id].dtype))).fold(0.0, f64::max)
    }

    fn select(
        &self,
        processor: fn() -> Processor,
        libraries: fn() -> Libraries,
    ) -> einfuse_runtime::Result<Arc<Listing>> {
        let (plan, sizes) = (&self.lowered, &self.sizes);
        Ok(Arc::new(match plan.target {
            Target::Cpu => {
                Listing { launches: einfuse_cpu::select(plan, &processor(), sizes).summary(), code: None }
            }
            Target::Cuda(_) => einfuse_cuda::listing(plan, sizes, &libraries())?,
        }))
    }
}
