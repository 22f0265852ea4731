//! Walks graphs, subgraphs and functions, and hands each node to its lowering.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use einfuse_core::Symbol;
use einfuse_ir::{Builder, Cuts, Error, Origin, Result, Signature, Value, ensure};
use rustc_hash::FxHashMap;

use crate::attribute::Attributes;
use crate::call::Call;
use crate::graph::{Callee, Function, Node, OnnxGraph, place};
use crate::tensor::Initializer;
use crate::{limits, order};

/// What a name stands for.
#[derive(Clone, Default)]
pub(crate) enum Item {
    #[default]
    Absent,
    Tensor(Value),
    /// A weight of 4-bit integers, as bytes with the same values. Most operators could tell the difference.
    Nibbles(Value),
    /// Exists only while the graph is built.
    Sequence(Rc<[Value]>),
}

impl Item {
    pub fn tensor(&self) -> Result<&Value> {
        match self {
            Self::Tensor(value) => Ok(value),
            Self::Absent => Err(Error::Invalid("a tensor is needed, but none is given".into())),
            Self::Nibbles(_) => Err(Error::Unsupported(
                "4-bit integers can only be read by Cast, DequantizeLinear and GatherBlockQuantized".into(),
            )),
            Self::Sequence(_) => {
                Err(Error::Unsupported("a tensor is needed, but a sequence is given".into()))
            }
        }
    }
}

/// One run through a graph.
pub(crate) struct Scope<'a> {
    items: FxHashMap<Symbol, Item>,
    /// The graph that this one can read from.
    outer: Option<&'a Scope<'a>>,
    /// The node that called the function we are in, and its attributes.
    caller: Option<Origin>,
    caller_attributes: &'a Attributes,
    functions: &'a [Function],
    depth: usize,
    /// How many times the loops around it are unrolled.
    pub copies: i64,
    totals: &'a Totals,
}

/// What is kept over the whole graph, with its functions and loops unfolded.
#[derive(Default)]
pub(crate) struct Totals {
    nodes: Cell<usize>,
    operands: Cell<usize>,
    streams: Cell<u64>,
    /// The count that the stage before has made for the first node, and the one that this stage ends with.
    given: Cell<Option<Counted>>,
    wanted: Cell<Option<Counted>>,
    /// What the first node asked for and was given. Exporters repeat a `NonZero` for each use of one mask.
    answered: OnceCell<(Counted, Counted)>,
}

/// A length that is computed from data, with the tensors that are stored until it is known.
#[derive(Clone, PartialEq)]
pub(crate) struct Counted {
    pub count: Value,
    pub kept: Vec<Value>,
}

pub(crate) fn model(
    builder: &mut Builder,
    graph: &OnnxGraph,
    functions: &[Function],
    signature: &Signature,
    inputs: &[Value],
) -> Result<Vec<Value>> {
    let (names, outputs) = (signature.inputs.iter().map(|input| input.name), &signature.outputs);
    let (attributes, totals) = Default::default();
    let items = names.zip(inputs.iter().cloned().map(Item::Tensor)).collect();
    let scope = Scope { items, ..Scope::new(functions, None, &attributes, &totals) };
    let results = scope.run(builder, graph, Vec::new(), outputs)?;
    let tensor = |(item, name): (&Item, &Symbol)| {
        item.tensor().cloned().map_err(|error| error.at(format!("output `{name}`")))
    };
    results.iter().zip(outputs).map(tensor).collect()
}

impl<'a> Scope<'a> {
    pub fn new(
        functions: &'a [Function],
        caller: Option<Origin>,
        caller_attributes: &'a Attributes,
        totals: &'a Totals,
    ) -> Self {
        let items = FxHashMap::default();
        Self { items, outer: None, caller, caller_attributes, functions, depth: 0, copies: 1, totals }
    }

    /// Lowers a graph that is an attribute of one of this scope's nodes, as one of so many rounds.
    pub fn subgraph(
        &self,
        builder: &mut Builder,
        graph: &OnnxGraph,
        inputs: Vec<Item>,
        rounds: i64,
    ) -> Result<Vec<Item>> {
        graph.check_inputs(inputs.len())?;
        let copies = self.copies.saturating_mul(rounds);
        let origin = builder.graph().origin;
        let outputs = Scope { outer: Some(self), copies, ..self.inner() }.run(
            builder,
            graph,
            inputs,
            &graph.outputs,
        )?;
        origin.into_iter().for_each(|origin| builder.set_origin(origin));
        Ok(outputs)
    }

    pub fn new_stream(&self) -> u64 {
        self.totals.streams.replace(self.totals.streams.get() + 1)
    }

    pub fn count_operands(&self, count: usize) -> Result<()> {
        self.totals.operands.update(|total| total + count);
        limits::OPERANDS.check(self.totals.operands.get())
    }

