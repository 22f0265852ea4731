//! Contractions.

use einfuse_core::{Affine, Axis, DType, Dim, Scalar, Sizes};

use super::floats;
use super::movement::{offsets, view};
use crate::{Access, Contraction, Read};

/// An operand laid out densely over `digits`.
pub(super) fn dense(
    extents: &[Dim],
    digits: &[Axis],
    read: &Read,
    source: &[Scalar],
    sizes: &Sizes,
) -> Vec<Scalar> {
    let Read { index, bounds } =
        read.map(|affine| affine.renumber(|digit| digits.iter().position(|&d| d == digit)));
    let extents = digits.iter().map(|&digit| extents[digit].clone()).collect();
    view(&Access { extents, index, bounds, fill: Scalar::Int(0) }, source, sizes)
}

pub(super) fn size(extents: &[Dim], digits: &[Axis], sizes: &Sizes) -> usize {
    digits.iter().map(|&digit| extents[digit].eval(sizes) as usize).product()
}

/// Moves elements that run over `digits` into the row-major order of the digits' numbers.
pub(super) fn in_digit_order(
    extents: &[Dim],
    digits: &[Axis],
    elements: Vec<Scalar>,
    sizes: &Sizes,
) -> Vec<Scalar> {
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

pub(super) fn multiply_floats(a: &[f64], b: &[f64], shape: [usize; 3]) -> Vec<Scalar> {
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
