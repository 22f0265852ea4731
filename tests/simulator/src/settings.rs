//! Settings. Each comes from `EINFUSE_SIMULATOR_<NAME>`, unless the calling thread has overridden it, which
//! lets the tests of one process differ.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::fault::{Result, ensure, fail};

const NAMES: [&str; 12] = [
    "ARCH",
    "STRICT",
    "BLOCKS",
    "RESIDENT",
    "MEMORY",
    "DRIVER_VERSION",
    "FAIL",
    "CUDNN",
    "CUBLASLT",
    "CLOCK",
    "LAG",
    "PROCESS",
];

thread_local! {
    static OVERRIDES: RefCell<HashMap<String, String>> = RefCell::default();
}

pub(crate) fn set(name: &str, value: &str) -> Result {
    ensure!(NAMES.contains(&name), InvalidValue, "there is no setting {name}; there are {NAMES:?}");
    OVERRIDES.with_borrow_mut(|overrides| overrides.insert(name.to_owned(), value.to_owned()));
    Ok(())
}

/// An empty value means the default.
pub(crate) fn get(name: &str) -> Option<String> {
    // Clients release handles from thread-local destructors, when the overrides may be gone.
    let overridden = OVERRIDES.try_with(|overrides| overrides.borrow().get(name).cloned()).ok().flatten();
    overridden.or_else(|| std::env::var(format!("EINFUSE_SIMULATOR_{name}")).ok()).filter(|v| !v.is_empty())
}

fn number(name: &str, default: u64) -> Result<u64> {
    let Some(text) = get(name) else { return Ok(default) };
    let Ok(value) = text.parse() else {
        fail!(InvalidValue, "EINFUSE_SIMULATOR_{name} is `{text}`, which is not a whole number")
    };
    Ok(value)
}

/// The device that the simulator poses as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arch {
    Sm80 = 80,
    Sm86 = 86,
    Sm89 = 89,
    Sm90 = 90,
    Sm120 = 120,
}

impl Arch {
    pub fn current() -> Result<Self> {
        match get("ARCH").as_deref() {
            Some("sm_80") => Ok(Self::Sm80),
            Some("sm_86") => Ok(Self::Sm86),
            Some("sm_89") => Ok(Self::Sm89),
            Some("sm_90") | None => Ok(Self::Sm90),
            Some("sm_120") => Ok(Self::Sm120),
            Some(other) => fail!(
                InvalidValue,
                "EINFUSE_SIMULATOR_ARCH is `{other}`; use sm_80, sm_86, sm_89, sm_90 or sm_120"
            ),
        }
    }

    /// The most shared memory that a block can opt in to.
    pub(crate) fn shared_bytes(self) -> u32 {
        match self {
            Self::Sm80 => 163 << 10,
            Self::Sm86 | Self::Sm89 | Self::Sm120 => 99 << 10,
            Self::Sm90 => 227 << 10,
        }
    }
}

/// Whether to insist on the fences that the PTX manual asks for but Triton leaves out.
pub(crate) fn strict() -> Result<bool> {
    Ok(number("STRICT", 0)? != 0)
}

/// How many blocks of each launch to run.
pub(crate) fn block_limit() -> Result<u64> {
    number("BLOCKS", u64::MAX)
}

/// How many blocks of a launch may be under way at once. No simulated GPU has more multiprocessors than the default.
pub(crate) fn resident_blocks() -> Result<u64> {
    number("RESIDENT", 170).map(|count| count.max(1))
}

/// How many queries find work unfinished before one finds it over.
pub(crate) fn lag() -> Result<u64> {
    number("LAG", 0)
}

pub(crate) fn memory_bytes() -> Result<u64> {
    number("MEMORY", 16 << 30)
}

pub(crate) fn driver_version() -> Result<u64> {
    number("DRIVER_VERSION", 13000)
}
