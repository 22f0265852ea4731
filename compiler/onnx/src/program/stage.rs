//! Lowers the nodes of a block, from some position, as far as they go without a run.

use std::cell::RefCell;
use std::sync::Arc;

use einfuse_core::{DType, Dim, Guard, Symbol, Tensor};
use einfuse_ir::{Builder, Cuts, Error, Graph, NodeId, Op, Request, Result, Value, build_with};
use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use super::constants::Lowered;
use super::{Block, BlockId, Program};
use crate::emit::{Counted, Item, Scope, Totals};
use crate::graph::{Node, place};
use crate::model::placed;

/// A longer constant reaches the next stage as data.
const LONGEST_CONSTANT: usize = 64;

/// Where a stage starts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    pub block: BlockId,
    pub node: usize,
    /// Whether the stage before has counted the length of that node's result.
    pub is_counted: bool,
}

/// What is known of a tensor that passes between stages, in terms of one stage's dimensions.
#[derive(Clone)]
pub struct SymbolicTensor {
    pub dtype: DType,
    pub shape: Vec<Dim>,
    pub elements: Elements,
}

#[derive(Clone)]
pub enum Elements {
    Data,
    /// A few integers that may decide shapes.
    Lengths(Vec<Dim>),
    Constant(Tensor),
}

/// What a name stands for when a stage starts.
#[derive(Clone)]
pub enum Import {
    Absent,
    /// Only an instruction can read it, so that no plan depends on its length.
    Sequence,
    Tensor(SymbolicTensor),
}

/// What a name stands for once a stage has run.
pub enum Export {
    Tensor(ExportedTensor),
    Sequence(Vec<ExportedTensor>),
}

pub struct ExportedTensor {
    pub known: Arc<SymbolicTensor>,
    pub provider: Provider,
}

#[derive(Clone)]
pub enum Provider {
    /// The plan's output at this position, perhaps under another shape.
    Output(usize),
    /// A tensor that the stage was given, perhaps under another shape.
    Import(Symbol),
    Lengths(Vec<Dim>),
    Constant(Tensor),
}

/// How a stage's graph is joined to the rest of its block.
pub struct Stage {
    pub imports: IndexMap<Symbol, Import>,
    pub exports: Vec<(Symbol, Export)>,
    /// The first node that it leaves undone.
    pub end: usize,
    pub stop: Stop,
    /// Why it ends there, in words.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The block has no more nodes.
    End,
    /// The next node needs the values of an operand.
    Value,
    /// The next node needs a count that it has had this stage make.
    Count,
    /// The next node is run as an instruction.
    Instruction,
}

impl Program {
    /// `at_hand` has all that the stage might read, and the request has the sizes of their dimensions.
    pub fn stage(
        &self,
        start: Position,
        at_hand: &FxHashMap<Symbol, Import>,
        request: &Request,
    ) -> Result<(Graph, Stage)> {
        let (block, stage) = (&self.blocks[start.block], RefCell::new(None));
        let graph = build_with(request, |builder| {
            let (totals, caller) = (Totals::default(), &block.caller);
            let scope = Scope::new(&self.functions, caller.origin, &caller.attributes, &totals);
            let (imports, lowered, providers) = Default::default();
            let lowering = Lowering { program: self, block, at_hand, scope, imports, lowered, providers };
            *stage.borrow_mut() = Some(lowering.run(builder, start)?);
            Ok(())
        });
        let mut graph = graph.map_err(|error| placed(self.file.as_deref(), error))?;
        let stage = stage.into_inner().expect("a build that succeeds has made a stage");
        keep_own_dimensions(&mut graph, &stage, request);
        Ok((graph, stage))
    }
}

/// Whether a stage can meet a bad index. A scan's lookups of its own slices cannot.
pub fn may_fail(graph: &Graph) -> bool {
    let scan = Symbol::new("Scan");
    graph.live().into_iter().any(|id| {
        matches!(&graph[id].op, Op::Gather(at) | Op::Scatter(at, _) if !at.axes.is_empty())
            && graph.origin_of(id).is_none_or(|origin| origin.operator != scan)
    })
}

