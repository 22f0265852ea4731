//! Models: what to compute, at any size and on any device.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use einfuse_ir::{Cuts, Request, Signature, Source, limits};
use einfuse_onnx::Access;
use einfuse_onnx::program::Program;
use einfuse_plan::{Sizes, Symbol};
use indexmap::IndexSet;

use crate::plan::{Compiled, Part};
use crate::{CompileOptions, DType, Dim, Error, Graph, Plan, Result, Session, Shapes, SplitPlan, Tensor};

/// No plan is specialised on a longer input, so no longer one is fetched from a GPU to make a plan.
pub(crate) const LONGEST_FIXED_INPUT: usize = limits::FIXED_INPUT.most;

/// A computation from named tensors to named tensors. Clones share its weights.
///
/// ```
/// use einfuse::{CompileOptions, Model, Shapes, Target};
///
/// let model = Model::from_ein(
///     "dim n, d = 64
///      input Q, K, V: f32[n, d]
///      index i, j < n, e, f < d
///      S[i, j] = sum(e) Q[i, e] * K[j, e]
///      output O[i, f] = sum(j) exp(S[i, j] - logsumexp(j) S[i, j]) * V[j, f]",
/// )?;
/// let plan = model.compile(&Shapes::new().dim("n", 1024), &CompileOptions::new().target(Target::Cuda(90)))?;
/// assert_eq!((plan.steps().len(), plan.count("attention")), (1, 1));
/// # Ok::<(), einfuse::Error>(())
/// ```
#[derive(Clone)]
pub struct Model(Arc<Shared>);

#[derive(Clone)]
struct Shared {
    source: Arc<dyn Source>,
    /// The source again, if it is one whose inner tensors can be made outputs.
    onnx: Option<Arc<einfuse_onnx::Model>>,
    /// That source as stages, made when a run first needs them.
    program: Arc<OnceLock<einfuse_ir::Result<Program>>>,
    inputs: Vec<Input>,
    outputs: Vec<String>,
    positions: HashMap<String, usize>,
    /// The inputs and weights whose gradients are wanted.
    gradients: Vec<String>,
    /// Whether another framework runs its plans. Then one of those may turn out to have none.
    is_foreign: bool,
    /// Inputs, each with the output that takes its memory, and whether they are a state.
    in_place: (Vec<(Symbol, Symbol)>, bool),
    /// How many of dropout's random streams its graphs have taken.
    streams: u64,
}

/// An input, as a model declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Input {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The length of each axis. One that the model leaves open and unnamed has a name made for it.
    pub shape: Vec<Dim>,
}

