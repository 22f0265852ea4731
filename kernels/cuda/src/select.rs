//! Selection, in two halves: the candidates that any sizes may need, and the choice among them at given sizes.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use einfuse_plan::{Dim, Hardware, Plan, Sizes, Symbol, Target};

use crate::error::Error;
use crate::generate::Tail;
use crate::libraries::Libraries;
use crate::schedule::{Alternative, Call, Schedule};
use crate::source::{KernelSource, Memory};
use crate::tuning::{Bucket, Choice, Record, Tuned, Tuning, spans};
use crate::way::{Selector, Way};

/// The first compute capability with `cp.async`, and with `mma` on bf16 and tf32.
pub const OLDEST_CAPABILITY: u32 = 80;

/// Chooses every kernel and library call of a plan.
pub fn select(
    plan: &Plan,
    hardware: &Hardware,
    libraries: &Libraries,
    sizes: &Sizes,
    tuning: &Tuning,
) -> Result<Schedule, Error> {
    let steps = candidates(plan, hardware, libraries, tuning)?;
    let steps = steps.iter().map(|step| step.alternatives(sizes)).collect::<Result<_, _>>()?;
    let mut schedule = Schedule::new(plan, hardware, sizes, steps);
    schedule.probes = probes(&schedule.steps);
    Ok(schedule)
}

/// Each of cuDNN's engines is probed once. Only cuDNN knows which engine it will take, so this lists the first step of
/// each kind that must have an engine of its own.
fn probes(steps: &[Vec<Alternative>]) -> Vec<usize> {
    let mut kinds = HashSet::new();
    let is_first_of_its_kind = |&step: &usize| match steps[step][0].main().map(|launch| &launch.call) {
        Some(Call::Cudnn(call)) if call.graph.has_relu() => kinds.insert((
            call.graph.tensors[0].dtype,
            call.graph.allows_tensor_cores,
            call.graph.is_compiled,
        )),
        _ => false,
    };
    (0..steps.len()).filter(is_first_of_its_kind).collect()
}

/// The half of [`select`] that does not depend on sizes, for each step. It generates all the source, so the other half,
/// [`Candidates::alternatives`], is quick.
pub fn candidates(
    plan: &Plan,
    hardware: &Hardware,
    libraries: &Libraries,
    tuning: &Tuning,
) -> Result<Vec<Candidates>, Error> {
    if !matches!(hardware.target, Target::Cuda(OLDEST_CAPABILITY..)) {
        return Err(Error::Target(hardware.target));
    }
    let mut all: Vec<Candidates> = Vec::new();
    for span in spans(plan) {
        let tuned = tuning.0.get(&span.start);
        let joined =
            all.last().and_then(|last| last.tail.clone()).filter(|tail| tail.steps.contains(&span.start));
        // A choice that is being tried must run as it is.
        let own =
            Tail::after(plan, span.start).filter(|_| !matches!(tuned, Some(Tuned::Always(_)))).map(Arc::new);
        let selector = Selector { plan, hardware, libraries, tail: own.as_deref() };
        let steps = match &joined {
            Some(tail) if tail.always_runs() => {
                vec![Candidates { position: span.start, ..Candidates::default() }]
            }
            _ => Candidates::of_span(&selector, tuned, span),
        };
        all.extend(steps.into_iter().map(|step| Candidates { tail: joined.clone().or(own.clone()), ..step }));
    }
    Ok(all)
}

/// All that a step may launch, at any sizes.
#[derive(Default)]
pub struct Candidates {
    /// The position of the step among the plan's steps.
    position: usize,
    /// The first serves the sizes that have no winner.
    ways: Vec<Way>,
    /// The same for each step of a span, so that they all take the same way.
    winners: BTreeMap<Bucket, Winner>,
    /// Those of the span's first step, which decide the bucket.
    extents: Vec<Dim>,
    /// The tail that follows the step, or that it is a part of. Where that runs, tuning is ignored, since it timed the
    /// steps apart.
    tail: Option<Arc<Tail>>,
}

#[derive(Clone)]
struct Winner {
    /// A position among the ways.
    way: usize,
    /// Whether it is a library's, and the untuned way is the best left at sizes that the library declines.
    yields_to_untuned: bool,
    summary: String,
}

