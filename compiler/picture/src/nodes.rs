//! The model's own nodes, recovered from the origins in the IR, and the step that does each one's work.

use einfuse_ir::{Fold, Graph, Op};
use einfuse_plan::{Form, Func, Plan, Symbol};
use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use crate::plain;

pub struct Node {
    pub name: Symbol,
    pub operator: String,
    pub module: Option<Symbol>,
    pub is_input: bool,
    /// Positions of the nodes that it reads.
    pub args: IndexSet<usize>,
    /// The model's outputs that it gives.
    pub outputs: Vec<Symbol>,
    /// The first step that does its work. An input or a view has none, and goes with the first that reads it.
    pub step: usize,
    pub does_work: bool,
}

/// Leaves out the weights, the work on them, and the arithmetic on shapes.
pub fn of(graph: &Graph, plan: &Plan) -> Vec<Node> {
    let steps = plan.steps.iter().enumerate().rev();
    let steps: FxHashMap<Symbol, usize> =
        steps.flat_map(|(position, step)| step.sources.iter().map(move |&name| (name, position))).collect();

    let (mut nodes, mut operations) = (Vec::<Node>::new(), Vec::<IndexSet<String>>::new());
    let mut positions: FxHashMap<(Symbol, bool), usize> = FxHashMap::default();
    let mut stands_for = vec![Vec::new(); graph.node_count()];
    for id in graph.live() {
        let args: IndexSet<usize> =
            graph[id].args.iter().flat_map(|&arg| &stands_for[arg]).copied().collect();
        let (name, operator, module) = match (&graph[id].op, graph.origin_of(id)) {
            (Op::Input(name), _) => (*name, "input".into(), None),
            (op, Some(origin))
                if !args.is_empty() || (operation(op).is_some() && steps.contains_key(&origin.name)) =>
            {
                (origin.name, plain(origin.operator), origin.scope)
            }
            _ => {
                stands_for[id] = args.into_iter().collect();
                continue;
            }
        };
        let is_input = matches!(graph[id].op, Op::Input(_));
        let position = *positions.entry((name, is_input)).or_insert(nodes.len());
        if position == nodes.len() {
            let (step, args) =
                (steps.get(&name).filter(|_| !is_input).copied().unwrap_or(UNPLACED), IndexSet::new());
            nodes.push(Node {
                name,
                operator,
                module,
                is_input,
                args,
                outputs: Vec::new(),
                step,
                does_work: false,
            });
            operations.push(IndexSet::new());
        }
        nodes[position].args.extend(args.into_iter().filter(|&arg| arg != position));
        nodes[position].does_work |= operation(&graph[id].op).is_some();
        operations[position].extend(operation(&graph[id].op));
        stands_for[id] = vec![position];
    }
    for output in &graph.outputs {
        stands_for[output.node]
            .last()
            .iter()
            .for_each(|&&position| nodes[position].outputs.push(output.name));
    }
    place_the_rest(&mut nodes, plan.steps.len().saturating_sub(1));

    // Where all nodes have one operator, as in index notation, what they compute says more.
    let operators: IndexSet<&str> =
        nodes.iter().filter(|node| !node.is_input).map(|node| &*node.operator).collect();
    if operators.len() == 1 {
        for (node, operations) in nodes.iter_mut().zip(operations).filter(|(node, _)| !node.is_input) {
            node.operator =
                if node.does_work { Vec::from_iter(operations).join(", ") } else { "view".into() };
        }
    }
    nodes
}

const UNPLACED: usize = usize::MAX;

/// A node that no step names goes with its first reader, or else with the last step.
fn place_the_rest(nodes: &mut [Node], last_step: usize) {
    let mut first_reader = vec![last_step; nodes.len()];
    for (position, node) in nodes.iter_mut().enumerate().rev() {
        if node.step == UNPLACED {
            node.step = first_reader[position];
        }
        node.args.iter().for_each(|&arg| first_reader[arg] = first_reader[arg].min(node.step));
    }
}

fn operation(op: &Op) -> Option<String> {
    let name = match op {
        Op::Input(_) | Op::Const(_) | Op::Scalar(_) | Op::Index(_) | Op::View(_) | Op::Get(_) => return None,
        Op::Decode(_) => "decode",
        Op::Map(Func::Cast(_)) => "cast",
        Op::Map(func) => return Some(func.name()),
        Op::Reduce(Fold::Plain(reduction), _) => reduction.name(),
        Op::Reduce(Fold::LogSumExp, _) => "logsumexp",
        Op::Softmax(_) => "softmax",
        Op::Routine(routine) => routine.name(),
        Op::Contract(product) if matches!(product.form, Form::Conv(_)) => "conv",
        Op::Contract(_) => "product",
        Op::Grouped(_) => "grouped product",
        Op::Concat(_) => "concat",
        Op::Gather(_) => "gather",
        Op::Scatter(..) => "scatter",
        Op::Attention(_) | Op::AttentionGrad(_) => "attention",
    };
    Some(name.into())
}
