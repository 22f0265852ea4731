//! Specialises `gemm.cuh`, and chooses its tile.

use einfuse_plan::{Dim, Form, Hardware, Math, Matmul, Sizes};

use super::launch::{EXTREMES, Grid, Kernels, Launches, Limit, power_of_two, tiles};
use super::operand::{Finish, Tiled, describe_math, order_role, uses_tensor_cores, write_math};
use super::repack::repack;
use super::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

/// A block's share of the product.
#[derive(Clone, Copy, Debug)]
struct Tile {
    rows: usize,
    columns: usize,
    depth: usize,
    stages: usize,
    /// Along the rows, the columns and the depth.
    warps: [usize; 3],
}

const THREADS: usize = 128;
/// Up to this many rows, the time goes in reading `b`.
pub(super) const FEW_ROWS: i64 = 16;
/// From this depth, a block spends longer in its main loop than in starting and finishing.
pub(super) const DEEP: i64 = 500;

/// The tiles for few rows, for too few to fill the GPU with large tiles, and for many. None needs more than
/// 72 KiB, so two blocks share a multiprocessor, and one's epilogue overlaps the other's main loop.
fn tiles_for(math: Math, columns: &Dim, depth: &Dim, hardware: &Hardware) -> [Tile; 3] {
    let (size, tensor_cores) = (math.storage().size(), uses_tensor_cores(math));
    let fitted = |dim: &Dim, least, most| power_of_two(dim.as_const().unwrap_or(i64::MAX), least, most);
    // The depth of one instruction, or of one 16-byte load.
    let step = if tensor_cores { 32 } else { 16 } / size;
    let tile = |rows, most_columns, depth_bytes: usize, stages| {
        let columns = fitted(columns, 16, most_columns);
        let warps = if columns >= 64 || rows < 64 { [2, 2, 1] } else { [4, 1, 1] };
        Tile { rows, columns, depth: fitted(depth, step, depth_bytes / size), stages, warps }
    };
    // Narrow, so that many blocks stream `b`, and deep, with the warps sharing the depth.
    let few_columns =
        if tiles(columns.generous(), 32) < hardware.processors { 16 } else { fitted(columns, 16, 32) };
    let few = Tile {
        rows: if tensor_cores { 16 } else { 8 },
        columns: few_columns,
        depth: fitted(depth, 4 * step, 8192 / few_columns / size),
        stages: 4,
        warps: [1, 1, 4],
    };
    match math {
        Math::F16 | Math::Bf16 | Math::Tf32 => [few, tile(64, 64, 128, 4), tile(128, 128, 64, 4)],
        Math::F32 => [few, tile(64, 32, 64, 4), tile(128, 64, 64, 3)],
        Math::F64 | Math::I64 | Math::I8 => [few, tile(32, 32, 64, 3), tile(64, 32, 64, 3)],
    }
}

/// The batch, rows and columns.
type Extents = [i64; 3];

fn blocks([batch, rows, columns]: Extents, tile: &Tile) -> i64 {
    batch.saturating_mul(tiles(rows, tile.rows)).saturating_mul(tiles(columns, tile.columns))
}

/// A position in what [`tiles_for`] gives. It never falls as an extent grows.
fn choose(extents: Extents, is_deep: bool, [_, medium, large]: &[Tile; 3], hardware: &Hardware) -> usize {
    match extents[1] {
        ..=FEW_ROWS => 0,
        // A handful of blocks would each crawl through the whole depth.
        _ if is_deep && blocks(extents, medium) <= hardware.processors / 8 => 0,
        rows if rows <= medium.rows as i64 || blocks(extents, large) < hardware.processors => 1,
        _ => 2,
    }
}

pub(super) fn name(form: &Form) -> &'static str {
    match form {
        Form::Plain => "gemm",
        Form::PerHead => "block_diagonal_gemm",
        Form::Conv(_) => "implicit_gemm",
    }
}

pub(super) fn kernels(scope: Scope, kernel: &Matmul, hardware: &Hardware) -> Kernels<Geometry> {
    with_tiles_up_to(2, scope, kernel, hardware)
}

/// Only the tile for few rows, where another kernel takes the rest.
pub(super) fn for_few_rows(scope: Scope, kernel: &Matmul, hardware: &Hardware) -> Kernels<Geometry> {
    with_tiles_up_to(0, scope, kernel, hardware)
}

fn with_tiles_up_to(
    largest: usize,
    mut scope: Scope,
    kernel: &Matmul,
    hardware: &Hardware,
) -> Kernels<Geometry> {
    let kernel = &arranged(&mut scope, kernel);
    let name = name(&kernel.form);
    let extents = [&kernel.batch, &kernel.rows, &kernel.columns].map(|role| scope.extent(role));
    let depth = scope.extent(&kernel.depth);
    let all = tiles_for(kernel.math, &extents[2], &depth, hardware);
    let is_deep = depth.generous() >= DEEP;
    // Only the tiles that some size would choose are compiled.
    let [small, large] = EXTREMES
        .map(|size| choose(extents.each_ref().map(|e| e.eval_with(|_| size)), is_deep, &all, hardware));
    let (first, last) = (small.min(large).min(largest), small.max(large).min(largest));
    let sources = all[first..=last].iter().map(|tile| source(&scope, kernel, tile, name)).collect();

    let counts = extents.iter().chain([&depth]).cloned();
    let limits = ["batches", "rows", "columns", "terms in a sum"].into_iter().zip(counts);
    let limits = limits.map(|(what, count)| Limit { what, count }).collect();
    let [a, b] = operands(&scope, kernel).map(|operand| operand.describe());
    let how = format!("{}; {a} of A, {b} of B", describe_math(kernel.math));
    Kernels { sources, limits, geometry: Geometry { extents, is_deep, all, compiled: [first, last], how } }
}

