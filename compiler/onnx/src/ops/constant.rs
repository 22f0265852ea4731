//! Constants, and tensors made from their own coordinates.

use einfuse_core::{Affine, DType, Dim, Func, Scalar};
use einfuse_ir::{Cuts, Error, Op, Result, Value, ensure};

use super::{Operator, one};
use crate::attribute::Attribute;
use crate::call::{Call, axis, expect_rank_from, extents};
use crate::expr::{Expr, e};

pub(super) const OPERATORS: &[Operator] = &[
    one("Constant", 0..=0, "sparse_value value value_float value_floats value_int value_ints", constant),
    one("ConstantOfShape", 1..=1, "value", constant_of_shape),
    one("Range", 3..=3, "stash_type", range),
    one("EyeLike", 1..=1, "dtype k", eye_like),
    one("Trilu", 1..=2, "upper", trilu),
    one("HannWindow", 1..=1, "output_datatype periodic", |c| window(c, &[0.5, -0.5])),
    one("BlackmanWindow", 1..=1, "output_datatype periodic", |c| window(c, &[0.42, -0.5, 0.08])),
    one("HammingWindow", 1..=1, "alpha beta output_datatype periodic", |c| {
        let (alpha, beta) = if c.opset < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
        window(c, &[c.attrs.float_or("alpha", alpha)?, -c.attrs.float_or("beta", beta)?])
    }),
    one("OneHot", 3..=3, "axis", one_hot),
];

fn constant(c: &mut Call) -> Result<Value> {
    match &c.attrs.0[..] {
        [(_, Attribute::Tensor(tensor))] => Ok(c.constant(&tensor.clone()?)),
        [(_, Attribute::Ints(list) | Attribute::Floats(list))] => Ok(c.constant(list)),
        [(_, Attribute::Int(value))] => c.full(DType::I64, Scalar::Int(*value), &[]),
        [(_, Attribute::Float(value))] => Ok(c.scalar(DType::F32, f64::from(*value))),
        _ => Err(Error::Invalid("it needs exactly one attribute, with a numeric value".into())),
    }
}

fn constant_of_shape(c: &mut Call) -> Result<Value> {
    let [shape] = c.inputs()?;
    let shape = c.known_lengths(shape)?;
    let Some(value) = c.attrs.tensor("value")? else { return c.full(DType::F32, Scalar::Float(0.0), &shape) };
    ensure!(value.len() == 1, "attribute `value` must hold one element, not {}", value.len());
    c.full(value.dtype(), value.get(0), &shape)
}

fn range(c: &mut Call) -> Result<Value> {
    let [start, limit, step] = c.inputs()?;
    let dtype = start.dtype;
    ensure!(limit.dtype == dtype && step.dtype == dtype, "its inputs must be of one type");
    if let (Some(start), Some(limit), Some(step)) = (whole(c, start)?, whole(c, limit)?, whole(c, step)?) {
        let step = c.pin(&step)?;
        ensure!(step != 0, "the step cannot be 0");
        let is_countable = [&start, &limit].iter().all(|end| c.size_of(end).unsigned_abs() <= 1 << 61);
        ensure!(is_countable, "its start and its limit must be within ±2^61");
        let span = (limit - &start) * step.signum();
        let count =
            if c.is_less(&Dim::ZERO, &span) { c.div_ceil(&span, step.saturating_abs())? } else { Dim::ZERO };
        let values = c.index(&[count], &Affine::new(start, [(0, Dim::new(step))]))?;
        return c.cast(&values, dtype);
    }
    if c.cuts != Cuts::Never && [start, limit, step].iter().any(|x| c.depends_on_input(x)) {
        return range_from_data(c, [start, limit, step]);
    }
    let mut number = |x: &Value| c.known_scalar(x).map(Scalar::to_f64);
    let (start, limit, step) = (number(start)?, number(limit)?, number(step)?);
    let count = ((limit - start) / step).ceil();
    ensure!(count.is_finite(), "the range from {start} to {limit} in steps of {step} has no length");
    let positions = c.positions(&Dim::new(count.max(0.0) as i64), 0, 1)?;
    c.eval_as(dtype, e(positions).cast(dtype.computed()) * step + start)
}

