//! Who runs a step: our own kernels, a library, or whichever tuning chose.

use std::ops::Range;

use einfuse_plan::{Grads, Kernel, Plan, Step};

use crate::call::{Bind, LoadedStep, Resources};
use crate::cublaslt::{Algorithm, Gemm, Product};
use crate::cudnn::{Offered, as_convolution};
use crate::engine::Shared;
use crate::error::Result;
use crate::generate::{self, Kernels};
use crate::tuning::Tuned;

/// A step whose kernels are written, but not yet compiled.
pub(crate) enum Generated {
    Own(Kernels),
    Cudnn(Offered),
    /// With our kernels, for the sizes that cuBLASLt does not take.
    Product(Box<Product>, Kernels),
    Tuned(Tuned),
}

impl Generated {
    pub fn kernels(&self) -> Vec<&Kernels> {
        match self {
            Self::Own(kernels) | Self::Product(_, kernels) => vec![kernels],
            Self::Cudnn(offered) => offered.kernels().collect(),
            Self::Tuned(tuned) => tuned.ways.iter().flat_map(Self::kernels).collect(),
        }
    }

    pub fn load(self, position: usize, resources: &mut impl Resources) -> Result<Box<dyn Bind>> {
        match self {
            Self::Own(kernels) => Ok(Box::new(LoadedStep::new(position, kernels, resources)?)),
            Self::Cudnn(offered) => Ok(Box::new(offered.load(position, resources)?)),
            Self::Product(product, own) => product.load(Self::Own(own).load(position, resources)?, resources),
            Self::Tuned(tuned) => tuned.load(|way| way.load(position, resources)),
        }
    }
}

/// Positions of steps that are chosen for together: an attention's two gradient launches, which cuDNN does in one
/// call, or else a single step.
pub(crate) type Span = Range<usize>;

pub(crate) fn spans(plan: &Plan) -> impl Iterator<Item = Span> {
    let is_pair = |first: &Step, second: &Step| match (&first.kernel, &second.kernel) {
        (Kernel::AttentionGrad(first), Kernel::AttentionGrad(second)) => {
            matches!((&first.grads, &second.grads), (Grads::Queries { .. }, Grads::Keys { .. }))
                && first.row_dot.buffer == second.row_dot.buffer
        }
        _ => false,
    };
    let lengths = plan.steps.chunk_by(is_pair).map(<[Step]>::len);
    lengths.scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end))
}

/// The context must be current for all of these. A list has one entry for each step of the span.
impl Shared {
    pub fn generate(&self, plan: &Plan, span: Span) -> Vec<Generated> {
        Tuned::generate(self, plan, span.clone()).unwrap_or_else(|| self.untuned(plan, span))
    }

    /// The likely winner.
    pub fn untuned(&self, plan: &Plan, span: Span) -> Vec<Generated> {
        let (steps, own) = (&plan.steps[span.clone()], |step| generate::kernels(plan, step, &self.hardware));
        match steps[0].kernel.attention() {
            Some(_) if self.offers_attention => self.attention(plan, steps, 0).unwrap_or_else(|reason| {
                steps
                    .iter()
                    .map(|step| Generated::Cudnn(Offered::refused(own(step), reason.clone())))
                    .collect()
            }),
            Some(_) => steps.iter().map(own).map(Generated::Own).collect(),
            None => self.in_cudnn(plan, span, 0).unwrap_or_else(|| {
                vec![self.product(plan, &steps[0], None).unwrap_or_else(|| Generated::Own(own(&steps[0])))]
            }),
        }
    }

    /// `None` unless the span is cuDNN's kind of work. `rank` is how many of its offers to pass over.
    pub fn in_cudnn(&self, plan: &Plan, span: Span, rank: usize) -> Option<Vec<Generated>> {
        let (step, steps) = (&plan.steps[span.start], &plan.steps[span]);
        if step.kernel.attention().is_some() {
            return self.attention(plan, steps, rank).ok();
        }
        let offered =
            Offered::convolution(self.cudnn(), plan, step, as_convolution(step)?, &self.hardware, rank);
        Some(vec![Generated::Cudnn(offered)])
    }

    pub fn product(&self, plan: &Plan, step: &Step, algorithm: Option<Algorithm>) -> Option<Generated> {
        let (library, gemm) = (self.cublaslt.clone()?, Gemm::new(plan, step)?);
        let product = Product { gemm, library, algorithm, multiprocessors: self.hardware.multiprocessors };
        Some(Generated::Product(Box::new(product), generate::kernels(plan, step, &self.hardware)))
    }
}
