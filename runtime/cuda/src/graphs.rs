//! Starts a run's launches as a CUDA graph, which serves all sizes and addresses that launch the same kernels.
//!
//! A graph is built a node at a time, so no run ever captures. Before each launch, the nodes whose grids or arguments
//! have changed are updated. A library's call joins the graph where it has been recorded, and otherwise cuts it.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lru::LruCache;

use crate::binding::Binding;
use crate::driver::{Context, Graph, GraphExec, Node, Stream};
use crate::engine::Shared;
use crate::error::Result;
use crate::launch::{BoundLaunch, Work};
use crate::step::Addresses;

/// How many sequences of launches are remembered, so as to notice one that repeats.
const REMEMBERED: NonZero<usize> = NonZero::new(64).unwrap();

/// What an update cannot change about a launch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Identity {
    /// By the address of its function, which the plan keeps from being reused.
    Kernel(usize),
    Recording(usize),
    Unrecorded,
}

fn identities(launches: &[Arc<BoundLaunch>], addresses: &Addresses) -> Vec<Identity> {
    let identity = |launch: &Arc<BoundLaunch>| match &launch.work {
        Work::Kernel(kernel) => Identity::Kernel(Arc::as_ptr(&kernel.function).addr()),
        Work::Library(library) => {
            let arguments = Vec::from_iter(launch.arguments(addresses));
            library.recording(&arguments).map_or(Identity::Unrecorded, Identity::Recording)
        }
    };
    launches.iter().map(identity).collect()
}

/// A sequence of launches, in as few graphs as its library calls allow.
pub(crate) struct Replay(Vec<Piece>);

enum Piece {
    /// A launch that is made by itself, by its position.
    Alone(usize),
    Graph(GraphExec, Vec<KernelNode>),
}

/// A kernel in a graph, as it was last set.
struct KernelNode {
    node: Node,
    position: usize,
    launch: Arc<BoundLaunch>,
    arguments: Vec<u64>,
}

impl Replay {
    pub fn new(context: &Arc<Context>, launches: &[Arc<BoundLaunch>], addresses: &Addresses) -> Result<Self> {
        let (identities, mut pieces, mut start) = (identities(launches, addresses), Vec::new(), 0);
        for run in identities.chunk_by(|&a, &b| a != Identity::Unrecorded && b != Identity::Unrecorded) {
            // Between two library calls, a graph of one kernel would cost more than the kernel's own launch.
            pieces.push(match run {
                [only] if *only == Identity::Unrecorded || launches.len() > 1 => Piece::Alone(start),
                _ => Self::build(context, &launches[..start + run.len()], start, addresses)?,
            });
            start += run.len();
        }
        Ok(Self(pieces))
    }

    /// A graph of the launches from `start` on.
    fn build(
        context: &Arc<Context>,
        launches: &[Arc<BoundLaunch>],
        start: usize,
        addresses: &Addresses,
    ) -> Result<Piece> {
        let (mut graph, mut nodes, mut last) = (Graph::new(context)?, Vec::new(), None);
        for (position, launch) in launches.iter().enumerate().skip(start) {
            let arguments = Vec::from_iter(launch.arguments(addresses));
            last = Some(match &launch.work {
                Work::Library(library) => library.add_to(&mut graph, &arguments, last)?,
                Work::Kernel(kernel) => {
                    let follows_kernel = position > start && launches[position - 1].kernel().is_some();
                    let overlaps = follows_kernel && kernel.function.can_overlap;
                    let node = graph.add_kernel(&kernel.call(&arguments)?, last, overlaps)?;
                    nodes.push(KernelNode { node, position, launch: launch.clone(), arguments });
                    node
                }
            });
        }
        Ok(Piece::Graph(graph.instantiate()?, nodes))
    }

