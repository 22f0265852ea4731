//! Runs a model whose lengths or control flow depend on data, as a program of plans.
//!
//! A stage is planned when a run first reaches it, so it is made for the sizes that really come. Tensors stay on the
//! device from one stage to the next, and the host waits only for a length, a condition or a check of indices.

mod instructions;
mod signature;
mod stack;
mod stage;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use einfuse_onnx::program::{BlockId, Elements, Position, Program, Stop, SymbolicTensor};
use einfuse_plan::{Dim, Sizes, Symbol};
use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use self::stage::LoadedStage;
pub(super) use self::stage::Stages;
use super::backend::Residence;
use super::{Session, foreign};
use crate::feed::Given;
use crate::model::LONGEST_FIXED_INPUT;
use crate::plan::{Outline, Part};
use crate::{
    CompileOptions, DType, Device, Error, Model, Plan, Port, Profile, Result, SEED_INPUT, SessionOptions,
    Shapes, Tensor, Tensors, random, shapes,
};

/// On inputs that are made up, a loop might never end.
const MOST_TRIAL_ROUNDS: usize = 1 << 10;

/// How the stages are run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Run,
    /// On inputs that are made up, only to find the stages.
    Trial,
    Profile,
    Reference,
}

/// What a name stands for during a run.
#[derive(Clone)]
enum Item {
    Tensor(Rc<Held>),
    Sequence(Rc<Vec<Rc<Held>>>),
}

struct Held {
    tensor: Tensor,
    /// What its maker knew of it. That only guides how a later stage is planned, and may be stale.
    known: Option<Arc<SymbolicTensor>>,
    /// False if its memory may also be an input's, a weight's or another tensor's.
    is_fresh: bool,
}

/// The names that a block still needs.
type Frame = FxHashMap<Symbol, Item>;

/// What one run did.
pub(super) struct Trace {
    /// By serial number, in the order that they were first reached.
    visits: IndexMap<usize, Visit>,
    outline: Outline,
}

struct Visit {
    stage: Arc<LoadedStage>,
    /// Those of its first run.
    sizes: Sizes,
    runs: usize,
    /// Over all its runs, if they were profiled.
    profile: Option<Profile>,
}

struct Interpreter<'a> {
    session: &'a Session,
    program: &'a Program,
    mode: Mode,
    /// Each run of a stage has a seed of its own, so that rounds and stages draw different numbers.
    seeds: fastrand::Rng,
    visits: IndexMap<usize, Visit>,
    /// How many loops it is within.
    loops: usize,
}

impl Interpreter<'_> {
    /// An output that is an empty optional value is `None`.
    fn block(&mut self, id: BlockId, outer: &Frame, inputs: Vec<Option<Item>>) -> Result<Vec<Option<Item>>> {
        let block = &self.program.blocks[id];
        let captures = block.captures.iter().map(|(own, name)| (own, outer.get(name).cloned()));
        let given = captures.chain(block.inputs.iter().zip(inputs));
        let mut frame: Frame = given.filter_map(|(&name, item)| Some((name, item?))).collect();
        let mut at = Position { block: id, node: 0, is_counted: false };
        loop {
            let (end, stop) = self.stage(at, &mut frame)?;
            at = Position { block: id, node: end, is_counted: stop == Stop::Count };
            match stop {
                Stop::End => return Ok(block.outputs.iter().map(|name| frame.get(name).cloned()).collect()),
                Stop::Instruction => {
                    self.instruction(block, end, &mut frame)?;
                    at.node += 1;
                }
                Stop::Value | Stop::Count => {}
            }
        }
    }

    /// The model's outputs, each with memory of its own.
    fn main(&mut self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (session, signature) = (self.session, self.session.model.signature());
        let inputs = inputs.into_iter().zip(&signature.inputs).map(|(tensor, declared)| {
            // Short ones stay where they are, since the host may have to read them.
            let is_moved = tensor.len() > LONGEST_FIXED_INPUT && self.mode != Mode::Profile;
            let tensor = if is_moved { session.upload(&tensor)? } else { tensor };
            let known = SymbolicTensor {
                dtype: declared.dtype,
                shape: declared.shape.clone(),
                elements: Elements::Data,
            };
            Ok(Some(Item::Tensor(Rc::new(Held { tensor, known: Some(known.into()), is_fresh: false }))))
        });
        let inputs = inputs.collect::<Result<_>>()?;
        let outputs = self.block(self.program.main(), &Frame::default(), inputs)?;
        let outputs = outputs.into_iter().zip(&signature.outputs).map(|(item, name)| match item {
            Some(Item::Tensor(held)) if held.is_fresh && Rc::strong_count(&held) == 1 => {
                Ok(held.tensor.clone())
            }
            Some(Item::Tensor(held)) => foreign::copy(session, &held.tensor),
            _ => Err(Error::Unsupported(format!("output `{name}` is not a tensor, which is not supported"))),
        });
        outputs.collect()
    }
}

