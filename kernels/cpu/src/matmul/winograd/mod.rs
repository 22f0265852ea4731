//! 3 × 3 convolution by Winograd's F(2 × 2, 3 × 3), which makes a square of 4 outputs from 16 products, not 36.
//!
//! Its factors are all 1 or ½, and an output reads no pixel outside its window. It rounds about as well as the direct
//! sum where `spread` finds no outlier. It also subtracts pixels, which can turn an infinity into NaN or overflow too
//! early. So a step that meets an outlier, or whose sums are not all finite, is done again directly.

mod spread;
mod transforms;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use einfuse_plan::{Affine, Axis, Buffer, DType, Form, Matmul, Operand, Step};

use self::spread::{Check, Demand, SURVEY_ROWS, pixels_are_alike, survey_filters};
use self::transforms::{PLANES, Planes, Transforms, transform_filters};
use super::packed::{Arrangement, Loader, Mix, Packed};
use super::{MAX_RUN, gemm, point_at_runs};
use crate::Error;
use crate::access::{Access, Space, Tile, chunks, share};
use crate::multiply::{Ahead, Before, Finish, Left, Multiplier, Product};
use crate::program::fold::Direction;
use crate::program::{Code, Ending, Routine, lower};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, dispatch};
use crate::step::{Binder, Bound, Loaded, Run, WinogradAxes};
use crate::view::View;

/// With fewer channels in or out, the transforms cost what the products save.
const FEWEST_CHANNELS: i64 = 16;
/// On a smaller image the time goes to reading the filters, which the method makes 16/9 as large.
const SHORTEST_SIDE: i64 = 6;
/// The most squares that are transformed together, and the columns that a task makes of them.
const BLOCK: usize = 60;
const TASK_COLUMNS: usize = 32;

impl WinogradAxes {
    /// `None` unless the product is a convolution that gains from this method.
    pub(crate) fn find(step: &Step, kernel: &Matmul, buffers: &[Buffer]) -> Option<Self> {
        let (Form::Conv(conv), [.., y, x]) = (&kernel.form, &kernel.rows[..]) else { return None };
        let tap = |output| conv.windows.iter().find(|window| window.output == Some(output))?.tap;
        let (a, pixels, taps) = (&kernel.a, [*y, *x], [tap(*y)?, tap(*x)?]);
        let others: Vec<Axis> = kernel.depth.iter().copied().filter(|axis| !taps.contains(axis)).collect();
        let [channel] = others[..] else { return None };

        let slides = |(pixel, tap): (Axis, Axis)| {
            step.extents[tap].as_const() == Some(3)
                && step.extents[pixel].generous() >= SHORTEST_SIDE
                && a.affines().all(|affine| affine.stride(pixel) == affine.stride(tap))
        };
        let contiguous = a.index.stride(channel).is_one()
            && !a.bounds.iter().any(|bound| bound.coordinate.varies_along(channel));
        let fits = kernel.batch.is_empty()
            && buffers[a.buffer].dtype == DType::F32
            && (FEWEST_CHANNELS..=MAX_RUN as i64).contains(&step.extents[channel].as_const()?)
            && step.extent(&kernel.columns).as_const()? >= FEWEST_CHANNELS;
        (fits && contiguous && pixels.into_iter().zip(taps).all(slides)).then_some(Self {
            pixels,
            taps,
            channel: [channel],
        })
    }

    /// The 2 × 2 squares of outputs, in all the images.
    fn squares(self, rows: &[Axis], space: Space) -> usize {
        let [height, width] = self.pixels.map(|axis| space.extents[axis]);
        space.count(rows) / (height * width) * height.div_ceil(2) * width.div_ceil(2)
    }

    pub(crate) fn tasks(self, kernel: &Matmul, space: Space, panel: usize) -> usize {
        let across = space.count(&kernel.columns).div_ceil(TASK_COLUMNS.max(panel));
        self.squares(&kernel.rows, space).div_ceil(BLOCK) * across
    }
}

struct Winograd {
    roles: WinogradAxes,
    rows: Vec<Axis>,
    columns: Vec<Axis>,
    /// The padded image: `a` at the first tap, with the pixels going two further each way.
    image: Operand,
    filters: Packed,
    epilogue: Arc<Code>,
    multiplier: Multiplier<f32>,
    transforms: Transforms,
    demand: Demand,
    check: Check,
}

