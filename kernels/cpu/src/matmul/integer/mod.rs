//! Products of `u8` by `i8`, with exact sums in `i32`.
//!
//! A task is some rows by some columns. A block of its rows sweeps over each panel of `B` for the whole depth, and the
//! sums of a few panels then go through the epilogue together. Windows and padding are copied out, a byte an element.

mod panel;
mod tile;

use std::slice;
use std::sync::Arc;

use bytes::Bytes;
use einfuse_plan::{Affine, Matmul, Operand, Step};

use self::panel::{Columns, OCTET, Octet};
use self::tile::Product;
use super::gemm::{self, in_memory_order, sides};
use super::grid::Grid;
use super::packed::{Loader, PackJob, PackedForm, Packing, fixed_extents, own_batches};
use super::requantise::Requantise;
use crate::Error;
use crate::access::{Access, Map, Space, Tile, chunks, share};
use crate::program::fold::Direction;
use crate::program::{Code, Ending, Routine, lower};
use crate::scratch::{Layout, Scratch};
use crate::simd::words::{Words, dispatch_words};
use crate::simd::{Isa, Lanes};
use crate::step::{Binder, Bound, Loaded, Run, task_count};
use crate::view::{Copier, View, copier};

/// The rows and columns whose sums go through the epilogue together. They fill half of the first-level cache.
const BLOCK_ROWS: usize = 64;
const BLOCK_COLUMNS: usize = 64;
/// A block of `A` shares the second-level cache with two panels, so a deep one has fewer rows.
const BLOCK_BYTES: usize = 1 << 18;
const FEWEST_ROWS: usize = 12;

/// One instruction set's product.
#[derive(Clone, Copy)]
struct Multiplier {
    multiply: unsafe fn(&Product),
    /// The columns in a panel.
    width: usize,
    saturates: bool,
    copy: Copier,
}

impl Multiplier {
    fn new(isa: Isa) -> Self {
        dispatch_words!(isa, W => Self {
            multiply: tile::multiply::<W>,
            width: tile::VECTORS * <W as Words>::Floats::LANES,
            saturates: W::SATURATES,
            copy: copier(isa, 1),
        })
    }
}

/// Reads `B` a panel at a time. The panels are numbered through the batches that it has of its own.
struct Panels {
    b: Access,
    multiplier: Multiplier,
    depth: usize,
    columns: usize,
    count: usize,
    /// In scratch memory.
    staged: usize,
}

impl Panels {
    fn new(
        kernel: &Matmul,
        space: Space,
        multiplier: Multiplier,
        layout: &mut Layout,
    ) -> Result<Self, Error> {
        let batch = own_batches(kernel);
        let [batches, depth, columns] =
            [&batch, &kernel.depth, &kernel.columns].map(|role| space.count(role));
        Ok(Self {
            b: space.with(&batch, &kernel.depth, &kernel.columns).operand(&kernel.b)?,
            multiplier,
            depth,
            columns,
            count: batches * columns.div_ceil(multiplier.width),
            staged: layout.reserve::<Octet>(multiplier.width * depth.div_ceil(OCTET)),
        })
    }

    /// Where each panel starts, given its extra steps, and where the last ends.
    fn starts(&self, extras: impl Fn(usize) -> usize) -> Vec<usize> {
        let mut starts = vec![0];
        for panel in 0..self.count {
            starts.push(
                starts[panel]
                    + panel::bytes(self.multiplier.width, self.depth.div_ceil(OCTET), extras(panel)),
            );
        }
        starts
    }

    /// The buffer must be whole, and the scratch memory have the layout that this was made with.
    unsafe fn read<'a>(&self, base: *const u8, scratch: Scratch, panel: usize) -> Columns<'a> {
        let (Multiplier { width, saturates, copy, .. }, octets) =
            (self.multiplier, self.depth.div_ceil(OCTET));
        let (across, staged) = (self.columns.div_ceil(width), scratch.at::<Octet>(self.staged));
        let first = panel % across * width;
        let tile = Tile::new(panel / across, 0..self.depth, first..self.columns.min(first + width));
        // SAFETY: the caller's promise.
        unsafe {
            staged.write_bytes(0, width * octets);
            self.b.read(
                base.cast_mut(),
                tile,
                View::rows(staged, octets * OCTET).transposed(),
                &[0; 8],
                copy,
            );
            Columns { weights: slice::from_raw_parts(staged, width * octets), octets, saturates }
        }
    }
}

/// A weight's panels.
struct Packed {
    block: Arc<Bytes>,
    starts: Vec<usize>,
    /// The extra steps of each. It is kept so that the next plan finds it.
    _survey: Arc<Bytes>,
}

