//! Programs of plans: a model whose lengths or control flow depend on data, as straight stages and what lies between.
//!
//! A [`Block`] is a graph, a branch, a loop's body or a call of a function. Its nodes are lowered in order until one
//! needs a result that only a run can give. What has been lowered is then a [`Stage`], which becomes an ordinary
//! plan, and the next stage is built once that has run. Branches and loops are [`Instruction`]s between stages.

mod constants;
mod instruction;
mod stage;

use std::path::Path;
use std::sync::Arc;

use einfuse_core::Symbol;
use einfuse_ir::{Origin, Result, Signature};
use rustc_hash::FxHashMap;

use self::constants::{Constant, Constants};
pub use self::instruction::{Action, Instruction, ScanAxis};
pub use self::stage::{
    Elements, Export, ExportedTensor, Import, Position, Provider, Stage, Stop, SymbolicTensor, may_fail,
};
use crate::attribute::Attributes;
use crate::graph::{Function, Node, OnnxGraph, place};
use crate::{limits, order};

/// A position in [`Program::blocks`].
pub type BlockId = usize;

pub struct Program {
    /// Each comes after those that it runs, so the model's own graph is the last.
    pub blocks: Vec<Block>,
    constants: Constants,
    functions: Arc<[Function]>,
    file: Option<Arc<Path>>,
    /// How many nodes its blocks have.
    size: usize,
}

#[derive(Default)]
pub struct Block {
    pub inputs: Vec<Symbol>,
    /// The tensors that it takes from the block around it, each by its name here and its name there.
    pub captures: Vec<(Symbol, Symbol)>,
    pub outputs: Vec<Symbol>,
    /// By node: what runs it, if no stage can.
    pub instructions: FxHashMap<usize, Instruction>,
    /// Without those that give constants, which each stage lowers for itself so that they stay weights.
    nodes: Vec<Node>,
    constants: FxHashMap<Symbol, Constant>,
    /// The last node to read each name. An output is read after all the nodes.
    last_reads: FxHashMap<Symbol, usize>,
    caller: Caller,
    depth: usize,
}

/// The node that called the function that a block is in, and its attributes.
#[derive(Clone, Default)]
struct Caller {
    origin: Option<Origin>,
    attributes: Attributes,
}

impl Block {
    /// Whether this node, a later one or an output reads a name.
    pub fn is_live(&self, name: Symbol, node: usize) -> bool {
        self.last_reads.get(&name).is_some_and(|&last| last >= node)
    }

    /// An empty block within this one, which has these of its names, each under a name of its own.
    fn inner(&self, graph: &OnnxGraph, names: impl IntoIterator<Item = (Symbol, Symbol)>) -> Self {
        let (inputs, outputs, caller) = (graph.inputs.clone(), graph.outputs.clone(), self.caller.clone());
        let mut block = Self { inputs, outputs, caller, depth: self.depth + 1, ..Self::default() };
        for (own, outer) in names {
            match self.constants.get(&outer) {
                Some(&constant) => _ = block.constants.insert(own, constant),
                None => block.captures.push((own, outer)),
            }
        }
        block
    }
}

impl Program {
    pub(crate) fn new(
        graph: &OnnxGraph,
        signature: &Signature,
        functions: Arc<[Function]>,
        file: Option<Arc<Path>>,
    ) -> Result<Self> {
        let mut program =
            Self { blocks: Vec::new(), constants: Constants::default(), functions, file, size: 0 };
        let inputs = signature.inputs.iter().map(|input| input.name).collect();
        program.add(Block { inputs, outputs: signature.outputs.clone(), ..Block::default() }, graph)?;
        Ok(program)
    }

    pub fn main(&self) -> BlockId {
        self.blocks.len() - 1
    }

    /// Adds a block, with the nodes of a graph that its outputs need after any that it has.
    fn add(&mut self, mut block: Block, graph: &OnnxGraph) -> Result<BlockId> {
        limits::NESTING.check(block.depth)?;
        self.size += graph.nodes.len() + 1;
        limits::NODES.check(self.size)?;

        let needed = order::needed(graph, &block.outputs);
        // An input may take a weight's place.
        for (name, weight) in needed.weights.into_iter().filter(|weight| !block.inputs.contains(&weight.0)) {
            block.constants.insert(*name, self.constants.add_weight(*name, weight.clone()?));
        }
        for node in needed.nodes {
            let attributes = node.attributes.bound(&block.caller.attributes).into_owned();
            let node = Node { attributes, ..node.clone() };
            if !self.constants.add_node(&node, &mut block.constants) {
                let instruction = self.instruction(&block, &node).map_err(|e| e.at(place(node.origin)))?;
                block.instructions.extend(instruction.map(|instruction| (block.nodes.len(), instruction)));
                block.nodes.push(node);
            }
        }
        let reads = block.nodes.iter().zip(0..).flat_map(|(node, n)| node.reads().map(move |name| (name, n)));
        block.last_reads = reads.chain(block.outputs.iter().map(|&name| (name, block.nodes.len()))).collect();
        self.blocks.push(block);
        Ok(self.blocks.len() - 1)
    }
}
