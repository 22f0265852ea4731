//! Finds out what kept a stored intermediate from being streamed, in the graph that was extracted.

use einfuse_ir::{Contraction, Fold, Graph, NodeId, Op, Origin};
use einfuse_plan::{Func, Reduction, Routine, Sizes};
use rustc_hash::FxHashSet;

use super::fused::under_views;
use super::stored::Stored;
use super::unfused::Unfused;
use crate::rewrite::streaming::Streaming;
use crate::uses::Uses;

/// What the rules made of the graph.
#[derive(Clone, Debug)]
pub struct Attempts {
    pub graph: Graph,
    pub streaming: Streaming,
    /// The nodes that a fold could compute.
    pub streamable: FxHashSet<NodeId>,
    /// Where a rule for folds came close, and why it declined.
    pub objections: Vec<(NodeId, String)>,
}

/// A reason, and the node that it speaks of.
type Obstacle = (String, NodeId);

/// The nodes of a stored intermediate.
struct Matrix<'a> {
    attempts: &'a Attempts,
    graph: &'a Graph,
    uses: &'a Uses,
    sizes: &'a Sizes,
    /// The first, then all that follow from it at about its size, in order.
    nodes: Vec<NodeId>,
    /// Their other readers.
    reductions: Vec<NodeId>,
}

impl Attempts {
    /// Reports an intermediate: with the entry of its softmax if it has one, and else in a new one.
    pub fn report(&self, uses: &Uses, stored: &Stored, sizes: &Sizes, entries: &mut Vec<Unfused>) {
        let (graph, bytes) = (&self.graph, Some(stored.bytes as u64));
        let is_maker = |&&id: &&NodeId| {
            graph.origin_of(id).is_some_and(|origin| stored.makers.contains(&origin.name))
                && (stored.len / 2..=stored.len).contains(&graph[id].len.eval(sizes))
                && !matches!(graph[id].op, Op::View(_) | Op::Attention(_))
        };
        let makers = || uses.live.iter().filter(is_maker).filter(|_| !stored.is_score_gradient);
        let Some(&first) = makers().find(|&&id| matches!(graph[id].op, Op::Contract(_))).or(makers().next())
        else {
            return entries.push(self.gradient(stored));
        };
        let matrix = Matrix::from(self, uses, sizes, first);
        let found = matrix.obstacle();
        let is_softmax = |entry: &&mut Unfused| {
            entry.what == "softmax" && entry.node.is_some_and(|node| matrix.nodes.contains(&node))
        };
        if let Some(entry) = entries.iter_mut().find(is_softmax) {
            entry.bytes = bytes;
            match found {
                Some((reason, _)) if entry.is_near_miss && reason != entry.reason => {
                    entry.reason = format!("{}; and {reason}", entry.reason);
                }
                Some((reason, other)) if !entry.is_near_miss => {
                    (entry.reason, entry.culprit) = (reason, besides(graph.origin_of(other), entry.origin));
                }
                _ => {}
            }
        } else {
            let ((reason, other), origin) =
                (found.unwrap_or_else(|| matrix.lack_of_a_rule()), graph.origin_of(first));
            let culprit = besides(graph.origin_of(other), origin);
            entries.push(Unfused { culprit, bytes, ..Unfused::new("intermediate", origin, reason) });
        }
    }

    /// The entry for an intermediate that only a backward pass has.
    pub fn gradient(&self, stored: &Stored) -> Unfused {
        let mut origins = (0..self.graph.node_count()).filter_map(|id| self.graph.origin_of(id));
        let origin = origins.find(|origin| stored.makers.first() == Some(&origin.name));
        let reason = match stored.is_score_gradient {
            true => "an operand of the scores needs a gradient that the kernel cannot sum as it goes",
            false => "the forward pass has no fold here, and only a fold's gradient is streamed",
        };
        Unfused { bytes: Some(stored.bytes as u64), ..Unfused::new("gradient", origin, reason.into()) }
    }
}

fn besides(other: Option<Origin>, own: Option<Origin>) -> Option<Origin> {
    other.filter(|_| other != own)
}

impl<'a> Matrix<'a> {
    fn from(attempts: &'a Attempts, uses: &'a Uses, sizes: &'a Sizes, first: NodeId) -> Self {
        let (graph, mut nodes, mut reductions) = (&attempts.graph, vec![first], Vec::new());
        let whole = graph[first].len.eval(sizes);
        for &id in uses.live.iter().filter(|&&id| id > first) {
            if graph[id].args.iter().any(|arg| nodes.binary_search(arg).is_ok()) {
                let is_alike = match graph[id].op {
                    Op::Reduce(..) | Op::Attention(_) => false,
                    Op::Contract(_) => graph[id].len.eval(sizes) >= whole,
                    _ => graph[id].len.eval(sizes) >= whole / 8,
                };
                if is_alike { &mut nodes } else { &mut reductions }.push(id);
            }
        }
        Self { attempts, graph, uses, sizes, nodes, reductions }
    }

