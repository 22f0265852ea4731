//! `Det`, by Gaussian elimination with partial pivoting. Each column is a round of its own in the graph.

use einfuse_core::{Dim, Reduction, Scalar};
use einfuse_ir::{Result, Value, ensure};

use super::gather::lookup_along;
use super::reduce::position_of_extreme;
use crate::call::{Call, expect_rank_from};
use crate::expr::e;
use crate::limits::DETERMINANT;

pub(super) fn lower(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    expect_rank_from("the input", x, 2)?;
    ensure!(x.dtype.is_float(), "it needs floats, not {}", x.dtype);
    let (rank, rows, columns) = (x.rank(), x.rank() - 2, x.rank() - 1);
    ensure!(c.equate(&x.shape[rows], &x.shape[columns])?, "the matrices are not square");
    let order = c.pin(&x.shape[rows])?;
    DETERMINANT.check(order)?;
    let mut matrix = c.widen(x)?;
    let mut product =
        c.full(matrix.dtype, Scalar::Float(1.0), &[&x.shape[..rows], &[Dim::ONE; 2][..]].concat())?;
    for left in (0..order).rev().map(Dim::new) {
        let halves = |c: &mut Call, x: &Value, axis: usize| -> Result<[Value; 2]> {
            Ok([c.slice(x, axis, &Dim::ZERO, &Dim::ONE, 1)?, c.slice(x, axis, &Dim::ONE, &left, 1)?])
        };
        let [column, _] = halves(c, &matrix, columns)?;
        let sizes = c.eval(e(column).abs())?;
        let chosen = position_of_extreme(c, Reduction::Max, &sizes, rows, false)?;
        // The pivot's row changes places with the first.
        let row = e(c.positions(&(&left + 1), rows, rank)?);
        let sources = c.eval(row.eq(0.0).select(&chosen, row.eq(&chosen).select(0.0, &row)))?;
        let swapped = c.gather(&matrix, &matrix.shape, &lookup_along(rank, rows, &sources))?;
        let [top, below] = halves(c, &swapped, rows)?;
        let ([pivot, across], [down, rest]) = (halves(c, &top, columns)?, halves(c, &below, columns)?);
        product = c.eval(e(product) * e(chosen).eq(0.0).select(&pivot, -e(&pivot)))?;
        // Below a pivot of 0 there are only zeros.
        matrix = c.eval(e(rest) - e(down) / e(&pivot).eq(0.0).select(1.0, &pivot) * across)?;
    }
    let product = c.squeeze(&product, &[rows, columns])?;
    c.cast(&product, x.dtype)
}
