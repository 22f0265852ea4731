//! The CPU back end: runs a [`Plan`](einfuse_plan::Plan) on the kernels of `einfuse-cpu-kernels`.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! An [`Engine`] owns the threads and the weights. It loads a plan into an [`Executable`], which binds each set of
//! sizes as it comes and then runs without allocating.

mod backend;
mod engine;
mod executable;
mod memory;
mod pool;
mod weights;

pub use einfuse_cpu_kernels::{Error, Isa, Processor, select};
pub use engine::Engine;
pub use executable::Executable;
pub use weights::evaluate;
