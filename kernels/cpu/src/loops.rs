//! Pointwise and row kernels: chooses which axes a tile spans, and walks the tiles.

use std::cmp::Reverse;
use std::sync::Arc;

use einfuse_plan::{Affine, Axis, Buffer, Dim, Loop, Op};
use smallvec::SmallVec;

use crate::Error;
use crate::access::{Space, Tile, chunks, share};
use crate::program::fold::Direction;
use crate::program::{Code, Ending, MAX_TILE, Routine, TILE, lower, unroll};
use crate::scratch::Scratch;
use crate::simd::Isa;
use crate::step::{Binder, Bound, Loaded, Run, task_count};
use crate::totals::{BoundTotals, Totals};
use crate::view::View;

type Axes = SmallVec<[Axis; 6]>;

/// An axis shorter than this wastes most of a vector.
const SHORT: usize = 8;
/// The width of a tile that is transposed on its way in or out.
const TRANSPOSED_WIDTH: usize = 32;
/// The width of a tile whose rows look up the same positions.
const GATHERED_WIDTH: usize = 128;
/// The most terms that are added one after another in `f32`.
const LONGEST_CHAIN: usize = 128;
/// Longer runs of a reduced axis are worth reading one at a time.
const LARGEST_GROUP: usize = 64;
/// With fewer units of work than this for each thread, an uneven share shows.
const FEW_UNITS: usize = 4;

/// What a loop's tiling depends on.
struct Nest {
    kept: Vec<Axis>,
    reduced: Vec<Axis>,
    /// The index of each store, and then of each load.
    indices: Vec<Affine>,
    /// The axes along which the position of some lookup changes.
    looked_up: Axes,
    scatters: bool,
    has_totals: bool,
}

pub(crate) struct LoadedLoop {
    nest: Nest,
    code: Arc<Code>,
    totals: Totals,
    /// For rows that are longer than a tile, if there are reductions.
    long_code: Option<Arc<Code>>,
    /// The same work with no columns, for when they are few and not contiguous.
    unrolled: Option<Box<LoadedLoop>>,
}

/// The roles of a loop's axes, and the size of its tiles.
struct Tiling {
    outer: Axes,
    rows: Axes,
    columns: Axes,
    height: usize,
    width: usize,
    /// `None` if each tile is done by itself.
    folds: Option<Direction>,
    /// How many neighbouring columns fold together, when the columns end in a reduced axis.
    group: usize,
}

impl Tiling {
    /// The independent units of work at each outer position, down and across.
    fn grid(&self, space: Space) -> (usize, usize) {
        let down = space.count(&self.rows).div_ceil(self.height);
        let across = space.count(&self.columns).div_ceil(self.width);
        match self.folds {
            None => (down, across),
            Some(Direction::Along) => (down, 1),
            Some(Direction::Across) => (1, across),
        }
    }
}

impl LoadedLoop {
    pub fn new(kernel: &Loop, extents: &[Dim], buffers: &[Buffer], isa: Isa) -> Self {
        let lowered = |ending| lower(&kernel.program, buffers, isa, ending);
        Self {
            nest: Nest::new(kernel),
            unrolled: unrolled(kernel, extents)
                .map(|kernel| Box::new(Self::new(&kernel, extents, buffers, isa))),
            code: lowered(Ending::Stores),
            totals: Totals::new(&kernel.program.totals, buffers, isa),
            long_code: (!kernel.columns.is_empty()).then(|| lowered(Ending::StoresAfterPasses)),
        }
    }
}

fn unrolled(kernel: &Loop, extents: &[Dim]) -> Option<Loop> {
    let program =
        (!kernel.columns.is_empty()).then(|| unroll(&kernel.program, &kernel.columns, extents))??;
    Some(Loop { rows: kernel.rows.clone(), columns: Vec::new(), program })
}

pub(crate) fn tasks(kernel: &Loop, extents: &[Dim], space: Space, threads: usize) -> usize {
    let nest = Nest::new(kernel);
    let tiling = nest.tiling(space, threads);
    match (tiling.folds == Some(Direction::Across)).then(|| unrolled(kernel, extents)).flatten() {
        Some(kernel) => tasks(&kernel, extents, space, threads),
        None => nest.units_and_tasks(&tiling, space, threads).1,
    }
}

