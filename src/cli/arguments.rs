//! The commands and their options.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use super::inspect::Expectation;
use crate::{Cudnn, Device, Precision, Target};

const EXAMPLES: &str = "\
Examples:
  einfuse plan model.onnx --shape input_ids=8x128 --expect attention=12
  einfuse explain model.onnx --dim batch=8 --dim sequence=128
  einfuse run model.onnx --input tokens.safetensors --output result.safetensors
  einfuse check attention.ein --dim tokens=256 --precision f16

Exit status: 0 success, 1 an error, 2 wrong usage, 3 a failed check.";

/// Fuses attention, per-head matmuls and convolutions by what they mean, and runs them on a GPU or the CPU.
#[derive(Parser)]
#[command(name = "einfuse", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Print the lowered plan and its launches. Needs no GPU and no CUDA library
    #[command(after_help = "Examples:
  einfuse plan model.onnx --shape input_ids=8x128 --expect attention=12
  einfuse plan model.onnx --shape input_ids=8x128 --format html > plan.html")]
    Plan(PlanArguments),
    /// Run a model, and summarise or save its outputs
    #[command(after_help = "Examples:
  einfuse run model.onnx --input tokens.safetensors --output result.safetensors
  einfuse run hf:Xenova/all-MiniLM-L6-v2 --shape input_ids=1x16")]
    Run(RunArguments),
    /// Say what each candidate region became and by which rules, or why it did not
    #[command(after_help = "Examples:
  einfuse explain model.onnx --dim batch=8 --dim sequence=128")]
    Explain(ExplainArguments),
    /// Compare the fused plan with the unfused float64 reference, or with known outputs
    #[command(after_help = "Examples:
  einfuse check attention.ein --dim tokens=256 --precision f16
  einfuse check model.onnx --input inputs.npz --expected outputs.npz --rtol 1e-3")]
    Check(CheckArguments),
    /// Time warm runs, with a profile by step
    #[command(after_help = "Examples:
  einfuse bench model.onnx --shape input_ids=8x128 --runs 100
  einfuse bench model.onnx --shape input_ids=8x128 --device cuda --precision bf16 --tune on")]
    Bench(BenchArguments),
    /// List the devices and libraries found, and how to get a missing one
    #[command(after_help = "Examples:
  einfuse doctor
  einfuse doctor --self-test --device cuda")]
    Doctor(DoctorArguments),
}

