//! Computes a graph on checked memory, from its descriptors and pointers.

use std::collections::hash_map::{Entry, HashMap};

use super::arithmetic::{Axes, Values, channels_last, compute, points};
use super::engines::Engine;
use super::objects::{Pack, Tensor};
use super::operations::Operation;
use crate::fault::{Result, ensure, fail};
use crate::isa::rounding::Format;
use crate::memory::Memory;

/// One call, with all that it takes from the host.
pub struct Run {
    engine: Engine,
    addresses: HashMap<i64, u64>,
    by_value: Values,
    workspace: u64,
}

impl Run {
    /// # Safety
    /// The pointer for a tensor that is passed by value must be to its element, on the host.
    pub unsafe fn new(engine: &Engine, pack: &Pack) -> Result<Self> {
        let (mut addresses, mut by_value) = (HashMap::new(), HashMap::new());
        for tensor @ Tensor { id, alignment, .. } in
            engine.graph.tensors().filter(|tensor| !tensor.is_virtual)
        {
            let Some(&address) = pack.pointers.get(id).filter(|&&address| address != 0) else {
                fail!(InvalidValue, "tensor {id} has no pointer")
            };
            let is_aligned = address.is_multiple_of(*alignment as u64);
            ensure!(
                is_aligned,
                InvalidValue,
                "tensor {id} at {address:#x} is not aligned to {alignment} bytes"
            );
            if tensor.is_by_value {
                ensure!(tensor.format == Format::F32, NotSupported, "only 32 bits by value is simulated");
                ensure!(
                    crate::memory::find(address).is_err(),
                    InvalidValue,
                    "tensor {id} must be on the host"
                );
                // SAFETY: the caller's promise.
                let bits = unsafe { *(address as *const i32) };
                let value = if tensor.is_integer { bits as f32 } else { f32::from_bits(bits as u32) };
                by_value.insert(*id, vec![value]);
            } else {
                addresses.insert(*id, address);
            }
        }
        let is_exact = addresses.len() + by_value.len() == pack.pointers.len();
        ensure!(
            is_exact,
            InvalidValue,
            "the pack has a pointer for a tensor that is virtual, or not in the graph"
        );
        let is_aligned = engine.workspace_bytes() == 0 || pack.workspace.is_multiple_of(256);
        ensure!(is_aligned, InvalidValue, "the workspace is not aligned to 256 bytes");
        Ok(Self { engine: engine.clone(), addresses, by_value, workspace: pack.workspace })
    }

    pub fn evaluate(&self, memory: &mut Memory) -> Result {
        let graph = &self.engine.graph;
        let mut values = self.by_value.clone();
        for operation in &graph.operations {
            if matches!(operation, Operation::Convolution(convolution) if convolution.beta != 0.0) {
                values.insert(operation.result().id, self.read(operation.result(), memory)?);
            }
        }
        // An engine may write its workspace and its results before it has read its operands, so none may overlap.
        if self.engine.workspace_bytes() > 0 {
            let scratch = memory.mark_unwritten(self.workspace, self.engine.workspace_bytes());
            scratch.map_err(|fault| fault.at("the workspace"))?;
        }
        let outputs = || graph.results().filter(|result| !result.is_virtual);
        for output in outputs() {
            self.visit(output, |address| memory.mark_unwritten(address, output.element_bytes()))?;
        }
        for operand in graph.operands().filter(|&operand| graph.results().all(|result| result != operand)) {
            if let Entry::Vacant(unread) = values.entry(operand.id) {
                unread.insert(self.read(operand, memory)?);
            }
        }

        for operation in &graph.operations {
            values.insert(operation.result().id, compute(&self.engine, operation, &values));
        }

        for output in outputs() {
            let mut bits =
                values[&output.id].iter().map(|&value| output.format.nearest(value.into()).to_le_bytes());
            self.visit(output, |address| {
                memory.write(address, &bits.next().unwrap_or_default()[..output.element_bytes()])
            })?;
        }
        match self.engine.workspace_bytes() {
            0 => Ok(()),
            bytes => memory.mark_unwritten(self.workspace, bytes),
        }
    }

    /// Gives the address of each element in turn. Gaps between them are never touched.
    fn visit(&self, tensor: &Tensor, mut element: impl FnMut(u64) -> Result) -> Result {
        let (start, strides) = (self.addresses[&tensor.id], channels_last(&tensor.strides, 0));
        let offset =
            |point: Axes| point.iter().zip(strides).map(|(at, stride)| at * stride).sum::<i64>() as u64;
        points(channels_last(&tensor.shape, 1))
            .try_for_each(|point| element(start + offset(point) * tensor.element_bytes() as u64))
            .map_err(|fault| fault.at(format_args!("tensor {}", tensor.id)))
    }

    fn read(&self, tensor: &Tensor, memory: &mut Memory) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(tensor.len());
        self.visit(tensor, |address| {
            let mut bits = [0; 8];
            memory.read(address, &mut bits[..tensor.element_bytes()])?;
            values.push(tensor.format.value(u64::from_le_bytes(bits)) as f32);
            Ok(())
        })?;
        Ok(values)
    }
}
