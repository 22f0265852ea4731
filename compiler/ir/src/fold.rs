//! The streamed fold, of which attention is one instance, and its gradient.

use std::sync::Arc;

use einfuse_core::{Affine, Axis, ClearedRows, DType, Dim, FoldKind, Func, Scalar};
use smallvec::SmallVec;

/// Folds each row of `score(q·k)` over the keys: into weights for the values, and into numbers for each row. The
/// operands are Q, K, any V, then whatever the scalar code reads.
///
/// The output runs over the digits that are neither keys nor depth, in order of number, and the row statistics
/// over those of them that are not width.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attention {
    pub fold: FoldKind,
    pub has_values: bool,
    pub extents: Vec<Dim>,
    pub batch: Vec<Axis>,
    pub queries: Vec<Axis>,
    pub width: Vec<Axis>,
    pub keys: Vec<Axis>,
    pub depth: Vec<Axis>,
    /// Where each operand is read.
    pub reads: Vec<Affine>,
    /// Scalar code for each query and key. Each operation reads only earlier ones.
    pub code: Vec<(ScoreOp, DType)>,
    /// Which operation of the code is the score.
    pub score: usize,
    pub sums: Vec<RowSum>,
    pub cleared: ClearedRows,
    /// The operand that multiplies the probabilities.
    pub dropout: Option<usize>,
}

/// The sum along a row of one operation of a fold's code, or of that times the weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowSum {
    pub term: usize,
    pub is_weighted: bool,
}

/// The gradient of a fold. The operands are those that `forward` reads, then one for each of `given`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionGrad {
    /// The fold without its sums. Its code goes on to the derivatives, and may read more operands for them.
    pub forward: Arc<Attention>,
    /// Which operation is the derivative by the product: of the score, or without values, of the whole loss.
    pub slope: usize,
    /// Each operation that reads an operand which wants a gradient, and the same derivative by it.
    pub operand_slopes: Vec<(usize, usize)>,
    pub given: Vec<Given>,
}

/// What a fold's gradient is given besides the fold's operands. The plan's `AttentionGrad` says what each is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Given {
    OutputGrad,
    RowDot,
    RowMax,
    RowLogSum,
    Output,
    /// The ends of each row's key range.
    FirstKey,
    LastKey,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ScoreOp {
    Product,
    Number(Scalar),
    /// The fold's operand at this position.
    Operand(usize),
    /// The same as a table, as in a gather: these operations are positions on axes with these extents and strides.
    Lookup(usize, SmallVec<[usize; 3]>, Vec<(Dim, Dim)>),
    Apply(Func, SmallVec<[usize; 3]>),
}

/// A result of an [`Attention`] or of its gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Output,
    /// Each row's greatest score, m. In a maximum, tied scores share its gradient. In a softmax it is only a shift, and
    /// passes none.
    RowMax,
    /// In a softmax, each row's ln Σ exp(score − m). In a maximum, the logarithm of how many scores equal m.
    RowLogSum,
    /// The position of each row's first NaN, or else of its first greatest score.
    ArgMax,
    /// The score at that position. It is m, but its whole gradient goes to that one key.
    Winner,
    /// The row sum at this position.
    Sum(usize),
    /// The gradient of the operand at this position, before any sum over its repeats.
    Grad(usize),
    /// The same for a vector, summed over the queries if it varies along the keys, and else over the keys.
    Total(usize),
    /// The whole gradient of the table at this position, which has the table's length.
    TableGrad(usize),
}

impl ScoreOp {
    /// The operations that this reads.
    pub fn args(&self) -> &[usize] {
        match self {
            Self::Lookup(_, args, _) | Self::Apply(_, args) => args,
            _ => &[],
        }
    }

    /// The operand that this reads.
    pub fn operand(&self) -> Option<usize> {
        match *self {
            Self::Operand(position) | Self::Lookup(position, ..) => Some(position),
            _ => None,
        }
    }
}

impl Attention {
    /// How many of the operands are multiplied as matrices.
    pub fn matrices(&self) -> usize {
        2 + usize::from(self.has_values)
    }

    /// Whether this is softmax attention, rather than some other fold.
    pub fn is_softmax_attention(&self) -> bool {
        self.fold == FoldKind::Softmax && self.has_values
    }

    /// Whether a key whose score is hidden counts in none of the sums.
    pub fn may_skip(&self) -> bool {
        self.sums.iter().all(|sum| sum.is_weighted && matches!(self.code[sum.term].0, ScoreOp::Number(_)))
    }

    /// Whether an operand varies along the queries, and along the keys.
    pub fn sides_of(&self, operand: usize) -> [bool; 2] {
        [&self.queries, &self.keys]
            .map(|side| side.iter().any(|&digit| self.reads[operand].varies_along(digit)))
    }

    /// The digits that a result runs over. A table's gradient has none.
    pub fn digits_of(&self, part: Part) -> Vec<Axis> {
        let [outer, inner]: [&[Axis]; 2] = match part {
            Part::TableGrad(_) => return Vec::new(),
            Part::Output => [&self.queries, &self.width],
            Part::Grad(0) => [&self.queries, &self.depth],
            Part::Grad(1) => [&self.keys, &self.depth],
            Part::Grad(2) if self.has_values => [&self.keys, &self.width],
            Part::Grad(_) => [&self.queries, &self.keys],
            Part::Total(operand) if self.sides_of(operand)[1] => [&self.keys, &[]],
            _ => [&self.queries, &[]],
        };
        let mut digits = [&self.batch, outer, inner].concat();
        digits.sort_unstable();
        if let Part::Grad(operand) = part {
            // A gradient lies as its operand does, with repeats outermost.
            let stride = |digit: Axis| self.reads[operand].stride(digit).generous().unsigned_abs();
            digits.sort_by_key(|&digit| (stride(digit) != 0, std::cmp::Reverse(stride(digit))));
        }
        digits
    }

    pub(crate) fn dims(&self) -> Vec<&Dim> {
        let axes = self
            .code
            .iter()
            .flat_map(|(op, _)| if let ScoreOp::Lookup(.., axes) = op { &axes[..] } else { &[] });
        let axes = axes.flat_map(|(extent, stride)| [extent, stride]);
        self.extents.iter().chain(self.reads.iter().flat_map(Affine::dims)).chain(axes).collect()
    }

    pub fn size(&self, digits: &[Axis]) -> Dim {
        digits.iter().map(|&digit| &self.extents[digit]).product()
    }

    /// How many scores there are.
    pub fn scores(&self) -> Dim {
        self.size(&self.batch) * self.size(&self.queries) * self.size(&self.keys)
    }
}
