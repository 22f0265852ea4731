//! Records in device memory, where kernels report a position that is out of range.

use std::sync::Arc;

use einfuse_plan::Plan;

use crate::driver::{Allocation, Context, Stream};
use crate::error::{Error, Result};

/// The size of `Fault` in `index.cuh`: the position, then 1 + the extent, or 0 if all is well.
const RECORD_BYTES: usize = 16;

pub(crate) struct Faults {
    memory: Arc<Allocation>,
    /// The steps that have a record, in order.
    steps: Vec<usize>,
}

impl Faults {
    pub fn new(context: &Arc<Context>, stream: &Stream, steps: Vec<usize>) -> Result<Self> {
        let memory = Allocation::new(context, steps.len() * RECORD_BYTES)?;
        stream.zero(&memory)?;
        Ok(Self { memory: Arc::new(memory), steps })
    }

    /// The record of a step that has one, as memory and an offset in it.
    pub fn record(&self, step: usize) -> (&Arc<Allocation>, u64) {
        (&self.memory, (self.steps.partition_point(|&other| other < step) * RECORD_BYTES) as u64)
    }

    /// Waits for the stream, then reports the first fault and clears them all.
    pub fn finish(&self, stream: &Stream, plan: &Plan) -> Result<()> {
        let mut records = vec![0; self.steps.len() * RECORD_BYTES];
        stream.read(&mut records, &self.memory)?;
        let words: Vec<_> = records.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect();
        let Some((record, &step)) = words.chunks(2).zip(&self.steps).find(|(record, _)| record[1] != 0)
        else {
            return Ok(());
        };
        stream.zero(&self.memory)?;
        let place = plan.name_of_step(step);
        Err(Error::IndexOutOfRange { position: record[0], extent: record[1] - 1, place })
    }
}
