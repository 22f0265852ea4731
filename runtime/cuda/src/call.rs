//! A step as the stream sees it: launches of our kernels, or a call into a library.

use std::fmt;
use std::sync::Arc;

use einfuse_plan::{Sizes, Weight};

use crate::driver::{Address, Allocation, Function, MapLayout, Parameter, Stream};
use crate::error::{Error, Result};
use crate::generate::{Argument, Kernels, Limit, Scheduler};

/// What runs a step at given sizes, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Implementation {
    /// A kernel or a library, such as `flash_attention`.
    pub name: &'static str,
    pub reason: String,
}

impl fmt::Display for Implementation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.reason)
    }
}

/// Where one run keeps things.
pub(crate) struct Addresses {
    /// By buffer; 0 for a weight, whose address the step holds.
    pub buffers: Vec<Address>,
    pub workspace: Address,
}

/// A step at fixed sizes.
pub(crate) trait Call: Send + Sync {
    fn implementation(&self) -> Implementation;

    /// Scratch memory, which is the step's only while it runs.
    fn workspace_bytes(&self) -> usize;

    /// Must be fit for capture in a graph: it neither allocates nor waits.
    ///
    /// # Safety
    /// The addresses must be laid out for the sizes that this was bound to, and last until the work ends.
    unsafe fn enqueue(&self, stream: &Stream, addresses: &Addresses) -> Result<()>;

    /// Does what must be done once before a capture, if no run has done it. It may overwrite any buffer.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn warm_up(&self, _stream: &Stream, _addresses: &Addresses) -> Result<()> {
        Ok(())
    }
}

/// A call with more to say about why it was chosen.
pub(crate) struct Remarked {
    pub call: Box<dyn Call>,
    pub remark: String,
}

impl Call for Remarked {
    fn implementation(&self) -> Implementation {
        let Implementation { name, reason } = self.call.implementation();
        Implementation { name, reason: format!("{reason}; {}", self.remark) }
    }

    fn workspace_bytes(&self) -> usize {
        self.call.workspace_bytes()
    }

    unsafe fn enqueue(&self, stream: &Stream, addresses: &Addresses) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.call.enqueue(stream, addresses) }
    }

    unsafe fn warm_up(&self, stream: &Stream, addresses: &Addresses) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.call.warm_up(stream, addresses) }
    }
}

/// A step that is loaded, and waits for its sizes.
pub(crate) trait Bind: Send + Sync {
    /// The context is current, and no capture is under way.
    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Call>>;
}

/// An argument that is known but for the run's addresses.
#[derive(Clone)]
enum Value {
    Buffer(usize),
    /// So many bytes into it.
    Workspace(u64),
    /// Keeps the memory alive for as long as a graph may name it.
    Memory(Arc<Allocation>, usize),
    Number(i64),
    Map(Box<Value>, MapLayout),
}

impl Value {
    /// `None` unless it is the same at every size. For a map, this is its memory.
    fn fixed(argument: &Argument, step: usize, resources: &mut impl Resources) -> Result<Option<Self>> {
        Ok(match argument {
            Argument::Buffer(buffer) => Some(Self::Buffer(*buffer)),
            Argument::Weight(weight) => Some(Self::Memory(resources.weight(weight)?, 0)),
            Argument::Fault => Some(resources.fault(step)).map(|(all, at)| Self::Memory(all, at)),
            Argument::Workspace => Some(Self::Workspace(0)),
            Argument::Map(map) => Self::fixed(&map.memory, step, resources)?,
            Argument::Dim(_) | Argument::Splits | Argument::Scratch(_) => None,
        })
    }

    fn bound(argument: &Argument, fixed: &Option<Self>, sizes: &Sizes, splits: i64) -> Self {
        match (argument, fixed) {
            (Argument::Map(map), _) => {
                Self::Map(Box::new(Self::bound(&map.memory, fixed, sizes, splits)), map.layout(sizes))
            }
            (_, Some(value)) => value.clone(),
            (Argument::Dim(name), _) => Self::Number(sizes.get(*name).unwrap_or(1)),
            (Argument::Scratch(offset), _) => Self::Workspace(offset.eval(sizes) as u64),
            _ => Self::Number(splits),
        }
    }

