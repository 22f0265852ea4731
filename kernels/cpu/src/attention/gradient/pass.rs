//! One pass over the queries and keys: how it is divided among threads, and where the sums are kept.
//!
//! A task packs a group of panels of queries, and takes the keys past them a block at a time. The queries'
//! gradients are then complete, and the keys' and values' have grown. When there are too few heads to occupy the
//! threads, a head's panels are dealt out to several parts, whose sums are added in a fixed order at the end.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use einfuse_plan::{AttentionGrad, Grads};

use super::GradientHalf;
use super::kernels::Statistics;
use crate::Error;
use crate::access::{Access, Space, Tile, chunks, share};
use crate::attention::softmax::{Float, within};
use crate::attention::{BoundAttention, hull, worthwhile_tasks};
use crate::multiply::MAX_PANEL;
use crate::program::fold::Direction;
use crate::program::{Code, Routine};
use crate::reader::Reader;
use crate::scratch::Scratch;
use crate::step::{Binder, Bound, Run};
use crate::view::View;

const KEY_BLOCK: usize = 66;
/// Queries are the depth of two of the products, so their panels are wide whatever the instruction set.
const PANEL: usize = MAX_PANEL;
/// The most panels of queries that share one pass over the keys.
const GROUP: usize = 4;
/// The bytes of the parts' sums, past which no more than [`FEW_PARTS`] are made.
const SUMS_BUDGET: usize = 96 << 20;
const FEW_PARTS: usize = 8;

pub(super) struct GradientPass<T> {
    pub common: BoundAttention<T>,
    pub half: Arc<GradientHalf<T>>,
    q: Reader,
    k: Reader,
    v: Reader,
    output_grad: Reader,
    /// The maxima, log-sums and dots.
    statistics: [Access; 3],
    // These see a row for each key and a column for each query.
    pub score: Option<Routine>,
    pub slope: Option<Routine>,
    pub dropout: Option<Routine>,
    pub operands: Vec<[Routine; 2]>,
    /// This sees a row for each batch and query.
    pub store_q: Option<Routine>,
    pub store_k: Option<Routine>,
    pub store_v: Option<Routine>,
    /// The depth and the width, rounded up to whole vectors.
    pub pitches: [usize; 2],
    /// How many parts each batch is split into.
    parts: usize,
    tasks: usize,
    // In scratch memory, but for the sums of several parts, which all threads see.
    panels: usize,
    keys: usize,
    values: usize,
    pub tiles: [usize; 4],
    sums: usize,
}

/// One panel of queries, packed both ways round.
pub(super) struct Panel<T> {
    pub queries: Range<usize>,
    /// Their number, rounded up to whole vectors.
    pub pitch: usize,
    /// The keys that some query needs, and those that all see.
    pub seen: Range<usize>,
    pub unmasked: Range<usize>,
    pub statistics: Statistics<T>,
    // These have a row for each query.
    pub q: View,
    pub output_grad: View,
    // These have a column for each. The queries have taken the scores' scale.
    pub q_columns: View,
    pub output_grad_columns: View,
    pub q_grad_columns: View,
}

/// Some keys, their values, and the sums of their gradients, each with a row for a key.
#[derive(Clone, Copy)]
pub(super) struct KeyBlock {
    pub k: View,
    pub v: View,
    pub k_grad: View,
    pub v_grad: View,
}

type HalfInSpace<'a, T> = (&'a Arc<GradientHalf<T>>, Space<'a>);

