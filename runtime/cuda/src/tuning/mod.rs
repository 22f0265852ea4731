//! Times the ways to run each step on this GPU, and remembers the fastest that is right. See `docs/tuning.md`.
//!
//! `test_case` cuts a step out of its plan, and `trial` checks (by `agreement`) and times each choice for it on a
//! `bench`. `records` keeps the winners, which are the `tuning` that selection is given when a plan is loaded.

mod agreement;
mod bench;
mod records;
mod test_case;
mod trial;

use einfuse_cuda_kernels::tuning::{Bucket, spans};
use einfuse_plan::{Plan, Sizes};
use einfuse_runtime::Progress;
use indexmap::IndexMap;

pub(crate) use records::Records;
use test_case::TestCase;

use crate::engine::Engine;
use crate::error::{Error, Result};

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
            let Some(case) = TestCase::new(plan, &plan.steps[span.clone()]) else { continue };
            let bucket = Bucket::around(&case.step().extents, sizes);
            if !shared.records.of(shared, &case).contains_key(&bucket) {
                wanted.entry(case.key).or_insert((span.start, case));
            }
        }
        let (total, mut tuned) = (wanted.len(), 0);
        for (done, (step, case)) in wanted.into_values().enumerate() {
            tell(Progress::Trying { step, kind: case.step().kind(), done, total });
            let mut dropped = |candidate, cause| tell(Progress::Dropped { step, candidate, cause });
            match trial::run(self, &case, sizes, &mut dropped) {
                Ok(records) => {
                    records
                        .into_iter()
                        .for_each(|(bucket, record)| shared.records.add(shared, &case, bucket, record));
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