    fn word(&self, addresses: &Addresses) -> u64 {
        match self {
            Self::Buffer(buffer) => addresses.buffers[*buffer],
            Self::Workspace(offset) => addresses.workspace + offset,
            Self::Memory(memory, offset) => memory.address + *offset as u64,
            Self::Number(number) => *number as u64,
            Self::Map(memory, _) => memory.word(addresses),
        }
    }
}

/// What the engine keeps on the device for a step's kernels.
pub(crate) trait Resources {
    fn function(&self, source: &str) -> Arc<Function>;
    fn weight(&mut self, weight: &Weight) -> Result<Arc<Allocation>>;
    /// A record for the step to report a position that is out of range, as memory and an offset in it.
    fn fault(&mut self, step: usize) -> (Arc<Allocation>, usize);
}

/// A step with everything done that does not depend on sizes.
pub(crate) struct LoadedStep {
    position: usize,
    kernels: Vec<LoadedKernel>,
    limits: Vec<Limit>,
    schedule: Scheduler,
}

struct LoadedKernel {
    function: Arc<Function>,
    /// Each with its value, if that is the same at every size.
    arguments: Vec<(Argument, Option<Value>)>,
}

impl LoadedStep {
    pub fn new(position: usize, kernels: Kernels, resources: &mut impl Resources) -> Result<Self> {
        let Kernels { sources, limits, schedule } = kernels;
        let mut kernels = Vec::new();
        for source in sources {
            let mut arguments = Vec::new();
            for argument in source.arguments {
                let value = Value::fixed(&argument, position, resources)?;
                arguments.push((argument, value));
            }
            kernels.push(LoadedKernel { function: resources.function(&source.text), arguments });
        }
        Ok(Self { position, kernels, limits, schedule })
    }
}

impl Bind for LoadedStep {
    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Call>> {
        let within = |what, count, limit| match count <= limit {
            true => Ok(count),
            false => Err(Error::TooLarge { step: self.position, what, count, limit }),
        };
        for Limit { what, count } in &self.limits {
            within(what, count.eval(sizes), Limit::MOST)?;
        }
        let schedule = (self.schedule)(sizes);
        let mut launches = Vec::new();
        for launch in schedule.launches {
            let kernel = &self.kernels[launch.source];
            let value = |(argument, fixed): &(_, _)| Value::bound(argument, fixed, sizes, schedule.splits);
            launches.push(BoundLaunch {
                function: kernel.function.clone(),
                blocks: within("blocks", launch.blocks, i32::MAX.into())? as u32,
                threads: launch.threads,
                arguments: kernel.arguments.iter().map(value).collect(),
            });
        }
        let (mut implementation, workspace_bytes) = (schedule.implementation, schedule.workspace_bytes);
        if launches.iter().any(|launch| launch.function.is_serialised) {
            implementation.reason +=
                "; slowed, since NVRTC serialised its wgmma: try tuning, or a newer NVRTC";
        }
        Ok(Box::new(Launches { implementation, workspace_bytes, launches }))
    }
}

struct Launches {
    implementation: Implementation,
    workspace_bytes: usize,
    launches: Vec<BoundLaunch>,
}

struct BoundLaunch {
    function: Arc<Function>,
    blocks: u32,
    threads: [u32; 2],
    arguments: Vec<Value>,
}

impl Call for Launches {
    fn implementation(&self) -> Implementation {
        self.implementation.clone()
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn enqueue(&self, stream: &Stream, addresses: &Addresses) -> Result<()> {
        let resolve = |value: &Value| match value {
            Value::Map(_, layout) => layout.encode(value.word(addresses)),
            _ => Ok(Parameter::Word(value.word(addresses))),
        };
        for launch in self.launches.iter().filter(|launch| launch.blocks > 0) {
            let arguments = launch.arguments.iter().map(resolve).collect::<Result<Vec<_>>>()?;
            // SAFETY: the kernel's signature was generated from the same list, and the caller vouches for memory.
            unsafe { launch.function.launch(stream, launch.blocks, launch.threads, &arguments)? };
        }
        Ok(())
    }
}
