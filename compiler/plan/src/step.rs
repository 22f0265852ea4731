//! Steps: one for each kernel launch or library call.
//!
//! Each axis of a step has exactly one role. A role lists its axes outermost first, and may have none (a
//! length of 1) or several (their row-major product). Every extent is at least 1.

use crate::{Affine, Axis, BufferId, ClearedRows, DType, Dim, Form, Operand, Program, Reduction, Symbol};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    /// The extent of each axis.
    pub extents: Vec<Dim>,
    pub kernel: Kernel,
    /// The model's nodes whose work this does.
    pub sources: Vec<Symbol>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Loop(Loop),
    Scan(Scan),
    Matmul(Box<Matmul>),
    Attention(Box<Attention>),
    AttentionGrad(Box<AttentionGrad>),
}

/// Generated work: a row kernel, or with no columns (and then no reductions) a pointwise one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Loop {
    pub rows: Vec<Axis>,
    /// What the program's reductions run over.
    pub columns: Vec<Axis>,
    pub program: Program,
}

/// An inclusive running fold along each row. Both buffers are contiguous, with `extents = [rows, columns]`,
/// and have one computed type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    pub reduction: Reduction,
    pub input: BufferId,
    pub output: BufferId,
}

/// The type that a product's operands are rounded to.
///
/// Operands' buffers usually hold this type already, but may hold any other with the same accumulator. A back
/// end may keep more precision than asked for, never less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Math {
    F16,
    Bf16,
    Tf32,
    F32,
    F64,
    /// Wrapping arithmetic on `i64` buffers; never in attention.
    I64,
    /// A `u8` buffer `a` times an `i8` buffer `b`, with exact sums that wrap as `i32`; never in attention. Zero points
    /// and scales are ordinary code in the epilogue.
    I8,
}

impl Math {
    /// The type of sums, scores and [`Op::Product`](crate::Op::Product).
    pub fn accumulator(self) -> DType {
        if self == Self::I8 { DType::I32 } else { self.storage().computed() }
    }

    /// The buffer type that needs no conversion.
    pub fn storage(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::Bf16 => DType::Bf16,
            Self::Tf32 | Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::I64 => DType::I64,
            Self::I8 => DType::I8,
        }
    }

    /// The computed types of the buffers `a` and `b`.
    pub fn operands(self) -> [DType; 2] {
        if self == Self::I8 { [DType::U8, DType::I8] } else { [self.accumulator(); 2] }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Tf32 { "tf32" } else { self.storage().name() }
    }
}

/// `epilogue(Σ_depth a[batch, rows, depth] · b[batch, depth, columns])`.
///
/// An operand is 0 where one of its bounds fails. If one operand is a weight, it is `b`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub batch: Vec<Axis>,
    pub rows: Vec<Axis>,
    pub columns: Vec<Axis>,
    pub depth: Vec<Axis>,
    pub a: Operand,
    pub b: Operand,
    /// A second `b`, with the same type, that multiplies the same `a`: a gate's value, or the other half of a rotation.
    /// Found only in a plain product for a GPU.
    pub paired: Option<Operand>,
    pub math: Math,
    /// Runs at each batch, row and column, and makes the stores. It has no reductions. It has totals only in a plain
    /// product for a GPU, with no batch.
    pub epilogue: Program,
    pub form: Form,
}

/// `epilogue(Σ_keys softmax_keys(score(Σ_depth q·k)) · v)`, without storing the scores.
///
/// `q` varies along batch, queries and depth; `k` along batch, keys and depth; `v` along batch, keys and
/// width. None has bounds. Grouped heads are a batch axis with stride 0 in `k` and `v`, or a query axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub batch: Vec<Axis>,
    pub queries: Vec<Axis>,
    pub keys: Vec<Axis>,
    pub depth: Vec<Axis>,
    pub width: Vec<Axis>,
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    pub math: Math,
    /// Runs at each batch, query and key; its last value is the score. It has no stores or reductions. A score
    /// may be −∞ or the lowest `f32`; a row with a NaN or +∞ score has a softmax of NaN.
    pub score: Program,
    /// Scores outside the band are −∞, whatever `score` gives.
    pub band: Option<Band>,
    pub key_range: Option<KeyRange>,
    pub cleared: ClearedRows,
    /// Runs at each batch, query and key, with no product, stores or reductions. Its last value multiplies the
    /// probability after the softmax, and so leaves the row statistics alone.
    pub dropout: Option<Program>,
    /// Runs at each batch, query and width, and makes the stores. It has no reductions.
    pub epilogue: Program,
    /// Where each row's greatest score `m` goes. The buffer holds the accumulator's type, as does the next.
    pub row_max: Option<Operand>,
    /// Where each row's `ln Σ exp(score − m)` goes: −∞ if `m` is, and 0 if `m` is +∞.
    pub row_log_sum: Option<Operand>,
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

/// A licence to skip, worked out by an earlier step from a mask's contents: for each batch and query, keys
/// outside `first ≤ j ≤ last` have a probability of exactly 0. Ignoring it changes no result.
///
/// Both are `i32`, with `0 ≤ first ≤ last < keys`; `j` is the row-major position among the key axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KeyRange {
    pub first: Operand,
    pub last: Operand,
}

/// One of the two launches of an attention's gradient. Each recomputes, for every query and key it needs:
///
/// ```text
/// P  = exp((score − row_max) − row_log_sum)     0 outside the band, and in a cleared row
/// dS = P · (dropout · Σ_width output_grad·v − row_dot)
/// dQ = Σ_keys dS·slope·k      dK = Σ_queries dS·slope·q      dV = Σ_queries P·dropout·output_grad
/// ```
///
/// The two statistics are subtracted one after the other, or the second is lost under the lowest float. A row
/// is NaN when its `row_max` is not finite. When a plan has both launches, the one for keys comes directly after
/// the one for queries, and reads the same buffers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionGrad {
    /// The forward pass on this step's axes, with an empty epilogue and no statistics to store. In the launch
    /// for keys, grouped heads are outer query axes.
    pub forward: Attention,
    /// The derivative of the score by the product: a program like `forward.score`, and often one constant.
    pub slope: Program,
    /// Varies along batch, queries and width, as `q` does along depth.
    pub output_grad: Operand,
    /// As the forward pass stored them.
    pub row_max: Operand,
    pub row_log_sum: Operand,
    /// `Σ_width output·output_grad`, less the gradient of the row's log-sum-exp, in the accumulator's type.
    pub row_dot: Operand,
    /// The forward pass's result, if `row_dot` is just that sum. Only a library needs it.
    pub output: Option<Operand>,
    pub grads: Grads,
}

/// Where gradients go, each element once, rounded to the buffer's type. At least one is wanted.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Grads {
    Queries {
        /// Over batch, queries and depth.
        q: Option<Operand>,
        /// For operands of the score, such as a bias: `dS` times the program's last value, stored at every
        /// batch, query and key. With any of these there is no band and no key range.
        operands: Vec<(Program, Operand)>,
    },
    Keys {
        /// Over batch, keys and depth.
        k: Option<Operand>,
        /// Over batch, keys and width.
        v: Option<Operand>,
    },
}
