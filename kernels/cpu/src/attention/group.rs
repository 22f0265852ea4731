//! The products `Sᵀ = K·Qᵀ` of a group of panels of queries with a block of keys.
//!
//! Keys are the operand that a product broadcasts, so they can be read in place. The queries are transposed, once.
//! A depth that is a model's whole width goes a slice at a time, as in any other product.

use std::ops::Range;

use einfuse_plan::Attention;
use smallvec::SmallVec;

use super::BoundAttention;
use super::kernels::{Float, Scores};
use super::sight::{Sight, evenly};
use crate::Error;
use crate::access::{Space, Tile, chunks, share};
use crate::multiply::{Ahead, Before, Finish, Left, Product};
use crate::program::MAX_KEPT;
use crate::reader::Reader;
use crate::scratch::{Layout, Scratch};
use crate::step::Run;
use crate::view::View;

/// The most queries that share one pass over the keys, and the most panels.
const GROUP_QUERIES: usize = 256;
pub(super) const GROUP_PANELS: usize = 16;
/// With so few panels, copying the keys and values would cost more than it saves.
pub(super) const FEW_PANELS: usize = 4;
/// The most depth in one product, when that is cut into slices.
pub(super) const SLICE: usize = 256;

pub(super) struct Group {
    q: Reader,
    k: Reader,
    /// The most keys in a block, and the most depth in a slice.
    pub key_block: usize,
    slice: usize,
    // In scratch memory.
    queries: usize,
    keys: usize,
    scores: usize,
}

pub(super) struct Panel<T> {
    pub sight: Sight,
    /// The number of queries, rounded up to whole vectors.
    pub pitch: usize,
    q: *mut T,
}

pub(super) type Panels<T> = SmallVec<[Panel<T>; GROUP_PANELS]>;

/// Some keys' products with one of a group's panels, which stay in the first-level cache.
pub(super) struct Products<T> {
    pub place: usize,
    pub keys: Range<usize>,
    pub scores: Scores<T>,
    /// Where the keys after this block are, if this block was read in place.
    pub next_keys: View,
}

/// Whether the depth is taken in slices. A fold and its gradient agree, so their products have the same bits.
pub(super) fn is_wide(kernel: &Attention, space: Space) -> bool {
    kernel.v.is_none() && space.count(&kernel.depth) > SLICE
}

/// Into how many groups to cut some queries, where as many as `wanted` would suit the threads.
pub(super) fn groups(queries: usize, panel: usize, wanted: usize) -> usize {
    let panels = queries.div_ceil(panel);
    panels.div_ceil(GROUP_PANELS.min(GROUP_QUERIES / panel)).max(wanted.min(panels))
}

/// The queries of one of those groups.
pub(super) fn members(queries: &Range<usize>, panel: usize, groups: usize, group: usize) -> Range<usize> {
    let mine = share(queries.len().div_ceil(panel), groups, group);
    queries.start + mine.start * panel..queries.end.min(queries.start + mine.end * panel)
}

impl Group {
    /// For groups of up to `panels`, and blocks of up to `key_block` keys.
    pub fn new<T: Float>(
        common: &BoundAttention<T>,
        [panels, key_block]: [usize; 2],
        space: Space,
        layout: &mut Layout,
    ) -> Result<Self, Error> {
        let (kernel, panel, depth) =
            (&common.loaded.kernel, common.loaded.arithmetic.multiplier.panel, common.depth);
        let (slice, held) = if is_wide(kernel, space) { (SLICE, panels) } else { (depth, 1) };
        Ok(Self {
            q: common.reader(&kernel.q, [&kernel.depth, &kernel.queries], depth * panel, space, layout)?,
            k: common.reader(&kernel.k, [&kernel.keys, &kernel.depth], key_block * slice, space, layout)?,
            key_block,
            slice,
            queries: layout.reserve::<T>(panels * depth * panel),
            keys: layout.reserve::<T>(key_block * slice),
            scores: layout.reserve::<T>(held * key_block * panel),
        })
    }

