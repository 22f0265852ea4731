//! Depthwise convolution of an image whose channels are contiguous: each lane has a filter of its own.
//!
//! A channel may have a few filters, such as the phases of a transposed convolution, and they are taken in turn.

use std::ops::Range;
use std::sync::Arc;

use einfuse_plan::{Axis, Buffer, DType, Math, Matmul, Operand, Step};

use super::fused::Fused;
use super::point_at_runs;
use super::requantise::Requantise;
use crate::Error;
use crate::access::{Access, Space, Tile, chunks, share};
use crate::multiply::Finish;
use crate::program::fold::Direction;
use crate::program::{Code, Ending, Routine, lower};
use crate::reader::Reader;
use crate::scratch::Scratch;
use crate::simd::words::{Words, dispatch_words};
use crate::simd::{Isa, Lanes, MAX_LANES, dispatch, inlined};
use crate::step::{Binder, Bound, Loaded, Run, task_count};
use crate::view::View;

const MAX_TAPS: usize = 256;
/// More filters than this for each channel fill enough of a register tile.
const MOST_FILTERS: i64 = 4;
/// The pixels and channels that are done at a time.
const PIXELS: usize = 96;
const CHANNELS: usize = 256;

pub(crate) struct Depthwise {
    kernel: Matmul,
    /// The batch axis that the lanes lie along, and the others with the columns.
    channel: [Axis; 1],
    outer: Vec<Axis>,
    epilogue: Arc<Code>,
    fused: Option<Fused<f32, Operand>>,
    requantise: Option<Requantise<Operand>>,
    isa: Isa,
}

/// The axis of the channels, if the product is of this form.
pub(crate) fn channel(step: &Step, kernel: &Matmul, buffers: &[Buffer]) -> Option<Axis> {
    let a = &kernel.a;
    let is_channel = |&axis: &Axis| {
        a.index.stride(axis).is_one() && !a.bounds.iter().any(|bound| bound.coordinate.varies_along(axis))
    };
    let is_narrow = |axis: Axis| {
        let filters = step.extent(&kernel.columns).as_const().filter(|&filters| filters <= MOST_FILTERS);
        kernel.math != Math::I8 && filters.is_some_and(|filters| step.extents[axis].generous() > filters)
    };
    let few_taps = step.extent(&kernel.depth).as_const().is_some_and(|taps| taps <= MAX_TAPS as i64);
    kernel
        .batch
        .iter()
        .copied()
        .find(is_channel)
        .filter(|&axis| kernel.columns.is_empty() || is_narrow(axis))
        .filter(|_| few_taps && (buffers[a.buffer].dtype == DType::F32 || kernel.math == Math::I8))
}

/// The blocks of pixels and channels, and the tasks that they are shared among.
pub(crate) fn split(kernel: &Matmul, channel: Axis, space: Space, threads: usize) -> (usize, usize) {
    let [pixels, taps] = [&kernel.rows, &kernel.depth].map(|role| space.count(role));
    let (filters, channels) =
        (space.count(&kernel.batch) * space.count(&kernel.columns), space.extents[channel]);
    let units = filters / channels * channels.div_ceil(CHANNELS) * pixels.div_ceil(PIXELS);
    (units, task_count(units, filters * pixels * taps.div_ceil(4), threads))
}

impl Depthwise {
    pub fn new(kernel: &Matmul, channel: Axis, buffers: &[Buffer], isa: Isa) -> Self {
        Self {
            kernel: kernel.clone(),
            channel: [channel],
            outer: kernel
                .batch
                .iter()
                .chain(&kernel.columns)
                .copied()
                .filter(|&axis| axis != channel)
                .collect(),
            epilogue: lower(&kernel.epilogue, buffers, isa, Ending::Stores),
            fused: Fused::new(&kernel.epilogue, buffers, DType::F32),
            requantise: Requantise::new(&kernel.epilogue, &kernel.rows, buffers, isa),
            isa,
        }
    }
}

