//! Runs convolutions and attention through cuDNN's backend API. `docs/cudnn.md` says what is offered, and when.
//!
//! `conv` and `attention` list the `route`s that a step could take, each a `graph` with our kernels around it.
//! `planner` has cuDNN build one through `api`, and `step` runs it, or else our own kernels.

mod api;
#[path = "../../../../kernels/cuda/src/cudnn/attention/mod.rs"]
mod attention;
#[path = "../../../../kernels/cuda/src/cudnn/conv/mod.rs"]
mod conv;
mod deviceless;
mod errata;
#[path = "../../../../kernels/cuda/src/cudnn/graph.rs"]
mod graph;
mod planner;
mod probe;
#[path = "../../../../kernels/cuda/src/cudnn/route.rs"]
mod route;
mod step;

use std::sync::{Arc, Mutex};

use einfuse_plan::Sizes;

pub(crate) use api::Api;
use api::{Handle, Outcome};
pub(crate) use conv::as_convolution;
pub use deviceless::{Verdict, consult_cudnn};
use planner::{Device, Planner};
use route::{Accepted, Route};
pub(crate) use step::Offered;

use crate::driver::Context;
use crate::engine::lock;

/// An engine's cuDNN. Planning and running have a handle each, so that one thread can plan while another captures.
pub(crate) struct Cudnn {
    api: &'static Api,
    planner: Mutex<Planner>,
    runner: Mutex<Handle>,
}

impl Cudnn {
    /// The context must be current. The error says why steps must do without.
    pub fn start(context: &Arc<Context>, capability: u32) -> Outcome<Arc<Self>> {
        let api = Api::get(Some(context.driver)).map_err(|error| error.to_string())?;
        let handle = || Handle::new(api, context).map_err(|reason| format!("cuDNN did not start: {reason}"));
        let planner = Mutex::new(Planner::new(api, Device::Present(handle()?), capability));
        Ok(Arc::new(Self { api, planner, runner: Mutex::new(handle()?) }))
    }

    fn first_accepted<'a, R: Route + ?Sized + 'a>(
        &self,
        routes: impl IntoIterator<Item = &'a R>,
        sizes: &Sizes,
        rank: usize,
    ) -> Outcome<Accepted> {
        route::first_accepted(routes, &mut lock(&self.planner), sizes, rank).map_err(step::declined)
    }
}
