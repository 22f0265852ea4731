//! The e-graph: egg's hash-consing and congruence closure, with a record of how each e-node came to be.

use std::rc::Rc;

use egg::{Analysis, DidMerge, Id, Language};
use einfuse_ir::limits::Limit;
use einfuse_ir::{Graph, NodeId, Op, Origin};
use einfuse_plan::{DType, Dim, Func, Symbol};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::streaming::Streaming;

/// A node without its operands.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Operation {
    pub op: Op,
    pub dtype: DType,
    pub len: Dim,
}

/// Operations are interned, so an e-node is small and its order does not depend on any name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct ENode {
    operation: usize,
    args: SmallVec<[Id; 3]>,
}

impl Language for ENode {
    type Discriminant = usize;

    fn discriminant(&self) -> usize {
        self.operation
    }

    fn matches(&self, other: &Self) -> bool {
        self.operation == other.operation && self.args.len() == other.args.len()
    }

    fn children(&self) -> &[Id] {
        &self.args
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.args
    }
}

/// What is known of an e-class.
#[derive(Debug)]
pub struct Class {
    /// Its e-nodes, oldest first, by the ids that egg gave them when they were added.
    pub members: SmallVec<[Id; 2]>,
    /// Whether it depends on no input.
    pub is_fixed: bool,
    pub name: Option<Symbol>,
    /// The names of the rules that found another form for it.
    pub rewritten_by: Vec<&'static str>,
}

#[derive(Default)]
struct Operations(IndexSet<Rc<Operation>, FxBuildHasher>);

impl Analysis<ENode> for Operations {
    type Data = Class;

    fn make(egraph: &mut egg::EGraph<ENode, Self>, node: &ENode, id: Id) -> Class {
        let is_input = matches!(egraph.analysis.0[node.operation].op, Op::Input(_));
        let is_fixed = !is_input && node.args.iter().all(|&arg| egraph[arg].data.is_fixed);
        Class { members: [id].into_iter().collect(), is_fixed, name: None, rewritten_by: Vec::new() }
    }

    fn merge(&mut self, kept: &mut Class, other: Class) -> DidMerge {
        let other_is_older = other.members[0] < kept.members[0];
        kept.name = if other_is_older { other.name.or(kept.name) } else { kept.name.or(other.name) };
        kept.members.extend(other.members);
        kept.members.sort_unstable();
        kept.members.dedup();
        kept.is_fixed |= other.is_fixed;
        kept.rewritten_by.extend(other.rewritten_by);
        DidMerge(false, false)
    }
}

/// Where an e-node came from.
#[derive(Clone, Copy, Debug)]
pub struct History {
    pub origin: Option<Origin>,
    /// The e-node that a rule was applied to in making this one; `None` if it was imported.
    pub parent: Option<Id>,
    /// Whether it is an imported addition that only another addition reads, in any order.
    pub is_partial_sum: bool,
    /// Whether a rule has found a form that is always better, so that extraction must not choose this one.
    pub is_superseded: bool,
    /// Whether it is there only for extraction, so that matching passes it over.
    pub is_terminal: bool,
}

/// One e-node, with canonical operands.
#[derive(Clone, Debug)]
pub struct Member {
    pub id: Id,
    pub operation: Rc<Operation>,
    pub args: SmallVec<[Id; 3]>,
}

pub struct EGraph {
    inner: egg::EGraph<ENode, Operations>,
    history: Vec<History>,
    /// The class of each of the graph's outputs.
    pub outputs: Vec<Id>,
    /// Whether what is extracted will be differentiated.
    pub is_for_gradients: bool,
    /// How many e-nodes there were before the last rules ran.
    pub settled: usize,
    pub streaming: Streaming,
    /// For each e-node that streams a product: the classes that it is meant to do away with.
    pub streamed: IndexMap<Id, Vec<Id>, FxBuildHasher>,
    /// As in the graph that was imported.
    pub limit_reached: Option<(Limit, Option<Origin>)>,
}

