//! What each operation computes.

use std::collections::HashMap;

use super::engines::Engine;
use super::objects::Tensor;
use super::operations::{Convolution, Operation, Pointwise, Window};
use crate::fault::{Result, fail};
use crate::isa::rounding::Format;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Add,
    Mul,
    Sqrt,
    Div,
    Sub,
    Abs,
    Ceil,
    Exp,
    Floor,
    Log,
    Neg,
    Erf,
    Identity,
    Relu,
    Tanh,
    Sigmoid,
    Gelu,
    GeluTanh,
    Greater,
    AtLeast,
    Select,
    /// An element's position in its matrix, as is the next.
    Row,
    Column,
}

impl Function {
    /// From a `cudnnPointwiseMode_t`.
    pub fn numbered(mode: i64, axis: Option<i64>) -> Result<Self> {
        Ok(match mode {
            0 => Self::Add,
            1 => Self::Mul,
            4 => Self::Sqrt,
            6 => Self::Div,
            9 => Self::Sub,
            10 => Self::Abs,
            11 => Self::Ceil,
            13 => Self::Exp,
            14 => Self::Floor,
            15 => Self::Log,
            16 => Self::Neg,
            20 => Self::Erf,
            21 => Self::Identity,
            100 => Self::Relu,
            101 => Self::Tanh,
            102 => Self::Sigmoid,
            104 => Self::Gelu,
            107 => Self::GeluTanh,
            302 => Self::Greater,
            303 => Self::AtLeast,
            501 if axis == Some(2) => Self::Row,
            501 if axis == Some(3) => Self::Column,
            601 => Self::Select,
            _ => fail!(NotSupported, "pointwise mode {mode} is not simulated"),
        })
    }

    pub fn arity(self) -> usize {
        match self {
            Self::Select => 3,
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Greater | Self::AtLeast => 2,
            _ => 1,
        }
    }

    fn apply(self, [x, b, condition]: [f32; 3], point: Axes) -> f32 {
        match self {
            Self::Add => x + b,
            Self::Sub => x - b,
            Self::Mul => x * b,
            Self::Div => x / b,
            Self::Greater => (x > b).into(),
            Self::AtLeast => (x >= b).into(),
            Self::Select if condition == 0.0 => b,
            Self::Row => point[2] as f32,
            Self::Column => point[3] as f32,
            Self::Sqrt => x.sqrt(),
            Self::Abs => x.abs(),
            Self::Ceil => x.ceil(),
            Self::Floor => x.floor(),
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Neg => -x,
            Self::Erf => libm::erff(x),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Gelu => 0.5 * x * (1.0 + libm::erff(x * std::f32::consts::FRAC_1_SQRT_2)),
            Self::GeluTanh => 0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044715 * x * x * x)).tanh()),
            Self::Relu if x < 0.0 => 0.0,
            Self::Relu | Self::Identity | Self::Select => x,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fold {
    Sum,
    /// Passes over a NaN, as the GPU's instruction does.
    Max,
}

impl Fold {
    /// From a `cudnnReduceTensorOp_t`.
    pub fn numbered(operator: i64) -> Result<Self> {
        match operator {
            0 => Ok(Self::Sum),
            3 => Ok(Self::Max),
            _ => fail!(NotSupported, "reduction {operator} is not simulated"),
        }
    }
}

/// Images, three spatial axes, and channels. Values are held row-major along these, whatever a tensor's strides.
pub type Axes = [i64; 5];

pub fn channels_last(per_axis: &[i64], absent: i64) -> Axes {
    let mut axes = [per_axis[0], absent, absent, absent, per_axis[1]];
    axes[6 - per_axis.len()..4].copy_from_slice(&per_axis[2..]);
    axes
}

/// Every position in a shape, in row-major order.
pub fn points<const N: usize>(shape: [i64; N]) -> impl Iterator<Item = [i64; N]> {
    std::iter::successors(Some([0; N]), move |&(mut point)| {
        let axis = (0..N).rfind(|&axis| point[axis] + 1 < shape[axis])?;
        point[axis] += 1;
        point[axis + 1..].fill(0);
        Some(point)
    })
}

/// The row-major position of a point. An axis of length 1 is broadcast.
fn position(shape: Axes, point: Axes) -> usize {
    shape.iter().zip(point).fold(0, |outer, (&length, at)| outer * length + at.min(length - 1)) as usize
}

fn rounded(format: Format, value: f32) -> f32 {
    if format == Format::F32 { value } else { format.value(format.nearest(value.into())) as f32 }
}

/// By unique id. A convolution with a β finds the old result here too.
pub type Values = HashMap<i64, Vec<f32>>;

