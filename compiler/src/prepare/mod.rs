//! Rewrites of the extracted graph that need no search: they always pay, or were asked for.

mod conv_scale;
mod detach;
mod operands;
mod row_factors;
mod siblings;
mod sums;

use einfuse_ir::Graph;
use einfuse_plan::Sizes;

use crate::options::Options;
use crate::rebuild::separate_outputs;
use crate::verify;

pub fn prepare(graph: &Graph, options: &Options, sizes: &Sizes) -> Graph {
    let verify = |pass, graph: &Graph| verify::graph_after(pass, graph, sizes);
    let graph = detach::remove(graph);
    verify("removing detach marks", &graph);
    let graph = conv_scale::fold(&graph);
    verify("folding scales into convolutions", &graph);
    let graph = siblings::merge(&graph);
    verify("merging sibling products", &graph);
    let graph = row_factors::defer(&graph, options);
    verify("moving row factors past products", &graph);
    let graph = sums::widen(&graph);
    verify("widening sums", &graph);
    let mut graph = operands::convert(&graph, options);
    separate_outputs(&mut graph);
    verify("converting operands", &graph);
    graph
}
