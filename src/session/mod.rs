//! Sessions: a model on a device.

mod backend;
mod buffer;
#[allow(missing_docs)]
pub mod foreign;
mod program;
mod state;
mod training;
mod tuning;

use std::borrow::Borrow;
use std::collections::HashMap;
use std::fmt;
use std::num::NonZero;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use einfuse_compiler::Journal;
use einfuse_plan::{LaunchSummary, Sizes, Symbol};
use lru::LruCache;

pub(crate) use self::backend::LoadedPlan;
use self::backend::{Engine, Residence};
use self::program::{Mode, Stages, Trace};
pub use self::state::State;
pub use self::training::Tape;
use crate::feed::Given;
use crate::model::Passes;
use crate::plan::{Compiled, Part};
use crate::{
    Counters, Device, Error, Model, Plan, Profile, Result, SEED_INPUT, SessionOptions, Shapes, Target,
    Tensor, Tensors, lock, shapes,
};

const MOST_THREADS: usize = 4096;

/// A model on a device, ready to run at whatever shapes come.
///
/// It holds one copy of the weights and one arena. It makes a plan at the first run, and that plan serves later
/// shapes without compiling anything, unless they break an assumption that it had to make. Threads can share a
/// session; their runs take turns on the device.
///
/// ```
/// use einfuse::{Model, Session, Tensor};
///
/// let model = Model::from_ein("dim n\ninput X: f32[n]\nindex i < n\noutput total = sum(i) X[i]")?;
/// let session = Session::new(&model)?;
/// for length in [3, 1000] {
///     let outputs = session.run([("X", Tensor::new([length], vec![0.5_f32; length])?)])?;
///     assert_eq!(outputs["total"].values::<f32>()?[0], length as f32 / 2.0);
/// }
/// assert_eq!(session.counters().plans_made, 1);
/// # Ok::<(), einfuse::Error>(())
/// ```
pub struct Session {
    model: Model,
    options: SessionOptions,
    engine: Arc<Engine>,
    fallback_reason: Option<Error>,
    /// The loaded plans, keyed by serial number.
    plans: Mutex<LruCache<usize, Arc<Loaded>>>,
    /// Whether the model has been found to need a program, and the plans of that.
    is_program: AtomicBool,
    stages: Stages,
    /// Held while a plan is made, so that it is made once, and so that runs of other plans go on.
    planning: Mutex<()>,
    /// The model's values of trained weights, put on the device when a run is not given newer ones.
    parameters: Mutex<Tensors>,
    seeds: Mutex<fastrand::Rng>,
    plans_made: AtomicUsize,
    runs: AtomicUsize,
}

struct Loaded {
    compiled: Arc<Compiled>,
    /// The whole model, unless there is a backward plan.
    forward: LoadedPlan,
    backward: Option<LoadedPlan>,
    journal: Option<Journal<LoadedPlan>>,
    /// Backward plans that do without some outputs' gradients, by the names of those.
    pruned: Mutex<HashMap<Vec<Symbol>, Arc<LoadedPlan>>>,
}

impl Loaded {
    fn plan(&self, pass: &LoadedPlan, sizes: Sizes) -> Result<Plan> {
        Part::loaded(self.compiled.clone(), pass, sizes).map(Plan::new)
    }
}

/// A run that is ready to start.
struct Run {
    loaded: Arc<Loaded>,
    sizes: Sizes,
    /// The inputs are in the order that the plan lists them.
    inputs: Vec<Tensor>,
}

enum Start {
    Plan(Run),
    Program(Given),
}

/// Which plans a run used. Listing their launches is left until someone asks.
pub struct RunRecord(Used);

enum Used {
    Plan(Arc<Loaded>, Sizes),
    Program(Trace),
}

impl RunRecord {
    fn of_plan(loaded: Arc<Loaded>, sizes: Sizes) -> Self {
        Self(Used::Plan(loaded, sizes))
    }

    fn of_program(trace: Trace) -> Self {
        Self(Used::Program(trace))
    }

    /// What [`Session::plan`] gives for the run's inputs.
    pub fn plan(&self) -> Result<Plan> {
        match &self.0 {
            Used::Plan(loaded, sizes) => loaded.plan(&loaded.forward, sizes.clone()),
            Used::Program(trace) => trace.plan(),
        }
    }
}

