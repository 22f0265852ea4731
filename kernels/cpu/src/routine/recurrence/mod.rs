//! Recurrences.
//!
//! A *chain* is some rows of the batch in one direction, and depends on no other. A *team* of threads takes its chains
//! in turn, and each of its threads has a *share* of the hidden units. A *tick* is one stage of one frame.

mod cell;
mod lockstep;
mod weights;

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use einfuse_plan::{BufferId, DType, Recurrence, RecurrenceOperands, Term};

use self::cell::{Code, Room, TILE};
use self::lockstep::{Counter, in_lockstep};
use self::weights::Weights;
use crate::Error;
use crate::access::{Space, chunks, share};
use crate::matmul::packed::Loader;
use crate::multiply::MAX_PANEL;
use crate::reader::Reader;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::simd::portable::{Portable, Ring};
use crate::simd::{Lanes, dispatch};
use crate::step::{Binder, Bound, Loaded, Run};
use crate::view::{Copier, View, copier};

/// The units whose products are found before their cells are run. It is a multiple of every panel.
const BLOCK: usize = 2 * MAX_PANEL;
/// The most rows in a chain, so that their states stay in the second-level cache.
const MOST_ROWS: usize = 72;
/// Weights up to this size are at home in any core's own cache.
const CACHED_WEIGHTS: usize = 1 << 16;
/// The multiply-adds that repay waking a thread, and those that repay its keeping step for one tick.
const TASK_GRAIN: usize = 1 << 19;
const TICK_GRAIN: usize = 3 << 14;

/// How the work is divided.
#[derive(Clone, Copy)]
struct Split {
    /// The chains in each direction.
    groups: usize,
    teams: usize,
    shares: usize,
}

impl Split {
    fn new(recurrence: &Recurrence, space: Space, threads: usize) -> Self {
        let (frames, batch) = (space.extents[0], space.extents[1]);
        let (hidden, directions) = (recurrence.units(), recurrence.directions.len());
        let weights = recurrence.gates() * hidden * hidden;
        // One row takes as long as two, since it waits for its weights.
        let work = |rows: usize| weights.saturating_mul(rows.max(2));
        let threads = threads.min(work(batch).saturating_mul(frames * directions) / TASK_GRAIN).max(1);
        let shares_for = |rows: usize, threads: usize| {
            let worthwhile = work(rows) / recurrence.stages().len() / TICK_GRAIN;
            threads.min(worthwhile).min(hidden.div_ceil(MAX_PANEL)).max(1)
        };
        // Teams need not keep step, but each reads all the weights. So large weights are first divided into shares.
        let sharers = if weights > CACHED_WEIGHTS { shares_for(batch, threads) } else { 1 };
        let teams = (threads / sharers).min(directions * batch);
        let even = if teams.is_multiple_of(directions) { teams / directions } else { teams };
        let groups = batch.div_ceil(MOST_ROWS).next_multiple_of(even).min(batch);
        Self { groups, teams, shares: shares_for(batch / groups, threads / teams) }
    }
}

pub(super) fn tasks(recurrence: &Recurrence, space: Space, threads: usize) -> usize {
    let Split { teams, shares, .. } = Split::new(recurrence, space, threads);
    teams * shares
}

pub(super) fn load(
    recurrence: &Recurrence,
    inputs: &[BufferId],
    output: BufferId,
    loader: &mut Loader,
) -> Result<Box<dyn Loaded>, Error> {
    match loader.buffers[output].dtype {
        DType::F64 => Layer::load::<Portable<f64>>(recurrence, inputs, output, loader),
        _ => dispatch!(loader.isa, V => Layer::load::<V>(recurrence, inputs, output, loader)),
    }
}

struct Layer<T> {
    recurrence: Recurrence,
    operands: RecurrenceOperands<BufferId>,
    output: BufferId,
    weights: Weights<T>,
    /// By direction and stage.
    code: Vec<Vec<Code<T>>>,
    copy: Copier,
}

impl<T: Ring> Layer<T> {
    fn load<V: Lanes<Element = T>>(
        recurrence: &Recurrence,
        inputs: &[BufferId],
        output: BufferId,
        loader: &mut Loader,
    ) -> Result<Box<dyn Loaded>, Error> {
        let (operands, dtype, isa) = (recurrence.named(inputs), loader.buffers[output].dtype, loader.isa);
        if recurrence.weights.computed() != dtype {
            return Err(Error::InvalidPlan(format!("recurrent weights cannot be summed in {dtype}")));
        }
        let shape = [recurrence.directions.len() * recurrence.gates(), recurrence.units()];
        let weights = Weights::new::<V>(operands.weights, shape, loader)?;
        let cells = recurrence.directions.iter().map(|direction| direction.cell.iter());
        let code = cells.map(|cell| cell.map(|stage| Code::new(stage, dtype, isa)).collect()).collect();
        let copy = copier(isa, dtype.size());
        Ok(Box::new(Arc::new(Self { recurrence: recurrence.clone(), operands, output, weights, code, copy })))
    }
}

