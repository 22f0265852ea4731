//! Pairs a model's inputs with its outputs, by patterns of names.

use einfuse_plan::Dim;

use crate::{Error, Model, Result};

/// An output that is the next run's input.
#[derive(Clone)]
pub struct Pair {
    /// Positions in the model.
    pub input: usize,
    pub output: usize,
    /// The first open axis that has its length in common with an input that is not carried.
    pub batch_axis: Option<usize>,
    /// The first open axis that does not. A cache grows along it.
    pub own_axis: Option<usize>,
}

/// The pairs, in the order of the model's inputs.
pub fn find(model: &Model, patterns: &[(String, String)]) -> Result<Vec<Pair>> {
    let invalid = |message: String| Err(Error::InvalidOption(message));
    let (inputs, outputs) = (model.inputs(), model.outputs());
    let mut sources: Vec<Option<usize>> = vec![None; inputs.len()];
    for (from, to) in patterns {
        if from.matches('*').count() != to.matches('*').count() {
            return invalid(format!("the patterns `{from}` and `{to}` must have as many `*` as each other"));
        }
        let matches =
            inputs.iter().enumerate().filter_map(|(n, input)| Some((n, captures(from, &input.name)?)));
        let matches: Vec<_> = matches.collect();
        if matches.is_empty() {
            return Err(Error::unknown("input", from, inputs.iter().map(|input| &input.name)));
        }
        for (input, captured) in matches {
            let name: String =
                to.split('*').zip(captured.into_iter().chain([""])).flat_map(<[&str; 2]>::from).collect();
            let output = outputs.iter().position(|output| *output == name);
            let output = output.ok_or_else(|| Error::unknown("output", &name, outputs))?;
            if sources[input].is_some() {
                return invalid(format!(
                    "input `{}` matches two of the state's patterns",
                    inputs[input].name
                ));
            }
            if sources.contains(&Some(output)) {
                return invalid(format!("output `{name}` is carried to two inputs"));
            }
            sources[input] = Some(output);
        }
    }
    if patterns.is_empty() {
        return invalid("a state needs an input, and the output that is carried to it".into());
    }

    let specs = || model.signature().inputs.iter().zip(&sources);
    let shared: Vec<&Dim> =
        specs().filter(|(_, source)| source.is_none()).flat_map(|(spec, _)| &spec.shape).collect();
    let pairs = specs().enumerate().filter_map(|(input, (spec, source))| {
        let open = |is_shared| {
            spec.shape.iter().position(|n| n.as_const().is_none() && shared.contains(&n) == is_shared)
        };
        Some(Pair { input, output: (*source)?, batch_axis: open(true), own_axis: open(false) })
    });
    Ok(pairs.collect())
}

/// What each `*` of a pattern stands for in a name, if it matches. Each but the last takes as little as it can.
fn captures<'a>(pattern: &str, name: &'a str) -> Option<Vec<&'a str>> {
    let Some((head, tail)) = pattern.split_once('*') else { return (pattern == name).then(Vec::new) };
    let (mut literals, mut found): (Vec<&str>, _) = (tail.split('*').collect(), Vec::new());
    let mut rest = name.strip_prefix(head)?.strip_suffix(literals.pop()?)?;
    for literal in literals {
        let (captured, after) = rest.split_once(literal)?;
        found.push(captured);
        rest = after;
    }
    found.push(rest);
    Some(found)
}