/// What runs a step on a GPU, which can depend on the sizes and on the libraries that are present.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelChoice {
    /// A position in [`Plan::steps`].
    pub step: usize,
    /// The kernel or library, such as `flash_attention`.
    pub name: &'static str,
    /// Why it was chosen.
    pub reason: String,
}

impl KernelChoice {
    pub(crate) fn all(plan: &Plan) -> Vec<Self> {
        let listing = plan.listing();
        let choices =
            listing.iter().flat_map(|listing| &listing.launches).enumerate().map(|(step, launches)| {
                match LaunchSummary::main(launches) {
                    Some(launch) => Self { step, name: launch.name, reason: launch.reason.clone() },
                    None => Self { step, name: "none", reason: "the next step does its work".into() },
                }
            });
        choices.collect()
    }
}

impl Session {
    /// A session on the first GPU if it can be used, and otherwise on the CPU.
    pub fn new(model: &Model) -> Result<Self> {
        Self::with_options(model, &SessionOptions::new())
    }

    /// Opens the device. Nothing is compiled until shapes are known.
    pub fn with_options(model: &Model, options: &SessionOptions) -> Result<Self> {
        options.dims.iter().try_for_each(|(name, _)| shapes::dimension(model.signature(), name).map(drop))?;
        if options.threads > MOST_THREADS {
            return Err(Error::InvalidOption(format!("a session can have at most {MOST_THREADS} threads")));
        }
        let (engine, fallback_reason) = match options.device {
            Device::Cpu => (Engine::cpu(options.threads), None),
            Device::Cuda(ordinal) => (Engine::cuda(ordinal, options)?, None),
            Device::Auto => match Engine::cuda(0, options) {
                Ok(engine) => (engine, None),
                Err(reason) => (Engine::cpu(options.threads), Some(reason)),
            },
        };
        Ok(Self {
            model: model.clone(),
            options: options.clone(),
            engine,
            fallback_reason,
            plans: LruCache::sparse(NonZero::new(options.max_plans).unwrap_or(NonZero::<usize>::MIN)).into(),
            is_program: false.into(),
            stages: Stages::default(),
            planning: Mutex::default(),
            parameters: Mutex::default(),
            seeds: fastrand::Rng::with_seed(options.seed).into(),
            plans_made: 0.into(),
            runs: 0.into(),
        })
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Where it runs; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.engine.device()
    }

    /// The device in words, such as `NVIDIA H100, sm_90`.
    pub fn device_name(&self) -> String {
        self.engine.backend.name()
    }

    /// Why [`Device::Auto`] chose the CPU, if it did.
    pub fn fallback_reason(&self) -> Option<&Error> {
        self.fallback_reason.as_ref()
    }

    /// Runs the model on one tensor for each input, and returns its outputs in host memory.
    pub fn run(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    ) -> Result<Tensors> {
        Ok(self.run_to(Given::new(&self.model, inputs)?, Residence::Host)?.0)
    }

    /// As [`run`](Self::run), but the outputs stay on the device, where a later run can take them as inputs
    /// with no copy: a language model's key/value cache, say. On the CPU the two are the same.
    pub fn run_on_device(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    ) -> Result<Tensors> {
        Ok(self.run_to(Given::new(&self.model, inputs)?, Residence::Device)?.0)
    }

    /// As [`run_on_device`](Self::run_on_device), but on a GPU it returns as soon as the work is queued. Whatever uses
    /// an output is ordered behind that work, so only reading one waits.
    ///
    /// An index out of range is the error of the next run, read or [`wait`](Self::wait) once the GPU has met it. Until
    /// then, what depends on it is NaN.
    pub fn enqueue(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    ) -> Result<Tensors> {
        Ok(self.run_to(Given::new(&self.model, inputs)?, Residence::Queued)?.0)
    }

    /// Waits for all the runs that were [queued](Self::enqueue), and gives the error of any that failed.
    pub fn wait(&self) -> Result<()> {
        Ok(self.engine.backend.memory().map_or(Ok(()), |memory| memory.wait())?)
    }

