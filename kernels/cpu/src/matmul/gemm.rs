//! Runs a product in cache blocks.
//!
//! A task is some rows by some panels of columns. It takes the depth a slice at a time; for each slice, all the
//! rows sweep over each panel of `B` while the next is being fetched. A panel that is complete goes straight
//! through the epilogue.

mod gemv;
mod grouped;
mod turned;

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use einfuse_plan::{Axis, DType, Dim, Grouped, Matmul, Operand, Step};
use smallvec::SmallVec;

use self::grouped::{BoundGroups, shallow_slice};
use super::encoded::strips::{OCTET, Strips};
use super::fused::Fused;
use super::grid::{Grid, TASK_COLUMNS, TASK_ROWS};
use super::packed::{Loader, Packed};
use super::{MAX_RUN, point_at_runs, streamed};
use crate::Error;
use crate::access::{Access, Map, Space, Tile, chunks, share};
use crate::multiply::{Ahead, Before, Finish, Left, Multiplier, Product, TILE_ROWS, is_wide};
use crate::program::fold::Direction;
use crate::program::{Code, Ending, Routine, lower};
use crate::reader::Reader;
use crate::scratch::Scratch;
use crate::simd::portable::{Portable, Ring};
use crate::simd::{Isa, Lanes, dispatch};
use crate::step::{Binder, Bound, Loaded, Method, Run};
use crate::view::View;

const SLICE_DEPTH: usize = 512;
/// Runs of `A` shorter than this are copied together, rather than read through pointers.
const SHORTEST_RUN: usize = 3;
/// The same, when so many panels share the copy that each run's overhead would cost more.
const SHORTEST_SHARED_RUN: usize = 33;
const SHARING_PANELS: usize = 4;
/// The fewest channels that are worth transposing, which is a vector's worth.
const FEWEST_TRANSPOSED: i64 = 8;
const SLICE_RUNS: usize = 64;
/// The size of a `B` that stays in the second-level cache from task to task.
const CACHED_ELEMENTS: usize = 1 << 17;
/// Multiplications that are worth handing to another thread.
const TASK_GRAIN: usize = 1 << 17;
/// The most tensors of an epilogue that are fetched during the product: a residual, a sum and its activation.
const FETCHED_VIEWS: usize = 3;
/// The parts of `B` that are read side by side when it is used only once.
const STREAMS: usize = 8;

pub(super) struct Gemm<T> {
    pub kernel: Matmul,
    pub multiplier: Multiplier<T>,
    pub streams: Option<streamed::Kernels>,
    pub gemv: gemv::Kernels<T>,
    pub packed: Option<Packed>,
    /// In place of that, for an encoded weight.
    pub strips: Option<Arc<Strips>>,
    pub epilogue: Arc<Code>,
    pub fused: Option<Fused<T, Operand>>,
    pub isa: Isa,
}

/// How a slice of `A` gets to the register tiles. Each has room in scratch memory.
#[derive(Clone, Copy)]
enum LeftSource {
    /// In place, as contiguous runs of the given length.
    Pointers {
        run: usize,
        table: usize,
        spare: usize,
    },
    Copied {
        slice: usize,
    },
}

enum RightSource {
    /// Where each batch's matrix starts.
    Packed(Map),
    /// The first strip of each batch's matrix.
    Decoded {
        matrix: Map,
        slice: usize,
    },
    Read {
        reader: Reader,
        slice: usize,
    },
}

/// Some rows and columns of a batch, and the depth that they sum over.
struct Task {
    tile: Tile,
    depths: Range<usize>,
    /// What its thread is likely to take next.
    next: Tile,
}

