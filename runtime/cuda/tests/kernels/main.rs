//! Runs the shipped runtime and kernels on the simulator.
//!
//! Most steps are written out by hand, which reaches layouts that the compiler seldom makes, and are checked
//! against the CPU back end. Whole layers go through the compiler. All need NVRTC: see `docs/cuda.md`.

mod approximate;
mod assembly;
mod attention;
mod compiled;
mod cublaslt;
mod cudnn;
mod decoding;
mod folds;
mod fused;
mod gradients;
mod grouped;
mod harness;
mod hopper;
mod loops;
mod matmul;
mod quantised;
mod random;
mod recurrences;
mod rows;
mod runtime;
mod schedule;
mod sketch;
mod sorting;
mod tuning;
