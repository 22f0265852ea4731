//! Executable graphs: launching them, and changing what their nodes do.

use std::mem::discriminant;
use std::sync::{Arc, Mutex, Weak};

use super::nodes::{NodeParameters, child};
use super::{GRAPHS, Graph, Node};
use crate::counters::{Counter, count};
use crate::driver::copy::{Fill, Memcpy3d};
use crate::driver::handles::{Handle, Handles};
use crate::driver::launch::KernelParameters;
use crate::driver::pending::Clock;
use crate::driver::stream::Stream;
use crate::driver::work::Work;
use crate::driver::{Out, call_in_context, given, put};
use crate::fault::{Result, Status, ensure, fail, lock};

struct Executable {
    graph: Graph,
    /// The graph that it was made from, whose nodes name its own.
    source: Weak<Mutex<Graph>>,
    /// Its launches follow each other, whatever their streams.
    last_launch: Clock,
}

static EXECUTABLES: Handles<Mutex<Executable>> = Handles::new("executable graph");

/// The change for which an update is refused, as a `CUgraphExecUpdateResult`.
#[derive(Clone, Copy, Debug)]
enum Change {
    Topology = 2,
    NodeType = 3,
    Parameters = 5,
}

/// A `CUgraphExecUpdateResultInfo`.
#[derive(Default)]
#[repr(C)]
struct UpdateResult {
    refusal: u32,
    node: Handle,
    from_node: Handle,
}

/// Why one work cannot take another's place.
fn refusal(old: &Work, new: &Work) -> Option<Change> {
    let is_allowed = match (old, new) {
        (Work::Graph(old), Work::Graph(new)) => return old.difference(new).map(|(refusal, _)| refusal),
        (Work::Transfer(old), Work::Transfer(new)) => old.height == 1 && new.height == 1 || old == new,
        (Work::Fill(old), Work::Fill(new)) => old.shape() == new.shape(),
        _ if discriminant(old) == discriminant(new) => true,
        _ => return Some(Change::NodeType),
    };
    (!is_allowed).then_some(Change::Parameters)
}

impl Graph {
    /// Why, and at which of its nodes, another graph cannot take this one's place.
    fn difference(&self, new: &Self) -> Option<(Change, Handle)> {
        if self.nodes.len() != new.nodes.len() {
            return Some((Change::Topology, 0));
        }
        let edges = |graph: &Self, node: &Node| -> Vec<_> {
            node.edges.iter().map(|edge| (graph.index(edge.from).ok(), edge.is_programmatic)).collect()
        };
        self.nodes.iter().zip(&new.nodes).find_map(|(own, theirs)| {
            let rewired = (edges(self, own) != edges(new, theirs)).then_some(Change::Topology);
            Some((rewired.or_else(|| refusal(&own.work, &theirs.work))?, theirs.handle))
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<'_, Handle>, graph: Handle, _flags: u64) -> Status {
    call_in_context("cuGraphInstantiateWithFlags", || {
        let source = GRAPHS.get(graph)?;
        let graph = lock(&source).clone();
        graph.order()?;
        let made = Executable { graph, source: Arc::downgrade(&source), last_launch: Clock::default() };
        EXECUTABLES.create(executable, made.into()).map(|()| count(Counter::GraphsInstantiated))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Status {
    call_in_context("cuGraphUpload", || {
        EXECUTABLES.get(executable)?;
        Stream::outside_capture(stream, "uploading a graph").map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    call_in_context("cuGraphLaunch", || {
        let executable = EXECUTABLES.get(executable)?;
        let stream = Stream::outside_capture(stream, "launching a graph")?;
        count(Counter::GraphLaunches);
        let mut executable = lock(&executable);
        stream.advance(|position| {
            position.wait_for(&executable.last_launch);
            position.serialise();
            let outcome = executable.graph.run(position);
            executable.last_launch = position.clock.clone();
            outcome
        })
    })
}

/// Its launches stay pending.
#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    call_in_context("cuGraphExecDestroy", || EXECUTABLES.destroy(executable).map(drop))
}

fn replace(executable: Handle, node: Handle, work: Work) -> Result {
    let executable = EXECUTABLES.get(executable)?;
    let Executable { graph, source, .. } = &mut *lock(&executable);
    ensure!(source.strong_count() > 0, InvalidValue, "the node's graph was destroyed, and the node with it");
    let index = graph.index(node)?;
    if let Some(refusal) = refusal(&graph.nodes[index].work, &work) {
        fail!(InvalidValue, "an update cannot make this change: {refusal:?}");
    }
    if !matches!(work, Work::MarkUnwritten(..)) {
        count(Counter::NodeUpdates);
    }
    graph.nodes[index].work = work;
    Ok(())
}

macro_rules! setters {
    ($($name:ident($($argument:ident: $ty:ty),*) => $work:expr;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(executable: Handle, node: Handle, $($argument: $ty),*) -> Status {
            call_in_context(stringify!($name), || replace(executable, node, $work))
        }
    )+};
}

setters! {
    cuGraphExecKernelNodeSetParams_v2(kernel: Option<&KernelParameters>) => {
        // SAFETY: the caller passes the kernel's arguments.
        unsafe { given(kernel)?.work()? }
    };
    cuGraphExecNodeSetParams(parameters: Option<&NodeParameters>) => {
        // SAFETY: the caller passes parameters of the kind that they state.
        unsafe { given(parameters)?.work()? }
    };
    cuGraphExecMemcpyNodeSetParams(copy: Option<&Memcpy3d>, _context: Handle) => given(copy)?.work()?;
    cuGraphExecMemsetNodeSetParams(fill: Option<&Fill>, _context: Handle) => given(fill)?.work()?;
    cuGraphExecChildGraphNodeSetParams(inner: Handle) => child(inner)?;
    einfuseSimulatorExecMarkNodeSetParams(address: u64, bytes: usize) => Work::MarkUnwritten(address, bytes);
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecUpdate_v2(
    executable: Handle,
    graph: Handle,
    result: Out<'_, UpdateResult>,
) -> Status {
    call_in_context("cuGraphExecUpdate_v2", || {
        let (executable, new) = (EXECUTABLES.get(executable)?, lock(&*GRAPHS.get(graph)?).clone());
        let graph = &mut lock(&executable).graph;
        if let Some((refusal, node)) = graph.difference(&new) {
            put(result, UpdateResult { refusal: refusal as u32, node, from_node: 0 })?;
            fail!(UpdateRefused, "an update cannot make this change: {refusal:?}");
        }
        put(result, UpdateResult::default())?;
        for (own, theirs) in graph.nodes.iter_mut().zip(new.nodes) {
            own.work = theirs.work;
            count(Counter::NodeUpdates);
        }
        graph.user_objects = new.user_objects;
        Ok(())
    })
}
