//! Matrix products.

use einfuse_core::DType;
use einfuse_ir::{Result, Value};

use super::{ANY, Operator, determinant, einsum, one};
use crate::call::{Call, extents};
use crate::expr::e;

pub(super) const OPERATORS: &[Operator] = &[
    one("MatMul", 2..=2, "", |c| {
        let [a, b] = c.inputs()?;
        c.matmul(a, b)
    }),
    one("Gemm", 2..=3, "alpha beta transA transB", gemm),
    one("Einsum", 1..=ANY, "equation", einsum::lower).note("Operands are multiplied from left to right."),
    one("Det", 1..=1, "", determinant::lower)
        .note("For small matrices: each column is a few steps of the plan."),
];

pub(super) fn gemm(c: &mut Call) -> Result<Value> {
    let [a, b] = c.inputs()?;
    extents::<2>("B", b)?;
    let (a, b) = (transposed_if(c, "transA", a)?, transposed_if(c, "transB", b)?);
    let product = c.matmul(&a, &b)?;
    let (alpha, beta) = (c.attrs.float_or("alpha", 1.0)?, c.attrs.float_or("beta", 1.0)?);
    let is_exact = a.dtype.is_float() || (alpha.fract() == 0.0 && beta.fract() == 0.0);
    let working = if is_exact { a.dtype } else { DType::F64 };
    let mut result = e(&product).cast(working) * alpha;
    if let Some(addend) = c.optional(2)?.filter(|_| beta != 0.0) {
        c.expect_broadcast("C", addend, &product.shape)?;
        result = result + e(addend).cast(working) * beta;
    }
    c.eval_as(a.dtype, result)
}

/// `x` with its last two axes swapped, if an attribute says so.
pub(super) fn transposed_if(c: &mut Call, flag: &str, x: &Value) -> Result<Value> {
    let mut order: Vec<usize> = (0..x.rank()).collect();
    if c.attrs.flag(flag, false)? && x.rank() > 1 {
        order.swap(x.rank() - 2, x.rank() - 1);
    }
    c.transpose(x, &order)
}
