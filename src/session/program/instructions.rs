//! What runs between stages: branches, loops, calls and the work on sequences.

use std::rc::Rc;
use std::sync::Arc;

use einfuse_onnx::program::{Action, Block, BlockId, Elements, ScanAxis, SymbolicTensor};
use einfuse_onnx::{Declaration, Length};
use einfuse_runtime::is_interrupted;

use super::stack::{Stack, concat, resolve, split, with_axis};
use super::{Frame, Held, Interpreter, Item, MOST_TRIAL_ROUNDS, Mode, fixed_shape};
use crate::{Error, Result, Tensor};

/// The operands or results of an instruction. One that is left out is `None`.
type Items = Vec<Option<Item>>;

impl Interpreter<'_> {
    pub(super) fn instruction(&mut self, block: &Block, node: usize, frame: &mut Frame) -> Result<()> {
        let instruction = &block.instructions[&node];
        let operands: Items =
            instruction.inputs.iter().map(|name| frame.get(name.as_ref()?).cloned()).collect();
        let drop_dead = |frame: &mut Frame| frame.retain(|&name, _| block.is_live(name, node + 1));
        let results = match &instruction.action {
            Action::If(branches) => number(&operands, 0)
                .and_then(|condition| self.block(branches[usize::from(condition != 0)], frame, Vec::new())),
            Action::Call(body) => self.block(*body, frame, Vec::new()),
            Action::Loop { body, stacked } => self.repeat(*body, stacked, frame, operands),
            Action::Scan { body, scanned, stacked } => self.scan(*body, scanned, stacked, frame, operands),
            Action::SequenceMap(body) => self.map(*body, frame, &operands),
            Action::Identity => Ok(operands),
            Action::OptionalHasElement => Tensor::from_bools([], &[operands.iter().any(Option::is_some)])
                .map(|has_element| vec![Some(Item::new(has_element))]),
            &Action::SplitToSequence { axis, keeps_axis } => self.split(axis, keeps_axis, &operands),
            action => {
                // A sequence that nothing else needs is changed where it lies.
                drop_dead(frame);
                self.on_sequence(action, operands).map(|item| vec![Some(item)])
            }
        };
        let placed = |cause| format!("{}: {cause}", instruction.place);
        let results = results.map_err(|error| match error {
            Error::InvalidModel(cause) => Error::InvalidModel(placed(cause)),
            Error::IndexOutOfRange(cause) => Error::IndexOutOfRange(placed(cause)),
            error => error,
        })?;
        let named = instruction.outputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        if named > results.len() {
            return Err(Error::InvalidModel(placed(format!(
                "it names {named} outputs, but gives {}",
                results.len()
            ))));
        }
        frame
            .extend(instruction.outputs.iter().zip(results).filter_map(|(&name, item)| Some((name?, item?))));
        drop_dead(frame);
        Ok(())
    }

    fn repeat(
        &mut self,
        body: BlockId,
        stacked: &[Declaration],
        frame: &Frame,
        mut operands: Items,
    ) -> Result<Items> {
        let (limit, condition) = (optional_number(&operands, 0)?, optional_number(&operands, 1)?);
        let mut carried = operands.split_off(2);
        let limit = limit.map_or(usize::MAX, |limit| limit.max(0) as usize);
        let mut stacks: Vec<_> = stacked.iter().map(|_| Stack::new(self.session, 0, None)).collect();
        // A body usually hands this on, and as a constant that takes no wait for a GPU.
        let truth = constant(Tensor::from_bools([], &[true])?)?;

        for round in 0..if condition == Some(0) { 0 } else { self.rounds(limit) } {
            let counters = [Item::new(Tensor::scalar(round as i64)), truth.clone()].map(Some);
            let mut results =
                self.round(body, frame, counters.into_iter().chain(carried.drain(..).map(as_data)))?;
            let left = results.split_off(results.len() - stacks.len());
            (0..left.len()).try_for_each(|n| stacks[n].put(round, tensor(&left, n)?))?;
            carried = results.split_off(1);
            if number(&results, 0)? == 0 {
                break;
            }
            // A trial that is cut short gives the shapes that the whole loop would, if that has an end in sight.
            if round + 1 == self.rounds(limit) && limit <= MOST_TRIAL_ROUNDS.pow(2) {
                stacks.iter_mut().for_each(|stack| stack.height = Some(limit));
            }
        }
        let stacked = stacks.into_iter().zip(stacked).map(|(stack, declared)| finished(stack, 0, declared));
        carried.into_iter().map(Ok).chain(stacked).collect()
    }

    fn scan(
        &mut self,
        body: BlockId,
        scanned: &[ScanAxis],
        stacked: &[(ScanAxis, Declaration)],
        frame: &Frame,
        mut carried: Items,
    ) -> Result<Items> {
        let wholes = carried.split_off(carried.len() - scanned.len());
        let lengths = scanned.iter().enumerate().map(|(n, along)| {
            let shape = tensor(&wholes, n)?.shape();
            Ok(shape[resolve(along.axis, shape.len())?])
        });
        let lengths: Vec<usize> = lengths.collect::<Result<_>>()?;
        let length = lengths[0];
        if lengths.iter().any(|&other| other != length) {
            return Err(Error::InvalidModel(format!("the scanned inputs differ in length: {lengths:?}")));
        }
        let stack = |(along, _): &(ScanAxis, _)| Stack::new(self.session, along.axis, Some(length));
        let mut stacks: Vec<_> = stacked.iter().map(stack).collect();

        for round in 0..self.rounds(length) {
            let position = |along: &ScanAxis| if along.is_reversed { length - 1 - round } else { round };
            let positions =
                scanned.iter().map(|along| Some(Item::new(Tensor::scalar(position(along) as i64))));
            carried = self.round(body, frame, carried.into_iter().map(as_data).chain(positions))?;
            let left = carried.split_off(carried.len() - stacks.len());
            (0..left.len()).try_for_each(|n| stacks[n].put(position(&stacked[n].0), tensor(&left, n)?))?;
        }
        let stacked = stacks
            .into_iter()
            .zip(stacked)
            .map(|(stack, (along, declared))| finished(stack, along.axis, declared));
        carried.into_iter().map(Ok).chain(stacked).collect()
    }

    fn map(&mut self, body: BlockId, frame: &Frame, operands: &Items) -> Result<Items> {
        let length =
            |item: &Option<Item>| if let Some(Item::Sequence(all)) = item { Some(all.len()) } else { None };
        let rounds = operands.first().and_then(length);
        let rounds = rounds.filter(|&rounds| operands.iter().filter_map(length).all(|other| other == rounds));
        let rounds = rounds
            .ok_or_else(|| Error::InvalidModel("input 0 must be a sequence, as long as any other".into()))?;
        let mut sequences = vec![Vec::new(); self.program.blocks[body].outputs.len()];
        for round in 0..rounds {
            let elements = operands.iter().map(|item| match item {
                Some(Item::Sequence(tensors)) => as_data(Some(Item::Tensor(tensors[round].clone()))),
                other => other.clone(),
            });
            let results = self.round(body, frame, elements)?;
            for (n, tensors) in sequences.iter_mut().enumerate() {
                tensors.push(held(&results, n)?.clone());
            }
        }
        Ok(sequences.into_iter().map(|tensors| Some(Item::Sequence(tensors.into()))).collect())
    }

    fn rounds(&self, wanted: usize) -> usize {
        if self.mode == Mode::Trial { wanted.min(MOST_TRIAL_ROUNDS) } else { wanted }
    }

    fn round(
        &mut self,
        body: BlockId,
        frame: &Frame,
        inputs: impl Iterator<Item = Option<Item>>,
    ) -> Result<Items> {
        if is_interrupted() {
            return Err(Error::Interrupted);
        }
        self.loops += 1;
        let results = self.block(body, frame, inputs.collect());
        self.loops -= 1;
        results
    }

    fn split(&self, axis: i64, keeps_axis: bool, operands: &Items) -> Result<Items> {
        let whole = tensor(operands, 0)?;
        let axis = resolve(axis, whole.shape().len())?;
        let extent = whole.shape()[axis] as i64;
        let (lengths, keeps_axis) = match tensor(operands, 1) {
            Ok(listed) if !listed.shape().is_empty() => {
                (listed.on_host()?.scalars().map(|length| length.to_i64()).collect(), true)
            }
            _ => match optional_number(operands, 1)?.unwrap_or(1) {
                each @ ..=0 => return Err(Error::InvalidModel(format!("pieces cannot have length {each}"))),
                each => {
                    let starts = (0..extent).step_by(each as usize);
                    (Vec::from_iter(starts.map(|start| each.min(extent - start))), keeps_axis || each != 1)
                }
            },
        };
        let pieces = split(self.session, whole, axis, &lengths, keeps_axis)?.into_iter();
        let pieces = pieces.map(|tensor| Rc::new(Held { tensor, known: None, is_fresh: true }));
        Ok(vec![Some(Item::Sequence(Rc::new(pieces.collect())))])
    }

    fn on_sequence(&self, action: &Action, mut operands: Items) -> Result<Item> {
        let Some(Item::Sequence(mut tensors)) = operands.first_mut().and_then(Option::take) else {
            return Err(Error::InvalidModel("input 0 must be a sequence".into()));
        };
        // The position that an operand names, or else the last. `spare` places after the end are valid too.
        let length = tensors.len() as i64;
        let position = |operand: usize, spare: i64| {
            let index = optional_number(&operands, operand)?.unwrap_or(length + spare - 1);
            if !(-length..length + spare).contains(&index) {
                return Err(Error::from_ir(einfuse_ir::Error::IndexOutOfRange { index, extent: length }));
            }
            Ok(if index < 0 { index + length } else { index } as usize)
        };
        match *action {
            Action::SequenceAt => return Ok(Item::Tensor(tensors[position(1, 0)?].clone())),
            Action::SequenceInsert => {
                Rc::make_mut(&mut tensors).insert(position(2, 1)?, held(&operands, 1)?.clone())
            }
            Action::SequenceErase => drop(Rc::make_mut(&mut tensors).remove(position(1, 0)?)),
            Action::ConcatFromSequence { axis, is_new_axis } => {
                let pieces: Vec<&Tensor> = tensors.iter().map(|held| &held.tensor).collect();
                return concat(self.session, &pieces, axis, is_new_axis).map(Item::new);
            }
            _ => return Ok(Item::new(Tensor::scalar(length))),
        }
        Ok(Item::Sequence(tensors))
    }
}

