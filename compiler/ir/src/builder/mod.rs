//! Builds a graph from shaped tensors.
//!
//! The builder checks shapes and types, composes views, folds small constants and shape arithmetic, and lays
//! each result out in the order that its operand lies in memory.

mod checks;
mod demand;
mod dims;
mod fold;
mod indexing;
mod lessons;
mod norms;
mod pointwise;
mod products;
mod ranges;
mod ratios;
mod refusals;
mod rows;
mod training;
mod triangles;
mod views;

use std::rc::Rc;

use einfuse_core::{Affine, DType, Dim, Encoding, Routine, Scalar, Stored, Symbol, Tensor};
use rustc_hash::FxHashMap;

use self::fold::Known;
pub use self::indexing::Coordinate;
pub(crate) use self::lessons::Lessons;
pub use self::norms::Moments;
pub use self::products::ConvAxis;
pub use self::training::SEED_INPUT;
use crate::{Access, Binding, Cuts, Graph, NodeId, Op, Origin, Request, Result, Space, ensure, fit_digits};

/// A tensor under construction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    pub id: NodeId,
    pub dtype: DType,
    pub shape: Vec<Dim>,
}

impl Value {
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn size(&self) -> Dim {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.iter().any(Dim::is_zero)
    }

    /// The row-major position among the value's own axes.
    fn position(&self) -> Affine {
        Affine::row_major(self.shape.iter().enumerate())
    }

    fn check_axis(&self, axis: usize) -> Result<()> {
        ensure!(axis < self.rank(), "axis {axis} does not exist in a tensor of shape {:?}", self.shape);
        Ok(())
    }
}

pub struct Builder<'r> {
    graph: Graph,
    request: &'r Request,
    /// The request's, unless the front end has changed it for the node at hand.
    pub cuts: Cuts,
    lessons: Lessons,
    must_restart: bool,
    /// Whether a choice that turns on a remainder has been left to run time.
    has_deferred: bool,
    /// The elements of each small node that does not depend on an input.
    known: FxHashMap<NodeId, Rc<[Known]>>,
    /// How many elements have been evaluated on demand.
    folded: i64,
    /// For the nodes up to the last that was asked about: whether each depends on an input.
    is_data: Vec<bool>,
}

impl<'r> Builder<'r> {
    pub(crate) fn new(request: &'r Request, lessons: Lessons) -> Self {
        let mut graph = Graph::default();
        lessons.record_in(&mut graph, request);
        let (known, is_data) = Default::default();
        Self {
            graph,
            request,
            cuts: request.cuts,
            lessons,
            must_restart: false,
            has_deferred: false,
            known,
            folded: 0,
            is_data,
        }
    }

