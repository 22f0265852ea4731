//! A tensor-expression compiler. It finds attention, per-head products and convolutions by what a graph means,
//! however it is spelled, and runs them as fused kernels on an NVIDIA GPU or on the CPU.
//!
//! | To | Use |
//! |---|---|
//! | Read an `.onnx` or `.ein` file | [`Model::load`] |
//! | Build a model, or add to one | [`Graph`], [`Model::extend`], [`Model::select_outputs`] |
//! | See what was fused and why, with no device | [`Model::compile`], [`Plan`] |
//! | Run it | [`Session`], [`Tensor`], [`Tensors`] |
//! | Generate with it | [`Session::state`], [`State`] |
//! | Train it | [`Model::with_gradients`], [`Session::forward`], [`FlashAttention`] |
//!
//! ```
//! use einfuse::{DType, Graph, Session, Tensor, shape};
//!
//! let graph = Graph::new();
//! let logits = graph.input("logits", DType::F32, shape!["rows", 2]);
//! graph.output("probabilities", &logits.softmax(-1));
//!
//! let session = Session::new(&graph.build()?)?;
//! let outputs = session.run([("logits", Tensor::new([1, 2], vec![1000.0_f32, 1000.0])?)])?;
//! assert_eq!(*outputs["probabilities"].values::<f32>()?, [0.5, 0.5]);
//! # Ok::<(), einfuse::Error>(())
//! ```
//!
//! Of the default features, `cli` builds the `einfuse` command, and `hub` downloads models named `hf:OWNER/NAME`.
//! A library can turn both off.

#![deny(missing_docs)]

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod dim;
mod error;
mod feed;
mod files;
mod flash;
mod graph;
#[cfg(feature = "hub")]
mod hub;
mod interface;
mod model;
mod options;
mod plan;
#[cfg(feature = "hub")]
mod progress;
mod random;
mod session;
mod shapes;
mod tensor;
mod tensors;

pub use einfuse_compiler::{AttentionSpec, ConvSpec, FoldOp, FoldSpec, HeadMatmulSpec, Mask, Region};
pub use einfuse_plan::{DType, Symbol};
use einfuse_runtime::lock;
pub use einfuse_runtime::{Counters, Profile, interruptible};
pub use half::{bf16, f16};

pub use crate::dim::Dim;
pub use crate::error::{Error, Result};
pub use crate::feed::Port;
pub use crate::flash::{AttentionOptions, FlashAttention};
pub use crate::graph::{ConvOptions, Graph, Operand, Value};
pub use crate::model::{Input, Model};
pub use crate::options::{CompileOptions, Cudnn, Device, Precision, SessionOptions, Target};
pub use crate::plan::{Launch, Plan, SplitPlan, Step};
#[doc(hidden)]
pub use crate::session::foreign;
pub use crate::session::{KernelChoice, Session, State, Tape};
pub use crate::shapes::Shapes;
pub use crate::tensor::{Element, Tensor};
pub use crate::tensors::Tensors;

/// The name of the `u64` scalar that seeds a run's dropout. A session supplies it, unless it is given.
pub const SEED_INPUT: &str = einfuse_ir::SEED_INPUT;

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../docs/gradients.md")]
struct Gradients;