struct BoundGemm<T> {
    gemm: Arc<Gemm<T>>,
    a: Reader,
    left: LeftSource,
    right: RightSource,
    epilogue: Routine,
    fused: Option<Fused<T, Access>>,
    rows: usize,
    columns: usize,
    depth: usize,
    /// The most depth in a slice.
    slice: usize,
    is_shallow: bool,
    grid: Grid,
    batches: usize,
    groups: Option<BoundGroups>,
    /// Neighbouring tasks that a thread takes at once.
    bundles: usize,
    /// Where the sums start in scratch memory.
    sums: usize,
}

pub(crate) fn load(
    step: &Step,
    kernel: &Matmul,
    packs: bool,
    loader: &mut Loader,
) -> Result<Box<dyn Loaded>, Error> {
    match kernel.math.accumulator() {
        DType::F32 => dispatch!(loader.isa, V => load_as::<V>(step, kernel, packs, loader)),
        DType::F64 => load_as::<Portable<f64>>(step, kernel, packs, loader),
        _ => load_as::<Portable<i64>>(step, kernel, packs, loader),
    }
}

fn load_as<V: Lanes<Element: Ring>>(
    step: &Step,
    kernel: &Matmul,
    packs: bool,
    loader: &mut Loader,
) -> Result<Box<dyn Loaded>, Error> {
    let kernel = in_reading_order(kernel, &step.extents);
    let packed = packs.then(|| Packed::new(step, &kernel, &Multiplier::new::<V>(), loader)).transpose()?;
    Ok(Box::new(Arc::new(Gemm { packed, ..unpacked::<V>(kernel, loader) })))
}

/// The product with an encoded weight, whose depth keeps its order.
pub(super) fn decoding(kernel: &Matmul, strips: Arc<Strips>, loader: &Loader) -> Box<dyn Loaded> {
    let gemm = dispatch!(loader.isa, V => unpacked::<V>(kernel.clone(), loader));
    Box::new(Arc::new(Gemm { strips: Some(strips), ..gemm }))
}

fn unpacked<V: Lanes<Element: Ring>>(kernel: Matmul, loader: &Loader) -> Gemm<V::Element> {
    let epilogue = lower(&kernel.epilogue, loader.buffers, loader.isa, Ending::Stores);
    let fused = Fused::new(&kernel.epilogue, loader.buffers, kernel.math.accumulator());
    let (multiplier, streams) = (Multiplier::new::<V>(), streamed::kernels::<V>());
    let gemv = gemv::Kernels::new::<V>();
    Gemm { kernel, fused, multiplier, streams, gemv, packed: None, strips: None, epilogue, isa: loader.isa }
}

/// The sum may go in any order, so it goes in that of `a` in memory, which gives the longest runs.
pub(super) fn in_memory_order(kernel: &Matmul) -> Matmul {
    let mut kernel = kernel.clone();
    if kernel.grouped() != Some(Grouped::Depth) {
        kernel.depth.sort_by_key(|&axis| Reverse(kernel.a.index.stride(axis).generous().unsigned_abs()));
    }
    kernel
}

/// As in memory, unless `a` is an image whose many channels come first. Its runs would then be a few taps each, so the
/// channels go innermost, and the pixels under each tap are transposed as one rectangle.
fn in_reading_order(kernel: &Matmul, extents: &[Dim]) -> Matmul {
    let Matmul { a, rows, .. } = kernel;
    let length = |axis: Axis| extents[axis].generous();
    let stride = |axis: Axis| a.index.stride(axis).generous().unsigned_abs();
    let mut kernel = in_memory_order(kernel);
    if let (Some(&pixel), Some(&tap)) = (rows.last(), kernel.depth.last())
        && let Some(channel) = kernel.depth.iter().copied().max_by_key(|&axis| length(axis))
        && length(channel) >= FEWEST_TRANSPOSED.max(2 * length(tap))
        && stride(pixel) < stride(channel)
        && kernel.groups.is_none()
    {
        kernel.depth.sort_by_key(|&axis| axis == channel);
    }
    kernel
}

