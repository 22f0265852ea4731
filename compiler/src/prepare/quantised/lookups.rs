//! Embeddings: a lookup in a dequantised table becomes lookups of its codes, scales and zero points.

use einfuse_ir::{Addressing, NodeId, Op};
use einfuse_plan::{Axis, Dim};

use super::terms::{Element, Terms};
use crate::rebuild::Rebuild;

/// The most operations that are done again at each lookup.
const MOST_OPERATIONS: usize = 32;

pub fn look_up_codes(
    rebuild: &mut Rebuild,
    id: NodeId,
    addressing: &Addressing,
) -> Result<NodeId, &'static str> {
    let args: Vec<NodeId> = rebuild.old[id].args.iter().map(|&arg| rebuild.of(arg)).collect();
    let mut terms = Terms::new(&mut rebuild.new, &rebuild.old.facts, &addressing.base.extents);
    let (mut index, mut looked_up) = (addressing.base.index.clone(), Vec::new());
    for (extent, stride) in &addressing.axes {
        looked_up.push(terms.space.add(extent.clone()));
        index.add_term(looked_up[looked_up.len() - 1], stride.clone());
    }
    let mut lookup = Lookup { terms, looked_up, positions: &args[1..], budget: MOST_OPERATIONS };
    lookup
        .of(&Element { node: args[0], index })
        .ok_or("the entries that are looked up do not lie on whole bytes and blocks")
}

struct Lookup<'a> {
    /// Its digits are those of the result.
    terms: Terms<'a>,
    /// A digit for each position.
    looked_up: Vec<Axis>,
    positions: &'a [NodeId],
    budget: usize,
}

impl Lookup<'_> {
    fn of(&mut self, element: &Element) -> Option<NodeId> {
        let element = self.terms.at(element.node, &element.index);
        let (node, digits) = (self.terms.graph[element.node].clone(), self.terms.digits.clone());
        match node.op {
            _ if !self.terms.varies_along(&element, &self.looked_up) => {
                Some(self.terms.lay_out(&element, &digits))
            }
            Op::Map(func) => {
                self.budget = self.budget.checked_sub(1)?;
                let args = node.args.iter().map(|&node| self.of(&Element { node, ..element.clone() }));
                let args: Vec<NodeId> = args.collect::<Option<_>>()?;
                Some(self.terms.graph.map(func, &args))
            }
            // Such a table would be stored whole.
            Op::View(_) | Op::Decode(_) if node.dtype.is_float() => None,
            _ => {
                let (space, index) = (&self.terms.space, self.terms.space.normal(&element.index));
                let axis = |&digit: &Axis| {
                    let stride = space.leaves(&[digit]).last().map_or(Dim::ZERO, |&leaf| index.stride(leaf));
                    let own = &space.normal(&space.position(&[digit])) * &stride;
                    let is_linear =
                        space.leaves(&[digit]).iter().all(|&leaf| own.stride(leaf) == index.stride(leaf));
                    is_linear.then(|| (space.extent(digit).clone(), stride))
                };
                let axes = self.looked_up.iter().map(axis).collect::<Option<_>>()?;
                let op = Op::Gather(Addressing { base: space.access(&digits, &index), axes });
                let (args, len) = ([&[element.node], self.positions].concat(), space.size(&digits));
                Some(self.terms.graph.add(op, &args, node.dtype, len))
            }
        }
    }
}
