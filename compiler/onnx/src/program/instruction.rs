//! The nodes that can be run between stages.

use einfuse_core::Symbol;
use einfuse_ir::{Origin, Result, ensure};

use super::{Block, BlockId, Caller, Program};
use crate::attribute::{Attribute, Attributes};
use crate::graph::{Callee, Node, OnnxGraph, place};
use crate::header::Declaration;
use crate::ops::{self, ScanLayout};

pub struct Instruction {
    /// How messages name its node.
    pub place: String,
    /// `None` for an optional one that is left out.
    pub inputs: Vec<Option<Symbol>>,
    pub outputs: Vec<Option<Symbol>>,
    pub action: Action,
}

/// Inputs and outputs are those of the ONNX operator.
pub enum Action {
    /// The block for false, and the one for true.
    If([BlockId; 2]),
    /// With what the body declares of the outputs that are stacked, for a loop of no rounds.
    Loop {
        body: BlockId,
        stacked: Vec<Declaration>,
    },
    /// The body captures the scanned tensors whole. After the carried values it takes the round's position in each.
    Scan {
        body: BlockId,
        scanned: Vec<ScanAxis>,
        stacked: Vec<(ScanAxis, Declaration)>,
    },
    /// A function, whose block captures the arguments.
    Call(BlockId),
    Identity,
    OptionalHasElement,
    SequenceAt,
    SequenceErase,
    SequenceInsert,
    SequenceLength,
    SequenceMap(BlockId),
    SplitToSequence {
        axis: i64,
        keeps_axis: bool,
    },
    ConcatFromSequence {
        axis: i64,
        is_new_axis: bool,
    },
}

#[derive(Clone, Copy)]
pub struct ScanAxis {
    /// It may count from the end.
    pub axis: i64,
    pub is_reversed: bool,
}

impl Program {
    /// Adds the blocks that a node runs.
    pub(super) fn instruction(&mut self, outer: &Block, node: &Node) -> Result<Option<Instruction>> {
        let attributes = &node.attributes;
        let graph = |name| attributes.required(name, Attributes::graph);
        let action = match (node.callee, &*node.origin.operator.to_string()) {
            (Callee::Function(position), _) => Action::Call(self.add_call(outer, node, position)?),
            (_, "If") => {
                let mut branch = |name| self.add_subgraph(outer, graph(name)?, 0);
                Action::If([branch("else_branch")?, branch("then_branch")?])
            }
            (_, "Loop") => {
                let (body, given) = (graph("body")?, node.inputs.len().max(2));
                let stacked = stacked(body, given - 1)?;
                Action::Loop { body: self.add_subgraph(outer, body, given)?, stacked }
            }
            (_, "Scan") => self.add_scan(outer, node, graph("body")?)?,
            (_, "Identity" | "Optional" | "OptionalGetElement") => Action::Identity,
            (_, "OptionalHasElement") => Action::OptionalHasElement,
            (_, "SplitToSequence") => Action::SplitToSequence {
                axis: attributes.int_or("axis", 0)?,
                keeps_axis: attributes.flag("keepdims", true)?,
            },
            (_, "SequenceAt") => Action::SequenceAt,
            (_, "SequenceErase") => Action::SequenceErase,
            (_, "SequenceInsert") => Action::SequenceInsert,
            (_, "SequenceLength") => Action::SequenceLength,
            (_, "SequenceMap") => {
                Action::SequenceMap(self.add_subgraph(outer, graph("body")?, node.inputs.len())?)
            }
            (_, "ConcatFromSequence") => Action::ConcatFromSequence {
                axis: attributes.required("axis", Attributes::int)?,
                is_new_axis: attributes.flag("new_axis", false)?,
            },
            _ => return Ok(None),
        };
        let inputs = if matches!(action, Action::Call(_)) { Vec::new() } else { node.inputs.clone() };
        Ok(Some(Instruction { place: place(node.origin), inputs, outputs: node.outputs.clone(), action }))
    }

    fn add_subgraph(&mut self, outer: &Block, graph: &OnnxGraph, given: usize) -> Result<BlockId> {
        graph.check_inputs(given)?;
        self.add(outer.inner(graph, captures(graph)), graph)
    }

    fn add_call(&mut self, outer: &Block, node: &Node, position: usize) -> Result<BlockId> {
        let functions = self.functions.clone();
        let function = &functions[position];
        let arguments = function.body.inputs.iter().zip(&node.inputs);
        let block = outer.inner(&function.body, arguments.filter_map(|(&own, &given)| Some((own, given?))));
        let origin = Some(node.origin_within(outer.caller.origin));
        let caller = Caller { origin, attributes: function.attributes_for(node, &node.attributes)? };
        self.add(Block { inputs: Vec::new(), caller, ..block }, &function.body)
    }

    /// The body looks up its own slices, so that they are fused with their readers and never copied.
    fn add_scan(&mut self, outer: &Block, node: &Node, graph: &OnnxGraph) -> Result<Action> {
        graph.check_inputs(node.inputs.len())?;
        let layout = ScanLayout::new(node.opset, &node.attributes, node.inputs.len(), graph)?;
        let slices = &graph.inputs[layout.carried..];
        let [wholes, positions] = ["whole", "position"]
            .map(|part| slices.iter().map(|name| Symbol::new(&format!("{name}#{part}"))).collect::<Vec<_>>());
        let given = wholes.iter().zip(&node.inputs[layout.carried..]);
        let given = given.filter_map(|(&whole, &name)| Some((whole, name?)));

        let mut block = outer.inner(graph, captures(graph).chain(given));
        block.inputs.splice(layout.carried.., positions.iter().copied());
        let lookups = slices.iter().zip(&layout.scanned).enumerate().map(|(n, (&slice, scanned))| Node {
            origin: Origin { name: slice, ..node.origin },
            callee: ops::find("", "Gather").map_or(Callee::Unknown, Callee::Operator),
            opset: node.opset,
            inputs: vec![Some(wholes[n]), Some(positions[n])],
            outputs: vec![Some(slice)],
            attributes: Attributes(vec![("axis".into(), Attribute::Int(scanned.axis))]),
        });
        block.nodes = lookups.collect();
        let stacked = layout.stacked.into_iter().zip(stacked(graph, layout.carried)?).collect();
        Ok(Action::Scan { body: self.add(block, graph)?, scanned: layout.scanned, stacked })
    }
}

fn captures(graph: &OnnxGraph) -> impl Iterator<Item = (Symbol, Symbol)> {
    graph.captures.iter().map(|&(name, _)| (name, name))
}

/// A body's outputs after those that it hands to the next round.
fn stacked(body: &OnnxGraph, handed_on: usize) -> Result<Vec<Declaration>> {
    let given = body.outputs.len();
    ensure!(given >= handed_on, "the body gives {given} outputs, and must give at least {handed_on}");
    Ok(body.declared_outputs[handed_on..].to_vec())
}
