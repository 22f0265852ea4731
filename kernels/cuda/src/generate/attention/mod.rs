//! Chooses tiles for `attention.cuh`, and when to split the keys.

pub(super) mod gradient;
pub(super) mod source;

use einfuse_plan::{Attention, Dim, Math};

use super::operand::{Finish, order_role, uses_tensor_cores};
use super::writer::Scope;
use super::{EXTREMES, Hardware, Kernels, Launch, Limit, Schedule, tiles};
use crate::call::Implementation;

const WARPS: usize = 4;
const MERGE_THREADS: usize = 128;
/// A block's fixed costs outweigh a share of fewer keys than this.
const KEYS_IN_A_SPLIT: i64 = 128;
const MOST_SPLITS: i64 = 64;

/// A block's share of the work.
#[derive(Clone, Copy, Debug)]
struct Tile {
    queries: usize,
    keys: usize,
    depth: usize,
    width: usize,
    whole_depth: bool,
}

impl Tile {
    /// The tile with 16 queries to a warp.
    fn small(math: Math, depth: &Dim, width: &Dim, hardware: &Hardware) -> Self {
        let size = math.storage().size();
        // A warp's 16 rows of results must fit in half its registers.
        let widest = if math == Math::F64 { 64 } else { 256 };
        let padded = |extent: i64| (extent.clamp(1, 1 << 20) as usize).next_multiple_of(16);
        let width =
            width.as_const().map_or(64, |width| padded(tiles(width, tiles(width, widest).max(1) as usize)));
        let whole = depth.as_const().map(padded).filter(|&depth| depth <= 256);
        let keys = if size == 2 && width <= 128 { 64 } else { 32 };
        let pieces = Self { queries: 16 * WARPS, keys, depth: 128 / size, width, whole_depth: false };
        let resident = whole.map(|depth| Self { depth, whole_depth: true, ..pieces });
        resident.filter(|tile| tile.operand_bytes(math) <= hardware.shared_bytes).unwrap_or(pieces)
    }

    /// The tile with 32 queries to a warp, which reads K and V from shared memory half as often; `None` if its
    /// sums would not fit in registers.
    fn large(self, kernel: &Attention) -> Option<Self> {
        let widest = match kernel.math {
            _ if kernel.dropout.is_some() => 0,
            Math::F16 | Math::Bf16 if kernel.score.loads().next().is_some() => 96,
            Math::F16 | Math::Bf16 => 128,
            Math::Tf32 | Math::F32 => 64,
            Math::F64 | Math::I64 => 0,
        };
        let keys = if self.width > 96 { 32 } else { self.keys };
        (self.whole_depth && self.width.max(self.depth) <= widest).then_some(Self {
            queries: 32 * WARPS,
            keys,
            ..self
        })
    }

    /// Q, K and V, and the weights unless they stay in registers.
    fn operand_bytes(&self, math: Math) -> usize {
        let size = math.storage().size();
        let weights = if size == 2 { 0 } else { self.queries * self.keys };
        size * ((self.queries + self.keys) * self.depth + self.keys * self.width + weights)
    }

    fn shared_bytes(&self, math: Math, finish: &Finish) -> usize {
        self.operand_bytes(math).max(finish.staging_bytes(self.queries, self.width, math.accumulator()))
    }
}

/// A tile, with the extents of the roles as its kernel sees them.
struct Variant {
    tile: Tile,
    /// The batch, queries, keys and width.
    extents: [Dim; 4],
}

impl Variant {
    fn new(scope: &Scope, kernel: &Attention, tile: Tile) -> Self {
        let roles = [&kernel.batch, &kernel.queries, &kernel.keys, &kernel.width];
        Self { tile, extents: roles.map(|role| scope.extent(role)) }
    }

    fn at(&self, size: &impl Fn(&Dim) -> i64) -> [i64; 4] {
        self.extents.each_ref().map(size)
    }

    fn blocks(&self, size: &impl Fn(&Dim) -> i64) -> i64 {
        let [batch, queries, _, width] = self.at(size);
        batch.saturating_mul(tiles(queries, self.tile.queries)).saturating_mul(tiles(width, self.tile.width))
    }

    fn fills(&self, size: &impl Fn(&Dim) -> i64, hardware: &Hardware) -> bool {
        self.at(size)[1] > self.tile.queries as i64 / 2 && self.blocks(size) >= hardware.multiprocessors
    }

    /// Enough to put two blocks on each multiprocessor, if there are the keys for it.
    fn splits(&self, size: &impl Fn(&Dim) -> i64, hardware: &Hardware) -> i64 {
        let wanted = 2 * hardware.multiprocessors / self.blocks(size).max(1);
        wanted.min(self.at(size)[2] / KEYS_IN_A_SPLIT).clamp(1, MOST_SPLITS)
    }
}

