//! The public API and the command line, on the CPU.

mod command_line;
#[path = "../common/mod.rs"]
mod common;
mod files;
#[path = "../fuzz/src/lib.rs"]
mod fuzz;
mod fuzzing;
mod gradients;
mod graph;
mod hub;
mod limits;
mod manual;
mod models;
mod onnx;
#[cfg(target_os = "linux")]
mod saving;
mod schedules;
mod session;
mod state;

use einfuse::{Device, Model, Session, SessionOptions, Tensor};

fn on_cpu(model: &Model) -> Session {
    Session::with_options(model, &SessionOptions::new().device(Device::Cpu).threads(2)).unwrap()
}

/// 0, 1, 2, … in row-major order.
fn counting(shape: &[usize]) -> Tensor {
    Tensor::new(shape, (0..shape.iter().product()).map(|position: usize| position as f32).collect()).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.iter_f64().unwrap().collect()
}
