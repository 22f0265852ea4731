//! Front ends, and the loop that turns one into a graph.

use einfuse_core::{DType, Dim, Sizes, Symbol, Tensor};

use crate::builder::Lessons;
use crate::{Builder, Error, Graph, Result, Value, limits};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InputSpec {
    pub name: Symbol,
    pub dtype: DType,
    /// In terms of named dimensions. An axis that the model leaves open and unnamed has a name made for it.
    pub shape: Vec<Dim>,
}

/// What a model takes and gives, known without any sizes.
#[derive(Clone, Debug, Default)]
pub struct Signature {
    pub inputs: Vec<InputSpec>,
    pub outputs: Vec<Symbol>,
    /// Every named dimension, with the model's own value for it, if it has one. Such a dimension is compiled
    /// as a constant, even where its value is overridden.
    pub dims: Vec<(Symbol, Option<i64>)>,
}

impl Signature {
    pub fn check_limits(&self) -> Result<()> {
        limits::INPUTS.check(self.inputs.len())?;
        limits::OUTPUTS.check(self.outputs.len())?;
        limits::DIMENSIONS.check(self.dims.len())
    }
}

/// A model that has been read, and can be turned into a graph for any sizes.
pub trait Source: Send + Sync {
    fn signature(&self) -> &Signature;

    /// Builds the outputs from the inputs, both in the signature's order. It is called again after each
    /// [`Error::Restart`] and for each new plan, and must then hand the builder the very same weight memory.
    fn emit(&self, builder: &mut Builder, inputs: &[Value]) -> Result<Vec<Value>>;
}

/// The case that a graph is first wanted for. Questions about lengths that cannot be settled for all sizes are
/// settled for this case, and recorded as guards.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// A value for every named dimension.
    pub sizes: Sizes,
    /// Dimensions to compile as constants.
    pub pinned: Vec<Symbol>,
    /// The inputs that are at hand, in case their values decide shapes.
    pub values: Vec<(Symbol, Tensor)>,
    /// Weights to treat as inputs, so that nothing is folded into them or read from their values.
    pub trained: Vec<Symbol>,
    pub arguments: Vec<Argument>,
    /// Inputs, each with the output that is to take its memory.
    pub in_place: Vec<(Symbol, Symbol)>,
    /// Whether those are a state: each output is the next run's input, and a run that fails must be undone.
    pub is_state: bool,
    pub cuts: Cuts,
}

/// For what a build stops with [`Error::NeedsRun`], so that the model runs as a program of several plans. Each case
/// includes those before it. What is not cut for specialises the plan instead, or is unrolled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cuts {
    #[default]
    Never,
    /// A result whose length is counted from data.
    ForCounts,
    /// A shape or a condition that is computed from data, and a loop that is not short and fixed.
    ForData,
    /// A few integers that follow from the dimensions, but are no polynomial in them.
    ForPins,
}

/// An input of integers whose values are the sizes of named dimensions.
#[derive(Clone, Debug)]
pub struct Argument {
    pub input: Symbol,
    /// One for each element.
    pub dims: Vec<Symbol>,
}

impl Argument {
    /// More dimensions than this would only make polynomials that have to be pinned.
    pub const MOST_ELEMENTS: usize = 8;

    /// `None` if a value is too large to compute with, as one that means "to the end" is.
    pub fn sizes(values: &Tensor) -> Option<Vec<i64>> {
        values
            .scalars()
            .map(|value| Some(value.to_i64()).filter(|size| size.unsigned_abs() < 1 << 30))
            .collect()
    }
}

pub fn build(source: &dyn Source, request: &Request) -> Result<Graph> {
    let signature = source.signature();
    signature.check_limits()?;
    let mut request = request.clone();
    request.pinned.extend(signature.dims.iter().filter_map(|&(name, value)| value.map(|_| name)));
    build_with(&request, |builder| {
        let inputs =
            signature.inputs.iter().map(|input| builder.input(input.name, input.dtype, &input.shape));
        let inputs: Vec<Value> = inputs.collect::<Result<_>>()?;
        let outputs = source.emit(builder, &inputs)?;
        signature.outputs.iter().zip(&outputs).for_each(|(&name, value)| builder.output(name, value));
        Ok(())
    })
}

/// Runs `emit`, which declares its own inputs and outputs, until it learns nothing new about the dimensions.
pub fn build_with(request: &Request, emit: impl Fn(&mut Builder) -> Result<(), Error>) -> Result<Graph> {
    let mut lessons = Lessons::new(request);
    loop {
        let mut builder = Builder::new(request, lessons);
        let result = emit(&mut builder).and_then(|()| builder.check_room());
        // Each lesson removes a dimension or fixes an input, so this ends.
        match builder.finish() {
            Ok(graph) => return result.map(|()| graph),
            Err(more) => lessons = more,
        }
    }
}
