//! Evaluates, when asked and within a budget, the tensors that a graph's structure depends on.

use einfuse_core::{DType, Dim, Func, Scalar, Sizes, Symbol, Tensor};

use super::fold::Known;
use super::{Builder, Value};
use crate::limits::{FIXED_INPUT, FOLDED_AT_ONCE, FOLDED_IN_ALL, LISTED_LENGTHS, RANK};
use crate::{Argument, Cuts, Error, Node, NodeId, Op, Result, ensure, reference};

/// What visiting a node costs, in elements.
const NODE_COST: i64 = 64;
/// No list of lengths is longer than a shape.
const LONGEST_LIST: i64 = RANK.most as i64;

impl Builder<'_> {
    /// The elements of a few integers, if they are at hand with no guard or specialisation.
    pub fn as_lengths(&self, value: &Value) -> Option<Vec<Dim>> {
        let elements =
            self.known.get(&value.id).filter(|_| matches!(value.dtype, DType::I32 | DType::I64))?;
        Some(elements.iter().map(Known::to_dim).collect())
    }

    /// The elements of an integer tensor that a shape depends on, in terms of the dimensions where possible.
    pub fn known_lengths(&mut self, value: &Value) -> Result<Vec<Dim>> {
        let lengths = self.known_offsets(value)?;
        self.pin_if_involved(&lengths)?;
        Ok(lengths)
    }

    /// The same for integers that are never multiplied together, such as pads, so that any number may stay symbolic.
    pub fn known_offsets(&mut self, value: &Value) -> Result<Vec<Dim>> {
        ensure!(!value.dtype.is_float(), "expected integers, found {}", value.dtype);
        LISTED_LENGTHS.check(self.size_of(&value.size()))?;
        Ok(match self.known.get(&value.id) {
            Some(elements) => elements.iter().map(Known::to_dim).collect(),
            None => self.known_tensor(value)?.scalars().map(|element| Dim::new(element.to_i64())).collect(),
        })
    }

    /// The contents of a tensor that the graph's structure depends on. The dimensions that it involves are
    /// pinned, and the plan is specialised on the inputs that it comes from.
    pub fn known_tensor(&mut self, value: &Value) -> Result<Tensor> {
        if let Some(tensor) = self.as_constant(value) {
            return self.spend(tensor.len() as i64).map(|()| tensor);
        }
        if self.has_deferred && !self.depends_on_input(value) {
            self.lessons.guards_remainders = true;
            return Err(self.restart());
        }
        let nodes = self.graph.reachable([value.id]);
        if self.cuts >= Cuts::ForData && self.is_too_varied(value, &nodes) {
            return Err(Error::NeedsRun("it needs values that are computed at run time"));
        }
        for id in nodes {
            let node = self.graph[id].clone();
            if let Op::Input(name) = node.op {
                FIXED_INPUT.check(self.size_of(&node.len)).map_err(|error| error.at(format!("`{name}`")))?;
                let given = self.request.values.iter().find(|given| given.0 == name);
                let given = given.ok_or(Error::NeedsValue(name))?;
                self.pin(&node.len)?;
                // A copy, since the caller may go on to reuse the memory for other values.
                let values = Tensor::from_scalars(given.1.dtype(), given.1.scalars());
                let values = values.reshaped(given.1.shape().into()).unwrap_or(values);
                self.lessons.fixed_inputs.push((name, values));
                return Err(self.restart());
            }
            node.op.dims().into_iter().chain([&node.len]).try_for_each(|dim| self.pin(dim).map(drop))?;
            self.spend(reference::work(&node, &Sizes::default()))?;
        }
        let elements = reference::evaluate(&self.graph, &[value.id], &Sizes::default(), &[])?.remove(0);
        Ok(self.tensor_of(value, elements))
    }

    /// Whether specialising on what a value comes from would take a plan for nearly every run.
    fn is_too_varied(&mut self, value: &Value, nodes: &[NodeId]) -> bool {
        let is_few =
            |node: &Node, most: i64| !node.dtype.is_float() && node.len.as_const().is_some_and(|n| n <= most);
        if !self.depends_on_input(value) {
            let is_argument =
                |name| self.request.arguments.iter().any(|argument| argument.dims.contains(&name));
            let varies = |name: Symbol| self.cuts == Cuts::ForPins || is_argument(name);
            let mut dims = nodes.iter().flat_map(|&id| self.graph[id].op.dims());
            return is_few(&self.graph[value.id], LONGEST_LIST) && dims.any(|dim| dim.symbols().any(varies));
        }
        let data = || nodes.iter().filter(|&&id| self.is_data[id]).map(|&id| &self.graph[id]);
        let is_whole_input = data().all(|node| {
            matches!(node.op, Op::Input(_) | Op::View(_) | Op::Map(Func::Cast(_))) && node.len == value.size()
        });
        let is_from_arguments = data().all(|node| match node.op {
            Op::Input(_) => {
                !node.dtype.is_float() && self.size_of(&node.len) <= Argument::MOST_ELEMENTS as i64
            }
            _ => is_few(node, LONGEST_LIST),
        });
        !is_whole_input && !is_from_arguments
    }

    /// The elements of a tensor that depends on no input, at the requested sizes, unless they are too much work.
    /// For early checks: a decision made on them would not be guarded.
    pub fn preview(&mut self, value: &Value) -> Result<Option<Vec<Scalar>>> {
        if self.depends_on_input(value) || FOLDED_IN_ALL.check(self.folded).is_err() {
            return Ok(None);
        }
        let (nodes, sizes) = (self.graph.reachable([value.id]), &self.request.sizes);
        self.folded += NODE_COST * nodes.len() as i64;
        if nodes.into_iter().any(|id| self.spend(reference::work(&self.graph[id], sizes)).is_err()) {
            return Ok(None);
        }
        Ok(reference::evaluate(&self.graph, &[value.id], sizes, &[])?.pop())
    }

    pub fn depends_on_input(&mut self, value: &Value) -> bool {
        for id in self.is_data.len()..=value.id {
            let node = &self.graph[id];
            let reads_data = node.args.iter().any(|&arg: &NodeId| self.is_data[arg]);
            self.is_data.push(reads_data || matches!(node.op, Op::Input(_)));
        }
        self.is_data[value.id]
    }

    fn spend(&mut self, elements: i64) -> Result<()> {
        FOLDED_AT_ONCE.check(elements)?;
        self.folded += elements.max(NODE_COST);
        FOLDED_IN_ALL.check(self.folded)
    }
}
