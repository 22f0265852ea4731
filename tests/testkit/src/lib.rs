//! Seeded generators of graphs, and the comparison of results, for the tests of every other crate.
//!
//! **For developing einfuse only.** A generator is a function of a builder and a seed. It may use the dimension
//! [`LENGTH`], which must be from 2 to 12.

mod draw;
mod experts;
mod random_graph;
mod recurrent;
pub mod respell;

use einfuse_ir::{Graph, Request, reference};
use einfuse_plan::{DType, Plan, Scalar, Sizes, Symbol, Tensor};
use fastrand::Rng;

pub use self::experts::Experts;
pub use self::random_graph::random_graph;
pub use self::recurrent::Recurrent;

/// The named dimension that generators use.
pub const LENGTH: &str = "n";

pub fn request(length: i64) -> Request {
    Request { sizes: [(LENGTH, length)].into_iter().collect(), ..Request::default() }
}

/// Floats in `-1..1`, mostly true booleans, and integers that are 0 or 1 and so index any table.
pub fn random_tensor(rng: &mut Rng, dtype: DType, shape: Vec<usize>) -> Tensor {
    let elements = (0..shape.iter().product()).map(|_| match dtype {
        DType::Bool => Scalar::from(rng.u8(..4) > 0),
        _ if dtype.is_float() => Scalar::Float(2.0 * rng.f64() - 1.0),
        _ => Scalar::Int(rng.i64(0..2)),
    });
    Tensor::from_scalars(dtype, elements).reshaped(shape).expect("the shape gave the length")
}

pub fn random_inputs(graph: &Graph, sizes: &Sizes, seed: u64) -> Vec<(Symbol, Tensor)> {
    // Not the generator's own sequence, or inputs would tie with its constants.
    let mut rng = Rng::with_seed(!seed);
    let inputs = graph.inputs.iter().map(|input| {
        let shape = input.shape.iter().map(|extent| extent.eval(sizes) as usize).collect();
        (input.name, random_tensor(&mut rng, graph[input.node].dtype, shape))
    });
    inputs.collect()
}

/// Describes the first element that is not within `tolerance`, relative to the largest expected one. A NaN or an
/// infinity must be met by the same.
pub fn compare(actual: &[Scalar], expected: &[Scalar], tolerance: f64) -> Result<(), String> {
    if actual.len() != expected.len() {
        return Err(format!("{} elements, not {}", actual.len(), expected.len()));
    }
    // The lowest float of a mask would excuse any error in the other elements.
    let scale = expected.iter().map(|x| x.to_f64().abs()).filter(|&x| x < 1e30).fold(1.0, f64::max);
    let agree = |(a, b): (&Scalar, &Scalar)| match (*a, *b) {
        (Scalar::Float(a), Scalar::Float(b)) if b.is_finite() => {
            (a - b).abs() <= tolerance * scale.max(b.abs())
        }
        (Scalar::Float(a), Scalar::Float(b)) => a == b || (a.is_nan() && b.is_nan()),
        _ => a == b,
    };
    match actual.iter().zip(expected).position(|pair| !agree(pair)) {
        Some(at) => Err(format!("element {at} is {}, not {}", actual[at], expected[at])),
        None => Ok(()),
    }
}

/// Has `run` fill a plan's outputs from its inputs, and compares them with the reference's for `graph`.
pub fn check_run(
    graph: &Graph,
    plan: &Plan,
    sizes: &Sizes,
    inputs: &[(Symbol, Tensor)],
    tolerance: f64,
    run: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) -> Result<(), String>,
) -> Result<(), String> {
    let buffers = plan.outputs.iter().map(|port| &plan.buffers[port.buffer]);
    let mut outputs: Vec<Vec<u8>> = buffers.clone().map(|buffer| vec![0xff; buffer.bytes(sizes)]).collect();
    let given: Vec<&[u8]> = inputs.iter().map(|(_, tensor)| &tensor.bytes()[..]).collect();
    run(&given, &mut outputs.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>())?;
    let expected = reference::run(graph, sizes, inputs).map_err(|error| error.to_string())?;
    for ((buffer, bytes), (name, expected)) in buffers.zip(outputs).zip(expected) {
        let actual = Tensor::from_bytes(buffer.dtype, expected.shape().to_vec(), bytes.into())
            .ok_or("wrong length")?;
        let [actual, expected] = [actual, expected].map(|tensor| tensor.scalars().collect::<Vec<_>>());
        compare(&actual, &expected, tolerance)
            .map_err(|difference| format!("output {name}: {difference}"))?;
    }
    Ok(())
}
