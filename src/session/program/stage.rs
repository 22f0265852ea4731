//! Finds or makes the plan for a stage, and runs it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use einfuse_ir::Request;
use einfuse_onnx::program::{
    Elements, Export, ExportedTensor, Import, Position, Provider, Stage, Stop, may_fail,
};
use einfuse_plan::{Scalar, Sizes, Symbol};
use rustc_hash::FxHashMap;

use super::signature::{self, Signature};
use super::{Frame, Held, Interpreter, Item, Mode, Visit};
use crate::feed::shape_at;
use crate::model::{LONGEST_FIXED_INPUT, Passes};
use crate::plan::Compiled;
use crate::session::backend::{LoadedPlan, Residence};
use crate::{CompileOptions, Device, Error, Model, Profile, Result, Target, Tensor, lock};

/// How many times more plans a stage in a loop keeps. One run may meet many cases there, such as each way in which a
/// box can overhang an image, and would otherwise drop plans that the next run needs.
const ROOM_IN_LOOPS: usize = 16;

/// A session's plans for each position, the latest used first.
#[derive(Default)]
pub struct Stages {
    plans: Mutex<FxHashMap<Position, Arc<[Arc<LoadedStage>]>>>,
    serials: AtomicUsize,
}

pub(super) struct LoadedStage {
    serial: usize,
    recipe: Recipe,
    stage: Stage,
    pub compiled: Arc<Compiled>,
    /// For each of the plan's inputs, its name; `None` for the seed.
    inputs: Vec<Option<Symbol>>,
    /// A stage that can fail is waited for, or another thread's run might be given its error.
    waits: bool,
    /// `None` if there is nothing to run, or only the reference runs it.
    loaded: Mutex<Option<Arc<LoadedPlan>>>,
}

/// All that it takes to compile a stage.
struct Recipe {
    start: Position,
    imports: FxHashMap<Symbol, Import>,
    request: Request,
}

impl Recipe {
    fn compile(&self, model: &Model, options: &CompileOptions) -> Result<(Compiled, Stage)> {
        let (program, latest) = (model.program()?, RefCell::new(None));
        let compiled =
            Compiled::new(model, &self.request, options.resolved()?, Passes::Together, |request| {
                let (graph, stage) = program.stage(self.start, &self.imports, request)?;
                latest.replace(Some(stage));
                Ok(graph)
            });
        Ok((compiled.map_err(Error::from_ir)?, latest.into_inner().expect("a stage was built")))
    }
}

impl LoadedStage {
    pub fn compile_again(&self, options: &CompileOptions) -> Result<Compiled> {
        Ok(self.recipe.compile(&self.compiled.model, options)?.0)
    }

    pub fn loaded(&self) -> Option<Arc<LoadedPlan>> {
        lock(&self.loaded).clone()
    }

    pub fn has_work(&self) -> bool {
        !self.compiled.inner.plan.outputs.is_empty()
    }

    pub fn is_random(&self) -> bool {
        self.inputs.contains(&None)
    }

    pub fn reason(&self) -> Option<String> {
        self.stage.reason.clone()
    }

    fn fit(&self, frame: &Frame) -> Result<Option<Sizes>> {
        let Some(sizes) = signature::bind(&self.stage, frame)? else { return Ok(None) };
        let inputs = self.inputs.iter().enumerate().filter_map(|(n, &name)| Some((n, tensor(frame, name?))));
        self.compiled.fit(&sizes, &inputs.collect::<Vec<_>>())
    }
}

/// One of the tensors that a stage has been found to fit.
fn tensor(frame: &Frame, name: Symbol) -> &Tensor {
    let Item::Tensor(held) = &frame[&name] else { unreachable!("`{name}` was imported as a tensor") };
    &held.tensor
}

impl Stages {
    pub fn count(&self) -> usize {
        lock(&self.plans).values().flat_map(|plans| plans.iter()).filter(|plan| plan.has_work()).count()
    }

