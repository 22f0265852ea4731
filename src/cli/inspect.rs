//! `plan` and `explain`.

use std::cmp::Ordering;
use std::str::FromStr;

use einfuse_onnx::Access;

use super::Report;
use super::arguments::{ExplainArguments, Format, Inspection, PlanArguments, PlanFormat};
use super::terminal::note;
use crate::{CompileOptions, Error, Plan, Result, Step, Target, progress};

pub fn plan(PlanArguments { inspection, expect, format }: &PlanArguments) -> Result<Report> {
    let plan = inspection.compile()?.on_this_machine();
    note_limit(&plan);
    if let Err(error) = plan.listing() {
        note(format_args!("no launches are listed, because {error}"));
    }
    let picture = || plan.picture(&inspection.problem.model.to_string_lossy());
    let results = match format {
        PlanFormat::Text => plan.to_string(),
        PlanFormat::Json => plan.to_json(),
        PlanFormat::Html => picture()?.to_html(),
        PlanFormat::Svg => picture()?.to_svg(),
        PlanFormat::Dot => picture()?.to_dot(),
        PlanFormat::Cuda | PlanFormat::Ptx if plan.target() == Target::Cpu => {
            return Err(Error::InvalidOption(
                "the CPU has no generated kernels; give a GPU's --target".into(),
            ));
        }
        PlanFormat::Cuda => progress::during("compiling", || plan.to_cuda())?,
        PlanFormat::Ptx => progress::during("compiling", || plan.to_ptx())?,
    };
    Ok(Report {
        results,
        failures: expect.iter().filter_map(|expectation| expectation.failure(&plan)).collect(),
    })
}

pub fn explain(ExplainArguments { inspection, format }: &ExplainArguments) -> Result<Report> {
    let plan = inspection.compile()?;
    Ok(Report::from(match format {
        Format::Text => plan.explain(),
        Format::Json => plan.explain_json(),
    }))
}

pub fn note_limit(plan: &Plan) {
    if plan.stopped_at_limit() {
        note("rewriting stopped at its limit: the plan is right, but may be less fused than it could be");
    }
}

impl Inspection {
    fn compile(&self) -> Result<Plan> {
        let loaded = self.problem.load(Access::InPlace)?;
        let options = CompileOptions::new().target(self.target).precision(self.problem.precision);
        let plan = progress::during("planning", || loaded.model.compile(&loaded.shapes, &options))?;
        self.stage.map_or_else(|| Ok(plan.clone()), |number| plan.stage(number))
    }
}

/// A condition on a count of steps, such as `attention=12`.
#[derive(Clone)]
pub struct Expectation {
    kind: String,
    relation: Relation,
    count: usize,
}

type Relation = (&'static str, fn(Ordering) -> bool);

const ALL_STEPS: &str = "steps";

/// Longer signs come before those that they contain.
const RELATIONS: [Relation; 6] = [
    ("<=", Ordering::is_le),
    (">=", Ordering::is_ge),
    ("==", Ordering::is_eq),
    ("=", Ordering::is_eq),
    ("<", Ordering::is_lt),
    (">", Ordering::is_gt),
];

impl Expectation {
    fn failure(&self, plan: &Plan) -> Option<String> {
        let Self { kind, relation: (sign, holds), count } = self;
        let found = if kind == ALL_STEPS { plan.steps().len() } else { plan.count(kind) };
        (!holds(found.cmp(count)))
            .then(|| format!("expected {kind}{sign}{count}, but the plan has {found}; `einfuse explain` says what was fused"))
    }
}

impl FromStr for Expectation {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = RELATIONS.into_iter().find_map(|relation| {
            let (kind, count) = text.split_once(relation.0)?;
            Some(Self { kind: kind.trim().into(), relation, count: count.trim().parse().ok()? })
        });
        let parsed =
            parsed.ok_or("expected a kind of step and a count, as in attention=12 or 'steps<=108'")?;
        if parsed.kind != ALL_STEPS && !Step::KINDS.contains(&parsed.kind.as_str()) {
            return Err(format!("`{}` is not one of {ALL_STEPS}, {}", parsed.kind, Step::KINDS.join(", ")));
        }
        Ok(parsed)
    }
}
