//! One step of a schedule on the device: the alternative that the libraries accept, with its launches.

use std::sync::Arc;

use einfuse_cuda_kernels::{Alternative, Call};

use crate::driver::Address;
use crate::error::LibraryResult;
use crate::faults::Faults;
use crate::launch::{BoundLaunch, LibraryCall, Work};
use crate::store::Resources;

/// Where one run keeps things.
pub(crate) struct Addresses {
    /// The start of the run's own memory.
    pub base: Address,
    /// By buffer; 0 for a weight, whose address the launch holds.
    pub buffers: Vec<Address>,
    pub workspace: Address,
    pub counters: Address,
    /// How far this run's records of faults lie from the plan's own, modulo 2^64.
    pub fault_shift: u64,
}

/// The first of a step's alternatives that no library declines, with the answer of the library that it calls.
///
/// `ask` gives `None` for a kernel of ours, and else the library's answer, with words for what it chose. Those
/// words, and the last refusal, are added to the reason.
pub(crate) fn first_accepted<T>(
    alternatives: Vec<Alternative>,
    mut ask: impl FnMut(&Call) -> Option<LibraryResult<(T, String)>>,
) -> (Alternative, Option<T>) {
    let mut refusal = None;
    for mut alternative in alternatives {
        let mut accepted = None;
        match alternative.launches.iter_mut().find_map(|launch| Some((ask(&launch.call)?, launch))) {
            Some((Err(error), launch)) => {
                refusal = Some((matches!(launch.call, Call::Cudnn(_)), error));
                continue;
            }
            Some((Ok((answer, choice)), launch)) => {
                launch.reason = format!("{choice}, {}", launch.reason);
                accepted = Some(answer);
            }
            None => {}
        }
        match (refusal, accepted.is_some()) {
            (Some((true, error)), true) => alternative.remark(&format!("it declined to do more: {error}")),
            (Some((true, error)), false) => alternative.remark(&format!("cuDNN declined: {error}")),
            (Some((false, error)), false) => alternative.remark(&format!("not cuBLASLt: {error}")),
            _ => {}
        }
        return (alternative, accepted);
    }
    unreachable!("a step's last alternative calls no library")
}

/// A step at fixed sizes.
pub(crate) struct BoundStep {
    pub alternative: Alternative,
    /// For each of the alternative's launches.
    pub launches: Vec<Arc<BoundLaunch>>,
    pub workspace_bytes: usize,
    pub has_counters: bool,
    /// Whether no library was offered it.
    pub is_own_choice: bool,
}

impl BoundStep {
    /// `step` is a position in the plan.
    pub fn new(
        mut alternative: Alternative,
        mut call: Option<LibraryCall>,
        resources: &Resources,
        faults: Option<&Arc<Faults>>,
        step: usize,
    ) -> Self {
        let bind = |launch| Arc::new(BoundLaunch::new(launch, &mut call, resources, faults, step));
        let launches: Vec<_> = alternative.launches.iter().map(bind).collect();
        if launches.iter().filter_map(|launch| launch.kernel()).any(|kernel| kernel.function.is_serialised) {
            alternative.remark("slowed, since NVRTC serialised its wgmma: try tuning, or a newer NVRTC");
        }
        let needs = launches.iter().map(|launch| match &launch.work {
            Work::Library(library) => library.workspace_bytes(),
            Work::Kernel(_) => 0,
        });
        let workspace_bytes = needs.fold(alternative.workspace_bytes, usize::max);
        let has_counters = launches.iter().any(|launch| launch.has_counters());
        Self { alternative, launches, workspace_bytes, has_counters, is_own_choice: false }
    }
}
