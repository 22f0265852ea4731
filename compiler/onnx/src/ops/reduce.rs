//! Reductions, positions of extremes, and running totals.

use einfuse_core::{DType, Dim, Reduction};
use einfuse_ir::{Result, Value, ensure};

use super::{Operator, many, one, top_k};
use crate::call::{Call, axes, axis};
use crate::expr::{Expr, e};

macro_rules! reduction {
    ($name:literal, $fold:expr) => {
        one($name, 1..=2, "axes keepdims noop_with_empty_axes", |c| reduce(c, $fold))
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    reduction!("ReduceSum", |c, x, axes| c.reduce(Reduction::Sum, x, axes)),
    reduction!("ReduceProd", |c, x, axes| c.reduce(Reduction::Product, x, axes)),
    reduction!("ReduceMax", |c, x, axes| c.reduce(Reduction::Max, x, axes)),
    reduction!("ReduceMin", |c, x, axes| c.reduce(Reduction::Min, x, axes)),
    reduction!("ReduceMean", mean),
    reduction!("ReduceL1", |c, x, axes| sum(c, e(x).abs(), axes)),
    reduction!("ReduceSumSquare", |c, x, axes| sum(c, e(x) * x, axes)),
    reduction!("ReduceL2", |c, x, axes| in_floats(c, x, |c, x| Ok(e(sum(c, e(x) * x, axes)?).sqrt()))),
    reduction!("ReduceLogSum", |c, x, axes| in_floats(c, x, |c, x| Ok(e(sum(c, e(x), axes)?).log()))),
    reduction!("ReduceLogSumExp", |c, x, axes| in_floats(c, x, |c, x| c.log_sum_exp(x, axes).map(e))),
    one("ArgMax", 1..=1, "axis keepdims select_last_index", |c| arg(c, Reduction::Max)),
    one("ArgMin", 1..=1, "axis keepdims select_last_index", |c| arg(c, Reduction::Min)),
    one("CumSum", 2..=2, "exclusive reverse", |c| running(c, Reduction::Sum)),
    one("CumProd", 2..=2, "exclusive reverse", |c| running(c, Reduction::Product)),
    one("LogCumSumExp", 1..=1, "axis", running_log_sum_exp),
    many("TopK", 1..=2, "axis k largest sorted", top_k::lower)
        .note("Always sorted, with equal elements in their own order and NaN as the greatest."),
];

fn reduce(c: &mut Call, fold: fn(&mut Call, &Value, &[usize]) -> Result<Value>) -> Result<Value> {
    let x = c.input(0)?;
    let mut axes = axes(&c.ints_from(1, "axes")?.unwrap_or_default(), x.rank())?;
    if axes.is_empty() && !c.attrs.flag("noop_with_empty_axes", false)? {
        axes = (0..x.rank()).collect();
    }
    let result = fold(c, x, &axes)?;
    if c.attrs.flag("keepdims", true)? { Ok(result) } else { c.squeeze(&result, &axes) }
}

pub(super) fn sum(c: &mut Call, terms: Expr, axes: &[usize]) -> Result<Value> {
    let terms = c.eval(terms)?;
    c.reduce(Reduction::Sum, &terms, axes)
}

fn mean(c: &mut Call, x: &Value, axes: &[usize]) -> Result<Value> {
    if !x.dtype.is_integer() {
        return c.mean(x, axes);
    }
    // A sum of integers can overflow where their mean does not, so quotients and remainders are summed apart.
    let count: Dim = axes.iter().map(|&axis| &x.shape[axis]).product();
    let wide = e(x).cast(if x.dtype == DType::U64 { DType::U64 } else { DType::I64 });
    let rests = e(sum(c, &wide % &count, axes)?);
    let (whole, rest) = (e(sum(c, wide / &count, axes)?) + &rests / &count, rests % &count);
    let towards_zero = (whole.lt(0.0) & rest.gt(0.0)).select(&whole + 1.0, &whole);
    c.eval_as(x.dtype, (whole.gt(0.0) & rest.lt(0.0)).select(&whole - 1.0, towards_zero))
}

/// Works on `x` in floats that are wide enough for its sums, and gives the result its type.
fn in_floats(c: &mut Call, x: &Value, work: impl FnOnce(&mut Call, &Value) -> Result<Expr>) -> Result<Value> {
    let wide = c.cast(x, if x.dtype.is_float() { x.dtype.computed() } else { DType::F64 })?;
    let result = work(c, &wide)?;
    c.eval_as(x.dtype, result)
}

fn arg(c: &mut Call, extreme: Reduction) -> Result<Value> {
    let x = c.input(0)?;
    let axis = axis(c.attrs.int_or("axis", 0)?, x.rank())?;
    ensure!(!x.shape[axis].is_zero(), "axis {axis} is empty, so it has no extreme");
    let position = position_of_extreme(c, extreme, x, axis, c.attrs.flag("select_last_index", false)?)?;
    if c.attrs.flag("keepdims", true)? { Ok(position) } else { c.squeeze(&position, &[axis]) }
}

/// Where the first or last extreme lies along an axis, which stays with length 1. NaN is the most extreme.
pub(super) fn position_of_extreme(
    c: &mut Call,
    extreme: Reduction,
    x: &Value,
    axis: usize,
    last: bool,
) -> Result<Value> {
    let x = c.widen(x)?;
    let best = c.reduce(extreme, &x, &[axis])?;
    let mut is_best = e(&x).eq(best);
    if x.dtype.is_float() {
        is_best = is_best | e(&x).is_nan();
    }
    let positions = c.positions(&x.shape[axis], axis, x.rank())?;
    let (choose, otherwise) =
        if last { (Reduction::Max, Dim::ZERO) } else { (Reduction::Min, &x.shape[axis] - 1) };
    let candidates = c.eval(is_best.select(positions, otherwise))?;
    c.reduce(choose, &candidates, &[axis])
}

fn running(c: &mut Call, reduction: Reduction) -> Result<Value> {
    let [x, which] = c.inputs()?;
    let axis = axis(c.known_int(which)?, x.rank())?;
    let reverse = c.attrs.flag("reverse", false)?;
    let mut x = if reverse { c.flip(x, axis)? } else { x.clone() };
    if c.attrs.flag("exclusive", false)? {
        x = delayed(c, &x, axis, 1, reduction)?;
    }
    let totals = c.scan(reduction, &x, axis)?;
    if reverse { c.flip(&totals, axis) } else { Ok(totals) }
}

/// `x` moved along an axis, with a reduction's identity coming in at the start.
fn delayed(c: &mut Call, x: &Value, axis: usize, steps: i64, reduction: Reduction) -> Result<Value> {
    let mut amounts = vec![(Dim::ZERO, Dim::ZERO); x.rank()];
    amounts[axis] = (Dim::new(steps), Dim::new(-steps));
    c.pad(x, &amounts, reduction.identity(x.dtype))
}

/// Each round doubles the run that an element stands for. One shared maximum would lose the early, small sums.
fn running_log_sum_exp(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    let axis = axis(c.attrs.int_or("axis", 0)?, x.rank())?;
    let (mut totals, mut run) = (c.widen(x)?, 1);
    while c.is_less(&Dim::new(run), &x.shape[axis]) {
        let (a, b) = (e(delayed(c, &totals, axis, run, Reduction::Max)?), e(totals));
        let gap = a.eq(&b).select(0.0, -(&a - &b).abs());
        totals = c.eval(a.max(b) + gap.exp().log1p())?;
        run *= 2;
    }
    c.cast(&totals, x.dtype)
}
