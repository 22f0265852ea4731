//! One device, with the kernels, weights and arena that all plans on it share.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use einfuse_plan::{Plan, Step, Target, Tensor, Weight};
use indexmap::IndexMap;

use crate::call::Resources;
use crate::compile::Compiler;
use crate::cublaslt::Cublaslt;
use crate::cudnn::Cudnn;
use crate::driver::{Allocation, Context, Device, Driver, Function, Stream};
use crate::error::{Error, Result};
use crate::executable::Executable;
use crate::faults::Faults;
use crate::generate::{self, Configuration, Hardware};
use crate::generated::{Generated, Span, spans};
use crate::graphs::Queue;
use crate::nvrtc::Nvrtc;
use crate::tuning::Records;

#[derive(Clone, Debug)]
pub struct Options {
    /// Which GPU, in the driver's order.
    pub ordinal: usize,
    /// Where compiled kernels and tuning's choices are kept. The default is `EINFUSE_CACHE_DIR`, or the platform's
    /// cache folder.
    pub cache: Option<PathBuf>,
    /// How many captured graphs are kept, over all plans. With 0, every step is launched by itself.
    pub most_graphs: usize,
    /// How many kernels that no plan uses may stay loaded. Past that, they all go.
    pub most_idle_kernels: usize,
    /// Chooses tiles and splits as if the GPU had this many multiprocessors. With 1, small problems run on the
    /// kernels that large ones would, which is how tests reach them.
    pub multiprocessors: Option<u32>,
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
            cublaslt: true,
            cudnn: true,
            cudnn_attention: false,
        }
    }
}

/// What an engine has done so far, and what it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// By NVRTC.
    pub kernels_compiled: usize,
    pub kernels_read_from_cache: usize,
    pub weights_uploaded: usize,
    pub graphs_captured: usize,
    pub graphs_replayed: usize,
    pub graphs_kept: usize,
    pub weight_bytes: usize,
    pub arena_bytes: usize,
}

/// A GPU to run plans on. Clones share everything. Runs take turns, since they share the arena.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub context: Arc<Context>,
    device: Device,
    pub hardware: Hardware,
    compiler: Compiler,
    evaluate: Box<Evaluate>,
    /// Started by the first step that is offered to it. The error says why there is none.
    cudnn: OnceLock<Result<Arc<Cudnn>, String>>,
    pub offers_attention: bool,
    pub cublaslt: Option<Arc<Cublaslt>>,
    pub records: Records,
    /// Locked apart from the queue, so that loading one plan does not stall runs of another.
    store: Mutex<Store>,
    queue: Mutex<Queue>,
    plans_loaded: AtomicUsize,
    weights_uploaded: AtomicUsize,
}

type Evaluate = dyn Fn(&Weight) -> Result<Tensor> + Send + Sync;

struct Store {
    stream: Stream,
    /// By source text.
    functions: HashMap<String, Arc<Function>>,
    most_idle_kernels: usize,
    /// A weight stays on the device while a plan uses it.
    weights: HashMap<Weight, Weak<Allocation>>,
}

impl Store {
    fn unload_idle_kernels(&mut self) {
        let is_idle = |function: &Arc<Function>| Arc::strong_count(function) == 1;
        if self.functions.values().filter(|function| is_idle(function)).count() > self.most_idle_kernels {
            self.functions.retain(|_, function| !is_idle(function));
        }
    }
}

