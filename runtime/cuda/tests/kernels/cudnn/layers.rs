//! Single layers that between them take every route to cuDNN.

use einfuse_compiler::{Compiled, Options, compile_gradients_with};
use einfuse_ir::{Builder, ConvAxis, Result, Value};
use einfuse_plan::{DType, Dim, Func, Math, Symbol, Target};
use einfuse_testkit::{LENGTH, request};

use crate::sketch::random;

#[derive(Clone, Copy, Debug)]
pub enum Finish {
    Nothing,
    Relu,
    BiasRelu,
    /// `0.5·conv − 2·z`.
    Blend,
    /// `relu(conv + bias + z)`.
    Residual,
    /// The same, where `z` has a bias too.
    Shortcut,
    Silu,
    Gelu,
    /// A ReLU with a ceiling, which no graph expresses.
    Clip,
    /// The biased sum in f32, and its ReLU in f16.
    TwoOutputs,
}

#[derive(Clone, Debug)]
pub struct Layer {
    /// Images, channels and pixels. 0 stands for the named dimension.
    pub image: Vec<i64>,
    pub filter: Vec<usize>,
    pub groups: i64,
    pub axis: ConvAxis,
    pub dtype: DType,
    pub precision: Option<Math>,
    /// Of the inputs and outputs.
    pub is_channels_last: bool,
    pub filter_is_input: bool,
    pub finish: Finish,
}

impl Default for Layer {
    fn default() -> Self {
        Self {
            image: vec![2, 8, 5, 6],
            filter: vec![16, 8, 3, 3],
            groups: 1,
            axis: axis(1, 1, (1, 1)),
            dtype: DType::F16,
            precision: None,
            is_channels_last: true,
            filter_is_input: false,
            finish: Finish::BiasRelu,
        }
    }
}

pub fn axis(stride: i64, dilation: i64, padding: (i64, i64)) -> ConvAxis {
    ConvAxis { stride, dilation, padding }
}

impl Layer {
    pub fn compile(&self) -> Compiled {
        super::compile(self.precision, |b| self.emit(b))
    }

    /// With the gradients of the image and the filter.
    pub fn differentiate(&self) -> Compiled {
        let (layer, names) = (Self { filter_is_input: true, ..self.clone() }, ["x", "w"].map(Symbol::new));
        let options = Options { precision: self.precision, ..Options::new(Target::Cuda(80)) };
        compile_gradients_with(&request(3), &options, &names, |b| layer.emit(b)).unwrap()
    }

    pub fn math(&self) -> Math {
        let own = [Math::F16, Math::Bf16, Math::F32, Math::F64]
            .into_iter()
            .find(|math| math.storage() == self.dtype);
        self.precision.or(own).unwrap()
    }

