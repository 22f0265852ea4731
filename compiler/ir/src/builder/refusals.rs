//! Values that make a run fail, each by way of a lookup out of range.

use einfuse_core::{DType, Dim, Fault, Func, Scalar};

use super::{Builder, Value};
use crate::{Result, ensure};

impl Builder<'_> {
    /// Positions that do not count from the end: a lookup refuses a negative one.
    pub fn unwrapped(&mut self, positions: &Value) -> Result<Value> {
        ensure!(positions.dtype.is_integer(), "positions must be integers, not {}", positions.dtype);
        let wide = self.cast(positions, DType::I64)?;
        let mark = self.full(DType::I64, Scalar::Int(Fault::MARK), &[])?;
        let marked = self.binary(Func::Add, &wide, &mark)?;
        let is_negative = self.with_scalar(Func::Lt, &wide, 0.0)?;
        self.select(&is_negative, &marked, &wide)
    }

    /// `x`, unless it holds an integer 0: a run that needs that element fails.
    pub fn divisor(&mut self, x: &Value) -> Result<Value> {
        if !x.dtype.is_integer() {
            return Ok(x.clone());
        }
        let is_zero = self.with_scalar(Func::Eq, x, 0.0)?;
        let is_zero = self.cast(&is_zero, DType::I64)?;
        let mark = self.full(DType::I64, Scalar::Int(Fault::MARK), &[])?;
        let position = self.binary(Func::Mul, &is_zero, &mark)?;
        let table = self.full(x.dtype, Scalar::Int(1), &[1.into()])?;
        let one = self.take(&table, 0, &position)?;
        self.binary(Func::Mul, x, &one)
    }

    /// `lengths`, unless one is negative or more than the frames: a run that needs that element fails.
    pub fn sequence_lengths(&mut self, lengths: &Value, frames: &Dim) -> Result<Value> {
        ensure!(lengths.dtype == DType::I32, "the lengths of sequences must be i32, not {}", lengths.dtype);
        let (wide, most) = (self.cast(lengths, DType::I64)?, self.length(frames));
        let (is_negative, is_long) =
            (self.with_scalar(Func::Lt, &wide, 0.0)?, self.binary(Func::Lt, &most, &wide)?);
        let is_wrong = self.binary(Func::Or, &is_negative, &is_long)?;
        let mark = self.full(DType::I64, Scalar::Int(Fault::LENGTH_MARK), &[])?;
        let marked = self.binary(Func::Add, &wide, &mark)?;
        let position = self.select(&is_wrong, &marked, &wide)?;
        let table = self.full(DType::I32, Scalar::Int(1), &[frames + 1])?;
        let one = self.take(&table, 0, &position)?;
        self.binary(Func::Mul, lengths, &one)
    }
}
