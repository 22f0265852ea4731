//! One way to run a step through cuDNN: a graph, where its tensors lie, and our kernels around the call.

use einfuse_plan::{Buffer, BufferId, DType, Dim, Matmul, Place, Plan, Sizes, Step};

use super::graph::{OperationGraph, TensorId};
use crate::error::Refusal;
use crate::steps::without_steps;

pub(crate) trait Route: Send + Sync {
    fn frame(&self) -> &Frame;

    /// Whether the graph is the same at every size.
    fn is_static(&self) -> bool;

    fn graph(&self, sizes: &Sizes) -> Result<OperationGraph, Refusal>;

    /// How the step runs, in words.
    fn describe(&self) -> String;

    /// A convolution's product on the filter as cuDNN reads it, if that is a weight which our kernels can read too.
    fn on_packed_filter(&self, _product: &Matmul) -> Option<Matmul> {
        None
    }
}

/// What surrounds a call.
pub(crate) struct Frame {
    /// Each tensor on the device, with its buffer and the element at which it starts.
    pub places: Vec<(TensorId, BufferId, Dim)>,
    /// Has no steps. Its buffers are the real plan's, and then the route's own: packed weights and temporaries.
    pub scope: Plan,
    /// The first of the route's own buffers.
    first_own: BufferId,
    /// Copies into temporaries, of what cuDNN cannot read in place.
    pub before: Vec<Step>,
    /// What is left to do from the temporaries that cuDNN writes.
    pub after: Vec<Step>,
}

impl Frame {
    pub fn new(plan: &Plan) -> Self {
        let scope = Plan { dims: plan.dims.clone(), ..without_steps(plan.target, plan.buffers.clone()) };
        Self {
            places: Vec::new(),
            scope,
            first_own: plan.buffers.len(),
            before: Vec::new(),
            after: Vec::new(),
        }
    }

    pub fn dtype(&self, buffer: BufferId) -> DType {
        self.scope.buffers[buffer].dtype
    }

    pub fn temporary(&mut self, dtype: DType, len: Dim) -> BufferId {
        self.scope.buffers.push(Buffer { name: "packed".into(), dtype, len, place: Place::Arena });
        self.scope.buffers.len() - 1
    }

    /// Each temporary, with its bytes.
    pub fn temporaries(&self, sizes: &Sizes) -> impl Iterator<Item = (BufferId, usize)> {
        let own = self.scope.buffers.iter().enumerate().skip(self.first_own);
        own.filter(|(_, buffer)| buffer.place == Place::Arena).map(|(id, buffer)| (id, buffer.bytes(sizes)))
    }
}
