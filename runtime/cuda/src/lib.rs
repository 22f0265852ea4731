//! The CUDA back end: runs a [`Plan`](einfuse_plan::Plan) on an NVIDIA GPU of compute capability 8.0 or later.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! It only executes what [`einfuse_cuda_kernels`] has chosen. An [`Engine`] owns a device, the weights and one arena.
//! [`Engine::load`] compiles a plan's kernels with NVRTC and uploads its weights. The [`Executable`] then runs at
//! any sizes, as a CUDA graph once its launches repeat, and need not wait for the end. Every library is opened at run
//! time, so the crate builds and starts with no toolkit; [`survey`] says what was found.

mod backend;
mod binding;
mod cache;
mod compile;
mod cublaslt;
mod cudnn;
mod driver;
mod engine;
mod error;
mod executable;
mod faults;
mod graphs;
mod launch;
mod libraries;
mod listing;
mod memory;
mod nvrtc;
mod pending;
mod queue;
mod run;
mod staging;
mod step;
mod store;
mod survey;
mod tuning;

pub use compile::{Assembled, assemble};
pub use cudnn::{Verdict, consult_cudnn};
pub use driver::Device;
use einfuse_runtime::lock;
pub use einfuse_runtime::{Input, Output, Profile, Progress};
pub use engine::{Counters, Engine, Options};
pub use error::{Error, LibraryError};
pub use executable::Executable;
pub use libraries::search_python_sites;
pub use listing::listing;
pub use survey::{Found, Survey, devices, libraries, survey};
