//! Operations along axes: reductions, softmax, scans and sorts.

use einfuse_core::{Axis, DType, Dim, Func, Reduction, Routine, Scalar, Scan, Sort};

use super::{Builder, Value};
use crate::{Fold, Op, Result, ensure};

/// A tensor transposed so that some of its axes come last, and so form contiguous rows.
struct Rows {
    value: Value,
    order: Vec<Axis>,
    length: Dim,
}

impl Builder<'_> {
    /// Folds along `axes`, which stay in the result with length 1. Booleans take `Max` (any) and `Min` (all).
    pub fn reduce(&mut self, reduction: Reduction, x: &Value, axes: &[usize]) -> Result<Value> {
        ensure!(reduction.func().accepts(x.dtype), "`{}` is not defined on {}", reduction.name(), x.dtype);
        self.fold_along(Fold::Plain(reduction), reduction.identity(x.dtype), x, axes)
    }

    /// The mean along `axes`, which stay in the result with length 1.
    pub fn mean(&mut self, x: &Value, axes: &[usize]) -> Result<Value> {
        // A sum or a count can overflow a 16-bit float where the mean does not.
        let wide = self.cast(x, x.dtype.computed())?;
        let sum = self.reduce(Reduction::Sum, &wide, axes)?;
        let count = self.length(&axes.iter().map(|&axis| &x.shape[axis]).product());
        let count = self.cast(&count, wide.dtype)?;
        let mean = self.binary(Func::Div, &sum, &count)?;
        self.cast(&mean, x.dtype)
    }

    /// `ln Σ exp x` along `axes`, which stay in the result with length 1.
    pub fn log_sum_exp(&mut self, x: &Value, axes: &[usize]) -> Result<Value> {
        ensure!(x.dtype.is_float(), "log-sum-exp is not defined on {}", x.dtype);
        self.fold_along(Fold::LogSumExp, Scalar::Float(f64::NEG_INFINITY), x, axes)
    }

    /// The maximum m and `ln Σ exp(x − m)` along `axes`, which stay in the results with length 1.
    pub fn softmax_stats(&mut self, x: &Value, axes: &[usize]) -> Result<(Value, Value)> {
        let max = self.reduce(Reduction::Max, x, axes)?;
        let shifted = self.binary(Func::Sub, x, &max)?;
        Ok((max, self.log_sum_exp(&shifted, axes)?))
    }

    pub fn log_softmax(&mut self, x: &Value, axes: &[usize]) -> Result<Value> {
        let (max, log_sum) = self.softmax_stats(x, axes)?;
        let shifted = self.binary(Func::Sub, x, &max)?;
        self.binary(Func::Sub, &shifted, &log_sum)
    }

    pub fn softmax(&mut self, x: &Value, axes: &[usize]) -> Result<Value> {
        ensure!(x.dtype.is_float(), "softmax is not defined on {}", x.dtype);
        let Rows { value, order, length } = self.rows(x, axes)?;
        let result = self.add(Op::Softmax(length), &[value.id], x.dtype, value.shape);
        self.untranspose(&result, &order)
    }

    /// The inclusive running fold along an axis.
    pub fn scan(&mut self, reduction: Reduction, x: &Value, axis: usize) -> Result<Value> {
        ensure!(x.dtype != DType::Bool, "a running {} is not defined on bool", reduction.name());
        if x.dtype.is_integer() && self.uniform(x.id) == Some(Scalar::Int(0)) {
            return x.check_axis(axis).map(|()| x.clone());
        }
        let wide = self.cast(x, x.dtype.computed())?;
        let Rows { value, order, length } = self.rows(&wide, &[axis])?;
        let scan = Scan { reduction, rows: value.shape[..x.rank() - 1].iter().product(), columns: length };
        let result = self.routine(Routine::Scan(scan), &[&value], value.shape.clone());
        let result = self.untranspose(&result, &order)?;
        self.cast(&result, x.dtype)
    }

    /// The positions along an axis of its first `count` elements in a stable order, in which NaN is the greatest.
    pub fn sort(&mut self, x: &Value, axis: usize, count: &Dim, is_descending: bool) -> Result<Value> {
        let keys = if x.dtype == DType::Bool { self.cast(x, DType::U8)? } else { x.clone() };
        let Rows { value, order, length } = self.rows(&keys, &[axis])?;
        let fits = self.is_at_most(&Dim::ZERO, count) && self.is_at_most(count, &length);
        ensure!(fits, "{} elements cannot be taken from {}", self.size_of(count), self.size_of(&length));
        let others = &value.shape[..x.rank() - 1];
        let shape = [others, std::slice::from_ref(count)].concat();
        self.check_shape(&shape)?;
        let sort =
            Sort { rows: others.iter().product(), columns: length, count: count.clone(), is_descending };
        let positions = self.routine(Routine::Sort(sort), &[&value], shape);
        self.untranspose(&positions, &order)
    }

    /// A vector that starts with the flat positions of its elements that are not 0, and their count.
    pub fn compact(&mut self, x: &Value) -> Result<(Value, Value)> {
        let len = x.size();
        if x.is_empty() {
            return Ok((self.empty(DType::I32, vec![len]), self.length(&Dim::ZERO)));
        }
        let flags = self.cast(x, DType::Bool)?;
        let both = self.routine(Routine::Compaction(len.clone()), &[&flags], vec![&len + 1]);
        let count = self.slice(&both, 0, &len, &Dim::ONE, 1)?;
        Ok((both, self.cast(&count, DType::I64)?))
    }

    fn fold_along(&mut self, fold: Fold, identity: Scalar, x: &Value, axes: &[usize]) -> Result<Value> {
        let Rows { value, order, length } = self.rows(x, axes)?;
        let mut shape = value.shape;
        shape[x.rank() - axes.len()..].fill(Dim::ONE);
        let result = match length.as_const() {
            Some(0) => self.full(x.dtype, identity, &shape)?,
            Some(1) => return Ok(x.clone()),
            _ => self.add(Op::Reduce(fold, length), &[value.id], x.dtype, shape),
        };
        self.untranspose(&result, &order)
    }

    fn rows(&mut self, x: &Value, axes: &[usize]) -> Result<Rows> {
        for (position, axis) in axes.iter().enumerate() {
            x.check_axis(*axis)?;
            ensure!(!axes[..position].contains(axis), "axis {axis} is named twice");
        }
        let mut order = self.memory_order(x);
        order.sort_by_key(|axis| axes.contains(axis));
        let length = axes.iter().map(|&axis| &x.shape[axis]).product();
        Ok(Rows { value: self.transpose(x, &order)?, order, length })
    }
}