/// `None` if the filters' values rule the method out.
pub(crate) fn load(
    step: &Step,
    kernel: &Matmul,
    roles: WinogradAxes,
    loader: &mut Loader,
) -> Result<Option<Box<dyn Loaded>>, Error> {
    let (multiplier, transforms, check) = dispatch!(loader.isa, V => {
        (Multiplier::new::<V>(), Transforms::new::<V>(), pixels_are_alike::<V> as Check)
    });
    let arrangement = Arrangement {
        roles: [&roles.taps, &roles.channel, &kernel.columns],
        mix: Some(Mix {
            batches: PLANES,
            transform: transform_filters,
            survey: survey_filters,
            survey_rows: SURVEY_ROWS,
        }),
    };
    let filters = Packed::arranged(step, kernel, arrangement, &multiplier, loader)?;
    // SAFETY: they were mixed as `f32`.
    let Some(demand) = Demand::of(unsafe { filters.surveys() }) else { return Ok(None) };
    let first_tap = |affine: &Affine| affine.renumber(|axis| (!roles.taps.contains(&axis)).then_some(axis));
    let Operand { buffer, index, bounds } = &kernel.a;
    let bounds = bounds.iter().map(|bound| bound.map(first_tap)).collect();
    let winograd = Winograd {
        image: Operand { buffer: *buffer, index: first_tap(index), bounds },
        roles,
        rows: kernel.rows.clone(),
        columns: kernel.columns.clone(),
        filters,
        epilogue: lower(&kernel.epilogue, loader.buffers, loader.isa, Ending::Stores),
        multiplier,
        transforms,
        demand,
        check,
    };
    // The method seldom falls back, so the direct product then reads the filters as they are stored.
    Ok(Some(Box::new(Guarded(Arc::new(winograd), gemm::load(step, kernel, false, loader)?))))
}

/// The method, and the direct product that it falls back on.
struct Guarded(Arc<Winograd>, Box<dyn Loaded>);

impl Loaded for Guarded {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let (Self(loaded, direct), WinogradAxes { pixels, channel, .. }) = (self, &self.0.roles);
        let images = &loaded.rows[..loaded.rows.len() - pixels.len()];
        let direct = direct.bind(space, binder)?;
        let [height, width] = pixels.map(|axis| space.extents[axis]);
        let mut extents = space.extents.to_vec();
        pixels.iter().for_each(|&axis| extents[axis] += 2);
        let squares = loaded.roles.squares(&loaded.rows, space);
        let blocks = squares.div_ceil(BLOCK);
        let (block, task_columns) = (squares.div_ceil(blocks), TASK_COLUMNS.max(loaded.multiplier.panel));
        let (channels, layout) = (space.count(channel), &mut binder.scratch);
        let mut planes = |pitch: usize| {
            // The odd line keeps the planes out of each other's cache sets.
            let stride = block * pitch + MAX_LANES;
            PlanesAt { offset: layout.reserve::<f32>(PLANES * stride), stride, pitch }
        };
        let (inputs, products) = (planes(channels.next_multiple_of(MAX_LANES)), planes(task_columns));
        Ok(Box::new(BoundWinograd {
            loaded: Arc::clone(loaded),
            direct,
            image: Space { extents: &extents, ..space }
                .with(images, pixels, channel)
                .operand(&loaded.image)?,
            epilogue: loaded.epilogue.bind(
                space.with(&[], &loaded.rows, &loaded.columns),
                Direction::Along,
                layout,
            )?,
            height,
            width,
            channels,
            columns: space.count(&loaded.columns),
            squares,
            blocks,
            inputs,
            products,
            at_hand: layout.reserve::<Option<usize>>(1),
            pointers: layout.reserve::<usize>(4 * (2 * block + 2)),
            sums: layout.reserve::<f32>(4 * block * task_columns),
        }))
    }
}

/// Where some [`Planes`] are in scratch memory.
#[derive(Clone, Copy)]
struct PlanesAt {
    offset: usize,
    stride: usize,
    pitch: usize,
}

impl PlanesAt {
    fn from(self, scratch: Scratch, square: usize) -> Planes {
        let Self { offset, stride, pitch } = self;
        Planes { start: scratch.at::<f32>(offset).wrapping_add(square * pitch), stride, pitch }
    }
}

struct BoundWinograd {
    loaded: Arc<Winograd>,
    direct: Box<dyn Bound>,
    image: Access,
    epilogue: Routine,
    height: usize,
    width: usize,
    channels: usize,
    columns: usize,
    squares: usize,
    blocks: usize,
    // In scratch memory.
    inputs: PlanesAt,
    products: PlanesAt,
    /// The block that `inputs` holds. A thread's next task is usually more columns of the same.
    at_hand: usize,
    pointers: usize,
    sums: usize,
}

/// Squares side by side.
struct Strip {
    /// The first one's place in its block.
    place: usize,
    count: usize,
    image: usize,
    /// Its first output.
    y: usize,
    x: usize,
}

impl BoundWinograd {
    fn strips(&self, squares: Range<usize>) -> impl Iterator<Item = Strip> {
        let (down, across) = (self.height.div_ceil(2), self.width.div_ceil(2));
        (squares.start / across..squares.end.div_ceil(across)).map(move |row| {
            let (first, end) = (squares.start.max(row * across), squares.end.min((row + 1) * across));
            let (y, x) = (2 * (row % down), 2 * (first - row * across));
            Strip { place: first - squares.start, count: end - first, image: row / down, y, x }
        })
    }

