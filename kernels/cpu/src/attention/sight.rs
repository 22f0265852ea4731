//! Which keys the queries see: by a band, by ranges that an earlier step found, and by a survey of any other mask.

use std::ops::Range;
use std::sync::Arc;

use einfuse_plan::{Affine, Attention, Axis, Buffer, Dim, Program};

use super::LoadedAttention;
use crate::Error;
use crate::access::{Access, Map, Space, Tile, chunks, share};
use crate::multiply::MAX_PANEL;
use crate::program::fold::Direction;
use crate::program::{Code, Ending, Routine, lower_keeping};
use crate::scratch::Scratch;
use crate::simd::Isa;
use crate::step::{Binder, Run, task_count};
use crate::view::View;

/// The side of the squares of scores that a survey finds hidden or not. No panel of queries straddles two.
const CELL: usize = MAX_PANEL;

pub(super) struct Masks {
    queries: usize,
    keys: usize,
    may_skip: bool,
    // These are seen from the batch and the queries.
    band: [Option<Map>; 2],
    key_range: Option<[Access; 2]>,
    survey: Option<Survey>,
}

/// A map of the cells where `visible` is true anywhere. Batches that have the same masks, as heads do, share one.
struct Survey {
    routine: Routine,
    maps: usize,
    /// Each batch's map, and the first batch that has each map.
    map_of: Map,
    batch_of: Map,
    tasks: usize,
    /// Where the maps are in common memory.
    cells: usize,
}

/// What some queries see.
#[derive(Clone)]
pub(super) struct Sight {
    pub batch: usize,
    pub queries: Range<usize>,
    /// The keys that any of them needs.
    pub seen: Range<usize>,
    /// The keys that are in the band of all.
    unmasked: Range<usize>,
    /// A bit for each query that is to see nothing.
    blind: u64,
}

/// For each query, the keys `start..end` of a tile that it sees.
pub(super) struct Bands {
    pub starts: [f32; MAX_PANEL],
    pub ends: [f32; MAX_PANEL],
}

pub(super) fn lower(visible: &Program, buffers: &[Buffer], isa: Isa) -> Arc<Code> {
    lower_keeping(visible, &[visible.insts.len() - 1], buffers, isa, Ending::Stores)
}

/// The part of `keys` that lies in `block`.
pub(super) fn within(keys: &Range<usize>, block: &Range<usize>) -> Range<usize> {
    let place = |key: usize| key.clamp(block.start, block.end);
    place(keys.start)..place(keys.end)
}

/// The least range that holds all of these.
pub(super) fn hull(ranges: impl Iterator<Item = Range<usize>>) -> Range<usize> {
    let both = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
    ranges.filter(|keys| !keys.is_empty()).reduce(both).unwrap_or(0..0)
}

/// Cuts a range into the fewest parts of at most `most`, which are nearly equal.
pub(super) fn evenly(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let length = range.len().div_ceil(range.len().div_ceil(most).max(1));
    chunks(range, length)
}

impl Sight {
    /// Hides every key from the query in this lane.
    pub fn blind(&mut self, lane: usize) {
        (self.blind, self.unmasked) = (self.blind | 1 << lane, 0..0);
    }

    pub fn is_blind(&self, lane: usize) -> bool {
        self.blind >> lane & 1 == 1
    }
}

impl Masks {
    pub fn new<T>(loaded: &LoadedAttention<T>, space: Space, binder: &mut Binder) -> Result<Self, Error> {
        let (kernel, may_skip) = (&loaded.kernel, loaded.may_skip);
        let visible = loaded.visible.as_ref().filter(|_| may_skip);
        let space = space.with(&kernel.batch, &kernel.queries, &[]);
        let band = kernel.band.as_ref().map_or([&None, &None], |band| [&band.first, &band.last]);
        let key_range = kernel
            .key_range
            .as_ref()
            .filter(|_| may_skip)
            .map(|range| Ok([space.operand(&range.first)?, space.operand(&range.last)?]));
        Ok(Self {
            queries: space.count(&kernel.queries),
            keys: space.count(&kernel.keys),
            may_skip,
            band: band.map(|end| end.as_ref().map(|end| space.map(end))),
            key_range: key_range.transpose()?,
            survey: visible.map(|code| Survey::new(kernel, code, space, binder)).transpose()?,
        })
    }

