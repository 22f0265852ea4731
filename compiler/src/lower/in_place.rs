//! Writes in place: a scatter takes its table's memory if nothing reads the table afterwards, and an output may take
//! an input's.

use einfuse_ir::{Graph, NodeId, Op};
use einfuse_plan::{self as plan, Affine, Kernel, Loop, Operand, Program, Step, Store};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Lowering;
use super::storage::Storage;

/// Placing a table's readers may mean placing other scatters first. This bounds that recursion.
const MOST_WAITING: usize = 16;

/// The input whose memory an output takes, if it takes one.
pub fn replaced_input(graph: &Graph, output: usize) -> Option<NodeId> {
    let name = graph.outputs[output].in_place.as_ref()?.input;
    graph.inputs.iter().find(|input| input.name == name).map(|input| input.node)
}

impl Lowering<'_> {
    /// The node that the buffer which holds this one is numbered by.
    pub(super) fn memory_of(&self, id: NodeId) -> NodeId {
        self.memory.get(&id).copied().unwrap_or(id)
    }

    /// Gives a scatter its table's memory, if that is free once the table's other readers have been placed.
    pub(super) fn take_table(&mut self, scatter: NodeId) -> bool {
        let (table, others) = (self.graph[scatter].args[0], &self.graph[scatter].args[1..]);
        let memory = self.memory_of(table);
        let is_ours = match self.storage[table] {
            Storage::Inline | Storage::Pending => false,
            _ => self.storage[memory] != Storage::Given || self.leads_to_replacement(memory, scatter),
        };
        if !is_ours
            || self.uses.is_output(table)
            || others.contains(&table)
            || self.waiting.len() == MOST_WAITING
        {
            return false;
        }
        self.waiting.push(scatter);
        let readers = self.uses.readers(table).to_vec();
        let is_free =
            readers.into_iter().all(|reader| reader == scatter || self.finish_reading(reader, table));
        self.waiting.pop();
        if is_free {
            self.memory.insert(scatter, memory);
        }
        is_free
    }

    /// Whether scatters alone lead from an input, by way of this one, to the output that takes its memory.
    fn leads_to_replacement(&self, input: NodeId, scatter: NodeId) -> bool {
        let table = |&id: &NodeId| {
            let node = &self.graph[id];
            matches!(node.op, Op::Scatter(..))
                .then(|| node.args[0])
                .filter(|&table| !self.uses.is_output(table))
        };
        let mut outputs = self.graph.outputs.iter().enumerate();
        outputs.any(|(position, output)| {
            replaced_input(self.graph, position) == Some(input)
                && std::iter::successors(Some(output.node), table).any(|id| id == scatter)
        })
    }

    /// Places every root that loads the table through this reader. If one must wait for a write, the reader is stored
    /// now instead, unless that would be no less than copying the table.
    fn finish_reading(&mut self, reader: NodeId, table: NodeId) -> bool {
        let (mut roots, mut pending, mut seen) = (Vec::new(), vec![reader], FxHashSet::default());
        while let Some(id) = pending.pop() {
            match self.storage[id] {
                Storage::Inline if seen.insert(id) => pending.extend(self.uses.readers(id)),
                Storage::Pending => roots.push(id),
                _ => {}
            }
        }
        if let Some(nodes) = self.unplaced_operands(roots) {
            nodes.into_iter().for_each(|id| self.place_if_pending(id));
            return true;
        }
        let [part, whole] = [reader, table].map(|id| self.graph[id].len.eval(self.sizes));
        let Some(nodes) = self.unplaced_operands(vec![reader]).filter(|_| part < whole) else { return false };
        nodes.into_iter().for_each(|id| self.place_if_pending(id));
        if self.storage[reader] == Storage::Inline && part > 0 {
            self.place(reader);
        }
        true
    }

    /// These nodes and all that they need and that is not stored yet, in order. `None` if they need a waiting scatter.
    fn unplaced_operands(&self, mut pending: Vec<NodeId>) -> Option<Vec<NodeId>> {
        let mut found = std::collections::BTreeSet::new();
        while let Some(id) = pending.pop() {
            if self.waiting.contains(&id) {
                return None;
            }
            if matches!(self.storage[id], Storage::Inline | Storage::Pending) && found.insert(id) {
                pending.extend(&self.graph[id].args);
            }
        }
        Some(found.into_iter().collect())
    }

    /// Has each output end in the memory of any input that it replaces, and gives the buffers of the outputs.
    pub(super) fn settle_outputs(&self, steps: &mut Vec<Step>) -> Vec<NodeId> {
        // For each buffer, the positions of the steps that mention it, in order.
        let mut users: FxHashMap<NodeId, Vec<usize>> = FxHashMap::default();
        for (position, step) in steps.iter_mut().enumerate() {
            step.buffers_mut()
                .into_iter()
                .for_each(|buffer| users.entry(*buffer).or_default().push(position));
        }
        let settle = |output: usize| {
            let aside = self.memory_of(self.graph.outputs[output].node);
            let Some(input) = replaced_input(self.graph, output) else { return aside };
            let last_use = users.get(&input).and_then(|own| own.last().copied());
            let own = users.entry(aside).or_default();
            let first_write = own.iter().position(|&position| steps[position].writes().contains(&aside));
            let Some(first) = first_write.filter(|_| aside != input) else { return input };
            let new_users = if last_use >= Some(own[first]) {
                own.push(steps.len());
                steps.push(self.copy(aside, input));
                vec![steps.len() - 1]
            } else {
                for &position in &own[first..] {
                    let mentions = steps[position].buffers_mut().into_iter();
                    mentions.filter(|buffer| **buffer == aside).for_each(|buffer| *buffer = input);
                }
                own.split_off(first)
            };
            users.entry(input).or_default().extend(new_users);
            input
        };
        (0..self.graph.outputs.len()).map(settle).collect()
    }

    fn copy(&self, from: NodeId, to: NodeId) -> Step {
        let (node, mut program) = (&self.graph[to], Program::default());
        let load = plan::Op::load(node.dtype, Operand::new(from, Affine::axis(0)));
        let value = program.push(node.dtype.computed(), load);
        program.stores.push(Store::new(value, to, Affine::axis(0)));
        let kernel = Kernel::Loop(Loop { rows: vec![0], columns: Vec::new(), program });
        Step { extents: vec![node.len.clone()], kernel, sources: Vec::new() }
    }
}