    /// Loads each plan anew, with the choices that tuning has made since.
    pub fn reload(&self) -> Result<()> {
        let all: Vec<_> = lock(&self.plans).values().flat_map(|plans| plans.to_vec()).collect();
        for stage in all {
            let reloaded = stage.loaded().map(|old| old.reload()).transpose()?;
            *lock(&stage.loaded) = reloaded.map(Arc::new);
        }
        Ok(())
    }

    fn at(&self, start: Position) -> Arc<[Arc<LoadedStage>]> {
        lock(&self.plans).get(&start).cloned().unwrap_or_default()
    }

    /// No lock is held while plans are tested, since that may wait for a GPU.
    fn find(&self, start: Position, frame: &Frame, most: usize) -> Result<Option<(Arc<LoadedStage>, Sizes)>> {
        for (rank, stage) in self.at(start).iter().enumerate() {
            if let Some(sizes) = stage.fit(frame)? {
                if rank > 0 {
                    self.put_first(stage, most);
                }
                return Ok(Some((stage.clone(), sizes)));
            }
        }
        Ok(None)
    }

    fn put_first(&self, stage: &Arc<LoadedStage>, most: usize) {
        let mut plans = lock(&self.plans);
        let list = plans.entry(stage.recipe.start).or_default();
        let others = list.iter().filter(|other| other.serial != stage.serial);
        *list = [stage].into_iter().chain(others).take(most).cloned().collect();
    }
}

impl Interpreter<'_> {
    /// Runs the stage that starts at a position, and says where and how it ends.
    pub(super) fn stage(&mut self, start: Position, frame: &mut Frame) -> Result<(usize, Stop)> {
        let (stage, sizes) = self.plan(start, frame)?;
        let (outputs, profile) = self.run(&stage, &sizes, frame)?;
        let mut outputs: Vec<_> = outputs.into_iter().map(|tensor| (tensor, true)).collect();
        let Stage { exports, end, stop, .. } = &stage.stage;
        let exports =
            exports.iter().map(|(name, export)| Ok((*name, item(export, &sizes, &mut outputs, frame)?)));
        let exports: Vec<_> = exports.collect::<Result<_>>()?;
        frame.retain(|&name, _| self.program.blocks[start.block].is_live(name, *end));
        frame.extend(exports);

        let first = || Visit { stage: stage.clone(), sizes, runs: 0, profile: None };
        let visit = self.visits.entry(stage.serial).or_insert_with(first);
        visit.runs += 1;
        visit.profile = visit.profile.take().into_iter().chain(profile).reduce(|a, b| {
            let steps = a.steps.iter().zip(&b.steps).map(|(a, b)| *a + *b);
            Profile::new(steps.collect(), a.upload + b.upload, a.download + b.download)
        });
        Ok((*end, *stop))
    }

    fn plan(&self, start: Position, frame: &Frame) -> Result<(Arc<LoadedStage>, Sizes)> {
        let session = self.session;
        let most = session.options.max_plans.saturating_mul(if self.loops > 0 { ROOM_IN_LOOPS } else { 1 });
        if let Some(found) = session.stages.find(start, frame, most)? {
            return Ok(found);
        }
        let _planning = lock(&session.planning);
        if let Some(found) = session.stages.find(start, frame, most)? {
            return Ok(found);
        }
        let earlier = session.stages.at(start);
        let Signature { imports, sizes, .. } =
            Signature::new(frame, &earlier.iter().map(|plan| &plan.stage).collect::<Vec<_>>())?;
        let is_data =
            |import: &Import| matches!(import, Import::Tensor(x) if matches!(x.elements, Elements::Data));
        let data = imports
            .iter()
            .filter(|(_, import)| is_data(import))
            .map(|(&name, _)| (name, tensor(frame, name)));
        let values = data
            .filter(|(_, x)| x.len() <= LONGEST_FIXED_INPUT)
            .map(|(name, x)| Ok((name, x.on_host()?.into_owned())));
        let request = Request { sizes, values: values.collect::<Result<_>>()?, ..Request::default() };

        let mut recipe = Recipe { start, imports, request };
        let options = session.options.compiling_for(Target::of(session.engine.backend.target()));
        let (compiled, stage) = recipe.compile(&session.model, &options)?;
        // The caller may go on to reuse the memory of its inputs, and the graph has copies of those that matter.
        let einfuse_compiler::Compiled { graph, plan, sizes, arguments, .. } = &compiled.inner;
        (recipe.request.values, recipe.request.arguments) = (graph.fixed_inputs.clone(), arguments.clone());
        recipe.request.sizes = sizes.clone();

        let waits = may_fail(graph);
        let loads = !plan.outputs.is_empty() && self.mode != Mode::Reference;
        let loaded = loads.then(|| session.engine.load(plan.clone()).map(Arc::new)).transpose()?.into();
        let inputs =
            plan.inputs.iter().map(|port| Some(port.name).filter(|name| stage.imports.contains_key(name)));
        let (serial, inputs) = (session.stages.serials.fetch_add(1, Ordering::Relaxed), inputs.collect());
        let stage =
            Arc::new(LoadedStage { serial, recipe, stage, compiled: compiled.into(), inputs, waits, loaded });
        session.plans_made.fetch_add(loads.into(), Ordering::Relaxed);
        session.stages.put_first(&stage, most);
        let sizes = stage.fit(frame)?.unwrap_or_else(|| stage.compiled.inner.sizes.clone());
        Ok((stage, sizes))
    }

    fn run(
        &mut self,
        stage: &LoadedStage,
        sizes: &Sizes,
        frame: &Frame,
    ) -> Result<(Vec<Tensor>, Option<Profile>)> {
        if !stage.has_work() {
            return Ok(Default::default());
        }
        let mut input = |name: &Option<Symbol>| match *name {
            Some(name) => tensor(frame, name).clone(),
            None => Tensor::scalar(self.seeds.u64(..)),
        };
        let inputs: Vec<Tensor> = stage.inputs.iter().map(&mut input).collect();
        let Some(plan) = stage.loaded() else {
            let (compiled, graph) = (&stage.compiled, &stage.compiled.inner.graph);
            let outputs = compiled.reference(sizes, &inputs)?.into_iter().zip(&graph.outputs);
            let outputs = outputs.map(|(tensor, output)| tensor.cast(graph[output.node].dtype));
            return Ok((outputs.collect::<Result<_>>()?, None));
        };
        if self.mode != Mode::Profile {
            return Ok((
                plan.run_unnamed(sizes, &inputs, Residence::NextStage { waits: stage.waits })?,
                None,
            ));
        }
        let (profile, outputs) = plan.with_host_outputs(sizes, &inputs, Device::Cpu, |from, to| {
            plan.executable.profile(sizes, from, to)
        })?;
        Ok((outputs, Some(profile)))
    }
}

