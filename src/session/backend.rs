//! Runs a back end's plans on tensors.

use std::sync::Arc;

use einfuse_compiler::Journal;
use einfuse_plan::{Plan, Sizes};
use einfuse_runtime::{
    self as runtime, Backend, DeviceBuffer, DeviceMemory, Executable, HostBuffer, Input, Lease, Output, Pool,
    Rows,
};

use crate::feed::shape_at;
use crate::plan::Compiled;
use crate::tensor::{Storage, byte_count};
use crate::{Cudnn, Device, Result, SessionOptions, Tensor, Tensors};

/// A back end, with the pools that its outputs come from.
pub struct Engine {
    pub backend: Box<dyn Backend>,
    host_pool: Pool<HostBuffer>,
    device_pool: Pool<Box<dyn DeviceBuffer>>,
}

/// A plan that is loaded on an engine.
pub struct LoadedPlan {
    pub plan: Arc<Plan>,
    pub executable: Box<dyn Executable>,
    pub engine: Arc<Engine>,
}

/// Where a run leaves its outputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    /// In host memory.
    Host,
    /// On the device, if it has memory of its own.
    Device,
    /// On the device, and the run does not wait for them.
    Queued,
    /// On the device, for one of the many stages of a run.
    NextStage {
        /// Whether the run waits for them.
        waits: bool,
    },
}

/// Where a run leaves one output.
pub enum Destination<'a> {
    New(Residence),
    /// For an output in place: the memory that holds its input.
    Given(Output<'a>),
}

impl Engine {
    fn new(backend: impl Backend + 'static) -> Arc<Self> {
        Arc::new(Self {
            backend: Box::new(backend),
            host_pool: Pool::default(),
            device_pool: Pool::default(),
        })
    }

    pub fn cpu(threads: usize) -> Arc<Self> {
        Self::new(einfuse_cpu::Engine::new(threads))
    }

    pub fn cuda(ordinal: usize, options: &SessionOptions) -> Result<Arc<Self>> {
        let SessionOptions { multiprocessors, overlap, .. } = *options;
        let cudnn = options.cudnn != Cudnn::Off;
        let cudnn_attention = options.cudnn == Cudnn::All;
        let options = einfuse_cuda::Options {
            ordinal,
            multiprocessors,
            overlap,
            cudnn,
            cudnn_attention,
            ..Default::default()
        };
        Ok(Self::new(
            einfuse_cuda::Engine::new(options, einfuse_cpu::evaluate).map_err(runtime::Error::from)?,
        ))
    }

    pub fn device(&self) -> Device {
        self.backend.memory().map_or(Device::Cpu, |memory| Device::Cuda(memory.ordinal()))
    }

    pub fn load_journal(self: &Arc<Self>, compiled: &Compiled) -> Result<Option<Journal<LoadedPlan>>> {
        let Some(Journal { save, restore }) = &compiled.inner.journal else { return Ok(None) };
        Ok(Some(Journal { save: self.load(save.clone())?, restore: self.load(restore.clone())? }))
    }

    pub fn load(self: &Arc<Self>, plan: Arc<Plan>) -> Result<LoadedPlan> {
        Ok(LoadedPlan { executable: self.backend.load(plan.clone())?, plan, engine: self.clone() })
    }

    /// A copy on this engine's device.
    pub fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        let Some(memory) = self.backend.memory() else { return tensor.to_host() };
        let len = byte_count(tensor.dtype(), tensor.shape())?;
        self.device_pool.expect_more(len);
        let mut buffer = self.lease(memory, len)?;
        match &tensor.0 {
            Storage::Cuda { buffer: from, .. } if tensor.device() == self.device() => {
                buffer.copy_from(&****from, Rows::first(len))?
            }
            _ => buffer.write(&tensor.bytes()?)?,
        }
        Ok(Tensor(Storage::Cuda {
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            buffer: Arc::new(buffer),
        }))
    }

    /// Notes a run whose stages will each add their outputs to what the pools keep.
    pub fn expect_stages(&self) {
        self.host_pool.expect(std::iter::empty());
        self.device_pool.expect(std::iter::empty());
    }

    fn lease(&self, memory: &dyn DeviceMemory, bytes: usize) -> Result<Lease<Box<dyn DeviceBuffer>>> {
        Ok(self.device_pool.lease(bytes, |capacity| memory.allocate(capacity))?)
    }
}

/// Results may outlive their session, and must not keep its weights or its inputs' owners alive through queued work.
impl Drop for Engine {
    fn drop(&mut self) {
        self.backend.memory().inspect(|memory| memory.drain());
    }
}

impl LoadedPlan {
    /// The same plan with the choices that tuning has made since, and prepared for the same sizes.
    pub fn reload(&self) -> Result<Self> {
        let new = self.engine.load(self.plan.clone())?;
        new.executable.prepare_like(&*self.executable)?;
        Ok(new)
    }

    pub fn run(&self, sizes: &Sizes, inputs: &[Tensor], residence: Residence) -> Result<Tensors> {
        let names = self.plan.outputs.iter().map(|port| port.name.to_string());
        Ok(names.zip(self.run_unnamed(sizes, inputs, residence)?).collect())
    }

