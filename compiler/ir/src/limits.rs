//! How large a model may be. Each limit is far above real use, and is met before time or memory runs out.

use std::fmt;

use crate::{Error, Result};

/// A bound on the work that the compiler does. It prints as its number, so that messages can quote it.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub most: usize,
    pub what: &'static str,
    pub mend: &'static str,
}

impl Limit {
    pub const fn new(most: usize, what: &'static str, mend: &'static str) -> Self {
        Self { most, what, mend }
    }

    pub fn check(self, count: impl TryInto<usize>) -> Result<()> {
        match count.try_into() {
            Ok(count) if count <= self.most => Ok(()),
            _ => Err(self.passed()),
        }
    }

    pub fn passed(self) -> Error {
        Error::Unsupported(format!("past the limit of {self} {}; {}", self.what, self.mend))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.most.is_power_of_two() && self.most > 1 << 16 {
            write!(f, "2^{}", self.most.ilog2())
        } else {
            write!(f, "{}", self.most)
        }
    }
}

pub const SPLIT_THE_MODEL: &str = "split the model into parts";

pub const RANK: Limit = Limit::new(64, "axes in a tensor", "merge some of them");
pub const ELEMENTS: Limit = Limit::new(1 << 48, "elements in a tensor", "use smaller sizes");
/// Leaves room to add up the reaches of all axes, and then to count in bytes.
pub const REACH: Limit = Limit::new(1 << 54, "elements spanned by a padded read", "pad or shift by less");
pub const OPERATIONS: Limit = Limit::new(1 << 20, "operations in a graph", SPLIT_THE_MODEL);
pub const INPUTS: Limit = Limit::new(1 << 14, "inputs", "join some of them");
pub const OUTPUTS: Limit = Limit::new(1 << 14, "outputs", "join some of them");
pub const DIMENSIONS: Limit = Limit::new(1024, "named dimensions", "give equal axes one name");
pub const GUARDS: Limit = Limit::new(2048, "conditions on the dimensions", "give the model fixed shapes");

const STORE_IT: &str = "store the result as a constant";

pub const LISTED_LENGTHS: Limit = Limit::new(1 << 16, "values in a list of lengths", "check what gives it");
pub const FOLDED_AT_ONCE: Limit = Limit::new(1 << 20, "elements in a tensor that decides a shape", STORE_IT);
pub const FOLDED_IN_ALL: Limit = Limit::new(1 << 26, "elements computed to decide shapes", STORE_IT);
pub const FIXED_INPUT: Limit =
    Limit::new(4096, "elements in an input that decides a shape", "pass the shape as an input of its own");
