//! The engines that a graph is offered: those of the kinds that cuDNN 9.19's heuristics offer it.
//!
//! The least precise comes first, and is as imprecise as its notes say, so a client that ignores them fails.

use std::sync::Arc;

use super::arithmetic::{Fold, Function};
use super::objects::{Graph, Tensor};
use super::operations::{Convolution, Operation, Pointwise};
use crate::fault::{Result, fail};
use crate::isa::rounding::Format;
use crate::settings;

const TENSOR_CORE: u32 = 0;
const REDUCED_PRECISION_REDUCTION: u32 = 2;
const RUNTIME_COMPILATION: u32 = 0;

/// The engines, or why there are none.
pub type Offer = std::result::Result<Vec<Engine>, &'static str>;

#[derive(Clone)]
pub struct Engine {
    pub graph: Arc<Graph>,
    pub index: i64,
    /// What the operands of a product are rounded to. Any format but `f32` means tensor cores.
    pub operands: Format,
    /// Keeps running sums in the operands' type.
    pub rounds_sums: bool,
    is_compiled: bool,
}

impl Engine {
    pub fn numerical_notes(&self) -> impl Iterator<Item = u32> {
        let reduced = self.rounds_sums.then_some(REDUCED_PRECISION_REDUCTION);
        (self.operands != Format::F32).then_some(TENSOR_CORE).into_iter().chain(reduced)
    }

    pub fn behaviour_notes(&self) -> impl Iterator<Item = u32> {
        self.is_compiled.then_some(RUNTIME_COMPILATION).into_iter()
    }

    /// A copy of the image and an odd few bytes, which is what real engines ask for.
    pub fn workspace_bytes(&self) -> usize {
        match &self.graph.operations[0] {
            Operation::Convolution(_) if self.is_compiled => 0,
            Operation::Convolution(Convolution { x, .. }) => x.len() * x.element_bytes() + 131,
            _ => 256,
        }
    }
}

pub fn offer(graph: &Arc<Graph>) -> Result<Offer> {
    let may_compile = match settings::get("CUDNN").as_deref() {
        None | Some("all" | "lossy") => true,
        Some("precompiled") => false,
        Some("none") => return Ok(Err("EINFUSE_SIMULATOR_CUDNN is none")),
        Some(other) => {
            fail!(InvalidValue, "EINFUSE_SIMULATOR_CUDNN is `{other}`; use all, lossy, precompiled or none")
        }
    };
    let engine = |index, operands, rounds_sums, is_compiled| Engine {
        graph: graph.clone(),
        index,
        operands,
        rounds_sums,
        is_compiled,
    };
    let is_unfit =
        |tensor: &Tensor| tensor.alignment % 16 != 0 || tensor.strides.iter().any(|&stride| stride < 1);
    if graph.tensors().filter(|tensor| tensor.is_in_memory()).any(is_unfit) {
        return Ok(Err("a tensor is not aligned to 16 bytes, or has a stride below 1"));
    }
    let no_fit = Err("no engine fits the graph's operations, types and layouts");
    let Some((convolution @ Convolution { x, w, .. }, epilogue)) = as_convolution(graph) else {
        let format = attention_format(graph).filter(|_| may_compile);
        return Ok(format.map_or(no_fit, |format| Ok(vec![engine(5, format, false, true)])));
    };
    let on_tensor_cores = if x.format == Format::F32 { Format::TF32 } else { x.format };
    Ok(if x.format != w.format {
        Err("the image and the filter differ in type")
    } else if is_precompiled(graph, convolution, &epilogue) {
        let careless = (x.format != Format::F32).then(|| engine(1, on_tensor_cores, true, false));
        let careful = [engine(2, on_tensor_cores, false, false), engine(3, Format::F32, false, false)];
        Ok(careless.into_iter().chain(careful).collect())
    } else if may_compile && is_compilable(graph, convolution, &epilogue) {
        Ok(vec![engine(4, on_tensor_cores, false, true)])
    } else {
        no_fit
    })
}

