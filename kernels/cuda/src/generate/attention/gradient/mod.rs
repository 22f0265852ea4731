//! Chooses tiles for `gradient.cuh`.

mod source;

use einfuse_plan::{Attention, AttentionGrad, Axis, Dim, Grads, Math, Operand, Program};

use super::arranged;
use crate::call::Implementation;
use crate::generate::operand::uses_tensor_cores;
use crate::generate::writer::Scope;
use crate::generate::{EXTREMES, Hardware, Kernels, Launch, Limit, Schedule, tiles};

/// What a block needs besides its tiles: the driver's share, and room for a fold across its warps.
const RESERVED_BYTES: usize = 1536;
/// With fewer queries than this in a lap, streamed tiles would be mostly padding.
const SHORTEST_LAP: i64 = 64;

/// What one launch sums and stores.
#[derive(Clone)]
struct Job<'a> {
    kernel: &'a AttentionGrad,
    /// With the laps as its innermost batch axes.
    forward: &'a Attention,
    /// Outer query axes, such as grouped heads, that a block for keys goes through one after another.
    laps: &'a [Axis],
    for_keys: bool,
    /// The gradient of the queries or keys, that of the values, and those of the score's operands.
    deep: Option<&'a Operand>,
    wide: Option<&'a Operand>,
    operands: &'a [(Program, Operand)],
}

/// A block's share of the work.
#[derive(Clone, Copy, Debug)]
struct Tile {
    warps: usize,
    /// The rows that the block sums for, and those of the other side that it takes at once.
    own: usize,
    other: usize,
    depth: usize,
    width: usize,
    /// Whether the depth and width cover a head.
    whole: bool,
}

impl Job<'_> {
    fn needs_score_grads(&self) -> bool {
        self.deep.is_some() || !self.operands.is_empty()
    }

    /// The registers that a thread's sums take, and those of the two tiles that it recomputes.
    fn registers(&self, tile: &Tile) -> [usize; 2] {
        let summed = self.deep.map_or(0, |_| tile.depth) + self.wide.map_or(0, |_| tile.width);
        let words = self.forward.math.accumulator().size() / 4;
        [summed, 2 * tile.other].map(|columns| columns * words * tile.own / (32 * tile.warps))
    }

    /// Whether there are registers left for fragments, addresses and the score's programs.
    fn has_room(&self, tile: &Tile) -> bool {
        let ([sums, recomputed], forward) = (self.registers(tile), self.forward);
        let is_plain =
            forward.score.insts.len() <= 3 && forward.dropout.is_none() && self.operands.is_empty();
        let most = match forward.math.storage().size() {
            2 if is_plain && tile.depth.max(tile.width) < 128 => 192,
            _ => 160,
        };
        sums <= 128 && recomputed <= 64 && sums + recomputed <= most
    }

    /// What `Gradient` lays out.
    fn tile_bytes(&self, tile: &Tile) -> usize {
        let math = self.forward.math;
        let size = math.storage().size();
        let own = tile.depth + if self.needs_score_grads() { tile.width } else { 0 };
        let spare = if size == 2 { 0 } else { tile.other };
        let statistics = if self.for_keys { 4 * math.accumulator().size() } else { 0 };
        let stage = tile.other * (size * (tile.depth + tile.width) + statistics);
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
            let bytes = source::shared_bytes(scope, self, tile) + RESERVED_BYTES;
            self.has_room(tile) && blocks * bytes <= hardware.shared_bytes
        };
        // The shortest tile is worth its many barriers only where nothing else fits.
        let others = if blocks > 1 && rows > 16 { &[64, 32][..] } else { &[64, 32, 16] };
        others.iter().copied().map(tile).filter(|_| depth.max(width) <= 256).find(fits)
    }

    /// The tile with 16 rows to a warp.
    fn small(&self, scope: &Scope, hardware: &Hardware) -> Option<Tile> {
        let mut choices = [(4, 2), (4, 1), (2, 1)].into_iter();
        choices.find_map(|(warps, blocks)| self.whole(scope, warps, 16, blocks, hardware))
    }

    /// The tile with 32, which reads the streamed tiles from shared memory half as often.
    fn large(&self, scope: &Scope, hardware: &Hardware) -> Option<Tile> {
        self.whole(scope, 4, 32, 2, hardware).filter(|_| self.forward.math != Math::F64)
    }

    fn in_pieces(&self) -> Tile {
        let piece = 256 / self.forward.math.storage().size();
        Tile { warps: 4, own: 64, other: 16, depth: piece, width: piece, whole: false }
    }
}

/// A job's kernel with one tile.
struct Variant {
    source: usize,
    tile: Tile,
    /// The batches, the block's own rows, and the depth and width that are summed.
    extents: [Dim; 4],
}

impl Variant {
    fn blocks(&self, size: &impl Fn(&Dim) -> i64) -> i64 {
        let ([batches, own, depth, width], tile) = (self.extents.each_ref().map(size), &self.tile);
        let pieces = tiles(depth, tile.depth).max(tiles(width, tile.width));
        batches.saturating_mul(tiles(own, tile.own)).saturating_mul(pieces)
    }

