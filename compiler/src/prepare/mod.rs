//! Rewrites of the extracted graph that need no search: they always pay, or were asked for.

mod conv_scale;
mod detach;
mod operands;
mod siblings;
mod sums;

use einfuse_ir::{Access, Binding, Graph, NodeId, Op};
use einfuse_plan::Affine;
use smallvec::SmallVec;

use crate::Options;

pub fn prepare(graph: &Graph, options: &Options) -> Graph {
    let graph = conv_scale::fold(&detach::remove(graph));
    let graph = siblings::merge(&graph);
    let mut graph = operands::convert(&sums::widen(&graph), options);
    separate_outputs(&mut graph);
    graph
}

/// Who reads each live node, and which nodes are the same in every run.
pub struct Uses {
    pub live: Vec<NodeId>,
    readers: Vec<SmallVec<[NodeId; 2]>>,
    is_output: Vec<bool>,
    /// Whether a node depends on no input and no dimension.
    pub is_constant: Vec<bool>,
}

impl Uses {
    pub fn new(graph: &Graph) -> Self {
        let (live, count) = (graph.live(), graph.node_count());
        let mut uses = Self {
            live,
            readers: vec![SmallVec::new(); count],
            is_output: vec![false; count],
            is_constant: vec![false; count],
        };
        for &id in &uses.live {
            let node = &graph[id];
            uses.is_constant[id] = !matches!(node.op, Op::Input(_))
                && node.args.iter().all(|&arg| uses.is_constant[arg])
                && node.op.dims().iter().all(|dim| dim.as_const().is_some());
            for &arg in &node.args {
                if uses.readers[arg].last() != Some(&id) {
                    uses.readers[arg].push(id);
                }
            }
        }
        graph.outputs.iter().for_each(|output| uses.is_output[output.node] = true);
        uses
    }

    pub fn readers(&self, id: NodeId) -> &[NodeId] {
        &self.readers[id]
    }

    pub fn is_output(&self, id: NodeId) -> bool {
        self.is_output[id]
    }

    /// The one node that needs this one, if no output does.
    pub fn sole_reader(&self, id: NodeId) -> Option<NodeId> {
        match self.readers[id][..] {
            [reader] if !self.is_output[id] => Some(reader),
            _ => None,
        }
    }
}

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
    fn run(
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
    fn merge_origins(&mut self, ids: impl IntoIterator<Item = NodeId>) {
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

/// Makes each output a node that a step of its own can write: not an input, a constant, or another output.
pub fn separate_outputs(graph: &mut Graph) {
    let uses = Uses::new(graph);
    let mut taken = rustc_hash::FxHashSet::default();
    for position in 0..graph.outputs.len() {
        let mut id = graph.outputs[position].node;
        let mut is_given = matches!(graph[id].op, Op::Input(_)) || uses.is_constant[id];
        while std::mem::take(&mut is_given) || !taken.insert(id) {
            let (dtype, len) = (graph[id].dtype, graph[id].len.clone());
            graph.origin = graph.origin_of(id);
            id = graph.add(Op::View(Access::new(vec![len.clone()], Affine::axis(0))), &[id], dtype, len);
        }
        graph.outputs[position].node = id;
    }
}