    /// # Safety
    /// As for [`BoundLaunch::enqueue`], and the launches must have the identities of those that it was made from.
    pub unsafe fn launch(
        &mut self,
        stream: &Stream,
        launches: &[Arc<BoundLaunch>],
        addresses: &Addresses,
    ) -> Result<()> {
        for piece in &mut self.0 {
            match piece {
                // SAFETY: the caller's promise.
                Piece::Alone(position) => unsafe { launches[*position].enqueue(stream, addresses, false)? },
                Piece::Graph(graph, nodes) => {
                    nodes
                        .iter_mut()
                        .try_for_each(|node| node.update(graph, &launches[node.position], addresses))?;
                    // SAFETY: the caller's promise, now that the graph holds these launches at these addresses.
                    unsafe { graph.launch(stream)? }
                }
            }
        }
        Ok(())
    }

    fn has_graph(&self) -> bool {
        self.0.iter().any(|piece| matches!(piece, Piece::Graph(..)))
    }
}

impl KernelNode {
    fn update(
        &mut self,
        graph: &mut GraphExec,
        launch: &Arc<BoundLaunch>,
        addresses: &Addresses,
    ) -> Result<()> {
        let (old, new) = self.launch.kernel().zip(launch.kernel()).expect("both launches are of one kernel");
        if !(old.is_like(new) && launch.arguments(addresses).eq(self.arguments.iter().copied())) {
            let arguments = Vec::from_iter(launch.arguments(addresses));
            graph.update(self.node, &new.call(&arguments)?)?;
            (self.launch, self.arguments) = (launch.clone(), arguments);
        }
        Ok(())
    }
}

/// What came of earlier runs with the same launches.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Seen {
    Launched,
    /// The cause may last, and must not fail every later run too.
    FailedToBuild,
}

/// The graphs of one loaded plan.
pub(crate) struct Graphs {
    /// `None` if no graphs are kept.
    built: Option<LruCache<Vec<Identity>, Replay>>,
    seen: LruCache<Vec<Identity>, Seen>,
}

/// The context must be current for all but `new`.
impl Graphs {
    pub fn new(most: usize) -> Self {
        Self { built: NonZero::new(most).map(LruCache::sparse), seen: LruCache::sparse(REMEMBERED) }
    }

    /// Records the library calls, and builds the graph.
    ///
    /// # Safety
    /// As for [`BoundLaunch::record`].
    pub unsafe fn prepare(
        &mut self,
        shared: &Shared,
        stream: &Stream,
        binding: &Binding,
        addresses: &Addresses,
    ) -> Result<()> {
        let Some(built) = &mut self.built else { return Ok(()) };
        // SAFETY: the caller's promise.
        binding.launches.iter().try_for_each(|launch| unsafe { launch.record(stream, addresses, false) })?;
        let key = identities(&binding.launches, addresses);
        built.try_get_or_insert(key, || build(shared, binding, addresses)).map(drop)
    }

    /// Starts the launches: as a graph if they have come before, and else one at a time.
    ///
    /// # Safety
    /// As for [`Binding::enqueue`].
    pub unsafe fn launch(
        &mut self,
        shared: &Shared,
        stream: &Stream,
        binding: &Binding,
        addresses: &Addresses,
    ) -> Result<()> {
        if let Some(built) = &mut self.built {
            let key = identities(&binding.launches, addresses);
            if built.contains(&key) || self.seen.get(&key) == Some(&Seen::Launched) {
                let replay = built.try_get_or_insert_mut_ref(&key, || build(shared, binding, addresses));
                let replay = replay.inspect_err(|_| _ = self.seen.put(key, Seen::FailedToBuild))?;
                shared.graphs_replayed.fetch_add(replay.has_graph().into(), Relaxed);
                // SAFETY: the caller's promise, and the identities are the key.
                return unsafe { replay.launch(stream, &binding.launches, addresses) };
            }
            self.seen.get_or_insert(key, || Seen::Launched);
        }
        // SAFETY: the caller's promise.
        unsafe { binding.enqueue(stream, addresses, || Ok(())) }
    }
}

fn build(shared: &Shared, binding: &Binding, addresses: &Addresses) -> Result<Replay> {
    let replay = Replay::new(&shared.context, &binding.launches, addresses)?;
    shared.graphs_built.fetch_add(replay.has_graph().into(), Relaxed);
    Ok(replay)
}
