//! Finds the large intermediates that a plan stores and then only reduces. It reads the plan itself, so it sees them
//! whatever pass left them there.

use einfuse_plan::{BufferId, Form, Grads, Kernel, Place, Plan, Sizes, Step, Symbol};
use indexmap::{IndexMap, IndexSet};
use petgraph::unionfind::UnionFind;

/// Less than this stays in a cache.
const LARGE_BYTES: usize = 1 << 20;
/// A result that is smaller than what it comes from by more than this factor is a reduction of it. An MLP's is not.
const SHRINKAGE: i64 = 8;

/// A large matrix, with all that is computed from it at the same size.
#[derive(Default)]
pub struct Stored {
    /// The length and the size of its largest buffer.
    pub len: i64,
    pub bytes: usize,
    /// The model's nodes in the steps that first spread it out, and in all that write it.
    pub makers: Vec<Symbol>,
    pub writers: IndexSet<Symbol>,
    /// Whether a fold's gradient writes it, for an operand of the scores.
    pub is_score_gradient: bool,
    is_product: bool,
    /// Whether it has a row and a column for each token, as no hidden layer does.
    is_square: bool,
    uses: Vec<Use>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    /// A loop reduces it.
    Folded,
    /// A product reduces it to a small result, or to one that is not much smaller.
    Summed,
    Projected,
    /// A kernel reads it as an operand of its scores.
    Scored,
    /// It is queries, keys, values or an image.
    Multiplied,
}

impl Stored {
    fn is_only_reduced(&self) -> bool {
        let has = |wanted: Use| self.uses.contains(&wanted);
        let is_hidden_layer =
            has(Use::Projected) && !self.is_square && !(self.is_product && has(Use::Folded));
        let is_reduced = self.uses.iter().any(|&own| own != Use::Scored || self.is_product);
        is_reduced && !is_hidden_layer && !has(Use::Multiplied)
    }
}

pub fn find(plan: &Plan, sizes: &Sizes) -> Vec<Stored> {
    let len = |buffer: BufferId| plan.buffers[buffer].len.eval(sizes);
    let mut families = UnionFind::new(plan.buffers.len());
    let mut is_member = vec![false; plan.buffers.len()];
    let (mut uses, mut writes) = (Vec::new(), Vec::new());
    // Finding which keys a mask leaves is no reduction of the model's.
    let ranges = plan.steps.iter().filter_map(|step| step.kernel.attention()?.key_range.as_ref());
    let ranges: Vec<BufferId> = ranges.map(|range| range.first.buffer).collect();
    for step in plan.steps.iter().filter(|step| !step.writes().iter().any(|to| ranges.contains(to))) {
        let (matrices, written) = (matrices(step), step.writes());
        let is_maker = spreads(plan, step, sizes);
        let largest = written.iter().map(|&buffer| len(buffer)).max().unwrap_or(0);
        let mut carried: Vec<BufferId> = Vec::new();
        for read in step.reads().into_iter().filter(|&read| is_member[read]) {
            let is_reduction = |to: BufferId| len(to).saturating_mul(SHRINKAGE) < len(read);
            let shrinks = written.iter().all(|&to| is_reduction(to));
            let (own, carries) = match (&step.kernel, matrices.contains(&read)) {
                (Kernel::Matmul(product), true) if is_maker || matches!(product.form, Form::Conv(_)) => {
                    (Some(Use::Multiplied), false)
                }
                (Kernel::Matmul(_), true) if shrinks => (Some(Use::Summed), false),
                (Kernel::Matmul(_), true) => (Some(Use::Projected), largest == len(read)),
                (_, true) => (Some(Use::Multiplied), false),
                (Kernel::Attention(_), _) => (Some(if shrinks { Use::Summed } else { Use::Scored }), false),
                (Kernel::AttentionGrad(_), _) => (None, true),
                _ => {
                    let folds = written.iter().any(|&to| is_reduction(to) && !is_saved(plan, to));
                    ((shrinks || folds).then_some(Use::Folded), true)
                }
            };
            uses.extend(own.map(|own| (read, own)));
            carried.extend(carries.then_some(read));
        }
        for &to in &written {
            let is_alike = |&&read: &&BufferId| len(to).saturating_mul(SHRINKAGE) >= len(read);
            let sources: Vec<&BufferId> = carried.iter().filter(is_alike).collect();
            let is_made = is_maker && len(to) == largest && plan.buffers[to].bytes(sizes) >= LARGE_BYTES;
            if is_made || !sources.is_empty() {
                is_member[to] = true;
                sources.into_iter().for_each(|&read| _ = families.union(read, to));
                writes.push((to, step, is_made));
            }
        }
    }

    let mut found: IndexMap<BufferId, Stored> = IndexMap::new();
    for (buffer, step, is_made) in writes {
        let stored = found.entry(families.find(buffer)).or_default();
        stored.bytes = stored.bytes.max(plan.buffers[buffer].bytes(sizes));
        stored.writers.extend(&step.sources);
        if is_made {
            stored.is_score_gradient |= stored.makers.is_empty() && step.kernel.attention().is_some();
            stored.len = stored.len.max(len(buffer));
            stored.makers.extend(&step.sources);
            if let Kernel::Matmul(product) = &step.kernel {
                stored.is_product = true;
                stored.is_square |=
                    product.rows.iter().any(|&row| step.extents[row] == step.extent(&product.columns));
            }
        }
    }
    uses.into_iter().for_each(|(buffer, own)| found[&families.find(buffer)].uses.push(own));
    found.into_values().filter(Stored::is_only_reduced).collect()
}

/// The buffers that a step multiplies as matrices.
fn matrices(step: &Step) -> Vec<BufferId> {
    let operands: Vec<_> = match (&step.kernel, step.kernel.attention()) {
        (Kernel::Matmul(product), _) => [&product.a, &product.b].into_iter().chain(&product.paired).collect(),
        (_, Some(fold)) => [&fold.q, &fold.k].into_iter().chain(&fold.v).collect(),
        _ => Vec::new(),
    };
    operands.into_iter().map(|operand| operand.buffer).collect()
}

/// Whether a step writes much more than it is given.
fn spreads(plan: &Plan, step: &Step, sizes: &Sizes) -> bool {
    let size = |role: &[usize]| step.extent(role).eval(sizes);
    match &step.kernel {
        Kernel::Matmul(product) if !matches!(product.form, Form::Conv(_)) && product.groups.is_none() => {
            let [rows, columns, depth] =
                [&product.rows, &product.columns, &product.depth].map(|role| size(role));
            // A model's head may have fewer rows than its depth.
            rows.min(columns) / 2 >= depth || columns / 4 >= depth
        }
        Kernel::Loop(kernel) => {
            let points = size(&kernel.rows).saturating_mul(size(&kernel.columns));
            step.reads().into_iter().all(|read| plan.buffers[read].len.eval(sizes) < points / SHRINKAGE)
        }
        Kernel::AttentionGrad(gradient) => {
            matches!(&gradient.grads, Grads::Queries { operands, .. } if !operands.is_empty())
        }
        _ => false,
    }
}

/// Whether a buffer is only there for the backward pass.
fn is_saved(plan: &Plan, buffer: BufferId) -> bool {
    let buffer = &plan.buffers[buffer];
    matches!(buffer.place, Place::Output(_)) && buffer.name.to_string().starts_with("saved.")
}
