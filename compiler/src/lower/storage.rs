//! Decides which nodes are stored, and which are recomputed inside their readers.

use einfuse_ir::{Graph, NodeId, Op, Part, SEED_INPUT};
use einfuse_plan::{DType, Func, Symbol, Target};

use super::recompute::Recomputation;
use crate::draft::reads_overlap;
use crate::uses::{Uses, only_widens};

/// The most nodes that one root recomputes. It bounds both a kernel's size and the depth of recursion.
const INLINE_LIMIT: usize = 64;
/// A constant is folded into a weight unless that makes it both larger than this and much larger than its
/// sources, as a bias over all queries and keys would be.
const SMALL_CONSTANT: i64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// Recomputed wherever it is read.
    Inline,
    /// An input or a weight.
    Given,
    /// A root that has not been placed yet.
    Pending,
    /// Complete once this group has run.
    Written(usize),
}

/// How a node is read, looking through views and widenings.
#[derive(Clone, Copy, Default)]
struct Demand {
    readers: usize,
    /// Whether some element is read several times over, by a broadcast or a window.
    is_repeated: bool,
    /// Whether it is read in computing an attention's scores.
    is_in_score: bool,
}

pub fn decide(graph: &Graph, uses: &Uses, target: Target, folds_constants: bool) -> Vec<Storage> {
    let count = graph.node_count();
    let mut recomputation = Recomputation::new(graph, uses);
    let (demands, seed) =
        (demands(graph, uses, &recomputation.spreads_along_rows()), Symbol::new(SEED_INPUT));
    let mut storage = vec![Storage::Inline; count];
    // By node: how many nodes recomputing it takes, whether that reads no memory but the seed, and the size of its constants.
    let (mut work, mut is_arithmetic, mut constant_elements) =
        (vec![0; count], vec![false; count], vec![0_i64; count]);
    // By node: the last product that it is, or is recomputed from pointwise.
    let mut product: Vec<Option<NodeId>> = vec![None; count];
    for &id in &uses.live {
        let (node, demand) = (&graph[id], demands[id]);
        let inlined = node.args.iter().filter(|&&arg| storage[arg] == Storage::Inline).map(|&arg| work[arg]);
        let is_leaf = |id: NodeId| graph[id].len.is_one() && graph[id].args.is_empty();
        let is_number = is_leaf(id) || (matches!(node.op, Op::View(_)) && is_leaf(node.args[0]));
        work[id] = if is_number { 0 } else { 1 + inlined.sum::<usize>() };
        constant_elements[id] = match node.op {
            Op::Const(_) | Op::Decode(_) => node.len.generous(),
            _ => node.args.iter().fold(0, |total, &arg| constant_elements[arg].saturating_add(total)),
        };
        let can_inline = work[id] <= INLINE_LIMIT
            && match &node.op {
                Op::Scalar(_) | Op::Index(_) | Op::View(_) | Op::Map(_) | Op::Gather(_) => true,
                Op::Concat(_) => is_selectable(graph, id),
                _ => false,
            };
        let is_cheap = !matches!(node.op, Op::Map(func) if is_costly(func)) || node.len.is_one();
        is_arithmetic[id] = node.op == Op::Input(seed)
            || (can_inline && is_cheap && node.args.iter().all(|&arg| is_arithmetic[arg]));
        let is_foldable = node.len.generous() <= constant_elements[id].saturating_mul(2).max(SMALL_CONSTANT);
        let is_wasteful = (demand.readers > 1 && !recomputation.is_better(id))
            || (demand.is_repeated && !(demand.is_in_score && is_cheap));

        storage[id] = match node.op {
            Op::Input(_) | Op::Const(_) | Op::Decode(_) => Storage::Given,
            _ if uses.is_output(id) => Storage::Pending,
            Op::View(_) if can_inline => Storage::Inline,
            _ if is_arithmetic[id] => Storage::Inline,
            _ if folds_constants && uses.is_constant[id] && is_foldable => Storage::Given,
            _ if uses.is_adjusted_input(graph, id)
                && (target == Target::Cpu || !is_bias(graph, uses, id)) =>
            {
                Storage::Inline
            }
            _ if can_inline && (!is_wasteful || only_widens(graph, id) || is_slice(graph, id)) => {
                Storage::Inline
            }
            _ => Storage::Pending,
        };

        if let Op::Map(_) = node.op {
            let last = node.args.iter().filter_map(|&arg| product[arg]).max();
            // Where two products meet, the earlier finishes its own work, such as its bias, before it is stored. So does
            // one whose result is narrowed only to be widened again.
            let is_narrowed =
                |arg: NodeId| only_widens(graph, id) && matches!(graph[arg].op, Op::Map(Func::Cast(_)));
            for &arg in node.args.iter().filter(|&&arg| product[arg].is_some()) {
                if product[arg] != last || is_narrowed(arg) {
                    storage[arg] = Storage::Pending;
                    recomputation.record(arg, Storage::Pending);
                }
            }
            // A quantised result waits for a later step as bytes, not as the floats that they stand for.
            if last.is_some() && quantises(graph, id) {
                storage[id] = Storage::Pending;
                recomputation.record(id, Storage::Pending);
            }
            product[id] = last.filter(|_| storage[id] == Storage::Inline && !only_widens(graph, id));
        } else if node.op.is_product() && storage[id] == Storage::Pending && !recomputation.is_kept(id) {
            product[id] = Some(id);
        }
        recomputation.record(id, storage[id]);
    }
    storage
}

