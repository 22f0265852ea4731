//! CUDA graphs: our own, which are built a node at a time, and those that another library captures our work into.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{
    self, CUgraphDependencyType, CUstreamCaptureMode, CUstreamCaptureStatus, CUuserObject_flags,
    CUuserObjectRetain_flags,
};

use super::context::CAPTURES;
use super::{Context, Held, KernelCall, Stream, call, check};
use crate::error::Result;
use crate::lock;

/// Work and its order. It keeps neither its memory nor its kernels alive.
pub(crate) struct Graph {
    context: Arc<Context>,
    handle: sys::CUgraph,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Node(sys::CUgraphNode);

/// A graph that is ready to launch.
pub(crate) struct GraphExec {
    /// Nodes are named by their handles in this.
    graph: Graph,
    handle: sys::CUgraphExec,
}

// SAFETY: a graph and its nodes belong to their context, and may be used from any one thread at a time.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Send for Node {}
// SAFETY: as above.
unsafe impl Send for GraphExec {}

impl Graph {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(cuGraphCreate(&mut handle, 0))? };
        Ok(Self { context: context.clone(), handle })
    }

    /// Adds a kernel behind one of this graph's nodes. If it `overlaps`, that node must be a kernel too.
    pub fn add_kernel(&mut self, kernel: &KernelCall, after: Option<Node>, overlaps: bool) -> Result<Node> {
        let early = after.zip(self.context.driver.add_edges).filter(|_| overlaps);
        let (mut node, before) = (null_mut(), if early.is_some() { &[] } else { after.as_slice() });
        let (before, count) = (dependencies(before), before.len());
        // SAFETY: the handles are live, and the driver copies the arguments.
        kernel.as_node(|kernel| unsafe {
            call!(cuGraphAddKernelNode_v2(&mut node, self.handle, before, count, kernel))
        })?;
        if let Some((Node(from), add_edges)) = early {
            let edge = sys::CUgraphEdgeData {
                from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
                to_port: 0,
                type_: CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
                reserved: [0; 5],
            };
            // SAFETY: each pointer is to one live value.
            check("cuGraphAddDependencies_v2", unsafe { add_edges(self.handle, &from, &node, &edge, 1) })?;
        }
        Ok(Node(node))
    }

    /// Adds a copy of another graph behind one of this graph's nodes.
    pub fn add_child(&mut self, child: &Self, after: Option<Node>) -> Result<Node> {
        let (mut node, before) = (null_mut(), after.as_slice());
        let (before, count) = (dependencies(before), before.len());
        // SAFETY: the handles are live.
        unsafe { call!(cuGraphAddChildGraphNode(&mut node, self.handle, before, count, child.handle))? };
        Ok(Node(node))
    }

    pub fn instantiate(self) -> Result<GraphExec> {
        let mut handle = null_mut();
        // SAFETY: the graph is live, and the pointer is to a live handle.
        unsafe { call!(cuGraphInstantiateWithFlags(&mut handle, self.handle, 0))? };
        Ok(GraphExec { graph: self, handle })
    }
}

fn dependencies(nodes: &[Node]) -> *const sys::CUgraphNode {
    if nodes.is_empty() { std::ptr::null() } else { nodes.as_ptr().cast() }
}

impl GraphExec {
    /// Gives one of its kernels a new grid and arguments. Launches that are already queued keep the old ones.
    pub fn update(&mut self, node: Node, kernel: &KernelCall) -> Result<()> {
        // SAFETY: the handles are live, and the driver copies the arguments.
        kernel.as_node(|kernel| unsafe {
            call!(cuGraphExecKernelNodeSetParams_v2(self.handle, node.0, kernel))
        })
    }

    /// # Safety
    /// The memory and kernels that its nodes name must last until the work ends.
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuGraphLaunch(self.handle, stream.handle)) }
    }
}

/// What outer graphs have let go of. The driver tells of that on a thread that may not call it, so it is freed later.
static ABANDONED: Mutex<Vec<Held>> = Mutex::new(Vec::new());

/// Frees what only outer graphs that are now gone were using.
pub(crate) fn release_abandoned() {
    let abandoned = std::mem::take(&mut *lock(&ABANDONED));
    drop(abandoned);
}

/// # Safety
/// The pointer must be a `Box<Held>` that nothing else owns.
unsafe extern "C" fn abandon(held: *mut c_void) {
    // SAFETY: the caller's promise.
    lock(&ABANDONED).push(*unsafe { Box::from_raw(held.cast::<Held>()) });
}

impl Stream {
    /// Records the work that `enqueue` puts on this stream, instead of running it. If another thread waits for the
    /// whole device meanwhile, both fail.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut handle = null_mut();
        let capturing = CAPTURES.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the stream is live, and the pointer is to a live handle.
        let ended = unsafe {
            call!(cuStreamBeginCapture_v2(self.handle, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
            // The capture must end even after a failure, or the stream is of no further use.
            enqueue().and(call!(cuStreamEndCapture(self.handle, &mut handle)))
        };
        drop(capturing);
        let graph = Graph { context: self.context.clone(), handle };
        ended.map(|()| graph)
    }

    /// Says whether this stream is being captured. If so, the graph keeps `held` for as long as it could be launched.
    pub fn give_to_capture(&self, held: Held) -> Result<bool> {
        let (mut status, mut graph) = (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, null_mut());
        let ask = self.context.driver.capture_info;
        // SAFETY: the stream is live, and the other results are optional.
        let asked = unsafe { ask(self.handle, &mut status, null_mut(), &mut graph, null_mut(), null_mut()) };
        check("cuStreamGetCaptureInfo_v2", asked)?;
        if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
            // A capture that has been invalidated refuses the launches by itself.
            return Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        }
        let (mut object, held) = (null_mut(), Box::into_raw(Box::new(held)).cast());
        let flags = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let moves = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the box has one owner at a time: this call, then the object, whose one reference goes to the graph.
        unsafe {
            call!(cuUserObjectCreate(&mut object, held, Some(abandon), 1, flags))
                .inspect_err(|_| abandon(held))?;
            call!(cuGraphRetainUserObject(graph, object, 1, moves))
                .inspect_err(|_| _ = call!(cuUserObjectRelease(object, 1)))?;
        }
        Ok(true)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the handle is this value's alone.
            self.context.release(|| unsafe { call!(cuGraphDestroy(self.handle)) });
        }
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's alone, and the driver lets its queued launches finish.
        self.graph.context.release(|| unsafe { call!(cuGraphExecDestroy(self.handle)) });
    }
}
