//! The kernels of routines. Each finds its routine's lengths as the extents of its space.

mod scan;

use einfuse_plan::{Buffer, BufferId, DType, Dim, Routine};

use crate::Error;
use crate::access::Space;
use crate::simd::Isa;
use crate::step::{Binder, Bound, Loaded};

pub(crate) fn load(
    routine: &Routine,
    inputs: &[BufferId],
    output: BufferId,
    buffers: &[Buffer],
    isa: Isa,
) -> Box<dyn Loaded> {
    let element = buffers[inputs[0]].dtype;
    let kernel: Box<dyn Loaded> = match routine {
        Routine::Scan(scan) => Box::new(scan::LoadedScan::new(scan, inputs[0], output, element, isa)),
    };
    let needs = routine.operands(element).into_iter().chain([routine.result(element)]).collect();
    Box::new(Checked { extents: routine.extents(), buffers: [inputs, &[output]].concat(), needs, kernel })
}

/// How the kernel goes about its work, for a schedule to print.
pub(crate) fn reason(routine: &Routine) -> &'static str {
    match routine {
        Routine::Scan(_) => "each row is folded from its start",
    }
}

pub(crate) fn tasks(routine: &Routine, space: Space, threads: usize) -> usize {
    match routine {
        Routine::Scan(_) => scan::tasks(space, threads),
    }
}

/// A kernel that is bound only to buffers of the types and lengths that its routine asks for, and so may rely on them.
struct Checked {
    extents: Vec<Dim>,
    buffers: Vec<BufferId>,
    needs: Vec<(DType, Dim)>,
    kernel: Box<dyn Loaded>,
}

impl Loaded for Checked {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let needs = self.needs.iter().map(|(dtype, len)| (*dtype, space.eval(len)));
        let given =
            self.buffers.iter().map(|&id| (space.buffers[id].dtype, space.eval(&space.buffers[id].len)));
        let extents = self.extents.iter().map(|extent| space.eval(extent) as usize);
        if !(needs.eq(given) && extents.eq(space.extents.iter().copied())) {
            return Err(Error::InvalidPlan("a routine does not match its buffers".into()));
        }
        self.kernel.bind(space, binder)
    }
}
