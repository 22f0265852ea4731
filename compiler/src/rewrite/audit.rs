//! Lays out everything that the rules claim, so that a test can evaluate both sides of each claim.

use egg::Id;
use einfuse_ir::{Graph, NodeId};
use einfuse_plan::Target;

use super::rules::RULES;
use super::saturate::saturate;
use crate::options::{Options, enlarged};

/// Two nodes that the rules found equal.
#[derive(Clone, Debug)]
pub struct Equality {
    pub sides: [NodeId; 2],
    /// The rules that fired on their class.
    pub rules: Vec<&'static str>,
}

#[derive(Clone, Debug)]
pub struct Equalities {
    /// Holds every e-node, on the oldest form of each operand.
    pub graph: Graph,
    pub equalities: Vec<Equality>,
}

impl Equalities {
    /// The name of every rule.
    pub fn rules() -> impl Iterator<Item = &'static str> {
        RULES.iter().map(|rule| rule.name)
    }

    pub fn of(source: &Graph) -> Self {
        let sizes = enlarged(source, &source.dims.iter().map(|&name| (name, 1)).collect());
        let (egraph, _) = saturate(source, false, &Options::new(Target::Cpu), &sizes);
        let oldest = |class: Id| usize::from(egraph.class(class).members[0]);
        let (mut graph, mut nodes, mut equalities) = (source.empty_like(), Vec::new(), Vec::new());
        for member in (0..egraph.size()).map(|id| egraph.member(id.into())) {
            let args: Vec<NodeId> = member.args.iter().map(|&arg| nodes[oldest(arg)]).collect();
            let node = graph.add(
                member.operation.op.clone(),
                &args,
                member.operation.dtype,
                member.operation.len.clone(),
            );
            nodes.push(node);
            if nodes[oldest(member.id)] != node {
                let rules = egraph.class(member.id).rewritten_by.clone();
                equalities.push(Equality { sides: [nodes[oldest(member.id)], node], rules });
            }
        }
        Self { graph, equalities }
    }
}
