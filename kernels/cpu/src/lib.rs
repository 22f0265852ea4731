//! The CPU back end: runs a [`Plan`](einfuse_plan::Plan) with vector instructions chosen at run time.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! An [`Engine`] loads a plan into an [`Executable`], which binds each set of sizes as it comes and then runs
//! without allocating. `docs/cpu.md` describes the kernels.
//!
//! Kernels work through raw pointers. Binding checks every access that has no bounds against its buffer, and a
//! run checks its ports and lookups; that padded accesses stay inside their buffers is the compiler's promise.

mod access;
mod attention;
#[path = "../../../runtime/src/capacity.rs"]
mod capacity;
#[path = "../../../runtime/cpu/src/engine.rs"]
mod engine;
mod error;
#[path = "../../../runtime/cpu/src/executable.rs"]
mod executable;
#[path = "../../../runtime/src/interrupt.rs"]
mod interrupt;
mod loops;
mod matmul;
#[path = "../../../runtime/cpu/src/memory.rs"]
mod memory;
mod multiply;
#[path = "../../../runtime/cpu/src/pool.rs"]
mod pool;
mod program;
mod reader;
mod scan;
mod simd;
mod step;
mod view;
#[path = "../../../runtime/cpu/src/weights.rs"]
mod weights;

pub use capacity::host_memory;
pub use engine::Engine;
pub use error::Error;
pub use executable::{Executable, Profile};
pub use interrupt::{interruptible, is_interrupted};
pub use simd::Isa;
pub use weights::evaluate;
