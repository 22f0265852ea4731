//! A compiled model, to inspect and to check.

mod compiled;
mod part;
mod program;

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use einfuse_plan::{LaunchSummary, Sizes};
use einfuse_runtime::{Language, Listing};

pub(crate) use self::compiled::{Compiled, capacity};
pub(crate) use self::part::Part;
pub(crate) use self::program::Outline;
use crate::feed::{Given, ports};
use crate::{Error, Port, Region, Result, Session, Target, Tensor, Tensors, random, shapes};

/// What a model became for one target, shown at one set of sizes. It prints as `einfuse plan` does.
///
/// A [session's plan](crate::Session::plan) lists what that session launches. One from [`Model::compile`] lists what a
/// typical device of the target would, with cuBLASLt and cuDNN installed. That depends only on the model and the
/// options, so its text suits a snapshot test.
///
/// A model whose lengths or control flow depend on data is a program of several stages. Its plan shows those that one
/// run reached, each once, at the sizes of that run.
#[derive(Clone)]
pub struct Plan {
    /// There is at least one, and only a program has more.
    parts: Vec<Part>,
    program: Option<Outline>,
}

/// One kernel or library call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// The kernel or library, such as `flash_attention` or `cublaslt`.
    pub name: &'static str,
    /// Why it was chosen, and what runs if it is declined.
    pub reason: String,
    /// The time that its arithmetic or its bytes take at the device's peak rates. It is not a measurement.
    pub floor: Duration,
    /// For one of einfuse's own kernels: its blocks on a GPU, or its tasks on the CPU.
    pub blocks: Option<u64>,
}

/// A fused part of a model, which is usually one launch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// One of [`Step::KINDS`].
    pub kind: &'static str,
    /// Floating-point operations.
    pub flops: u64,
    /// Bytes read and written.
    pub bytes: u64,
    /// The model's nodes whose work it does.
    pub sources: Vec<String>,
    /// What runs it, in order. There are none if the next step's launch does the work of both.
    pub launches: Vec<Launch>,
}

impl Step {
    /// Every kind of step. Later releases may add more.
    pub const KINDS: &[&str] = &[
        "attention",
        "attention_backward",
        "fold",
        "fold_backward",
        "head_matmul",
        "conv",
        "conv_backward",
        "matmul",
        "row",
        "pointwise",
        "scatter",
        "scan",
        "sort",
        "compaction",
        "suppression",
        "recurrence",
        "delta_rule",
        "grouped_matmul",
    ];
}

impl Launch {
    fn new(&LaunchSummary { name, ref reason, floor_us, blocks, .. }: &LaunchSummary) -> Self {
        let floor = Duration::try_from_secs_f64(floor_us / 1e6).unwrap_or(Duration::MAX);
        Self { name, reason: reason.clone(), floor, blocks: blocks.map(i64::unsigned_abs) }
    }
}

impl Plan {
    pub(crate) fn new(whole: Part) -> Self {
        Self { parts: vec![whole], program: None }
    }

    pub(crate) fn of_program(stages: Vec<Part>, outline: Outline) -> Self {
        Self { parts: stages, program: Some(outline) }
    }

    /// What it was made for.
    pub fn target(&self) -> Target {
        Target::of(self.parts[0].lowered.target)
    }

    /// The size of each named dimension, in order of name.
    pub fn dims(&self) -> Vec<(String, usize)> {
        let sizes: Sizes = self.parts.iter().rev().flat_map(|part| part.sizes.iter()).collect();
        // An input's negative value is a dimension only in name.
        sizes.iter().filter_map(|(name, size)| Some((name.to_string(), size.try_into().ok()?))).collect()
    }

    /// The model's inputs, then any that gradients or dropout add.
    pub fn inputs(&self) -> Vec<Port> {
        let Part { lowered, sizes, .. } = &self.parts[0];
        self.program
            .as_ref()
            .map_or_else(|| ports(lowered, &lowered.inputs, sizes), |program| program.inputs.clone())
    }

    /// The model's outputs, then any gradients.
    pub fn outputs(&self) -> Vec<Port> {
        let Part { lowered, sizes, .. } = &self.parts[0];
        self.program
            .as_ref()
            .map_or_else(|| ports(lowered, &lowered.outputs, sizes), |program| program.outputs.clone())
    }