impl Nest {
    fn new(Loop { rows, columns, program }: &Loop) -> Self {
        let stores = program.stores.iter().map(|store| &store.index);
        let loads = program.insts.iter().filter(|inst| matches!(inst.op, Op::Load { .. }));
        let positions: Vec<_> = loads.flat_map(|inst| inst.op.args()).collect();
        let moves = |axis: Axis| {
            let varies = program.varies_along(&[axis]);
            positions.iter().any(|&position| varies[position])
        };
        Self {
            looked_up: rows
                .iter()
                .chain(columns)
                .copied()
                .filter(|&axis| !positions.is_empty() && moves(axis))
                .collect(),
            kept: rows.clone(),
            reduced: columns.clone(),
            indices: stores.chain(program.loads().map(|load| &load.index)).cloned().collect(),
            scatters: program.stores.iter().any(|store| !store.lookups.is_empty()),
            has_totals: !program.totals.is_empty(),
        }
    }

    fn tiling(&self, space: Space, threads: usize) -> Tiling {
        match self.reduced[..] {
            [] if self.scatters => self.scatter_tiling(space),
            [] => self.pointwise_tiling(space),
            _ => self.reducing_tiling(space, threads),
        }
    }

    fn units_and_tasks(&self, tiling: &Tiling, space: Space, threads: usize) -> (usize, usize) {
        let (down, across) = tiling.grid(space);
        let units = space.count(&tiling.outer) * down * across;
        let points = space.count(&self.kept) * space.count(&self.reduced);
        (units, if self.scatters { 1 } else { task_count(units, points, threads) })
    }

    /// What it costs to put the lanes of a vector along an axis: each strided access, weighed by how much of
    /// it there is, and a lookup for each lane.
    fn lane_cost(&self, space: Space, axis: Axis) -> usize {
        let elements =
            |index: &Affine| index.axes().map(|axis| space.extents[axis]).fold(1, usize::saturating_mul);
        let strided = self.indices.iter().filter(|index| !matches!(space.stride(index, axis), 0 | 1));
        let idle_lanes = (2 * SHORT / space.extents[axis].min(2 * SHORT)) - 1;
        let points = space.count(&self.kept) * space.count(&self.reduced);
        // Pointwise tiles share their lookups among rows instead.
        let is_gathered = !self.reduced.is_empty() && self.looked_up.contains(&axis);
        let wasted = points.saturating_mul(idle_lanes + 4 * usize::from(is_gathered)) / 2;
        strided.map(elements).fold(wasted, usize::saturating_add)
    }

    /// The axis that vectors had best lie along, and its cost.
    fn best_lanes(&self, space: Space, axes: &[Axis]) -> Option<(usize, Axis)> {
        let candidates = axes.iter().rev().filter(|&&axis| space.extents[axis] > 1);
        candidates.map(|&axis| (self.lane_cost(space, axis), axis)).min_by_key(|candidate| candidate.0)
    }

    /// The axis that some access is contiguous along, while it is strided along `lanes`.
    fn transposed_axis(&self, space: Space, lanes: Axis, among: &[Axis]) -> Option<Axis> {
        let mut strided = self.indices.iter().filter(|index| !matches!(space.stride(index, lanes), 0 | 1));
        strided.find_map(|index| {
            among.iter().copied().find(|&axis| space.stride(index, axis) == 1 && space.extents[axis] > 1)
        })
    }

    /// The longest axis along which lookups stay the same, if they change along `lanes`. Their positions cost more than
    /// the loads, and are worked out once for a tile's rows.
    fn sharing_axis(&self, space: Space, lanes: Axis, among: &[Axis]) -> Option<Axis> {
        let sharing =
            among.iter().copied().filter(|axis| !self.looked_up.contains(axis) && space.extents[*axis] > 1);
        sharing.max_by_key(|&axis| space.extents[axis]).filter(|_| self.looked_up.contains(&lanes))
    }