pub(super) fn kernels(scope: &Scope, kernel: &Attention, hardware: &Hardware) -> Kernels {
    let (kernel, hardware, math) = (arranged(kernel), *hardware, kernel.math);
    let grouped = with_groups_as_queries(&kernel);
    let depth = scope.extent(&kernel.depth);
    let tile = Tile::small(math, &depth, &scope.extent(&kernel.width), &hardware);
    let small = Variant::new(scope, &grouped, tile);
    let [least, most] = EXTREMES.map(|size| move |dim: &Dim| dim.eval_with(|_| size));
    let large = tile.large(&kernel).map(|tile| Variant::new(scope, &kernel, tile));
    let large = large.filter(|large| large.fills(&most, &hardware));
    let always_large = large.as_ref().is_some_and(|large| large.fills(&least, &hardware));
    let may_split =
        small.at(&most)[2] >= 2 * KEYS_IN_A_SPLIT && small.blocks(&least) <= hardware.multiprocessors;

    let mut sources = Vec::new();
    sources.extend(large.as_ref().map(|large| source::flash(scope, &kernel, &large.tile, false)));
    let first_small = sources.len();
    if !always_large {
        sources.push(source::flash(scope, &grouped, &tile, may_split));
        sources.extend(may_split.then(|| source::merge(scope, &grouped)));
    }

    let [batch, queries, keys, width] = small.extents.clone();
    let limits = [
        ("batches", batch),
        ("queries", queries),
        ("keys", keys),
        ("values", width),
        ("terms in a sum", depth),
    ];
    let limits = limits.into_iter().map(|(what, count)| Limit { what, count }).collect();
    let units = if uses_tensor_cores(math) { "tensor cores" } else { "scalar units" };
    let schedule = move |sizes: &_| {
        let size = |dim: &Dim| dim.eval(sizes);
        let (source, variant, splits) = match &large {
            Some(large) if always_large || large.fills(&size, &hardware) => (0, large, 1),
            _ => (first_small, &small, if may_split { small.splits(&size, &hardware) } else { 1 }),
        };
        let Tile { queries, keys, .. } = variant.tile;
        let mut reason = format!("{queries} queries by {keys} keys in a tile; {} on {units}", math.name());
        if !variant.tile.whole_depth {
            reason += "; the head is read in pieces, being too deep or of no fixed size";
        }
        let blocks = variant.blocks(&size).saturating_mul(splits);
        let mut launches = vec![Launch { source, blocks, threads: [32 * WARPS as u32, 1] }];
        let mut workspace_bytes = 0;
        if splits > 1 {
            let [batch, queries, _, width] = variant.at(&size);
            let blocks = tiles(batch * queries * width, MERGE_THREADS);
            launches.push(Launch { source: source + 1, blocks, threads: [MERGE_THREADS as u32, 1] });
            workspace_bytes = (batch * queries * splits * (width + 2)) as usize * math.accumulator().size();
            reason += &format!("; keys split {splits} ways, since the queries would not fill the GPU");
        }
        let implementation = Implementation { name: "flash_attention", reason };
        Schedule { implementation, launches, workspace_bytes, splits }
    };
    Kernels { sources, limits, schedule: Box::new(schedule) }
}

/// The same step, with a contiguous axis innermost in each role whose order is free.
pub(super) fn arranged(kernel: &Attention) -> Attention {
    let (q, k, v) = (&kernel.q.index, &kernel.k.index, &kernel.v.index);
    let stores = || kernel.epilogue.stores.iter().map(|store| &store.index);
    Attention {
        queries: order_role(&kernel.queries, [q].into_iter().chain(stores())),
        depth: order_role(&kernel.depth, [k, q]),
        width: order_role(&kernel.width, [v].into_iter().chain(stores())),
        ..kernel.clone()
    }
}

/// Heads that share their keys and values become more queries, so that a few queries fill more of a tile, and K
/// and V are read once for all of them.
fn with_groups_as_queries(kernel: &Attention) -> Attention {
    let (batch, groups): (Vec<_>, Vec<_>) =
        kernel.batch.iter().partition(|&&axis| kernel.k.varies_along(axis) || kernel.v.varies_along(axis));
    // Innermost keeps a tile's queries close together under a band, but must not break up a contiguous run.
    let contiguous = kernel.queries.last().is_some_and(|&axis| kernel.q.index.stride(axis).is_one());
    let order = if contiguous { [&groups[..], &kernel.queries] } else { [&kernel.queries[..], &groups] };
    Attention { batch, queries: order.concat(), ..kernel.clone() }
}
