//! Rewrites of the extracted graph that need no search: they always pay, or were asked for.

mod conv_scale;
mod detach;
pub mod folds;
mod images;
pub mod in_place;
mod operands;
mod picks;
pub mod quantised;
mod row_factors;
mod siblings;
mod sums;

use einfuse_ir::Graph;
use einfuse_plan::Sizes;

use self::siblings::Weights;
use crate::options::Options;
use crate::rebuild::separate_outputs;
use crate::verify;

/// The rewrites that the gradients must follow: they decide what is saved, and how many products the backward pass has.
pub fn before_gradients(graph: &Graph) -> Graph {
    operands::merge_heads(&siblings::merge(graph, &[Weights::Converted]))
}

/// Also says what became of each node with quantised operands.
pub fn prepare(graph: &Graph, options: &Options, sizes: &Sizes) -> (Graph, Vec<quantised::Outcome>) {
    let verify = |pass, graph: &Graph| verify::graph_after(pass, graph, sizes);
    let graph = detach::remove(graph);
    verify("removing detach marks", &graph);
    let (graph, outcomes) = quantised::recognise(&graph, options);
    verify("recognising quantisation", &graph);
    let graph = picks::hoist(&graph);
    verify("hoisting lookups", &graph);
    let graph = in_place::as_scatters(&graph);
    verify("making scatters of assignments", &graph);
    let graph = conv_scale::fold(&graph);
    verify("folding scales into convolutions", &graph);
    let graph = siblings::merge(&graph, &[Weights::Constant, Weights::Converted]);
    verify("merging sibling products", &graph);
    let graph = row_factors::defer(&graph, options);
    verify("moving row factors past products", &graph);
    let graph = sums::widen(&graph);
    verify("widening sums", &graph);
    let graph = images::narrow(&graph, options);
    verify("narrowing images", &graph);
    let mut graph = operands::convert(&graph, options);
    separate_outputs(&mut graph);
    verify("converting operands", &graph);
    (graph, outcomes)
}
