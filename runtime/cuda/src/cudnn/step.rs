//! A step that is offered to cuDNN: generated, loaded, bound to sizes, and put on the stream.

use std::sync::Arc;

use einfuse_plan::{ARENA_ALIGNMENT, Place, Plan, Sizes};

use super::Cudnn;
use super::api::Outcome;
use super::route::{Accepted, Frame, Route};
use crate::call::{Addresses, Bind, Call, Implementation, LoadedStep, Remarked, Resources};
use crate::driver::{Address, Allocation, Stream};
use crate::engine::lock;
use crate::error::{Error, Result};
use crate::generate::{self, Hardware, Kernels};

/// `K` is the form that our own kernels are in: generated, then loaded.
pub(crate) struct Offered<K = Kernels> {
    options: Vec<Candidate<K>>,
    /// Our kernels for each step that the call stands for. There are none if cuDNN has accepted a fixed shape.
    fallback: Vec<K>,
    /// For a fixed shape, the answer is known when the step is loaded.
    settled: Option<Outcome<Arc<Accepted>>>,
    /// How many of cuDNN's offers are passed over.
    rank: usize,
    /// Last, so that it outlives the execution plans.
    cudnn: Outcome<Arc<Cudnn>>,
}

struct Candidate<K> {
    route: Arc<dyn Route>,
    /// Those of the route's `before`, and then of its `after`.
    kernels: Vec<K>,
    /// For each of the route's places, the memory if it is a weight.
    weights: Vec<Option<Arc<Allocation>>>,
    /// How many buffers the real plan has.
    shared_buffers: usize,
}

impl Offered {
    /// `own` is given the plainest route, if cuDNN may yet take one. The context must be current.
    pub(super) fn new<R: Route + 'static>(
        cudnn: Outcome<Arc<Cudnn>>,
        routes: Outcome<Vec<R>>,
        own: impl FnOnce(Option<&R>) -> Vec<Kernels>,
        plan: &Plan,
        hardware: &Hardware,
        rank: usize,
    ) -> Self {
        let (routes, settled) = match cudnn.clone().and_then(|cudnn| Ok((cudnn, routes.map_err(declined)?))) {
            Err(reason) => (Vec::new(), Some(Err(reason))),
            Ok((_, routes)) if !routes.iter().all(R::is_static) => (routes, None),
            Ok((cudnn, mut routes)) => match cudnn.first_accepted(&routes, &Sizes::default(), rank) {
                Ok(accepted) => {
                    let route = routes.swap_remove(accepted.position);
                    (vec![route], Some(Ok(Arc::new(Accepted { position: 0, ..accepted }))))
                }
                Err(reason) => (Vec::new(), Some(Err(reason))),
            },
        };
        let fallback = if matches!(settled, Some(Ok(_))) { Vec::new() } else { own(routes.last()) };
        let candidate = |route: R| {
            let Frame { scope, before, after, .. } = route.frame();
            let kernels =
                before.iter().chain(after).map(|step| generate::kernels(scope, step, hardware)).collect();
            Candidate {
                route: Arc::new(route),
                kernels,
                weights: Vec::new(),
                shared_buffers: plan.buffers.len(),
            }
        };
        Self { options: routes.into_iter().map(candidate).collect(), fallback, settled, rank, cudnn }
    }

    pub fn refused(own: Kernels, reason: String) -> Self {
        Self { options: Vec::new(), fallback: vec![own], settled: None, rank: 0, cudnn: Err(reason) }
    }

    pub fn kernels(&self) -> impl Iterator<Item = &Kernels> {
        self.options.iter().flat_map(|candidate| &candidate.kernels).chain(&self.fallback)
    }

    pub fn load(self, position: usize, resources: &mut impl Resources) -> Result<Offered<LoadedStep>> {
        let mut options = Vec::new();
        for Candidate { route, kernels, shared_buffers, .. } in self.options {
            let kernels = kernels.into_iter().map(|kernels| LoadedStep::new(position, kernels, resources));
            let kernels = kernels.collect::<Result<_>>()?;
            let weights = route.frame().places.iter().map(|&(_, buffer, _)| {
                match &route.frame().scope.buffers[buffer].place {
                    Place::Weight(weight) => resources.weight(weight).map(Some),
                    _ => Ok(None),
                }
            });
            let weights = weights.collect::<Result<_>>()?;
            options.push(Candidate { route, kernels, weights, shared_buffers });
        }
        let fallback = self.fallback.into_iter().map(|kernels| LoadedStep::new(position, kernels, resources));
        let fallback = fallback.collect::<Result<_>>()?;
        Ok(Offered { options, fallback, settled: self.settled, rank: self.rank, cudnn: self.cudnn })
    }
}

pub(super) fn declined(reason: String) -> String {
    format!("cuDNN declined: {reason}")
}

impl Bind for Offered<LoadedStep> {
    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Call>> {
        let routes = self.options.iter().map(|candidate| &*candidate.route);
        let accepted = self.cudnn.clone().and_then(|cudnn| {
            let ask = || cudnn.first_accepted(routes, sizes, self.rank).map(Arc::new);
            Ok((self.settled.clone().unwrap_or_else(ask)?, cudnn))
        });
        match accepted {
            Ok((accepted, cudnn)) => {
                Ok(Box::new(self.options[accepted.position].bind(accepted, cudnn, sizes)?))
            }
            Err(remark) => {
                let mut calls = self.fallback.iter().map(|kernels| kernels.bind(sizes));
                let first = calls.next().ok_or_else(|| Error::Cudnn(remark.clone()))??;
                let call = calls
                    .try_fold(first, |first, next| next.map(|next| Box::new(InTurn([first, next])) as _))?;
                Ok(Box::new(Remarked { call, remark }))
            }
        }
    }
}

