//! A stand-in for cuDNN's backend API: convolutions with their epilogues, filters' gradients, and attention.
//!
//! `attributes` holds what a client sets, `objects` and `operations` check it when a descriptor is finalised, and
//! `engines` offers what the real heuristics would. `evaluate` runs a graph from its descriptors and pointers alone,
//! with the `arithmetic` of each operation.

#![allow(non_snake_case)]

mod arithmetic;
mod attributes;
mod engines;
mod evaluate;
mod objects;
mod operations;

use std::cell::RefCell;
use std::ffi::{c_char, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use self::attributes::{Attributes, Kind as DescriptorKind};
use self::objects::{Answer, Object};
use crate::counters::Counter;
use crate::driver::handles::{Handle, Handles};
use crate::driver::stream::{self, Stream};
use crate::driver::{self, Out, capture, pending, process, put};
use crate::fault::{Kind, Result, Status, ensure, fail, lock};

const VERSION: usize = 91900;

const BAD_PARAM: Status = 2000;
const NOT_SUPPORTED: Status = 3000;
const EXECUTION_FAILED: Status = 5000;

#[derive(Default)]
struct Session {
    stream: AtomicUsize,
    has_run: AtomicBool,
}

struct Descriptor {
    attributes: Attributes,
    /// Once it is finalised.
    object: Option<Arc<Object>>,
}

static SESSIONS: Handles<Session> = Handles::new("cuDNN handle");
static DESCRIPTORS: Handles<Mutex<Descriptor>> = Handles::new("cuDNN descriptor");

thread_local! {
    static COMPLAINT: RefCell<String> = RefCell::default();
}

fn complain(text: String) {
    _ = COMPLAINT.try_with(|complaint| complaint.replace(text));
}

/// The body of an exported call, with cuDNN's statuses.
fn call(name: &str, body: impl FnOnce() -> Result) -> Status {
    let status = driver::call(name, body);
    if status != 0 {
        complain(driver::last_fault());
    }
    match status {
        0 => 0,
        _ if [Kind::InvalidValue, Kind::InvalidHandle].map(Kind::status).contains(&status) => BAD_PARAM,
        _ if status == Kind::NotSupported.status() => NOT_SUPPORTED,
        _ => EXECUTION_FAILED,
    }
}

fn finalised(descriptor: Handle) -> Result<Arc<Object>> {
    let object = lock(&*DESCRIPTORS.get(descriptor)?).object.clone();
    object.ok_or_else(|| Kind::InvalidValue.because("a descriptor is used before it is finalised"))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetVersion() -> usize {
    VERSION
}

/// Like the real one, it gives a complaint once.
#[unsafe(no_mangle)]
unsafe extern "C" fn cudnnGetLastErrorString(message: *mut c_char, room: usize) {
    let mut text = COMPLAINT.take().into_bytes();
    if !message.is_null() && room > 0 {
        text.truncate(room - 1);
        text.push(0);
        // SAFETY: the caller states the room.
        unsafe { message.cast::<u8>().copy_from_nonoverlapping(text.as_ptr(), text.len()) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnCreate(handle: Out<'_, Handle>) -> Status {
    call("cudnnCreate", || {
        driver::require_context()?;
        capture::check_unsafe_call()?;
        SESSIONS.create(handle, Session::default())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnDestroy(handle: Handle) -> Status {
    call("cudnnDestroy", || process::wait_for_device().and_then(|()| SESSIONS.destroy(handle).map(drop)))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetStream(handle: Handle, stream: Handle) -> Status {
    call("cudnnSetStream", || SESSIONS.get(handle).map(|session| session.stream.store(stream, Relaxed)))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendCreateDescriptor(kind: u32, descriptor: Out<'_, Handle>) -> Status {
    call("cudnnBackendCreateDescriptor", || {
        let attributes = Attributes::new(DescriptorKind::numbered(kind)?);
        DESCRIPTORS.create(descriptor, Mutex::new(Descriptor { attributes, object: None }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendDestroyDescriptor(descriptor: Handle) -> Status {
    call("cudnnBackendDestroyDescriptor", || {
        DESCRIPTORS.destroy(descriptor)?;
        pending::check_code_idle(|plan| plan == descriptor)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudnnBackendSetAttribute(
    descriptor: Handle,
    name: u32,
    element: u32,
    count: i64,
    elements: *const c_void,
) -> Status {
    call("cudnnBackendSetAttribute", || {
        let descriptor = DESCRIPTORS.get(descriptor)?;
        let kind = lock(&descriptor).attributes.kind;
        // SAFETY: the caller passes an array of that type and length.
        let (name, values) = unsafe { attributes::read(kind, name, element, count, elements)? };
        let mut descriptor = lock(&descriptor);
        ensure!(descriptor.object.is_none(), InvalidValue, "{name:?} is set after finalising");
        descriptor.attributes.set(name, values);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendFinalize(descriptor: Handle) -> Status {
    call("cudnnBackendFinalize", || {
        let descriptor = DESCRIPTORS.get(descriptor)?;
        let mut descriptor = lock(&descriptor);
        descriptor.object = Some(Arc::new(Object::new(&descriptor.attributes)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudnnBackendGetAttribute(
    descriptor: Handle,
    name: u32,
    element: u32,
    room: i64,
    count: Out<'_, i64>,
    elements: *mut c_void,
) -> Status {
    call("cudnnBackendGetAttribute", || {
        let kind = lock(&*DESCRIPTORS.get(descriptor)?).attributes.kind;
        let answers = finalised(descriptor)?.answer(attributes::check(kind, name, element)?.0)?;
        ensure!(
            room == 0 || (room > 0 && !elements.is_null()),
            InvalidValue,
            "there is no room for the result"
        );
        let given = if room == 0 { answers.len() } else { answers.len().min(room as usize) };
        for (position, answer) in answers.into_iter().enumerate().take(room as usize) {
            // SAFETY: the caller passes room for that many elements of the type, which was checked.
            unsafe {
                match answer {
                    Answer::Integer(value) => elements.cast::<i64>().add(position).write(value),
                    Answer::Note(note) => elements.cast::<u32>().add(position).write(note),
                    Answer::Descriptor(kind, object) => {
                        fill(*elements.cast::<Handle>().add(position), kind, object)?
                    }
                }
            }
        }
        if count.is_some() { put(count, given as i64) } else { Ok(()) }
    })
}

/// A descriptor is given by filling a blank one of the caller's.
fn fill(blank: Handle, kind: DescriptorKind, object: Object) -> Result {
    let blank = DESCRIPTORS.get(blank)?;
    let mut blank = lock(&blank);
    ensure!(blank.attributes.kind == kind, InvalidValue, "the descriptor to fill is no {kind:?}");
    blank.object = Some(Arc::new(object));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendExecute(handle: Handle, plan: Handle, pack: Handle) -> Status {
    call("cudnnBackendExecute", || {
        let code = Some(plan);
        let (session, plan, pack) = (SESSIONS.get(handle)?, finalised(plan)?, finalised(pack)?);
        let (Object::Plan(engine), Object::Pack(pack)) = (&*plan, &*pack) else {
            fail!(InvalidValue, "it takes an execution plan and a variant pack")
        };
        let stream = session.stream.load(Relaxed);
        if !session.has_run.load(Relaxed) {
            Stream::outside_capture(stream, "a handle's first execution")?;
        }
        // SAFETY: the caller's pack points to host memory for each tensor that is passed by value.
        let run = unsafe { evaluate::Run::new(engine, pack)? };
        // The plan owns its kernels, and a CUDA graph keeps none alive.
        let plan = Arc::downgrade(&plan);
        stream::enqueue_library_call(stream, Counter::Cudnn, code, move |memory| {
            ensure!(plan.strong_count() > 0, InvalidHandle, "a graph's cuDNN plan was destroyed");
            run.evaluate(memory)
        })?;
        session.has_run.store(true, Relaxed);
        Ok(())
    })
}
