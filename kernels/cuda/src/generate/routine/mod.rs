//! The kernels of routines.

mod scan;

use einfuse_plan::{BufferId, Hardware, Routine, Sizes};

use super::launch::{Kernels, Launches};
use super::writer::Scope;

pub(super) enum Geometry {
    Scan(scan::Geometry),
}

pub(super) fn kernels(
    scope: &mut Scope,
    routine: &Routine,
    inputs: &[BufferId],
    output: BufferId,
    _hardware: &Hardware,
) -> Kernels<Geometry> {
    match routine {
        Routine::Scan(scan) => scan::kernels(scope, scan, inputs[0], output).map(Geometry::Scan),
    }
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, _hardware: &Hardware) -> Launches {
        match self {
            Self::Scan(geometry) => geometry.launches(sizes),
        }
    }
}