    /// Runs the model a step at a time, and times each. A step in a loop has the total of its rounds.
    pub fn profile(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    ) -> Result<Profile> {
        let Run { loaded, sizes, inputs } =
            match self.start(Given::new(&self.model, inputs)?, Passes::Together)? {
                Start::Plan(run) => run,
                Start::Program(given) => {
                    return Ok(self
                        .counted(self.run_program(given, Mode::Profile, Residence::Host))?
                        .1
                        .profile());
                }
            };
        let plan = &loaded.forward;
        let profiled = plan.with_host_outputs(&sizes, &inputs, Device::Cpu, |from, to| {
            plan.executable.profile(&sizes, from, to)
        });
        Ok(self.counted(profiled)?.0)
    }

    /// A GPU's time for each of so many runs, with no transfers. The CPU gives none, nor does a program.
    #[cfg(feature = "cli")]
    pub(crate) fn device_times(&self, inputs: &Tensors, runs: usize) -> Result<Vec<std::time::Duration>> {
        let Start::Plan(Run { loaded, sizes, inputs }) =
            self.start(Given::new(&self.model, inputs)?, Passes::Together)?
        else {
            return Ok(Vec::new());
        };
        let plan = &loaded.forward;
        Ok(plan
            .with_host_outputs(&sizes, &inputs, Device::Cpu, |from, to| {
                plan.executable.device_times(&sizes, from, to, runs)
            })?
            .0)
    }

