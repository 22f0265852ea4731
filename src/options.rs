//! Devices, targets, precisions, and the options that name them.

use std::fmt;
use std::str::FromStr;

use einfuse_compiler::Tf32;
use einfuse_cuda_kernels::OLDEST_CAPABILITY;
use einfuse_plan::Math;

use crate::{Error, Result};

/// Where a [`Session`](crate::Session) runs. It prints and parses as `auto`, `cpu` or `cuda:0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU if it can be used, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The NVIDIA GPU with this number. It never falls back to the CPU.
    Cuda(usize),
}

/// What a [`Plan`](crate::Plan) is made for. It prints and parses as `cpu` or `sm_90`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU by compute capability: 80 for `sm_80`, which is the oldest supported.
    Cuda(u32),
}

/// The operand type of matrix products, and of the stored values that only they read.
///
/// Inputs and outputs keep their declared types. Sums, scores and norms are never narrower than `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// True single precision.
    F32,
    /// Stored as `f32`, and multiplied with a 10-bit mantissa on tensor cores.
    Tf32,
    /// IEEE half precision.
    F16,
    /// The range of `f32`, with a 7-bit mantissa.
    Bf16,
}

/// The steps that are offered to cuDNN on a GPU. Where it is absent or declines, einfuse's own kernel runs.
///
/// It prints and parses as its name in lower case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cudnn {
    /// None.
    Off,
    /// Convolutions, and their gradients.
    #[default]
    Conv,
    /// Attention and its gradients too, wherever cuDNN means the same by them. It compiles a kernel for each new
    /// shape, and the last bits of its gradients differ from run to run.
    All,
}

/// How [`Model::compile`](crate::Model::compile) plans.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CompileOptions {
    target: Option<Target>,
    precision: Option<Precision>,
    tf32: Tf32,
    deterministic: bool,
}

/// How a [`Session`](crate::Session) runs.
#[derive(Clone, Debug)]
#[must_use]
pub struct SessionOptions {
    pub(crate) device: Device,
    pub(crate) precision: Option<Precision>,
    pub(crate) tf32: Tf32,
    pub(crate) threads: usize,
    pub(crate) max_plans: usize,
    pub(crate) dims: Vec<(String, usize)>,
    pub(crate) seed: u64,
    pub(crate) cudnn: Cudnn,
    pub(crate) tune: bool,
    pub(crate) deterministic: bool,
    /// Lets the self-test reach with small problems the kernels that a GPU keeps for large ones.
    pub(crate) multiprocessors: Option<u32>,
    /// Lets the self-test compare overlapping launches with plain ones.
    pub(crate) overlap: bool,
}

impl CompileOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The default is the attached GPU, or else `sm_90`. No target needs its device to be present.
    pub fn target(self, target: impl Into<Option<Target>>) -> Self {
        Self { target: target.into(), ..self }
    }

    /// The default is the model's own.
    pub fn precision(self, precision: impl Into<Option<Precision>>) -> Self {
        Self { precision: precision.into(), ..self }
    }

    pub(crate) fn resolved(&self) -> Result<einfuse_compiler::Options> {
        let target = match self.target.unwrap_or_else(Target::attached).checked()? {
            Target::Cpu => einfuse_plan::Target::Cpu,
            Target::Cuda(capability) => einfuse_plan::Target::Cuda(capability),
        };
        let mut options = einfuse_compiler::Options::new(target);
        options.precision = self.precision.map(Precision::math);
        options.tf32 = self.tf32;
        options.deterministic = self.deterministic;
        Ok(options)
    }
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            precision: None,
            tf32: Tf32::default(),
            threads: 0,
            max_plans: 8,
            dims: Vec::new(),
            seed: 0,
            cudnn: Cudnn::default(),
            tune: false,
            deterministic: false,
            multiprocessors: None,
            overlap: true,
        }
    }
}

