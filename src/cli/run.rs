//! `run`, and the setting up that `check` and `bench` share with it.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use einfuse_onnx::Access;
use indexmap::IndexMap;
use serde_json::json;

use super::Report;
use super::arguments::{Execution, Format, Machine, RunArguments, Switch};
use super::inputs::{Loaded, fitted_to_plan};
use super::terminal::{milliseconds, note, number, table, time};
use crate::feed::Given;
use crate::files::destination::{Destination, is_same_file, is_standard_output};
use crate::model::files_of;
use crate::{
    Cudnn, Device, Error, KernelChoice, Model, Plan, Result, Session, SessionOptions, Shapes, Tensor,
    Tensors, progress,
};

/// A model that is compiled and loaded on its device, with its inputs.
pub struct Job {
    pub session: Session,
    pub shapes: Shapes,
    pub plan: Plan,
    pub choices: Vec<KernelChoice>,
    pub inputs: Tensors,
    /// Planning, compiling kernels, and loading weights.
    pub compile_time: Duration,
}

impl Machine {
    pub fn options(&self) -> SessionOptions {
        SessionOptions::new()
            .device(self.device)
            .cudnn(self.cudnn)
            .threads(self.threads.map_or(0, usize::from))
    }

    /// Says what `--device auto` chose.
    pub fn open(&self, model: &Model, options: &SessionOptions) -> Result<Session> {
        let session = Session::with_options(model, options)?;
        match session.fallback_reason() {
            Some(_) => note("running on the CPU, since no GPU can be used; `einfuse doctor` says why"),
            None if self.device == Device::Auto => note(format_args!("running on {}", described(&session))),
            None => {}
        }
        Ok(session)
    }
}

pub fn described(session: &Session) -> String {
    format!("{} ({})", session.device(), session.device_name())
}

impl Execution {
    pub fn start(&self) -> Result<Job> {
        self.start_with(self.problem.load(Access::Snapshot)?)
    }

    fn start_with(&self, Loaded { model, shapes, inputs, .. }: Loaded) -> Result<Job> {
        // A missing tensor is a better thing to report than the dimension that it would have bound.
        inputs.iter().try_for_each(|inputs| Given::new(&model, inputs).map(drop))?;
        let sizes = model.unless_hints(shapes.bind(&model, &[]))?.map(|bound| bound.0).unwrap_or_default();
        let options = self.machine.options().precision(self.problem.precision);
        let options =
            sizes.iter().fold(options, |options, (name, size)| options.dim(name.to_string(), size as usize));
        let session = self.machine.open(&model, &options)?;

        let started = Instant::now();
        let mut plan = progress::during("compiling", || session.plan(&shapes))?;
        let compile_time = started.elapsed();
        super::inspect::note_limit(&plan);
        if self.tune == Switch::On {
            super::tuning::tune(&session, &shapes)?;
            plan = session.plan(&shapes)?;
        }
        let (choices, is_gpu) = (KernelChoice::all(&plan), session.device() != Device::Cpu);
        if is_gpu {
            note_kernels(&plan, &choices, "conv", "convolution");
        }
        if is_gpu && self.machine.cudnn == Cudnn::All {
            note_kernels(&plan, &choices, "attention", "attention step");
        }
        if inputs.is_none() && !plan.inputs().is_empty() {
            note(format_args!("using random inputs (seed {}); give your own with --input", self.seed));
        }
        let mut inputs = match inputs {
            Some(inputs) => fitted_to_plan(&plan, inputs, self.seed)?,
            None => plan.random_inputs(self.seed)?,
        };
        // Trained weights stay on the device, as they would in a training loop.
        for (name, initial) in &plan.parameters() {
            inputs.insert(name, session.upload(inputs.get(name).unwrap_or(initial))?);
        }
        Ok(Job { session, shapes, plan, choices, inputs, compile_time })
    }
}

/// A step that is offered to cuDNN runs there unless it is absent or declines, which a user would want to know.
fn note_kernels(plan: &Plan, choices: &[KernelChoice], kind: &str, noun: &str) {
    let steps = plan.steps();
    let mut kernels: IndexMap<&str, (usize, &str)> = IndexMap::new();
    // Leaves out a step that the next one does, and the row sums of attention's gradient.
    let is_noted = |choice: &&KernelChoice| {
        steps[choice.step].kind.starts_with(kind) && !["none", "row"].contains(&choice.name)
    };
    for choice in choices.iter().filter(is_noted) {
        kernels.entry(choice.name).or_insert((0, &choice.reason)).0 += 1;
    }
    for (name, (count, reason)) in kernels {
        match count {
            1 => note(format_args!("1 {noun} runs on {name}: {reason}")),
            _ => note(format_args!("{count} {noun}s run on {name}; the first: {reason}")),
        }
    }
}

