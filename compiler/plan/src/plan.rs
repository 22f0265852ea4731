//! The plan, its buffers and its weights.

use std::fmt;
use std::sync::Arc;

use crate::{DType, Dim, Encoded, Guard, InPlace, Sizes, Step, Stored, Symbol};

/// A position in [`Plan::buffers`].
pub type BufferId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Cpu,
    /// A GPU by compute capability: 80 for `sm_80`.
    Cuda(u32),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(capability) => write!(f, "sm_{capability}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub target: Target,
    /// Whether every run must give the same bits, with a scatter's updates landing in the order of its points.
    pub is_deterministic: bool,
    /// The dimensions that lengths may mention, each at least 1.
    pub dims: Vec<Symbol>,
    pub guards: Vec<Guard>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub buffers: Vec<Buffer>,
    /// Run in order.
    pub steps: Vec<Step>,
}

/// An input or output. Each has a buffer to itself, which is row-major and may be empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    pub name: Symbol,
    pub shape: Vec<Dim>,
    pub buffer: BufferId,
    /// Found only on outputs. The input that it names has no port of its own.
    pub in_place: Option<InPlace>,
}

impl Port {
    pub fn new(name: Symbol, shape: Vec<Dim>, buffer: BufferId) -> Self {
        Self { name, shape, buffer, in_place: None }
    }
}

/// A flat run of elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    /// The name is only for people to read, so two buffers may share one.
    pub name: Symbol,
    pub dtype: DType,
    pub len: Dim,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// The input at this position in [`Plan::inputs`].
    Input(usize),
    /// The output at this position in [`Plan::outputs`]. Later steps may read it.
    Output(usize),
    /// Placed by [`Arena`](crate::Arena).
    Arena,
    Weight(Weight),
}

/// A constant buffer, as a recipe that is run lazily and once.
///
/// Weights are cheap to hash and compare, and two plans of one model give equal ones, so a back end shares
/// what it uploads or packs by keeping it under the weight.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Weight {
    Stored(Stored),
    /// The one output of a plan for the CPU that has no inputs and no dimensions.
    Derived(Arc<Plan>),
    Encoded(Arc<Encoded>),
}

impl Buffer {
    pub fn bytes(&self, sizes: &Sizes) -> usize {
        usize::try_from(self.len.eval(sizes)).unwrap_or(0).saturating_mul(self.dtype.size())
    }
}

impl Plan {
    /// A step as an error names it: by the first few of the model's nodes whose work it does.
    pub fn name_of_step(&self, step: usize) -> String {
        let sources: Vec<_> =
            self.steps[step].sources.iter().take(3).map(|name| format!("`{name}`")).collect();
        if sources.is_empty() { format!("step {step}") } else { sources.join(", ") }
    }

    /// Whether the plan is right for these sizes.
    pub fn admits(&self, sizes: &Sizes) -> bool {
        self.dims.iter().all(|&name| sizes.get(name).is_some_and(|size| size >= 1))
            && self.guards.iter().all(|guard| guard.holds(sizes))
    }
}
