//! Grouped products.

use einfuse_core::{Affine, Grouped, Scalar, Sizes};

use crate::GroupedProduct;

pub(super) fn multiply(product: &GroupedProduct, args: &[&[Scalar]], sizes: &Sizes) -> Vec<Scalar> {
    let extents @ [_, rows, columns, depth] = product.extents.each_ref().map(|n| n.eval(sizes) as usize);
    let reader = |index: &Affine| {
        let (offset, strides) = (index.offset.eval(sizes), [0, 1, 2, 3].map(|n| index.stride(n).eval(sizes)));
        move |point: [usize; 4]| (0..4).fold(offset, |at, n| at + point[n] as i64 * strides[n]) as usize
    };
    let [of_a, of_b] = product.reads.each_ref().map(reader);
    let mut sums = vec![0.0; product.size().eval(sizes) as usize];
    let ends = args[2].iter().map(|end| end.to_i64());
    for (group, range) in Grouped::ranges(ends, extents[product.ragged()]).enumerate() {
        let (own_rows, depths, first_row) = match product.along {
            Grouped::Rows => (range, 0..depth, 0),
            Grouped::Depth => (0..rows, range, group * rows),
        };
        for (row, term) in own_rows.flat_map(|row| depths.clone().map(move |term| (row, term))) {
            let a = args[0][of_a([group, row, 0, term])].to_f64();
            for (column, sum) in sums[(first_row + row) * columns..][..columns].iter_mut().enumerate() {
                *sum += a * args[1][of_b([group, row, column, term])].to_f64();
            }
        }
    }
    sums.into_iter().map(Scalar::Float).collect()
}