pub(crate) fn tasks(kernel: &Matmul, extents: &[Dim], space: Space, panel: usize, threads: usize) -> usize {
    let copies_a = contiguous_run(&in_reading_order(kernel, extents), space, panel).is_none();
    split(kernel, space, panel, threads, copies_a).1
}

/// The grid of tasks, and the number of bundles that they are handed out in.
pub(super) fn split(
    kernel: &Matmul,
    space: Space,
    panel: usize,
    threads: usize,
    copies_a: bool,
) -> (Grid, usize) {
    let [batches, rows, columns, depth] = even_sides(kernel, space);
    // Reading `B` costs as much as a few rows of arithmetic.
    let work = [batches, rows.max(TILE_ROWS), columns, depth].into_iter().fold(1, usize::saturating_mul);
    let worthwhile = (work / TASK_GRAIN).max(1);
    let grid = Grid::new(batches, rows, columns, panel, threads.min(worthwhile), copies_a);
    (grid, worthwhile.min(batches * grid.down * grid.across))
}

/// The numbers of batches, rows and columns, and the depth.
pub(super) fn sides(kernel: &Matmul, space: Space) -> [usize; 4] {
    [&kernel.batch, &kernel.rows, &kernel.columns, &kernel.depth].map(|role| space.count(role))
}

/// The same, with any groups taken to be equal.
fn even_sides(kernel: &Matmul, space: Space) -> [usize; 4] {
    let sides = sides(kernel, space);
    kernel
        .grouped()
        .map_or(sides, |along| along.evenly(sides.map(|side| side as i64)).map(|side| side as usize))
}

impl<T: Ring> Loaded for Arc<Gemm<T>> {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        if binder.method == Method::Streamed {
            return streamed::bind(self, space, binder);
        }
        let Gemm { kernel, multiplier, isa, .. } = &**self;
        let (layout, panel, accumulator) = (&mut binder.scratch, multiplier.panel, kernel.math.accumulator());
        let [batches, rows, columns, depth] = sides(kernel, space);
        let most_rows = rows.min(TASK_ROWS);
        let deepest = if depth <= MAX_RUN || rows <= TILE_ROWS { MAX_RUN } else { SLICE_DEPTH };
        let shallow = shallow_slice(self, space);
        let deepest = shallow.unwrap_or(deepest);
        let mut slice = depth.div_ceil(depth.div_ceil(deepest));

        let a_space = space.with(&kernel.batch, &kernel.rows, &kernel.depth);
        let a = Reader::new(a_space, &kernel.a, accumulator, *isa, most_rows * deepest.min(depth), layout)?;
        let left = match contiguous_run(kernel, space, panel) {
            Some(run) => {
                let evenly = |count: usize, most: usize| count.div_ceil(count.div_ceil(most));
                slice = if run <= deepest {
                    run * evenly(depth / run, SLICE_RUNS.min(deepest / run))
                } else {
                    evenly(run, deepest).next_multiple_of(STREAMS)
                };
                let spare =
                    layout.reserve::<T>(if a.access.bounds.is_empty() { 0 } else { most_rows * slice });
                LeftSource::Pointers {
                    run,
                    spare,
                    table: layout.reserve::<usize>(most_rows * slice.div_ceil(run)),
                }
            }
            None => LeftSource::Copied { slice: layout.reserve::<T>(most_rows * slice) },
        };
        let b_space = space.with(&kernel.batch, &kernel.depth, &kernel.columns);
        let right = match (&self.packed, &self.strips) {
            (Some(packed), _) => RightSource::Packed(b_space.map(&packed.matrix)),
            (_, Some(strips)) => RightSource::Decoded {
                matrix: b_space.map(&strips.matrix),
                slice: layout.reserve::<T>((slice + 2 * OCTET) * panel),
            },
            _ => RightSource::Read {
                reader: Reader::new(b_space, &kernel.b, accumulator, *isa, slice * panel, layout)?,
                slice: layout.reserve::<T>(slice * panel),
            },
        };
        let space = space.with(&kernel.batch, &kernel.rows, &kernel.columns);
        let epilogue = self.epilogue.bind(space, Direction::Along, layout)?;
        let fused = self.fused.as_ref().map(|fused| fused.bind(space)).transpose()?;
        let groups = BoundGroups::new(self, space, layout)?;
        let sums = layout.reserve::<T>(most_rows * if slice < depth { TASK_COLUMNS } else { panel });
        let (grid, bundles) =
            split(kernel, space, panel, binder.threads, matches!(left, LeftSource::Copied { .. }));
        Ok(Box::new(BoundGemm {
            gemm: Arc::clone(self),
            a,
            left,
            right,
            epilogue,
            fused,
            rows,
            columns,
            depth,
            slice,
            is_shallow: shallow.is_some(),
            grid,
            batches,
            groups,
            bundles,
            sums,
        }))
    }
}

