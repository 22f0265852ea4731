//! Sequences and optional values, which are taken apart while the graph is built.

use std::rc::Rc;

use einfuse_core::{DType, Dim};
use einfuse_ir::{Cuts, Error, Result, Value, ensure};

use super::control::unroll_if_short;
use super::slice::cut;
use super::{ANY, Operator, items, one};
use crate::attribute::Attributes;
use crate::call::{Call, axis};
use crate::emit::Item;
use crate::limits::SEQUENCE;

pub(super) const OPERATORS: &[Operator] = &[
    items("SequenceEmpty", 0..=0, "dtype", |c| sequence_of(c, Vec::new())),
    items("SequenceConstruct", 1..=ANY, "", |c| sequence_of(c, c.all_inputs()?)),
    items("SplitToSequence", 1..=2, "axis keepdims", split),
    items("SequenceInsert", 2..=3, "", insert),
    items("SequenceErase", 1..=2, "", erase),
    one("SequenceAt", 2..=2, "", |c| Ok(sequence(c)?[position(c, 1, 0)?].clone())),
    one("SequenceLength", 1..=1, "", |c| {
        let length = sequence(c)?.len();
        Ok(c.length(&Dim::new(length as i64)))
    }),
    one("ConcatFromSequence", 1..=1, "axis new_axis", concat),
    items("SequenceMap", 1..=ANY, "body", map),
    items("Optional", 0..=1, "type", |c| Ok(vec![c.items.first().cloned().unwrap_or_default()])),
    items("OptionalGetElement", 1..=1, "", |c| {
        ensure!(!matches!(c.items[0], Item::Absent), "the optional value is empty");
        Ok(c.items.to_vec())
    }),
    one("OptionalHasElement", 0..=1, "", |c| {
        let has_element = !matches!(c.items.first(), None | Some(Item::Absent));
        c.full(DType::Bool, has_element.into(), &[])
    }),
];

fn sequence_of(c: &Call, tensors: Vec<Value>) -> Result<Vec<Item>> {
    SEQUENCE.check(tensors.len())?;
    c.count_operands(tensors.len())?;
    Ok(vec![Item::Sequence(tensors.into())])
}

fn sequence(c: &Call) -> Result<Rc<[Value]>> {
    match &c.items[0] {
        Item::Sequence(tensors) => Ok(tensors.clone()),
        _ => Err(Error::Invalid("input 0 must be a sequence".into())),
    }
}

/// The position that an input names, or else the last. `spare` places after the end are valid too.
fn position(c: &mut Call, input: usize, spare: i64) -> Result<usize> {
    let extent = sequence(c)?.len() as i64;
    let index = c.optional(input)?.map_or(Ok(extent + spare - 1), |index| c.known_int(index))?;
    if !(-extent..extent + spare).contains(&index) {
        return Err(Error::IndexOutOfRange { index, extent });
    }
    Ok(if index < 0 { index + extent } else { index } as usize)
}

fn insert(c: &mut Call) -> Result<Vec<Item>> {
    let mut tensors = sequence(c)?.to_vec();
    tensors.insert(position(c, 2, 1)?, c.input(1)?.clone());
    sequence_of(c, tensors)
}

fn erase(c: &mut Call) -> Result<Vec<Item>> {
    let mut tensors = sequence(c)?.to_vec();
    tensors.remove(position(c, 1, 0)?);
    sequence_of(c, tensors)
}

fn split(c: &mut Call) -> Result<Vec<Item>> {
    let (x, given) = (c.input(0)?, c.optional(1)?);
    let axis = axis(c.attrs.int_or("axis", 0)?, x.rank())?;
    if let Some(lengths) = given.filter(|lengths| lengths.rank() > 0) {
        count_pieces(c, &lengths.size())?;
        let lengths = c.known_lengths(lengths)?;
        let pieces = cut(c, x, axis, &lengths)?;
        return sequence_of(c, pieces);
    }
    let each = given.map_or(Ok(Dim::ONE), |each| c.known_length(each))?;
    // PyTorch writes `unbind` with a length of 1, and onnxruntime drops the axis then too.
    let keeps_axis = c.attrs.flag("keepdims", true)? || c.pin(&each)? != 1;
    let whole = c.div_floor(&x.shape[axis], &each)?;
    let whole = count_pieces(c, &whole)?;
    let rest = &x.shape[axis] - &each * whole;
    let rest = c.is_less(&Dim::ZERO, &rest).then_some(rest);
    let lengths: Vec<Dim> = std::iter::repeat_n(each, whole as usize).chain(rest).collect();
    let pieces = cut(c, x, axis, &lengths)?;
    if keeps_axis {
        return sequence_of(c, pieces);
    }
    let squeezed = pieces.iter().map(|piece| c.squeeze(piece, &[axis])).collect::<Result<_>>()?;
    sequence_of(c, squeezed)
}

/// A model that is a program anyway splits between stages, rather than have a plan for each number of pieces.
fn count_pieces(c: &mut Call, count: &Dim) -> Result<i64> {
    if c.cuts == Cuts::ForPins && count.as_const().is_none() {
        return Err(Error::NeedsRun("its number of pieces is not fixed"));
    }
    let count = c.pin(count)?;
    SEQUENCE.check(count).map(|()| count)
}

/// The body takes the next element of each sequence, and any other input as it is.
fn map(c: &mut Call) -> Result<Vec<Item>> {
    let (body, length) = (c.attrs.required("body", Attributes::graph)?, sequence(c)?.len());
    let differs = |item: &Item| matches!(item, Item::Sequence(tensors) if tensors.len() != length);
    ensure!(!c.items.iter().any(differs), "the sequences differ in length");
    unroll_if_short(c, Some(length as i64))?;
    let mut sequences = vec![Vec::new(); body.outputs.len()];
    for position in 0..length {
        let element = |item: &Item| match item {
            Item::Sequence(tensors) => Item::Tensor(tensors[position].clone()),
            other => other.clone(),
        };
        let results = c.round(body, c.items.iter().map(element).collect(), length as i64)?;
        for (tensors, result) in sequences.iter_mut().zip(results) {
            tensors.push(result.tensor()?.clone());
        }
    }
    sequences.into_iter().map(|tensors| Ok(sequence_of(c, tensors)?.remove(0))).collect()
}

fn concat(c: &mut Call) -> Result<Value> {
    let (tensors, stacks) = (sequence(c)?, c.attrs.flag("new_axis", false)?);
    ensure!(!tensors.is_empty(), "the sequence is empty");
    c.count_operands(tensors.len())?;
    let axis = axis(c.attrs.required("axis", Attributes::int)?, tensors[0].rank() + usize::from(stacks))?;
    if stacks { c.stack(&tensors, axis) } else { c.concat(&tensors, axis) }
}
