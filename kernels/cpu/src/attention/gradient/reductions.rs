//! The gradients of a score's vectors and tables, where many scores meet at one address.
//!
//! Each task adds into its own copy of every such buffer, in `f64`. The copies are added in the order of the tasks, so
//! the result does not depend on which thread took which.

use std::slice;
use std::sync::Arc;

use einfuse_plan::{Attention, Axis, Buffer, DType, Program, Store};

use crate::Error;
use crate::access::{Access, Map, Piece, Space, Tile};
use crate::attention::joint::Joint;
use crate::attention::kernels::Float;
use crate::program::fold::Direction;
use crate::program::{Code, Routine};
use crate::scratch::Scratch;
use crate::simd::{Isa, Lanes, dispatch, inlined};
use crate::step::{Binder, Run};
use crate::view::View;

/// The sums that are added side by side.
const GROUP: usize = 8;

pub(super) struct LoadedReductions {
    code: Arc<Code>,
    /// The stores and then the totals, each with the number of its tile of terms. Its lookups' positions follow that.
    writes: Vec<(Store, usize)>,
    stores: usize,
    isa: Isa,
}

pub(super) struct Reductions {
    /// It sees a row for each key, and a column for each batch and query.
    routine: Routine,
    targets: Vec<Target>,
    /// How many queries the pass takes each of its batches to have.
    queries: usize,
    tasks: usize,
    isa: Isa,
}

struct Target {
    /// Its elements have the size of a copy's.
    access: Access,
    terms: usize,
    /// Extents and strides.
    lookups: Vec<(i64, i64)>,
    /// For a total, which replaces what its buffer holds: where its elements are, and their number.
    total: Option<(Map, usize)>,
    len: usize,
    /// Where the tasks' copies are in common memory.
    copies: usize,
}

impl LoadedReductions {
    /// `None` if the program writes nothing. A tile's products have been multiplied by `scale`.
    pub fn new(program: &Program, scale: f64, buffers: &[Buffer], isa: Isa) -> Option<Self> {
        program.writes().next()?;
        let mut joint = Joint::new(scale);
        let values = joint.add(program);
        let mut keep = |store: &Store| {
            let terms = joint.keep(values[store.value]);
            store.lookups.iter().for_each(|lookup| _ = joint.keep(values[lookup.position]));
            terms
        };
        let writes = program.writes().map(|store| (store.clone(), keep(store))).collect();
        Some(Self { code: joint.lower(None, buffers, isa)?, writes, stores: program.stores.len(), isa })
    }

    pub fn bind(
        &self,
        forward: &Attention,
        space: Space,
        [queries, tasks]: [usize; 2],
        binder: &mut Binder,
    ) -> Result<Reductions, Error> {
        let columns = [&forward.batch[..], &forward.queries].concat();
        let space = space.with(&[], &forward.keys, &columns);
        let target = |(number, (store, terms)): (usize, &(Store, usize))| {
            let Buffer { name, dtype, len, .. } = &space.buffers[store.buffer];
            let sum: DType = forward.math.accumulator();
            if *dtype != sum {
                return Err(Error::InvalidPlan(format!("`{name}` cannot hold sums in {sum}")));
            }
            let lookups = store.lookups.iter().map(|lookup| (&lookup.extent, &lookup.stride));
            let (access, lookups) = space.looked_up(store.buffer, &store.index, &[], lookups)?;
            let (axes, len): (Vec<Axis>, _) = (store.index.axes().collect(), space.eval(len) as usize);
            let total = (number >= self.stores)
                .then(|| (space.with(&[], &axes, &[]).map(&store.index), space.count(&axes)));
            let (access, copies) =
                (Access { size: size_of::<f64>(), ..access }, binder.common.reserve::<f64>(tasks * len));
            Ok(Target { access, terms: *terms, lookups, total, len, copies })
        };
        let targets = self.writes.iter().enumerate().map(target).collect::<Result<_, _>>()?;
        let routine = self.code.bind(space, Direction::Along, &mut binder.scratch)?;
        Ok(Reductions { routine, targets, queries, tasks, isa: self.isa })
    }
}

impl Target {
    fn copy(&self, run: &Run, task: usize) -> *mut f64 {
        run.common.at::<f64>(self.copies).wrapping_add(task * self.len)
    }
}

impl Reductions {
    fn flat(&self, tile: Tile) -> Tile {
        Tile { outer: 0, column: tile.outer * self.queries + tile.column, ..tile }
    }

    pub unsafe fn clear(&self, run: &Run) {
        // SAFETY: binding reserved the copies.
        self.targets
            .iter()
            .for_each(|target| unsafe { target.copy(run, 0).write_bytes(0, self.tasks * target.len) });
    }

    pub unsafe fn evaluate<T>(
        &self,
        run: &Run,
        scratch: Scratch,
        tile: Tile,
        products: View,
    ) -> Result<(), Error> {
        // SAFETY: the caller vouches for the tile.
        unsafe { self.routine.run_on::<T>(run, scratch, self.flat(tile), products) }
    }