/// The length of the runs of depth that can be read in place, if that is worth doing.
fn contiguous_run(kernel: &Matmul, space: Space, panel: usize) -> Option<usize> {
    // A group's depth may start and end anywhere in a run.
    (kernel.grouped() != Some(Grouped::Depth)).then_some(())?;
    let [_, _, columns, depth] = sides(kernel, space);
    let walk = |affine| space.with(&[], &[], &kernel.depth).map(affine).columns;
    let run = kernel.a.affines().map(|affine| walk(affine).at(0).1).fold(depth, usize::min);
    let is_native = space.buffers[kernel.a.buffer].dtype.size() == kernel.math.accumulator().size();
    let shortest = if columns.div_ceil(panel) < SHARING_PANELS { SHORTEST_RUN } else { SHORTEST_SHARED_RUN };
    (is_native && walk(&kernel.a.index).step() == 1 && run >= shortest.min(depth)).then_some(run)
}

impl<T: Ring> BoundGemm<T> {
    fn tile_of(&self, task: usize) -> Tile {
        self.grid.tile(task, self.rows, self.columns, self.gemm.multiplier.panel)
    }

    /// The slice that starts at `start`. It is whole runs, or lies within one.
    fn slice_at(&self, start: usize) -> Range<usize> {
        let end = match self.left {
            LeftSource::Pointers { run, .. } if run > self.slice => (start / run + 1) * run,
            _ => self.depth,
        };
        start..end.min(start + self.slice)
    }

    /// Where a slice of the panel at `column` is, if `B` is packed, and the panel's width.
    fn packed_at(&self, batch: usize, column: usize, depth: usize) -> Option<(*const T, usize)> {
        let (RightSource::Packed(matrix), Some(packed)) = (&self.right, &self.gemm.packed) else {
            return None;
        };
        let multiplier = &self.gemm.multiplier;
        let width = multiplier.padded(multiplier.panel.min(self.columns - column));
        let offset = matrix.patch(batch, 0, 0).value as usize + column * self.depth + depth * width;
        Some((packed.start::<T>().wrapping_add(offset), width))
    }

