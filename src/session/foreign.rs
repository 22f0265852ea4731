//! Runs on memory that another framework owns. It serves the Python package, and is not a stable API.

use std::collections::hash_map::Entry;
use std::iter::once;
use std::slice;
use std::sync::Arc;

pub use einfuse_compiler::Tf32;
pub use einfuse_cuda::search_python_sites;
use einfuse_plan::{Sizes, Symbol};
use einfuse_runtime::{DeviceBuffer, DeviceMemory, Input, Lease, Memory, Output};
pub use einfuse_runtime::{Language, Listing};

use super::backend::{LoadedPlan, Residence};
use super::{Loaded, Run, Session};
use crate::feed::{Given, ports};
use crate::model::{LONGEST_FIXED_INPUT, Passes};
use crate::tensor::{Storage, byte_count};
use crate::{DType, Device, Error, Model, Plan, Port, Result, SessionOptions, Shapes, Tensor, Tensors, lock};

/// What kernels assume of an address on a GPU.
pub const ALIGNMENT: u64 = 16;
/// `CU_STREAM_LEGACY`.
pub const DEFAULT_STREAM: usize = 1;

/// A session on another's device, with its threads or its arena and kernels. Its plans leave out a gradient that
/// no output gives rise to.
pub fn sibling(session: &Session, model: &Model, tf32: Tf32, deterministic: bool) -> Result<Session> {
    let options = SessionOptions { tf32, deterministic, ..session.options.clone() }.device(Device::Cpu);
    Ok(Session {
        engine: session.engine.clone(),
        ..Session::with_options(&model.allowing_unused(), &options)?
    })
}

/// A row-major tensor in the caller's memory.
///
/// # Safety
/// The memory must hold the tensor, unchanged, until the result and its clones are dropped.
pub unsafe fn borrow(
    session: &Session,
    dtype: DType,
    shape: Vec<usize>,
    device: Device,
    address: u64,
) -> Result<Tensor> {
    let len = byte_count(dtype, &shape)?;
    if device == Device::Cpu || len == 0 {
        // SAFETY: the caller's promise.
        let bytes = unsafe { host_bytes(address, len) };
        // A plan keeps a short input whose values it is specialised on.
        return match len <= LONGEST_FIXED_INPUT * dtype.size() {
            true => Tensor::from_bytes(dtype, shape, bytes.to_vec()),
            false => Tensor::from_bytes(dtype, shape, bytes),
        };
    }
    match session.engine.backend.memory() {
        Some(memory) if device == session.device() => {
            memory.wait_for(DEFAULT_STREAM)?;
            // SAFETY: the caller's promise.
            let buffer = Arc::new(Lease::unpooled(unsafe { memory.borrow(address, len) }));
            let tensor = Tensor(Storage::Cuda { dtype, shape, buffer });
            if address.is_multiple_of(ALIGNMENT) { Ok(tensor) } else { tensor.to_host() }
        }
        _ => Err(Error::InvalidTensor(format!("it is on {device}, and the session on {}", session.device()))),
    }
}

/// Does another library's work with the session's GPU, if it has one, as this thread's current device.
pub fn on_device<T>(session: &Session, work: impl FnOnce() -> T) -> Result<T> {
    let Some(memory) = session.engine.backend.memory() else { return Ok(work()) };
    let mut result = None;
    memory.while_current(Box::new(|| result = Some(work())))?;
    Ok(result.expect("the work is done unless there is an error"))
}

/// Where a tensor's elements start.
pub fn address(tensor: &Tensor) -> u64 {
    match &tensor.0 {
        Storage::Host(tensor) => tensor.bytes().as_ptr().expose_provenance() as u64,
        Storage::Cuda { buffer, .. } => buffer.address(),
    }
}

