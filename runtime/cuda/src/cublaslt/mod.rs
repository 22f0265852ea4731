//! Runs large plain products through cuBLASLt. `docs/tuning.md` says which, and when.
//!
//! `gemm` sees a step as cuBLASLt would, if it can. `step` puts it on the
//! stream through `api`, or else runs our own kernel.

mod api;
#[path = "../../../../kernels/cuda/src/cublaslt/gemm.rs"]
mod gemm;
mod step;

use std::sync::{Arc, Mutex, OnceLock};

use einfuse_plan::Sizes;

pub(crate) use api::{Algorithm, Api};
use api::{Handle, Offer, Problem};
pub(crate) use gemm::Gemm;
pub(crate) use step::Product;

use crate::driver::Context;
use crate::engine::lock;
use crate::recent::Recent;

/// The error is the reason, in words.
type Outcome<T = ()> = Result<T, String>;

const KEPT_ANSWERS: usize = 1024;

/// An engine's cuBLASLt. The library is large, so it is opened only when a product wants it.
pub(crate) struct Cublaslt {
    context: Arc<Context>,
    handle: OnceLock<Outcome<Handle>>,
    /// The heuristic's, refusals too.
    answers: Mutex<Recent<Problem, Outcome<Vec<Offer>>>>,
}

impl Cublaslt {
    pub fn new(context: &Arc<Context>) -> Arc<Self> {
        let answers = Mutex::new(Recent::new(KEPT_ANSWERS));
        Arc::new(Self { context: context.clone(), handle: OnceLock::new(), answers })
    }

    /// The context must be current.
    fn handle(&self) -> Outcome<&Handle> {
        let start = || {
            let api = Api::get(Some(self.context.driver)).map_err(|_| "it is not installed")?;
            Handle::new(api, &self.context)
        };
        self.handle.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    fn offers(&self, problem: &Problem) -> Outcome<Vec<Offer>> {
        let mut answers = lock(&self.answers);
        if let Some(known) = answers.get(problem) {
            return known.clone();
        }
        let offers = self.handle()?.offers(problem);
        answers.insert(problem.clone(), offers.clone());
        offers
    }

    /// What is worth timing, best first.
    pub fn algorithms(&self, gemm: &Gemm, sizes: &Sizes) -> Vec<Algorithm> {
        let offers = gemm.problem(sizes).and_then(|problem| self.offers(&problem));
        offers.into_iter().flatten().map(|offer| offer.algorithm).collect()
    }
}
