//! The ways to run a loaded plan: on another library's stream and memory, or on the engine's own.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use einfuse_cuda_kernels::COUNTER_BYTES;
use einfuse_plan::Sizes;
use einfuse_runtime::{Input, Memory, Output, Profile, Receipt};

use crate::binding::Binding;
use crate::driver::{Address, Event, Stream};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::executable::Executable;
use crate::faults::Faults;
use crate::lock;
use crate::memory::GpuBuffer;
use crate::queue::{Queue, Usage};
use crate::step::Addresses;

/// A run on the engine's own stream, which has room in the arena.
struct Turn<'a, 'b> {
    queue: &'a mut Queue,
    binding: &'a Binding,
    addresses: Addresses,
    /// The ports that are on the host and not empty, each with its position among the plan's inputs or outputs.
    inputs: Vec<(usize, &'b [u8])>,
    outputs: Vec<(usize, &'b mut [u8])>,
}

pub(crate) struct RunReceipt {
    faults: Arc<Faults>,
    end: Arc<Event>,
    engine: Engine,
}

impl Receipt for RunReceipt {
    fn has_failed(&self, waits: bool) -> einfuse_runtime::Result<Option<bool>> {
        let _current = self.engine.0.context.enter()?;
        let has_ended = self.end.is_reached()? || (waits && self.end.synchronize().map(|()| true)?);
        Ok(has_ended.then(|| self.faults.has_failed()))
    }
}

impl Executable {
    /// The bytes of workspace that [`enqueue`](Self::enqueue) needs at these sizes.
    pub fn workspace_bytes(&self, sizes: &Sizes) -> Result<usize> {
        let _current = self.engine.0.context.enter()?;
        Ok(self.bind(sizes)?.bytes(&[]))
    }

    /// Puts a run on a stream, with an address for each input and then each output. It allocates nothing on the device
    /// and waits for nothing. If the stream is being captured, that graph keeps the kernels and weights alive.
    ///
    /// # Safety
    /// The stream must be a live `CUstream`. The ports must be aligned to 16 bytes and as long as these sizes need,
    /// and the workspace aligned to 256. All must be this run's until the stream has passed it.
    pub unsafe fn enqueue(
        &self,
        sizes: &Sizes,
        stream: usize,
        workspace: Range<Address>,
        ports: &[Address],
    ) -> Result<()> {
        let shared = &*self.engine.0;
        let _current = shared.context.enter()?;
        let binding = self.bind(sizes)?;
        check_count("ports", binding.port_bytes.len(), ports.len())?;
        let (expected, given) = (binding.bytes(&[]), workspace.end.saturating_sub(workspace.start) as usize);
        if given < expected {
            return Err(Error::Length { name: "the workspace".into(), expected, given });
        }
        let addresses = binding.addresses(workspace.start, &Vec::from_iter(ports.iter().copied().map(Some)));
        // SAFETY: the caller's promise. The outer graph, or else the pending work, keeps the binding.
        unsafe {
            let stream = Stream::borrowed(&shared.context, stream);
            let is_captured = stream.give_to_capture(binding.clone())?;
            // The check may free memory or wait, which a capture would not survive.
            if !is_captured {
                shared.check().map_err(Error::in_earlier_run)?;
            }
            // No other memory is this run's alone, whichever stream a graph of it may be launched on.
            stream.fill_with_zeros(
                addresses.counters,
                if binding.has_counters() { COUNTER_BYTES } else { 0 },
            )?;
            if is_captured {
                return binding.enqueue(&stream, &addresses, || Ok(()));
            }
            let launched = lock(&self.graphs).launch(shared, &stream, &binding, &addresses);
            launched.and(shared.pending.hold(&stream, vec![binding]).map(drop))
        }
    }

    /// Runs the plan on host memory, given in port order.
    pub fn run(&self, sizes: &Sizes, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let inputs: Vec<_> = inputs.iter().copied().map(Input::Host).collect();
        let mut outputs: Vec<_> = outputs.iter_mut().map(|bytes| Output::Host(bytes)).collect();
        self.run_with(sizes, &inputs, &mut outputs)
    }

    /// Runs the plan with each input and output on the host or the device, and waits for it to end. Kernels use
    /// device memory in place.
    pub fn run_with(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<()> {
        self.take_turn(sizes, inputs, outputs, true, |turn| self.run_once(turn))
    }

    /// As [`run_with`](Self::run_with), but it waits only if an output is on the host.
    pub fn start(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<()> {
        self.take_turn(sizes, inputs, outputs, false, |turn| self.run_once(turn))
    }

    /// As [`start`](Self::start), with records of faults that are this run's alone. A plan without lookups needs none.
    pub(crate) fn start_with_receipt(
        &self,
        sizes: &Sizes,
        inputs: &[Input],
        outputs: &mut [Output],
    ) -> Result<Option<RunReceipt>> {
        let Some(own) = &self.faults else { return self.start(sizes, inputs, outputs).map(|()| None) };
        let (shared, mut end) = (&*self.engine.0, None);
        let _current = shared.context.enter()?;
        let faults = shared.faults.for_run(&shared.context, own, &mut lock(&self.run_faults))?;
        self.take_turn(sizes, inputs, outputs, false, |turn| {
            turn.addresses.fault_shift = faults.address(0).wrapping_sub(own.address(0));
            let started = self.run_once(turn);
            end = Some(shared.pending.hold(&turn.queue.stream, vec![faults.clone()])?);
            started
        })?;
        Ok(end.map(|end| RunReceipt { engine: self.engine.clone(), faults, end }))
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
        let mut events = Vec::new();
        self.take_turn(sizes, inputs, outputs, true, |turn| {
            turn.upload()?;
            // One more run comes before the first event, so that the device does not wait for the host.
            for _ in 0..=runs {
                self.launch(turn)?;
                events.push(turn.queue.stream.record_time()?);
            }
            turn.download()
        })?;
        intervals(&events)
    }

    /// Runs as [`run_with`](Self::run_with) does, but a step at a time, with an event after each.
    pub fn profile(&self, sizes: &Sizes, inputs: &[Input], outputs: &mut [Output]) -> Result<Profile> {
        let _current = self.engine.0.context.enter()?;
        let mut events = Vec::new();
        self.take_turn(sizes, inputs, outputs, true, |turn| {
            let mut mark = |turn: &Turn| turn.queue.stream.record_time().map(|event| events.push(event));
            mark(turn)?;
            turn.upload()?;
            mark(turn)?;
            // SAFETY: the turn has the binding's memory, and keeps both until the work ends.
            unsafe { turn.binding.enqueue(&turn.queue.stream, &turn.addresses, || mark(turn))? };
            turn.download()?;
            mark(turn)
        })?;
        let mut steps = intervals(&events)?;
        let (download, upload) = (steps.pop().unwrap_or_default(), steps.remove(0));
        Ok(Profile::new(steps, upload, download))
    }

    fn run_once(&self, turn: &mut Turn) -> Result<()> {
        turn.upload()?;
        self.launch(turn)?;
        turn.download()
    }

    fn launch(&self, turn: &Turn) -> Result<()> {
        // SAFETY: the turn has the binding's memory, and keeps both until the work ends.
        unsafe {
            lock(&self.graphs).launch(&self.engine.0, &turn.queue.stream, turn.binding, &turn.addresses)
        }
    }

    /// Checks the ports, and gives `enqueue` the engine's stream and arena.
    fn take_turn(
        &self,
        sizes: &Sizes,
        inputs: &[Input],
        outputs: &mut [Output],
        waits: bool,
        enqueue: impl FnOnce(&mut Turn) -> Result<()>,
    ) -> Result<()> {
        let (shared, plan) = (&*self.engine.0, self.plan());
        let _current = shared.context.enter()?;
        shared.check().map_err(Error::in_earlier_run)?;
        let binding = self.bind(sizes)?;
        check_count("inputs", plan.inputs.len(), inputs.len())?;
        check_count("outputs", plan.outputs.len(), outputs.len())?;

        let mut usage = Usage { held: vec![binding.clone()], ..Usage::default() };
        let (mut residence, mut host_inputs, mut host_outputs) = (Vec::new(), Vec::new(), Vec::new());
        for (position, &input) in inputs.iter().enumerate() {
            let buffer = self.check_port(&binding, position, input)?;
            residence.push(buffer.map(Memory::address));
            usage.reads.extend(buffer);
            if let Input::Host(bytes @ [_, ..]) = input {
                host_inputs.push((position, bytes));
            }
        }
        for (position, output) in outputs.iter_mut().enumerate() {
            match output {
                Output::Host(bytes) => {
                    self.check_port(&binding, inputs.len() + position, Input::Host(bytes))?;
                    residence.push(None);
                    host_outputs.extend((!bytes.is_empty()).then_some((position, &mut **bytes)));
                }
                Output::Device(buffer) => {
                    let buffer =
                        self.check_port(&binding, inputs.len() + position, Input::Device(&**buffer))?;
                    residence.push(buffer.map(Memory::address));
                    usage.writes.extend(buffer);
                }
            }
        }

        let (waits, mut queue) = (waits || !host_outputs.is_empty(), self.engine.queue());
        let addresses = queue.reserve(shared, &binding, &residence, &mut usage.held)?;
        let submitted = queue.submit(shared, usage, waits, |queue| {
            queue.stream.discard(addresses.base, binding.bytes(&residence))?;
            let binding = &*binding;
            enqueue(&mut Turn { queue, binding, addresses, inputs: host_inputs, outputs: host_outputs })
        });
        // The queue is still locked, so no other thread can take this run's fault for its own.
        if waits { submitted.and(shared.check_in_turn(&queue)) } else { submitted }
    }

    /// Gives a port's buffer, if it is on the device. Outputs are numbered after the inputs.
    fn check_port<'a>(
        &self,
        binding: &Binding,
        port: usize,
        memory: Input<'a>,
    ) -> Result<Option<&'a GpuBuffer>> {
        let (inputs, outputs) = (&binding.plan.inputs, &binding.plan.outputs);
        let name = inputs.get(port).unwrap_or_else(|| &outputs[port - inputs.len()]).name;
        let expected = binding.port_bytes[port];
        match memory {
            Input::Host(bytes) if bytes.len() == expected => Ok(None),
            Input::Host(bytes) => Err(Error::Length { name, expected, given: bytes.len() }),
            Input::Device(buffer) if buffer.capacity() >= expected => {
                GpuBuffer::on(&self.engine, buffer, name).map(Some)
            }
            Input::Device(buffer) => Err(Error::Length { name, expected, given: buffer.capacity() }),
        }
    }
}

impl Turn<'_, '_> {
    /// Copies the inputs that are on the host, and the outputs there that start as an input.
    fn upload(&mut self) -> Result<()> {
        let (plan, buffers) = (&self.binding.plan, &self.addresses.buffers);
        let inputs = self.inputs.iter().map(|&(position, bytes)| (&plan.inputs[position], bytes));
        let outputs = self.outputs.iter().map(|(position, bytes)| (&plan.outputs[*position], &**bytes));
        let ports = inputs.chain(outputs.filter(|(port, _)| port.in_place.is_some()));
        let parts: Vec<_> = ports.map(|(port, bytes)| (buffers[port.buffer], bytes)).collect();
        // SAFETY: the lengths were checked, and each port has its own aligned room in the arena.
        unsafe { self.queue.staging.upload(&self.queue.stream, &parts) }
    }

    fn download(&mut self) -> Result<()> {
        let (ports, buffers) = (&self.binding.plan.outputs, &self.addresses.buffers);
        let parts =
            self.outputs.iter_mut().map(|(position, bytes)| (buffers[ports[*position].buffer], &mut **bytes));
        // SAFETY: as for `upload`, and a turn with outputs on the host waits before it gives them back.
        unsafe { self.queue.staging.download(&self.queue.stream, &mut Vec::from_iter(parts)) }
    }
}

fn check_count(what: &'static str, expected: usize, given: usize) -> Result<()> {
    if expected == given { Ok(()) } else { Err(Error::Count { what, expected, given }) }
}

/// The device's time from each event to the next.
fn intervals(events: &[Event]) -> Result<Vec<Duration>> {
    events.windows(2).map(|pair| pair[0].until(&pair[1])).collect()
}
