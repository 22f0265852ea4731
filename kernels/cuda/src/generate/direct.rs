//! Products that would leave a tile almost empty, run as row kernels: a sum over the depth, then the epilogue.

use einfuse_plan::{Form, Hardware, Loop, Matmul};

use super::index::ordered_by;
use super::launch::Kernels;
use super::operand::uses_tensor_cores;
use super::repack::repack;
use super::row;
use super::writer::Scope;
use crate::steps::is_ordinary;

/// A depthwise convolution reads no pixel for two channels, so it is bound by memory, and contiguous only across
/// its groups. A product with one column and no tensor cores is a set of dot products.
pub(super) fn suits(scope: &Scope, kernel: &Matmul) -> bool {
    let one_column = scope.extent(&kernel.columns).is_one();
    let are_dots = one_column && !kernel.depth.is_empty() && !uses_tensor_cores(kernel.math);
    is_ordinary(kernel) && (is_depthwise(kernel) || are_dots)
}

fn is_depthwise(kernel: &Matmul) -> bool {
    let Form::Conv(conv) = &kernel.form else { return false };
    let is_tap = |&axis: &usize| conv.windows.iter().any(|window| window.tap == Some(axis));
    !kernel.batch.is_empty() && !kernel.depth.is_empty() && kernel.depth.iter().all(is_tap)
}

pub(super) fn kernels(mut scope: Scope, kernel: &Matmul, hardware: &Hardware) -> Kernels<row::Geometry> {
    let rows = [&kernel.batch[..], &kernel.rows, &kernel.columns].concat();
    let mut filter = kernel.b.clone();
    if is_depthwise(kernel) {
        // In the image's order, so that one run serves both.
        let order = ordered_by(&[&rows[..], &kernel.depth].concat(), &kernel.a.index);
        let dtype = scope.dtype(filter.buffer);
        filter = repack(&mut scope, &filter, &order, dtype).unwrap_or(filter);
    }

    let program = kernel.dot_program(&filter);
    let name = if is_depthwise(kernel) { "depthwise_conv" } else { "dot_products" };
    row::kernels(&scope, &Loop { rows, columns: kernel.depth.clone(), program }, hardware, name)
}
