//! Makes a chosen call fail. The setting `FAIL=cuMemAlloc:3` fails a thread's third call whose name begins
//! so.

use std::cell::Cell;

use super::capture::Capture;
use super::process::{self, Process};
use crate::fault::{Result, fail};
use crate::settings;

/// A client can do nothing about a failure of these, so a prefix passes over them.
const CLEAN_UP: [&str; 8] =
    ["Destroy", "Free", "Unload", "Release", "Current", "GetError", "Capturing", "CaptureMode"];

thread_local! {
    static MATCHES: Cell<u64> = const { Cell::new(0) };
}

pub fn restart() {
    MATCHES.set(0);
}

pub fn strike(name: &str) -> Result {
    if name.starts_with("einfuse") {
        return Ok(());
    }
    let Some(setting) = settings::get("FAIL") else { return Ok(()) };
    let Some((prefix, Ok(ordinal))) = setting.split_once(':').map(|(prefix, n)| (prefix, n.parse::<u64>()))
    else {
        fail!(InvalidValue, "EINFUSE_SIMULATOR_FAIL is `{setting}`; write it like cuMemAlloc:3")
    };
    if !name.starts_with(prefix) || name != prefix && CLEAN_UP.iter().any(|word| name.contains(word)) {
        return Ok(());
    }
    MATCHES.set(MATCHES.get() + 1);
    if MATCHES.get() != ordinal {
        return Ok(());
    }
    let was_capturing = Process::current().invalidate_captures(Capture::is_this_threads);
    if name.contains("Synchronize") {
        process::abandon_pending_work();
    }
    match name {
        // It must still run, to end the capture, and it fails now that the capture is invalid.
        "cuStreamEndCapture" if was_capturing => Ok(()),
        _ if name.contains("Alloc") => fail!(OutOfMemory, "injected failure"),
        _ => fail!(LaunchFailed, "injected failure"),
    }
}