/// A pass that gives what `half` is asked for, and the gradient of the queries as `queries` is asked for it.
pub(super) fn bind<T: Float>(
    (half, space): HalfInSpace<T>,
    queries: HalfInSpace<T>,
    binder: &mut Binder,
) -> Result<Box<dyn Bound>, Error> {
    let (kernel, forward, layout) = (&half.kernel, &half.kernel.forward, &mut binder.scratch);
    let common = BoundAttention::new(&half.forward, space, layout)?;
    let BoundAttention { ref loaded, batches, depth, width, .. } = common;
    let (panel, pitches) = (PANEL, [depth, width].map(|count| loaded.multiplier.padded(count)));
    let seen_from = |rows, columns| space.with(&forward.batch, rows, columns);

    let mut reader = |operand, space, capacity| {
        Reader::new(space, operand, forward.math.accumulator(), loaded.isa, capacity, layout)
    };
    let q = reader(&forward.q, seen_from(&forward.queries, &forward.depth), panel * depth)?;
    let output_grad = reader(
        kernel.output_grad.as_ref().unwrap(),
        seen_from(&forward.queries, &forward.width),
        panel * width,
    )?;
    let k = reader(&forward.k, seen_from(&forward.keys, &forward.depth), KEY_BLOCK * depth)?;
    let v = reader(forward.v.as_ref().unwrap(), seen_from(&forward.keys, &forward.width), KEY_BLOCK * width)?;
    let statistic = |operand| seen_from(&forward.queries, &[]).operand(operand);
    let statistics = [
        statistic(kernel.row_max.as_ref().unwrap())?,
        statistic(kernel.row_log_sum.as_ref().unwrap())?,
        statistic(kernel.row_dot.as_ref().unwrap())?,
    ];

    let scores = seen_from(&forward.keys, &forward.queries);
    let mut operands = Vec::new();
    for [slope, store] in &half.operands {
        operands.push([
            slope.bind(scores, Direction::Along, layout)?,
            store.bind(scores, Direction::Along, layout)?,
        ]);
    }
    let mut routine = |code: &Option<Arc<Code>>, space: Space| {
        code.as_ref().map(|code| code.bind(space, Direction::Along, layout)).transpose()
    };
    let (score, slope, dropout) =
        (routine(&loaded.score, scores)?, routine(&half.slope, scores)?, routine(&half.dropout, scores)?);
    let theirs = &queries.0.kernel.forward;
    let rows = [&theirs.batch[..], &theirs.queries].concat();
    let store_q = routine(&queries.0.q, queries.1.with(&[], &rows, &theirs.depth))?;
    let store_k = routine(&half.k, seen_from(&forward.keys, &forward.depth))?;
    let store_v = routine(&half.v, seen_from(&forward.keys, &forward.width))?;

    let [sums, parts, tasks] = split(kernel, space, loaded.multiplier.lanes, binder.threads);
    Ok(Box::new(GradientPass {
        half: Arc::clone(half),
        q,
        k,
        v,
        output_grad,
        statistics,
        score,
        slope,
        dropout,
        operands,
        store_q,
        store_k,
        store_v,
        pitches,
        parts,
        tasks,
        panels: layout.reserve::<T>(GROUP * panel * panel_rows(pitches)),
        keys: layout.reserve::<T>(KEY_BLOCK * depth),
        values: layout.reserve::<T>(KEY_BLOCK * width),
        tiles: [(); 4].map(|()| layout.reserve::<T>(KEY_BLOCK * panel)),
        sums: match parts {
            1 => layout.reserve::<T>(sums),
            _ => binder.common.reserve::<T>(batches * parts * sums),
        },
        common,
    }))
}

/// The elements that a [`Panel`] keeps for each query.
fn panel_rows([depth, width]: [usize; 2]) -> usize {
    3 * depth + 2 * width
}

/// The elements in a part's sums, the parts of each batch, and the tasks.
pub(crate) fn split(kernel: &AttentionGrad, space: Space, lanes: usize, threads: usize) -> [usize; 3] {
    let forward = &kernel.forward;
    let [depth, width] =
        [&forward.depth, &forward.width].map(|role| space.count(role).next_multiple_of(lanes));
    let has_sums = matches!(kernel.grads, Grads::Keys { .. });
    let sums = if has_sums { space.count(&forward.keys) * (depth + width) } else { 0 };
    let (batches, worthwhile) = (space.count(&forward.batch), worthwhile_tasks(forward, space));
    let most = space.count(&forward.queries).div_ceil(PANEL).min(worthwhile);
    let parts = parts(batches, threads, sums * forward.math.accumulator().size()).min(most);
    [sums, parts, (batches * parts).min(worthwhile)]
}

/// The fewest parts of each batch that give every thread the same work, or a lot of it.
fn parts(batches: usize, threads: usize, bytes_each: usize) -> usize {
    let affordable = (SUMS_BUDGET / (batches * bytes_each).max(1)).max(FEW_PARTS);
    let even = |units: usize| units.is_multiple_of(threads) || units >= 4 * threads;
    (1..affordable).find(|parts| even(batches * parts)).unwrap_or(affordable)
}

impl<T: Float> GradientPass<T> {
    fn sums_len(&self) -> usize {
        let has_sums = self.store_k.is_some() || self.store_v.is_some();
        if has_sums { self.common.keys * (self.pitches[0] + self.pitches[1]) } else { 0 }
    }