/// Only the length is read by the host, so one plan serves all values.
fn range_from_data(c: &mut Call, [start, limit, step]: [&Value; 3]) -> Result<Value> {
    let (start, limit, step) = (c.single(start)?, c.single(limit)?, c.single(step)?);
    let wide = |x: &Value| e(x).cast(DType::F64);
    let count = ((wide(&limit) - wide(&start)) / wide(&step)).ceil();
    let count = c.eval_as(DType::I64, count.abs().lt(f64::INFINITY).select(count.max(0.0), -1.0))?;
    let (count, []) = c.length_from_data(&count, [])?;
    ensure!(
        c.is_at_most(&Dim::ZERO, &count),
        "the range has no length: its step is 0, or an end is not finite"
    );
    let (positions, computed) = (c.positions(&count, 0, 1)?, start.dtype.computed());
    c.eval_as(start.dtype, e(positions).cast(computed) * e(&step).cast(computed) + e(&start).cast(computed))
}

/// A scalar as a length, if it is an integer or a float that is plainly whole. Exporters cast a length to a
/// float to make a range of floats, and that should not fix the length.
fn whole(c: &mut Call, x: &Value) -> Result<Option<Dim>> {
    let x = c.single(x)?;
    if !x.dtype.is_float() {
        return c.known_length(&x).map(Some);
    }
    if let Some(number) = c.as_scalar(&x).map(Scalar::to_f64) {
        return Ok((number.fract() == 0.0 && number.abs() < 2e9).then(|| Dim::new(number as i64)));
    }
    let node = &c.graph()[x.id];
    match node.args.first().map(|&id| Value { id, dtype: c.graph()[id].dtype, shape: Vec::new() }) {
        Some(source) if matches!(node.op, Op::Map(Func::Cast(_))) && source.dtype.is_integer() => {
            c.known_length(&source).map(Some)
        }
        _ => Ok(None),
    }
}

/// The row and the column of each element of a matrix.
fn rows_and_columns(c: &mut Call, [rows, columns]: [&Dim; 2]) -> Result<(Value, Value)> {
    Ok((c.positions(rows, 0, 2)?, c.positions(columns, 1, 2)?))
}

fn eye_like(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    let (row, column) = rows_and_columns(c, extents("the input", x)?.each_ref())?;
    let diagonal = Dim::new(c.attrs.int_or("k", 0)?);
    c.eval_as(c.attrs.dtype("dtype")?.unwrap_or(x.dtype), (e(column) - row).eq(diagonal))
}

fn trilu(c: &mut Call) -> Result<Value> {
    let x = c.input(0)?;
    expect_rank_from("the input", x, 2)?;
    let (row, column) = rows_and_columns(c, [&x.shape[x.rank() - 2], &x.shape[x.rank() - 1]])?;
    let diagonal = match c.optional(1)? {
        Some(diagonal) => e(c.single(diagonal)?).cast(DType::I64),
        None => e(0.0),
    };
    let above = e(column) - row;
    let kept = if c.attrs.flag("upper", true)? { above.ge(diagonal) } else { above.le(diagonal) };
    c.eval(if x.dtype == DType::Bool { kept & x } else { kept.select(x, 0.0) })
}

fn one_hot(c: &mut Call) -> Result<Value> {
    let [indices, depth, values] = c.inputs()?;
    let depth = c.cast(depth, DType::I64)?;
    let depth = c.known_length(&depth)?;
    c.expect_shape("the values", values, &[Dim::new(2)])?;
    let axis = axis(c.attrs.int_or("axis", -1)?, indices.rank() + 1)?;
    let index = e(c.unsqueeze(indices, axis)?).cast(DType::I64);
    let index = if c.opset < 11 { index } else { index.lt(0.0).select(&index + &depth, &index) };
    let is_hot = index.eq(c.positions(&depth, axis, indices.rank() + 1)?);
    let (off, on) = (c.pick(values, 0, 0)?, c.pick(values, 0, 1)?);
    c.eval(is_hot.select(on, off))
}

/// A sum of cosines, with a coefficient for each harmonic from 0 up.
fn window(c: &mut Call, coefficients: &[f64]) -> Result<Value> {
    let [size] = c.inputs()?;
    let size = c.known_length(size)?;
    let period = if c.attrs.flag("periodic", true)? { size.clone() } else { &size - 1 };
    let phase = e(c.positions(&size, 0, 1)?).cast(DType::F64) * std::f64::consts::TAU / period;
    let terms =
        coefficients.iter().zip(0..).map(|(&weight, harmonic)| (&phase * f64::from(harmonic)).cos() * weight);
    c.eval_as(c.attrs.dtype("output_datatype")?.unwrap_or(DType::F32), Expr::sum(terms.collect()))
}
