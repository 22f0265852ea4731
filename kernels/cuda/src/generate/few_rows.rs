//! Specialises `few_rows.cuh`, and chooses its strips, its ring and its splits.

use einfuse_plan::{
    BufferId, DType, Dim, Grouped, Hardware, Kernel, Math, Matmul, Place, Plan, Sizes, Step, Target,
};

use super::depth::describe_splits;
use super::direct;
use super::epilogue::Finish;
use super::groups::{row_tiles, write_groups};
use super::launch::{EXTREMES, Grid, Kernels, Launches, power_of_two, tiles};
use super::matmul::{arranged, limits, name};
use super::operand::{Tiled, describe_math, uses_tensor_cores, write_math};
use super::row::tail::Tail;
use super::sides::Sides;
use super::totals::Totals;
use super::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

/// Up to this many rows, the time goes in reading `b`.
pub(super) const FEW_ROWS: i64 = 16;
const WARPS: usize = 8;
/// The columns in a wide strip, counting both sides of a paired product.
const WIDE: usize = 64;
/// The fewest stages that a ring should have room for.
const STAGES: usize = 4;
/// One block streams a strip of this depth in less time than several would take to add up their sums.
const SHALLOW: i64 = 512;
/// What the driver and any folds take of the shared memory, for each block.
const RESERVED_BYTES: usize = 2048;

/// How the columns and the depth are dealt among blocks.
struct Strips {
    /// The batch, rows, columns and depth.
    extents: [Dim; 4],
    grouped: Option<Grouped>,
    /// Of each side.
    width: usize,
    /// The least depth for a block. Its sums, which another block must read, are then a small part of its traffic.
    least_share: i64,
}

impl Strips {
    /// Every strip reads all of A, so they are as wide as still gives each multiprocessor one.
    fn new(
        extents: [Dim; 4],
        grouped: Option<Grouped>,
        a_size: usize,
        sides: &Sides,
        hardware: &Hardware,
    ) -> Self {
        // A row of A should be at most a sixteenth of a wide strip.
        let wide = WIDE.max(16 * 8 * a_size / sides.bits());
        let widest = power_of_two(extents[2].as_const().unwrap_or(i64::MAX), 16, wide / sides.count());
        let narrowest = match sides {
            // Beside a narrower strip of codes, A would be a large part of what is read.
            Sides::Packed(_) => widest,
            Sides::Dense(sides, _) if sides[0].depth_major => 16,
            // Memory delivers 64 bytes at a time.
            Sides::Dense(_, size) => widest.min(64 / size),
        };
        let mut strips = Self { extents, grouped, width: widest, least_share: 1024 / sides.bits() as i64 };
        while strips.width > narrowest && strips.wanted_splits(&Dim::generous, hardware) > 1 {
            strips.width /= 2;
        }
        strips
    }

    fn count(&self, size: &impl Fn(&Dim) -> i64) -> i64 {
        let [batch, rows, columns, _] = self.extents.each_ref().map(size);
        let down = row_tiles(self.grouped, batch, rows.min(FEW_ROWS), FEW_ROWS as usize);
        down.saturating_mul(tiles(columns, self.width))
    }

    /// Enough blocks to a strip for nine tenths of the multiprocessors.
    fn wanted_splits(&self, size: &impl Fn(&Dim) -> i64, hardware: &Hardware) -> i64 {
        tiles(hardware.processors * 9 / 10, self.count(size).max(1) as usize)
    }

    /// As many of those as there is the depth for.
    fn splits(&self, size: &impl Fn(&Dim) -> i64, hardware: &Hardware) -> i64 {
        let depth = size(&self.extents[3]);
        let most = if depth > SHALLOW { depth / self.least_share } else { 1 };
        self.wanted_splits(size, hardware).min(most).max(1)
    }
}

/// One slot of a block's ring.
#[derive(Clone, Copy)]
struct Tile {
    rows: usize,
    depth: usize,
    stages: usize,
    column_warps: usize,
    /// The blocks that should fit on a multiprocessor.
    resident: usize,
}

/// A product, with its operands as the kernel copies them.
struct Product<'a> {
    kernel: &'a Matmul,
    a_size: usize,
    sides: Sides<'a>,
    finish: Finish<'a>,
    strips: Strips,
    fetches_early: bool,
    may_split: bool,
}

