//! Programs are lowered and run in the reference interpreter.

mod errors;
mod meaning;
mod robustness;

use einfuse_core::{Scalar, Sizes, Tensor};
use einfuse_ein::Program;
use einfuse_ir::{Graph, Request, Result, Source, reference};

/// Lowers a program. A dimension that has no value and is not in `dims` is 3.
fn lower(contents: &[u8], dims: &[(&str, i64)]) -> Result<(Graph, Sizes)> {
    let program = Program::parse("test.ein", contents)?;
    let own = program.signature().dims.iter().map(|&(name, size)| (name, size.unwrap_or(3)));
    let sizes: Sizes = own.chain(dims.iter().map(|&(name, size)| (name.into(), size))).collect();
    Ok((einfuse_ir::build(&program, &Request { sizes: sizes.clone(), ..Request::default() })?, sizes))
}

/// The last output, when each input holds 0, 1, 2, … in row-major order.
fn evaluate(graph: &Graph, sizes: &Sizes) -> Result<Tensor> {
    let inputs = graph.inputs.iter().map(|input| {
        let node = &graph[input.node];
        (input.name, Tensor::from_scalars(node.dtype, (0..node.len.eval(sizes)).map(Scalar::Int)))
    });
    Ok(reference::run(graph, sizes, &inputs.collect::<Vec<_>>())?.pop().expect("a program has an output").1)
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(Scalar::to_f64).collect()
}