/// The result, rounded to its type.
pub fn compute(engine: &Engine, operation: &Operation, values: &Values) -> Vec<f32> {
    let of = |tensor: &Tensor| (&values[&tensor.id][..], channels_last(&tensor.shape, 1));
    let y = operation.result();
    let y_shape = channels_last(&y.shape, 1);
    let results: Vec<f32> = match operation {
        Operation::Convolution(convolution @ Convolution { alpha, beta, .. }) => {
            let old = |at: usize| if *beta == 0.0 { 0.0 } else { beta * of(y).0[at] };
            let sums = convolve(engine, convolution, [0, 1].map(|n| of(operation.operands()[n]).0));
            sums.into_iter().enumerate().map(|(at, sum)| alpha * sum + old(at)).collect()
        }
        Operation::Pointwise(Pointwise { function, x, b, condition, scales, .. }) => {
            let operands = [x, b.as_ref().unwrap_or(x), condition.as_ref().unwrap_or(x)].map(of);
            // cuDNN does not promise that a ReLU keeps a NaN.
            let is_lossy =
                *function == Function::Relu && crate::settings::get("CUDNN").as_deref() == Some("lossy");
            let result = |point| {
                let [x, b, condition] = operands.map(|(values, shape)| values[position(shape, point)]);
                let x = if is_lossy && x.is_nan() { 0.0 } else { x };
                function.apply([scales[0] * x, scales[1] * b, condition], point)
            };
            points(y_shape).map(result).collect()
        }
        Operation::Matmul { a, b, .. } => {
            let narrow = |&value: &f32| rounded(engine.operands, value);
            let [(a, a_shape), (b, b_shape)] =
                [a, b].map(of).map(|(values, shape)| (Vec::from_iter(values.iter().map(narrow)), shape));
            let sum = |[batch, _, row, column, head]: Axes| {
                let left =
                    a[position(a_shape, [batch, 0, row, 0, head])..].iter().step_by(a_shape[4] as usize);
                let start = position(b_shape, [batch, 0, 0, column, head / (a_shape[4] / b_shape[4])]);
                let right = b[start..].iter().step_by((b_shape[3] * b_shape[4]) as usize);
                left.zip(right).take(a_shape[3] as usize).map(|(a, b)| a * b).sum::<f32>()
            };
            points(y_shape).map(sum).collect()
        }
        Operation::Reduction { fold, x, .. } => {
            let (x, x_shape) = of(x);
            let run: Axes = std::array::from_fn(|n| x_shape[n] / y_shape[n]);
            let result = |point: Axes| {
                let term =
                    |step: Axes| x[position(x_shape, std::array::from_fn(|n| point[n] * run[n] + step[n]))];
                match fold {
                    Fold::Sum => points(run).map(term).sum(),
                    Fold::Max => points(run).map(term).fold(f32::NEG_INFINITY, f32::max),
                }
            };
            points(y_shape).map(result).collect()
        }
        Operation::Transpose { x, .. } => {
            let (x, x_shape) = of(x);
            let swapped = |[batch, _, row, column, head]: Axes| [batch, 0, column, row, head];
            points(y_shape).map(|point| x[position(x_shape, swapped(point))]).collect()
        }
    };
    results.into_iter().map(|result| rounded(y.format, result)).collect()
}

fn convolve(engine: &Engine, convolution: &Convolution, operands: [&[f32]; 2]) -> Vec<f32> {
    let Convolution { x, w, y, windows, finds_filter, .. } = convolution;
    let sum_format = if engine.rounds_sums { x.format } else { Format::F32 };
    let [image, second] = operands
        .map(|values| values.iter().map(|&value| rounded(engine.operands, value)).collect::<Vec<_>>());
    let mut slides = [Window { stride: 1, dilation: 1, before: 0, after: 0 }; 3];
    slides[3 - windows.len()..].copy_from_slice(windows);
    let [x_shape, w_shape, y_shape] = [x, w, y].map(|tensor| channels_last(&tensor.shape, 1));
    let (channels, outputs_in_group) = (w_shape[4], y_shape[4] / convolution.groups());

    let mut sums = vec![0.0; if *finds_filter { w.len() } else { y.len() }];
    for (in_y, [n, spatial @ .., k]) in points(y_shape).enumerate() {
        for tap in points([w_shape[1], w_shape[2], w_shape[3]]) {
            let pixel = [0, 1, 2]
                .map(|i| spatial[i] * slides[i].stride + tap[i] * slides[i].dilation - slides[i].before);
            if (0..3).any(|i| !(0..x_shape[i + 1]).contains(&pixel[i])) {
                continue;
            }
            let in_x = position(x_shape, [n, pixel[0], pixel[1], pixel[2], k / outputs_in_group * channels]);
            let in_w = position(w_shape, [k, tap[0], tap[1], tap[2], 0]);
            for (value, in_w) in image[in_x..][..channels as usize].iter().zip(in_w..) {
                let (read, written) = if *finds_filter { (in_y, in_w) } else { (in_w, in_y) };
                sums[written] = rounded(sum_format, sums[written] + value * second[read]);
            }
        }
    }
    sums
}