/// Each of the plan's `outputs` comes with whether it is yet to be handed out.
fn item(export: &Export, sizes: &Sizes, outputs: &mut [(Tensor, bool)], frame: &Frame) -> Result<Item> {
    let mut held = |ExportedTensor { known, provider }: &ExportedTensor| {
        let shape = shape_at(&known.shape, sizes);
        let (tensor, is_fresh) = match provider {
            Provider::Output(n) => (outputs[*n].0.reshape(shape)?, std::mem::take(&mut outputs[*n].1)),
            Provider::Import(name) => (tensor(frame, *name).reshape(shape)?, false),
            Provider::Constant(constant) => (Tensor::host(constant.clone()), false),
            Provider::Lengths(lengths) => {
                let values = lengths.iter().map(|length| Scalar::Int(length.eval(sizes)));
                (Tensor::from_scalars(known.dtype, &shape, values)?, false)
            }
        };
        // Lengths are read by each stage that is tried, so they leave the device just once.
        let tensor = if matches!(known.elements, Elements::Lengths(_)) { tensor.to_host()? } else { tensor };
        Ok(Rc::new(Held { tensor, known: Some(known.clone()), is_fresh }))
    };
    Ok(match export {
        Export::Tensor(tensor) => Item::Tensor(held(tensor)?),
        Export::Sequence(tensors) => {
            Item::Sequence(Rc::new(tensors.iter().map(held).collect::<Result<_>>()?))
        }
    })
}