    /// Adds the terms of the tile just evaluated to a task's copies, once `times_grads` has had them.
    pub unsafe fn add<T: Float>(
        &self,
        run: &Run,
        (task, scratch): (usize, Scratch),
        tile: Tile,
        pitch: usize,
        times_grads: &dyn Fn(*mut T),
    ) -> Result<(), Error> {
        let (tile, mut outcome) = (self.flat(tile), Ok(()));
        for target in &self.targets {
            times_grads(self.routine.kept(scratch, target.terms));
            target.access.pieces(target.copy(run, task).cast(), tile, &mut |Piece { rows, columns, view }| {
                let (Some(to), size) = (view, [rows.len(), columns.len()]) else { return };
                let kept = |number: usize, bytes: usize| {
                    View::rows(self.routine.kept::<u8>(scratch, target.terms + number), pitch).from(rows.start, columns.start, bytes)
                };
                let terms = kept(0, size_of::<T>());
                // SAFETY: binding checked the farthest addresses, and the copy is this task's.
                unsafe {
                    if target.lookups.is_empty() {
                        dispatch!(self.isa, V => V::enable(inlined!(|| accumulate::<T>(to, terms, size))));
                    } else if let Err((position, extent)) =
                        scatter::<T>(to, terms, size, &target.lookups, |i| kept(1 + i, size_of::<i64>()))
                    {
                        let buffer = run.buffers[target.access.buffer].name;
                        outcome = Err(Error::Lookup { buffer, position, extent, place: String::new() });
                    }
                }
            });
        }
        outcome
    }

    /// Adds up the copies, when every task is done.
    pub unsafe fn finish<T: Float>(&self, run: &Run) {
        for target in &self.targets {
            let buffer = run.base(target.access.buffer).cast::<T>();
            // SAFETY: binding checked the addresses and the buffer's type.
            unsafe {
                let sum =
                    |at: usize| (0..self.tasks).map(|task| *target.copy(run, task).add(at)).sum::<f64>();
                if let Some((map, count)) = &target.total {
                    let places = (0..*count).map(|row| map.patch(0, row, 0).value as usize);
                    places.for_each(|at| buffer.add(at).write_unaligned(T::of(sum(at))));
                } else {
                    for at in 0..target.len {
                        buffer
                            .add(at)
                            .write_unaligned(T::of(buffer.add(at).read_unaligned().into() + sum(at)));
                    }
                }
            }
        }
    }
}

/// Adds terms with contiguous rows to sums in `f64`, whose strides may make them meet.
#[inline(always)]
unsafe fn accumulate<T: Float>(to: View, terms: View, [rows, columns]: [usize; 2]) {
    // Along a diagonal, rows a whole group apart load just what was stored, and so need not wait for the cache.
    for first in 0..GROUP.min(rows) {
        for row in (first..rows).step_by(GROUP) {
            // SAFETY: the caller vouches for both rectangles.
            unsafe {
                let (sums, terms) =
                    (to.at::<f64>(row, 0), slice::from_raw_parts(terms.at::<T>(row, 0), columns));
                match to.column {
                    0 => {
                        let ((groups, rest), mut chains) = (terms.as_chunks::<GROUP>(), [0.0; GROUP]);
                        for group in groups {
                            chains.iter_mut().zip(group).for_each(|(chain, &term)| *chain += term.into());
                        }
                        *sums +=
                            chains.iter().sum::<f64>() + rest.iter().map(|&term| term.into()).sum::<f64>();
                    }
                    1 => {
                        for (sum, &term) in slice::from_raw_parts_mut(sums, columns).iter_mut().zip(terms) {
                            *sum += term.into();
                        }
                    }
                    step => (0..).zip(terms).for_each(|(i, &term)| *sums.offset(i * step) += term.into()),
                }
            }
        }
    }
}

/// The same through lookups, of which `positions` gives each one's tile. Fails with a position and its extent.
unsafe fn scatter<T: Float>(
    to: View,
    terms: View,
    [rows, columns]: [usize; 2],
    lookups: &[(i64, i64)],
    positions: impl Fn(usize) -> View,
) -> Result<(), (i64, i64)> {
    for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
        let mut sum = to.at::<f64>(row, column);
        // SAFETY: the caller vouches for the rectangles, and for any address that positions in range reach.
        unsafe {
            for (i, &(extent, stride)) in lookups.iter().enumerate() {
                let position = *positions(i).at::<i64>(row, column);
                if !(-extent..extent).contains(&position) {
                    return Err((position, extent));
                }
                sum = sum.wrapping_offset(
                    (if position < 0 { position + extent } else { position } * stride) as isize,
                );
            }
            *sum += (*terms.at::<T>(row, column)).into();
        }
    }
    Ok(())
}
