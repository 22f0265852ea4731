//! The products that cuBLASLt may run. `docs/tuning.md` says which, and when.

pub mod call;
mod gemm;

pub use gemm::Gemm;
