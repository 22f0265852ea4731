//! Makes the overwrites of a state undoable, as a database's rollback journal does.

use einfuse_ir::{Binding, Graph, NodeId, Op};
use einfuse_plan::{InPlace, Symbol};
use indexmap::{IndexMap, IndexSet};

use super::trace::{Effect, Trace};

/// Two small graphs or plans that go with one which overwrites a part of its state.
#[derive(Clone, Debug)]
pub struct Journal<T> {
    /// Runs first, on the same inputs. It gives what will be overwritten, and where.
    pub save: T,
    /// Takes those outputs, and writes them back in place.
    pub restore: T,
}

/// Whether the places that are overwritten can be found ahead of the run, with little work.
pub(super) fn can_undo(graph: &Graph, trace: &Trace) -> bool {
    let overwrites = trace.writes.iter().filter(|write| write.effect == Effect::Overwrites);
    let needed = graph.reachable(overwrites.flat_map(|write| write.operands[1..].iter().copied()));
    !needed.into_iter().any(|id| matches!(graph[id].op, Op::Contract(_)))
}

impl Journal<Graph> {
    /// Each scatter comes with the input that its chain starts from.
    pub(super) fn new(graph: &Graph, overwrites: &[(NodeId, NodeId)]) -> Self {
        let (mut save, mut restore) = (graph.clone(), graph.empty_like());
        let (mut saved, mut tables) = (IndexSet::new(), IndexMap::new());
        let name_of = |number: usize| Symbol::new(&format!("einfuse.journal.{number}"));
        for &(scatter, input) in overwrites {
            let Op::Scatter(to, _) = &graph[scatter].op else { unreachable!("only scatters overwrite") };
            let (table, positions) = (&graph[input], &graph[scatter].args[2..]);
            (save.origin, restore.origin) = (graph.origin_of(scatter), graph.origin_of(scatter));
            let old = match positions {
                [] => save.view(input, to.base.clone()),
                _ => save.add(
                    Op::Gather(to.clone()),
                    &[&[input], positions].concat(),
                    table.dtype,
                    to.base.len(),
                ),
            };
            let latest = tables
                .entry(input)
                .or_insert_with(|| restore.add(table.op.clone(), &[], table.dtype, table.len.clone()));
            let mut args = vec![*latest];
            for &id in [old].iter().chain(positions) {
                let op = Op::Input(name_of(saved.insert_full(id).0));
                args.push(restore.add(op, &[], save[id].dtype, save[id].len.clone()));
            }
            *latest = restore.add(Op::Scatter(to.clone(), None), &args, table.dtype, table.len.clone());
        }

        let ports = saved.into_iter().enumerate();
        save.outputs =
            ports.map(|(n, id)| Binding::new(name_of(n), vec![save[id].len.clone()], id)).collect();
        let overwritten = graph.inputs.iter().filter(|port| tables.contains_key(&port.node));
        for port in save.outputs.iter().chain(overwritten.clone()) {
            let node =
                restore.add(Op::Input(port.name), &[], save[port.node].dtype, save[port.node].len.clone());
            restore.inputs.push(Binding { node, ..port.clone() });
        }
        for port in overwritten {
            let in_place = Some(InPlace { input: port.name, filled: None });
            restore.outputs.push(Binding { node: tables[&port.node], in_place, ..port.clone() });
        }
        Self { save, restore }
    }
}

impl<T> Journal<T> {
    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> Journal<U> {
        Journal { save: convert(&self.save), restore: convert(&self.restore) }
    }
}