impl EGraph {
    pub fn import(graph: &Graph, streaming: Streaming) -> Self {
        let live = graph.live();
        let mut readers: Vec<SmallVec<[NodeId; 2]>> = vec![SmallVec::new(); graph.node_count()];
        live.iter().for_each(|&id| graph[id].args.iter().for_each(|&arg| readers[arg].push(id)));
        let is_sum = |id: NodeId| graph[id].op == Op::Map(Func::Add);
        let sole_reader = |id: NodeId| if let [reader] = readers[id][..] { Some(reader) } else { None };
        let only_reorders = |id: NodeId| matches!(&graph[id].op, Op::View(view) if !view.is_padded() && view.len() == graph[graph[id].args[0]].len);

        let (inner, history, outputs, is_for_gradients, settled, streamed) = Default::default();
        let limit_reached = graph.limit_reached;
        let mut egraph =
            Self { inner, history, outputs, is_for_gradients, settled, streaming, streamed, limit_reached };
        let mut classes = vec![Id::default(); graph.node_count()];
        for id in live {
            let node = &graph[id];
            let reader = sole_reader(id)
                .and_then(|next| if only_reorders(next) { sole_reader(next) } else { Some(next) });
            let is_partial_sum = is_sum(id) && reader.is_some_and(is_sum);
            let history = History {
                origin: graph.origin_of(id),
                parent: None,
                is_partial_sum,
                is_superseded: false,
                is_terminal: false,
            };
            let args: SmallVec<[Id; 3]> = node.args.iter().map(|&arg| classes[arg]).collect();
            let operation = Operation { op: node.op.clone(), dtype: node.dtype, len: node.len.clone() };
            classes[id] = egraph.insert(operation, &args, history);
            egraph.inner[classes[id]].data.name = graph.name_of(id);
        }
        egraph.outputs = graph.outputs.iter().map(|output| classes[output.node]).collect();
        egraph
    }

    /// The number of e-nodes ever added. Their ids count up from 0.
    pub fn size(&self) -> usize {
        self.history.len()
    }

    pub fn find(&self, id: Id) -> Id {
        self.inner.find(id)
    }

    pub fn class(&self, id: Id) -> &Class {
        &self.inner[id].data
    }

    pub fn history(&self, member: Id) -> &History {
        &self.history[usize::from(member)]
    }

    pub fn arity(&self, id: Id) -> usize {
        self.inner.id_to_node(id).args.len()
    }

    pub fn member(&self, id: Id) -> Member {
        let node = self.inner.id_to_node(id);
        let args = node.args.iter().map(|&arg| self.find(arg)).collect();
        Member { id, operation: self.inner.analysis.0[node.operation].clone(), args }
    }

    /// The operation of an e-node, which also gives the type and length of its class.
    pub fn operation(&self, id: Id) -> &Operation {
        &self.inner.analysis.0[self.inner.id_to_node(id).operation]
    }

    /// The e-nodes that compute a class, or any class that it is a view of. Finding them needs no index arithmetic.
    pub fn behind_views(&self, class: Id) -> SmallVec<[Id; 4]> {
        let (mut classes, mut computed) =
            (SmallVec::<[Id; 4]>::from_iter([self.find(class)]), SmallVec::new());
        let mut next = 0;
        while let Some(&class) = classes.get(next) {
            for &id in &self.class(class).members {
                if matches!(&self.operation(id).op, Op::View(view) if !view.is_padded()) {
                    let source = self.find(self.inner.id_to_node(id).args[0]);
                    if !classes.contains(&source) {
                        classes.push(source);
                    }
                } else {
                    computed.push(id);
                }
            }
            next += 1;
        }
        computed
    }

    /// The number, if every element of a class is that one.
    pub fn as_number(&self, class: Id) -> Option<f64> {
        self.behind_views(class).iter().find_map(|&id| match self.operation(id).op {
            Op::Scalar(number) => Some(number.to_f64()),
            _ => None,
        })
    }

    /// Adds an e-node for a rule that is being applied to `parent`, and gives its class.
    pub fn add(&mut self, operation: Operation, args: &[Id], parent: Id) -> Id {
        let origin = self.history(parent).origin;
        self.insert(
            operation,
            args,
            History {
                origin,
                parent: Some(parent),
                is_partial_sum: false,
                is_superseded: false,
                is_terminal: false,
            },
        )
    }

    pub fn lookup(&self, operation: &Operation, args: &[Id]) -> Option<Id> {
        self.inner
            .lookup(ENode { operation: self.inner.analysis.0.get_index_of(operation)?, args: args.into() })
    }

    /// Records that `rule` found two classes equal. Returns whether that is news.
    pub fn union(&mut self, a: Id, b: Id, rule: &'static str) -> bool {
        let (x, y) = (self.operation(a), self.operation(b));
        assert!(x.dtype == y.dtype && x.len == y.len, "rule `{rule}` equated {x:?} with {y:?}");
        let is_new = self.inner.union(a, b);
        if is_new {
            self.inner[a].data.rewritten_by.push(rule);
        }
        is_new
    }

    pub fn supersede(&mut self, member: Id) {
        self.history[usize::from(member)].is_superseded = true;
    }

    pub fn hide_from_rules(&mut self, member: Id) {
        self.history[usize::from(member)].is_terminal = true;
    }

    /// Restores congruence after unions.
    pub fn rebuild(&mut self) {
        self.inner.rebuild();
    }

    fn insert(&mut self, operation: Operation, args: &[Id], history: History) -> Id {
        let (operation, _) = self.inner.analysis.0.insert_full(Rc::new(operation));
        let id = self.inner.add(ENode { operation, args: args.into() });
        self.history.resize(self.inner.nodes().len(), history);
        id
    }
}
