//! The two back ends behind one face.

use std::sync::Arc;

use einfuse_cuda::{DeviceBuffer, Input, Progress};
use einfuse_plan::{Plan, Sizes};

use crate::feed::ports;
use crate::pool::{HostBuffer, Lease, Pool};
use crate::tensor::{Storage, byte_count};
use crate::{
    Counters, Cudnn, Device, Error, KernelChoice, Port, Profile, Result, SessionOptions, Target, Tensor,
    Tensors,
};

#[derive(Clone)]
pub struct Backend {
    pub engine: Engine,
    host: Arc<Pool<HostBuffer>>,
}

#[derive(Clone)]
pub enum Engine {
    Cpu(einfuse_cpu::Engine),
    Cuda(Arc<Gpu>),
}

pub struct Gpu {
    pub engine: einfuse_cuda::Engine,
    pool: Pool<DeviceBuffer>,
}

pub struct Executable {
    pub plan: Arc<Plan>,
    pub kernels: Kernels,
    host: Arc<Pool<HostBuffer>>,
}

pub enum Kernels {
    Cpu(einfuse_cpu::Executable),
    Cuda(einfuse_cuda::Executable, Arc<Gpu>),
}

/// Where a run leaves its outputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    Host,
    Device,
}

impl Backend {
    pub fn cpu(threads: usize) -> Self {
        Self { engine: Engine::Cpu(einfuse_cpu::Engine::new(threads)), host: Arc::default() }
    }

    pub fn cuda(ordinal: usize, options: &SessionOptions) -> Result<Self> {
        let (multiprocessors, cudnn) = (options.multiprocessors, options.cudnn != Cudnn::Off);
        let cudnn_attention = options.cudnn == Cudnn::All;
        let options =
            einfuse_cuda::Options { ordinal, multiprocessors, cudnn, cudnn_attention, ..Default::default() };
        let engine = einfuse_cuda::Engine::new(options, einfuse_cpu::evaluate).map_err(Error::from_cuda)?;
        let gpu = Gpu { engine, pool: Pool::default() };
        Ok(Self { engine: Engine::Cuda(Arc::new(gpu)), host: Arc::default() })
    }

    pub fn device(&self) -> Device {
        match &self.engine {
            Engine::Cpu(_) => Device::Cpu,
            Engine::Cuda(gpu) => gpu.device(),
        }
    }

    pub fn target(&self) -> Target {
        match &self.engine {
            Engine::Cpu(_) => Target::Cpu,
            Engine::Cuda(gpu) => Target::of(gpu.engine.target()),
        }
    }

    pub fn name(&self) -> String {
        match &self.engine {
            Engine::Cpu(engine) if engine.threads() == 1 => format!("{}, 1 thread", engine.isa()),
            Engine::Cpu(engine) => format!("{}, {} threads", engine.isa(), engine.threads()),
            Engine::Cuda(gpu) => format!("{}, {}", gpu.engine.device().name, self.target()),
        }
    }

    pub fn counters(&self) -> Counters {
        let Engine::Cuda(gpu) = &self.engine else { return Counters::default() };
        let einfuse_cuda::Counters {
            kernels_compiled,
            kernels_read_from_cache,
            graphs_captured,
            graphs_replayed,
            ..
        } = gpu.engine.counters();
        Counters {
            kernels_compiled,
            kernels_read_from_cache,
            graphs_captured,
            graphs_replayed,
            ..Counters::default()
        }
    }

    pub fn load(&self, plan: Arc<Plan>) -> Result<Executable> {
        let kernels = match &self.engine {
            Engine::Cpu(engine) => Kernels::Cpu(engine.load(plan.clone()).map_err(Error::from_cpu)?),
            Engine::Cuda(gpu) => {
                Kernels::Cuda(gpu.engine.load(plan.clone()).map_err(Error::from_cuda)?, gpu.clone())
            }
        };
        Ok(Executable { plan, kernels, host: self.host.clone() })
    }

