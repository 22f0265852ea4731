//! The backward passes over a fold's scores, and the gradients that they send on.
//!
//! Without values, a pass is linear in its slope. So it waits until its results are needed, and the passes over one product
//! become one, as those of a loss that folds along both sides do.

use std::sync::Arc;

use einfuse_ir::{AttentionGrad, Given, Graph, NodeId, Op, Part, Read, ScoreOp};
use einfuse_plan::{Dim, Func};

use super::Tape;
use super::partials::Algebra;
use super::views::Backflow;
use crate::draft::{Draft, NARROW, Overlay, reads_overlap};

/// An [`AttentionGrad`] that is not yet in the graph.
#[derive(Clone)]
pub struct Pass {
    /// The fold that it is the gradient of, or one of them.
    pub id: NodeId,
    pub draft: Draft<NodeId>,
    pub slope: usize,
    pub operand_slopes: Vec<(usize, usize)>,
    pub given: Vec<(Given, NodeId)>,
}

impl Pass {
    /// Whether its products cost far more than its scalar work.
    fn is_deep(&self) -> bool {
        self.draft.fold.size(&self.draft.fold.depth).generous() > NARROW
    }

    fn operand(&self, op: usize) -> usize {
        self.draft.fold.code[op].0.operand().expect("only an operand has such a slope")
    }

    fn transposed(&self) -> Self {
        let mut turned = self.clone();
        let Draft { fold, args } = &mut turned.draft;
        std::mem::swap(&mut fold.queries, &mut fold.keys);
        fold.reads.swap(0, 1);
        args.swap(0, 1);
        turned
    }

    /// Heads that share their keys count as queries. A vector with an element for each head and key would then pass for a
    /// matrix, so those heads become a part of the batch.
    fn with_heads_apart(&self) -> Self {
        let mut apart = self.clone();
        let fold = &mut apart.draft.fold;
        for n in self.operand_slopes.iter().map(|&(op, _)| self.operand(op)) {
            let (heads, queries): (Vec<_>, Vec<_>) =
                fold.queries.iter().partition(|&&digit| fold.reads[n].varies_along(digit));
            if fold.sides_of(n)[1] && fold.size(&heads).generous() < fold.size(&queries).generous() {
                fold.batch.extend(heads);
                fold.queries = queries;
            }
        }
        apart
    }

    /// One pass that does the work of two. If their scores differ it skips no key, which only saving a deep product repays.
    fn merged(&self, other: &Self, graph: &Graph) -> Option<Self> {
        let Overlay { mut draft, moved: [first, second], .. } =
            Overlay::of(graph, &self.draft, &other.draft)?;
        let (own, theirs) = (&self.draft.fold, &other.draft.fold);
        draft.fold.score = match own.fold == theirs.fold && first[own.score] == second[theirs.score] {
            true => first[own.score],
            false => self.is_deep().then(|| draft.push(ScoreOp::Product, graph[self.draft.args[0]].dtype))?,
        };
        let slope = draft.apply(Func::Add, &[first[self.slope], second[other.slope]]);
        let mut operand_slopes: Vec<(usize, usize)> = Vec::new();
        for (pass, moved) in [(self, &first), (other, &second)] {
            for (op, slope) in pass.operand_slopes.iter().map(|&(op, slope)| (moved[op], moved[slope])) {
                match operand_slopes.iter_mut().find(|known| known.0 == op) {
                    Some((_, sum)) => *sum = draft.apply(Func::Add, &[*sum, slope]),
                    None => operand_slopes.push((op, slope)),
                }
            }
        }
        Some(Self { id: self.id, draft, slope, operand_slopes, given: Vec::new() })
    }
}

impl Tape<'_> {
    pub(super) fn add_pass(&mut self, pass: Pass) {
        let has_lookups = pass.draft.fold.code.iter().any(|(op, _)| matches!(op, ScoreOp::Lookup(..)));
        if !pass.given.is_empty() || has_lookups {
            return self.launch(&pass, true);
        }
        let turned = pass.transposed();
        for waiting in &mut self.passes {
            if let Some(merged) =
                [&pass, &turned].into_iter().find_map(|pass| waiting.merged(pass, self.graph))
            {
                *waiting = merged;
                return;
            }
        }
        self.passes.push(pass);
    }

    /// Launches the waiting passes that add to a node's gradient.
    pub(super) fn launch_passes_for(&mut self, id: NodeId) {
        for mut pass in std::mem::take(&mut self.passes) {
            let args = &pass.draft.args;
            let is_matrix = args[..2].contains(&id);
            let is_operand = pass.operand_slopes.iter().any(|&(op, _)| args[pass.operand(op)] == id);
            let is_earlier_fold =
                |&reader: &NodeId| reader < id && matches!(self.graph[reader].op, Op::Attention(_));
            // A statistic that an earlier fold gave needs its gradient first. Finding that alone takes one product of three.
            let waits_on = pass.is_deep() && self.uses.readers(args[0]).iter().any(is_earlier_fold);
            if is_matrix || (is_operand && !waits_on) {
                self.launch(&pass, true);
                continue;
            }
            if is_operand {
                self.launch(&pass, false);
                pass.operand_slopes.clear();
            }
            self.passes.push(pass);
        }
    }

    /// Adds a pass to the graph, and its results to the gradients of the score's operands, and if asked of the matrices.
    fn launch(&mut self, pass: &Pass, with_matrices: bool) {
        let Draft { fold, args } = &pass.with_heads_apart().draft;
        let matrices = (0..fold.matrices()).filter(|_| with_matrices).map(|n| (n, Part::Grad(n)));
        let operands = pass.operand_slopes.iter().rev().map(|&(op, _)| {
            let n = pass.operand(op);
            let overlaps = reads_overlap(fold, n, &self.graph[args[n]].len) && self.options.adds_to_tables();
            let part = match fold.code[op].0 {
                ScoreOp::Lookup(..) => Part::TableGrad(n),
                _ if overlaps => Part::TableGrad(n),
                _ if fold.sides_of(n) != [true; 2] => Part::Total(n),
                _ => Part::Grad(n),
            };
            (n, part)
        });
        let parts: Vec<(usize, Part)> = matrices.chain(operands).collect();

        let (given, nodes): (Vec<Given>, Vec<NodeId>) = pass.given.iter().copied().unzip();
        let (forward, operand_slopes) = (Arc::new(fold.clone()), pass.operand_slopes.clone());
        let gradient = AttentionGrad { forward, slope: pass.slope, operand_slopes, given };
        let origin = self.graph.origin_of(pass.id);
        let origin = std::mem::replace(&mut self.graph.origin, origin);
        let kernel =
            self.add_like(pass.id, Op::AttentionGrad(Arc::new(gradient)), &[&args[..], &nodes].concat());
        for (n, part) in parts {
            let (operand, digits) = (args[n], fold.digits_of(part));
            let gradient = |tape: &mut Self, len: Dim| {
                let dtype = tape.dtype(operand);
                let stored = if part == Part::Grad(n) { dtype } else { dtype.computed() };
                let gradient = tape.graph.add(Op::Get(part), &[kernel], stored, len);
                tape.convert(gradient, dtype)
            };
            match part {
                Part::TableGrad(_) => {
                    self.accumulate(operand, |tape| gradient(tape, tape.graph[operand].len.clone()))
                }
                _ => self.send_back(operand, |tape| {
                    let gradient = gradient(tape, fold.size(&digits));
                    Backflow::new(&fold.extents, &digits, gradient, Read::new(fold.reads[n].clone()))
                }),
            }
        }
        self.graph.origin = origin;
    }
}