    /// The same count and tensors, in a form in which the builder can know the count.
    pub fn count(&self, builder: &mut Builder, asked: Counted) -> Result<Counted> {
        if let Some(given) = self.totals.given.take() {
            return Ok(self.totals.answered.get_or_init(|| (asked, given)).1.clone());
        }
        if let Some((_, given)) = self.totals.answered.get().filter(|(earlier, _)| *earlier == asked) {
            return Ok(given.clone());
        }
        // Only a node of the stage's own can be resumed. Any other is reached again as a part of an instruction.
        let is_cut = builder.cuts >= if self.depth == 0 { Cuts::ForCounts } else { Cuts::ForData };
        if !is_cut || !builder.depends_on_input(&asked.count) {
            return Ok(asked);
        }
        self.totals.wanted.set((self.depth == 0).then_some(asked));
        Err(Error::NeedsRun("the length of a result depends on data"))
    }

    pub fn give_count(&self, given: Option<Counted>) {
        self.totals.given.set(given);
    }

    pub fn take_wanted_count(&self) -> Option<Counted> {
        self.totals.wanted.take()
    }

    pub fn inner(&self) -> Self {
        Self { items: FxHashMap::default(), outer: None, depth: self.depth + 1, ..*self }
    }

    fn run(
        mut self,
        builder: &mut Builder,
        graph: &OnnxGraph,
        inputs: Vec<Item>,
        outputs: &[Symbol],
    ) -> Result<Vec<Item>> {
        limits::NESTING.check(self.depth)?;
        self.totals.nodes.update(|total| total + graph.nodes.len() + usize::from(self.depth > 0));
        limits::NODES.check(self.totals.nodes.get())?;
        let operands: usize = graph.nodes.iter().map(|node| node.inputs.len() + node.outputs.len()).sum();
        self.count_operands(operands + graph.inputs.len() + graph.weights.len() + outputs.len())?;
        builder.check_room()?;

        let needed = order::needed(graph, outputs);
        self.items.reserve(graph.inputs.len() + needed.weights.len() + needed.nodes.len());
        self.items.extend(graph.inputs.iter().copied().zip(inputs));
        for (name, weight) in needed.weights {
            // An input may take a weight's place.
            if !self.defines(*name) {
                self.add_weight(builder, *name, &weight.clone()?)?;
            }
        }
        needed.nodes.into_iter().try_for_each(|node| self.add_node(builder, node))?;
        Ok(outputs.iter().map(|&name| self.get(name)).collect())
    }

    pub fn add_weight(&mut self, builder: &mut Builder, name: Symbol, weight: &Initializer) -> Result<()> {
        let item = match weight {
            // Only the main graph's names are unique, so only its weights can be named for training.
            Initializer::Tensor(tensor) if self.depth == 0 => Item::Tensor(builder.weight(name, tensor)?),
            Initializer::Tensor(tensor) => Item::Tensor(builder.constant(tensor)),
            Initializer::Nibbles(nibbles) => Item::Nibbles(nibbles.unpack(builder)?),
        };
        self.define(builder, name, item);
        Ok(())
    }

    pub fn add_node(&mut self, builder: &mut Builder, node: &Node) -> Result<()> {
        let results = self.lower(builder, node).map_err(|error| match error {
            Error::Restart | Error::NeedsValue(_) => error,
            // The outermost call says enough about where a function's node came from.
            Error::At { .. } if self.caller.is_some() => error,
            _ => error.at(place(node.origin)),
        })?;
        for (name, item) in node.outputs.iter().zip(results) {
            name.iter().for_each(|&name| self.define(builder, name, item.clone()));
        }
        Ok(())
    }

    pub fn defines(&self, name: Symbol) -> bool {
        self.items.contains_key(&name)
    }

    pub fn define(&mut self, builder: &mut Builder, name: Symbol, item: Item) {
        // A function's names are the same in every call, so they would mislead.
        if let (Item::Tensor(value), None) = (&item, self.caller) {
            builder.name(value, name);
        }
        self.items.insert(name, item);
    }

    pub fn get(&self, name: Symbol) -> Item {
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        scopes.find_map(|scope| scope.items.get(&name)).cloned().unwrap_or_default()
    }

    fn lower(&self, builder: &mut Builder, node: &Node) -> Result<Vec<Item>> {
        let origin = node.origin_within(self.caller);
        builder.set_origin(origin);
        let inputs: Vec<Item> =
            node.inputs.iter().map(|name| name.map_or(Item::Absent, |name| self.get(name))).collect();
        let attributes = node.attributes.bound(self.caller_attributes);
        let results = match node.callee {
            Callee::Operator(operator) => {
                operator.lower(&mut Call::new(builder, self, node, &inputs, &attributes))?
            }
            Callee::Function(position) => {
                let function @ Function { body, .. } = &self.functions[position];
                let attributes = function.attributes_for(node, &attributes)?;
                let scope = Scope { caller: Some(origin), caller_attributes: &attributes, ..self.inner() };
                scope.run(builder, body, inputs, &body.outputs)?
            }
            Callee::Unknown => return Err(Error::Unsupported("the operator is not supported".into())),
        };
        let named = node.outputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        ensure!(named <= results.len(), "it names {named} outputs, but gives {}", results.len());
        Ok(results)
    }
}
