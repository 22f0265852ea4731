//! What a fold does with its scores: it starts, absorbs a tile at a time, merges parts of the keys, and finishes.
//!
//! ```text
//! fold      keeps for each query                    a tile's weights
//! Softmax   the greatest score m, Σ exp(score − m)  exp(score − m), and earlier sums are scaled when m grows
//! Sum       nothing                                 the scores
//! Max       the greatest score, how many equal it   none
//! ```
//!
//! Any of them also keeps its row sums, and where its greatest score is. The kernels multiply weights by values.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use einfuse_plan::{Attention, Buffer, FoldKind, Func, Op, Operand, Program, RowSum};

use super::joint::Joint;
use super::kernels::{Float, FoldKernels, Greatest, Scores, beats, raise};
use super::sight::Sight;
use super::{BoundAttention, LoadedAttention, bind_code};
use crate::Error;
use crate::access::{Access, Space, Tile};
use crate::multiply::MAX_PANEL;
use crate::program::fold::Direction;
use crate::program::{Code, Ending, Routine, lower};
use crate::scratch::Scratch;
use crate::simd::Isa;
use crate::step::{Binder, Run};
use crate::view::View;

pub(super) struct LoadedFold<T> {
    common: Arc<LoadedAttention<T>>,
    scale: f64,
    /// Turns products into scores, and keeps the terms.
    score: Option<Arc<Code>>,
    /// For each row sum, the number of its terms' tile. The normaliser has none.
    terms: Vec<Option<usize>>,
    /// Multiplies the probabilities by their dropout factors.
    dropout: Option<Arc<Code>>,
    epilogue: Arc<Code>,
}

pub(super) struct Fold<T> {
    pub common: BoundAttention<T>,
    /// A factor of the scores that has moved to the queries, of which there are fewer.
    pub scale: T,
    pub epilogue: Routine,
    kind: FoldKind,
    /// `Across` if a tile has a row for each key.
    direction: Direction,
    kernels: FoldKernels<T>,
    score: Option<Routine>,
    dropout: Option<Routine>,
    row_sums: Vec<BoundSum>,
    row_max: Option<Access>,
    row_log_sum: Option<Access>,
    row_argmax: Option<Access>,
}

struct BoundSum {
    terms: Option<usize>,
    is_weighted: bool,
    to: Access,
}

/// What is known of some queries after some of the keys. Each slice has an element for each lane.
pub(super) struct State<'a, T> {
    winners: &'a mut [usize],
    maxima: &'a mut [T],
    /// In a maximum, these count the ties.
    sums: &'a mut [T],
    /// One row sum after another.
    row_sums: &'a mut [T],
}

/// The factor that moves to the queries, and what is left of the score program.
pub(super) fn split_score(kernel: &Attention, moves_scale: bool) -> (f64, Option<Program>) {
    if moves_scale {
        return (kernel.scale(), kernel.modifier());
    }
    (1.0, kernel.score.insts.last().filter(|last| last.op != Op::Product).map(|_| kernel.score.clone()))
}

impl<T: Float> LoadedFold<T> {
    pub fn new(kernel: &Attention, buffers: &[Buffer], isa: Isa) -> Self {
        // Without values, terms and the gradient's slope need the very product that the score was made from.
        let (scale, score) = split_score(kernel, kernel.v.is_some());
        let mut joint = Joint::new(scale);
        let is_normaliser = |sum: &RowSum| {
            sum.is_weighted
                && matches!(sum.term.insts.last().map(|inst| &inst.op), Some(Op::Const(c)) if c.to_f64() == 1.0)
        };
        let terms = kernel
            .row_sums
            .iter()
            .map(|sum| (!is_normaliser(sum)).then(|| joint.keep_last(&sum.term)))
            .collect();
        let dropout = kernel.dropout.clone().map(times_product);
        Self {
            common: LoadedAttention::new(kernel, true, buffers, isa),
            scale,
            score: joint.lower(score.as_ref(), buffers, isa),
            terms,
            dropout: dropout.map(|dropout| lower(&dropout, buffers, isa, Ending::Yields)),
            epilogue: lower(&kernel.epilogue, buffers, isa, Ending::Stores),
        }
    }
}

fn times_product(mut program: Program) -> Program {
    if let Some(factor) = program.insts.len().checked_sub(1) {
        let product = program.push(program.insts[factor].dtype, Op::Product);
        program.apply(Func::Mul, &[product, factor]);
    }
    program
}

