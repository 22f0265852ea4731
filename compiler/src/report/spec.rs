//! Recognised regions as public values. The `einfuse` crate re-exports them, so they are stable.

use einfuse_plan::{Affine, Attention, Axis, FoldKind, Form, Kernel, Plan, Sizes, Symbol, Window};

use crate::lower::summarise;

/// A part of a model that became one kernel.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Region {
    /// Fused attention.
    Attention(AttentionSpec),
    /// A per-head matrix product.
    HeadMatmul(HeadMatmulSpec),
    /// A convolution.
    Conv(ConvSpec),
    /// A product that is streamed through some other fold than attention.
    Fold(FoldSpec),
}

/// `Y[t][h·b + r] = Σₑ X[t][h·a + e] · W[h·a + e][r]`.
///
/// The symbols name those logical matrices, whatever their layout in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeadMatmulSpec {
    /// X, which is `m × (heads·a)`.
    pub x: Symbol,
    /// W, which is `(heads·a) × b`.
    pub w: Symbol,
    /// Y, which is `m × (heads·b)`.
    pub out: Symbol,
    /// The number of rows.
    pub m: usize,
    /// The number of heads.
    pub heads: usize,
    /// The width of one head's input.
    pub a: usize,
    /// The width of one head's output.
    pub b: usize,
}

/// `softmax(modify(scale · Q·Kᵀ)) · V`, for each head.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionSpec {
    /// The queries.
    pub q: Symbol,
    /// The keys.
    pub k: Symbol,
    /// The values.
    pub v: Symbol,
    /// The result.
    pub out: Symbol,
    /// The number of heads, over the whole batch.
    pub heads: usize,
    /// The number of distinct key matrices among them: fewer when heads are grouped.
    pub kv_heads: usize,
    /// The queries of one head. When they are few, grouped heads are counted here, as they run as one.
    pub queries: usize,
    /// The keys of one head.
    pub keys: usize,
    /// The width of a query or key.
    pub width: usize,
    /// The width of a value.
    pub value_width: usize,
    /// The constant factor on the scores; 1 if there is none.
    pub scale: f64,
    /// The keys that a query sees.
    pub mask: Mask,
    /// Whether something is added to the scores. A mask that is added as numbers counts as a bias.
    pub has_bias: bool,
    /// Whether anything else is done to the scores, such as a soft cap.
    pub has_custom_score: bool,
}

/// For each head and query, a fold over the keys of some function of `Q·Kᵀ`, which is never stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FoldSpec {
    /// What it does with each row.
    pub op: FoldOp,
    /// The queries.
    pub q: Symbol,
    /// The keys.
    pub k: Symbol,
    /// The values that a sum weights, if any.
    pub v: Option<Symbol>,
    /// The number of heads, over the whole batch.
    pub heads: usize,
    /// The queries of one head.
    pub queries: usize,
    /// The keys of one head.
    pub keys: usize,
    /// The width of a query or key.
    pub width: usize,
    /// The width of a value; 0 without values.
    pub value_width: usize,
    /// The keys that a query sees.
    pub mask: Mask,
    /// How many sums it gives for each row, such as a normaliser, a picked column or an entropy.
    pub row_sums: usize,
    /// Whether it gives the position of each row's greatest score.
    pub has_argmax: bool,
}

/// What a fold does with a row of scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FoldOp {
    /// Adds them up, or weights values by them.
    Sum,
    /// Finds the statistics of their softmax.
    LogSumExp,
    /// Finds the greatest. A minimum is that of their negations.
    Max,
}

/// The keys `j` that query `i` sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mask {
    /// Every query sees every key.
    None,
    /// `j ≤ i + offset`.
    Causal {
        /// 0 when the first query and key are aligned.
        offset: i64,
    },
    /// `i + first ≤ j ≤ i + last`.
    Window {
        /// The offset of the first key seen.
        first: i64,
        /// The offset of the last key seen.
        last: i64,
    },
    /// Those that a tensor, or some other condition, allows.
    Other,
}

/// A convolution. Each vector has one entry for each spatial axis, outermost in memory first.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConvSpec {
    /// The images.
    pub x: Symbol,
    /// The filter.
    pub w: Symbol,
    /// The result.
    pub out: Symbol,
    /// The number of images.
    pub batch: usize,
    /// The number of groups.
    pub groups: usize,
    /// The input channels of all groups.
    pub in_channels: usize,
    /// The output channels of all groups.
    pub out_channels: usize,
    /// The size of an image.
    pub input: Vec<usize>,
    /// The size of a result.
    pub output: Vec<usize>,
    /// The size of the filter.
    pub kernel: Vec<usize>,
    /// The pixels between neighbouring outputs.
    pub stride: Vec<usize>,
    /// The pixels between neighbouring taps.
    pub dilation: Vec<usize>,
    /// The zeros that are read before and after the image.
    pub padding: Vec<(usize, usize)>,
}

