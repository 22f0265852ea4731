//! The compiler against the float64 reference, with plans run on the CPU.

mod costs;
mod explain;
mod gradients;
mod harness;
mod limits;
mod numerics;
mod properties;
mod snapshots;
mod sums;
mod traffic;
mod verifier;
mod writes;
