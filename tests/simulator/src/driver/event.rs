//! Events. The times between them say nothing about a GPU.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use super::handles::{Handle, Handles};
use super::{Out, call_in_context, pinned, put, stream};
use crate::fault::{Result, Status, ensure, fail, lock};
use crate::{counters, settings};

const DISABLE_TIMING: u32 = 2;

#[derive(Clone, Copy)]
enum State {
    Fresh,
    /// Last recorded during the capture of this stream, which makes it a mere edge of the graph.
    Captured(Handle),
    Recorded {
        stream: Handle,
        position: u64,
        time: Duration,
    },
}

struct Event {
    timed: bool,
    state: Mutex<State>,
}

static EVENTS: Handles<Event> = Handles::new("event");

/// The host's time, or one that counts this thread's work, and so gives a tuner the same winner on every machine.
fn now() -> Result<Duration> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let count = |name| counters::of_this_thread(name).unwrap_or(0);
    match settings::get("CLOCK").as_deref() {
        None | Some("host") => Ok(START.elapsed()),
        Some("work") => Ok(Duration::from_millis(count("instructions") + count("launches"))),
        Some(other) => fail!(InvalidValue, "EINFUSE_SIMULATOR_CLOCK is `{other}`; use host or work"),
    }
}

fn state(event: Handle) -> Result<State> {
    Ok(*lock(&EVENTS.get(event)?.state))
}

fn synchronise(event: Handle) -> Result {
    match state(event)? {
        State::Fresh => Ok(()),
        State::Captured(_) => {
            fail!(IllegalInCapture, "waiting for an event that was recorded during capture")
        }
        State::Recorded { stream, position, .. } => pinned::settle(stream, position),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<'_, Handle>, flags: u32) -> Status {
    call_in_context("cuEventCreate", || {
        EVENTS.create(event, Event { timed: flags & DISABLE_TIMING == 0, state: Mutex::new(State::Fresh) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    call_in_context("cuEventDestroy_v2", || EVENTS.destroy(event).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    call_in_context("cuEventRecord", || {
        *lock(&EVENTS.get(event)?.state) = match stream::is_capturing(stream)? {
            true => State::Captured(stream),
            false => State::Recorded { stream, position: pinned::now(), time: now()? },
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    call_in_context("cuEventSynchronize", || synchronise(event))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    call_in_context("cuEventQuery", || synchronise(event))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(waiter: Handle, event: Handle, _flags: u32) -> Status {
    call_in_context("cuStreamWaitEvent", || match state(event)? {
        State::Fresh => stream::is_capturing(waiter).map(drop),
        State::Captured(stream) if stream == waiter => Ok(()),
        State::Captured(_) => fail!(NotSupported, "a capture that spans streams is not simulated"),
        State::Recorded { stream, position, .. } => {
            stream::forbid_if_capturing(waiter, "waiting for an event from outside the capture")?;
            stream::submit(waiter, Arc::new(move |_| pinned::settle(stream, position)))
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<'_, f32>, start: Handle, end: Handle) -> Status {
    call_in_context("cuEventElapsedTime", || {
        let time = |event| {
            ensure!(EVENTS.get(event)?.timed, InvalidHandle, "the event was created without timing");
            match state(event)? {
                State::Recorded { time, .. } => Ok(time),
                _ => fail!(InvalidHandle, "the event has not been recorded outside a capture"),
            }
        };
        let (start, end) = (time(start)?, time(end)?);
        put(milliseconds, 1e3 * (end.as_secs_f64() - start.as_secs_f64()) as f32)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<'_, f32>, start: Handle, end: Handle) -> Status {
    cuEventElapsedTime(milliseconds, start, end)
}
