//! Fusion: turns a graph into steps.
//!
//! `storage` decides which nodes are roots, which may get a buffer; the rest are recomputed inside their readers.
//! Each root is then placed in order. It joins the latest step that it reads from, as an epilogue or as more of
//! a generated kernel, if it needs each of that step's values at the very point where the step computes it.
//! Otherwise it starts a step. At the end, only what another step or an output reads is stored, and
//! `merge` joins the steps that can still share a launch.

mod alongside;
mod attention;
mod code;
mod emit;
mod finish;
mod group;
mod hiding;
mod in_place;
mod kernels;
mod key_ranges;
mod loops;
mod masks;
mod merge;
mod recompute;
mod storage;

use einfuse_ir::{Graph, NodeId, Op, rounding};
use einfuse_plan::{Plan, Sizes};
use rustc_hash::{FxHashMap, FxHashSet};

use self::emit::Refusal;
use self::group::Group;
pub use self::masks::summarise;
use self::storage::Storage;
pub use self::storage::is_costly;
use crate::options::{Options, enlarged};
use crate::uses::Uses;
use crate::verify;

struct Lowering<'g> {
    graph: &'g Graph,
    options: Options,
    /// The sizes that costs are weighed at.
    sizes: &'g Sizes,
    uses: Uses,
    /// False inside a weight's recipe, where constants are what is being computed.
    folds_constants: bool,
    storage: Vec<Storage>,
    /// The 16-bit nodes that are rounded when they are read from a register.
    rounded: FxHashSet<NodeId>,
    groups: Vec<Group<'g>>,
    /// By node: the last generated kernel that loads it.
    last_reader: Vec<Option<usize>>,
    /// For each scatter that is done in place: the first node that its memory held.
    memory: FxHashMap<NodeId, NodeId>,
    /// The scatters that are waiting for their tables' other readers to be placed.
    waiting: Vec<NodeId>,
}

pub fn lower(graph: &Graph, options: &Options, sizes: &Sizes) -> Plan {
    let mut plan = Lowering::run(graph, options, &enlarged(graph, sizes), true);
    verify::plan_after("fusion", &plan, sizes);
    key_ranges::add_key_ranges(&mut plan, sizes);
    verify::plan_after("adding key ranges", &plan, sizes);
    plan
}

impl<'g> Lowering<'g> {
    fn run(graph: &'g Graph, options: &Options, sizes: &'g Sizes, folds_constants: bool) -> Plan {
        // A 16-bit value is rounded when it is stored, so readers in its own step must round it too. Which values are
        // stored is known only once the nodes are placed, so placing is repeated until no more need rounding.
        let mut lowering = Self::placed(graph, options, sizes, folds_constants, FxHashSet::default());
        loop {
            let loaded = lowering.groups.iter().flat_map(|group| group.inputs.iter().copied());
            let stored = loaded.chain(graph.outputs.iter().map(|output| output.node));
            let observed = rounding::observed(graph, &lowering.uses.live, stored);
            if observed.is_subset(&lowering.rounded) {
                return lowering.finish();
            }
            lowering = Self::placed(graph, options, sizes, folds_constants, &observed | &lowering.rounded);
        }
    }

    fn placed(
        graph: &'g Graph,
        options: &Options,
        sizes: &'g Sizes,
        folds_constants: bool,
        rounded: FxHashSet<NodeId>,
    ) -> Self {
        let uses = Uses::new(graph);
        let storage = storage::decide(graph, &uses, options.target, folds_constants);
        let last_reader = vec![None; graph.node_count()];
        let mut lowering = Self {
            graph,
            options: *options,
            sizes,
            uses,
            folds_constants,
            storage,
            rounded,
            groups: Vec::new(),
            last_reader,
            memory: FxHashMap::default(),
            waiting: Vec::new(),
        };
        lowering.uses.live.clone().into_iter().for_each(|id| lowering.place_if_pending(id));
        lowering
    }

    fn place_if_pending(&mut self, id: NodeId) {
        if self.storage[id] == Storage::Pending && !self.graph[id].len.is_zero() {
            self.place(id);
        }
    }

    /// Assigns a node, whose operands have been placed, to the step that computes it: its home.
    fn place(&mut self, id: NodeId) {
        let graph = self.graph;
        let home = match &graph[id].op {
            Op::Contract(product) => self.retrying(|lowering| lowering.place_product(id, product)),
            Op::Grouped(product) => self.retrying(|lowering| lowering.place_grouped(id, product)),
            Op::Attention(attention) => self.retrying(|lowering| lowering.place_attention(id, attention)),
            Op::AttentionGrad(gradient) => {
                self.retrying(|lowering| lowering.place_attention_grad(id, gradient))
            }
            Op::Get(part) => self.place_part(id, *part),
            Op::Routine(routine) => self.retrying(|lowering| lowering.place_routine(id, routine)),
            Op::Concat(rows) => self.place_concat(id, rows),
            Op::Scatter(addressing, combine) => self.place_scatter(id, addressing, *combine),
            _ => self.place_generated(id),
        };
        self.storage[id] = Storage::Written(home);
    }

    /// Repeats an attempt, each time storing the node that could not be recomputed where it was wanted.
    fn retrying(&mut self, attempt: impl Fn(&mut Self) -> Result<usize, Refusal>) -> usize {
        loop {
            match attempt(self) {
                Ok(home) => return home,
                Err(Refusal::MustStore(id))
                    if self.folds_constants && self.uses.is_constant[id] && !self.uses.is_output(id) =>
                {
                    self.storage[id] = Storage::Given;
                }
                Err(Refusal::MustStore(id)) => self.place(id),
                Err(Refusal::NotYetWritten) => unreachable!("a new step comes after all that it reads"),
            }
        }
    }
}
