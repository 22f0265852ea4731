//! State: the tensors that each run hands to the next, kept on the device.

mod pairs;
mod run;
mod slot;

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::pairs::Pair;
use self::run::Checkpoint;
use self::slot::{Change, Slot};
use super::backend::{Engine, Residence};
use super::buffer::Buffer;
use super::{RunRecord, Session};
use crate::feed::sorted;
use crate::{Error, Model, Result, Tensor, Tensors, lock};

/// The tensors that each run of a session hands to the next, such as a language model's keys and values. They stay
/// on the device. One that the model appends to has room to spare, so a run writes only what is new.
///
/// A run that fails leaves the state as it was.
///
/// ```
/// use einfuse::{DType, Graph, Session, Tensor, Tensors};
///
/// let graph = Graph::new();
/// let (past, new) = (graph.input("past", DType::F32, ["old"]), graph.input("x", DType::F32, ["new"]));
/// let present = graph.concat(&[&past, &new], 0);
/// graph.output("present", &present);
/// graph.output("total", &present.sum(0));
///
/// let session = Session::new(&graph.build()?)?;
/// let mut state = session.state([("past", "present")], &Tensors::new())?;
/// for total in [2.0, 4.0, 6.0] {
///     let outputs = session.run_with_state([("x", Tensor::new([2], vec![1.0_f32; 2])?)], &mut state)?;
///     assert_eq!(*outputs["total"].values::<f32>()?, [total]);
/// }
/// state.truncate(5)?;
/// assert_eq!(state.read()?["past"].shape(), [5]);
/// # Ok::<(), einfuse::Error>(())
/// ```
pub struct State(Mutex<Carried>);

struct Carried {
    engine: Arc<Engine>,
    /// The session's model, with the pairs in place.
    model: Model,
    pairs: Vec<Pair>,
    /// One for each pair.
    slots: Vec<Slot>,
    /// The runs that may yet have to be undone, oldest first.
    unsettled: VecDeque<Checkpoint>,
    zeros: Option<Buffer>,
}

impl Session {
    /// A state that carries outputs to inputs. Each pair names an input and then its output, and a `*` stands for the
    /// same text in both: `("past_key_values.*", "present.*")`.
    ///
    /// `initial` has first values for any of those inputs, which are copied. The rest start as zeros, with the lengths
    /// that the first run's other inputs give their dimensions, or else 0. So a cache starts empty.
    pub fn state(
        &self,
        pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
        initial: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    ) -> Result<State> {
        let (model, engine) = (&self.model, &self.engine);
        if !model.gradients().is_empty() {
            return Err(Error::InvalidOption("a model with gradients cannot have a state".into()));
        }
        let patterns: Vec<(String, String)> = pairs.into_iter().map(|(x, y)| (x.into(), y.into())).collect();
        let pairs = pairs::find(model, &patterns)?;
        let (mut initial, further) = sorted(model, initial)?;
        let firsts: Vec<_> = pairs.iter().map(|pair| initial[pair.input].take()).collect();
        let stray = initial.iter().position(Option::is_some).map(|input| model.inputs()[input].name.as_str());
        if let Some(name) = stray.or(further.iter().next().map(|(name, _)| name)) {
            return Err(Error::InvalidOption(format!(
                "`{name}` has an initial value, but the state does not carry it"
            )));
        }
        let given = pairs.iter().zip(&firsts).filter_map(|(pair, x)| Some((pair.input, x.as_ref()?.shape())));
        model.unless_hints(run::sizes_so_far(self, &given.collect::<Vec<_>>()))?;

        let slots = pairs.iter().zip(firsts).map(|(pair, first)| {
            let Some(first) = first else {
                return Slot::unset(engine, model.inputs()[pair.input].dtype, vec![0]);
            };
            // The caller's memory may be borrowed, and so change.
            let change = pair.own_axis.map_or(Change::Replaced, Change::Appended);
            Ok(Slot::holding(Slot::holding(self.upload(&first)?, change).to_tensor(engine)?, change))
        });
        let slots = slots.collect::<Result<_>>()?;
        let names =
            |pair: &Pair| (model.inputs()[pair.input].name.clone(), model.outputs()[pair.output].clone());
        let model = model.with_in_place(&pairs.iter().map(names).collect::<Vec<_>>(), true);
        Ok(State::new(engine, model, pairs, slots))
    }

    /// As [`run`](Self::run), but the state supplies the inputs that it carries, and takes their outputs.
    pub fn run_with_state(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
        state: &mut State,
    ) -> Result<Tensors> {
        Ok(state.run(self, inputs, Residence::Host)?.0)
    }

    /// As [`enqueue`](Self::enqueue), with a state. If the run turns out to have failed, the state goes back to where it
    /// was before that run, also undoing any that were queued behind it.
    pub fn enqueue_with_state(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
        state: &mut State,
    ) -> Result<Tensors> {
        Ok(state.run(self, inputs, Residence::Queued)?.0)
    }
}

impl State {
    fn new(engine: &Arc<Engine>, model: Model, pairs: Vec<Pair>, slots: Vec<Slot>) -> Self {
        let (engine, unsettled) = (engine.clone(), VecDeque::new());
        Self(Mutex::new(Carried { engine, model, pairs, slots, unsettled, zeros: None }))
    }