impl Loaded for Depthwise {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let (Self { kernel, channel, outer, isa, .. }, layout) = (self, &mut binder.scratch);
        let [pixels, taps, channels] =
            [&kernel.rows, &kernel.depth, &channel[..]].map(|role| space.count(role));
        let results = space.with(outer, &kernel.rows, channel);
        let (units, tasks) = split(kernel, channel[0], space, binder.threads);
        Ok(Box::new(BoundDepthwise {
            image: space.with(outer, &kernel.rows, &kernel.depth).operand(&kernel.a)?,
            filter: Reader::new(
                space.with(outer, &kernel.depth, channel),
                &kernel.b,
                kernel.math.accumulator(),
                *isa,
                taps * CHANNELS,
                layout,
            )?,
            epilogue: self.epilogue.bind(results, Direction::Along, layout)?,
            fused: self.fused.as_ref().map(|fused| fused.bind(results)).transpose()?,
            requantise: self.requantise.as_ref().map(|requantise| requantise.bind(results)).transpose()?,
            convolve: match kernel.math {
                Math::I8 => dispatch_words!(isa, W => convolve_bytes::<W>),
                _ => dispatch!(isa, V => convolve::<V>),
            },
            pixels,
            taps,
            channels,
            units,
            tasks,
            pointers: layout.reserve::<usize>(taps * PIXELS),
            weights: layout.reserve::<f32>(taps * CHANNELS),
            sums: layout.reserve::<f32>(PIXELS * CHANNELS),
        }))
    }
}

struct BoundDepthwise {
    image: Access,
    filter: Reader,
    epilogue: Routine,
    fused: Option<Fused<f32, Access>>,
    requantise: Option<Requantise<Access>>,
    convolve: unsafe fn(&Convolution),
    pixels: usize,
    taps: usize,
    channels: usize,
    units: usize,
    tasks: usize,
    // In scratch memory.
    pointers: usize,
    weights: usize,
    sums: usize,
}

impl BoundDepthwise {
    unsafe fn task(&self, run: &Run, scratch: Scratch, task: usize) -> Result<(), Error> {
        let (down, across) = (self.pixels.div_ceil(PIXELS), self.channels.div_ceil(CHANNELS));
        let (pointers, weights, sums) =
            (scratch.at(self.pointers), scratch.at(self.weights), scratch.at(self.sums));
        let mut filter_at_hand = None;
        for unit in share(self.units, self.tasks, task) {
            let (filter, pixel) = (unit / down, unit % down * PIXELS);
            let (outer, channel) = (filter / across, filter % across * CHANNELS);
            let tile = Tile::new(
                outer,
                pixel..self.pixels.min(pixel + PIXELS),
                channel..self.channels.min(channel + CHANNELS),
            );
            let pitch = tile.columns.next_multiple_of(MAX_LANES);
            // SAFETY: the tile lies within the step's axes, and binding reserved room for the largest.
            unsafe {
                if filter_at_hand.replace(filter) != Some(filter) {
                    let taps = Tile { row: 0, rows: self.taps, ..tile };
                    self.filter.read_padded::<f32>(
                        run.base(self.filter.access.buffer),
                        scratch,
                        taps,
                        weights,
                        pitch,
                    );
                }
                let base = run.base(self.image.buffer).wrapping_add(channel * self.image.size);
                let point = if self.image.size == 1 { point_at::<u8> } else { point_at::<f32> };
                point(&self.image, base, Tile { column: 0, columns: self.taps, ..tile }, pointers);
                let (pixels, channels, taps) = (tile.rows, tile.columns, self.taps);
                let (weights, sums) = (View::rows(weights, pitch), View::rows::<f32>(sums, pitch));
                let fused = self.fused.as_ref().and_then(|fused| fused.finish(run, tile));
                let finish = fused.unwrap_or(Finish::to(sums));
                (self.convolve)(&Convolution { pixels, channels, taps, pointers, weights, finish });
                let requantised =
                    self.requantise.as_ref().and_then(|requantise| requantise.run(run, tile, sums));
                if fused.is_none() && requantised.is_none() {
                    self.epilogue.run_on::<f32>(run, scratch, tile, sums)?;
                }
            }
        }
        Ok(())
    }
}

unsafe fn point_at<T: Copy + Default>(image: &Access, base: *mut u8, taps: Tile, pointers: *mut *const u8) {
    // SAFETY: the caller vouches for the tile and the table. A run of one element needs no spare room.
    unsafe { point_at_runs::<T>(image, base, taps, 1, pointers.cast(), std::ptr::null_mut()) }
}

impl Bound for BoundDepthwise {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        // SAFETY: the caller vouches for the run.
        run.each(self.tasks, &|task, scratch| unsafe { self.task(run, scratch, task) })
    }
}

