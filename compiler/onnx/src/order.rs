//! Puts nodes in order of dependence, and finds those that some outputs need.

use einfuse_core::Symbol;
use einfuse_ir::{Error, Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::{Node, OnnxGraph, place};
use crate::tensor::{Decoded, Initializer};

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    New,
    Open,
    /// With the node's place in the order.
    Done(usize),
}

/// The graph with its nodes sorted and its captures listed. Nodes that are in order stay so.
pub(crate) fn sorted(mut graph: OnnxGraph) -> Result<OnnxGraph> {
    let producers = producers(&graph)?;
    let nodes = &graph.nodes;
    let mut visits = vec![Visit::New; nodes.len()];
    let mut captures = Vec::new();
    let mut captured = FxHashSet::default();
    let mut done = 0;
    // An explicit stack, since a chain of nodes can be of any length.
    let mut stack = Vec::new();
    for root in 0..nodes.len() {
        if visits[root] == Visit::New {
            visits[root] = Visit::Open;
            stack.push((root, nodes[root].reads()));
        }
        while let Some((node, reads)) = stack.last_mut() {
            let origin = nodes[*node].origin;
            let Some(name) = reads.next() else {
                visits[*node] = Visit::Done(done);
                done += 1;
                stack.pop();
                continue;
            };
            match producers.get(&name) {
                None if captured.insert(name) => captures.push((name, Some(origin))),
                Some(&Some(producer)) if visits[producer] == Visit::Open => {
                    let message = format!("it reads `{name}`, which depends on its own result: a cycle");
                    return Err(Error::Invalid(message).at(place(origin)));
                }
                Some(&Some(producer)) if visits[producer] == Visit::New => {
                    visits[producer] = Visit::Open;
                    stack.push((producer, nodes[producer].reads()));
                }
                _ => {}
            }
        }
    }
    drop(stack);
    let passed_on = graph.outputs.iter().filter(|name| !producers.contains_key(name));
    captures.extend(passed_on.map(|&name| (name, None)));

    let mut placed: Vec<(Visit, Node)> = visits.into_iter().zip(graph.nodes).collect();
    placed.sort_by_key(|entry| if let Visit::Done(position) = entry.0 { position } else { usize::MAX });
    graph.nodes = placed.into_iter().map(|entry| entry.1).collect();
    Ok(OnnxGraph { captures, ..graph })
}

/// The node that defines each name; `None` for an input or a weight.
fn producers(graph: &OnnxGraph) -> Result<FxHashMap<Symbol, Option<usize>>> {
    let mut producers = FxHashMap::default();
    for name in graph.inputs.iter().copied().chain(graph.weights.iter().map(|weight| weight.0)) {
        ensure!(producers.insert(name, None).is_none(), "`{name}` is defined twice");
    }
    for (position, node) in graph.nodes.iter().enumerate() {
        for &name in node.outputs.iter().flatten() {
            if producers.insert(name, Some(position)).is_some() {
                return Err(Error::Invalid(format!("`{name}` is defined twice")).at(place(node.origin)));
            }
        }
    }
    Ok(producers)
}

/// The part of a graph that some outputs depend on.
pub(crate) struct Needed<'g> {
    pub weights: Vec<&'g (Symbol, Decoded<Initializer>)>,
    pub nodes: Vec<&'g Node>,
}

pub(crate) fn needed<'g>(graph: &'g OnnxGraph, outputs: &[Symbol]) -> Needed<'g> {
    let mut names: FxHashSet<Symbol> = outputs.iter().copied().collect();
    let mut nodes = Vec::with_capacity(graph.nodes.len());
    for node in graph.nodes.iter().rev() {
        if node.outputs.iter().flatten().any(|name| names.contains(name)) {
            names.extend(node.reads());
            nodes.push(node);
        }
    }
    nodes.reverse();
    Needed { weights: graph.weights.iter().filter(|weight| names.contains(&weight.0)).collect(), nodes }
}
