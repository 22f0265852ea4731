//! The tiles of `attention.cuh`.

use einfuse_plan::{Attention, Dim, FoldKind, Hardware, Math};

use super::source::waiting_terms;
use crate::generate::epilogue::Finish;
use crate::generate::launch::tiles;
use crate::generate::operand::uses_tensor_cores;

const WARPS: usize = 4;

/// A block's share of the work.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tile {
    pub queries: usize,
    pub keys: usize,
    pub depth: usize,
    pub width: usize,
    pub whole_depth: bool,
    pub warps: usize,
    /// Whether each warp takes all the queries, and `keys` of its own.
    pub splits: bool,
}

impl Tile {
    /// The tile with 16 queries to a warp.
    pub fn small(kernel: &Attention, depth: &Dim, width: &Dim, hardware: &Hardware) -> Self {
        let (math, size) = (kernel.math, kernel.math.storage().size());
        // A warp's 16 rows of results must fit in half its registers.
        let widest = if math == Math::F64 { 64 } else { 256 };
        let padded = |extent: i64| (extent.clamp(1, 1 << 20) as usize).next_multiple_of(16);
        let width =
            width.as_const().map_or(64, |width| padded(tiles(width, tiles(width, widest).max(1) as usize)));
        let whole = depth.as_const().map(padded).filter(|&depth| depth <= 256);
        let keys = if size == 2 && width <= 128 && waiting_terms(kernel) <= 2 { 64 } else { 32 };
        let (queries, depth) = (16 * WARPS, 128 / size);
        let pieces = Self { queries, keys, depth, width, whole_depth: false, warps: WARPS, splits: false };
        let resident = whole.map(|depth| Self { depth, whole_depth: true, ..pieces });
        resident.filter(|tile| tile.operand_bytes(kernel) <= hardware.shared_bytes).unwrap_or(pieces)
    }

    /// The tile with 32 queries to a warp, which reads K and V from shared memory half as often; `None` if its
    /// sums would not fit in registers.
    pub fn large(self, kernel: &Attention) -> Option<Self> {
        let widest = match kernel.math {
            _ if kernel.dropout.is_some() || waiting_terms(kernel) > 0 => 0,
            Math::F16 | Math::Bf16 if kernel.score.loads().next().is_some() && kernel.v.is_some() => 96,
            Math::F16 | Math::Bf16 => 128,
            Math::Tf32 | Math::F32 => 64,
            Math::F64 | Math::I64 | Math::I8 => 0,
        };
        let keys = if self.width > 96 { 32 } else { self.keys };
        (self.whole_depth && self.width.max(self.depth) <= widest).then_some(Self {
            queries: 32 * WARPS,
            keys,
            ..self
        })
    }

    /// The tile for few queries, which has the fewest rows that a warp can multiply. Each warp keeps about 8 KiB of
    /// keys and values in flight.
    pub fn split(self, kernel: &Attention, finish: &Finish, hardware: &Hardware) -> Self {
        let math = kernel.math;
        let queries = if uses_tensor_cores(math) { 16 } else { 8 };
        let keys = if (self.depth + self.width) * math.storage().size() <= 256 { 32 } else { 16 };
        let with = |warps| Self { queries, keys, warps, splits: true, ..self };
        let fits = |tile: &Self| tile.shared_bytes(kernel, finish) <= hardware.shared_bytes;
        [WARPS, WARPS / 2].map(with).into_iter().find(fits).unwrap_or(with(1))
    }

    /// What `Partials` takes in split.cuh. The two must agree.
    pub fn partial_bytes(&self, kernel: &Attention) -> usize {
        let of_fold = if kernel.fold == FoldKind::Sum { 1 } else { 2 };
        let numbers = of_fold + 2 * usize::from(kernel.row_argmax.is_some()) + kernel.row_sums.len();
        let size = kernel.math.accumulator().size();
        self.queries * (self.width * size + (numbers * size).next_multiple_of(16))
    }

    /// Q, K and any V, and the weights for V unless they stay in registers.
    fn operand_bytes(&self, kernel: &Attention) -> usize {
        let size = kernel.math.storage().size();
        let weights = if size == 2 { 0 } else { self.queries * self.keys };
        let for_values = if kernel.v.is_some() { self.keys * self.width + weights } else { 0 };
        size * ((self.queries + self.keys) * self.depth + for_values)
    }

    pub fn shared_bytes(&self, kernel: &Attention, finish: &Finish) -> usize {
        let results = finish.staging_bytes(self.queries, self.width, kernel.math.accumulator());
        match self.splits {
            true => results + self.warps * self.operand_bytes(kernel).max(self.partial_bytes(kernel)),
            false => results.max(self.operand_bytes(kernel)),
        }
    }
}
