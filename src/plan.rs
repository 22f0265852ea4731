//! A compiled model, to inspect and to check.

use std::borrow::Borrow;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use einfuse_cpu::Processor;
use einfuse_cuda_kernels::Libraries;
use einfuse_ir::{Argument, limits};
use einfuse_plan::{Dim, LaunchSummary, Math, Sizes, Symbol};
use einfuse_runtime::{Language, Listing, check_room};
use indexmap::IndexSet;

use crate::feed::{Given, ports};
use crate::{DType, Error, Model, Port, Region, Result, Target, Tensor, Tensors, random, shapes};

/// What a model became for one target, shown at one set of sizes. It prints as `einfuse plan` does.
///
/// A [session's plan](crate::Session::plan) lists what that session launches. One from [`Model::compile`] lists what a
/// typical device of the target would, with cuBLASLt and cuDNN installed. That depends only on the model and the
/// options, so its text suits a snapshot test.
#[derive(Clone)]
pub struct Plan {
    compiled: Arc<Compiled>,
    /// The model's plan, or its backward plan.
    lowered: Arc<einfuse_plan::Plan>,
    sizes: Sizes,
    /// Made when it is first needed. It is an error if the sizes are past the kernels' limits.
    listing: OnceLock<einfuse_runtime::Result<Arc<Listing>>>,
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
    ];
}

impl Launch {
    fn new(&LaunchSummary { name, ref reason, floor_us, blocks, .. }: &LaunchSummary) -> Self {
        let floor = Duration::try_from_secs_f64(floor_us / 1e6).unwrap_or(Duration::MAX);
        Self { name, reason: reason.clone(), floor, blocks: blocks.map(i64::unsigned_abs) }
    }
}

impl Plan {
    pub(crate) fn new(compiled: Arc<Compiled>, sizes: Sizes) -> Self {
        Self { lowered: compiled.inner.plan.clone(), compiled, sizes, listing: OnceLock::new() }
    }

    pub(crate) fn loaded(
        compiled: Arc<Compiled>,
        lowered: Arc<einfuse_plan::Plan>,
        listing: Listing,
        sizes: Sizes,
    ) -> Self {
        Self { compiled, lowered, sizes, listing: Ok(Arc::new(listing)).into() }
    }

    /// What it was made for.
    pub fn target(&self) -> Target {
        Target::of(self.lowered.target)
    }

    /// The size of each named dimension, in order of name.
    pub fn dims(&self) -> Vec<(String, usize)> {
        // An input's negative value is a dimension only in name.
        self.sizes.iter().filter_map(|(name, size)| Some((name.to_string(), size.try_into().ok()?))).collect()
    }

    /// The model's inputs, then any that gradients or dropout add.
    pub fn inputs(&self) -> Vec<Port> {
        ports(&self.lowered, &self.lowered.inputs, &self.sizes)
    }

    /// The model's outputs, then any gradients.
    pub fn outputs(&self) -> Vec<Port> {
        ports(&self.lowered, &self.lowered.outputs, &self.sizes)
    }

    /// The weights whose gradients it gives, with the values that the model has for them.
    pub fn parameters(&self) -> Tensors {
        let parameters = self.compiled.inner.graph.parameters.iter();
        parameters.map(|(name, value)| (name.to_string(), Tensor::host(value.clone()))).collect()
    }

    /// The steps, in the order that they run. Work that is done once on the weights is not a step.
    pub fn steps(&self) -> Vec<Step> {
        let (plan, sizes) = (&self.lowered, &self.sizes);
        let steps = plan.steps.iter().zip(plan.kinds()).enumerate().map(|(position, (step, kind))| Step {
            kind,
            flops: step.flops(sizes),
            bytes: step.bytes(plan, sizes),
            sources: step.sources.iter().map(ToString::to_string).collect(),
            launches: self.launches().get(position).into_iter().flatten().map(Launch::new).collect(),
        });
        steps.collect()
    }

    /// How many steps are of one [kind](Step::KINDS), such as `"attention"`.
    pub fn count(&self, kind: &str) -> usize {
        self.lowered.kinds().into_iter().filter(|&other| other == kind).count()
    }

