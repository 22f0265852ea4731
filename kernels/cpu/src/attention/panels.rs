//! A fold for many queries, computed transposed: `Sᵀ = K·Qᵀ` and `Oᵀ = Vᵀ·Wᵀ`.
//!
//! Keys and values are then the operands that a product broadcasts, so they can be read in place, and
//! the fold never crosses lanes. The queries and the result are transposed, once.

use std::ops::Range;

use einfuse_plan::Attention;
use smallvec::SmallVec;

use super::fold::{Fold, State};
use super::group::{self, FEW_PANELS, GROUP_PANELS, Group, Panel, Products, SLICE};
use super::kernels::{Float, Scores};
use super::sight::{evenly, hull};
use super::{BoundAttention, worthwhile_tasks};
use crate::Error;
use crate::access::{Space, Tile, share};
use crate::multiply::{Ahead, Before, Finish, Left, MAX_PANEL, Product};
use crate::program::MAX_KEPT;
use crate::reader::Reader;
use crate::scratch::Scratch;
use crate::step::{Binder, Bound, Run};
use crate::view::View;

struct Panels<T> {
    fold: Fold<T>,
    group: Group,
    v: Option<Reader>,
    /// How many groups each batch has.
    groups: usize,
    tasks: usize,
    // In scratch memory.
    states: usize,
    outputs: usize,
    values: usize,
    value_columns: usize,
    transposed: usize,
}

/// The fold of one panel of queries, so far.
struct Partial<'a, T> {
    state: State<'a, T>,
    /// The sums of the values, with a column for each query. They are first written by the first tile.
    output: *mut T,
    has_output: bool,
}

/// The groups of panels in each batch, and the tasks.
pub(crate) fn split(kernel: &Attention, space: Space, panel: usize, threads: usize) -> (usize, usize) {
    let batches = space.count(&kernel.batch);
    let wanted = if threads == 1 { 1 } else { (6 * threads).div_ceil(batches) };
    let groups = group::groups(space.count(&kernel.queries), panel, wanted);
    (groups, (batches * groups).min(worthwhile_tasks(kernel, space)))
}

pub(super) fn bind<T: Float>(
    fold: Fold<T>,
    space: Space,
    binder: &mut Binder,
) -> Result<Box<dyn Bound>, Error> {
    let (common, layout) = (&fold.common, &mut binder.scratch);
    let (kernel, panel, width) =
        (&common.loaded.kernel, common.loaded.arithmetic.multiplier.panel, common.width);
    let (groups, tasks) = split(kernel, space, panel, binder.threads);
    let panels = common.queries.div_ceil(panel).div_ceil(groups);
    let key_block = if group::is_wide(kernel, space) { SLICE } else { MAX_KEPT / panel };
    let v = kernel
        .v
        .as_ref()
        .map(|v| common.reader(v, [&kernel.keys, &kernel.width], key_block * width, space, layout));
    Ok(Box::new(Panels {
        v: v.transpose()?,
        group: Group::new(common, [panels, key_block], space, layout)?,
        groups,
        tasks,
        states: layout.reserve::<usize>(panels * fold.state_len(panel)),
        outputs: layout.reserve::<T>(panels * width * panel),
        values: layout.reserve::<T>(key_block * width),
        value_columns: layout.reserve::<T>(key_block * width),
        transposed: layout.reserve::<T>(panel * width),
        fold,
    }))
}