    pub(crate) fn finish(self) -> Result<Graph, Lessons> {
        if self.must_restart { Err(self.lessons) } else { Ok(self.graph) }
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Credits the nodes made from now on to a part of the model.
    pub fn set_origin(&mut self, origin: Origin) {
        self.graph.origin = Some(origin);
    }

    /// Records the model's name for a value, for plans and messages.
    pub fn name(&mut self, value: &Value, name: Symbol) {
        self.graph.name(value.id, name);
        if let Op::View(_) = self.graph[value.id].op {
            self.graph.name(self.graph[value.id].args[0], name);
        }
    }

    /// Declares an input, whose shape is in terms of the model's own dimensions.
    pub fn input(&mut self, name: Symbol, dtype: DType, shape: &[Dim]) -> Result<Value> {
        let shape: Vec<Dim> = shape.iter().map(|extent| self.dim(extent)).collect();
        self.check_shape(&shape).map_err(|error| error.at(format!("input `{name}`")))?;
        ensure!(self.graph.inputs.iter().all(|input| input.name != name), "input `{name}` is declared twice");
        let node = self.graph.add(Op::Input(name), &[], dtype, shape.iter().product());
        self.graph.name(node, name);
        self.graph.inputs.push(Binding::new(name, shape.clone(), node));
        let Some(argument) = self.request.arguments.iter().find(|argument| argument.input == name) else {
            return Ok(self.value_of_input(self.graph.inputs.len() - 1));
        };
        self.pin(&shape.iter().product())?;
        let lengths: Vec<Dim> = argument.dims.iter().map(|&name| self.dim(&Dim::named(name))).collect();
        let values = Value { shape, ..self.lengths(&lengths) };
        self.cast(&values, dtype)
    }

    fn value_of_input(&mut self, position: usize) -> Value {
        let Binding { name, shape, node, .. } = self.graph.inputs[position].clone();
        match self.graph.fixed_inputs.iter().find(|fixed| fixed.0 == name) {
            Some((_, tensor)) => self.constant(&tensor.clone()),
            None => Value { id: node, dtype: self.graph[node].dtype, shape },
        }
    }

    pub fn output(&mut self, name: Symbol, value: &Value) {
        self.graph.name(value.id, name);
        self.graph.outputs.push(Binding::new(name, value.shape.clone(), value.id));
    }

    /// A tensor of the model. Its memory is shared, and for a weight hardly read.
    pub fn constant(&mut self, tensor: &Tensor) -> Value {
        let (dtype, len) = (tensor.dtype(), tensor.len());
        let shape: Vec<Dim> = tensor.shape().iter().map(|&extent| Dim::new(extent as i64)).collect();
        if len == 0 {
            return self.empty(dtype, shape);
        }
        let bytes = &tensor.bytes()[..];
        if bytes[dtype.size()..] == bytes[..bytes.len() - dtype.size()] {
            return self.splat(dtype, tensor.get(0), shape);
        }
        let range = Some(dtype)
            .filter(|dtype| matches!(dtype, DType::I32 | DType::I64))
            .and_then(|_| fit_digits(len, |position| Dim::new(tensor.get(position).to_i64())))
            .filter(|access| access.index.dims().all(fold::is_moderate));
        if range.is_none()
            && let Some(band) = self.as_band(tensor, &shape)
        {
            return band;
        }
        let op = range.map_or_else(|| Op::Const(Stored(tensor.clone())), Op::Index);
        self.add(op, &[], dtype, shape)
    }

    /// The vector of floats that some codes, scales and any zero points stand for. `None` unless all are constants
    /// of the types and lengths that the encoding needs.
    pub fn decode(&mut self, encoding: Encoding, parts: &[Value], dtype: DType) -> Option<Value> {
        let args: Vec<NodeId> = parts.iter().map(|part| part.id).collect();
        let is_fixed = |&id: &NodeId| {
            let op = &self.graph[id].op;
            !matches!(op, Op::Input(_)) && op.dims().iter().all(|dim| dim.as_const().is_some())
        };
        let types: Vec<(DType, i64)> =
            parts.iter().map(|part| Some((part.dtype, part.size().as_const()?))).collect::<Option<_>>()?;
        let len = encoding.decoded_len(&types).filter(|&len| len > 0)?;
        (dtype.computed() == DType::F32 && self.graph.reachable(args.clone()).iter().all(is_fixed))
            .then(|| self.add(Op::Decode(encoding), &args, dtype, vec![Dim::new(len)]))
    }

    /// `value` as a tensor of rank 0. A 16-bit float keeps the precision of `f32`, in which it is computed.
    pub fn scalar(&mut self, dtype: DType, value: f64) -> Value {
        self.splat(dtype, Scalar::of(dtype.computed(), value), Vec::new())
    }

    /// A tensor whose elements are all `value`, which must be of the kind that `dtype` holds.
    pub fn full(&mut self, dtype: DType, value: Scalar, shape: &[Dim]) -> Result<Value> {
        self.check_shape(shape)?;
        Ok(self.splat(dtype, value, shape.to_vec()))
    }

    /// The `i64` tensor whose elements are an affine function of their coordinates.
    pub fn index(&mut self, shape: &[Dim], value: &Affine) -> Result<Value> {
        self.check_shape(shape)?;
        let mut space = Space::new(&self.graph.facts);
        let digits = space.add_all(shape);
        let access = space.access(&digits, value);
        Ok(self.add(Op::Index(access), &[], DType::I64, shape.to_vec()))
    }

    /// A length as an `i64` tensor of rank 0.
    pub fn length(&mut self, length: &Dim) -> Value {
        self.add(Op::Index(Access::new(Vec::new(), Affine::constant(length))), &[], DType::I64, Vec::new())
    }

    /// Lengths as an `i64` vector, which [`known_lengths`](Self::known_lengths) can read back.
    pub fn lengths(&mut self, lengths: &[Dim]) -> Value {
        let elements: Vec<NodeId> = lengths.iter().map(|length| self.length(length).id).collect();
        self.add(Op::Concat(Dim::ONE), &elements, DType::I64, vec![Dim::new(lengths.len() as i64)])
    }

    /// The result of a routine, seen as `shape`. Unless that is empty, the operands have the types and lengths that the
    /// routine asks for, and none of its own lengths is 0.
    pub fn routine(&mut self, routine: Routine, operands: &[&Value], shape: Vec<Dim>) -> Value {
        let (dtype, _) = routine.result(operands[0].dtype);
        let args: Vec<NodeId> = operands.iter().map(|operand| operand.id).collect();
        self.add(Op::Routine(routine), &args, dtype, shape)
    }

    fn splat(&mut self, dtype: DType, value: Scalar, shape: Vec<Dim>) -> Value {
        let id = self.graph.add(Op::Scalar(value), &[], dtype, Dim::ONE);
        self.record(id);
        let id = self.graph.view(id, Access::splat(shape.iter().product()));
        self.record(id);
        Value { id, dtype, shape }
    }

    /// A tensor without elements. No operation is ever applied to one, so no kernel meets an extent of 0.
    fn empty(&mut self, dtype: DType, shape: Vec<Dim>) -> Value {
        self.splat(dtype, Scalar::of(dtype, 0.0), shape)
    }

    fn add(&mut self, op: Op, args: &[NodeId], dtype: DType, shape: Vec<Dim>) -> Value {
        let len: Dim = shape.iter().product();
        if len.is_zero() {
            return self.empty(dtype, shape);
        }
        let id = self.graph.add(op, args, dtype, len);
        self.folded(id, shape)
    }

    fn view(&mut self, source: NodeId, access: Access, shape: Vec<Dim>) -> Value {
        if access.len().is_zero() {
            return self.empty(self.graph[source].dtype, shape);
        }
        let id = self.graph.view(source, access);
        self.folded(id, shape)
    }
}