    /// The attentions, other folds, per-head products and convolutions that were recognised.
    pub fn regions(&self) -> Vec<Region> {
        self.compiled.inner.report.regions(&self.sizes)
    }

    /// The plan as `einfuse plan --format json` prints it.
    pub fn to_json(&self) -> String {
        format!("{:#}", self.lowered.to_json(&self.sizes, self.launches()))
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
        self.compiled.inner.report.to_text(&self.sizes)
    }

    /// The explanation as `einfuse explain --format json` prints it.
    pub fn explain_json(&self) -> String {
        format!("{:#}", self.compiled.inner.report.to_json(&self.sizes))
    }

    /// Inputs at the plan's sizes, the same for each `seed`. Floats are standard normal, indices lie within
    /// their tables, masks are all ones, and an input that decides a shape has the values that were planned for.
    /// Trained weights keep the model's values.
    pub fn random_inputs(&self, seed: u64) -> Result<Tensors> {
        random::inputs(&self.compiled.inner, &self.sizes, seed)
    }

    /// Runs the unfused model in a plain float64 interpreter: slow, but the meaning that every plan is held to.
    /// The inputs must have the plan's sizes, and for dropout include the seed. Float outputs are `f64`, whatever their declared type.
    pub fn reference(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    ) -> Result<Tensors> {
        let Compiled { model, inner, .. } = &*self.compiled;
        let given = Given::new(model, inputs)?;
        let mut dims = self.dims();
        dims.retain(|(name, _)| shapes::dimension(model.signature(), name).is_ok());
        shapes::bind(model.signature(), &dims, &given.shapes())?;
        if self.compiled.fit(&self.sizes, &given.by_position())?.as_ref() != Some(&self.sizes) {
            return Err(Error::InvalidTensor(
                "an input that decides a shape differs from the one planned for".into(),
            ));
        }
        let parameters = self.parameters();
        let inputs = given.complete(&inner.plan, &self.sizes, |name| Ok(parameters.get(name).cloned()))?;
        let named =
            inner.plan.inputs.iter().zip(&inputs).map(|(port, x)| Ok((port.name, x.on_host()?.into_owned())));
        let named: Vec<_> = named.collect::<Result<_>>()?;
        let purpose = "the float64 reference; check at smaller sizes, or against expected outputs";
        check_room(einfuse_ir::reference::peak_bytes(&inner.graph, &self.sizes), purpose)?;
        let outputs =
            einfuse_ir::reference::run(&inner.graph, &self.sizes, &named).map_err(Error::from_ir)?;
        Ok(outputs.into_iter().map(|(name, tensor)| (name.to_string(), Tensor::host(tensor))).collect())
    }

    /// The relative error to allow against the [`reference`](Self::reference), by the coarsest float type that
    /// the plan uses: 1e-9 for `f64`, 1e-4 for `f32`, 5e-3 for `tf32`, 1e-2 for `f16` and 6e-2 for `bf16`.
    pub fn tolerance(&self) -> f64 {
        let of_type = |dtype| match dtype {
            DType::Bf16 => 6e-2,
            DType::F16 => 1e-2,
            DType::F32 => 1e-4,
            _ => 1e-9,
        };
        let products = self.lowered.steps.iter().filter_map(|step| step.math());
        let graph = &self.compiled.inner.graph;
        let products = products.map(|math| if math == Math::Tf32 { 5e-3 } else { of_type(math.storage()) });
        products.chain(graph.live().into_iter().map(|id| of_type(graph[id].dtype))).fold(0.0, f64::max)
    }

    #[cfg(feature = "cli")]
    pub(crate) fn stopped_at_limit(&self) -> bool {
        self.compiled.inner.report.saturation.stopped_at_limit
    }

