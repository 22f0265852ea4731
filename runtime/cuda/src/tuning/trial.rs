//! Runs every candidate for a test case, drops those that fail or disagree with the baseline, and times the rest.

use std::sync::Arc;
use std::time::Duration;

use einfuse_cuda_kernels::cublaslt::Gemm;
use einfuse_cuda_kernels::tuning::{Bucket, Choice, Record};
use einfuse_cuda_kernels::{Availability, Candidates, Launch, Tuning};
use einfuse_plan::{Plan, Sizes, Tensor};

use super::agreement;
use super::bench::Bench;
use super::test_case::TestCase;
use crate::binding::Binding;
use crate::driver::Stream;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::executable::Executable;
use crate::graphs::Replay;
use crate::launch::BoundLaunch;
use crate::lock;

/// A short step is repeated in one graph for about this long, so that launching it does not count.
const SAMPLE: Duration = Duration::from_micros(500);
const MOST_REPEATS: u32 = 64;
/// Candidates take turns, so that a clock that drifts favours none.
const ROUNDS: usize = 7;
/// No round starts after this much of the device's time.
const BUDGET: Duration = Duration::from_millis(500);
/// The untuned choice stays unless another takes less than this share of its time. Less is noise.
const MARGIN: f64 = 0.98;

/// The winner for the bucket, and any that beats it at just these sizes. The error says why there is none.
pub(super) fn run(
    engine: &Engine,
    case: &TestCase,
    sizes: &Sizes,
    report: &mut dyn FnMut(String, String),
) -> Result<Vec<(Bucket, Record)>> {
    let plan = case.plan(sizes);
    let mut dropped = Vec::new();
    let mut fail = |candidate: String, cause: String| {
        dropped.push(format!("; dropped {candidate}, because {}", cause.lines().next().unwrap_or_default()));
        report(candidate, cause);
    };
    let candidates = candidates(engine, &plan, sizes, &mut fail)?;
    let bench =
        Bench::new(engine, case, &plan, sizes, candidates.iter().map(|candidate| &*candidate.binding))?;

    let baseline = bench.results(&engine.queue().stream, &candidates[0].binding)?;
    if !baseline.iter().flat_map(Tensor::scalars).any(|value| value.to_f64().is_normal()) {
        return Err(Error::Tuning(
            "its baseline gives only zeros, NaNs and infinities on made-up data".into(),
        ));
    }
    let mut runners = Vec::new();
    for (position, candidate) in candidates.iter().enumerate() {
        let check = |stream| {
            let results =
                if position == 0 { Vec::new() } else { bench.results(stream, &candidate.binding)? };
            let mut pairs = results.iter().zip(&baseline);
            pairs
                .try_for_each(|(got, wanted)| agreement::check(got, wanted, case.math))
                .map_err(Error::Tuning)
        };
        let runner = {
            let stream = &engine.queue().stream;
            check(stream).and_then(|()| Runner::new(engine, &bench, stream, candidate))
        };
        match runner {
            Ok(runner) => runners.push(runner),
            Err(cause) => {
                fail(candidate.to_string(), cause.to_string());
                // After some faults a GPU refuses all work, and those that follow are not to blame.
                engine.queue().stream.synchronize()?;
            }
        }
    }

    // Runs on the engine wait, and so do not disturb the times.
    race(&bench, &engine.queue().stream, &mut runners)?;
    let (step, dropped) = (case.step(), dropped.concat());
    let overall = winner(&runners.iter().collect::<Vec<_>>(), &dropped)?;
    let general: Vec<_> =
        runners.iter().filter(|runner| runner.candidate.choice.serves_other_sizes(step)).collect();
    let general = winner(&general, &dropped)?;
    let (around, only) = (Bucket::around(&step.extents, sizes), Bucket::only(&step.extents, sizes));
    Ok(if overall.choice == general.choice || around == only {
        vec![(around, overall)]
    } else {
        // The bucket's comes last, since it marks the step as tuned.
        vec![(only, overall), (around, general)]
    })
}

fn winner(runners: &[&Runner], dropped: &str) -> Result<Record> {
    let is_untuned = |runner: &&Runner| runner.candidate.choice == Choice::Untuned;
    let handicapped = |runner: &&Runner| runner.time().mul_f64(if is_untuned(runner) { MARGIN } else { 1.0 });
    let winner = runners.iter().copied().min_by_key(handicapped);
    let winner = winner.ok_or_else(|| Error::Tuning("every candidate failed".into()))?;
    let microseconds = |runner: &Runner| format!("{:.1} µs", runner.time().as_secs_f64() * 1e6);
    let against = match runners.iter().copied().find(is_untuned) {
        Some(_) if is_untuned(&winner) => ", as untuned".into(),
        Some(untuned) => format!(", against {} untuned", microseconds(untuned)),
        None => String::new(),
    };
    let summary = format!("best of {} at {}{against}{dropped}", runners.len(), microseconds(winner));
    Ok(Record { choice: winner.candidate.choice.clone(), summary })
}

