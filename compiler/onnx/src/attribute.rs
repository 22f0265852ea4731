//! The attributes of a node.

use std::borrow::Cow;
use std::sync::Arc;

use einfuse_core::{DType, Tensor};
use einfuse_ir::{Error, Result};

use crate::graph::OnnxGraph;
use crate::tensor::{self, Decoded};

#[derive(Clone)]
pub(crate) enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    /// Lists are tensors, so that a `Constant` made from one is the same memory in every plan.
    Ints(Tensor),
    Floats(Tensor),
    Texts(Vec<String>),
    Tensor(Decoded),
    Graph(Arc<OnnxGraph>),
    /// Stands for an attribute of the function that the node is in.
    Reference(String),
    Other,
}

impl Attribute {
    fn kind(&self) -> &'static str {
        match self {
            Self::Int(_) => "an integer",
            Self::Float(_) => "a float",
            Self::Text(_) => "a string",
            Self::Ints(_) => "a list of integers",
            Self::Floats(_) => "a list of floats",
            Self::Texts(_) => "a list of strings",
            Self::Tensor(_) => "a tensor",
            Self::Graph(_) => "a graph",
            Self::Reference(_) | Self::Other => "something else",
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Attributes(pub Vec<(String, Attribute)>);

/// A getter that gives `None` for an attribute that is absent, and an error for one of another type.
macro_rules! getter {
    ($name:ident -> $type:ty, $kind:literal, $pattern:pat => $value:expr) => {
        pub fn $name(&self, name: &str) -> Result<Option<$type>> {
            match self.get(name) {
                None => Ok(None),
                Some($pattern) => Ok(Some($value)),
                Some(other) => {
                    Err(Error::Invalid(format!("attribute `{name}` must be {}, not {}", $kind, other.kind())))
                }
            }
        }
    };
}

impl Attributes {
    pub fn get(&self, name: &str) -> Option<&Attribute> {
        self.0.iter().find(|entry| entry.0 == name).map(|entry| &entry.1)
    }

    pub fn graphs(&self) -> impl Iterator<Item = &OnnxGraph> {
        self.0.iter().filter_map(|entry| match &entry.1 {
            Attribute::Graph(graph) => Some(&**graph),
            _ => None,
        })
    }

    /// These attributes in a call of their function. A reference to an absent attribute is itself absent.
    pub fn bound(&self, caller: &Self) -> Cow<'_, Self> {
        if !self.0.iter().any(|entry| matches!(entry.1, Attribute::Reference(_))) {
            return Cow::Borrowed(self);
        }
        let bound = self.0.iter().filter_map(|(name, attribute)| match attribute {
            Attribute::Reference(target) => Some((name.clone(), caller.get(target)?.clone())),
            _ => Some((name.clone(), attribute.clone())),
        });
        Cow::Owned(Self(bound.collect()))
    }

    getter!(int -> i64, "an integer", Attribute::Int(value) => *value);
    getter!(float -> f64, "a float", Attribute::Float(value) => f64::from(*value));
    getter!(text -> &str, "a string", Attribute::Text(value) => value.as_str());
    getter!(texts -> Vec<&str>, "a list of strings",
        Attribute::Texts(values) => values.iter().map(String::as_str).collect());
    getter!(ints -> Vec<i64>, "a list of integers",
        Attribute::Ints(values) => values.scalars().map(|value| value.to_i64()).collect());
    getter!(floats -> Vec<f64>, "a list of floats",
        Attribute::Floats(values) => values.scalars().map(|value| value.to_f64()).collect());
    getter!(tensor -> Tensor, "a tensor", Attribute::Tensor(tensor) => tensor.clone()?);
    getter!(graph -> &OnnxGraph, "a graph", Attribute::Graph(graph) => &**graph);

    /// For the operators that take an empty list as an absent one.
    pub fn nonempty_ints(&self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.ints(name)?.filter(|list| !list.is_empty()))
    }

    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    /// Defaults are `f32`, as the attributes are.
    pub fn float_or(&self, name: &str, default: f32) -> Result<f64> {
        Ok(self.float(name)?.unwrap_or(default.into()))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    /// An element type. The code 0 means none.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        Ok(self.int(name)?.filter(|&code| code != 0).map(tensor::dtype).transpose()?)
    }

    /// What a string attribute stands for. The first choice is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let text = self.text(name)?.unwrap_or(choices[0].0);
        choices.iter().find(|choice| choice.0 == text).map(|choice| choice.1).ok_or_else(|| {
            let names: Vec<&str> = choices.iter().map(|choice| choice.0).collect();
            Error::Invalid(format!("attribute `{name}` is `{text}`, and must be one of {}", names.join(", ")))
        })
    }

    /// An attribute that has no default, read by one of the getters.
    pub fn required<'a, T>(
        &'a self,
        name: &str,
        getter: impl FnOnce(&'a Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        getter(self, name)?.ok_or_else(|| Error::Invalid(format!("attribute `{name}` is missing")))
    }
}