impl Candidates {
    fn of_span(selector: &Selector, tuned: Option<&Tuned>, span: Range<usize>) -> Vec<Self> {
        let steps = &selector.plan.steps[span.clone()];
        let (extents, mut winners) = (&steps[0].extents, BTreeMap::new());
        // Each choice that is needed, with its way for each step.
        let mut chosen: Vec<(&Choice, Vec<Way>)> = Vec::new();
        let mut choose = |choice| {
            chosen.iter().position(|other| other.0 == choice).or_else(|| {
                chosen.push((choice, selector.ways(steps, choice)?));
                Some(chosen.len() - 1)
            })
        };
        match tuned {
            Some(Tuned::Always(choice)) => _ = choose(choice),
            Some(Tuned::ByBucket(records)) => {
                // A step of one size needs only its winner, and so holds no second layout of a weight.
                let varies = extents.iter().any(|extent| extent.as_const().is_none());
                if varies || selector.tail.is_some() {
                    choose(&Choice::Untuned);
                }
                for (bucket, Record { choice, summary }) in records {
                    let Some(way) = choose(choice) else { continue };
                    let yields_to_untuned =
                        varies && choice.library().is_some() && choice.serves_other_sizes(&steps[0]);
                    winners
                        .insert(bucket.clone(), Winner { way, yields_to_untuned, summary: summary.clone() });
                }
            }
            None => {}
        }
        if chosen.is_empty() {
            chosen.push((&Choice::Untuned, selector.untuned(steps)));
        }
        let of_step = |position| {
            let ways = chosen.iter_mut().map(|(_, ways)| ways.remove(0)).collect();
            Self { position, ways, winners: winners.clone(), extents: extents.clone(), tail: None }
        };
        span.map(of_step).collect()
    }

    /// The step's entry in a [`Schedule`].
    pub fn alternatives(&self, sizes: &Sizes) -> Result<Vec<Alternative>, Error> {
        let of_way = |way: usize| self.ways[way].alternatives(self.position, sizes);
        if let Some(tail) = self.tail.as_ref().filter(|tail| tail.runs(|dim| dim.eval(sizes))) {
            if tail.steps.contains(&self.position) {
                return Ok(vec![Alternative::default()]);
            }
            let (mut alternatives, remark) = (of_way(0)?, tail.describe());
            alternatives.iter_mut().for_each(|alternative| alternative.remark(&remark));
            return Ok(alternatives);
        }
        let Some(winner) = self.winner(sizes) else { return of_way(0) };
        let mut alternatives = of_way(winner.way)?;
        alternatives
            .iter_mut()
            .for_each(|alternative| alternative.remark(&format!("tuned: {}", winner.summary)));
        if winner.yields_to_untuned {
            alternatives.pop();
            alternatives.extend(of_way(0)?);
        }
        Ok(alternatives)
    }

    fn winner(&self, sizes: &Sizes) -> Option<&Winner> {
        // Most steps are untuned, and naming a bucket takes longer than choosing their tiles.
        self.winners.first_key_value()?;
        [Bucket::only, Bucket::around]
            .iter()
            .find_map(|bucket| self.winners.get(&bucket(&self.extents, sizes)))
    }

    /// Whether cuDNN's answer at any one size says which alternative runs at all of them.
    pub fn asks_cudnn_once(&self) -> bool {
        matches!(&self.ways[..], [way] if way.asks_cudnn_once())
    }

    /// Every kernel that some size may launch.
    pub fn kernels(&self) -> impl Iterator<Item = &Arc<KernelSource>> {
        self.ways.iter().flat_map(Way::kernels).flat_map(|kernels| &kernels.sources)
    }

    /// The dimensions on which the launches of our own kernels depend.
    pub fn symbols(&self, plan: &Plan) -> Vec<Symbol> {
        let step = &plan.steps[self.position];
        let lengths = step.reads().into_iter().chain(step.writes()).map(|buffer| &plan.buffers[buffer].len);
        let lengths = lengths.chain(self.tail.iter().flat_map(|tail| tail.lengths()));
        let dims = self.extents.iter().chain(&step.extents).chain(lengths).flat_map(Dim::symbols);
        let mentioned: HashSet<_> = dims.chain(self.kernels().flat_map(|source| source.symbols())).collect();
        plan.dims.iter().copied().filter(|name| mentioned.contains(name)).collect()
    }

    /// All the memory that some size may use.
    pub fn memory(&self) -> impl Iterator<Item = &Memory> {
        self.kernels()
            .flat_map(|source| source.memory())
            .chain(self.ways.iter().flat_map(Way::library_memory))
    }
}