impl SessionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The default is [`Device::Auto`].
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The default is the model's own.
    pub fn precision(self, precision: impl Into<Option<Precision>>) -> Self {
        Self { precision: precision.into(), ..self }
    }

    /// How many threads a run on the CPU uses. The default, 0, is one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// How many plans are kept; the default is 8, and the least is 1. One plan usually serves every shape, but
    /// an empty input, or one whose values decide a shape, can call for another. A model whose lengths or control
    /// flow depend on data keeps this many for each of its stages.
    pub fn max_plans(self, plans: usize) -> Self {
        Self { max_plans: plans.max(1), ..self }
    }

    /// The default is [`Cudnn::Conv`]. [`Session::kernel_choices`](crate::Session::kernel_choices) says what runs.
    pub fn cudnn(self, cudnn: Cudnn) -> Self {
        Self { cudnn, ..self }
    }

    /// Whether [`Session::prepare`](crate::Session::prepare) first times the ways to run each step on the GPU, and
    /// keeps the fastest that is right. The default is `false`. A run never tunes, and choices that are in the cache
    /// are used either way.
    pub fn tune(self, tune: bool) -> Self {
        Self { tune, ..self }
    }

    /// Whether every run on a GPU gives the same bits for the same inputs, as every run on the CPU does. A scatter's
    /// colliding updates then land in order, which is slower, and attention's gradients never go to cuDNN. The default
    /// is `false`.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Where dropout's masks start; the default is 0. Each run draws a new mask, and two sessions with one seed
    /// draw the same ones, on any device.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets a dimension for every run: one that the inputs do not decide, or in place of the model's value.
    pub fn dim(mut self, name: impl Into<String>, size: usize) -> Self {
        self.dims.push((name.into(), size));
        self
    }

    pub(crate) fn compiling_for(&self, target: Target) -> CompileOptions {
        let Self { precision, tf32, deterministic, .. } = *self;
        CompileOptions { target: Some(target), precision, tf32, deterministic }
    }
}

impl Target {
    fn attached() -> Self {
        let capabilities = einfuse_cuda::devices().into_iter().flatten().map(|device| device.capability);
        Self::Cuda(capabilities.into_iter().find(|&capability| capability >= OLDEST_CAPABILITY).unwrap_or(90))
    }

    fn checked(self) -> Result<Self> {
        match self {
            Self::Cuda(..OLDEST_CAPABILITY) => {
                Err(Error::InvalidOption(format!("{self} is too old: the kernels need sm_80 or later")))
            }
            _ => Ok(self),
        }
    }

    pub(crate) fn of(target: einfuse_plan::Target) -> Self {
        match target {
            einfuse_plan::Target::Cpu => Self::Cpu,
            einfuse_plan::Target::Cuda(capability) => Self::Cuda(capability),
        }
    }
}

impl Precision {
    fn math(self) -> Math {
        match self {
            Self::F32 => Math::F32,
            Self::Tf32 => Math::Tf32,
            Self::F16 => Math::F16,
            Self::Bf16 => Math::Bf16,
        }
    }
}

fn not_one_of(choices: &str, text: &str) -> Error {
    Error::InvalidOption(format!("expected {choices}, found `{text}`"))
}

impl FromStr for Device {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other if let Some(Ok(ordinal)) = other.strip_prefix("cuda:").map(str::parse) => {
                Ok(Self::Cuda(ordinal))
            }
            _ => Err(not_one_of("auto, cpu, cuda or cuda:N", text)),
        }
    }
}

impl FromStr for Target {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            other
                if let Some(Ok(capability)) =
                    other.trim_end_matches('a').strip_prefix("sm_").map(str::parse) =>
            {
                Self::Cuda(capability).checked()
            }
            _ => Err(not_one_of("cpu, sm_80 or a later sm_XX", text)),
        }
    }
}

impl FromStr for Precision {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "f32" | "fp32" => Ok(Self::F32),
            "tf32" => Ok(Self::Tf32),
            "f16" | "fp16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            _ => Err(not_one_of("f32, tf32, f16 or bf16", text)),
        }
    }
}

impl FromStr for Cudnn {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self> {
        let named = [Self::Off, Self::Conv, Self::All]
            .into_iter()
            .find(|choice| choice.to_string().eq_ignore_ascii_case(text));
        named.ok_or_else(|| not_one_of("off, conv or all", text))
    }
}

impl fmt::Display for Cudnn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(capability) => f.pad(&format!("sm_{capability}")),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.math().name())
    }
}
