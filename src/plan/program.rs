//! How the stages of a program are shown as one plan.

use std::sync::Arc;

use einfuse_runtime::{GeneratedCode, Language, Listing};
use serde_json::{Value, json};

use super::Part;
use crate::{Port, Result};

/// A program's inputs and outputs in one run.
#[derive(Clone)]
pub(crate) struct Outline {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

/// Each stage's own text, under a heading that says how often it ran and why it ends.
pub(super) fn text(parts: &[Part], own: impl Fn(&Part) -> String) -> String {
    let stages = parts.iter().enumerate().map(|(number, part)| {
        let runs = if part.runs > 1 { format!(", run {} times", part.runs) } else { String::new() };
        let reason = part.reason.iter().map(|reason| format!(", up to {}", reason.replace('\n', "\\n")));
        format!("stage {number}{runs}{}\n{}", reason.collect::<String>(), own(part))
    });
    stages.collect::<Vec<_>>().join("\n")
}

/// The fields of one plan, over all the stages, and a list of those.
pub(super) fn plan_json(parts: &[Part], outline: &Outline) -> Value {
    let plans: Vec<Value> =
        parts.iter().map(|part| part.lowered.to_json(&part.sizes, part.launches())).collect();
    let ports = |ports: &[Port]| -> Value {
        ports
            .iter()
            .map(|port| json!({"name": port.name, "dtype": port.dtype.name(), "shape": port.shape}))
            .collect()
    };
    let stages = parts.iter().zip(&plans).map(|(part, plan)| {
        let mut stage = json!({"runs": part.runs, "reason": part.reason, "steps": part.lowered.steps.len()});
        ["dims", "guards", "inputs", "outputs"]
            .into_iter()
            .for_each(|field| stage[field] = plan[field].clone());
        stage
    });
    let mut whole = joined(&plans, &["steps", "buffers"]);
    whole["arena_bytes"] = plans.iter().filter_map(|plan| plan["arena_bytes"].as_u64()).max().into();
    (whole["inputs"], whole["outputs"]) = (ports(&outline.inputs), ports(&outline.outputs));
    whole["stages"] = stages.collect();
    whole
}

pub(super) fn explanation_json(parts: &[Part]) -> Value {
    let mut first_step = 0;
    let reports = parts.iter().map(|part| {
        let mut report = part.compiled.inner.report.to_json(&part.sizes);
        let regions = report["fused"].as_array_mut().into_iter().flatten();
        for step in regions.filter_map(|region| region["steps"].as_array_mut()).flatten() {
            *step = step.as_u64().map(|step| step + first_step).into();
        }
        first_step += part.lowered.steps.len() as u64;
        report
    });
    joined(&reports.collect::<Vec<_>>(), &["fused", "unfused", "found", "notes"])
}

/// The first object, with these lists taken from them all. An entry that is an object is told its stage.
fn joined(objects: &[Value], lists: &[&str]) -> Value {
    let mut whole = objects[0].clone();
    for &list in lists {
        let entries = objects.iter().enumerate().flat_map(|(stage, object)| {
            object[list].as_array().into_iter().flatten().cloned().map(move |mut entry| {
                entry.as_object_mut().map(|fields| fields.insert("stage".into(), stage.into()));
                entry
            })
        });
        whole[list] = entries.collect();
    }
    whole
}

pub(super) fn listing(parts: &[Part]) -> Result<Listing> {
    let stages: Vec<_> = parts.iter().map(|part| part.listing().cloned()).collect::<Result<_>>()?;
    let launches = stages.iter().flat_map(|stage| stage.launches.clone()).collect();
    Ok(Listing { launches, code: Some(Box::new(StagedCode(stages))) })
}

struct StagedCode(Vec<Arc<Listing>>);

impl GeneratedCode for StagedCode {
    fn print(&self, language: Language) -> einfuse_runtime::Result<String> {
        self.0.iter().map(|stage| stage.print(language)).collect()
    }
}
