//! Matches tensors to a plan's inputs.
//!
//! A model's own inputs come first, and bind the sizes. Only the plan knows those that follow: the gradients of
//! outputs, the weights that are trained, and dropout's seed.

use std::borrow::Borrow;

use einfuse_compiler::OUTPUT_GRADIENT;
use einfuse_plan::{Dim, Plan, Sizes};

use crate::{DType, Error, Model, Result, SEED_INPUT, Tensor, Tensors};

/// An input or output, at a plan's sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: Vec<usize>,
}

impl Port {
    pub(crate) fn of(name: &str, tensor: &Tensor) -> Self {
        Self { name: name.into(), dtype: tensor.dtype(), shape: tensor.shape().into() }
    }

    pub(crate) fn check(&self, tensor: &Tensor) -> Result<()> {
        let Self { name, dtype, shape } = self.clone();
        if tensor.dtype() != dtype {
            Err(Error::InputType { name, expected: dtype, given: tensor.dtype() })
        } else if tensor.shape() != shape {
            Err(Error::InputShape { name, expected: format!("{shape:?}"), given: tensor.shape().into() })
        } else {
            Ok(())
        }
    }
}

pub fn ports(plan: &Plan, ports: &[einfuse_plan::Port], sizes: &Sizes) -> Vec<Port> {
    let ports = ports.iter().map(|port| Port {
        name: port.name.to_string(),
        dtype: plan.buffers[port.buffer].dtype,
        shape: shape_at(&port.shape, sizes),
    });
    ports.collect()
}

pub fn shape_at(shape: &[Dim], sizes: &Sizes) -> Vec<usize> {
    shape.iter().map(|extent| extent.eval(sizes).try_into().unwrap_or(0)).collect()
}

/// Those of the model's own inputs that are given, by position and of the right type, and then the further ones.
pub fn sorted(
    model: &Model,
    inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> Result<(Vec<Option<Tensor>>, Tensors)> {
    let (mut own, mut further) = (vec![None; model.inputs().len()], Tensors::new());
    for (name, tensor) in inputs {
        let (name, tensor) = (name.as_ref(), tensor.borrow().clone());
        let earlier = if model.takes_further(name) {
            further.insert(name, tensor)
        } else {
            own[model.checked_position(name, &tensor)?].replace(tensor)
        };
        if earlier.is_some() {
            return Err(Error::InvalidTensor(format!("input `{name}` is given twice")));
        }
    }
    Ok((own, further))
}

pub fn missing(model: &Model, position: usize) -> Error {
    let expected = model.inputs().iter().map(|input| input.name.clone()).collect();
    Error::MissingInput { name: model.inputs()[position].name.clone(), expected }
}

/// The tensors that were given for a run.
pub struct Given {
    /// One for each of the model's own inputs, in order and of the right type.
    pub own: Vec<Tensor>,
    pub further: Tensors,
}

impl Given {
    pub fn new(
        model: &Model,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    ) -> Result<Self> {
        let (own, further) = sorted(model, inputs)?;
        let own = own.into_iter().enumerate().map(|(position, x)| x.ok_or_else(|| missing(model, position)));
        Ok(Self { own: own.collect::<Result<_>>()?, further })
    }

    pub fn by_position(&self) -> Vec<(usize, &Tensor)> {
        self.own.iter().enumerate().collect()
    }

    pub fn shapes(&self) -> Vec<(usize, &[usize])> {
        self.own.iter().map(Tensor::shape).enumerate().collect()
    }

    /// A tensor for each of the plan's inputs. One that was not given comes from `fallback`, if it has one.
    pub fn complete(
        self,
        plan: &Plan,
        sizes: &Sizes,
        mut fallback: impl FnMut(&str) -> Result<Option<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let Self { own: mut tensors, further } = self;
        for port in ports(plan, &plan.inputs[tensors.len()..], sizes) {
            let Port { name, dtype, shape } = &port;
            let tensor = match further.get(name) {
                Some(tensor) => Some(tensor.clone()),
                // A scalar is a loss.
                None if name.starts_with(OUTPUT_GRADIENT) && shape.is_empty() => {
                    Some(Tensor::scalar(1.0).cast(*dtype)?)
                }
                None => fallback(name)?,
            };
            let Some(tensor) = tensor else {
                let expected = plan.inputs.iter().map(|port| port.name.to_string()).collect();
                return Err(Error::MissingInput { name: port.name, expected });
            };
            port.check(&tensor)?;
            tensors.push(tensor);
        }
        Ok(tensors)
    }
}

impl Model {
    /// Whether a plan of this model may have an input of this name, beyond the model's own.
    pub(crate) fn takes_further(&self, name: &str) -> bool {
        let outputs = &self.outputs()[..self.signature().outputs.len()];
        let is_gradient =
            || name.strip_prefix(OUTPUT_GRADIENT).is_some_and(|y| outputs.iter().any(|own| own == y));
        let trained = self.gradients();
        !self.has_input(name)
            && (name == SEED_INPUT
                || trained.iter().any(|weight| weight == name)
                || (!trained.is_empty() && is_gradient()))
    }
}
