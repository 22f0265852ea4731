//! Losses.

use einfuse_core::{DType, Dim, Scalar};
use einfuse_ir::{Result, Value};

use super::gather::lookup_along;
use super::reduce::sum;
use super::{Operator, many, one};
use crate::call::{Call, expect_rank_from};
use crate::expr::e;

pub(super) const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", 2..=3, "ignore_index reduction", |c| likelihood_loss(c, c.input(0)?)),
    many("SoftmaxCrossEntropyLoss", 2..=3, "ignore_index reduction", cross_entropy),
];

#[derive(Clone, Copy)]
enum Total {
    Mean,
    Sum,
    None,
}

fn cross_entropy(c: &mut Call) -> Result<Vec<Value>> {
    let scores = c.input(0)?;
    let wide = c.widen(scores)?;
    let log_probabilities = c.log_softmax(&wide, &[1])?;
    Ok(vec![likelihood_loss(c, &log_probabilities)?, c.cast(&log_probabilities, scores.dtype)?])
}

fn likelihood_loss(c: &mut Call, log_probabilities: &Value) -> Result<Value> {
    let ([given, targets], shape) = (c.inputs()?, &log_probabilities.shape);
    expect_rank_from("the input", given, 2)?;
    c.expect_shape("the targets", targets, &[&shape[..1], &shape[2..]].concat())?;
    let targets = c.unsqueeze(targets, 1)?;
    let is_ignored = match c.attrs.int("ignore_index")? {
        Some(ignored) => e(&targets).cast(DType::I64).eq(Dim::new(ignored)),
        None => e(0.0).cast(DType::Bool),
    };
    let classes = c.eval(is_ignored.select(0.0, &targets))?;
    let picked = c.gather(log_probabilities, &classes.shape, &lookup_along(shape.len(), 1, &classes))?;
    let dtype = given.dtype.computed();
    let weights = match c.optional(2)? {
        Some(weights) => {
            c.expect_shape("the weights", weights, &shape[1..2])?;
            c.take(weights, 0, &classes)?
        }
        None => c.full(dtype, Scalar::of(dtype, 1.0), &classes.shape)?,
    };
    let weights = e(weights).cast(dtype);
    let losses = is_ignored.select(0.0, -e(picked).cast(dtype) * &weights);
    let all: Vec<usize> = (0..shape.len()).collect();
    let (total, gone) = match c
        .attrs
        .choice("reduction", &[("mean", Total::Mean), ("sum", Total::Sum), ("none", Total::None)])?
    {
        Total::None => (losses, &[1][..]),
        Total::Sum => (e(sum(c, losses, &all)?), &all[..]),
        Total::Mean => (e(sum(c, losses, &all)?) / sum(c, is_ignored.select(0.0, weights), &all)?, &all[..]),
    };
    let total = c.eval_as(given.dtype, total)?;
    c.squeeze(&total, gone)
}
