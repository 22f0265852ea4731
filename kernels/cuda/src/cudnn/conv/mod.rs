//! Convolutions.
//!
//! `geometry` sees a step's axes as cuDNN's. `choice` lists the `route`s that it could take. Each is a `fusion` of
//! the convolution with the part of its epilogue that comes from `pattern` or `chain`.

mod chain;
mod choice;
mod fusion;
mod geometry;
mod route;

use std::sync::Arc;

use einfuse_plan::{Conv, Form, Kernel, Matmul, Plan, Step};

pub(super) use choice::routes;
use fusion::FILTER;
use route::ConvRoute;

use super::api::Outcome;
use super::{Cudnn, Offered};
use crate::generate::{self, Hardware, Kernels};

pub(crate) fn as_convolution(step: &Step) -> Option<(&Matmul, &Conv)> {
    let Kernel::Matmul(product) = &step.kernel else { return None };
    let Form::Conv(conv) = &product.form else { return None };
    Some((product, conv))
}

impl Offered {
    /// The context must be current.
    pub fn convolution(
        cudnn: Outcome<Arc<Cudnn>>,
        plan: &Plan,
        step: &Step,
        (product, conv): (&Matmul, &Conv),
        hardware: &Hardware,
        rank: usize,
    ) -> Self {
        let own = |route: Option<&ConvRoute>| vec![own_kernels(plan, step, product, route, hardware)];
        Self::new(cudnn, routes(plan, step, product, conv), own, plan, hardware, rank)
    }
}

/// Our kernels read the filter that was packed for cuDNN where they can, so that the device holds it once.
fn own_kernels(
    plan: &Plan,
    step: &Step,
    product: &Matmul,
    route: Option<&ConvRoute>,
    hardware: &Hardware,
) -> Kernels {
    let route = route.filter(|route| route.fusion.tensors[FILTER].dtype == product.math.storage());
    let Some((route, b)) = route.and_then(|route| Some((route, route.packed_filter()?))) else {
        return generate::kernels(plan, step, hardware);
    };
    let kernel = Kernel::Matmul(Box::new(Matmul { b, ..product.clone() }));
    generate::kernels(&route.frame.scope, &Step { kernel, ..step.clone() }, hardware)
}
