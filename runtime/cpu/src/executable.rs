//! A loaded plan, bound to each set of sizes as it comes.

use std::num::NonZero;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use einfuse_cpu_kernels::{BoundStep, Error, LoadedStep, Method, Run, Schedule};
use einfuse_plan::{Arena, Place, Plan, Port, Sizes};
use einfuse_runtime::{Profile, host_memory, is_interrupted, lock};
use lru::LruCache;
use rustc_hash::FxBuildHasher;

use crate::Engine;
use crate::memory::Block;

/// How many sets of sizes stay bound.
const BINDINGS_KEPT: NonZero<usize> = NonZero::new(16).unwrap();

pub struct Executable {
    engine: Engine,
    plan: Arc<Plan>,
    steps: Vec<LoadedStep>,
    /// By buffer: the weights that are read unpacked.
    constants: Vec<Option<Arc<Bytes>>>,
    weight_bytes: usize,
    bindings: Mutex<LruCache<Sizes, Arc<Binding>, FxBuildHasher>>,
}

/// A plan at given sizes.
struct Binding {
    arena: Arc<Arena>,
    steps: Vec<Arc<BoundStep>>,
    /// The most bytes that a step needs for all threads together, and for each.
    common: usize,
    scratch: usize,
}

/// The memory of one run: the arena, and then what its steps need.
#[derive(Default)]
pub(crate) struct Workspace {
    block: Option<Block>,
    bases: Vec<*mut u8>,
}

// SAFETY: the addresses are written anew by each run.
unsafe impl Send for Workspace {}

impl Workspace {
    fn reserve(&mut self, binding: &Binding, threads: usize) -> Result<&Block, Error> {
        // A growing cache would outgrow an exact fit each run. Scratch needs no slack, since tiles bound it.
        let (bytes, slack) = (binding.bytes(threads), binding.arena.bytes / 4 + binding.common / 4);
        let block = match self.block.take().filter(|block| block.len() >= bytes) {
            Some(block) => block,
            None => Block::new(bytes.saturating_add(slack)).or_else(|_| Block::new(bytes))?,
        };
        Ok(self.block.insert(block))
    }
}

impl Binding {
    fn bytes(&self, threads: usize) -> usize {
        self.arena.bytes.saturating_add(self.common).saturating_add(self.scratch.saturating_mul(threads))
    }
}

impl Executable {
    pub(crate) fn new(
        engine: Engine,
        plan: Arc<Plan>,
        steps: Vec<LoadedStep>,
        constants: Vec<Option<Arc<Bytes>>>,
        weight_bytes: usize,
    ) -> Self {
        let bindings = Mutex::new(LruCache::with_hasher(BINDINGS_KEPT, FxBuildHasher));
        Self { engine, plan, steps, constants, weight_bytes, bindings }
    }

    /// What runs at these sizes, now that the weights are known.
    pub fn schedule(&self, sizes: &Sizes) -> Schedule {
        Schedule::new(&self.plan, self.steps.iter().map(|step| step.choice), &self.engine.processor(), sizes)
    }

    /// Binds these sizes and reserves their memory, ahead of the first run.
    pub fn prepare(&self, sizes: &Sizes) -> Result<(), Error> {
        let binding = self.binding(sizes)?;
        self.engine.with_workspace(|workspace| workspace.reserve(&binding, self.engine.threads()).map(drop))
    }