    /// The axes of `[images, channels, pixels…]` in the order that ports have them.
    fn order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.image.len()).collect();
        order[1..].rotate_left(self.is_channels_last.into());
        order
    }

    fn input(&self, b: &mut Builder, name: &str, shape: &[Dim]) -> Result<Value> {
        let order = self.order();
        let stored: Vec<_> = order.iter().map(|&axis| shape[axis].clone()).collect();
        let inverse: Vec<_> =
            (0..order.len()).filter_map(|axis| order.iter().position(|&at| at == axis)).collect();
        let input = b.input(name.into(), self.dtype, &stored)?;
        b.transpose(&input, &inverse)
    }

    fn output(&self, b: &mut Builder, name: &str, value: &Value) -> Result<()> {
        let stored = b.transpose(value, &self.order())?;
        b.output(name.into(), &stored);
        Ok(())
    }

    fn weight(&self, b: &mut Builder, shape: Vec<usize>) -> Value {
        b.constant(&random(self.dtype, shape.iter().product(), shape.len()).reshaped(shape).unwrap())
    }

    fn emit(&self, b: &mut Builder) -> Result<()> {
        let dim =
            |&length: &i64| if length == 0 { b.dim(&Dim::named(LENGTH.into())) } else { Dim::new(length) };
        let shape: Vec<_> = self.image.iter().map(dim).collect();
        let x = self.input(b, "x", &shape)?;
        let w = if self.filter_is_input {
            let shape: Vec<_> = self.filter.iter().map(|&length| Dim::new(length as i64)).collect();
            b.input("w".into(), self.dtype, &shape)?
        } else {
            self.weight(b, self.filter.clone())
        };
        let spatial = shape.len() - 2;
        let conv = b.conv(&x, &w, self.groups, &vec![self.axis; spatial])?;
        let bias = self.weight(b, [&self.filter[..1], &vec![1; spatial]].concat());
        let biased = b.binary(Func::Add, &conv, &bias)?;
        let y = match self.finish {
            Finish::Nothing => conv,
            Finish::Relu => b.with_scalar(Func::Max, &conv, 0.0)?,
            Finish::BiasRelu => b.with_scalar(Func::Max, &biased, 0.0)?,
            Finish::Blend => {
                let z = self.input(b, "z", &conv.shape)?;
                let terms = [b.with_scalar(Func::Mul, &conv, 0.5)?, b.with_scalar(Func::Mul, &z, 2.0)?];
                b.binary(Func::Sub, &terms[0], &terms[1])?
            }
            Finish::Residual | Finish::Shortcut => {
                let mut z = self.input(b, "z", &conv.shape)?;
                if matches!(self.finish, Finish::Shortcut) {
                    let other = b.with_scalar(Func::Mul, &bias, 3.0)?;
                    z = b.binary(Func::Add, &z, &other)?;
                }
                let sum = b.binary(Func::Add, &biased, &z)?;
                b.with_scalar(Func::Max, &sum, 0.0)?
            }
            Finish::Silu => {
                let gate = b.unary(Func::Sigmoid, &biased)?;
                b.binary(Func::Mul, &biased, &gate)?
            }
            Finish::Gelu => {
                let scaled = b.with_scalar(Func::Div, &biased, 2f64.sqrt())?;
                let erf = b.unary(Func::Erf, &scaled)?;
                let gate = b.with_scalar(Func::Add, &erf, 1.0)?;
                let gated = b.binary(Func::Mul, &biased, &gate)?;
                b.with_scalar(Func::Mul, &gated, 0.5)?
            }
            Finish::Clip => {
                let floored = b.with_scalar(Func::Max, &biased, 0.0)?;
                b.with_scalar(Func::Min, &floored, 1.5)?
            }
            Finish::TwoOutputs => {
                let wide = b.cast(&biased, DType::F32)?;
                self.output(b, "sum", &wide)?;
                b.with_scalar(Func::Max, &biased, 0.0)?
            }
        };
        self.output(b, "y", &y)
    }
}