/// Notes that work on a CUDA stream will read the tensor, perhaps after it is dropped.
pub fn lend(tensor: &Tensor, stream: usize) {
    // `run` waits for the default stream before it reuses memory. Freeing the memory waits for every stream.
    if let Storage::Cuda { buffer, .. } = &tensor.0
        && stream != DEFAULT_STREAM
    {
        buffer.leave_pool();
    }
}

/// Which plan a run used. Listing its launches is left until someone asks.
pub struct RunRecord {
    loaded: Arc<Loaded>,
    sizes: Sizes,
}

impl RunRecord {
    pub fn plan(&self) -> Result<Plan> {
        self.loaded.plan(&self.loaded.forward, self.sizes.clone())
    }
}

/// As [`Session::run`] or [`Session::run_on_device`].
pub fn run(
    session: &Session,
    inputs: Vec<(String, Tensor)>,
    on_device: bool,
) -> Result<(Tensors, RunRecord)> {
    if let (Some(memory), true) = (session.engine.backend.memory(), on_device) {
        memory.wait_for(DEFAULT_STREAM)?;
    }
    let Run { loaded, sizes, inputs } =
        session.start(Given::new(&session.model, inputs)?, Passes::Together)?;
    let residence = if on_device { Residence::Device } else { Residence::Host };
    let outputs = session.counted(loaded.forward.run(&sizes, &inputs, residence))?;
    Ok((outputs, RunRecord { loaded, sizes }))
}

/// A plan's launches and kernels, which unlike the plan do not keep the model alive.
pub fn listing(plan: &Plan) -> Result<Arc<Listing>> {
    plan.listing().cloned()
}

/// The forward or the backward plan of a model, at given sizes.
pub struct LoadedPass {
    loaded: Arc<Loaded>,
    direction: Direction,
    sizes: Sizes,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

enum Direction {
    Forward,
    Backward,
    Pruned(Arc<LoadedPlan>),
}

/// The forward pass at these shapes, and then the backward pass if the model has gradients.
pub fn passes(session: &Session, shapes: &Shapes) -> Result<Vec<LoadedPass>> {
    let (sizes, inputs) = shapes.bind(&session.model, &session.options.dims)?;
    let passes = if session.model.gradients().is_empty() { Passes::Together } else { Passes::Apart };
    let loaded = session.loaded(&sizes, &inputs, passes)?;
    let directions = once(Direction::Forward).chain(loaded.backward.as_ref().map(|_| Direction::Backward));
    Ok(directions.map(|direction| LoadedPass::new(&loaded, direction, &sizes)).collect())
}

impl LoadedPass {
    fn new(loaded: &Arc<Loaded>, direction: Direction, sizes: &Sizes) -> Self {
        let plan = &direction.of(loaded).plan;
        let [inputs, outputs] = [&plan.inputs, &plan.outputs].map(|side| ports(plan, side, sizes));
        Self { loaded: loaded.clone(), direction, sizes: sizes.clone(), inputs, outputs }
    }

    /// The backward pass for when these `grad_output.Y` are not given, and whether its plan had to be made.
    pub fn without(&self, absent: &[String]) -> Result<(Self, bool)> {
        let backward = self.loaded.compiled.backward.as_ref().ok_or_else(Error::no_gradients)?;
        let mut known = lock(&self.loaded.pruned);
        let (executable, is_new) = match known.entry(absent.iter().map(|name| Symbol::new(name)).collect()) {
            Entry::Occupied(entry) => (entry.get().clone(), false),
            Entry::Vacant(entry) => {
                let executable = self.loaded.forward.engine.load(Arc::new(backward.without(entry.key())))?;
                (entry.insert(Arc::new(executable)).clone(), true)
            }
        };
        Ok((Self::new(&self.loaded, Direction::Pruned(executable), &self.sizes), is_new))
    }

    /// Its steps, ports and launches are this pass's. All else is the forward pass's.
    pub fn plan(&self) -> Result<Plan> {
        self.loaded.plan(self.direction.of(&self.loaded), self.sizes.clone())
    }