    fn pointwise_tiling(&self, space: Space) -> Tiling {
        let lanes = self.best_lanes(space, &self.kept).map(|best| best.1);
        let mut outer: Axes = self.kept.iter().copied().filter(|&axis| Some(axis) != lanes).collect();
        if let Some(stored) = self.indices.first() {
            outer.sort_by_key(|&axis| Reverse(space.stride(stored, axis).abs()));
        }
        let columns: Axes = lanes.into_iter().collect();
        let mut width = space.count(&columns).min(TILE);
        let tall = lanes.and_then(|lanes| {
            let transposed = self.transposed_axis(space, lanes, &outer).map(|axis| (axis, TRANSPOSED_WIDTH));
            transposed.or_else(|| Some((self.sharing_axis(space, lanes, &outer)?, GATHERED_WIDTH)))
        });
        if let Some((axis, narrowest)) = tall {
            width = width.min((TILE / space.extents[axis]).max(narrowest) / SHORT * SHORT);
        }
        // One axis keeps every access a strided rectangle. It is the innermost of those that nearly fill a tile.
        let filling = outer.iter().copied().max_by_key(|&axis| space.extents[axis].min(TILE / 2 / width));
        let rows: Axes = tall.map(|tall| tall.0).or(filling).into_iter().collect();
        outer.retain(|axis| !rows.contains(axis));
        Tiling { outer, rows, columns, height: TILE / width, width, folds: None, group: 1 }
    }

    /// Keeps the order of the points, which decides which of two values for one address stays.
    fn scatter_tiling(&self, space: Space) -> Tiling {
        let (rows, columns) = self.kept.split_at(self.kept.len().saturating_sub(1));
        let width = space.count(columns).min(TILE);
        Tiling {
            outer: Axes::new(),
            rows: rows.into(),
            columns: columns.into(),
            height: TILE / width,
            width,
            folds: None,
            group: 1,
        }
    }

    /// A kept axis and a short reduced one that are contiguous together, as are the groups of a channels-last image and
    /// the channels in each. Neither fills a vector alone.
    fn grouped_lanes(&self, space: Space) -> Option<[Axis; 2]> {
        (!self.scatters && !self.has_totals).then_some(())?;
        let is_whole = |index: &&Affine| self.reduced.iter().all(|&axis| index.varies_along(axis));
        self.indices.iter().filter(is_whole).find_map(|index| {
            let with_stride = |axes: &[Axis], stride: usize| {
                let has_it = |&axis: &Axis| space.stride(index, axis) == stride as isize;
                axes.iter().copied().filter(|&axis| space.extents[axis] > 1).find(has_it)
            };
            let inner = with_stride(&self.reduced, 1)?;
            let group = space.extents[inner];
            let pays = group <= LARGEST_GROUP && space.count(&self.reduced) >= SHORT * group;
            Some([with_stride(&self.kept, group).filter(|_| pays)?, inner])
        })
    }

    fn reducing_tiling(&self, space: Space, threads: usize) -> Tiling {
        if let Some(lanes) = self.grouped_lanes(space) {
            return self.tiling_across(space, &lanes, threads);
        }
        let length = space.count(&self.reduced);
        let along = self.best_lanes(space, &self.reduced);
        let across = self.best_lanes(space, &self.kept).filter(|_| !self.has_totals);
        // Where either way transposes as much, too few long rows fit in a tile to do that with vectors.
        let wins = |cost: usize, rival: usize| {
            cost < rival || (cost == rival && cost > 0 && length > MAX_TILE / SHORT)
        };
        if let Some((_, lanes)) = across.filter(|across| along.is_none_or(|along| wins(across.0, along.0))) {
            return self.tiling_across(space, &[lanes], threads);
        }
        let mut columns = Axes::from(&self.reduced[..]);
        columns.sort_by_key(|&axis| Some(axis) == along.map(|best| best.1));
        let width = if length <= MAX_TILE { length } else { TILE };
        let (rows, height) = (self.kept[..].into(), (MAX_TILE / width).max(1));
        Tiling { outer: Axes::new(), rows, columns, height, width, folds: Some(Direction::Along), group: 1 }
    }

    /// The `lanes` are a kept axis, and perhaps then a reduced one.
    fn tiling_across(&self, space: Space, lanes: &[Axis], threads: usize) -> Tiling {
        let others =
            |axes: &[Axis]| -> Axes { axes.iter().copied().filter(|a| !lanes.contains(a)).collect() };
        let (outer, rows, group) = (others(&self.kept), others(&self.reduced), space.count(&lanes[1..]));
        let (length, unit) = (space.count(&rows), if group > 1 { group } else { 2 * SHORT });
        let height = if length <= LONGEST_CHAIN.min(MAX_TILE / unit) { length } else { LONGEST_CHAIN / 4 };
        let mut width = MAX_TILE / height / unit * unit;
        // A thread takes whole columns, so a few long ones, as in an instance norm, go in equal bands for all.
        let (count, images) = (space.count(lanes), space.count(&outer));
        if height < length && images * count.div_ceil(width) < FEW_UNITS * threads {
            let bands = count.div_ceil(width).next_multiple_of(threads.div_ceil(images));
            width = count.div_ceil(bands).next_multiple_of(unit);
        }
        Tiling { outer, rows, columns: lanes.into(), height, width, folds: Some(Direction::Across), group }
    }
}