impl Item {
    fn new(tensor: Tensor) -> Self {
        Self::Tensor(Rc::new(Held { tensor, known: None, is_fresh: true }))
    }
}

impl Session {
    /// Leaves the outputs on the device, unless they are wanted on the host.
    pub(super) fn run_program(
        &self,
        given: Given,
        mode: Mode,
        residence: Residence,
    ) -> Result<(Tensors, Trace)> {
        let (signature, dims) = (self.model.signature(), &self.options.dims);
        let shapes = given.shapes();
        let conflict = shapes::bind(signature, dims, &shapes).err();
        if conflict.is_some() {
            shapes::check_axes(signature, dims, &shapes)?;
        }
        let seed = match given.further.get(SEED_INPUT) {
            Some(seed) => checked_seed(seed)?,
            None if mode == Mode::Run => self.next_seed(),
            None => 0,
        };
        let inputs = self.model.inputs().iter().zip(&given.own).map(|(input, x)| Port::of(&input.name, x));
        let mut inputs: Vec<Port> = inputs.collect();

        let program = self.model.program()?;
        let seeds = fastrand::Rng::with_seed(seed);
        let mut interpreter =
            Interpreter { session: self, program, mode, seeds, visits: IndexMap::new(), loops: 0 };
        self.engine.expect_stages();
        let outputs = interpreter.main(given.own);
        if outputs.is_ok() && residence != Residence::Queued {
            self.wait()?;
        }
        let outputs = outputs.map_err(|error| match (error, conflict) {
            // Inputs that differ on a named dimension are the likeliest cause.
            (Error::InvalidModel(_), Some(conflict)) => conflict,
            (error, _) => error,
        })?;
        let outputs = self.model.outputs().iter().zip(outputs).map(|(name, tensor)| {
            Ok((name, if residence == Residence::Host { tensor.to_host()? } else { self.upload(&tensor)? }))
        });
        let (outputs, visits): (Tensors, _) = (outputs.collect::<Result<_>>()?, interpreter.visits);

        if visits.values().any(|visit| visit.stage.is_random()) {
            inputs.push(Port::of(SEED_INPUT, &Tensor::scalar(seed)));
        }
        let outline =
            Outline { inputs, outputs: outputs.iter().map(|(name, x)| Port::of(name, x)).collect() };
        Ok((outputs, Trace { visits, outline }))
    }