    /// Runs on one address for each port, and waits. With a CUDA stream they are on the GPU, and the run follows
    /// that stream's work. Without one they are on the host.
    ///
    /// # Safety
    /// Each address must hold its port's tensor, row-major. Nothing else may use an output, or change an input.
    pub unsafe fn run(&self, inputs: &[u64], outputs: &[u64], stream: Option<usize>) -> Result<()> {
        let (inputs, outputs) = (spans(&self.inputs, inputs)?, spans(&self.outputs, outputs)?);
        let LoadedPlan { executable, engine, .. } = self.direction.of(&self.loaded);
        let Some(stream) = stream else {
            // SAFETY: the caller's promise.
            let inputs = inputs.iter().map(|&(at, len)| Input::Host(unsafe { host_bytes(at, len) }));
            // SAFETY: the caller's promise.
            let outputs = outputs.iter().map(|&(at, len)| Output::Host(unsafe { host_bytes_mut(at, len) }));
            return Ok(executable.run(&self.sizes, &Vec::from_iter(inputs), &mut Vec::from_iter(outputs))?);
        };
        let Some(memory) = engine.backend.memory() else {
            return Err(Error::InvalidOption("a plan for the CPU cannot run on a CUDA stream".into()));
        };
        // SAFETY: the caller's promise.
        let (inputs, mut outputs) = unsafe { (buffers(memory, &inputs)?, buffers(memory, &outputs)?) };
        let inputs: Vec<_> = inputs.iter().map(|buffer| Input::Device(buffer.as_ref())).collect();
        let mut outputs: Vec<_> = outputs.iter_mut().map(|buffer| Output::Device(buffer.as_mut())).collect();
        memory.wait_for(stream)?;
        Ok(executable.run(&self.sizes, &inputs, &mut outputs)?)
    }
}

impl Direction {
    fn of<'a>(&'a self, loaded: &'a Loaded) -> &'a LoadedPlan {
        match (self, &loaded.backward) {
            (Self::Pruned(executable), _) => executable,
            (Self::Backward, Some(executable)) => executable,
            _ => &loaded.forward,
        }
    }
}

/// The address and the length in bytes of each port.
fn spans(ports: &[Port], addresses: &[u64]) -> Result<Vec<(u64, usize)>> {
    let (needed, given) = (ports.len(), addresses.len());
    if needed != given {
        return Err(Error::InvalidTensor(format!("the plan takes {needed} tensors, not {given}")));
    }
    let span = |(port, &address): (&Port, &u64)| match byte_count(port.dtype, &port.shape)? {
        1.. if address == 0 => Err(Error::InvalidTensor(format!("`{}` has no memory", port.name))),
        len => Ok((address, len)),
    };
    ports.iter().zip(addresses).map(span).collect()
}

/// # Safety
/// As for [`DeviceMemory::borrow`].
unsafe fn buffers(memory: &dyn DeviceMemory, spans: &[(u64, usize)]) -> Result<Vec<Box<dyn DeviceBuffer>>> {
    let buffer = |&(address, len): &(u64, usize)| match len == 0 || address.is_multiple_of(ALIGNMENT) {
        // SAFETY: the caller's promise.
        true => Ok(unsafe { memory.borrow(address, len) }),
        false => {
            Err(Error::InvalidTensor(format!("a tensor on the GPU is not aligned to {ALIGNMENT} bytes")))
        }
    };
    spans.iter().map(buffer).collect()
}

/// # Safety
/// As for [`slice::from_raw_parts`], but an empty slice may have any address.
unsafe fn host_bytes(address: u64, len: usize) -> &'static [u8] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(address as *const u8, len) } }
}

/// # Safety
/// As for [`slice::from_raw_parts_mut`], but an empty slice may have any address.
unsafe fn host_bytes_mut(address: u64, len: usize) -> &'static mut [u8] {
    // SAFETY: the caller's promise.
    if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(address as *mut u8, len) } }
}
