//! A step under construction. Until the plan is finished, a buffer is numbered by the node that it holds.

use einfuse_ir::{NodeId, Space};
use einfuse_plan::{Affine, Axis, Kernel, Reg, Routine, Store, Symbol};

use super::code::Code;

#[derive(Clone)]
pub struct Group<'g> {
    pub space: Space<'g>,
    pub kind: Kind,
    /// The digits that `code` runs over: the rows, then any columns.
    pub rows: Vec<Axis>,
    pub columns: Vec<Axis>,
    pub code: Code,
    /// The roots that the group computes, where it holds them.
    pub values: Vec<Held>,
    /// What `code` loads with no bounds or lookups.
    pub loads: Vec<(NodeId, Affine)>,
    /// Every node that it loads at all.
    pub inputs: Vec<NodeId>,
    /// What could be stored. Those that nothing reads are dropped at the end.
    pub stores: Vec<Store>,
    pub sources: Vec<Symbol>,
}

/// At each point of a group, `reg` is the element of `node` at `index`.
#[derive(Clone)]
pub struct Held {
    pub node: NodeId,
    pub index: Affine,
    pub reg: Reg,
}

/// A kernel's roles and operands are on the digits of the group's space, and its epilogue is the group's code.
#[derive(Clone)]
pub enum Kind {
    Generated,
    /// Nothing joins it: its stores are not at the points of its loop.
    Scatter,
    /// With its operands and its result.
    Routine(Routine, Vec<NodeId>, NodeId),
    /// A product, an attention or its gradient.
    Kernel(Kernel),
}

impl<'g> Group<'g> {
    pub fn new(space: Space<'g>, rows: Vec<Axis>) -> Self {
        let (columns, values, loads, inputs, stores, sources) = Default::default();
        Self {
            space,
            kind: Kind::Generated,
            rows,
            columns,
            code: Code::default(),
            values,
            loads,
            inputs,
            stores,
            sources,
        }
    }

    /// Records that the group computes a root.
    pub fn hold(&mut self, node: NodeId, index: Affine, reg: Reg) {
        self.stores.push(Store::new(reg, node, index.clone()));
        self.values.push(Held { node, index, reg });
    }

    pub fn leaves(&self) -> Vec<Axis> {
        self.space.leaves(&[&self.rows[..], &self.columns].concat())
    }
}
