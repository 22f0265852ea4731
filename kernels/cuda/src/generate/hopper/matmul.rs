//! Specialises `hopper/matmul.cuh`.

use einfuse_plan::{DType, Dim, Form, Grouped, Hardware, Matmul, Sizes};

use super::design::{Design, Size, Tiling, fitted};
use super::mapped::{Mapped, PANEL, continuous, tile_bytes};
use super::packing::{Along, Packing};
use super::source::{BARRIER_BYTES, First, write_operands, write_value, write_wgmma};
use crate::generate::depth::{BYTES_IN_A_CYCLE, Workload, describe_splits};
use crate::generate::direct;
use crate::generate::encoded::encodings;
use crate::generate::epilogue::Finish;
use crate::generate::groups::{row_tiles, write_groups};
use crate::generate::index::{Run, ordered_by};
use crate::generate::launch::{EXTREMES, Grid, Launches, tiles};
use crate::generate::matmul::arranged;
use crate::generate::operand::write_math;
use crate::generate::totals::Totals;
use crate::generate::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

/// Up to this depth, a block keeps its columns of B in shared memory, and so reads each only once.
const RESIDENT_DEPTH: i64 = 256;
/// With fewer columns or less depth, a product is mostly padding.
const NARROWEST: i64 = 16;
/// From this depth, a block spends longer in its main loop than in starting and finishing.
const DEEP: i64 = 500;
const MOST_STAGES: usize = 8;
/// The most columns of one `wgmma`, and the most sums that a warpgroup has registers for.
const MOST_COLUMNS: usize = 256;
const MOST_SUMS: usize = 128 * 128;
/// The rows whose sums one warp holds together.
const WARP_ROWS: usize = 16;

/// Where the second side of a product's columns comes from.
enum Pairing {
    None,
    /// B covers both sides, which take turns of this many columns.
    Interleaved(usize),
    Apart(Mapped),
}

/// The fewest columns that are whole panels and whole turns of both sides, if a tile can have them and keep both sums of
/// a pair in one lane.
fn interleaved_columns(period: usize) -> Option<usize> {
    let mut widths = (PANEL..=MOST_COLUMNS).step_by(PANEL);
    widths
        .find(|columns| columns.is_multiple_of(2 * period))
        .filter(|_| period == 1 || period.is_multiple_of(8))
}

