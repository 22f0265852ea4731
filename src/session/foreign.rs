//! Runs on memory that another framework owns. It serves the Python package, and is not a stable API.

use std::collections::hash_map::Entry;
use std::iter::once;
use std::ops::Range;
use std::path::Path;
use std::slice;
use std::sync::Arc;

use bytes::Bytes;
pub use einfuse_compiler::Tf32;
pub use einfuse_cuda::search_python_sites;
use einfuse_cuda_kernels::OLDEST_CAPABILITY;
use einfuse_ir::InputSpec;
use einfuse_onnx::{Access, Header};
use einfuse_plan::{ARENA_ALIGNMENT, Sizes, Symbol};
pub use einfuse_runtime::{DEFAULT_STREAM, Language, Listing, Owner};
use einfuse_runtime::{Executable, HostBuffer, Input, Lease, Memory, Output, Rows};

pub use super::RunRecord;
use super::backend::LoadedPlan;
pub use super::backend::Residence;
use super::{Loaded, Session, State};
use crate::feed::{Given, ports};
pub use crate::interface::Interface;
use crate::model::{LONGEST_FIXED_INPUT, Passes};
use crate::tensor::{Storage, byte_count};
use crate::{
    DType, Device, Dim, Error, Model, Plan, Port, Result, SessionOptions, Shapes, Tensor, Tensors, lock,
};

/// What kernels assume of an address on a GPU.
pub const ALIGNMENT: u64 = 16;

/// How many GPUs the kernels can run on.
pub fn usable_gpus() -> usize {
    einfuse_cuda::devices().into_iter().flatten().filter(|gpu| gpu.capability >= OLDEST_CAPABILITY).count()
}

/// Reads an ONNX file, whatever it is called. An input of no declared rank is a scalar, until [`with_inputs`].
pub fn open_onnx(path: &Path) -> Result<Model> {
    path.metadata().map_err(Error::io(path))?;
    let model = einfuse_onnx::Model::read_file(path, Access::Snapshot);
    Model::of_onnx(model.and_then(|model| model.with_inputs(Vec::new())))
}

/// As [`open_onnx`], from memory. Any external data is in the folder.
pub fn decode_onnx(bytes: impl AsRef<[u8]> + Send + 'static, folder: Option<&Path>) -> Result<Model> {
    let model = einfuse_onnx::Model::read_bytes(Bytes::from_owner(bytes), folder);
    Model::of_onnx(model.and_then(|model| model.with_inputs(Vec::new())))
}

/// What [`Model::load_outputs`] is to a file.
pub fn decode_outputs(bytes: impl AsRef<[u8]> + Send + 'static, names: &[String]) -> Result<Model> {
    let model = einfuse_onnx::Model::read_bytes(Bytes::from_owner(bytes), None);
    Model::of_onnx(model.and_then(|model| model.selected(Some(names))))
}

pub fn header(model: &Model) -> Option<&Header> {
    model.onnx().map(einfuse_onnx::Model::header)
}

/// An ONNX model with these inputs declared anew. One that is named after a weight takes its place.
pub fn with_inputs(model: &Model, inputs: Vec<(String, DType, Vec<Dim>)>) -> Result<Model> {
    let refusal = || Error::Unsupported("only an ONNX model's inputs can be declared anew".into());
    let inputs = inputs.into_iter().map(|(name, dtype, shape)| InputSpec {
        name: Symbol::new(&name),
        dtype,
        shape: shape.into_iter().map(|extent| extent.0).collect(),
    });
    Model::of_onnx(model.onnx().ok_or_else(refusal)?.clone().with_inputs(inputs.collect()))
}

/// A session for another form of a session's model, with its options, device and loaded weights.
pub fn variant(session: &Session, model: &Model) -> Result<Session> {
    on_engine_of(session, model, session.options.clone())
}

fn on_engine_of(session: &Session, model: &Model, options: SessionOptions) -> Result<Session> {
    Ok(Session {
        engine: session.engine.clone(),
        ..Session::with_options(model, &options.device(Device::Cpu))?
    })
}

/// What [`Session::prepare`] does first under [`SessionOptions::tune`].
pub fn tune(session: &Session, shapes: &Shapes) -> Result<()> {
    session.tune(shapes, &mut drop)
}

/// A session on another's device, with its threads or its arena and kernels. Its plans leave out a gradient that
/// no output gives rise to.
pub fn sibling(
    session: &Session,
    model: &Model,
    tf32: Tf32,
    deterministic: bool,
    tune: bool,
) -> Result<Session> {
    let options = SessionOptions { tf32, deterministic, tune, ..session.options.clone() };
    on_engine_of(session, &model.foreign(), options)
}

