//! Counts of the work done, for the whole process (the report file) and for each thread (tests).

use std::cell::Cell;
use std::ops::{Index, IndexMut};
use std::sync::Mutex;

use crate::fault::{Kind, Result, lock};

macro_rules! counters {
    ($($(#[$doc:meta])* $variant:ident $name:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $($(#[$doc])* $variant,)+
        }

        const NAMES: &[&str] = &[$($name),+];
    };
}

counters! {
    /// Kernels and library calls.
    Launches "launches",
    /// Kernels that may start before the launch ahead of them has ended.
    DependentLaunches "dependent_launches",
    GraphLaunches "graph_launches",
    GraphsInstantiated "graphs_instantiated",
    NodeUpdates "node_updates",
    /// Calls that hold the host up until the device has done something.
    HostWaits "host_waits",
    ModulesLoaded "modules_loaded",
    Cudnn "cudnn",
    Cublaslt "cublaslt",
    Blocks "blocks",
    /// Like the three that follow, counted once for each warp that executes one.
    Instructions "instructions",
    Mma "mma",
    Wgmma "wgmma",
    Tma "tma",
    /// Whole 32-byte sectors, counted at each access: there is no model of a cache.
    GlobalBytesRead "global_bytes_read",
    GlobalBytesWritten "global_bytes_written",
    /// The same with each sector counted once in a launch, a copy or a fill, as memory behind a cache sees it.
    DistinctBytesRead "distinct_bytes_read",
    DistinctBytesWritten "distinct_bytes_written",
    /// Sectors beyond the fewest that could have held what an access asked for.
    UncoalescedSectors "uncoalesced_sectors",
    /// Extra passes through shared memory.
    BankConflicts "bank_conflicts",
    BankConflictsInLoops "bank_conflicts_in_loops",
    /// Of device and pinned memory.
    Allocations "allocations",
    /// Allocations, streams, events, modules and graphs. The difference of these two is what has leaked.
    HandlesCreated "handles_created",
    HandlesDestroyed "handles_destroyed",
    CapturesBegun "captures_begun",
    CapturesEnded "captures_ended",
    Faults "faults",
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts([u64; NAMES.len()]);

impl Counts {
    const ZERO: Self = Self([0; NAMES.len()]);

    fn plus(self, other: &Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] + other.0[i]))
    }

    fn json_fields(&self, keep_zeros: bool) -> String {
        let fields = NAMES.iter().zip(self.0).filter(|&(_, count)| keep_zeros || count > 0);
        fields.map(|(name, count)| format!("\"{name}\": {count}")).collect::<Vec<_>>().join(", ")
    }
}

impl Index<Counter> for Counts {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl IndexMut<Counter> for Counts {
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.0[counter as usize]
    }
}

/// The report lists only this many launches one by one, so that it stays bounded.
const LISTED_LAUNCHES: usize = 4096;

struct Report {
    total: Counts,
    launches: Vec<String>,
    stale: bool,
}

static REPORT: Mutex<Report> = Mutex::new(Report { total: Counts::ZERO, launches: Vec::new(), stale: false });

thread_local! {
    static THREAD: Cell<Counts> = const { Cell::new(Counts::ZERO) };
}

pub(crate) fn add(counts: &Counts) {
    THREAD.set(THREAD.get().plus(counts));
    let mut report = lock(&REPORT);
    report.total = report.total.plus(counts);
    report.stale = true;
}

/// Counts one event.
pub fn count(counter: Counter) {
    let mut counts = Counts::ZERO;
    counts[counter] = 1;
    add(&counts);
}

pub(crate) fn count_launch(kernel: &str, counts: &Counts) {
    add(counts);
    let mut report = lock(&REPORT);
    if report.launches.len() < LISTED_LAUNCHES {
        report.launches.push(format!("\n{{\"kernel\": \"{kernel}\", {}}}", counts.json_fields(false)));
    }
}

pub(crate) fn of_this_thread(name: &str) -> Option<u64> {
    NAMES.iter().position(|&known| known == name).map(|index| THREAD.get().0[index])
}

/// Brings the report file up to date, if one was asked for.
pub(crate) fn write_report() -> Result {
    let mut report = lock(&REPORT);
    if !std::mem::take(&mut report.stale) {
        return Ok(());
    }
    let Some(path) = std::env::var_os("EINFUSE_SIMULATOR_REPORT") else { return Ok(()) };
    let json =
        format!("{{{}, \"kernels\": [{}]}}\n", report.total.json_fields(true), report.launches.join(","));
    std::fs::write(&path, json)
        .map_err(|error| Kind::InvalidValue.because(format!("cannot write {}: {error}", path.display())))
}
