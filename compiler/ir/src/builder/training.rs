//! Weights that are trained, random numbers and dropout.

use einfuse_core::{Affine, DType, Dim, Func, Scalar, Symbol, Tensor};

use super::{Builder, Value};
use crate::{Result, ensure};

/// The input that random numbers are drawn from: one `u64`, which should be well mixed and new for each run.
pub const SEED_INPUT: &str = "einfuse.seed";

/// The increment and the two mixing rounds of SplitMix64. Its last shift is left out, as it keeps the top bits.
const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
const ROUNDS: [(u64, u64); 2] = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)];
/// Streams lie this many draws apart, which is more than a tensor's elements.
const STREAM_LENGTH: u64 = 1 << 48;

impl Builder<'_> {
    /// A named weight: a constant, or an input that starts with this value if it is being trained.
    pub fn weight(&mut self, name: Symbol, tensor: &Tensor) -> Result<Value> {
        if !self.request.trained.contains(&name) {
            return Ok(self.constant(tensor));
        }
        let shape: Vec<Dim> = tensor.shape().iter().map(|&extent| Dim::new(extent as i64)).collect();
        if self.graph.parameters.iter().all(|parameter| parameter.0 != name) {
            self.graph.parameters.push((name, tensor.clone()));
            return self.input(name, tensor.dtype(), &shape);
        }
        self.input_once(name, tensor.dtype(), &shape)
    }

    /// Uniform `u64`s, whose top bits are the best mixed.
    ///
    /// Each is a function of the seed, the stream and its position alone. So it is the same on every device and in the
    /// backward pass, and need not be stored. Give each use its own stream.
    pub fn random_bits(&mut self, shape: &[Dim], stream: u64) -> Result<Value> {
        self.check_shape(shape)?;
        let seed = self.input_once(Symbol::new(SEED_INPUT), DType::U64, &[])?;
        let start =
            self.with_bits(Func::Add, &seed, stream.wrapping_mul(STREAM_LENGTH).wrapping_mul(GOLDEN_GAMMA))?;
        let position = self.index(shape, &Affine::row_major(shape.iter().enumerate()))?;
        let counter = self.cast(&position, DType::U64)?;
        let advance = self.with_bits(Func::Mul, &counter, GOLDEN_GAMMA)?;
        let mut state = self.binary(Func::Add, &start, &advance)?;
        for (shift, multiplier) in ROUNDS {
            let shifted = self.with_bits(Func::Shr, &state, shift)?;
            let mixed = self.binary(Func::Xor, &state, &shifted)?;
            state = self.with_bits(Func::Mul, &mixed, multiplier)?;
        }
        Ok(state)
    }

    /// Zeroes each element with this probability, by [`random_bits`](Self::random_bits), and scales the rest to keep
    /// the mean.
    pub fn dropout(&mut self, x: &Value, probability: f64, stream: u64) -> Result<Value> {
        ensure!(
            (0.0..=1.0).contains(&probability),
            "a dropout probability of {probability} is not from 0 to 1"
        );
        ensure!(x.dtype.is_float(), "dropout is not defined on {}", x.dtype);
        if probability == 0.0 {
            return Ok(x.clone());
        }
        let bits = self.random_bits(&x.shape, stream)?;
        let is_dropped = self.with_bits(Func::Lt, &bits, (probability * 2_f64.powi(64)) as u64)?;
        let scale = if probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 };
        let [zero, scale] = [0.0, scale].map(|number| self.scalar(x.dtype, number));
        let factor = self.select(&is_dropped, &zero, &scale)?;
        self.binary(Func::Mul, x, &factor)
    }

    fn with_bits(&mut self, func: Func, x: &Value, bits: u64) -> Result<Value> {
        let bits = self.full(DType::U64, Scalar::Int(bits as i64), &[])?;
        self.binary(func, x, &bits)
    }

    fn input_once(&mut self, name: Symbol, dtype: DType, shape: &[Dim]) -> Result<Value> {
        match self.graph.inputs.iter().position(|input| input.name == name) {
            Some(position) => Ok(self.value_of_input(position)),
            None => self.input(name, dtype, shape),
        }
    }
}
