//! Specialises `hopper/attention.cuh`, and has what the gradient's kernels share with it.

use einfuse_plan::{Attention, DType, Dim, FoldKind, Func, Hardware, Op, Operand, Program, Reg, Sizes};

use super::design::{Design, Size, Tiling, fitted};
use super::mapped::{Mapped, PANEL, continuous, tile_bytes};
use super::packing::{Along, Packing};
use super::source::{BARRIER_BYTES, First, write_epilogue, write_operands, write_value, write_wgmma};
use crate::generate::attention::arranged;
use crate::generate::attention::source::{
    names, point_printer, scaled_score, skips, waiting_terms, write_fold, write_row_results, write_spans,
};
use crate::generate::attention::visible::TileLists;
use crate::generate::launch::{Grid, Launches, tiles};
use crate::generate::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

/// Up to this many queries, a tile is mostly padding.
pub(super) const FEW_QUERIES: i64 = 32;
/// Past this many keys, a handful of blocks loses to the portable kernel, which can split them.
const MANY_KEYS: i64 = 2048;

/// A fold whose queries TMA can step through, and whose head fits in a tile.
pub(super) struct Shape {
    pub kernel: Attention,
    /// The batch, queries and keys.
    pub extents: [Dim; 3],
    /// How many neighbouring batches were one batch's queries.
    pub sharers: Dim,
    lists: Option<TileLists>,
    /// Rounded up to whole instructions. With no values the width is 0.
    pub depth: usize,
    pub width: usize,
    pub hardware: Hardware,
}

impl Shape {
    /// `by_query` is another operand that has a row for each query, or else Q again.
    pub fn new(
        scope: &mut Scope,
        kernel: &Attention,
        by_query: &Operand,
        widest: i64,
        keeps_keys: bool,
        hardware: &Hardware,
    ) -> Option<Self> {
        let mut kernel = arranged(kernel);
        let [depth, width] = [&kernel.depth, &kernel.width].map(|role| {
            let extent = scope.extent(role).as_const().filter(|extent| (2..=widest).contains(extent))?;
            Some((extent as usize).next_multiple_of(16))
        });
        let width = if kernel.v.is_some() { width } else { Some(0) };
        let mut moved = Vec::new();
        let is_broken = |operand: &Operand| continuous(scope, &operand.index, &kernel.queries).len() > 1;
        if skips(&kernel) || is_broken(&kernel.q) || is_broken(by_query) {
            let longest = *kernel.queries.iter().max_by_key(|&&axis| scope.extents[axis].generous())?;
            moved.extend(kernel.queries.extract_if(.., |axis| *axis != longest));
            kernel.batch.extend(&moved);
        }
        let extents = [&kernel.batch, &kernel.queries, &kernel.keys].map(|role| scope.extent(role));
        let sharers = scope.extent(&moved);
        let lists = TileLists::new(scope, &kernel, keeps_keys.then_some(&moved[..]));
        Some(Self { kernel, extents, sharers, lists, depth: depth?, width: width?, hardware: *hardware })
    }

    /// Q and K.
    pub fn map(&self, scope: &mut Scope, packing: &mut Packing) -> Option<[Mapped; 2]> {
        let Attention { batch, queries, keys, depth, q, k, .. } = &self.kernel;
        let q = packing.map(scope, q, [batch, queries, depth], Along::Depth)?;
        Some([q, packing.map(scope, k, [batch, keys, depth], Along::Depth)?])
    }

    /// The kernel that lists the visible tiles, if there is one.
    pub fn lister(&self, scope: &Scope) -> Option<KernelSource> {
        self.lists.as_ref().map(|lists| lists.source(scope, &self.kernel))
    }

    /// `main`, whose tile has so many queries and keys, after any launch of the [`lister`](Self::lister).
    pub fn launches(&self, main: Grid, tile: [usize; 2], lister: usize, sizes: &Sizes) -> Launches {
        let mut launches = Launches::of([]);
        if let Some(lists) = &self.lists {
            lists.launch(&mut launches, lister, tile, sizes);
        }
        launches.grids.push(main);
        launches
    }

    /// Whether a score or its dropout needs many registers.
    pub fn is_heavy(&self) -> bool {
        let Attention { dropout, score, keys, .. } = &self.kernel;
        dropout.is_some() || score.loads().any(|load| keys.iter().any(|&axis| load.varies_along(axis)))
    }

