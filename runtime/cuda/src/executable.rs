//! A loaded plan, and running it.

use std::num::NonZero;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use einfuse_cuda_kernels::{Candidates, Memory, Schedule};
use einfuse_plan::{Plan, Sizes};
use einfuse_runtime::{Input, Output, Profile};
use lru::LruCache;

use crate::binding::{Binding, Residence};
use crate::driver::{Event, Stream};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::faults::Faults;
use crate::graphs::{Key, Queue};
use crate::lock;
use crate::step::{Addresses, BoundStep};
use crate::store::Resources;

/// How many sets of sizes keep their binding.
const KEPT_BINDINGS: NonZero<usize> = NonZero::new(64).unwrap();

/// A plan with its kernels and weights on the device. New sizes compile and upload nothing.
pub struct Executable {
    engine: Engine,
    id: usize,
    plan: Arc<Plan>,
    steps: Vec<Candidates>,
    faults: Faults,
    resources: Mutex<Resources>,
    bindings: Mutex<LruCache<Sizes, Arc<Binding>>>,
}

impl Executable {
    /// The context must be current.
    pub(crate) fn new(engine: &Engine, plan: Arc<Plan>, steps: Vec<Candidates>) -> Result<Self> {
        let (shared, mut resources) = (&*engine.0, Resources::default());
        let (mut kernels, mut weights) = (Vec::new(), Vec::new());
        for step in &steps {
            if step.asks_cudnn_once() {
                // The other alternatives would cost kernels that never run, and more layouts of the filter.
                let (accepted, _) = shared.first_accepted(step.alternatives(&Sizes::default())?);
                kernels.extend(accepted.kernels().cloned());
                weights.extend(accepted.weights().cloned());
            } else {
                kernels.extend(step.kernels().cloned());
                weights.extend(step.memory().filter_map(Memory::weight).cloned());
            }
        }
        let may_fault =
            (0..steps.len()).filter(|&step| steps[step].memory().any(|memory| *memory == Memory::Fault));
        let mut store = lock(&shared.store);
        store.supply(&mut resources, &kernels, &weights)?;
        let faults = Faults::new(&shared.context, &store.stream, may_fault.collect())?;
        drop(store);
        let (resources, bindings) = (Mutex::new(resources), Mutex::new(LruCache::new(KEPT_BINDINGS)));
        let id = shared.plans_loaded.fetch_add(1, Ordering::Relaxed);
        Ok(Self { engine: engine.clone(), id, plan, steps, faults, resources, bindings })
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// Runs the plan on host memory, given in port order.
    pub fn run(&self, sizes: &Sizes, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let inputs: Vec<_> = inputs.iter().copied().map(Input::Host).collect();
        let mut outputs: Vec<_> = outputs.iter_mut().map(|bytes| Output::Host(bytes)).collect();
        self.run_with(sizes, &inputs, &mut outputs)
    }

    /// Runs the plan with each input and output on the host or the device, and waits for it to end. Kernels use
    /// device memory in place, so a graph is replayed when the sizes and the buffers both repeat.
    pub fn run_with(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<()> {
        self.take_turn(sizes, inputs, outputs, |queue, key, binding, addresses, outputs| {
            // SAFETY: the lengths were checked, and `take_turn` keeps all memory borrowed until the work ends.
            unsafe {
                self.upload(&queue.stream, addresses, inputs)?;
                queue.start(key, binding, addresses)?;
                self.download(&queue.stream, addresses, outputs)
            }
        })
    }

    /// Makes room and captures a graph ahead of traffic, for runs on host memory at these sizes.
    pub fn prepare(&self, sizes: &Sizes) -> Result<()> {
        let _current = self.engine.0.context.enter()?;
        let binding = self.bind(sizes)?;
        let key = Key {
            executable: self.id,
            sizes: sizes.clone(),
            residence: vec![None; binding.port_bytes.len()],
        };
        self.engine.queue().prepare(key, &binding)
    }

    /// Prepares for all the sizes that another load of the same plan is prepared for.
    pub fn prepare_like(&self, other: &Self) -> Result<()> {
        let prepared = other.engine.queue().prepared(other.id);
        prepared.iter().try_for_each(|sizes| self.prepare(sizes))
    }

    /// The device's time for each of so many runs, which follow each other with no transfer and no wait.
    pub fn time(
        &self,
        sizes: &Sizes,
        inputs: &[Input],
        outputs: &mut [Output],
        runs: usize,
    ) -> Result<Vec<Duration>> {
        self.prepare(sizes)?;
        let _current = self.engine.0.context.enter()?;
        let mut events: Vec<Event> = Vec::new();
        self.take_turn(sizes, inputs, outputs, |queue, key, binding, addresses, outputs| {
            // SAFETY: the lengths were checked, and `take_turn` keeps all memory borrowed until the work ends.
            unsafe {
                self.upload(&queue.stream, addresses, inputs)?;
                // One more run comes before the first event, so that the device does not wait for the host.
                for _ in 0..=runs {
                    queue.start(key.clone(), binding, addresses)?;
                    events.push(queue.stream.record()?);
                }
                self.download(&queue.stream, addresses, outputs)
            }
        })?;
        events.windows(2).map(|pair| pair[0].until(&pair[1])).collect()
    }

    /// Runs as [`run_with`](Self::run_with) does, but a step at a time, with an event after each.
    pub fn profile(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<Profile> {
        let _current = self.engine.0.context.enter()?;
        let mut events: Vec<Event> = Vec::new();
        self.take_turn(sizes, inputs, outputs, |Queue { stream, .. }, _, binding, addresses, outputs| {
            let mut mark = || stream.record().map(|event| events.push(event));
            mark()?;
            // SAFETY: the lengths were checked, and `take_turn` keeps all memory borrowed until the work ends.
            unsafe {
                self.upload(stream, addresses, inputs)?;
                mark()?;
                binding.enqueue(stream, addresses, &mut mark)?;
                self.download(stream, addresses, outputs)?;
            }
            mark()
        })?;
        let mut steps = events.windows(2).map(|pair| pair[0].until(&pair[1])).collect::<Result<Vec<_>>>()?;
        let (download, upload) = (steps.pop().unwrap_or_default(), steps.remove(0));
        Ok(Profile::new(steps, upload, download))
    }

    /// What runs at these sizes, now that the libraries have answered. Each step has one alternative.
    pub fn schedule(&self, sizes: &Sizes) -> Result<Schedule> {
        let _current = self.engine.0.context.enter()?;
        let accepted = self.bind(sizes)?.steps.iter().map(|step| vec![step.alternative.clone()]).collect();
        Ok(Schedule::new(&self.plan, self.engine.hardware(), sizes, accepted))
    }

    /// The context must be current.
    pub(crate) fn bind(&self, sizes: &Sizes) -> Result<Arc<Binding>> {
        let mut bindings = lock(&self.bindings);
        if let Some(binding) = bindings.get(sizes) {
            return Ok(binding.clone());
        }
        if !self.plan.admits(sizes) {
            let listed: Vec<_> = sizes.iter().map(|(name, size)| format!("{name}={size}")).collect();
            return Err(Error::Sizes(format!("[{}]", listed.join(", "))));
        }
        let (shared, mut resources) = (&*self.engine.0, lock(&self.resources));
        let bind = |(position, step): (usize, &Candidates)| {
            let (accepted, library_call) = shared.first_accepted(step.alternatives(sizes)?);
            // Something is lacking only if cuDNN's answer has changed since the plan was loaded, as after a failure.
            if step.asks_cudnn_once() && !resources.serve(&accepted) {
                lock(&shared.store).supply(
                    &mut resources,
                    &Vec::from_iter(accepted.kernels().cloned()),
                    accepted.weights(),
                )?;
            }
            Ok(BoundStep::new(accepted, library_call, &resources, self.faults.record(position)))
        };
        let steps = self.steps.iter().enumerate().map(bind).collect::<Result<_>>()?;
        let binding = Arc::new(Binding::new(&self.plan, steps, sizes));
        bindings.put(sizes.clone(), binding.clone());
        Ok(binding)
    }

    /// Checks the ports, gives `enqueue` the engine's stream and arena, and waits for whatever it started.
    fn take_turn(
        &self,
        sizes: &Sizes,
        inputs: &[Input],
        outputs: &mut [Output],
        enqueue: impl FnOnce(&mut Queue, Key, &Arc<Binding>, &Addresses, &mut [Output]) -> Result<()>,
    ) -> Result<()> {
        let _current = self.engine.0.context.enter()?;
        let binding = self.bind(sizes)?;
        let residence = self.check_ports(&binding, inputs, outputs)?;
        let mut queue = self.engine.queue();
        let addresses = queue.reserve(&binding, &residence)?;
        let key = Key { executable: self.id, sizes: sizes.clone(), residence };
        let enqueued = enqueue(&mut queue, key, &binding, &addresses, outputs);
        let finished = self.faults.finish(&queue.stream, &self.plan);
        enqueued.and(finished)
    }

    fn check_ports(&self, binding: &Binding, inputs: &[Input], outputs: &[Output]) -> Result<Residence> {
        let plan = &self.plan;
        for (what, expected, given) in
            [("inputs", plan.inputs.len(), inputs.len()), ("outputs", plan.outputs.len(), outputs.len())]
        {
            if expected != given {
                return Err(Error::Count { what, expected, given });
            }
        }
        let outputs = outputs.iter().map(|output| match output {
            Output::Host(bytes) => Input::Host(bytes),
            Output::Device(buffer) => Input::Device(*buffer),
        });
        let names = plan.inputs.iter().chain(&plan.outputs).map(|port| port.name);
        let check = |((memory, name), &expected)| match memory {
            Input::Host(bytes) if bytes.len() == expected => Ok(None),
            Input::Host(bytes) => Err(Error::Length { name, expected, given: bytes.len() }),
            Input::Device(buffer) if buffer.ordinal() != self.engine.device().ordinal => {
                Err(Error::WrongDevice { name })
            }
            Input::Device(buffer) if buffer.capacity() >= expected => Ok(Some(buffer.address())),
            Input::Device(buffer) => Err(Error::Length { name, expected, given: buffer.capacity() }),
        };
        inputs.iter().copied().chain(outputs).zip(names).zip(&binding.port_bytes).map(check).collect()
    }

    /// # Safety
    /// As for [`Stream::upload`], with each input and its address.
    unsafe fn upload(&self, stream: &Stream, addresses: &Addresses, inputs: &[Input]) -> Result<()> {
        self.plan.inputs.iter().zip(inputs).try_for_each(|(port, input)| match input {
            // SAFETY: the caller's promise.
            Input::Host(bytes) => unsafe { stream.upload(addresses.buffers[port.buffer], bytes) },
            Input::Device(_) => Ok(()),
        })
    }

    /// # Safety
    /// As for [`Stream::download`], with each output and its address.
    unsafe fn download(&self, stream: &Stream, addresses: &Addresses, outputs: &mut [Output]) -> Result<()> {
        self.plan.outputs.iter().zip(outputs).try_for_each(|(port, output)| match output {
            // SAFETY: the caller's promise.
            Output::Host(bytes) => unsafe { stream.download(bytes, addresses.buffers[port.buffer]) },
            Output::Device(_) => Ok(()),
        })
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        self.engine.queue().forget(self.id);
    }
}
