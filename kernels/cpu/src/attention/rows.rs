//! Attention for a few queries, as in decoding: keys and values are read once, in place.
//!
//! When there are too few heads to occupy the threads, each takes a part of the keys, and the parts are merged.

use std::ops::Range;
use std::slice;

use einfuse_plan::Attention;

use super::softmax::{Float, raise, within};
use super::{BoundAttention, worthwhile_tasks};
use crate::Error;
use crate::access::{Space, Tile, chunks, share};
use crate::multiply::{Ahead, Before, Finish, Left, Product};
use crate::program::Routine;
use crate::program::fold::Direction;
use crate::reader::Reader;
use crate::scratch::Scratch;
use crate::step::{Binder, Bound, Run};
use crate::view::View;

const QUERY_BLOCK: usize = 8;
const KEY_BLOCK: usize = 128;

struct Rows<T> {
    common: BoundAttention<T>,
    q: Reader,
    k: Reader,
    v: Reader,
    score: Option<Routine>,
    dropout: Option<Routine>,
    /// The width, rounded up to whole vectors.
    pitch: usize,
    /// Blocks of queries, in all batches.
    units: usize,
    /// Parts of the keys, for each unit.
    splits: usize,
    tasks: usize,
    // In scratch memory, but for the partial results of split keys, which all threads see.
    queries: usize,
    keys: usize,
    values: usize,
    scores: usize,
    partials: usize,
}

/// The online softmax of a block of queries, over some of the keys.
struct Partial<'a, T> {
    maxima: &'a mut [T],
    sums: &'a mut [T],
    outputs: &'a mut [T],
}

fn partial_len(pitch: usize) -> usize {
    QUERY_BLOCK * (pitch + 2)
}

/// The blocks of queries, the parts of the keys for each, and the tasks.
pub(crate) fn split(kernel: &Attention, space: Space, threads: usize) -> [usize; 3] {
    let units = space.count(&kernel.batch) * space.count(&kernel.queries).div_ceil(QUERY_BLOCK);
    let uneven = !units.is_multiple_of(threads) && units < 4 * threads;
    let splits = if uneven { threads.min(space.count(&kernel.keys) / KEY_BLOCK).max(1) } else { 1 };
    [units, splits, (units * splits).min(worthwhile_tasks(kernel, space))]
}

pub(super) fn bind<T: Float>(
    common: BoundAttention<T>,
    space: Space,
    binder: &mut Binder,
) -> Result<Box<dyn Bound>, Error> {
    let BoundAttention { ref loaded, depth, width, .. } = common;
    let (kernel, layout, pitch) = (&loaded.kernel, &mut binder.scratch, loaded.multiplier.padded(width));
    let mut reader = |operand, rows, columns, capacity| {
        Reader::new(
            space.with(&kernel.batch, rows, columns),
            operand,
            kernel.math.accumulator(),
            loaded.isa,
            capacity,
            layout,
        )
    };
    let q = reader(&kernel.q, &kernel.queries, &kernel.depth, QUERY_BLOCK * depth)?;
    let k = reader(&kernel.k, &kernel.keys, &kernel.depth, KEY_BLOCK * depth)?;
    let v = reader(kernel.v.as_ref().unwrap(), &kernel.keys, &kernel.width, KEY_BLOCK * width)?;
    let score_space = space.with(&kernel.batch, &kernel.queries, &kernel.keys);
    let [score, dropout] = [&loaded.score, &loaded.dropout]
        .map(|code| code.as_ref().map(|code| code.bind(score_space, Direction::Along, layout)).transpose());

    let [units, splits, tasks] = split(kernel, space, binder.threads);
    let partials = match splits {
        1 => layout.reserve::<T>(partial_len(pitch)),
        _ => binder.common.reserve::<T>(units * splits * partial_len(pitch)),
    };
    Ok(Box::new(Rows {
        q,
        k,
        v,
        score: score?,
        dropout: dropout?,
        pitch,
        units,
        splits,
        tasks,
        queries: layout.reserve::<T>(QUERY_BLOCK * depth),
        keys: layout.reserve::<T>(KEY_BLOCK * depth),
        values: layout.reserve::<T>(KEY_BLOCK * pitch),
        scores: layout.reserve::<T>(QUERY_BLOCK * KEY_BLOCK),
        partials,
        common,
    }))
}

