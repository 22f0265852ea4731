//! Streams, and the rules of capture.

use std::sync::{Arc, LazyLock, Mutex};
use std::thread::{self, ThreadId};

use super::graph::GRAPHS;
use super::handles::{Handle, Handles};
use super::{Out, call_in_context, pinned, put};
use crate::counters::{Counter, count};
use crate::fault::{Result, Status, ensure, fail, lock};
use crate::memory::Memory;

/// A step of a stream or of a graph. It is told which stream runs it.
pub type Work = Arc<dyn Fn(Handle) -> Result + Send + Sync>;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

struct Capture {
    /// A `CUstreamCaptureMode`.
    mode: u32,
    thread: ThreadId,
    invalidated: bool,
    steps: Vec<Work>,
}

#[derive(Default)]
struct Stream {
    /// Whether it synchronises with the default stream.
    blocking: bool,
    capture: Mutex<Option<Capture>>,
}

static STREAMS: Handles<Stream> = Handles::new("stream");

/// The null stream, and the handles of the legacy and per-thread default streams.
fn is_default(handle: Handle) -> bool {
    handle <= 2
}

fn find(handle: Handle) -> Result<Arc<Stream>> {
    static DEFAULT: LazyLock<Arc<Stream>> = LazyLock::new(Arc::default);
    if !is_default(handle) {
        return STREAMS.get(handle);
    }
    let joined = invalidate(|stream, _| stream.blocking);
    ensure!(!joined, IllegalInCapture, "the default stream is illegal during capture of a blocking stream");
    Ok(DEFAULT.clone())
}

/// Invalidates the chosen captures, and says whether there were any.
fn invalidate(chosen: impl Fn(&Stream, &Capture) -> bool) -> bool {
    let mut any = false;
    for stream in STREAMS.all() {
        if let Some(capture) = lock(&stream.capture).as_mut().filter(|capture| chosen(&stream, capture)) {
            (capture.invalidated, any) = (true, true);
        }
    }
    any
}

pub(super) fn invalidate_own_captures() -> bool {
    invalidate(|_, capture| capture.thread == thread::current().id())
}

/// For calls that may synchronise the device, which this thread's captures and all global ones forbid.
pub fn forbid_during_capture() -> Result {
    let forbidden = invalidate(|_, capture| {
        capture.mode == GLOBAL || capture.mode != RELAXED && capture.thread == thread::current().id()
    });
    ensure!(!forbidden, IllegalInCapture, "this call is illegal during capture");
    Ok(())
}

/// For destroying a library's handle, which waits for the whole device, as a capture of any mode forbids. Other
/// threads' captures are left valid, since they may be other tests'.
pub fn forbid_during_any_capture() -> Result {
    forbid_during_capture()?;
    let is_idle = STREAMS.all().iter().all(|stream| lock(&stream.capture).is_none());
    ensure!(
        is_idle,
        IllegalInCapture,
        "this call waits for the device, which would void another thread's capture"
    );
    Ok(())
}

/// For what cannot be recorded in a graph.
pub fn forbid_if_capturing(handle: Handle, what: &str) -> Result {
    if let Some(capture) = lock(&find(handle)?.capture).as_mut() {
        capture.invalidated = true;
        fail!(IllegalInCapture, "{what} is illegal during capture");
    }
    Ok(())
}

pub(super) fn is_capturing(handle: Handle) -> Result<bool> {
    Ok(lock(&find(handle)?.capture).is_some())
}

pub(super) fn submit(handle: Handle, work: Work) -> Result {
    if let Some(capture) = lock(&find(handle)?.capture).as_mut() {
        ensure!(!capture.invalidated, CaptureInvalidated, "an earlier fault invalidated the capture");
        capture.steps.push(work);
        return Ok(());
    }
    work(handle)
}

/// Runs host code in a stream's order, with checked access to device memory. During capture it is recorded
/// instead, and runs at each launch of the graph.
pub fn enqueue(stream: Handle, work: impl Fn(&mut Memory) -> Result + Send + Sync + 'static) -> Result {
    submit(stream, Arc::new(move |_| work(&mut Memory::default())))
}

/// [`enqueue`] for a stand-in library, whose call counts as a launch and as one of `library` each time it
/// runs.
pub fn enqueue_library_call(
    stream: Handle,
    library: Counter,
    work: impl Fn(&mut Memory) -> Result + Send + Sync + 'static,
) -> Result {
    super::device::require_context()?;
    let outcome = enqueue(stream, move |memory| {
        count(Counter::Launches);
        count(library);
        work(memory)
    });
    outcome.and(crate::counters::write_report())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<'_, Handle>, flags: u32) -> Status {
    call_in_context("cuStreamCreate", || {
        ensure!(flags <= 1, InvalidValue, "unknown flags {flags}");
        STREAMS.create(stream, Stream { blocking: flags == 0, ..Stream::default() })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<'_, Handle>, flags: u32, _priority: i32) -> Status {
    cuStreamCreate(stream, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    call_in_context("cuStreamDestroy_v2", || {
        let was_capturing = lock(&STREAMS.destroy(stream)?.capture).is_some();
        ensure!(!was_capturing, IllegalInCapture, "destroying the stream is illegal during capture");
        Ok(())
    })
}

fn synchronise(stream: Handle) -> Result {
    forbid_if_capturing(stream, "waiting for the stream")?;
    pinned::settle(stream, pinned::now())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    call_in_context("cuStreamSynchronize", || synchronise(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    call_in_context("cuStreamQuery", || synchronise(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(handle: Handle, mode: u32) -> Status {
    call_in_context("cuStreamBeginCapture_v2", || {
        ensure!(!is_default(handle), IllegalInCapture, "the default stream cannot be captured");
        ensure!(mode <= RELAXED, InvalidValue, "unknown capture mode {mode}");
        let stream = find(handle)?;
        let mut capture = lock(&stream.capture);
        ensure!(capture.is_none(), IllegalState, "the stream is capturing already");
        *capture =
            Some(Capture { mode, thread: thread::current().id(), invalidated: false, steps: Vec::new() });
        count(Counter::CapturesBegun);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, mut graph: Out<'_, Handle>) -> Status {
    call_in_context("cuStreamEndCapture", || {
        put(graph.as_deref_mut(), 0)?;
        let Some(capture) = lock(&find(stream)?.capture).take() else {
            fail!(IllegalState, "the stream is not capturing")
        };
        count(Counter::CapturesEnded);
        let own = capture.mode == RELAXED || capture.thread == thread::current().id();
        ensure!(own, CaptureWrongThread, "another thread began the capture");
        ensure!(!capture.invalidated, CaptureInvalidated, "an earlier fault invalidated the capture");
        GRAPHS.create(graph, capture.steps)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<'_, u32>) -> Status {
    call_in_context("cuStreamIsCapturing", || {
        put(
            status,
            lock(&find(stream)?.capture).as_ref().map_or(0, |capture| 1 + u32::from(capture.invalidated)),
        )
    })
}