pub(super) struct Geometry {
    /// The batch, rows and columns.
    extents: [Dim; 3],
    is_deep: bool,
    all: [Tile; 3],
    /// The first and last of the tiles that have a kernel.
    compiled: [usize; 2],
    /// The part of the reason that is the same at every size.
    how: String,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        let (extents, [first, last]) =
            (self.extents.each_ref().map(|extent| extent.eval(sizes)), self.compiled);
        let chosen = choose(extents, self.is_deep, &self.all, hardware).clamp(first, last);
        let tile @ Tile { rows, columns, depth, .. } = self.all[chosen];
        let why = ["few rows", "too little work for larger ones", "enough work to fill the GPU"][chosen];
        let reason = format!("{rows}x{columns}x{depth} tiles, for {why}; {}", self.how);
        Launches::of([
            Grid::new(chosen - first, blocks(extents, &tile), [THREADS, 1], reason).tiled(rows, columns)
        ])
    }
}

/// The same product, with a contiguous axis innermost in each role, and a weight laid out to suit.
pub(super) fn arranged(scope: &mut Scope, kernel: &Matmul) -> Matmul {
    let mut kernel = kernel.clone();
    let (a, b) = (&kernel.a.index, &kernel.b.index);
    let stores = || kernel.epilogue.stores.iter().map(|store| &store.index);
    kernel.depth = order_role(&kernel.depth, [a, b]);
    kernel.rows = order_role(&kernel.rows, [a].into_iter().chain(stores()));
    kernel.columns = order_role(&kernel.columns, stores().chain([b]));

    let [_, b] = operands(scope, &kernel);
    if !b.at_full_speed {
        let (run, dtype) = (b.run, kernel.math.storage());
        let whole = |role: &[usize]| {
            super::index::common_factor(16 / dtype.size(), role.last().map(|&axis| &scope.extents[axis]))
        };
        let (by_depth, by_columns) = (whole(&kernel.depth), whole(&kernel.columns));
        let (outer, inner) = if by_columns > by_depth {
            (&kernel.depth, &kernel.columns)
        } else {
            (&kernel.columns, &kernel.depth)
        };
        if by_depth.max(by_columns) > run || scope.dtype(kernel.b.buffer).size() > dtype.size() {
            let order = [&kernel.batch[..], outer, inner].concat();
            kernel.b = repack(scope, &kernel.b, &order, dtype).unwrap_or(kernel.b);
        }
    }
    kernel
}

fn operands<'a>(scope: &Scope, kernel: &'a Matmul) -> [Tiled<'a>; 2] {
    [(&kernel.a, &kernel.rows), (&kernel.b, &kernel.columns)].map(|(operand, outer)| {
        Tiled::new(scope, operand, [&kernel.batch, outer, &kernel.depth], kernel.math)
    })
}

fn source(scope: &Scope, kernel: &Matmul, tile: &Tile, name: &'static str) -> KernelSource {
    let Tile { rows, columns, depth, stages, warps: [row_warps, column_warps, depth_warps] } = *tile;
    let finish = Finish::new(scope, &kernel.epilogue, [&kernel.batch, &kernel.rows, &kernel.columns]);
    let (sum, size) = (kernel.math.accumulator(), kernel.math.storage().size());
    let shared_bytes = (stages * (rows + columns) * depth * size)
        .max(depth_warps * finish.staging_bytes(rows, columns, sum));

    let mut out = Writer::new(scope);
    write_math(&mut out, kernel.math);
    emit!(
        out,
        "static constexpr int ROWS = {rows}, COLUMNS = {columns}, DEPTH = {depth}, STAGES = {stages};"
    );
    emit!(out, "static constexpr int ROW_WARPS = {row_warps}, COLUMN_WARPS = {column_warps};");
    emit!(out, "static constexpr int DEPTH_WARPS = {depth_warps}, SHARED_BYTES = {shared_bytes};");
    out.extent_function("rows", &kernel.rows);
    out.extent_function("columns", &kernel.columns);
    out.extent_function("depth", &kernel.depth);
    for (operand, name) in operands(scope, kernel).iter().zip(["A", "B"]) {
        operand.write(&mut out, name);
    }
    finish.write(&mut out, sum);
    let (headers, call) = (&["gemm.cuh"], "tiled_product(step)");
    out.finish(Entry { name, headers, call, launch_bounds: (THREADS, 2), shared_bytes })
}