    pub fn run_unnamed(&self, sizes: &Sizes, inputs: &[Tensor], residence: Residence) -> Result<Vec<Tensor>> {
        let run = |from: &[Input], to: &mut [Output]| match residence {
            Residence::Queued | Residence::NextStage { waits: false } => {
                self.executable.start(sizes, from, to)
            }
            _ => self.executable.run(sizes, from, to),
        };
        Ok(self.with_ports(sizes, (inputs, self.engine.device()), residence, run)?.1)
    }

    /// Gives `work` the inputs, on the host or on `device`, and room on the host for the outputs.
    pub fn with_host_outputs<T>(
        &self,
        sizes: &Sizes,
        inputs: &[Tensor],
        device: Device,
        work: impl FnOnce(&[Input], &mut [Output]) -> runtime::Result<T>,
    ) -> Result<(T, Vec<Tensor>)> {
        self.with_ports(sizes, (inputs, device), Residence::Host, work)
    }

    fn with_ports<T>(
        &self,
        sizes: &Sizes,
        (inputs, device): (&[Tensor], Device),
        residence: Residence,
        work: impl FnOnce(&[Input], &mut [Output]) -> runtime::Result<T>,
    ) -> Result<(T, Vec<Tensor>)> {
        let destinations = self.plan.outputs.iter().map(|_| Destination::New(residence)).collect();
        let (result, outputs) =
            with_inputs(inputs, device, |from| self.with_outputs(sizes, destinations, |to| work(from, to)))?;
        Ok((result, outputs.into_iter().flatten().collect()))
    }

    /// Gives `work` memory for each output. Those that are new then become tensors.
    pub fn with_outputs<T>(
        &self,
        sizes: &Sizes,
        destinations: Vec<Destination>,
        work: impl FnOnce(&mut [Output]) -> runtime::Result<T>,
    ) -> Result<(T, Vec<Option<Tensor>>)> {
        let (engine, mut wanted) = (&*self.engine, Vec::new());
        for (port, destination) in self.plan.outputs.iter().zip(&destinations) {
            if let Destination::New(residence) = *destination {
                let (dtype, shape) = (self.plan.buffers[port.buffer].dtype, shape_at(&port.shape, sizes));
                let memory = engine.backend.memory().filter(|_| residence != Residence::Host);
                wanted.push((byte_count(dtype, &shape)?, memory, dtype, shape));
            }
        }
        let lengths =
            |is_on_device| wanted.iter().filter(move |x| x.1.is_some() == is_on_device).map(|x| x.0);
        if matches!(destinations.first(), Some(Destination::New(Residence::NextStage { .. }))) {
            engine.host_pool.expect_more(lengths(false).sum());
            engine.device_pool.expect_more(lengths(true).sum());
        } else {
            lengths(false).next().inspect(|_| engine.host_pool.expect(lengths(false)));
            lengths(true).next().inspect(|_| engine.device_pool.expect(lengths(true)));
        }
        let leases = wanted.iter().map(|&(len, memory, ..)| match memory {
            Some(memory) => engine.lease(memory, len).map(Leased::Device),
            None => Ok(Leased::Host(engine.host_pool.lease(len, HostBuffer::new)?)),
        });
        let mut leases: Vec<Leased> = leases.collect::<Result<_>>()?;

        let is_new: Vec<bool> = destinations.iter().map(|to| matches!(to, Destination::New(_))).collect();
        let mut unused = leases.iter_mut();
        let outputs = destinations.into_iter().filter_map(|destination| match destination {
            Destination::Given(output) => Some(output),
            Destination::New(_) => unused.next().map(Leased::as_output),
        });
        let result = work(&mut outputs.collect::<Vec<_>>())?;

        let mut tensors = leases.into_iter().zip(wanted).map(|(lease, (_, _, dtype, shape))| match lease {
            Leased::Host(buffer) => Tensor::from_bytes(dtype, shape, buffer),
            Leased::Device(buffer) => Ok(Tensor(Storage::Cuda { dtype, shape, buffer: Arc::new(buffer) })),
        });
        let outputs = is_new.into_iter().map(|is_new| is_new.then(|| tensors.next()).flatten().transpose());
        Ok((result, outputs.collect::<Result<_>>()?))
    }
}

/// A new output's memory.
enum Leased {
    Host(Lease<HostBuffer>),
    Device(Lease<Box<dyn DeviceBuffer>>),
}

impl Leased {
    fn as_output(&mut self) -> Output<'_> {
        match self {
            Self::Host(buffer) => Output::Host(buffer.as_mut()),
            Self::Device(buffer) => buffer.as_output(),
        }
    }
}

/// A tensor that is on neither the host nor `device` is copied to the host.
pub fn with_inputs<T>(
    inputs: &[Tensor],
    device: Device,
    work: impl FnOnce(&[Input]) -> Result<T>,
) -> Result<T> {
    let is_reachable = |x: &Tensor| [Device::Cpu, device].contains(&x.device());
    let copies = inputs.iter().map(|x| (!is_reachable(x)).then(|| x.to_host()).transpose());
    let copies: Vec<Option<Tensor>> = copies.collect::<Result<_>>()?;
    let inputs = inputs.iter().zip(&copies).map(|(given, copy)| match &copy.as_ref().unwrap_or(given).0 {
        Storage::Host(tensor) => Input::Host(tensor.bytes()),
        Storage::Cuda { buffer, .. } => buffer.as_input(),
    });
    work(&inputs.collect::<Vec<_>>())
}
