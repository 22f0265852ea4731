//! A model's inputs, and the dimensions that they name.

use einfuse_core::{Dim, Symbol};
use einfuse_ir::{Error, InputSpec, Result, Signature, limits};
use rustc_hash::FxHashSet;

use crate::graph::OnnxGraph;
use crate::proto::{Dimension, TensorType, ValueInfo};
use crate::tensor;

/// What exporters write for an axis that is open but has no name. Two such axes need not be equal.
const ANONYMOUS: [&str; 5] = ["", "?", "*", "None", "-1"];

pub(crate) fn signature(graph: &OnnxGraph, declared: &[ValueInfo]) -> Result<Signature> {
    let axes = declared.iter().filter_map(tensor_type).flat_map(|tensor| &tensor.shape).flat_map(|s| &s.dim);
    let taken: FxHashSet<&str> = axes.filter_map(given_name).collect();
    let inputs: FxHashSet<Symbol> = graph.inputs.iter().copied().collect();
    let mut signature = Signature { outputs: graph.outputs.clone(), ..Signature::default() };
    for input in declared.iter().filter(|input| inputs.contains(&Symbol::new(&input.name))) {
        let spec = input_spec(input, &taken).map_err(|error| error.at(format!("input `{}`", input.name)))?;
        add_input(&mut signature, spec)?;
    }
    Ok(signature)
}

pub(crate) fn add_input(signature: &mut Signature, input: InputSpec) -> Result<()> {
    for name in input.shape.iter().flat_map(Dim::symbols) {
        if !signature.dims.contains(&(name, None)) {
            signature.dims.push((name, None));
        }
    }
    signature.inputs.push(input);
    signature.check_limits()
}

/// An optional tensor is taken as one that is always given.
pub(crate) fn tensor_type(input: &ValueInfo) -> Option<&TensorType> {
    let declared = input.r#type.as_ref()?;
    let inner = declared.optional_type.as_ref().and_then(|optional| optional.elem_type.as_ref());
    inner.unwrap_or(declared).tensor_type.as_ref()
}

fn given_name(axis: &Dimension) -> Option<&str> {
    axis.dim_param.as_deref().filter(|name| !ANONYMOUS.contains(name))
}

fn input_spec(input: &ValueInfo, taken: &FxHashSet<&str>) -> Result<InputSpec> {
    let unsupported = || Error::Unsupported("only tensors are supported as inputs".into());
    let tensor = tensor_type(input).ok_or_else(unsupported)?;
    let dtype = tensor::dtype(tensor.elem_type.into())?;
    let axes = tensor.shape.as_ref().map_or(&[][..], |shape| &shape.dim);
    limits::RANK.check(axes.len())?;
    let extent = |(position, axis): (usize, &Dimension)| match (axis.dim_value, given_name(axis)) {
        (Some(length), _) if length >= 0 => Dim::new(length),
        (_, Some(name)) => Dim::named(name.into()),
        _ => {
            let mut name = format!("{}_dim{position}", input.name);
            while taken.contains(name.as_str()) {
                name.push('_');
            }
            Dim::named(Symbol::new(&name))
        }
    };
    let shape = axes.iter().enumerate().map(extent).collect();
    Ok(InputSpec { name: Symbol::new(&input.name), dtype, shape })
}
