//! Running folds along rows.

use einfuse_plan::{BufferId, DType, Scan};

use crate::Error;
use crate::access::{Space, chunks, share};
use crate::program::fold::{Scanner, scanner};
use crate::program::kernel::{Call, Kernel, held};
use crate::program::{TILE, convert};
use crate::scratch::Scratch;
use crate::simd::{Isa, dispatch};
use crate::step::{Binder, Bound, Loaded, Run, task_count};
use crate::view::View;

#[derive(Clone, Copy)]
pub(super) struct LoadedScan {
    input: BufferId,
    output: BufferId,
    /// Bytes in an element of the buffers, and in one of the running totals.
    sizes: (usize, usize),
    widen: Option<Kernel>,
    scan: Scanner,
    narrow: Option<Kernel>,
}

impl LoadedScan {
    pub fn new(scan: &Scan, input: BufferId, output: BufferId, dtype: DType, isa: Isa) -> Self {
        // Totals of floats are kept in `f64`, so that the end of a long row is as accurate as its start.
        let total = if dtype.is_float() { DType::F64 } else { held(dtype) };
        let (widen, narrow) = dispatch!(isa, V => match dtype {
            DType::F32 => (convert::cast::<V>(dtype, total).0, convert::cast::<V>(total, dtype).0),
            _ => (convert::widen::<V>(dtype), convert::narrow::<V>(dtype)),
        });
        Self {
            input,
            output,
            sizes: (dtype.size(), total.size()),
            widen,
            scan: scanner(scan.reduction, dtype),
            narrow,
        }
    }
}

pub(super) fn tasks(space: Space, threads: usize) -> usize {
    task_count(space.count(&[0]), space.count(&[0, 1]), threads)
}

impl Loaded for LoadedScan {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let (rows, columns) = (space.extents[0], space.extents[1]);
        let (tasks, totals) = (tasks(space, binder.threads), binder.scratch.reserve::<u64>(1 + TILE));
        Ok(Box::new(BoundScan { step: *self, rows, columns, tasks, totals }))
    }
}

struct BoundScan {
    step: LoadedScan,
    rows: usize,
    columns: usize,
    tasks: usize,
    /// In scratch memory: the total so far, and then a tile.
    totals: usize,
}

impl BoundScan {
    unsafe fn row(&self, run: &Run, scratch: Scratch, row: usize) {
        let LoadedScan { input, output, sizes: (stored, total), widen, scan, narrow } = self.step;
        // SAFETY: binding checked the buffers' lengths, and reserved the totals.
        unsafe {
            let convert = |kernel: Option<Kernel>, to: *mut u8, from: *mut u8, count| match kernel {
                Some(kernel) => kernel(&Call::unary(View::rows(to, 0), View::rows(from, 0), 1, count)),
                None => to.copy_from_nonoverlapping(from, count * total),
            };
            let so_far = scratch.at::<u8>(self.totals);
            let tile = so_far.add(total);
            for part in chunks(0..self.columns, TILE) {
                let (offset, count) = ((row * self.columns + part.start) * stored, part.len());
                convert(widen, tile, run.base(input).add(offset), count);
                if part.start == 0 {
                    scan(tile, count)
                } else {
                    scan(so_far, 1 + count)
                }
                convert(narrow, run.base(output).add(offset), tile, count);
                so_far.copy_from_nonoverlapping(so_far.add(count * total), total);
            }
        }
    }
}

impl Bound for BoundScan {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        run.each(self.tasks, &|task, scratch| {
            // SAFETY: the caller vouches for the run.
            share(self.rows, self.tasks, task).for_each(|row| unsafe { self.row(run, scratch, row) });
            Ok(())
        })
    }
}
