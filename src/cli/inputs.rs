//! From the options to a model, its sizes and its inputs.

use std::path::{Path, PathBuf};

use einfuse_onnx::Access;
use indexmap::IndexMap;

use super::arguments::Problem;
use super::terminal::note;
use crate::files::{self, Entries};
use crate::model::local_file;
use crate::{DType, Error, Model, Plan, Port, Result, SEED_INPUT, Shapes, Tensor, Tensors};

pub struct Loaded {
    pub model: Model,
    /// Where the model was read from.
    pub file: PathBuf,
    pub shapes: Shapes,
    /// `None` without `--input`.
    pub inputs: Option<Tensors>,
}

impl Problem {
    pub fn load(&self, access: Access) -> Result<Loaded> {
        let (file, outputs) =
            (local_file(&self.model)?, (!self.select.is_empty()).then_some(&self.select[..]));
        let model = Model::open(&file, outputs, access)?.with_gradients(&self.grad);
        let names: Vec<&str> = model.inputs().iter().map(|input| input.name.as_str()).collect();
        let inputs = fitted(&model, read(&self.inputs, &names)?)?;
        let shapes = self.dims.iter().fold(Shapes::new(), |shapes, (name, size)| shapes.dim(name, *size));
        let shapes = self.shapes.iter().fold(shapes, |shapes, (name, shape)| shapes.shape(name, &shape[..]));
        Ok(Loaded {
            shapes: shapes.inputs(&inputs),
            inputs: (!self.inputs.is_empty()).then_some(inputs),
            model,
            file,
        })
    }
}

/// The tensors of several files. An `.npy` file needs no name if only one is `expected`.
pub fn read(files: &[PathBuf], expected: &[&str]) -> Result<Entries> {
    let mut all = IndexMap::new();
    for file in files {
        for (name, tensor) in read_one(file, expected)? {
            if all.insert(name.clone(), tensor).is_some() {
                let message = format!("{}: an earlier file also holds `{name}`", file.display());
                return Err(Error::InvalidTensor(message));
            }
        }
    }
    Ok(all.into_iter().collect())
}

fn read_one(file: &Path, expected: &[&str]) -> Result<Entries> {
    let is_npy =
        |file: &Path| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"));
    let named = file.to_str().and_then(|text| text.split_once('=')).filter(|_| !file.exists());
    let (name, file) = match (named, expected) {
        (Some((name, path)), _) if is_npy(file) || expected.contains(&name) => (name, Path::new(path)),
        _ if !is_npy(file) => return files::entries(file),
        (_, [only]) => (*only, file),
        _ => {
            let (file, names) = (file.display(), expected.join(", "));
            let message = format!("{file} holds no name: write NAME={file}, where NAME is one of {names}");
            return Err(Error::InvalidOption(message));
        }
    };
    Ok(vec![(name.into(), Ok(Tensor::load(file)?))])
}

/// Converts types where that is plain, and sets aside tensors that cannot be misnamed inputs.
fn fitted(model: &Model, given: Entries) -> Result<Tensors> {
    let is_complete = given.iter().filter(|(name, _)| model.has_input(name)).count() == model.inputs().len();
    let (mut inputs, mut unused) = (Tensors::new(), Vec::new());
    for (name, tensor) in given {
        match model.position(&name) {
            Ok(position) => {
                let tensor = converted(&name, tensor?, model.inputs()[position].dtype)?;
                inputs.insert(name, tensor);
            }
            Err(_) if model.takes_further(&name) => drop(inputs.insert(name, tensor?)),
            Err(_) if is_complete => unused.push(format!("`{name}`")),
            Err(error) => return Err(tensor.err().unwrap_or(error)),
        }
    }
    if !unused.is_empty() {
        note(format_args!("ignoring {}, which the model does not take", unused.join(", ")));
    }
    Ok(inputs)
}

/// Readies the inputs that only the plan knows of. Dropout's seed is fixed, so that the reference can share it.
pub fn fitted_to_plan(plan: &Plan, mut inputs: Tensors, seed: u64) -> Result<Tensors> {
    for Port { name, dtype, .. } in plan.inputs() {
        let drawn = || (name == SEED_INPUT).then(|| Tensor::scalar(fastrand::Rng::with_seed(seed).u64(..)));
        if let Some(tensor) = inputs.get(&name).cloned().or_else(drawn) {
            inputs.insert(&name, converted(&name, tensor, dtype)?);
        }
    }
    Ok(inputs)
}

/// Floats may round, but not overflow. Integers and booleans must keep their values.
fn converted(name: &str, tensor: Tensor, to: DType) -> Result<Tensor> {
    let from = tensor.dtype();
    if from == to || from.is_float() != to.is_float() {
        return Ok(tensor);
    }
    let converted = tensor.cast(to)?;
    let changed = |&(old, new): &(f64, f64)| {
        if to.is_float() { old.is_finite() != new.is_finite() } else { old != new }
    };
    if let Some((value, _)) = tensor.iter_f64()?.zip(converted.iter_f64()?).find(changed) {
        let value = super::terminal::number(value);
        return Err(Error::InvalidTensor(format!(
            "input `{name}` must be {to}, but is {from} and holds {value}, which {to} cannot"
        )));
    }
    note(format_args!("converted input `{name}` from {from} to {to}"));
    Ok(converted)
}
