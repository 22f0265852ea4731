//! `bench`.

use std::time::{Duration, Instant};

use indexmap::IndexMap;
use serde_json::json;

use super::Report;
use super::arguments::{BenchArguments, Format};
use super::run::{Job, described};
use super::terminal::{milliseconds, table, time};
use crate::{KernelChoice, Profile, Result, Shapes, Step, progress};

/// Each step's time is its median over this many runs at most.
const PROFILED_RUNS: u32 = 5;

struct Timings {
    runs: u32,
    median: Duration,
    p99: Duration,
    fastest: Duration,
    /// The median of a GPU's own time for a whole run, with no transfers.
    on_device: Option<Duration>,
    profile: Profile,
}

pub fn bench(arguments: &BenchArguments) -> Result<Report> {
    let mut job = arguments.execution.start()?;
    // Which stages run may depend on the very inputs that are timed.
    if job.plan.is_program() {
        job.shapes = Shapes::new().inputs(&job.inputs);
        job.plan = job.session.plan(&job.shapes)?;
        job.choices = KernelChoice::all(&job.plan);
    }
    let timings = measure(&job, arguments)?;
    Ok(Report::from(match arguments.execution.format {
        Format::Text => to_text(&job, &timings),
        Format::Json => to_json(&job, &timings),
    }))
}

fn measure(
    Job { session, shapes, inputs, .. }: &Job,
    &BenchArguments { runs, warmup, .. }: &BenchArguments,
) -> Result<Timings> {
    session.prepare(shapes)?;
    let bar = progress::counter("timing", warmup as usize + runs as usize);
    let timed = |_| {
        bar.inc(1);
        let started = Instant::now();
        session.run(inputs).map(|_| started.elapsed())
    };
    (0..warmup).try_for_each(|run| timed(run).map(drop))?;
    let times: Vec<Duration> = (0..runs).map(timed).collect::<Result<_>>()?;
    let profiles: Vec<Profile> =
        (0..runs.min(PROFILED_RUNS)).map(|_| session.profile(inputs)).collect::<Result<_>>()?;

    let median = |part: &dyn Fn(&Profile) -> Duration| percentile(profiles.iter().map(part).collect(), 50);
    let steps = (0..profiles[0].steps.len()).map(|step| median(&|profile| profile.steps[step])).collect();
    let profile = Profile::new(steps, median(&|profile| profile.upload), median(&|profile| profile.download));
    let [fastest, median, p99] = [0, 50, 99].map(|percent| percentile(times.clone(), percent));
    let on_device = session.device_times(inputs, runs as usize)?;
    let on_device = (!on_device.is_empty()).then(|| percentile(on_device, 50));
    Ok(Timings { runs, median, p99, fastest, on_device, profile })
}

/// This uses the nearest-rank method, so the result is always one of the measured times.
fn percentile(mut times: Vec<Duration>, percent: usize) -> Duration {
    times.sort_unstable();
    times[(times.len() * percent).div_ceil(100).saturating_sub(1)]
}

fn to_json(Job { session, plan, choices, compile_time, .. }: &Job, timings: &Timings) -> String {
    let steps =
        plan.steps().into_iter().zip(&timings.profile.steps).zip(choices).map(|((step, &time), choice)| {
            json!({
                "kind": step.kind,
                "ms": milliseconds(time),
                "flops": step.flops,
                "bytes": step.bytes,
                "kernel": choice.name,
                "reason": choice.reason,
                "sources": step.sources,
            })
        });
    let results = json!({
        "device": session.device().to_string(),
        "device_name": session.device_name(),
        "runs": timings.runs,
        "median_ms": milliseconds(timings.median),
        "p99_ms": milliseconds(timings.p99),
        "min_ms": milliseconds(timings.fastest),
        "device_ms": timings.on_device.map(milliseconds),
        "compile_ms": milliseconds(*compile_time),
        "upload_ms": milliseconds(timings.profile.upload),
        "download_ms": milliseconds(timings.profile.download),
        "steps": steps.collect::<Vec<_>>(),
    });
    format!("{results:#}")
}

