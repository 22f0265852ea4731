//! One launch of a schedule on the device: a kernel of ours or a library's call, known but for a run's addresses.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use einfuse_cuda_kernels::{Call, Launch, MapLayout, Memory, Pointer, Value};
use einfuse_plan::BufferId;
use lru::LruCache;

use crate::cublaslt::Multiplication;
use crate::cudnn::Execution;
use crate::driver::{Address, Function, Graph, Held, KernelCall, Node, Parameter, Stream, encode_map};
use crate::error::{Error, Result};
use crate::faults::Faults;
use crate::lock;
use crate::step::Addresses;
use crate::store::Resources;

/// For how many sets of addresses a library's call stays recorded.
const KEPT_RECORDINGS: NonZero<usize> = NonZero::new(16).unwrap();

/// It keeps its kernel, weights and record of faults alive.
pub(crate) struct BoundLaunch {
    pub work: Work,
    /// One for each argument. A library's call has its workspace as one more.
    words: Vec<Word>,
    _held: Vec<Held>,
}

pub(crate) enum Work {
    Kernel(Kernel),
    Library(Box<Library>),
}

pub(crate) struct Kernel {
    pub function: Arc<Function>,
    blocks: u32,
    threads: [u32; 2],
    /// The arguments that are tensor maps, by position.
    maps: Vec<(usize, MapLayout)>,
}

/// A call that a library has accepted.
pub(crate) enum LibraryCall {
    Cublaslt(Multiplication),
    Cudnn(Execution),
}

pub(crate) struct Library {
    /// What the call launched, by its arguments. Each has a number that no other recording has had.
    recordings: Mutex<LruCache<Vec<u64>, (usize, Graph)>>,
    call: LibraryCall,
    /// The bytes that each argument points to.
    spans: Vec<usize>,
}

/// A number or an address.
enum Word {
    /// The same in every run.
    Fixed(u64),
    /// Each with an offset in bytes.
    Buffer(BufferId, u64),
    Workspace(u64),
    Counters(u64),
    /// The address of the plan's own record.
    Fault(Address),
}

impl BoundLaunch {
    /// `call` is taken if the launch is a library's. `step` is a position in the plan.
    pub fn new(
        launch: &Launch,
        call: &mut Option<LibraryCall>,
        resources: &Resources,
        faults: Option<&Arc<Faults>>,
        step: usize,
    ) -> Self {
        let mut held: Vec<Held> = Vec::new();
        let word = |value: &Value| match value {
            Value::Number(number) => Word::Fixed(*number as u64),
            Value::Pointer(Pointer { memory, offset }) | Value::Map(Pointer { memory, offset }, _) => {
                match memory {
                    Memory::Buffer(buffer) => Word::Buffer(*buffer, *offset),
                    Memory::Workspace => Word::Workspace(*offset),
                    Memory::Counters => Word::Counters(*offset),
                    Memory::Weight(weight) => {
                        let memory = &resources.weights[weight];
                        held.push(memory.clone());
                        Word::Fixed(memory.address.wrapping_add(*offset))
                    }
                    Memory::Fault { ahead } => {
                        let faults = faults.expect("a plan with a lookup has records");
                        held.push(faults.clone());
                        Word::Fault(faults.address(step + ahead))
                    }
                }
            }
        };
        let mut words: Vec<_> = launch.arguments.iter().map(word).collect();
        let mut library = |spans| {
            words.push(Word::Workspace(0));
            let call = call.take().expect("a library's call is bound only once it is accepted");
            Work::Library(Box::new(Library {
                recordings: LruCache::sparse(KEPT_RECORDINGS).into(),
                call,
                spans,
            }))
        };
        let work = match &launch.call {
            Call::Kernel { source, blocks, threads, .. } => {
                let maps = launch.arguments.iter().enumerate().filter_map(|(position, value)| match value {
                    Value::Map(_, layout) => Some((position, layout.clone())),
                    _ => None,
                });
                let function = resources.function(source).clone();
                Work::Kernel(Kernel { function, blocks: *blocks, threads: *threads, maps: maps.collect() })
            }
            Call::Cublaslt(call) => library(call.problem.spans().into()),
            Call::Cudnn(call) => {
                library(call.tensors.iter().map(|&id| call.graph.tensors[id].bytes()).collect())
            }
        };
        Self { work, words, _held: held }
    }

    pub fn kernel(&self) -> Option<&Kernel> {
        if let Work::Kernel(kernel) = &self.work { Some(kernel) } else { None }
    }

    pub fn has_counters(&self) -> bool {
        self.words.iter().any(|word| matches!(word, Word::Counters(_)))
    }