impl Region {
    /// `names` are the operands', then the result's.
    pub(super) fn of(plan: &Plan, step: usize, names: &[Symbol], sizes: &Sizes) -> Option<Self> {
        let step = &plan.steps[step];
        let size = |role: &[Axis]| step.extent(role).eval(sizes) as usize;
        Some(match (&step.kernel, names) {
            (Kernel::Attention(kernel), &[q, k, v, out]) => {
                let score = summarise(kernel);
                let own_keys: Vec<Axis> =
                    kernel.batch.iter().copied().filter(|&axis| kernel.k.varies_along(axis)).collect();
                Self::Attention(AttentionSpec {
                    q,
                    k,
                    v,
                    out,
                    heads: size(&kernel.batch),
                    kv_heads: size(&own_keys),
                    queries: size(&kernel.queries),
                    keys: size(&kernel.keys),
                    width: size(&kernel.depth),
                    value_width: size(&kernel.width),
                    scale: score.scale,
                    mask: if score.has_mask { Mask::Other } else { band_as_mask(kernel, sizes) },
                    has_bias: score.has_bias,
                    has_custom_score: score.is_custom,
                })
            }
            (Kernel::Attention(kernel), []) => Self::Fold(FoldSpec {
                op: match kernel.fold {
                    FoldKind::Sum => FoldOp::Sum,
                    FoldKind::Softmax => FoldOp::LogSumExp,
                    FoldKind::Max => FoldOp::Max,
                },
                q: plan.buffers[kernel.q.buffer].name,
                k: plan.buffers[kernel.k.buffer].name,
                v: kernel.v.as_ref().map(|v| plan.buffers[v.buffer].name),
                heads: size(&kernel.batch),
                queries: size(&kernel.queries),
                keys: size(&kernel.keys),
                width: size(&kernel.depth),
                value_width: kernel.v.as_ref().map_or(0, |_| size(&kernel.width)),
                mask: if kernel.key_range.is_some() { Mask::Other } else { band_as_mask(kernel, sizes) },
                row_sums: kernel.row_sums.len(),
                has_argmax: kernel.row_argmax.is_some(),
            }),
            (Kernel::Matmul(kernel), &[x, w, out]) => {
                let [heads, m, a, b] =
                    [&kernel.batch, &kernel.rows, &kernel.depth, &kernel.columns].map(|role| size(role));
                let Form::Conv(conv) = &kernel.form else {
                    return Some(Self::HeadMatmul(HeadMatmulSpec { x, w, out, m, heads, a, b }));
                };
                let each = |number: &dyn Fn(&Window) -> i64| {
                    conv.windows.iter().map(|window| number(window).max(0) as usize).collect::<Vec<_>>()
                };
                let count = |axis: Option<Axis>| size(axis.as_slice()) as i64;
                let (output, kernel) =
                    (each(&|window| count(window.output)), each(&|window| count(window.tap)));
                let after = each(&|window| {
                    let reach = (count(window.output) - 1) * window.stride
                        + (count(window.tap) - 1) * window.dilation;
                    reach + 1 - (&window.padding + &window.pixels).eval(sizes)
                });
                Self::Conv(ConvSpec {
                    x,
                    w,
                    out,
                    batch: m / output.iter().product::<usize>(),
                    groups: heads,
                    in_channels: heads * a / kernel.iter().product::<usize>(),
                    out_channels: heads * b,
                    input: each(&|window| window.pixels.eval(sizes)),
                    output,
                    kernel,
                    stride: each(&|window| window.stride),
                    dilation: each(&|window| window.dilation),
                    padding: each(&|window| window.padding.eval(sizes)).into_iter().zip(after).collect(),
                })
            }
            _ => return None,
        })
    }
}

fn band_as_mask(kernel: &Attention, sizes: &Sizes) -> Mask {
    let Some(band) = &kernel.band else { return Mask::None };
    let offset = |end: &Affine| {
        let follows_query =
            matches!(end.terms(), [(axis, stride)] if kernel.queries.contains(axis) && stride.is_one());
        follows_query.then(|| end.offset.eval(sizes))
    };
    match [&band.first, &band.last].map(|end| end.as_ref().map(offset)) {
        [None, Some(Some(offset))] => Mask::Causal { offset },
        [Some(Some(first)), Some(Some(last))] => Mask::Window { first, last },
        _ => Mask::Other,
    }
}
