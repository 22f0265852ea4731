//! One pass over the queries and keys: how it is divided among threads, and where the sums are kept.
//!
//! A task packs a group of panels of queries, and takes the keys past them a block at a time. The queries'
//! gradients are then complete, and the keys' and values' have grown. When there are too few heads to occupy the
//! threads, a head's panels are dealt out to several parts, whose sums are added in a fixed order at the end.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use einfuse_plan::{AttentionGrad, Grads};

use super::chain::Chain;
use super::kernels::Statistics;
use super::{GradientHalf, HalfInSpace};
use crate::Error;
use crate::access::{Access, Space, Tile, chunks, share};
use crate::attention::kernels::Float;
use crate::attention::sight::{Sight, evenly, hull};
use crate::attention::{BoundAttention, bind_code, width_of, worthwhile_tasks};
use crate::multiply::MAX_PANEL;
use crate::program::{MAX_KEPT, Routine};
use crate::reader::Reader;
use crate::scratch::Scratch;
use crate::step::{Binder, Bound, Run};
use crate::view::View;

/// Queries are the depth of two of the products, so their panels are wide whatever the instruction set.
const PANEL: usize = MAX_PANEL;
const KEY_BLOCK: usize = MAX_KEPT / PANEL;
/// The most panels of queries that share one pass over the keys.
const GROUP: usize = 4;
/// The bytes of the parts' sums, past which no more than [`FEW_PARTS`] are made.
pub(super) const SUMS_BUDGET: usize = 96 << 20;
const FEW_PARTS: usize = 8;

pub(super) struct GradientPass<T> {
    pub common: BoundAttention<T>,
    pub half: Arc<GradientHalf<T>>,
    pub chain: Chain,
    q: Reader,
    k: Reader,
    v: Option<Reader>,
    output_grad: Option<Reader>,
    /// The maxima, log-sums and dots.
    statistics: [Option<Access>; 3],
    /// This sees a row for each batch and query.
    pub store_q: Option<Routine>,
    pub store_k: Option<Routine>,
    pub store_v: Option<Routine>,
    /// The depth and the width, rounded up to whole vectors.
    pitches: [usize; 2],
    /// How many parts each batch is split into.
    parts: usize,
    tasks: usize,
    // In scratch memory, but for the sums of several parts, which all threads see.
    panels: usize,
    keys: usize,
    values: usize,
    pub tiles: [usize; 2],
    sums: usize,
}

/// One panel of queries, packed both ways round.
pub(super) struct Panel<T> {
    pub sight: Sight,
    /// Their number, rounded up to whole vectors.
    pub pitch: usize,
    pub statistics: Statistics<T>,
    /// This has a row for each query.
    pub q: View,
    // These have a column for each. The queries have taken the scores' scale.
    pub q_columns: View,
    pub q_grad_columns: View,
    /// With a row for each query, and with a column.
    pub output_grad: Option<[View; 2]>,
}

/// Some keys, their values, and the sums of their gradients, each with a row for a key.
#[derive(Clone, Copy)]
pub(super) struct KeyBlock {
    pub k: View,
    pub v: Option<View>,
    pub k_grad: View,
    pub v_grad: View,
}

/// A pass that gives what these halves are asked for.
pub(super) fn bind<T: Float>(
    halves: &[HalfInSpace<T>],
    binder: &mut Binder,
) -> Result<Box<dyn Bound>, Error> {
    let (queries, (half, space)) = (halves[0], halves[halves.len() - 1]);
    let (kernel, forward) = (&half.kernel, &half.kernel.forward);
    let common = BoundAttention::new(&half.forward, space, binder)?;
    let (BoundAttention { batches, depth, width, .. }, multiplier) =
        (&common, &half.forward.arithmetic.multiplier);
    let (depth, width, reduces) = (*depth, *width, halves.iter().any(|half| half.0.reductions.is_some()));
    let pitches = [depth, width].map(|count| multiplier.padded(count));
    let [sums, parts, tasks] = split(kernel, space, multiplier.lanes, binder.threads, reduces);
    let sums = match parts {
        1 => binder.scratch.reserve::<T>(sums),
        _ => binder.common.reserve::<T>(batches * parts * sums),
    };
    let (chain, layout) = (Chain::new(halves, tasks, binder)?, &mut binder.scratch);

    let mut reader =
        |operand, rows, columns, capacity| common.reader(operand, [rows, columns], capacity, space, layout);
    let q = reader(&forward.q, &forward.queries, &forward.depth, PANEL * depth)?;
    let k = reader(&forward.k, &forward.keys, &forward.depth, KEY_BLOCK * depth)?;
    let v = forward.v.as_ref().map(|v| reader(v, &forward.keys, &forward.width, KEY_BLOCK * width));
    let output_grad =
        kernel.output_grad.as_ref().map(|grad| reader(grad, &forward.queries, &forward.width, PANEL * width));
    let seen_from = |rows, columns| space.with(&forward.batch, rows, columns);
    let [maxima, log_sums, dots] = [&kernel.row_max, &kernel.row_log_sum, &kernel.row_dot]
        .map(|from| from.as_ref().map(|from| seen_from(&forward.queries, &[]).operand(from)).transpose());
    let theirs = &queries.0.kernel.forward;
    let rows = [&theirs.batch[..], &theirs.queries].concat();
    Ok(Box::new(GradientPass {
        half: Arc::clone(half),
        chain,
        q,
        k,
        v: v.transpose()?,
        output_grad: output_grad.transpose()?,
        statistics: [maxima?, log_sums?, dots?],
        store_q: bind_code(&queries.0.q, queries.1.with(&[], &rows, &theirs.depth), layout)?,
        store_k: bind_code(&half.k, seen_from(&forward.keys, &forward.depth), layout)?,
        store_v: bind_code(&half.v, seen_from(&forward.keys, &forward.width), layout)?,
        pitches,
        parts,
        tasks,
        panels: layout.reserve::<T>(GROUP * PANEL * panel_rows(pitches)),
        keys: layout.reserve::<T>(KEY_BLOCK * depth),
        values: layout.reserve::<T>(KEY_BLOCK * width),
        tiles: [(); 2].map(|()| layout.reserve::<T>(KEY_BLOCK * PANEL)),
        sums,
        common,
    }))
}

