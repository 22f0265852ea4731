//! The kernels of routines. Each finds its routine's lengths as the extents of its space.

mod compaction;
mod delta_rule;
mod items;
mod recurrence;
mod scan;
mod sort;
mod suppression;

use std::ops::Range;
use std::slice;

use einfuse_plan::{BufferId, DType, Dim, Routine};

use crate::Error;
use crate::access::Space;
use crate::matmul::packed::Loader;
use crate::step::{Binder, Bound, Loaded, Run};

pub(crate) fn load(
    routine: &Routine,
    inputs: &[BufferId],
    output: BufferId,
    loader: &mut Loader,
) -> Result<Box<dyn Loaded>, Error> {
    let (element, isa) = (loader.buffers[inputs[0]].dtype, loader.isa);
    let kernel: Box<dyn Loaded> = match routine {
        Routine::Scan(scan) => Box::new(scan::LoadedScan::new(scan, inputs[0], output, element, isa)),
        Routine::Recurrence(recurrence) => recurrence::load(recurrence, inputs, output, loader)?,
        Routine::DeltaRule(_) => Box::new(delta_rule::LoadedDeltaRule::new(inputs, output, isa)),
        Routine::Sort(sort) => sort::load(sort, inputs[0], output, element, isa),
        Routine::Compaction(_) => Box::new(compaction::LoadedCompaction { input: inputs[0], output }),
        Routine::Suppression(_) => Box::new(suppression::LoadedSuppression::new(inputs, output, isa)),
    };
    let needs = routine.operands(element).into_iter().chain([routine.result(element)]).collect();
    Ok(Box::new(Checked { extents: routine.extents(), buffers: [inputs, &[output]].concat(), needs, kernel }))
}

/// How the kernel goes about its work, for a schedule to print.
pub(crate) fn reason(routine: &Routine) -> &'static str {
    match routine {
        Routine::Scan(_) => "each row is folded from its start",
        Routine::DeltaRule(_) => "each panel of a state's columns goes through all chunks",
        Routine::Sort(_) => "a few are selected from each row, or all of it is sorted",
        Routine::Compaction(_) => "one pass over the flags",
        Routine::Suppression(_) => "each class's boxes are taken best first",
        Routine::Recurrence(_) => {
            "threads go through the frames in step, each with its own part of the weights"
        }
    }
}

pub(crate) fn tasks(routine: &Routine, space: Space, threads: usize) -> usize {
    match routine {
        Routine::Scan(_) => scan::tasks(space, threads),
        Routine::DeltaRule(_) => delta_rule::tasks(space, threads),
        Routine::Sort(_) => sort::tasks(space, threads),
        Routine::Compaction(_) => 1,
        Routine::Suppression(_) => suppression::tasks(space, threads),
        Routine::Recurrence(recurrence) => recurrence::tasks(recurrence, space, threads),
    }
}

/// For the kernels that hold a position in 32 bits.
fn check_positions(len: usize) -> Result<(), Error> {
    if i32::try_from(len).is_ok() { Ok(()) } else { Err(Error::TooLong { len }) }
}

/// The bytes of some of an operand's elements, which need not be aligned. The buffer must have them.
unsafe fn elements<'a, const SIZE: usize>(
    run: &Run,
    buffer: BufferId,
    part: Range<usize>,
) -> &'a [[u8; SIZE]] {
    // SAFETY: the caller's promise. No step writes what it reads.
    unsafe { slice::from_raw_parts(run.base(buffer).add(part.start * SIZE).cast(), part.len()) }
}

/// The same for a part of the result, which must be the task's own.
unsafe fn elements_mut<'a, const SIZE: usize>(
    run: &Run,
    buffer: BufferId,
    part: Range<usize>,
) -> &'a mut [[u8; SIZE]] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(run.base(buffer).add(part.start * SIZE).cast(), part.len()) }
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