/// A model, and the sizes to use it at.
#[derive(Args)]
pub struct Problem {
    /// An .onnx or .ein file, or hf:OWNER/NAME[/FILE] on the Hugging Face Hub
    pub model: PathBuf,
    /// Tensors by name: FILE.safetensors, FILE.npz or NAME=FILE.npy. Their shapes bind the dimensions
    #[arg(long = "input", short, value_name = "FILE")]
    pub inputs: Vec<PathBuf>,
    /// Set a named dimension
    #[arg(long = "dim", value_name = "NAME=N", value_parser = dimension)]
    pub dims: Vec<(String, usize)>,
    /// Set the dimensions that an input's shape decides
    #[arg(long = "shape", value_name = "INPUT=8x128", value_parser = shape)]
    pub shapes: Vec<(String, Vec<usize>)>,
    /// Compute only these outputs; in an ONNX model, any of its tensors
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub select: Vec<String>,
    /// Also compute the gradients of these inputs or weights: adds inputs grad_output.Y and outputs grad.A
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub grad: Vec<String>,
    /// Operand type of matrix products: f32, tf32, f16 or bf16 [default: the model's own]
    #[arg(long)]
    pub precision: Option<Precision>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum PlanFormat {
    /// Each step's loops, code and launches
    #[default]
    Text,
    /// The same, for scripts
    Json,
    /// One offline page with the picture, the reasons and the arena
    Html,
    /// The model's nodes beside the steps that they became
    Svg,
    /// The same, for Graphviz
    Dot,
    /// The generated kernels, with their registers and spills if NVRTC is at hand
    Cuda,
    /// The same, compiled by NVRTC
    Ptx,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Switch {
    On,
    #[default]
    Off,
}

#[derive(Args)]
pub struct Inspection {
    #[command(flatten)]
    pub problem: Problem,
    /// cpu, or sm_80 or any later one [default: the attached GPU, else sm_90]
    #[arg(long)]
    pub target: Option<Target>,
    /// Show only this stage of a model whose lengths or control flow depend on data
    #[arg(long, value_name = "N")]
    pub stage: Option<usize>,
}

#[derive(Args)]
pub struct Machine {
    /// auto, cpu, cuda or cuda:N. cuda never falls back to the CPU
    #[arg(long, default_value_t)]
    pub device: Device,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub threads: Option<u16>,
    /// The steps that are offered to cuDNN on a GPU: off, conv, or all, which adds attention
    #[arg(long, value_name = "STEPS", default_value_t)]
    pub cudnn: Cudnn,
}

#[derive(Args)]
pub struct Execution {
    #[command(flatten)]
    pub problem: Problem,
    #[command(flatten)]
    pub machine: Machine,
    /// Time the ways to run each step on the GPU first, and cache the fastest. Cached choices are always used
    #[arg(long, value_enum, default_value_t)]
    pub tune: Switch,
    /// Seed of dropout, and of the random inputs that are used without --input
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// How to print the results
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

#[derive(Args)]
pub struct PlanArguments {
    #[command(flatten)]
    pub inspection: Inspection,
    /// Fail unless a count of steps is as given: attention=12, 'steps<=108'
    #[arg(long, value_name = "KIND=N")]
    pub expect: Vec<Expectation>,
    /// How to print the plan
    #[arg(long, value_enum, default_value_t)]
    pub format: PlanFormat,
}

#[derive(Args)]
pub struct ExplainArguments {
    #[command(flatten)]
    pub inspection: Inspection,
    /// How to print the results
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

#[derive(Args)]
pub struct RunArguments {
    #[command(flatten)]
    pub execution: Execution,
    /// Save the outputs as .safetensors or .npz, or a single one as .npy
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub struct CheckArguments {
    #[command(flatten)]
    pub execution: Execution,
    /// Compare with these tensors, in a file as for --input, instead of the reference
    #[arg(long, value_name = "FILE")]
    pub expected: Vec<PathBuf>,
    /// An element passes if it is within ATOL + RTOL * |expected| [default: by precision; 1e-4 for f32]
    #[arg(long, value_parser = tolerance)]
    pub rtol: Option<f64>,
    /// [default: RTOL times the root mean square of the expected output]
    #[arg(long, value_parser = tolerance)]
    pub atol: Option<f64>,
}

#[derive(Args)]
pub struct BenchArguments {
    #[command(flatten)]
    pub execution: Execution,
    /// Runs to time
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    pub runs: u32,
    /// Runs before those, which are not timed
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub warmup: u32,
}

#[derive(Args)]
pub struct DoctorArguments {
    /// Check every kind of kernel on the device, at every precision, against the float64 reference
    #[arg(long)]
    pub self_test: bool,
    #[command(flatten)]
    pub machine: Machine,
    /// How to print the results
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

fn dimension(text: &str) -> Result<(String, usize), &'static str> {
    let parsed =
        text.rsplit_once('=').and_then(|(name, size)| Some((name.trim().into(), size.trim().parse().ok()?)));
    parsed.ok_or("expected a name and a whole number, as in batch=8")
}

fn shape(text: &str) -> Result<(String, Vec<usize>), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, shape)| {
        let lengths = shape.split_terminator(['x', 'X', '×', ',']).map(|length| length.trim().parse().ok());
        Some((name.trim().into(), lengths.collect::<Option<_>>()?))
    });
    parsed.ok_or("expected an input and its lengths, as in input_ids=8x128")
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|x| (0.0..f64::INFINITY).contains(x))
        .ok_or("expected a number of 0 or more, as in 1e-3")
}
