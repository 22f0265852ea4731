//! Forward and backward passes as separate runs.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use einfuse_compiler::OUTPUT_GRADIENT;
use einfuse_plan::Sizes;

use super::backend::Residence;
use super::{Loaded, Run, Session, Start};
use crate::feed::Given;
use crate::model::Passes;
use crate::{Error, Result, Tensor, Tensors};

/// What one forward pass leaves for its backward pass. Dropping it frees those tensors.
#[derive(Clone)]
pub struct Tape {
    loaded: Arc<Loaded>,
    sizes: Sizes,
    saved: Tensors,
}

impl Tape {
    /// The tensors that the backward pass reads: some inputs and outputs, and intermediate ones named `saved.N`.
    pub fn saved(&self) -> &Tensors {
        &self.saved
    }
}

impl Session {
    /// Runs a model [with gradients](crate::Model::with_gradients) as far as its own outputs, which stay on the
    /// device. Use it when the outputs' gradients depend on the outputs; otherwise [`run`](Self::run) does both
    /// passes in one plan. Any number of tapes can be alive at once.
    pub fn forward(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    ) -> Result<(Tensors, Tape)> {
        if self.model.gradients().is_empty() {
            return Err(Error::no_gradients());
        }
        let Start::Plan(Run { loaded, sizes, inputs }) =
            self.start(Given::new(&self.model, inputs)?, Passes::Apart)?
        else {
            unreachable!("a model with gradients is never cut")
        };
        let results = self.counted(loaded.forward.run(&sizes, &inputs, Residence::Device))?;

        let names = loaded.forward.plan.inputs.iter().map(|port| port.name.to_string());
        let mut all: Tensors = names.zip(inputs).collect();
        all.extend(results.clone());
        let wanted = loaded
            .backward
            .iter()
            .flat_map(|backward| &backward.plan.inputs)
            .map(|port| port.name.to_string());
        let saved = wanted.filter_map(|name| all.get(&name).cloned().map(|tensor| (name, tensor))).collect();
        let outputs = results.into_iter().take(self.model.signature().outputs.len()).collect();
        Ok((outputs, Tape { loaded, sizes, saved }))
    }

    /// Gives the gradients `grad.A`, on the device, from a `grad_output.Y` for each float output `Y` of the
    /// forward pass. That of a scalar is 1 unless given.
    pub fn backward(
        &self,
        tape: &Tape,
        output_gradients: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    ) -> Result<Tensors> {
        let backward =
            tape.loaded.backward.as_ref().filter(|backward| Arc::ptr_eq(&backward.engine, &self.engine));
        let backward =
            backward.ok_or_else(|| Error::InvalidOption("the tape is from another session".into()))?;
        let mut further = tape.saved.clone();
        for (name, tensor) in output_gradients {
            let name = name.as_ref();
            if !(name.starts_with(OUTPUT_GRADIENT) && self.model.takes_further(name)) {
                let outputs = self.model.signature().outputs.iter();
                return Err(Error::unknown(
                    "output gradient",
                    name,
                    outputs.map(|y| format!("{OUTPUT_GRADIENT}{y}")),
                ));
            }
            further.insert(name, tensor.borrow().clone());
        }
        let inputs =
            Given { own: Vec::new(), further }.complete(&backward.plan, &tape.sizes, |_| Ok(None))?;
        self.counted(backward.run(&tape.sizes, &inputs, Residence::Device))
    }
}

impl fmt::Debug for Tape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tape").field("saved", &self.saved).finish_non_exhaustive()
    }
}
