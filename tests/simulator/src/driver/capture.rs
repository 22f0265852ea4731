//! Capture: streams that record their work in a graph, and the calls that this forbids.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, ThreadId};

use super::graph::{Edge, EdgeData, GRAPHS, Graph};
use super::handles::Handle;
use super::process::Process;
use super::stream::{Stream, Synchrony};
use super::work::Work;
use super::{Out, call, call_in_context, put};
use crate::counters::{Counter, count};
use crate::fault::{Result, Status, ensure, fail, lock};

// The values of `CUstreamCaptureMode`.
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub struct Capture {
    process: &'static Process,
    mode: u32,
    thread: ThreadId,
    pub is_blocking: bool,
    is_invalid: AtomicBool,
    graph: Handle,
    /// The stream that began it, and then those that events have drawn in.
    streams: Mutex<Vec<Weak<Stream>>>,
}

/// A stream's part in a capture, or an event's.
#[derive(Clone)]
pub struct Capturing {
    pub capture: Arc<Capture>,
    /// The nodes that the next one will depend on.
    tips: Vec<Handle>,
}

impl Capture {
    pub fn invalidate(&self) {
        self.is_invalid.store(true, Relaxed);
    }

    pub fn is_this_threads(&self) -> bool {
        self.thread == thread::current().id()
    }

    /// Lets all its streams go.
    fn end(&self) {
        count(Counter::CapturesEnded);
        lock(&self.process.captures).retain(|other| other.graph != self.graph);
        let streams = std::mem::take(&mut *lock(&self.streams));
        streams.iter().filter_map(Weak::upgrade).for_each(|stream| *lock(&stream.capturing) = None);
    }
}

impl Capturing {
    pub fn record(&mut self, work: Work, is_programmatic: bool) -> Result {
        self.check_valid()?;
        let edges = self.tips.iter().map(|&from| Edge { from, is_programmatic }).collect();
        self.tips = vec![lock(&*GRAPHS.get(self.capture.graph)?).add(work, edges)];
        Ok(())
    }

    fn check_valid(&self) -> Result {
        let is_valid = !self.capture.is_invalid.load(Relaxed);
        ensure!(is_valid, CaptureInvalidated, "an earlier fault invalidated the capture");
        Ok(())
    }

    /// Makes a stream wait for this point, which draws it into the capture.
    pub fn precede(&self, stream: &Arc<Stream>) -> Result {
        let is_open = !lock(&self.capture.streams).is_empty();
        ensure!(is_open, InvalidValue, "the event was recorded during a capture that has ended");
        let mut capturing = lock(&stream.capturing);
        match &mut *capturing {
            Some(own) if Arc::ptr_eq(&own.capture, &self.capture) => {
                own.tips.retain(|tip| !self.tips.contains(tip));
                own.tips.extend(&self.tips);
            }
            Some(own) => {
                [&own.capture, &self.capture].into_iter().for_each(|capture| capture.invalidate());
                fail!(CaptureMerge, "waiting for an event of another capture would merge the two");
            }
            None if stream.synchrony == Synchrony::Legacy => {
                self.capture.invalidate();
                fail!(CaptureImplicit, "the default stream cannot join a capture");
            }
            None => {
                lock(&self.capture.streams).push(Arc::downgrade(stream));
                *capturing = Some(self.clone());
            }
        }
        Ok(())
    }

    pub fn abandon(self) {
        self.capture.end();
        _ = GRAPHS.destroy(self.capture.graph);
    }

    fn check_complete(&self) -> Result {
        let is_own = self.capture.mode == RELAXED || self.capture.is_this_threads();
        ensure!(is_own, CaptureWrongThread, "another thread began the capture");
        self.check_valid()?;
        let is_joined = lock(&*GRAPHS.get(self.capture.graph)?).all_lead_to(&self.tips);
        ensure!(is_joined, CaptureUnjoined, "a stream joined the capture, and nothing waits for its work");
        Ok(())
    }
}