    /// Transposes a group's queries, and multiplies them by `scale`.
    pub unsafe fn pack<T: Float>(
        &self,
        common: &BoundAttention<T>,
        run: &Run,
        scratch: Scratch,
        (batch, queries): (usize, Range<usize>),
        scale: T,
    ) -> Panels<T> {
        let (arithmetic, depth) = (&common.loaded.arithmetic, common.depth);
        let (base, multiplier) = (run.base(self.q.access.buffer), &arithmetic.multiplier);
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest group.
        let pack = |(place, queries): (usize, Range<usize>)| unsafe {
            let pitch = multiplier.padded(queries.len());
            let q = scratch.at::<T>(self.queries).add(place * multiplier.panel * depth);
            self.q.read_padded(base, scratch, Tile::new(batch, 0..depth, queries.clone()), q, pitch);
            if scale != T::of(1.0) {
                (arithmetic.scale)(std::slice::from_raw_parts_mut(q, depth * pitch), scale);
            }
            Panel { sight: common.masks.sight(run, batch, queries), pitch, q }
        };
        chunks(queries, multiplier.panel).enumerate().map(pack).collect()
    }

    /// Hands each panel its products with those of a block's keys that it needs, in order. `first` is fetched meanwhile.
    #[expect(clippy::too_many_arguments)]
    pub unsafe fn multiply<T: Float>(
        &self,
        common: &BoundAttention<T>,
        run: &Run,
        scratch: Scratch,
        panels: &[Panel<T>],
        block: Range<usize>,
        first: Option<Ahead>,
        mut visit: impl FnMut(Products<T>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (multiplier, depth, size) = (&common.loaded.arithmetic.multiplier, common.depth, size_of::<T>());
        let (base, batch) = (run.base(self.k.access.buffer), panels[0].sight.batch);
        let (slices, next) = (depth.div_ceil(self.slice), self.after(common, base, batch, &block));
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            for (slice, depths) in evenly(0..depth, self.slice).enumerate() {
                let tile = Tile::new(batch, block.clone(), depths.clone());
                // Far-apart rows share a few sets of the cache.
                let suits = |view: &View| panels.len() <= FEW_PANELS || view.row == tile.columns as isize;
                let copied = || self.k.read::<T>(base, scratch, tile, scratch.at(self.keys), tile.columns);
                let k = self.k.view(base, tile).filter(suits).unwrap_or_else(copied);
                for (place, panel) in panels.iter().enumerate() {
                    let ahead = match first {
                        Some(first) if place == 0 => first,
                        Some(_) => Ahead::Bytes(base, 0),
                        None => {
                            let mine = share(next.1, slices * panels.len(), slice * panels.len() + place);
                            Ahead::Bytes(next.0.wrapping_add(mine.start), mine.len())
                        }
                    };
                    let held = if slices > 1 { place * self.key_block * multiplier.panel } else { 0 };
                    let room = scratch.at::<T>(self.scores).add(held);
                    let at = |key: usize| room.add((key - block.start) * panel.pitch);
                    for keys in common.masks.needed(run, &panel.sight, &block) {
                        let sums = View::rows(at(keys.start), panel.pitch);
                        multiplier.multiply(&Product {
                            rows: keys.len(),
                            columns: panel.sight.queries.len(),
                            run: depths.len(),
                            a: Left::Strided {
                                start: k.at(keys.start - block.start, 0),
                                row: k.row,
                                step: 1,
                            },
                            b: View::rows(panel.q.add(depths.start * panel.pitch), panel.pitch),
                            before: if slice == 0 { Before::Nothing } else { Before::Sums(sums) },
                            finish: Finish::to(sums),
                            ahead,
                            soon: &[],
                        });
                        for keys in evenly(keys, MAX_KEPT / panel.pitch).filter(|_| depths.end == depth) {
                            let scores =
                                Scores { start: at(keys.start), keys: keys.len(), queries: panel.pitch };
                            visit(Products { place, keys, scores, next_keys: k.from(block.len(), 0, size) })?;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Where the block after this one starts, and its bytes if they are contiguous.
    fn after<T>(
        &self,
        common: &BoundAttention<T>,
        base: *mut u8,
        batch: usize,
        block: &Range<usize>,
    ) -> (*mut u8, usize) {
        let tile = Tile::new(batch, block.end..common.keys.min(block.end + block.len()), 0..common.depth);
        let view = self
            .k
            .access
            .view(base, tile)
            .filter(|view| (view.row, view.column) == (common.depth as isize, 1));
        view.map_or((base, 0), |view| (view.start, tile.rows * tile.columns * self.k.access.size))
    }
}

impl<T> Panel<T> {
    /// Whether any of the panels needs any of these keys. The run's survey must be done.
    pub unsafe fn any_needs(
        panels: &[Self],
        common: &BoundAttention<T>,
        run: &Run,
        keys: &Range<usize>,
    ) -> bool {
        // SAFETY: the caller's promise.
        panels.iter().any(|panel| unsafe { common.masks.needed(run, &panel.sight, keys) }.next().is_some())
    }
}
