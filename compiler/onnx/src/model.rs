//! A model that has been read and checked.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use einfuse_core::Symbol;
use einfuse_ir::{Builder, Error, InputSpec, Result, Signature, Source, Value, ensure};
use prost::Message;

use crate::graph::{Function, OnnxGraph, Reader};
use crate::program::Program;
use crate::proto::ModelProto;
use crate::storage::{self, ExternalData};
use crate::{Access, Header, census, emit, signature, support};

/// An ONNX model. Its weights stay in mapped files, and are not read until they are needed.
#[derive(Clone)]
pub struct Model {
    signature: Signature,
    header: Arc<Header>,
    graph: Arc<OnnxGraph>,
    functions: Arc<[Function]>,
    /// The path is kept so that messages can name the file.
    file: Option<Arc<Path>>,
}

impl Model {
    /// Reads a file, and the external data beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path.as_ref(), None, Access::Snapshot)
    }

    /// As [`open`](Self::open) and then, if there are names, [`with_outputs`](Self::with_outputs), except that
    /// the rest of the model may use operators that cannot run.
    pub fn open_with(path: &Path, outputs: Option<&[String]>, access: Access) -> Result<Self> {
        Self::read_file(path, access)?.selected(outputs)
    }

    /// The first half of opening a file. [`selected`](Self::selected) or [`with_inputs`](Self::with_inputs) must follow.
    pub fn read_file(path: &Path, access: Access) -> Result<Self> {
        let model = decode(storage::read(path, access)?)
            .and_then(|proto| Self::read(proto, ExternalData::beside(path, access)))
            .map_err(|error| error.at(path.to_string_lossy()))?;
        Ok(Self { file: Some(path.into()), ..model })
    }

    /// Reads a model from memory. Its external data, if it has any, is in `folder`.
    pub fn from_bytes(bytes: impl Into<Bytes>, folder: Option<&Path>) -> Result<Self> {
        Self::read_bytes(bytes.into(), folder)?.selected(None)
    }

    /// As [`read_file`](Self::read_file), from memory.
    pub fn read_bytes(bytes: Bytes, folder: Option<&Path>) -> Result<Self> {
        Self::read(decode(bytes)?, folder.map(ExternalData::in_folder).unwrap_or_default())
    }

    /// The model as its file declares it, with these outputs if there are names.
    pub fn selected(self, outputs: Option<&[String]>) -> Result<Self> {
        if let Some(input) = self.header.inputs.iter().find(|input| input.shape.is_none()) {
            let error = Error::Unsupported("the model must declare its rank".into());
            return Err(self.placed(error.at(format!("input `{}`", input.name))));
        }
        match outputs {
            Some(names) => self.with_outputs(names),
            None => self.checked(),
        }
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The model with these inputs declared anew. One that is named after a weight takes its place. One whose
    /// rank is still not declared is a scalar.
    pub fn with_inputs(mut self, changed: Vec<InputSpec>) -> Result<Self> {
        let mut kept = std::mem::take(&mut self.signature.inputs);
        kept.retain(|old| changed.iter().all(|new| new.name != old.name));
        self.signature.dims.clear();
        for input in kept.into_iter().chain(changed) {
            signature::add_input(&mut self.signature, input)?;
        }
        self.checked()
    }

    /// The model with any of its tensors as the outputs. It keeps all its inputs.
    pub fn with_outputs(mut self, names: &[impl AsRef<str>]) -> Result<Self> {
        let OnnxGraph { inputs, weights, nodes, .. } = &*self.graph;
        self.signature.outputs = names.iter().map(|name| Symbol::new(name.as_ref())).collect();
        for name in &self.signature.outputs {
            let exists = inputs.contains(name)
                || weights.iter().any(|weight| weight.0 == *name)
                || nodes.iter().any(|node| node.outputs.contains(&Some(*name)));
            if !exists {
                return Err(self.placed(Error::Invalid(format!("the model has no tensor named `{name}`"))));
            }
        }
        self.checked()
    }

    /// The model as stages, for when it cannot be one graph.
    pub fn program(&self) -> Result<Program> {
        Program::new(&self.graph, &self.signature, self.functions.clone(), self.file.clone())
            .map_err(|error| self.placed(error))
    }

    fn read(proto: ModelProto, external: ExternalData) -> Result<Self> {
        let header = Arc::new(Header::new(&proto));
        let mut reader = Reader::new(external, proto.opset_import, &proto.functions);
        let functions = proto.functions.into_iter().map(|function| reader.function(function));
        let functions = functions.collect::<Result<_>>()?;
        let main = proto.graph.unwrap_or_default();
        let declared = main.input.clone();
        let graph = reader.graph(main)?.closed()?;
        let signature = signature::signature(&graph, &declared)?;
        Ok(Self { signature, header, graph: Arc::new(graph), functions, file: None })
    }

    fn checked(mut self) -> Result<Self> {
        let mut seen = rustc_hash::FxHashSet::default();
        self.signature.outputs.retain(|&name| seen.insert(name));
        let check = || {
            ensure!(!self.signature.outputs.is_empty(), "the model has no outputs");
            self.signature.check_limits()?;
            support::check(&self.graph, &self.signature.outputs, &self.functions)
        };
        check().map_err(|error| self.placed(error))?;
        Ok(self)
    }

    fn placed(&self, error: Error) -> Error {
        placed(self.file.as_deref(), error)
    }
}

pub(crate) fn placed(file: Option<&Path>, error: Error) -> Error {
    match (file, &error) {
        (None, _) | (_, Error::Restart | Error::NeedsValue(_)) => error,
        (Some(file), _) => error.at(file.to_string_lossy()),
    }
}

fn decode(bytes: Bytes) -> Result<ModelProto> {
    census::check(&bytes)?;
    let reason = match (ModelProto::decode(bytes.clone()), storage::impostor(&bytes)) {
        (Ok(proto), _) if proto.graph.is_some() => return Ok(proto),
        (_, Some(impostor)) => format!("it is {impostor}"),
        (Ok(_), None) => "it holds no graph".into(),
        (Err(error), None) => {
            format!("it is cut short, damaged or of another format ({error}); fetch or export it again")
        }
    };
    Err(Error::Invalid(format!("this is not an ONNX model: {reason}")))
}

impl Source for Model {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn emit(&self, builder: &mut Builder, inputs: &[Value]) -> Result<Vec<Value>> {
        emit::model(builder, &self.graph, &self.functions, &self.signature, inputs)
            .map_err(|error| self.placed(error))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("signature", &self.signature).finish_non_exhaustive()
    }
}
