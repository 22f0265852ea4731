//! The convolutions and attention that cuDNN may run. `docs/cudnn.md` says what is offered, and when.
//!
//! `conv` and `attention` list the `route`s that a step could take. Each is an operation `graph`, with our kernels
//! around it.

mod attention;
mod conv;
pub mod graph;
mod route;

use einfuse_plan::{Hardware, Kernel, Plan, Sizes, Step};

pub(crate) use conv::as_convolution;
use graph::{CudnnCall, OperationGraph};
use route::{Frame, Route};

use crate::error::{Error, Refusal};
use crate::generate::OwnKernels;
use crate::schedule::{Alternative, Call, Launch, Value, Workspace};
use crate::source::Memory;

/// A route, with our kernels for the steps around its call.
pub(crate) struct CudnnOffer {
    pub route: Box<dyn Route>,
    /// For the frame's steps before the call, and then for those after it.
    pub kernels: Vec<OwnKernels>,
    /// For each of the frame's places.
    pub memory: Vec<Memory>,
    rank: usize,
}

impl CudnnOffer {
    /// The offers for a convolution, an attention or its gradients, best first. `rank` is as in a [`CudnnCall`].
    pub fn all(plan: &Plan, steps: &[Step], hardware: &Hardware, rank: usize) -> Result<Vec<Self>, Refusal> {
        let routes: Vec<Box<dyn Route>> = match as_convolution(&steps[0]) {
            Some((product, conv)) => {
                let routes = conv::routes(plan, &steps[0], product, conv)?;
                routes.into_iter().map(|route| Box::new(route) as Box<dyn Route>).collect()
            }
            None => vec![Box::new(attention::route(plan, steps)?)],
        };
        let offer = |route: Box<dyn Route>| {
            let Frame { places, scope, before, after, .. } = route.frame();
            let kernels =
                before.iter().chain(after).map(|step| OwnKernels::untuned(scope, step, hardware)).collect();
            let memory = places.iter().map(|&(_, id, _)| Memory::of(id, &scope.buffers[id])).collect();
            Self { route, kernels, memory, rank }
        };
        Ok(routes.into_iter().map(offer).collect())
    }

    /// Our kernels for a convolution, reading the filter that was packed for cuDNN so that the device holds it once.
    pub fn sharing_filter(&self, step: &Step, hardware: &Hardware) -> Option<OwnKernels> {
        let kernel = Kernel::Matmul(Box::new(self.route.on_packed_filter(as_convolution(step)?.0)?));
        Some(OwnKernels::untuned(&self.route.frame().scope, &Step { kernel, ..step.clone() }, hardware))
    }

    /// The call of the route's `graph`, with the launches around it. `step` is a position in the plan.
    pub fn launches(&self, graph: OperationGraph, step: usize, sizes: &Sizes) -> Result<Alternative, Error> {
        let frame @ Frame { places, scope, before, after, .. } = self.route.frame();
        let workspace = Workspace::default().with(frame.temporaries(sizes));
        let pointers = places.iter().zip(&self.memory).map(|((_, buffer, offset), memory)| {
            Value::Pointer(
                workspace.pointer(memory, offset.eval(sizes) as u64 * frame.dtype(*buffer).size() as u64),
            )
        });
        let tensors = places.iter().map(|place| place.0).collect();
        let call = Call::Cudnn(
            CudnnCall { graph, tensors, rank: self.rank, workspace_offset: workspace.bytes }.into(),
        );
        let call =
            Launch { call, arguments: pointers.collect(), reason: self.route.describe(), helper_bytes: None };

        let helpers = |steps: &[Step], kernels: &[OwnKernels], purpose: &str| {
            let mut all = Alternative::default();
            for (helper, kernels) in steps.iter().zip(kernels) {
                let mut alternative = kernels.launches(step, sizes, &workspace)?;
                for launch in &mut alternative.launches {
                    launch.reason = format!("{purpose}; {}", launch.reason);
                    launch.helper_bytes = Some(helper.bytes(scope, sizes));
                }
                all.append(alternative);
            }
            Ok(all)
        };
        let mut all = helpers(before, &self.kernels, "prepares an operand for cuDNN")?;
        all.append(Alternative { launches: vec![call], workspace_bytes: workspace.bytes });
        all.append(helpers(after, &self.kernels[before.len()..], "finishes a result of cuDNN's")?);
        Ok(all)
    }
}
