//! Weights in the order that the product reads them: by batch, panel of columns, depth and column.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use bytes::Bytes;
use einfuse_plan::{Affine, Axis, Bound, Buffer, Dim, Matmul, Place, Step, Weight};

use crate::Error;
use crate::access::{Space, Tile, chunks};
use crate::multiply::Multiplier;
use crate::reader::Reader;
use crate::scratch::{Layout, Scratch};
use crate::simd::Isa;

/// The depth that is packed at a time, so that a transposition stays in cache.
const DEPTH_AT_A_TIME: usize = 128;
/// The columns in a task. One narrow panel would take only a line from each page of a row-major weight.
const TASK_COLUMNS: usize = 128;

/// What a packed weight holds, with the axes numbered by role so that different plans agree.
#[derive(PartialEq, Eq, Hash)]
pub struct Packing {
    pub weight: Weight,
    extents: [Vec<Dim>; 3],
    index: Affine,
    bounds: Vec<Bound>,
    pub form: PackedForm,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum PackedForm {
    Plain,
    /// By a `Mix`.
    Mixed,
    Integers,
    /// What `Integers` will need room for.
    Survey,
    /// From an encoded weight's parts, where the others start from its elements.
    Codes,
    /// The square matrices of a recurrence, with no narrow panel at the end.
    Squares,
}

impl Packing {
    pub(crate) fn of_squares(weight: &Weight, count: usize, side: usize) -> Self {
        let extents = [count, side, side].map(|extent| vec![Dim::new(extent as i64)]);
        let (weight, form) = (weight.clone(), PackedForm::Squares);
        Self { weight, extents, index: Affine::default(), bounds: Vec::new(), form }
    }

    /// Of a product's `b`, which must be a weight, with the axes of its batches, depth and columns.
    pub(super) fn new(
        step: &Step,
        kernel: &Matmul,
        buffers: &[Buffer],
        roles: [&[Axis]; 3],
        form: PackedForm,
    ) -> Self {
        let (b, axes) = (&kernel.b, roles.concat());
        let by_role = |affine: &Affine| affine.renumber(|axis| axes.iter().position(|&other| other == axis));
        Self {
            weight: packable(step, kernel, buffers).expect("selection packs only what it can").clone(),
            extents: roles.map(|role| role.iter().map(|&axis| step.extents[axis].clone()).collect()),
            index: by_role(&b.index),
            bounds: b.bounds.iter().map(|bound| bound.map(by_role)).collect(),
            form,
        }
    }
}

/// The work of packing one weight.
pub struct PackJob<'a> {
    pub bytes: usize,
    /// Each thread needs this much scratch memory.
    pub scratch_bytes: usize,
    pub tasks: usize,
    pub task: PackTask<'a>,
}

/// `task(number, sources, destination, scratch)`.
type PackTask<'a> = &'a (dyn Fn(usize, &[Bytes], Scratch, Scratch) + Sync);

/// Where packed weights are kept.
///
/// # Safety
/// A job's tasks must each be done once, on the weight's whole contents, with the memory that the job asks for.
pub unsafe trait PackedWeights {
    /// Does the job, unless the result is at hand.
    fn get_or_pack(&mut self, packing: Packing, job: PackJob) -> Result<Arc<Bytes>, Error>;
}

/// What a product needs while it is being loaded.
pub(crate) struct Loader<'a> {
    pub buffers: &'a [Buffer],
    pub isa: Isa,
    pub weights: &'a mut dyn PackedWeights,
}

/// Replaces a weight's matrices by linear combinations of them, as Winograd's method needs. Its functions see a few
/// rows of a panel at a time, with each matrix's rows after those of the one before.
#[derive(Clone, Copy)]
pub(super) struct Mix<T> {
    pub batches: usize,
    /// Makes the `batches` new matrices from the weight's.
    pub transform: fn(&[T], &mut [T]),
    /// Updates the panel's survey, a summary of the original values in `survey_rows` rows that start as zeros.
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
    block: Arc<Bytes>,
    /// Where the matrix of each batch starts.
    pub matrix: Affine,
    /// The elements that hold the surveys of a [`Mix`], and how many a whole panel has.
    surveys: (Range<usize>, usize),
}

/// The extents of a step, where a weight's axes are all that matter.
pub(super) fn fixed_extents(step: &Step) -> Vec<usize> {
    step.extents.iter().map(|extent| extent.as_const().unwrap_or(1) as usize).collect()
}

pub(super) fn own_batches(kernel: &Matmul) -> Vec<Axis> {
    kernel.batch.iter().copied().filter(|&axis| kernel.b.varies_along(axis)).collect()
}

