//! What can go wrong on the CPU.

use einfuse_plan::{Fault, Plan, Symbol};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the plan has {expected} {ports}, but {given} were given")]
    PortCount { ports: &'static str, expected: usize, given: usize },
    #[error("`{name}` should hold {expected} bytes, but holds {given}")]
    PortLength { name: Symbol, expected: usize, given: usize },
    #[error("the plan was not made for these sizes")]
    Sizes,
    #[error("{}, in {place}", described(Fault::of_lookup(*position, *extent), *buffer))]
    Lookup { buffer: Symbol, position: i64, extent: i64, place: String },
    #[error("there is no room in memory for the {bytes} bytes that a run needs; use smaller sizes")]
    OutOfMemory { bytes: usize },
    #[error("there is no room in memory for the {bytes} bytes of the model's derived and packed weights")]
    WeightsTooLarge { bytes: usize },
    #[error("a sort or a selection takes fewer than 2^31 elements at a time, not {len}; use smaller sizes")]
    TooLong { len: usize },
    #[error("the run was interrupted")]
    Interrupted,
    /// A fault in the compiler.
    #[error("invalid plan: {0}")]
    InvalidPlan(String),
}

fn described(fault: Fault, table: Symbol) -> String {
    if let Fault::Index { .. } = fault { format!("{fault} of `{table}`") } else { fault.to_string() }
}

impl Error {
    /// Adds the step's name, which a kernel does not know.
    pub fn in_step(mut self, plan: &Plan, step: usize) -> Self {
        if let Self::Lookup { place, .. } = &mut self {
            *place = plan.name_of_step(step);
        }
        self
    }
}
