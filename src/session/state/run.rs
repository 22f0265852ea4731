//! Runs a model on its state, and undoes the runs that fail.

use std::fmt::Debug;
use std::sync::Arc;

use einfuse_plan::{Plan, Port, Sizes};
use einfuse_runtime::{Input, Output, Receipt};

use super::Carried;
use super::slot::{Change, Slot, Snapshot};
use crate::feed::{Given, missing, shape_at};
use crate::model::Passes;
use crate::plan::capacity;
use crate::session::backend::{Destination, Residence, with_inputs};
use crate::session::program::Mode;
use crate::session::{Loaded, RunRecord, Session};
use crate::{DType, Error, Result, Tensor, Tensors, interruptible, shapes};

/// A buffer's least capacity, so that a short cache does not grow every few tokens.
const LEAST_CAPACITY: usize = 64;

/// What it takes to undo a run.
pub struct Checkpoint {
    outcome: Outcome,
    /// By slot.
    before: Vec<Snapshot>,
    /// If the plan overwrites a part of the state: what its journal saved.
    saved: Option<(Arc<Loaded>, Sizes, Vec<Tensor>)>,
}

enum Outcome {
    Failed,
    Succeeded,
    Queued(Box<dyn Receipt>),
}

impl Carried {
    /// Does a run, and leaves a checkpoint if it may have changed anything. `own` has the caller's inputs by position.
    pub(super) fn advance(
        &mut self,
        session: &Session,
        mut own: Vec<Option<Tensor>>,
        further: Tensors,
        residence: Residence,
    ) -> Result<(Tensors, RunRecord)> {
        self.check_given(&own)?;
        let Some((loaded, mut sizes)) = self.plan(session, &own)? else {
            return self.advance_program(session, own, further, residence);
        };
        let plan = &*loaded.forward.plan;
        self.make_room(plan, &mut sizes)?;
        self.pairs.iter().zip(&self.slots).for_each(|(pair, slot)| own[pair.input] = slot.tensor().cloned());
        let given = Given { own: own.into_iter().flatten().collect(), further };
        let inputs = given.complete(plan, &sizes, |name| session.supply(&loaded.compiled, name))?;

        let engine = self.engine.clone();
        let (mut outputs, outcome) = with_inputs(&inputs, engine.device(), |inputs| {
            let saved =
                self.save(&loaded, &sizes, inputs)?.map(|saved| (loaded.clone(), sizes.clone(), saved));
            let before = self.slots.iter().map(Slot::snapshot).collect();
            self.unsettled.push_back(Checkpoint { outcome: Outcome::Failed, before, saved });
            // A run that fails may have appended too, so the lengths change first.
            let mut destinations: Vec<_> = plan.outputs.iter().map(|_| Destination::New(residence)).collect();
            for (pair, slot) in self.pairs.iter().zip(&mut self.slots) {
                note_in_place(slot, &loaded, &plan.outputs[pair.output], &sizes);
                destinations[pair.output] =
                    slot.as_output().map_or(Destination::New(Residence::Device), Destination::Given);
            }
            let executable = &loaded.forward.executable;
            let (receipt, outputs) =
                loaded.forward.with_outputs(&sizes, destinations, |outputs| match residence {
                    Residence::Queued => executable.start_with_receipt(&sizes, inputs, outputs),
                    _ => executable.run(&sizes, inputs, outputs).map(|()| None),
                })?;
            Ok((outputs, receipt.map_or(Outcome::Succeeded, Outcome::Queued)))
        })?;

        for (pair, slot) in self.pairs.iter().zip(&mut self.slots) {
            if let Some(new) = outputs[pair.output].take() {
                *slot = Slot::holding(new, Change::Replaced);
            }
        }
        self.unsettled.back_mut().expect("the run left a checkpoint").outcome = outcome;
        let named =
            self.model.outputs().iter().zip(outputs).filter_map(|(name, tensor)| Some((name, tensor?)));
        let named = named.collect();
        self.forget_succeeded();
        Ok((named, RunRecord::of_plan(loaded, sizes)))
    }

    /// A program writes nothing in place. It is waited for, so its run need never be undone.
    fn advance_program(
        &mut self,
        session: &Session,
        mut own: Vec<Option<Tensor>>,
        further: Tensors,
        residence: Residence,
    ) -> Result<(Tensors, RunRecord)> {
        self.settle(true)?;
        for (pair, slot) in self.pairs.iter().zip(&mut self.slots) {
            slot.arrange(&self.engine, None)?;
            own[pair.input] = slot.tensor().cloned();
        }
        let given = Given { own: own.into_iter().flatten().collect(), further };
        let (mut outputs, trace) = session.run_program(given, Mode::Run, Residence::Device)?;
        let carried = self.pairs.iter().map(|pair| {
            let name = &self.model.outputs()[pair.output];
            let tensor = outputs.remove(name).expect("each output is carried once");
            check_carried(&self.model.inputs()[pair.input], name, tensor.dtype(), tensor.shape())?;
            Ok(Slot::holding(session.upload(&tensor)?, Change::Replaced))
        });
        let slots = carried.collect::<Result<_>>()?;
        let delivered = |x: Tensor| if residence == Residence::Host { x.to_host() } else { Ok(x) };
        let outputs =
            outputs.into_iter().map(|(name, x)| Ok((name, delivered(x)?))).collect::<Result<_>>()?;
        self.slots = slots;
        Ok((outputs, RunRecord::of_program(trace)))
    }

