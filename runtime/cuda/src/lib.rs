//! The CUDA back end: runs a [`Plan`](einfuse_plan::Plan) on an NVIDIA GPU of compute capability 8.0 or later.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! An [`Engine`] owns a device, the weights and one arena. [`Engine::load`] specialises the kernels in
//! `kernels/` to each step, compiles them with NVRTC and uploads the weights. The [`Executable`] then runs at
//! any sizes, and replays a CUDA graph for those that repeat. Every library is opened at run time, so the
//! crate builds and starts with no toolkit; [`survey`] says what was found.

mod backend;
mod binding;
mod cache;
mod call;
mod compile;
mod cublaslt;
mod cudnn;
mod driver;
mod engine;
mod error;
mod executable;
mod faults;
#[path = "../../../kernels/cuda/src/generate/mod.rs"]
mod generate;
mod generated;
mod graphs;
mod libraries;
mod listing;
mod memory;
mod nvrtc;
mod recent;
mod survey;
mod tuning;

pub use call::Implementation;
pub use compile::{Assembled, assemble, assemble_plan};
pub use cudnn::{Verdict, consult_cudnn};
pub use driver::Device;
pub use einfuse_runtime::{Profile, Progress};
pub use engine::{Counters, Engine, Options};
pub use error::Error;
pub use executable::Executable;
pub use generate::{Configuration, Tiling};
pub use libraries::search_python_sites;
pub use listing::listing;
pub use memory::{DeviceBuffer, Input, Output};
pub use survey::{Found, Survey, devices, libraries, survey};