    /// Whether every query sees every key.
    pub fn is_empty(&self) -> bool {
        self.key_range.is_none() && self.band.iter().all(Option::is_none) && self.survey.is_none()
    }

    /// The keys that a query's band holds.
    pub fn band_of(&self, batch: usize, query: usize) -> Range<usize> {
        let [first, last] =
            self.band.each_ref().map(|end| end.as_ref().map(|end| end.patch(batch, query, 0).value));
        let clamp = |key: isize| key.clamp(0, self.keys as isize) as usize;
        let start = first.map_or(0, clamp);
        start..last.map_or(self.keys, |last| clamp(last.saturating_add(1))).max(start)
    }

    /// A query's key range, if the step has them.
    pub unsafe fn range_of(&self, run: &Run, batch: usize, query: usize) -> Option<Range<usize>> {
        // SAFETY: binding checked the accesses.
        let [first, last] =
            self.key_range.as_ref()?.each_ref().map(|end| unsafe {
                end.address::<i32>(run.base(end.buffer), batch, query, 0).read_unaligned()
            });
        Some(first.max(0) as usize..last.max(0) as usize + 1)
    }

    /// The keys that any of the queries needs.
    pub unsafe fn seen(&self, run: &Run, batch: usize, queries: impl Iterator<Item = usize>) -> Range<usize> {
        if !self.may_skip {
            return 0..self.keys;
        }
        let seen = |query| {
            let band = self.band_of(batch, query);
            // SAFETY: the caller vouches for the run.
            unsafe { self.range_of(run, batch, query) }.map_or(band.clone(), |range| within(&range, &band))
        };
        let ranges = self.key_range.iter().flatten().map(|end| end.varies.0);
        let varies = self.band.iter().flatten().map(|end| end.varies().0).chain(ranges).any(|varies| varies);
        hull(queries.take(if varies { usize::MAX } else { 1 }).map(seen))
    }

    /// What up to a panel of queries see.
    pub unsafe fn sight(&self, run: &Run, batch: usize, queries: Range<usize>) -> Sight {
        let has_band = self.band.iter().any(Option::is_some);
        let bands = queries.clone().filter(|_| has_band).map(|query| self.band_of(batch, query));
        let unmasked = bands.fold(0..usize::MAX, |a, b| a.start.max(b.start)..a.end.min(b.end));
        // SAFETY: the caller vouches for the run.
        let seen = unsafe { self.seen(run, batch, queries.clone()) };
        Sight { batch, queries, seen, unmasked, blind: 0 }
    }

    /// `None` if every query sees all of these keys.
    #[inline]
    pub fn bands(&self, sight: &Sight, keys: &Range<usize>) -> Option<Bands> {
        (keys.start < sight.unmasked.start || sight.unmasked.end < keys.end).then(|| {
            let mut bands = Bands { starts: [0.0; MAX_PANEL], ends: [0.0; MAX_PANEL] };
            for (lane, query) in sight.queries.clone().enumerate().filter(|&(lane, _)| !sight.is_blind(lane))
            {
                let band = within(&self.band_of(sight.batch, query), keys);
                bands.starts[lane] = (band.start - keys.start) as f32;
                bands.ends[lane] = (band.end - keys.start) as f32;
            }
            bands
        })
    }

    /// The runs of `keys` that cannot be skipped. The run's survey must be done.
    pub unsafe fn needed(
        &self,
        run: &Run,
        sight: &Sight,
        keys: &Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let Range { mut start, end } = within(&sight.seen, keys);
        let cells = self.survey.as_ref().map(|survey| {
            let map = survey.map_of.patch(sight.batch, 0, 0).value as usize;
            self.cells(run, survey, map * self.queries.div_ceil(CELL) + sight.queries.start / CELL)
        });
        std::iter::from_fn(move || {
            let [first, last] = [false, true].map(|wanted| {
                // SAFETY: the survey filled the row of cells.
                while start < end && cells.is_none_or(|cells| unsafe { *cells.add(start / CELL) }) == wanted {
                    start = end.min((start / CELL + 1) * CELL);
                }
                start
            });
            (first < last).then_some(first..last)
        })
    }

