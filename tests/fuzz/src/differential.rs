//! Holds a session to the reference, on a generated model.
//!
//! The session runs at two sizes, and so may reuse a plan. The reference is built afresh for each with every
//! length a constant, so it relies on none of that plan's proofs or guards.

use einfuse::{Device, Error, Model, Session, SessionOptions, Tensor};
use einfuse_ir::{Op, Request, reference};
use einfuse_plan::{Scalar, Sizes, Symbol};

use super::generator::{Generator, Numbers, data};

/// Every float type that is generated holds the whole numbers up to here.
const LARGEST_EXACT: f64 = 2048.0;

pub fn differential(bytes: &[u8]) -> bool {
    let mut generator = Generator::new(bytes, Numbers::Sensible);
    let mut draft = generator.draft();
    let model = Model::from_onnx(draft.bytes()).unwrap();
    let session =
        Session::with_options(&model, &SessionOptions::new().device(Device::Cpu).threads(1)).unwrap();
    let is_exact = |name: Symbol| generator.values.iter().any(|y| y.is_exact && y.name == name.to_string());
    let outcomes = generator.sizes.each_ref().map(|sizes| {
        compare(&draft.open().unwrap(), &session, sizes, is_exact).unwrap_or_else(|fault| {
            let nodes = draft
                .graph()
                .node
                .iter()
                .map(|node| format!("\n{:?} = {}{:?}", node.output, node.op_type, node.input));
            panic!("at {sizes:?}: {fault}\n{model:?}{}", nodes.collect::<String>())
        })
    });
    outcomes.contains(&true)
}

fn compare(
    source: &einfuse_onnx::Model,
    session: &Session,
    sizes: &Sizes,
    is_exact: impl Fn(Symbol) -> bool,
) -> Result<bool, String> {
    let request =
        Request { sizes: sizes.clone(), pinned: vec!["n".into(), "m".into()], ..Request::default() };
    let graph = einfuse_ir::build(source, &request);
    if graph.as_ref().is_ok_and(|graph| reference::peak_bytes(graph, sizes) > super::SMALL) {
        return Ok(false);
    }
    let inputs = einfuse_ir::Source::signature(source).inputs.iter().map(|input| {
        let shape: Vec<usize> = input.shape.iter().map(|extent| extent.eval(sizes) as usize).collect();
        (input.name, data(&input.name.to_string(), input.dtype, &shape))
    });
    let inputs: Vec<_> = inputs.collect();
    let public =
        |x: &einfuse_plan::Tensor| Tensor::from_bytes(x.dtype(), x.shape(), x.bytes().clone()).unwrap();
    let outputs = session.run(inputs.iter().map(|(name, x)| (name.to_string(), public(x))));
    let graph = match graph {
        Ok(graph) => graph,
        Err(error) if outputs.is_ok() => return Err(format!("it ran, though {error}")),
        Err(_) => return Ok(false),
    };
    // A position that is out of range need not fail a run that never uses what lies there.
    let live = graph.live();
    let Ok(values) = reference::evaluate(&graph, &live, sizes, &inputs) else { return Ok(false) };
    // But it may, so the lookups that constant lengths made dead are tried too.
    if let Err(Error::IndexOutOfRange(_) | Error::DivisionByZero(_)) = outputs {
        let is_lookup = |&id: &usize| matches!(graph[id].op, Op::Gather(_) | Op::Scatter(..));
        let lookups: Vec<usize> = (0..graph.node_count()).filter(is_lookup).collect();
        if reference::evaluate(&graph, &lookups, sizes, &inputs).is_err() {
            return Ok(false);
        }
    }
    let outputs = outputs.map_err(|error| error.to_string())?;
    let floats =
        values.iter().flatten().filter_map(|x| if let Scalar::Float(x) = x { Some(x.abs()) } else { None });
    let largest = floats.filter(|x| !x.is_infinite()).max_by(f64::total_cmp).unwrap_or(0.0);
    if largest.is_nan() || largest > LARGEST_EXACT {
        return Ok(false);
    }

    for output in &graph.outputs {
        let (name, dtype) = (output.name, graph[output.node].dtype);
        let (actual, expected) =
            (&outputs[&name.to_string()], &values[live.binary_search(&output.node).unwrap()]);
        if !actual.shape().iter().map(|&extent| extent as i64).eq(output.shape.iter().map(|n| n.eval(sizes)))
        {
            return Err(format!("`{name}` is {actual:?}, not {:?}", output.shape));
        }
        let tolerance = if is_exact(name) { 0.0 } else { 1e-3 * largest.max(1.0) };
        let expected = expected.iter().map(|x| x.cast(dtype, einfuse::DType::F64).to_f64());
        let mut pairs = actual.iter_f64().unwrap().zip(expected).enumerate();
        if let Some((at, (a, b))) = pairs.find(|&(_, (a, b))| !(a == b || (a - b).abs() <= tolerance)) {
            return Err(format!("element {at} of `{name}` is {a}, not {b}"));
        }
    }
    Ok(true)
}
