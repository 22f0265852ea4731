//! The kernels and weights on the device, which all of an engine's plans share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use einfuse_cuda_kernels::{Alternative, KernelSource};
use einfuse_plan::{Tensor, Weight};
use indexmap::IndexMap;

use crate::compile::Compiler;
use crate::driver::{Allocation, Context, Function, Stream};
use crate::engine::Options;
use crate::error::Result;

/// Gives a weight's contents.
pub(crate) type Evaluate = Box<dyn Fn(&Weight) -> Result<Tensor> + Send>;

pub(crate) struct Store {
    context: Arc<Context>,
    stream: Stream,
    pub compiler: Compiler,
    evaluate: Evaluate,
    /// The loaded kernels, keyed by their source text.
    functions: HashMap<String, Arc<Function>>,
    most_idle_kernels: usize,
    overlaps: bool,
    /// A weight stays on the device while a plan uses it.
    weights: HashMap<Weight, Weak<Allocation>>,
    pub weights_uploaded: usize,
}

/// The context must be current for all that changes the store.
impl Store {
    pub fn new(
        context: &Arc<Context>,
        compiler: Compiler,
        evaluate: Evaluate,
        options: &Options,
    ) -> Result<Self> {
        let (stream, (functions, weights, weights_uploaded)) = (Stream::new(context)?, Default::default());
        Ok(Self {
            context: context.clone(),
            stream,
            compiler,
            evaluate,
            functions,
            most_idle_kernels: options.most_idle_kernels,
            overlaps: options.overlap,
            weights,
            weights_uploaded,
        })
    }

    /// Compiles and loads the kernels that are not there yet.
    pub fn compile(&mut self, sources: &[Arc<KernelSource>]) -> Result<()> {
        let new = sources.iter().filter(|source| !self.functions.contains_key(&source.text));
        let distinct: IndexMap<_, _> = new.map(|source| (&source.text, source.clone())).collect();
        let sources: Vec<_> = distinct.into_values().collect();
        for (source, image) in sources.iter().zip(self.compiler.compile_all(&sources)?) {
            let mut function = Function::load(&self.context, &image, source.name, source.shared_bytes)?;
            function.can_overlap &= self.overlaps;
            self.functions.insert(source.text.clone(), Arc::new(function));
        }
        Ok(())
    }

    /// Gives a plan the kernels and weights that it needs.
    pub fn supply<'a>(
        &mut self,
        to: &mut Resources,
        kernels: &[Arc<KernelSource>],
        weights: impl IntoIterator<Item = &'a Weight>,
    ) -> Result<()> {
        self.weights.retain(|_, memory| memory.strong_count() > 0);
        self.compile(kernels)?;
        to.functions
            .extend(kernels.iter().map(|source| (identity(source), self.functions[&source.text].clone())));
        for weight in weights {
            to.weights.insert(weight.clone(), self.upload(weight)?);
        }
        let is_idle = |function: &Arc<Function>| Arc::strong_count(function) == 1;
        if self.functions.values().filter(|function| is_idle(function)).count() > self.most_idle_kernels {
            self.functions.retain(|_, function| !is_idle(function));
        }
        Ok(())
    }

    fn upload(&mut self, weight: &Weight) -> Result<Arc<Allocation>> {
        if let Some(memory) = self.weights.get(weight).and_then(Weak::upgrade) {
            return Ok(memory);
        }
        let tensor = (self.evaluate)(weight)?;
        let memory = Arc::new(Allocation::new(&self.context, tensor.bytes().len())?);
        self.stream.write(&memory, tensor.bytes())?;
        self.weights.insert(weight.clone(), Arc::downgrade(&memory));
        self.weights_uploaded += 1;
        Ok(memory)
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights.values().filter_map(Weak::upgrade).map(|weight| weight.bytes).sum()
    }
}

/// One plan's share of the store, which this keeps on the device.
#[derive(Default)]
pub(crate) struct Resources {
    /// The plan's kernels, keyed by the [`identity`] of their source.
    functions: HashMap<usize, Arc<Function>>,
    pub weights: HashMap<Weight, Arc<Allocation>>,
}

impl Resources {
    pub fn function(&self, source: &Arc<KernelSource>) -> &Arc<Function> {
        &self.functions[&identity(source)]
    }

    /// Whether it has all that an alternative needs.
    pub fn serve(&self, alternative: &Alternative) -> bool {
        alternative.kernels().all(|source| self.functions.contains_key(&identity(source)))
            && alternative.weights().all(|weight| self.weights.contains_key(weight))
    }
}

/// A source's address, which is quicker to hash than its text. The plan's candidates keep it from being reused.
fn identity(source: &Arc<KernelSource>) -> usize {
    Arc::as_ptr(source).addr()
}
