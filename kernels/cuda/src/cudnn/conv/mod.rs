//! Convolutions.
//!
//! `geometry` sees a step's axes as cuDNN's. `choice` lists the `route`s that it could take. Each is a `fusion` of
//! the convolution with a bias, a residual and a ReLU, or with the whole epilogue that `chain` translates.

mod chain;
mod choice;
mod fusion;
mod geometry;
mod route;

use einfuse_plan::{Conv, Form, Kernel, Matmul, Step};

pub(super) use choice::routes;

pub(crate) fn as_convolution(step: &Step) -> Option<(&Matmul, &Conv)> {
    let Kernel::Matmul(product) = &step.kernel else { return None };
    let Form::Conv(conv) = &product.form else { return None };
    Some((product, conv))
}
