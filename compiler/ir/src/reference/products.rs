//! Contractions and attention.

use einfuse_core::{Affine, Axis, DType, Dim, Scalar, Sizes};

use super::movement::{offsets, view};
use super::{floats, softmax, statistics};
use crate::{Access, Attention, Contraction, Part, Read, ScoreOp};

/// An operand laid out densely over `digits`.
fn dense(extents: &[Dim], digits: &[Axis], read: &Read, source: &[Scalar], sizes: &Sizes) -> Vec<Scalar> {
    let Read { index, bounds } =
        read.map(|affine| affine.renumber(|digit| digits.iter().position(|&d| d == digit)));
    let extents = digits.iter().map(|&digit| extents[digit].clone()).collect();
    view(&Access { extents, index, bounds, fill: Scalar::Int(0) }, source, sizes)
}

fn size(extents: &[Dim], digits: &[Axis], sizes: &Sizes) -> usize {
    digits.iter().map(|&digit| extents[digit].eval(sizes) as usize).product()
}

/// Moves elements that run over `digits` into the row-major order of the digits' numbers.
fn in_digit_order(extents: &[Dim], digits: &[Axis], elements: Vec<Scalar>, sizes: &Sizes) -> Vec<Scalar> {
    let mut sorted = digits.to_vec();
    sorted.sort_unstable();
    let position = Affine::row_major(digits.iter().map(|&digit| (digit, &extents[digit])));
    offsets(extents, &sorted, &position, sizes).into_iter().map(|at| elements[at as usize]).collect()
}

/// Batches of `a[m, k] · b[k, n]`.
fn multiply<T: Copy + Default>(
    a: &[T],
    b: &[T],
    [m, k, n]: [usize; 3],
    mul_add: impl Fn(T, T, T) -> T,
) -> Vec<T> {
    let mut result = vec![T::default(); a.len() / k * n];
    for (row, (a, sums)) in a.chunks(k).zip(result.chunks_mut(n)).enumerate() {
        for (&a, b) in a.iter().zip(b[row / m * k * n..].chunks(n)) {
            sums.iter_mut().zip(b).for_each(|(sum, &b)| *sum = mul_add(a, b, *sum));
        }
    }
    result
}

fn multiply_floats(a: &[f64], b: &[f64], shape: [usize; 3]) -> Vec<Scalar> {
    multiply(a, b, shape, |a, b, sum| a * b + sum).into_iter().map(Scalar::Float).collect()
}

pub(super) fn contract(
    product: &Contraction,
    args: &[&[Scalar]],
    dtype: DType,
    sizes: &Sizes,
) -> Vec<Scalar> {
    let Contraction { extents, kept, reads: [first, second], .. } = product;
    let (shared, rows): (Vec<Axis>, Vec<Axis>) = (0..*kept).partition(|&digit| second.varies_along(digit));
    let (batch, columns): (Vec<Axis>, Vec<Axis>) =
        shared.iter().partition(|&&digit| first.varies_along(digit));
    let depth: Vec<Axis> = (*kept..extents.len()).collect();
    let a = dense(extents, &[&batch[..], &rows, &depth].concat(), first, args[0], sizes);
    let b = dense(extents, &[&batch[..], &depth, &columns].concat(), second, args[1], sizes);
    let shape = [&rows, &depth, &columns].map(|digits| size(extents, digits, sizes));
    let result = if dtype.is_float() {
        multiply_floats(&floats(&a), &floats(&b), shape)
    } else {
        let [a, b] = [a, b].map(|elements| elements.into_iter().map(Scalar::to_i64).collect::<Vec<_>>());
        let sums = multiply(&a, &b, shape, |a, b, sum| a.wrapping_mul(b).wrapping_add(sum));
        sums.into_iter().map(|sum| Scalar::Int(dtype.wrap(sum))).collect()
    };
    in_digit_order(extents, &[batch, rows, columns].concat(), result, sizes)
}

/// The output, the row maxima and the row log-sums, end to end.
pub(super) fn attention(attention: &Attention, args: &[&[Scalar]], sizes: &Sizes) -> Vec<Scalar> {
    let Attention { extents, batch, queries, width, keys, depth, .. } = attention;
    let operand = |n: usize, roles: [&[Axis]; 2]| {
        let digits = [batch, roles[0], roles[1]].concat();
        dense(extents, &digits, &Read::new(attention.reads[n].clone()), args[n], sizes)
    };
    let [m, n, d, w] = [queries, keys, depth, width].map(|digits| size(extents, digits, sizes));

    let mut values: Vec<Vec<Scalar>> = Vec::new();
    for (op, _) in &attention.score {
        values.push(match op {
            ScoreOp::Product => multiply_floats(
                &floats(&operand(0, [queries, depth])),
                &floats(&operand(1, [depth, keys])),
                [m, d, n],
            ),
            ScoreOp::Number(number) => vec![*number; size(extents, batch, sizes) * m * n],
            ScoreOp::Operand(position) => operand(*position, [queries, keys]),
            ScoreOp::Apply(func, of) => {
                let dtype = attention.score[of[of.len() - 1]].1;
                let at =
                    |position: usize| of.iter().map(|&value| values[value][position]).collect::<Vec<_>>();
                (0..values[of[0]].len()).map(|position| func.eval(dtype, &at(position))).collect()
            }
        });
    }
    let scores = floats(&values[values.len() - 1]);
    let guarded =
        |row: &[f64]| if attention.cleared.includes(statistics(row).0) { vec![0.0; n] } else { softmax(row) };
    let mut probabilities: Vec<f64> = scores.chunks(n).flat_map(guarded).collect();
    if let Some(position) = attention.dropout {
        probabilities
            .iter_mut()
            .zip(operand(position, [queries, keys]))
            .for_each(|(p, factor)| *p *= factor.to_f64());
    }
    let output = multiply_floats(&probabilities, &floats(&operand(2, [keys, width])), [m, n, w]);
    let (max, log_sum) =
        scores.chunks(n).map(statistics).map(|(a, b)| (Scalar::Float(a), Scalar::Float(b))).unzip();

    let rows = [&batch[..], queries].concat();
    let mut parts = in_digit_order(extents, &[&rows[..], width].concat(), output, sizes);
    parts.extend([max, log_sum].into_iter().flat_map(|part| in_digit_order(extents, &rows, part, sizes)));
    parts
}

pub(super) fn part_of<'a>(
    attention: &Attention,
    part: Part,
    all: &'a [Scalar],
    sizes: &Sizes,
) -> &'a [Scalar] {
    let len = |part| size(&attention.extents, &attention.digits_of(part), sizes);
    let before = [Part::Output, Part::RowMax].into_iter().take(part.number()).map(len).sum::<usize>();
    &all[before..][..len(part)]
}
