//! What runs each step of a [`Plan`](einfuse_plan::Plan) on an NVIDIA GPU. It needs no driver and no library.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! [`select`] is the only place that chooses a kernel or a library call. It is a pure function, and its [`Schedule`] is
//! plain data, which `einfuse-cuda` executes and `einfuse plan` prints. `generate` specialises the kernels in `headers/`
//! to a step, and [`cublaslt`] and [`cudnn`] describe a step as those libraries would see it.

mod blocks;
pub mod cublaslt;
pub mod cudnn;
mod error;
mod generate;
pub mod headers;
mod libraries;
mod schedule;
mod select;
mod source;
mod steps;
pub mod tuning;
mod way;

pub use blocks::runs_in_blocks;
pub use error::Error;
pub use generate::{HOPPER, Tiling, tilings};
pub use libraries::{Availability, Libraries};
pub use schedule::{Alternative, Call, Launch, Pointer, Schedule, Value};
pub use select::{Candidates, OLDEST_CAPABILITY, candidates, select};
pub use source::{COUNTER_BYTES, KernelSource, MapLayout, Memory};
pub use tuning::Tuning;
