//! Weights, each worked out and packed once for all the plans of an engine.

use std::sync::Arc;

use bytes::Bytes;
use einfuse_cpu_kernels::{Error, PackJob, PackedForm, PackedWeights, Packing, Scratch, Threads};
use einfuse_plan::{Buffer, BufferId, Kernel, Place, Plan, Routine, Sizes, Step, Tensor, Weight};
use einfuse_runtime::interruptible;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Engine;
use crate::memory::{Block, MappedFiles, Slabs};

/// A weight as its buffer lays it out: a recipe is run, and an encoded weight is decoded.
pub fn evaluate(weight: &Weight) -> Result<Tensor, Error> {
    evaluate_with(weight, &|recipe| derive(recipe, &Engine::new(0), &MappedFiles::find()))
}

fn evaluate_with(
    weight: &Weight,
    run: &dyn Fn(&Arc<Plan>) -> Result<Tensor, Error>,
) -> Result<Tensor, Error> {
    match weight {
        Weight::Stored(stored) => Ok(stored.0.clone()),
        Weight::Derived(recipe) => run(recipe),
        Weight::Encoded(encoded) => {
            let parts: Vec<Tensor> =
                encoded.parts().map(|part| evaluate_with(part, run)).collect::<Result<_, _>>()?;
            let blocks = parts[0].bytes().chunks(encoded.encoding.block_bytes()).enumerate();
            let elements = blocks.flat_map(|(block, bytes)| {
                let (scale, zero) = (parts[1].get(block), parts.get(2).map(|zeros| zeros.get(block)));
                encoded.encoding.decode(bytes.iter().copied(), scale, zero)
            });
            Ok(Tensor::from_scalars(encoded.dtype, elements))
        }
    }
}

/// The engine must be a temporary one, so that the recipe's own weights and memory are freed with it.
fn derive(recipe: &Arc<Plan>, engine: &Engine, files: &MappedFiles) -> Result<Tensor, Error> {
    let invalid =
        || Error::InvalidPlan("a weight's recipe must have one output, of the length it states".into());
    let ([output], sizes) = (&recipe.outputs[..], Sizes::default()) else { return Err(invalid()) };
    let buffer = &recipe.buffers[output.buffer];
    let mut block = Block::new(buffer.bytes(&sizes))?;
    let executable = engine.load_with(Arc::clone(recipe), files)?;
    // Loading holds locks, so it is not interrupted.
    interruptible(|| false, || executable.run(&sizes, &[], &mut [block.as_mut()]))?;
    for buffer in &recipe.buffers {
        if let Place::Weight(Weight::Stored(source)) = &buffer.place {
            files.release(source.0.bytes());
        }
    }
    let shape = output.shape.iter().map(|extent| extent.eval(&sizes) as usize).collect();
    Tensor::from_bytes(buffer.dtype, shape, Bytes::from_owner(block)).ok_or_else(invalid)
}

#[derive(Default)]
pub(crate) struct Weights {
    /// A derived weight is kept only if some step reads it unpacked.
    derived: FxHashMap<Weight, Arc<Bytes>>,
    packed: FxHashMap<Packing, Arc<Bytes>>,
}

impl Weights {
    /// Plans that are fixed to one size each bring weights of their own, which would pile up.
    pub fn drop_unused(&mut self) {
        self.derived.retain(|_, bytes| Arc::strong_count(bytes) > 1);
        self.packed.retain(|_, block| Arc::strong_count(block) > 1);
    }
}

/// Supplies the weights of a plan that is being loaded.
pub(crate) struct Loader<'a> {
    pub engine: &'a Engine,
    pub weights: &'a mut Weights,
    pub files: &'a MappedFiles,
    pub slabs: Slabs,
}