fn to_text(Job { session, plan, choices, compile_time, .. }: &Job, timings: &Timings) -> String {
    let Timings { runs, median, p99, fastest, on_device, profile } = timings;
    let total: Duration = profile.steps.iter().sum();
    let figures = |elapsed: Duration, flops: u64, bytes: u64| {
        let nanoseconds = elapsed.as_nanos().max(1) as f64;
        let share = format!("{:.1}%", 100.0 * nanoseconds / total.as_nanos().max(1) as f64);
        let [flops, bytes] = [flops, bytes].map(|amount| format!("{:.1}", amount as f64 / nanoseconds));
        vec![time(elapsed), share, flops, bytes]
    };
    let heading = |first: &str, last: &str| {
        [first, "kind", "time", "share", "GFLOP/s", "GB/s", last].map(String::from).to_vec()
    };

    let steps = plan.steps();
    let mut by_step = vec![heading("step", "last source node")];
    let mut kinds = IndexMap::<_, (usize, Duration, u64, u64)>::new();
    for (position, (step, &elapsed)) in steps.iter().zip(&profile.steps).enumerate() {
        let kind = format!("{} ({})", step.kind, choices[position].name);
        let sum = kinds.entry(kind.clone()).or_default();
        *sum = (sum.0 + 1, sum.1 + elapsed, sum.2 + step.flops, sum.3 + step.bytes);
        let source = step.sources.last().cloned().unwrap_or_default();
        by_step.push(
            [vec![position.to_string(), kind], figures(elapsed, step.flops, step.bytes), vec![source]]
                .concat(),
        );
    }
    kinds.sort_by_cached_key(|_, sum| std::cmp::Reverse(sum.1));
    let by_kind = kinds.into_iter().map(|(kind, (count, elapsed, flops, bytes))| {
        [vec![count.to_string(), kind], figures(elapsed, flops, bytes)].concat()
    });

    let summary = [
        ("device", described(session)),
        ("compile", time(*compile_time)),
        (
            "run",
            format!(
                "median {}, p99 {}, fastest {}, of {runs} runs",
                time(*median),
                time(*p99),
                time(*fastest)
            ),
        ),
        (
            "transfers",
            format!("{} up and {} down, within each run", time(profile.upload), time(profile.download)),
        ),
    ];
    let on_device =
        on_device.map(|median| ("on the GPU", format!("median {}, with no transfers", time(median))));
    let summary = summary.into_iter().chain(on_device).map(|(label, text)| vec![label.into(), text]);
    let numeric = [0, 2, 3, 4, 5];
    let by_kind = table(std::iter::once(heading("count", "")).chain(by_kind), &numeric);
    let tables =
        [Some(table(by_step, &numeric)), reasons(&steps, choices), Some(by_kind), Some(table(summary, &[]))];
    tables.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

/// What runs the products, convolutions and attentions, which are the steps that have a choice; and why, which
/// includes how it won any tuning.
fn reasons(steps: &[Step], choices: &[KernelChoice]) -> Option<String> {
    let has_choice = |kind: &str| ["matmul", "conv", "attention"].iter().any(|word| kind.contains(word));
    let mut alike = IndexMap::<_, (usize, usize)>::new();
    for choice in choices.iter().filter(|choice| has_choice(steps[choice.step].kind)) {
        alike.entry((choice.name, &choice.reason)).or_insert((choice.step, 0)).1 += 1;
    }
    let heading = ["step", "count", "runs on", "why"].map(String::from).to_vec();
    let rows = alike.iter().map(|(&(name, reason), (first, count))| {
        vec![first.to_string(), count.to_string(), name.into(), reason.clone()]
    });
    (!alike.is_empty()).then(|| table(std::iter::once(heading).chain(rows), &[0, 1]))
}
