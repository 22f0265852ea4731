//! What the tests of streams and graphs have in common.

use std::sync::atomic::AtomicU32;

use crate::harness::*;

pub const GLOBAL: u32 = 0;
pub const THREAD_LOCAL: u32 = 1;
pub const RELAXED: u32 = 2;

pub const INCREMENT: &str = "ld.global.u32 result, [in]; add.u32 result, result, 1;";

/// A stream that does not wait for the default one.
pub fn new_stream() -> usize {
    let mut stream = NULL;
    cu!(cuStreamCreate(&raw mut stream, 1));
    stream
}

/// A new event, at the end of a stream.
pub fn record(stream: usize) -> usize {
    let mut event = NULL;
    cu!(cuEventCreate(&raw mut event, 0));
    cu!(cuEventRecord(event, stream));
    event
}

pub fn instantiate(graph: usize) -> usize {
    let mut executable = NULL;
    cu!(cuGraphInstantiateWithFlags(&raw mut executable, graph, 0u64));
    executable
}

/// Pinned words, which a test may free only once it has done with them.
pub fn pin<const N: usize>() -> &'static [AtomicU32; N] {
    let mut host = std::ptr::null::<[AtomicU32; N]>();
    cu!(cuMemHostAlloc(&raw mut host, 4 * N, 0));
    // SAFETY: the buffer has this size, and the simulator fills it.
    unsafe { &*host }
}

/// A stream, and a kernel that adds one to a counter.
pub struct Rig {
    pub stream: usize,
    pub kernel: Kernel,
    pub counter: u64,
}

impl Rig {
    pub fn new() -> Self {
        start();
        let kernel = Kernel::load(&module("", INCREMENT), "planted").unwrap();
        Self { stream: new_stream(), kernel, counter: upload(&[0u32]) }
    }

    pub fn launch(&self) -> u32 {
        self.launch_on(self.stream, [self.counter; 2])
    }

    pub fn launch_on(&self, stream: usize, [from, to]: [u64; 2]) -> u32 {
        self.kernel.launch([1, 1, 0], stream, &[&from.to_le_bytes(), &to.to_le_bytes()])
    }

    pub fn capture(&self, record: impl FnOnce()) -> Result<usize, u32> {
        self.capture_in(THREAD_LOCAL, record)
    }

    /// Gives an executable graph.
    pub fn capture_in(&self, mode: u32, record: impl FnOnce()) -> Result<usize, u32> {
        let mut graph = NULL;
        cu!(cuStreamBeginCapture_v2(self.stream, mode));
        record();
        let executable = match status!(cuStreamEndCapture(self.stream, &raw mut graph)) {
            0 => instantiate(graph),
            status => return Err(status),
        };
        cu!(cuGraphDestroy(graph));
        Ok(executable)
    }

    pub fn graph(&self) -> usize {
        self.capture(|| assert_eq!(self.launch(), 0)).unwrap()
    }

    pub fn capture_status(&self) -> u32 {
        let mut status = 9;
        cu!(cuStreamIsCapturing(self.stream, &raw mut status));
        status
    }

    pub fn value(&self) -> u32 {
        cu!(cuStreamSynchronize(self.stream));
        download(self.counter, 1)[0]
    }
}
