//! Matrix products.

use einfuse_core::{DType, Dim};
use einfuse_ir::{Result, Value};

use super::gather::lookup_along;
use super::{ANY, Operator, einsum, one};
use crate::call::{Call, extents};
use crate::expr::e;

pub(super) const OPERATORS: &[Operator] = &[
    one("MatMul", 2..=2, "", |c| {
        let [a, b] = c.inputs()?;
        c.matmul(a, b)
    }),
    one("Gemm", 2..=3, "alpha beta transA transB", gemm),
    one("GroupedMatMul", 3..=4, "transB", grouped_matmul).note(
        "With fewer choices than groups it gathers their weights; otherwise it multiplies by every group.",
    ),
    one("Einsum", 1..=ANY, "equation", einsum::lower).note("Operands are multiplied from left to right."),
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

fn grouped_matmul(c: &mut Call) -> Result<Value> {
    const ROW: usize = 0;
    const GROUP: usize = 1;
    const DEPTH: usize = 2;
    const COLUMN: usize = 3;
    let [x, weights, chosen] = c.inputs()?;
    let weights = transposed_if(c, "transB", weights)?;
    let ([rows, choices], [groups, depth, columns]) =
        (extents("the group indices", chosen)?, extents("the weights", &weights)?);
    c.expect_shape("the input", x, &[rows.clone(), depth.clone()])?;
    let (input, result) = ((x, &[ROW, DEPTH][..]), [ROW, GROUP, COLUMN]);
    let products = if c.is_less(&chosen.size(), groups) {
        let picked = c.take(&weights, 0, chosen)?;
        c.contract([input, (&picked, &[ROW, GROUP, DEPTH, COLUMN])], &result)?
    } else {
        let all = c.contract([input, (&weights, &[GROUP, DEPTH, COLUMN])], &result)?;
        let chosen = c.unsqueeze(chosen, 2)?;
        c.gather(&all, &[rows, choices, columns].map(Dim::clone), &lookup_along(3, 1, &chosen))?
    };
    let Some(bias) = c.optional(3)? else { return Ok(products) };
    c.expect_shape("the bias", bias, &[groups.clone(), columns.clone()])?;
    let bias = c.take(bias, 0, chosen)?;
    c.eval(e(products) + bias)
}
