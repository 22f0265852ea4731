//! Keeps memory, kernels and weights alive until the device has finished with them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::driver::{Allocation, Context, Event, Held, Stream, release_abandoned};
use crate::error::Result;
use crate::lock;

/// The device is waited for once this much memory has been lent out and dropped, or this many allocations.
const MOST_LENT_BYTES: usize = 256 << 20;
const MOST_LENT: usize = 1024;

/// The work that has been queued and not yet seen to end.
pub(crate) struct Pending {
    context: Arc<Context>,
    /// The end of each piece of work, with what it uses, oldest first.
    work: Mutex<VecDeque<(Arc<Event>, Vec<Held>)>>,
    /// Memory that work on other libraries' streams may still use. Only a wait for the whole device can tell.
    lent: Mutex<Vec<Arc<Allocation>>>,
}

/// The context must be current for all but `new`.
impl Pending {
    pub fn new(context: &Arc<Context>) -> Self {
        Self { context: context.clone(), work: Mutex::default(), lent: Mutex::default() }
    }

    /// Keeps `held` until the work that is now on the stream has ended, and gives the event that marks that.
    pub fn hold(&self, stream: &Stream, held: Vec<Held>) -> Result<Arc<Event>> {
        let end = Arc::new(stream.record().inspect_err(|_| _ = stream.synchronize())?);
        lock(&self.work).push_back((end.clone(), held));
        Ok(end)
    }

    /// Keeps memory that unknown streams may be using. One wait then frees much of it at once.
    pub fn hold_lent(&self, memory: Arc<Allocation>) -> Result<()> {
        let mut lent = lock(&self.lent);
        lent.push(memory);
        let is_full =
            lent.len() > MOST_LENT || lent.iter().map(|it| it.bytes).sum::<usize>() > MOST_LENT_BYTES;
        drop(lent);
        if is_full { self.release_lent() } else { Ok(()) }
    }

    /// Frees that memory, after a wait for the whole device if there is any.
    pub fn release_lent(&self) -> Result<()> {
        let mut lent = lock(&self.lent);
        if !lent.is_empty() {
            self.context.synchronize()?;
            lent.clear();
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.work).is_empty() && lock(&self.lent).is_empty()
    }

    /// Lets go of what finished work was using. It does not wait.
    pub fn release_finished(&self) -> Result<()> {
        release_abandoned();
        // Declared before the guard, so that whatever this frees is freed outside the lock.
        let mut finished = Vec::new();
        let mut work = lock(&self.work);
        while let Some((end, _)) = work.front()
            && end.is_reached()?
        {
            finished.push(work.pop_front());
        }
        Ok(())
    }

    /// Waits for all of it.
    pub fn wait(&self) -> Result<()> {
        // The newest comes first, since waiting for it usually covers the rest.
        let ends: Vec<_> = lock(&self.work).iter().rev().map(|(end, _)| end.clone()).collect();
        for end in ends {
            if !end.is_reached()? {
                end.synchronize()?;
            }
        }
        self.release_finished()
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.context.release(|| {
            lock(&self.work).iter().rev().for_each(|(end, _)| _ = end.synchronize());
            release_abandoned();
            self.release_lent()
        });
    }
}
