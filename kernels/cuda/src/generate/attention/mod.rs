//! Chooses tiles for `attention.cuh`, and when to split the keys.

pub(super) mod gradient;
pub(super) mod source;
mod tile;

use einfuse_plan::{Attention, Dim, Hardware, Math, Sizes};

use super::launch::{EXTREMES, Grid, Kernels, Launches, Limit, tiles};
use super::operand::{describe_math, order_role};
use super::writer::Scope;
use tile::{MERGE_THREADS, Tile, WARPS};

/// A block's fixed costs outweigh a share of fewer keys than this.
const KEYS_IN_A_SPLIT: i64 = 128;
const MOST_SPLITS: i64 = 64;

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
        self.at(size)[1] > self.tile.queries as i64 / 2 && self.blocks(size) >= hardware.processors
    }

    /// Enough to put two blocks on each multiprocessor, if there are the keys for it.
    fn splits(&self, size: &impl Fn(&Dim) -> i64, hardware: &Hardware) -> i64 {
        let wanted = 2 * hardware.processors / self.blocks(size).max(1);
        wanted.min(self.at(size)[2] / KEYS_IN_A_SPLIT).clamp(1, MOST_SPLITS)
    }
}

pub(super) fn kernels(scope: &Scope, kernel: &Attention, hardware: &Hardware) -> Kernels<Geometry> {
    let (kernel, math) = (arranged(kernel), kernel.math);
    let grouped = with_groups_as_queries(&kernel);
    let depth = scope.extent(&kernel.depth);
    let tile = Tile::small(math, &depth, &scope.extent(&kernel.width), hardware);
    let small = Variant::new(scope, &grouped, tile);
    let [least, most] = EXTREMES.map(|size| move |dim: &Dim| dim.eval_with(|_| size));
    let large = tile.large(&kernel).map(|tile| Variant::new(scope, &kernel, tile));
    let large = large.filter(|large| large.fills(&most, hardware));
    let always_large = large.as_ref().is_some_and(|large| large.fills(&least, hardware));
    let may_split = small.at(&most)[2] >= 2 * KEYS_IN_A_SPLIT && small.blocks(&least) <= hardware.processors;

    let mut sources = Vec::new();
    sources.extend(large.as_ref().map(|large| source::flash(scope, &kernel, &large.tile, false)));
    if !always_large {
        sources.push(source::flash(scope, &grouped, &tile, may_split));
        sources.extend(may_split.then(|| source::merge(scope, &grouped)));
    }
    let geometry = Geometry { math, large, small, always_large, may_split };
    Kernels { sources, limits: limits(scope, &grouped), geometry }
}

/// What the forward and backward kernels count in 32 bits.
fn limits(scope: &Scope, Attention { batch, queries, keys, depth, width, .. }: &Attention) -> Vec<Limit> {
    let roles = [
        ("batches", batch),
        ("queries", queries),
        ("keys", keys),
        ("values", width),
        ("terms in a sum", depth),
    ];
    roles.into_iter().map(|(what, role)| Limit { what, count: scope.extent(role) }).collect()
}

/// The sources are those of the large tile, the small one and the merge, as far as each is needed.
pub(super) struct Geometry {
    math: Math,
    large: Option<Variant>,
    small: Variant,
    /// Whether the large tile fills the GPU at every size.
    always_large: bool,
    may_split: bool,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        let (size, small) = (|dim: &Dim| dim.eval(sizes), &self.small);
        let (source, variant, splits) = match &self.large {
            Some(large) if self.always_large || large.fills(&size, hardware) => (0, large, 1),
            large => (
                usize::from(large.is_some()),
                small,
                if self.may_split { small.splits(&size, hardware) } else { 1 },
            ),
        };
        let Tile { queries, keys, whole_depth, .. } = variant.tile;
        let reason = format!("{queries} queries by {keys} keys in a tile; {}", describe_math(self.math));
        let mut main = Grid::new(source, variant.blocks(&size), [32 * WARPS, 1], reason).tiled(queries, keys);
        if !whole_depth {
            main.reason += "; the head is read in pieces, being too deep or of no fixed size";
        }
        if splits == 1 {
            return Launches::of([main]);
        }
        main.reason += &format!("; keys split {splits} ways, since the queries would not fill the GPU");
        let [batch, queries, _, width] = variant.at(&size);
        let (blocks, reason) = (
            tiles(batch * queries * width, MERGE_THREADS),
            format!("merges the {splits} parts of each query"),
        );
        let partial_bytes =
            (batch * queries * splits * (width + 2)) as usize * self.math.accumulator().size();
        Launches::split(
            main,
            splits,
            Grid::new(source + 1, blocks, [MERGE_THREADS, 1], reason),
            partial_bytes,
        )
    }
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
