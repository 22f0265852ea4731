//! A fold for a few queries, as in decoding: keys and values are read once, in place.
//!
//! When there are too few heads to occupy the threads, each takes a part of the keys, and the parts are merged.

use std::ops::Range;
use std::slice;

use einfuse_plan::Attention;

use super::fold::{Fold, State, mix};
use super::kernels::{Float, Scores};
use super::sight::Sight;
use super::{BoundAttention, worthwhile_tasks};
use crate::Error;
use crate::access::{Space, Tile, chunks, share};
use crate::multiply::{Ahead, Before, Finish, Left, Product};
use crate::reader::Reader;
use crate::scratch::Scratch;
use crate::step::{Binder, Bound, Run};
use crate::view::View;

const QUERY_BLOCK: usize = 8;
const KEY_BLOCK: usize = 128;

struct Rows<T> {
    fold: Fold<T>,
    q: Reader,
    k: Reader,
    v: Option<Reader>,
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
    states: usize,
    outputs: usize,
}

/// The fold of a block of queries, over some of the keys.
struct Partial<'a, T> {
    state: State<'a, T>,
    outputs: &'a mut [T],
}

/// The blocks of queries, the parts of the keys for each, and the tasks.
pub(crate) fn split(kernel: &Attention, space: Space, threads: usize) -> [usize; 3] {
    let units = space.count(&kernel.batch) * space.count(&kernel.queries).div_ceil(QUERY_BLOCK);
    let uneven = !units.is_multiple_of(threads) && units < 4 * threads;
    let splits = if uneven { threads.min(space.count(&kernel.keys) / KEY_BLOCK).max(1) } else { 1 };
    [units, splits, (units * splits).min(worthwhile_tasks(kernel, space))]
}

pub(super) fn bind<T: Float>(
    fold: Fold<T>,
    space: Space,
    binder: &mut Binder,
) -> Result<Box<dyn Bound>, Error> {
    let common @ &BoundAttention { ref loaded, depth, width, .. } = &fold.common;
    let (kernel, pitch) = (&loaded.kernel, loaded.arithmetic.multiplier.padded(width));
    let [units, splits, tasks] = split(kernel, space, binder.threads);
    let (layout, parts) =
        if splits == 1 { (&mut binder.scratch, 1) } else { (&mut binder.common, units * splits) };
    let states = layout.reserve::<usize>(parts * fold.state_len(QUERY_BLOCK));
    let outputs = layout.reserve::<T>(parts * QUERY_BLOCK * pitch);

    let layout = &mut binder.scratch;
    let v = kernel
        .v
        .as_ref()
        .map(|v| common.reader(v, [&kernel.keys, &kernel.width], KEY_BLOCK * width, space, layout));
    Ok(Box::new(Rows {
        v: v.transpose()?,
        q: common.reader(&kernel.q, [&kernel.queries, &kernel.depth], QUERY_BLOCK * depth, space, layout)?,
        k: common.reader(&kernel.k, [&kernel.keys, &kernel.depth], KEY_BLOCK * depth, space, layout)?,
        pitch,
        units,
        splits,
        tasks,
        queries: layout.reserve::<T>(QUERY_BLOCK * depth),
        keys: layout.reserve::<T>(KEY_BLOCK * depth),
        values: layout.reserve::<T>(KEY_BLOCK * pitch),
        scores: layout.reserve::<T>(QUERY_BLOCK * KEY_BLOCK),
        states,
        outputs,
        fold,
    }))
}

impl<T: Float> Rows<T> {
    unsafe fn sight_of(&self, run: &Run, unit: usize) -> Sight {
        let BoundAttention { queries, ref masks, .. } = self.fold.common;
        let (batch, block) = (unit / queries.div_ceil(QUERY_BLOCK), unit % queries.div_ceil(QUERY_BLOCK));
        // SAFETY: the caller vouches for the run.
        unsafe { masks.sight(run, batch, block * QUERY_BLOCK..queries.min((block + 1) * QUERY_BLOCK)) }
    }