    /// What to fetch during one slice of a panel: usually the next, which may start the next task.
    fn ahead(
        &self,
        run: &Run,
        &Task { tile, next, .. }: &Task,
        a: Left<T>,
        columns: &Range<usize>,
        depths: &Range<usize>,
    ) -> Option<Ahead> {
        if self.is_shallow {
            return self.next_panel(run, tile, columns, depths);
        }
        if tile.rows <= TILE_ROWS {
            return None;
        }
        // A small `B` stays in cache, and it is the first sweep over `A` that waits.
        if columns.start == tile.column && self.grid.down > 1 && self.depth * self.columns <= CACHED_ELEMENTS
        {
            if let Left::Strided { start, row, .. } = a
                && row == self.depth as isize
            {
                let start = start.wrapping_add(2 * TILE_ROWS * self.depth).cast_mut().cast();
                return Some(Ahead::Bytes(start, tile.rows * self.depth * size_of::<T>()));
            }
            // Where windows overlap, only the last tap meets new pixels.
            let access = &self.a.access;
            if let Ok(pitch) = usize::try_from(access.index.rows.step())
                && matches!(self.left, LeftSource::Pointers { .. })
                && pitch < self.depth
                && next.row != tile.row
            {
                let start = access.address(run.base(access.buffer), next.outer, next.row, self.depth - 1);
                return Some(Ahead::Bytes(start, next.rows * pitch * size_of::<T>()));
            }
        }
        let (batch, column, depth) = if columns.end < tile.column + tile.columns {
            (tile.outer, columns.end, depths.start)
        } else if depths.end < self.depth {
            (tile.outer, tile.column, depths.end)
        } else {
            (next.outer, next.column, 0)
        };
        let (start, width) = self.packed_at(batch, column, depth)?;
        Some(Ahead::Bytes(start.cast_mut().cast(), self.slice_at(depth).len() * width * size_of::<T>()))
    }

    /// A slice of `A`, and the length of its runs.
    unsafe fn left(&self, run: &Run, scratch: Scratch, tile: Tile) -> (Left<T>, usize) {
        let base = run.base(self.a.access.buffer);
        // SAFETY: binding reserved room for the largest tile.
        unsafe {
            let view = match self.left {
                LeftSource::Copied { slice } => {
                    self.a.read::<T>(base, scratch, tile, scratch.at(slice), tile.columns)
                }
                LeftSource::Pointers { run, table, spare } => {
                    let Some(view) = self.a.view(base, tile) else {
                        let (run, pointers) = (run.min(tile.columns), scratch.at(table));
                        point_at_runs(&self.a.access, base, tile, run, pointers, scratch.at(spare));
                        return (Left::Table { pointers, runs: tile.columns / run }, run);
                    };
                    view
                }
            };
            let (start, row) = (view.start.cast(), view.row);
            if tile.rows <= TILE_ROWS && tile.columns.is_multiple_of(STREAMS) {
                (Left::Interleaved { start, row, streams: STREAMS }, tile.columns)
            } else {
                (Left::Strided { start, row, step: 1 }, tile.columns)
            }
        }
    }

    /// A slice of a panel of `B`, which `rows` rows will sweep over.
    unsafe fn right(&self, run: &Run, scratch: Scratch, tile: Tile, rows: usize) -> View {
        if let (RightSource::Decoded { matrix, slice }, Some(strips)) = (&self.right, &self.gemm.strips) {
            let lanes = strips.shape.lanes;
            let first = matrix.patch(tile.outer, 0, 0).value as usize + tile.column / lanes;
            let (own, depths) = (first..first + tile.columns.div_ceil(lanes), tile.row..tile.row + tile.rows);
            // SAFETY: binding reserved room for the largest tile, and only a product of `f32` has strips.
            return unsafe { strips.decode(own, depths, scratch.at(*slice)) };
        }
        let RightSource::Read { reader, slice } = &self.right else {
            let (start, width) = self.packed_at(tile.outer, tile.column, tile.row).expect("`b` is packed");
            return View::rows(start, width);
        };
        let (base, padded) = (run.base(reader.access.buffer), self.gemm.multiplier.padded(tile.columns));
        let in_place =
            |view: &View| padded == tile.columns && (rows <= 2 * TILE_ROWS || view.row == padded as isize);
        // SAFETY: binding reserved room for the largest tile.
        let copied = || unsafe { reader.read_padded::<T>(base, scratch, tile, scratch.at(*slice), padded) };
        reader.view(base, tile).filter(in_place).unwrap_or_else(copied)
    }