/// A convolution and its epilogue, with no loose end.
fn as_convolution(graph: &Graph) -> Option<(&Convolution, Vec<&Pointwise>)> {
    let [Operation::Convolution(convolution), rest @ ..] = &graph.operations[..] else { return None };
    let epilogue = rest.iter().map(|operation| match operation {
        Operation::Pointwise(pointwise) => Some(pointwise),
        _ => None,
    });
    let is_used = |result: &Tensor| !result.is_virtual || graph.operands().any(|operand| operand == result);
    let fits = graph.results().all(is_used) && (rest.is_empty() || !convolution.finds_filter);
    fits.then_some((convolution, epilogue.collect::<Option<_>>()?))
}

/// The type of a graph that has the products and reductions of attention or of its gradients, and whose heads are
/// contiguous, 16-byte aligned and all of one 16-bit type.
fn attention_format(graph: &Graph) -> Option<Format> {
    let (mut products, mut folds) = (Vec::new(), Vec::new());
    for operation in &graph.operations {
        match operation {
            Operation::Matmul { a, .. } => products.push(a),
            Operation::Reduction { fold, .. } => folds.push(*fold),
            Operation::Convolution(_) => return None,
            _ => {}
        }
    }
    let widest = match (products.len(), &folds[..]) {
        (2, [Fold::Max, Fold::Sum]) => 256,
        (5, [Fold::Sum] | [Fold::Sum, Fold::Sum, Fold::Sum]) => 128,
        _ => return None,
    };
    let format = Some(products[0].format).filter(|&format| format != Format::F32)?;
    let fits = |Tensor { format: own, shape, strides, .. }: &Tensor| match strides
        .iter()
        .position(|&stride| stride == 1)
    {
        _ if *own == Format::F32 => true,
        Some(head @ (2 | 3)) => {
            let is_aligned = |axis| if axis == head { shape[axis] } else { strides[axis] } % 8 == 0;
            *own == format && shape[head] <= widest && (0..4).all(is_aligned)
        }
        _ => false,
    };
    graph.tensors().filter(|tensor| tensor.is_in_memory()).all(fits).then_some(format)
}

/// A convolution alone, or with a bias: perhaps after a scaled residual, and perhaps before a ReLU. All in one type.
fn is_precompiled(graph: &Graph, convolution: &Convolution, epilogue: &[&Pointwise]) -> bool {
    let mut rest = epilogue;
    let has_own_type = |tensor: &Tensor| match tensor.is_virtual {
        true => tensor.format == Format::F32,
        false => tensor.format == convolution.x.format && !tensor.is_by_value,
    };
    let is_chain = graph.results().zip(rest).all(|(result, next)| result.is_virtual && *result == next.x);
    if !is_chain || !graph.tensors().all(has_own_type) {
        return false;
    }
    if let [before @ .., last] = rest
        && last.function == Function::Relu
        && last.scales[0] == 1.0
    {
        rest = before;
    }
    let channels = convolution.y.shape[1];
    let addends =
        rest.iter().map(|add| add.b.as_ref().filter(|b| add.function == Function::Add && !b.is_virtual));
    let is_bias = |b: &Tensor| b.shape[1] == channels && b.len() == channels as usize;
    let is_unscaled =
        || (convolution.alpha, convolution.beta) == (1.0, 0.0) && rest[rest.len() - 1].scales == [1.0; 2];
    match addends.collect::<Vec<_>>()[..] {
        [] => epilogue.is_empty(),
        [Some(bias)] => is_bias(bias) && is_unscaled(),
        [Some(z), Some(bias)] => z.shape == convolution.y.shape && is_bias(bias) && is_unscaled(),
        _ => false,
    }
}

/// Unscaled operations on packed channels-last tensors, each with a computed first operand.
fn is_compilable(graph: &Graph, convolution: &Convolution, epilogue: &[&Pointwise]) -> bool {
    let is_depthwise = convolution.groups() > 1 && convolution.w.shape[1] == 1;
    !epilogue.is_empty()
        && !is_depthwise
        && (convolution.alpha, convolution.beta) == (1.0, 0.0)
        && epilogue.iter().all(|operation| operation.scales == [1.0; 2] && operation.x.is_virtual)
        && graph.tensors().all(is_channels_last)
}

fn is_channels_last(tensor: &Tensor) -> bool {
    let mut stride = 1;
    let mut inside_out = [1].into_iter().chain((2..tensor.shape.len()).rev()).chain([0]);
    inside_out.all(|axis| {
        let is_packed = tensor.shape[axis] == 1 || tensor.strides[axis] == stride;
        stride *= tensor.shape[axis];
        is_packed
    })
}
