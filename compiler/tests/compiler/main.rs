//! The compiler against the float64 reference, with plans run on the CPU.

mod costs;
mod explain;
mod folds;
mod gradients;
mod harness;
mod limits;
mod numerics;
mod properties;
mod snapshots;
mod streaming;
mod sums;
mod traffic;
mod verifier;
mod writes;