    /// The sums of a part's gradients of the keys and of the values.
    fn sums(&self, run: &Run, scratch: Scratch, unit: usize) -> [View; 2] {
        let start = match self.parts {
            1 => scratch.at::<T>(self.sums),
            _ => run.common.at::<T>(self.sums).wrapping_add(unit * self.sums_len()),
        };
        let [depth, width] = self.pitches;
        [View::rows(start, depth), View::rows(start.wrapping_add(self.common.keys * depth), width)]
    }

    unsafe fn part(&self, run: &Run, scratch: Scratch, unit: usize) -> Result<(), Error> {
        let (common, panel) = (&self.common, PANEL);
        let (batch, sums) = (unit / self.parts, self.sums(run, scratch, unit));
        // Taking turns evens out the work under a causal mask.
        let mut mine =
            chunks(0..common.queries, panel).skip(unit % self.parts).step_by(self.parts).peekable();
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            sums[0].start.cast::<T>().write_bytes(0, self.sums_len());
            while mine.peek().is_some() {
                let panels: [_; GROUP] =
                    std::array::from_fn(|place| Some(self.pack(run, scratch, batch, mine.next()?, place)));
                self.group(run, scratch, batch, &panels, sums)?;
            }
            if self.parts == 1 { self.store_sums(run, scratch, batch, 0..common.keys) } else { Ok(()) }
        }
    }

    unsafe fn pack(
        &self,
        run: &Run,
        scratch: Scratch,
        batch: usize,
        queries: Range<usize>,
        place: usize,
    ) -> Panel<T> {
        let BoundAttention { ref loaded, depth, width, .. } = self.common;
        let (panel, pitch) = (PANEL, loaded.multiplier.padded(queries.len()));
        let mut free = scratch.at::<T>(self.panels).wrapping_add(place * panel * panel_rows(self.pitches));
        let mut room = |rows: usize| {
            let next = free.wrapping_add(rows * panel);
            std::mem::replace(&mut free, next)
        };
        // SAFETY: as for the part.
        unsafe {
            let mut both_ways = |reader: &Reader, columns: usize, padded: usize| {
                let tile = Tile::new(batch, queries.clone(), 0..columns);
                let rows =
                    reader.read_padded(run.base(reader.access.buffer), scratch, tile, room(padded), padded);
                let transposed = View::rows(room(padded), pitch);
                if pitch > queries.len() {
                    transposed.start.cast::<T>().write_bytes(0, columns * pitch);
                }
                (self.half.copy)(transposed, rows.transposed(), columns, queries.len());
                (rows, transposed)
            };
            let (q, q_columns) = both_ways(&self.q, depth, self.pitches[0]);
            let (output_grad, output_grad_columns) = both_ways(&self.output_grad, width, self.pitches[1]);
            (loaded.kernels.scale)(
                slice::from_raw_parts_mut(q_columns.start.cast(), depth * pitch),
                loaded.scale,
            );
            let q_grad = room(self.pitches[0]);
            q_grad.write_bytes(0, depth * pitch);

            let mut panel = Panel {
                seen: self.common.keys_seen(run, batch, queries.clone()),
                unmasked: 0..usize::MAX,
                statistics: self.statistics(run, batch, queries.clone()),
                queries,
                pitch,
                q,
                output_grad,
                q_columns,
                output_grad_columns,
                q_grad_columns: View::rows(q_grad, pitch),
            };
            for lane in 0..panel.queries.len() {
                let band = self.band_of(batch, &panel, lane);
                panel.unmasked = panel.unmasked.start.max(band.start)..panel.unmasked.end.min(band.end);
            }
            panel
        }
    }

    unsafe fn statistics(&self, run: &Run, batch: usize, queries: Range<usize>) -> Statistics<T> {
        let [mut maxima, log_sums, dots] = self.statistics.each_ref().map(|access| {
            let mut values = [T::default(); MAX_PANEL];
            for (value, query) in values.iter_mut().zip(queries.clone()) {
                // SAFETY: binding checked the access.
                *value =
                    unsafe { access.address::<T>(run.base(access.buffer), batch, query, 0).read_unaligned() };
            }
            values
        });
        let is_cleared = maxima.map(|max| self.half.kernel.forward.cleared.includes(max.into()));
        maxima.iter_mut().filter(|max| !(**max).into().is_finite()).for_each(|max| *max = T::of(f64::NAN));
        Statistics { maxima, log_sums, dots, is_cleared }
    }

    /// The keys where one of a panel's queries may have a probability other than 0.
    pub fn band_of(&self, batch: usize, panel: &Panel<T>, lane: usize) -> Range<usize> {
        if panel.statistics.is_cleared[lane] {
            0..0
        } else {
            self.common.band_of(batch, panel.queries.start + lane)
        }
    }

    unsafe fn group(
        &self,
        run: &Run,
        scratch: Scratch,
        batch: usize,
        panels: &[Option<Panel<T>>],
        [k_grad, v_grad]: [View; 2],
    ) -> Result<(), Error> {
        let (BoundAttention { queries, depth, width, .. }, size) = (&self.common, size_of::<T>());
        let panels = panels.iter().flatten();
        let seen = panels.clone().map(|panel| panel.seen.clone()).filter(|keys| !keys.is_empty());
        let seen = seen.reduce(hull).unwrap_or(0..0);
        // SAFETY: as for the part.
        unsafe {
            for keys in chunks(seen.clone(), seen.len().div_ceil(seen.len().div_ceil(KEY_BLOCK).max(1))) {
                let read = |reader: &Reader, room: usize, columns: usize| {
                    let tile = Tile::new(batch, keys.clone(), 0..columns);
                    reader.read::<T>(run.base(reader.access.buffer), scratch, tile, scratch.at(room), columns)
                };
                let (k, v) = (read(&self.k, self.keys, *depth), read(&self.v, self.values, *width));
                for panel in panels.clone() {
                    let part = within(&panel.seen, &keys);
                    let mine = keys.start + part.start..keys.start + part.end;
                    if !mine.is_empty() {
                        let [k, v] = [k, v].map(|view| view.from(part.start, 0, size));
                        let [k_grad, v_grad] = [k_grad, v_grad].map(|view| view.from(mine.start, 0, size));
                        let tile = Tile::new(batch, mine, panel.queries.clone());
                        self.differentiate(run, scratch, tile, panel, KeyBlock { k, v, k_grad, v_grad })?;
                    }
                }
            }
            let Some(store) = &self.store_q else { return Ok(()) };
            for panel in panels {
                // The queries themselves are no longer needed.
                (self.half.copy)(panel.q, panel.q_grad_columns.transposed(), panel.queries.len(), *depth);
                let rows = batch * queries + panel.queries.start..batch * queries + panel.queries.end;
                store.run_on::<T>(run, scratch, Tile::new(0, rows, 0..*depth), panel.q)?;
            }
        }
        Ok(())
    }

    /// Adds the other parts' sums for some keys to the first's, and stores them.
    unsafe fn store_sums(
        &self,
        run: &Run,
        scratch: Scratch,
        batch: usize,
        keys: Range<usize>,
    ) -> Result<(), Error> {
        let stores = [(&self.store_k, self.common.depth), (&self.store_v, self.common.width)];
        for (which, (store, columns)) in stores.into_iter().enumerate() {
            let Some(store) = store else { continue };
            let (pitch, len) = (self.pitches[which], keys.len() * self.pitches[which]);
            let start =
                |part| self.sums(run, scratch, batch * self.parts + part)[which].at::<T>(keys.start, 0);
            // SAFETY: every part is done, they do not overlap, and no one else has these keys.
            unsafe {
                let total = slice::from_raw_parts_mut(start(0), len);
                for part in (1..self.parts).map(|part| slice::from_raw_parts(start(part), len)) {
                    total
                        .iter_mut()
                        .zip(part)
                        .for_each(|(total, &term)| *total = term.times_plus(T::of(1.0), *total));
                }
                let tile = Tile::new(batch, keys.clone(), 0..columns);
                store.run_on::<T>(run, scratch, tile, View::rows(total.as_mut_ptr(), pitch))?;
            }
        }
        Ok(())
    }
}

impl<T: Float> Bound for GradientPass<T> {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        let units = self.common.batches * self.parts;
        run.each(self.tasks, &|task, scratch| {
            // SAFETY: the caller vouches for the run.
            share(units, self.tasks, task).try_for_each(|unit| unsafe { self.part(run, scratch, unit) })
        })?;
        if self.parts == 1 || self.sums_len() == 0 {
            return Ok(());
        }
        run.each(units, &|unit, scratch| {
            let mine = share(self.common.keys, self.parts, unit % self.parts);
            // SAFETY: as above, and the parts are done.
            chunks(mine, KEY_BLOCK)
                .try_for_each(|keys| unsafe { self.store_sums(run, scratch, unit / self.parts, keys) })
        })
    }
}