    /// Its arguments in a run. That of a tensor map is the address that it maps.
    pub fn arguments(&self, addresses: &Addresses) -> impl Iterator<Item = u64> {
        self.words.iter().map(|word| match *word {
            Word::Fixed(value) => value,
            Word::Buffer(buffer, offset) => addresses.buffers[buffer].wrapping_add(offset),
            Word::Workspace(offset) => addresses.workspace.wrapping_add(offset),
            Word::Fault(address) => address.wrapping_add(addresses.fault_shift),
            Word::Counters(offset) => addresses.counters.wrapping_add(offset),
        })
    }

    /// Puts it on the stream. If it `follows_kernel`, one of ours, it may start before that has ended.
    ///
    /// # Safety
    /// The addresses must be laid out for the sizes that this was bound to, and last until the work ends.
    pub unsafe fn enqueue(&self, stream: &Stream, addresses: &Addresses, follows_kernel: bool) -> Result<()> {
        let arguments = Vec::from_iter(self.arguments(addresses));
        // SAFETY: a kernel's signature was generated from the same list, and the caller vouches for memory.
        unsafe {
            match &self.work {
                Work::Kernel(kernel) => {
                    kernel.call(&arguments)?.launch(stream, follows_kernel && kernel.function.can_overlap)
                }
                Work::Library(library) => library.call.enqueue(stream, &arguments),
            }
        }
    }

    /// Records what a library's call launches at these addresses, so that a graph can hold it. Only a capture can
    /// tell, and another thread's wait for the device would fail that. The call then stays outside the graph.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue), and the caller must have no use for what any buffer holds.
    pub unsafe fn record(&self, stream: &Stream, addresses: &Addresses, is_warm: bool) -> Result<()> {
        static RECORDED: AtomicUsize = AtomicUsize::new(0);
        let Work::Library(library) = &self.work else { return Ok(()) };
        let (arguments, mut recordings) =
            (Vec::from_iter(self.arguments(addresses)), lock(&library.recordings));
        if recordings.promote(&arguments) {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let call = || unsafe { library.call.enqueue(stream, &arguments) };
        if !is_warm {
            // A library loads its kernels at their first use, which must not be captured. That call is made on zeros.
            for ((word, &address), &bytes) in self.words.iter().zip(&arguments).zip(&library.spans) {
                if !matches!(word, Word::Fixed(_)) {
                    // SAFETY: the span is within its buffer, which is not a weight.
                    unsafe { stream.fill_with_zeros(address, bytes)? };
                }
            }
            call()?;
        }
        if let Ok(graph) = stream.capture(call) {
            recordings.put(arguments, (RECORDED.fetch_add(1, Ordering::Relaxed), graph));
        }
        Ok(())
    }
}

impl Kernel {
    pub fn call(&self, arguments: &[u64]) -> Result<KernelCall<'_>> {
        let mut parameters: Vec<_> = arguments.iter().copied().map(Parameter::Word).collect();
        for (position, layout) in &self.maps {
            parameters[*position] = encode_map(layout, arguments[*position])?;
        }
        Ok(KernelCall { function: &self.function, blocks: self.blocks, threads: self.threads, parameters })
    }

    /// Whether equal arguments give both the same call. They must share their function.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.blocks, self.threads, &self.maps) == (other.blocks, other.threads, &other.maps)
    }
}

impl Library {
    pub fn workspace_bytes(&self) -> usize {
        match &self.call {
            LibraryCall::Cublaslt(call) => call.workspace_bytes(),
            LibraryCall::Cudnn(call) => call.workspace_bytes(),
        }
    }

    /// The number of the recording for these arguments, if there is one.
    pub fn recording(&self, arguments: &[u64]) -> Option<usize> {
        lock(&self.recordings).peek(arguments).map(|&(number, _)| number)
    }

    /// Adds that recording to a graph. There must be one.
    pub fn add_to(&self, graph: &mut Graph, arguments: &[u64], after: Option<Node>) -> Result<Node> {
        graph.add_child(&lock(&self.recordings).peek(arguments).expect("the call is recorded").1, after)
    }
}

impl LibraryCall {
    /// # Safety
    /// The arguments must point to the operands as the call describes them, and then to its workspace.
    unsafe fn enqueue(&self, stream: &Stream, arguments: &[Address]) -> Result<()> {
        let (pointers, workspace) = (&arguments[..arguments.len() - 1], arguments[arguments.len() - 1]);
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Cublaslt(call) => call.enqueue(stream, pointers, workspace).map_err(Error::Cublaslt),
                Self::Cudnn(call) => call.enqueue(stream, pointers, workspace).map_err(Error::Cudnn),
            }
        }
    }
}
