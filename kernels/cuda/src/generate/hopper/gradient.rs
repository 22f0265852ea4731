//! Specialises `hopper/query_gradient.cuh` and `hopper/key_gradient.cuh`.

use einfuse_plan::{
    Attention, AttentionGrad, Axis, DType, Dim, FoldKind, Grads, Hardware, Op, Operand, Program, Scalar,
    Sizes, Store,
};

use super::attention::{FEW_QUERIES, Shape};
use super::design::{Design, Size, Tiling, fitted};
use super::mapped::{Mapped, PANEL, tile_bytes};
use super::packing::{Along, Packing};
use super::source::{BARRIER_BYTES, First, write_epilogue, write_operands, write_wgmma};
use crate::generate::attention::source::{constant_slope, names, write_row_inputs};
use crate::generate::launch::{Grid, Launches, tiles};
use crate::generate::scalar::constant;
use crate::generate::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

/// The columns of dK and dV together that fit in a warpgroup's registers.
const MOST_COLUMNS: i64 = 256;

pub(super) struct Backward {
    shape: Shape,
    kernel: AttentionGrad,
    /// Q and K.
    operands: [Mapped; 2],
    /// V and the output's gradient.
    wide: Option<[Mapped; 2]>,
}

impl Backward {
    pub fn new(
        scope: &mut Scope,
        packing: &mut Packing,
        kernel: &AttentionGrad,
        hardware: &Hardware,
    ) -> Option<Self> {
        // These kernels overwrite a product before they know its dS, and an operand's gradient needs both.
        let has_matrices = matches!(&kernel.grads, Grads::Queries { operands, .. } if !operands.is_empty());
        // A maximum's gradient looks for the very bits of the portable kernel's products.
        if has_matrices || kernel.reductions.writes().next().is_some() || kernel.forward.fold == FoldKind::Max
        {
            return None;
        }
        let (forward, keeps_keys) = (&kernel.forward, matches!(kernel.grads, Grads::Keys { .. }));
        let (by_query, widest) =
            kernel.output_grad.as_ref().map_or((&forward.q, MOST_COLUMNS), |grad| (grad, MOST_COLUMNS / 2));
        let shape = Shape::new(scope, forward, by_query, widest, keeps_keys, hardware)?;
        let (operands, Attention { batch, queries, keys, width, v, .. }) =
            (shape.map(scope, packing)?, &shape.kernel);
        let mut map = |operand, rows| packing.map(scope, operand, [batch, rows, width], Along::Depth);
        let wide = match v.as_ref().zip(kernel.output_grad.as_ref()) {
            Some((v, output_grad)) => Some([map(v, keys)?, map(output_grad, queries)?]),
            None => None,
        };
        Some(Self { shape, kernel: kernel.clone(), operands, wide })
    }

    fn keeps_keys(&self) -> bool {
        matches!(self.kernel.grads, Grads::Keys { .. })
    }

    fn shared_bytes(&self, &Tiling { rows, columns, stages, .. }: &Tiling) -> usize {
        let slot_headers = if self.keeps_keys() { stages * (24 * columns + 16) } else { 0 };
        let all_rows = rows + stages * columns;
        tile_bytes(all_rows, self.shape.depth)
            + tile_bytes(all_rows, self.shape.width)
            + BARRIER_BYTES
            + slot_headers
    }

    /// How many tiles blocks keep, and how many positions they stream past each.
    fn work(&self, tiling: &Tiling, size: Size) -> (i64, i64) {
        let [batch, queries, keys] = self.shape.extents.each_ref().map(size);
        let (batch, kept, streamed) = if self.keeps_keys() {
            (batch / size(&self.shape.sharers).max(1), keys, queries)
        } else {
            (batch, queries, keys)
        };
        (batch.saturating_mul(tiles(kept, tiling.rows)), streamed)
    }

    /// Adds the epilogue `name`, which stores a gradient if it is wanted.
    fn write_store(
        &self,
        out: &mut Writer,
        name: &str,
        to: &Option<Operand>,
        rows: &[Axis],
        columns: &[Axis],
    ) {
        let mut program = Program::default();
        let sum = program.push(DType::F32, Op::Product);
        program.stores.extend(to.iter().map(|to| Store::new(sum, to.buffer, to.index.clone())));
        write_epilogue(out, name, &program, [&self.shape.kernel.batch, rows, columns]);
    }

    fn write_inputs(&self, out: &mut Writer, [queries, keys]: [usize; 2]) {
        let (&Shape { depth, width, .. }, [q, k]) = (&self.shape, &self.operands);
        let (slope, gain) = (&self.kernel.slope, constant_slope(&self.kernel));
        let mut operands = vec![(q, "Q", queries, depth), (k, "K", keys, depth)];
        if let Some([v, output_grad]) = &self.wide {
            operands.extend([(v, "V", keys, width), (output_grad, "O", queries, width)]);
        }
        write_operands(out, &operands);
        write_row_inputs(out, &self.kernel, &self.shape.kernel);
        emit!(
            out,
            "DEVICE f32 gain() const {{ return {}; }}",
            constant(gain.unwrap_or(Scalar::Float(1.0)), DType::F32)
        );
        emit!(out, "static constexpr bool SLOPES = {};", gain.is_none());
        if gain.is_none() {
            self.shape.write_modifier(out, "slope", slope, slope.insts.len() - 1);
        }
    }
}

