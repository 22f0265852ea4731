//! One device, with the kernels, weights and arena that all plans on it share.

use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use einfuse_cuda_kernels::tuning::cudnn_engines;
use einfuse_cuda_kernels::{
    Alternative, Availability, Call, Candidates, Libraries, OLDEST_CAPABILITY, Tuning, candidates,
};
use einfuse_plan::{Hardware, Plan, Step, Target, Tensor, Weight};

use crate::compile::Compiler;
use crate::cublaslt::Cublaslt;
use crate::cudnn::Cudnn;
use crate::driver::{Allocation, Context, Device, Driver, Stream};
use crate::error::{Error, LibraryError, Result};
use crate::executable::Executable;
use crate::faults::FaultLog;
use crate::launch::LibraryCall;
use crate::lock;
use crate::nvrtc::Nvrtc;
use crate::pending::Pending;
use crate::queue::Queue;
use crate::step::first_accepted;
use crate::store::Store;
use crate::tuning::Records;

#[derive(Clone, Debug)]
pub struct Options {
    /// Which GPU, in the driver's order.
    pub ordinal: usize,
    /// Where compiled kernels and tuning's choices are kept. The default is `EINFUSE_CACHE_DIR`, or the platform's
    /// cache folder.
    pub cache: Option<PathBuf>,
    /// How many graphs each plan keeps. With 0, every step is launched by itself.
    pub most_graphs: usize,
    /// How many kernels that no plan uses may stay loaded. Past that, they all go.
    pub most_idle_kernels: usize,
    /// Chooses tiles and splits as if the GPU had this many multiprocessors. With 1, small problems run on the
    /// kernels that large ones would, which is how tests reach them.
    pub multiprocessors: Option<u32>,
    /// Whether a kernel may start before the one ahead of it has ended, where the GPU allows that.
    pub overlap: bool,
    /// Whether cuDNN is used at all. Convolutions are then offered to it.
    pub cudnn: bool,
    /// Whether attention and its gradients are offered to it too.
    pub cudnn_attention: bool,
    /// Whether plain products are offered to cuBLASLt.
    pub cublaslt: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            ordinal: 0,
            cache: crate::cache::default_folder(),
            most_graphs: 32,
            most_idle_kernels: 1024,
            multiprocessors: None,
            overlap: true,
            cublaslt: true,
            cudnn: true,
            cudnn_attention: false,
        }
    }
}

impl Options {
    /// The libraries that these options let selection use.
    pub fn libraries(&self) -> Libraries {
        let unless_off = |is_on, name: &str| match is_on {
            true => Availability::Available,
            false => Availability::Unavailable(format!("{name} is turned off")),
        };
        Libraries {
            cublaslt: unless_off(self.cublaslt, "cuBLASLt"),
            cudnn: unless_off(self.cudnn, "cuDNN"),
            cudnn_attention: self.cudnn_attention,
        }
    }
}

/// What an engine has done so far, and what it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// How many kernels NVRTC compiled.
    pub kernels_compiled: usize,
    pub kernels_read_from_cache: usize,
    pub weights_uploaded: usize,
    pub graphs_captured: usize,
    pub graphs_replayed: usize,
    pub weight_bytes: usize,
}

/// A GPU to run plans on. Clones share everything. Runs take turns, since they share the arena.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    /// This field comes first because fields drop in order, and dropping it waits for the work that uses the rest.
    pub pending: Pending,
    pub context: Arc<Context>,
    device: Device,
    pub hardware: Hardware,
    /// As the options allow. Whether one is installed is found out only when a step wants it, since they are large.
    pub libraries: Libraries,
    cudnn: OnceLock<Result<Arc<Cudnn>>>,
    pub cublaslt: Arc<Cublaslt>,
    pub records: Records,
    /// Locked apart from the queue, so that loading one plan does not stall runs of another.
    pub store: Mutex<Store>,
    queue: Mutex<Queue>,
    /// The queue's.
    stream: Arc<Stream>,
    /// For copies that need not wait for all that is in the queue.
    pub copies: Stream,
    pub faults: FaultLog,
    pub most_graphs: usize,
    pub graphs_built: AtomicUsize,
    pub graphs_replayed: AtomicUsize,
}

impl Engine {
    /// Opens a GPU. `evaluate` gives a weight's contents, which for a derived one means running a plan on the CPU.
    pub fn new<E: ToString>(
        options: Options,
        evaluate: impl Fn(&Weight) -> Result<Tensor, E> + Send + 'static,
    ) -> Result<Self> {
        let driver = Driver::get()?;
        let device = driver.device(options.ordinal)?;
        if device.capability < OLDEST_CAPABILITY {
            return Err(Error::OldDevice { name: device.name, capability: device.capability });
        }
        let nvrtc = Nvrtc::get(Some(driver))?;
        let context = Context::retain(driver, options.ordinal)?;
        let _current = context.enter()?;
        let mut hardware = Hardware::typical(Target::Cuda(device.capability));
        hardware.processors = options.multiprocessors.unwrap_or(device.multiprocessors).max(1).into();
        hardware.shared_bytes = device.shared_bytes;
        let compiler = Compiler::new(nvrtc, device.capability, options.cache.clone());
        let evaluate =
            move |weight: &Weight| evaluate(weight).map_err(|error| Error::Weight(error.to_string()));
        let stream = Arc::new(Stream::new(&context)?);
        Ok(Self(Arc::new(Shared {
            records: Records::new(
                options.cache.as_deref(),
                &device,
                &hardware,
                [driver.version, nvrtc.version],
            ),
            hardware,
            device,
            libraries: options.libraries(),
            cudnn: OnceLock::new(),
            cublaslt: Cublaslt::new(&context),
            store: Mutex::new(Store::new(&context, compiler, Box::new(evaluate), &options)?),
            queue: Mutex::new(Queue::new(&context, stream.clone())),
            stream,
            copies: Stream::new(&context)?,
            pending: Pending::new(&context),
            faults: FaultLog::default(),
            most_graphs: options.most_graphs,
            graphs_built: 0.into(),
            graphs_replayed: 0.into(),
            context: context.clone(),
        })))
    }

    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// What to compile plans for.
    pub fn target(&self) -> Target {
        self.0.hardware.target
    }

