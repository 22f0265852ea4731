//! The arena, and the CUDA graphs that have its address baked in.

use std::num::NonZero;
use std::sync::Arc;

use einfuse_plan::Sizes;
use lru::LruCache;

use crate::binding::{Binding, Residence};
use crate::driver::{Allocation, Context, CudaGraph, Stream};
use crate::error::{Error, Result};
use crate::step::Addresses;

/// How many runs are remembered, so as to notice one that repeats.
const REMEMBERED_RUNS: NonZero<usize> = NonZero::new(256).unwrap();

/// All that a graph depends on, apart from the arena.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub executable: usize,
    pub sizes: Sizes,
    pub residence: Residence,
}

/// What came of earlier runs with a key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Seen {
    Launched,
    /// The cause may last, and must not fail every later run too.
    FailedInCapture,
}

struct Captured {
    graph: CudaGraph,
    /// Keeps the graph's kernels and weights alive.
    binding: Arc<Binding>,
    prepared: bool,
}

/// What runs on an engine take turns to use.
pub(crate) struct Queue {
    context: Arc<Context>,
    pub stream: Stream,
    graphs: LruCache<Key, Captured>,
    arena: Option<Allocation>,
    /// Kept apart from the graphs, so that a stream of new shapes evicts none.
    seen: LruCache<Key, Seen>,
    keeps_graphs: bool,
    pub captures: usize,
    pub replays: usize,
}

impl Queue {
    pub fn new(context: &Arc<Context>, most_graphs: usize) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            stream: Stream::new(context)?,
            graphs: LruCache::sparse(NonZero::new(most_graphs).unwrap_or(NonZero::<usize>::MIN)),
            arena: None,
            seen: LruCache::new(REMEMBERED_RUNS),
            keeps_graphs: most_graphs > 0,
            captures: 0,
            replays: 0,
        })
    }

    pub fn graphs_kept(&self) -> usize {
        self.graphs.len()
    }

    /// Makes room for a run, and says where its buffers lie.
    pub fn reserve(&mut self, binding: &Binding, residence: &Residence) -> Result<Addresses> {
        let needed = binding.bytes(residence);
        let base = match &self.arena {
            Some(arena) if arena.bytes >= needed => arena.address,
            _ => self.grow(needed)?,
        };
        self.stream.discard(base, needed)?;
        Ok(binding.addresses(base, residence))
    }

    /// Moving the arena voids every graph. Prepared ones are captured again now, and the rest when they next run.
    fn grow(&mut self, needed: usize) -> Result<u64> {
        // Room to spare, so that a length that creeps up does not move the arena at every run.
        let generous = self.arena.as_ref().map_or(0, |arena| arena.bytes + arena.bytes / 2).max(needed);
        let voided = std::iter::from_fn(|| self.graphs.pop_lru()).filter(|(_, captured)| captured.prepared);
        let prepared: Vec<_> = voided.map(|(key, captured)| (key, captured.binding)).collect();
        self.arena = None;
        let arena = match Allocation::new(&self.context, generous) {
            Err(Error::OutOfMemory { .. }) if generous > needed => Allocation::new(&self.context, needed),
            result => result,
        }?;
        let base = self.arena.insert(arena).address;
        for (key, binding) in prepared {
            let addresses = binding.addresses(base, &key.residence);
            self.capture(key, &binding, &addresses, true)?;
        }
        Ok(base)
    }

    fn capture(
        &mut self,
        key: Key,
        binding: &Arc<Binding>,
        addresses: &Addresses,
        prepared: bool,
    ) -> Result<()> {
        if self.keeps_graphs && !binding.steps.is_empty() {
            // SAFETY: nothing runs until the graph is replayed.
            let graph =
                self.stream.capture(|| unsafe { binding.enqueue(&self.stream, addresses, || Ok(())) })?;
            self.graphs.put(key, Captured { graph, binding: binding.clone(), prepared });
            self.captures += 1;
        }
        Ok(())
    }

    pub fn prepare(&mut self, key: Key, binding: &Arc<Binding>) -> Result<()> {
        let addresses = self.reserve(binding, &key.residence)?;
        match self.graphs.get_mut(&key) {
            Some(captured) => captured.prepared = true,
            None => {
                // SAFETY: every buffer is in the arena, which holds nothing between runs.
                let warmed = binding
                    .steps
                    .iter()
                    .try_for_each(|step| unsafe { step.warm_up(&self.stream, &addresses) });
                warmed.and(self.stream.synchronize())?;
                self.capture(key, binding, &addresses, true)?;
            }
        }
        Ok(())
    }

    /// Starts the steps: as one graph if this run has come before, and else one launch at a time.
    ///
    /// # Safety
    /// The addresses must be the latest from [`reserve`](Self::reserve), and the key's must last until the work
    /// ends.
    pub unsafe fn start(&mut self, key: Key, binding: &Arc<Binding>, addresses: &Addresses) -> Result<()> {
        let seen = self.seen.get(&key).copied();
        if seen == Some(Seen::Launched) && self.graphs.get(&key).is_none() {
            let captured = self.capture(key.clone(), binding, addresses, false);
            captured.inspect_err(|_| _ = self.seen.put(key.clone(), Seen::FailedInCapture))?;
        }
        let Some(captured) = self.graphs.get(&key) else {
            // SAFETY: the caller's promise.
            unsafe { binding.enqueue(&self.stream, addresses, || Ok(()))? };
            // A run that failed does not count: a library's first call must not be captured.
            self.seen.put(key, seen.unwrap_or(Seen::Launched));
            return Ok(());
        };
        self.replays += 1;
        // SAFETY: the arena has not moved since the capture, and the caller's addresses are in the key.
        unsafe { self.stream.replay(&captured.graph) }
    }

    /// The sizes that an executable has been prepared for, and still has a graph at.
    pub fn prepared(&self, executable: usize) -> Vec<Sizes> {
        let own = self
            .graphs
            .iter()
            .rev()
            .filter(|(key, captured)| key.executable == executable && captured.prepared);
        own.map(|(key, _)| key.sizes.clone()).collect()
    }

    pub fn forget(&mut self, executable: usize) {
        self.graphs.retain(|key, _| key.executable != executable);
        self.seen.retain(|key, _| key.executable != executable);
    }
}