    /// The tensor on this session's device, so that the runs which take it need not copy it there. It does not
    /// wait for queued runs.
    pub fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.device() == self.device() { Ok(tensor.clone()) } else { self.engine.upload(tensor) }
    }

    /// The plan that runs at these shapes, with the launches that this device, its libraries and any tuning so far
    /// lead to. If there is no plan yet, it is made, and its kernels and weights loaded.
    ///
    /// A model whose lengths or control flow depend on data is run to find its stages: on the example inputs, and on random
    /// ones for the rest. The same goes for [`prepare`](Self::prepare).
    pub fn plan(&self, shapes: &Shapes) -> Result<Plan> {
        self.used_at(shapes)?.plan()
    }

    /// Does ahead of traffic what the first runs at these shapes would do: plans, compiles, makes room, and on a
    /// GPU builds a graph. With [`SessionOptions::tune`], it tunes first.
    pub fn prepare(&self, shapes: &Shapes) -> Result<()> {
        if self.options.tune {
            self.tune(shapes, &mut drop)?;
        }
        Ok(match self.used_at(shapes)?.0 {
            Used::Plan(loaded, sizes) => loaded.forward.executable.prepare(&sizes),
            Used::Program(trace) => {
                trace.plans().try_for_each(|(plan, sizes)| plan.executable.prepare(sizes))
            }
        }?)
    }

    /// The main launch of each step on a GPU; `none` where the next step does the work. It is empty on the CPU.
    /// [`Step::launches`](crate::Step::launches) lists every launch, on any device.
    pub fn kernel_choices(&self, shapes: &Shapes) -> Result<Vec<KernelChoice>> {
        let plan = self.plan(shapes)?;
        Ok(if self.device() == Device::Cpu { Vec::new() } else { KernelChoice::all(&plan) })
    }

    /// What it has done so far.
    pub fn counters(&self) -> Counters {
        let mut counters = self.engine.backend.counters();
        [counters.runs, counters.plans_made] =
            [&self.runs, &self.plans_made].map(|count| count.load(Ordering::Relaxed));
        counters.plans_kept = lock(&self.plans).len() + self.stages.count();
        counters
    }

    fn run_to(&self, given: Given, residence: Residence) -> Result<(Tensors, RunRecord)> {
        self.counted(match self.start(given, Passes::Together)? {
            Start::Plan(Run { loaded, sizes, inputs }) => {
                let outputs = loaded.forward.run(&sizes, &inputs, residence);
                outputs.map(|outputs| (outputs, RunRecord::of_plan(loaded, sizes)))
            }
            Start::Program(given) => {
                let result = self.run_program(given, Mode::Run, residence);
                result.map(|(outputs, trace)| (outputs, RunRecord::of_program(trace)))
            }
        })
    }

    fn start(&self, given: Given, passes: Passes) -> Result<Start> {
        let bound = shapes::bind(self.model.signature(), &self.options.dims, &given.shapes());
        if let Some(mut sizes) = self.model.unless_hints(bound)?
            && let Some(loaded) = self.loaded(&self.model, &mut sizes, &given.by_position(), passes)?
        {
            let inputs =
                given.complete(&loaded.forward.plan, &sizes, |name| self.supply(&loaded.compiled, name))?;
            return Ok(Start::Plan(Run { loaded, sizes, inputs }));
        }
        Ok(Start::Program(given))
    }

    /// What a run at these shapes uses.
    fn used_at(&self, shapes: &Shapes) -> Result<RunRecord> {
        if let Some((mut sizes, inputs)) =
            self.model.unless_hints(shapes.bind(&self.model, &self.options.dims))?
            && let Some(loaded) = self.loaded(&self.model, &mut sizes, &inputs, Passes::Together)?
        {
            return Ok(RunRecord::of_plan(loaded, sizes));
        }
        self.trace(shapes).map(RunRecord::of_program)
    }

    fn next_seed(&self) -> u64 {
        lock(&self.seeds).u64(..)
    }

    /// An input that the caller need not give.
    fn supply(&self, compiled: &Compiled, name: &str) -> Result<Option<Tensor>> {
        if name == SEED_INPUT {
            return Ok(Some(Tensor::scalar(self.next_seed())));
        }
        let mut parameters = lock(&self.parameters);
        if parameters.get(name).is_none() {
            let symbol = name.into();
            if let Some((_, value)) = compiled.inner.graph.parameters.iter().find(|weight| weight.0 == symbol)
            {
                parameters.insert(name, self.upload(&Tensor::host(value.clone()))?);
            }
        }
        Ok(parameters.get(name).cloned())
    }

    fn counted<T>(&self, result: Result<T>) -> Result<T> {
        self.runs.fetch_add(result.is_ok().into(), Ordering::Relaxed);
        result
    }

    /// A plan of the session's model, or of a form of it with outputs in place. The sizes gain the plan's own.
    /// It is `None` if the model runs as a program.
    fn loaded(
        &self,
        model: &Model,
        sizes: &mut Sizes,
        inputs: &[(usize, &Tensor)],
        passes: Passes,
    ) -> Result<Option<Arc<Loaded>>> {
        if let Some(loaded) = self.find(model, sizes, inputs, passes)? {
            return Ok(Some(loaded));
        }
        if self.is_program.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let _planning = lock(&self.planning);
        if let Some(loaded) = self.find(model, sizes, inputs, passes)? {
            return Ok(Some(loaded));
        }
        let options = self.options.compiling_for(Target::of(self.engine.backend.target()));
        let Some(compiled) = model.compile_for(sizes, inputs, &options, passes)?.map(Arc::new) else {
            self.is_program.store(true, Ordering::Relaxed);
            return Ok(None);
        };
        let forward = self.engine.load(compiled.inner.plan.clone())?;
        let backward = compiled.backward.as_ref().map(|it| self.engine.load(it.plan.clone())).transpose()?;
        let journal = self.engine.load_journal(&compiled)?;
        let loaded = Arc::new(Loaded { compiled, forward, backward, journal, pruned: Mutex::default() });
        let serial = self.plans_made.fetch_add(1, Ordering::Relaxed);

        // A plan is dropped only now, or the weights that it shares with the new one would be loaded again.
        let evicted = lock(&self.plans).push(serial, loaded.clone());
        drop(evicted);
        Ok(Some(loaded))
    }

    fn find(
        &self,
        model: &Model,
        sizes: &mut Sizes,
        inputs: &[(usize, &Tensor)],
        passes: Passes,
    ) -> Result<Option<Arc<Loaded>>> {
        let mut plans = lock(&self.plans);
        for (&serial, loaded) in plans.iter() {
            if loaded.backward.is_some() == (passes == Passes::Apart)
                && loaded.compiled.model.writes_like(model)
                && let Some(fitted) = loaded.compiled.fit(sizes, inputs)?
            {
                *sizes = fitted;
                return Ok(plans.get(&serial).cloned());
            }
        }
        Ok(None)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("device", &self.device())
            .field("model", &self.model)
            .finish_non_exhaustive()
    }
}
