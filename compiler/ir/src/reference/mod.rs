//! A plain interpreter of the graph in float64: the meaning that every rewrite and kernel is held to.
//!
//! Floats of every type are computed in `f64`. They are rounded only where more precision would give another
//! answer: in an explicit narrowing cast, in elementwise work whose result is about to become a whole number, and
//! where a program can [tell](crate::rounding) a 16-bit value from a wider one.

mod fold;
mod grouped;
mod movement;
mod needs;
mod products;
mod routine;

use einfuse_core::{DType, Func, Scalar, Sizes, Symbol, Tensor};
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use self::movement::{addresses, concat, view};
pub use self::needs::peak_bytes;
pub(crate) use self::needs::work;
pub use self::routine::evaluate_routine;
use crate::{Error, Fold, Graph, NodeId, Op, Result, ensure, rounding};

/// The graph's outputs, given its inputs by name. Float outputs are `f64`, whatever their declared type.
pub fn run(graph: &Graph, sizes: &Sizes, inputs: &[(Symbol, Tensor)]) -> Result<Vec<(Symbol, Tensor)>> {
    let roots: Vec<NodeId> = graph.outputs.iter().map(|output| output.node).collect();
    let results =
        graph.outputs.iter().zip(evaluate(graph, &roots, sizes, inputs)?).map(|(output, elements)| {
            let dtype = graph[output.node].dtype;
            let flat = Tensor::from_scalars(if dtype.is_float() { DType::F64 } else { dtype }, elements);
            let shape = output.shape.iter().map(|extent| extent.eval(sizes) as usize).collect();
            (output.name, flat.reshaped(shape).unwrap_or(flat))
        });
    Ok(results.collect())
}

/// The elements of each of `roots`.
pub fn evaluate(
    graph: &Graph,
    roots: &[NodeId],
    sizes: &Sizes,
    inputs: &[(Symbol, Tensor)],
) -> Result<Vec<Vec<Scalar>>> {
    let order = evaluation_order(graph, roots);
    let readers = order.iter().flat_map(|&id| graph[id].args.iter().map(move |&arg| (arg, id)));
    let last_reader: FxHashMap<NodeId, NodeId> = readers.collect();
    let mut values: FxHashMap<NodeId, Vec<Scalar>> = FxHashMap::default();
    let decisive = decisive_nodes(graph, &order);
    let outputs = graph.outputs.iter().map(|output| output.node);
    let observed = rounding::observed(graph, &order, outputs);
    for id in order {
        let node = &graph[id];
        let mut elements = if let Op::Input(name) = node.op {
            let given = inputs.iter().find(|given| given.0 == name);
            let (_, tensor) = given.ok_or_else(|| Error::Invalid(format!("input `{name}` is missing")))?;
            let fits = tensor.len() as i64 == node.len.eval(sizes)
                && tensor.dtype().is_float() == node.dtype.is_float();
            ensure!(fits, "input `{name}` is {tensor:?}, which does not fit the model");
            tensor.scalars().collect()
        } else {
            let args: Vec<&[Scalar]> = node.args.iter().map(|arg| &values[arg][..]).collect();
            evaluate_node(graph, id, &args, sizes).map_err(|error| match graph.origin_of(id) {
                Some(origin) => error.at(format!("node `{}`", origin.name)),
                None => error,
            })?
        };
        let is_observed = observed.contains(&id);
        if is_observed || (node.dtype.is_float() && matches!(node.op, Op::Map(_)) && decisive.contains(&id)) {
            let to = if is_observed { node.dtype } else { node.dtype.computed() };
            elements.iter_mut().for_each(|element| *element = element.cast(node.dtype, to));
        }
        for arg in node.args.iter().filter(|&arg| last_reader[arg] == id && !roots.contains(arg)) {
            values.remove(arg);
        }
        values.insert(id, elements);
    }
    Ok(roots.iter().map(|root| values[root].clone()).collect())
}

/// The nodes that `roots` need, with each weight just before its first reader. Weights are four times larger
/// here than in the model, so they must not all be held at once.
fn evaluation_order(graph: &Graph, roots: &[NodeId]) -> Vec<NodeId> {
    let mut order = graph.reachable(roots.iter().copied());
    let readers = order.iter().rev().flat_map(|&id| graph[id].args.iter().map(move |&arg| (arg, id)));
    let first_reader: FxHashMap<NodeId, NodeId> = readers.collect();
    order.sort_by_key(|id| match graph[*id].op {
        Op::Const(_) => *first_reader.get(id).unwrap_or(id),
        _ => *id,
    });
    order
}

