//! Moving elements about, by brute-force enumeration.

use einfuse_core::{Affine, Axis, Dim, Scalar, Sizes};

use crate::{Access, Addressing, Error, Result};

/// The part of `affine` that `digits` contribute, at each of their points in row-major order.
pub(super) fn offsets(extents: &[Dim], digits: &[Axis], affine: &Affine, sizes: &Sizes) -> Vec<i64> {
    digits.iter().fold(vec![0], |outer, &digit| {
        let (extent, stride) = (extents[digit].eval(sizes), affine.stride(digit).eval(sizes));
        let along = |base: i64| (0..extent).map(move |n| base.wrapping_add(n.wrapping_mul(stride)));
        outer.into_iter().flat_map(along).collect()
    })
}

/// The value of `affine` at each point of a box, in row-major order.
pub(super) fn table(extents: &[Dim], affine: &Affine, sizes: &Sizes) -> impl Iterator<Item = i64> + use<> {
    let offset = affine.offset.eval(sizes);
    offsets(extents, &(0..extents.len()).collect::<Vec<_>>(), affine, sizes)
        .into_iter()
        .map(move |at| at.wrapping_add(offset))
}

pub(crate) fn view<T: Clone + From<Scalar>>(access: &Access, source: &[T], sizes: &Sizes) -> Vec<T> {
    let mut inside = vec![true; access.len().eval(sizes) as usize];
    for bound in &access.bounds {
        let range = 0..bound.limit.eval(sizes);
        let coordinates = table(&access.extents, &bound.coordinate, sizes);
        inside
            .iter_mut()
            .zip(coordinates)
            .for_each(|(inside, coordinate)| *inside &= range.contains(&coordinate));
    }
    let element =
        |(at, inside): (i64, bool)| if inside { source[at as usize].clone() } else { access.fill.into() };
    table(&access.extents, &access.index, sizes).zip(inside).map(element).collect()
}

pub(crate) fn concat<T: Clone>(rows: usize, pieces: &[&[T]]) -> Vec<T> {
    let row = |row: usize| {
        pieces.iter().flat_map(move |piece| &piece[row * (piece.len() / rows)..][..piece.len() / rows])
    };
    (0..rows).flat_map(row).cloned().collect()
}

pub(crate) fn addresses(
    addressing: &Addressing,
    positions: &[&[Scalar]],
    sizes: &Sizes,
) -> Result<Vec<usize>> {
    let mut addresses: Vec<i64> = table(&addressing.base.extents, &addressing.base.index, sizes).collect();
    for ((extent, stride), positions) in addressing.axes.iter().zip(positions) {
        let (extent, stride) = (extent.eval(sizes), stride.eval(sizes));
        for (address, position) in addresses.iter_mut().zip(*positions) {
            let index = position.to_i64();
            if !(-extent..extent).contains(&index) {
                return Err(Error::IndexOutOfRange { index, extent });
            }
            *address += index.rem_euclid(extent) * stride;
        }
    }
    Ok(addresses.into_iter().map(|address| address as usize).collect())
}