impl Product<'_> {
    /// A lies in its tile as it does in memory, unless the rows are too few to fill a copy.
    fn a(&self, scope: &Scope, rows: usize) -> Tiled<'_> {
        let Matmul { a, batch, rows: axes, depth, .. } = self.kernel;
        let (roles, math) = ([&batch[..], axes, depth], unconverted(scope, a.buffer));
        let depth_major = rows * self.a_size < 16 || Tiled::new(scope, a, roles, math).depth_major;
        Tiled::laid(scope, a, roles, math, depth_major)
    }

    fn stage_bytes(&self, rows: usize, depth: usize) -> usize {
        self.sides.tile_bytes(self.strips.width, depth) + rows * depth * self.a_size
    }

    /// A block takes only a share of its multiprocessor, so that the next launch can start beside it.
    fn tile(&self, rows: usize, hardware: &Hardware) -> Tile {
        // A scalar warp has a sum for each row in every lane.
        let is_heavy = !uses_tensor_cores(self.kernel.math) && rows > 4;
        let room = hardware.shared_bytes / if rows == 1 { 3 } else { 2 } - RESERVED_BYTES;
        // Terms of 32 bits take more registers than that many blocks would leave.
        let resident = if rows == 1 { 3 } else { 2 } - usize::from(self.a_size == 4 || is_heavy);

        // A warp's step takes 16 columns by 32 bytes, and every warp needs one.
        let (groups, step) = (self.strips.width / 16, 256 / self.sides.bits());
        let share =
            tiles(self.strips.extents[3].generous(), self.strips.splits(&Dim::generous, hardware) as usize);
        let mut depth = step * WARPS / groups;
        while self.stage_bytes(rows, 2 * depth) * STAGES <= room && 4 * depth as i64 <= share {
            depth *= 2;
        }
        let stages = (room / self.stage_bytes(rows, depth)).min(tiles(share, depth) as usize).max(2);
        let column_warps = (WARPS * step / depth).max(groups.div_ceil(if is_heavy { 1 } else { 2 }));
        Tile { rows, depth, stages, column_warps, resident }
    }

    fn source(&self, plan: &Plan, scope: &Scope, tile: &Tile, tail: Option<&Tail>) -> KernelSource {
        let (Self { kernel, fetches_early, may_split, .. }, columns) = (self, self.strips.width);
        let Tile { rows, depth, stages, column_warps, resident } = *tile;
        let (sum, depth_warps) = (kernel.math.accumulator(), WARPS / column_warps);
        let part_bytes = rows * self.sides.count() * columns * sum.size();
        let shared_bytes = (stages * self.stage_bytes(rows, depth))
            .max(self.finish.staging_bytes(rows, columns, sum) + depth_warps * part_bytes);

        let parts = tail.map_or_else(Vec::new, |tail| tail.parts(plan));
        let mut out = Writer::new(scope);
        out.waits_itself = true;
        write_math(&mut out, kernel.math);
        emit!(
            out,
            "static constexpr int ROWS = {rows}, COLUMNS = {columns}, DEPTH = {depth}, STAGES = {stages};"
        );
        emit!(out, "static constexpr int COLUMN_WARPS = {column_warps}, DEPTH_WARPS = {depth_warps};");
        emit!(out, "static constexpr int SHARED_BYTES = {shared_bytes};");
        emit!(out, "static constexpr bool FETCHES_EARLY = {fetches_early}, SPLITS = {may_split};");
        if *may_split {
            out.take_splits();
            out.take_counters();
        }
        out.extent_function("rows", &kernel.rows);
        out.extent_function("columns", &kernel.columns);
        out.extent_function("depth", &kernel.depth);
        write_groups(&mut out, kernel);
        self.a(scope, rows).write(&mut out, "A");
        self.sides.write(&mut out, depth);
        self.finish.write(&mut out, sum);
        emit!(out, "static constexpr bool HAS_TAIL = {};", tail.is_some());
        if let Some(tail) = tail {
            out.take_counters();
            tail.write(&mut out, &parts);
        }
        out.finish(Entry {
            name: name(kernel),
            headers: &["few_rows.cuh"],
            call: "few_rows_product(step)",
            launch_bounds: (32 * WARPS, resident),
            shared_bytes,
        })
    }
}

/// The math whose tiles hold a buffer's elements as they are.
fn unconverted(scope: &Scope, buffer: BufferId) -> Math {
    match scope.dtype(buffer) {
        DType::F16 => Math::F16,
        DType::Bf16 => Math::Bf16,
        DType::U8 | DType::I8 => Math::I8,
        _ => Math::F32,
    }
}

/// Whether a product has few rows at some sizes, and sums of 32 bits.
pub(super) fn suits(scope: &Scope, kernel: &Matmul) -> bool {
    EXTREMES.iter().any(|&size| scope.extent(&kernel.rows).at_scale(size) <= FEW_ROWS)
        && kernel.math.accumulator().size() == 4
        && kernel.grouped() != Some(Grouped::Depth)
        && !direct::suits(scope, kernel)
}

