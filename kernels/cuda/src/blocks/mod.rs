//! A fold whose depth is a model's whole width, as in a language model's head.
//!
//! Streaming it would recompute the scores for each slice of a gradient. So one side is cut into blocks, and each goes
//! through ordinary products and loops, in a workspace of bounded size. Those are steps like any others. A block's
//! place and length are named dimensions of theirs, so all blocks share their kernels.

mod backward;
mod cut;
mod forward;

use einfuse_plan::{AttentionGrad, Dim, FoldKind, Hardware, Kernel, Plan, Sizes, Step};

use cut::{COUNT, Cut, EARLIER, FIRST, GRANULE, LATER, LENGTH, REST};

use crate::error::Error;
use crate::generate::OwnKernels;
use crate::schedule::{Alternative, Workspace};

/// Up to this depth, a tile of the streaming kernels holds whole rows of Q and K.
const DEEPEST_STREAMED: i64 = 256;
/// The bytes of a block: enough for a few tiles on each multiprocessor, up to a limit.
const BYTES_FOR_A_PROCESSOR: i64 = 512 << 10;
const MOST_BYTES: i64 = 64 << 20;

/// Whether a step is a fold, or a launch of its gradient, that runs in blocks.
pub fn runs_in_blocks(step: &Step) -> bool {
    let Some(fold) = step.kernel.attention() else { return false };
    // The passes of a maximum must agree on each product's bits, and tables are added to by the streaming kernel.
    let must_stream = match &step.kernel {
        Kernel::AttentionGrad(gradient) => {
            fold.fold == FoldKind::Max || !gradient.reductions.stores.is_empty()
        }
        _ => fold.fold == FoldKind::Max && fold.row_log_sum.is_some(),
    };
    let is_deep = step.extent(&fold.depth).as_const() > Some(DEEPEST_STREAMED);
    fold.v.is_none() && is_deep && !fold.keys.is_empty() && !must_stream
}

/// Whether the second launch of a gradient can do the work of the first too, from one block of slopes.
pub(crate) fn can_join(first: &Step, second: &Step) -> bool {
    let (Kernel::AttentionGrad(one), Kernel::AttentionGrad(other)) = (&first.kernel, &second.kernel) else {
        return false;
    };
    let inputs = |AttentionGrad { forward, slope, .. }: &AttentionGrad| {
        (forward.q.clone(), forward.k.clone(), forward.band.clone(), slope.clone())
    };
    // What only the first reads may be overwritten by then.
    let (needed, alive) = (first.reads(), second.reads());
    [first, second].into_iter().all(runs_in_blocks)
        && first.extents == second.extents
        && inputs(one) == inputs(other)
        && needed.iter().all(|buffer| alive.contains(buffer))
}

/// A step that stands in for a part of the fold, with its kernels.
type Part = (Step, OwnKernels);

pub(crate) struct Blocks {
    cut: Cut,
    /// For a block of whole granules, for the positions that are left over, and for merging the results.
    whole: Vec<Part>,
    rest: Vec<Part>,
    merge: Vec<Part>,
    most_bytes: i64,
}

impl Blocks {
    /// `steps` are one that [`runs_in_blocks`], or two that [`can_join`].
    pub fn new(plan: &Plan, steps: &[Step], hardware: &Hardware) -> Option<Self> {
        let mut cut = Cut::new(plan, &steps[0])?;
        let kernels: Vec<_> = steps.iter().map(|step| cut.shifted(&step.kernel)).collect();
        let gradients = kernels.iter().filter_map(|kernel| match kernel {
            Kernel::AttentionGrad(gradient) => Some(&**gradient),
            _ => None,
        });
        let (each_block, merge) = match &kernels[0] {
            Kernel::Attention(fold) => forward::kernels(&mut cut, fold),
            _ => backward::kernels(&mut cut, &gradients.collect::<Vec<_>>()),
        };
        let parts = |kernels: &[Kernel], length: Dim| -> Vec<Part> {
            let steps = kernels.iter().filter(|_| !length.is_zero()).map(|kernel| cut.step(kernel, &length));
            steps.map(|step| (step.clone(), OwnKernels::untuned(&cut.scope, &step, hardware))).collect()
        };
        let extent = cut.extent();
        let rest = match extent.as_const() {
            Some(extent) => Dim::new(extent % GRANULE),
            None if extent.is_multiple_of(GRANULE) => Dim::ZERO,
            None => Dim::named(REST.into()),
        };
        let whole = if rest == *extent { Dim::ZERO } else { Dim::named(LENGTH.into()) * GRANULE };
        let (whole, rest, merge) =
            (parts(&each_block, whole), parts(&each_block, rest), parts(&merge, extent.clone()));
        let most_bytes = (hardware.processors * BYTES_FOR_A_PROCESSOR).min(MOST_BYTES);
        Some(Self { cut, whole, rest, merge, most_bytes })
    }

    pub fn kernels(&self) -> impl Iterator<Item = &OwnKernels> {
        self.whole.iter().chain(&self.rest).chain(&self.merge).map(|part| &part.1)
    }

    /// `step` is a position in the plan.
    pub fn launches(&self, step: usize, sizes: &Sizes) -> Result<Alternative, Error> {
        let (extent, mut sizes) = (self.cut.extent().eval(sizes), sizes.clone());
        let (granules, rest) = (extent / GRANULE, extent % GRANULE);
        let longest = (self.most_bytes / self.cut.bytes_of_a_granule(&sizes).max(1)).max(1);
        // Each block, as its steps, its first granule and its length. They are as nearly equal as can be.
        let whole = (granules + longest - 1) / longest;
        let start = |block: i64| block * granules / whole;
        let blocks = (0..whole).map(|block| (&self.whole, start(block), start(block + 1) - start(block)));
        let blocks: Vec<_> = blocks.chain((rest > 0).then_some((&self.rest, granules, 1))).collect();
        let (count, longest) = (blocks.len() as i64, blocks.iter().map(|block| block.2).max().unwrap_or(1));
        for (name, size) in [(COUNT, count), (REST, rest), (LENGTH, longest)] {
            sizes.set(name.into(), size);
        }
        let workspace = Workspace::default().with(self.cut.temporaries(&sizes));

        let mut all = Alternative::default();
        let mut launch = |parts: &[Part], sizes: &Sizes, remark: &str| {
            for (part, kernels) in parts {
                let mut alternative = kernels.launches(step, sizes, &workspace)?;
                alternative.remark(remark);
                if part.math().is_none() {
                    let bytes = part.bytes(&self.cut.scope, sizes);
                    alternative.launches.iter_mut().for_each(|launch| launch.helper_bytes = Some(bytes));
                }
                all.append(alternative);
            }
            Ok(())
        };
        for (earlier, (parts, first, length)) in (0..).zip(blocks) {
            for (name, size) in
                [(FIRST, first), (LENGTH, length), (EARLIER, earlier), (LATER, count - 1 - earlier)]
            {
                sizes.set(name.into(), size);
            }
            launch(parts, &sizes, &format!("block {} of {count} of a fold too deep to stream", earlier + 1))?;
        }
        launch(&self.merge, &sizes, "merges the blocks of a fold")?;
        Ok(all)
    }
}
