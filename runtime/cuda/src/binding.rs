//! A plan at fixed sizes: where each buffer lies, and what each step launches.

use std::ops::Range;
use std::sync::Arc;

use einfuse_cuda_kernels::COUNTER_BYTES;
use einfuse_plan::{Arena, Plan, Sizes, aligned};

use crate::driver::{Address, Stream};
use crate::error::Result;
use crate::launch::BoundLaunch;
use crate::step::{Addresses, BoundStep};

/// It keeps alive all that its launches name, but for a run's own memory. That memory holds the arena, the steps'
/// workspace, the arrival counters, and a copy of each port that is on the host, in that order.
pub(crate) struct Binding {
    pub plan: Arc<Plan>,
    pub sizes: Sizes,
    pub steps: Vec<Arc<BoundStep>>,
    /// Those of all the steps, in order.
    pub launches: Vec<Arc<BoundLaunch>>,
    arena: Arc<Arena>,
    workspace: Range<usize>,
    counters: Range<usize>,
    /// The size of each input, then of each output.
    pub port_bytes: Vec<usize>,
}

/// For each input and then each output, its address if the caller keeps it on the device.
pub(crate) type Residence = [Option<Address>];

impl Binding {
    /// `latest` is the plan at other sizes.
    pub fn new(plan: &Arc<Plan>, steps: Vec<Arc<BoundStep>>, sizes: &Sizes, latest: Option<&Self>) -> Self {
        let arena = latest.map(|latest| latest.arena.clone()).filter(|arena| arena.serves(plan, sizes));
        let arena = arena.unwrap_or_else(|| Arc::new(Arena::new(plan, sizes)));
        let workspace_bytes = steps.iter().map(|step| step.workspace_bytes).max().unwrap_or(0);
        let counter_bytes = if steps.iter().any(|step| step.has_counters) { COUNTER_BYTES } else { 0 };
        let workspace = arena.bytes..aligned(arena.bytes.saturating_add(workspace_bytes));
        let ports = plan.inputs.iter().chain(&plan.outputs);
        Self {
            plan: plan.clone(),
            sizes: sizes.clone(),
            launches: steps.iter().flat_map(|step| step.launches.iter().cloned()).collect(),
            steps,
            arena,
            counters: workspace.end..aligned(workspace.end.saturating_add(counter_bytes)),
            workspace,
            port_bytes: ports.map(|port| plan.buffers[port.buffer].bytes(sizes)).collect(),
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace.len()
    }

    pub fn has_counters(&self) -> bool {
        !self.counters.is_empty()
    }

    /// The memory that a run needs. A port that the residence leaves out is on the device.
    pub fn bytes(&self, residence: &Residence) -> usize {
        let on_host = self.port_bytes.iter().zip(residence).filter(|(_, address)| address.is_none());
        on_host.fold(self.counters.end, |end, (&bytes, _)| aligned(end.saturating_add(bytes)))
    }

    /// `base` must have room for [`bytes`](Self::bytes).
    pub fn addresses(&self, base: Address, residence: &Residence) -> Addresses {
        let start = |range: &Range<usize>| if range.is_empty() { 0 } else { base + range.start as u64 };
        let mut buffers: Vec<_> = self.arena.ranges.iter().map(start).collect();
        let mut free = self.counters.end;
        let ports = self.plan.inputs.iter().chain(&self.plan.outputs);
        for ((port, &bytes), address) in ports.zip(&self.port_bytes).zip(residence) {
            buffers[port.buffer] = address.unwrap_or_else(|| {
                let next = aligned(free.saturating_add(bytes));
                base + std::mem::replace(&mut free, next) as u64
            });
        }
        Addresses {
            base,
            buffers,
            workspace: base + self.workspace.start as u64,
            counters: start(&self.counters),
            fault_shift: 0,
        }
    }

    /// Puts every launch on the stream, and calls `after_step` behind each step. It neither allocates nor waits.
    ///
    /// # Safety
    /// The addresses must come from [`addresses`](Self::addresses), with counters that are zero. They and the binding
    /// must last until the work ends.
    pub unsafe fn enqueue(
        &self,
        stream: &Stream,
        addresses: &Addresses,
        mut after_step: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let mut follows_kernel = false;
        for (position, (step, dead)) in self.steps.iter().zip(&self.arena.dead_after).enumerate() {
            for launch in &step.launches {
                // SAFETY: the caller's promise.
                unsafe { launch.enqueue(stream, addresses, follows_kernel)? };
                follows_kernel = launch.kernel().is_some();
            }
            after_step()?;
            stream.discard(addresses.workspace, step.workspace_bytes)?;
            // If this step did the next one's work too, that one's results may already lie where these buffers did.
            let is_ahead = self.steps.get(position + 1).is_some_and(|next| next.launches.is_empty());
            for &buffer in dead.iter().filter(|_| !is_ahead) {
                stream.discard(addresses.buffers[buffer], self.arena.ranges[buffer].len())?;
            }
        }
        Ok(())
    }
}