/// A plan must not depend on the sizes of tensors that it does not read.
fn keep_own_dimensions(graph: &mut Graph, stage: &Stage, request: &Request) {
    let mut own: Vec<Symbol> = request.arguments.iter().flat_map(|argument| argument.dims.clone()).collect();
    for import in stage.imports.values() {
        if let Import::Tensor(SymbolicTensor { shape, elements, .. }) = import {
            let lengths = if let Elements::Lengths(lengths) = elements { &lengths[..] } else { &[] };
            own.extend(shape.iter().chain(lengths).flat_map(Dim::symbols));
        }
    }
    graph.dims.retain(|name| own.contains(name));
    let all = std::mem::take(&mut graph.facts);
    for guard @ (Guard::Zero(dim) | Guard::NonNegative(dim)) in all.guards() {
        if dim.symbols().all(|name| own.contains(&name)) {
            graph.facts.assume(guard.clone());
        }
    }
}

struct Lowering<'a> {
    program: &'a Program,
    block: &'a Block,
    at_hand: &'a FxHashMap<Symbol, Import>,
    scope: Scope<'a>,
    imports: IndexMap<Symbol, Import>,
    lowered: Lowered,
    /// The nodes whose elements a run has in memory anyway.
    providers: FxHashMap<NodeId, Provider>,
}

