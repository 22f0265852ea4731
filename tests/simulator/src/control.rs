//! For tests: finds the built library, and reaches its settings and counts.
//!
//! These go through the loaded library, which has its own state, not through the copy linked into the test.
//! Work runs on the thread that submits it, and everything here is for the calling thread alone, so tests
//! that run side by side do not see each other.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;
use std::sync::LazyLock;

use libloading::{Library, Symbol};

/// The library that Cargo built for the running test, benchmark or example: a value for `EINFUSE_LIBCUDA`.
pub fn library_path() -> PathBuf {
    let name = format!("{DLL_PREFIX}einfuse_simulator{DLL_SUFFIX}");
    let program = std::env::current_exe().expect("the running program has a path");
    let mut candidates = program.ancestors().skip(1).take(2).map(|folder| folder.join("deps").join(&name));
    candidates
        .find(|path| path.exists())
        .unwrap_or_else(|| panic!("no {name} was built with {}", program.display()))
}

/// The library at [`library_path`], which stays loaded.
pub fn library() -> &'static Library {
    // SAFETY: the library is this crate, which runs nothing when it is loaded.
    static LIBRARY: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new(library_path()) }.expect("it loads"));
    &LIBRARY
}

fn text(value: &str) -> CString {
    CString::new(value).expect("names and values have no NUL")
}

/// Overrides `EINFUSE_SIMULATOR_<name>`. An empty value means the default.
pub fn set(name: &str, value: &str) {
    // SAFETY: this is the function's signature, and both strings outlive the call.
    let status = unsafe {
        let set: Symbol<extern "C" fn(*const c_char, *const c_char) -> u32> =
            library().get("einfuseSimulatorSet").expect("it is exported");
        set(text(name).as_ptr(), text(value).as_ptr())
    };
    assert_eq!(status, 0, "{}", last_fault());
}

/// One of the report's counts, such as `launches`, so far.
pub fn count(name: &str) -> u64 {
    let mut value = 0;
    // SAFETY: this is the function's signature, and the string outlives the call.
    let status = unsafe {
        let count: Symbol<extern "C" fn(*const c_char, &mut u64) -> u32> =
            library().get("einfuseSimulatorCount").expect("it is exported");
        count(text(name).as_ptr(), &mut value)
    };
    assert_eq!(status, 0, "{}", last_fault());
    value
}

/// The message of the latest call that failed.
pub fn last_fault() -> String {
    // SAFETY: this is the function's signature, and its string lives until this thread's next fault.
    unsafe {
        let last: Symbol<extern "C" fn() -> *const c_char> =
            library().get("einfuseSimulatorLastFault").expect("it is exported");
        CStr::from_ptr(last()).to_string_lossy().into_owned()
    }
}
