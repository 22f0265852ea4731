//! Chooses tiles for `gradient.cuh`.

mod job;
mod source;

use einfuse_plan::{Attention, AttentionGrad, Axis, Dim, Grads, Hardware, Math, Operand, Program, Sizes};

use job::{Job, Tile};

use super::visible::TileLists;
use super::{arranged, limits};
use crate::generate::launch::{EXTREMES, Grid, Kernels, Launches, tiles};
use crate::generate::operand::describe_math;
use crate::generate::writer::Scope;

/// If each sharer had fewer queries than this, streamed tiles would be mostly padding.
const FEWEST_QUERIES: i64 = 64;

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
        size(&self.extents[1]) > self.tile.own as i64 / 2 && self.blocks(size) >= hardware.processors
    }
}

pub(in crate::generate) fn kernels(
    scope: &mut Scope,
    kernel: &AttentionGrad,
    hardware: &Hardware,
) -> Kernels<Geometry> {
    let mut forward = arranged(&kernel.forward);
    let (for_keys, deep, wide, operands) = match &kernel.grads {
        Grads::Queries { q, operands } => (false, q.as_ref(), None, &operands[..]),
        Grads::Keys { k, v } => (true, k.as_ref(), v.as_ref(), &[][..]),
    };
    // A tile has diagonals only along one axis of queries.
    if !kernel.reductions.stores.is_empty() {
        take_sharers(scope, &mut forward);
    }
    let batches = scope.extent(&forward.batch);
    let sharers = if for_keys { take_sharers(scope, &mut forward) } else { Vec::new() };
    // A gradient that is a matrix needs a store at every key.
    if !operands.is_empty() {
        (forward.key_range, forward.visible) = (None, None);
    }
    let lists = TileLists::new(scope, &forward, for_keys.then_some(&sharers[..]));
    let (scope, reductions, none) = (&*scope, &kernel.reductions, Program::default());
    let job = Job {
        kernel,
        forward: &forward,
        sharers: &sharers,
        for_keys,
        lists: lists.as_ref(),
        deep,
        wide,
        operands,
        reductions,
    };

    // When the sums for keys and values do not fit together, a launch for each repeats only the scores.
    let apart = [Job { wide: None, ..job.clone() }, Job { deep: None, reductions: &none, ..job.clone() }];
    let holds_a_head = |job: &Job| job.small(scope, hardware).is_some();
    let goes_apart = deep.and(wide).is_some() && !holds_a_head(&job) && apart.iter().all(holds_a_head);
    let jobs = if goes_apart { &apart[..] } else { std::slice::from_ref(&job) };

    let [least, most] = EXTREMES.map(|size| move |dim: &Dim| dim.at_scale(size));
    let (mut sources, mut choices) = (Vec::new(), Vec::new());
    for job in jobs {
        let summed = |to: Option<&Operand>, role| to.map_or(Dim::ONE, |_| scope.extent(role));
        let own = scope.extent(if for_keys { &forward.keys } else { &forward.queries });
        let extents =
            [batches.clone(), own, summed(job.deep, &forward.depth), summed(job.wide, &forward.width)];
        let variant = |source, tile| Variant { source, tile, extents: extents.clone() };
        let large = job.large(scope, hardware).map(|tile| variant(sources.len(), tile));
        let mut variants = Vec::from_iter(large.filter(|large| large.fills(&most, hardware)));
        if !variants.iter().any(|large| large.fills(&least, hardware)) {
            let tile = job.small(scope, hardware).unwrap_or_else(|| job.in_pieces());
            variants.push(variant(sources.len() + variants.len(), tile));
        }
        sources.extend(variants.iter().map(|variant| source::gradient(scope, job, &variant.tile)));
        choices.push(variants);
    }
    sources.extend(lists.as_ref().map(|lists| lists.source(scope, &forward)));
    let lists = lists.map(|lists| (lists, sources.len() - 1));
    Kernels {
        sources,
        limits: limits(scope, &forward),
        geometry: Geometry { math: forward.math, for_keys, choices, lists },
    }
}

pub(in crate::generate) struct Geometry {
    math: Math,
    for_keys: bool,
    /// For each launch, its variants, the largest tile first.
    choices: Vec<Vec<Variant>>,
    /// With the position of their kernel.
    lists: Option<(TileLists, usize)>,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        let size = |dim: &Dim| dim.eval(sizes);
        let mut launches = Launches::of([]);
        for variants in &self.choices {
            let filling = variants.iter().position(|variant| variant.fills(&size, hardware));
            let variant = &variants[filling.unwrap_or(variants.len() - 1)];
            let Tile { own, other, whole, warps, .. } = variant.tile;
            let (queries, keys) = if self.for_keys { (other, own) } else { (own, other) };
            let mut reason =
                format!("{queries} queries by {keys} keys in a tile; {}", describe_math(self.math));
            if !whole {
                reason += "; the head is read in pieces, being too large or of no fixed size";
            }
            if self.choices.len() > 1 {
                reason += "; a launch each for keys and values, whose sums do not fit in registers together";
            }
            if let Some((lists, source)) = &self.lists {
                lists.launch(&mut launches, *source, [queries, keys], sizes);
            }
            let grid = Grid::new(variant.source, variant.blocks(&size), [32 * warps, 1], reason);
            launches.grids.push(grid.tiled(queries, keys));
        }
        launches
    }
}

/// Moves the outer query axes to the batch. Then a band skips tiles in each of them, and no copy has to divide.
fn take_sharers(scope: &Scope, forward: &mut Attention) -> Vec<Axis> {
    let is_long = |&outer: &usize| scope.extent(&forward.queries[outer..]).generous() >= FEWEST_QUERIES;
    let outer = (0..forward.queries.len()).rev().find(is_long).unwrap_or(0);
    let sharers: Vec<_> = forward.queries.drain(..outer).collect();
    forward.batch.extend(&sharers);
    sharers
}