    /// The GPU, as selection sees it.
    pub fn hardware(&self) -> &Hardware {
        &self.0.hardware
    }

    /// Compiles every kernel that the plan may need at any size, and uploads the weights that are not there yet.
    pub fn load(&self, plan: Arc<Plan>) -> Result<Executable> {
        let _current = self.0.context.enter()?;
        let tuning = self.0.records.tuning(&self.0, &plan);
        self.load_with(plan, &tuning)
    }

    /// Loads a plan with these choices, in place of those that tuning has recorded.
    pub fn load_with(&self, plan: Arc<Plan>, tuning: &Tuning) -> Result<Executable> {
        let _current = self.0.context.enter()?;
        let steps = self.0.candidates(&plan, tuning)?;
        Executable::new(self, plan, steps)
    }

    pub fn counters(&self) -> Counters {
        let store = lock(&self.0.store);
        Counters {
            kernels_compiled: store.compiler.compiled.load(Relaxed),
            kernels_read_from_cache: store.compiler.read_from_cache.load(Relaxed),
            weights_uploaded: store.weights_uploaded,
            graphs_captured: self.0.graphs_built.load(Relaxed),
            graphs_replayed: self.0.graphs_replayed.load(Relaxed),
            weight_bytes: store.weight_bytes(),
        }
    }

    pub(crate) fn queue(&self) -> MutexGuard<'_, Queue> {
        lock(&self.0.queue)
    }
}

/// The context must be current for all of these.
impl Shared {
    /// Memory for work on the queue's stream. If there is no room, this first waits for the pending work, which may hold
    /// memory that nothing else does.
    pub fn allocate(&self, bytes: usize) -> Result<Arc<Allocation>> {
        let allocate = || Allocation::in_order(&self.stream, bytes).map(Arc::new);
        match allocate() {
            Err(Error::OutOfMemory { .. }) if !self.pending.is_empty() => {
                self.pending.wait().and(self.pending.release_lent()).and_then(|()| allocate())
            }
            result => result,
        }
    }

    /// Lets go of finished work, and reports a bad index that any work has met so far. It waits only if there is one.
    pub fn check(&self) -> Result<()> {
        self.pending.release_finished()?;
        if self.faults.is_raised() { self.check_in_turn(&lock(&self.queue)) } else { Ok(()) }
    }

    /// As [`check`](Self::check). A run that waits holds the queue until it has made this call, so its fault is its own.
    pub fn check_in_turn(&self, _queue: &Queue) -> Result<()> {
        self.pending.release_finished()?;
        if self.faults.is_raised() { self.pending.wait().and_then(|()| self.faults.take()) } else { Ok(()) }
    }

    pub fn cudnn(&self) -> Result<Arc<Cudnn>> {
        self.cudnn.get_or_init(|| Cudnn::start(&self.context, self.device.capability)).clone()
    }

    pub fn candidates(&self, plan: &Plan, tuning: &Tuning) -> Result<Vec<Candidates>> {
        let mut libraries = self.libraries.clone();
        // Selection is told if cuDNN cannot start, so that nothing is compiled or packed for it.
        let is_offered = |step: &Step| {
            cudnn_engines(step) > 0 && (libraries.cudnn_attention || step.kernel.attention().is_none())
        };
        if libraries.cudnn == Availability::Available
            && plan.steps.iter().any(is_offered)
            && let Err(error) = self.cudnn()
        {
            libraries.cudnn = Availability::Unavailable(error.to_string());
        }
        Ok(candidates(plan, &self.hardware, &libraries, tuning)?)
    }

    /// Asks the libraries about a step's alternatives, in order.
    pub fn first_accepted(&self, alternatives: Vec<Alternative>) -> (Alternative, Option<LibraryCall>) {
        first_accepted(alternatives, |call| match call {
            Call::Kernel { .. } => None,
            Call::Cublaslt(call) => {
                Some(self.cublaslt.accept(call).map(|(call, words)| (LibraryCall::Cublaslt(call), words)))
            }
            Call::Cudnn(call) => {
                let accepted = self
                    .cudnn()
                    .map_err(|error| LibraryError::Start(error.into()))
                    .and_then(|cudnn| cudnn.accept(call));
                Some(accepted.map(|(call, words)| (LibraryCall::Cudnn(call), words)))
            }
        })
    }
}
