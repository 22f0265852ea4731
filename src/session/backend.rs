//! Runs a back end's plans on tensors.

use std::sync::Arc;

use einfuse_plan::{Plan, Sizes};
use einfuse_runtime::{
    self as runtime, Backend, DeviceBuffer, DeviceMemory, Executable, HostBuffer, Input, Lease, Output, Pool,
};

use crate::feed::ports;
use crate::tensor::{Storage, byte_count};
use crate::{Cudnn, Device, Port, Result, SessionOptions, Tensor, Tensors};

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
    Host,
    Device,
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
        let (multiprocessors, cudnn) = (options.multiprocessors, options.cudnn != Cudnn::Off);
        let cudnn_attention = options.cudnn == Cudnn::All;
        let options =
            einfuse_cuda::Options { ordinal, multiprocessors, cudnn, cudnn_attention, ..Default::default() };
        Ok(Self::new(
            einfuse_cuda::Engine::new(options, einfuse_cpu::evaluate).map_err(runtime::Error::from)?,
        ))
    }

    pub fn device(&self) -> Device {
        self.backend.memory().map_or(Device::Cpu, |memory| Device::Cuda(memory.ordinal()))
    }

    pub fn load(self: &Arc<Self>, plan: Arc<Plan>) -> Result<LoadedPlan> {
        Ok(LoadedPlan { executable: self.backend.load(plan.clone())?, plan, engine: self.clone() })
    }

    pub fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        let Some(memory) = self.backend.memory() else { return tensor.to_host() };
        let bytes = tensor.bytes()?;
        let mut buffer = self.lease(memory, bytes.len())?;
        buffer.write(&bytes)?;
        Ok(Tensor(Storage::Cuda {
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            buffer: Arc::new(buffer),
        }))
    }

    fn lease(&self, memory: &dyn DeviceMemory, bytes: usize) -> Result<Lease<Box<dyn DeviceBuffer>>> {
        Ok(self.device_pool.lease(bytes, |capacity| memory.allocate(capacity))?)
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
        let (engine, device) = (&self.engine, self.engine.device());
        let Some(memory) = engine.backend.memory().filter(|_| residence == Residence::Device) else {
            return Ok(self
                .with_host_outputs(sizes, inputs, device, |from, to| self.executable.run(sizes, from, to))?
                .1);
        };
        let (outputs, lengths) = self.outputs(sizes)?;
        engine.device_pool.expect(lengths.iter().copied());
        let mut buffers: Vec<_> =
            lengths.into_iter().map(|len| engine.lease(memory, len)).collect::<Result<_>>()?;
        let mut places: Vec<_> = buffers.iter_mut().map(Lease::as_output).collect();
        with_inputs(inputs, device, |inputs| self.executable.run(sizes, inputs, &mut places))?;
        let tensors = outputs.into_iter().zip(buffers).map(|(Port { name, dtype, shape }, buffer)| {
            (name, Tensor(Storage::Cuda { dtype, shape, buffer: Arc::new(buffer) }))
        });
        Ok(tensors.collect())
    }

    /// Gives `work` the inputs, on the host or on `device`, and room on the host for the outputs.
    pub fn with_host_outputs<T>(
        &self,
        sizes: &Sizes,
        inputs: &[Tensor],
        device: Device,
        work: impl FnOnce(&[Input], &mut [Output]) -> runtime::Result<T>,
    ) -> Result<(T, Tensors)> {
        let ((outputs, lengths), pool) = (self.outputs(sizes)?, &self.engine.host_pool);
        pool.expect(lengths.iter().copied());
        let mut buffers: Vec<_> =
            lengths.into_iter().map(|len| pool.lease(len, HostBuffer::new)).collect::<Result<_, _>>()?;
        let mut places: Vec<_> = buffers.iter_mut().map(|buffer| Output::Host(buffer.as_mut())).collect();
        let result = with_inputs(inputs, device, |inputs| work(inputs, &mut places))?;
        let tensor = |(output, buffer): (Port, _)| {
            Ok((output.name, Tensor::from_bytes(output.dtype, output.shape, buffer)?))
        };
        Ok((result, outputs.into_iter().zip(buffers).map(tensor).collect::<Result<_>>()?))
    }

    /// The outputs at these sizes, and how many bytes each takes.
    fn outputs(&self, sizes: &Sizes) -> Result<(Vec<Port>, Vec<usize>)> {
        let outputs = ports(&self.plan, &self.plan.outputs, sizes);
        let lengths =
            outputs.iter().map(|output| byte_count(output.dtype, &output.shape)).collect::<Result<_>>()?;
        Ok((outputs, lengths))
    }
}

/// A tensor that is on neither the host nor `device` is copied to the host.
fn with_inputs<T>(
    inputs: &[Tensor],
    device: Device,
    work: impl FnOnce(&[Input]) -> runtime::Result<T>,
) -> Result<T> {
    let is_reachable = |x: &Tensor| [Device::Cpu, device].contains(&x.device());
    let copies = inputs.iter().map(|x| (!is_reachable(x)).then(|| x.to_host()).transpose());
    let copies: Vec<Option<Tensor>> = copies.collect::<Result<_>>()?;
    let inputs = inputs.iter().zip(&copies).map(|(given, copy)| match &copy.as_ref().unwrap_or(given).0 {
        Storage::Host(tensor) => Input::Host(tensor.bytes()),
        Storage::Cuda { buffer, .. } => buffer.as_input(),
    });
    Ok(work(&inputs.collect::<Vec<_>>())?)
}
