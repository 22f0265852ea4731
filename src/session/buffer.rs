//! Memory that runs write in place, on the host or on a GPU.

use std::sync::Arc;

use einfuse_runtime::{DeviceBuffer, HostBuffer, Input, Lease, Memory as _, Output, Rows};

use crate::session::backend::Engine;
use crate::tensor::{Storage, byte_count};
use crate::{DType, Error, Result, Tensor};

/// A row-major array that starts as zeros.
pub struct Buffer {
    pub dtype: DType,
    pub shape: Vec<usize>,
    memory: Memory,
}

enum Memory {
    Host(HostBuffer),
    Device(Box<dyn DeviceBuffer>),
}

/// A row-major array to copy from.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    pub memory: Input<'a>,
    pub shape: &'a [usize],
}

/// A box of elements that starts at the origin of two arrays, but for one axis.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub shape: &'a [usize],
    /// That axis, and where on it the box starts in the source and in the target.
    pub shift: Option<(usize, [usize; 2])>,
}

impl<'a> Array<'a> {
    pub fn of(tensor: &'a Tensor) -> Self {
        let memory = match &tensor.0 {
            Storage::Host(host) => Input::Host(host.bytes()),
            Storage::Cuda { buffer, .. } => buffer.as_input(),
        };
        Self { memory, shape: tensor.shape() }
    }
}

impl Buffer {
    pub fn new(engine: &Engine, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = byte_count(dtype, shape)?;
        let memory = match engine.backend.memory() {
            Some(device) => Memory::Device(device.allocate(bytes.max(1))?),
            None => Memory::Host(HostBuffer::new(bytes)?),
        };
        Ok(Self { dtype, shape: shape.into(), memory })
    }

    pub fn bytes(&self) -> usize {
        match &self.memory {
            Memory::Host(memory) => memory.capacity(),
            Memory::Device(memory) => memory.capacity(),
        }
    }

    pub fn as_array(&self) -> Array<'_> {
        let memory = match &self.memory {
            Memory::Host(memory) => Input::Host(memory.as_ref()),
            Memory::Device(memory) => Input::Device(memory.as_ref()),
        };
        Array { memory, shape: &self.shape }
    }

    pub fn as_output(&mut self) -> Output<'_> {
        match &mut self.memory {
            Memory::Host(memory) => Output::Host(memory.as_mut()),
            Memory::Device(memory) => Output::Device(memory.as_mut()),
        }
    }

    pub fn into_tensor(self) -> Result<Tensor> {
        let Self { dtype, shape, memory } = self;
        match memory {
            Memory::Host(memory) => Tensor::from_bytes(dtype, shape, memory),
            Memory::Device(memory) => {
                Ok(Tensor(Storage::Cuda { dtype, shape, buffer: Arc::new(Lease::unpooled(memory)) }))
            }
        }
    }

    /// Copies from an array on the same device, in as few copies of rows as it takes. On a GPU it does not wait.
    pub fn copy(&mut self, from: Array, block: Block) -> Result<()> {
        if block.shape.contains(&0) {
            return Ok(());
        }
        // From the innermost axis outwards: the bytes that lie together in both arrays, and then the loops around them.
        let (mut bytes, mut loops) = (self.dtype.size(), Vec::<(usize, [usize; 2])>::new());
        let (mut strides, mut start) = ([bytes; 2], [0; 2]);
        for (axis, &count) in block.shape.iter().enumerate().rev() {
            match loops.last_mut() {
                _ if count == 1 => {}
                None if strides == [bytes; 2] => bytes *= count,
                Some((inner, steps)) if strides == steps.map(|step| step * *inner) => *inner *= count,
                _ => loops.push((count, strides)),
            }
            if let Some((_, at)) = block.shift.filter(|shift| shift.0 == axis) {
                start = [0, 1].map(|side| at[side] * strides[side]);
            }
            strides = [strides[0] * from.shape[axis], strides[1] * self.shape[axis]];
        }
        let (count, pitches) = loops.first().copied().unwrap_or((1, [bytes; 2]));
        let starts = loops.iter().skip(1).fold(vec![start], |starts, &(count, steps)| {
            let along =
                |[from, to]: [usize; 2]| (0..count).map(move |n| [from + n * steps[0], to + n * steps[1]]);
            starts.into_iter().flat_map(along).collect()
        });
        starts.into_iter().try_for_each(|at| {
            self.copy_rows(
                from.memory,
                Rows { count, bytes, from: (at[0], pitches[0]), to: (at[1], pitches[1]) },
            )
        })
    }

    fn copy_rows(&mut self, from: Input, rows: Rows) -> Result<()> {
        match (&mut self.memory, from) {
            (Memory::Device(to), Input::Device(from)) => to.copy_from(from, rows)?,
            (Memory::Host(to), Input::Host(from)) => {
                for row in 0..rows.count {
                    let [source, target] = [rows.from, rows.to].map(|(start, pitch)| start + row * pitch);
                    to.as_mut()[target..][..rows.bytes].copy_from_slice(&from[source..][..rows.bytes]);
                }
            }
            _ => return Err(Error::Device("a tensor is not on its session's device".into())),
        }
        Ok(())
    }
}