/// `b`, if it is a weight that is read in the same way at all sizes.
pub(crate) fn packable<'a>(step: &Step, kernel: &Matmul, buffers: &'a [Buffer]) -> Option<&'a Weight> {
    let b = &kernel.b;
    let Place::Weight(weight) = &buffers[b.buffer].place else { return None };
    let axes = [&own_batches(kernel)[..], &kernel.depth, &kernel.columns].concat();
    let limits = b.bounds.iter().map(|bound| &bound.limit);
    let extents = axes.iter().map(|&axis| &step.extents[axis]);
    let is_fixed =
        b.affines().flat_map(Affine::dims).chain(limits).chain(extents).all(|dim| dim.as_const().is_some());
    // A weight that is broadcast or seen through windows would grow many times over.
    let grows = step.extent(&axes).generous() / 4 > buffers[b.buffer].len.generous();
    (is_fixed && !grows).then_some(weight)
}

impl Packed {
    pub fn new<T: Copy>(
        step: &Step,
        kernel: &Matmul,
        multiplier: &Multiplier<T>,
        loader: &mut Loader,
    ) -> Result<Self, Error> {
        let batch = own_batches(kernel);
        let arrangement = Arrangement { roles: [&batch, &kernel.depth, &kernel.columns], mix: None };
        Self::arranged(step, kernel, arrangement, multiplier, loader)
    }

    pub fn arranged<T: Copy>(
        step: &Step,
        kernel: &Matmul,
        Arrangement { roles, mix }: Arrangement<T>,
        multiplier: &Multiplier<T>,
        loader: &mut Loader,
    ) -> Result<Self, Error> {
        let (b, buffers, isa) = (&kernel.b, loader.buffers, loader.isa);
        let form = if mix.is_some() { PackedForm::Mixed } else { PackedForm::Plain };
        let (packing, extents) = (Packing::new(step, kernel, buffers, roles, form), fixed_extents(step));
        let space = Space { buffers, size: &|_| 1, extents: &extents, roles };
        let [batches, depth, columns] = roles.map(|role| space.count(role));
        let (panel, lanes, padded) = (multiplier.panel, multiplier.lanes, multiplier.padded(columns));

        let (kept, survey_rows) = mix.map_or((batches, 0), |mix| (mix.batches, mix.survey_rows));
        let surveys = kept * depth * padded..(kept * depth + survey_rows) * padded;
        let mut layout = Layout::default();
        let reader =
            Reader::new(space, b, kernel.math.accumulator(), isa, DEPTH_AT_A_TIME * panel, &mut layout)?;
        let room = if mix.is_some() { DEPTH_AT_A_TIME * panel } else { 0 };
        let [before, after] = [batches, kept].map(|count| layout.reserve::<T>(count * room));
        let across = columns.div_ceil(TASK_COLUMNS);
        let pack = |source: &[u8],
                    to: Scratch,
                    scratch: Scratch,
                    batch: usize,
                    depths: Range<usize>,
                    columns: Range<usize>| {
            let width = columns.len().next_multiple_of(lanes);
            let (start, len) = (columns.start * depth + depths.start * width, depths.len() * width);
            let place = |batch: usize| to.at::<T>(0).wrapping_add(batch * padded * depth + start);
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
                let survey = to.at::<T>(0).add(surveys.start + columns.start * survey_rows);
                if depths.start == 0 {
                    survey.write_bytes(0, survey_rows * width);
                }
                (mix.survey)(given, slice::from_raw_parts_mut(survey, survey_rows * width));
                (mix.transform)(given, slice::from_raw_parts_mut(after, kept * len));
                (0..kept)
                    .for_each(|batch| place(batch).copy_from_nonoverlapping(after.add(batch * len), len));
            }
        };
        let task = |task: usize, sources: &[Bytes], to, scratch| {
            let first = task % across * TASK_COLUMNS;
            for depths in chunks(0..depth, DEPTH_AT_A_TIME) {
                for columns in chunks(first..columns.min(first + TASK_COLUMNS), panel) {
                    pack(&sources[0], to, scratch, task / across, depths.clone(), columns);
                }
            }
        };
        let (bytes, tasks) =
            (surveys.end * size_of::<T>(), if mix.is_some() { across } else { batches * across });
        let job = PackJob { bytes, scratch_bytes: layout.bytes, tasks, task: &task };
        let block = loader.weights.get_or_pack(packing, job)?;
        let matrix = Affine::row_major(roles[0].iter().map(|&axis| (axis, &step.extents[axis])));
        let matrix = &matrix * (depth * padded) as i64;
        Ok(Self { block, matrix, surveys: (surveys, survey_rows * panel) })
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
        self.block.as_ptr().cast()
    }
}
