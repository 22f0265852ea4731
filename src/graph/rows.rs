//! Operations along an axis.

use einfuse_ir::{self as ir, Builder};
use einfuse_plan::Reduction;

use super::{Value, resolve};

/// Each reduction removes its axis; [`unsqueeze`](Value::unsqueeze) puts it back for broadcasting.
impl Value {
    /// The sum along an axis.
    #[track_caller]
    pub fn sum(&self, axis: isize) -> Self {
        self.reduce("sum", axis, |builder, x, axes| builder.reduce(Reduction::Sum, x, axes))
    }

    /// The mean along an axis.
    #[track_caller]
    pub fn mean(&self, axis: isize) -> Self {
        self.reduce("mean", axis, |builder, x, axes| builder.mean(x, axes))
    }

    /// The greatest element along an axis.
    #[track_caller]
    pub fn max(&self, axis: isize) -> Self {
        self.reduce("max", axis, |builder, x, axes| builder.reduce(Reduction::Max, x, axes))
    }

    /// The least element along an axis.
    #[track_caller]
    pub fn min(&self, axis: isize) -> Self {
        self.reduce("min", axis, |builder, x, axes| builder.reduce(Reduction::Min, x, axes))
    }

    /// ln Σ exp x along an axis, without overflow.
    #[track_caller]
    pub fn log_sum_exp(&self, axis: isize) -> Self {
        self.reduce("log_sum_exp", axis, |builder, x, axes| builder.log_sum_exp(x, axes))
    }

    /// The maximum m along an axis, and ln Σ exp(x − m).
    ///
    /// Their sum is the log-sum-exp, but rounding it loses the second when m is large.
    #[track_caller]
    pub fn softmax_stats(&self, axis: isize) -> (Self, Self) {
        (
            self.max(axis),
            self.reduce("softmax_stats", axis, |builder, x, axes| Ok(builder.softmax_stats(x, axes)?.1)),
        )
    }

    /// exp x / Σ exp x along an axis, without overflow.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Self {
        self.unary("softmax", move |builder, x| builder.softmax(x, &[resolve(axis, x.rank())?]))
    }

    /// x − ln Σ exp x along an axis, without overflow.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Self {
        self.unary("log_softmax", move |builder, x| builder.log_softmax(x, &[resolve(axis, x.rank())?]))
    }

    /// The running sum along an axis, each element included.
    #[track_caller]
    pub fn cumulative_sum(&self, axis: isize) -> Self {
        self.unary("cumulative_sum", move |builder, x| {
            builder.scan(Reduction::Sum, x, resolve(axis, x.rank())?)
        })
    }

    /// The `i64` positions that sort an axis in rising order. Equal elements keep their order, and NaN comes last.
    #[track_caller]
    pub fn argsort(&self, axis: isize) -> Self {
        self.unary("argsort", move |builder, x| {
            let axis = resolve(axis, x.rank())?;
            builder.sort(x, axis, &x.shape[axis], false)
        })
    }

    /// (x − mean) / √(variance + `epsilon`) along the last axis. Multiply and add for a weight and a bias.
    #[track_caller]
    pub fn layer_norm(&self, epsilon: f64) -> Self {
        self.unary("layer_norm", move |builder, x| normalise(builder, x, true, epsilon))
    }

    /// x / √(mean of x² + `epsilon`) along the last axis.
    #[track_caller]
    pub fn rms_norm(&self, epsilon: f64) -> Self {
        self.unary("rms_norm", move |builder, x| normalise(builder, x, false, epsilon))
    }

    #[track_caller]
    fn reduce(
        &self,
        operator: &'static str,
        axis: isize,
        fold: fn(&mut Builder, &ir::Value, &[usize]) -> ir::Result<ir::Value>,
    ) -> Self {
        self.unary(operator, move |builder, x| {
            let (axis, mut shape) = (resolve(axis, x.rank())?, x.shape.clone());
            shape.remove(axis);
            let folded = fold(builder, x, &[axis])?;
            builder.reshape(&folded, &shape)
        })
    }
}

fn normalise(builder: &mut Builder, x: &ir::Value, centre: bool, epsilon: f64) -> ir::Result<ir::Value> {
    let (last, wide) = ([resolve(-1, x.rank())?], builder.cast(x, x.dtype.computed())?);
    let norm = if centre { Builder::layer_norm } else { Builder::rms_norm };
    let normalised = norm(builder, &wide, &last, epsilon)?;
    builder.cast(&normalised, x.dtype)
}