/// The model with each of these outputs written over the input before it. Only a [`LoadedPass`] can run it.
pub fn in_place(model: &Model, pairs: &[(String, String)]) -> Model {
    model.with_in_place(pairs, false)
}

/// A row-major tensor in the caller's memory. On a GPU it takes its turn with the work on `stream`.
///
/// # Safety
/// The memory must hold the tensor, unchanged, until the result and its clones are dropped. On a GPU it must last as
/// long as its owner, and the stream as long as the result.
pub unsafe fn borrow(
    session: &Session,
    dtype: DType,
    shape: Vec<usize>,
    device: Device,
    address: u64,
    stream: usize,
    owner: Owner,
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
            // SAFETY: the caller's promise.
            let buffer = Arc::new(Lease::unpooled(unsafe { memory.borrow(address, len, stream, owner) }));
            let tensor = Tensor(Storage::Cuda { dtype, shape, buffer });
            if address.is_multiple_of(ALIGNMENT) { Ok(tensor) } else { copy(session, &tensor) }
        }
        _ => Err(Error::InvalidTensor(format!("it is on {device}, and the session on {}", session.device()))),
    }
}

/// A tensor on the session's device that shares no memory with this one.
pub fn copy(session: &Session, tensor: &Tensor) -> Result<Tensor> {
    if session.device() != Device::Cpu {
        return session.engine.upload(tensor);
    }
    let bytes = tensor.bytes()?;
    let mut copy = HostBuffer::new(bytes.len())?;
    copy.as_mut().copy_from_slice(&bytes);
    Tensor::from_bytes(tensor.dtype(), tensor.shape(), copy)
}

