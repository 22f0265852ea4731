//! One tensor of a state.

use einfuse_runtime::Output;

use crate::session::backend::Engine;
use crate::session::buffer::{Array, Block, Buffer};
use crate::tensor::byte_count;
use crate::{DType, Result, Tensor};

/// What the latest run did to a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// Nothing has given it a value. Each run that starts from here works out its shape anew.
    Unset,
    /// It was appended to along this axis.
    Appended(usize),
    Kept,
    Replaced,
}

pub struct Slot {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub change: Change,
    contents: Contents,
    /// The buffer that the last reordering left behind, for the next. It is zero wherever the present one must be.
    spare: Option<Buffer>,
}

/// Always on the session's device.
enum Contents {
    /// For a plan that takes it as an ordinary input, and gives a new one.
    Tensor(Tensor),
    /// For a plan that writes in place. The tensor lies at its origin, and the rest is zeros.
    Buffer(Buffer),
}

/// What undoes a run's effect on a slot, apart from any overwrites.
pub struct Snapshot {
    shape: Vec<usize>,
    change: Change,
    tensor: Option<Tensor>,
}

impl Slot {
    pub fn unset(engine: &Engine, dtype: DType, shape: Vec<usize>) -> Result<Self> {
        let contents = Contents::Tensor(Buffer::new(engine, dtype, &shape)?.into_tensor()?);
        Ok(Self { dtype, shape, change: Change::Unset, contents, spare: None })
    }

    /// The tensor must be on the engine's device.
    pub fn holding(tensor: Tensor, change: Change) -> Self {
        let (dtype, shape) = (tensor.dtype(), tensor.shape().into());
        Self { dtype, shape, change, contents: Contents::Tensor(tensor), spare: None }
    }

    /// `None` if it lies in a buffer.
    pub fn tensor(&self) -> Option<&Tensor> {
        if let Contents::Tensor(tensor) = &self.contents { Some(tensor) } else { None }
    }

    pub fn as_array(&self) -> Array<'_> {
        match &self.contents {
            Contents::Buffer(buffer) => buffer.as_array(),
            Contents::Tensor(tensor) => Array { shape: &self.shape, ..Array::of(tensor) },
        }
    }

    /// `None` unless it lies in a buffer.
    pub fn as_output(&mut self) -> Option<Output<'_>> {
        if let Contents::Buffer(buffer) = &mut self.contents { Some(buffer.as_output()) } else { None }
    }

    /// A copy with no room to spare.
    pub fn to_tensor(&self, engine: &Engine) -> Result<Tensor> {
        self.copied(engine, &self.shape)?.into_tensor()
    }

    pub fn try_clone(&self, engine: &Engine) -> Result<Self> {
        let contents = match &self.contents {
            Contents::Tensor(tensor) => Contents::Tensor(tensor.clone()),
            Contents::Buffer(buffer) => Contents::Buffer(self.copied(engine, &buffer.shape)?),
        };
        Ok(Self { shape: self.shape.clone(), contents, spare: None, ..*self })
    }

    /// Puts it in a buffer of this shape, or with none makes it a tensor, unless it is so already.
    pub fn arrange(&mut self, engine: &Engine, room: Option<&[usize]>) -> Result<()> {
        self.contents = match (&self.contents, room) {
            (Contents::Tensor(_), None) => return Ok(()),
            (Contents::Buffer(buffer), Some(room)) if buffer.shape == room => return Ok(()),
            (_, None) => Contents::Tensor(self.to_tensor(engine)?),
            (_, Some(room)) => Contents::Buffer(self.copied(engine, room)?),
        };
        self.spare = None;
        Ok(())
    }

    /// Shortens it along an axis. `zeros` is a buffer that the slots of a state share for that.
    pub fn cut(
        &mut self,
        engine: &Engine,
        axis: usize,
        length: usize,
        zeros: &mut Option<Buffer>,
    ) -> Result<()> {
        let (room, mut removed) = (self.as_array().shape.to_vec(), self.shape.clone());
        removed[axis] -= length;
        if removed[axis] == 0 {
            return Ok(());
        }
        self.arrange(engine, Some(&room))?;
        let bytes = byte_count(self.dtype, &removed)?;
        let zeros = match zeros.take().filter(|zeros| zeros.bytes() >= bytes) {
            Some(enough) => zeros.insert(enough),
            None => zeros.insert(Buffer::new(engine, self.dtype, &removed)?),
        };
        if let Contents::Buffer(buffer) = &mut self.contents {
            let from = Array { shape: &removed, ..zeros.as_array() };
            buffer.copy(from, Block { shape: &removed, shift: Some((axis, [0, length])) })?;
        }
        (self.shape[axis], self.spare) = (length, None);
        Ok(())
    }

    /// A slot with the entries at these positions of an axis, for [`adopt`](Self::adopt).
    pub fn gathered(&mut self, engine: &Engine, axis: usize, positions: &[usize]) -> Result<Self> {
        let (mut room, mut entry) = (self.as_array().shape.to_vec(), self.shape.clone());
        (room[axis], entry[axis]) = (positions.len(), 1);
        let spare = self.spare.take().filter(|spare| spare.shape == room);
        let mut buffer = spare.map_or_else(|| Buffer::new(engine, self.dtype, &room), Ok)?;
        for (to, &from) in positions.iter().enumerate() {
            buffer.copy(self.as_array(), Block { shape: &entry, shift: Some((axis, [from, to])) })?;
        }
        let contents = match self.contents {
            Contents::Tensor(_) => Contents::Tensor(buffer.into_tensor()?),
            Contents::Buffer(_) => Contents::Buffer(buffer),
        };
        entry[axis] = positions.len();
        Ok(Self { shape: entry, contents, spare: None, ..*self })
    }

    pub fn adopt(&mut self, gathered: Self) {
        if let Contents::Buffer(old) = std::mem::replace(self, gathered).contents {
            self.spare = Some(old);
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot { shape: self.shape.clone(), change: self.change, tensor: self.tensor().cloned() }
    }

    pub fn revert(&mut self, engine: &Engine, to: Snapshot, zeros: &mut Option<Buffer>) -> Result<()> {
        let grown = to.shape.iter().zip(&self.shape).position(|(before, after)| before != after);
        match (to.tensor, grown) {
            (Some(tensor), _) => *self = Self::holding(tensor, to.change),
            _ if to.shape.contains(&0) || to.change == Change::Unset => {
                *self = Self::unset(engine, self.dtype, to.shape)?
            }
            (None, Some(axis)) => self.cut(engine, axis, to.shape[axis], zeros)?,
            _ => {}
        }
        self.change = to.change;
        Ok(())
    }

    fn copied(&self, engine: &Engine, room: &[usize]) -> Result<Buffer> {
        let mut buffer = Buffer::new(engine, self.dtype, room)?;
        buffer.copy(self.as_array(), Block { shape: &self.shape, shift: None })?;
        Ok(buffer)
    }
}
