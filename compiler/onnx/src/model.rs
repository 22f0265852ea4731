//! A model that has been read and checked.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use einfuse_core::Symbol;
use einfuse_ir::{Builder, Error, Result, Signature, Source, Value, ensure};
use prost::Message;

use crate::graph::{Function, OnnxGraph, Reader};
use crate::proto::ModelProto;
use crate::storage::{self, ExternalData};
use crate::{Access, census, emit, signature, support};

/// An ONNX model. Its weights stay in mapped files, and are not read until they are needed.
#[derive(Clone)]
pub struct Model {
    signature: Signature,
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
        let model = decode(storage::read(path, access)?)
            .and_then(|proto| Self::read(proto, ExternalData::beside(path, access)))
            .map_err(|error| error.at(path.to_string_lossy()))?;
        let model = Self { file: Some(path.into()), ..model };
        match outputs {
            Some(names) => model.with_outputs(names),
            None => model.checked(),
        }
    }

    /// Reads a model from memory. Its external data, if it has any, is in `folder`.
    pub fn from_bytes(bytes: impl Into<Bytes>, folder: Option<&Path>) -> Result<Self> {
        Self::read(decode(bytes.into())?, folder.map(ExternalData::in_folder).unwrap_or_default())?.checked()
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

    fn read(proto: ModelProto, external: ExternalData) -> Result<Self> {
        let mut reader = Reader::new(external, proto.opset_import, &proto.functions);
        let functions = proto.functions.into_iter().map(|function| reader.function(function));
        let functions = functions.collect::<Result<_>>()?;
        let main = proto.graph.unwrap_or_default();
        let declared = main.input.clone();
        let graph = reader.graph(main)?.closed()?;
        let signature = signature::signature(&graph, &declared)?;
        Ok(Self { signature, graph: Arc::new(graph), functions, file: None })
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
        match (&self.file, &error) {
            (None, _) | (_, Error::Restart | Error::NeedsValue(_)) => error,
            (Some(file), _) => error.at(file.to_string_lossy()),
        }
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
        emit::model(builder, &self.graph, &self.functions, inputs, &self.signature.outputs)
            .map_err(|error| self.placed(error))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("signature", &self.signature).finish_non_exhaustive()
    }
}
