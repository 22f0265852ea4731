//! A GPU as a [`Backend`].

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use einfuse_plan::{Plan, Sizes, Target};
use einfuse_runtime::{
    self as runtime, Backend, Counters, DeviceMemory, Input, Listing, Output, Profile, Progress, Result,
};

use crate::engine::Engine;
use crate::error::Error;
use crate::executable::Executable;
use crate::listing::listing_of;

impl Backend for Engine {
    fn target(&self) -> Target {
        self.target()
    }

    fn name(&self) -> String {
        format!("{}, {}", self.device().name, self.target())
    }

    fn load(&self, plan: Arc<Plan>) -> Result<Box<dyn runtime::Executable>> {
        Ok(Box::new(self.load(plan)?))
    }

    fn memory(&self) -> Option<&dyn DeviceMemory> {
        Some(self)
    }

    fn counters(&self) -> Counters {
        let (own, mut all) = (self.counters(), Counters::default());
        (all.kernels_compiled, all.kernels_read_from_cache) =
            (own.kernels_compiled, own.kernels_read_from_cache);
        (all.graphs_captured, all.graphs_replayed) = (own.graphs_captured, own.graphs_replayed);
        all
    }

    fn tune(&self, plan: &Plan, sizes: &Sizes, tell: &mut dyn FnMut(Progress)) -> Result<usize> {
        Ok(self.tune(plan, sizes, tell)?)
    }
}

impl runtime::Executable for Executable {
    fn listing(&self, sizes: &Sizes) -> Result<Listing> {
        Ok(listing_of(&self.schedule(sizes)?))
    }

    fn prepare(&self, sizes: &Sizes) -> Result<()> {
        Ok(self.prepare(sizes)?)
    }

    fn prepare_like(&self, earlier: &dyn runtime::Executable) -> Result<()> {
        (earlier as &dyn Any).downcast_ref().map_or(Ok(()), |earlier| Ok(self.prepare_like(earlier)?))
    }

    fn run(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<()> {
        Ok(self.run_with(sizes, inputs, outputs)?)
    }

    fn start(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<()> {
        Ok(self.start(sizes, inputs, outputs)?)
    }

    fn start_with_receipt(
        &self,
        sizes: &Sizes,
        inputs: &[Input],
        outputs: &mut [Output],
    ) -> Result<Option<Box<dyn einfuse_runtime::Receipt>>> {
        Ok(self.start_with_receipt(sizes, inputs, outputs)?.map(|receipt| Box::new(receipt) as _))
    }

    fn workspace_bytes(&self, sizes: &Sizes) -> Result<usize> {
        Ok(self.workspace_bytes(sizes)?)
    }

    unsafe fn enqueue(
        &self,
        sizes: &Sizes,
        stream: usize,
        workspace: Range<u64>,
        ports: &[u64],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.enqueue(sizes, stream, workspace, ports) }?)
    }

    fn profile(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<Profile> {
        Ok(self.profile(sizes, inputs, outputs)?)
    }

    fn device_times(
        &self,
        sizes: &Sizes,
        inputs: &[Input],
        outputs: &mut [Output],
        runs: usize,
    ) -> Result<Vec<Duration>> {
        Ok(self.time(sizes, inputs, outputs, runs)?)
    }
}

impl From<Error> for runtime::Error {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Missing { .. } | Error::NoSuchDevice { .. } | Error::OldDevice { .. } => {
                Self::Unavailable(message)
            }
            Error::IndexOutOfRange { position, extent, .. } => Self::Lookup { position, extent, message },
            Error::OutOfMemory { .. } => Self::OutOfMemory(message),
            Error::Schedule(_) => Self::Unsupported(message),
            _ => Self::Failed(message),
        }
    }
}
