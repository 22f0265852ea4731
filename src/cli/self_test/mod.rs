//! `doctor --self-test`: every kind of kernel, at every precision, against the float64 reference.

mod cases;
mod overlap;

use indexmap::{IndexMap, IndexSet};

use self::cases::{CASES, Case};
use super::arguments::Machine;
use super::comparison::Comparison;
use super::run::described;
use super::terminal::table;
use crate::{
    Cudnn, DType, Device, Graph, Model, Precision, Result, Session, SessionOptions, Shapes, progress,
};

pub struct Outcome {
    pub case: &'static str,
    pub precision: String,
    pub fault: Option<String>,
}

/// The device in words, and how each check went.
pub fn run(machine: &Machine) -> Result<(String, Vec<Outcome>)> {
    let session = machine.open(&model(&CASES[0], DType::F32)?, &machine.options())?;
    let (device, options) = (described(&session), machine.options().device(session.device()));
    let mut outcomes = Vec::new();
    let bar = progress::counter("checking", CASES.len());
    for case in bar.wrap_iter(CASES.iter()) {
        bar.set_message(case.name);
        for &(dtype, precision) in case.precisions {
            let checked = check(case, &model(case, dtype)?, options.clone().precision(precision));
            outcomes.push(Outcome {
                case: case.name,
                precision: precision.as_ref().map_or(dtype.to_string(), Precision::to_string),
                fault: checked.unwrap_or_else(|error| Some(error.to_string())),
            });
        }
    }
    if session.device() != Device::Cpu {
        outcomes.push(Outcome {
            case: "overlapping launches",
            precision: overlap::DTYPE.to_string(),
            fault: overlap::check(&options).unwrap_or_else(|error| Some(error.to_string())),
        });
    }
    Ok((device, outcomes))
}

fn model(case: &Case, dtype: DType) -> Result<Model> {
    let graph = Graph::new();
    graph.output("y", &(case.build)(&graph, dtype)?);
    Ok(graph.build()?.with_gradients(case.gradients))
}

fn check(case: &Case, model: &Model, options: SessionOptions) -> Result<Option<String>> {
    // Each with the library that it is there for, if any.
    let mut sessions = vec![(Session::with_options(model, &options)?, None)];
    if options.device != Device::Cpu {
        if case.kind.starts_with("attention") {
            sessions.push((Session::with_options(model, &options.clone().cudnn(Cudnn::All))?, Some("cudnn")));
        }
        // This reaches the large tiles with small problems, and the kernels that stand in for cuDNN.
        let own_kernels = SessionOptions { multiprocessors: Some(1), ..options.cudnn(Cudnn::Off) };
        sessions.push((Session::with_options(model, &own_kernels)?, None));
    }
    for (seed, sizes) in (0..).zip(case.sizes) {
        let dims = model.dims().into_iter().zip(*sizes);
        let shapes = dims.fold(Shapes::new(), |shapes, ((name, _), &size)| shapes.dim(name, size));
        let plan = sessions[0].0.plan(&shapes)?;
        if plan.count(case.kind) == 0 {
            return Ok(Some(format!("the plan has no {} step", case.kind)));
        }
        let inputs = plan.random_inputs(seed)?;
        let expected = plan.reference(&inputs)?;
        let mut tried = Vec::new();
        for (session, library) in &sessions {
            let choices = session.kernel_choices(&shapes)?;
            let is_declined = library.is_some_and(|name| choices.iter().all(|choice| choice.name != name));
            if is_declined || tried.contains(&choices) {
                continue;
            }
            // The first size runs as a graph, and other kernels a launch at a time.
            if seed == 0 {
                session.prepare(&shapes)?;
            }
            let outputs = session.run(&inputs)?;
            for (name, expected) in &expected {
                let comparison = Comparison::new(&outputs[name], expected, plan.tolerance(), None)?;
                if let Some(fault) = comparison.fault(expected.shape()) {
                    let kernels =
                        choices.iter().map(|choice| format!("; {}: {}", choice.name, choice.reason));
                    return Ok(Some(format!(
                        "`{name}` at {:?}: {fault}{}",
                        plan.dims(),
                        kernels.collect::<String>()
                    )));
                }
            }
            tried.push(choices);
        }
    }
    Ok(None)
}

pub fn to_text(device: &str, outcomes: &[Outcome]) -> String {
    let columns: IndexSet<String> = outcomes.iter().map(|outcome| outcome.precision.clone()).collect();
    let mut rows = IndexMap::from([("", columns.iter().cloned().collect::<Vec<_>>())]);
    for Outcome { case, precision, fault } in outcomes {
        let row = rows.entry(case).or_insert_with(|| vec!["-".into(); columns.len()]);
        for (cell, _) in row.iter_mut().zip(&columns).filter(|(_, column)| *column == precision) {
            *cell = if fault.is_some() { "FAILED" } else { "ok" }.into();
        }
    }
    let table = table(rows.into_iter().map(|(case, cells)| [vec![case.into()], cells].concat()), &[]);
    let failed = outcomes.iter().filter(|outcome| outcome.fault.is_some()).count();
    format!("{table}\nself-test on {device}: {} passed, {failed} failed", outcomes.len() - failed)
}