impl Loader<'_> {
    fn bytes(&self, weight: &Weight) -> Result<Bytes, Error> {
        if let Some(bytes) = self.weights.derived.get(weight) {
            return Ok(Bytes::clone(bytes));
        }
        Ok(evaluate_with(weight, &|recipe| derive(recipe, &self.engine.sibling(), self.files))?
            .bytes()
            .clone())
    }

    /// A weight as its buffer lays it out.
    pub fn plain(&mut self, weight: &Weight) -> Result<Arc<Bytes>, Error> {
        if let Some(bytes) = self.weights.derived.get(weight) {
            return Ok(Arc::clone(bytes));
        }
        let bytes = Arc::new(self.bytes(weight)?);
        if !matches!(weight, Weight::Stored(_)) {
            self.weights.derived.insert(weight.clone(), bytes.clone());
        }
        Ok(bytes)
    }
}

// SAFETY: loading has checked the weights' lengths, and the job gets the memory that it asks for.
unsafe impl PackedWeights for Loader<'_> {
    /// Only the packed form is kept, so that a weight is not held twice.
    fn get_or_pack(&mut self, packing: Packing, job: PackJob) -> Result<Arc<Bytes>, Error> {
        if let Some(block) = self.weights.packed.get(&packing) {
            return Ok(Arc::clone(block));
        }
        let sources = match (&packing.weight, packing.form) {
            (Weight::Encoded(encoded), PackedForm::Codes) => encoded.parts().collect(),
            (weight, _) => vec![weight],
        };
        let sources: Vec<Bytes> =
            sources.into_iter().map(|part| self.bytes(part)).collect::<Result<_, _>>()?;
        let pool = &self.engine.pool;
        let (part, staging) = (self.slabs.take(job.bytes)?, Block::new(pool.count() * job.scratch_bytes)?);
        pool.run(job.tasks, &|task, thread| {
            (job.task)(task, &sources, Scratch(part.start()), staging.scratch(thread * job.scratch_bytes));
        });
        let block = Arc::new(Bytes::from_owner(part));
        sources.iter().for_each(|source| self.files.release(source));
        self.weights.packed.insert(packing, Arc::clone(&block));
        Ok(block)
    }
}

/// The buffer that a step may pack, if that is a weight.
pub(crate) fn packable(step: &Step) -> Option<BufferId> {
    match &step.kernel {
        Kernel::Matmul(kernel) => Some(kernel.b.buffer),
        Kernel::Routine { routine: Routine::Recurrence(recurrence), inputs, .. } => {
            Some(recurrence.named(inputs).weights)
        }
        _ => None,
    }
}

/// The least memory that a loaded plan's weights take. Those that are read where the model has them take none.
pub(crate) fn resident_bytes(plan: &Plan) -> usize {
    let packed: FxHashSet<_> = plan.steps.iter().filter_map(packable).collect();
    let resident = plan.buffers.iter().enumerate().filter(|(id, buffer)| match buffer.place {
        Place::Weight(Weight::Derived(_) | Weight::Encoded(_)) => true,
        Place::Weight(Weight::Stored(_)) => packed.contains(id),
        _ => false,
    });
    resident.map(|(_, buffer)| buffer.packed_bytes(&Sizes::default())).fold(0, usize::saturating_add)
}

/// Fails unless a weight has as many bytes as its buffer says.
pub(crate) fn check_length(buffer: &Buffer, weight: &Weight) -> Result<(), Error> {
    let bytes = if weight.size() == 0 { 0 } else { weight.size() * weight.dtype().size() };
    let has_parts = buffer.encoded().is_none_or(|encoded| {
        let parts: Vec<_> = encoded.parts().map(|part| (part.dtype(), part.size() as i64)).collect();
        encoded.encoding.decoded_len(&parts).is_some()
    });
    let fits = buffer.len.as_const().is_some() && buffer.bytes(&Sizes::default()) <= bytes && has_parts;
    if fits {
        Ok(())
    } else {
        Err(Error::InvalidPlan(format!("the weight `{}` is shorter than its buffer", buffer.name)))
    }
}