impl<T: Float> Fold<T> {
    pub fn new(
        loaded: &LoadedFold<T>,
        direction: Direction,
        space: Space,
        binder: &mut Binder,
    ) -> Result<Self, Error> {
        let common = BoundAttention::new(&loaded.common, space, binder)?;
        let (LoadedAttention { kernel, arithmetic, .. }, layout) = (&*loaded.common, &mut binder.scratch);
        let (scores, kernels) = match direction {
            Direction::Across => {
                (space.with(&kernel.batch, &kernel.keys, &kernel.queries), arithmetic.across)
            }
            Direction::Along => (space.with(&kernel.batch, &kernel.queries, &kernel.keys), arithmetic.along),
        };
        let rows = space.with(&kernel.batch, &kernel.queries, &kernel.width);
        let result = |to: &Option<Operand>| to.as_ref().map(|to| rows.operand(to)).transpose();
        let row_sums = kernel.row_sums.iter().zip(&loaded.terms).map(|(sum, &terms)| {
            Ok(BoundSum { terms, is_weighted: sum.is_weighted, to: rows.operand(&sum.to)? })
        });
        Ok(Self {
            common,
            scale: T::of(loaded.scale),
            epilogue: loaded.epilogue.bind(rows, Direction::Along, layout)?,
            kind: kernel.fold,
            direction,
            kernels,
            score: bind_code(&loaded.score, scores, layout)?,
            dropout: bind_code(&loaded.dropout, scores, layout)?,
            row_sums: row_sums.collect::<Result<_, Error>>()?,
            row_max: result(&kernel.row_max)?,
            row_log_sum: result(&kernel.row_log_sum)?,
            row_argmax: result(&kernel.row_argmax)?,
        })
    }

    /// The room that a state takes, in words.
    pub fn state_len(&self, lanes: usize) -> usize {
        lanes + ((2 + self.row_sums.len()) * lanes * size_of::<T>()).div_ceil(size_of::<usize>())
    }

    /// The state that lies in some room, which no one else may be using.
    pub unsafe fn state<'a>(&self, room: *mut usize, lanes: usize) -> State<'a, T> {
        // SAFETY: the caller vouches for the room.
        let (winners, numbers) = unsafe {
            let numbers =
                slice::from_raw_parts_mut(room.add(lanes).cast(), (2 + self.row_sums.len()) * lanes);
            (slice::from_raw_parts_mut(room, lanes), numbers)
        };
        let (maxima, rest) = numbers.split_at_mut(lanes);
        let (sums, row_sums) = rest.split_at_mut(lanes);
        State { winners, maxima, sums, row_sums }
    }

    /// The state before any key.
    pub unsafe fn start<'a>(&self, room: *mut usize, lanes: usize) -> State<'a, T> {
        // SAFETY: the caller vouches for the room.
        let state = unsafe {
            room.write_bytes(0, self.state_len(lanes));
            self.state(room, lanes)
        };
        state.maxima.fill(T::of(f64::NEG_INFINITY));
        state
    }

    /// Takes in the products of some keys, which come after all those before, and turns them into weights.
    ///
    /// Gives whether earlier sums of values must be scaled, and if so sets each query's factor.
    #[expect(clippy::too_many_arguments)]
    pub unsafe fn absorb(
        &self,
        run: &Run,
        scratch: Scratch,
        sight: &Sight,
        keys: Range<usize>,
        scores: Scores<T>,
        state: &mut State<T>,
        factors: &mut [T],
    ) -> Result<bool, Error> {
        let (kernels, bands) = (&self.kernels, self.common.masks.bands(sight, &keys));
        let (first, queries, scales) = (keys.start, sight.queries.clone(), self.kind == FoldKind::Softmax);
        let (tile, view) = match self.direction {
            Direction::Across => {
                (Tile::new(sight.batch, keys, queries), View::rows(scores.start, scores.queries))
            }
            Direction::Along => {
                (Tile::new(sight.batch, queries, keys), View::rows(scores.start, scores.keys))
            }
        };
        // SAFETY: the caller vouches for the tile, and those that the program keeps have its shape.
        unsafe {
            let hide =
                |scores, hidden| bands.iter().for_each(|bands| (kernels.hide)(scores, bands, T::of(hidden)));
            self.score.iter().try_for_each(|score| score.run_on::<T>(run, scratch, tile, view))?;
            hide(scores, self.kind.hidden());
            if self.kind == FoldKind::Max || self.row_argmax.is_some() {
                let zeros = [T::default(); MAX_PANEL];
                let mut found = Greatest { maxima: zeros, ties: zeros, firsts: zeros };
                (kernels.greatest)(scores, &mut found);
                for lane in 0..sight.queries.len() {
                    let winner = first + found.firsts[lane].into() as usize;
                    self.challenge(state, lane, found.maxima[lane], found.ties[lane], winner);
                }
            }
            if scales {
                (kernels.softmax)(scores, state.maxima, state.sums, factors);
            }
            for (sum, totals) in self.row_sums.iter().zip(state.row_sums.chunks_mut(state.sums.len())) {
                if scales && sum.is_weighted {
                    totals
                        .iter_mut()
                        .zip(&*factors)
                        .for_each(|(total, &by)| *total = total.times_plus(by, T::default()));
                }
                let Some((number, score)) = sum.terms.zip(self.score.as_ref()) else {
                    (kernels.add_up)(scores, None, totals);
                    continue;
                };
                let terms = Scores { start: score.kept(scratch, number), ..scores };
                hide(terms, 0.0);
                (kernels.add_up)(terms, sum.is_weighted.then_some(scores.start), totals);
            }
            self.dropout.iter().try_for_each(|dropout| dropout.run_on::<T>(run, scratch, tile, view))?;
        }
        Ok(scales)
    }

