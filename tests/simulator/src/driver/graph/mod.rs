//! Graphs, whether captured or built node by node. They keep neither buffers nor modules alive.

mod executable;
mod nodes;
mod user_object;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

pub use self::nodes::EdgeData;
use self::user_object::Destructor;
use super::handles::{Handle, Handles, fresh_handle};
use super::pending::{Pending, Position};
use super::work::Work;
use super::{Out, call_in_context};
use crate::fault::{Kind, Result, Status, ensure, lock};

pub static GRAPHS: Handles<Mutex<Graph>> = Handles::new("graph");

#[derive(Clone, Copy)]
pub struct Edge {
    pub from: Handle,
    pub is_programmatic: bool,
}

#[derive(Clone)]
struct Node {
    handle: Handle,
    work: Work,
    edges: Vec<Edge>,
}

#[derive(Clone, Default)]
pub struct Graph {
    /// In the order of their making, and so of their handles.
    nodes: Vec<Node>,
    user_objects: Vec<Arc<Destructor>>,
}

impl Graph {
    pub fn add(&mut self, work: Work, edges: Vec<Edge>) -> Handle {
        let handle = fresh_handle();
        self.nodes.push(Node { handle, work, edges });
        handle
    }

    fn index(&self, node: Handle) -> Result<usize> {
        let found = self.nodes.binary_search_by_key(&node, |node| node.handle);
        found.map_err(|_| Kind::InvalidValue.because(format!("{node:#x} is not a node of the graph")))
    }

    /// Whether every node of a captured graph is one of these, or comes before one.
    pub fn all_lead_to(&self, tips: &[Handle]) -> bool {
        let mut reached = BTreeSet::from_iter(tips.iter().copied());
        self.nodes.iter().rev().all(|node| {
            reached.extend(node.edges.iter().map(|edge| edge.from));
            reached.contains(&node.handle)
        })
    }

    /// An order that respects the edges, and otherwise the order of the nodes.
    fn order(&self) -> Result<Vec<usize>> {
        let mut waiting: Vec<_> = self.nodes.iter().map(|node| node.edges.len()).collect();
        let mut dependents = vec![Vec::new(); self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            node.edges
                .iter()
                .try_for_each(|edge| self.index(edge.from).map(|from| dependents[from].push(index)))?;
        }
        let mut ready: BTreeSet<_> = (0..waiting.len()).filter(|&index| waiting[index] == 0).collect();
        let mut order = Vec::new();
        while let Some(index) = ready.pop_first() {
            order.push(index);
            for &dependent in &dependents[index] {
                waiting[dependent] -= 1;
                ready.extend((waiting[dependent] == 0).then_some(dependent));
            }
        }
        ensure!(order.len() == self.nodes.len(), InvalidValue, "the graph has a cycle");
        Ok(order)
    }

    /// Each node comes after its own dependencies alone, so branches can race. `end` moves past them all.
    pub fn run(&self, end: &mut Position) -> Result {
        let (start, mut positions) = (end.clock.clone(), HashMap::<Handle, Position>::new());
        for index in self.order()? {
            let Node { handle, work, edges } = &self.nodes[index];
            let overlaps = |edge: &&Edge| edge.is_programmatic || matches!(work, Work::MarkUnwritten(..));
            let (programmatic, full): (Vec<&Edge>, Vec<&Edge>) = edges.iter().partition(overlaps);
            let mut position = Position::after(start.clone());
            programmatic.iter().for_each(|edge| position.overlap_with(&positions[&edge.from]));
            full.iter().for_each(|edge| position.wait_for(&positions[&edge.from].clock));
            let outcome = work.run(&mut position, true);
            end.wait_for(&position.clock);
            outcome?;
            positions.insert(*handle, position);
        }
        if self.user_objects.is_empty() {
            return Ok(());
        }
        end.push(Pending { _retained: Some(Box::new(self.user_objects.clone())), ..Pending::default() }, None)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphCreate(graph: Out<'_, Handle>, flags: u32) -> Status {
    call_in_context("cuGraphCreate", || {
        ensure!(flags == 0, InvalidValue, "flags must be 0");
        GRAPHS.create(graph, Mutex::default())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    call_in_context("cuGraphDestroy", || GRAPHS.destroy(graph).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: Option<&mut usize>) -> Status {
    call_in_context("cuGraphGetNodes", || {
        let (graph, count) = (GRAPHS.get(graph)?, super::given(count)?);
        let all = &lock(&graph).nodes;
        if nodes.is_null() {
            *count = all.len();
            return Ok(());
        }
        for index in 0..*count {
            // SAFETY: the caller passes room for `count` nodes.
            unsafe { nodes.add(index).write(all.get(index).map_or(0, |node| node.handle)) };
        }
        *count = all.len().min(*count);
        Ok(())
    })
}
