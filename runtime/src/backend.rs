//! What a session asks of a back end. The defaults suit one that runs on the host and has nothing to tune.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use einfuse_plan::{Plan, Sizes, Target};

use crate::{Counters, DeviceMemory, Error, Input, Listing, Output, Profile, Progress, Result};

/// A device, with the weights and working memory that all its plans share.
pub trait Backend: Send + Sync {
    /// What to compile plans for.
    fn target(&self) -> Target;

    /// The device in words.
    fn name(&self) -> String;

    /// Does all the work that does not depend on sizes.
    fn load(&self, plan: Arc<Plan>) -> Result<Box<dyn Executable>>;

    /// The device's own memory, if it has any.
    fn memory(&self) -> Option<&dyn DeviceMemory> {
        None
    }

    /// A back end fills in the counts that it keeps, and leaves the others at their defaults.
    fn counters(&self) -> Counters {
        Counters::default()
    }

    /// Times the ways to run each step, and says how many steps got a choice. Plans that are loaded afterwards use it.
    fn tune(&self, _plan: &Plan, _sizes: &Sizes, _tell: &mut dyn FnMut(Progress)) -> Result<usize> {
        Ok(0)
    }
}

/// A loaded plan. Inputs and outputs are in the order of its ports. An output in place must hold its input.
pub trait Executable: Any + Send + Sync {
    /// What a run at these sizes launches.
    fn listing(&self, sizes: &Sizes) -> Result<Listing>;

    /// Does ahead of time what the first runs at these sizes would do.
    fn prepare(&self, sizes: &Sizes) -> Result<()>;

    /// Prepares for the sizes that an earlier load of the same plan was prepared for.
    fn prepare_like(&self, _earlier: &dyn Executable) -> Result<()> {
        Ok(())
    }

    /// Runs the plan, and waits for it to end.
    fn run(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<()>;

    /// Runs the plan, and waits only if an output is on the host. Inputs there have been read when it returns. A bad
    /// index fails the next run, read or wait instead.
    fn start(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<()> {
        self.run(sizes, inputs, outputs)
    }

    /// As [`start`](Self::start). If the run may yet fail, the receipt will tell whether this very run did.
    fn start_with_receipt(
        &self,
        sizes: &Sizes,
        inputs: &[Input],
        outputs: &mut [Output],
    ) -> Result<Option<Box<dyn Receipt>>> {
        self.start(sizes, inputs, outputs).map(|()| None)
    }

    /// The bytes of workspace that [`enqueue`](Self::enqueue) needs.
    fn workspace_bytes(&self, _: &Sizes) -> Result<usize> {
        Ok(0)
    }

    /// Puts a run on another library's stream, with the address of each input and then of each output. It allocates
    /// nothing on the device and waits for nothing, so the stream may be under capture.
    ///
    /// # Safety
    /// The stream must be live. The ports must be aligned to 16 bytes and as long as these sizes need, and the
    /// workspace aligned to 256. All must be on the device, and be this run's until the stream has passed it.
    unsafe fn enqueue(
        &self,
        _: &Sizes,
        _stream: usize,
        _workspace: Range<u64>,
        _ports: &[u64],
    ) -> Result<()> {
        Err(Error::Unsupported("a plan for the CPU cannot run on a CUDA stream".into()))
    }

    /// Runs it on host memory a step at a time, and times each.
    fn profile(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<Profile>;

    /// The time of each of so many runs on host memory, without the transfers, if the device has its own clock.
    fn device_times(&self, _: &Sizes, _: &[Input], _: &mut [Output], _runs: usize) -> Result<Vec<Duration>> {
        Ok(Vec::new())
    }
}

/// Stands for a run that did not wait.
pub trait Receipt: Send {
    /// Whether the run met a bad index, or `None` if it has not ended. The error is left for a run, read or wait.
    fn has_failed(&self, waits: bool) -> Result<Option<bool>>;
}
