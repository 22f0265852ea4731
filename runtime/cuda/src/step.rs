//! One step of a schedule on the device: the alternative that the libraries accept, and putting it on the stream.

use std::sync::Arc;

use einfuse_cuda_kernels::{Alternative, Call, Launch, Memory, Pointer, Value};
use einfuse_plan::BufferId;

use crate::cublaslt::Multiplication;
use crate::cudnn::Execution;
use crate::driver::{Address, Allocation, Function, Parameter, Stream, encode_map};
use crate::error::{Error, LibraryResult, Result};
use crate::store::Resources;

/// Where one run keeps things.
pub(crate) struct Addresses {
    /// By buffer; 0 for a weight, whose address the step holds.
    pub buffers: Vec<Address>,
    pub workspace: Address,
}

/// The first of a step's alternatives that no library declines, with the answer of the library that it calls.
///
/// `ask` gives `None` for a kernel of ours, and else the library's answer, with words for what it chose. Those
/// words, and the last refusal, are added to the reason.
pub(crate) fn first_accepted<T>(
    alternatives: Vec<Alternative>,
    mut ask: impl FnMut(&Call) -> Option<LibraryResult<(T, String)>>,
) -> (Alternative, Option<T>) {
    let mut refusal = None;
    for mut alternative in alternatives {
        let mut accepted = None;
        match alternative.launches.iter_mut().find_map(|launch| Some((ask(&launch.call)?, launch))) {
            Some((Err(error), launch)) => {
                refusal = Some((matches!(launch.call, Call::Cudnn(_)), error));
                continue;
            }
            Some((Ok((answer, choice)), launch)) => {
                launch.reason = format!("{choice}, {}", launch.reason);
                accepted = Some(answer);
            }
            None => {}
        }
        match (refusal, accepted.is_some()) {
            (Some((true, error)), true) => alternative.remark(&format!("it declined to do more: {error}")),
            (Some((true, error)), false) => alternative.remark(&format!("cuDNN declined: {error}")),
            (Some((false, error)), false) => alternative.remark(&format!("not cuBLASLt: {error}")),
            _ => {}
        }
        return (alternative, accepted);
    }
    unreachable!("a step's last alternative calls no library")
}

/// A call that a library has accepted.
pub(crate) enum LibraryCall {
    Cublaslt(Multiplication),
    Cudnn(Execution),
}

/// A step at fixed sizes. It keeps its kernels and weights alive for as long as a graph may name them.
pub(crate) struct BoundStep {
    pub alternative: Alternative,
    /// For each of the alternative's launches.
    launches: Vec<BoundLaunch>,
    library_call: Option<LibraryCall>,
}

struct BoundLaunch {
    /// `None` for the library's call.
    function: Option<Arc<Function>>,
    /// There is one word for each of the launch's arguments.
    words: Vec<Word>,
}

/// A number or an address, known but for where a run keeps things.
enum Word {
    Number(i64),
    /// Each with an offset in bytes.
    Buffer(BufferId, u64),
    Workspace(u64),
    Owned(Arc<Allocation>, u64),
}

impl Word {
    fn at(&self, addresses: &Addresses) -> u64 {
        match self {
            Self::Number(number) => *number as u64,
            Self::Buffer(buffer, offset) => addresses.buffers[*buffer].wrapping_add(*offset),
            Self::Workspace(offset) => addresses.workspace.wrapping_add(*offset),
            Self::Owned(memory, offset) => memory.address.wrapping_add(*offset),
        }
    }
}