pub fn run(RunArguments { execution, output }: &RunArguments) -> Result<Report> {
    let loaded = execution.problem.load(Access::Snapshot)?;
    output.iter().try_for_each(|output| check_output(output, &loaded.file))?;
    let Job { session, inputs, compile_time, .. } = execution.start_with(loaded)?;
    let started = Instant::now();
    let outputs = session.run(&inputs)?;
    let run_time = started.elapsed();
    let is_piped = output.as_deref().is_some_and(is_standard_output);
    match output.iter().try_for_each(|path| outputs.save(path)) {
        Err(Error::Io { source, .. }) if is_piped && source.kind() == io::ErrorKind::BrokenPipe => {}
        saved => saved?,
    }
    if is_piped {
        // Standard output holds a tensor file, and must hold nothing else.
        return Ok(String::new().into());
    }
    summary(&session, &outputs, [compile_time, run_time], execution.format).map(Report::from)
}

/// Refuses, before any work is done, to save where that cannot or must not be done.
fn check_output(output: &Path, model: &Path) -> Result<()> {
    if let Some(file) = files_of(model)?.iter().find(|file| is_same_file(output, file)) {
        let (output, file) = (output.display(), file.display());
        let message =
            format!("--output {output} would destroy {file}, which holds the model; name another file");
        return Err(Error::InvalidOption(message));
    }
    Destination::of(output).map(drop).map_err(Error::io(output))
}

fn summary(
    session: &Session,
    outputs: &Tensors,
    [compile_time, run_time]: [Duration; 2],
    format: Format,
) -> Result<String> {
    let summaries = outputs.iter().map(|(name, tensor)| Ok((name, tensor, Summary::of(tensor)?)));
    let summaries: Vec<_> = summaries.collect::<Result<_>>()?;
    if format == Format::Json {
        let outputs = summaries.iter().map(|(name, tensor, Summary { min, max, mean, nans })| {
            let (dtype, shape) = (tensor.dtype().name(), tensor.shape());
            json!({"name": name, "dtype": dtype, "shape": shape, "min": min, "max": max, "mean": mean, "nan": nans})
        });
        let results = json!({
            "device": session.device().to_string(),
            "device_name": session.device_name(),
            "compile_ms": milliseconds(compile_time),
            "run_ms": milliseconds(run_time),
            "outputs": outputs.collect::<Vec<_>>(),
        });
        return Ok(format!("{results:#}"));
    }
    let mut rows = vec![["output", "type", "min", "max", "mean", "first values"].map(String::from).to_vec()];
    for (name, tensor, Summary { min, max, mean, nans }) in summaries {
        let mut row = vec![name.into(), format!("{tensor:?}")];
        row.extend([min, max, mean].map(|x| if tensor.len() == nans { "-".into() } else { number(x) }));
        row.push(first_values(tensor)?);
        row.extend((nans > 0).then(|| format!("({nans} NaN)")));
        rows.push(row);
    }
    let (device, run_time, compile_time) = (described(session), time(run_time), time(compile_time));
    let heading =
        format!("device  {device}\ntime    {run_time} for the first run, after {compile_time} to compile");
    Ok(format!("{heading}\n\n{}", table(rows, &[2, 3, 4])))
}

/// Statistics of a tensor's elements, taken over those that are not NaN.
struct Summary {
    min: f64,
    max: f64,
    mean: f64,
    nans: usize,
}

impl Summary {
    fn of(tensor: &Tensor) -> Result<Self> {
        Ok(match tensor.values::<f32>() {
            Ok(values) => Self::over(values.iter().map(|&value| value.into())),
            Err(_) => Self::over(tensor.iter_f64()?),
        })
    }

    fn over(values: impl ExactSizeIterator<Item = f64>) -> Self {
        let count = values.len();
        let (mut min, mut max, mut sum, mut nans) = (f64::INFINITY, f64::NEG_INFINITY, 0.0, 0);
        for value in values {
            if value.is_nan() {
                nans += 1;
            } else {
                (min, max, sum) = (min.min(value), max.max(value), sum + value);
            }
        }
        Self { min, max, mean: sum / (count - nans) as f64, nans }
    }
}

fn first_values(tensor: &Tensor) -> Result<String> {
    const SHOWN: usize = 4;
    let values =
        tensor.iter_f64()?.take(SHOWN).map(number).chain((tensor.len() > SHOWN).then(|| "...".into()));
    Ok(values.collect::<Vec<_>>().join(" "))
}
