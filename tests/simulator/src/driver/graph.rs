//! Graphs: the steps that a capture recorded. They keep neither buffers nor modules alive.

use std::sync::Arc;

use super::handles::{Handle, Handles};
use super::stream::{self, Work};
use super::{Out, call_in_context};
use crate::counters::{Counter, count};
use crate::fault::Status;

pub static GRAPHS: Handles<Vec<Work>> = Handles::new("graph");
static EXECUTABLES: Handles<Arc<Vec<Work>>> = Handles::new("executable graph");

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<'_, Handle>, graph: Handle, _flags: u64) -> Status {
    call_in_context("cuGraphInstantiateWithFlags", || EXECUTABLES.create(executable, GRAPHS.get(graph)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Status {
    call_in_context("cuGraphUpload", || {
        EXECUTABLES.get(executable)?;
        stream::forbid_if_capturing(stream, "uploading a graph")
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    call_in_context("cuGraphLaunch", || {
        let steps = EXECUTABLES.get(executable)?;
        stream::forbid_if_capturing(stream, "launching a graph")?;
        count(Counter::GraphLaunches);
        steps.iter().try_for_each(|step| step(stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    call_in_context("cuGraphExecDestroy", || EXECUTABLES.destroy(executable).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    call_in_context("cuGraphDestroy", || GRAPHS.destroy(graph).map(drop))
}
