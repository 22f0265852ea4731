//! Graphs and functions as they are kept: tensors decoded, operators looked up, nodes in order.

use std::sync::Arc;

use einfuse_core::{Symbol, Tensor};
use einfuse_ir::{Error, Origin, Result, ensure};
use rustc_hash::FxHashMap;

use crate::attribute::{Attribute, Attributes};
use crate::header::Declaration;
use crate::ops::{self, Operator};
use crate::order;
use crate::proto::{
    AttributeProto, Entry, FunctionProto, GraphProto, NodeProto, OperatorSetId, attribute_type,
};
use crate::storage::ExternalData;
use crate::tensor::{self, Decoded, Initializer};

/// Names are kept for good, so those that are made for a function's nodes are kept short.
const LONGEST_JOINED_NAME: usize = 256;

#[derive(Default)]
pub(crate) struct OnnxGraph {
    /// Without those that have an initializer, which are weights.
    pub inputs: Vec<Symbol>,
    pub weights: Vec<(Symbol, Decoded<Initializer>)>,
    /// Each comes after those that it reads.
    pub nodes: Vec<Node>,
    pub outputs: Vec<Symbol>,
    /// One for each output, except in a function.
    pub declared_outputs: Vec<Declaration>,
    /// The names that it takes from the graphs around it, each with the node that first does so.
    pub captures: Vec<(Symbol, Option<Origin>)>,
}

#[derive(Clone)]
pub(crate) struct Node {
    pub origin: Origin,
    pub callee: Callee,
    /// The version of the operator's domain.
    pub opset: i64,
    /// `None` for an optional one that is left out.
    pub inputs: Vec<Option<Symbol>>,
    pub outputs: Vec<Option<Symbol>>,
    pub attributes: Attributes,
}

#[derive(Clone, Copy)]
pub(crate) enum Callee {
    Operator(&'static Operator),
    /// A position among the model's functions.
    Function(usize),
    Unknown,
}

pub(crate) struct Function {
    pub body: OnnxGraph,
    pub defaults: Attributes,
}

impl Function {
    /// The attributes that its nodes see, when this node calls it with these.
    pub fn attributes_for(&self, node: &Node, given: &Attributes) -> Result<Attributes> {
        let (taken, count) = (self.body.inputs.len(), node.inputs.len());
        ensure!(count <= taken, "the function takes {taken} inputs, but is given {count}");
        Ok(Attributes([&given.0[..], &self.defaults.0].concat()))
    }
}

impl Node {
    /// Its origin, in a function that this other node has called.
    pub fn origin_within(&self, caller: Option<Origin>) -> Origin {
        caller.map_or(self.origin, |caller| {
            let joined = format!("{}/{}", caller.name, self.origin.name);
            let name = if joined.len() <= LONGEST_JOINED_NAME { Symbol::new(&joined) } else { caller.name };
            Origin { name, scope: caller.scope.or(self.origin.scope), ..self.origin }
        })
    }

    /// Every name that the node reads, its subgraphs included.
    pub fn reads(&self) -> impl Iterator<Item = Symbol> {
        let captures = self.attributes.graphs().flat_map(|graph| &graph.captures).map(|capture| capture.0);
        self.inputs.iter().flatten().copied().chain(captures)
    }
}

/// How messages name a node.
pub(crate) fn place(origin: Origin) -> String {
    format!("node `{}` ({})", origin.name, origin.operator)
}

impl OnnxGraph {
    pub fn check_inputs(&self, given: usize) -> Result<()> {
        let taken = self.inputs.len();
        ensure!(taken == given, "a subgraph takes {taken} inputs, but is given {given}");
        Ok(())
    }

    /// Checks that a graph with nothing around it defines all that it reads.
    pub fn closed(self) -> Result<Self> {
        match self.captures.first() {
            None => Ok(self),
            Some((name, None)) => Err(Error::Invalid(format!("nothing defines the output `{name}`"))),
            Some((name, Some(origin))) => {
                Err(Error::Invalid(format!("it reads `{name}`, which nothing defines")).at(place(*origin)))
            }
        }
    }
}

/// Turns messages into graphs. It recurses only into subgraphs, whose depth the decoder has limited.
pub(crate) struct Reader {
    external: ExternalData,
    opsets: Vec<OperatorSetId>,
    /// By domain, name and overload.
    functions: FxHashMap<(String, String, String), usize>,
}

impl Reader {
    pub fn new(external: ExternalData, opsets: Vec<OperatorSetId>, functions: &[FunctionProto]) -> Self {
        let key = |f: &FunctionProto| (domain(&f.domain).to_owned(), f.name.clone(), f.overload.clone());
        Self { external, opsets, functions: functions.iter().map(key).zip(0..).collect() }
    }

    pub fn function(&mut self, proto: FunctionProto) -> Result<Function> {
        let of_model = self.opsets.len();
        self.opsets.extend(proto.opset_import);
        let symbols = |names: &[String]| names.iter().map(|name| Symbol::new(name)).collect();
        let read = || {
            let (inputs, outputs) = (symbols(&proto.input), symbols(&proto.output));
            let body = OnnxGraph { inputs, outputs, nodes: self.nodes(proto.node)?, ..OnnxGraph::default() };
            Ok(Function {
                body: order::sorted(body)?.closed()?,
                defaults: self.attributes(proto.attribute_proto)?,
            })
        };
        let function: Result<Function> = read();
        self.opsets.truncate(of_model);
        function.map_err(|error| error.at(format!("function `{}`", proto.name)))
    }

