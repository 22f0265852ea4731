//! What a file says about its model. None of it is checked against the nodes.

use einfuse_core::DType;
use rustc_hash::FxHashSet;

use crate::proto::{Dimension, ModelProto, ValueInfo};
use crate::{signature, tensor};

#[derive(Clone, Debug, Default)]
pub struct Header {
    pub producer: String,
    pub domain: String,
    pub version: Option<i64>,
    pub description: String,
    pub graph_name: String,
    pub graph_description: String,
    pub properties: Vec<(String, String)>,
    pub inputs: Vec<Declaration>,
    /// Weights that are also listed as inputs, so that a run may replace them.
    pub overridable: Vec<Declaration>,
    pub outputs: Vec<Declaration>,
}

/// A tensor's type and shape, as far as they are known.
#[derive(Clone, Debug, Default)]
pub struct Declaration {
    pub name: String,
    pub dtype: Option<DType>,
    pub shape: Option<Vec<Length>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Length {
    Fixed(i64),
    Named(String),
    Open,
}

impl Header {
    pub(crate) fn new(model: &ModelProto) -> Self {
        let Some(graph) = &model.graph else { return Self::default() };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let sparse = graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_ref());
        let weights: FxHashSet<&str> = graph.initializer.iter().chain(sparse).map(|x| &*x.name).collect();
        let (overridable, inputs) =
            graph.input.iter().map(Declaration::new).partition(|input| weights.contains(&*input.name));
        Self {
            producer: text(&model.producer_name),
            domain: text(&model.domain),
            version: model.model_version,
            description: text(&model.doc_string),
            graph_name: text(&graph.name),
            graph_description: text(&graph.doc_string),
            properties: model.metadata_props.iter().map(|x| (text(&x.key), text(&x.value))).collect(),
            inputs,
            // Before version 4, every weight had to be listed, so the listing meant nothing.
            overridable: if model.ir_version < 4 { Vec::new() } else { overridable },
            outputs: graph.output.iter().map(Declaration::new).collect(),
        }
    }
}

impl Declaration {
    pub(crate) fn new(value: &ValueInfo) -> Self {
        let length = |axis: &Dimension| match (axis.dim_value, &axis.dim_param) {
            (Some(length @ 0..), _) => Length::Fixed(length),
            (_, Some(name)) if !name.is_empty() => Length::Named(name.clone()),
            _ => Length::Open,
        };
        let tensor = signature::tensor_type(value);
        Self {
            name: value.name.clone(),
            dtype: tensor.and_then(|tensor| tensor::dtype(tensor.elem_type.into()).ok()),
            shape: tensor.and_then(|tensor| Some(tensor.shape.as_ref()?.dim.iter().map(length).collect())),
        }
    }
}
