//! Attention in tiles with an online softmax, so that memory does not grow with the square of the sequence.
//!
//! There are two kernels. With many queries, the lanes of a vector are queries ([`panels`]). With a few, or
//! in `f64`, they are keys, and threads share the keys ([`rows`]).

pub(crate) mod gradient;
pub(crate) mod panels;
pub(crate) mod rows;
mod softmax;

use std::ops::Range;
use std::sync::Arc;

use einfuse_plan::{Attention, Buffer, DType, Func, Op, Program};

use self::softmax::{Float, RowKernels};
use crate::Error;
use crate::access::{Access, Map, Space, Tile};
use crate::multiply::Multiplier;
use crate::program::fold::Direction;
use crate::program::{Code, Ending, Routine, lower};
use crate::scratch::Layout;
use crate::simd::portable::Portable;
use crate::simd::{Isa, dispatch};
use crate::step::{Binder, Bound, Loaded, Method, Run};

/// Multiplications that are worth handing to another thread.
const TASK_GRAIN: usize = 1 << 15;

struct LoadedAttention<T> {
    kernel: Attention,
    /// A factor of the scores that has moved to the queries, of which there are fewer.
    scale: T,
    /// What is left of the score program, if anything.
    score: Option<Arc<Code>>,
    /// Multiplies the probabilities by their dropout factors.
    dropout: Option<Arc<Code>>,
    epilogue: Arc<Code>,
    multiplier: Multiplier<T>,
    kernels: RowKernels<T>,
    isa: Isa,
}

pub(crate) fn load(kernel: &Attention, buffers: &[Buffer], isa: Isa) -> Box<dyn Loaded> {
    if kernel.math.accumulator() == DType::F64 {
        Box::new(LoadedAttention::new(
            kernel,
            buffers,
            isa,
            Multiplier::new::<Portable<f64>>(),
            RowKernels::of_doubles(),
        ))
    } else {
        let (multiplier, kernels) = dispatch!(isa, V => (Multiplier::new::<V>(), RowKernels::new::<V>()));
        Box::new(LoadedAttention::new(kernel, buffers, isa, multiplier, kernels))
    }
}

impl<T: Float> LoadedAttention<T> {
    fn new(
        kernel: &Attention,
        buffers: &[Buffer],
        isa: Isa,
        multiplier: Multiplier<T>,
        kernels: RowKernels<T>,
    ) -> Arc<Self> {
        let score = kernel.modifier().map(|modifier| lower(&modifier, buffers, isa, Ending::Yields));
        let dropout = kernel.dropout.clone().map(times_product);
        let dropout = dropout.map(|dropout| lower(&dropout, buffers, isa, Ending::Yields));
        let epilogue = lower(&kernel.epilogue, buffers, isa, Ending::Stores);
        Arc::new(Self {
            kernel: kernel.clone(),
            scale: T::of(kernel.scale()),
            score,
            dropout,
            epilogue,
            multiplier,
            kernels,
            isa,
        })
    }
}

fn times_product(mut program: Program) -> Program {
    if let Some(factor) = program.insts.len().checked_sub(1) {
        let dtype = program.insts[factor].dtype;
        let product = program.push(dtype, Op::Product);
        program.push(dtype, Op::Apply(Func::Mul, [product, factor][..].into()));
    }
    program
}

impl Loaded for Arc<LoadedAttention<f32>> {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let common = BoundAttention::new(self, space, &mut binder.scratch)?;
        if binder.method == Method::PanelAttention {
            panels::bind(common, space, binder)
        } else {
            rows::bind(common, space, binder)
        }
    }
}

impl Loaded for Arc<LoadedAttention<f64>> {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        rows::bind(BoundAttention::new(self, space, &mut binder.scratch)?, space, binder)
    }
}

/// How many tasks the step is worth cutting into.
fn worthwhile_tasks(kernel: &Attention, space: Space) -> usize {
    let scores = space.count(&kernel.batch) * space.count(&kernel.queries) * space.count(&kernel.keys);
    (scores.saturating_mul(space.count(&kernel.depth) + space.count(&kernel.width)) / TASK_GRAIN).max(1)
}