impl<T: Float> Rows<T> {
    /// A unit's batch and queries, with the width for columns.
    fn tile_of(&self, unit: usize) -> Tile {
        let BoundAttention { queries, width, .. } = self.common;
        let (batch, block) = (unit / queries.div_ceil(QUERY_BLOCK), unit % queries.div_ceil(QUERY_BLOCK));
        Tile::new(batch, block * QUERY_BLOCK..queries.min((block + 1) * QUERY_BLOCK), 0..width)
    }

    /// No one else may be using the same part.
    unsafe fn partial<'a>(&self, run: &Run, scratch: Scratch, part: usize) -> Partial<'a, T> {
        let len = partial_len(self.pitch);
        let start = if self.splits == 1 {
            scratch.at::<T>(self.partials)
        } else {
            run.common.at::<T>(self.partials).wrapping_add(part * len)
        };
        // SAFETY: binding reserved it.
        let (outputs, statistics) =
            unsafe { slice::from_raw_parts_mut(start, len) }.split_at_mut(QUERY_BLOCK * self.pitch);
        let (maxima, sums) = statistics.split_at_mut(QUERY_BLOCK);
        Partial { maxima, sums, outputs }
    }

    unsafe fn part(&self, run: &Run, scratch: Scratch, part: usize) -> Result<(), Error> {
        let BoundAttention { ref loaded, depth, .. } = self.common;
        let tile = self.tile_of(part / self.splits);
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            let mut partial = self.partial(run, scratch, part);
            partial.maxima.fill(T::of(f64::NEG_INFINITY));
            partial.sums.fill(T::default());
            partial.outputs[..tile.rows * self.pitch].fill(T::default());
            let q = scratch.at::<T>(self.queries);
            self.q.read(run.base(self.q.access.buffer), scratch, Tile { columns: depth, ..tile }, q, depth);
            let q = slice::from_raw_parts_mut(q, tile.rows * depth);
            (loaded.kernels.scale)(q, loaded.scale);

            let seen = self.common.keys_seen(run, tile.outer, tile.row..tile.row + tile.rows);
            let mine = share(seen.len(), self.splits, part % self.splits);
            for keys in chunks(seen.start + mine.start..seen.start + mine.end, KEY_BLOCK) {
                self.attend(run, scratch, tile, q, keys, &mut partial)?;
            }
            if self.splits == 1 { self.finish(run, scratch, tile, partial) } else { Ok(()) }
        }
    }

    unsafe fn attend(
        &self,
        run: &Run,
        scratch: Scratch,
        tile: Tile,
        q: &[T],
        keys: Range<usize>,
        partial: &mut Partial<T>,
    ) -> Result<(), Error> {
        let BoundAttention { ref loaded, depth, width, .. } = self.common;
        let count = keys.len();
        // SAFETY: as for the part.
        unsafe {
            let block = |reader: &Reader, room: usize, columns: usize, padded: usize| {
                let (base, tile) =
                    (run.base(reader.access.buffer), Tile::new(tile.outer, keys.clone(), 0..columns));
                let in_place = reader.view(base, tile).filter(|_| padded == columns);
                in_place
                    .unwrap_or_else(|| reader.read_padded::<T>(base, scratch, tile, scratch.at(room), padded))
            };
            let (k, v) =
                (block(&self.k, self.keys, depth, depth), block(&self.v, self.values, width, self.pitch));
            let scores = scratch.at::<T>(self.scores);
            let row_of = |query: usize| slice::from_raw_parts_mut(scores.add(query * count), count);
            q.chunks(depth).enumerate().for_each(|(query, q)| (loaded.kernels.dots)(q, k, row_of(query)));
            let modify = |routine: &Routine| {
                let tile = Tile { column: keys.start, columns: count, ..tile };
                routine.run_on::<T>(run, scratch, tile, View::rows(scores, count))
            };
            self.score.iter().try_for_each(modify)?;
            for (query, output) in partial.outputs.chunks_mut(self.pitch).enumerate().take(tile.rows) {
                let (row, band) =
                    (row_of(query), within(&self.common.band_of(tile.outer, tile.row + query), &keys));
                row[..band.start].fill(T::of(f64::NEG_INFINITY));
                row[band.end..].fill(T::of(f64::NEG_INFINITY));
                (loaded.kernels.scale)(
                    output,
                    (loaded.kernels.softmax)(row, &mut partial.maxima[query], &mut partial.sums[query]),
                );
            }
            self.dropout.iter().try_for_each(modify)?;
            for columns in chunks(0..width, loaded.multiplier.panel) {
                let outputs = View::rows(partial.outputs.as_mut_ptr().add(columns.start), self.pitch);
                loaded.multiplier.multiply(&Product {
                    rows: tile.rows,
                    columns: columns.len(),
                    run: count,
                    a: Left::Strided { start: scores, row: count as isize, step: 1 },
                    b: v.from(0, columns.start, size_of::<T>()),
                    before: Before::Sums(outputs),
                    finish: Finish::to(outputs),
                    ahead: Ahead::Bytes(v.start, 0),
                    soon: &[],
                });
            }
        }
        Ok(())
    }

    /// Folds the other parts of a unit into its first.
    unsafe fn merge(&self, run: &Run, scratch: Scratch, unit: usize) -> Result<(), Error> {
        let tile = self.tile_of(unit);
        // SAFETY: every part is done, and they do not overlap.
        let total = unsafe { self.partial(run, scratch, unit * self.splits) };
        for part in unit * self.splits + 1..(unit + 1) * self.splits {
            // SAFETY: as above.
            let other = unsafe { self.partial(run, scratch, part) };
            for query in 0..tile.rows {
                let (_, mine) = raise(&mut total.maxima[query], other.maxima[query]);
                let (_, theirs) = raise(&mut other.maxima[query], total.maxima[query]);
                let mix = |a: &mut T, b: T| *a = a.times_plus(mine, b.times_plus(theirs, T::default()));
                mix(&mut total.sums[query], other.sums[query]);
                (query * self.pitch..(query + 1) * self.pitch)
                    .for_each(|i| mix(&mut total.outputs[i], other.outputs[i]));
            }
        }
        // SAFETY: the caller vouches for the run.
        unsafe { self.finish(run, scratch, tile, total) }
    }

    unsafe fn finish(
        &self,
        run: &Run,
        scratch: Scratch,
        tile: Tile,
        partial: Partial<T>,
    ) -> Result<(), Error> {
        let (common, Partial { maxima, sums, outputs }) = (&self.common, partial);
        for (query, output) in outputs.chunks_mut(self.pitch).enumerate().take(tile.rows) {
            if maxima[query].into().is_finite() {
                (common.loaded.kernels.scale)(output, T::of(sums[query].into().recip()));
            } else {
                output.fill(common.no_softmax(maxima[query]));
            }
        }
        // SAFETY: there is a row of outputs for each query.
        unsafe {
            common.store_statistics(run, tile, maxima, sums);
            common.epilogue.run_on::<T>(run, scratch, tile, View::rows(outputs.as_mut_ptr(), self.pitch))
        }
    }
}

impl<T: Float> Bound for Rows<T> {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        run.each(self.tasks, &|task, scratch| {
            // SAFETY: the caller vouches for the run.
            share(self.units * self.splits, self.tasks, task)
                .try_for_each(|part| unsafe { self.part(run, scratch, part) })
        })?;
        // SAFETY: as above, and the parts are done.
        run.each(if self.splits == 1 { 0 } else { self.units }, &|unit, scratch| unsafe {
            self.merge(run, scratch, unit)
        })
    }
}
