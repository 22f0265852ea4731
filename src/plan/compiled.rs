//! A plan for all the sizes that it admits.

use einfuse_compiler::{Options, Recognised};
use einfuse_ir::{Argument, Graph, Request, limits, reference};
use einfuse_plan::{Dim, Sizes, Symbol};
use einfuse_runtime::check_room;
use indexmap::IndexSet;

use crate::model::Passes;
use crate::{Error, Model, Result, Tensor};

/// A plan before it is given sizes. Unless it is a stage, its inputs and outputs start with the model's own, in order.
pub(crate) struct Compiled {
    pub model: Model,
    pub inner: einfuse_compiler::Compiled,
    /// If there is one, `inner` is only the forward pass.
    pub backward: Option<einfuse_compiler::Backward>,
    /// The lengths of the model's tensors that depend on the sizes.
    lengths: IndexSet<Dim>,
}

impl Compiled {
    /// `build` gives the graph of the model, or of a stage of it.
    pub fn new(
        model: &Model,
        request: &Request,
        options: Options,
        passes: Passes,
        build: impl Fn(&Request) -> einfuse_ir::Result<Graph>,
    ) -> einfuse_ir::Result<Self> {
        let wrt: Vec<Symbol> = model.gradients().iter().map(|name| Symbol::new(name)).collect();
        let recognised = Recognised::new(request, &options, &wrt, build)?;
        let (inner, backward) = match passes {
            Passes::Apart if !wrt.is_empty() => {
                recognised.split().map(|(inner, backward)| (inner, Some(backward)))?
            }
            _ => (recognised.compile()?, None),
        };
        let lengths = (0..inner.graph.node_count()).map(|id| &inner.graph[id].len);
        let lengths = lengths.filter(|len| len.as_const().is_none()).cloned().collect();
        Ok(Self { model: model.clone(), inner, backward, lengths })
    }

    /// The outputs by the float64 interpreter, from a tensor for each of the plan's inputs.
    pub fn reference(&self, sizes: &Sizes, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let einfuse_compiler::Compiled { plan, graph, .. } = &self.inner;
        let named =
            plan.inputs.iter().zip(inputs).map(|(port, x)| Ok((port.name, x.on_host()?.into_owned())));
        let named: Vec<_> = named.collect::<Result<_>>()?;
        let purpose = "the float64 reference; check at smaller sizes, or against expected outputs";
        check_room(reference::peak_bytes(graph, sizes), purpose)?;
        let outputs = reference::run(graph, sizes, &named).map_err(Error::from_ir)?;
        Ok(outputs.into_iter().map(|(_, tensor)| Tensor::host(tensor)).collect())
    }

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
