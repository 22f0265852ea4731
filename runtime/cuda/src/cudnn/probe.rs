//! Finds out whether an engine's ReLU keeps a NaN, by running it.
//!
//! cuDNN does not promise that it does: the attribute that asks for it is deprecated, and none of the engines that
//! 9.19 offers for ResNet-50 has the note `STRICT_NAN_PROP`.

use einfuse_cuda_kernels::cudnn::graph::{OperationGraph, Storage};
use einfuse_plan::Tensor;

use super::api::{Api, Descriptor, Handle};
use super::describe;
use crate::driver::{Allocation, Stream};
use crate::error::{Error, LibraryError, LibraryResult, Result};

/// Bytes of this are a NaN in every float type.
const NAN_BYTE: u8 = 0xff;

/// Whether operands that are all NaN give results that are. The context must be current.
pub(super) fn keeps_nans(
    api: &'static Api,
    handle: &Handle,
    graph: &OperationGraph,
    plan: &Descriptor,
    workspace_bytes: usize,
) -> LibraryResult<bool> {
    let probe = || -> Result<bool> {
        let (stream, workspace) =
            (Stream::new(&handle.context)?, Allocation::new(&handle.context, workspace_bytes)?);
        let mut memory = Vec::new();
        for (id, tensor) in graph.tensors.iter().enumerate().filter(|(_, it)| it.storage == Storage::Device) {
            let allocation = Allocation::new(&handle.context, tensor.bytes())?;
            stream.set_all(&allocation, NAN_BYTE)?;
            memory.push((id, allocation));
        }
        let addresses = memory.iter().map(|(id, allocation)| (*id, allocation.address));
        let pack = describe::pack(api, graph, addresses, workspace.address).map_err(Error::Cudnn)?;
        // SAFETY: each tensor has all of its span, and nothing is freed before the wait.
        let started = unsafe { handle.execute(&stream, plan, &pack) };
        stream.synchronize()?;
        started.map_err(Error::Cudnn)?;

        for (id, allocation) in &memory {
            let dtype = graph.tensors[*id].dtype;
            let mut first = vec![0; dtype.size()];
            stream.read(&mut first, allocation)?;
            let first = Tensor::from_bytes(dtype, Vec::new(), first.into());
            if !first.is_some_and(|first| first.scalars().all(|value| value.to_f64().is_nan())) {
                return Ok(false);
            }
        }
        Ok(true)
    };
    probe().map_err(|error| LibraryError::Probe(error.into()))
}