fn held(items: &Items, position: usize) -> Result<&Rc<Held>> {
    match items.get(position) {
        Some(Some(Item::Tensor(held))) => Ok(held),
        _ => Err(Error::InvalidModel("a tensor is needed, but none is given".into())),
    }
}

fn tensor(items: &Items, position: usize) -> Result<&Tensor> {
    Ok(&held(items, position)?.tensor)
}

/// Reads a count, a position or a condition, which on a GPU waits for it.
fn number(items: &Items, position: usize) -> Result<i64> {
    match tensor(items, position)? {
        single if single.len() == 1 && !single.dtype().is_float() => Ok(single.on_host()?.get(0).to_i64()),
        other => {
            Err(Error::InvalidModel(format!("one integer or boolean is needed, but {other:?} is given")))
        }
    }
}

fn optional_number(items: &Items, position: usize) -> Result<Option<i64>> {
    items.get(position).and_then(Option::as_ref).map(|_| number(items, position)).transpose()
}

fn constant(tensor: Tensor) -> Result<Item> {
    let elements = Elements::Constant(tensor.on_host()?.into_owned());
    let known = SymbolicTensor { dtype: tensor.dtype(), shape: fixed_shape(&tensor), elements };
    Ok(Item::Tensor(Rc::new(Held { tensor, known: Some(known.into()), is_fresh: false })))
}