pub(super) struct Product {
    kernel: Matmul,
    operands: [Mapped; 2],
    pairing: Pairing,
    totals: Totals,
    /// The batch, the rows, the columns of both sides, and the depth.
    extents: [Dim; 4],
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
        // TMA could not stop at the end of a group's depth.
        (kernel.grouped() != Some(Grouped::Depth)).then_some(())?;
        let (mut kernel, is_grouped) = (arranged(scope, kernel), kernel.groups.is_some());
        // `wgmma` reads B from shared memory, where an encoded weight is still packed.
        encodings(scope, &kernel).is_none().then_some(())?;
        // Either operand may lie either way, but the epilogue's runs go along the columns.
        let finish = Finish::new(scope, &kernel.epilogue, [&kernel.batch, &kernel.rows, &kernel.columns]);
        let sides = finish.sides() as i64;
        if finish.along_rows && kernel.paired.is_none() && !is_grouped {
            let Matmul { a, b, rows, columns, .. } = kernel;
            kernel = Matmul { a: b, b: a, rows: columns, columns: rows, ..kernel };
        }
        let rows = ordered_by(&kernel.rows, &kernel.a.index);
        if continuous(scope, &kernel.a.index, &rows).len() == 1 && !is_grouped {
            kernel.rows = rows;
        }
        let Matmul { batch, rows, columns, depth, a, b, .. } = &kernel;
        // A box must start at a multiple of 16 bytes, and a group may start at any row.
        let a = packing.map(
            scope,
            a,
            [batch, rows, depth],
            if is_grouped { Along::Depth } else { Along::Either },
        )?;
        let (roles, dtype) = ([&batch[..], columns, depth], kernel.math.storage());
        let interleaved =
            kernel.paired.as_ref().and_then(|paired| Mapped::interleaved(scope, [b, paired], roles, dtype));
        let (b, pairing) = match (interleaved, &kernel.paired) {
            (Some((both, period)), _) if interleaved_columns(period).is_some() => {
                (both, Pairing::Interleaved(period))
            }
            (_, Some(paired)) => {
                let b = packing.map(scope, b, roles, Along::Either)?;
                let alike = if b.depth_major { Along::Depth } else { Along::Outer };
                (b, Pairing::Apart(packing.map(scope, paired, roles, alike)?))
            }
            (_, None) => (packing.map(scope, b, roles, Along::Either)?, Pairing::None),
        };
        if matches!(kernel.form, Form::Conv(_)) && !packing.is_empty() {
            return None;
        }
        let totals = Totals::new(scope, &kernel.epilogue, [rows, columns]);
        let [batch, rows, columns, depth] = [batch, rows, columns, depth].map(|role| scope.extent(role));
        let extents = [batch, rows, columns * sides, depth];
        Some(Self { kernel, operands: [a, b], pairing, totals, extents, hardware: *hardware })
    }

    /// What a tile's columns must be a multiple of.
    fn granule(&self) -> usize {
        match &self.pairing {
            Pairing::Interleaved(period) => interleaved_columns(*period).unwrap_or(PANEL),
            Pairing::Apart(paired) if !paired.depth_major => 2 * PANEL,
            Pairing::Apart(_) | Pairing::None => PANEL,
        }
    }

    /// The product's own columns in a tile.
    fn width(&self, tiling: &Tiling) -> usize {
        if matches!(self.pairing, Pairing::None) { tiling.columns } else { tiling.columns / 2 }
    }

    /// A multiprocessor does 2,048 multiply-adds in a cycle.
    fn workload(&self, tiling: &Tiling, size: Size) -> Workload {
        let ([batch, rows, columns, depth], sums) =
            (self.extents.each_ref().map(size), tiling.rows * tiling.columns);
        let streamed = tiling.rows + if self.resident() > 0 { 0 } else { tiling.columns };
        Workload {
            tiles: row_tiles(self.kernel.grouped(), batch, rows, tiling.rows)
                .saturating_mul(tiles(columns, tiling.columns)),
            slices: tiles(depth, PANEL),
            slice_cycles: (tile_bytes(streamed, PANEL) as f64 / BYTES_IN_A_CYCLE)
                .max((sums * PANEL / 2048) as f64),
            sum_bytes: sums * size_of::<f32>(),
            processors: self.hardware.processors,
            resident: 1,
        }
    }

    /// Whether any sizes would share the depth among blocks.
    fn may_split(&self, tiling: &Tiling) -> bool {
        let [least, most] = EXTREMES.map(|size| self.workload(tiling, &|dim| dim.at_scale(size)));
        let is_static = self.extents.iter().all(|extent| extent.as_const().is_some());
        if is_static { least.splits() > 1 } else { Workload { slices: most.slices, ..least }.may_split() }
    }

    fn splits(&self, tiling: &Tiling, size: Size) -> i64 {
        Some(self.workload(tiling, size).splits())
            .filter(|&splits| splits > 1 && self.may_split(tiling))
            .unwrap_or(1)
    }

    /// How many slices of B's depth a block keeps; 0 if it streams them.
    fn resident(&self) -> usize {
        let depth = self.extents[3]
            .as_const()
            .filter(|&depth| depth <= RESIDENT_DEPTH && self.kernel.groups.is_none());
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
            let all = self.workload(tiling, size).tiles.saturating_mul(self.splits(tiling, size));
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

    fn tilings(&self) -> [Vec<Tiling>; 2] {
        let granule = self.granule();
        let widest = self.extents[2]
            .as_const()
            .map_or(usize::MAX, |columns| tiles(columns, granule) as usize * granule);
        let tiling = |rows, columns: usize, alternate| Tiling {
            rows,
            columns: (columns / granule * granule).clamp(granule, widest),
            stages: MOST_STAGES,
            groups: 2,
            alternate,
        };
        let mut usual = vec![tiling(128, 128, true), tiling(64, 64, true)];
        let mut others = vec![tiling(128, 128, false), tiling(64, 128, true), tiling(64, 256, true)];
        others.extend([tiling(128, 192, false), tiling(256, 128, false)]);
        let is_large = widest >= 256 && self.extents[3].generous() >= DEEP;
        if is_large { &mut usual } else { &mut others }.push(tiling(128, 256, false));
        let sums =
            |tiling: &Tiling| tiling.rows * tiling.columns / if tiling.alternate { 1 } else { tiling.groups };
        fitted([usual, others], |tiling| {
            sums(tiling) <= MOST_SUMS && self.shared_bytes(tiling) <= self.hardware.shared_bytes
        })
    }

    /// In cycles.
    fn cost(&self, tiling: &Tiling, size: Size) -> f64 {
        let (work, taken) = (self.workload(tiling, size), self.grid(tiling, size).1 as f64);
        let main_loops = match self.resident() {
            0 => work.cycles(self.splits(tiling, size)),
            slices => taken * slices as f64 * work.slice_cycles,
        };
        let epilogue = (tiling.rows * tiling.columns) as f64 / 10.0;
        main_loops + epilogue * if tiling.alternate { 2.0 } else { taken }
    }

    fn helper_source(&self, scope: &Scope) -> Option<KernelSource> {
        self.totals.merge_source(scope, WARP_ROWS)
    }

    fn launches(&self, mut main: Grid, tiling: &Tiling, merge: usize, sizes: &Sizes) -> Launches {
        let size = |dim: &Dim| dim.eval(sizes);
        let splits = self.splits(tiling, &size);
        main.reason += if matches!(self.pairing, Pairing::None) { "" } else { ", paired" };
        main.reason += &describe_splits(splits);
        let partial_bytes = self.workload(tiling, &size).partial_bytes(splits);
        let launches = Launches { splits, partial_bytes, ..Launches::of([main]) };
        self.totals.complete(launches, [WARP_ROWS, self.width(tiling)], merge, sizes)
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
        write_groups(&mut out, kernel);
        let (splits, width) = (self.may_split(tiling), self.width(tiling));
        if splits {
            out.take_splits();
            out.take_counters();
        }
        let mut finish =
            Finish::in_registers(scope, &kernel.epilogue, [&kernel.batch, &kernel.rows, &kernel.columns]);
        let (period, sides) = match &self.pairing {
            Pairing::None => (columns, vec![(b, "B", columns, PANEL)]),
            Pairing::Interleaved(period) => (*period, vec![(b, "B", columns, PANEL)]),
            Pairing::Apart(paired) => (width, vec![(b, "B", width, PANEL), (paired, "Paired", width, PANEL)]),
        };
        if period == 1 {
            // The four lanes of a quad then hold only four neighbours between them.
            finish.run = Run { length: finish.run.length.min(4), ..finish.run };
        }
        let is_weight = kernel.groups.is_none() && sides.iter().all(|(side, ..)| side.is_weight(scope));
        emit!(out, "static constexpr int PERIOD = {period};");
        emit!(
            out,
            "static constexpr bool SPLITS = {splits}, B_IS_WEIGHT = {is_weight}, HAS_PAIRED_MAP = {};",
            sides.len() == 2
        );
        write_operands(&mut out, &[&[(a, "A", rows, PANEL)], &sides[..]].concat());
        finish.write_as(&mut out, DType::F32, "Finish", write_value);
        write_wgmma(&mut out, kernel.math, First::Shared, columns);
        out.finish(Entry {
            name: crate::generate::matmul::name(kernel),
            headers: &["hopper/matmul.cuh"],
            call: "hopper_product(step)",
            launch_bounds: (tiling.threads(), 1),
            shared_bytes,
        })
    }
}