/// Copies a tensor into the caller's memory, and waits for that. On a GPU it follows the work on `stream`.
///
/// # Safety
/// The memory must have room for the tensor, and be apart from it. The stream must be live.
pub unsafe fn store(
    session: &Session,
    tensor: &Tensor,
    device: Device,
    address: u64,
    stream: usize,
) -> Result<()> {
    let len = byte_count(tensor.dtype(), tensor.shape())?;
    if device == Device::Cpu || len == 0 {
        // SAFETY: the caller's promise.
        unsafe { host_bytes_mut(address, len) }.copy_from_slice(&tensor.bytes()?);
        return Ok(());
    }
    let Some(memory) = session.engine.backend.memory().filter(|_| device == session.device()) else {
        return Err(Error::InvalidTensor(format!(
            "it is on {device}, and the session on {}",
            session.device()
        )));
    };
    // SAFETY: the caller's promise, and the copy ends before this returns.
    let mut target = unsafe { memory.borrow(address, len, stream, Arc::new(())) };
    match &tensor.0 {
        Storage::Cuda { buffer, .. } if tensor.device() == device => {
            target.copy_from(&****buffer, Rows::first(len))?
        }
        _ => target.write(&tensor.bytes()?)?,
    }
    Ok(memory.wait()?)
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

/// Lets work on a CUDA stream use the tensor, perhaps after it is dropped. With no stream, it waits for the tensor.
///
/// # Safety
/// The stream must be live.
pub unsafe fn lend(tensor: &Tensor, stream: Option<usize>) -> Result<()> {
    let Storage::Cuda { buffer, .. } = &tensor.0 else { return Ok(()) };
    if stream != Some(DEFAULT_STREAM) {
        buffer.leave_pool();
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { buffer.lend(stream) }?)
}

/// As [`Session::run`], [`Session::run_on_device`] or [`Session::enqueue`].
pub fn run(
    session: &Session,
    inputs: Vec<(String, Tensor)>,
    state: Option<&mut State>,
    residence: Residence,
) -> Result<(Tensors, RunRecord)> {
    match state {
        Some(state) => state.run(session, inputs, residence),
        None => session.run_to(Given::new(&session.model, inputs)?, residence),
    }
}

/// A plan's launches and kernels, which unlike the plan do not keep the model alive.
pub fn listing(plan: &Plan) -> Result<Arc<Listing>> {
    plan.listing()
}

/// The forward or the backward plan of a model, at given sizes.
pub struct LoadedPass {
    loaded: Arc<Loaded>,
    direction: Direction,
    sizes: Sizes,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// The bytes of each input, then of each output.
    lengths: Vec<usize>,
}

enum Direction {
    Forward,
    Backward,
    Pruned(Arc<LoadedPlan>),
}

/// The forward pass at these shapes, and then the backward pass if the model has gradients.
pub fn passes(session: &Session, shapes: &Shapes) -> Result<Vec<LoadedPass>> {
    let (mut sizes, inputs) = shapes.bind(&session.model, &session.options.dims)?;
    let passes = if session.model.gradients().is_empty() { Passes::Together } else { Passes::Apart };
    let whole = |sizes: &mut Sizes| {
        let cut = || Error::Unsupported("only a sibling is sure to be one plan".into());
        session.loaded(&session.model, sizes, &inputs, passes)?.ok_or_else(cut)
    };
    let mut loaded = whole(&mut sizes)?;
    if session.options.tune {
        session.tune_plans(&[loaded], &sizes, &mut drop)?;
        loaded = whole(&mut sizes)?;
    }
    let directions = once(Direction::Forward).chain(loaded.backward.as_ref().map(|_| Direction::Backward));
    Ok(directions.map(|direction| LoadedPass::new(&loaded, direction, &sizes)).collect())
}

impl LoadedPass {
    fn new(loaded: &Arc<Loaded>, direction: Direction, sizes: &Sizes) -> Self {
        let plan = &direction.of(loaded).plan;
        let [inputs, outputs] = [&plan.inputs, &plan.outputs].map(|side| ports(plan, side, sizes));
        let lengths = plan
            .inputs
            .iter()
            .chain(&plan.outputs)
            .map(|port| plan.buffers[port.buffer].bytes(sizes))
            .collect();
        Self { loaded: loaded.clone(), direction, sizes: sizes.clone(), inputs, outputs, lengths }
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

    /// For each output that is in place, the input that it replaces. That input has no port.
    pub fn replaced_inputs(&self) -> Vec<String> {
        let outputs = &self.direction.of(&self.loaded).plan.outputs;
        outputs.iter().filter_map(|port| Some(port.in_place.as_ref()?.input.to_string())).collect()
    }

    /// Its steps, ports and launches are this pass's. All else is the forward pass's.
    pub fn plan(&self) -> Result<Plan> {
        self.loaded.plan(self.direction.of(&self.loaded), self.sizes.clone())
    }

    /// Runs on the host, with the address of each input and then of each output.
    ///
    /// # Safety
    /// Each address must hold its port's tensor, row-major. Nothing else may use an output, or change an input.
    pub unsafe fn run(&self, ports: &[u64]) -> Result<()> {
        self.check(ports, 1)?;
        let mut spans = ports.iter().zip(&self.lengths);
        // SAFETY: the caller's promise.
        let input = |(&address, &len)| Input::Host(unsafe { host_bytes(address, len) });
        // SAFETY: the caller's promise.
        let output = |(&address, &len)| Output::Host(unsafe { host_bytes_mut(address, len) });
        let inputs: Vec<_> = spans.by_ref().take(self.inputs.len()).map(input).collect();
        Ok(self.executable().run(&self.sizes, &inputs, &mut Vec::from_iter(spans.map(output)))?)
    }

    /// The bytes of workspace that [`enqueue`](Self::enqueue) needs.
    pub fn workspace_bytes(&self) -> Result<usize> {
        Ok(self.executable().workspace_bytes(&self.sizes)?)
    }

    /// Puts a run on a CUDA stream, which may be under capture, and returns.
    ///
    /// # Safety
    /// As for [`run`](Self::run), on the GPU and until the stream has passed the run. The workspace counts as an output.
    pub unsafe fn enqueue(&self, ports: &[u64], stream: usize, workspace: Range<u64>) -> Result<()> {
        self.check(ports, ALIGNMENT)?;
        if !workspace.start.is_multiple_of(ARENA_ALIGNMENT as u64) {
            return Err(Error::InvalidTensor(format!(
                "the workspace is not aligned to {ARENA_ALIGNMENT} bytes"
            )));
        }
        // SAFETY: the caller's promise, and the alignments were checked.
        Ok(unsafe { self.executable().enqueue(&self.sizes, stream, workspace, ports) }?)
    }

    fn executable(&self) -> &dyn Executable {
        &*self.direction.of(&self.loaded).executable
    }

    fn check(&self, addresses: &[u64], alignment: u64) -> Result<()> {
        let (needed, given) = (self.lengths.len(), addresses.len());
        if needed != given {
            return Err(Error::InvalidTensor(format!("the plan takes {needed} tensors, not {given}")));
        }
        let ports = self.inputs.iter().chain(&self.outputs).zip(addresses).zip(&self.lengths);
        for ((Port { name, .. }, &address), _) in ports.filter(|&(_, &len)| len > 0) {
            if address == 0 {
                return Err(Error::InvalidTensor(format!("`{name}` has no memory")));
            }
            if !address.is_multiple_of(alignment) {
                return Err(Error::InvalidTensor(format!("`{name}` is not aligned to {alignment} bytes")));
            }
        }
        Ok(())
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