    /// Runs the plan on tensors in the order of its ports, which may lie at any address.
    pub fn run(&self, sizes: &Sizes, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<(), Error> {
        self.execute(sizes, inputs, outputs, None)
    }

    /// As [`run`](Self::run), timing each step.
    pub fn profile(
        &self,
        sizes: &Sizes,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<Profile, Error> {
        let mut steps = Vec::with_capacity(self.steps.len());
        self.execute(sizes, inputs, outputs, Some(&mut steps))?;
        // A pair of steps that ran as one divide its time by their operations.
        for first in (0..steps.len()).filter(|&first| self.steps[first].choice.method == Method::Deferred) {
            let [own, other] =
                [first, first + 1].map(|position| self.plan.steps[position].flops(sizes).max(1) as f64);
            let both = steps[first] + steps[first + 1];
            steps[first] = both.mul_f64(own / (own + other));
            steps[first + 1] = both.saturating_sub(steps[first]);
        }
        // Steps read and write the caller's memory, so nothing is copied.
        Ok(Profile::new(steps, Duration::ZERO, Duration::ZERO))
    }

    fn execute(
        &self,
        sizes: &Sizes,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        mut times: Option<&mut Vec<Duration>>,
    ) -> Result<(), Error> {
        let (plan, binding) = (&*self.plan, self.binding(sizes)?);
        self.check_ports("inputs", &plan.inputs, sizes, inputs.iter().map(|input| input.len()))?;
        self.check_ports("outputs", &plan.outputs, sizes, outputs.iter().map(|output| output.len()))?;
        self.engine.with_workspace(|workspace| {
            let block = workspace.reserve(&binding, self.engine.threads())?;
            let (arena, common) = (block.start(), block.scratch(binding.arena.bytes));
            let scratch = (block.scratch(binding.arena.bytes + binding.common), binding.scratch);
            workspace.bases.clear();
            workspace.bases.extend(plan.buffers.iter().enumerate().map(|(id, buffer)| {
                match buffer.place {
                    Place::Input(port) => inputs[port].as_ptr().cast_mut(),
                    Place::Output(port) => outputs[port].as_mut_ptr(),
                    Place::Arena => arena.wrapping_add(binding.arena.ranges[id].start),
                    Place::Weight(_) => self.constants[id]
                        .as_ref()
                        .map_or(std::ptr::null_mut(), |bytes| bytes.as_ptr().cast_mut()),
                }
            }));
            let run = Run {
                buffers: &plan.buffers,
                bases: &workspace.bases,
                common,
                scratch,
                threads: &*self.engine.pool,
            };
            for (position, step) in binding.steps.iter().enumerate() {
                if is_interrupted() {
                    return Err(Error::Interrupted);
                }
                let start = times.is_some().then(Instant::now);
                // SAFETY: the ports' lengths were checked, and the workspace holds the rest at these sizes.
                unsafe { step.run(&run) }.map_err(|error| error.in_step(plan, position))?;
                if let (Some(times), Some(start)) = (&mut times, start) {
                    times.push(start.elapsed());
                }
            }
            Ok(())
        })
    }

    fn check_ports(
        &self,
        kind: &'static str,
        ports: &[Port],
        sizes: &Sizes,
        lengths: impl ExactSizeIterator<Item = usize>,
    ) -> Result<(), Error> {
        if lengths.len() != ports.len() {
            return Err(Error::PortCount { ports: kind, expected: ports.len(), given: lengths.len() });
        }
        ports.iter().zip(lengths).try_for_each(|(port, given)| {
            match self.plan.buffers[port.buffer].bytes(sizes) {
                expected if expected == given => Ok(()),
                expected => Err(Error::PortLength { name: port.name, expected, given }),
            }
        })
    }

    fn binding(&self, sizes: &Sizes) -> Result<Arc<Binding>, Error> {
        let mut bindings = lock(&self.bindings);
        if let Some(binding) = bindings.get(sizes) {
            return Ok(Arc::clone(binding));
        }
        let binding = Arc::new(self.bind(sizes, bindings.peek_mru().map(|(_, latest)| latest))?);
        bindings.put(sizes.clone(), Arc::clone(&binding));
        Ok(binding)
    }

    fn bind(&self, sizes: &Sizes, latest: Option<&Arc<Binding>>) -> Result<Binding, Error> {
        let plan = &*self.plan;
        if !plan.admits(sizes) {
            return Err(Error::Sizes);
        }
        let arena = latest.map(|latest| latest.arena.clone()).filter(|arena| arena.serves(plan, sizes));
        let arena = arena.unwrap_or_else(|| Arc::new(Arena::new(plan, sizes)));
        let outputs = plan.outputs.iter().map(|port| plan.buffers[port.buffer].bytes(sizes));
        let bytes = outputs.chain([self.weight_bytes]).fold(arena.bytes, usize::saturating_add);
        if bytes > host_memory() {
            return Err(Error::OutOfMemory { bytes });
        }
        let (processor, mut steps) = (self.engine.processor(), Vec::with_capacity(self.steps.len()));
        for (position, step) in self.steps.iter().enumerate() {
            steps.push(
                match latest.map(|binding| &binding.steps[position]).filter(|bound| bound.serves(sizes)) {
                    Some(bound) => Arc::clone(bound),
                    None => Arc::new(step.bind(plan, &processor, sizes)?),
                },
            );
        }
        let common = steps.iter().map(|step| step.common_bytes).max().unwrap_or(0);
        let scratch = steps.iter().map(|step| step.scratch_bytes).max().unwrap_or(0);
        Ok(Binding { arena, steps, common, scratch })
    }
}