impl<T: Ring> Loaded for Arc<Layer<T>> {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let Layer { recurrence, weights, code, .. } = &**self;
        let split = Split::new(recurrence, space, binder.threads);
        let (frames, batch, hidden) = (space.extents[0], space.extents[1], recurrence.units());
        let (rows, Binder { scratch, common, .. }) = (batch.div_ceil(split.groups), binder);
        let packing = match weights.packed {
            Some(_) => None,
            None => Some((
                weights.reader(space.buffers, space.size, scratch)?,
                common.reserve::<T>(weights.len()),
            )),
        };
        let terms = code.iter().flatten().map(|code| code.stage.terms.len()).max().unwrap_or(0);
        // A line between rows keeps them out of each other's cache sets.
        let line = CACHE_LINE / size_of::<T>();
        let pitch = hidden.next_multiple_of(line) + line;
        Ok(Box::new(BoundLayer {
            layer: Arc::clone(self),
            frames,
            batch,
            hidden,
            split,
            packing,
            counters: common.reserve::<Counter>(split.teams * (split.shares + 1)),
            states: common.reserve::<T>(split.teams * 2 * recurrence.states() * rows * pitch),
            state_shape: [recurrence.states(), rows, pitch],
            products: scratch.reserve::<T>(rows * (recurrence.gates() * BLOCK + line)),
            room: Room::reserve::<T>(terms, scratch),
        }))
    }
}

struct BoundLayer<T> {
    layer: Arc<Layer<T>>,
    frames: usize,
    batch: usize,
    hidden: usize,
    split: Split,
    // In common memory.
    packing: Option<(Reader, usize)>,
    counters: usize,
    /// Each team has two sets. A tick reads one and writes the other.
    states: usize,
    state_shape: [usize; 3],
    // In scratch memory.
    products: usize,
    room: Room,
}

/// One tick of one chain.
struct Tick {
    team: usize,
    direction: usize,
    rows: Range<usize>,
    /// Counted from the chain's first.
    number: usize,
}

impl<T: Ring> Bound for BoundLayer<T> {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        let (Layer { recurrence, weights, .. }, Split { groups, teams, shares }) = (&*self.layer, self.split);
        if let Some((reader, packed)) = &self.packing {
            run.each(weights.matrices, &|matrix, scratch| {
                // SAFETY: the buffer's length was checked, and binding reserved the rest.
                unsafe {
                    weights.pack(reader, run.base(weights.buffer), matrix, run.common.at(*packed), scratch)
                };
                Ok(())
            })?;
        }
        let (counters, count) = (run.common.at::<Counter>(self.counters), teams * (shares + 1));
        // SAFETY: binding reserved the counters, on a cache line.
        let counters = unsafe {
            counters.write_bytes(0, count);
            slice::from_raw_parts(counters, count)
        };
        let ticks = self.frames * recurrence.stages().len();
        run.each(teams * shares, &|task, scratch| {
            let (team, own) = (task / shares, task % shares);
            let chains = share(recurrence.directions.len() * groups, teams, team);
            let panels = self.hidden.div_ceil(weights.panel());
            in_lockstep(
                &counters[team * (shares + 1)..][..=shares],
                own,
                chains.len() * ticks,
                |tick, part| {
                    let chain = chains.start + tick / ticks;
                    let rows = share(self.batch, groups, chain % groups);
                    let tick = Tick { team, direction: chain / groups, rows, number: tick % ticks };
                    let panels = share(panels, shares, part);
                    let units = panels.start * weights.panel()..self.hidden.min(panels.end * weights.panel());
                    // SAFETY: the caller vouches for the run, and shares write only their own units.
                    unsafe { self.advance(run, scratch, &tick, units) };
                },
            );
            Ok(())
        })
    }
}

impl<T: Ring> BoundLayer<T> {
    /// One of a chain's states, after so many ticks. It starts in an operand, and ends in the result.
    #[inline(always)]
    fn state(&self, run: &Run, tick: &Tick, ticks: usize, state: usize) -> View {
        let Layer { recurrence, operands, output, .. } = &*self.layer;
        let own = |all: *mut u8, earlier_rows: usize| {
            let row = earlier_rows + tick.direction * self.batch + tick.rows.start;
            View::rows(all.cast::<T>().wrapping_add(row * self.hidden), self.hidden)
        };
        if ticks == 0 {
            return own(run.base(operands.initial[state]), 0);
        }
        if ticks == self.frames * recurrence.stages().len() {
            return own(run.base(*output), (self.frames + state) * recurrence.directions.len() * self.batch);
        }
        let [states, rows, pitch] = self.state_shape;
        let offset = ((2 * tick.team + ticks % 2) * states + state) * rows * pitch;
        View::rows(run.common.at::<T>(self.states).wrapping_add(offset), pitch)
    }

