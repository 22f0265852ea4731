//! Specialises `gemm.cuh`, and chooses its tile.

use einfuse_plan::{Dim, Form, Grouped, Hardware, Math, Matmul, Op, Operand, Sizes};

use super::depth::{BYTES_IN_A_CYCLE, Workload, describe_splits};
use super::encoded::encodings;
use super::epilogue::Finish;
use super::groups::{row_tiles, write_groups};
use super::launch::{EXTREMES, Grid, Kernels, Launches, Limit, power_of_two, tiles};
use super::operand::{Tiled, describe_math, order_role, uses_tensor_cores, write_math};
use super::repack::repack;
use super::sides::Sides;
use super::totals::Totals;
use super::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

/// A block's share of the product.
#[derive(Clone, Copy, Debug)]
struct Tile {
    rows: usize,
    columns: usize,
    depth: usize,
    stages: usize,
    /// Along the rows and the columns. Each side of a paired product has this many.
    warps: [usize; 2],
}

const THREADS: usize = 128;
/// The share of the depth from which a large tile pays for adding up its sums.
const LARGE_SHARE: i64 = 1024;

/// The tiles for too few rows to fill the GPU with large tiles, and for many. None needs more than
/// 72 KiB, so two blocks share a multiprocessor, and one's epilogue overlaps the other's main loop.
fn tiles_for(math: Math, columns: &Dim, depth: &Dim, b: &Sides) -> [Tile; 2] {
    let (size, tensor_cores, sides) = (math.storage().size(), uses_tensor_cores(math), b.count());
    let fitted = |dim: &Dim, least, most| power_of_two(dim.as_const().unwrap_or(i64::MAX), least, most);
    // The depth of one instruction, or of one 16-byte load.
    let step = if tensor_cores { 32 } else { 16 } / size;
    let tile = |rows, most_columns: usize, depth_bytes: usize, stages| {
        let columns = fitted(columns, 16, most_columns / sides);
        let warps = if columns >= 64 || rows < 64 || sides == 2 { [2, 2 / sides] } else { [4, 1] };
        // A column of packed codes needs 16 bytes too.
        let depth = fitted(depth, step, depth_bytes / size).max(128 / b.bits());
        Tile { rows, columns, depth, stages, warps }
    };
    // Decoding needs registers that the widest tile does not leave.
    let widest = if matches!(b, Sides::Packed(_)) { 64 } else { 128 };
    match math {
        Math::F16 | Math::Bf16 | Math::Tf32 | Math::I8 => [tile(64, 64, 128, 4), tile(128, widest, 64, 4)],
        Math::F32 => [tile(64, 32, 64, 4), tile(128, 64, 64, 3)],
        Math::F64 | Math::I64 => [tile(32, 32, 64, 3), tile(64, 32, 64, 3)],
    }
}

/// The batch, rows, columns and depth.
type Extents = [i64; 4];

fn blocks([batch, rows, columns, _]: Extents, grouped: Option<Grouped>, tile: &Tile) -> i64 {
    row_tiles(grouped, batch, rows, tile.rows).saturating_mul(tiles(columns, tile.columns))
}

/// Groups are taken to be equal, since their sizes never reach the host.
fn typical(extents: Extents, grouped: Option<Grouped>) -> Extents {
    grouped.map_or(extents, |along| along.evenly(extents))
}

/// A position in what [`tiles_for`] gives. It never falls as an extent grows.
fn choose(extents: Extents, [medium, large]: &[Tile; 2], hardware: &Hardware) -> usize {
    let [_, rows, _, depth] = extents;
    let large_blocks = blocks(extents, None, large).saturating_mul((depth / LARGE_SHARE).max(1));
    usize::from(rows > medium.rows as i64 && large_blocks >= hardware.processors)
}

fn workload(
    extents: Extents,
    grouped: Option<Grouped>,
    tile: &Tile,
    math: Math,
    sides: usize,
    hardware: &Hardware,
) -> Workload {
    let (Tile { rows, columns, depth, .. }, size) = (*tile, math.storage().size());
    // The multiply-adds that a multiprocessor does in a cycle, roughly. Two blocks share it.
    let rate = if uses_tensor_cores(math) { 2048 } else { 256 } / size;
    let copying = ((rows + sides * columns) * depth * size) as f64 / BYTES_IN_A_CYCLE;
    Workload {
        tiles: blocks(extents, grouped, tile),
        slices: tiles(typical(extents, grouped)[3], depth),
        slice_cycles: 2.0 * copying.max((rows * sides * columns * depth / rate) as f64),
        sum_bytes: rows * sides * columns * math.accumulator().size(),
        processors: hardware.processors,
        resident: 2,
    }
}

