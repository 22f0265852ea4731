//! Weights in the order that the product reads them: by batch, panel of columns, depth and column.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use einfuse_plan::{Affine, Axis, Bound, Dim, Matmul, Place, Step, Weight};

use crate::Error;
use crate::access::{Space, Tile, chunks};
use crate::memory::{Block, Layout, Part, Scratch};
use crate::multiply::Multiplier;
use crate::reader::Reader;
use crate::weights::Loader;

/// The depth that is packed at a time, so that a transposition stays in cache.
const DEPTH_AT_A_TIME: usize = 128;
/// The columns in a task. One narrow panel would take only a line from each page of a row-major weight.
const TASK_COLUMNS: usize = 128;

/// What a packed weight holds, with the axes numbered by role so that different plans agree.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Packing {
    weight: Weight,
    extents: [Vec<Dim>; 3],
    index: Affine,
    bounds: Vec<Bound>,
    mixed: bool,
}

/// Keeps other batches than a weight's own. Its functions see a few rows of a panel at a time, with each batch's
/// after those of the one before.
#[derive(Clone, Copy)]
pub(super) struct Mix<T> {
    pub batches: usize,
    /// Makes those from the weight's.
    pub transform: fn(&[T], &mut [T]),
    /// Adds what it sees of the weight's to the panel's survey: `survey_rows` rows, which start as zeros.
    pub survey: fn(&[T], &mut [T]),
    pub survey_rows: usize,
}

/// How a weight is to be packed.
pub(super) struct Arrangement<'a, T> {
    /// The axes of the batches, the depth and the columns.
    pub roles: [&'a [Axis]; 3],
    pub mix: Option<Mix<T>>,
}

pub(super) struct Packed {
    block: Arc<Part>,
    /// Where the matrix of each batch starts.
    pub matrix: Affine,
    /// The elements that hold the surveys of a [`Mix`], and how many a whole panel has.
    surveys: (Range<usize>, usize),
}

impl Packed {
    /// `None` unless `b` is a weight, read in the same way at all sizes.
    pub fn new<T: Copy>(
        step: &Step,
        kernel: &Matmul,
        multiplier: &Multiplier<T>,
        loader: &mut Loader,
    ) -> Result<Option<Self>, Error> {
        let batch: Vec<Axis> =
            kernel.batch.iter().copied().filter(|&axis| kernel.b.varies_along(axis)).collect();
        let arrangement = Arrangement { roles: [&batch, &kernel.depth, &kernel.columns], mix: None };
        Self::arranged(step, kernel, arrangement, multiplier, loader)
    }