impl Design for Backward {
    fn extents(&self) -> &[Dim] {
        &self.shape.extents
    }

    fn suits(&self, size: Size) -> bool {
        size(&self.shape.extents[1]) > FEW_QUERIES
    }

    /// A thread holds its share of the gradients, and of two tiles of scores.
    fn tilings(&self) -> [Vec<Tiling>; 2] {
        let is_heavy = self.shape.is_heavy() || constant_slope(&self.kernel).is_none();
        let is_wide = self.shape.depth.max(self.shape.width) > PANEL;
        let (streamed, other) = match (self.keeps_keys(), is_wide, is_heavy) {
            _ if self.shape.depth > 2 * PANEL => (32, 32),
            (true, true, true) if self.wide.is_some() => (32, 64),
            (true, true, false) => (64, 32),
            (_, _, true) => (64, 32),
            (true, false, false) => (96, 64),
            (false, _, false) => (128, 64),
        };
        let tiling = |kept, streamed| Tiling::shared(kept, streamed, 4);
        let tilings = [vec![tiling(128, streamed), tiling(64, streamed.min(64))], vec![tiling(128, other)]];
        fitted(tilings, |tiling| self.shared_bytes(tiling) <= self.shape.hardware.shared_bytes)
    }

    /// As in the forward pass, a tile costs its area plus an overhead of 24 rows and 32 columns.
    fn cost(&self, tiling: &Tiling, size: Size) -> f64 {
        let (kept, streamed) = self.work(tiling, size);
        let rounds = tiles(kept, self.shape.hardware.processors as usize) as f64;
        rounds
            * tiles(streamed, tiling.columns) as f64
            * ((tiling.rows.max(80) + 24) * (tiling.columns + 32)) as f64
    }

    fn blocks(&self, tiling: &Tiling, size: Size) -> i64 {
        self.work(tiling, size).0.min(self.shape.hardware.processors)
    }

    fn helper_source(&self, scope: &Scope) -> Option<KernelSource> {
        self.shape.lister(scope)
    }

    fn launches(
        &self,
        main: Grid,
        &Tiling { rows, columns, .. }: &Tiling,
        helper: usize,
        sizes: &Sizes,
    ) -> Launches {
        self.shape.launches(
            main,
            if self.keeps_keys() { [columns, rows] } else { [rows, columns] },
            helper,
            sizes,
        )
    }

    fn source(&self, scope: &Scope, tiling: &Tiling) -> KernelSource {
        let (Shape { kernel: forward, depth, width, .. }, shared_bytes) =
            (&self.shape, self.shared_bytes(tiling));
        let Tiling { rows, columns, stages, .. } = *tiling;
        let (tile, longest) =
            if self.keeps_keys() { ([columns, rows], "FIRST") } else { ([rows, columns], "LAST") };
        let [depth, width] = [depth, width].map(|side| side.next_multiple_of(PANEL));

        let mut out = Writer::new(scope);
        emit!(out, "static constexpr int SHARED_BYTES = {shared_bytes};");
        self.shape.write(&mut out, tile, stages, longest);
        self.write_inputs(&mut out, tile);
        write_wgmma(&mut out, forward.math, First::Shared, columns);
        write_wgmma(&mut out, forward.math, First::Registers, depth);
        let (name, headers, call): (_, &[_], _) = match &self.kernel.grads {
            Grads::Queries { q, .. } => {
                self.write_store(&mut out, "Dq", q, &forward.queries, &forward.depth);
                (names(forward)[1], &["hopper/query_gradient.cuh"], "hopper_query_gradient(step)")
            }
            Grads::Keys { k, v } => {
                emit!(out, "static constexpr bool WANTS_K = {}, WANTS_V = {};", k.is_some(), v.is_some());
                emit!(out, "DEVICE int sharers() const {{ return {}; }}", out.dim(&self.shape.sharers));
                self.write_store(&mut out, "Dk", k, &forward.keys, &forward.depth);
                self.write_store(&mut out, "Dv", v, &forward.keys, &forward.width);
                if width != depth && self.wide.is_some() {
                    write_wgmma(&mut out, forward.math, First::Registers, width);
                }
                (names(forward)[2], &["hopper/key_gradient.cuh"], "hopper_key_gradient(step)")
            }
        };
        out.finish(Entry { name, headers, call, launch_bounds: (tiling.threads(), 1), shared_bytes })
    }
}
