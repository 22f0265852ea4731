//! Specialises `hopper/matmul.cuh`.

use einfuse_plan::{Dim, Form, Hardware, Matmul};

use super::design::{Design, Size, Tiling, fitted};
use super::mapped::{Mapped, PANEL, continuous, tile_bytes};
use super::packing::{Along, Packing};
use super::source::{BARRIER_BYTES, First, write_epilogue, write_operands, write_wgmma};
use crate::generate::direct;
use crate::generate::index::ordered_by;
use crate::generate::launch::tiles;
use crate::generate::matmul::{DEEP, FEW_ROWS, arranged};
use crate::generate::operand::{Finish, write_math};
use crate::generate::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

/// Up to this depth, a block keeps its columns of B in shared memory, and so reads each only once.
const RESIDENT_DEPTH: i64 = 256;
/// With fewer columns or less depth, a product is mostly padding.
const NARROWEST: i64 = 16;
const MOST_STAGES: usize = 8;

pub(super) struct Product {
    kernel: Matmul,
    operands: [Mapped; 2],
    /// The batch, rows, columns and depth, and the rows before any exchange of the operands.
    extents: [Dim; 5],
    hardware: Hardware,
}

impl Product {
    pub fn new(
        scope: &mut Scope,
        packing: &mut Packing,
        kernel: &Matmul,
        hardware: &Hardware,
    ) -> Option<Self> {
        let sides = [&kernel.columns, &kernel.depth].map(|role| scope.extent(role).generous());
        if direct::suits(scope, kernel) || sides.iter().any(|&side| side < NARROWEST) {
            return None;
        }
        let (mut kernel, given_rows) = (arranged(scope, kernel), scope.extent(&kernel.rows));
        // Either operand may lie either way, but the epilogue's runs go along the columns.
        if Finish::new(scope, &kernel.epilogue, [&kernel.batch, &kernel.rows, &kernel.columns]).along_rows {
            let Matmul { a, b, rows, columns, .. } = kernel;
            kernel = Matmul { a: b, b: a, rows: columns, columns: rows, ..kernel };
        }
        let rows = ordered_by(&kernel.rows, &kernel.a.index);
        if continuous(scope, &kernel.a.index, &rows).len() == 1 {
            kernel.rows = rows;
        }
        let Matmul { batch, rows, columns, depth, a, b, .. } = &kernel;
        let a = packing.map(scope, a, [batch, rows, depth], Along::Either)?;
        let b = packing.map(scope, b, [batch, columns, depth], Along::Either)?;
        if matches!(kernel.form, Form::Conv(_)) && !packing.is_empty() {
            return None;
        }
        let [batch, rows, columns, depth] = [batch, rows, columns, depth].map(|role| scope.extent(role));
        let extents = [batch, rows, columns, depth, given_rows];
        Some(Self { kernel, operands: [a, b], extents, hardware: *hardware })
    }

    /// How many slices of B's depth a block keeps; 0 if it streams them.
    fn resident(&self) -> usize {
        let depth = self.extents[3].as_const().filter(|&depth| depth <= RESIDENT_DEPTH);
        depth.map_or(0, |depth| tiles(depth, PANEL) as usize)
    }

    fn shared_bytes(&self, tiling: &Tiling) -> usize {
        let slices_of_b = if self.resident() > 0 { self.resident() } else { tiling.stages };
        tile_bytes(tiling.stages * tiling.rows + slices_of_b * tiling.columns, PANEL) + BARRIER_BYTES
    }

    /// The blocks, and the tiles that the busiest multiprocessor takes.
    fn grid(&self, tiling: &Tiling, size: Size) -> (i64, i64) {
        let [batch, rows, columns, ..] = self.extents.each_ref().map(size);
        let (down, strips) = (tiles(rows, tiling.rows), batch.saturating_mul(tiles(columns, tiling.columns)));
        let most = self.hardware.processors;
        if self.resident() == 0 {
            let all = strips.saturating_mul(down);
            return (all.min(most), tiles(all, most as usize));
        }
        // Starting a block and reading its B takes about as long as a tile.
        let shared_among = |blocks: i64| {
            let all = strips.saturating_mul(blocks);
            (all, tiles(all, most as usize).saturating_mul(tiles(down, blocks as usize) + 1))
        };
        (1..=down.min(most)).map(shared_among).min_by_key(|&(_, time)| time).unwrap_or_default()
    }
}

