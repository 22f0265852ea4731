//! Normalisation, spelled once for every front end. The rule `norm` brings other spellings to this one.

use einfuse_core::Func;

use super::{Builder, Value};
use crate::Result;

/// Statistics along some axes, which stay in them with length 1.
pub struct Moments {
    pub mean: Value,
    /// The tensor less its mean.
    pub centred: Value,
    pub variance: Value,
}

/// These compute in the type that they are given, so a caller widens 16-bit floats first.
impl Builder<'_> {
    pub fn moments(&mut self, x: &Value, axes: &[usize]) -> Result<Moments> {
        let mean = self.mean(x, axes)?;
        let centred = self.binary(Func::Sub, x, &mean)?;
        Ok(Moments { variance: self.mean_square(&centred, axes)?, mean, centred })
    }

    /// `1 / √(variance + epsilon)`.
    pub fn inverse_deviation(&mut self, variance: &Value, epsilon: f64) -> Result<Value> {
        let padded = self.with_scalar(Func::Add, variance, epsilon)?;
        let (one, deviation) = (self.scalar(variance.dtype, 1.0), self.unary(Func::Sqrt, &padded)?);
        self.binary(Func::Div, &one, &deviation)
    }

    /// `x / √(mean x² + epsilon)` along `axes`, with one division for each row.
    pub fn rms_norm(&mut self, x: &Value, axes: &[usize], epsilon: f64) -> Result<Value> {
        let mean_square = self.mean_square(x, axes)?;
        let inverse = self.inverse_deviation(&mean_square, epsilon)?;
        self.binary(Func::Mul, x, &inverse)
    }

    /// The RMS norm of `x` less its mean.
    pub fn layer_norm(&mut self, x: &Value, axes: &[usize], epsilon: f64) -> Result<Value> {
        let centred = self.moments(x, axes)?.centred;
        self.rms_norm(&centred, axes, epsilon)
    }

    fn mean_square(&mut self, x: &Value, axes: &[usize]) -> Result<Value> {
        let squares = self.binary(Func::Mul, x, x)?;
        self.mean(&squares, axes)
    }
}
