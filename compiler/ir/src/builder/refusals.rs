//! Values that make a run fail, each by way of a lookup out of range.

use einfuse_core::{DType, Fault, Func, Scalar};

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
}