impl Candidate<LoadedStep> {
    fn bind(&self, accepted: Arc<Accepted>, cudnn: Arc<Cudnn>, sizes: &Sizes) -> Result<LibraryCall> {
        let (route, buffers) = (&self.route, &self.route.frame().scope.buffers);
        let (mut added_buffers, mut end) = (Vec::new(), 0);
        for buffer in &buffers[self.shared_buffers..] {
            added_buffers.push(end as u64);
            if buffer.place == Place::Arena {
                end += buffer.bytes(sizes).next_multiple_of(ARENA_ALIGNMENT);
            }
        }
        let offsets = route
            .frame()
            .places
            .iter()
            .map(|(_, buffer, offset)| offset.eval(sizes) as u64 * buffers[*buffer].dtype.size() as u64);
        Ok(LibraryCall {
            kernels: self.kernels.iter().map(|kernels| kernels.bind(sizes)).collect::<Result<_>>()?,
            offsets: offsets.collect(),
            weights: self.weights.clone(),
            added_buffers,
            temporary_bytes: end,
            route: route.clone(),
            accepted,
            cudnn,
        })
    }
}

/// The workspace holds the route's temporaries, and then cuDNN's own.
struct LibraryCall {
    route: Arc<dyn Route>,
    accepted: Arc<Accepted>,
    kernels: Vec<Box<dyn Call>>,
    /// For each of the route's places, as are the next: the bytes from the start of its buffer.
    offsets: Vec<u64>,
    weights: Vec<Option<Arc<Allocation>>>,
    /// Where in the workspace each of the route's own buffers starts, if it is a temporary.
    added_buffers: Vec<u64>,
    temporary_bytes: usize,
    cudnn: Arc<Cudnn>,
}

impl LibraryCall {
    /// The addresses as the route's kernels see them.
    fn extend(&self, addresses: &Addresses) -> Addresses {
        let added = self.added_buffers.iter().map(|offset| addresses.workspace + offset);
        Addresses {
            buffers: addresses.buffers.iter().copied().chain(added).collect(),
            workspace: addresses.workspace + self.temporary_bytes as u64,
        }
    }

    fn address(&self, place: usize, addresses: &Addresses) -> Address {
        let weight = self.weights[place].as_ref().map(|weight| weight.address);
        weight.unwrap_or(addresses.buffers[self.route.frame().places[place].1]) + self.offsets[place]
    }

    /// # Safety
    /// As for [`Call::enqueue`], with addresses from [`extend`](Self::extend).
    unsafe fn execute(&self, stream: &Stream, addresses: &Addresses) -> Outcome {
        let places = self.route.frame().places.iter().enumerate();
        let on_device = places.map(|(place, &(id, ..))| (id, self.address(place, addresses)));
        let pack = self.accepted.graph.pack(self.cudnn.api, on_device, addresses.workspace)?;
        // SAFETY: each tensor's strides were read from where it lies, and the caller vouches for memory.
        unsafe { lock(&self.cudnn.runner).execute(stream, &self.accepted.plan.descriptor, &pack) }
    }
}

impl Call for LibraryCall {
    fn implementation(&self) -> Implementation {
        Implementation { name: "cudnn", reason: self.accepted.reason.clone() }
    }

    fn workspace_bytes(&self) -> usize {
        let kernels = self.kernels.iter().map(|call| call.workspace_bytes());
        self.temporary_bytes + kernels.fold(self.accepted.plan.workspace_bytes, usize::max)
    }

    unsafe fn enqueue(&self, stream: &Stream, addresses: &Addresses) -> Result<()> {
        let addresses = &self.extend(addresses);
        let (before, after) = self.kernels.split_at(self.route.frame().before.len());
        // SAFETY: the caller's promise, which covers the workspace and so the temporaries.
        unsafe {
            before.iter().try_for_each(|call| call.enqueue(stream, addresses))?;
            self.execute(stream, addresses).map_err(Error::Cudnn)?;
            after.iter().try_for_each(|call| call.enqueue(stream, addresses))
        }
    }

    /// Runs the graph on zeros. cuDNN loads an engine's kernels at their first use, which must not be captured.
    unsafe fn warm_up(&self, stream: &Stream, addresses: &Addresses) -> Result<()> {
        let addresses = &self.extend(addresses);
        for (place, &(id, ..)) in self.route.frame().places.iter().enumerate() {
            if self.weights[place].is_none() {
                let bytes = self.accepted.graph.tensors[id].bytes();
                // SAFETY: the tensor lies there, and the caller has no use for what it holds.
                unsafe { stream.fill_with_zeros(self.address(place, addresses), bytes)? };
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.execute(stream, addresses) }.map_err(Error::Cudnn)
    }
}

/// Two steps' kernels in one step.
struct InTurn([Box<dyn Call>; 2]);

impl Call for InTurn {
    fn implementation(&self) -> Implementation {
        let [first, Implementation { name, reason }] = self.0.each_ref().map(|call| call.implementation());
        Implementation { name, reason: format!("{reason}; after {first}") }
    }

    fn workspace_bytes(&self) -> usize {
        self.0[0].workspace_bytes().max(self.0[1].workspace_bytes())
    }

    unsafe fn enqueue(&self, stream: &Stream, addresses: &Addresses) -> Result<()> {
        // SAFETY: the caller's promise.
        self.0.iter().try_for_each(|call| unsafe { call.enqueue(stream, addresses) })
    }
}
