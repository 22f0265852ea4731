//! Makes a schedule's calls to cuDNN's backend API.
//!
//! `describe` turns an operation graph into descriptors, and `planner` has cuDNN build an execution plan from them,
//! passing over the engines that `errata` or `probe` find faulty.

mod api;
mod describe;
mod deviceless;
mod errata;
mod planner;
mod probe;

use std::sync::{Arc, Mutex};

use einfuse_cuda_kernels::cudnn::graph::CudnnCall;

use api::Handle;
pub(crate) use api::{Api, FILE_NAME, MAIN_FUNCTION};
pub use deviceless::{Verdict, consult_cudnn};
use planner::{Device, ExecutionPlan, Planner};

use crate::driver::{Address, Context, Stream};
use crate::error::{Error, LibraryResult, Result};
use crate::lock;

/// An engine's cuDNN. Planning and running have a handle each, so that one thread can plan while another runs.
pub(crate) struct Cudnn {
    api: &'static Api,
    planner: Mutex<Planner>,
    runner: Mutex<Handle>,
}

impl Cudnn {
    /// The context must be current.
    pub fn start(context: &Arc<Context>, capability: u32) -> Result<Arc<Self>> {
        let api = Api::get(Some(context.driver))?;
        let handle = || Handle::new(api, context).map_err(Error::Cudnn);
        let planner = Mutex::new(Planner::new(api, Device::Present(handle()?), capability));
        Ok(Arc::new(Self { api, planner, runner: Mutex::new(handle()?) }))
    }

    /// Finds the call's engine, and says which it is.
    pub fn accept(self: &Arc<Self>, call: &Arc<CudnnCall>) -> LibraryResult<(Execution, String)> {
        let plan = lock(&self.planner).plan(call)?;
        let engine = plan.engine.clone();
        Ok((Execution { call: call.clone(), plan, library: self.clone() }, engine))
    }
}

/// A call that cuDNN has accepted.
pub(crate) struct Execution {
    call: Arc<CudnnCall>,
    plan: Arc<ExecutionPlan>,
    /// This field comes last because fields drop in order, and the library must outlive the plan.
    library: Arc<Cudnn>,
}

impl Execution {
    /// With the temporaries that come before cuDNN's own part.
    pub fn workspace_bytes(&self) -> usize {
        self.call.workspace_offset + self.plan.workspace_bytes
    }

    /// # Safety
    /// The memory must fit the call's tensors and [`workspace_bytes`](Self::workspace_bytes), and last until the work
    /// ends.
    pub unsafe fn enqueue(&self, stream: &Stream, pointers: &[Address], workspace: Address) -> LibraryResult {
        let CudnnCall { graph, tensors, workspace_offset, .. } = &*self.call;
        let on_device = tensors.iter().copied().zip(pointers.iter().copied());
        let pack = describe::pack(self.library.api, graph, on_device, workspace + *workspace_offset as u64)?;
        // SAFETY: the caller's promise.
        unsafe { lock(&self.library.runner).execute(stream, &self.plan.descriptor, &pack) }
    }
}
