//! Work that the host has not waited for, and the order among it.
//!
//! Work is carried out when it is submitted, which is one order that a GPU could take. It then stays pending with
//! its [`Footprint`], and later work that nothing orders after it must not conflict with that. Pending work is
//! cut into *timelines*, each in a total order, so that a vector clock can name all that a stream comes after.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::handles::Handle;
use crate::fault::{Kind, Result, fail, lock};
use crate::machine::overlap::Guarantees;
use crate::memory::{Exchange, Footprint};
use crate::settings;

/// A device runs no more grids than this at once.
const RESIDENT_LAUNCHES: usize = 128;

/// For each timeline, the number of the last work that is known to come before.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<u64, u64>);

impl Clock {
    pub fn join(&mut self, other: &Self) {
        let pending = lock(&PENDING);
        for (&timeline, &number) in &other.0 {
            self.0.insert(timeline, number.max(self.of(timeline)));
        }
        self.0.retain(|&timeline, &mut number| pending.holds(timeline, number));
    }

    fn of(&self, timeline: u64) -> u64 {
        self.0.get(&timeline).copied().unwrap_or(0)
    }
}

/// A launch that a later one may overlap.
#[derive(Clone)]
struct Running {
    timeline: u64,
    number: u64,
    footprint: Arc<Footprint>,
}

/// The place of the next work in a stream, or of a node in a graph.
#[derive(Clone, Default)]
pub struct Position {
    /// All that ordinary work here comes after.
    pub clock: Clock,
    /// The part of that which may still be running when a dependent launch starts.
    until_wait: Vec<Running>,
    /// The part which may be running even when its `griddepcontrol.wait` returns.
    after_wait: Vec<Running>,
}

impl Position {
    pub fn after(clock: Clock) -> Self {
        Self { clock, ..Self::default() }
    }

    /// Comes after the end of some work.
    pub fn wait_for(&mut self, clock: &Clock) {
        self.clock.join(clock);
        self.keep_running(|launch| launch.number > clock.of(launch.timeline));
    }

    /// Comes after some work by a programmatic dependency.
    pub fn overlap_with(&mut self, other: &Self) {
        self.clock.join(&other.clock);
        self.until_wait.extend_from_slice(&other.until_wait);
        self.after_wait.extend_from_slice(&other.after_wait);
    }

    fn keep_running(&mut self, keep: impl Fn(&Running) -> bool) {
        self.until_wait.retain(&keep);
        self.after_wait.retain(&keep);
    }

    /// What a launch here may overlap, if it is a dependent one.
    pub fn launches_ahead(&mut self) -> Vec<Arc<Footprint>> {
        let pending = lock(&PENDING);
        self.keep_running(|launch| pending.holds(launch.timeline, launch.number));
        self.until_wait.iter().map(|launch| launch.footprint.clone()).collect()
    }

    /// Makes the next work an ordinary one, which overlaps nothing.
    pub fn serialise(&mut self) {
        self.keep_running(|_| false);
    }

    /// Makes work pending here, unless it races with other work. A launch comes with its guarantees, and may be
    /// overlapped by the next.
    pub fn push(&mut self, work: Pending, guarantees: Option<Guarantees>) -> Result {
        let footprint = work.footprint.clone();
        for launch in &self.after_wait {
            let why = "since a block of a launch between them never reached griddepcontrol.wait";
            footprint.check_independent(&launch.footprint, why)?;
        }
        let (timeline, number) = lock(&PENDING).push(&self.clock, work)?;
        self.clock.0.insert(timeline, number);
        let Some(Guarantees { at_end, at_signal }) = guarantees else {
            self.serialise();
            return Ok(());
        };
        if !at_end {
            self.after_wait.clone_from(&self.until_wait);
        }
        if at_signal {
            self.until_wait.clone_from(&self.after_wait);
        }
        self.until_wait.push(Running { timeline, number, footprint });
        self.until_wait.drain(..self.until_wait.len().saturating_sub(RESIDENT_LAUNCHES));
        Ok(())
    }
}