impl Model {
    /// Reads an `.onnx` or `.ein` file. The model stays as it was read, whatever then becomes of its files.
    ///
    /// `hf:OWNER/NAME[@REVISION][/FILE]` names a model on the Hugging Face Hub, which is downloaded to its
    /// standard cache.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::open(&local_file(path.as_ref())?, None, Access::Snapshot)
    }

    /// [`load`](Self::load) and [`select_outputs`](Self::select_outputs) at once, which also reads an ONNX model
    /// that einfuse cannot run whole, if these outputs do not need the operators that it lacks.
    pub fn load_outputs(
        path: impl AsRef<Path>,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        let names: Vec<String> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        Self::open(&local_file(path.as_ref())?, Some(&names), Access::Snapshot)
    }

    /// Reads an ONNX model that holds its own weights, sharing them with `bytes`.
    pub fn from_onnx(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        Self::of_onnx(einfuse_onnx::Model::from_bytes(Bytes::from_owner(bytes), None))
    }

    /// Reads a program in `.ein` index notation.
    pub fn from_ein(program: &str) -> Result<Self> {
        Self::parse("<program>", program.as_bytes())
    }

    /// The inputs, in the model's order.
    pub fn inputs(&self) -> &[Input] {
        &self.0.inputs
    }

    /// The names of the outputs, in the model's order. Their shapes depend on the sizes: see [`Plan::outputs`].
    pub fn outputs(&self) -> &[String] {
        &self.0.outputs
    }

    /// The named dimensions, each with the model's own value for it, if it has one.
    pub fn dims(&self) -> Vec<(String, Option<usize>)> {
        let dims = self.signature().dims.iter();
        dims.map(|(name, size)| (name.to_string(), size.map(|size| size as usize))).collect()
    }

    /// The same model with only these outputs, which in an ONNX model may be any of its tensors. Work that they
    /// do not need is dropped from its plans. Ask for gradients afterwards.
    pub fn select_outputs(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        if let Some(onnx) = &self.0.onnx {
            return Self::of_onnx(einfuse_onnx::Model::clone(onnx).with_outputs(&Vec::from_iter(names)));
        }
        let graph = self.extend();
        for name in names {
            graph.output(name.as_ref(), &graph.value(name.as_ref())?);
        }
        graph.build_unchecked()
    }

    /// The same model, also giving the gradients of these inputs or weights.
    ///
    /// It takes an input `grad_output.Y` for each float output `Y`, which for a scalar is 1 unless given, and
    /// gives an output `grad.A` for each name `A`. A weight named here becomes an input that need not be given.
    /// A name that is unknown, or that has no gradient, is an error when a plan is made.
    ///
    /// ```
    /// use einfuse::{Model, Session, Tensor};
    ///
    /// let model = Model::from_ein("input X: f32[2]\nindex i < 2\noutput loss = sum(i) X[i] * X[i]")?;
    /// let session = Session::new(&model.with_gradients(["X"]))?;
    /// let outputs = session.run([("X", Tensor::new([2], vec![3.0_f32, -1.0])?)])?;
    /// assert_eq!(*outputs["grad.X"].values::<f32>()?, [6.0, -2.0]);
    /// # Ok::<(), einfuse::Error>(())
    /// ```
    #[must_use]
    pub fn with_gradients(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let names: IndexSet<String> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        let mut shared = Shared::clone(&self.0);
        shared.outputs.truncate(self.signature().outputs.len());
        shared.outputs.extend(names.iter().map(|name| format!("grad.{name}")));
        shared.gradients = names.into_iter().collect();
        Self(Arc::new(shared))
    }

    /// The same model for another framework: one plan, which leaves out a gradient that no output gives rise to.
    pub(crate) fn foreign(&self) -> Self {
        Self(Arc::new(Shared { is_foreign: true, ..Shared::clone(&self.0) }))
    }

    /// The same model, whose plans write each of these outputs over the input before it.
    pub(crate) fn with_in_place(&self, pairs: &[(String, String)], is_state: bool) -> Self {
        let pairs = pairs.iter().map(|(input, output)| (Symbol::new(input), Symbol::new(output)));
        Self(Arc::new(Shared { in_place: (pairs.collect(), is_state), ..Shared::clone(&self.0) }))
    }

    /// For two forms of one model: whether they have the same outputs in place, and so can share plans.
    pub(crate) fn writes_like(&self, other: &Self) -> bool {
        self.0.in_place == other.0.in_place
    }

    /// The names that were given to [`with_gradients`](Self::with_gradients).
    pub fn gradients(&self) -> &[String] {
        &self.0.gradients
    }

    /// A graph that starts with this model: it has the same inputs, and no outputs or gradients yet.
    /// [`Graph::value`] gives the model's inputs and outputs to build on.
    pub fn extend(&self) -> Graph {
        Graph::extending(self)
    }

    /// Makes a plan to inspect. It needs no device, and computes nothing from the weights, unless the model's
    /// lengths or control flow depend on data. Such a model is run on the CPU to find its stages: on the example
    /// inputs, and on random ones for the rest.
    pub fn compile(&self, shapes: &Shapes, options: &CompileOptions) -> Result<Plan> {
        if let Some((mut sizes, inputs)) = self.unless_hints(shapes.bind(self, &[]))?
            && let Some(compiled) = self.compile_for(&mut sizes, &inputs, options, Passes::Together)?
        {
            return Ok(Plan::new(Part::new(Arc::new(compiled), sizes)));
        }
        Session::compile_program(self, shapes, options)
    }

    /// As [`compile`](Self::compile), but for the two plans that [`Session::forward`](crate::Session::forward)
    /// and [`Session::backward`](crate::Session::backward) run.
    pub fn compile_split(&self, shapes: &Shapes, options: &CompileOptions) -> Result<SplitPlan> {
        let (mut sizes, inputs) = shapes.bind(self, &[])?;
        let compiled = self.compile_for(&mut sizes, &inputs, options, Passes::Apart)?;
        SplitPlan::new(compiled.ok_or_else(Error::no_gradients)?, sizes)
    }

    pub(crate) fn open(path: &Path, outputs: Option<&[String]>, access: Access) -> Result<Self> {
        if !is_ein(path)? {
            return Self::of_onnx(einfuse_onnx::Model::open_with(path, outputs, access));
        }
        let (mut contents, enough) = (Vec::new(), einfuse_ein::limits::BYTES.most as u64 + 1);
        let read = File::open(path).and_then(|file| file.take(enough).read_to_end(&mut contents));
        read.map_err(Error::io(path))?;
        let model = Self::parse(&path.to_string_lossy(), &contents)?;
        match outputs {
            Some(names) => model.select_outputs(names),
            None => Ok(model),
        }
    }

    fn parse(path: &str, contents: &[u8]) -> Result<Self> {
        Ok(Self::new(Arc::new(einfuse_ein::Program::parse(path, contents).map_err(Error::from_ir)?), None, 0))
    }

    pub(crate) fn of_onnx(model: einfuse_ir::Result<einfuse_onnx::Model>) -> Result<Self> {
        let model = Arc::new(model.map_err(Error::from_ir)?);
        Ok(Self::new(model.clone(), Some(model), 0))
    }

    pub(crate) fn new(source: Arc<dyn Source>, onnx: Option<Arc<einfuse_onnx::Model>>, streams: u64) -> Self {
        let signature = source.signature();
        let inputs = signature.inputs.iter().map(|input| Input {
            name: input.name.to_string(),
            dtype: input.dtype,
            shape: input.shape.iter().cloned().map(Dim).collect(),
        });
        let inputs: Vec<Input> = inputs.collect();
        let positions =
            inputs.iter().enumerate().map(|(position, input)| (input.name.clone(), position)).collect();
        let outputs = signature.outputs.iter().map(ToString::to_string).collect();
        Self(Arc::new(Shared {
            source,
            onnx,
            program: Arc::default(),
            inputs,
            outputs,
            positions,
            gradients: Vec::new(),
            is_foreign: false,
            in_place: Default::default(),
            streams,
        }))
    }

    pub(crate) fn streams(&self) -> u64 {
        self.0.streams
    }

    pub(crate) fn onnx(&self) -> Option<&einfuse_onnx::Model> {
        self.0.onnx.as_deref()
    }

    pub(crate) fn source(&self) -> &dyn Source {
        &*self.0.source
    }

    pub(crate) fn signature(&self) -> &Signature {
        self.0.source.signature()
    }

    /// Gradients are taken of one straight graph, and another framework runs one straight plan.
    pub(crate) fn cuts(&self) -> Cuts {
        if self.0.onnx.is_some() && self.gradients().is_empty() && !self.0.is_foreign {
            Cuts::ForData
        } else {
            Cuts::Never
        }
    }

    pub(crate) fn program(&self) -> Result<&Program> {
        let onnx = self.onnx().expect("only an ONNX model is cut");
        self.0.program.get_or_init(|| onnx.program()).as_ref().map_err(|error| Error::from_ir(error.clone()))
    }

    /// `None` if inputs differ on a named dimension. In ONNX that name is only a hint, and a program does without it.
    pub(crate) fn unless_hints<T>(&self, bound: Result<T>) -> Result<Option<T>> {
        match bound {
            Err(Error::DimensionConflict { .. }) if self.cuts() != Cuts::Never => Ok(None),
            bound => bound.map(Some),
        }
    }

    /// `None` if the model must run as a program. The sizes gain those of the plan's own dimensions.
    pub(crate) fn compile_for(
        &self,
        sizes: &mut Sizes,
        inputs: &[(usize, &Tensor)],
        options: &CompileOptions,
        passes: Passes,
    ) -> Result<Option<Compiled>> {
        let at_hand = inputs.iter().filter(|(_, x)| x.len() <= LONGEST_FIXED_INPUT);
        let values = at_hand
            .map(|&(position, x)| Ok((self.signature().inputs[position].name, x.on_host()?.into_owned())));
        let (values, (in_place, is_state)) = (values.collect::<Result<_>>()?, self.0.in_place.clone());
        let cuts = self.cuts();
        let request =
            Request { sizes: sizes.clone(), values, in_place, is_state, cuts, ..Request::default() };
        let mut options = options.resolved()?;
        options.allow_unused = self.0.is_foreign;
        match Compiled::new(self, &request, options, passes, |request| {
            einfuse_ir::build(self.source(), request)
        }) {
            Ok(compiled) => {
                sizes.clone_from(&compiled.inner.sizes);
                Ok(Some(compiled))
            }
            Err(error) if matches!(error.root(), einfuse_ir::Error::NeedsRun(_)) => Ok(None),
            Err(error) => Err(Error::from_ir(error)),
        }
    }

    pub(crate) fn has_input(&self, name: &str) -> bool {
        self.0.positions.contains_key(name)
    }

    pub(crate) fn position(&self, name: &str) -> Result<usize> {
        let names = || self.inputs().iter().map(|input| &input.name);
        self.0.positions.get(name).copied().ok_or_else(|| Error::unknown("input", name, names()))
    }

    pub(crate) fn checked_position(&self, name: &str, tensor: &Tensor) -> Result<usize> {
        let position = self.position(name)?;
        let (expected, given) = (self.inputs()[position].dtype, tensor.dtype());
        if expected == given {
            Ok(position)
        } else {
            Err(Error::InputType { name: name.into(), expected, given })
        }
    }
}

