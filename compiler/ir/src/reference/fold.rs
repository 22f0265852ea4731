//! Streamed folds, with all their scores in memory.

use einfuse_core::{Axis, FoldKind, Scalar, Sizes};

use super::movement::offsets;
use super::products::{dense, in_digit_order, multiply_floats, size};
use super::{floats, softmax, statistics};
use crate::{Attention, Part, Read, Result, RowSum, ScoreOp, ensure};

/// The maxima, the log-sums, the positions of the maxima and each row sum, and then the output, end to end.
pub(super) fn evaluate(fold: &Attention, args: &[&[Scalar]], sizes: &Sizes) -> Result<Vec<Scalar>> {
    let Attention { extents, batch, queries, width, keys, depth, .. } = fold;
    let operand = |n: usize, roles: [&[Axis]; 2]| {
        let digits = [batch, roles[0], roles[1]].concat();
        dense(extents, &digits, &Read::new(fold.reads[n].clone()), args[n], sizes)
    };
    let [m, n, d, w] = [queries, keys, depth, width].map(|digits| size(extents, digits, sizes));
    let rows = [&batch[..], queries].concat();

    let mut values: Vec<Vec<Scalar>> = Vec::new();
    for (op, _) in &fold.code {
        values.push(match op {
            ScoreOp::Product => {
                let [q, k] = [operand(0, [queries, depth]), operand(1, [depth, keys])];
                multiply_floats(&floats(&q), &floats(&k), [m, d, n])
            }
            ScoreOp::Number(number) => vec![*number; size(extents, &rows, sizes) * n],
            ScoreOp::Operand(position) => operand(*position, [queries, keys]),
            ScoreOp::Lookup(table, positions, axes) => {
                let mut addresses = offsets(extents, &[&rows[..], keys].concat(), &fold.reads[*table], sizes);
                for (&positions, (extent, stride)) in positions.iter().zip(axes) {
                    let extent = extent.eval(sizes);
                    for (address, position) in addresses.iter_mut().zip(&values[positions]) {
                        let position = position.to_i64();
                        ensure!(
                            (-extent..extent).contains(&position),
                            "{position} is outside {extent} elements"
                        );
                        *address += position.rem_euclid(extent) * stride.eval(sizes);
                    }
                }
                addresses.into_iter().map(|address| args[*table][address as usize]).collect()
            }
            ScoreOp::Apply(func, of) => {
                let dtype = fold.code[of[of.len() - 1]].1;
                let at =
                    |position: usize| of.iter().map(|&value| values[value][position]).collect::<Vec<_>>();
                (0..values[of[0]].len()).map(|position| func.eval(dtype, &at(position))).collect()
            }
        });
    }
    let scores = floats(&values[fold.score]);
    let weigh = |row: &[f64]| match fold.fold {
        FoldKind::Softmax if fold.cleared.includes(statistics(row).0) => vec![0.0; n],
        FoldKind::Softmax => softmax(row),
        FoldKind::Sum | FoldKind::Max => row.to_vec(),
    };
    let mut weights: Vec<f64> = scores.chunks(n).flat_map(weigh).collect();

    let mut per_row = vec![Vec::new(); 3];
    for row in scores.chunks(n) {
        let (max, log_sum) = statistics(row);
        let ties = row.iter().filter(|&&score| score == max).count() as f64;
        let first = row.iter().position(|&score| score == max || score.is_nan()).unwrap_or(0);
        per_row[0].push(Scalar::Float(max));
        per_row[1].push(Scalar::Float(if fold.fold == FoldKind::Max { ties.ln() } else { log_sum }));
        per_row[2].push(Scalar::Int(first as i64));
    }
    for &RowSum { term, is_weighted } in &fold.sums {
        let weighted =
            |(term, weight): (&Scalar, &f64)| term.to_f64() * if is_weighted { *weight } else { 1.0 };
        let terms: Vec<f64> = values[term].iter().zip(&weights).map(weighted).collect();
        per_row.push(terms.chunks(n).map(|row| Scalar::Float(row.iter().sum())).collect());
    }
    let mut parts: Vec<Scalar> =
        per_row.into_iter().flat_map(|part| in_digit_order(extents, &rows, part, sizes)).collect();

    if let Some(position) = fold.dropout {
        let factors = operand(position, [queries, keys]);
        weights.iter_mut().zip(factors).for_each(|(weight, factor)| *weight *= factor.to_f64());
    }
    if fold.has_values {
        let output = multiply_floats(&weights, &floats(&operand(2, [keys, width])), [m, n, w]);
        parts.extend(in_digit_order(extents, &[&rows[..], width].concat(), output, sizes));
    }
    Ok(parts)
}

pub(super) fn part_of<'a>(fold: &Attention, part: Part, all: &'a [Scalar], sizes: &Sizes) -> &'a [Scalar] {
    let len = |part| size(&fold.extents, &fold.digits_of(part), sizes);
    let before = match part {
        Part::RowMax | Part::Winner => 0,
        Part::RowLogSum => 1,
        Part::ArgMax => 2,
        Part::Sum(n) => 3 + n,
        Part::Output => 3 + fold.sums.len(),
        Part::Grad(_) | Part::Total(_) | Part::TableGrad(_) => {
            unreachable!("the reference has no fused gradients")
        }
    };
    &all[before * len(Part::RowMax)..][..len(part)]
}
