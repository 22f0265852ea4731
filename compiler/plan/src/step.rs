//! Steps: one for each kernel launch or library call.
//!
//! Each axis of a step has exactly one role. A role lists its axes outermost first, and may have none (a
//! length of 1) or several (their row-major product). Every extent is at least 1.

use crate::{
    Attention, AttentionGrad, Axis, BufferId, DType, Dim, Form, Grouped, Operand, Program, Routine, Symbol,
};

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
    /// The step's extents are the routine's.
    Routine {
        routine: Routine,
        inputs: Vec<BufferId>,
        output: BufferId,
    },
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
    /// Found only in a plain product of floats, with no totals.
    pub groups: Option<Groups>,
    pub math: Math,
    /// Runs at each batch, row and column, and makes the stores. It has no reductions. It has totals only in a plain
    /// product for a GPU, with no batch.
    pub epilogue: Program,
    pub form: Form,
}

/// Makes a product's batches into groups, each of which takes only [its range](Grouped::ranges) of the rows or of the
/// depth. So the order of the axes matters, in the batch and in that role.
///
/// Where the rows are grouped, only `b` varies along the batch, and the epilogue runs once for each row and column. A
/// sum with no terms, as in a row after the last group, is 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Groups {
    pub along: Grouped,
    /// An `i32` or `i64` for each batch, with no bounds.
    pub ends: Operand,
}

impl Matmul {
    pub fn grouped(&self) -> Option<Grouped> {
        self.groups.as_ref().map(|groups| groups.along)
    }

    /// The axes that the epilogue runs over.
    pub fn kept(&self) -> Vec<Axis> {
        let batch = if self.grouped() == Some(Grouped::Rows) { &[][..] } else { &self.batch };
        [batch, &self.rows, &self.columns].concat()
    }
}
