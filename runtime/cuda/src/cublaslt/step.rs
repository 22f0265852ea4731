//! A product that cuBLASLt may run: loaded, bound to sizes, and put on the stream.

use std::sync::Arc;

use einfuse_plan::Sizes;

use super::api::{Arguments, Offer, Problem};
use super::{Algorithm, Cublaslt, Gemm, Outcome};
use crate::call::{Addresses, Bind, Call, Implementation, Remarked, Resources};
use crate::driver::{Address, Allocation, Stream};
use crate::error::{Error, Result};

pub(crate) struct Product {
    pub gemm: Gemm,
    pub library: Arc<Cublaslt>,
    /// What tuning chose. Without one, the heuristic's first runs where the product is large.
    pub algorithm: Option<Algorithm>,
    pub multiprocessors: i64,
}

struct Loaded {
    product: Product,
    /// For each of the matrices.
    weights: Vec<Option<Arc<Allocation>>>,
    own: Box<dyn Bind>,
}

impl Product {
    /// `own` runs at the sizes that cuBLASLt does not.
    pub fn load(self, own: Box<dyn Bind>, resources: &mut impl Resources) -> Result<Box<dyn Bind>> {
        let matrices = self.gemm.matrices().into_iter();
        let weights = matrices.map(|matrix| matrix.weight.as_ref().map(|weight| resources.weight(weight)));
        let weights = weights.map(Option::transpose).collect::<Result<_>>()?;
        Ok(Box::new(Loaded { product: self, weights, own }))
    }
}

impl Loaded {
    fn library_call(&self, sizes: &Sizes) -> Outcome<LibraryCall> {
        let Product { gemm, library, algorithm, .. } = &self.product;
        let problem = gemm.problem(sizes)?;
        let offers = library.offers(&problem)?;
        let rank = offers.iter().position(|offer| algorithm.is_none_or(|chosen| chosen == offer.algorithm));
        let (offer, which) = match (rank, algorithm) {
            (Some(rank), _) => (offers[rank], format!("its heuristic's choice {}", rank + 1)),
            (None, Some(chosen)) => {
                (library.handle()?.confirm(&problem, *chosen)?, "the algorithm for nearby sizes".into())
            }
            (None, None) => return Err("it has no algorithm for the product".into()),
        };
        let matrices = gemm.matrices();
        let places = std::array::from_fn(|position| {
            let (matrix, weight) = (matrices[position], self.weights[position].clone());
            let (offset, bytes) = matrix.span(sizes);
            Place { buffer: matrix.buffer, weight, offset, bytes }
        });
        let reason = format!("{which}, {}", gemm.describe());
        Ok(LibraryCall { library: library.clone(), problem, offer, places, scales: gemm.scales, reason })
    }
}

impl Bind for Loaded {
    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Call>> {
        let Product { gemm, algorithm, multiprocessors, .. } = &self.product;
        if algorithm.is_none() && !gemm.is_large(sizes, *multiprocessors) {
            return self.own.bind(sizes);
        }
        Ok(match self.library_call(sizes) {
            Ok(call) => Box::new(call),
            Err(reason) => {
                Box::new(Remarked { call: self.own.bind(sizes)?, remark: format!("not cuBLASLt: {reason}") })
            }
        })
    }
}

struct Place {
    buffer: usize,
    weight: Option<Arc<Allocation>>,
    offset: u64,
    bytes: usize,
}

impl Place {
    fn address(&self, addresses: &Addresses) -> Address {
        self.weight.as_ref().map_or(addresses.buffers[self.buffer], |weight| weight.address) + self.offset
    }
}

struct LibraryCall {
    library: Arc<Cublaslt>,
    problem: Problem,
    offer: Offer,
    /// A, B, C, D and the bias.
    places: [Place; 5],
    scales: [f32; 2],
    reason: String,
}

impl Call for LibraryCall {
    fn implementation(&self) -> Implementation {
        Implementation { name: "cublaslt", reason: self.reason.clone() }
    }

    fn workspace_bytes(&self) -> usize {
        self.offer.workspace_bytes
    }

    unsafe fn enqueue(&self, stream: &Stream, addresses: &Addresses) -> Result<()> {
        let [matrices @ .., bias] = self.places.each_ref().map(|place| place.address(addresses));
        let arguments = Arguments { matrices, bias, scales: self.scales, workspace: addresses.workspace };
        let handle = self.library.handle().map_err(Error::Cublaslt)?;
        // SAFETY: the layouts are those of the step's operands, and the caller vouches for memory.
        unsafe { handle.multiply(stream, &self.problem, &self.offer, &arguments) }.map_err(Error::Cublaslt)
    }

    /// Multiplies zeros. An algorithm's kernels are loaded at their first use, which must not be captured.
    unsafe fn warm_up(&self, stream: &Stream, addresses: &Addresses) -> Result<()> {
        for place in self.places.iter().filter(|place| place.weight.is_none()) {
            // SAFETY: the span is within its buffer, and the caller has no use for what that holds.
            unsafe { stream.fill_with_zeros(place.address(addresses), place.bytes)? };
        }
        // SAFETY: the caller's promise.
        unsafe { self.enqueue(stream, addresses) }
    }
}
