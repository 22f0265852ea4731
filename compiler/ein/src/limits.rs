//! The limits that only `.ein` programs meet.

use einfuse_ir::limits::{Limit, SPLIT_THE_MODEL};

const OWN_LINE: &str = "define a part of it on a line of its own";

pub const BYTES: Limit = Limit::new(1 << 23, "bytes in a program", SPLIT_THE_MODEL);
/// Parsing and lowering recurse, so this bounds the stack.
pub const NESTING: Limit = Limit::new(64, "levels in an expression", OWN_LINE);
pub const INDICES: Limit = Limit::new(32, "indices in use at once", OWN_LINE);
