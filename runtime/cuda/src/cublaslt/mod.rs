//! Makes a schedule's calls to cuBLASLt, through `api`.

mod api;

use std::num::NonZero;
use std::sync::{Arc, Mutex, OnceLock};

use einfuse_cuda_kernels::cublaslt::call::{CublasltCall, Problem};
use lru::LruCache;

pub(crate) use api::{Api, MAIN_FUNCTION, file_names};
use api::{Handle, Offer};

use crate::driver::{Address, Context, Stream};
use crate::error::{LibraryError, LibraryResult};
use crate::lock;

const KEPT_ANSWERS: NonZero<usize> = NonZero::new(1024).unwrap();

/// An engine's cuBLASLt. The library is large, so it is opened only when a product wants it.
pub(crate) struct Cublaslt {
    context: Arc<Context>,
    handle: OnceLock<LibraryResult<Handle>>,
    /// What cuBLASLt's heuristic answered for each problem. Refusals are kept too, so that it is not asked again.
    answers: Mutex<LruCache<Problem, LibraryResult<Vec<Offer>>>>,
}

/// The context must be current for all but `new`.
impl Cublaslt {
    pub fn new(context: &Arc<Context>) -> Arc<Self> {
        let answers = Mutex::new(LruCache::sparse(KEPT_ANSWERS));
        Arc::new(Self { context: context.clone(), handle: OnceLock::new(), answers })
    }

    fn handle(&self) -> LibraryResult<&Handle> {
        let start = || {
            let api = Api::get(Some(self.context.driver)).map_err(|_| LibraryError::NotInstalled)?;
            Handle::new(api, &self.context)
        };
        self.handle.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    /// The heuristic's algorithms, best first.
    pub fn offers(&self, problem: &Problem) -> LibraryResult<Vec<Offer>> {
        lock(&self.answers).get_or_insert_ref(problem, || self.handle()?.offers(problem)).clone()
    }

    /// Finds the call's algorithm, and says which it is.
    pub fn accept(self: &Arc<Self>, call: &Arc<CublasltCall>) -> LibraryResult<(Multiplication, String)> {
        let offers = self.offers(&call.problem)?;
        let rank =
            offers.iter().position(|offer| call.algorithm.is_none_or(|chosen| chosen == offer.algorithm));
        let (offer, which) = match (rank, call.algorithm) {
            (Some(rank), _) => (offers[rank], format!("its heuristic's choice {}", rank + 1)),
            (None, Some(chosen)) => {
                (self.handle()?.confirm(&call.problem, chosen)?, "the algorithm for nearby sizes".into())
            }
            (None, None) => return Err(LibraryError::NoAlgorithm),
        };
        Ok((Multiplication { call: call.clone(), offer, library: self.clone() }, which))
    }
}

/// A call that cuBLASLt has accepted.
pub(crate) struct Multiplication {
    call: Arc<CublasltCall>,
    offer: Offer,
    library: Arc<Cublaslt>,
}

impl Multiplication {
    pub fn workspace_bytes(&self) -> usize {
        self.offer.workspace_bytes
    }

    /// # Safety
    /// The memory must fit the call's arguments and [`workspace_bytes`](Self::workspace_bytes), and last until the work
    /// ends.
    pub unsafe fn enqueue(&self, stream: &Stream, pointers: &[Address], workspace: Address) -> LibraryResult {
        // SAFETY: the caller's promise.
        unsafe { self.library.handle()?.multiply(stream, &self.call, &self.offer, pointers, workspace) }
    }
}
