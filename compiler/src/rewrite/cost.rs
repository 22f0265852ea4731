//! What an e-node costs to run, by the target's [`Hardware`].
//!
//! A plan serves sizes other than those it was made for, so everything is priced twice: at the request's sizes, and
//! at large ones. Costs are integers, so that extraction is exact and repeatable.

use std::ops::Add;

use egg::Id;
use einfuse_ir::{Attention, Contraction, Op};
use einfuse_plan::{Affine, Dim, Form, Hardware, Math, Sizes, Work};

use super::egraph::{EGraph, Member};
use crate::options::Options;

/// A softmax's arithmetic for each element. On a GPU an exponential takes as long as eight multiply-adds, and the
/// rest (a scale, a mask, the maximum, the shift, the sum, the division and conversions) about as long again.
const SOFTMAX_FLOPS: u64 = 2 * (8 + 8);

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// The time at the request's sizes, and at large ones.
    now: i128,
    large: i128,
    /// The scores that stay inside attention kernels, at large sizes.
    fused_scores: i128,
    plain_products: i128,
    rewrites: i128,
}

impl Cost {
    /// Compares at large sizes. On a tie, a product with a recognised form wins, since a back end knows more about
    /// it, and after that the model's own spelling stays.
    pub fn is_lower(&self, other: &Self) -> bool {
        let key = |cost: &Self| (cost.large, cost.plain_products, cost.rewrites);
        key(self) < key(other)
    }

    /// Compares at the request's sizes. The gain there must be safe at all others: at large sizes it may lose an
    /// eighth of the time at most, and must store no more scores, whose number is quadratic in a sequence.
    pub fn is_lower_now(&self, other: &Self) -> bool {
        (self.now < other.now || (self.now == other.now && self.is_lower(other)))
            && self.large <= other.large + other.large / 8
            && self.fused_scores >= other.fused_scores
    }
}

impl Add for Cost {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            now: self.now + other.now,
            large: self.large + other.large,
            fused_scores: self.fused_scores + other.fused_scores,
            plain_products: self.plain_products + other.plain_products,
            rewrites: self.rewrites + other.rewrites,
        }
    }
}

/// The cost of each e-node.
pub fn costs(egraph: &EGraph, members: &[Member], options: &Options, sizes: &Sizes) -> Vec<Cost> {
    let hardware = Hardware::typical(options.target);
    let [now, large] =
        [sizes, &egraph.streaming.large].map(|sizes| Pricer { egraph, options, hardware, sizes });
    let cost = |member: &Member| {
        let rewrites = egraph.history(member.id).parent.is_some().into();
        // Work on weights alone is done once.
        if egraph.class(member.id).is_fixed {
            return Cost { rewrites, ..Cost::default() };
        }
        let op = &member.operation.op;
        Cost {
            now: now.time(member),
            large: large.time(member),
            fused_scores: if let Op::Attention(attention) = op { large.scores(attention).into() } else { 0 },
            plain_products: matches!(op, Op::Contract(product) if product.form == Form::Plain).into(),
            rewrites,
        }
    };
    members.iter().map(cost).collect()
}

struct Pricer<'a> {
    egraph: &'a EGraph,
    options: &'a Options,
    hardware: Hardware,
    sizes: &'a Sizes,
}