    /// How long its tensors are on the axis that they grow along: for a cache, its tokens. It is 0 if none grows.
    /// It counts the runs that are queued, and does not wait for them.
    pub fn length(&self) -> Result<usize> {
        let mut carried = lock(&self.0);
        carried.settle(false)?;
        // A sliding window is made anew by each run, but it has a length too.
        let replaced =
            carried.pairs.iter().zip(&carried.slots).filter(|(_, slot)| slot.change == Change::Replaced);
        let replaced = replaced.filter_map(|(pair, slot)| Some(slot.shape[pair.own_axis?]));
        Ok(carried.lengths().chain(replaced).next().unwrap_or(0))
    }

    /// A copy of each tensor in host memory, under its input's name. One that has no value yet is left out.
    pub fn read(&self) -> Result<Tensors> {
        let carried = self.settled()?;
        let set = carried.named().filter(|(_, slot)| slot.change != Change::Unset);
        set.map(|(name, slot)| Ok((name, slot.to_tensor(&carried.engine)?.to_host()?))).collect()
    }

    /// A state that goes its own way from here, as for another continuation of one prompt.
    pub fn try_clone(&self) -> Result<Self> {
        let Carried { engine, model, pairs, slots, .. } = &*self.settled()?;
        let slots = slots.iter().map(|slot| slot.try_clone(engine)).collect::<Result<_>>()?;
        Ok(Self::new(engine, model.clone(), pairs.clone(), slots))
    }

    /// Forgets all but the first `length` entries of the tensors that grow, as after a draft is rejected. It is an
    /// error if the model replaces some other tensor, whose earlier value is gone.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        let carried = &mut *self.settled()?;
        let held = carried.lengths().next().unwrap_or(0);
        let obstacle = if let Some((name, _)) =
            carried.named().find(|(_, slot)| slot.change == Change::Replaced)
        {
            format!("the model does not just append to `{name}`; copy the state at the point to go back to")
        } else if carried.lengths().any(|other| other != held) {
            "its tensors differ in length".into()
        } else if length > held {
            format!("its length is {held}")
        } else {
            for slot in &mut carried.slots {
                if let Change::Appended(axis) = slot.change {
                    slot.cut(&carried.engine, axis, length, &mut carried.zeros)?;
                }
            }
            return Ok(());
        };
        Err(Error::InvalidOption(format!("the state cannot be cut back to {length}: {obstacle}")))
    }

    /// Makes entry `n` of the batch what entry `entries[n]` was, as a beam search does. Entries may be repeated or left
    /// out, so the batch may change in size.
    ///
    /// A tensor's batch is the open axis that it has in common with another input, or else its first.
    pub fn reorder(&mut self, entries: &[usize]) -> Result<()> {
        let Carried { engine, pairs, slots, .. } = &mut *self.settled()?;
        let set = pairs
            .iter()
            .zip(slots)
            .filter(|(_, slot)| slot.change != Change::Unset && !slot.shape.is_empty());
        let mut batched: Vec<(Option<usize>, &mut Slot)> =
            set.map(|(pair, slot)| (pair.batch_axis, slot)).collect();
        // Where the model names a batch, a tensor without one is common to all the entries.
        if batched.iter().any(|(axis, _)| axis.is_some()) {
            batched.retain(|(axis, _)| axis.is_some());
        }
        let batch = batched.iter().map(|(axis, slot)| slot.shape[axis.unwrap_or(0)]).min();
        if let Some((entry, batch)) = entries.iter().max().zip(batch).filter(|(entry, batch)| *entry >= batch)
        {
            return Err(Error::IndexOutOfRange(format!(
                "the state has no entry {entry} in its batch of {batch}"
            )));
        }
        // All are made before any is adopted, so that running out of memory changes nothing.
        let gathered =
            batched.iter_mut().map(|(axis, slot)| slot.gathered(engine, axis.unwrap_or(0), entries));
        let gathered: Vec<Slot> = gathered.collect::<Result<_>>()?;
        batched.into_iter().zip(gathered).for_each(|((_, slot), new)| slot.adopt(new));
        Ok(())
    }

    pub(super) fn run(
        &mut self,
        session: &Session,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
        residence: Residence,
    ) -> Result<(Tensors, RunRecord)> {
        let carried = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !Arc::ptr_eq(&carried.engine, &session.engine) {
            return Err(Error::InvalidOption("the state is from another session".into()));
        }
        let (own, further) = sorted(&session.model, inputs)?;
        carried.settle(false)?;
        // An error may be that of a run which was queued earlier, and either is the one to report.
        session
            .counted(carried.advance(session, own, further, residence))
            .inspect_err(|_| _ = carried.settle(true))
    }

    /// Waits for its queued runs.
    fn settled(&self) -> Result<MutexGuard<'_, Carried>> {
        let mut carried = lock(&self.0);
        carried.settle(true).map(|()| carried)
    }
}

impl Carried {
    fn named(&self) -> impl Iterator<Item = (&str, &Slot)> {
        self.pairs.iter().map(|pair| self.model.inputs()[pair.input].name.as_str()).zip(&self.slots)
    }

    fn lengths(&self) -> impl Iterator<Item = usize> {
        let length = |slot: &Slot| {
            if let Change::Appended(axis) = slot.change { Some(slot.shape[axis]) } else { None }
        };
        self.slots.iter().filter_map(length)
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(lock(&self.0).named().map(|(name, slot)| (name, &slot.shape))).finish()
    }
}