impl<T: Float> Panels<T> {
    unsafe fn unit(&self, run: &Run, scratch: Scratch, unit: usize) -> Result<(), Error> {
        let (fold, common) = (&self.fold, &self.fold.common);
        let (panel, width) = (common.loaded.arithmetic.multiplier.panel, common.width);
        // Under a causal mask the last queries take longest, so they go first.
        let (batch, group) = (unit / self.groups, self.groups - 1 - unit % self.groups);
        let queries = group::members(&(0..common.queries), panel, self.groups, group);
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            let panels = self.group.pack(common, run, scratch, (batch, queries), fold.scale);
            let start = |place: usize| Partial {
                state: fold.start(scratch.at::<usize>(self.states).add(place * fold.state_len(panel)), panel),
                output: scratch.at::<T>(self.outputs).add(place * panel * width),
                has_output: false,
            };
            let mut partials: SmallVec<[_; GROUP_PANELS]> = (0..panels.len()).map(start).collect();
            let blocks =
                evenly(hull(panels.iter().map(|panel| panel.sight.seen.clone())), self.group.key_block);
            for block in blocks.filter(|block| Panel::any_needs(&panels, common, run, block)) {
                self.attend(run, scratch, &panels, &mut partials, block)?;
            }
            panels
                .iter()
                .zip(&partials)
                .try_for_each(|(panel, partial)| self.finish(run, scratch, panel, partial))
        }
    }

    /// Takes one block of keys into the fold of each panel.
    unsafe fn attend(
        &self,
        run: &Run,
        scratch: Scratch,
        panels: &[Panel<T>],
        partials: &mut [Partial<T>],
        block: Range<usize>,
    ) -> Result<(), Error> {
        let common @ BoundAttention { loaded, depth, width, .. } = &self.fold.common;
        let tile = Tile::new(panels[0].sight.batch, block.clone(), 0..*width);
        // SAFETY: as for the unit.
        let v = self.v.as_ref().map(|v| unsafe { self.values(v, run, scratch, tile, panels.len()) });
        // The first panel fetches the values, and the last the next keys.
        let first = v.map(|v| Ahead::Rows(v, if v.column == 1 { *width } else { 0 }));
        let mut factors = [T::default(); MAX_PANEL];
        // SAFETY: as for the unit.
        let absorb = |Products { place, keys, scores, next_keys }| unsafe {
            let (Panel { sight, pitch, .. }, partial) = (&panels[place], &mut partials[place]);
            let scales = self.fold.absorb(
                run,
                scratch,
                sight,
                keys.clone(),
                scores,
                &mut partial.state,
                &mut factors,
            )?;
            let Some(v) = v else { return Ok(()) };
            let output = View::rows(partial.output, *pitch);
            loaded.arithmetic.multiplier.multiply(&Product {
                rows: *width,
                columns: sight.queries.len(),
                run: keys.len(),
                a: Left::Strided { start: v.at(keys.start - block.start, 0), row: v.column, step: v.row },
                b: View::rows(scores.start, *pitch),
                before: match (std::mem::replace(&mut partial.has_output, true), scales) {
                    (false, _) => Before::Nothing,
                    (true, false) => Before::Sums(output),
                    (true, true) => Before::Scaled(output, factors.as_ptr()),
                },
                finish: Finish::to(output),
                ahead: Ahead::Rows(next_keys, if place + 1 == panels.len() { *depth } else { 0 }),
                soon: &[],
            });
            Ok(())
        };
        // SAFETY: as for the unit.
        unsafe { self.group.multiply(common, run, scratch, panels, block.clone(), first, absorb) }
    }

    /// Some values, with a row for each key, laid out to suit so many panels.
    unsafe fn values(&self, reader: &Reader, run: &Run, scratch: Scratch, tile: Tile, panels: usize) -> View {
        let base = run.base(reader.access.buffer);
        // SAFETY: as for the unit.
        let copied =
            || unsafe { reader.read::<T>(base, scratch, tile, scratch.at(self.values), tile.columns) };
        let v = reader.view(base, tile).unwrap_or_else(copied);
        if panels <= FEW_PANELS {
            return v;
        }
        // The values' product goes along the keys, and its loop is unrolled where those are contiguous.
        let columns = View::rows(scratch.at::<T>(self.value_columns), tile.rows).transposed();
        // SAFETY: as for the unit.
        unsafe { (self.fold.common.loaded.arithmetic.copy)(columns, v, tile.rows, tile.columns) };
        columns
    }

    unsafe fn finish(
        &self,
        run: &Run,
        scratch: Scratch,
        panel: &Panel<T>,
        partial: &Partial<T>,
    ) -> Result<(), Error> {
        let (fold, width, copy) =
            (&self.fold, self.fold.common.width, self.fold.common.loaded.arithmetic.copy);
        let tile = Tile::new(panel.sight.batch, panel.sight.queries.clone(), 0..width);
        let transposed = View::rows(partial.output, panel.pitch).transposed();
        // SAFETY: as for the unit.
        unsafe {
            if !partial.has_output {
                partial.output.write_bytes(0, width * panel.pitch);
            }
            let values = Scores { start: partial.output, keys: width, queries: panel.pitch };
            fold.finish(run, &panel.sight, &partial.state, values);
            if self.v.is_none() {
                return Ok(());
            }
            if let Some(to) = fold.epilogue.plain_destination(run, tile) {
                copy(to, transposed, tile.rows, width);
                return Ok(());
            }
            let values = View::rows(scratch.at::<T>(self.transposed), width);
            copy(values, transposed, tile.rows, width);
            fold.epilogue.run_on::<T>(run, scratch, tile, values)
        }
    }
}

impl<T: Float> Bound for Panels<T> {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        // SAFETY: the caller vouches for the run.
        unsafe { self.fold.common.masks.survey(run)? };
        run.each(self.tasks, &|task, scratch| {
            let mut units = share(self.fold.common.batches * self.groups, self.tasks, task);
            // SAFETY: as above.
            units.try_for_each(|unit| unsafe { self.unit(run, scratch, unit) })
        })
    }
}
