//! The chain rule on one tile: from its products, to the gradients of those and of the score's other operands.

use std::sync::Arc;

use einfuse_plan::{AttentionGrad, Buffer, Op, Operand, Program, Reg};

use super::HalfInSpace;
use super::reductions::Reductions;
use crate::Error;
use crate::access::Tile;
use crate::attention::bind_code;
use crate::attention::fold::split_score;
use crate::attention::joint::{Joint, as_multiple};
use crate::attention::kernels::{Float, Scores};
use crate::program::fold::Direction;
use crate::program::{Code, Ending, Routine, lower};
use crate::scratch::Scratch;
use crate::simd::Isa;
use crate::step::{Binder, Run};
use crate::view::View;

/// One program for the score and its derivatives, since they share most of their work.
pub(super) struct Derivatives {
    /// A factor of the scores that has moved to the queries.
    pub scale: f64,
    /// A constant factor of the slope, which is left to the stores of the gradients.
    pub factor: f64,
    /// It turns products into scores, or without values into slopes. The rest are the numbers of tiles that it keeps.
    code: Option<Arc<Code>>,
    slope: Option<usize>,
    dropout: Option<usize>,
    /// For each operand that is a matrix, its derivative and its store.
    operands: Vec<(usize, Arc<Code>)>,
}

/// Its tiles have a row for each key and a column for each query.
pub(super) struct Chain {
    routine: Option<Routine>,
    slope: Option<usize>,
    dropout: Option<usize>,
    operands: Vec<(usize, Routine)>,
    reductions: Vec<Reductions>,
}

/// A slope as a constant times one of its values, if any. Constants of an extreme size stay, or the sums might overflow.
fn split_slope(slope: &Program) -> (f64, Option<Reg>) {
    let (mut factor, mut value) = (1.0, slope.insts.len() - 1);
    while let Some((x, by)) =
        as_multiple(slope, value).filter(|(_, by)| (1e-4..1e4).contains(&(factor * by).abs()))
    {
        (factor, value) = (factor * by, x);
    }
    match slope.insts[value].op {
        Op::Const(constant) => (factor * constant.to_f64(), None),
        _ => (factor, Some(value)),
    }
}

impl Derivatives {
    pub fn new(
        kernel: &AttentionGrad,
        operands: &[(Program, Operand)],
        buffers: &[Buffer],
        isa: Isa,
    ) -> Self {
        let (forward, has_values) = (&kernel.forward, kernel.forward.v.is_some());
        // Scores are rounded as they were in the forward pass, whose maximum a softmax subtracts.
        let (scale, score) = split_score(forward, has_values);
        let mut joint = Joint::new(scale);
        let (factor, slope) = if has_values { split_slope(&kernel.slope) } else { (1.0, None) };
        let slope = slope.map(|slope| {
            let values = joint.add(&kernel.slope);
            joint.keep(values[slope])
        });
        let dropout = forward.dropout.as_ref().map(|dropout| joint.keep_last(dropout));
        let operands = operands.iter().map(|(slope, to)| {
            let store = Program::store_product(forward.math.accumulator(), None, to);
            (joint.keep_last(slope), lower(&store, buffers, isa, Ending::Stores))
        });
        let (operands, yielded) =
            (operands.collect(), if has_values { score.as_ref() } else { Some(&kernel.slope) });
        Self { scale, factor, code: joint.lower(yielded, buffers, isa), slope, dropout, operands }
    }
}

impl Chain {
    /// For the work of these halves, shared among so many tasks.
    pub fn new<T: Float>(
        halves: &[HalfInSpace<T>],
        tasks: usize,
        binder: &mut Binder,
    ) -> Result<Self, Error> {
        let (half, space) = halves[halves.len() - 1];
        let (forward, derivatives) = (&half.kernel.forward, &half.derivatives);
        let (scores, queries) =
            (space.with(&forward.batch, &forward.keys, &forward.queries), space.count(&forward.queries));
        let reductions = halves.iter().filter_map(|&(half, space)| {
            Some(half.reductions.as_ref()?.bind(&half.kernel.forward, space, [queries, tasks], binder))
        });
        let (reductions, layout) = (reductions.collect::<Result<_, _>>()?, &mut binder.scratch);
        let operands = derivatives.operands.iter();
        let operands =
            operands.map(|(slope, store)| Ok((*slope, store.bind(scores, Direction::Along, layout)?)));
        Ok(Self {
            operands: operands.collect::<Result<_, Error>>()?,
            routine: bind_code(&derivatives.code, scores, layout)?,
            slope: derivatives.slope,
            dropout: derivatives.dropout,
            reductions,
        })
    }

    /// Runs the programs on a tile's products, and turns those into scores, or without values into slopes.
    pub unsafe fn evaluate<T>(
        &self,
        run: &Run,
        scratch: Scratch,
        tile: Tile,
        products: Scores<T>,
    ) -> Result<(), Error> {
        let view = View::rows(products.start, products.queries);
        // SAFETY: the caller vouches for the tile.
        unsafe {
            self.reductions
                .iter()
                .try_for_each(|reductions| reductions.evaluate::<T>(run, scratch, tile, view))?;
            self.routine.iter().try_for_each(|routine| routine.run_on::<T>(run, scratch, tile, view))
        }
    }

    /// The slopes of the tile just evaluated, if they are neither constant nor in the place of its products.
    pub fn slopes<T>(&self, scratch: Scratch) -> Option<*mut T> {
        Some(self.routine.as_ref()?.kept(scratch, self.slope?))
    }

    pub fn dropout<T>(&self, scratch: Scratch) -> Option<*mut T> {
        Some(self.routine.as_ref()?.kept(scratch, self.dropout?))
    }

    /// Passes the gradient on to the score's operands. `times_grads` multiplies a tile of derivatives by `dS`.
    pub unsafe fn distribute<T: Float>(
        &self,
        run: &Run,
        (task, scratch): (usize, Scratch),
        tile: Tile,
        pitch: usize,
        times_grads: &dyn Fn(*mut T),
    ) -> Result<(), Error> {
        // SAFETY: the tile is the one just evaluated.
        unsafe {
            for ((slope, store), routine) in self.operands.iter().zip(self.routine.iter().cycle()) {
                let slopes = routine.kept(scratch, *slope);
                times_grads(slopes);
                store.run_on::<T>(run, scratch, tile, View::rows(slopes, pitch))?;
            }
            self.reductions
                .iter()
                .try_for_each(|reductions| reductions.add(run, (task, scratch), tile, pitch, times_grads))
        }
    }

    /// Does the tasks' work between clearing their sums and adding those up.
    pub unsafe fn around<T: Float>(
        &self,
        run: &Run,
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        // SAFETY: the caller vouches for the run, and no task is running.
        unsafe {
            self.reductions.iter().for_each(|reductions| reductions.clear(run));
            work()?;
            self.reductions.iter().for_each(|reductions| reductions.finish::<T>(run));
        }
        Ok(())
    }
}
