//! Chooses tiles for `attention.cuh`, and when to split the keys.

pub(super) mod gradient;
pub(super) mod source;
mod tile;
pub(super) mod visible;

use einfuse_plan::{Attention, DType, Dim, Hardware, Math, Operand, Sizes};

use super::epilogue::Finish;
use super::launch::{EXTREMES, Grid, Kernels, Launches, Limit, tiles};
use super::operand::{describe_math, order_role};
use super::writer::Scope;
use tile::Tile;
use visible::TileLists;

/// Up to this many queries, the time goes in reading the keys and values.
const FEW_QUERIES: i64 = 16;
/// With more queries, splitting fewer keys than this gains less than merging costs.
const MANY_KEYS: i64 = 256;
const MOST_SPLITS: i64 = 64;

/// Gives a dimension's value.
type Size<'a> = &'a dyn Fn(&Dim) -> i64;

/// A tile, with the extents of the roles as its kernel sees them.
#[derive(Clone)]
struct Variant {
    tile: Tile,
    math: Math,
    /// The batch, queries, keys and width.
    extents: [Dim; 4],
    /// What a block leaves in the workspace, if several share its queries.
    partial_bytes: usize,
    /// With the position of their kernel.
    lists: Option<(TileLists, usize)>,
}

impl Variant {
    fn new(scope: &Scope, kernel: &Attention, tile: Tile) -> Self {
        let roles = [&kernel.batch, &kernel.queries, &kernel.keys, &kernel.width];
        let (extents, partial_bytes) = (roles.map(|role| scope.extent(role)), tile.partial_bytes(kernel));
        Self { tile, math: kernel.math, extents, partial_bytes, lists: None }
    }

    fn at(&self, size: Size) -> [i64; 4] {
        self.extents.each_ref().map(size)
    }

    fn blocks(&self, size: Size) -> i64 {
        let [batch, queries, _, width] = self.at(size);
        batch.saturating_mul(tiles(queries, self.tile.queries)).saturating_mul(tiles(width, self.tile.width))
    }

    fn fills(&self, size: Size, hardware: &Hardware) -> bool {
        self.at(size)[1] > self.tile.queries as i64 / 2 && self.blocks(size) >= hardware.processors
    }

    /// Enough to put two blocks on each multiprocessor, as long as each warp has a tile of keys.
    fn splits(&self, size: Size, hardware: &Hardware) -> i64 {
        let wanted = if self.tile.splits { 2 * hardware.processors / self.blocks(size).max(1) } else { 1 };
        wanted.min(tiles(self.at(size)[2], self.tile.keys * self.tile.warps)).clamp(1, MOST_SPLITS)
    }
}

pub(super) fn kernels(scope: &mut Scope, kernel: &Attention, hardware: &Hardware) -> Kernels<Geometry> {
    let kernel = arranged(kernel);
    let grouped = with_groups_as_queries(&kernel);
    let decoding = Attention { math: math_of_cache(scope, &kernel), ..grouped.clone() };
    let [depth, width] = [&kernel.depth, &kernel.width].map(|role| scope.extent(role));
    let [tile, split] = [&kernel, &decoding].map(|kernel| Tile::small(kernel, &depth, &width, hardware));
    let finish = Finish::new(scope, &grouped.epilogue, [&grouped.batch, &grouped.queries, &grouped.width]);
    let split = Variant::new(scope, &decoding, split.split(&decoding, &finish, hardware));
    let small = Variant::new(scope, &grouped, tile);
    let large = tile.large(&kernel).map(|tile| Variant::new(scope, &kernel, tile));

    // Only the tiles that some size would choose are compiled.
    let rule = SplitRule { unsplit: small.clone(), positions: scope.extent(&kernel.queries) };
    let [least, most] = EXTREMES.map(|size| move |dim: &Dim| dim.at_scale(size));
    let (may_split, always_splits) =
        (rule.holds(&least, &most, hardware), rule.holds(&most, &least, hardware));
    let large = large.filter(|large| !always_splits && large.fills(&most, hardware));
    let always_large = large.as_ref().is_some_and(|large| large.fills(&least, hardware));
    let variants = [
        may_split.then_some((split, &decoding)),
        large.map(|large| (large, &kernel)),
        (!always_splits && !always_large).then_some((small, &grouped)),
    ];
    let (mut variants, kernels): (Vec<_>, Vec<_>) = variants.into_iter().flatten().unzip();
    let (mut sources, mut helpers) = (Vec::new(), Vec::new());
    for (variant, kernel) in variants.iter_mut().zip(&kernels) {
        let lists = TileLists::new(scope, kernel, None);
        sources.push(source::flash(scope, kernel, &variant.tile, lists.as_ref()));
        let position = kernels.len() + helpers.len();
        helpers.extend(lists.as_ref().map(|lists| lists.source(scope, kernel)));
        variant.lists = lists.map(|lists| (lists, position));
    }
    sources.extend(helpers);
    Kernels { sources, limits: limits(scope, &grouped), geometry: Geometry { rule, variants } }
}

