//! Products of floats by an encoded weight, which stays packed.
//!
//! A few rows wait on memory, so the weight is unpacked in registers. So it is for any number of rows that may be
//! rounded, which then take integer dot products. Otherwise the usual product decodes it a panel at a time.

mod registers;
pub(super) mod strips;

use std::slice;
use std::sync::Arc;

use einfuse_plan::{DType, Encoded, Matmul, Step};

use self::registers::{Multiplier, Product};
use self::strips::Strips;
use super::gemm::{self, sides};
use super::packed::Loader;
use crate::Error;
use crate::access::{Map, Space, Tile, share};
use crate::program::fold::Direction;
use crate::program::{Code, Ending, Routine, lower};
use crate::reader::Reader;
use crate::scratch::Scratch;
use crate::simd::words::dispatch_words;
use crate::simd::{Isa, MAX_LANES};
use crate::step::{Binder, Bound, Loaded, Method, Run, task_count};
use crate::view::View;

/// With more rows of floats than this, decoding a panel costs less than reloading the sums.
pub(crate) const FEW_ROWS: usize = 4;
/// The most rows and columns in a task.
const TASK_ROWS: usize = 32;
const TASK_COLUMNS: usize = 512;

struct Unpacking {
    kernel: Matmul,
    strips: Arc<Strips>,
    multiplier: Multiplier,
    epilogue: Arc<Code>,
    /// For many rows that are not rounded.
    by_panels: Option<Box<dyn Loaded>>,
    isa: Isa,
}

pub(crate) fn load(
    step: &Step,
    kernel: &Matmul,
    encoded: &Encoded,
    loader: &mut Loader,
) -> Result<Box<dyn Loaded>, Error> {
    let (strips, isa) = (Arc::new(Strips::new(step, kernel, encoded, loader)?), loader.isa);
    let rounds = encoded.encoding.may_round;
    Ok(Box::new(Arc::new(Unpacking {
        kernel: kernel.clone(),
        multiplier: dispatch_words!(isa, W => Multiplier::new::<W>(strips.shape, rounds)),
        epilogue: lower(&kernel.epilogue, loader.buffers, isa, Ending::Stores),
        by_panels: (!rounds).then(|| gemm::decoding(kernel, Arc::clone(&strips), loader)),
        strips,
        isa,
    })))
}

/// The blocks of rows and of columns in each batch, and the tasks that all the blocks are shared among.
pub(crate) fn split(kernel: &Matmul, space: Space, threads: usize) -> [usize; 3] {
    let [batches, rows, columns, depth] = sides(kernel, space);
    let down = rows.div_ceil(TASK_ROWS);
    let across = columns.div_ceil(TASK_COLUMNS).next_multiple_of(threads).min(columns.div_ceil(MAX_LANES));
    let work = [batches, rows, columns, depth.div_ceil(8)].into_iter().fold(1, usize::saturating_mul);
    let blocks = batches * down * across;
    [down, across, if task_count(blocks, work, threads) > 1 { blocks } else { 1 }]
}

struct BoundUnpacking {
    product: Arc<Unpacking>,
    a: Reader,
    matrix: Map,
    epilogue: Routine,
    sides: [usize; 4],
    split: [usize; 3],
    /// The groups in a row of `A`, and where all of them are in common memory: by batch, depth and row.
    groups: usize,
    prepared: usize,
    // In scratch memory.
    row: usize,
    sums: usize,
}

