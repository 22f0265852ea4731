//! Building a graph node by node.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::{Edge, GRAPHS, Graph};
use crate::driver::copy::{Fill, Memcpy3d};
use crate::driver::handles::Handle;
use crate::driver::launch::{self, KernelParameters};
use crate::driver::work::Work;
use crate::driver::{Out, array, call_in_context, given, put};
use crate::fault::{Result, Status, ensure, fail, lock};

/// A `CUgraphEdgeData`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct EdgeData {
    from_port: u8,
    to_port: u8,
    kind: u8,
    reserved: [u8; 5],
}

/// A `CUgraphNodeParams`.
#[repr(C)]
pub struct NodeParameters {
    kind: u32,
    _reserved: [u32; 3],
    of: Parameters,
}

#[repr(C)]
union Parameters {
    kernel: ManuallyDrop<KernelParameters>,
    /// After its flags and its context.
    copy: ManuallyDrop<Prefixed<Memcpy3d>>,
    fill: Fill,
    child: Handle,
}

#[repr(C)]
struct Prefixed<T>([usize; 2], T);

impl NodeParameters {
    /// # Safety
    /// They must be as their kind says.
    pub unsafe fn work(&self) -> Result<Work> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.kind {
                0 => self.of.kernel.work(),
                1 => self.of.copy.1.work(),
                2 => self.of.fill.work(),
                4 => child(self.of.child),
                5 => Ok(Work::Empty),
                other => fail!(NotSupported, "nodes of type {other} are not simulated"),
            }
        }
    }
}

/// A copy of a graph as it is now.
pub fn child(graph: Handle) -> Result<Work> {
    Ok(Work::Graph(Arc::new(lock(&*GRAPHS.get(graph)?).clone())))
}

impl Graph {
    /// A further dependency of some work that has `edges` already.
    fn edge(&self, from: Handle, data: EdgeData, to: &Work, edges: &[Edge]) -> Result<Edge> {
        let source = &self.nodes[self.index(from)?].work;
        ensure!(edges.iter().all(|edge| edge.from != from), InvalidValue, "the dependency exists already");
        let is_programmatic = match (data.kind, data.from_port, data.to_port, data.reserved) {
            (0, 0, 0, [0, 0, 0, 0, 0]) => false,
            (1, 0 | 1, 0, [0, 0, 0, 0, 0]) => true,
            _ => fail!(InvalidValue, "only plain and programmatic edges are simulated"),
        };
        match (source, to) {
            _ if !is_programmatic => {}
            (Work::Kernel(..), Work::Kernel(function, _)) => launch::check_can_overlap(*function)?,
            _ => fail!(InvalidValue, "a programmatic edge must join two kernels"),
        }
        Ok(Edge { from, is_programmatic })
    }
}

/// The arguments with which every call that adds a node begins.
struct Place<'a> {
    node: Out<'a, Handle>,
    graph: Handle,
    dependencies: *const Handle,
    data: *const EdgeData,
    count: usize,
}

impl Place<'_> {
    /// # Safety
    /// `dependencies`, and `data` unless it is null, must have `count` elements.
    unsafe fn add(self, work: Work) -> Result {
        ensure!(self.node.is_some(), InvalidValue, "the pointer for the new node is null");
        // SAFETY: the caller's promise.
        let (sources, data) =
            unsafe { (array(self.dependencies, self.count)?, edge_data(self.data, self.count)) };
        let (graph, mut edges) = (GRAPHS.get(self.graph)?, Vec::new());
        let mut graph = lock(&graph);
        for (&from, data) in sources.iter().zip(data) {
            edges.push(graph.edge(from, data, &work, &edges)?);
        }
        put(self.node, graph.add(work, edges))
    }
}

/// # Safety
/// `data` must be null or have `count` elements.
unsafe fn edge_data(data: *const EdgeData, count: usize) -> Vec<EdgeData> {
    // SAFETY: the caller's promise.
    unsafe { array(data, count) }.map_or_else(|_| vec![EdgeData::default(); count], <[_]>::to_vec)
}

macro_rules! adders {
    ($($name:ident($($argument:ident: $ty:ty),*) => $work:expr;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            node: Out<'_, Handle>,
            graph: Handle,
            dependencies: *const Handle,
            count: usize,
            $($argument: $ty),*
        ) -> Status {
            let place = Place { node, graph, dependencies, data: std::ptr::null(), count };
            // SAFETY: the caller passes as many dependencies as it says, and valid parameters.
            call_in_context(stringify!($name), || unsafe { place.add($work) })
        }
    )+};
}

adders! {
    cuGraphAddKernelNode_v2(kernel: Option<&KernelParameters>) => given(kernel)?.work()?;
    cuGraphAddMemcpyNode(copy: Option<&Memcpy3d>, _context: Handle) => given(copy)?.work()?;
    cuGraphAddMemsetNode(fill: Option<&Fill>, _context: Handle) => given(fill)?.work()?;
    cuGraphAddChildGraphNode(inner: Handle) => child(inner)?;
    cuGraphAddEmptyNode() => Work::Empty;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddNode_v2(
    node: Out<'_, Handle>,
    graph: Handle,
    dependencies: *const Handle,
    data: *const EdgeData,
    count: usize,
    parameters: Option<&NodeParameters>,
) -> Status {
    let place = Place { node, graph, dependencies, data, count };
    // SAFETY: the caller passes as many dependencies as it says, and valid parameters.
    call_in_context("cuGraphAddNode_v2", || unsafe { place.add(given(parameters)?.work()?) })
}

/// `einfuseSimulatorMarkUnwritten` as a node, which follows `after` unless that is null.
#[unsafe(no_mangle)]
extern "C" fn einfuseSimulatorAddMarkNode(
    node: Out<'_, Handle>,
    graph: Handle,
    after: Handle,
    address: u64,
    bytes: usize,
) -> Status {
    let place =
        Place { node, graph, dependencies: &after, data: std::ptr::null(), count: (after != 0).into() };
    // SAFETY: there is at most the one dependency.
    call_in_context("einfuseSimulatorAddMarkNode", || unsafe {
        place.add(Work::MarkUnwritten(address, bytes))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddDependencies_v2(
    graph: Handle,
    from: *const Handle,
    to: *const Handle,
    data: *const EdgeData,
    count: usize,
) -> Status {
    call_in_context("cuGraphAddDependencies_v2", || {
        // SAFETY: the caller passes arrays of this length.
        let (from, to, data) = unsafe { (array(from, count)?, array(to, count)?, edge_data(data, count)) };
        let graph = GRAPHS.get(graph)?;
        let mut graph = lock(&graph);
        for ((&from, &to), data) in from.iter().zip(to).zip(data) {
            let index = graph.index(to)?;
            let edge = graph.edge(from, data, &graph.nodes[index].work, &graph.nodes[index].edges)?;
            graph.nodes[index].edges.push(edge);
        }
        Ok(())
    })
}
