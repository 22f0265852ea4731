//! Lists the files that a model needs beside it, without opening them.

use std::path::Path;

use einfuse_ir::Result;
use prost::Message;

use crate::proto::{Entry, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto};
use crate::{Access, census, storage};

/// The locations of a model's external data, each once. A damaged model has none; opening it says what is wrong.
pub fn external_files(model: &Path) -> Result<Vec<String>> {
    let bytes = storage::read(model, Access::InPlace)?;
    census::check(&bytes)?;
    let model = ModelProto::decode(bytes).unwrap_or_default();
    let mut tensors = Vec::new();
    model.graph.iter().for_each(|graph| in_graph(graph, &mut tensors));
    model.functions.iter().for_each(|function| in_nodes(&function.node, &mut tensors));
    let external = tensors.into_iter().filter(|tensor| tensor.data_location == 1);
    let mut files: Vec<&str> =
        external.filter_map(|tensor| Entry::find(&tensor.external_data, "location")).collect();
    files.sort_unstable();
    files.dedup();
    Ok(files.into_iter().map(String::from).collect())
}

fn in_graph<'a>(graph: &'a GraphProto, tensors: &mut Vec<&'a TensorProto>) {
    tensors.extend(graph.initializer.iter().chain(graph.sparse_initializer.iter().flat_map(parts)));
    in_nodes(&graph.node, tensors);
}

fn in_nodes<'a>(nodes: &'a [NodeProto], tensors: &mut Vec<&'a TensorProto>) {
    for attribute in nodes.iter().flat_map(|node| &node.attribute) {
        let sparse = attribute.sparse_tensor.as_deref().into_iter().flat_map(parts);
        tensors.extend(sparse.chain(attribute.t.as_deref()));
        attribute.g.iter().for_each(|graph| in_graph(graph, tensors));
    }
}

fn parts(sparse: &SparseTensorProto) -> impl Iterator<Item = &TensorProto> {
    sparse.values.iter().chain(&sparse.indices)
}