pub(super) fn name(kernel: &Matmul) -> &'static str {
    match kernel.form {
        Form::Plain if kernel.groups.is_some() => "grouped_gemm",
        Form::Plain => "gemm",
        Form::PerHead => "block_diagonal_gemm",
        Form::Conv(_) => "implicit_gemm",
    }
}

pub(super) fn kernels(mut scope: Scope, kernel: &Matmul, hardware: &Hardware) -> Kernels<Geometry> {
    let kernel = &arranged(&mut scope, kernel);
    let b = Sides::new(&mut scope, kernel, kernel.math);
    let extents =
        [&kernel.batch, &kernel.rows, &kernel.columns, &kernel.depth].map(|role| scope.extent(role));
    let finish = Finish::new(&scope, &kernel.epilogue, [&kernel.batch, &kernel.rows, &kernel.columns]);
    let (math, sides, grouped) = (kernel.math, finish.sides(), kernel.grouped());
    let all = tiles_for(math, &extents[2], &extents[3], &b);
    // Only the tiles that some size would choose are compiled.
    let [least, most] = EXTREMES.map(|size| extents.each_ref().map(|extent| extent.at_scale(size)));
    let [small, large] = [least, most].map(|extents| choose(typical(extents, grouped), &all, hardware));
    let (first, last) = (small.min(large), small.max(large));
    let deepest = [least[0], least[1], least[2], most[3]];
    let mut may_split = all.map(|tile| workload(deepest, grouped, &tile, math, sides, hardware).may_split());
    // With less depth, large tiles are chosen only where they fill the GPU by themselves.
    may_split[1] &= deepest[3] >= 2 * LARGE_SHARE;
    let mut sources: Vec<_> =
        (first..=last).map(|n| source(&scope, kernel, &b, &finish, &all[n], may_split[n])).collect();
    let totals = Totals::new(&scope, &kernel.epilogue, [&kernel.rows, &kernel.columns]);
    sources.extend(totals.merge_source(&scope, all[first].rows));

    let limits = limits(&extents);
    let how =
        format!("{}; {} of A, {}", describe_math(math), tiled_a(&scope, kernel).describe(), b.describe());
    let spans = all.map(|tile| finish.spans(tile.rows, tile.columns));
    let geometry = Geometry {
        extents,
        grouped,
        math,
        sides,
        all,
        may_split,
        spans,
        compiled: [first, last],
        totals,
        how,
    };
    Kernels { sources, limits, geometry }
}

/// From the batch, rows, columns and depth.
pub(super) fn limits(extents: &[Dim; 4]) -> Vec<Limit> {
    let names = ["batches", "rows", "columns", "terms in a sum"];
    names.into_iter().zip(extents.clone()).map(|(what, count)| Limit { what, count }).collect()
}

pub(super) struct Geometry {
    /// The batch, rows, columns and depth.
    extents: [Dim; 4],
    grouped: Option<Grouped>,
    math: Math,
    sides: usize,
    /// Each tile, whether its kernel can share the depth among blocks, and what a part of a total covers in it.
    all: [Tile; 2],
    may_split: [bool; 2],
    spans: [[usize; 2]; 2],
    /// The first and last of the tiles that have a kernel. The one that merges totals follows them.
    compiled: [usize; 2],
    totals: Totals,
    /// The part of the reason that is the same at every size.
    how: String,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        let (extents, [first, last]) =
            (self.extents.each_ref().map(|extent| extent.eval(sizes)), self.compiled);
        let chosen = choose(typical(extents, self.grouped), &self.all, hardware).clamp(first, last);
        let tile @ Tile { rows, columns, depth, .. } = self.all[chosen];
        let work = workload(extents, self.grouped, &tile, self.math, self.sides, hardware);
        let splits = if self.may_split[chosen] { work.splits() } else { 1 };
        let why = ["too little work for larger ones", "enough work to fill the GPU"][chosen];
        let reason =
            format!("{rows}x{columns}x{depth} tiles, for {why}; {}{}", self.how, describe_splits(splits));
        let main = Grid::new(chosen - first, work.tiles * splits, [THREADS, 1], reason).tiled(rows, columns);
        let launches = Launches { splits, partial_bytes: work.partial_bytes(splits), ..Launches::of([main]) };
        self.totals.complete(launches, self.spans[chosen], last + 1 - first, sizes)
    }
}

