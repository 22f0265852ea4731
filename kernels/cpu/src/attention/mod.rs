//! Streamed folds, of which attention is one. They go a tile at a time, so memory does not grow with the scores.
//!
//! What a fold does with its tiles is in [`fold`], and two kernels make them. With many queries, the lanes of a vector
//! are queries ([`panels`]). With a few they are keys, and threads share the keys ([`rows`]).

mod fold;
pub(crate) mod gradient;
mod group;
mod joint;
mod kernels;
pub(crate) mod panels;
pub(crate) mod rows;
mod sight;

use std::sync::Arc;

use einfuse_plan::{Attention, Axis, Buffer, DType, Operand};

use self::fold::{Fold, LoadedFold};
use self::kernels::{Arithmetic, Float};
use self::sight::Masks;
use crate::Error;
use crate::access::Space;
use crate::program::fold::Direction;
use crate::program::{Code, Routine};
use crate::reader::Reader;
use crate::scratch::Layout;
use crate::simd::Isa;
use crate::step::{Binder, Bound, Loaded, Method};

/// Multiplications that are worth handing to another thread.
const TASK_GRAIN: usize = 1 << 15;

/// What a fold and its gradient share.
struct LoadedAttention<T> {
    kernel: Attention,
    /// A gradient that is stored at every score skips no key.
    may_skip: bool,
    visible: Option<Arc<Code>>,
    arithmetic: Arithmetic<T>,
    isa: Isa,
}

pub(crate) fn load(kernel: &Attention, buffers: &[Buffer], isa: Isa) -> Box<dyn Loaded> {
    if kernel.math.accumulator() == DType::F64 {
        Box::new(LoadedFold::<f64>::new(kernel, buffers, isa))
    } else {
        Box::new(LoadedFold::<f32>::new(kernel, buffers, isa))
    }
}

impl<T: Float> LoadedAttention<T> {
    fn new(kernel: &Attention, may_skip: bool, buffers: &[Buffer], isa: Isa) -> Arc<Self> {
        let visible = kernel.visible.as_ref().map(|visible| sight::lower(visible, buffers, isa));
        Arc::new(Self { kernel: kernel.clone(), may_skip, visible, arithmetic: T::arithmetic(isa), isa })
    }
}

impl<T: Float> Loaded for LoadedFold<T> {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        if binder.method == Method::PanelAttention {
            panels::bind(Fold::new(self, Direction::Across, space, binder)?, space, binder)
        } else {
            rows::bind(Fold::new(self, Direction::Along, space, binder)?, space, binder)
        }
    }
}

/// The width of the values, or 0 if there are none.
fn width_of(kernel: &Attention, space: Space) -> usize {
    if kernel.v.is_some() { space.count(&kernel.width) } else { 0 }
}

/// How many tasks the step is worth cutting into.
fn worthwhile_tasks(kernel: &Attention, space: Space) -> usize {
    let scores = space.count(&kernel.batch) * space.count(&kernel.queries) * space.count(&kernel.keys);
    (scores.saturating_mul(space.count(&kernel.depth) + width_of(kernel, space)) / TASK_GRAIN).max(1)
}

/// What all the kernels share, at given sizes.
struct BoundAttention<T> {
    loaded: Arc<LoadedAttention<T>>,
    batches: usize,
    queries: usize,
    keys: usize,
    depth: usize,
    width: usize,
    masks: Masks,
}

impl<T: Float> BoundAttention<T> {
    fn new(loaded: &Arc<LoadedAttention<T>>, space: Space, binder: &mut Binder) -> Result<Self, Error> {
        let kernel = &loaded.kernel;
        Ok(Self {
            loaded: Arc::clone(loaded),
            batches: space.count(&kernel.batch),
            queries: space.count(&kernel.queries),
            keys: space.count(&kernel.keys),
            depth: space.count(&kernel.depth),
            width: width_of(kernel, space),
            masks: Masks::new(loaded, space, binder)?,
        })
    }

    /// A reader of a matrix, in tiles of up to `capacity` elements that have these roles for rows and columns.
    fn reader(
        &self,
        operand: &Operand,
        [rows, columns]: [&[Axis]; 2],
        capacity: usize,
        space: Space,
        layout: &mut Layout,
    ) -> Result<Reader, Error> {
        let LoadedAttention { kernel, isa, .. } = &*self.loaded;
        let space = space.with(&kernel.batch, rows, columns);
        Reader::new(space, operand, kernel.math.accumulator(), *isa, capacity, layout)
    }
}

/// Binds code that has no reductions, if there is any.
fn bind_code(code: &Option<Arc<Code>>, space: Space, layout: &mut Layout) -> Result<Option<Routine>, Error> {
    code.as_ref().map(|code| code.bind(space, Direction::Along, layout)).transpose()
}
