//! Attention for many queries, computed transposed: `Sᵀ = K·Qᵀ` and `Oᵀ = Vᵀ·Pᵀ`.
//!
//! Keys and values are then the operands that a product broadcasts, so they can be read in place, and
//! the softmax never crosses lanes. The queries and the result are transposed, once.

use std::ops::Range;

use einfuse_plan::{Attention, DType};
use smallvec::SmallVec;

use super::softmax::{PanelKernels, Scores, within};
use super::{BoundAttention, hull, worthwhile_tasks};
use crate::Error;
use crate::access::{Space, Tile, chunks, share};
use crate::multiply::{Ahead, Before, Finish, Left, MAX_PANEL, Product};
use crate::program::Routine;
use crate::program::fold::Direction;
use crate::reader::Reader;
use crate::scratch::Scratch;
use crate::simd::dispatch;
use crate::step::{Binder, Bound, Run};
use crate::view::{Copier, View, copier};

/// The most scores at a time, which stay in the first-level cache.
const SCORES: usize = 66 * MAX_PANEL;
/// The most queries that share one pass over the keys, and the most panels.
const GROUP_QUERIES: usize = 256;
const GROUP_PANELS: usize = 16;
/// With so few panels, copying the keys and values would cost more than it saves.
const FEW_PANELS: usize = 4;

struct Panels {
    common: BoundAttention<f32>,
    q: Reader,
    k: Reader,
    v: Reader,
    score: Option<Routine>,
    dropout: Option<Routine>,
    kernels: PanelKernels,
    copy: Copier,
    key_block: usize,
    /// How many groups each batch has.
    groups: usize,
    tasks: usize,
    // In scratch memory.
    queries: usize,
    outputs: usize,
    keys: usize,
    values: usize,
    value_columns: usize,
    scores: usize,
    transposed: usize,
}

/// The online softmax of one panel of queries.
struct Panel {
    queries: Range<usize>,
    /// Their number, rounded up to whole vectors.
    pitch: usize,
    /// The keys that some query needs, and those that are in the band of all.
    seen: Range<usize>,
    unmasked: Range<usize>,
    q: *mut f32,
    output: *mut f32,
    maxima: [f32; MAX_PANEL],
    sums: [f32; MAX_PANEL],
}

fn group_panels(panel: usize) -> usize {
    GROUP_PANELS.min(GROUP_QUERIES / panel)
}

/// The groups of panels in each batch, and the tasks.
pub(crate) fn split(kernel: &Attention, space: Space, panel: usize, threads: usize) -> (usize, usize) {
    let (batches, panels) = (space.count(&kernel.batch), space.count(&kernel.queries).div_ceil(panel));
    let wanted = if threads == 1 { 1 } else { (6 * threads).div_ceil(batches) };
    let groups = panels.div_ceil(group_panels(panel)).max(wanted.min(panels));
    (groups, (batches * groups).min(worthwhile_tasks(kernel, space)))
}

pub(super) fn bind(
    common: BoundAttention<f32>,
    space: Space,
    binder: &mut Binder,
) -> Result<Box<dyn Bound>, Error> {
    let BoundAttention { ref loaded, depth, width, .. } = common;
    let (kernel, isa, panel, layout) =
        (&loaded.kernel, loaded.isa, loaded.multiplier.panel, &mut binder.scratch);
    let (key_block, group) = (SCORES / panel, group_panels(panel));
    let mut reader = |operand, rows, columns, capacity| {
        Reader::new(space.with(&kernel.batch, rows, columns), operand, DType::F32, isa, capacity, layout)
    };
    let q = reader(&kernel.q, &kernel.depth, &kernel.queries, depth * panel)?;
    let k = reader(&kernel.k, &kernel.keys, &kernel.depth, key_block * depth)?;
    let v = reader(kernel.v.as_ref().unwrap(), &kernel.keys, &kernel.width, key_block * width)?;
    let score_space = space.with(&kernel.batch, &kernel.keys, &kernel.queries);
    let [score, dropout] = [&loaded.score, &loaded.dropout]
        .map(|code| code.as_ref().map(|code| code.bind(score_space, Direction::Along, layout)).transpose());

    let (groups, tasks) = split(kernel, space, panel, binder.threads);
    Ok(Box::new(Panels {
        q,
        k,
        v,
        score: score?,
        dropout: dropout?,
        kernels: dispatch!(isa, V => PanelKernels::new::<V>()),
        copy: copier(isa, size_of::<f32>()),
        key_block,
        groups,
        tasks,
        queries: layout.reserve::<f32>(group * depth * panel),
        outputs: layout.reserve::<f32>(group * width * panel),
        keys: layout.reserve::<f32>(key_block * depth),
        values: layout.reserve::<f32>(key_block * width),
        value_columns: layout.reserve::<f32>(key_block * width),
        scores: layout.reserve::<f32>(key_block * panel),
        transposed: layout.reserve::<f32>(panel * width),
        common,
    }))
}