/// The same product, with a contiguous axis innermost in each role, and a weight laid out to suit.
pub(super) fn arranged(scope: &mut Scope, kernel: &Matmul) -> Matmul {
    let mut kernel = kernel.clone();
    let (a, b) = (&kernel.a.index, &kernel.b.index);
    let stores = || kernel.epilogue.stores.iter().map(|store| &store.index);
    let mut depth = order_role(&kernel.depth, [a, b]);
    let mut rows = order_role(&kernel.rows, [a].into_iter().chain(stores()));
    if let Some(along) = kernel.grouped() {
        // Groups are ranges of a role in the order that it has.
        let (ordered, given) =
            if along == Grouped::Rows { (&mut rows, &kernel.rows) } else { (&mut depth, &kernel.depth) };
        (*ordered, scope.ragged) = (given.clone(), given.clone());
    }
    kernel.rows = rows;
    kernel.columns = order_role(&kernel.columns, stores().chain([b]));

    kernel.paired.take_if(|_| kernel.epilogue.insts.iter().all(|inst| inst.op != Op::PairedProduct));
    // Packed weights are read as they lie.
    if encodings(scope, &kernel).is_some() {
        return kernel;
    }
    kernel.depth = depth;
    kernel.b = at_full_speed(scope, &kernel, &kernel.b);
    kernel.paired = kernel.paired.as_ref().map(|paired| at_full_speed(scope, &kernel, paired));
    kernel
}

/// A `b`, laid out again if it is a weight that could then be copied faster.
fn at_full_speed(scope: &mut Scope, kernel: &Matmul, b: &Operand) -> Operand {
    let tiled = Tiled::new(scope, b, [&kernel.batch, &kernel.columns, &kernel.depth], kernel.math);
    let dtype = kernel.math.storage();
    let whole = |role: &[usize]| {
        super::index::common_factor(16 / dtype.size(), role.last().map(|&axis| &scope.extents[axis]))
    };
    let (by_depth, by_columns) = (whole(&kernel.depth), whole(&kernel.columns));
    let (outer, inner) = if by_columns > by_depth {
        (&kernel.depth, &kernel.columns)
    } else {
        (&kernel.columns, &kernel.depth)
    };
    let gains = by_depth.max(by_columns) > tiled.run || scope.dtype(b.buffer).size() > dtype.size();
    let order = [&kernel.batch[..], outer, inner].concat();
    // `ldmatrix` cannot transpose bytes.
    let turns = dtype.size() == 1 && !tiled.depth_major && by_depth >= by_columns;
    let packed =
        if turns || (gains && !tiled.at_full_speed) { repack(scope, b, &order, dtype) } else { None };
    packed.unwrap_or_else(|| b.clone())
}

fn tiled_a<'a>(scope: &Scope, kernel: &'a Matmul) -> Tiled<'a> {
    Tiled::new(scope, &kernel.a, [&kernel.batch, &kernel.rows, &kernel.depth], kernel.math)
}

fn source(
    scope: &Scope,
    kernel: &Matmul,
    b: &Sides,
    finish: &Finish,
    tile: &Tile,
    splits: bool,
) -> KernelSource {
    let Tile { rows, columns, depth, stages, warps: [row_warps, column_warps] } = *tile;
    let (sum, size) = (kernel.math.accumulator(), kernel.math.storage().size());
    let stage_bytes = rows * depth * size + b.tile_bytes(columns, depth);
    let shared_bytes = (stages * stage_bytes).max(finish.staging_bytes(rows, columns, sum));

    let mut out = Writer::new(scope);
    write_math(&mut out, kernel.math);
    emit!(
        out,
        "static constexpr int ROWS = {rows}, COLUMNS = {columns}, DEPTH = {depth}, STAGES = {stages};"
    );
    emit!(out, "static constexpr int ROW_WARPS = {row_warps}, COLUMN_WARPS = {column_warps};");
    emit!(out, "static constexpr int SHARED_BYTES = {shared_bytes};");
    emit!(out, "static constexpr bool SPLITS = {splits};");
    if splits {
        out.take_splits();
        out.take_counters();
    }
    out.extent_function("rows", &kernel.rows);
    out.extent_function("columns", &kernel.columns);
    out.extent_function("depth", &kernel.depth);
    write_groups(&mut out, kernel);
    tiled_a(scope, kernel).write(&mut out, "A");
    b.write(&mut out, depth);
    finish.write(&mut out, sum);
    let (name, headers, call) = (name(kernel), &["gemm.cuh"], "tiled_product(step)");
    out.finish(Entry { name, headers, call, launch_bounds: (THREADS, 2), shared_bytes })
}