/// What both kernels share, at given sizes.
struct BoundAttention<T> {
    loaded: Arc<LoadedAttention<T>>,
    batches: usize,
    queries: usize,
    keys: usize,
    depth: usize,
    width: usize,
    // These are seen from the batch and the queries.
    band: [Option<Map>; 2],
    key_range: Option<[Access; 2]>,
    statistics: [Option<Access>; 2],
    epilogue: Routine,
}

impl<T: Float> BoundAttention<T> {
    fn new(loaded: &Arc<LoadedAttention<T>>, space: Space, layout: &mut Layout) -> Result<Self, Error> {
        let kernel = &loaded.kernel;
        let space = space.with(&kernel.batch, &kernel.queries, &kernel.width);
        let band = kernel.band.as_ref().map_or([&None, &None], |band| [&band.first, &band.last]);
        let key_range = kernel
            .key_range
            .as_ref()
            .map(|range| Ok([space.operand(&range.first)?, space.operand(&range.last)?]));
        let [max, log_sum] = [&kernel.row_max, &kernel.row_log_sum]
            .map(|to| to.as_ref().map(|to| space.operand(to)).transpose());
        Ok(Self {
            loaded: Arc::clone(loaded),
            batches: space.count(&kernel.batch),
            queries: space.count(&kernel.queries),
            keys: space.count(&kernel.keys),
            depth: space.count(&kernel.depth),
            width: space.count(&kernel.width),
            band: band.map(|end| end.as_ref().map(|end| space.map(end))),
            key_range: key_range.transpose()?,
            statistics: [max?, log_sum?],
            epilogue: loaded.epilogue.bind(space, Direction::Along, layout)?,
        })
    }

    /// The keys that a query's band holds.
    fn band_of(&self, batch: usize, query: usize) -> Range<usize> {
        let [first, last] =
            self.band.each_ref().map(|end| end.as_ref().map(|end| end.patch(batch, query, 0).value));
        let clamp = |key: isize| key.clamp(0, self.keys as isize) as usize;
        let start = first.map_or(0, clamp);
        start..last.map_or(self.keys, |last| clamp(last.saturating_add(1))).max(start)
    }

    /// The keys that any of the queries needs.
    unsafe fn keys_seen(&self, run: &Run, batch: usize, queries: Range<usize>) -> Range<usize> {
        if self.key_range.is_none() && self.band.iter().all(Option::is_none) {
            return 0..self.keys;
        }
        let seen = |query| {
            let band = self.band_of(batch, query);
            let Some(ends) = &self.key_range else { return band };
            // SAFETY: binding checked the accesses.
            let [first, last] = ends.each_ref().map(|end| unsafe {
                end.address::<i32>(run.base(end.buffer), batch, query, 0).read_unaligned()
            });
            band.start.max(first.max(0) as usize)..band.end.min(last.max(0) as usize + 1)
        };
        let ranges = self.key_range.iter().flatten().map(|end| end.varies.0);
        let varies = self.band.iter().flatten().map(|end| end.varies().0).chain(ranges).any(|varies| varies);
        queries
            .take(if varies { usize::MAX } else { 1 })
            .map(seen)
            .filter(|keys| !keys.is_empty())
            .reduce(hull)
            .unwrap_or(0..0)
    }

    /// The result in a row whose greatest score is not finite.
    fn no_softmax(&self, max: T) -> T {
        T::of(if self.loaded.kernel.cleared.includes(max.into()) { 0.0 } else { f64::NAN })
    }

    /// Stores what the backward pass needs of each of a tile's queries, if it is asked for.
    unsafe fn store_statistics(&self, run: &Run, tile: Tile, maxima: &[T], sums: &[T]) {
        let max = |row: usize| maxima[row];
        let log_sum =
            |row: usize| T::of(if maxima[row].into() == f64::INFINITY { 0.0 } else { sums[row].into().ln() });
        for (to, value) in self.statistics.iter().zip([&max as &dyn Fn(usize) -> T, &log_sum]) {
            let Some(to) = to else { continue };
            for row in 0..tile.rows {
                let address = to.address::<T>(run.base(to.buffer), tile.outer, tile.row + row, 0);
                // SAFETY: binding checked the access.
                unsafe { address.write_unaligned(value(row)) };
            }
        }
    }
}

fn hull(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    a.start.min(b.start)..a.end.max(b.end)
}