/// Finishes `Σ_tap pointers[tap, pixel][channel] · weights[tap, channel]` at each pixel and channel.
///
/// An image of bytes has weights and sums in `i32`, and nothing to finish them with.
struct Convolution {
    pixels: usize,
    channels: usize,
    taps: usize,
    pointers: *const *const u8,
    weights: View,
    finish: Finish<f32>,
}

unsafe fn convolve<V: Lanes<Element = f32>>(convolution: &Convolution) {
    /// Pixels that share each load of a weight, and whose sums are independent chains.
    const GROUP: usize = 6;
    let &Convolution { pixels, channels, .. } = convolution;
    // SAFETY: the caller vouches for the convolution.
    V::enable(inlined!(move || unsafe {
        for group in chunks(0..pixels, GROUP) {
            for lanes in chunks(0..channels, V::LANES) {
                if group.len() == GROUP {
                    convolve_group::<V, GROUP>(convolution, group.start, lanes);
                    continue;
                }
                for pixel in group.clone() {
                    convolve_group::<V, 1>(convolution, pixel, lanes.clone());
                }
            }
        }
    }))
}

unsafe fn convolve_bytes<W: Words>(convolution: &Convolution) {
    const GROUP: usize = 4;
    let &Convolution { pixels, channels, taps, pointers, weights, finish: Finish { to, .. } } = convolution;
    let whole = channels - channels % W::Floats::LANES;
    // SAFETY: the caller vouches for the convolution.
    W::enable(inlined!(move || unsafe {
        let image = inlined!(|tap: usize, pixel: usize| pointers.add(tap * pixels + pixel).read());
        for first in (0..pixels).step_by(GROUP) {
            // A short group repeats its last pixel.
            let group: [usize; GROUP] = std::array::from_fn(|i| (first + i).min(pixels - 1));
            for channel in (0..whole).step_by(W::Floats::LANES) {
                let mut sums = [W::splat(0); GROUP];
                for tap in 0..taps {
                    let weight = W::load(weights.at::<i32>(tap, 0).add(channel).cast());
                    for (sum, pixel) in sums.iter_mut().zip(group) {
                        *sum = sum.add_product(W::load_bytes(image(tap, pixel).add(channel)), weight);
                    }
                }
                for (sum, pixel) in sums.into_iter().zip(group) {
                    sum.store(to.at::<i32>(pixel, 0).add(channel));
                }
            }
        }
        for (pixel, channel) in
            (whole..channels).flat_map(|channel| (0..pixels).map(move |pixel| (pixel, channel)))
        {
            let term = |tap| {
                i32::from(image(tap, pixel).add(channel).read()) * weights.at::<i32>(tap, channel).read()
            };
            to.at::<i32>(pixel, channel).write((0..taps).map(term).sum());
        }
    }))
}

#[inline(always)]
unsafe fn convolve_group<V: Lanes<Element = f32>, const GROUP: usize>(
    convolution: &Convolution,
    first: usize,
    lanes: Range<usize>,
) {
    let &Convolution { pixels, taps, pointers, weights, ref finish, .. } = convolution;
    let (channel, count) = (lanes.start, lanes.len());
    let mut sums = [V::zero(); GROUP];
    // SAFETY: the caller vouches for the pixels and channels, and the weights are padded to whole vectors.
    unsafe {
        for tap in 0..taps {
            let weight = V::load(weights.at(tap, channel));
            for (i, sum) in sums.iter_mut().enumerate() {
                let values = pointers.add(tap * pixels + first + i).read().cast::<f32>().add(channel);
                *sum = V::load_first(values, count).mul_add(weight, *sum);
            }
        }
        for addend in finish.addends.iter().flatten() {
            for (i, sum) in sums.iter_mut().enumerate() {
                *sum = sum.add(V::load_first(addend.at::<f32>(first + i, 0).add(channel), count));
            }
        }
        let floor = V::splat(finish.floor.unwrap_or(f32::NEG_INFINITY));
        let ceiling = V::splat(finish.ceiling.unwrap_or(f32::INFINITY));
        for (i, sum) in sums.into_iter().enumerate() {
            sum.at_least(floor)
                .at_most(ceiling)
                .store_first(finish.to.at::<f32>(first + i, 0).add(channel), count);
        }
    }
}