    /// Runs the program on the example inputs, and on made-up ones for the rest, to find its stages.
    pub(super) fn trace(&self, shapes: &Shapes) -> Result<Trace> {
        let (mut inputs, missing) = shapes.examples(&self.model, &self.options.dims)?;
        inputs.extend(random::plain_inputs(&missing, 0)?);
        if inputs.get(SEED_INPUT).is_none() {
            inputs.insert(SEED_INPUT, Tensor::scalar(0_u64));
        }
        let mode = if missing.is_empty() { Mode::Run } else { Mode::Trial };
        match self.run_program(Given::new(&self.model, &inputs)?, mode, Residence::Device) {
            Err(
                Error::InvalidModel(cause) | Error::IndexOutOfRange(cause) | Error::DivisionByZero(cause),
            ) if mode == Mode::Trial => Err(Error::InvalidModel(format!(
                "{cause}; the model's plans depend on data and it was tried on made-up inputs, so give it real ones"
            ))),
            result => Ok(result?.1),
        }
    }

    fn on_the_cpu(model: &Model) -> Result<Self> {
        Self::with_options(model, &SessionOptions::new().device(Device::Cpu))
    }

    /// The stages that a run on the CPU reaches, compiled for any target.
    pub(crate) fn compile_program(model: &Model, shapes: &Shapes, options: &CompileOptions) -> Result<Plan> {
        Self::on_the_cpu(model)?.trace(shapes)?.plan_with(|visit| {
            let compiled = visit.stage.compile_again(options)?;
            let sizes = compiled.inner.sizes.clone();
            Ok(Part::new(compiled.into(), sizes))
        })
    }

    /// Runs each stage in the float64 interpreter. Between stages, a tensor has its declared type.
    pub(crate) fn program_reference(model: &Model, given: Given) -> Result<Tensors> {
        let (outputs, _) = Self::on_the_cpu(model)?.run_program(given, Mode::Reference, Residence::Host)?;
        let widened = |x: &Tensor| x.cast(if x.dtype().is_float() { DType::F64 } else { x.dtype() });
        outputs.iter().map(|(name, x)| Ok((name, widened(x)?))).collect()
    }
}

fn checked_seed(seed: &Tensor) -> Result<u64> {
    Port::of(SEED_INPUT, &Tensor::scalar(0_u64)).check(seed)?;
    Ok(seed.values::<u64>()?[0])
}

impl Trace {
    pub fn plan(&self) -> Result<Plan> {
        self.plan_with(|Visit { stage, sizes, .. }| match stage.loaded() {
            Some(loaded) => Part::loaded(stage.compiled.clone(), &loaded, sizes.clone()),
            None => Ok(Part::new(stage.compiled.clone(), sizes.clone())),
        })
    }

    /// A stage that only hands on what is known has no steps, and is left out unless it is the first.
    fn plan_with(&self, part: impl Fn(&Visit) -> Result<Part>) -> Result<Plan> {
        let mut parts = Vec::new();
        for visit in self.visits.values().filter(|visit| visit.stage.has_work()) {
            parts.push(part(visit)?.in_program(visit.runs, visit.stage.reason()));
        }
        if parts.is_empty() {
            parts.push(part(&self.visits[0])?.in_program(1, self.visits[0].stage.reason()));
        }
        Ok(Plan::of_program(parts, self.outline.clone()))
    }

    /// The plans that it ran, each with the sizes of its first run.
    pub fn plans(&self) -> impl Iterator<Item = (Arc<super::LoadedPlan>, &Sizes)> {
        self.visits.values().filter_map(|visit| Some((visit.stage.loaded()?, &visit.sizes)))
    }

    /// Each step's time is its total over the rounds of any loops.
    pub fn profile(&self) -> Profile {
        let profiles = || self.visits.values().filter_map(|visit| visit.profile.as_ref());
        let total = |part: fn(&Profile) -> Duration| profiles().map(part).sum();
        let steps = profiles().flat_map(|profile| profile.steps.clone()).collect();
        Profile::new(steps, total(|profile| profile.upload), total(|profile| profile.download))
    }
}

/// The shape of a tensor that nothing else is known of.
fn fixed_shape(tensor: &Tensor) -> Vec<Dim> {
    tensor.shape().iter().map(|&extent| Dim::new(extent as i64)).collect()
}
