//! Einstein summation.

use einfuse_core::{Affine, Dim, Reduction};
use einfuse_ir::{Error, Result, Value, ensure};

use crate::attribute::Attributes;
use crate::call::Call;

/// A letter's label is its code. The axes under an ellipsis count up from here, starting with the last.
const ELLIPSIS: usize = 128;

/// A tensor with a label for each axis.
struct Labelled {
    value: Value,
    labels: Vec<usize>,
}

pub(super) fn lower(c: &mut Call) -> Result<Value> {
    let equation = c.attrs.required("equation", Attributes::text)?;
    let (operands, result) =
        parse(equation, c.all_inputs()?).map_err(|error| error.at(format!("equation `{equation}`")))?;
    let mut total: Option<Labelled> = None;
    for (position, operand) in operands.iter().enumerate() {
        let later = &operands[position + 1..];
        let outlives =
            |label: &usize| result.contains(label) || later.iter().any(|x| x.labels.contains(label));
        let earlier = total.as_ref().map_or(&[][..], |total| &total.labels);
        let next = simplify(c, operand, |label| outlives(label) || earlier.contains(label))?;
        total = Some(match total {
            None => next,
            Some(total) => {
                let labels = match later {
                    [] => result.clone(),
                    _ => distinct(total.labels.iter().chain(&next.labels).copied().filter(outlives)),
                };
                let value =
                    c.contract([(&total.value, &total.labels), (&next.value, &next.labels)], &labels)?;
                Labelled { value, labels }
            }
        });
    }
    let Labelled { value, labels } = total.expect("the table demands an operand");
    let order = result.iter().filter_map(|label| labels.iter().position(|other| other == label));
    c.transpose(&value, &order.collect::<Vec<_>>())
}

/// Takes an operand's diagonals, and sums the axes that nothing else needs.
fn simplify(c: &mut Call, operand: &Labelled, is_needed: impl Fn(&usize) -> bool) -> Result<Labelled> {
    let labels = distinct(operand.labels.iter().copied());
    let mut shape: Vec<Dim> = Vec::new();
    let mut coordinates = Vec::new();
    for (label, extent) in operand.labels.iter().zip(&operand.value.shape) {
        let axis = labels.iter().take_while(|other| *other != label).count();
        if axis == shape.len() {
            shape.push(extent.clone());
        }
        ensure!(c.equate(&shape[axis], extent)?, "a diagonal needs axes of one length");
        coordinates.push(Affine::axis(axis));
    }
    let diagonal = c.reindex(&operand.value, &shape, &coordinates, None)?;
    let summed: Vec<usize> = (0..labels.len()).filter(|&axis| !is_needed(&labels[axis])).collect();
    let sum = if summed.is_empty() { diagonal } else { c.reduce(Reduction::Sum, &diagonal, &summed)? };
    Ok(Labelled { value: c.squeeze(&sum, &summed)?, labels: labels.into_iter().filter(is_needed).collect() })
}

fn distinct(labels: impl Iterator<Item = usize>) -> Vec<usize> {
    labels.fold(Vec::new(), |mut seen, label| {
        if !seen.contains(&label) {
            seen.push(label);
        }
        seen
    })
}

/// The labelled operands, and the labels of the result.
fn parse(equation: &str, values: Vec<Value>) -> Result<(Vec<Labelled>, Vec<usize>)> {
    let equation: String = equation.split_whitespace().collect();
    let (left, right) = equation.split_once("->").map_or((&equation[..], None), |(l, r)| (l, Some(r)));
    let terms: Vec<&str> = left.split(',').collect();
    ensure!(terms.len() == values.len(), "it has {} terms for {} inputs", terms.len(), values.len());
    let mut operands = Vec::new();
    for (term, value) in terms.into_iter().zip(values) {
        let labels = labels(term, (value.rank() + 3).saturating_sub(term.len()))?;
        ensure!(labels.len() == value.rank(), "`{term}` does not fit a tensor of rank {}", value.rank());
        operands.push(Labelled { value, labels });
    }
    let all: Vec<usize> = operands.iter().flat_map(|operand| operand.labels.clone()).collect();
    let unnamed = all.iter().map(|label| (label + 1).saturating_sub(ELLIPSIS)).max().unwrap_or(0);
    let result = match right {
        Some(term) => labels(term, unnamed)?,
        None => {
            let once = (0..ELLIPSIS).filter(|label| all.iter().filter(|other| *other == label).count() == 1);
            labels("...", unnamed)?.into_iter().chain(once).collect()
        }
    };
    ensure!(distinct(result.iter().copied()) == result, "the result repeats a letter");
    ensure!(result.iter().all(|label| all.contains(label)), "the result has a letter that no input has");
    Ok((operands, result))
}

/// The labels of a term whose ellipsis, if it has one, covers `unnamed` axes.
fn labels(term: &str, unnamed: usize) -> Result<Vec<usize>> {
    let (before, unnamed, after) = term.split_once("...").map_or((term, 0, ""), |(b, a)| (b, unnamed, a));
    if let Some(stray) = before.chars().chain(after.chars()).find(|letter| !letter.is_ascii_alphabetic()) {
        return Err(Error::Invalid(format!("`{stray}` is not a letter")));
    }
    let ellipsis = (ELLIPSIS..ELLIPSIS + unnamed).rev();
    Ok(before.bytes().map(usize::from).chain(ellipsis).chain(after.bytes().map(usize::from)).collect())
}