    /// Says how many steps got a choice.
    pub fn tune(&self, plan: &Plan, sizes: &Sizes, tell: &mut dyn FnMut(Progress)) -> Result<usize> {
        let Engine::Cuda(gpu) = &self.engine else { return Ok(0) };
        gpu.engine.tune(plan, sizes, tell).map_err(Error::from_cuda)
    }

    /// The same plan with the choices that tuning has made since, and prepared for the same sizes.
    pub fn reload(&self, old: &Executable) -> Result<Executable> {
        let new = self.load(old.plan.clone())?;
        if let (Kernels::Cuda(new, _), Kernels::Cuda(old, _)) = (&new.kernels, &old.kernels) {
            new.prepare_like(old).map_err(Error::from_cuda)?;
        }
        Ok(new)
    }

    pub fn owns(&self, executable: &Executable) -> bool {
        Arc::ptr_eq(&self.host, &executable.host)
    }

    pub fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        let Engine::Cuda(gpu) = &self.engine else { return tensor.to_host() };
        let bytes = tensor.bytes()?;
        let mut buffer = gpu.lease(bytes.len())?;
        buffer.write(&bytes).map_err(Error::from_cuda)?;
        Ok(Tensor(Storage::Cuda {
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            buffer: Arc::new(buffer),
        }))
    }
}

impl Gpu {
    fn device(&self) -> Device {
        Device::Cuda(self.engine.device().ordinal)
    }

    fn lease(&self, bytes: usize) -> Result<Lease<DeviceBuffer>> {
        self.pool.lease(bytes, |capacity| self.engine.allocate(capacity).map_err(Error::from_cuda))
    }
}

impl Executable {
    pub fn prepare(&self, sizes: &Sizes) -> Result<()> {
        match &self.kernels {
            Kernels::Cpu(kernels) => kernels.prepare(sizes).map_err(Error::from_cpu),
            Kernels::Cuda(kernels, _) => kernels.prepare(sizes).map_err(Error::from_cuda),
        }
    }

    pub fn choices(&self, sizes: &Sizes) -> Result<Vec<KernelChoice>> {
        let Kernels::Cuda(kernels, _) = &self.kernels else { return Ok(Vec::new()) };
        let chosen = kernels.implementations(sizes).map_err(Error::from_cuda)?.into_iter().enumerate();
        Ok(chosen
            .map(|(step, chosen)| KernelChoice { step, name: chosen.name, reason: chosen.reason })
            .collect())
    }

    pub fn run(&self, sizes: &Sizes, inputs: &[Tensor], residence: Residence) -> Result<Tensors> {
        let outputs = ports(&self.plan, &self.plan.outputs, sizes);
        let buffers = match &self.kernels {
            Kernels::Cpu(kernels) => {
                self.on_host(inputs, &outputs, |from, to| {
                    kernels.run(sizes, from, to).map_err(Error::from_cpu)
                })?
                .1
            }
            Kernels::Cuda(kernels, gpu) if residence == Residence::Device => {
                let lengths = lengths(&outputs)?;
                gpu.pool.expect(lengths.iter().copied());
                let mut buffers: Vec<_> =
                    lengths.into_iter().map(|len| gpu.lease(len)).collect::<Result<_>>()?;
                let places = buffers.iter_mut().map(|buffer| einfuse_cuda::Output::Device(buffer));
                launch(kernels, gpu, sizes, inputs, places.collect())?;
                let tensors =
                    outputs.into_iter().zip(buffers).map(|(Port { name, dtype, shape }, buffer)| {
                        (name, Tensor(Storage::Cuda { dtype, shape, buffer: Arc::new(buffer) }))
                    });
                return Ok(tensors.collect());
            }
            Kernels::Cuda(kernels, gpu) => {
                let mut buffers = self.host_buffers(&outputs)?;
                let places = buffers.iter_mut().map(|buffer| einfuse_cuda::Output::Host(buffer.as_mut()));
                launch(kernels, gpu, sizes, inputs, places.collect())?;
                buffers
            }
        };
        let tensors = outputs.into_iter().zip(buffers);
        tensors
            .map(|(output, buffer)| {
                Ok((output.name, Tensor::from_bytes(output.dtype, output.shape, buffer)?))
            })
            .collect()
    }