    #[cfg(feature = "cli")]
    pub(crate) fn picture(&self, title: &str) -> einfuse_picture::Picture<'_> {
        einfuse_picture::Picture::new(title, &self.compiled.inner, &self.sizes, self.launches())
    }

    /// Lists the launches for this machine's processor or libraries, rather than for typical ones.
    #[cfg(feature = "cli")]
    pub(crate) fn on_this_machine(self) -> Self {
        let listing = self.select(|| einfuse_cpu::Engine::new(0).processor(), einfuse_cuda::libraries);
        Self { listing: listing.into(), ..self }
    }

    pub(crate) fn listing(&self) -> Result<&Arc<Listing>> {
        let listing = self.listing.get_or_init(|| self.select(Processor::typical, Libraries::default));
        listing.as_ref().map_err(|error| error.clone().into())
    }

    /// By step, or empty if the plan cannot run.
    pub(crate) fn launches(&self) -> &[Vec<LaunchSummary>] {
        self.listing().map_or(&[], |listing| &listing.launches)
    }

    fn select(
        &self,
        processor: fn() -> Processor,
        libraries: fn() -> Libraries,
    ) -> einfuse_runtime::Result<Arc<Listing>> {
        let (plan, sizes) = (&self.lowered, &self.sizes);
        Ok(Arc::new(match self.target() {
            Target::Cpu => {
                Listing { launches: einfuse_cpu::select(plan, &processor(), sizes).summary(), code: None }
            }
            Target::Cuda(_) => einfuse_cuda::listing(plan, sizes, &libraries())?,
        }))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lowered.to_text_with(&self.sizes, self.launches()))
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = self.lowered.steps.len();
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
        let lowered = compiled.backward.as_ref().ok_or_else(Error::no_gradients)?.plan.clone();
        let forward = Plan::new(Arc::new(compiled), sizes);
        Ok(Self { backward: Plan { lowered, ..forward.clone() }, forward })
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

/// A plan before it is given sizes. Its inputs and outputs start with the model's own, in order.
pub(crate) struct Compiled {
    pub model: Model,
    pub inner: einfuse_compiler::Compiled,
    /// If there is one, `inner` is only the forward pass.
    pub backward: Option<einfuse_compiler::Backward>,
    /// The lengths of the model's tensors that depend on the sizes.
    pub lengths: IndexSet<Dim>,
}

impl Compiled {
    /// If it is right for these sizes, and for the inputs at these positions: the sizes with those of its own
    /// dimensions. An argument's are its values, and a capacity is the least that will do.
    pub fn fit(&self, sizes: &Sizes, inputs: &[(usize, &Tensor)]) -> Result<Option<Sizes>> {
        let (einfuse_compiler::Compiled { plan, graph, arguments, .. }, mut sizes) =
            (&self.inner, sizes.clone());
        let given =
            |name| inputs.iter().find(|(position, _)| graph.inputs[*position].name == name).map(|x| x.1);
        for Argument { input, dims } in arguments {
            let Some(given) = given(*input).filter(|given| given.len() == dims.len()) else {
                return Ok(None);
            };
            let Some(values) = Argument::sizes(&*given.on_host()?) else { return Ok(None) };
            dims.iter().zip(values).for_each(|(&name, size)| sizes.set(name, size));
        }
        for (capacity, _, filled) in plan.outputs.iter().filter_map(capacity) {
            sizes.set(capacity, filled.eval(&sizes));
        }
        if !plan.admits(&sizes) || self.backward.as_ref().is_some_and(|it| !it.plan.admits(&sizes)) {
            return Ok(None);
        }
        // Planning afresh then names the tensor that has grown too large.
        if self.lengths.iter().any(|len| limits::ELEMENTS.check(len.eval(&sizes)).is_err()) {
            return Ok(None);
        }
        for (name, fixed) in &graph.fixed_inputs {
            match given(*name) {
                Some(given) if given.shape() == fixed.shape() && *given.on_host()? == *fixed => {}
                _ => return Ok(None),
            }
        }
        Ok(Some(sizes))
    }
}

/// For an output that is appended to: the dimension that is its capacity, that axis, and how much of that a run leaves filled.
pub(crate) fn capacity(output: &einfuse_plan::Port) -> Option<(Symbol, usize, &Dim)> {
    let (axis, filled) = output.in_place.as_ref()?.filled.as_ref()?;
    Some((output.shape[*axis].symbols().next()?, *axis, filled))
}