    /// Says whether the pixels suit the method.
    unsafe fn transform_inputs(&self, run: &Run, scratch: Scratch, strip: Strip) -> bool {
        let (length, pitch) = (2 * strip.count + 2, self.width + 2);
        // SAFETY: the tiles lie within the padded image, and binding reserved room for the longest strip.
        unsafe {
            let pointers = std::slice::from_raw_parts_mut(scratch.at(self.pointers), 4 * length);
            // An odd side's last squares hang over the edge.
            pointers.fill(super::ZEROS.as_ptr().cast::<f32>());
            for (y, row) in (strip.y..self.height + 2).zip(pointers.chunks_mut(length)) {
                let pixels = y * pitch + strip.x..y * pitch + pitch.min(strip.x + length);
                let (base, tile) =
                    (run.base(self.image.buffer), Tile::new(strip.image, pixels, 0..self.channels));
                point_at_runs(&self.image, base, tile, self.channels, row.as_mut_ptr(), std::ptr::null_mut());
            }
            (self.loaded.transforms.inputs)(pointers, self.channels, self.inputs.from(scratch, strip.place));
            (self.loaded.check)(self.loaded.demand, pointers, self.channels)
        }
    }

    /// Multiplies each plane of a block by its filters.
    unsafe fn multiply(&self, scratch: Scratch, rows: usize, columns: Range<usize>) {
        let Winograd { multiplier, filters, .. } = &*self.loaded;
        let (inputs, products) = (self.inputs.from(scratch, 0), self.products.from(scratch, 0));
        let filter = |plane: usize, column: usize| {
            filters
                .start::<f32>()
                .wrapping_add((plane * multiplier.padded(self.columns) + column) * self.channels)
        };
        for plane in 0..PLANES {
            for panel in chunks(columns.clone(), multiplier.panel) {
                let next = match () {
                    () if panel.end < columns.end => filter(plane, panel.end),
                    () if plane + 1 < PLANES => filter(plane + 1, columns.start),
                    () => filter(0, panel.end % self.columns),
                };
                let width = multiplier.padded(panel.len());
                let to = products.plane(plane).wrapping_add(panel.start - columns.start);
                let product = Product {
                    rows,
                    columns: panel.len(),
                    run: self.channels,
                    a: Left::Strided { start: inputs.plane(plane), row: inputs.pitch as isize, step: 1 },
                    b: View::rows(filter(plane, panel.start), width),
                    before: Before::Nothing,
                    finish: Finish::to(View::rows(to, products.pitch)),
                    ahead: Ahead::Bytes(next.cast_mut().cast(), self.channels * width * size_of::<f32>()),
                    soon: &[],
                };
                // SAFETY: the caller vouches for the block and the columns.
                unsafe { multiplier.multiply(&product) };
            }
        }
    }

    /// Makes some columns of a block, and says whether they can be trusted.
    unsafe fn task(
        &self,
        run: &Run,
        scratch: Scratch,
        block: usize,
        columns: Range<usize>,
    ) -> Result<bool, Error> {
        let (squares, pitch) = (share(self.squares, self.blocks, block), self.products.pitch);
        let (sums, padded) = (scratch.at::<f32>(self.sums), self.loaded.multiplier.padded(columns.len()));
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            if scratch.at::<Option<usize>>(self.at_hand).replace(Some(block)) != Some(block)
                && !self.strips(squares.clone()).all(|strip| self.transform_inputs(run, scratch, strip))
            {
                return Ok(false);
            }
            self.multiply(scratch, squares.len(), columns.clone());
            for Strip { place, count, image, y, x } in self.strips(squares) {
                if !(self.loaded.transforms.outputs)(self.products.from(scratch, place), count, padded, sums)
                {
                    return Ok(false);
                }
                for row in 0..(self.height - y).min(2) {
                    let first = (image * self.height + y + row) * self.width + x;
                    let tile = Tile::new(0, first..first + (self.width - x).min(2 * count), columns.clone());
                    let values = View::rows(sums.add(row * 2 * count * pitch), pitch);
                    self.epilogue.run_on::<f32>(run, scratch, tile, values)?;
                }
            }
        }
        Ok(true)
    }
}

impl Bound for BoundWinograd {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        let (task_columns, trusted) = (self.products.pitch, AtomicBool::new(true));
        let across = self.columns.div_ceil(task_columns);
        for thread in 0..run.threads.count() {
            // SAFETY: binding reserved it, and no task has started.
            unsafe { run.scratch_of(thread).at::<Option<usize>>(self.at_hand).write(None) };
        }
        run.each(self.blocks * across, &|task, scratch| {
            let column = task % across * task_columns;
            let columns = column..self.columns.min(column + task_columns);
            // SAFETY: the caller vouches for the run.
            if trusted.load(Relaxed) && !unsafe { self.task(run, scratch, task / across, columns)? } {
                trusted.store(false, Relaxed);
            }
            Ok(())
        })?;
        // SAFETY: as above.
        if trusted.into_inner() { Ok(()) } else { unsafe { self.direct.run(run) } }
    }
}