fn demands(graph: &Graph, uses: &Uses, spreads_along_rows: &[bool]) -> Vec<Demand> {
    let mut demands = vec![Demand::default(); graph.node_count()];
    for &id in uses.live.iter().rev() {
        for &reader in uses.readers(id) {
            let (node, outer) = (&graph[reader], demands[reader]);
            let demand = &mut demands[id];
            let is_view =
                (matches!(node.op, Op::View(_)) || only_widens(graph, reader)) && !uses.is_output(reader);
            demand.readers += if is_view { outer.readers } else { 1 };
            let [reads, elements] = node.len.generous_with(&graph[id].len);
            let repeats = matches!(&node.op, Op::View(view) if view.broadcasts() || reads > elements);
            demand.is_repeated |= (is_view && outer.is_repeated) || (repeats && !spreads_along_rows[reader]);
            let is_spread = is_spread_by_fold(graph, id, reader);
            demand.is_repeated |= is_spread;
            demand.is_in_score |= match node.op {
                _ if let Some(fold) = node.op.fold() => {
                    !is_spread && !node.args[..fold.matrices()].contains(&id)
                }
                Op::View(_) | Op::Map(_) => outer.is_in_score && outer.readers == 1,
                _ => false,
            };
        }
    }
    demands
}

/// Whether a node is a vector or a table that a fold reads for many scores, and should find in memory. Softmax attention
/// computes cheap vectors in place, so that the masks among them can be told from biases.
fn is_spread_by_fold(graph: &Graph, id: NodeId, reader: NodeId) -> bool {
    let Some(fold) = graph[reader].op.fold() else { return false };
    let is_dear =
        matches!(graph[id].op, Op::Gather(_)) || matches!(graph[id].op, Op::Map(func) if is_costly(func));
    let mut reads = (fold.matrices()..fold.reads.len()).filter(|&n| graph[reader].args[n] == id);
    reads.any(|n| {
        let is_vector = fold.sides_of(n) != [true; 2] && !graph[id].len.is_one();
        reads_overlap(fold, n, &graph[id].len) || (is_vector && (is_dear || !fold.is_softmax_attention()))
    })
}

/// Whether a node is broadcast into a sum with a product. cuBLASLt takes a bias only from memory.
fn is_bias(graph: &Graph, uses: &Uses, id: NodeId) -> bool {
    let mut readers =
        uses.readers(id).iter().flat_map(|&view| uses.readers(view)).map(|&reader| &graph[reader]);
    readers.any(|node| {
        node.op == Op::Map(Func::Add) && node.args.iter().any(|&arg| matches!(graph[arg].op, Op::Contract(_)))
    })
}

/// Whether a node turns floats into bytes.
pub fn quantises(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    matches!(node.op, Op::Map(Func::Cast(DType::U8 | DType::I8))) && graph[node.args[0]].dtype.is_float()
}

pub fn is_costly(func: Func) -> bool {
    (Func::Sqrt..=Func::Atanh).contains(&func) || func == Func::Pow
}

/// Whether a node is a view under a cast that changes nothing.
fn is_slice(graph: &Graph, id: NodeId) -> bool {
    matches!(graph[id].args[..], [view] if matches!(graph[view].op, Op::View(_))
        && graph[id].op == Op::Map(Func::Cast(graph[view].dtype))
        && graph[view].len != graph[graph[view].args[0]].len)
}

/// Whether a concatenation can be computed as a choice among its pieces, all of which are then evaluated.
fn is_selectable(graph: &Graph, id: NodeId) -> bool {
    let pieces = &graph[id].args;
    let len = &graph[pieces[0]].len;
    // An attention's gradient writes its pieces into the whole, which must then be in memory.
    let is_choice =
        |&piece: &NodeId| graph[piece].len == *len && !matches!(graph[piece].op, Op::Get(Part::Grad(_)));
    pieces.iter().all(is_choice) && pieces.len() <= if len.is_one() { 16 } else { 2 }
}
