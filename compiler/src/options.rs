//! What a compile is asked for, and what follows from that for each pass.

use einfuse_ir::{Graph, NodeId, Op};
use einfuse_plan::{DType, Dim, Form, Math, Sizes, Target};
use rustc_hash::FxHashSet;

/// At this size, the work in a dimension outweighs the launches that do it.
const LARGE_SIZE: i64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    pub target: Target,
    /// The operand type of float products, other than those in `f64`. `None` keeps the model's own.
    pub precision: Option<Math>,
    pub tf32: Tf32,
    /// Whether every run must give the same bits.
    pub deterministic: bool,
    /// Whether to leave out a gradient that no output gives rise to. Otherwise asking for one is an error.
    pub allow_unused: bool,
}

/// Which products in `f32` are done in `tf32` instead, as PyTorch's two settings say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tf32 {
    /// This covers every product except a convolution.
    pub products: bool,
    pub convolutions: bool,
}

impl Options {
    pub fn new(target: Target) -> Self {
        Self { target, precision: None, tf32: Tf32::default(), deterministic: false, allow_unused: false }
    }

    /// Whether a fold's gradient may add to that of a table, which a GPU does in no fixed order.
    pub(crate) fn adds_to_tables(&self) -> bool {
        self.target == Target::Cpu || !self.deterministic
    }

    /// The arithmetic for a contraction or an attention.
    pub(crate) fn math_of(&self, graph: &Graph, id: NodeId) -> Math {
        let node = &graph[id];
        self.math(&node.op, node.dtype, node.args.iter().map(|&arg| graph[arg].dtype))
    }

    /// The same, from the operation and its types. An attention's operands of two 16-bit types meet in `f32`.
    pub(crate) fn math(&self, op: &Op, dtype: DType, operands: impl Iterator<Item = DType>) -> Math {
        let operands: Vec<DType> = operands.take(op.fold().map_or(2, |fold| fold.matrices())).collect();
        if operands == Math::I8.operands() {
            return Math::I8;
        }
        let is_mixed = !op.is_product() && operands.iter().any(|&operand| operand != dtype);
        let is_conv = matches!(op, Op::Contract(product) if matches!(product.form, Form::Conv(_)));
        let allows_tf32 = if is_conv { self.tf32.convolutions } else { self.tf32.products };
        let own = match if is_mixed { DType::F32 } else { dtype } {
            DType::F16 => Math::F16,
            DType::Bf16 => Math::Bf16,
            DType::F32 => Math::F32,
            DType::F64 => return Math::F64,
            _ => return Math::I64,
        };
        match self.precision.unwrap_or(own) {
            Math::F32 if allows_tf32 => Math::Tf32,
            math => math,
        }
    }
}

/// The request's sizes, with each made large. A plan that is made for a batch or a length of 1 also serves all later
/// ones, and a poor choice costs most where they are large.
/// A dimension that the graph divides is made larger still, so that its quotients are large too.
pub(crate) fn enlarged(graph: &Graph, sizes: &Sizes) -> Sizes {
    let lengths = (0..graph.node_count()).map(|id| &graph[id].len);
    let rounded: FxHashSet<&Dim> = lengths.filter(|len| !len.is_polynomial()).collect();
    let large =
        |name| rounded.iter().map(|len| len.coarseness(name)).fold(1, i64::max).saturating_mul(LARGE_SIZE);
    sizes.iter().map(|(name, size)| (name, size.max(large(name)))).collect()
}