    /// Does a tick for some units.
    unsafe fn advance(&self, run: &Run, scratch: Scratch, tick: &Tick, units: Range<usize>) {
        let (Layer { recurrence, operands, output, weights, code, copy }, hidden) =
            (&*self.layer, self.hidden);
        let (gates, directions, size) = (recurrence.gates(), code.len(), size_of::<T>());
        let stages = &code[tick.direction];
        let (count, number) = (tick.number / stages.len(), tick.number % stages.len());
        let (code, stage, ends_frame) = (&stages[number], &stages[number].stage, number + 1 == stages.len());
        let frame =
            if recurrence.directions[tick.direction].is_reversed { self.frames - 1 - count } else { count };
        // Weights that overflow a cache would all miss if they were always read in one order.
        let is_backwards = count % 2 == 1;

        let of_frame = |buffer: BufferId, width: usize| {
            let place = (frame * self.batch + tick.rows.start) * directions + tick.direction;
            View::rows(run.base(buffer).cast::<T>().wrapping_add(place * width), directions * width)
        };
        let inputs = of_frame(operands.inputs, gates * hidden).from(0, stage.gates.start * hidden, size);
        let outputs = of_frame(*output, hidden);
        let [before, after] =
            [0, 1].map(|later| move |state| self.state(run, tick, tick.number + later, state));
        let parameters = operands.parameters.map_or(std::ptr::null(), |buffer| run.base(buffer).cast::<T>());
        let parameters =
            View::rows(parameters, 0).from(0, tick.direction * recurrence.parameters * hidden, size);
        let products = View::rows(scratch.at::<T>(self.products), gates * BLOCK + CACHE_LINE / size);
        let packed = match (&weights.packed, &self.packing) {
            (_, Some((_, packed))) => run.common.at::<T>(*packed).cast_const(),
            (packed, None) => packed.as_ref().expect("loading packed them").as_ptr().cast(),
        };

        // SAFETY: the buffers have the recurrence's lengths, and binding reserved the rest for the longest chain.
        unsafe {
            let length = |row: usize, lengths| run.base(lengths).cast::<i32>().add(row).read_unaligned();
            let is_live = |row: &usize| {
                operands
                    .lengths
                    .is_none_or(|lengths| (frame as i64) < length(tick.rows.start + row, lengths).into())
            };
            let mut all = 0..tick.rows.len();
            let live = all.find(is_live).map_or(0..0, |first| first..all.rfind(is_live).unwrap_or(first) + 1);
            let blocks = if live.is_empty() { 0 } else { units.len().div_ceil(BLOCK) };
            for block in in_turn(0..blocks, is_backwards) {
                let first = units.start + block * BLOCK;
                let block = first..units.end.min(first + BLOCK);
                for gate in in_turn(0..stage.gates.len(), is_backwards) {
                    let matrix = tick.direction * gates + stage.gates.start + gate;
                    let states = (before(0).from(live.start, 0, size), live.len());
                    let sums = products.from(live.start, gate * BLOCK, size);
                    let inputs = inputs.from(live.start, gate * hidden + first, size);
                    weights.multiply(packed, (matrix, block.clone()), states, (sums, inputs), is_backwards);
                }
                for rows in chunks(live.clone(), TILE >> block.len().next_power_of_two().ilog2()) {
                    let tile = |view: View, offset: usize| view.from(rows.start, offset + first, size);
                    let operand = |term: &Term| match *term {
                        Term::Input(gate) => tile(inputs, gate * hidden),
                        Term::Product(gate) => products.from(rows.start, gate * BLOCK, size),
                        Term::State(state) => tile(before(state), 0),
                        Term::Parameter(number) => tile(parameters, number * hidden),
                        Term::Const(_) | Term::Apply(..) => unreachable!("these are computed"),
                    };
                    code.run((scratch, self.room), [rows.len(), block.len()], operand, |state| {
                        tile(after(state), 0)
                    });
                    if ends_frame {
                        copy(tile(outputs, 0), tile(after(0), 0), rows.len(), block.len());
                    }
                }
            }
            for row in (0..tick.rows.len()).filter(|row| !is_live(row)) {
                let own = |view: View| view.from(row, units.start, size);
                (0..recurrence.carried())
                    .for_each(|state| copy(own(after(state)), own(before(state)), 1, units.len()));
                outputs.at::<T>(row, units.start).cast::<u8>().write_bytes(0, units.len() * size);
            }
        }
    }
}

/// A range from its start, or from its end.
fn in_turn(range: Range<usize>, is_backwards: bool) -> impl Iterator<Item = usize> {
    range.clone().map(move |n| if is_backwards { range.start + range.end - 1 - n } else { n })
}
