//! Joins and splits tensors along an axis, on the session's device and with no plan.

use crate::session::Session;
use crate::session::buffer::{Array, Block, Buffer};
use crate::{Error, Result, Tensor};

/// A stack whose height is not known starts with room for about this many elements, and doubles.
const FIRST_CAPACITY: usize = 1 << 12;

/// What the rounds of a loop leave in one output. Each is copied in at once, so that its own memory serves the next.
pub struct Stack<'a> {
    session: &'a Session,
    axis: i64,
    /// The number of rounds, if that is known.
    pub height: Option<usize>,
    filled: usize,
    buffer: Option<Buffer>,
}

impl<'a> Stack<'a> {
    pub fn new(session: &'a Session, axis: i64, height: Option<usize>) -> Self {
        Self { session, axis, height, filled: 0, buffer: None }
    }

    /// A stack of no known height must be filled in order.
    pub fn put(&mut self, position: usize, tensor: &Tensor) -> Result<()> {
        let axis = resolve(self.axis, tensor.shape().len() + 1)?;
        let entry = tensor.reshape(with_axis(tensor.shape(), axis, 1))?;
        let mut buffer = match self.buffer.take() {
            None => {
                let height = self.height.unwrap_or(FIRST_CAPACITY.div_ceil(tensor.len().max(1)));
                let shape = with_axis(tensor.shape(), axis, height);
                Buffer::new(&self.session.engine, tensor.dtype(), &shape)?
            }
            Some(buffer) if buffer.shape.get(axis) == Some(&position) => {
                self.resized(&buffer, axis, 2 * position)?
            }
            Some(buffer) => buffer,
        };
        place(self.session, &mut buffer, &entry, axis, position)?;
        (self.filled, self.buffer) = (self.filled + 1, Some(buffer));
        Ok(())
    }

    /// `None` if there were no rounds.
    pub fn finish(mut self) -> Result<Option<Tensor>> {
        let Some(buffer) = self.buffer.take() else { return Ok(None) };
        let axis = resolve(self.axis, buffer.shape.len())?;
        let height = self.height.unwrap_or(self.filled);
        let buffer = if buffer.shape[axis] == height { buffer } else { self.resized(&buffer, axis, height)? };
        buffer.into_tensor().map(Some)
    }

    fn resized(&self, old: &Buffer, axis: usize, height: usize) -> Result<Buffer> {
        let mut shape = old.shape.clone();
        shape[axis] = height;
        let mut new = Buffer::new(&self.session.engine, old.dtype, &shape)?;
        shape[axis] = self.filled;
        new.copy(old.as_array(), Block { shape: &shape, shift: None })?;
        Ok(new)
    }
}

pub fn concat(session: &Session, pieces: &[&Tensor], axis: i64, is_new_axis: bool) -> Result<Tensor> {
    let first = pieces.first().ok_or_else(|| Error::InvalidModel("the sequence is empty".into()))?;
    if is_new_axis {
        let mut stack = Stack::new(session, axis, Some(pieces.len()));
        pieces.iter().enumerate().try_for_each(|(position, piece)| stack.put(position, piece))?;
        return Ok(stack.finish()?.expect("there is a piece"));
    }
    let (axis, mut shape) = (resolve(axis, first.shape().len())?, first.shape().to_vec());
    shape[axis] = pieces.iter().filter_map(|piece| piece.shape().get(axis)).sum();
    let (mut buffer, mut start) = (Buffer::new(&session.engine, first.dtype(), &shape)?, 0);
    for piece in pieces {
        place(session, &mut buffer, piece, axis, start)?;
        start += piece.shape()[axis];
    }
    buffer.into_tensor()
}

/// Without `keeps_axis`, each length must be 1.
pub fn split(
    session: &Session,
    whole: &Tensor,
    axis: usize,
    lengths: &[i64],
    keeps_axis: bool,
) -> Result<Vec<Tensor>> {
    let extent = whole.shape()[axis];
    let total =
        lengths.iter().try_fold(0, |total: usize, &length| total.checked_add(length.try_into().ok()?));
    if total != Some(extent) {
        return Err(Error::InvalidModel(format!("the pieces' lengths do not make up the axis of {extent}")));
    }
    let (whole, mut start) = (session.upload(whole)?, 0);
    let pieces = lengths.iter().map(|&length| {
        let mut shape = whole.shape().to_vec();
        shape[axis] = length as usize;
        let mut piece = Buffer::new(&session.engine, whole.dtype(), &shape)?;
        piece.copy(Array::of(&whole), Block { shape: &shape, shift: Some((axis, [start, 0])) })?;
        start += shape[axis];
        if !keeps_axis {
            piece.shape.remove(axis);
        }
        piece.into_tensor()
    });
    pieces.collect()
}

fn place(session: &Session, buffer: &mut Buffer, piece: &Tensor, axis: usize, start: usize) -> Result<()> {
    let mut others = buffer.shape.iter().zip(piece.shape()).enumerate().filter(|(n, _)| *n != axis);
    let is_alike = (buffer.dtype, buffer.shape.len()) == (piece.dtype(), piece.shape().len());
    if !is_alike || others.any(|(_, (whole, own))| whole != own) {
        let (dtype, shape) = (piece.dtype(), piece.shape());
        return Err(Error::InvalidModel(format!(
            "a tensor of {dtype}{shape:?} cannot be joined along axis {axis} to the earlier ones, which differ from it"
        )));
    }
    let piece = session.upload(piece)?;
    buffer.copy(Array::of(&piece), Block { shape: piece.shape(), shift: Some((axis, [0, start])) })
}

pub fn with_axis(shape: &[usize], axis: usize, extent: usize) -> Vec<usize> {
    [&shape[..axis], &[extent], &shape[axis..]].concat()
}

/// An axis that may count from the end.
pub fn resolve(axis: i64, rank: usize) -> Result<usize> {
    let signed = rank as i64;
    match (-signed..signed).contains(&axis) {
        true => Ok(axis.rem_euclid(signed) as usize),
        false => Err(Error::InvalidModel(format!("axis {axis} does not exist in a tensor of rank {rank}"))),
    }
}
