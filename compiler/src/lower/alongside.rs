//! Joins work to a generated kernel with as many points, when no node that both read in full matches their loops.
//!
//! | Work | Joins | As in |
//! |---|---|---|
//! | Any that reads a value for each row | The row kernel that makes those | A loss's gradient; a softmax of a slice |
//! | A reduction | The same one of another slice of its operand | The gradients of the biases of Q, K and V |
//! | A conversion of an input | Other such conversions | Weights under autocast |

use einfuse_ir::{NodeId, Op};
use einfuse_plan::{self as plan, Affine, Func};

use super::Lowering;
use super::code::PROGRAM_LIMIT;
use super::group::{Group, Kind};
use super::loops::{Job, Task};
use crate::uses::converts_input;

/// Each conversion keeps a vector in registers, so more than this would cost a GPU its occupancy.
const MOST_CONVERSIONS: usize = 8;

impl<'g> Lowering<'g> {
    /// A step, and that step with the task done in the step's own order. `alone` is the task as a step by itself.
    pub(super) fn join_alongside(
        &self,
        task: &Task,
        alone: &Group,
        producer: Option<usize>,
    ) -> Option<(usize, Group<'g>)> {
        let join = |home: usize| Some((home, self.join_in_order(task, home)?));
        match task.job {
            Job::Pointwise(id) | Job::Piece { piece: id, .. } if converts_input(self.graph, id) => {
                (0..self.groups.len()).rev().filter(|&home| self.has_room_to_convert(home)).find_map(join)
            }
            _ => {
                let neighbour = || alone.loads.iter().find_map(|load| self.reader_of_neighbour(alone, load));
                let neighbour = matches!(task.job, Job::Rows(_)).then(neighbour).flatten();
                let hosts = producer.into_iter().chain(neighbour.filter(|&home| Some(home) > producer));
                hosts.filter(|&home| self.is_row_kernel(home)).find_map(join)
            }
        }
    }

    fn join_in_order(&self, task: &Task, home: usize) -> Option<Group<'g>> {
        let (host, [rows, columns]) = (&self.groups[home], &task.extents);
        let fits = host.space.size(&host.leaves()) == rows * columns && host.code.work() <= PROGRAM_LIMIT;
        let mut group = fits.then(|| host.clone())?;
        let at = group.space.divide(&host.space.position(&host.leaves()), columns)?.into();
        self.fit(task, &mut group, &at)?;
        self.emit_task(task, &mut group, home, &at).ok().map(|()| group)
    }

    fn is_row_kernel(&self, home: usize) -> bool {
        let Group { kind, space, rows, columns, .. } = &self.groups[home];
        matches!(kind, Kind::Generated) && [rows, columns].iter().all(|role| !space.leaves(role).is_empty())
    }

    /// The last generated kernel to load this node, if it does so with the same strides.
    fn reader_of_neighbour(&self, alone: &Group, (id, index): &(NodeId, Affine)) -> Option<usize> {
        let index = alone.space.normal(index);
        self.last_reader[*id].filter(|&home| {
            let Group { loads, space, .. } = &self.groups[home];
            loads.iter().any(|(other, at)| other == id && space.normal(at).terms() == index.terms())
        })
    }

    fn has_room_to_convert(&self, home: usize) -> bool {
        let Group { kind, code, inputs, stores, .. } = &self.groups[home];
        let converts =
            |reg| matches!(code.op(reg), plan::Op::Load { .. } | plan::Op::Apply(Func::Cast(_), _));
        matches!(kind, Kind::Generated)
            && stores.len() < MOST_CONVERSIONS
            && (0..code.len()).all(converts)
            && inputs.iter().all(|&id| matches!(self.graph[id].op, Op::Input(_)))
    }
}