    /// Sets the greatest score of some later keys against a query's own. A softmax raises its maximum itself.
    fn challenge(&self, state: &mut State<T>, lane: usize, max: T, ties: T, winner: usize) {
        let is_beaten = beats(max, state.maxima[lane]);
        if is_beaten {
            state.winners[lane] = winner;
        }
        if self.kind == FoldKind::Max && is_beaten {
            (state.maxima[lane], state.sums[lane]) = (max, ties);
        } else if self.kind == FoldKind::Max && max == state.maxima[lane] {
            state.sums[lane] = T::of(state.sums[lane].into() + ties.into());
        }
    }

    /// Folds a query's state after some later keys into its own, and gives the factors for their sums of values.
    pub fn merge(&self, state: &mut State<T>, later: &State<T>, lane: usize) -> [T; 2] {
        let (mut max, ones) = (later.maxima[lane], [T::of(1.0); 2]);
        self.challenge(state, lane, max, later.sums[lane], later.winners[lane]);
        let mut factors = ones;
        if self.kind == FoldKind::Softmax {
            factors = [raise(&mut state.maxima[lane], max).1, raise(&mut max, state.maxima[lane]).1];
            state.sums[lane] = mix([state.sums[lane], later.sums[lane]], factors);
        }
        for (number, sum) in self.row_sums.iter().enumerate() {
            let at = number * state.sums.len() + lane;
            let factors = if sum.is_weighted { factors } else { ones };
            state.row_sums[at] = mix([state.row_sums[at], later.row_sums[at]], factors);
        }
        factors
    }

    /// Stores each query's results, and makes its sums of values ready for the epilogue. Their width stands for keys.
    pub unsafe fn finish(&self, run: &Run, sight: &Sight, state: &State<T>, values: Scores<T>) {
        let State { winners, maxima, sums, row_sums } = state;
        let (max, sum) = (|lane: usize| maxima[lane].into(), |lane: usize| sums[lane].into());
        let log_sum = |lane| match (self.kind, max(lane)) {
            // Keys that were skipped are tied with the rest.
            (FoldKind::Max, f64::NEG_INFINITY) => (self.common.keys as f64).ln(),
            (FoldKind::Softmax, f64::INFINITY) => 0.0,
            _ => sum(lane).ln(),
        };
        // SAFETY: the caller vouches for the values, and binding checked the accesses.
        unsafe {
            if self.kind == FoldKind::Softmax {
                let cleared = self.common.loaded.kernel.cleared;
                let otherwise = [f64::NEG_INFINITY, f64::NAN]
                    .map(|max| if cleared.includes(max) { 0.0 } else { f64::NAN });
                (self.kernels.normalize)(values, maxima, sums, otherwise.map(T::of));
            }
            store(run, sight, self.row_max.as_ref(), |lane| maxima[lane]);
            store(run, sight, self.row_log_sum.as_ref(), |lane| T::of(log_sum(lane)));
            store(run, sight, self.row_argmax.as_ref(), |lane| winners[lane] as i64);
            for (row_sum, totals) in self.row_sums.iter().zip(row_sums.chunks(sums.len())) {
                store(run, sight, Some(&row_sum.to), |lane| match self.kind {
                    FoldKind::Softmax if row_sum.is_weighted => {
                        T::of(if max(lane).is_finite() { totals[lane].into() / sum(lane) } else { f64::NAN })
                    }
                    _ => totals[lane],
                });
            }
        }
    }
}

pub(super) fn mix<T: Float>([a, b]: [T; 2], factors: [T; 2]) -> T {
    a.times_plus(factors[0], b.times_plus(factors[1], T::default()))
}

/// Stores a number for each query, if it is asked for.
unsafe fn store<N>(run: &Run, sight: &Sight, to: Option<&Access>, value: impl Fn(usize) -> N) {
    let Some(to) = to else { return };
    for (lane, query) in sight.queries.clone().enumerate() {
        // SAFETY: the caller vouches for the access, and that its buffer holds this type.
        unsafe { to.address::<N>(run.base(to.buffer), sight.batch, query, 0).write_unaligned(value(lane)) };
    }
}