impl Packed {
    fn new(step: &Step, kernel: &Matmul, multiplier: Multiplier, loader: &mut Loader) -> Result<Self, Error> {
        let (extents, buffers, mut layout) = (fixed_extents(step), loader.buffers, Layout::default());
        let space = Space { buffers, size: &|_| 1, extents: &extents, roles: [&[]; 3] };
        let panels = Panels::new(kernel, space, multiplier, &mut layout)?;
        let mut pack = |form, bytes, task: &(dyn Fn(usize, Columns, Scratch) + Sync)| {
            // SAFETY: the source has the buffer's length, and the job asks for the scratch memory.
            let read = |panel, sources: &[Bytes], scratch| unsafe {
                panels.read(sources[0].as_ptr(), scratch, panel)
            };
            let task = |panel, sources: &[Bytes], to, scratch| task(panel, read(panel, sources, scratch), to);
            let roles = [&own_batches(kernel)[..], &kernel.depth, &kernel.columns];
            let job = PackJob { bytes, scratch_bytes: layout.bytes, tasks: panels.count, task: &task };
            loader.weights.get_or_pack(Packing::new(step, kernel, buffers, roles, form), job)
        };
        // SAFETY: each task has its own part of a block, which starts on a cache line, and the survey has filled it.
        unsafe {
            let count = |panel, columns: Columns, to: Scratch| {
                to.at::<usize>(0).add(panel).write(columns.header().extras)
            };
            let survey = pack(PackedForm::Survey, panels.count * size_of::<usize>(), &count)?;
            let starts = panels.starts(|panel| survey.as_ptr().cast::<usize>().add(panel).read());
            let fill = |panel: usize, columns: Columns, to: Scratch| columns.pack(to.at(starts[panel]));
            let block = pack(PackedForm::Integers, starts[panels.count], &fill)?;
            Ok(Self { block, starts, _survey: survey })
        }
    }
}

struct IntegerGemm {
    kernel: Matmul,
    multiplier: Multiplier,
    packed: Option<Packed>,
    /// The number of each batch's matrix in `B`.
    matrix: Affine,
    epilogue: Arc<Code>,
    requantise: Option<Requantise<Operand>>,
}

pub(crate) fn load(
    step: &Step,
    kernel: &Matmul,
    packs: bool,
    loader: &mut Loader,
) -> Result<Box<dyn Loaded>, Error> {
    let (kernel, multiplier) = (in_memory_order(kernel), Multiplier::new(loader.isa));
    let packed = packs.then(|| Packed::new(step, &kernel, multiplier, loader)).transpose()?;
    let matrix = Affine::row_major(own_batches(&kernel).into_iter().map(|axis| (axis, &step.extents[axis])));
    let epilogue = lower(&kernel.epilogue, loader.buffers, loader.isa, Ending::Stores);
    let requantise = Requantise::new(&kernel.epilogue, &kernel.rows, loader.buffers, loader.isa);
    Ok(Box::new(Arc::new(IntegerGemm { kernel, multiplier, packed, matrix, epilogue, requantise })))
}

/// The grid of tasks, and the number of bundles that they are handed out in.
pub(crate) fn split(kernel: &Matmul, space: Space, threads: usize) -> (Grid, usize) {
    let kernel = &in_memory_order(kernel);
    let a = space.with(&[], &kernel.rows, &kernel.depth).map(&kernel.a.index).patch(0, 0, 0);
    let [_, rows, _, depth] = sides(kernel, space);
    let is_matrix = kernel.a.bounds.is_empty() && a.column_step == 1 && a.rows >= rows && a.columns >= depth;
    gemm::split(kernel, space, BLOCK_COLUMNS, threads, !is_matrix)
}

struct BoundGemm {
    gemm: Arc<IntegerGemm>,
    a: Access,
    matrix: Map,
    /// For a `B` that is packed at each run: its panels, where each starts, and their place in common memory.
    unpacked: Option<(Panels, Vec<usize>, usize)>,
    epilogue: Routine,
    requantise: Option<Requantise<Access>>,
    sides: [usize; 4],
    block_rows: usize,
    grid: Grid,
    bundles: usize,
    // In scratch memory.
    copied: usize,
    sums: usize,
}

