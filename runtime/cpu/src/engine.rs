//! The threads, weights and working memory that a session's plans share.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex};

use einfuse_cpu_kernels::{Error, Isa, LoadedStep, Processor, Threads};
use einfuse_plan::{Kernel, Place, Plan};
use einfuse_runtime::{host_memory, lock};

use crate::executable::{Executable, Workspace};
use crate::memory::{MappedFiles, Slabs};
use crate::pool::Pool;
use crate::weights::{Loader, Weights, check_length, packable, resident_bytes};

/// An engine is a handle, so its clones share the same threads, weights and workspaces.
#[derive(Clone)]
pub struct Engine {
    isa: Isa,
    pub(crate) pool: Arc<Pool>,
    weights: Arc<Mutex<Weights>>,
    /// The idle workspaces. There is only one, unless runs have overlapped.
    workspaces: Arc<Mutex<Vec<Workspace>>>,
}

impl Engine {
    /// An engine with the best instructions that the machine has. `threads` counts the caller; 0 means one for
    /// each core.
    pub fn new(threads: usize) -> Self {
        Self::with_isa(threads, Isa::best())
    }

    pub fn with_isa(threads: usize, isa: Isa) -> Self {
        let threads = NonZero::new(threads).or_else(|| std::thread::available_parallelism().ok());
        let pool = Arc::new(Pool::new(threads.map_or(1, NonZero::get)));
        Self { isa, pool, weights: Arc::default(), workspaces: Arc::default() }
    }

    pub fn threads(&self) -> usize {
        self.pool.count()
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn processor(&self) -> Processor {
        Processor::new(self.isa, self.threads())
    }

    /// Does all the work that does not depend on sizes: it chooses kernels, and derives and packs weights.
    pub fn load(&self, plan: Arc<Plan>) -> Result<Executable, Error> {
        self.load_with(plan, &MappedFiles::find())
    }

    pub(crate) fn load_with(&self, plan: Arc<Plan>, files: &MappedFiles) -> Result<Executable, Error> {
        let buffers = &plan.buffers;
        for buffer in buffers {
            if let Place::Weight(weight) = &buffer.place {
                check_length(buffer, weight)?;
            }
        }
        // Each weight alone may fit, and the system would kill the process part of the way through them.
        let weight_bytes = resident_bytes(&plan);
        if weight_bytes > host_memory() {
            return Err(Error::WeightsTooLarge { bytes: weight_bytes });
        }
        let mut weights = lock(&self.weights);
        let mut loader = Loader { engine: self, weights: &mut weights, files, slabs: Slabs::default() };
        let (mut steps, mut constants) = (BTreeMap::new(), vec![None; buffers.len()]);
        // A weight is in memory twice while it is packed, so the largest go first, before the rest have piled up.
        let mut order: Vec<_> = plan.steps.iter().enumerate().collect();
        order.sort_by_cached_key(|(_, step)| {
            Reverse(packable(step).map_or(0, |id| buffers[id].len.generous()))
        });
        for (position, step) in order {
            let loaded = LoadedStep::new(&plan, position, self.isa, &mut loader)?;
            let packed = packable(step).filter(|_| loaded.choice.method.packs());
            steps.insert(position, loaded);
            let readers = |buffer| match &step.kernel {
                Kernel::Routine { inputs, .. } => inputs.iter().filter(|&&input| input == buffer).count(),
                _ => step.operands().iter().filter(|operand| operand.buffer == buffer).count(),
            };
            for buffer in step.reads() {
                let only_packed = packed == Some(buffer) && readers(buffer) == 1;
                if let (Place::Weight(weight), None, false) =
                    (&buffers[buffer].place, &constants[buffer], only_packed)
                {
                    constants[buffer] = Some(loader.plain(weight)?);
                }
            }
        }
        weights.drop_unused();
        Ok(Executable::new(self.clone(), plan, steps.into_values().collect(), constants, weight_bytes))
    }

    /// An engine with the same threads, and no weights or memory.
    pub(crate) fn sibling(&self) -> Self {
        Self { weights: Arc::default(), workspaces: Arc::default(), ..self.clone() }
    }

    pub(crate) fn with_workspace<R>(&self, work: impl FnOnce(&mut Workspace) -> R) -> R {
        let mut workspace = lock(&self.workspaces).pop().unwrap_or_default();
        let result = work(&mut workspace);
        lock(&self.workspaces).push(workspace);
        result
    }
}