    unsafe fn task(&self, run: &Run, scratch: Scratch, task: &Task) -> Result<(), Error> {
        let (tile, Range { start, end }, multiplier) =
            (task.tile, task.depths.clone(), &self.gemm.multiplier);
        let slice_at = |start: usize| start..end.min(self.slice_at(start).end);
        let mut depths = slice_at(start);
        loop {
            // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
            unsafe {
                let (a, length) =
                    self.left(run, scratch, Tile { column: depths.start, columns: depths.len(), ..tile });
                for columns in chunks(tile.column..tile.column + tile.columns, multiplier.panel) {
                    let b = self.right(
                        run,
                        scratch,
                        Tile::new(tile.outer, depths.clone(), columns.clone()),
                        tile.rows,
                    );
                    let ahead =
                        self.ahead(run, task, a, &columns, &depths).unwrap_or(Ahead::Bytes(b.start, 0));
                    let kept_apart =
                        if self.slice < self.depth { (columns.start - tile.column) * tile.rows } else { 0 };
                    let sums = View::rows(
                        scratch.at::<T>(self.sums).add(kept_apart),
                        multiplier.padded(columns.len()),
                    );
                    let before = if depths.start == start { Before::Nothing } else { Before::Sums(sums) };
                    let (rows, finish) = (tile.rows, Finish::to(sums));
                    let product = Product {
                        rows,
                        columns: columns.len(),
                        run: length,
                        a,
                        b,
                        before,
                        finish,
                        ahead,
                        soon: &[],
                    };
                    if depths.end < end {
                        multiplier.multiply(&product);
                    } else {
                        let next = (columns.end == tile.column + tile.columns).then_some(task.next);
                        let panel = Tile { column: columns.start, columns: columns.len(), ..tile };
                        self.complete(run, scratch, product, panel, next)?;
                    }
                }
            }
            if depths.end == end {
                return Ok(());
            }
            depths = slice_at(depths.end);
        }
    }

    /// Runs the last product of a panel, and the epilogue. If the panel ends a task, `next` is the one after.
    unsafe fn complete(
        &self,
        run: &Run,
        scratch: Scratch,
        product: Product<T>,
        tile: Tile,
        next: Option<Tile>,
    ) -> Result<(), Error> {
        let multiplier = &self.gemm.multiplier;
        // A narrow tile fetches the panel to the right of these views, which must then be the next task's first.
        let (coming, back) = match next.filter(|_| !is_wide(multiplier.panel * size_of::<T>())) {
            Some(next) => (next, multiplier.panel * size_of::<T>()),
            None => (tile, 0),
        };
        let views = self.epilogue.touched(run, coming).take(FETCHED_VIEWS);
        let soon: SmallVec<[View; FETCHED_VIEWS]> =
            views.map(|view| View { start: view.start.wrapping_sub(back), ..view }).collect();
        let fused = self.fused.as_ref().filter(|_| tile.columns == multiplier.padded(tile.columns));
        let finish = fused.and_then(|fused| fused.finish(run, tile));
        // SAFETY: the caller vouches for the product, and the epilogue's views are whole vectors wide.
        unsafe {
            multiplier.multiply(&Product {
                finish: finish.unwrap_or(product.finish),
                soon: &soon,
                ..product
            });
            if finish.is_some() {
                Ok(())
            } else {
                self.epilogue.run_on::<T>(run, scratch, tile, product.finish.to)
            }
        }
    }
}

impl<T: Ring> Bound for BoundGemm<T> {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        if let Some(groups) = &self.groups {
            // SAFETY: the caller vouches for the run.
            return unsafe { self.run_groups(run, groups) };
        }
        let tasks = self.batches * self.grid.down * self.grid.across;
        let task = |number| Task {
            tile: self.tile_of(number),
            depths: 0..self.depth,
            next: self.tile_of(number + 1),
        };
        run.each(self.bundles, &|bundle, scratch| {
            // SAFETY: the caller vouches for the run.
            share(tasks, self.bundles, bundle).try_for_each(|n| unsafe { self.task(run, scratch, &task(n)) })
        })
    }
}
