//! Evaluates, when asked and within a budget, the tensors that a graph's structure depends on.

use einfuse_core::{Dim, Scalar, Sizes, Tensor};

use super::fold::Known;
use super::{Builder, Value};
use crate::limits::{FIXED_INPUT, FOLDED_AT_ONCE, FOLDED_IN_ALL, LISTED_LENGTHS};
use crate::{Error, NodeId, Op, Result, ensure, reference};

/// What visiting a node costs, in elements.
const NODE_COST: i64 = 64;

impl Builder<'_> {
    /// The elements of an integer tensor that a shape depends on, in terms of the dimensions where possible.
    pub fn known_lengths(&mut self, value: &Value) -> Result<Vec<Dim>> {
        ensure!(!value.dtype.is_float(), "expected integers, found {}", value.dtype);
        LISTED_LENGTHS.check(self.size_of(&value.size()))?;
        let lengths: Vec<Dim> = match self.known.get(&value.id) {
            Some(elements) => elements.iter().map(Known::to_dim).collect(),
            None => self.known_tensor(value)?.scalars().map(|element| Dim::new(element.to_i64())).collect(),
        };
        self.pin_if_involved(&lengths)?;
        Ok(lengths)
    }

    /// The contents of a tensor that the graph's structure depends on. The dimensions that it involves are
    /// pinned, and the plan is specialised on the inputs that it comes from.
    pub fn known_tensor(&mut self, value: &Value) -> Result<Tensor> {
        if let Some(tensor) = self.as_constant(value) {
            return self.spend(tensor.len() as i64).map(|()| tensor);
        }
        for id in self.graph.reachable([value.id]) {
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