impl Pricer<'_> {
    fn time(&self, member: &Member) -> i128 {
        let Self { egraph, .. } = self;
        let (dtype, len) = (member.operation.dtype, self.count([&member.operation.len]));
        // Generated work: `flops` for each of `points` elements, which cross memory `passes` times.
        let generated = |points: u64, flops: u64, passes: u64, launches: usize| {
            let math = if dtype.size() == 8 { Math::F64 } else { Math::F32 };
            let bytes = points.saturating_mul(passes * dtype.size() as u64);
            self.hardware.cost(Work { flops: points.saturating_mul(flops), math, bytes }, launches as i128)
        };
        let args = || member.args.iter().copied();
        match &member.operation.op {
            Op::Input(_) | Op::Const(_) | Op::Scalar(_) | Op::Index(_) | Op::View(_) | Op::Get(_) => 0,
            Op::Decode(_) => 0,
            Op::AttentionGrad(_) => unreachable!("gradients are taken after extraction"),
            // As an epilogue it moves no memory.
            Op::Map(_) if args().any(|arg| is_product(egraph, arg)) => 0,
            Op::Map(_) => generated(len, 1, 1, args().any(|arg| is_shifted(egraph, arg)).into()),
            Op::Gather(_) => generated(len, 0, 2, 0),
            Op::Concat(_) => generated(len, 0, 2, args().filter(|&arg| needs_copy(egraph, arg)).count()),
            Op::Reduce(_, length) => generated(self.count([&member.operation.len, length]), 1, 1, 1),
            Op::Softmax(_) => generated(len, SOFTMAX_FLOPS, 2, 1),
            Op::Scatter(..) => generated(len, 1, 2, 1),
            Op::Routine(routine) => generated(self.count([&routine.operations()]), 1, 2, 1),
            Op::Contract(product) => self.contraction(member, product),
            Op::Grouped(product) => {
                let loads = self.loads(member, &product.extents, &product.reads);
                self.product(member, self.count([&product.terms()]), loads)
            }
            // Its rule has found that it pays, and it shares its product and its launch with the row's other folds.
            Op::Attention(fold) if !fold.has_values => generated(self.scores(fold), 1, 0, 0),
            Op::Attention(attention) => {
                let scores = self.scores(attention);
                let [depth, width] =
                    [&attention.depth, &attention.width].map(|role| self.points(&attention.extents, role));
                let loads = self.loads(member, &attention.extents, &attention.reads[..3]);
                self.product(member, scores.saturating_mul(depth.saturating_add(width)), loads)
                    + generated(
                        scores,
                        if attention.is_softmax_attention() { SOFTMAX_FLOPS } else { 0 },
                        0,
                        0,
                    )
            }
        }
    }

    fn contraction(&self, member: &Member, product: &Contraction) -> i128 {
        let points = self.count(&product.extents);
        let loads = self.loads(member, &product.extents, product.reads.iter().map(|read| &read.index));
        let is_reused = |read: &einfuse_ir::Read| (0..product.kept).any(|digit| !read.varies_along(digit));
        // A matrix times a vector loads both factors of each term, as a row kernel does, which fuses better.
        let is_matrix_vector = product.form == Form::Plain && !product.reads.iter().all(is_reused);
        self.product(
            member,
            points,
            loads.saturating_add(if is_matrix_vector { points.saturating_mul(2) } else { 0 }),
        )
    }

    /// One launch that loads this many elements, does this many multiply-adds, and stores its result.
    fn product(&self, member: &Member, terms: u64, loads: u64) -> i128 {
        let operands = member.args.iter().map(|&arg| self.egraph.operation(arg).dtype);
        let math = self.options.math(&member.operation.op, member.operation.dtype, operands);
        let elements = loads.saturating_add(self.count([&member.operation.len]));
        let bytes = elements.saturating_mul(math.storage().size() as u64);
        self.hardware.cost(Work { flops: terms.saturating_mul(2), math, bytes }, 1)
    }

    /// The elements that the first operands give, read at these indices. Windows that overlap come from the cache.
    fn loads<'i>(
        &self,
        member: &Member,
        extents: &[Dim],
        reads: impl IntoIterator<Item = &'i Affine>,
    ) -> u64 {
        let loads = reads.into_iter().zip(&member.args).map(|(index, &arg)| {
            let touched = self.count(index.axes().map(|digit| &extents[digit]));
            touched.min(self.count([&self.egraph.operation(arg).len]))
        });
        loads.fold(0, u64::saturating_add)
    }

    fn scores(&self, attention: &Attention) -> u64 {
        self.points(&attention.extents, &[&attention.batch[..], &attention.queries, &attention.keys].concat())
    }

    fn points(&self, extents: &[Dim], digits: &[usize]) -> u64 {
        self.count(digits.iter().map(|&digit| &extents[digit]))
    }

    /// The product of some lengths.
    fn count<'d>(&self, lengths: impl IntoIterator<Item = &'d Dim>) -> u64 {
        // A length such as `256 − n` is negative at large sizes.
        lengths
            .into_iter()
            .map(|length| length.eval(self.sizes).unsigned_abs().max(1))
            .fold(1, u64::saturating_mul)
    }
}

fn is_product(egraph: &EGraph, class: Id) -> bool {
    egraph.class(class).members.iter().any(|&member| egraph.operation(member).op.is_product())
}

/// Whether a value is another one moved along an axis. Its reader cannot join the step that makes that one.
fn is_shifted(egraph: &EGraph, class: Id) -> bool {
    let class = egraph.class(class);
    !class.is_fixed
        && matches!(&egraph.operation(class.members[0]).op, Op::View(view) if !view.index.offset.is_zero())
}

/// Whether a piece of a concatenation takes a launch, because no step could write it in place as it makes it.
fn needs_copy(egraph: &EGraph, class: Id) -> bool {
    let oldest = egraph.member(egraph.class(class).members[0]);
    match oldest.operation.op {
        Op::View(_) => {
            let source = egraph.operation(egraph.class(oldest.args[0]).members[0]);
            source.len != oldest.operation.len || matches!(source.op, Op::Input(_))
        }
        Op::Input(_) => true,
        _ => false,
    }
}
