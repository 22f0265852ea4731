//! The types and shapes of a model's inputs and outputs, before any sizes are known.

use std::collections::HashMap;

use einfuse_ir::{Graph, Request};
use einfuse_onnx::{Declaration, Length};
use einfuse_plan::{Dim, Guard, Sizes, Symbol};

use crate::Model;

/// The sizes at which a model is traced. The first is cheap, and the others suit models that refuse it.
const TRIAL_SIZES: [i64; 3] = [4, 64, 1];

/// A model with some of its dimensions set.
pub struct Interface<'a> {
    model: &'a Model,
    fixed: Sizes,
}

impl<'a> Interface<'a> {
    /// `dims` take the place of the model's own values.
    pub fn new(model: &'a Model, dims: &[(String, usize)]) -> Self {
        let own = model.signature().dims.iter();
        let mut fixed: Sizes = own.filter_map(|&(name, size)| Some((name, size?))).collect();
        for (name, size) in dims {
            fixed.set(Symbol::new(name), i64::try_from(*size).unwrap_or(i64::MAX));
        }
        Self { model, fixed }
    }

    /// An axis that the model leaves open and unnamed has a name made for it.
    pub fn inputs(&self) -> Vec<Declaration> {
        let inputs = self.model.signature().inputs.iter().map(|input| Declaration {
            name: input.name.to_string(),
            dtype: Some(input.dtype),
            shape: Some(input.shape.iter().map(|extent| self.length(extent)).collect()),
        });
        inputs.collect()
    }

    /// What the file declares, completed by tracing the model.
    pub fn outputs(&self) -> Vec<Declaration> {
        let declared = self.model.onnx().into_iter().flat_map(|onnx| &onnx.header().outputs);
        let declared: HashMap<&str, &Declaration> = declared.map(|output| (&*output.name, output)).collect();
        let outputs = self.model.signature().outputs.iter().map(|name| {
            let name = name.to_string();
            let mut output = declared.get(&*name).map_or_else(Declaration::default, |&output| output.clone());
            for length in output.shape.iter_mut().flatten() {
                if let Length::Named(name) = length {
                    *length = self.length(&Dim::named(Symbol::new(name)));
                }
            }
            Declaration { name, ..output }
        });
        let mut outputs: Vec<Declaration> = outputs.collect();

        let has_type_and_rank = outputs.iter().all(|x| x.dtype.is_some() && x.shape.is_some());
        let mut lengths = outputs.iter().flat_map(|output| output.shape.iter().flatten());
        let trials = match has_type_and_rank {
            true if lengths.all(|length| self.is_settled(length)) => &[][..],
            true => &TRIAL_SIZES[..1],
            false => &TRIAL_SIZES[..],
        };
        if let Some(graph) = trials.iter().find_map(|&size| self.trace(size)) {
            self.complete(&mut outputs, &graph);
        }
        outputs
    }

    fn length(&self, extent: &Dim) -> Length {
        let extent =
            extent.substitute(|name| self.fixed.get(name).map_or_else(|| Dim::named(name), Dim::new));
        extent.as_const().map_or_else(|| Length::Named(extent.to_string()), Length::Fixed)
    }

    /// Whether the inputs' shapes tell what it is.
    fn is_settled(&self, length: &Length) -> bool {
        match length {
            Length::Fixed(_) => true,
            Length::Named(name) => self.model.signature().dims.iter().any(|dim| dim.0 == Symbol::new(name)),
            Length::Open => false,
        }
    }

    fn trace(&self, size: i64) -> Option<Graph> {
        let dims = self.model.signature().dims.iter();
        let sizes = dims.map(|&(name, _)| (name, self.fixed.get(name).unwrap_or(size))).collect();
        let pinned = self.fixed.iter().map(|(name, _)| name).collect();
        einfuse_ir::build(
            self.model.source(),
            &Request { sizes, pinned, cuts: self.model.cuts(), ..Request::default() },
        )
        .ok()
    }

    fn complete(&self, outputs: &mut [Declaration], graph: &Graph) {
        // Lengths that rest on an assumption about an open dimension may be right only for the trial.
        let is_general = graph.facts.guards().iter().all(|(Guard::Zero(dim) | Guard::NonNegative(dim))| {
            dim.symbols().all(|name| self.fixed.get(name).is_some())
        });
        for (output, traced) in outputs.iter_mut().zip(&graph.outputs) {
            output.dtype = Some(graph[traced.node].dtype);
            let rank = traced.shape.len();
            let mut shape = output.shape.take().filter(|shape| shape.len() == rank || !is_general);
            let lengths = shape.get_or_insert_with(|| vec![Length::Open; rank]).iter_mut();
            for (length, extent) in lengths.zip(&traced.shape).filter(|_| is_general) {
                // A name that the file gives is kept, unless the length is a number.
                match self.length(extent) {
                    Length::Named(_) if *length != Length::Open => {}
                    traced => *length = traced,
                }
            }
            output.shape = shape;
        }
    }
}