/// Each layer, with how it runs where cuDNN has only precompiled engines.
pub fn precompiled() -> Vec<(Layer, String)> {
    let half = Layer::default;
    let single = || Layer { dtype: DType::F32, ..half() };
    let shaped =
        |image: &[i64], filter: &[usize]| Layer { image: image.into(), filter: filter.into(), ..half() };
    let depthwise = || Layer { groups: 8, ..shaped(&[2, 8, 5, 6], &[8, 1, 3, 3]) };
    let (fused, apart) = ("bias, ReLU in the same call", "a pointwise kernel after it does the epilogue");
    let whole = || format!("f16, channels last; {fused}");
    let packs = |how: &str| format!("{how}; a kernel before it packs an operand");
    let last = |math, finish| format!("{math}, channels last; {finish}");
    vec![
        (half(), whole()),
        (Layer { dtype: DType::Bf16, ..half() }, last("bf16", fused)),
        (single(), last("f32", fused)),
        (Layer { precision: Some(Math::Tf32), ..single() }, last("tf32", fused)),
        (Layer { is_channels_last: false, ..single() }, format!("f32, channels first; {fused}")),
        // Shapes.
        (shaped(&[2, 8, 13], &[16, 8, 4]), whole()),
        (shaped(&[2, 8, 3, 4, 5], &[8, 8, 2, 3, 3]), whole()),
        (shaped(&[1, 3, 9, 7], &[5, 3, 3, 2]), whole()),
        (shaped(&[0, 8, 5, 6], &[16, 8, 3, 3]), whole()),
        (shaped(&[1, 8, 0, 6], &[16, 8, 3, 3]), whole()),
        (Layer { groups: 2, ..shaped(&[2, 16, 5, 6], &[32, 8, 3, 3]) }, whole()),
        (Layer { finish: Finish::Nothing, ..depthwise() }, last("f16", "no epilogue")),
        (depthwise(), last("f16", apart)),
        // Windows.
        (Layer { axis: axis(2, 1, (1, 1)), ..half() }, whole()),
        (Layer { axis: axis(2, 1, (0, 1)), ..half() }, whole()),
        (Layer { axis: axis(1, 2, (4, 0)), ..half() }, whole()),
        (Layer { axis: axis(2, 1, (0, 0)), ..shaped(&[2, 8, 6, 6], &[16, 8, 1, 1]) }, whole()),
        (Layer { axis: axis(1, 1, (-1, 2)), ..half() }, packs(&whole())),
        (Layer { axis: axis(1, 1, (1, -2)), ..half() }, packs(&whole())),
        (Layer { filter_is_input: true, ..half() }, packs(&whole())),
        // Epilogues.
        (Layer { finish: Finish::Nothing, ..half() }, last("f16", "no epilogue")),
        (Layer { finish: Finish::Relu, ..half() }, last("f16", "ReLU in the same call")),
        (Layer { finish: Finish::Blend, ..single() }, last("f32", "residual in the same call")),
        (
            Layer { finish: Finish::Blend, filter_is_input: true, ..half() },
            packs(&last("f16", "residual in the same call")),
        ),
        (Layer { finish: Finish::Residual, ..half() }, last("f16", "residual, bias, ReLU in the same call")),
        (
            Layer { finish: Finish::Shortcut, ..single() },
            last("f32", "residual, bias, ReLU in the same call"),
        ),
        (Layer { finish: Finish::Clip, ..half() }, last("f16", apart)),
        (Layer { finish: Finish::Silu, ..half() }, last("f16", apart)),
        (Layer { finish: Finish::Gelu, ..single() }, last("f32", apart)),
        (Layer { finish: Finish::TwoOutputs, ..half() }, last("f16", apart)),
    ]
}

/// Layers whose epilogues need the engines that cuDNN compiles.
pub fn compiled() -> Vec<Layer> {
    let half = Layer::default;
    let single = |precision| Layer { dtype: DType::F32, precision: Some(precision), ..half() };
    vec![
        Layer { finish: Finish::Silu, ..half() },
        Layer { finish: Finish::Gelu, dtype: DType::Bf16, ..half() },
        Layer { finish: Finish::TwoOutputs, ..single(Math::Tf32) },
        Layer { finish: Finish::Silu, ..single(Math::Tf32) },
    ]
}

/// Layers whose gradients have each kind of window.
pub fn trained() -> Vec<Layer> {
    let bare = || Layer { finish: Finish::Nothing, ..Layer::default() };
    vec![
        Layer { image: vec![0, 8, 5, 6], ..bare() },
        Layer { axis: axis(2, 1, (1, 0)), groups: 2, image: vec![2, 16, 7, 6], ..bare() },
        Layer { axis: axis(1, 2, (2, 2)), dtype: DType::F32, is_channels_last: false, ..bare() },
        Layer { axis: axis(2, 1, (0, 0)), filter: vec![16, 8, 1, 1], ..bare() },
        Layer { groups: 8, image: vec![2, 8, 9], filter: vec![8, 1, 3], dtype: DType::Bf16, ..bare() },
    ]
}