    fn fills(&self, size: &impl Fn(&Dim) -> i64, hardware: &Hardware) -> bool {
        size(&self.extents[1]) > self.tile.own as i64 / 2 && self.blocks(size) >= hardware.multiprocessors
    }
}

pub(in crate::generate) fn kernels(scope: &Scope, kernel: &AttentionGrad, hardware: &Hardware) -> Kernels {
    let (mut forward, hardware) = (arranged(&kernel.forward), *hardware);
    let (for_keys, deep, wide, operands) = match &kernel.grads {
        Grads::Queries { q, operands } => (false, q.as_ref(), None, &operands[..]),
        Grads::Keys { k, v } => (true, k.as_ref(), v.as_ref(), &[][..]),
    };
    let batches = scope.extent(&forward.batch);
    let laps = if for_keys { take_laps(scope, &mut forward) } else { Vec::new() };
    let job = Job { kernel, forward: &forward, laps: &laps, for_keys, deep, wide, operands };

    // When the sums for keys and values do not fit together, a launch for each repeats only the scores.
    let apart = [Job { wide: None, ..job.clone() }, Job { deep: None, ..job.clone() }];
    let holds_a_head = |job: &Job| job.small(scope, &hardware).is_some();
    let goes_apart = deep.and(wide).is_some() && !holds_a_head(&job) && apart.iter().all(holds_a_head);
    let jobs = if goes_apart { &apart[..] } else { std::slice::from_ref(&job) };

    let [least, most] = EXTREMES.map(|size| move |dim: &Dim| dim.eval_with(|_| size));
    let (mut sources, mut choices) = (Vec::new(), Vec::new());
    for job in jobs {
        let summed = |to: Option<&Operand>, role| to.map_or(Dim::ONE, |_| scope.extent(role));
        let own = scope.extent(if for_keys { &forward.keys } else { &forward.queries });
        let extents =
            [batches.clone(), own, summed(job.deep, &forward.depth), summed(job.wide, &forward.width)];
        let variant = |source, tile| Variant { source, tile, extents: extents.clone() };
        let large = job.large(scope, &hardware).map(|tile| variant(sources.len(), tile));
        let mut variants = Vec::from_iter(large.filter(|large| large.fills(&most, &hardware)));
        if !variants.iter().any(|large| large.fills(&least, &hardware)) {
            let tile = job.small(scope, &hardware).unwrap_or_else(|| job.in_pieces());
            variants.push(variant(sources.len() + variants.len(), tile));
        }
        sources.extend(variants.iter().map(|variant| source::gradient(scope, job, &variant.tile)));
        choices.push(variants);
    }

    let Attention { batch, queries, keys, depth, width, math, .. } = &forward;
    let limits = [
        ("batches", batch),
        ("queries", queries),
        ("keys", keys),
        ("values", width),
        ("terms in a sum", depth),
    ];
    let limits = limits.into_iter().map(|(what, role)| Limit { what, count: scope.extent(role) }).collect();
    let units = if uses_tensor_cores(*math) { "tensor cores" } else { "scalar units" };
    let (name, how) = (source::name(for_keys), format!("{} on {units}", math.name()));
    let schedule = move |sizes: &_| {
        let size = |dim: &Dim| dim.eval(sizes);
        let chosen = choices.iter().map(|variants| {
            let filling = variants.iter().position(|variant| variant.fills(&size, &hardware));
            &variants[filling.unwrap_or(variants.len() - 1)]
        });
        let chosen: Vec<_> = chosen.collect();
        let Tile { own, other, whole, .. } = chosen[0].tile;
        let (queries, keys) = if for_keys { (other, own) } else { (own, other) };
        let mut reason = format!("{queries} queries by {keys} keys in a tile; {how}");
        if !whole {
            reason += "; the head is read in pieces, being too large or of no fixed size";
        }
        if goes_apart {
            reason += "; a launch each for keys and values, whose sums do not fit in registers together";
        }
        let launch = |variant: &&Variant| Launch {
            source: variant.source,
            blocks: variant.blocks(&size),
            threads: [32 * variant.tile.warps as u32, 1],
        };
        let (implementation, launches) =
            (Implementation { name, reason }, chosen.iter().map(launch).collect());
        Schedule { implementation, launches, workspace_bytes: 0, splits: 1 }
    };
    Kernels { sources, limits, schedule: Box::new(schedule) }
}

/// Moves the outer query axes to the batch. Then a band skips tiles in each of them, and no copy has to divide.
fn take_laps(scope: &Scope, forward: &mut Attention) -> Vec<Axis> {
    let is_long = |&outer: &usize| scope.extent(&forward.queries[outer..]).generous() >= SHORTEST_LAP;
    let outer = (0..forward.queries.len()).rev().find(is_long).unwrap_or(0);
    let laps: Vec<_> = forward.queries.drain(..outer).collect();
    forward.batch.extend(&laps);
    laps
}