impl BoundStep {
    /// `fault` is the step's record, as memory and an offset in it.
    pub fn new(
        mut alternative: Alternative,
        library_call: Option<LibraryCall>,
        resources: &Resources,
        fault: (&Arc<Allocation>, u64),
    ) -> Self {
        let word = |value: &Value| match value {
            Value::Number(number) => Word::Number(*number),
            Value::Pointer(Pointer { memory, offset }) | Value::Map(Pointer { memory, offset }, _) => {
                match memory {
                    Memory::Buffer(buffer) => Word::Buffer(*buffer, *offset),
                    Memory::Workspace => Word::Workspace(*offset),
                    Memory::Weight(weight) => Word::Owned(resources.weights[weight].clone(), *offset),
                    Memory::Fault => Word::Owned(fault.0.clone(), fault.1),
                }
            }
        };
        let bind = |launch: &Launch| BoundLaunch {
            function: launch.kernel().map(|source| resources.function(source).clone()),
            words: launch.arguments.iter().map(word).collect(),
        };
        let launches: Vec<_> = alternative.launches.iter().map(bind).collect();
        if launches.iter().flat_map(|launch| &launch.function).any(|function| function.is_serialised) {
            alternative.remark("slowed, since NVRTC serialised its wgmma: try tuning, or a newer NVRTC");
        }
        Self { alternative, launches, library_call }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.alternative.workspace_bytes.max(match &self.library_call {
            Some(LibraryCall::Cublaslt(call)) => call.workspace_bytes(),
            Some(LibraryCall::Cudnn(call)) => call.workspace_bytes(),
            None => 0,
        })
    }

    /// It is fit for capture in a graph, since it neither allocates nor waits.
    ///
    /// # Safety
    /// The addresses must be laid out for the sizes that this was bound to, and last until the work ends.
    pub unsafe fn enqueue(&self, stream: &Stream, addresses: &Addresses) -> Result<()> {
        for (launch, BoundLaunch { function, words }) in self.alternative.launches.iter().zip(&self.launches)
        {
            let (&Call::Kernel { blocks, threads, .. }, Some(function)) = (&launch.call, function) else {
                // SAFETY: the caller's promise.
                unsafe { self.call_library(stream, words, addresses)? };
                continue;
            };
            let parameter = |(value, word): (&Value, &Word)| match value {
                Value::Map(_, layout) => encode_map(layout, word.at(addresses)),
                _ => Ok(Parameter::Word(word.at(addresses))),
            };
            let parameters = launch.arguments.iter().zip(words).map(parameter).collect::<Result<Vec<_>>>()?;
            // SAFETY: the kernel's signature was generated from the same list, and the caller vouches for memory.
            unsafe { function.launch(stream, blocks, threads, &parameters)? };
        }
        Ok(())
    }

    /// Makes the library's call on zeros. A library loads its kernels at their first use, which must not be captured.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue), and the caller must have no use for what any buffer holds.
    pub unsafe fn warm_up(&self, stream: &Stream, addresses: &Addresses) -> Result<()> {
        for (launch, BoundLaunch { words, .. }) in self.alternative.launches.iter().zip(&self.launches) {
            let spans = match &launch.call {
                Call::Kernel { .. } => continue,
                Call::Cublaslt(call) => call.problem.spans().into(),
                Call::Cudnn(call) => {
                    Vec::from_iter(call.tensors.iter().map(|&id| call.graph.tensors[id].bytes()))
                }
            };
            for (word, bytes) in words.iter().zip(spans).filter(|(word, _)| !matches!(word, Word::Owned(..)))
            {
                // SAFETY: the span is within its buffer, which is not a weight.
                unsafe { stream.fill_with_zeros(word.at(addresses), bytes)? };
            }
            // SAFETY: the caller's promise.
            unsafe { self.call_library(stream, words, addresses)? };
        }
        Ok(())
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn call_library(&self, stream: &Stream, words: &[Word], addresses: &Addresses) -> Result<()> {
        let (pointers, workspace) =
            (Vec::from_iter(words.iter().map(|word| word.at(addresses))), addresses.workspace);
        // SAFETY: the call describes the operands as they lie at these pointers, and the caller vouches for memory.
        unsafe {
            match &self.library_call {
                Some(LibraryCall::Cublaslt(call)) => {
                    call.enqueue(stream, &pointers, workspace).map_err(Error::Cublaslt)
                }
                Some(LibraryCall::Cudnn(call)) => {
                    call.enqueue(stream, &pointers, workspace).map_err(Error::Cudnn)
                }
                None => unreachable!("a library's call is bound only once it is accepted"),
            }
        }
    }
}