/// For the calls that the manual calls potentially unsafe, such as allocating and waiting. This thread's
/// captures and all global ones forbid them, as far as its own mode lets them.
pub fn check_unsafe_call() -> Result {
    let own_mode = THREAD_MODE.get();
    let is_forbidden = Process::current().invalidate_captures(|capture| match capture.is_this_threads() {
        true => capture.mode != RELAXED && own_mode != RELAXED,
        false => capture.mode == GLOBAL && own_mode == GLOBAL,
    });
    ensure!(!is_forbidden, IllegalInCapture, "this call is illegal during capture");
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> Status {
    call("cuThreadExchangeStreamCaptureMode", || {
        let Some(mode) = mode.filter(|mode| **mode <= RELAXED) else { fail!(InvalidValue, "unknown mode") };
        *mode = THREAD_MODE.replace(*mode);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    call_in_context("cuStreamBeginCapture_v2", || {
        let stream = Stream::look_up(stream)?;
        ensure!(
            stream.synchrony != Synchrony::Legacy,
            IllegalInCapture,
            "the default stream cannot be captured"
        );
        ensure!(mode <= RELAXED, InvalidValue, "unknown capture mode {mode}");
        let mut capturing = lock(&stream.capturing);
        ensure!(capturing.is_none(), IllegalState, "the stream is capturing already");
        let capture = Arc::new(Capture {
            process: stream.process,
            mode,
            thread: thread::current().id(),
            is_blocking: stream.synchrony == Synchrony::Blocking,
            is_invalid: false.into(),
            graph: GRAPHS.insert(Graph::default().into()),
            streams: vec![Arc::downgrade(&stream)].into(),
        });
        lock(&stream.process.captures).push(capture.clone());
        *capturing = Some(Capturing { capture, tips: Vec::new() });
        count(Counter::CapturesBegun);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, mut graph: Out<'_, Handle>) -> Status {
    call_in_context("cuStreamEndCapture", || {
        put(graph.as_deref_mut(), 0)?;
        let stream = Stream::look_up(stream)?;
        let Some(capturing) = lock(&stream.capturing).clone() else {
            fail!(IllegalState, "the stream is not capturing")
        };
        let capture = capturing.capture.clone();
        if lock(&capture.streams).first().is_none_or(|origin| origin.as_ptr() != Arc::as_ptr(&stream)) {
            capture.invalidate();
            fail!(CaptureUnmatched, "another stream began the capture");
        }
        capturing.check_complete().inspect_err(|_| capturing.abandon())?;
        capture.end();
        put(graph, capture.graph)
    })
}

/// Gives the `CUstreamCaptureStatus`, and the capture if it is valid.
fn inspect(stream: Handle, status: Out<'_, u32>) -> Result<Option<Capturing>> {
    let stream = Stream::look_up(stream)?;
    let joins = stream.synchrony == Synchrony::Legacy
        && lock(&stream.process.captures).iter().any(|capture| capture.is_blocking);
    ensure!(!joins, CaptureImplicit, "the default stream is illegal during capture of a blocking stream");
    let capturing = lock(&stream.capturing).clone();
    put(status, capturing.as_ref().map_or(0, |capturing| 1 + u32::from(capturing.check_valid().is_err())))?;
    Ok(capturing.filter(|capturing| capturing.check_valid().is_ok()))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<'_, u32>) -> Status {
    call_in_context("cuStreamIsCapturing", || inspect(stream, status).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v3(
    stream: Handle,
    status: Out<'_, u32>,
    id: Out<'_, u64>,
    graph: Out<'_, Handle>,
    dependencies: Out<'_, *const Handle>,
    edges: Out<'_, *const EdgeData>,
    dependency_count: Out<'_, usize>,
) -> Status {
    thread_local! {
        /// The arrays that the latest answer points to.
        static ANSWER: RefCell<(Vec<Handle>, Vec<EdgeData>)> = RefCell::default();
    }
    call_in_context("cuStreamGetCaptureInfo", || {
        let Some(Capturing { capture, tips }) = inspect(stream, status)? else { return Ok(()) };
        let data = vec![EdgeData::default(); tips.len()];
        _ = id.map(|out| out.write(capture.graph as u64));
        _ = graph.map(|out| out.write(capture.graph));
        _ = dependencies.map(|out| out.write(tips.as_ptr()));
        _ = edges.map(|out| out.write(data.as_ptr()));
        _ = dependency_count.map(|out| out.write(tips.len()));
        ANSWER.set((tips, data));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: Handle,
    status: Out<'_, u32>,
    id: Out<'_, u64>,
    graph: Out<'_, Handle>,
    dependencies: Out<'_, *const Handle>,
    dependency_count: Out<'_, usize>,
) -> Status {
    cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, None, dependency_count)
}
