//! Finishes a loop's totals. Each task leaves its own sums, and they are added in the order of the tasks, so that the
//! result does not depend on which thread took which.

use std::sync::Arc;

use einfuse_plan::{Buffer, DType, Operand, Program, Store};

use crate::Error;
use crate::access::{Space, Tile};
use crate::program::fold::Direction;
use crate::program::{Code, Ending, Routine, lower};
use crate::simd::Isa;
use crate::step::{Binder, Run};
use crate::view::View;

/// For each total, the code that stores it.
pub(crate) struct Totals(Vec<Arc<Code>>);

pub(crate) struct BoundTotals {
    stores: Vec<Routine>,
    columns: usize,
    tasks: usize,
    /// Where each task's sums are in common memory, and the finished sums of one total.
    parts: usize,
    finished: usize,
}

impl Totals {
    pub fn new(totals: &[Store], buffers: &[Buffer], isa: Isa) -> Self {
        let store = |total: &Store| {
            Program::store_product(DType::F32, None, &Operand::new(total.buffer, total.index.clone()))
        };
        Self(totals.iter().map(|total| lower(&store(total), buffers, isa, Ending::Stores)).collect())
    }

    /// `None` if there are no totals.
    pub fn bind(
        &self,
        space: Space,
        tasks: usize,
        binder: &mut Binder,
    ) -> Result<Option<BoundTotals>, Error> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let columns = space.count(space.roles[2]);
        let stores = self.0.iter().map(|code| code.bind(space, Direction::Along, &mut binder.scratch));
        let stores = stores.collect::<Result<_, _>>()?;
        let parts = binder.common.reserve::<f64>(tasks * self.0.len() * columns);
        Ok(Some(BoundTotals {
            stores,
            columns,
            tasks,
            parts,
            finished: binder.common.reserve::<f32>(columns),
        }))
    }
}

impl BoundTotals {
    /// Where a task leaves its sums, one total after another.
    pub fn of_task(&self, run: &Run, task: usize) -> *mut f64 {
        run.common.at::<f64>(self.parts).wrapping_add(task * self.stores.len() * self.columns)
    }

    /// Every task must have left its sums.
    pub unsafe fn finish(&self, run: &Run) -> Result<(), Error> {
        let finished = run.common.at::<f32>(self.finished);
        self.stores.iter().enumerate().try_for_each(|(number, store)| {
            // SAFETY: binding reserved the sums, no task is running, and the tile is the first row.
            unsafe {
                for column in 0..self.columns {
                    let parts = (0..self.tasks)
                        .map(|task| *self.of_task(run, task).add(number * self.columns + column));
                    finished.add(column).write(parts.sum::<f64>() as f32);
                }
                let tile = Tile::new(0, 0..1, 0..self.columns);
                store.run_on::<f32>(run, run.scratch_of(0), tile, View::rows(finished, 0))
            }
        })
    }
}
