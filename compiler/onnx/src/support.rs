//! Finds everything in a model that cannot run, so that it is all reported at once.

use std::collections::BTreeMap;

use einfuse_core::Symbol;
use einfuse_ir::{Error, Result};

use crate::attribute::Attribute;
use crate::graph::{Callee, Function, Node, OnnxGraph};
use crate::order;

/// Checks the part of the model that `outputs` need.
pub(crate) fn check(main: &OnnxGraph, outputs: &[Symbol], functions: &[Function]) -> Result<()> {
    // For each thing that we lack: the first that needs it, and how many do.
    let mut lacking: BTreeMap<String, (Symbol, usize)> = BTreeMap::new();
    let mut note = |what: String, user: Symbol| lacking.entry(what).or_insert((user, 0)).1 += 1;
    let mut seen = vec![false; functions.len()];
    let mut pending = vec![(main, outputs)];
    while let Some((graph, outputs)) = pending.pop() {
        let needed = order::needed(graph, outputs);
        for (name, weight) in needed.weights {
            weight.as_ref().err().into_iter().for_each(|dtype| note(dtype.to_string(), *name));
        }
        for node in needed.nodes {
            lacks(node).into_iter().for_each(|what| note(what, node.origin.name));
            pending.extend(node.attributes.graphs().map(|graph| (graph, &graph.outputs[..])));
            if let Callee::Function(position) = node.callee
                && !std::mem::replace(&mut seen[position], true)
            {
                pending.push((&functions[position].body, &functions[position].body.outputs));
            }
        }
    }
    if lacking.is_empty() {
        return Ok(());
    }
    let lines = lacking.iter().map(|(what, (first, count))| match count {
        1 => format!("\n  {what}, at `{first}`"),
        _ => format!("\n  {what}, at `{first}` and {} more", count - 1),
    });
    Err(Error::Unsupported(format!(
        "the model needs what einfuse does not support:{}",
        lines.collect::<String>()
    )))
}

fn lacks(node: &Node) -> Vec<String> {
    let name = node.origin.operator;
    let operator = match node.callee {
        Callee::Unknown => return vec![format!("the operator {name}")],
        // Its names would be looked up among the function's own.
        Callee::Function(_) if node.attributes.graphs().any(|graph| !graph.captures.is_empty()) => {
            return vec![format!("a graph that reads outer tensors, as an attribute of {name}")];
        }
        Callee::Function(_) => return Vec::new(),
        Callee::Operator(operator) => operator,
    };
    let attributes = node.attributes.0.iter().filter_map(|(key, attribute)| match attribute {
        // Ignoring an attribute could change a result.
        _ if !operator.knows(key) => Some(format!("the attribute `{key}` of {name}")),
        Attribute::Tensor(Err(dtype)) => Some(dtype.to_string()),
        _ => None,
    });
    let newest = operator.newest_opset();
    let opset = (node.opset > newest).then(|| format!("opset {} (the newest known is {newest})", node.opset));
    attributes.chain(opset).collect()
}
