//! Times the ways to run each step on this GPU, and remembers the fastest that is right. See `docs/tuning.md`.
//!
//! `specimen` cuts a step out of its plan, `choice` lists the ways to run it, and `trial` checks (by `agreement`)
//! and times them on a `bench`. `records` keeps the winners, and `tuned` picks among them when a loaded step meets
//! its sizes.

mod agreement;
mod bench;
mod choice;
mod records;
#[path = "test_case.rs"]
mod specimen;
mod trial;
mod tuned;

use indexmap::IndexMap;

use einfuse_plan::{Plan, Sizes};
use einfuse_runtime::Progress;

use records::Bucket;
pub(crate) use records::Records;
use specimen::Specimen;
pub(crate) use tuned::Tuned;

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::generated::spans;

impl Engine {
    /// Tunes each distinct step that has no choice yet for the bucket of these sizes, and says how many got one.
    /// The choices apply to plans that are loaded afterwards.
    pub fn tune(&self, plan: &Plan, sizes: &Sizes, tell: &mut dyn FnMut(Progress)) -> Result<usize> {
        if !plan.admits(sizes) {
            return Err(Error::Sizes(format!("{sizes:?}")));
        }
        let shared = &*self.0;
        let _current = shared.context.enter()?;
        let mut wanted = IndexMap::new();
        for span in spans(plan) {
            let Some(specimen) = Specimen::new(plan, &plan.steps[span.clone()]) else { continue };
            let bucket = Bucket::around(&specimen.step().extents, sizes);
            if !shared.records.of(shared, &specimen).contains_key(&bucket) {
                wanted.entry(specimen.key).or_insert((span.start, specimen));
            }
        }
        let (total, mut tuned) = (wanted.len(), 0);
        for (done, (step, specimen)) in wanted.into_values().enumerate() {
            tell(Progress::Trying { step, kind: specimen.step().kind(), done, total });
            let mut dropped = |candidate, cause| tell(Progress::Dropped { step, candidate, cause });
            match trial::hold(self, &specimen, sizes, &mut dropped) {
                Ok(records) => {
                    records
                        .into_iter()
                        .for_each(|(bucket, record)| shared.records.add(shared, &specimen, bucket, record));
                    tuned += 1;
                }
                Err(cause) => {
                    // After some faults a GPU refuses all work, and the rest would be skipped for no good reason.
                    self.queue().stream.synchronize()?;
                    tell(Progress::Skipped { step, cause: cause.to_string() });
                }
            }
        }
        Ok(tuned)
    }
}
