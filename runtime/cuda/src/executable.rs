//! A loaded plan, and binding it to sizes. `run` has the ways to run it.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::sync::{Arc, Mutex};

use einfuse_cuda_kernels::{Candidates, Memory, Schedule};
use einfuse_plan::{Plan, Sizes, Symbol};
use lru::LruCache;

use crate::binding::Binding;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::faults::Faults;
use crate::graphs::Graphs;
use crate::lock;
use crate::queue::Usage;
use crate::step::BoundStep;
use crate::store::Resources;

/// How many sets of sizes keep their binding, and how many more do since they were prepared.
const KEPT_BINDINGS: NonZero<usize> = NonZero::new(64).unwrap();

/// A plan with its kernels and weights on the device. New sizes compile and upload nothing.
pub struct Executable {
    plan: Arc<Plan>,
    steps: Vec<Candidates>,
    /// For each step, the dimensions that its own kernels' launches depend on.
    symbols: Vec<Vec<Symbol>>,
    pub(crate) faults: Option<Arc<Faults>>,
    /// The records that runs with receipts take turns to have.
    pub(crate) run_faults: Mutex<Vec<Arc<Faults>>>,
    pub(crate) graphs: Mutex<Graphs>,
    bindings: Mutex<LruCache<Sizes, Arc<Binding>>>,
    prepared: Mutex<LruCache<Sizes, Arc<Binding>>>,
    resources: Mutex<Resources>,
    pub(crate) engine: Engine,
}

impl Executable {
    /// The context must be current.
    pub(crate) fn new(engine: &Engine, plan: Arc<Plan>, steps: Vec<Candidates>) -> Result<Self> {
        let (shared, mut resources) = (&*engine.0, Resources::default());
        let (mut kernels, mut weights) = (Vec::new(), Vec::new());
        for step in &steps {
            if step.asks_cudnn_once() {
                // The other alternatives would cost kernels that never run, and more layouts of the filter.
                let (accepted, _) = shared.first_accepted(step.alternatives(&Sizes::default())?);
                kernels.extend(accepted.kernels().cloned());
                weights.extend(accepted.weights().cloned());
            } else {
                kernels.extend(step.kernels().cloned());
                weights.extend(step.memory().filter_map(Memory::weight).cloned());
            }
        }
        lock(&shared.store).supply(&mut resources, &kernels, &weights)?;
        let may_fault = steps.iter().enumerate().flat_map(|(position, step)| {
            step.memory().filter_map(move |memory| match memory {
                Memory::Fault { ahead } => Some(position + ahead),
                _ => None,
            })
        });
        let may_fault = BTreeSet::from_iter(may_fault);
        Ok(Self {
            faults: shared.faults.add(&shared.context, &plan, &Vec::from_iter(may_fault))?,
            run_faults: Mutex::default(),
            symbols: steps.iter().map(|step| step.symbols(&plan)).collect(),
            plan,
            steps,
            graphs: Graphs::new(shared.most_graphs).into(),
            bindings: LruCache::new(KEPT_BINDINGS).into(),
            prepared: LruCache::sparse(KEPT_BINDINGS).into(),
            resources: resources.into(),
            engine: engine.clone(),
        })
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// Makes room and builds a graph ahead of traffic, for runs on host memory at these sizes. Only this records the
    /// libraries' calls into a graph.
    pub fn prepare(&self, sizes: &Sizes) -> Result<()> {
        let shared = &*self.engine.0;
        let _current = shared.context.enter()?;
        let (binding, mut queue) = (self.bind(sizes)?, self.engine.queue());
        let residence = vec![None; binding.port_bytes.len()];
        // This may move the arena, where the calls of the sizes that were prepared before have been recorded.
        let earlier: Vec<_> = lock(&self.prepared).iter().map(|(_, binding)| binding.clone()).collect();
        for binding in std::iter::once(&binding).chain(&earlier) {
            let mut usage = Usage { held: vec![binding.clone()], ..Usage::default() };
            let addresses = queue.reserve(shared, binding, &residence, &mut usage.held)?;
            // SAFETY: every buffer is in the arena, which holds nothing between runs.
            queue.submit(shared, usage, true, |queue| unsafe {
                queue.staging.prepare(&queue.stream)?;
                lock(&self.graphs).prepare(shared, &queue.stream, binding, &addresses)
            })?;
        }
        lock(&self.prepared).put(sizes.clone(), binding);
        Ok(())
    }

    /// Prepares for all the sizes that another load of the same plan is prepared for.
    pub fn prepare_like(&self, other: &Self) -> Result<()> {
        let prepared: Vec<_> = lock(&other.prepared).iter().rev().map(|(sizes, _)| sizes.clone()).collect();
        prepared.iter().try_for_each(|sizes| self.prepare(sizes))
    }

    /// What runs at these sizes, now that the libraries have answered. Each step has one alternative.
    pub fn schedule(&self, sizes: &Sizes) -> Result<Schedule> {
        let _current = self.engine.0.context.enter()?;
        let accepted = self.bind(sizes)?.steps.iter().map(|step| vec![step.alternative.clone()]).collect();
        Ok(Schedule::new(&self.plan, self.engine.hardware(), sizes, accepted))
    }

    /// The context must be current.
    pub(crate) fn bind(&self, sizes: &Sizes) -> Result<Arc<Binding>> {
        let mut bindings = lock(&self.bindings);
        if let Some(binding) =
            bindings.get(sizes).cloned().or_else(|| lock(&self.prepared).get(sizes).cloned())
        {
            return Ok(binding);
        }
        if !self.plan.admits(sizes) {
            let listed: Vec<_> = sizes.iter().map(|(name, size)| format!("{name}={size}")).collect();
            return Err(Error::Sizes(format!("[{}]", listed.join(", "))));
        }
        let (shared, mut resources) = (&*self.engine.0, lock(&self.resources));
        let latest = bindings.peek_mru().map(|(_, latest)| &**latest);
        let bind = |(position, step): (usize, &Candidates)| {
            // While a cache grows, most steps see no change.
            if let Some(Binding { steps, sizes: earlier, .. }) = latest
                && steps[position].is_own_choice
                && self.symbols[position].iter().all(|&name| earlier.get(name) == sizes.get(name))
            {
                return Ok(steps[position].clone());
            }
            let alternatives = step.alternatives(sizes)?;
            let is_own_choice = alternatives.len() == 1;
            let (accepted, call) = shared.first_accepted(alternatives);
            // Something is lacking only if cuDNN's answer has changed since the plan was loaded, as after a failure.
            if step.asks_cudnn_once() && !resources.serve(&accepted) {
                lock(&shared.store).supply(
                    &mut resources,
                    &Vec::from_iter(accepted.kernels().cloned()),
                    accepted.weights(),
                )?;
            }
            let bound = BoundStep::new(accepted, call, &resources, self.faults.as_ref(), position);
            Ok(Arc::new(BoundStep { is_own_choice, ..bound }))
        };
        let steps = self.steps.iter().enumerate().map(bind).collect::<Result<_>>()?;
        let binding = Arc::new(Binding::new(&self.plan, steps, sizes, latest));
        bindings.put(sizes.clone(), binding.clone());
        Ok(binding)
    }
}