    /// The weights whose gradients it gives, with the values that the model has for them.
    pub fn parameters(&self) -> Tensors {
        let parameters = self.parts[0].compiled.inner.graph.parameters.iter();
        parameters.map(|(name, value)| (name.to_string(), Tensor::host(value.clone()))).collect()
    }

    /// The steps, in the order that they run. Work that is done once on the weights is not a step.
    pub fn steps(&self) -> Vec<Step> {
        self.parts.iter().flat_map(Part::steps).collect()
    }

    /// How many steps are of one [kind](Step::KINDS), such as `"attention"`.
    pub fn count(&self, kind: &str) -> usize {
        self.parts.iter().flat_map(|part| part.lowered.kinds()).filter(|&other| other == kind).count()
    }

    /// The attentions, other folds, per-head products and convolutions that were recognised.
    pub fn regions(&self) -> Vec<Region> {
        self.parts.iter().flat_map(|part| part.compiled.inner.report.regions(&part.sizes)).collect()
    }

    /// The plan as `einfuse plan --format json` prints it.
    pub fn to_json(&self) -> String {
        let json = match (&self.program, &self.parts[0]) {
            (Some(outline), _) => program::plan_json(&self.parts, outline),
            (None, whole) => whole.lowered.to_json(&whole.sizes, whole.launches()),
        };
        format!("{json:#}")
    }

    /// The generated kernels as `einfuse plan --format cuda` prints them, each with its registers and spills if NVRTC
    /// is at hand. It is empty for the CPU, whose kernels are not generated.
    pub fn to_cuda(&self) -> Result<String> {
        Ok(self.listing()?.print(Language::Cuda)?)
    }

    /// As [`to_cuda`](Self::to_cuda), but compiled to PTX. It needs NVRTC, and no GPU.
    pub fn to_ptx(&self) -> Result<String> {
        Ok(self.listing()?.print(Language::Ptx)?)
    }

    /// For each candidate region, what it became and by which rules, or why it did not. A large intermediate that is
    /// stored and then only reduced is given with its size.
    pub fn explain(&self) -> String {
        self.text(|part| part.compiled.inner.report.to_text(&part.sizes))
    }

    /// The explanation as `einfuse explain --format json` prints it.
    pub fn explain_json(&self) -> String {
        let json = match (&self.program, &self.parts[0]) {
            (Some(_), _) => program::explanation_json(&self.parts),
            (None, whole) => whole.compiled.inner.report.to_json(&whole.sizes),
        };
        format!("{json:#}")
    }

    /// Inputs at the plan's sizes, the same for each `seed`. Floats are standard normal, indices lie within
    /// their tables, masks are all ones, and an input that decides a shape has the values that were planned for.
    /// Trained weights keep the model's values. For a program of several stages, every integer is 1.
    pub fn random_inputs(&self, seed: u64) -> Result<Tensors> {
        match &self.program {
            Some(program) => random::plain_inputs(&program.inputs, seed),
            None => random::inputs(&self.parts[0].compiled.inner, &self.parts[0].sizes, seed),
        }
    }

    /// Runs the unfused model in a plain float64 interpreter: slow, but the meaning that every plan is held to.
    /// The inputs must have the plan's sizes, and for dropout include the seed. Float outputs are `f64`, whatever their declared type.
    pub fn reference(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    ) -> Result<Tensors> {
        let Part { compiled, sizes, .. } = &self.parts[0];
        let Compiled { model, inner, .. } = &**compiled;
        let given = Given::new(model, inputs)?;
        if self.program.is_some() {
            return Session::program_reference(model, given);
        }
        let mut dims = self.dims();
        dims.retain(|(name, _)| shapes::dimension(model.signature(), name).is_ok());
        shapes::bind(model.signature(), &dims, &given.shapes())?;
        if compiled.fit(sizes, &given.by_position())?.as_ref() != Some(sizes) {
            return Err(Error::InvalidTensor(
                "an input that decides a shape differs from the one planned for".into(),
            ));
        }
        let parameters = self.parameters();
        let inputs = given.complete(&inner.plan, sizes, |name| Ok(parameters.get(name).cloned()))?;
        let names = inner.graph.outputs.iter().map(|output| output.name.to_string());
        Ok(names.zip(compiled.reference(sizes, &inputs)?).collect())
    }

