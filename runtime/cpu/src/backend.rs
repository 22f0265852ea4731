//! The CPU as a [`Backend`].

use std::sync::Arc;

use einfuse_plan::{Plan, Sizes, Target};
use einfuse_runtime::{self as runtime, Backend, Input, Listing, Output, Profile, Result, on_host};

use crate::{Engine, Error, Executable};

impl Backend for Engine {
    fn target(&self) -> Target {
        Target::Cpu
    }

    fn name(&self) -> String {
        format!("{}, {} thread{}", self.isa(), self.threads(), if self.threads() == 1 { "" } else { "s" })
    }

    fn load(&self, plan: Arc<Plan>) -> Result<Box<dyn runtime::Executable>> {
        Ok(Box::new(self.load(plan).map_err(classified)?))
    }
}

impl runtime::Executable for Executable {
    fn listing(&self, sizes: &Sizes) -> Result<Listing> {
        Ok(Listing { launches: self.schedule(sizes).summary(), code: None })
    }

    fn prepare(&self, sizes: &Sizes) -> Result<()> {
        self.prepare(sizes).map_err(classified)
    }

    fn run(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<()> {
        on_host(inputs, outputs, |inputs, outputs| self.run(sizes, inputs, outputs).map_err(classified))
    }

    fn profile(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<Profile> {
        on_host(inputs, outputs, |inputs, outputs| self.profile(sizes, inputs, outputs).map_err(classified))
    }
}

fn classified(error: Error) -> runtime::Error {
    let message = error.to_string();
    match error {
        Error::Interrupted => runtime::Error::Interrupted,
        Error::Lookup { position, extent, .. } => runtime::Error::Lookup { position, extent, message },
        Error::OutOfMemory { .. } | Error::WeightsTooLarge { .. } => runtime::Error::OutOfMemory(message),
        _ => runtime::Error::Failed(message),
    }
}
