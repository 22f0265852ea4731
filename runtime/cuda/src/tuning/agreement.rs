//! Whether a candidate's result is the baseline's, but for rounding.

use einfuse_plan::{DType, Math, Tensor};

/// Masks leave values this large in some results. They say nothing of the scale of the rest.
const HUGE: f64 = 1e30;

/// A few last places of the coarser of the operands and the result. That of f32 is too tight for TF32.
fn tolerance(math: Math, stored: DType) -> f64 {
    let of = |dtype| match dtype {
        DType::Bf16 => 1.6e-2,
        DType::F16 => 3e-3,
        DType::F64 => 1e-11,
        _ => 1e-4,
    };
    f64::max(of(stored), of(if math == Math::Tf32 { DType::F16 } else { math.storage() }))
}

/// No element may be far off, measured by the largest; nor may all be a little off, measured by their norm.
pub(super) fn check(actual: &Tensor, baseline: &Tensor, math: Math) -> Result<(), String> {
    if actual.bytes() == baseline.bytes() {
        return Ok(());
    }
    let tolerance = tolerance(math, baseline.dtype());
    let differs = |position| {
        let (got, wanted) = (actual.get(position), baseline.get(position));
        Err(format!("element {position} is {got}, where the baseline has {wanted}"))
    };
    let (mut largest, mut squares, mut error_squares, mut worst) = (0.0_f64, 0.0, 0.0, (0.0, 0));
    for (position, (got, wanted)) in actual.scalars().zip(baseline.scalars()).enumerate() {
        let (a, b) = (got.to_f64(), wanted.to_f64());
        let error = (a - b).abs();
        if baseline.dtype().is_float() && b.abs() < HUGE && a.is_finite() {
            (largest, squares, error_squares) =
                (largest.max(b.abs()), squares + b * b, error_squares + error * error);
            worst = if error > worst.0 { (error, position) } else { worst };
        } else {
            let is_near = baseline.dtype().is_float() && b.is_finite() && error <= tolerance * b.abs();
            if !(got == wanted || is_near || (a.is_nan() && b.is_nan())) {
                return differs(position);
            }
        }
    }
    let agrees = worst.0 <= tolerance * largest && error_squares <= tolerance * tolerance * squares;
    if agrees { Ok(()) } else { differs(worst.1) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agrees(actual: &[f32], baseline: &[f32], math: Math) -> bool {
        check(&Tensor::vector(actual.to_vec()), &Tensor::vector(baseline.to_vec()), math).is_ok()
    }

    #[test]
    fn tf32_does_not_pass_for_f32() {
        assert!(agrees(&[1.0003, 2.0], &[1.0, 2.0], Math::Tf32));
        assert!(!agrees(&[1.0003, 2.0], &[1.0, 2.0], Math::F32));
    }

    #[test]
    fn one_large_value_excuses_nothing() {
        assert!(!agrees(&[f32::MIN, 1.1], &[f32::MIN, 1.0], Math::Bf16));
        let [actual, baseline] = [0.02, 0.01].map(|small| [&[1.0][..], &[small; 1000]].concat());
        assert!(!agrees(&actual, &baseline, Math::Bf16));
    }

    #[test]
    fn nans_and_infinities_must_match() {
        assert!(agrees(&[f32::NAN, f32::INFINITY, 1.001], &[f32::NAN, f32::INFINITY, 1.0], Math::Bf16));
        for (got, wanted) in
            [(f32::NAN, 1.0), (1.0, f32::NAN), (f32::MAX, f32::INFINITY), (f32::INFINITY, 1.0)]
        {
            assert!(!agrees(&[got], &[wanted], Math::Bf16), "{got} passed for {wanted}");
        }
    }
}
