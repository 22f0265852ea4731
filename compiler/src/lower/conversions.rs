//! Lets the conversions of several inputs share a launch, as those of the weights under autocast do.

use einfuse_ir::{NodeId, Op};
use einfuse_plan::Func;

use super::Lowering;
use super::group::{Group, Kind};

/// Each conversion keeps a vector in registers, so more than this would cost a GPU its occupancy.
const MOST_CONVERSIONS: usize = 8;

impl Lowering<'_> {
    /// The step that now also does this node, if it converts an input and an earlier step converts only others of
    /// the same length.
    pub(super) fn join_conversions(&mut self, id: NodeId) -> Option<usize> {
        let graph = self.graph;
        let converts_input = |id: NodeId| {
            matches!(graph[id].op, Op::Map(Func::Cast(_)))
                && matches!(graph[graph[id].args[0]].op, Op::Input(_))
        };
        let has_room = |group: &Group| {
            matches!(group.kind, Kind::Generated)
                && (1..MOST_CONVERSIONS).contains(&group.values.len())
                && group.stores.len() == group.values.len()
                && group
                    .values
                    .iter()
                    .all(|held| converts_input(held.node) && graph[held.node].len == graph[id].len)
        };
        converts_input(id).then_some(())?;
        let home = self.groups.iter().rposition(has_room)?;
        let mut group = self.groups[home].clone();
        let index = group.values[0].index.clone();
        let reg = self.emitter(&mut group, home).compute(id, &index).ok()?;
        group.hold(id, index, reg);
        self.groups[home] = group;
        Some(home)
    }
}
