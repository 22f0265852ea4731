//! Interned names.

use std::cmp::Ordering;
use std::fmt;
use std::sync::{LazyLock, PoisonError, RwLock};

use string_interner::{DefaultStringInterner, DefaultSymbol};

static NAMES: LazyLock<RwLock<DefaultStringInterner>> = LazyLock::new(RwLock::default);

/// An interned name: cheap to copy, compare and hash, and printed as its text.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Symbol(DefaultSymbol);

impl Symbol {
    /// The symbol for `name`.
    pub fn new(name: &str) -> Self {
        Self(NAMES.write().unwrap_or_else(PoisonError::into_inner).get_or_intern(name))
    }

    fn text(self) -> String {
        let names = NAMES.read().unwrap_or_else(PoisonError::into_inner);
        names.resolve(self.0).unwrap_or_default().to_owned()
    }
}

/// By text, so that no result depends on the order in which names were interned.
impl Ord for Symbol {
    fn cmp(&self, other: &Self) -> Ordering {
        if self == other {
            return Ordering::Equal;
        }
        let names = NAMES.read().unwrap_or_else(PoisonError::into_inner);
        names.resolve(self.0).cmp(&names.resolve(other.0))
    }
}

impl PartialOrd for Symbol {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl From<&str> for Symbol {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text())
    }
}

impl fmt::Debug for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text(), f)
    }
}