impl Panels {
    unsafe fn group(&self, run: &Run, scratch: Scratch, unit: usize) -> Result<(), Error> {
        let (common, panel) = (&self.common, self.common.loaded.multiplier.panel);
        // Under a causal mask the last queries take longest, so they go first.
        let (batch, group) = (unit / self.groups, self.groups - 1 - unit % self.groups);
        let mine = share(common.queries.div_ceil(panel), self.groups, group);
        let queries = chunks(mine.start * panel..common.queries.min(mine.end * panel), panel);
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            let mut panels = SmallVec::<[Panel; GROUP_PANELS]>::new();
            panels
                .extend(queries.enumerate().map(|(i, queries)| self.start(run, scratch, batch, queries, i)));
            let seen = panels.iter().map(|panel| panel.seen.clone()).filter(|keys| !keys.is_empty());
            let seen = seen.reduce(hull).unwrap_or(0..0);
            let blocks = seen.len().div_ceil(self.key_block).max(1);
            for keys in chunks(seen.clone(), seen.len().div_ceil(blocks)) {
                let [k, v] = self.block(run, scratch, batch, keys.clone(), panels.len());
                for (place, panel) in panels.iter_mut().enumerate() {
                    let part = within(&panel.seen, &keys);
                    if !part.is_empty() {
                        let block = [k, v].map(|view| view.from(part.start, 0, size_of::<f32>()));
                        let tile = Tile::new(
                            batch,
                            keys.start + part.start..keys.start + part.end,
                            panel.queries.clone(),
                        );
                        // The first panel meets the values, and the last fetches the next keys.
                        let fetch = |view: View, columns, wanted: bool| {
                            Ahead::Rows(view, if wanted { columns } else { 0 })
                        };
                        let next_keys = k.from(keys.len(), 0, size_of::<f32>());
                        let ahead = [
                            fetch(v, common.width, place == 0 && v.column == 1),
                            fetch(next_keys, common.depth, place + 1 == mine.len()),
                        ];
                        self.attend(run, scratch, panel, tile, block, ahead)?;
                    }
                }
            }
            panels.iter().try_for_each(|panel| self.finish(run, scratch, batch, panel))
        }
    }

    /// Some keys and their values, each with a row for a key, laid out to suit so many panels.
    unsafe fn block(
        &self,
        run: &Run,
        scratch: Scratch,
        batch: usize,
        keys: Range<usize>,
        panels: usize,
    ) -> [View; 2] {
        let (BoundAttention { depth, width, .. }, shared) = (&self.common, panels > FEW_PANELS);
        let read = |reader: &Reader, room: usize, columns: usize, may_be_far_apart: bool| {
            let (base, tile) = (run.base(reader.access.buffer), Tile::new(batch, keys.clone(), 0..columns));
            // SAFETY: as for the group.
            let copied = || unsafe { reader.read::<f32>(base, scratch, tile, scratch.at(room), columns) };
            // Far-apart rows share a few sets of the cache.
            let suits = |view: &View| may_be_far_apart || view.row == columns as isize;
            reader.view(base, tile).filter(suits).unwrap_or_else(copied)
        };
        let (k, v) = (read(&self.k, self.keys, *depth, !shared), read(&self.v, self.values, *width, true));
        if !shared {
            return [k, v];
        }
        // The values' product goes along the keys, and its loop is unrolled where those are contiguous.
        let columns = View::rows(scratch.at::<f32>(self.value_columns), keys.len()).transposed();
        // SAFETY: as for the group.
        unsafe { (self.copy)(columns, v, keys.len(), *width) };
        [k, columns]
    }

    unsafe fn finish(&self, run: &Run, scratch: Scratch, batch: usize, panel: &Panel) -> Result<(), Error> {
        let (common, width) = (&self.common, self.common.width);
        let tile = Tile::new(batch, panel.queries.clone(), 0..width);
        let values = Scores { start: panel.output, keys: width, queries: panel.pitch };
        let transposed = View::rows(panel.output, panel.pitch).transposed();
        let otherwise = [f32::NEG_INFINITY, f32::NAN].map(|max| common.no_softmax(max));
        // SAFETY: as for the group.
        unsafe {
            (self.kernels.normalize)(values, &panel.maxima, &panel.sums, otherwise);
            common.store_statistics(run, tile, &panel.maxima, &panel.sums);
            if let Some(to) = common.epilogue.plain_destination(run, tile) {
                (self.copy)(to, transposed, tile.rows, width);
                return Ok(());
            }
            let values = View::rows(scratch.at::<f32>(self.transposed), width);
            (self.copy)(values, transposed, tile.rows, width);
            common.epilogue.run_on::<f32>(run, scratch, tile, values)
        }
    }

    unsafe fn start(
        &self,
        run: &Run,
        scratch: Scratch,
        batch: usize,
        queries: Range<usize>,
        place: usize,
    ) -> Panel {
        let BoundAttention { ref loaded, depth, width, .. } = self.common;
        let (pitch, room) = (loaded.multiplier.padded(queries.len()), place * loaded.multiplier.panel);
        let bands = queries
            .clone()
            .filter(|_| loaded.kernel.band.is_some())
            .map(|query| self.common.band_of(batch, query));
        let unmasked = bands.fold(0..usize::MAX, |a, b| a.start.max(b.start)..a.end.min(b.end));
        // SAFETY: as for the group.
        unsafe {
            let (q, output) = (
                scratch.at::<f32>(self.queries).add(room * depth),
                scratch.at::<f32>(self.outputs).add(room * width),
            );
            self.q.read_padded(
                run.base(self.q.access.buffer),
                scratch,
                Tile::new(batch, 0..depth, queries.clone()),
                q,
                pitch,
            );
            (loaded.kernels.scale)(std::slice::from_raw_parts_mut(q, depth * pitch), loaded.scale);
            let seen = self.common.keys_seen(run, batch, queries.clone());
            Panel {
                queries,
                pitch,
                seen,
                unmasked,
                q,
                output,
                maxima: [f32::NEG_INFINITY; MAX_PANEL],
                sums: [0.0; MAX_PANEL],
            }
        }
    }

    /// Takes one block of keys, the rows of `tile`, into a panel's softmax.
    unsafe fn attend(
        &self,
        run: &Run,
        scratch: Scratch,
        panel: &mut Panel,
        tile: Tile,
        [k, v]: [View; 2],
        ahead: [Ahead; 2],
    ) -> Result<(), Error> {
        let (common, keys) = (&self.common, tile.row..tile.row + tile.rows);
        let scores = Scores { start: scratch.at(self.scores), keys: tile.rows, queries: panel.pitch };
        let (weights, output) =
            (View::rows(scores.start, panel.pitch), View::rows(panel.output, panel.pitch));
        let product = Product {
            rows: tile.rows,
            columns: tile.columns,
            run: common.depth,
            a: Left::Strided { start: k.start.cast(), row: k.row, step: 1 },
            b: View::rows(panel.q, panel.pitch),
            before: Before::Nothing,
            finish: Finish::to(weights),
            ahead: ahead[0],
            soon: &[],
        };
        // SAFETY: as for the group.
        unsafe {
            common.loaded.multiplier.multiply(&product);
            if let Some(score) = &self.score {
                score.run_on::<f32>(run, scratch, tile, weights)?;
            }
            if keys.start < panel.unmasked.start || panel.unmasked.end < keys.end {
                let (mut starts, mut ends) = ([0.0; MAX_PANEL], [0.0; MAX_PANEL]);
                for (i, query) in panel.queries.clone().enumerate() {
                    let band = within(&common.band_of(tile.outer, query), &keys);
                    (starts[i], ends[i]) = (band.start as f32, band.end as f32);
                }
                (self.kernels.mask)(scores, &starts, &ends);
            }
            let mut factors = [0.0; MAX_PANEL];
            (self.kernels.softmax)(scores, &mut panel.maxima, &mut panel.sums, &mut factors);
            if let Some(dropout) = &self.dropout {
                dropout.run_on::<f32>(run, scratch, tile, weights)?;
            }
            common.loaded.multiplier.multiply(&Product {
                rows: common.width,
                run: tile.rows,
                a: Left::Strided { start: v.start.cast(), row: v.column, step: v.row },
                b: weights,
                before: if keys.start == panel.seen.start {
                    Before::Nothing
                } else {
                    Before::Scaled(output, factors.as_ptr())
                },
                finish: Finish::to(output),
                ahead: ahead[1],
                ..product
            });
        }
        Ok(())
    }
}

impl Bound for Panels {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        run.each(self.tasks, &|task, scratch| {
            let mut units = share(self.common.batches * self.groups, self.tasks, task);
            // SAFETY: the caller vouches for the run.
            units.try_for_each(|unit| unsafe { self.group(run, scratch, unit) })
        })
    }
}
