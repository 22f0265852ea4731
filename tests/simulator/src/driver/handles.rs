//! Handles are numbers that are never reused, so that a stale one is an error and not a crash.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::{Out, put};
use crate::counters::{Counter, count};
use crate::fault::{Fault, Kind, Result, ensure, lock};

/// Has the size of the pointer that the caller takes it for.
pub type Handle = usize;

pub struct Handles<T> {
    what: &'static str,
    live: Mutex<BTreeMap<Handle, Arc<T>>>,
}

pub fn fresh_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(0x10, Ordering::Relaxed)
}

impl<T> Handles<T> {
    pub const fn new(what: &'static str) -> Self {
        Self { what, live: Mutex::new(BTreeMap::new()) }
    }

    fn missing(&self, handle: Handle) -> Fault {
        Kind::InvalidHandle.because(format!("{handle:#x} is not a live {}", self.what))
    }

    pub fn create(&self, out: Out<'_, Handle>, value: T) -> Result {
        ensure!(out.is_some(), InvalidValue, "the pointer for the new {} is null", self.what);
        put(out, self.insert(value))
    }

    pub fn insert(&self, value: T) -> Handle {
        let handle = fresh_handle();
        lock(&self.live).insert(handle, Arc::new(value));
        count(Counter::HandlesCreated);
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        lock(&self.live).get(&handle).cloned().ok_or_else(|| self.missing(handle))
    }

    pub fn destroy(&self, handle: Handle) -> Result<Arc<T>> {
        let value = lock(&self.live).remove(&handle).ok_or_else(|| self.missing(handle))?;
        count(Counter::HandlesDestroyed);
        Ok(value)
    }
}