/// A carried value changes from round to round, so no plan is to be made for the one that it has now.
fn as_data(item: Option<Item>) -> Option<Item> {
    let Some(Item::Tensor(held)) = &item else { return item };
    let Some(known) = held.known.as_ref().filter(|known| !matches!(known.elements, Elements::Data)) else {
        return item;
    };
    let known = Arc::new(SymbolicTensor { elements: Elements::Data, ..SymbolicTensor::clone(known) });
    Some(Item::Tensor(Rc::new(Held { tensor: held.tensor.clone(), known: Some(known), is_fresh: false })))
}

/// With no rounds, the type and shape are those that the body declares, with 0 for a length that it leaves open.
fn finished(stack: Stack, axis: i64, declared: &Declaration) -> Result<Option<Item>> {
    if let Some(tensor) = stack.finish()? {
        return Ok(Some(Item::new(tensor)));
    }
    let Declaration { name, dtype, shape } = declared;
    let untyped =
        || Error::InvalidModel(format!("it has no rounds, and its body declares no type for `{name}`"));
    let lengths =
        shape.iter().flatten().map(|length| if let Length::Fixed(n) = length { *n as usize } else { 0 });
    let shape: Vec<usize> = lengths.collect();
    let shape = with_axis(&shape, resolve(axis, shape.len() + 1).unwrap_or(0), 0);
    Ok(Some(Item::new(Tensor::zeros(dtype.ok_or_else(untyped)?, shape)?)))
}
