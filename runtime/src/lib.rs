//! The interface of a back end, and what the back ends share.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! A [`Backend`] loads a plan into an [`Executable`], which runs at any sizes that the plan admits, and gives a
//! [`Listing`] of what it launches. `einfuse-cpu` and `einfuse-cuda` implement the two traits.

mod backend;
mod capacity;
mod error;
mod interrupt;
mod memory;
mod pool;
mod reports;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use backend::{Backend, Executable, Receipt};
pub use capacity::host_memory;
pub use error::{Error, Result};
pub use interrupt::{interruptible, is_interrupted};
pub use memory::{
    DEFAULT_STREAM, DeviceBuffer, DeviceMemory, HostBuffer, Input, Memory, Output, Owner, Rows, check_room,
    on_host,
};
pub use pool::{Lease, Pool};
pub use reports::{Counters, GeneratedCode, Language, Listing, Profile, Progress};

/// Ignores poisoning, so it is for locks whose state a panic cannot leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
