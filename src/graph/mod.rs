//! Building a model in Rust.

mod layout;
mod pointwise;
mod products;
mod recording;
mod rows;

use std::borrow::Cow;
use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex};

use einfuse_ir::{self as ir, Builder, InputSpec};
use einfuse_plan::{Affine, Symbol};

pub use self::pointwise::Operand;
pub use self::products::ConvOptions;
use self::recording::{Action, Recording};
use crate::{DType, Dim, Error, Model, Result, Tensor, lock};

/// A model under construction.
///
/// Write the mathematics in whatever way is natural; the compiler finds what it means. No operation returns an
/// error. A mistake is reported, with the line of Rust that made it, by [`build`](Self::build), or if it depends
/// on the sizes when a plan is made for them.
///
/// ```
/// use einfuse::{CompileOptions, DType, Graph, Shapes, shape};
///
/// let graph = Graph::new();
/// let [q, k, v] = ["q", "k", "v"].map(|name| graph.input(name, DType::F32, shape![12, "tokens", 64]));
/// let scores = q.matmul(&k.transpose(-1, -2)) / 8.0;
/// graph.output("attended", &scores.softmax(-1).matmul(&v));
///
/// let plan = graph.build()?.compile(&Shapes::new().dim("tokens", 512), &CompileOptions::new())?;
/// assert_eq!((plan.steps().len(), plan.count("attention")), (1, 1));
/// # Ok::<(), einfuse::Error>(())
/// ```
#[derive(Default)]
pub struct Graph(Arc<Mutex<Recording>>);

/// A tensor in a [`Graph`]. Clones stand for the same tensor.
///
/// Shapes broadcast as in NumPy, and a negative axis counts from the end. Types never convert by themselves,
/// but a plain number takes the type of the tensor that it meets. `+`, `-`, `*`, `/`, `&`, `|` and `!` work on
/// values and on references to them.
#[must_use]
pub struct Value {
    graph: Graph,
    slot: usize,
}

impl Graph {
    /// An empty graph. [`Model::extend`] gives one that starts with a model.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares an input. The names in its shape are dimensions, which each run's inputs bind.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Value {
        let input = InputSpec { name: Symbol::new(name), dtype, shape: self.lengths(shape) };
        let slot = lock(&self.0).input(input, Location::caller());
        self.at(slot)
    }

    /// A weight, or any other fixed tensor. Its memory is shared, not copied.
    #[track_caller]
    pub fn constant(&self, tensor: &Tensor) -> Value {
        let tensor = fetched(tensor);
        self.record("constant", &[], move |builder, _| Ok(builder.constant(&tensor.clone()?)))
    }

    /// A weight with a name, by which [`Model::with_gradients`] can train it. Until then it is a constant.
    #[track_caller]
    pub fn parameter(&self, name: &str, tensor: &Tensor) -> Value {
        let (symbol, tensor) = (Symbol::new(name), fetched(tensor));
        let value = self.record("parameter", &[], move |builder, _| builder.weight(symbol, &tensor.clone()?));
        lock(&self.0).declare(name, value.slot, Location::caller());
        value
    }

    /// A length, as an `i64` scalar.
    #[track_caller]
    pub fn size(&self, length: impl Into<Dim>) -> Value {
        let length = self.length(length);
        self.record("size", &[], move |builder, _| Ok(builder.length(&builder.dim(&length))))
    }

    /// The `i64` vector 0, 1, 2, … of this length, for positions and masks.
    #[track_caller]
    pub fn arange(&self, length: impl Into<Dim>) -> Value {
        let length = self.length(length);
        self.record("arange", &[], move |builder, _| builder.index(&[builder.dim(&length)], &Affine::axis(0)))
    }

    /// An input, output or parameter of this graph by name, or an input or output of the model that it extends.
    pub fn value(&self, name: &str) -> Result<Value> {
        let recording = lock(&self.0);
        let slot = recording.names.get(name).copied();
        slot.map(|slot| self.at(slot)).ok_or_else(|| Error::unknown("tensor", name, recording.names.keys()))
    }

    /// Makes a value an output.
    #[track_caller]
    pub fn output(&self, name: &str, value: &Value) {
        let slot = self.slot_of(value);
        lock(&self.0).output(name, slot, Location::caller());
    }

    /// The model that has been recorded so far. It is an error if a mistake in it shows at every size.
    pub fn build(&self) -> Result<Model> {
        let recording = lock(&self.0).finished()?;
        recording.rehearse()?;
        Ok(recording.into_model())
    }

    pub(crate) fn build_unchecked(&self) -> Result<Model> {
        lock(&self.0).finished().map(Recording::into_model)
    }

    pub(crate) fn extending(model: &Model) -> Self {
        Self(Arc::new(Mutex::new(Recording::extending(model))))
    }

    /// Adds an operation, which `emit` lowers whenever a plan is made.
    #[track_caller]
    pub(crate) fn record(
        &self,
        operator: &'static str,
        operands: &[&Value],
        emit: impl Fn(&mut Builder, &[&ir::Value]) -> ir::Result<ir::Value> + Send + Sync + 'static,
    ) -> Value {
        let mut slots = Vec::new();
        for operand in operands {
            slots.push(self.slot_of(operand));
        }
        let action =
            Action::Apply { operator, location: Location::caller(), operands: slots, emit: Arc::new(emit) };
        let slot = lock(&self.0).push(action, 1);
        self.at(slot)
    }

    #[track_caller]
    fn slot_of(&self, value: &Value) -> usize {
        if !Arc::ptr_eq(&self.0, &value.graph.0) {
            lock(&self.0).fail("this value belongs to another graph", Location::caller());
        }
        value.slot
    }

    fn at(&self, slot: usize) -> Value {
        Value { graph: Self(self.0.clone()), slot }
    }

    /// Declares the dimensions that a length mentions.
    fn length(&self, length: impl Into<Dim>) -> einfuse_plan::Dim {
        let Dim(length) = length.into();
        length.symbols().for_each(|name| lock(&self.0).dimension(name));
        length
    }

    fn lengths(&self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Vec<einfuse_plan::Dim> {
        shape.into_iter().map(|length| self.length(length)).collect()
    }
}

impl Value {
    /// Names the value in plans, explanations and errors.
    pub fn named(self, name: &str) -> Self {
        lock(&self.graph.0).labels.insert(self.slot, Symbol::new(name));
        self
    }

    #[track_caller]
    fn unary(
        &self,
        operator: &'static str,
        emit: impl Fn(&mut Builder, &ir::Value) -> ir::Result<ir::Value> + Send + Sync + 'static,
    ) -> Self {
        self.graph.record(operator, &[self], move |builder, operands| emit(builder, operands[0]))
    }
}

impl Clone for Value {
    fn clone(&self) -> Self {
        self.graph.at(self.slot)
    }
}

fn fetched(tensor: &Tensor) -> ir::Result<einfuse_plan::Tensor> {
    tensor.on_host().map(Cow::into_owned).map_err(|error| ir::Error::Invalid(error.to_string()))
}

/// An axis of a tensor of this rank, counted from the start.
fn resolve(axis: isize, rank: usize) -> ir::Result<usize> {
    let position = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis.unsigned_abs()) };
    let missing = || ir::Error::Invalid(format!("axis {axis} does not exist in a tensor of rank {rank}"));
    position.filter(|&position| position < rank).ok_or_else(missing)
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("names", &lock(&self.0).names.keys()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Value").field(&self.slot).finish()
    }
}