impl Loaded for Arc<Unpacking> {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        if let (Method::DecodedPanels, Some(by_panels)) = (binder.method, &self.by_panels) {
            return by_panels.bind(space, binder);
        }
        let (kernel, shape, layout) = (&self.kernel, self.strips.shape, &mut binder.scratch);
        let sides @ [batches, rows, _, depth] = sides(kernel, space);
        let (whole_depth, results) =
            (shape.blocks * shape.encoding.block, space.with(&kernel.batch, &kernel.rows, &kernel.columns));
        let (a_space, groups) =
            (space.with(&kernel.batch, &kernel.rows, &kernel.depth), whole_depth / self.multiplier.depth);
        Ok(Box::new(BoundUnpacking {
            product: Arc::clone(self),
            a: Reader::new(a_space, &kernel.a, DType::F32, self.isa, depth, layout)?,
            matrix: results.map(&self.strips.matrix),
            epilogue: self.epilogue.bind(results, Direction::Along, layout)?,
            sides,
            split: split(kernel, space, binder.threads),
            groups,
            prepared: binder.common.reserve::<u8>(batches * rows * groups * self.multiplier.bytes),
            row: layout.reserve::<f32>(whole_depth),
            sums: layout.reserve::<f32>(rows.min(TASK_ROWS) * (TASK_COLUMNS + MAX_LANES)),
        }))
    }
}

impl BoundUnpacking {
    /// Where a row's first group goes.
    fn first_group(&self, run: &Run, batch: usize, row: usize) -> *mut u8 {
        run.common
            .at(self.prepared + (batch * self.groups * self.sides[1] + row) * self.product.multiplier.bytes)
    }

    unsafe fn prepare(&self, run: &Run, scratch: Scratch, batch: usize, row: usize) {
        let ([_, rows, _, depth], multiplier) = (self.sides, self.product.multiplier);
        let (to, whole_depth) = (scratch.at::<f32>(self.row), self.groups * multiplier.depth);
        // SAFETY: the row lies within the step's axes, and binding reserved room for it and for its groups.
        unsafe {
            let tile = Tile::new(batch, row..row + 1, 0..depth);
            self.a.read_padded(run.base(self.a.access.buffer), scratch, tile, to, whole_depth);
            (multiplier.prepare)(
                slice::from_raw_parts(to, whole_depth),
                self.first_group(run, batch, row),
                rows,
            );
        }
    }

    unsafe fn block(&self, run: &Run, scratch: Scratch, number: usize) -> Result<(), Error> {
        let ([_, all_rows, columns, _], [down, across, _]) = (self.sides, self.split);
        let (Unpacking { strips, multiplier, .. }, batch) = (&*self.product, number / down / across);
        let (rows, shape) = (share(all_rows, down, number % down), strips.shape);
        let own = share(columns.div_ceil(shape.lanes), across, number / down % across);
        // The odd cache line keeps the rows out of each other's cache sets.
        let pitch = own.len() * shape.lanes + MAX_LANES;
        let sums = View::rows(scratch.at::<f32>(self.sums), pitch);
        // SAFETY: the block lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            sums.start.cast::<f32>().write_bytes(0, rows.len() * pitch);
            (multiplier.multiply)(&Product {
                shape,
                first_strip: strips.at(self.matrix.patch(batch, 0, 0).value as usize + own.start),
                strips: own.len(),
                rows: rows.len(),
                a: (self.first_group(run, batch, rows.start), all_rows),
                sums,
            });
            let tile = Tile::new(batch, rows, own.start * shape.lanes..columns.min(own.end * shape.lanes));
            self.epilogue.run_on::<f32>(run, scratch, tile, sums)
        }
    }
}

impl Bound for BoundUnpacking {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        let ([batches, rows, _, depth], [down, across, tasks]) = (self.sides, self.split);
        let preparing = task_count(batches * rows, batches * rows * depth, run.threads.count());
        run.each(preparing, &|task, scratch| {
            // SAFETY: the caller vouches for the run.
            share(batches * rows, preparing, task)
                .for_each(|n| unsafe { self.prepare(run, scratch, n / rows, n % rows) });
            Ok(())
        })?;
        run.each(tasks, &|task, scratch| {
            // SAFETY: the caller vouches for the run.
            share(batches * down * across, tasks, task)
                .try_for_each(|block| unsafe { self.block(run, scratch, block) })
        })
    }
}