/// Whether a model's gradients are computed in the same plan as its outputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Passes {
    Together,
    Apart,
}

/// The path itself, or for a name on the hub its file in the cache.
pub(crate) fn local_file(path: &Path) -> Result<PathBuf> {
    match path.to_str().and_then(|path| path.strip_prefix("hf:")) {
        #[cfg(feature = "hub")]
        Some(name) => crate::hub::fetch(name),
        #[cfg(not(feature = "hub"))]
        Some(name) => Err(Error::Unsupported(format!("hf:{name} needs einfuse's feature `hub`"))),
        None => Ok(path.into()),
    }
}

/// A model's own file, and those of its external data. A pipe cannot be read again to find them.
#[cfg(feature = "cli")]
pub(crate) fn files_of(model: &Path) -> Result<Vec<PathBuf>> {
    let mut files = vec![model.to_owned()];
    if model.is_file() && !is_ein(model)? {
        let locations = einfuse_onnx::external_files(model).map_err(Error::from_ir)?;
        files.extend(locations.iter().map(|location| model.with_file_name(location)));
    }
    Ok(files)
}

/// Whether a model's file is in index notation rather than ONNX.
fn is_ein(path: &Path) -> Result<bool> {
    if path.metadata().map_err(Error::io(path))?.is_dir() {
        return Err(Error::InvalidModel(format!(
            "{} is a folder, not an .onnx or .ein file",
            path.display()
        )));
    }
    match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("ein") => Ok(true),
        // A download cache may keep a model under a name with no extension.
        Some("onnx" | "") => Ok(false),
        _ => Err(Error::InvalidModel(format!("{} is not an .onnx or .ein file", path.display()))),
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("inputs", &self.inputs()).field("outputs", &self.outputs()).finish()
    }
}
