//! What the threads of a process share: the default stream, captures, and waits for the whole device.
//!
//! Threads that differ in the setting `PROCESS` count as separate processes, so that tests can run side by side.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use super::capture::Capture;
use super::pending::{self, Clock};
use super::stream::{self, Stream, Synchrony};
use crate::fault::{Result, ensure, lock};
use crate::settings;

#[derive(Default)]
pub struct Process {
    pub legacy_stream: OnceLock<Arc<Stream>>,
    pub captures: Mutex<Vec<Arc<Capture>>>,
    /// All that has been submitted to streams of each [`Synchrony`].
    submitted: Mutex<[Clock; 3]>,
}

impl Process {
    pub fn current() -> &'static Self {
        static ALL: Mutex<BTreeMap<Option<String>, &'static Process>> = Mutex::new(BTreeMap::new());
        let name = settings::get("PROCESS");
        lock(&ALL).entry(name).or_insert_with(|| Box::leak(Box::default()))
    }

    pub fn note_submitted(&self, synchrony: Synchrony, clock: &Clock) {
        lock(&self.submitted)[synchrony as usize].join(clock);
    }

    /// The legacy default stream and the blocking streams wait for each other without being asked.
    pub fn implicitly_before(&self, synchrony: Synchrony) -> Clock {
        match synchrony {
            Synchrony::Legacy => lock(&self.submitted)[Synchrony::Blocking as usize].clone(),
            Synchrony::Blocking => lock(&self.submitted)[Synchrony::Legacy as usize].clone(),
            Synchrony::NonBlocking => Clock::default(),
        }
    }

    pub fn all_submitted(&self) -> Clock {
        let mut all = Clock::default();
        lock(&self.submitted).iter().for_each(|clock| all.join(clock));
        all
    }

    /// Invalidates the chosen captures, and says whether there were any.
    pub fn invalidate_captures(&self, chosen: impl Fn(&Capture) -> bool) -> bool {
        let captures = lock(&self.captures);
        captures.iter().filter(|capture| chosen(capture)).map(|capture| capture.invalidate()).count() > 0
    }
}

/// Waits for every stream, which a capture on any thread and in any mode forbids.
pub fn wait_for_device() -> Result {
    let process = Process::current();
    let spoilt = process.invalidate_captures(|_| true);
    ensure!(!spoilt, IllegalInCapture, "waiting for the device is illegal during capture, on any thread");
    stream::wait(&process.all_submitted())
}

/// A wait that fails has lost the context, and with it whatever was pending.
pub fn abandon_pending_work() {
    _ = pending::complete(&Process::current().all_submitted());
}