    /// The most fundamental reason that applies.
    fn obstacle(&self) -> Option<Obstacle> {
        let (graph, first) = (self.graph, self.nodes[0]);
        if let Some(&output) = self.nodes.iter().find(|&&id| self.uses.is_output(id)) {
            return Some((
                "it is also an output and must be stored, so fusing would cost more".into(),
                output,
            ));
        }
        let fold = self.reductions.iter().find(|&&id| matches!(graph[id].op, Op::Attention(_)));
        let product = match (&graph[first].op, fold) {
            (Op::Contract(product), None) => product,
            (Op::Contract(_), Some(&fold)) => {
                let reason = "it goes into the scores of another product, and a kernel streams only one, or a sum of them";
                return Some((reason.into(), fold));
            }
            (_, Some(&fold)) => {
                return Some((
                    "it is an operand of the scores that their kernel does not compute itself".into(),
                    fold,
                ));
            }
            (_, None) => {
                return Some((
                    "it is spread out from smaller tensors, and only a product is streamed".into(),
                    first,
                ));
            }
        };
        if !graph[first].dtype.is_float() {
            return Some(("it is a product of integers, and only floats are streamed".into(), first));
        }
        let objection = self.attempts.objections.iter().find(|(id, _)| self.reductions.contains(id));
        (self.nodes[1..].iter().find_map(|&id| Some((self.needs_storing(id)?.into(), id))))
            .or_else(|| self.unstreamable().find_map(|id| Some((self.unprofitable(product, id)?, id))))
            .or_else(|| objection.map(|(id, reason)| (reason.clone(), *id)))
    }

    fn unstreamable(&self) -> impl Iterator<Item = NodeId> {
        self.reductions.iter().copied().filter(|id| !self.attempts.streamable.contains(id))
    }

    /// Why a node cannot work on a tile of the matrix by itself.
    fn needs_storing(&self, id: NodeId) -> Option<&'static str> {
        let node = &self.graph[id];
        let mut others = node.args.iter().copied().filter(|arg| !self.nodes.contains(arg));
        Some(match &node.op {
            Op::Routine(Routine::Scan(_)) => "a running total goes along it, and so needs more than a tile",
            Op::Routine(_) => "a step such as a sort takes it whole",
            Op::Contract(_) => "another product mixes its elements into a matrix that is as large",
            Op::Gather(_) | Op::Scatter(..) => "its elements are moved or overwritten by position",
            Op::View(view) if view.is_padded() => {
                "it is padded or shifted, and so is not read a tile at a time"
            }
            Op::Concat(_) => {
                "it is joined to another tensor, other than a product of the same queries or a number for each row"
            }
            Op::Map(_) if others.clone().any(|other| self.comes_from_a_product(other)) => {
                "it meets a second product, and a kernel streams only one, or a sum of them"
            }
            Op::Map(Func::Lt | Func::Le) if others.any(|other| !self.is_given(other)) => {
                "it is compared with a computed threshold, which a kernel's own rounding could cross"
            }
            _ => return None,
        })
    }

    fn comes_from_a_product(&self, id: NodeId) -> bool {
        let (graph, whole) = (self.graph, self.graph[self.nodes[0]].len.eval(self.sizes));
        let (mut pending, mut seen) = (vec![id], FxHashSet::default());
        while let Some(id) = pending.pop() {
            if graph[id].len.eval(self.sizes) >= whole / 8 && !self.nodes.contains(&id) && seen.insert(id) {
                match graph[id].op {
                    Op::Contract(_) => return true,
                    Op::Map(_) | Op::View(_) | Op::Softmax(_) => pending.extend(&graph[id].args),
                    _ => {}
                }
            }
        }
        false
    }

    fn is_given(&self, id: NodeId) -> bool {
        self.uses.is_constant[id] || matches!(self.graph[under_views(self.graph, id)].op, Op::Input(_))
    }

    /// Why the sizes do not let a fold pay, if one of `product` were to compute this reduction.
    fn unprofitable(&self, product: &Contraction, id: NodeId) -> Option<String> {
        let graph = self.graph;
        let (keys, width) = match &graph[id].op {
            Op::Reduce(_, length) => (length.clone(), None),
            Op::Contract(outer) => {
                let own = &outer.reads[usize::from(!self.nodes.contains(&graph[id].args[0]))];
                let width = (0..outer.kept)
                    .filter(|&digit| !own.varies_along(digit))
                    .map(|digit| &outer.extents[digit]);
                (outer.extents[outer.kept..].iter().product(), Some(width.product()))
            }
            _ => return None,
        };
        let mut operands = graph[self.nodes[0]].args.iter().chain(&graph[id].args);
        self.attempts.streaming.objection(
            product,
            &keys,
            width,
            operands.any(|&arg| self.uses.is_constant[arg]),
        )
    }

    fn lack_of_a_rule(&self) -> Obstacle {
        let Some(id) = self.unstreamable().next() else {
            return ("streaming it would take longer, by the cost model".into(), self.nodes[0]);
        };
        let reason = match self.graph[id].op {
            Op::Reduce(Fold::Plain(Reduction::Product), _) => {
                "its elements are multiplied together, which no fold does"
            }
            Op::Reduce(..) | Op::Contract(_) => {
                "no fold reduces it in this way, along the axes of one operand alone"
            }
            _ => "a part of it is picked out, which no fold does in this way",
        };
        (reason.into(), id)
    }
}
