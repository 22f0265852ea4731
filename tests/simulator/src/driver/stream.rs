//! Streams.

use std::sync::{Arc, Mutex};

use super::capture::{self, Capturing};
use super::handles::{Handle, Handles};
use super::pending::{self, Clock, Position};
use super::process::Process;
use super::work::Work;
use super::{Out, call_in_context};
use crate::counters::{Counter, count};
use crate::fault::{Result, Status, ensure, fail, lock};
use crate::memory::Memory;

/// The null stream is the legacy default stream too.
pub const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

/// How a stream relates to the legacy default stream.
#[derive(Clone, Copy, PartialEq)]
pub enum Synchrony {
    Legacy,
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub process: &'static Process,
    pub synchrony: Synchrony,
    /// Held while work runs, so that threads which share the stream take turns.
    position: Mutex<Position>,
    pub capturing: Mutex<Option<Capturing>>,
}

static STREAMS: Handles<Stream> = Handles::new("stream");

impl Stream {
    fn new(synchrony: Synchrony) -> Self {
        Self {
            process: Process::current(),
            synchrony,
            position: Mutex::default(),
            capturing: Mutex::default(),
        }
    }

    /// Finds a stream that is only asked about, which spoils no capture.
    pub fn look_up(handle: Handle) -> Result<Arc<Self>> {
        thread_local! {
            static OWN: Arc<Stream> = Stream::new(Synchrony::Blocking).into();
        }
        match handle {
            0 | LEGACY => Ok(Process::current()
                .legacy_stream
                .get_or_init(|| Self::new(Synchrony::Legacy).into())
                .clone()),
            PER_THREAD => Ok(OWN.with(Arc::clone)),
            _ => STREAMS.get(handle),
        }
    }

    /// Finds a stream that is about to be used.
    pub fn find(handle: Handle) -> Result<Arc<Self>> {
        let stream = Self::look_up(handle)?;
        let joins = stream.synchrony == Synchrony::Legacy
            && stream.process.invalidate_captures(|capture| capture.is_blocking);
        ensure!(!joins, CaptureImplicit, "the default stream is illegal during capture of a blocking stream");
        Ok(stream)
    }

    /// Finds a stream for what cannot be recorded in a graph.
    pub fn outside_capture(handle: Handle, what: &str) -> Result<Arc<Self>> {
        let stream = Self::find(handle)?;
        if let Some(capturing) = &*lock(&stream.capturing) {
            capturing.capture.invalidate();
            fail!(IllegalInCapture, "{what} is illegal during capture");
        }
        Ok(stream)
    }

    /// Adds to the end of the stream.
    pub fn advance<T>(&self, step: impl FnOnce(&mut Position) -> T) -> T {
        let mut position = lock(&self.position);
        position.wait_for(&self.process.implicitly_before(self.synchrony));
        let result = step(&mut position);
        self.process.note_submitted(self.synchrony, &position.clock);
        result
    }

    /// All that the stream's next work would come after.
    pub fn clock(&self) -> Clock {
        self.advance(|position| position.clock.clone())
    }

    /// Runs work, or records it during a capture.
    pub fn submit(&self, work: Work, is_dependent: bool) -> Result {
        if let Some(capturing) = &mut *lock(&self.capturing) {
            return capturing.record(work, is_dependent);
        }
        self.advance(|position| work.run(position, is_dependent))
    }
}

pub fn submit(handle: Handle, work: Work) -> Result {
    Stream::find(handle)?.submit(work, false)
}

/// Blocks the host until the work up to a clock has ended.
pub fn wait(clock: &Clock) -> Result {
    count(Counter::HostWaits);
    pending::complete(clock)
}

/// Runs a stand-in library's call in a stream's order, with checked access to device memory. During capture it
/// is recorded instead. Each run counts as a launch and as one of `library`, and keeps `plan` in use.
pub fn enqueue_library_call(
    stream: Handle,
    library: Counter,
    plan: Option<Handle>,
    routine: impl Fn(&mut Memory) -> Result + Send + Sync + 'static,
) -> Result {
    super::device::require_context()?;
    submit(stream, Work::Library(library, plan, Arc::new(routine)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<'_, Handle>, flags: u32) -> Status {
    call_in_context("cuStreamCreate", || {
        ensure!(flags <= 1, InvalidValue, "unknown flags {flags}");
        STREAMS.create(
            stream,
            Stream::new(if flags == 0 { Synchrony::Blocking } else { Synchrony::NonBlocking }),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<'_, Handle>, flags: u32, _priority: i32) -> Status {
    cuStreamCreate(stream, flags)
}

/// The stream's work stays pending.
#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    call_in_context("cuStreamDestroy_v2", || {
        let Some(capturing) = lock(&STREAMS.destroy(stream)?.capturing).take() else { return Ok(()) };
        capturing.abandon();
        fail!(IllegalInCapture, "destroying the stream is illegal during capture")
    })
}

fn awaited(stream: Handle) -> Result<Clock> {
    let stream = Stream::outside_capture(stream, "waiting for the stream")?;
    capture::check_unsafe_call().map(|()| stream.clock())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    call_in_context("cuStreamSynchronize", || wait(&awaited(stream)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    call_in_context("cuStreamQuery", || pending::query(&awaited(stream)?))
}
