//! One way to run a step through cuDNN: a graph, where its tensors lie, and our kernels around the call.

use std::sync::Arc;

use einfuse_plan::{
    Axis, Buffer, BufferId, DType, Dim, Kernel, Loop, Op, Operand, Place, Plan, Program, Scalar, Sizes, Step,
    Target,
};

use super::api::Outcome;
use super::graph::{Graph, TensorId};
use super::planner::{ExecutionPlan, Planner};

pub(super) trait Route: Send + Sync {
    fn frame(&self) -> &Frame;

    /// Whether the graph is the same at every size.
    fn is_static(&self) -> bool;

    fn graph(&self, sizes: &Sizes) -> Outcome<Graph>;

    /// How the step runs, in words.
    fn describe(&self, plan: &ExecutionPlan) -> String;
}

/// What surrounds a call.
#[derive(Clone)]
pub(super) struct Frame {
    /// Each tensor on the device, with its buffer and the element at which it starts.
    pub places: Vec<(TensorId, BufferId, Dim)>,
    /// Has no steps. Its buffers are the real plan's, and then the route's own: packed weights and temporaries.
    pub scope: Plan,
    /// Copies into temporaries, of what cuDNN cannot read in place.
    pub before: Vec<Step>,
    /// What is left to do from the temporaries that cuDNN writes.
    pub after: Vec<Step>,
}

impl Frame {
    pub fn new(plan: &Plan) -> Self {
        let scope = Plan { dims: plan.dims.clone(), ..without_steps(plan.target, plan.buffers.clone()) };
        Self { places: Vec::new(), scope, before: Vec::new(), after: Vec::new() }
    }

    pub fn dtype(&self, buffer: BufferId) -> DType {
        self.scope.buffers[buffer].dtype
    }

    pub fn temporary(&mut self, dtype: DType, len: Dim) -> BufferId {
        self.scope.buffers.push(Buffer { name: "packed".into(), dtype, len, place: Place::Arena });
        self.scope.buffers.len() - 1
    }
}

/// The step that runs a program at each point of some axes, and at the start of the others.
pub(super) fn pointwise(mut program: Program, extents: &[Dim], axes: &[Axis]) -> Step {
    for affine in program.affines_mut() {
        *affine = affine.renumber(|axis| axes.iter().position(|&other| other == axis));
    }
    Step {
        extents: axes.iter().map(|&axis| extents[axis].clone()).collect(),
        kernel: Kernel::Loop(Loop { rows: (0..axes.len()).collect(), columns: Vec::new(), program }),
        sources: Vec::new(),
    }
}

pub(super) fn load(from: Operand) -> Op {
    Op::Load { from, lookups: Vec::new(), fill: Scalar::of(DType::F32, 0.0) }
}

pub(super) fn without_steps(target: Target, buffers: Vec<Buffer>) -> Plan {
    let (dims, guards, inputs, outputs, steps) = Default::default();
    Plan { target, is_deterministic: false, dims, guards, inputs, outputs, buffers, steps }
}

/// A route that cuDNN has accepted at some sizes.
pub(super) struct Accepted {
    /// Its position among those offered.
    pub position: usize,
    pub graph: Graph,
    pub plan: Arc<ExecutionPlan>,
    pub reason: String,
}

/// The error is the last refusal, which is of the plainest graph.
pub(super) fn first_accepted<'a, R: Route + ?Sized + 'a>(
    routes: impl IntoIterator<Item = &'a R>,
    planner: &mut Planner,
    sizes: &Sizes,
    rank: usize,
) -> Outcome<Accepted> {
    let mut refusal = None;
    for (position, route) in routes.into_iter().enumerate() {
        let graph = route.graph(sizes)?;
        match planner.plan(&graph, rank) {
            Ok(plan) => {
                let declined = refusal.map(|reason| format!("; it declined to do more: {reason}"));
                let reason = route.describe(&plan) + &declined.unwrap_or_default();
                return Ok(Accepted { position, graph, plan, reason });
            }
            Err(reason) => refusal = Some(reason),
        }
    }
    Err(refusal.unwrap_or_default())
}
