//! One way to run a step at any sizes: what is offered to a library, and our own kernels for when that declines.

use einfuse_plan::{Attention, Hardware, Kernel, Plan, Sizes, Step};

use crate::blocks::{Blocks, can_join, runs_in_blocks};
use crate::cublaslt::Gemm;
use crate::cublaslt::call::Algorithm;
use crate::cudnn::{CudnnOffer, as_convolution};
use crate::error::{Error, Refusal};
use crate::generate::{OwnKernels, Tail};
use crate::libraries::{Availability, Libraries};
use crate::schedule::{Alternative, Workspace};
use crate::source::Memory;
use crate::tuning::Choice;

#[derive(Default)]
pub(crate) struct Way {
    offer: Offer,
    /// For each step whose work this does: usually one, but see [`Selector::attention_in_cudnn`].
    own: Vec<OwnKernels>,
    /// In their place, for a fold that is too deep to stream.
    blocks: Option<Blocks>,
}

#[derive(Default)]
enum Offer {
    #[default]
    None,
    /// A library would be offered the step but for this.
    Refused(Refusal),
    /// With the algorithm that tuning chose. Without one, the product is offered where it is large for so many
    /// multiprocessors.
    Cublaslt(Box<Gemm>, Option<Algorithm>, i64),
    Cudnn(Vec<CudnnOffer>),
}

impl Way {
    fn new(offer: Offer, own: OwnKernels) -> Self {
        Self { offer, own: vec![own], blocks: None }
    }

    /// Best first. `step` is a position in the plan.
    pub fn alternatives(&self, step: usize, sizes: &Sizes) -> Result<Vec<Alternative>, Error> {
        let (mut alternatives, mut refusal) = (Vec::new(), None);
        match &self.offer {
            Offer::Refused(reason) => refusal = Some(reason.clone()),
            Offer::Cublaslt(gemm, algorithm, processors)
                if algorithm.is_some() || gemm.is_large(sizes, *processors) =>
            {
                match gemm.launch(sizes, *algorithm, gemm.is_large(sizes, *processors)) {
                    Ok(launch) => {
                        alternatives.push(Alternative { launches: vec![launch], workspace_bytes: 0 })
                    }
                    Err(reason) => refusal = Some(format!("not cuBLASLt: {reason}")),
                }
            }
            Offer::Cudnn(offers) => {
                for offer in offers {
                    match offer.route.graph(sizes) {
                        Ok(graph) => alternatives.push(offer.launches(graph, step, sizes)?),
                        Err(reason) => refusal = Some(declined(reason)),
                    }
                }
            }
            Offer::None | Offer::Cublaslt(..) => {}
        }
        let mut own = Alternative::default();
        for kernels in &self.own {
            own.append(kernels.launches(step, sizes, &Workspace::default())?);
        }
        if let Some(blocks) = &self.blocks {
            own.append(blocks.launches(step, sizes)?);
        }
        if let Some(refusal) = refusal {
            own.remark(&refusal);
        }
        alternatives.push(own);
        Ok(alternatives)
    }

    fn cudnn_offers(&self) -> &[CudnnOffer] {
        if let Offer::Cudnn(offers) = &self.offer { offers } else { &[] }
    }

    /// Whether it is offered to cuDNN, whose answer will then be the same at every size.
    pub fn asks_cudnn_once(&self) -> bool {
        self.cudnn_offers().first().is_some_and(|offer| offer.route.is_static())
    }

    pub fn kernels(&self) -> impl Iterator<Item = &OwnKernels> {
        let own = self.own.iter().chain(self.blocks.iter().flat_map(Blocks::kernels));
        self.cudnn_offers().iter().flat_map(|offer| &offer.kernels).chain(own)
    }

    /// What the libraries' calls point into.
    pub fn library_memory(&self) -> impl Iterator<Item = &Memory> {
        let gemm = if let Offer::Cublaslt(gemm, ..) = &self.offer { Some(gemm.memory()) } else { None };
        self.cudnn_offers().iter().flat_map(|offer| &offer.memory).chain(gemm.into_iter().flatten())
    }
}

fn declined(reason: Refusal) -> Refusal {
    format!("cuDNN declined: {reason}")
}

/// Turns a choice for a span of steps into a way for each of them.
pub(crate) struct Selector<'a> {
    pub plan: &'a Plan,
    pub hardware: &'a Hardware,
    pub libraries: &'a Libraries,
    /// What the untuned way takes on beside the span's one step.
    pub tail: Option<&'a Tail>,
}