impl Loaded for Arc<IntegerGemm> {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let (kernel, layout) = (&self.kernel, &mut binder.scratch);
        let sides @ [_, rows, _, depth] = sides(kernel, space);
        let block_rows = (BLOCK_BYTES / depth).clamp(FEWEST_ROWS, BLOCK_ROWS).min(rows);
        let panels =
            self.packed.is_none().then(|| Panels::new(kernel, space, self.multiplier, layout)).transpose()?;
        let unpacked = panels.map(|panels| {
            let starts = panels.starts(|_| panel::most_extras(depth.div_ceil(OCTET)));
            let room = binder.common.reserve::<u8>(starts[panels.count]);
            (panels, starts, room)
        });
        let (grid, bundles) = split(kernel, space, binder.threads);
        let results = space.with(&kernel.batch, &kernel.rows, &kernel.columns);
        Ok(Box::new(BoundGemm {
            gemm: Arc::clone(self),
            a: space.with(&kernel.batch, &kernel.rows, &kernel.depth).operand(&kernel.a)?,
            matrix: results.map(&self.matrix),
            unpacked,
            epilogue: self.epilogue.bind(results, Direction::Along, layout)?,
            requantise: self.requantise.as_ref().map(|requantise| requantise.bind(results)).transpose()?,
            sides,
            block_rows,
            grid,
            bundles,
            copied: layout.reserve::<Octet>(block_rows * depth.div_ceil(OCTET)),
            sums: layout.reserve::<i32>(block_rows * BLOCK_COLUMNS),
        }))
    }
}

impl BoundGemm {
    unsafe fn task(
        &self,
        run: &Run,
        scratch: Scratch,
        b: (*const u8, &[usize]),
        task: usize,
    ) -> Result<(), Error> {
        let ([_, rows, columns, depth], Multiplier { multiply, width, copy, .. }) =
            (self.sides, self.gemm.multiplier);
        let (tile, octets) = (self.grid.tile(task, rows, columns, BLOCK_COLUMNS), depth.div_ceil(OCTET));
        let first_panel = self.matrix.patch(tile.outer, 0, 0).value as usize * columns.div_ceil(width);
        let (base, blocks) = (run.base(self.a.buffer), tile.rows.div_ceil(self.block_rows));
        for block in 0..blocks {
            let own = share(tile.rows, blocks, block);
            let rows = tile.row + own.start..tile.row + own.end;
            let left = Tile::new(tile.outer, rows.clone(), 0..depth);
            // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest. What follows
            // a copied row meets weights of 0.
            unsafe {
                let in_place =
                    self.a.view(base, left).filter(|view| view.column == 1 && depth == octets * OCTET);
                let a = in_place.unwrap_or_else(|| {
                    let copied = View::rows(scratch.at::<u8>(self.copied), octets * OCTET);
                    self.a.read(base, left, copied, &[0; 8], copy);
                    copied
                });
                for columns in chunks(tile.column..tile.column + tile.columns, BLOCK_COLUMNS) {
                    let sums =
                        View::rows(scratch.at::<i32>(self.sums), columns.len().next_multiple_of(width));
                    for column in columns.clone().step_by(width) {
                        let [panel, next] =
                            [0, 1].map(|later| b.0.add(b.1[first_panel + column / width + later]));
                        let sums = sums.from(0, column - columns.start, size_of::<i32>());
                        multiply(&Product { rows: rows.len(), octets, a, panel, sums, next });
                    }
                    let done = Tile::new(tile.outer, rows.clone(), columns);
                    if self
                        .requantise
                        .as_ref()
                        .and_then(|requantise| requantise.run(run, done, sums))
                        .is_none()
                    {
                        self.epilogue.run_on::<i32>(run, scratch, done, sums)?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Bound for BoundGemm {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        if let Some((panels, starts, room)) = &self.unpacked {
            let tasks = task_count(panels.count, 4 * starts[panels.count], run.threads.count());
            run.each(tasks, &|task, scratch| {
                for panel in share(panels.count, tasks, task) {
                    // SAFETY: the caller vouches for the run, and binding reserved room for each panel at its largest.
                    unsafe {
                        panels
                            .read(run.base(panels.b.buffer), scratch, panel)
                            .pack(run.common.at(room + starts[panel]))
                    };
                }
                Ok(())
            })?;
        }
        let tasks = self.sides[0] * self.grid.down * self.grid.across;
        run.each(self.bundles, &|bundle, scratch| {
            let b = match (&self.gemm.packed, &self.unpacked) {
                (Some(packed), _) => (packed.block.as_ptr(), &packed.starts[..]),
                (_, Some((_, starts, room))) => (run.common.at::<u8>(*room).cast_const(), &starts[..]),
                _ => unreachable!("binding made room for a `b` that is not packed"),
            };
            // SAFETY: the caller vouches for the run.
            share(tasks, self.bundles, bundle)
                .try_for_each(|task| unsafe { self.task(run, scratch, b, task) })
        })
    }
}
