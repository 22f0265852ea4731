//! A stand-in CUDA driver that interprets PTX a warp at a time, and is stricter than hardware.
//!
//! Internal to einfuse, and for development only. The product is `libeinfuse_simulator.so`; a test depends on
//! this crate so that Cargo builds it, and uses [`control`] to find and steer it. `docs/simulator.md` lists
//! what it checks.
//!
//! Text becomes a tree in `ptx`, the tree becomes closures in `isa`, `machine` runs them, and `driver`
//! exports the CUDA calls. `cudnn` and `cublaslt` export those libraries'.

pub mod control;
mod counters;
mod cublaslt;
mod cudnn;
mod driver;
mod fault;
mod hopper;
mod isa;
mod machine;
mod memory;
mod ptx;
mod settings;
