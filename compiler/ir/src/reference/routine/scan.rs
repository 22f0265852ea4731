//! Running folds.

use einfuse_core::{DType, Scalar, Scan, Sizes};

pub(super) fn evaluate(scan: &Scan, dtype: DType, values: &[Scalar], sizes: &Sizes) -> Vec<Scalar> {
    let mut totals = values.to_vec();
    for row in totals.chunks_mut(scan.columns.eval(sizes) as usize) {
        (1..row.len()).for_each(|i| row[i] = scan.reduction.func().eval(dtype, &[row[i - 1], row[i]]));
    }
    totals
}