/// No lock guards a state that a panic could leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Engine {
    /// Opens a GPU. `evaluate` gives a weight's contents, which for a derived one means running a plan on the CPU.
    pub fn new<E: ToString>(
        options: Options,
        evaluate: impl Fn(&Weight) -> Result<Tensor, E> + Send + Sync + 'static,
    ) -> Result<Self> {
        let driver = Driver::get()?;
        let device = driver.device(options.ordinal)?;
        if device.capability < Hardware::OLDEST {
            return Err(Error::OldDevice { name: device.name, capability: device.capability });
        }
        let nvrtc = Nvrtc::get(Some(driver))?;
        let context = Context::retain(driver, options.ordinal)?;
        let _current = context.enter()?;
        let multiprocessors = options.multiprocessors.unwrap_or(device.multiprocessors).max(1).into();
        let store = Store {
            stream: Stream::new(&context)?,
            functions: HashMap::new(),
            most_idle_kernels: options.most_idle_kernels,
            weights: HashMap::new(),
        };
        let typical = Hardware::typical(device.capability);
        let hardware = Hardware { multiprocessors, shared_bytes: device.shared_bytes, ..typical };
        let versions = [driver.version, nvrtc.version];
        Ok(Self(Arc::new(Shared {
            records: Records::new(options.cache.as_deref(), &device, &hardware, versions),
            compiler: Compiler::new(nvrtc, device.capability, options.cache),
            evaluate: Box::new(move |weight| {
                evaluate(weight).map_err(|error| Error::Weight(error.to_string()))
            }),
            hardware,
            device,
            cublaslt: options.cublaslt.then(|| Cublaslt::new(&context)),
            offers_attention: options.cudnn_attention,
            cudnn: if options.cudnn {
                OnceLock::new()
            } else {
                Err("cuDNN is turned off".to_string()).into()
            },
            store: Mutex::new(store),
            queue: Mutex::new(Queue::new(&context, options.most_graphs)?),
            plans_loaded: 0.into(),
            weights_uploaded: 0.into(),
            context: context.clone(),
        })))
    }

    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// What to compile plans for.
    pub fn target(&self) -> Target {
        Target::Cuda(self.0.device.capability)
    }

    /// Compiles every kernel that the plan may need at any size, and uploads the weights that are not there yet.
    pub fn load(&self, plan: Arc<Plan>) -> Result<Executable> {
        self.load_configured(plan, &[])
    }

    /// Every way that our own kernels can run one of a plan's steps, for a tuner to time.
    pub fn configurations(&self, plan: &Plan, step: &Step) -> Vec<Configuration> {
        generate::configurations(plan, step, &self.0.hardware)
    }

    /// Loads a plan with a choice for each of its first steps, which then holds at every size. A step runs as
    /// usual if it has no choice, or one that is not among its [`configurations`](Self::configurations).
    pub fn load_configured(&self, plan: Arc<Plan>, choices: &[Option<Configuration>]) -> Result<Executable> {
        let shared = &*self.0;
        let _current = shared.context.enter()?;
        let chosen = |position: usize| {
            let choice = choices.get(position).copied().flatten()?;
            generate::configured(&plan, &plan.steps[position], &shared.hardware, choice)
        };
        let generate = |span: Span| {
            let chosen: Vec<_> = span.clone().map(chosen).collect();
            if chosen.iter().all(Option::is_none) {
                return shared.generate(&plan, span);
            }
            let usual = |step| generate::kernels(&plan, step, &shared.hardware);
            let steps = chosen.into_iter().zip(&plan.steps[span]);
            steps.map(|(chosen, step)| Generated::Own(chosen.unwrap_or_else(|| usual(step)))).collect()
        };
        let generated = spans(&plan).flat_map(generate).collect();
        self.load_generated(plan, generated)
    }

    /// The context must be current.
    pub(crate) fn load_generated(&self, plan: Arc<Plan>, generated: Vec<Generated>) -> Result<Executable> {
        let shared = &*self.0;
        let mut store = lock(&shared.store);
        store.weights.retain(|_, memory| memory.strong_count() > 0);
        shared.load_functions(&mut store, &Vec::from_iter(&generated))?;
        let faults = Faults::new(&shared.context, &store.stream, plan.steps.len())?;
        let mut loader = Loader { shared, store: &mut store, faults };
        let steps = generated.into_iter().enumerate();
        let steps = steps.map(|(position, step)| step.load(position, &mut loader));
        let steps = steps.collect::<Result<_>>()?;
        loader.store.unload_idle_kernels();
        let id = shared.plans_loaded.fetch_add(1, Ordering::Relaxed);
        Ok(Executable::new(self.clone(), id, plan, steps, loader.faults))
    }

    pub fn counters(&self) -> Counters {
        let shared = &*self.0;
        let weight_bytes =
            lock(&shared.store).weights.values().filter_map(Weak::upgrade).map(|w| w.bytes).sum();
        let queue = self.queue();
        Counters {
            kernels_compiled: shared.compiler.compiled.load(Ordering::Relaxed),
            kernels_read_from_cache: shared.compiler.read_from_cache.load(Ordering::Relaxed),
            weights_uploaded: shared.weights_uploaded.load(Ordering::Relaxed),
            graphs_captured: queue.captures,
            graphs_replayed: queue.replays,
            graphs_kept: queue.graphs_kept(),
            weight_bytes,
            arena_bytes: queue.arena_bytes(),
        }
    }

    pub(crate) fn queue(&self) -> MutexGuard<'_, Queue> {
        lock(&self.0.queue)
    }
}

impl Shared {
    /// The context must be current. The error says why there is none.
    pub fn cudnn(&self) -> Result<Arc<Cudnn>, String> {
        self.cudnn.get_or_init(|| Cudnn::start(&self.context, self.device.capability)).clone()
    }

    /// Gets kernels ready before their steps are loaded. The context must be current.
    pub fn compile(&self, steps: &[&Generated]) -> Result<()> {
        self.load_functions(&mut lock(&self.store), steps)
    }

    fn load_functions(&self, store: &mut Store, steps: &[&Generated]) -> Result<()> {
        let sources = steps.iter().flat_map(|step| step.kernels()).flat_map(|kernels| &kernels.sources);
        let new = sources.filter(|source| !store.functions.contains_key(&source.text));
        let distinct: IndexMap<_, _> = new.map(|source| (&source.text, source)).collect();
        let sources: Vec<_> = distinct.into_values().collect();
        for (source, image) in sources.iter().zip(self.compiler.compile_all(&sources)?) {
            let function = Function::load(&self.context, &image, source.name, source.shared_bytes)?;
            store.functions.insert(source.text.clone(), Arc::new(function));
        }
        Ok(())
    }
}

struct Loader<'a> {
    shared: &'a Shared,
    store: &'a mut Store,
    faults: Faults,
}

impl Resources for Loader<'_> {
    fn function(&self, source: &str) -> Arc<Function> {
        self.store.functions[source].clone()
    }

    fn weight(&mut self, weight: &Weight) -> Result<Arc<Allocation>> {
        if let Some(memory) = self.store.weights.get(weight).and_then(Weak::upgrade) {
            return Ok(memory);
        }
        let tensor = (self.shared.evaluate)(weight)?;
        let memory = Arc::new(Allocation::new(&self.shared.context, tensor.bytes().len())?);
        self.store.stream.write(&memory, tensor.bytes())?;
        self.store.weights.insert(weight.clone(), Arc::downgrade(&memory));
        self.shared.weights_uploaded.fetch_add(1, Ordering::Relaxed);
        Ok(memory)
    }

    fn fault(&mut self, step: usize) -> (Arc<Allocation>, usize) {
        self.faults.record(step)
    }
}
