//! Seeded inputs that a model can digest.

use einfuse_compiler::OUTPUT_GRADIENT;
use einfuse_ir::{Binding, Graph, Op};
use einfuse_plan::{DType, Func, Routine, Scalar, Sizes};
use einfuse_runtime::check_room;
use fastrand::Rng;

use crate::feed::shape_at;
use crate::tensor::byte_count;
use crate::{Port, Result, SEED_INPUT, Tensor, Tensors};

/// What the graph does with a node's values, as far as that limits them.
#[derive(Clone, Copy, Default)]
struct Use {
    /// The shortest axis that they index.
    table: Option<i64>,
    /// They choose between values, or are tested for being 0.
    decides: bool,
}

pub(crate) fn inputs(compiled: &einfuse_compiler::Compiled, sizes: &Sizes, seed: u64) -> Result<Tensors> {
    let graph = &compiled.graph;
    let bytes = |input: &Binding| byte_count(graph[input.node].dtype, &shape_at(&input.shape, sizes));
    let bytes =
        graph.inputs.iter().try_fold(0, |total: usize, x| bytes(x).map(|n| total.saturating_add(n)))?;
    check_room(bytes, "the random inputs; use smaller sizes")?;
    let uses = uses(graph, sizes);
    let mut seeds = Rng::with_seed(seed);
    let tensors = graph.inputs.iter().map(|input| {
        let (name, dtype, mut rng) = (input.name.to_string(), graph[input.node].dtype, seeds.fork());
        if let Some((_, fixed)) =
            graph.fixed_inputs.iter().chain(&graph.parameters).find(|fixed| fixed.0 == input.name)
        {
            return Ok((name, Tensor::host(fixed.clone())));
        }
        let shape = shape_at(&input.shape, sizes);
        if let Some(argument) = compiled.arguments.iter().find(|argument| argument.input == input.name) {
            let values = argument.dims.iter().filter_map(|&name| sizes.get(name)).map(Scalar::Int);
            return Ok((name, Tensor::from_scalars(dtype, &shape, values)?));
        }
        let Use { table, decides } = uses[input.node];
        let is_mask = dtype == DType::Bool || is_mask(&name);
        let is_seed = name == SEED_INPUT;
        let mut draw = || match table {
            _ if is_seed => Scalar::Int(rng.i64(..)),
            _ if is_mask => Scalar::of(dtype, 1.0),
            _ if dtype.is_float() => Scalar::Float(normal(&mut rng)),
            Some(rows) => Scalar::Int(rng.i64(0..rows.min(largest(dtype)).max(1))),
            None if decides => Scalar::Int(1),
            None => Scalar::Int(rng.i64(0..8)),
        };
        let count = shape.iter().product();
        Ok((name, Tensor::from_scalars(dtype, &shape, (0..count).map(|_: usize| draw()))?))
    });
    tensors.collect()
}

/// For a program, whose later stages are not known. Floats are standard normal, and all else is 1, which suits a mask, a
/// length and an index alike.
pub(crate) fn plain_inputs(ports: &[Port], seed: u64) -> Result<Tensors> {
    let mut rng = Rng::with_seed(seed);
    let tensors = ports.iter().map(|Port { name, dtype, shape }| {
        let draw = |_| match dtype {
            _ if name == SEED_INPUT => Scalar::Int(rng.i64(..)),
            _ if dtype.is_float() && !is_mask(name) => Scalar::Float(normal(&mut rng)),
            _ => Scalar::of(*dtype, 1.0),
        };
        let count = byte_count(*dtype, shape)? / dtype.size();
        Ok((name, Tensor::from_scalars(*dtype, shape, (0..count).map(draw))?))
    });
    tensors.collect()
}

fn is_mask(name: &str) -> bool {
    name.to_lowercase().contains("mask") && !name.starts_with(OUTPUT_GRADIENT)
}

fn largest(dtype: DType) -> i64 {
    if dtype == DType::U64 { i64::MAX } else { dtype.range().1.to_i64() }
}

/// Works back from each use, through whatever moves or adjusts integers.
fn uses(graph: &Graph, sizes: &Sizes) -> Vec<Use> {
    let mut uses = vec![Use::default(); graph.node_count()];
    for id in graph.live().into_iter().rev() {
        let (node, inherited) = (&graph[id], uses[id]);
        let mut add = |arg: usize, more: Use| {
            let Use { table, decides } = &mut uses[arg];
            *table = table.iter().copied().chain(more.table).min();
            *decides |= more.decides;
        };
        match &node.op {
            Op::Gather(addressing) | Op::Scatter(addressing, _) => {
                let (data, positions) = node.args.split_at(node.args.len() - addressing.axes.len());
                data.iter().for_each(|&arg| add(arg, inherited));
                for (&arg, (extent, _)) in positions.iter().zip(&addressing.axes) {
                    add(arg, Use { table: Some(extent.eval(sizes)), decides: false });
                }
            }
            Op::Map(Func::Cast(DType::Bool) | Func::Eq) => {
                node.args.iter().for_each(|&arg| add(arg, Use { table: None, decides: true }));
            }
            // What is added to a position, or multiplies it, is unknown here, so only 0 is safe.
            Op::Map(Func::Add | Func::Mul) | Op::Routine(Routine::Scan(_)) | Op::Reduce(..) => {
                node.args
                    .iter()
                    .for_each(|&arg| add(arg, Use { table: inherited.table.map(|_| 1), ..inherited }));
            }
            _ => node.args.iter().for_each(|&arg| add(arg, inherited)),
        }
    }
    uses
}

/// By the Box–Muller transform.
fn normal(rng: &mut Rng) -> f64 {
    f64::from((-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos())
}
