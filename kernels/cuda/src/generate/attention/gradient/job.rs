//! What one launch of `gradient.cuh` computes, and the tiles that fit it.

use einfuse_plan::{Attention, AttentionGrad, Axis, Hardware, Math, Operand, Program, Store};

use crate::generate::attention::source::constant_slope;
use crate::generate::attention::visible::TileLists;
use crate::generate::epilogue::Finish;
use crate::generate::writer::Scope;

/// What a block needs besides its tiles: the driver's share, and room for a fold across its warps.
const RESERVED_BYTES: usize = 1536;

/// What one launch sums and stores.
#[derive(Clone)]
pub(super) struct Job<'a> {
    pub kernel: &'a AttentionGrad,
    /// With the sharers as its innermost batch axes.
    pub forward: &'a Attention,
    /// Outer query axes that share their keys, such as grouped heads. A block for keys takes them one after another.
    pub sharers: &'a [Axis],
    pub for_keys: bool,
    pub lists: Option<&'a TileLists>,
    /// The gradient of the queries or keys, that of the values, and those of the score's operands, large and small.
    pub deep: Option<&'a Operand>,
    pub wide: Option<&'a Operand>,
    pub operands: &'a [(Program, Operand)],
    pub reductions: &'a Program,
}

/// A block's share of the work.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tile {
    pub warps: usize,
    /// The rows that the block sums for, and those of the other side that it takes at once.
    pub own: usize,
    pub other: usize,
    pub depth: usize,
    pub width: usize,
    /// Whether the depth and width cover a head.
    pub whole: bool,
}

/// One of the two sums, and the program that stores it.
pub(super) struct Sum<'a> {
    pub is_deep: bool,
    pub program: Program,
    /// The batch, row and column axes.
    pub roles: [&'a [Axis]; 3],
}

impl Job<'_> {
    pub fn sums(&self) -> impl Iterator<Item = Sum<'_>> {
        let Attention { batch, queries, keys, depth, width, math, .. } = self.forward;
        let (own, dtype) = (if self.for_keys { keys } else { queries }, math.accumulator());
        [(true, self.deep, depth), (false, self.wide, width)].into_iter().filter_map(
            move |(is_deep, to, columns)| {
                let slope = constant_slope(self.kernel).filter(|_| is_deep);
                let program = Program::store_product(dtype, slope, to?);
                Some(Sum { is_deep, program, roles: [batch, own, columns] })
            },
        )
    }

    pub fn shared_bytes(&self, scope: &Scope, tile: &Tile) -> usize {
        let staging = |sum: Sum| {
            let columns = if sum.is_deep { tile.depth } else { tile.width };
            Finish::new(scope, &sum.program, sum.roles).staging_bytes(
                tile.own,
                columns,
                self.forward.math.accumulator(),
            )
        };
        self.sums().map(staging).fold(self.tile_bytes(tile), usize::max)
    }

    pub fn reduces(&self) -> bool {
        self.reductions.writes().next().is_some()
    }

    /// Whether a store to a table has one address for each diagonal of the scores.
    pub fn is_diagonal(&self, store: &Store) -> bool {
        let (&[query], &[key]) = (&self.forward.queries[..], &self.forward.keys[..]) else { return false };
        store.lookups.is_empty() && store.index.stride(query) == -store.index.stride(key)
    }

    fn needs_score_grads(&self) -> bool {
        self.forward.v.is_some() && (self.deep.is_some() || !self.operands.is_empty() || self.reduces())
    }

    /// The registers that a thread's sums take, and those of the tiles that it recomputes.
    fn registers(&self, tile: &Tile) -> [usize; 2] {
        let summed = self.deep.map_or(0, |_| tile.depth) + self.wide.map_or(0, |_| tile.width);
        let words = self.forward.math.accumulator().size() / 4;
        let diagonals = self.reductions.stores.iter().filter(|store| self.is_diagonal(store)).count();
        // A slope that is the whole derivative loads about as much as a second tile holds.
        [summed, (2 + diagonals) * tile.other].map(|columns| columns * words * tile.own / (32 * tile.warps))
    }

    /// Whether there are registers left for fragments, addresses and the score's programs.
    fn has_room(&self, tile: &Tile) -> bool {
        let ([sums, recomputed], forward) = (self.registers(tile), self.forward);
        let is_plain = forward.score.insts.len() <= 3
            && forward.dropout.is_none()
            && self.operands.is_empty()
            && !self.reduces()
            && forward.is_softmax_attention();
        let most = match forward.math.storage().size() {
            2 if is_plain && tile.depth.max(tile.width) < 128 => 192,
            _ => 160,
        };
        // Storing a gradient for each score takes registers for its addresses, and waits on memory whatever the tile.
        let most_recomputed = if self.operands.is_empty() { 64 } else { 32 };
        sums <= 128 && recomputed <= most_recomputed && sums + recomputed <= most
    }

    /// The bytes of shared memory for a tile. This must agree with the layout of `Gradient` in the headers.
    fn tile_bytes(&self, tile: &Tile) -> usize {
        let math = self.forward.math;
        let size = math.storage().size();
        let own = tile.depth + if self.needs_score_grads() { tile.width } else { 0 };
        let spare = if size == 2 { 0 } else { tile.other };
        let statistics = if self.for_keys { 4 * math.accumulator().size() } else { 0 };
        let for_values = if self.forward.v.is_some() { size * tile.width + statistics } else { 0 };
        let stage = tile.other * (size * tile.depth + for_values);
        size * tile.own * (own + spare) + stage * if tile.whole { 2 } else { 1 }
    }

    /// The best tile with so many rows to a warp that holds a whole head, and leaves room for so many blocks.
    fn whole(
        &self,
        scope: &Scope,
        warps: usize,
        rows: usize,
        blocks: usize,
        hardware: &Hardware,
    ) -> Option<Tile> {
        let padded = |role| Some((scope.extent(role).as_const()?.max(1) as usize).next_multiple_of(16));
        let (depth, width) = (padded(&self.forward.depth)?, padded(&self.forward.width)?);
        let tile = |other| Tile { warps, own: warps * rows, other, depth, width, whole: true };
        let fits = |tile: &Tile| {
            let bytes = self.shared_bytes(scope, tile) + RESERVED_BYTES;
            self.has_room(tile) && blocks * bytes <= hardware.shared_bytes
        };
        // The shortest tile is worth its many barriers only where nothing else fits.
        let others = if blocks > 1 && rows > 16 { &[64, 32][..] } else { &[64, 32, 16] };
        others.iter().copied().map(tile).filter(|_| depth.max(width) <= 256).find(fits)
    }

    /// The tile with 16 rows to a warp.
    pub fn small(&self, scope: &Scope, hardware: &Hardware) -> Option<Tile> {
        let mut choices = [(4, 2), (4, 1), (2, 1)].into_iter();
        choices.find_map(|(warps, blocks)| self.whole(scope, warps, 16, blocks, hardware))
    }

    /// The tile with 32, which reads the streamed tiles from shared memory half as often.
    pub fn large(&self, scope: &Scope, hardware: &Hardware) -> Option<Tile> {
        self.whole(scope, 4, 32, 2, hardware).filter(|_| self.forward.math != Math::F64)
    }

    pub fn in_pieces(&self) -> Tile {
        let piece = 256 / self.forward.math.storage().size();
        Tile { warps: 4, own: 64, other: 16, depth: piece, width: piece, whole: false }
    }
}