    pub fn arranged<T: Copy>(
        step: &Step,
        kernel: &Matmul,
        Arrangement { roles, mix }: Arrangement<T>,
        multiplier: &Multiplier<T>,
        loader: &mut Loader,
    ) -> Result<Option<Self>, Error> {
        let (b, buffers, isa) = (&kernel.b, loader.buffers, loader.isa);
        let Place::Weight(weight) = &buffers[b.buffer].place else { return Ok(None) };
        let axes = roles.concat();
        let limits = b.bounds.iter().map(|bound| &bound.limit);
        let mut dims = b
            .affines()
            .flat_map(Affine::dims)
            .chain(limits)
            .chain(axes.iter().map(|&axis| &step.extents[axis]));
        // A weight that is broadcast or seen through windows would grow many times over.
        let grows = step.extent(&axes).generous() / 4 > buffers[b.buffer].len.generous();
        if grows || dims.any(|dim| dim.as_const().is_none()) {
            return Ok(None);
        }

        let by_role = |affine: &Affine| affine.renumber(|axis| axes.iter().position(|&other| other == axis));
        let packing = Packing {
            weight: weight.clone(),
            extents: roles.map(|role| role.iter().map(|&axis| step.extents[axis].clone()).collect()),
            index: by_role(&b.index),
            bounds: b.bounds.iter().map(|bound| bound.map(by_role)).collect(),
            mixed: mix.is_some(),
        };
        let extents: Vec<usize> =
            step.extents.iter().map(|extent| extent.as_const().unwrap_or(1) as usize).collect();
        let space = Space { buffers, size: &|_| 1, extents: &extents, roles };
        let [batches, depth, columns] = roles.map(|role| space.count(role));
        let (panel, lanes, padded) = (multiplier.panel, multiplier.lanes, multiplier.padded(columns));

        let (kept, survey_rows) = mix.map_or((batches, 0), |mix| (mix.batches, mix.survey_rows));
        let surveys = kept * depth * padded..(kept * depth + survey_rows) * padded;
        let bytes = surveys.end * size_of::<T>();
        let block = loader.packed(packing, weight, bytes, |source, block, pool| {
            let mut layout = Layout::default();
            let reader =
                Reader::new(space, b, kernel.math.accumulator(), isa, DEPTH_AT_A_TIME * panel, &mut layout)?;
            let room = if mix.is_some() { DEPTH_AT_A_TIME * panel } else { 0 };
            let [before, after] = [batches, kept].map(|count| layout.reserve::<T>(count * room));
            let (staging, across) =
                (Block::new(pool.threads() * layout.bytes)?, columns.div_ceil(TASK_COLUMNS));
            let pack = |scratch: Scratch, batch: usize, depths: Range<usize>, columns: Range<usize>| {
                let width = columns.len().next_multiple_of(lanes);
                let (start, len) = (columns.start * depth + depths.start * width, depths.len() * width);
                let place =
                    |batch: usize| block.start().cast::<T>().wrapping_add(batch * padded * depth + start);
                // SAFETY: the source has the buffer's length, and each task has its own part of the block.
                unsafe {
                    let read = |batch: usize, to: *mut T| {
                        let tile = Tile::new(batch, depths.clone(), columns.clone());
                        reader.read_padded(source.as_ptr().cast_mut(), scratch, tile, to, width);
                    };
                    let Some(mix) = mix else { return read(batch, place(batch)) };
                    let [before, after] = [before, after].map(|room| scratch.at::<T>(room));
                    (0..batches).for_each(|batch| read(batch, before.add(batch * len)));
                    let given = slice::from_raw_parts(before, batches * len);
                    let survey = block.start().cast::<T>().add(surveys.start + columns.start * survey_rows);
                    if depths.start == 0 {
                        survey.write_bytes(0, survey_rows * width);
                    }
                    (mix.survey)(given, slice::from_raw_parts_mut(survey, survey_rows * width));
                    (mix.transform)(given, slice::from_raw_parts_mut(after, kept * len));
                    (0..kept)
                        .for_each(|batch| place(batch).copy_from_nonoverlapping(after.add(batch * len), len));
                }
            };
            pool.run(if mix.is_some() { across } else { batches * across }, &|task, thread| {
                let (first, scratch) = (task % across * TASK_COLUMNS, staging.scratch(thread * layout.bytes));
                for depths in chunks(0..depth, DEPTH_AT_A_TIME) {
                    for columns in chunks(first..columns.min(first + TASK_COLUMNS), panel) {
                        pack(scratch, task / across, depths.clone(), columns);
                    }
                }
            });
            Ok(())
        })?;
        let matrix = Affine::row_major(roles[0].iter().map(|&axis| (axis, &step.extents[axis])));
        let matrix = &matrix * (depth * padded) as i64;
        Ok(Some(Self { block, matrix, surveys: (surveys, survey_rows * panel) }))
    }

    /// The survey of each panel.
    ///
    /// # Safety
    /// The weight must have been packed with a `Mix<T>`.
    pub unsafe fn surveys<T>(&self) -> slice::Chunks<'_, T> {
        let (all, each) = &self.surveys;
        // SAFETY: packing filled them.
        unsafe { slice::from_raw_parts(self.start::<T>().add(all.start), all.len()) }.chunks(*each)
    }

    pub fn start<T>(&self) -> *const T {
        self.block.start().cast()
    }
}
