//! Tuning a session's plans.

use std::iter::once;
use std::sync::Arc;

use einfuse_plan::Sizes;
use einfuse_runtime::Progress;

use super::backend::LoadedPlan;
use super::{Loaded, Session, Used};
use crate::model::Passes;
use crate::{Result, Shapes, lock};

impl Session {
    /// Tunes the steps that have no choice yet for shapes like these. Runs that are under way finish as they began.
    pub(crate) fn tune(&self, shapes: &Shapes, tell: &mut dyn FnMut(Progress)) -> Result<()> {
        let trace = match self.used_at(shapes)?.0 {
            Used::Program(trace) => trace,
            Used::Plan(loaded, mut sizes) => {
                let (_, inputs) = shapes.bind(&self.model, &self.options.dims)?;
                let split = self.find(&self.model, &mut sizes, &inputs, Passes::Apart)?;
                return self.tune_plans(&Vec::from_iter(once(loaded).chain(split)), &sizes, tell);
            }
        };
        let (_planning, mut tuned) = (lock(&self.planning), 0);
        for (stage, sizes) in trace.plans() {
            tuned += self.engine.backend.tune(&stage.plan, sizes, tell)?;
        }
        if tuned == 0 { Ok(()) } else { self.stages.reload() }
    }

    /// Each plan is loaded anew if any step gets a choice.
    pub(super) fn tune_plans(
        &self,
        serving: &[Arc<Loaded>],
        sizes: &Sizes,
        tell: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let (_planning, mut tuned) = (lock(&self.planning), 0);
        for pass in serving.iter().flat_map(|loaded| once(&loaded.forward).chain(&loaded.backward)) {
            tuned += self.engine.backend.tune(&pass.plan, sizes, tell)?;
        }
        if tuned == 0 {
            return Ok(());
        }
        // Choices are read when a plan is loaded, and any plan may have such steps. The weights stay where they are.
        let stale: Vec<_> = lock(&self.plans).iter().map(|(&serial, old)| (serial, old.clone())).collect();
        for (serial, old) in stale {
            let (forward, backward) =
                (old.forward.reload()?, old.backward.as_ref().map(LoadedPlan::reload).transpose()?);
            let (compiled, pruned) = (old.compiled.clone(), Default::default());
            let journal = self.engine.load_journal(&compiled)?;
            if let Some(place) = lock(&self.plans).peek_mut(&serial) {
                *place = Arc::new(Loaded { compiled, forward, backward, journal, pruned });
            }
        }
        Ok(())
    }
}
