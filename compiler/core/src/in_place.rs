//! Outputs that are written over inputs.

use crate::{Dim, Symbol};

/// Says that an output takes the memory of an input of the same shape and type. It holds that input when a run starts,
/// and only what changes is written.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InPlace {
    pub input: Symbol,
    /// If the tensor has room to spare along an axis: that axis, and how much of it is filled after the run.
    pub filled: Option<(usize, Dim)>,
}
