//! What a stream or a node of a graph can do.

use std::sync::Arc;

use super::copy::{Fill, Transfer};
use super::graph::Graph;
use super::handles::Handle;
use super::module;
use super::pending::{Pending, Position};
use crate::counters::{self, Counter, Counts};
use crate::fault::Result;
use crate::machine::overlap::Guarantees;
use crate::machine::{self, Launch};
use crate::memory::{self, Memory};

pub type Routine = Arc<dyn Fn(&mut Memory) -> Result + Send + Sync>;

#[derive(Clone)]
pub enum Work {
    /// The function is looked up at each run, since a graph may outlive its module.
    Kernel(Handle, Arc<Launch>),
    /// A library's call, with the plan that owns its kernels.
    Library(Counter, Option<Handle>, Routine),
    Transfer(Transfer),
    Fill(Fill),
    /// An allocation or a release in a stream's order, which conflicts with every use of the range.
    Claim(u64, usize),
    Graph(Arc<Graph>),
    Empty,
    /// Makes a range unwritten. A GPU would do nothing, so this neither races nor ends an overlap.
    MarkUnwritten(u64, usize),
}

impl Work {
    /// Carries the work out, and leaves it pending. Only a kernel can be dependent.
    pub fn run(&self, position: &mut Position, is_dependent: bool) -> Result {
        match *self {
            Self::MarkUnwritten(_, 0) => return Ok(()),
            Self::MarkUnwritten(address, bytes) => return memory::find(address)?.forget(address, bytes),
            Self::Kernel(..) if is_dependent => {}
            _ => position.serialise(),
        }
        let (mut memory, mut counts) = (Memory::default(), Counts::default());
        let (mut code, mut kernel) = (None, None);
        let (name, outcome) = match self {
            Self::Kernel(handle, launch) => {
                let (function, ahead) = (module::function(*handle)?, position.launches_ahead());
                let ahead: Vec<_> = ahead.iter().map(Arc::as_ref).collect();
                let outcome = machine::run(&function.kernel, launch, &ahead, &mut memory, &mut counts);
                (code, kernel) = (Some(*handle), Some(function.kernel.name.clone()));
                (format!("kernel `{}`", function.kernel.name), outcome.map(Some))
            }
            Self::Library(library, plan, routine) => {
                (counts[Counter::Launches], counts[*library], code) = (1, 1, *plan);
                let guarantees = Guarantees { at_end: true, at_signal: true };
                ("a library's call".into(), routine(&mut memory).map(|()| Some(guarantees)))
            }
            Self::Transfer(transfer) => ("a copy".into(), transfer.run(&mut memory).map(|()| None)),
            Self::Fill(fill) => ("a fill".into(), fill.run(&mut memory).map(|()| None)),
            Self::Claim(address, bytes) => {
                memory.writes.insert(*address, *bytes);
                ("an allocation or a release".into(), Ok(None))
            }
            Self::Graph(graph) => return graph.run(position),
            Self::Empty | Self::MarkUnwritten(..) => return Ok(()),
        };
        let (footprint, exchanges) = memory.finish(name);
        if !matches!(self, Self::Claim(..)) {
            counts[Counter::DistinctBytesRead] = footprint.reads.sector_bytes();
            counts[Counter::DistinctBytesWritten] = footprint.writes.sector_bytes();
        }
        match kernel {
            Some(name) => counters::count_launch(&name, &counts),
            None => counters::add(&counts),
        }
        // Work that fails is over at once, so that clearing up after it is no second fault.
        let guarantees = outcome
            .inspect_err(|_| exchanges.iter().for_each(|exchange| _ = exchange.complete(&footprint.name)))?;
        position.push(Pending { footprint: footprint.into(), exchanges, code, _retained: None }, guarantees)
    }
}