/// The nodes that lead, through views and elementwise work, to a float being made whole.
///
/// A model may rely on `ln 2 / ln 16 · 8` being exactly 2 in `f32`, as T5's position buckets do. With an `f32`
/// constant for `ln 16`, it is just under 2 in `f64`.
fn decisive_nodes(graph: &Graph, order: &[NodeId]) -> FxHashSet<NodeId> {
    let mut decisive = FxHashSet::default();
    for &id in order.iter().rev() {
        let decides = match graph[id].op {
            Op::Map(Func::Floor | Func::Ceil | Func::Round) => true,
            Op::Map(Func::Cast(to)) if to.is_integer() => true,
            Op::Map(_) | Op::View(_) => decisive.contains(&id),
            _ => false,
        };
        if decides {
            decisive.extend(graph[id].args.iter().filter(|&&arg| graph[arg].dtype.is_float()));
        }
    }
    decisive
}

pub(crate) fn evaluate_node(
    graph: &Graph,
    id: NodeId,
    args: &[&[Scalar]],
    sizes: &Sizes,
) -> Result<Vec<Scalar>> {
    let node = &graph[id];
    let rows = |length: &einfuse_core::Dim| args[0].chunks(length.eval(sizes) as usize);
    Ok(match &node.op {
        Op::Input(name) => return Err(Error::NeedsValue(*name)),
        Op::Const(stored) => stored.0.scalars().collect(),
        Op::Decode(encoding) => {
            let decode = |(block, bytes): (usize, &[Scalar])| {
                let bytes: Vec<u8> = bytes.iter().map(|byte| byte.to_i64() as u8).collect();
                encoding.decode(bytes.into_iter(), args[1][block], args.get(2).map(|zeros| zeros[block]))
            };
            args[0].chunks(encoding.block_bytes()).enumerate().flat_map(decode).collect()
        }
        Op::Scalar(scalar) => vec![*scalar],
        Op::Index(access) => movement::table(&access.extents, &access.index, sizes)
            .map(|i| Scalar::Int(node.dtype.wrap(i)))
            .collect(),
        Op::View(access) => view(access, args[0], sizes),
        Op::Map(func) => {
            let operand = graph[node.args[args.len() - 1]].dtype;
            let at = |position| [0, 1, 2].map(|n: usize| args[n.min(args.len() - 1)][position]);
            (0..args[0].len()).map(|position| func.eval(operand, &at(position)[..args.len()])).collect()
        }
        Op::Reduce(Fold::Plain(reduction), length) => {
            let fold = |total, &next: &Scalar| reduction.func().eval(node.dtype, &[total, next]);
            rows(length).map(|row| row[1..].iter().fold(row[0], fold)).collect()
        }
        Op::Reduce(Fold::LogSumExp, length) => rows(length)
            .map(|row| statistics(&floats(row)))
            .map(|(max, log_sum)| Scalar::Float(max + log_sum))
            .collect(),
        Op::Softmax(length) => {
            rows(length).flat_map(|row| softmax(&floats(row))).map(Scalar::Float).collect()
        }
        Op::Routine(routine) => evaluate_routine(routine, graph[node.args[0]].dtype, args, sizes),
        Op::Contract(product) => products::contract(product, args, node.dtype, sizes),
        Op::Grouped(product) => grouped::multiply(product, args, sizes),
        Op::Concat(count) => concat(count.eval(sizes) as usize, args),
        Op::Gather(addressing) => {
            addresses(addressing, &args[1..], sizes)?.into_iter().map(|at| args[0][at]).collect()
        }
        Op::Scatter(addressing, combine) => {
            let mut table = args[0].to_vec();
            for (at, &update) in addresses(addressing, &args[2..], sizes)?.into_iter().zip(args[1]) {
                table[at] = combine.map_or(update, |op| op.func().eval(node.dtype, &[table[at], update]));
            }
            table
        }
        Op::Attention(attention) => fold::evaluate(attention, args, sizes)?,
        Op::AttentionGrad(_) => {
            return Err(Error::Unsupported("the reference differentiates attention as it is spelled".into()));
        }
        Op::Get(part) => match &graph[node.args[0]].op {
            Op::Attention(attention) => fold::part_of(attention, *part, args[0], sizes).to_vec(),
            other => unreachable!("{other:?} has no parts"),
        },
    })
}

fn floats(elements: &[Scalar]) -> Vec<f64> {
    elements.iter().map(|element| element.to_f64()).collect()
}

/// The maximum m and `ln Σ exp(x − m)`, chosen at the infinities so that their sum is the log-sum-exp.
fn statistics(row: &[f64]) -> (f64, f64) {
    let max = row.iter().fold(f64::NEG_INFINITY, |max, &x| if x > max || x.is_nan() { x } else { max });
    let log_sum =
        if max.is_infinite() { max.min(0.0) } else { row.iter().map(|x| (x - max).exp()).sum::<f64>().ln() };
    (max, log_sum)
}

fn softmax(row: &[f64]) -> Vec<f64> {
    let (max, _) = statistics(row);
    let sum: f64 = row.iter().map(|x| (x - max).exp()).sum();
    row.iter().map(|x| (x - max).exp() / sum).collect()
}