    /// Adds all but the operands, the products and the stores. `longest` is the end at which a causal mask leaves
    /// the most to do.
    pub fn write(&self, out: &mut Writer, [queries, keys]: [usize; 2], stages: usize, longest: &str) {
        let (kernel, Self { depth, width, .. }) = (&self.kernel, self);
        write_fold(out, kernel, self.lists.as_ref());
        emit!(out, "static constexpr int QUERIES = {queries}, KEYS = {keys}, STAGES = {stages};");
        emit!(out, "static constexpr int DEPTH = {depth}, WIDTH = {width};");
        emit!(out, "static constexpr bool SKIPS = {}, DROPS = {};", skips(kernel), kernel.dropout.is_some());
        emit!(out, "static constexpr bool RANGED = {};", kernel.key_range.is_some());
        emit!(
            out,
            "static constexpr Longest LONGEST = Longest::{};",
            if skips(kernel) { longest } else { "NONE" }
        );
        out.extent_function("batches", &kernel.batch);
        out.extent_function("queries", &kernel.queries);
        out.extent_function("keys", &kernel.keys);
        out.extent_function("depth", &kernel.depth);
        out.extent_function("width", &kernel.width);
        write_spans(out, kernel);
        self.write_modifier(out, "score", &kernel.score, scaled_score(kernel).0);
        if let Some(dropout) = &kernel.dropout {
            self.write_modifier(out, "dropout", dropout, dropout.insts.len() - 1);
        }
    }

    /// Adds a function that gives one value of a program over batch, query and key.
    pub fn write_modifier(&self, out: &mut Writer, name: &str, program: &Program, result: Reg) {
        let math = self.kernel.math.name();
        emit!(out, "DEVICE f32 {name}(int batch, int query, int key, Pack<f32, 1> product = {{}}) const {{");
        emit!(out, "using for_{math}::tanh;");
        let printer = point_printer(&self.kernel, program, result);
        for reg in 0..=result {
            match converted_distance(program, reg) {
                Some(distance) => printer.define(out, reg, &format!("f32(int({}))", printer.name(distance))),
                None => write_value(&printer, out, reg),
            }
        }
        emit!(out, "return {};", printer.name(result));
        out.line("}");
    }
}

/// The operand of a conversion to `f32`, if it is a position or the difference of two, as in ALiBi. Those fit in 32
/// bits, and a conversion from 64 would queue for the unit that does the exponentials.
fn converted_distance(program: &Program, reg: Reg) -> Option<Reg> {
    let Op::Apply(Func::Cast(DType::F32), args) = &program.insts[reg].op else { return None };
    let Op::Index(index) = &program.insts[args[0]].op else { return None };
    let strides: Vec<_> = index.terms().iter().map(|(_, stride)| stride.as_const()).collect::<Option<_>>()?;
    (index.offset.is_zero() && matches!(strides[..], [1 | -1] | [1, -1] | [-1, 1])).then_some(args[0])
}

pub(super) struct Forward {
    shape: Shape,
    /// Q and K.
    operands: [Mapped; 2],
    values: Option<Mapped>,
}

impl Forward {
    pub fn new(
        scope: &mut Scope,
        packing: &mut Packing,
        kernel: &Attention,
        hardware: &Hardware,
    ) -> Option<Self> {
        // A gradient will look for these very bits, with the portable kernel's products.
        if kernel.fold == FoldKind::Max && kernel.row_log_sum.is_some() {
            return None;
        }
        let mut shape = Shape::new(scope, kernel, &kernel.q, 256, false, hardware)?;
        shape.width = shape.width.next_multiple_of(PANEL);
        let (operands, Attention { batch, keys, width, v, .. }) = (shape.map(scope, packing)?, &shape.kernel);
        let values = match v {
            Some(v) => Some(packing.map(scope, v, [batch, width, keys], Along::Outer)?),
            None => None,
        };
        Some(Self { shape, operands, values })
    }

    fn shared_bytes(&self, &Tiling { rows, columns, stages, .. }: &Tiling) -> usize {
        let Shape { depth, width, .. } = self.shape;
        tile_bytes(rows + stages * columns, depth) + tile_bytes(stages * columns, width) + BARRIER_BYTES
    }

    fn tiles(&self, tiling: &Tiling, size: Size) -> i64 {
        let [batch, queries, _] = self.shape.extents.each_ref().map(size);
        batch.saturating_mul(tiles(queries, tiling.rows))
    }
}

impl Design for Forward {
    fn extents(&self) -> &[Dim] {
        &self.shape.extents
    }

    fn suits(&self, size: Size) -> bool {
        let [_, queries, keys] = self.shape.extents.each_ref().map(size);
        let blocks = self.tiles(&Tiling::shared(64, 64, 2), size);
        queries > FEW_QUERIES && (keys <= MANY_KEYS || blocks >= self.shape.hardware.processors / 4)
    }