#[derive(Default)]
pub struct Pending {
    pub footprint: Arc<Footprint>,
    pub exchanges: Vec<Exchange>,
    /// The function or the library's plan that it runs.
    pub code: Option<Handle>,
    /// What must not be dropped until it ends.
    pub _retained: Option<Box<dyn Send>>,
}

struct Entry {
    number: u64,
    /// How many queries have found it unfinished.
    queries: u64,
    work: Pending,
}

struct Timelines {
    /// Each is named by the number of its first work, and is removed when it is empty.
    all: BTreeMap<u64, VecDeque<Entry>>,
    last_number: u64,
}

static PENDING: Mutex<Timelines> = Mutex::new(Timelines { all: BTreeMap::new(), last_number: 0 });

/// How many of a timeline's entries come up to a number.
fn count_through(entries: &VecDeque<Entry>, number: u64) -> usize {
    entries.partition_point(|entry| entry.number <= number)
}

impl Timelines {
    fn holds(&self, timeline: u64, number: u64) -> bool {
        self.all.get(&timeline).is_some_and(|entries| entries[0].number <= number)
    }

    fn push(&mut self, clock: &Clock, work: Pending) -> Result<(u64, u64)> {
        let number = self.last_number + 1;
        let mut chosen = number;
        for (&timeline, entries) in &self.all {
            let ordered = count_through(entries, clock.of(timeline));
            for other in entries.range(ordered..) {
                let why = "in another stream or another branch of a graph";
                work.footprint.check_independent(&other.work.footprint, why)?;
            }
            if ordered == entries.len() {
                chosen = timeline;
            }
        }
        self.last_number = number;
        self.all.entry(chosen).or_default().push_back(Entry { number, queries: 0, work });
        Ok((chosen, number))
    }
}

/// Ends all the work up to a clock, which the host now knows to be over.
pub fn complete(clock: &Clock) -> Result {
    let (mut ended, mut outcome) = (Vec::new(), Ok(()));
    let mut pending = lock(&PENDING);
    pending.all.retain(|&timeline, entries| {
        ended.extend(entries.drain(..count_through(entries, clock.of(timeline))));
        !entries.is_empty()
    });
    ended.sort_by_key(|entry| entry.number);
    // Under the lock, or another thread's wait could return before the bytes have landed.
    for Entry { work, .. } in &ended {
        for exchange in &work.exchanges {
            outcome = outcome.and(exchange.complete(&work.footprint.name));
        }
    }
    // What the work retained runs the client's destructors as it is dropped.
    drop(pending);
    outcome
}

/// [`complete`], once as many queries as the setting `LAG` says have found the work unfinished.
pub fn query(clock: &Clock) -> Result {
    let (lag, mut is_ready) = (settings::lag()?, true);
    for (&timeline, entries) in &mut lock(&PENDING).all {
        if let Some(last) = count_through(entries, clock.of(timeline)).checked_sub(1) {
            is_ready &= entries[last].queries >= lag;
            entries[last].queries += 1;
        }
    }
    if is_ready { complete(clock) } else { Err(Kind::NotReady.because("the work has not ended")) }
}

fn check_idle(what: &str, uses: impl Fn(&Pending) -> bool) -> Result {
    let pending = lock(&PENDING);
    if let Some(user) = pending.all.values().flatten().find(|entry| uses(&entry.work)) {
        fail!(
            Race,
            "race: {what} before the host has waited for {}, which uses it",
            user.work.footprint.name
        );
    }
    Ok(())
}

/// Fails if pending work touches memory that is about to be freed.
pub fn check_memory_idle(range: &Range<u64>) -> Result {
    check_idle("memory is freed", |work| work.footprint.conflict(range, true).is_some())
}

/// Fails if pending work runs code that is about to be unloaded.
pub fn check_code_idle(is_unloaded: impl Fn(Handle) -> bool) -> Result {
    check_idle("code is unloaded", |work| work.code.is_some_and(&is_unloaded))
}