    pub fn profile(&self, sizes: &Sizes, inputs: &[Tensor]) -> Result<Profile> {
        let profile = |from: &[&[u8]], to: &mut [&mut [u8]]| match &self.kernels {
            Kernels::Cpu(kernels) => {
                let found = kernels.profile(sizes, from, to).map_err(Error::from_cpu)?;
                Ok(Profile { steps: found.steps, upload: found.upload, download: found.download })
            }
            Kernels::Cuda(kernels, _) => {
                let found = kernels.profile(sizes, from, to).map_err(Error::from_cuda)?;
                Ok(Profile { steps: found.steps, upload: found.upload, download: found.download })
            }
        };
        Ok(self.on_host(inputs, &ports(&self.plan, &self.plan.outputs, sizes), profile)?.0)
    }

    #[cfg(feature = "cli")]
    pub fn device_times(
        &self,
        sizes: &Sizes,
        inputs: &[Tensor],
        runs: usize,
    ) -> Result<Vec<std::time::Duration>> {
        let Kernels::Cuda(kernels, _) = &self.kernels else { return Ok(Vec::new()) };
        let time = |from: &[&[u8]], to: &mut [&mut [u8]]| {
            kernels.time(sizes, from, to, runs).map_err(Error::from_cuda)
        };
        Ok(self.on_host(inputs, &ports(&self.plan, &self.plan.outputs, sizes), time)?.0)
    }

    /// Gives `action` the inputs and room for the outputs, all in host memory.
    fn on_host<T>(
        &self,
        inputs: &[Tensor],
        outputs: &[Port],
        action: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) -> Result<T>,
    ) -> Result<(T, Vec<Lease<HostBuffer>>)> {
        let inputs: Vec<_> = inputs.iter().map(|tensor| tensor.bytes()).collect::<Result<_>>()?;
        let inputs: Vec<&[u8]> = inputs.iter().map(AsRef::as_ref).collect();
        let mut buffers = self.host_buffers(outputs)?;
        let result = action(&inputs, &mut buffers.iter_mut().map(AsMut::as_mut).collect::<Vec<_>>())?;
        Ok((result, buffers))
    }

    fn host_buffers(&self, outputs: &[Port]) -> Result<Vec<Lease<HostBuffer>>> {
        let lengths = lengths(outputs)?;
        self.host.expect(lengths.iter().copied());
        lengths.into_iter().map(|len| self.host.lease(len, HostBuffer::new)).collect()
    }
}

fn lengths(outputs: &[Port]) -> Result<Vec<usize>> {
    outputs.iter().map(|output| byte_count(output.dtype, &output.shape)).collect()
}

fn launch(
    kernels: &einfuse_cuda::Executable,
    gpu: &Gpu,
    sizes: &Sizes,
    inputs: &[Tensor],
    mut outputs: Vec<einfuse_cuda::Output>,
) -> Result<()> {
    // A tensor on another GPU comes by way of the host.
    let reachable =
        inputs.iter().map(|x| if x.device() == gpu.device() { Ok(x.clone()) } else { x.to_host() });
    let reachable: Vec<Tensor> = reachable.collect::<Result<_>>()?;
    let inputs = reachable.iter().map(|tensor| match &tensor.0 {
        Storage::Host(tensor) => Input::Host(tensor.bytes()),
        Storage::Cuda { buffer, .. } => Input::Device(buffer),
    });
    kernels.run_with(sizes, &inputs.collect::<Vec<_>>(), &mut outputs).map_err(Error::from_cuda)
}