impl Selector<'_> {
    /// `None` if the steps cannot take the choice.
    pub fn ways(&self, steps: &[Step], choice: &Choice) -> Option<Vec<Way>> {
        let (plan, hardware, own) = (self.plan, self.hardware, |kernels| Way::new(Offer::None, kernels));
        match choice {
            Choice::Untuned => Some(self.untuned(steps)),
            Choice::Portable(percentage) => {
                let mut pretended = *hardware;
                pretended.processors = (hardware.processors * percentage / 100).max(1);
                Some(steps.iter().map(|step| own(OwnKernels::portable(plan, step, &pretended))).collect())
            }
            Choice::Hopper(tilings) => {
                let kernels =
                    steps.iter().enumerate().map(|(position, step)| match *tilings.get(position)? {
                        Some(tiling) => OwnKernels::hopper(plan, step, hardware, tiling),
                        None => Some(OwnKernels::portable(plan, step, hardware)),
                    });
                kernels.map(|kernels| kernels.map(own)).collect()
            }
            Choice::Cudnn(rank) if steps[0].kernel.attention().is_some() => {
                self.attention_in_cudnn(steps, *rank).ok()
            }
            Choice::Cudnn(rank) => Some(vec![self.convolution(&steps[0], *rank)?]),
            Choice::Cublaslt(algorithm) => Some(vec![self.product(&steps[0], Some(*algorithm))?]),
        }
    }

    /// The way to run each step when nothing has been timed: the one that is most likely to be fastest.
    pub fn untuned(&self, steps: &[Step]) -> Vec<Way> {
        let own = |step, offer| Way::new(offer, self.own(step));
        if let [first, second] = steps
            && can_join(first, second)
            && let Some(both) = self.in_blocks(steps)
        {
            return vec![Way::default(), both];
        }
        if self.libraries.cudnn_attention
            && steps[0].kernel.attention().is_some_and(Attention::is_softmax_attention)
        {
            let refused = |reason: Refusal| {
                steps.iter().map(|step| own(step, Offer::Refused(reason.clone()))).collect()
            };
            return self.attention_in_cudnn(steps, 0).unwrap_or_else(refused);
        }
        let offered = |step| {
            let in_blocks = || self.in_blocks(std::slice::from_ref(step));
            self.convolution(step, 0).or_else(|| self.product(step, None)).or_else(in_blocks)
        };
        steps.iter().map(|step| offered(step).unwrap_or_else(|| own(step, Offer::None))).collect()
    }

    fn own(&self, step: &Step) -> OwnKernels {
        OwnKernels::with_tail(self.plan, step, self.tail, self.hardware)
    }

    fn in_blocks(&self, steps: &[Step]) -> Option<Way> {
        runs_in_blocks(&steps[0]).then_some(())?;
        Some(Way { blocks: Some(Blocks::new(self.plan, steps, self.hardware)?), ..Way::default() })
    }

    fn product(&self, step: &Step, algorithm: Option<Algorithm>) -> Option<Way> {
        let gemm =
            Gemm::new(self.plan, step).filter(|_| self.libraries.cublaslt == Availability::Available)?;
        Some(Way::new(Offer::Cublaslt(Box::new(gemm), algorithm, self.hardware.processors), self.own(step)))
    }

    fn cudnn_offers(&self, steps: &[Step], rank: usize) -> Result<Vec<CudnnOffer>, Refusal> {
        match &self.libraries.cudnn {
            Availability::Available => {
                CudnnOffer::all(self.plan, steps, self.hardware, rank).map_err(declined)
            }
            Availability::Unavailable(reason) => Err(reason.clone()),
        }
    }

    fn convolution(&self, step: &Step, rank: usize) -> Option<Way> {
        as_convolution(step)?;
        Some(match self.cudnn_offers(std::slice::from_ref(step), rank) {
            Ok(offers) => {
                // At one fixed shape, only the alternative that runs is loaded, so there is nothing to share.
                let plainest = offers.last().filter(|offer| !offer.route.is_static());
                let own = plainest.and_then(|offer| offer.sharing_filter(step, self.hardware));
                Way::new(Offer::Cudnn(offers), own.unwrap_or_else(|| self.own(step)))
            }
            Err(reason) => Way::new(Offer::Refused(reason), self.own(step)),
        })
    }

    /// The last step does all the work, so that two steps cannot disagree on whether cuDNN has taken it.
    fn attention_in_cudnn(&self, steps: &[Step], rank: usize) -> Result<Vec<Way>, Refusal> {
        let may_differ = self.libraries.cudnn_attention && !self.plan.is_deterministic;
        if matches!(steps[0].kernel, Kernel::AttentionGrad(_)) && !may_differ {
            return Err("cuDNN's gradients differ from run to run".into());
        }
        let offer = Offer::Cudnn(self.cudnn_offers(steps, rank)?);
        let last = Way { offer, own: steps.iter().map(|step| self.own(step)).collect(), blocks: None };
        Ok(steps[1..].iter().map(|_| Way::default()).chain([last]).collect())
    }
}
