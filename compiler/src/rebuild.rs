//! Copies a graph with changes, which is how the passes after extraction edit one.

use einfuse_ir::{Access, Binding, Graph, NodeId, Op};
use einfuse_plan::Affine;

use crate::uses::Uses;

/// A graph being copied node by node, with some of them replaced.
pub struct Rebuild<'g> {
    pub old: &'g Graph,
    pub new: Graph,
    copies: rustc_hash::FxHashMap<NodeId, NodeId>,
}

impl<'g> Rebuild<'g> {
    pub fn new(old: &'g Graph) -> Self {
        Self { old, new: old.empty_like(), copies: Default::default() }
    }

    /// Copies the whole graph. Constants come first, so that a replacement can use any of them.
    pub fn run(
        old: &'g Graph,
        uses: &Uses,
        mut replace: impl FnMut(&mut Self, NodeId) -> Option<NodeId>,
    ) -> Graph {
        let mut rebuild = Self::new(old);
        let (constant, varying): (Vec<NodeId>, Vec<NodeId>) =
            uses.live.iter().partition(|&&id| uses.is_constant[id]);
        old.inputs.iter().for_each(|input| _ = rebuild.copy(input.node));
        for id in constant.into_iter().chain(varying) {
            rebuild.new.origin = old.origin_of(id);
            match replace(&mut rebuild, id) {
                Some(replacement) => rebuild.record(id, replacement),
                None => _ = rebuild.copy(id),
            }
        }
        let moved = |bindings: &[Binding]| {
            bindings
                .iter()
                .map(|binding| Binding { node: rebuild.of(binding.node), ..binding.clone() })
                .collect()
        };
        (rebuild.new.inputs, rebuild.new.outputs) = (moved(&old.inputs), moved(&old.outputs));
        rebuild.new
    }

    /// Credits what is added next to the first of these old nodes, and the rest with it.
    pub fn merge_origins(&mut self, ids: impl IntoIterator<Item = NodeId>) {
        let mut origins = ids.into_iter().filter_map(|id| self.old.origin_of(id));
        self.new.origin = origins.next();
        if let Some(first) = self.new.origin {
            self.new.merged_origins.entry(first.name).or_default().extend(origins.map(|origin| origin.name));
        }
    }

    /// The new node for an old one that has been visited.
    pub fn of(&self, old: NodeId) -> NodeId {
        self.copies[&old]
    }

    pub fn copy(&mut self, id: NodeId) -> NodeId {
        let node = &self.old[id];
        let args: Vec<NodeId> = node.args.iter().map(|&arg| self.of(arg)).collect();
        self.new.origin = self.old.origin_of(id);
        let copy = match node.op.clone() {
            Op::View(access) => self.new.view(args[0], access),
            op => self.new.add(op, &args, node.dtype, node.len.clone()),
        };
        self.record(id, copy);
        copy
    }

    pub fn record(&mut self, old: NodeId, new: NodeId) {
        self.old.name_of(old).into_iter().for_each(|name| self.new.name(new, name));
        self.copies.insert(old, new);
    }
}

/// Makes each output a node that a step of its own can write: not an input, a constant, or another output. An output
/// that stays in place, unchanged, needs no step.
pub fn separate_outputs(graph: &mut Graph) {
    let uses = Uses::new(graph);
    let mut taken = rustc_hash::FxHashSet::default();
    for position in 0..graph.outputs.len() {
        let mut id = graph.outputs[position].node;
        if graph.outputs[position].in_place.as_ref().is_some_and(|over| graph[id].op == Op::Input(over.input))
        {
            continue;
        }
        let mut is_given = matches!(graph[id].op, Op::Input(_)) || uses.is_constant[id];
        while std::mem::take(&mut is_given) || !taken.insert(id) {
            let (dtype, len) = (graph[id].dtype, graph[id].len.clone());
            graph.origin = graph.origin_of(id);
            id = graph.add(Op::View(Access::new(vec![len.clone()], Affine::axis(0))), &[id], dtype, len);
        }
        graph.outputs[position].node = id;
    }
}
