//! Orders a row's program into passes over the columns: one for each round of reductions, and one to store what the last
//! round leads to.

use einfuse_plan::{Axis, Loop, Op, Store};

pub(super) struct Levels {
    /// By value: whether it changes along the columns.
    pub varies: Vec<bool>,
    /// By value: how many passes must end before it is known.
    pub level: Vec<usize>,
    /// By value: whether it is a maximum that is found together with its `SumExp`.
    pub online: Vec<bool>,
    /// The passes that fold. Pass `n` finds the reductions of level `n + 1`.
    pub rounds: usize,
    /// All the passes, which is one more if something along the columns waits for the last round.
    pub passes: usize,
    columns: Vec<Axis>,
    is_held: bool,
}

impl Levels {
    pub fn new(kernel: &Loop, is_held: bool) -> Self {
        let (program, columns) = (&kernel.program, kernel.columns.clone());
        let (mut level, mut online) = (Vec::<usize>::new(), vec![false; program.insts.len()]);
        for inst in &program.insts {
            let latest = inst.op.args().iter().map(|&arg| level[arg]).max().unwrap_or(0);
            level.push(match inst.op {
                // A second pass over registers costs less than rescaling the sum, and one over memory more.
                Op::SumExp { max, .. } if !is_held => {
                    online[max] = true;
                    level[max]
                }
                _ => latest + usize::from(inst.op.is_reduction()),
            });
        }
        let (varies, rounds) = (program.varies_along(&columns), level.iter().copied().max().unwrap_or(0));
        let levels = Self { varies, level, online, rounds, passes: rounds, columns, is_held };
        let stores = program.stores.iter().filter_map(|store| levels.pass_of(store));
        let last = stores.chain(program.totals.iter().map(|total| levels.level[total.value])).max();
        Self { passes: last.map_or(rounds, |last| rounds.max(last + 1)), ..levels }
    }

    /// The pass that makes a store, unless it is made once a row. A row in memory is stored by the first pass that can,
    /// which may save reading it again. A held one is stored last, since no load moves above a store.
    pub fn pass_of(&self, store: &Store) -> Option<usize> {
        let values = || store.lookups.iter().map(|lookup| lookup.position).chain([store.value]);
        let is_by_column = values().any(|reg| self.varies[reg])
            || self.columns.iter().any(|&axis| store.index.varies_along(axis));
        let earliest = values().map(|reg| self.level[reg]).max();
        is_by_column.then(|| earliest.filter(|_| !self.is_held).unwrap_or(self.rounds))
    }
}
