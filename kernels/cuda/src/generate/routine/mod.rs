//! The kernels of routines.

mod delta_rule;
mod recurrence;
mod scan;
mod sort;
mod suppression;

use einfuse_plan::{BufferId, Hardware, Routine, Sizes};

use super::launch::{BlockPerTile, Kernels, Launches};
use super::writer::Scope;

pub(super) enum Geometry {
    Scan(scan::Geometry),
    Recurrence(recurrence::Geometry),
    DeltaRule(BlockPerTile),
    Sort(sort::Geometry),
    Suppression(Box<suppression::Geometry>),
}

pub(super) fn kernels(
    scope: &mut Scope,
    routine: &Routine,
    inputs: &[BufferId],
    output: BufferId,
    hardware: &Hardware,
) -> Kernels<Geometry> {
    match routine {
        Routine::Scan(scan) => scan::kernels(scope, scan, inputs[0], output).map(Geometry::Scan),
        Routine::Recurrence(recurrence) => {
            recurrence::kernels(scope, recurrence, inputs, output, hardware).map(Geometry::Recurrence)
        }
        Routine::DeltaRule(rule) => delta_rule::kernels(scope, rule, inputs, output).map(Geometry::DeltaRule),
        Routine::Sort(sort) => sort::kernels(scope, sort, inputs[0], output).map(Geometry::Sort),
        Routine::Compaction(flags) => scan::compaction(scope, flags, inputs[0], output).map(Geometry::Scan),
        Routine::Suppression(suppression) => {
            suppression::kernels(scope, suppression, inputs, output).map(Box::new).map(Geometry::Suppression)
        }
    }
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        match self {
            Self::Scan(geometry) => geometry.launches(sizes, hardware),
            Self::DeltaRule(geometry) => Launches::of([geometry.grid(sizes)]),
            Self::Sort(geometry) => geometry.launches(sizes),
            Self::Suppression(geometry) => geometry.launches(sizes),
            Self::Recurrence(geometry) => geometry.launches(sizes),
        }
    }
}
