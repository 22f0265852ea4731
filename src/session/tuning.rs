//! Tuning a session's plans.

use std::iter::once;
use std::sync::Arc;

use einfuse_cuda::Progress;

use super::{Loaded, Session};
use crate::model::Passes;
use crate::{Result, Shapes, lock};

impl Session {
    /// Tunes the steps that have no choice yet for shapes like these. Runs that are under way finish as they began.
    pub(crate) fn tune(&self, shapes: &Shapes, tell: &mut dyn FnMut(Progress)) -> Result<()> {
        let (sizes, inputs) = shapes.bind(&self.model, &self.options.dims)?;
        let mut serving = vec![self.loaded(&sizes, &inputs, Passes::Together)?];
        serving.extend(self.find(&sizes, &inputs, Passes::Apart)?);
        let (_planning, mut tuned) = (lock(&self.planning), 0);
        for executable in serving.iter().flat_map(|loaded| once(&loaded.executable).chain(&loaded.backward)) {
            tuned += self.backend.tune(&executable.plan, &sizes, tell)?;
        }
        if tuned == 0 {
            return Ok(());
        }
        // Choices are read when a plan is loaded, and any plan may have such steps. The weights stay where they are.
        let stale = lock(&self.plans).clone();
        for old in stale {
            let executable = self.backend.reload(&old.executable)?;
            let backward = old.backward.as_ref().map(|old| self.backend.reload(old)).transpose()?;
            let (compiled, pruned) = (old.compiled.clone(), Default::default());
            let new = Arc::new(Loaded { compiled, executable, backward, pruned });
            if let Some(place) = lock(&self.plans).iter_mut().find(|place| Arc::ptr_eq(place, &old)) {
                *place = new;
            }
        }
        Ok(())
    }
}