impl Loaded for LoadedLoop {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let tiling = self.nest.tiling(space, binder.threads);
        let Tiling { ref outer, ref rows, ref columns, height, width, folds, group } = tiling;
        if let (Some(Direction::Across), Some(unrolled)) = (folds, &self.unrolled) {
            return unrolled.bind(space, binder);
        }
        let (grid, (units, tasks)) =
            (tiling.grid(space), self.nest.units_and_tasks(&tiling, space, binder.threads));
        let space = space.with(outer, rows, columns);
        let (rows, columns) = (space.count(rows), space.count(columns));
        let long = match folds {
            None => false,
            Some(Direction::Along) => columns > width,
            Some(Direction::Across) => rows > height,
        };
        let code = self.long_code.as_ref().filter(|_| long).unwrap_or(&self.code);
        let direction = folds.unwrap_or(Direction::Along);
        let routine = code.bind(space, direction, &mut binder.scratch)?.in_groups(group);
        let long =
            long.then(|| LongRows { direction, count: code.passes(), stores_vary: routine.stores_vary() });
        let totals = self.totals.bind(space, tasks, binder)?;
        Ok(Box::new(BoundLoop { routine, totals, rows, columns, height, width, grid, units, tasks, long }))
    }
}

/// How rows that are longer than a tile are done.
struct LongRows {
    direction: Direction,
    count: usize,
    stores_vary: bool,
}

struct BoundLoop {
    routine: Routine,
    totals: Option<BoundTotals>,
    rows: usize,
    columns: usize,
    height: usize,
    width: usize,
    grid: (usize, usize),
    units: usize,
    tasks: usize,
    long: Option<LongRows>,
}

impl BoundLoop {
    unsafe fn unit(&self, run: &Run, scratch: Scratch, unit: usize) -> Result<(), Error> {
        let (band, column) = (unit / self.grid.1, unit % self.grid.1 * self.width);
        let (outer, row) = (band / self.grid.0, band % self.grid.0 * self.height);
        let (rows, columns) =
            (row..self.rows.min(row + self.height), column..self.columns.min(column + self.width));
        let no_product = View::uniform(&0u64);
        // SAFETY: the tiles lie within the axes, and units do not overlap.
        let run_pass =
            |tile, pass, first| unsafe { self.routine.run_pass(run, scratch, tile, no_product, pass, first) };
        let Some(passes) = &self.long else { return run_pass(Tile::new(outer, rows, columns), 0, true) };

        for pass in 0..passes.count {
            let parts = match passes.direction {
                Direction::Along => chunks(0..self.columns, self.width),
                Direction::Across => chunks(0..self.rows, self.height),
            };
            let needed = if pass + 1 < passes.count || passes.stores_vary { usize::MAX } else { 1 };
            for part in parts.take(needed) {
                let first = part.start == 0;
                let tile = match passes.direction {
                    Direction::Along => Tile::new(outer, rows.clone(), part),
                    Direction::Across => Tile::new(outer, part, columns.clone()),
                };
                run_pass(tile, pass, first)?;
            }
        }
        Ok(())
    }
}

impl Bound for BoundLoop {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        run.each(self.tasks, &|task, scratch| {
            let sums = self.routine.totals(scratch);
            // SAFETY: the caller vouches for the run, and binding reserved room for the sums and for each task's copy.
            unsafe {
                (*sums).fill(0.0);
                share(self.units, self.tasks, task).try_for_each(|unit| self.unit(run, scratch, unit))?;
                if let Some(totals) = &self.totals {
                    totals.of_task(run, task).copy_from(sums.cast(), sums.len());
                }
            }
            Ok(())
        })?;
        // SAFETY: all the tasks have ended.
        self.totals.iter().try_for_each(|totals| unsafe { totals.finish(run) })
    }
}