/// `None` unless the step is a product that it [`suits`].
pub(super) fn kernels(
    plan: &Plan,
    step: &Step,
    tail: Option<&Tail>,
    hardware: &Hardware,
) -> Option<Kernels<Geometry>> {
    let (Kernel::Matmul(kernel), mut scope) = (&step.kernel, Scope::new(plan, &step.extents)) else {
        return None;
    };
    let [least, most] = EXTREMES.map(|size| scope.extent(&kernel.rows).at_scale(size));
    suits(&scope, kernel).then_some(())?;
    let kernel = &arranged(&mut scope, kernel);
    let Matmul { batch, rows, columns, depth, .. } = kernel;
    let extents = [batch, rows, columns, depth].map(|role| scope.extent(role));
    let [of_a, of_b] = [&kernel.a, &kernel.b].map(|operand| unconverted(&scope, operand.buffer));
    let sides = Sides::new(&mut scope, kernel, of_b);
    let strips = Strips::new(extents.clone(), kernel.grouped(), of_a.storage().size(), &sides, hardware);
    // No step writes an input, and a run's first launch waits for all that came before the run.
    let is_settled = |b: BufferId| matches!(scope.buffer(b).place, Place::Weight(_) | Place::Input(_));
    let is_static = [0, 2, 3]
        .into_iter()
        .chain(kernel.grouped().map(|_| 1))
        .all(|role| extents[role].as_const().is_some());
    let product = Product {
        kernel,
        a_size: of_a.storage().size(),
        sides,
        finish: Finish::new(&scope, &kernel.epilogue, [batch, rows, columns]),
        fetches_early: matches!(hardware.target, Target::Cuda(90..))
            && kernel.groups.is_none()
            && [&kernel.b].into_iter().chain(&kernel.paired).all(|b| is_settled(b.buffer)),
        may_split: !is_static || strips.splits(&Dim::generous, hardware) > 1,
        strips,
    };

    // A single row has a kernel of its own, which spends no shared memory on the others.
    let mut heights = vec![power_of_two(least.max(most), 1, FEW_ROWS as usize)];
    if least == 1 && most > 1 {
        heights.insert(0, 1);
    }
    let tiles: Vec<_> = heights.into_iter().map(|rows| product.tile(rows, hardware)).collect();
    let sources = tiles.iter().map(|tile| product.source(plan, &scope, tile, tail)).collect();
    let early = if product.fetches_early { ", which start before the launch ahead has ended" } else { "" };
    let how = format!(
        "{}; {} of A, {}{early}",
        describe_math(kernel.math),
        product.a(&scope, tiles[tiles.len() - 1].rows).describe(),
        product.sides.describe()
    );
    let geometry = Geometry {
        sides: product.sides.count(),
        span: product.finish.spans(1, product.strips.width)[1],
        strips: product.strips,
        tiles,
        totals: Totals::new(&scope, &kernel.epilogue, [rows, columns]),
        how,
    };
    Some(Kernels { sources, limits: limits(&extents), geometry })
}

pub(super) struct Geometry {
    strips: Strips,
    sides: usize,
    /// One for each source, the lowest first.
    tiles: Vec<Tile>,
    totals: Totals,
    /// The columns that a part of a total covers.
    span: usize,
    /// The part of the reason that is the same at every size.
    how: String,
}

impl Geometry {
    pub fn suits(&self, size: impl Fn(&Dim) -> i64) -> bool {
        size(&self.strips.extents[1]) <= FEW_ROWS
    }

    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        let (size, Strips { extents, width, .. }) = (|dim: &Dim| dim.eval(sizes), &self.strips);
        let source = if size(&extents[1]) <= 1 { 0 } else { self.tiles.len() - 1 };
        let Tile { rows, depth, .. } = self.tiles[source];
        let splits = self.strips.splits(&size, hardware).min(tiles(size(&extents[3]), depth)).max(1);
        let blocks = self.strips.count(&size).saturating_mul(splits);
        let reason =
            format!("{rows}x{width}x{depth} tiles, for few rows; {}{}", self.how, describe_splits(splits));
        let grid = Grid::new(source, blocks, [32 * WARPS, 1], reason).tiled(rows, *width);
        let partial_bytes =
            if splits > 1 { blocks as usize * rows * self.sides * width * size_of::<f32>() } else { 0 };
        // One tile has all the rows, so no launch merges the totals.
        self.totals.complete(
            Launches { splits, partial_bytes, ..Launches::of([grid]) },
            [rows, self.span],
            0,
            sizes,
        )
    }
}