    /// One row of cells, counted through all the maps.
    fn cells(&self, run: &Run, survey: &Survey, row: usize) -> *mut bool {
        run.common.at::<bool>(survey.cells).wrapping_add(row * self.keys.div_ceil(CELL))
    }

    /// Fills the maps, before the step's own tasks.
    pub unsafe fn survey(&self, run: &Run) -> Result<(), Error> {
        let Some(survey) = &self.survey else { return Ok(()) };
        let down = self.queries.div_ceil(CELL);
        run.each(survey.tasks, &|task, scratch| {
            for row in share(survey.maps * down, survey.tasks, task) {
                let batch = survey.batch_of.patch(row / down, 0, 0).value as usize;
                let queries = row % down * CELL..self.queries.min((row % down + 1) * CELL);
                // SAFETY: the caller vouches for the run, the tiles lie within its axes, and the row is this task's.
                unsafe {
                    let (seen, cells) =
                        (self.seen(run, batch, queries.clone()), self.cells(run, survey, row));
                    for (cell, keys) in chunks(0..self.keys, CELL).enumerate() {
                        let tile = Tile::new(batch, within(&seen, &keys), queries.clone());
                        // The first key is enough to show that most cells are visible.
                        let is_visible = tile.rows > 0
                            && (survey.finds(run, scratch, Tile { rows: 1, ..tile })?
                                || survey.finds(run, scratch, tile)?);
                        cells.add(cell).write(is_visible);
                    }
                }
            }
            Ok(())
        })
    }
}

impl Survey {
    fn new(kernel: &Attention, code: &Arc<Code>, space: Space, binder: &mut Binder) -> Result<Self, Error> {
        let band = kernel.band.iter().flat_map(|band| band.first.iter().chain(&band.last));
        let ranges = kernel.key_range.iter().flat_map(|range| [&range.first.index, &range.last.index]);
        let mut visible = kernel.visible.clone().unwrap_or_default();
        let mut affines: Vec<&Affine> = visible.affines_mut().into_iter().map(|affine| &*affine).collect();
        band.chain(ranges).for_each(|affine| affines.push(affine));
        let varies = |axis: &Axis| affines.iter().any(|affine| affine.varies_along(*axis));
        let varying: Vec<Axis> = kernel.batch.iter().copied().filter(varies).collect();

        let extents: Vec<_> = space.extents.iter().map(|&extent| Dim::new(extent as i64)).collect();
        let position = |role: &[Axis]| Affine::row_major(role.iter().map(|&axis| (axis, &extents[axis])));
        let [maps, queries, keys] = [&varying, &kernel.queries, &kernel.keys].map(|role| space.count(role));
        let (rows, scores) =
            (maps * queries.div_ceil(CELL), space.with(&kernel.batch, &kernel.keys, &kernel.queries));
        Ok(Self {
            routine: code.bind(scores, Direction::Along, &mut binder.scratch)?,
            maps,
            map_of: space.with(&kernel.batch, &[], &[]).map(&position(&varying)),
            batch_of: space.with(&varying, &[], &[]).map(&position(&kernel.batch)),
            tasks: task_count(rows, maps * queries * keys, binder.threads),
            cells: binder.common.reserve::<bool>(rows * keys.div_ceil(CELL)),
        })
    }

    /// Whether any score of a tile is visible.
    unsafe fn finds(&self, run: &Run, scratch: Scratch, tile: Tile) -> Result<bool, Error> {
        // SAFETY: the caller vouches for the tile, and the code reads no product.
        unsafe {
            self.routine.run_on::<u8>(
                run,
                scratch,
                tile,
                View::rows(std::ptr::null::<u8>(), tile.columns),
            )?;
            let truths =
                std::slice::from_raw_parts(self.routine.kept::<u8>(scratch, 0), tile.rows * tile.columns);
            Ok(truths.iter().fold(0, |any, truth| any | truth) != 0)
        }
    }
}
