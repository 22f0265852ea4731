//! The graph: nodes in order of dependence, each stored once.

use std::ops::Index;

use einfuse_core::{Affine, Axis, DType, Dim, Func, InPlace, Symbol, Tensor};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::limits::Limit;
use crate::{Access, Facts, Node, NodeId, Op, Space};

/// A view looks through this many nested views and concatenations, each of at most this many pieces. Looking
/// further would make a long chain of them take quadratic time, and a deep stack.
const DEEPEST_SOURCE: Limit = Limit::new(128, "nested concatenations", "join the pieces all at once");
const MOST_PIECES: Limit = Limit::new(1024, "pieces of a concatenation", "read the piece itself");

/// The part of a model that a node came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The ONNX node's name, or the tensor that an `.ein` statement defines.
    pub name: Symbol,
    /// The ONNX operator, or the like.
    pub operator: Symbol,
    /// The module path that the exporter recorded.
    pub scope: Option<Symbol>,
}

/// An input or output.
#[derive(Clone, Debug)]
pub struct Binding {
    pub name: Symbol,
    pub shape: Vec<Dim>,
    pub node: NodeId,
    /// Found only on outputs.
    pub in_place: Option<InPlace>,
}

impl Binding {
    pub fn new(name: Symbol, shape: Vec<Dim>, node: NodeId) -> Self {
        Self { name, shape, node, in_place: None }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: IndexSet<Node, FxBuildHasher>,
    origins: Vec<Option<Origin>>,
    names: Vec<Option<Symbol>>,
    /// Given to the nodes that are added next.
    pub origin: Option<Origin>,
    pub inputs: Vec<Binding>,
    pub outputs: Vec<Binding>,
    /// By the name of an origin: other parts of the model whose work has been merged into its node.
    pub merged_origins: FxHashMap<Symbol, Vec<Symbol>>,
    /// The dimensions that lengths may mention.
    pub dims: Vec<Symbol>,
    pub facts: Facts,
    /// Inputs whose values decide shapes. The graph is right only for these values.
    pub fixed_inputs: Vec<(Symbol, Tensor)>,
    /// Inputs that are weights being trained, with the model's values for them.
    pub parameters: Vec<(Symbol, Tensor)>,
    /// The first limit that kept a slice from being traced to the piece that it reads, and where.
    pub limit_reached: Option<(Limit, Option<Origin>)>,
}

impl Index<NodeId> for Graph {
    type Output = Node;
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl Graph {
    /// A graph with no nodes, inputs or outputs, under the same conditions as this one.
    pub fn empty_like(&self) -> Self {
        let (dims, facts, fixed_inputs) = (self.dims.clone(), self.facts.clone(), self.fixed_inputs.clone());
        Self { dims, facts, fixed_inputs, merged_origins: self.merged_origins.clone(), ..Self::default() }
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn add(&mut self, op: Op, args: &[NodeId], dtype: DType, len: Dim) -> NodeId {
        let (id, new) = self.nodes.insert_full(Node { op, args: args.into(), dtype, len });
        if new {
            self.origins.push(self.origin);
            self.names.push(None);
        }
        id
    }

    pub fn origin_of(&self, id: NodeId) -> Option<Origin> {
        self.origins[id]
    }

    /// The model's name for a node's value.
    pub fn name_of(&self, id: NodeId) -> Option<Symbol> {
        self.names[id]
    }

    /// Names a node's value, unless it has a name.
    pub fn name(&mut self, id: NodeId, name: Symbol) {
        self.names[id].get_or_insert(name);
    }

    /// A view of `source`, composed with the view that `source` is, unless either of them pads.
    pub fn view(&mut self, source: NodeId, access: Access) -> NodeId {
        self.view_at_depth(source, access, 0)
    }

    /// Reads `source` at `index` for each point of `digits`, where digit `n` has `extents[n]` values.
    pub fn view_over(&mut self, source: NodeId, extents: &[Dim], digits: &[Axis], index: &Affine) -> NodeId {
        let access = self.space(extents).access(digits, index);
        self.view(source, access)
    }

    /// Applies a function to each element of nodes that have the same length.
    pub fn map(&mut self, func: Func, args: &[NodeId]) -> NodeId {
        let last = &self[args[args.len() - 1]];
        let (dtype, len) = (func.result_type(last.dtype), last.len.clone());
        self.add(Op::Map(func), args, dtype, len)
    }

    /// A space whose digit `n` has `extents[n]` values.
    pub fn space(&self, extents: &[Dim]) -> Space<'_> {
        let mut space = Space::new(&self.facts);
        space.add_all(extents);
        space
    }

    fn view_at_depth(&mut self, source: NodeId, access: Access, depth: usize) -> NodeId {
        let Node { op, args, dtype, len } = &self[source];
        let dtype = *dtype;
        if access.is_identity(len) {
            return source;
        }
        if let Op::View(inner) | Op::Index(inner) = op
            && !access.is_padded()
            && !inner.is_padded()
            && depth <= DEEPEST_SOURCE.most
        {
            let mut space = Space::new(&self.facts);
            let digits = space.add_all(&access.extents);
            if let Some((index, _)) = space.pull(&access.index, inner) {
                let composed = space.access(&digits, &index);
                return match args.first() {
                    Some(&base) => self.view_at_depth(base, composed, depth + 1),
                    None => self.add(Op::Index(composed), &[], dtype, access.len()),
                };
            }
        }
        let is_slice = matches!(op, Op::Concat(_)) && access.len() != *len;
        let passed = [(DEEPEST_SOURCE, depth + 1), (MOST_PIECES, args.len())];
        if let Some((limit, _)) = passed.into_iter().find(|(limit, count)| *count > limit.most) {
            self.limit_reached = self.limit_reached.or(is_slice.then_some((limit, self.origin)));
        } else if let Some((piece, access)) = self.within_piece(source, &access) {
            return self.view_at_depth(piece, access, depth + 1);
        }
        let len = access.len();
        self.add(Op::View(access), &[source], dtype, len)
    }

    /// The same view of one piece of a concatenation, if it reads no other.
    fn within_piece(&self, source: NodeId, access: &Access) -> Option<(NodeId, Access)> {
        let Node { op: Op::Concat(rows), args, len, .. } = &self[source] else { return None };
        let mut space = Space::new(&self.facts);
        let digits = space.add_all(&access.extents);
        let (row, mut column) =
            space.divide(&access.index, &len.div_exact(rows)?).filter(|_| !access.is_padded())?;
        args.iter().find_map(|&piece| {
            let width = self[piece].len.div_exact(rows)?;
            let found = space
                .proves_within(&column, &width)
                .then(|| space.access(&digits, &(&row * &width + &column)));
            column.offset = &column.offset - width;
            Some((piece, found?))
        })
    }

    /// Follows the element of `id` at `index` back through views, as far as they do not pad.
    pub fn look_through(&self, space: &mut Space, mut id: NodeId, mut index: Affine) -> (NodeId, Affine) {
        while let Op::View(access) = &self[id].op
            && !access.is_padded()
            && let Some((pulled, _)) = space.pull(&index, access)
        {
            (id, index) = (self[id].args[0], pulled);
        }
        (id, index)
    }

    /// The nodes that `roots` depend on, themselves included, in order.
    pub fn reachable(&self, roots: impl IntoIterator<Item = NodeId>) -> Vec<NodeId> {
        let mut pending: Vec<NodeId> = roots.into_iter().collect();
        let mut seen = FxHashSet::default();
        while let Some(id) = pending.pop() {
            if seen.insert(id) {
                pending.extend(&self[id].args);
            }
        }
        let mut ids: Vec<NodeId> = seen.into_iter().collect();
        ids.sort_unstable();
        ids
    }

    /// The nodes that the outputs depend on, in order.
    pub fn live(&self) -> Vec<NodeId> {
        self.reachable(self.outputs.iter().map(|output| output.node))
    }
}
