//! The CPU's kernels, and the choice among them. It starts no threads and keeps no memory; `einfuse-cpu` does.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! [`select`] chooses the kernel of each step. A [`LoadedStep`] is such a choice with its programs lowered and its
//! weights packed, and a [`BoundStep`] is that at given sizes, ready to run. `docs/cpu.md` describes the kernels.
//!
//! Kernels work through raw pointers. Binding checks every access that has no bounds against its buffer, and a
//! run checks its lookups; that padded accesses stay inside their buffers is the compiler's promise.

mod access;
mod attention;
mod error;
mod load;
mod loops;
mod matmul;
mod multiply;
mod program;
mod reader;
mod routine;
mod scratch;
mod select;
mod simd;
mod step;
mod totals;
mod view;

pub use error::Error;
pub use load::{BoundStep, LoadedStep};
pub use matmul::packed::{PackJob, PackedForm, PackedWeights, Packing};
pub use scratch::{CACHE_LINE, Scratch};
pub use select::{Choice, Launch, Processor, Schedule, select};
pub use simd::Isa;
pub use step::{Method, Run, Threads, WinogradAxes};