    /// Learns how its runs have ended, with or without waiting for them, and goes back to before the first that failed.
    pub(super) fn settle(&mut self, waits: bool) -> Result<()> {
        while let Some(Checkpoint { outcome, .. }) = self.unsettled.front() {
            match outcome {
                Outcome::Succeeded => {}
                Outcome::Failed => return self.roll_back(),
                Outcome::Queued(receipt) => match receipt.has_failed(waits)? {
                    None => break,
                    Some(false) => {}
                    Some(true) => {
                        // The caller learns of the failure now, unless a read or a wait has reported it.
                        let error = self.engine.backend.memory().map_or(Ok(()), |memory| memory.wait());
                        return self.roll_back().and(error.map_err(Error::from));
                    }
                },
            }
            self.unsettled.pop_front();
        }
        Ok(())
    }

    /// Lets the tensors that runs have replaced go back to their pool.
    fn forget_succeeded(&mut self) {
        while self.unsettled.pop_front_if(|run| matches!(run.outcome, Outcome::Succeeded)).is_some() {}
    }

    fn check_given(&self, own: &[Option<Tensor>]) -> Result<()> {
        let mut carried = self.pairs.iter().map(|pair| pair.input).peekable();
        for (position, tensor) in own.iter().enumerate() {
            match (carried.next_if_eq(&position), tensor) {
                (None, None) => return Err(missing(&self.model, position)),
                (Some(_), Some(_)) => {
                    let name = &self.model.inputs()[position].name;
                    return Err(Error::InvalidTensor(format!(
                        "input `{name}` is given, but the state carries it"
                    )));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The plan for the given inputs and the state as it is, unless the model runs as a program. A slot that is unset first gets its zeros.
    fn plan(&mut self, session: &Session, own: &[Option<Tensor>]) -> Result<Option<(Arc<Loaded>, Sizes)>> {
        let given = || own.iter().enumerate().filter_map(|(position, x)| Some((position, x.as_ref()?)));
        let given_shapes: Vec<_> = given().map(|(position, x)| (position, x.shape())).collect();
        let is_unset = |slot: &Slot| slot.change == Change::Unset;
        if self.slots.iter().any(is_unset) {
            let set = self.pairs.iter().zip(&self.slots).filter(|(_, slot)| !is_unset(slot));
            let known: Vec<_> = given_shapes
                .iter()
                .copied()
                .chain(set.map(|(pair, slot)| (pair.input, &slot.shape[..])))
                .collect();
            let sizes = sizes_so_far(session, &known)?;
            for (pair, slot) in self.pairs.iter().zip(&mut self.slots).filter(|(_, slot)| is_unset(slot)) {
                let shape = shape_at(&self.model.signature().inputs[pair.input].shape, &sizes);
                *slot = Slot::unset(&self.engine, slot.dtype, shape)?;
            }
        }
        let carried = || self.pairs.iter().map(|pair| pair.input).zip(&self.slots);
        let shapes: Vec<_> = given_shapes
            .iter()
            .copied()
            .chain(carried().map(|(input, slot)| (input, &slot.shape[..])))
            .collect();
        let bound = shapes::bind(self.model.signature(), &session.options.dims, &shapes);
        let Some(mut sizes) = self.model.unless_hints(bound)? else { return Ok(None) };
        let values: Vec<_> =
            given().chain(carried().filter_map(|(input, slot)| Some((input, slot.tensor()?)))).collect();
        let loaded = session.loaded(&self.model, &mut sizes, &values, Passes::Together);
        match (loaded, self.named().find(|(_, slot)| is_unset(slot))) {
            (Err(Error::InvalidModel(message)), Some((name, Slot { shape, .. }))) => {
                Err(Error::InvalidModel(format!(
                    "{message}; `{name}` has no initial value, so the state took it to be zeros of shape {shape:?}"
                )))
            }
            (loaded, _) => Ok(loaded?.map(|loaded| (loaded, sizes))),
        }
    }

    /// Chooses the capacities, and lays each tensor out as the plan wants it. What the state holds does not change.
    fn make_room(&mut self, plan: &Plan, sizes: &mut Sizes) -> Result<()> {
        for (pair, slot) in self.pairs.iter().zip(&self.slots) {
            let (input, port) = (&self.model.inputs()[pair.input], &plan.outputs[pair.output]);
            check_carried(
                input,
                &self.model.outputs()[pair.output],
                plan.buffers[port.buffer].dtype,
                &port.shape,
            )?;
            if let Some((name, axis, filled)) = capacity(port) {
                let (room, needed) = (slot.as_array().shape[axis], filled.eval(sizes) as usize);
                let room = if room >= needed { room } else { needed.next_power_of_two().max(LEAST_CAPACITY) };
                sizes.set(name, sizes.get(name).unwrap_or(0).max(room as i64));
            }
        }
        self.pairs.iter().zip(&mut self.slots).try_for_each(|(pair, slot)| {
            let port = &plan.outputs[pair.output];
            slot.arrange(
                &self.engine,
                port.in_place.as_ref().map(|_| shape_at(&port.shape, sizes)).as_deref(),
            )
        })
    }

    /// Copies what the plan is about to overwrite, if it overwrites anything.
    fn save(&self, loaded: &Loaded, sizes: &Sizes, inputs: &[Input]) -> Result<Option<Vec<Tensor>>> {
        let Some(journal) = &loaded.journal else { return Ok(None) };
        let mut inputs = inputs.to_vec();
        for (pair, slot) in self.pairs.iter().zip(&self.slots).filter(|(_, slot)| slot.tensor().is_none()) {
            inputs.insert(pair.input, slot.as_array().memory);
        }
        let destinations = journal.save.plan.outputs.iter().map(|_| Destination::New(Residence::Device));
        let save = |outputs: &mut [Output]| journal.save.executable.start(sizes, &inputs, outputs);
        Ok(Some(
            journal.save.with_outputs(sizes, destinations.collect(), save)?.1.into_iter().flatten().collect(),
        ))
    }

    /// Undoes all the runs that are unsettled, the latest first.
    fn roll_back(&mut self) -> Result<()> {
        while let Some(Checkpoint { before, saved, .. }) = self.unsettled.pop_back() {
            if let Some((loaded, sizes, saved)) = saved {
                interruptible(|| false, || self.restore(&loaded, &sizes, &saved))?;
            }
            for (slot, snapshot) in self.slots.iter_mut().zip(before) {
                slot.revert(&self.engine, snapshot, &mut self.zeros)?;
            }
        }
        Ok(())
    }

    fn restore(&mut self, loaded: &Loaded, sizes: &Sizes, saved: &[Tensor]) -> Result<()> {
        let Some(journal) = &loaded.journal else { return Ok(()) };
        let (mut ports, mut destinations) = (journal.restore.plan.outputs.iter().peekable(), Vec::new());
        for (pair, slot) in self.pairs.iter().zip(&mut self.slots) {
            if let Some(port) =
                ports.next_if(|port| port.name == self.model.signature().inputs[pair.input].name)
            {
                slot.arrange(&self.engine, Some(&shape_at(&port.shape, sizes)))?;
                destinations.extend(slot.as_output().map(Destination::Given));
            }
        }
        let restore = |saved: &[Input]| {
            journal.restore.with_outputs(sizes, destinations, |outputs| {
                journal.restore.executable.run(sizes, saved, outputs)
            })
        };
        match with_inputs(saved, self.engine.device(), restore) {
            // A GPU skips a position that is out of range, here as in the run that failed.
            Ok(_) | Err(Error::IndexOutOfRange(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

fn check_carried(input: &crate::Input, output: &str, dtype: DType, shape: &[impl Debug]) -> Result<()> {
    if (dtype, shape.len()) == (input.dtype, input.shape.len()) {
        return Ok(());
    }
    Err(Error::InvalidOption(format!(
        "output `{output}` is {dtype}{shape:?}, so it cannot be carried to input `{}`, which is {}{:?}",
        input.name, input.dtype, input.shape
    )))
}

/// Gives a slot the shape that a run leaves it with, if the run writes it in place.
fn note_in_place(slot: &mut Slot, loaded: &Loaded, port: &Port, sizes: &Sizes) {
    let Some(in_place) = &port.in_place else { return };
    let mut overwritten = loaded.journal.iter().flat_map(|journal| &journal.restore.plan.outputs);
    let is_overwritten = overwritten.any(|table| table.name == in_place.input);
    (slot.shape, slot.change) = (shape_at(&port.shape, sizes), Change::Kept);
    if let Some((axis, filled)) = &in_place.filled {
        (slot.shape[*axis], slot.change) = (filled.eval(sizes) as usize, Change::Appended(*axis));
    }
    if is_overwritten {
        slot.change = Change::Replaced;
    }
}

/// The sizes that the shapes of some of the inputs decide, with 0 for the rest.
pub fn sizes_so_far(session: &Session, known: &[(usize, &[usize])]) -> Result<Sizes> {
    let bind = |zeros: &[_]| {
        shapes::bind(session.model.signature(), session.options.dims.iter().chain(zeros), known)
    };
    match bind(&[]) {
        Err(Error::UnboundDimensions { names }) => {
            bind(&names.into_iter().map(|name| (name, 0)).collect::<Vec<_>>())
        }
        result => result,
    }
}
