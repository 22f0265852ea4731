//! Finds the norms, GELUs and regrouped products that were chosen. They have no step of their own, but `explain` names them.

use egg::Id;
use einfuse_ir::{Graph, NodeId, Op, Origin};
use einfuse_plan::Func;
use indexmap::IndexMap;

use crate::rewrite::egraph::EGraph;
use crate::rewrite::matcher::Matcher;
use crate::rewrite::rules::norms;

/// By kind: where the first one is, and how many there are.
pub type Named = IndexMap<String, (Option<Origin>, usize)>;

/// Whether a product is the one of a regrouped pair that gives the result, and so reads the other.
fn is_outermost(egraph: &EGraph, product: Id) -> bool {
    let parent = egraph.history(product).parent;
    parent.is_some_and(|parent| egraph.operation(parent).len == egraph.operation(product).len)
}

pub fn find(egraph: &mut EGraph, graph: &Graph, chosen: &[(Id, NodeId)]) -> Named {
    let mut named = Named::new();
    for &(member, node) in chosen {
        let kind = match graph[node].op {
            Op::Map(func @ (Func::Gelu | Func::GeluTanh)) => Some(func.name()),
            Op::Map(Func::Mul | Func::Div) => {
                let (mut matcher, root) = Matcher::new(egraph, &graph.facts, member);
                norms::name(&mut matcher, &root.at()).map(String::from)
            }
            Op::Contract(_) if usize::from(member) >= egraph.settled && is_outermost(egraph, member) => {
                Some("regrouped product".into())
            }
            _ => None,
        };
        if let Some(kind) = kind {
            named.entry(kind).or_insert((graph.origin_of(node), 0)).1 += 1;
        }
    }
    named
}