    /// The room for a part's state, and its sums of values. No one else may be using the same part.
    unsafe fn room<'a>(
        &self,
        run: &Run,
        scratch: Scratch,
        part: usize,
        queries: usize,
    ) -> (*mut usize, &'a mut [T]) {
        let (memory, part) = if self.splits == 1 { (scratch, 0) } else { (run.common, part) };
        // SAFETY: binding reserved both.
        unsafe {
            let outputs = memory.at::<T>(self.outputs).add(part * QUERY_BLOCK * self.pitch);
            let state = memory.at::<usize>(self.states).add(part * self.fold.state_len(QUERY_BLOCK));
            (state, slice::from_raw_parts_mut(outputs, queries * self.pitch))
        }
    }

    unsafe fn part(&self, run: &Run, scratch: Scratch, part: usize) -> Result<(), Error> {
        let BoundAttention { ref loaded, ref masks, depth, .. } = self.fold.common;
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            let sight = self.sight_of(run, part / self.splits);
            let (state, outputs) = self.room(run, scratch, part, sight.queries.len());
            outputs.fill(T::default());
            let mut partial = Partial { state: self.fold.start(state, QUERY_BLOCK), outputs };
            let (q, tile) =
                (scratch.at::<T>(self.queries), Tile::new(sight.batch, sight.queries.clone(), 0..depth));
            self.q.read(run.base(self.q.access.buffer), scratch, tile, q, depth);
            let q = slice::from_raw_parts_mut(q, tile.rows * depth);
            (loaded.arithmetic.scale)(q, self.fold.scale);

            let (first, mine) = (sight.seen.start, share(sight.seen.len(), self.splits, part % self.splits));
            for keys in masks.needed(run, &sight, &(first + mine.start..first + mine.end)) {
                chunks(keys, KEY_BLOCK)
                    .try_for_each(|keys| self.attend(run, scratch, &sight, q, keys, &mut partial))?;
            }
            if self.splits == 1 { self.finish(run, scratch, &sight, partial) } else { Ok(()) }
        }
    }

    unsafe fn attend(
        &self,
        run: &Run,
        scratch: Scratch,
        sight: &Sight,
        q: &[T],
        keys: Range<usize>,
        partial: &mut Partial<T>,
    ) -> Result<(), Error> {
        let BoundAttention { ref loaded, depth, width, .. } = self.fold.common;
        let (arithmetic, count) = (&loaded.arithmetic, keys.len());
        // SAFETY: as for the part.
        unsafe {
            let block = |reader: &Reader, room: usize, columns: usize, padded: usize| {
                let (base, tile) =
                    (run.base(reader.access.buffer), Tile::new(sight.batch, keys.clone(), 0..columns));
                let in_place = reader.view(base, tile).filter(|_| padded == columns);
                in_place
                    .unwrap_or_else(|| reader.read_padded::<T>(base, scratch, tile, scratch.at(room), padded))
            };
            let k = block(&self.k, self.keys, depth, depth);
            let scores =
                Scores { start: scratch.at::<T>(self.scores), keys: count, queries: sight.queries.len() };
            let rows = slice::from_raw_parts_mut(scores.start, scores.queries * count).chunks_mut(count);
            q.chunks(depth).zip(rows).for_each(|(q, row)| (arithmetic.dots)(q, k, row));
            let mut factors = [T::default(); QUERY_BLOCK];
            let scales = self.fold.absorb(
                run,
                scratch,
                sight,
                keys.clone(),
                scores,
                &mut partial.state,
                &mut factors,
            )?;

            let Some(v) = &self.v else { return Ok(()) };
            let v = block(v, self.values, width, self.pitch);
            if scales {
                partial
                    .outputs
                    .chunks_mut(self.pitch)
                    .zip(factors)
                    .for_each(|(row, by)| (arithmetic.scale)(row, by));
            }
            for columns in chunks(0..width, arithmetic.multiplier.panel) {
                let outputs = View::rows(partial.outputs.as_mut_ptr().add(columns.start), self.pitch);
                arithmetic.multiplier.multiply(&Product {
                    rows: scores.queries,
                    columns: columns.len(),
                    run: count,
                    a: Left::Strided { start: scores.start, row: count as isize, step: 1 },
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
        // SAFETY: the caller vouches for the run. Every part is done, and they do not overlap.
        unsafe {
            let sight = self.sight_of(run, unit);
            let partial = |part| {
                let (state, outputs) =
                    self.room(run, scratch, unit * self.splits + part, sight.queries.len());
                Partial { state: self.fold.state(state, QUERY_BLOCK), outputs }
            };
            let mut total = partial(0);
            for later in (1..self.splits).map(partial) {
                for query in 0..sight.queries.len() {
                    let factors = self.fold.merge(&mut total.state, &later.state, query);
                    for i in query * self.pitch..(query + 1) * self.pitch {
                        total.outputs[i] = mix([total.outputs[i], later.outputs[i]], factors);
                    }
                }
            }
            self.finish(run, scratch, &sight, total)
        }
    }

    unsafe fn finish(
        &self,
        run: &Run,
        scratch: Scratch,
        sight: &Sight,
        partial: Partial<T>,
    ) -> Result<(), Error> {
        let tile = Tile::new(sight.batch, sight.queries.clone(), 0..self.fold.common.width);
        let values = Scores { start: partial.outputs.as_mut_ptr(), keys: self.pitch, queries: tile.rows };
        // SAFETY: there is a row of outputs for each query.
        unsafe {
            self.fold.finish(run, sight, &partial.state, values);
            if self.v.is_none() {
                return Ok(());
            }
            self.fold.epilogue.run_on::<T>(run, scratch, tile, View::rows(values.start, self.pitch))
        }
    }
}

impl<T: Float> Bound for Rows<T> {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        // SAFETY: the caller vouches for the run.
        unsafe { self.fold.common.masks.survey(run)? };
        run.each(self.tasks, &|task, scratch| {
            // SAFETY: as above.
            share(self.units * self.splits, self.tasks, task)
                .try_for_each(|part| unsafe { self.part(run, scratch, part) })
        })?;
        // SAFETY: as above, and the parts are done.
        run.each(if self.splits == 1 { 0 } else { self.units }, &|unit, scratch| unsafe {
            self.merge(run, scratch, unit)
        })
    }
}