    /// The first of each list is FlashAttention-3's choice, unless the modifier needs the registers.
    fn tilings(&self) -> [Vec<Tiling>; 2] {
        let shape = &self.shape;
        let kernel = &shape.kernel;
        let is_plain = kernel.is_softmax_attention() && kernel.modifier().is_none() && !skips(kernel);
        let (usual, others): (&[_], &[_]) = match (shape.depth.max(shape.width), shape.is_heavy()) {
            _ if waiting_terms(kernel) > 2 => (&[(128, 32), (64, 32)], &[]),
            _ if waiting_terms(kernel) > 0 => (&[(128, 64), (64, 64)], &[(128, 32)]),
            _ if kernel.v.is_none() => (&[(128, 128), (64, 64)], &[(128, 64), (192, 64)]),
            (..=64, false) if !kernel.is_softmax_attention() => {
                (&[(128, 128), (64, 128)], &[(192, 96), (128, 192)])
            }
            (..=64, false) => (&[(192, 128), (128, 128), (64, 128)], &[(192, 96), (128, 192)]),
            (..=64, true) => (&[(128, 96), (64, 64)], &[(128, 128), (128, 64)]),
            (..=128, false) if is_plain => (&[(128, 176), (128, 128), (64, 128)], &[(128, 160), (128, 96)]),
            (..=128, false) => (&[(128, 128), (64, 128)], &[(128, 160), (128, 96)]),
            (..=128, true) => (&[(128, 64), (64, 64)], &[(128, 96)]),
            (..=192, false) => (&[(128, 96), (64, 64)], &[(128, 112), (128, 64)]),
            (_, false) => (&[(128, 80), (64, 64)], &[(128, 64)]),
            (_, true) => (&[(128, 32), (64, 32)], &[(128, 48)]),
        };
        let tilings = [usual, others]
            .map(|tiles| tiles.iter().map(|&(queries, keys)| Tiling::shared(queries, keys, 3)).collect());
        fitted(tilings, |tiling| self.shared_bytes(tiling) <= shape.hardware.shared_bytes)
    }

    /// A tile costs its area, and as much as 32 more keys and 24 more queries would. A lone group has no other's
    /// products to hide its softmax behind.
    fn cost(&self, tiling: &Tiling, size: Size) -> f64 {
        let rounds = tiles(self.tiles(tiling, size), self.shape.hardware.processors as usize) as f64;
        let streamed = tiles(size(&self.shape.extents[2]), tiling.columns) as f64;
        rounds * streamed * ((tiling.rows.max(80) + 24) * (tiling.columns + 32)) as f64
    }

    fn blocks(&self, tiling: &Tiling, size: Size) -> i64 {
        self.tiles(tiling, size).min(self.shape.hardware.processors)
    }

    fn helper_source(&self, scope: &Scope) -> Option<KernelSource> {
        self.shape.lister(scope)
    }

    fn launches(&self, main: Grid, tiling: &Tiling, helper: usize, sizes: &Sizes) -> Launches {
        self.shape.launches(main, [tiling.rows, tiling.columns], helper, sizes)
    }

    fn source(&self, scope: &Scope, tiling: &Tiling) -> KernelSource {
        let (Shape { kernel, depth, width, .. }, [q, k]) = (&self.shape, &self.operands);
        let (Tiling { rows: queries, columns: keys, stages, .. }, shared_bytes) =
            (*tiling, self.shared_bytes(tiling));
        let mut out = Writer::new(scope);
        emit!(out, "static constexpr int SHARED_BYTES = {shared_bytes};");
        self.shape.write(&mut out, [queries, keys], stages, "LAST");
        let mut operands = vec![(q, "Q", queries, *depth), (k, "K", keys, *depth)];
        operands.extend(self.values.iter().map(|v| (v, "V", *width, keys)));
        write_operands(&mut out, &operands);
        write_row_results(&mut out, kernel);
        write_wgmma(&mut out, kernel.math, First::Shared, keys);
        if self.values.is_some() {
            write_epilogue(
                &mut out,
                "Finish",
                &kernel.epilogue,
                [&kernel.batch, &kernel.queries, &kernel.width],
            );
            write_wgmma(&mut out, kernel.math, First::Registers, *width);
        }
        out.finish(Entry {
            name: names(kernel)[0],
            headers: &["hopper/attention.cuh"],
            call: "hopper_attend(step)",
            launch_bounds: (tiling.threads(), 1),
            shared_bytes,
        })
    }
}
