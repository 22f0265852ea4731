//! Stable sorting.

use std::cmp::Ordering;

use einfuse_core::{DType, Scalar, Sizes, Sort};

pub(super) fn evaluate(sort: &Sort, dtype: DType, values: &[Scalar], sizes: &Sizes) -> Vec<Scalar> {
    let (columns, count) = (sort.columns.eval(sizes) as usize, sort.count.eval(sizes) as usize);
    let first = |row| order(row, dtype, sort.is_descending).into_iter().take(count);
    values.chunks(columns).flat_map(first).map(|position| Scalar::Int(position as i64)).collect()
}

/// The positions of a row's elements, in sorted order. Floats are rounded first, since that decides which are tied.
pub(super) fn order(row: &[Scalar], dtype: DType, is_descending: bool) -> Vec<usize> {
    let compare = |a: Scalar, b: Scalar| -> Ordering {
        if dtype.is_float() {
            let [a, b] = [a, b].map(|x| dtype.round(x.to_f64()));
            a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
        } else if dtype.is_unsigned() {
            (a.to_i64() as u64).cmp(&(b.to_i64() as u64))
        } else {
            a.to_i64().cmp(&b.to_i64())
        }
    };
    let mut positions: Vec<usize> = (0..row.len()).collect();
    positions.sort_by(|&i, &j| if is_descending { compare(row[j], row[i]) } else { compare(row[i], row[j]) });
    positions
}