struct Candidate {
    choice: Choice,
    binding: Arc<Binding>,
    /// The name and reason of each step's main launch.
    mains: Vec<(&'static str, String)>,
}

impl std::fmt::Display for Candidate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let brief = |(name, reason): &(&str, String)| {
            format!("{name} ({})", reason.split(';').next().unwrap_or_default())
        };
        f.write_str(&self.mains.iter().map(brief).collect::<Vec<_>>().join(" and "))
    }
}

/// Each distinct way that loads, the baseline first.
fn candidates(
    engine: &Engine,
    plan: &Arc<Plan>,
    sizes: &Sizes,
    fail: &mut dyn FnMut(String, String),
) -> Result<Vec<Candidate>> {
    let shared = &*engine.0;
    let mut choices = Choice::all(plan, &plan.steps, &shared.hardware);
    let gemm =
        Gemm::new(plan, &plan.steps[0]).filter(|_| shared.libraries.cublaslt == Availability::Available);
    let offers = gemm.and_then(|gemm| shared.cublaslt.offers(&gemm.problem(sizes).ok()?).ok());
    choices.extend(offers.into_iter().flatten().map(|offer| Choice::Cublaslt(offer.algorithm)));
    let generate =
        |choice: Choice| Ok((shared.candidates(plan, &Tuning::always(0, choice.clone()))?, choice));
    let generated = choices.into_iter().map(generate).collect::<Result<Vec<_>>>()?;
    // All at once, to use every core. One that does not compile fails again below, by itself.
    let kernels = generated.iter().flat_map(|(steps, _)| steps).flat_map(Candidates::kernels);
    let _ = lock(&shared.store).compile(&Vec::from_iter(kernels.cloned()));

    let mut candidates: Vec<Candidate> = Vec::new();
    for (steps, choice) in generated {
        let binding = match Executable::new(engine, plan.clone(), steps).and_then(|steps| steps.bind(sizes)) {
            Ok(binding) => binding,
            Err(error) if choice == Choice::BASELINE => return Err(error),
            Err(error) => {
                fail(choice.to_string(), error.to_string());
                continue;
            }
        };
        let describe = |launch: &Launch| (launch.name(), launch.reason.clone());
        let mains: Vec<_> =
            binding.steps.iter().filter_map(|step| step.alternative.main().map(describe)).collect();
        let is_declined =
            choice.library().is_some_and(|library| mains.iter().all(|(name, _)| *name != library));
        // One of cuDNN's engines may be offered several times, with settings that its description leaves out.
        let twin = candidates.iter_mut().find(|other| other.mains == mains);
        match twin.filter(|_| !matches!(choice, Choice::Cudnn(1..))) {
            Some(twin) if choice == Choice::Untuned => twin.choice = choice,
            None if !is_declined => candidates.push(Candidate { choice, binding, mains }),
            _ => {}
        }
    }
    Ok(candidates)
}

/// A candidate that is right, in a graph as it would be in a prepared run.
struct Runner<'a> {
    candidate: &'a Candidate,
    /// Its launches, `repeats` times over.
    launches: Vec<Arc<BoundLaunch>>,
    graph: Replay,
    repeats: u32,
    times: Vec<Duration>,
}

impl<'a> Runner<'a> {
    /// The candidate must have run before.
    fn new(engine: &Engine, bench: &Bench, stream: &Stream, candidate: &'a Candidate) -> Result<Self> {
        let (own, addresses) = (&candidate.binding.launches, &bench.addresses);
        let once = stream.time(|| bench.enqueue(stream, &candidate.binding))?;
        let repeats = ((SAMPLE.as_nanos() / once.as_nanos().max(1)) as u32).clamp(1, MOST_REPEATS);
        // SAFETY: the bench has the candidate's memory, and recording a call that has run before runs nothing.
        own.iter().try_for_each(|launch| unsafe { launch.record(stream, addresses, true) })?;
        let launches: Vec<_> = (0..repeats).flat_map(|_| own.iter().cloned()).collect();
        let graph = Replay::new(&engine.0.context, &launches, addresses)?;
        Ok(Self { candidate, launches, graph, repeats, times: Vec::new() })
    }

    /// The median time of one repeat. Of an even number of times, it takes the lesser middle one.
    fn time(&self) -> Duration {
        self.times[(self.times.len() - 1) / 2] / self.repeats
    }
}

fn race(bench: &Bench, stream: &Stream, runners: &mut [Runner]) -> Result<()> {
    let mut spent = Duration::ZERO;
    for _ in 0..ROUNDS {
        for runner in runners.iter_mut() {
            // SAFETY: the candidate holds the graph's kernels and weights, and the bench its other memory.
            let time =
                stream.time(|| unsafe { runner.graph.launch(stream, &runner.launches, &bench.addresses) })?;
            runner.times.insert(runner.times.partition_point(|&other| other < time), time);
            spent += time;
        }
        if spent > BUDGET {
            break;
        }
    }
    Ok(())
}