    /// The relative error to allow against the [`reference`](Self::reference), by the coarsest float type that
    /// the plan uses: 1e-9 for `f64`, 1e-4 for `f32`, 5e-3 for `tf32`, 1e-2 for `f16` and 6e-2 for `bf16`.
    pub fn tolerance(&self) -> f64 {
        self.parts.iter().map(Part::tolerance).fold(0.0, f64::max)
    }

    pub(crate) fn listing(&self) -> Result<Arc<Listing>> {
        match self.program {
            Some(_) => program::listing(&self.parts).map(Arc::new),
            None => self.parts[0].listing().cloned(),
        }
    }

    fn text(&self, of_part: impl Fn(&Part) -> String) -> String {
        if self.program.is_some() { program::text(&self.parts, of_part) } else { of_part(&self.parts[0]) }
    }
}

#[cfg(feature = "cli")]
impl Plan {
    pub(crate) fn is_program(&self) -> bool {
        self.program.is_some()
    }

    /// One stage, as if it were a whole model.
    pub(crate) fn stage(&self, number: usize) -> Result<Self> {
        let last = self.parts.len() - 1;
        let missing =
            || Error::InvalidOption(format!("there is no stage {number}; the last is stage {last}"));
        self.parts.get(number).cloned().map(Self::new).ok_or_else(missing)
    }

    pub(crate) fn stopped_at_limit(&self) -> bool {
        self.parts.iter().any(|part| part.compiled.inner.report.saturation.stopped_at_limit)
    }

    pub(crate) fn picture(&self, title: &str) -> Result<einfuse_picture::Picture<'_>> {
        let [part] = &self.parts[..] else {
            return Err(Error::InvalidOption(format!(
                "the model runs in {} stages, and a picture shows one; choose it with --stage",
                self.parts.len()
            )));
        };
        Ok(einfuse_picture::Picture::new(title, &part.compiled.inner, &part.sizes, part.launches()))
    }

    /// Lists the launches for this machine's processor or libraries, rather than for typical ones.
    pub(crate) fn on_this_machine(self) -> Self {
        Self { parts: self.parts.into_iter().map(Part::on_this_machine).collect(), ..self }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text(|part| part.lowered.to_text_with(&part.sizes, part.launches())))
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps: usize = self.parts.iter().map(|part| part.lowered.steps.len()).sum();
        f.debug_struct("Plan").field("target", &self.target()).field("steps", &steps).finish_non_exhaustive()
    }
}

/// The forward and backward plans of a model with gradients. It prints as both.
#[derive(Clone)]
pub struct SplitPlan {
    forward: Plan,
    backward: Plan,
}

impl SplitPlan {
    pub(crate) fn new(compiled: Compiled, sizes: Sizes) -> Result<Self> {
        let forward = Part::new(Arc::new(compiled), sizes);
        let backward = forward.backward().ok_or_else(Error::no_gradients)?;
        Ok(Self { forward: Plan::new(forward), backward: Plan::new(backward) })
    }

    /// The forward plan. After the model's outputs come those that only the backward plan reads, `saved.N`.
    pub fn forward(&self) -> &Plan {
        &self.forward
    }

    /// What the backward plan reads: gradients of outputs, and inputs and outputs of the forward plan.
    pub fn backward_inputs(&self) -> Vec<Port> {
        self.backward.inputs()
    }

    /// The backward plan's steps.
    pub fn backward_steps(&self) -> Vec<Step> {
        self.backward.steps()
    }

    /// The backward plan, in the form of [`Plan::to_json`].
    pub fn backward_json(&self) -> String {
        self.backward.to_json()
    }
}

impl fmt::Display for SplitPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "forward {}\nbackward {}", self.forward, self.backward)
    }
}

impl fmt::Debug for SplitPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SplitPlan").field("forward", &self.forward).finish_non_exhaustive()
    }
}
