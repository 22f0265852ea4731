//! Records in mapped host memory, where kernels report a position that is out of range. Looking at them takes no copy
//! and no wait.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use einfuse_plan::Plan;

use crate::driver::{Address, Context, Pinned};
use crate::error::{Error, Result};
use crate::lock;

/// `Fault` in `index.cuh`.
#[repr(C)]
struct Record {
    position: AtomicI64,
    /// 0 if all is well.
    extent_plus_one: AtomicI64,
}

/// The records of one loaded plan, or of one run of it.
pub(crate) struct Faults {
    memory: Pinned,
    address: Address,
    /// The steps that have a record, in order, each with its name.
    steps: Vec<(usize, String)>,
    /// Set when a fault is reported and its record cleared.
    was_raised: AtomicBool,
}

impl Faults {
    /// The address of the record of a step that has one.
    pub fn address(&self, step: usize) -> Address {
        self.address + (self.steps.partition_point(|other| other.0 < step) * size_of::<Record>()) as u64
    }

    fn records(&self) -> &[Record] {
        // SAFETY: the memory is aligned, holds this many, and is only reached through atomics and by kernels.
        unsafe { std::slice::from_raw_parts(self.memory.start.cast(), self.steps.len()) }
    }

    /// Whether a fault has been met, reported or not. The work that may raise one must have ended.
    pub fn has_failed(&self) -> bool {
        self.is_raised() || self.was_raised.load(Ordering::Acquire)
    }

    fn is_raised(&self) -> bool {
        self.records().iter().any(|record| record.extent_plus_one.load(Ordering::Acquire) != 0)
    }
}

/// The records of all of an engine's plans. Those of a plan that is gone stay until they have been read.
#[derive(Default)]
pub(crate) struct FaultLog(Mutex<Vec<Arc<Faults>>>);

impl FaultLog {
    /// Makes records for some of a plan's steps, if there are any.
    pub fn add(&self, context: &Arc<Context>, plan: &Plan, steps: &[usize]) -> Result<Option<Arc<Faults>>> {
        let steps: Vec<_> = steps.iter().map(|&step| (step, plan.name_of_step(step))).collect();
        (!steps.is_empty()).then(|| self.register(context, steps)).transpose()
    }

    /// Records like a plan's own, for one run to have to itself. They are taken from `idle` if it has some that only it
    /// and this log hold.
    pub fn for_run(
        &self,
        context: &Arc<Context>,
        own: &Faults,
        idle: &mut Vec<Arc<Faults>>,
    ) -> Result<Arc<Faults>> {
        idle.retain(|faults| !faults.was_raised.load(Ordering::Acquire));
        if let Some(free) = idle.iter().find(|faults| Arc::strong_count(faults) == 2 && !faults.has_failed())
        {
            return Ok(free.clone());
        }
        let new = self.register(context, own.steps.clone())?;
        idle.push(new.clone());
        Ok(new)
    }

    fn register(&self, context: &Arc<Context>, steps: Vec<(usize, String)>) -> Result<Arc<Faults>> {
        let memory = Pinned::new(context, steps.len() * size_of::<Record>())?;
        let faults = Arc::new(Faults { address: memory.address()?, memory, steps, was_raised: false.into() });
        lock(&self.0).push(faults.clone());
        Ok(faults)
    }

    pub fn is_raised(&self) -> bool {
        let mut all = lock(&self.0);
        all.retain(|faults| Arc::strong_count(faults) > 1 || faults.is_raised());
        all.iter().any(|faults| faults.is_raised())
    }

    /// Reports the first fault and clears them all. The work that may raise one must have ended.
    pub fn take(&self) -> Result<()> {
        let mut first = Ok(());
        for faults in lock(&self.0).iter() {
            for (record, (_, place)) in faults.records().iter().zip(&faults.steps) {
                let extent = record.extent_plus_one.load(Ordering::Acquire) - 1;
                if extent >= 0 {
                    let position = record.position.load(Ordering::Acquire);
                    faults.was_raised.store(true, Ordering::Release);
                    record.extent_plus_one.store(0, Ordering::Release);
                    first = first.and(Err(Error::IndexOutOfRange { position, extent, place: place.clone() }));
                }
            }
        }
        first
    }
}
