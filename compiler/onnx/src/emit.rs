//! Walks graphs, subgraphs and functions, and hands each node to its lowering.

use std::cell::Cell;
use std::rc::Rc;

use einfuse_core::Symbol;
use einfuse_ir::{Builder, Error, Origin, Result, Signature, Value, ensure};
use rustc_hash::FxHashMap;

use crate::attribute::Attributes;
use crate::call::Call;
use crate::graph::{Callee, Function, Node, OnnxGraph, place};
use crate::tensor::Initializer;
use crate::{limits, order};

/// Names are kept for good, so those that are made for a function's nodes are kept short.
const LONGEST_JOINED_NAME: usize = 256;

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
    totals: &'a Totals,
}

/// Counts over the whole model, with its functions and loops unfolded.
#[derive(Default)]
struct Totals {
    nodes: Cell<usize>,
    operands: Cell<usize>,
    streams: Cell<u64>,
}

pub(crate) fn model(
    builder: &mut Builder,
    graph: &OnnxGraph,
    functions: &[Function],
    signature: &Signature,
    inputs: &[Value],
) -> Result<Vec<Value>> {
    let (names, outputs) = (signature.inputs.iter().map(|input| input.name), &signature.outputs);
    let scope = Scope {
        items: names.zip(inputs.iter().cloned().map(Item::Tensor)).collect(),
        outer: None,
        caller: None,
        caller_attributes: &Attributes::default(),
        functions,
        depth: 0,
        totals: &Totals::default(),
    };
    let results = scope.run(builder, graph, Vec::new(), outputs)?;
    let tensor = |(item, name): (&Item, &Symbol)| {
        item.tensor().cloned().map_err(|error| error.at(format!("output `{name}`")))
    };
    results.iter().zip(outputs).map(tensor).collect()
}

impl<'a> Scope<'a> {
    /// Lowers a graph that is an attribute of one of this scope's nodes.
    pub fn subgraph(&self, builder: &mut Builder, graph: &OnnxGraph, inputs: Vec<Item>) -> Result<Vec<Item>> {
        let (taken, given) = (graph.inputs.len(), inputs.len());
        ensure!(taken == given, "a subgraph takes {taken} inputs, but is given {given}");
        let origin = builder.graph().origin;
        let outputs =
            Scope { outer: Some(self), ..self.inner() }.run(builder, graph, inputs, &graph.outputs)?;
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

    fn inner(&self) -> Self {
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
            if self.items.contains_key(name) {
                continue;
            }
            let item = match weight.clone()? {
                // Only the main graph's names are unique, so only its weights can be named for training.
                Initializer::Tensor(tensor) if self.depth == 0 => {
                    Item::Tensor(builder.weight(*name, &tensor)?)
                }
                Initializer::Tensor(tensor) => Item::Tensor(builder.constant(&tensor)),
                Initializer::Nibbles(nibbles) => Item::Nibbles(nibbles.unpack(builder)?),
            };
            self.define(builder, *name, item);
        }
        for node in needed.nodes {
            let results = self.lower(builder, node).map_err(|error| match error {
                Error::Restart | Error::NeedsValue(_) => error,
                // The outermost call says enough about where a function's node came from.
                Error::At { .. } if self.caller.is_some() => error,
                _ => error.at(place(node.origin)),
            })?;
            for (name, item) in node.outputs.iter().zip(results) {
                name.iter().for_each(|&name| self.define(builder, name, item.clone()));
            }
        }
        Ok(outputs.iter().map(|&name| self.get(name)).collect())
    }

    fn define(&mut self, builder: &mut Builder, name: Symbol, item: Item) {
        // A function's names are the same in every call, so they would mislead.
        if let (Item::Tensor(value), None) = (&item, self.caller) {
            builder.name(value, name);
        }
        self.items.insert(name, item);
    }

    fn get(&self, name: Symbol) -> Item {
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        scopes.find_map(|scope| scope.items.get(&name)).cloned().unwrap_or_default()
    }

    fn lower(&self, builder: &mut Builder, node: &Node) -> Result<Vec<Item>> {
        let origin = self.caller.map_or(node.origin, |caller| {
            let joined = format!("{}/{}", caller.name, node.origin.name);
            let name = if joined.len() <= LONGEST_JOINED_NAME { Symbol::new(&joined) } else { caller.name };
            Origin { name, scope: caller.scope.or(node.origin.scope), ..node.origin }
        });
        builder.set_origin(origin);
        let inputs: Vec<Item> =
            node.inputs.iter().map(|name| name.map_or(Item::Absent, |name| self.get(name))).collect();
        let attributes = node.attributes.bound(self.caller_attributes);
        let results = match node.callee {
            Callee::Operator(operator) => {
                operator.lower(&mut Call::new(builder, self, node, &inputs, &attributes))?
            }
            Callee::Function(position) => {
                let Function { body, defaults } = &self.functions[position];
                let (taken, given) = (body.inputs.len(), node.inputs.len());
                ensure!(given <= taken, "the function takes {taken} inputs, but is given {given}");
                let attributes = Attributes([&attributes.0[..], &defaults.0].concat());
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
