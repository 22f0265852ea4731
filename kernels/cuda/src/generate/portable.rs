//! The kernels that every GPU runs, and which of them takes a step.

use einfuse_plan::{Hardware, Kernel, Loop, Plan, Sizes, Step};

use super::attention::{self, gradient};
use super::launch::{BlockPerTile, Kernels, Launches};
use super::writer::Scope;
use super::{direct, matmul, pointwise, routine, row, scatter};

pub(super) enum Geometry {
    Pointwise(BlockPerTile),
    Row(row::Geometry),
    Scatter(scatter::Geometry),
    Routine(routine::Geometry),
    Matmul(matmul::Geometry),
    Attention(attention::Geometry),
    Gradient(gradient::Geometry),
}

pub(super) fn kernels(plan: &Plan, step: &Step, hardware: &Hardware) -> Kernels<Geometry> {
    let mut scope = Scope::new(plan, &step.extents);
    match &step.kernel {
        Kernel::Loop(kernel) if !kernel.columns.is_empty() || !kernel.program.totals.is_empty() => {
            row::kernels(&scope, kernel, hardware, "row").map(Geometry::Row)
        }
        Kernel::Loop(kernel) if scatter::suits(&scope, kernel, plan.is_deterministic) => {
            scatter::kernels(&scope, kernel).map(Geometry::Scatter)
        }
        Kernel::Loop(kernel) => without_columns(&scope, kernel, hardware),
        Kernel::Routine { routine, inputs, output } => {
            routine::kernels(&mut scope, routine, inputs, *output, hardware).map(Geometry::Routine)
        }
        Kernel::Matmul(kernel) if direct::suits(&scope, kernel) => {
            direct::kernels(scope, kernel, hardware).map(Geometry::Row)
        }
        Kernel::Matmul(kernel) => matmul::kernels(scope, kernel, hardware).map(Geometry::Matmul),
        Kernel::Attention(kernel) => {
            attention::kernels(&mut scope, kernel, hardware).map(Geometry::Attention)
        }
        Kernel::AttentionGrad(kernel) => {
            gradient::kernels(&mut scope, kernel, hardware).map(Geometry::Gradient)
        }
    }
}

/// The kernel for a loop with no columns, totals or order.
pub(super) fn without_columns(scope: &Scope, kernel: &Loop, hardware: &Hardware) -> Kernels<Geometry> {
    match row::of_pointwise(scope, kernel) {
        Some(rows) => row::kernels(scope, &rows, hardware, "pointwise").map(Geometry::Row),
        None => pointwise::kernels(scope, kernel).map(Geometry::Pointwise),
    }
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        match self {
            Self::Pointwise(geometry) => Launches::of([geometry.grid(sizes)]),
            Self::Row(geometry) => geometry.launches(sizes, hardware),
            Self::Scatter(geometry) => geometry.launches(sizes, hardware),
            Self::Routine(geometry) => geometry.launches(sizes, hardware),
            Self::Matmul(geometry) => geometry.launches(sizes, hardware),
            Self::Attention(geometry) => geometry.launches(sizes, hardware),
            Self::Gradient(geometry) => geometry.launches(sizes, hardware),
        }
    }
}
