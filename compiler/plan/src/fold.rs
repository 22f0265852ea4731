//! The streamed fold, of which attention is one instance, and its gradient.

use crate::{Affine, Axis, ClearedRows, FoldKind, Math, Operand, Program};

/// Folds each row of `score(Σ_depth q·k)` over the keys, without storing the scores.
///
/// ```text
/// fold      weight w           values         results for each row
/// Softmax   softmax(score)     may have       row_max, row_log_sum; with no values, row_argmax and row_sums too
/// Sum       score              may have       row_sums; with values, only the normaliser Σ w
/// Max       none               has none       row_max, row_log_sum, row_argmax
/// ```
///
/// With values it also gives `epilogue(Σ_keys w·v)`. Without, it has no width and its epilogue is empty, and its depth
/// may be a model's whole width.
///
/// `q` varies along batch, queries and depth; `k` along batch, keys and depth; `v` along batch, keys and
/// width. None has bounds. Grouped heads are a batch axis with stride 0 in `k` and `v`, or a query axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub fold: FoldKind,
    pub batch: Vec<Axis>,
    pub queries: Vec<Axis>,
    pub keys: Vec<Axis>,
    pub depth: Vec<Axis>,
    pub width: Vec<Axis>,
    pub q: Operand,
    pub k: Operand,
    pub v: Option<Operand>,
    pub math: Math,
    /// Runs at each batch, query and key; its last value is the score. It has no stores or reductions. A score
    /// may be −∞ or the lowest `f32`; a row with a NaN or +∞ score has a softmax of NaN.
    pub score: Program,
    /// Outside the band a score is [hidden](FoldKind::hidden), whatever `score` gives, and no row sum has a term.
    pub band: Option<Band>,
    pub key_range: Option<KeyRange>,
    /// A licence to skip tiles wherever they lie. It runs at each batch, query and key, with no product, stores or
    /// reductions, and where its last value is false the key may be treated as outside the band.
    pub visible: Option<Program>,
    /// Found only in a softmax with values, as is `dropout`.
    pub cleared: ClearedRows,
    /// Runs at each batch, query and key, with no product, stores or reductions. Its last value multiplies the
    /// probability after the softmax, and so leaves the row statistics alone.
    pub dropout: Option<Program>,
    /// Runs at each batch, query and width, and makes the stores. It has no reductions.
    pub epilogue: Program,
    /// Where each row's greatest score `m` goes, which is NaN if any score is. The buffer holds the accumulator's
    /// type, as does the next.
    pub row_max: Option<Operand>,
    /// In a softmax, where each row's `ln Σ exp(score − m)` goes: −∞ if `m` is, and 0 if `m` is +∞. In a maximum, it is
    /// the logarithm of how many scores equal `m`: exactly 0 without a tie, and of no use unless `m` is above −∞.
    pub row_log_sum: Option<Operand>,
    /// Where the position of each row's first NaN score goes, or else that of its first greatest score, as an `i64`.
    /// It is the row-major position among the key axes, and 0 in a row that is −∞ throughout.
    pub row_argmax: Option<Operand>,
    pub row_sums: Vec<RowSum>,
}

/// `Σ_keys term` or `Σ_keys w·term`, for each batch and query. A fold's normaliser is the weighted sum of 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RowSum {
    /// A program like the score's, on the same product. Its last value is the term.
    pub term: Program,
    /// A weighted sum is NaN in a row whose softmax is.
    pub is_weighted: bool,
    /// The buffer holds the accumulator's type.
    pub to: Operand,
}

/// The keys `first ≤ j ≤ last` that a query sees. There is one key axis, and `j` is its coordinate.
///
/// Each end is a function of the batch and query axes, may lie outside the keys, and is open if `None`. A
/// causal mask has `last = i + offset`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Band {
    pub first: Option<Affine>,
    pub last: Option<Affine>,
}

/// A licence to skip, worked out by an earlier step: for each batch and query, keys outside `first ≤ j ≤ last` may be
/// treated as outside the band. Ignoring it changes no result.
///
/// Both are `i32`, with `0 ≤ first ≤ last < keys`; `j` is the row-major position among the key axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KeyRange {
    pub first: Operand,
    pub last: Operand,
}

/// One of the two launches of a fold's gradient. Each recomputes, for every query and key in the band:
///
/// ```text
/// dW = dropout · Σ_width output_grad·v − row_dot
///
/// a softmax with values    w = exp((score − row_max) − row_log_sum), or 0 in a cleared row      dS = w·dW
/// a sum with values        w = score                                                            dS = dW
/// no values                the slope is the whole derivative, and the score is not needed       dS = 1
///
/// dQ = Σ_keys dS·slope·k      dK = Σ_queries dS·slope·q      dV = Σ_queries w·dropout·output_grad
/// ```
///
/// Where `dS` is 0 so is `dS·slope`, whatever the slope. The two statistics are subtracted one after the other, or the
/// second is lost under the lowest float. A row is NaN when its `row_max` is not finite. When a plan has both launches,
/// the one for keys comes directly after the one for queries, and they differ only in `grads` and `reductions`.
///
/// The slope of a maximum finds tied keys by comparing their scores with the greatest. So for that fold both passes
/// must give each product the same bits. Its key range is the one winning key, in every row that has no tie.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionGrad {
    /// The forward pass on this step's axes, with an empty epilogue and no results for rows. In the launch
    /// for keys, grouped heads are outer query axes.
    pub forward: Attention,
    /// The derivative of the score by the product: a program like `forward.score`, and often one constant.
    pub slope: Program,
    /// Found with values. It varies along batch, queries and width, as `q` does along depth.
    pub output_grad: Option<Operand>,
    /// Found in a softmax with values, as the forward pass stored them.
    pub row_max: Option<Operand>,
    pub row_log_sum: Option<Operand>,
    /// In the accumulator's type. A softmax with values has `Σ_width output·output_grad`, less the gradient of the row's
    /// log-sum-exp. A sum with values has minus the gradient of its normaliser, if there is one.
    pub row_dot: Option<Operand>,
    /// The forward pass's result, if `row_dot` is just that sum. Only a library needs it.
    pub output: Option<Operand>,
    pub grads: Grads,
    /// The gradients of the score's operands that are smaller than the scores. It is a program like the slope, and each
    /// value that it writes is first multiplied by `dS`. The buffers hold the accumulator's type.
    ///
    /// Each of its totals is a sum over the keys in the launch for queries, and over the queries in the launch for keys.
    /// Its stores, found only in the launch for queries, add to a table that an earlier step has cleared. Many points meet
    /// at one address: through lookups, or through an index such as `query − key`.
    pub reductions: Program,
}

/// Where gradients go, each element once, rounded to the buffer's type. At least one is wanted, or else a reduction.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Grads {
    Queries {
        /// Over batch, queries and depth.
        q: Option<Operand>,
        /// For operands of the score that are matrices: `dS` times the program's last value, stored at every
        /// batch, query and key. With any of these, no key is skipped.
        operands: Vec<(Program, Operand)>,
    },
    Keys {
        /// Over batch, keys and depth.
        k: Option<Operand>,
        /// Over batch, keys and width.
        v: Option<Operand>,
    },
}

impl Attention {
    /// Whether this is softmax attention, rather than some other fold.
    pub fn is_softmax_attention(&self) -> bool {
        self.fold == FoldKind::Softmax && self.v.is_some()
    }
}
