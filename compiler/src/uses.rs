//! The readers of each node, which the graph itself does not record.

use einfuse_ir::{Graph, NodeId, Op};
use einfuse_plan::{DType, Func};
use smallvec::SmallVec;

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

    /// Whether a node has several readers, of itself or of its widened value.
    pub fn is_shared(&self, graph: &Graph, id: NodeId) -> bool {
        match self.readers[id][..] {
            [reader] => only_widens(graph, reader) && self.readers[reader].len() > 1,
            _ => self.readers[id].len() > 1,
        }
    }

    /// Whether a node is one cheap operation on an input, and is only broadcast into pointwise work, as are a bias under
    /// autocast and a gain of `1 + w`. Repeating that costs less than a step, which would also cut a norm in two.
    pub fn is_adjusted_input(&self, graph: &Graph, id: NodeId) -> bool {
        let node = &graph[id];
        let is_cheap = matches!(node.op, Op::Map(Func::Add | Func::Sub | Func::Mul | Func::Cast(_)));
        let source = |mut id: NodeId| {
            while matches!(graph[id].op, Op::View(_)) || only_widens(graph, id) {
                id = graph[id].args[0];
            }
            &graph[id].op
        };
        let is_broadcast = |&view: &NodeId| {
            matches!(&graph[view].op, Op::View(access) if access.broadcasts() && !access.is_padded())
                && self.readers[view].iter().all(|&reader| matches!(graph[reader].op, Op::Map(_)))
        };
        let mut tensors = node.args.iter().map(|&arg| source(arg)).filter(|op| !matches!(op, Op::Scalar(_)));
        is_cheap
            && node.dtype.is_float()
            && matches!((tensors.next(), tensors.next()), (Some(Op::Input(_)), None))
            && self.readers[id].iter().all(is_broadcast)
    }

    /// The one node that needs this one, if no output does.
    pub fn sole_reader(&self, id: NodeId) -> Option<NodeId> {
        match self.readers[id][..] {
            [reader] if !self.is_output[id] => Some(reader),
            _ => None,
        }
    }
}

/// Whether a node is a 16-bit float as an `f32`, which loading it gives anyway.
pub fn only_widens(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    node.op == Op::Map(Func::Cast(DType::F32)) && graph[node.args[0]].dtype.is_half()
}

/// Whether a node is an input in another type, as a weight is under autocast.
pub fn converts_input(graph: &Graph, id: NodeId) -> bool {
    matches!(graph[id].op, Op::Map(Func::Cast(_))) && matches!(graph[graph[id].args[0]].op, Op::Input(_))
}
