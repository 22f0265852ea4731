//! A loaded plan, bound to each set of sizes as it comes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use einfuse_plan::{Arena, Place, Plan, Port, Sizes, Symbol};
use smallvec::SmallVec;

use crate::access::Space;
use crate::engine::lock;
use crate::memory::Block;
use crate::step::{Bound, Loaded, Needs, Run};
use crate::{Engine, Error, attention, is_interrupted};

/// How many sets of sizes stay bound.
const BINDINGS_KEPT: usize = 16;

pub struct Executable {
    engine: Engine,
    plan: Arc<Plan>,
    steps: Vec<Box<dyn Loaded>>,
    /// By buffer: the weights that are read unpacked.
    constants: Vec<Option<Arc<Bytes>>>,
    weight_bytes: usize,
    /// The most recently used comes first.
    bindings: Mutex<VecDeque<Arc<Binding>>>,
}

/// Where the time of one run went.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// For each step of the plan.
    pub steps: Vec<Duration>,
    /// Both zero: steps read and write the caller's memory.
    pub upload: Duration,
    pub download: Duration,
}

/// A plan at given sizes.
struct Binding {
    sizes: Sizes,
    arena: Arena,
    steps: Vec<Arc<BoundStep>>,
    /// The most bytes that a step needs for all threads together, and for each.
    common: usize,
    scratch: usize,
}

struct BoundStep {
    bound: Box<dyn Bound>,
    needs: Needs,
    /// The sizes that binding asked for. While a cache grows, most steps see no change and are not bound again.
    depends_on: SmallVec<[(Symbol, i64); 3]>,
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
        steps: Vec<Box<dyn Loaded>>,
        constants: Vec<Option<Arc<Bytes>>>,
        weight_bytes: usize,
    ) -> Self {
        Self { engine, plan, steps, constants, weight_bytes, bindings: Mutex::default() }
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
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
        attention::gradient::share_times(&self.plan, sizes, &mut steps);
        Ok(Profile { steps, ..Profile::default() })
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
                pool: self.engine.pool(),
            };
            for (position, step) in binding.steps.iter().enumerate() {
                if is_interrupted() {
                    return Err(Error::Interrupted);
                }
                let start = times.is_some().then(Instant::now);
                // SAFETY: the ports' lengths were checked, and the workspace holds the rest at these sizes.
                unsafe { step.bound.run(&run) }.map_err(|error| error.in_step(plan, position))?;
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
        let kept = bindings.iter().position(|binding| binding.sizes == *sizes);
        let binding = match kept.and_then(|position| bindings.remove(position)) {
            Some(binding) => binding,
            None => Arc::new(self.bind(sizes, bindings.front())?),
        };
        bindings.truncate(BINDINGS_KEPT - 1);
        bindings.push_front(Arc::clone(&binding));
        Ok(binding)
    }

    fn bind(&self, sizes: &Sizes, latest: Option<&Arc<Binding>>) -> Result<Binding, Error> {
        let plan = &*self.plan;
        if !plan.admits(sizes) {
            return Err(Error::Sizes);
        }
        let arena = Arena::new(plan, sizes);
        let outputs = plan.outputs.iter().map(|port| plan.buffers[port.buffer].bytes(sizes));
        let bytes = outputs.chain([self.weight_bytes]).fold(arena.bytes, usize::saturating_add);
        if bytes > crate::host_memory() {
            return Err(Error::OutOfMemory { bytes });
        }
        let is_current = |step: &&Arc<BoundStep>| {
            step.depends_on.iter().all(|&(name, size)| sizes.get(name) == Some(size))
        };
        let mut steps = Vec::with_capacity(self.steps.len());
        for position in 0..self.steps.len() {
            steps.push(match latest.map(|binding| &binding.steps[position]).filter(is_current) {
                Some(step) => Arc::clone(step),
                None => Arc::new(self.bind_step(position, sizes)?),
            });
        }
        let common = steps.iter().map(|step| step.needs.common.bytes).max().unwrap_or(0);
        let scratch = steps.iter().map(|step| step.needs.scratch.bytes).max().unwrap_or(0);
        Ok(Binding { sizes: sizes.clone(), arena, steps, common, scratch })
    }

    fn bind_step(&self, position: usize, sizes: &Sizes) -> Result<BoundStep, Error> {
        let (step, depends_on) = (&self.plan.steps[position], RefCell::new(SmallVec::new()));
        let size = |name: Symbol| {
            let entry = (name, sizes.get(name).unwrap_or(1));
            if !depends_on.borrow().contains(&entry) {
                depends_on.borrow_mut().push(entry);
            }
            entry.1
        };
        let extents: SmallVec<[usize; 12]> =
            step.extents.iter().map(|extent| extent.eval_with(size).max(0) as usize).collect();
        // Sizes too great to count could not be stored either.
        let points = extents.iter().try_fold(1isize, |points, &extent| points.checked_mul(extent as isize));
        if points.ok_or(Error::OutOfMemory { bytes: usize::MAX })? == 0 {
            return Err(Error::InvalidPlan(format!("a {} step has an empty axis", step.kind())));
        }
        let mut needs = Needs::default();
        let space = Space { buffers: &self.plan.buffers, size: &size, extents: &extents, roles: [&[]; 3] };
        let bound = self.steps[position].bind(space, self.engine.threads(), &mut needs)?;
        Ok(BoundStep { bound, needs, depends_on: depends_on.into_inner() })
    }
}