impl Design for Product {
    fn extents(&self) -> &[Dim] {
        &self.extents
    }

    /// A product with few rows, or a deep one with few tiles, spends its time streaming B. That takes more blocks
    /// than these tiles make, so it is left to the portable kernel.
    fn suits(&self, size: Size) -> bool {
        let [batch, rows, columns, depth, given_rows] = self.extents.each_ref().map(size);
        let blocks = batch.saturating_mul(tiles(rows, 64)).saturating_mul(tiles(columns, 64));
        given_rows > FEW_ROWS && (depth < DEEP || blocks > self.hardware.processors / 8)
    }

    fn tilings(&self) -> [Vec<Tiling>; 2] {
        let padded = |columns: i64| tiles(columns, PANEL) as usize * PANEL;
        let widest = self.extents[2].as_const().map_or(usize::MAX, padded);
        let tiling = |rows, columns: usize, alternate| Tiling {
            rows,
            columns: columns.min(widest),
            stages: MOST_STAGES,
            groups: 2,
            alternate,
        };
        let mut usual = vec![tiling(128, 128, true), tiling(64, 64, true)];
        let mut others = vec![tiling(128, 128, false), tiling(64, 128, true), tiling(64, 256, true)];
        others.extend([tiling(128, 192, false), tiling(256, 128, false)]);
        let is_large = widest >= 256 && self.extents[3].generous() >= DEEP;
        if is_large { &mut usual } else { &mut others }.push(tiling(128, 256, false));
        fitted([usual, others], |tiling| self.shared_bytes(tiling) <= self.hardware.shared_bytes)
    }

    /// In cycles. A multiprocessor does 2,048 multiply-adds in one, and takes about 56 bytes from L2.
    fn cost(&self, tiling: &Tiling, size: Size) -> f64 {
        let (rows, columns, depth) =
            (tiling.rows as f64, tiling.columns as f64, size(&self.extents[3]) as f64);
        let streamed = if self.resident() > 0 { rows } else { rows + columns };
        let (main_loop, epilogue) =
            (depth * (rows * columns / 2048.0).max(streamed / 28.0), rows * columns / 10.0);
        let taken = self.grid(tiling, size).1 as f64;
        if tiling.alternate { taken * main_loop + 2.0 * epilogue } else { taken * (main_loop + epilogue) }
    }

    fn blocks(&self, tiling: &Tiling, size: Size) -> i64 {
        self.grid(tiling, size).0
    }

    fn source(&self, scope: &Scope, tiling: &Tiling) -> KernelSource {
        let (kernel, [a, b], shared_bytes) = (&self.kernel, &self.operands, self.shared_bytes(tiling));
        let Tiling { rows, columns, stages, groups, alternate } = *tiling;
        let mut out = Writer::new(scope);
        write_math(&mut out, kernel.math);
        emit!(
            out,
            "static constexpr int ROWS = {rows}, COLUMNS = {columns}, STAGES = {stages}, GROUPS = {groups};"
        );
        emit!(out, "static constexpr int RESIDENT = {}, SHARED_BYTES = {shared_bytes};", self.resident());
        emit!(out, "static constexpr bool ALTERNATE = {alternate};");
        out.extent_function("batches", &kernel.batch);
        out.extent_function("rows", &kernel.rows);
        out.extent_function("columns", &kernel.columns);
        out.extent_function("depth", &kernel.depth);
        write_operands(&mut out, &[(a, "A", rows, PANEL), (b, "B", columns, PANEL)]);
        write_epilogue(&mut out, "Finish", &kernel.epilogue, [&kernel.batch, &kernel.rows, &kernel.columns]);
        write_wgmma(&mut out, kernel.math, First::Shared, columns);
        out.finish(Entry {
            name: crate::generate::matmul::name(&kernel.form),
            headers: &["hopper/matmul.cuh"],
            call: "hopper_product(step)",
            launch_bounds: (tiling.threads(), 1),
            shared_bytes,
        })
    }
}
