//! The device memory that all of a test case's candidates run on.

use std::sync::Arc;

use einfuse_cuda_kernels::tuning::Choice;
use einfuse_cuda_kernels::{COUNTER_BYTES, Tuning};
use einfuse_plan::{BufferId, Place, Plan, Sizes, Step, Tensor};

use super::test_case::TestCase;
use crate::binding::Binding;
use crate::driver::{Allocation, Stream};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::step::Addresses;

pub(super) struct Bench {
    pub addresses: Addresses,
    /// By buffer; `None` for a weight.
    buffers: Vec<Option<Allocation>>,
    workspace: Allocation,
    counters: Allocation,
    /// Each buffer that the steps write, with what it holds beforehand.
    written: Vec<(BufferId, Tensor)>,
}

impl Bench {
    /// `plan` is the test case's, and only the `candidates` may run here.
    pub fn new<'a>(
        engine: &Engine,
        case: &TestCase,
        plan: &Plan,
        sizes: &Sizes,
        candidates: impl Iterator<Item = &'a Binding>,
    ) -> Result<Self> {
        let context = &engine.0.context;
        let writes: Vec<_> = plan.steps.iter().flat_map(Step::writes).collect();
        let (mut buffers, mut written) = (Vec::new(), Vec::new());
        for (id, buffer) in plan.buffers.iter().enumerate() {
            if buffer.place != Place::Arena {
                buffers.push(None);
                continue;
            }
            let memory = Allocation::new(context, buffer.bytes(sizes))?;
            let contents = case.contents(id, sizes);
            match writes.contains(&id) {
                true => written.push((id, contents)),
                false => engine.queue().stream.write(&memory, contents.bytes())?,
            }
            buffers.push(Some(memory));
        }

        let preparation = Arc::new(Plan { steps: Vec::from_iter(case.preparation()), ..plan.clone() });
        let preparation = engine.load_with(preparation, &Tuning::always(0, Choice::BASELINE))?.bind(sizes)?;
        let most = candidates.map(Binding::workspace_bytes).fold(preparation.workspace_bytes(), usize::max);
        let workspace = Allocation::new(context, most)?;
        let starts = buffers.iter().map(|memory| memory.as_ref().map_or(0, |memory| memory.address));
        let (base, counters) = (workspace.address, Allocation::new(context, COUNTER_BYTES)?);
        let addresses = Addresses {
            base,
            buffers: starts.collect(),
            workspace: base,
            counters: counters.address,
            fault_shift: 0,
        };
        let bench = Self { addresses, buffers, workspace, counters, written };
        let stream = &engine.queue().stream;
        stream.zero(&bench.counters)?;
        bench.enqueue(stream, &preparation).and(stream.synchronize())?;
        Ok(bench)
    }

    pub fn enqueue(&self, stream: &Stream, binding: &Binding) -> Result<()> {
        // SAFETY: each buffer has its length at the sizes of every candidate, and every caller waits for the work.
        binding
            .launches
            .iter()
            .try_for_each(|launch| unsafe { launch.enqueue(stream, &self.addresses, false) })
    }

    /// Runs a candidate once, from the same start as every other, so that none inherits a right answer.
    pub fn results(&self, stream: &Stream, binding: &Binding) -> Result<Vec<Tensor>> {
        let written =
            || self.written.iter().filter_map(|(id, before)| Some((self.buffers[*id].as_ref()?, before)));
        written().try_for_each(|(memory, before)| stream.write(memory, before.bytes()))?;
        stream.zero(&self.workspace)?;
        stream.zero(&self.counters)?;
        stream.discard(self.workspace.address, self.workspace.bytes)?;
        self.enqueue(stream, binding).and(stream.synchronize())?;
        let read = |(memory, before): (_, &Tensor)| {
            let mut bytes = vec![0; before.bytes().len()];
            stream.read(&mut bytes, memory)?;
            let after = Tensor::from_bytes(before.dtype(), before.shape().into(), bytes.into());
            after.ok_or_else(|| Error::Tuning("a result has the wrong length".into()))
        };
        written().map(read).collect()
    }
}