    pub fn graph(&mut self, proto: GraphProto) -> Result<OnnxGraph> {
        let mut weights = Vec::new();
        let mut keep = |name: Symbol, tensor: Result<Decoded<Initializer>>| {
            tensor
                .map(|tensor| weights.push((name, tensor)))
                .map_err(|error| error.at(format!("weight `{name}`")))
        };
        for dense in proto.initializer {
            keep(Symbol::new(&dense.name), tensor::decode_initializer(dense, &mut self.external))?;
        }
        for sparse in proto.sparse_initializer {
            let name = Symbol::new(sparse.values.as_ref().map_or("", |values| &values.name));
            let tensor = tensor::decode_sparse(sparse, &mut self.external);
            keep(name, tensor.map(|tensor| tensor.map(Initializer::Tensor)))?;
        }
        let stored: rustc_hash::FxHashSet<Symbol> = weights.iter().map(|weight| weight.0).collect();
        let inputs = proto.input.iter().map(|input| Symbol::new(&input.name));
        order::sorted(OnnxGraph {
            inputs: inputs.filter(|name| !stored.contains(name)).collect(),
            weights,
            nodes: self.nodes(proto.node)?,
            outputs: proto.output.iter().map(|output| Symbol::new(&output.name)).collect(),
            declared_outputs: proto.output.iter().map(Declaration::new).collect(),
            captures: Vec::new(),
        })
    }

    fn nodes(&mut self, protos: Vec<NodeProto>) -> Result<Vec<Node>> {
        let node = |proto: NodeProto| {
            let origin = origin(&proto);
            self.node(proto, origin).map_err(|error| error.at(place(origin)))
        };
        protos.into_iter().map(node).collect()
    }

    fn node(&mut self, proto: NodeProto, origin: Origin) -> Result<Node> {
        let own = domain(&proto.domain);
        let function = || {
            let key = (own.to_owned(), proto.op_type.clone(), proto.overload.clone());
            self.functions.get(&key).map(|&position| Callee::Function(position))
        };
        let operator = || ops::find(own, &proto.op_type).map(Callee::Operator);
        let callee = if own.is_empty() { operator().or_else(function) } else { function().or_else(operator) };
        // A function's own imports come last, and win.
        let opset = self.opsets.iter().rfind(|opset| domain(&opset.domain) == own).map(|opset| opset.version);
        ensure!(opset.is_some() || !own.is_empty(), "the model does not say which opset it uses");
        let symbols = |names: &[String]| {
            names.iter().map(|name| (!name.is_empty()).then(|| Symbol::new(name))).collect()
        };
        Ok(Node {
            origin,
            callee: callee.unwrap_or(Callee::Unknown),
            opset: opset.unwrap_or(1),
            inputs: symbols(&proto.input),
            outputs: symbols(&proto.output),
            attributes: self.attributes(proto.attribute)?,
        })
    }

    fn attributes(&mut self, protos: Vec<AttributeProto>) -> Result<Attributes> {
        let entry = |mut proto: AttributeProto| {
            let name = std::mem::take(&mut proto.name);
            let attribute = self.attribute(proto).map_err(|error| error.at(format!("attribute `{name}`")))?;
            Ok((name, attribute))
        };
        protos.into_iter().map(entry).collect::<Result<_>>().map(Attributes)
    }

    /// Early exporters give no type, and some leave out a value that is zero, so either may tell the kind.
    fn attribute(&mut self, proto: AttributeProto) -> Result<Attribute> {
        use attribute_type::*;
        let is = |kind: i32, filled: bool| proto.r#type == kind || (proto.r#type == 0 && filled);

        Ok(if !proto.ref_attr_name.is_empty() {
            Attribute::Reference(proto.ref_attr_name)
        } else if is(INT, proto.i.is_some()) {
            Attribute::Int(proto.i.unwrap_or(0))
        } else if is(FLOAT, proto.f.is_some()) {
            Attribute::Float(proto.f.unwrap_or(0.0))
        } else if is(STRING, proto.s.is_some()) {
            Attribute::Text(String::from_utf8_lossy(&proto.s.unwrap_or_default()).into_owned())
        } else if is(INTS, !proto.ints.is_empty()) {
            Attribute::Ints(Tensor::vector(proto.ints))
        } else if is(FLOATS, !proto.floats.is_empty()) {
            Attribute::Floats(Tensor::vector(proto.floats))
        } else if is(STRINGS, !proto.strings.is_empty()) {
            Attribute::Texts(proto.strings.iter().map(|text| String::from_utf8_lossy(text).into()).collect())
        } else if let Some(dense) = proto.t {
            Attribute::Tensor(tensor::decode(*dense, &mut self.external)?)
        } else if let Some(sparse) = proto.sparse_tensor {
            Attribute::Tensor(tensor::decode_sparse(*sparse, &mut self.external)?)
        } else if let Some(graph) = proto.g {
            Attribute::Graph(Arc::new(self.graph(*graph)?))
        } else {
            Attribute::Other
        })
    }
}

/// The standard domain has two spellings.
pub(crate) fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

fn origin(node: &NodeProto) -> Origin {
    let name = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
    let operator = match domain(&node.domain) {
        "" => Symbol::new(&node.op_type),
        domain => Symbol::new(&format!("{domain}.{}", node.op_type)),
    };
    Origin { name: name.map_or(operator, |name| Symbol::new(name)), operator, scope: scope(node) }
}

/// The path of the module that made a node.
fn scope(node: &NodeProto) -> Option<Symbol> {
    let path = match Entry::find(&node.metadata_props, "pkg.torch.onnx.name_scopes") {
        // A Python list of the modules from the outermost in, and then the operation: ['', 'a', 'a.b', 'add'].
        Some(scopes) => scopes.rsplit('\'').nth(3)?.to_owned(),
        None => node.name.rsplit_once('/')?.0.trim_start_matches('/').replace('/', "."),
    };
    (!path.is_empty()).then(|| Symbol::new(&path))
}