impl Lowering<'_> {
    fn run(mut self, builder: &mut Builder, start: Position) -> Result<Stage> {
        let (block, mut end) = (self.block, start.node);
        if start.is_counted {
            self.resume(builder, &block.nodes[end])?;
        }
        let mut reason = None;
        while let Some(node) = block.nodes.get(end).filter(|_| reason.is_none()) {
            // A first node must make progress. Its operands are all at hand, so a plan can be specialised on them.
            builder.cuts = match end > start.node || block.instructions.contains_key(&end) {
                true => Cuts::ForPins,
                false => Cuts::ForCounts,
            };
            reason = self.lower(builder, node, end)?.map(|why| format!("{}: {why}", place(node.origin)));
            end += usize::from(reason.is_none());
            self.scope.give_count(None);
        }

        let defined = block.nodes[start.node..end].iter().flat_map(|node| node.outputs.iter().flatten());
        let mut names: Vec<Symbol> = defined.copied().filter(|&name| block.is_live(name, end)).collect();
        let (stop, wanted) = match (block.instructions.get(&end), self.scope.take_wanted_count()) {
            _ if reason.is_none() => (Stop::End, block.outputs.clone()),
            (Some(instruction), _) => {
                (Stop::Instruction, instruction.inputs.iter().flatten().copied().collect())
            }
            (None, Some(counted)) => return self.stop_to_count(builder, names, counted, end, reason),
            (None, None) => (Stop::Value, Vec::new()),
        };
        names.extend(wanted.into_iter().filter(|name| block.constants.contains_key(name)));
        Ok(Stage { exports: self.exports(builder, names)?, imports: self.imports, end, stop, reason })
    }

    /// Lowers a node, or says why that needs a run first.
    fn lower(&mut self, builder: &mut Builder, node: &Node, position: usize) -> Result<Option<String>> {
        node.reads().try_for_each(|name| self.fetch(builder, name))?;
        if node.reads().any(|name| matches!(self.imports.get(&name), Some(Import::Sequence))) {
            let why = "it reads a sequence that is made at run time".to_owned();
            return match self.block.instructions.contains_key(&position) {
                true => Ok(Some(why)),
                false => {
                    Err(Error::Unsupported(format!("{why}, which is not supported")).at(place(node.origin)))
                }
            };
        }
        match self.scope.add_node(builder, node) {
            Err(error) => match error.root() {
                Error::NeedsRun(why) => Ok(Some(why.to_string())),
                _ => Err(error),
            },
            Ok(()) => Ok(None),
        }
    }

    /// Defines a name that is a constant, or that an earlier stage has left.
    fn fetch(&mut self, builder: &mut Builder, name: Symbol) -> Result<()> {
        if self.scope.defines(name) {
            return Ok(());
        }
        let item = if let Some(&constant) = self.block.constants.get(&name) {
            self.program.constants.lower(constant, &mut self.lowered, &self.scope, builder)?
        } else {
            let import = self.at_hand.get(&name).unwrap_or(&Import::Absent);
            self.imports.insert(name, import.clone());
            let Import::Tensor(tensor) = import else { return Ok(()) };
            Item::Tensor(self.import(builder, name, tensor)?)
        };
        self.scope.define(builder, name, item);
        Ok(())
    }

    fn import(&mut self, builder: &mut Builder, name: Symbol, tensor: &SymbolicTensor) -> Result<Value> {
        match &tensor.elements {
            Elements::Constant(constant) => Ok(builder.constant(constant)),
            Elements::Lengths(lengths) => {
                let lengths: Vec<Dim> = lengths.iter().map(|length| builder.dim(length)).collect();
                let lengths = Value { shape: tensor.shape.clone(), ..builder.lengths(&lengths) };
                builder.cast(&lengths, tensor.dtype)
            }
            Elements::Data => {
                let value = builder.input(name, tensor.dtype, &tensor.shape)?;
                self.providers.insert(value.id, Provider::Import(name));
                Ok(value)
            }
        }
    }

    /// Ends the stage within a node, whose count becomes a dimension that is named after it.
    fn stop_to_count(
        mut self,
        builder: &mut Builder,
        names: Vec<Symbol>,
        Counted { count, kept }: Counted,
        end: usize,
        reason: Option<String>,
    ) -> Result<Stage> {
        let (node, mut exports) = (&self.block.nodes[end], self.exports(builder, names)?);
        for (value, name) in kept.iter().zip((1..).map(|position| counted_name(node, position))) {
            exports.push((name, Export::Tensor(self.export(builder, name, value))));
        }
        let length = Dim::named(Symbol::new(&format!("{}.length", node.origin.name)));
        let tensor = SymbolicTensor {
            dtype: DType::I64,
            shape: Vec::new(),
            elements: Elements::Lengths(vec![length]),
        };
        let provider = self.provider(builder, counted_name(node, 0), &count);
        exports
            .push((counted_name(node, 0), Export::Tensor(ExportedTensor { known: tensor.into(), provider })));
        Ok(Stage { imports: self.imports, exports, end, stop: Stop::Count, reason })
    }

    /// Gives the first node what [`stop_to_count`](Self::stop_to_count) left for it.
    fn resume(&mut self, builder: &mut Builder, node: &Node) -> Result<()> {
        let at_hand = self.at_hand;
        let mut fetched = |name| {
            self.fetch(builder, name)?;
            self.scope.get(name).tensor().cloned()
        };
        let count = fetched(counted_name(node, 0))?;
        let kept =
            (1..).map(|position| counted_name(node, position)).take_while(|name| at_hand.contains_key(name));
        let kept = kept.map(fetched).collect::<Result<_>>()?;
        self.scope.give_count(Some(Counted { count, kept }));
        Ok(())
    }

    fn exports(&mut self, builder: &mut Builder, names: Vec<Symbol>) -> Result<Vec<(Symbol, Export)>> {
        let mut exports = Vec::new();
        for name in names {
            self.fetch(builder, name)?;
            let export = match self.scope.get(name) {
                Item::Absent => continue,
                Item::Sequence(tensors) => Export::Sequence(
                    (tensors.iter().zip(0..))
                        .map(|(value, n)| self.export(builder, Symbol::new(&format!("{name}[{n}]")), value))
                        .collect(),
                ),
                item => Export::Tensor(self.export(builder, name, item.tensor()?)),
            };
            exports.push((name, export));
        }
        Ok(exports)
    }

    /// What the builder knows of a value is handed on as knowledge, which takes no step and no copy from a GPU.
    fn export(&mut self, builder: &mut Builder, name: Symbol, value: &Value) -> ExportedTensor {
        let (elements, provider) = match (builder.as_lengths(value), builder.as_constant(value)) {
            _ if value.is_empty() => (Elements::Data, Provider::Lengths(Vec::new())),
            (Some(lengths), _) => (Elements::Lengths(lengths.clone()), Provider::Lengths(lengths)),
            (_, Some(tensor)) if tensor.len() > LONGEST_CONSTANT => {
                (Elements::Data, Provider::Constant(tensor))
            }
            (_, Some(tensor)) => (Elements::Constant(tensor.clone()), Provider::Constant(tensor)),
            (None, None) => (Elements::Data, self.provider(builder, name, value)),
        };
        let known = SymbolicTensor { dtype: value.dtype, shape: value.shape.clone(), elements };
        ExportedTensor { known: known.into(), provider }
    }

    fn provider(&mut self, builder: &mut Builder, name: Symbol, value: &Value) -> Provider {
        let provider = self.providers.entry(value.id).or_insert_with(|| {
            builder.output(name, value);
            Provider::Output(builder.graph().outputs.len() - 1)
        });
        provider.clone()
    }
}

/// The names of a node's count, at 0, and then of the tensors that it keeps.
fn counted_name(node: &Node, position: usize) -> Symbol {
    Symbol::new(&format!("{}#{position}", node.origin.name))
}
