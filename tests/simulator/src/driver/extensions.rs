//! Calls that only the simulator has.

use std::ffi::c_char;

use super::handles::Handle;
use super::work::Work;
use super::{LAST_FAULT, Out, call, call_in_context, injection, put, stream, text};
use crate::fault::{Status, fail};
use crate::{counters, settings};

/// Makes a read of these bytes a fault until they are written again. Ordered in the stream, and recorded by a
/// capture.
#[unsafe(no_mangle)]
extern "C" fn einfuseSimulatorMarkUnwritten(address: u64, bytes: usize, stream: Handle) -> Status {
    call_in_context("einfuseSimulatorMarkUnwritten", || {
        stream::submit(stream, Work::MarkUnwritten(address, bytes))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn einfuseSimulatorSet(name: *const c_char, value: *const c_char) -> Status {
    call("einfuseSimulatorSet", || {
        // SAFETY: the caller passes two C strings.
        let (name, value) = unsafe { (text(name)?, text(value)?) };
        if name == "FAIL" {
            injection::restart();
        }
        settings::set(name, value)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn einfuseSimulatorCount(name: *const c_char, value: Out<'_, u64>) -> Status {
    call("einfuseSimulatorCount", || {
        // SAFETY: the caller passes a C string.
        let name = unsafe { text(name)? };
        let Some(count) = counters::of_this_thread(name) else { fail!(NotFound, "nothing counts `{name}`") };
        put(value, count)
    })
}

#[unsafe(no_mangle)]
extern "C" fn einfuseSimulatorLastFault() -> *const c_char {
    LAST_FAULT.with_borrow(|last| last.as_ptr())
}
