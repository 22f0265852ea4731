//! The exported driver calls.
//!
//! Work runs at once, on the thread that submits it, and a fault is the status of that call alone: it does
//! not stick to the context. The work then stays `pending` until the host waits for it.
//! Pointers from the caller must be as the CUDA driver's manual says.

#![allow(non_snake_case)]

pub mod capture;
mod copy;
mod device;
mod event;
mod extensions;
mod graph;
pub mod handles;
mod injection;
mod launch;
mod memory;
mod module;
pub mod pending;
mod pinned;
pub mod process;
pub mod stream;
mod tensor_map;
mod work;

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use self::device::require_context;
use crate::counters::{self, Counter};
use crate::fault::{Fault, Kind, Result, Status, ensure, fail};

/// A pointer through which a call gives a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub fn put<T>(out: Out<'_, T>, value: T) -> Result {
    let Some(out) = out else { fail!(InvalidValue, "the pointer for a result is null") };
    out.write(value);
    Ok(())
}

/// An argument that must not be null.
fn given<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| Kind::InvalidValue.because("an argument is null"))
}

/// # Safety
/// `first` must be null or point to `count` elements.
unsafe fn array<'a, T>(first: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    ensure!(!first.is_null(), InvalidValue, "an array is null");
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}

/// # Safety
/// `pointer` must be null or point to a C string.
unsafe fn text<'a>(pointer: *const c_char) -> Result<&'a str> {
    ensure!(!pointer.is_null(), InvalidValue, "a string is null");
    // SAFETY: it is not null, so by the caller's promise it is a C string.
    unsafe { CStr::from_ptr(pointer) }
        .to_str()
        .map_err(|_| Kind::InvalidValue.because("a string is not UTF-8"))
}

thread_local! {
    static LAST_FAULT: RefCell<CString> = RefCell::default();
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Prints a fault and remembers it for this thread.
pub fn report(name: &str, fault: &Fault) {
    let message = format!("{name}: {fault}");
    // Clients meet these as a matter of course: they offer machine code first, poll, and try an update.
    if !matches!(fault.kind(), Kind::NoBinary | Kind::NotReady | Kind::UpdateRefused) {
        counters::count(Counter::Faults);
        eprintln!("einfuse simulator: {message}");
    }
    _ = LAST_FAULT.try_with(|last| last.replace(CString::new(message).unwrap_or_default()));
}

pub fn last_fault() -> String {
    LAST_FAULT.try_with(|last| last.borrow().to_string_lossy().into()).unwrap_or_default()
}

/// The body of an exported call that needs no context.
pub fn call(name: &str, body: impl FnOnce() -> Result) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        ensure!(!IS_IN_CALLBACK.get(), NotPermitted, "a user object's destructor must not call the driver");
        injection::strike(name).and_then(|()| body())
    }));
    let outcome = outcome.unwrap_or_else(|_| fail!(LaunchFailed, "the simulator itself failed"));
    let status = outcome.map_or_else(
        |fault| {
            report(name, &fault);
            fault.kind().status()
        },
        |()| 0,
    );
    if let Err(fault) = counters::write_report() {
        eprintln!("einfuse simulator: {fault}");
    }
    status
}

/// The body of an exported call that needs the context to be current on this thread.
pub fn call_in_context(name: &str, body: impl FnOnce() -> Result) -> Status {
    call(name, || device::require_context().and_then(|()| body()))
}