/// For few queries, a cache in `f32` is multiplied in tf32 rather than in 16 bits. That is no less precise, and lets it
/// be copied asynchronously, as it lies.
fn math_of_cache(scope: &Scope, kernel: &Attention) -> Math {
    let is_f32 = |operand: &Operand| scope.dtype(operand.buffer) == DType::F32;
    let is_wide = is_f32(&kernel.k) && kernel.v.as_ref().is_some_and(is_f32);
    if is_wide && kernel.math.storage().is_half() { Math::Tf32 } else { kernel.math }
}

/// Says when the keys are split.
struct SplitRule {
    unsplit: Variant,
    /// The queries, not counting the heads that share their keys.
    positions: Dim,
}

impl SplitRule {
    /// For a few positions it ignores the keys, so that a decoder launches the same kernel at every length.
    fn holds(&self, size: Size, size_of_keys: Size, hardware: &Hardware) -> bool {
        let is_sparse = self.unsplit.blocks(size) <= hardware.processors / 2;
        let would_gain =
            size(&self.positions) <= FEW_QUERIES || self.unsplit.at(size_of_keys)[2] >= MANY_KEYS;
        self.unsplit.at(size)[1] <= FEW_QUERIES || (is_sparse && would_gain)
    }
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

pub(super) struct Geometry {
    rule: SplitRule,
    /// One for each source: the split tile, the large one and the small one, as far as each is needed. The last serves
    /// where no other suits.
    variants: Vec<Variant>,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        let size: Size = &|dim| dim.eval(sizes);
        let suits = |variant: &Variant| match variant.tile.splits {
            true => self.rule.holds(size, size, hardware),
            false => variant.fills(size, hardware),
        };
        let source = self.variants.iter().position(suits).unwrap_or(self.variants.len() - 1);
        let variant @ Variant { tile, math, lists, .. } = &self.variants[source];
        let (Tile { queries, keys, .. }, splits) = (*tile, variant.splits(size, hardware));
        let mut reason = format!("{queries} queries by {keys} keys in a tile; {}", describe_math(*math));
        if !tile.whole_depth {
            reason += "; the head is read in pieces, being too deep or of no fixed size";
        }
        if tile.splits {
            let ways = splits * tile.warps as i64;
            reason += &format!("; keys split {ways} ways, among warps and blocks, since the queries are few");
        }
        let blocks = variant.blocks(size).saturating_mul(splits);
        let partial_bytes = if splits > 1 { blocks as usize * variant.partial_bytes } else { 0 };
        let grid = Grid::new(source, blocks, [32 * tile.warps, 1], reason).tiled(queries, keys);
        let mut launches = Launches { splits, partial_bytes, ..Launches::of([]) };
        if let Some((lists, source)) = lists {
            lists.launch(&mut launches, *source, [queries, keys], sizes);
        }
        launches.grids.push(grid);
        launches
    }
}

/// The same step, with a contiguous axis innermost in each role whose order is free.
pub(super) fn arranged(kernel: &Attention) -> Attention {
    let (q, k, v) = (&kernel.q.index, &kernel.k.index, kernel.v.as_ref().map(|v| &v.index));
    let stores = || kernel.epilogue.stores.iter().map(|store| &store.index);
    Attention {
        queries: order_role(&kernel.queries, [q].into_iter().chain(stores())),
        depth: order_role(&kernel.depth, [k, q]),
        width: order_role(&kernel.width, v.into_iter().chain(stores())),
        ..kernel.clone()
    }
}

/// Heads that share their keys and values become more queries, so that a few queries fill more of a tile, and K
/// and V are read once for all of them.
fn with_groups_as_queries(kernel: &Attention) -> Attention {
    let (batch, groups): (Vec<_>, Vec<_>) = kernel
        .batch
        .iter()
        .partition(|&&axis| kernel.v.iter().chain([&kernel.k]).any(|operand| operand.varies_along(axis)));
    // Innermost keeps a tile's queries close together under a band, but must not break up a contiguous run.
    let contiguous = kernel.queries.last().is_some_and(|&axis| kernel.q.index.stride(axis).is_one());
    let order = if contiguous { [&groups[..], &kernel.queries] } else { [&kernel.queries[..], &groups] };
    Attention { batch, queries: order.concat(), ..kernel.clone() }
}
