//! User objects: resources of the client's that last as long as a graph, its copies and their launches.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::GRAPHS;
use crate::driver::handles::{Handle, Handles};
use crate::driver::{IS_IN_CALLBACK, Out, call, given};
use crate::fault::{Result, Status, ensure, fail, lock};

const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

type Callback = extern "C" fn(usize);

/// Calls the client back when the last reference goes.
pub struct Destructor(Callback, usize);

impl Drop for Destructor {
    fn drop(&mut self) {
        IS_IN_CALLBACK.set(true);
        self.0(self.1);
        IS_IN_CALLBACK.set(false);
    }
}

/// The references that the client holds. The handle is dead to it once it has none.
struct UserObject {
    references: AtomicU32,
    destructor: Arc<Destructor>,
}

static OBJECTS: Handles<UserObject> = Handles::new("user object");

fn release(object: Handle, count: u32) -> Result {
    let held = OBJECTS.get(object)?.references.try_update(Relaxed, Relaxed, |held| held.checked_sub(count));
    match held {
        Ok(held) if held == count => OBJECTS.destroy(object).map(drop),
        Ok(_) => Ok(()),
        Err(held) => fail!(InvalidValue, "the caller holds {held} references, not {count}"),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectCreate(
    object: Out<'_, Handle>,
    data: usize,
    destroy: Option<Callback>,
    references: u32,
    flags: u32,
) -> Status {
    call("cuUserObjectCreate", || {
        ensure!(flags == NO_DESTRUCTOR_SYNC, InvalidValue, "flags must be CU_USER_OBJECT_NO_DESTRUCTOR_SYNC");
        ensure!(object.is_some() && references > 0, InvalidValue, "the caller must get a reference");
        let destructor = Arc::new(Destructor(given(destroy)?, data));
        OBJECTS.create(object, UserObject { references: references.into(), destructor })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectRetain(object: Handle, count: u32) -> Status {
    call("cuUserObjectRetain", || {
        OBJECTS.get(object).map(|object| _ = object.references.fetch_add(count, Relaxed))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectRelease(object: Handle, count: u32) -> Status {
    call("cuUserObjectRelease", || release(object, count))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphRetainUserObject(graph: Handle, object: Handle, count: u32, flags: u32) -> Status {
    call("cuGraphRetainUserObject", || {
        ensure!(count > 0 && flags <= MOVE, InvalidValue, "the count is 0, or the flags are unknown");
        let (graph, destructor) = (GRAPHS.get(graph)?, OBJECTS.get(object)?.destructor.clone());
        if flags == MOVE {
            release(object, count)?;
        }
        lock(&graph).user_objects.push(destructor);
        Ok(())
    })
}
