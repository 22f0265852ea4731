//! A plan at fixed sizes: where each buffer lies, and what each step launches.

use std::ops::Range;
use std::sync::Arc;

use einfuse_plan::{Arena, Plan, Sizes, aligned};

use crate::driver::{Address, Stream};
use crate::error::Result;
use crate::step::{Addresses, BoundStep};

pub(crate) struct Binding {
    pub plan: Arc<Plan>,
    pub steps: Vec<BoundStep>,
    arena: Arena,
    workspace: Range<usize>,
    /// The size of each input, then of each output.
    pub port_bytes: Vec<usize>,
}

/// For each input and then each output, its address if the caller keeps it on the device.
pub(crate) type Residence = Vec<Option<Address>>;

impl Binding {
    pub fn new(plan: &Arc<Plan>, steps: Vec<BoundStep>, sizes: &Sizes) -> Self {
        let arena = Arena::new(plan, sizes);
        let workspace_bytes = steps.iter().map(BoundStep::workspace_bytes).max().unwrap_or(0);
        let ports = plan.inputs.iter().chain(&plan.outputs);
        Self {
            plan: plan.clone(),
            steps,
            workspace: arena.bytes..aligned(arena.bytes.saturating_add(workspace_bytes)),
            arena,
            port_bytes: ports.map(|port| plan.buffers[port.buffer].bytes(sizes)).collect(),
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace.len()
    }

    /// The engine's arena holds the intermediates, the workspace, and a copy of each port that is on the host.
    pub fn bytes(&self, residence: &Residence) -> usize {
        let on_host = self.port_bytes.iter().zip(residence).filter(|(_, address)| address.is_none());
        on_host.fold(self.workspace.end, |end, (&bytes, _)| aligned(end.saturating_add(bytes)))
    }

    /// `base` must have room for [`bytes`](Self::bytes).
    pub fn addresses(&self, base: Address, residence: &Residence) -> Addresses {
        let start = |range: &Range<usize>| if range.is_empty() { 0 } else { base + range.start as u64 };
        let mut buffers: Vec<_> = self.arena.ranges.iter().map(start).collect();
        let mut free = self.workspace.end;
        let ports = self.plan.inputs.iter().chain(&self.plan.outputs);
        for ((port, &bytes), address) in ports.zip(&self.port_bytes).zip(residence) {
            buffers[port.buffer] = address.unwrap_or_else(|| {
                let next = aligned(free.saturating_add(bytes));
                base + std::mem::replace(&mut free, next) as u64
            });
        }
        Addresses { buffers, workspace: base + self.workspace.start as u64 }
    }

    /// Puts every step on the stream, and calls `after_step` behind each.
    ///
    /// # Safety
    /// The addresses must come from [`addresses`](Self::addresses), and last until the work ends.
    pub unsafe fn enqueue(
        &self,
        stream: &Stream,
        addresses: &Addresses,
        mut after_step: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        for (step, dead) in self.steps.iter().zip(&self.arena.dead_after) {
            // SAFETY: the caller's promise.
            unsafe { step.enqueue(stream, addresses)? };
            after_step()?;
            stream.discard(addresses.workspace, step.workspace_bytes())?;
            for &buffer in dead {
                stream.discard(addresses.buffers[buffer], self.arena.ranges[buffer].len())?;
            }
        }
        Ok(())
    }
}