/// The elements that a [`Panel`] keeps for each query.
fn panel_rows([depth, width]: [usize; 2]) -> usize {
    3 * depth + 2 * width
}

/// The elements in a part's sums, the parts of each batch, and the tasks. Each task has its own copy of any reductions.
pub(super) fn split(
    kernel: &AttentionGrad,
    space: Space,
    lanes: usize,
    threads: usize,
    reduces: bool,
) -> [usize; 3] {
    let forward = &kernel.forward;
    let [depth, width] =
        [space.count(&forward.depth), width_of(forward, space)].map(|count| count.next_multiple_of(lanes));
    let has_sums = matches!(&kernel.grads, Grads::Keys { k, v } if k.is_some() || v.is_some());
    let sums = if has_sums { space.count(&forward.keys) * (depth + width) } else { 0 };
    let (batches, worthwhile) = (space.count(&forward.batch), worthwhile_tasks(forward, space));
    let most = space.count(&forward.queries).div_ceil(PANEL).min(worthwhile);
    let parts = parts(batches, threads, sums * forward.math.accumulator().size()).min(most);
    [sums, parts, (batches * parts).min(worthwhile).min(if reduces { threads } else { usize::MAX })]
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

    /// `worker` is the task, and its thread's memory.
    unsafe fn part(
        &self,
        run: &Run,
        worker @ (_, scratch): (usize, Scratch),
        unit: usize,
    ) -> Result<(), Error> {
        let (batch, sums) = (unit / self.parts, self.sums(run, scratch, unit));
        // Taking turns evens out the work under a causal mask.
        let mut mine =
            chunks(0..self.common.queries, PANEL).skip(unit % self.parts).step_by(self.parts).peekable();
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            sums[0].start.cast::<T>().write_bytes(0, self.sums_len());
            while mine.peek().is_some() {
                let mut panels: [_; GROUP] =
                    std::array::from_fn(|place| Some(self.pack(run, scratch, batch, mine.next()?, place)));
                if self.v.is_none() {
                    panels
                        .iter_mut()
                        .flatten()
                        .try_for_each(|panel| self.lone_keys(run, worker, panel, sums))?;
                }
                self.group(run, worker, batch, &panels, sums)?;
            }
            if self.parts == 1 { self.store_sums(run, scratch, batch, 0..self.common.keys) } else { Ok(()) }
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
        let BoundAttention { ref loaded, ref masks, depth, width, .. } = self.common;
        let (arithmetic, pitch) = (&loaded.arithmetic, loaded.arithmetic.multiplier.padded(queries.len()));
        let mut free = scratch.at::<T>(self.panels).wrapping_add(place * PANEL * panel_rows(self.pitches));
        let mut room = |rows: usize| {
            let next = free.wrapping_add(rows * PANEL);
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
                (arithmetic.copy)(transposed, rows.transposed(), columns, queries.len());
                [rows, transposed]
            };
            let [q, q_columns] = both_ways(&self.q, depth, self.pitches[0]);
            let output_grad = self.output_grad.as_ref().map(|grad| both_ways(grad, width, self.pitches[1]));
            let scale = T::of(self.half.derivatives.scale);
            (arithmetic.scale)(slice::from_raw_parts_mut(q_columns.start.cast(), depth * pitch), scale);
            let q_grad = room(self.pitches[0]);
            q_grad.write_bytes(0, depth * pitch);

            let mut sight = masks.sight(run, batch, queries);
            let statistics = self.statistics(run, &mut sight);
            Panel {
                sight,
                pitch,
                statistics,
                q,
                q_columns,
                q_grad_columns: View::rows(q_grad, pitch),
                output_grad,
            }
        }
    }

    /// Reads what is known of each query, and blinds those whose rows are cleared.
    unsafe fn statistics(&self, run: &Run, sight: &mut Sight) -> Statistics<T> {
        let [mut maxima, log_sums, dots] = self.statistics.each_ref().map(|access| {
            let mut values = [T::default(); MAX_PANEL];
            let Some(access) = access else { return values };
            for (value, query) in values.iter_mut().zip(sight.queries.clone()) {
                // SAFETY: binding checked the access.
                *value = unsafe {
                    access.address::<T>(run.base(access.buffer), sight.batch, query, 0).read_unaligned()
                };
            }
            values
        });
        for (lane, max) in maxima.iter_mut().enumerate().filter(|(_, max)| !(**max).into().is_finite()) {
            if self.half.kernel.forward.cleared.includes((*max).into()) {
                sight.blind(lane);
            }
            *max = T::of(f64::NAN);
        }
        Statistics { maxima, log_sums, dots }
    }

    /// Does each query whose range is one key by itself, and leaves the panel to see only what the others need.
    unsafe fn lone_keys(
        &self,
        run: &Run,
        worker: (usize, Scratch),
        panel: &mut Panel<T>,
        sums: [View; 2],
    ) -> Result<(), Error> {
        let (masks, batch, queries) = (&self.common.masks, panel.sight.batch, panel.sight.queries.clone());
        // SAFETY: as for the part, and a band holds only keys that there are.
        unsafe {
            for (lane, query) in queries.clone().enumerate() {
                let Some(keys) = masks.range_of(run, batch, query).filter(|keys| keys.len() == 1) else {
                    continue;
                };
                panel.sight.blind(lane);
                if masks.band_of(batch, query).contains(&keys.start) {
                    let block = self.block(run, worker.1, batch, keys.clone(), sums);
                    self.differentiate_one(run, worker, panel, [lane, keys.start], block)?;
                }
            }
            let others = queries.enumerate().filter(|&(lane, _)| !panel.sight.is_blind(lane));
            panel.sight.seen = masks.seen(run, batch, others.map(|(_, query)| query));
        }
        Ok(())
    }

    unsafe fn block(
        &self,
        run: &Run,
        scratch: Scratch,
        batch: usize,
        keys: Range<usize>,
        sums: [View; 2],
    ) -> KeyBlock {
        let read = |reader: &Reader, room: usize, columns: usize| {
            let tile = Tile::new(batch, keys.clone(), 0..columns);
            // SAFETY: as for the part.
            unsafe {
                reader.read::<T>(run.base(reader.access.buffer), scratch, tile, scratch.at(room), columns)
            }
        };
        let v = self.v.as_ref().map(|v| read(v, self.values, self.common.width));
        let [k_grad, v_grad] = sums.map(|sums| sums.from(keys.start, 0, size_of::<T>()));
        KeyBlock { k: read(&self.k, self.keys, self.common.depth), v, k_grad, v_grad }
    }

    unsafe fn group(
        &self,
        run: &Run,
        worker @ (_, scratch): (usize, Scratch),
        batch: usize,
        panels: &[Option<Panel<T>>],
        sums: [View; 2],
    ) -> Result<(), Error> {
        let BoundAttention { ref loaded, ref masks, queries, depth, .. } = self.common;
        let panels = panels.iter().flatten();
        // SAFETY: as for the part.
        unsafe {
            for keys in evenly(hull(panels.clone().map(|panel| panel.sight.seen.clone())), KEY_BLOCK) {
                let mut read = None;
                for panel in panels.clone() {
                    for mine in masks.needed(run, &panel.sight, &keys) {
                        let KeyBlock { k, v, k_grad, v_grad } =
                            *read.get_or_insert_with(|| self.block(run, scratch, batch, keys.clone(), sums));
                        let own = |view: View| view.from(mine.start - keys.start, 0, size_of::<T>());
                        let block =
                            KeyBlock { k: own(k), v: v.map(own), k_grad: own(k_grad), v_grad: own(v_grad) };
                        self.differentiate(run, worker, panel, mine, block)?;
                    }
                }
            }
            let Some(store) = &self.store_q else { return Ok(()) };
            for Panel { sight, q, q_grad_columns, .. } in panels {
                // The queries themselves are no longer needed.
                (loaded.arithmetic.copy)(*q, q_grad_columns.transposed(), sight.queries.len(), depth);
                let rows = batch * queries + sight.queries.start..batch * queries + sight.queries.end;
                store.run_on::<T>(run, scratch, Tile::new(0, rows, 0..depth), *q)?;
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
        // SAFETY: the caller vouches for the run, and each stage waits for the one before.
        unsafe {
            self.common.masks.survey(run)?;
            self.chain.around::<T>(run, || {
                run.each(self.tasks, &|task, scratch| {
                    share(units, self.tasks, task).try_for_each(|unit| self.part(run, (task, scratch), unit))
                })
            })?;
            if self.parts == 1 || self.sums_len() == 0 {
                return Ok(());
            }
            run.each(units, &|unit, scratch| {
                let mine = share(self.common.keys, self.parts, unit % self.parts);
                chunks(mine, KEY_BLOCK)
                    .try_for_each(|keys| self.store_sums(run, scratch, unit / self.parts, keys))
            })
        }
    }
}
