//! Holds a session to the reference, on a generated model.
//!
//! The session runs at two sizes, and so may reuse a plan. The reference is built afresh for each with every
//! length a constant, so it relies on none of that plan's proofs or guards. It is one straight graph, specialised on its
//! inputs, so it relies on none of a program's stages or instructions either.

use einfuse::{Error, Session};
use einfuse_ir::{Op, Request, reference};
use einfuse_onnx::proto::{AttributeProto, GraphProto};
use einfuse_plan::{Scalar, Sizes, Symbol};

use super::generator::{Generator, Numbers, inputs, request};

/// Every float type that is generated holds the whole numbers up to here.
const LARGEST_EXACT: f64 = 2048.0;

pub fn differential(bytes: &[u8]) -> bool {
    let mut generator = Generator::new(bytes, Numbers::Sensible);
    let mut draft = generator.draft();
    let session = super::session(draft.bytes());
    let is_exact = |name: Symbol| generator.values.iter().any(|y| y.is_exact && y.name == name.to_string());
    let outcomes = generator.sizes.each_ref().map(|sizes| {
        compare(&draft.open().unwrap(), &session, sizes, is_exact).unwrap_or_else(|fault| {
            let nodes = listing(draft.graph(), 0);
            panic!("at {sizes:?}: {fault}\n{:?}{nodes}", draft.open().unwrap())
        })
    });
    outcomes.contains(&true)
}

fn listing(graph: &GraphProto, indent: usize) -> String {
    let lines = graph.node.iter().map(|node| {
        let attributes = node.attribute.iter().map(|attribute| match &attribute.g {
            Some(inner) => format!(" {}:{}", attribute.name, listing(inner, indent + 4)),
            None => {
                let AttributeProto { name, i, f, s, ints, .. } = attribute;
                format!(" {name}={:?}", (i, f, s, ints)).replace("None, ", "")
            }
        });
        let attributes: String = attributes.collect();
        format!("\n{:indent$}{:?} = {}{:?}{attributes}", "", node.output, node.op_type, node.input)
    });
    lines.collect()
}

fn compare(
    source: &einfuse_onnx::Model,
    session: &Session,
    sizes: &Sizes,
    is_exact: impl Fn(Symbol) -> bool,
) -> Result<bool, String> {
    let request = Request { pinned: vec!["n".into(), "m".into()], ..request(source, sizes) };
    let graph = einfuse_ir::build(source, &request);
    let is_too_much = match &graph {
        Ok(graph) => !super::is_small(graph, sizes),
        Err(error) => {
            matches!(error.root(), einfuse_ir::Error::Unsupported(_) | einfuse_ir::Error::NeedsValue(_))
        }
    };
    if is_too_much {
        return Ok(false);
    }
    let inputs = inputs(source, sizes, usize::MAX);
    let outputs = super::run_for_a_while(session, &inputs);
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
    if let Err(Error::Interrupted) = outputs {
        return Ok(false);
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
