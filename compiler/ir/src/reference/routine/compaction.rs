//! The positions of the flags that are set.

use einfuse_core::Scalar;

pub(super) fn evaluate(flags: &[Scalar]) -> Vec<Scalar> {
    let mut result: Vec<i64> =
        (0..).zip(flags).filter(|(_, flag)| flag.to_i64() != 0).map(|set| set.0).collect();
    let count = result.len() as i64;
    result.resize(flags.len(), 0);
    result.into_iter().chain([count]).map(Scalar::Int).collect()
}
