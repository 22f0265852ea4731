//! Events. The times between them say nothing about a GPU.

use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use super::capture::{self, Capturing};
use super::handles::{Handle, Handles};
use super::pending::{self, Clock};
use super::stream::{self, Stream};
use super::{Out, call_in_context, put};
use crate::fault::{Result, Status, ensure, fail, lock};
use crate::{counters, settings};

const DISABLE_TIMING: u32 = 2;

#[derive(Clone)]
enum State {
    Fresh,
    /// Last recorded during a capture, which makes it a mere edge of the graph.
    Captured(Capturing),
    Recorded {
        clock: Clock,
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
    Ok(lock(&EVENTS.get(event)?.state).clone())
}

fn awaited(event: Handle) -> Result<Clock> {
    let clock = match state(event)? {
        State::Fresh => Clock::default(),
        State::Captured(point) => {
            point.capture.invalidate();
            fail!(CapturedEvent, "waiting for an event that was recorded during capture")
        }
        State::Recorded { clock, .. } => clock,
    };
    capture::check_unsafe_call().map(|()| clock)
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
        let (event, stream) = (EVENTS.get(event)?, Stream::find(stream)?);
        let capturing = lock(&stream.capturing).clone();
        let state = match capturing {
            Some(point) => State::Captured(point),
            None => State::Recorded { clock: stream.clock(), time: now()? },
        };
        *lock(&event.state) = state;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    call_in_context("cuEventSynchronize", || stream::wait(&awaited(event)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    call_in_context("cuEventQuery", || pending::query(&awaited(event)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(waiter: Handle, event: Handle, _flags: u32) -> Status {
    call_in_context("cuStreamWaitEvent", || {
        let waiter = Stream::find(waiter)?;
        match state(event)? {
            State::Fresh => {}
            State::Captured(point) => point.precede(&waiter)?,
            State::Recorded { clock, .. } => {
                if let Some(capturing) = &*lock(&waiter.capturing) {
                    capturing.capture.invalidate();
                    fail!(CaptureIsolation, "waiting for an event from outside is illegal during capture");
                }
                waiter.advance(|position| position.wait_for(&clock));
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<'_, f32>, start: Handle, end: Handle) -> Status {
    call_in_context("cuEventElapsedTime", || {
        let time = |event| {
            ensure!(EVENTS.get(event)?.timed, InvalidHandle, "the event was created without timing");
            match state(event)? {
                State::Recorded { clock, time } => pending::query(&clock).map(|()| time),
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
