//! Elementary functions of vectors, right to a few units in the last place over all of `f32`.
//!
//! Coefficients come highest power first, and are minimax fits of the relative error on the stated interval.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, LOG2_E, LOG10_E, SQRT_2};

use einfuse_plan::Func;

use super::{MAX_LANES, Vector};

/// ln 2 in two parts, the first short enough that its small multiples are exact.
const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
/// Likewise, log₁₀ 2.
const LOG10_2: (f32, f32) = (77.0 / 256.0, 2.487_456_6e-4);
/// π/2 in three parts.
const HALF_PI: [f32; 3] = [FRAC_PI_2, -4.371_139e-8, -1.715_124_5e-15];
/// The largest angle that those parts reduce accurately, to a remainder within 0.9.
const WIDEST_ANGLE: f32 = 2_097_152.0;

#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut value = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, V::splat(coefficient));
    }
    value
}

/// `(n, p)` with `exp x = 2^n · (1 + p)`, for `|x|` below a few hundred.
#[inline(always)]
fn exp_parts<V: Vector>(x: V) -> (V, V) {
    let n = doublings(x);
    let r = n.mul_add(V::splat(-LN_2.1), n.mul_add(V::splat(-LN_2.0), x));
    let tail = polynomial(r, [0.001_381_455_9, 0.008_368_735, 0.041_668_39, 0.166_665_21, 0.499_999_94]);
    (n, tail.mul_add(r.mul(r), r))
}

/// The whole number nearest to `x / ln 2`, which leaves a remainder within `ln 2 / 2`.
#[inline(always)]
fn doublings<V: Vector>(x: V) -> V {
    rounded_product(x, LOG2_E)
}

/// The whole number nearest to `x · factor`, which must be below 2²².
#[inline(always)]
fn rounded_product<V: Vector>(x: V, factor: f32) -> V {
    let no_fraction = V::splat(12_582_912.0);
    x.mul_add(V::splat(factor), no_fraction).sub(no_fraction)
}

/// `x · 2^n` in two steps, so that it reaches subnormal numbers and infinity.
#[inline(always)]
fn scale_far<V: Vector>(x: V, n: V) -> V {
    let near = n.at_least(V::splat(-100.0)).at_most(V::splat(100.0));
    x.scale(near).scale(n.sub(near))
}

#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    // Masked scores are common, and a result that underflows costs a hundred cycles.
    let vanishes = x.lt(V::splat(-104.0));
    let (n, p) = exp_parts(V::select(vanishes, V::zero(), x.at_most(V::splat(89.0))));
    V::select(vanishes, V::zero(), scale_far(p.add(V::splat(1.0)), n))
}

/// `exp x` for `x ≤ 0`, or 0 where that is nearly subnormal and would slow the product that follows.
#[inline(always)]
pub(crate) fn softmax_exp<V: Vector>(x: V) -> V {
    // One part of ln 2 is enough, because the error grows only as the weight vanishes.
    let n = doublings(x);
    let r = n.mul_add(V::splat(-std::f32::consts::LN_2), x);
    let value = polynomial(r, [0.008_312_507_5, 0.041_890_275, 0.166_671_16, 0.499_992_3, 1.0, 1.0]);
    V::select(x.lt(V::splat(-80.0)), V::zero(), value.scale(n))
}

#[inline(always)]
pub(crate) fn expm1<V: Vector>(x: V) -> V {
    let (n, p) = exp_parts(x.at_least(V::splat(-20.0)).at_most(V::splat(89.0)));
    let one = V::splat(1.0);
    V::select(n.eq(V::zero()), p, scale_far(p.add(one), n).sub(one))
}

#[inline(always)]
pub(crate) fn log<V: Vector>(x: V) -> V {
    logarithm(x, LN_2, 1.0)
}

#[inline(always)]
pub(crate) fn log2<V: Vector>(x: V) -> V {
    logarithm(x, (1.0, 0.0), LOG2_E)
}

#[inline(always)]
pub(crate) fn log10<V: Vector>(x: V) -> V {
    logarithm(x, LOG10_2, LOG10_E)
}

/// To any base, given the logarithms of 2 and of e. The exponent's share comes last, so whole results are exact.
#[inline(always)]
fn logarithm<V: Vector>(x: V, of_two: (f32, f32), of_e: f32) -> V {
    let one = V::splat(1.0);
    let subnormal = x.lt(V::splat(f32::MIN_POSITIVE));
    let (m, e) = x.mul(V::select(subnormal, V::splat(16_777_216.0), one)).split();
    let high = V::splat(SQRT_2).lt(m);
    let m = V::select(high, m.mul(V::splat(0.5)), m);
    let e = V::select(high, e.add(one), e).sub(V::select(subnormal, V::splat(24.0), V::zero()));
    // ln m = 2 atanh s, and |s| < 0.172.
    let s = m.sub(one).div(m.add(one));
    let log_m = s.mul(polynomial(s.mul(s), [0.298_721_52, 0.399_775_27, 0.666_667_76, 2.0]));
    let value = e.mul_add(V::splat(of_two.0), e.mul_add(V::splat(of_two.1), log_m.mul(V::splat(of_e))));
    let value = V::select(x.lt(V::splat(f32::INFINITY)), value, x);
    let value = V::select(x.eq(V::zero()), V::splat(f32::NEG_INFINITY), value);
    V::select(x.lt(V::zero()), V::splat(f32::NAN), value)
}

#[inline(always)]
pub(crate) fn log1p<V: Vector>(x: V) -> V {
    let one = V::splat(1.0);
    let sum = x.add(one);
    // The ratio makes up for what the sum rounded away. It is 1 from here on, but for ∞/∞.
    let ratio = V::select(x.lt(V::splat(1e30)), x.div(sum.sub(one)), one);
    V::select(sum.eq(one), x, log(sum).mul(ratio))
}

#[inline(always)]
pub(crate) fn sigmoid<V: Vector>(x: V) -> V {
    // Both sides of `1 / (1 + exp −x)` are scaled by 2⁻³², so the exponential is finite until the result vanishes.
    let unit = V::splat(1.0 / 4_294_967_296.0);
    let (n, p) = exp_parts(V::zero().sub(x).at_least(V::splat(-30.0)).at_most(V::splat(104.0)));
    let power = V::splat(1.0).scale(n.sub(V::splat(32.0)));
    V::select(x.lt(V::splat(-104.0)), V::zero(), unit).div(p.mul_add(power, power).add(unit))
}

/// An odd function that is `x·p(x²)/q(x²)` within `limit`, and exactly ±1 beyond it.
#[inline(always)]
fn saturating<V: Vector, const N: usize>(x: V, limit: f32, p: [f32; N], q: [f32; N]) -> V {
    let near = x.abs().at_most(V::splat(limit));
    let square = near.mul(near);
    let value = x.mul(polynomial(square, p)).div(polynomial(square, q));
    let value = V::select(near.eq(V::splat(limit)), x, value);
    value.at_least(V::splat(-1.0)).at_most(V::splat(1.0))
}

#[inline(always)]
#[expect(clippy::approx_constant, reason = "a fitted coefficient")]
pub(crate) fn erf<V: Vector>(x: V) -> V {
    let p = [2.050_090_9e-6, 0.000_284_883, 0.003_765_617, 0.052_748_725, 0.190_406_44, 1.128_379_1];
    let q = [3.809_176_6e-5, 0.001_162_536, 0.014_969_217, 0.114_109_11, 0.502_076, 1.0];
    saturating(x, 3.92, p, q)
}

#[inline(always)]
pub(crate) fn tanh<V: Vector>(x: V) -> V {
    let p = [1.331_916_7e-8, 2.058_355_7e-5, 0.003_494_039_4, 0.133_797_23, 1.0];
    let q = [7.762_060_4e-7, 0.000_328_310_07, 0.025_871_092, 0.467_130_36, 1.0];
    saturating(x, 9.02, p, q)
}

/// `(n, sin r, cos r)` with `x = n · π/2 + r`, by Cody and Waite's reduction. It needs a fused `mul_add`.
#[inline(always)]
fn quarter_turns<V: Vector>(x: V) -> (V, V, V) {
    let (n, mut r) = (rounded_product(x, FRAC_2_PI), x);
    for part in HALF_PI {
        r = n.mul_add(V::splat(-part), r);
    }
    let square = r.mul(r);
    let sine =
        polynomial(square, [-0.000_194_134_13, 0.008_331_308, -0.166_666_39]).mul_add(square.mul(r), r);
    (n, sine, polynomial(square, [2.425_067_4e-5, -0.001_388_504_3, 0.041_666_56, -0.5, 1.0]))
}

/// `sin(n · π/2 + r)`, from the sine and the cosine of `r`.
#[inline(always)]
fn turned<V: Vector>(n: V, sine: V, cosine: V) -> V {
    let halves = n.mul(V::splat(0.5));
    let (whole_halves, turns) = (halves.floor(), n.mul(V::splat(0.25)));
    let value = V::select(halves.eq(whole_halves), sine, cosine);
    V::select(turns.sub(turns.floor()).lt(V::splat(0.5)), value, V::zero().sub(value))
}

/// A function's values, with the C library's in the lanes whose angles are too wide to be reduced here.
#[inline(always)]
fn at_any_angle<V: Vector>(x: V, values: V, function: fn(f64) -> f64) -> V {
    #[cold]
    fn replace(angles: &[f32], values: &mut [f32], function: fn(f64) -> f64) {
        for (&angle, value) in angles.iter().zip(values).filter(|lane| lane.0.abs() > WIDEST_ANGLE) {
            *value = function(angle.into()) as f32;
        }
    }
    if !V::any(V::splat(WIDEST_ANGLE).lt(x.abs())) {
        return values;
    }
    let [mut angles, mut results] = [[0.0; MAX_LANES]; 2];
    // SAFETY: the arrays are long enough for any vector.
    unsafe {
        x.store(angles.as_mut_ptr());
        values.store(results.as_mut_ptr());
        replace(&angles, &mut results, function);
        V::load(results.as_ptr())
    }
}

/// An odd function's values, with the sign of a zero kept.
#[inline(always)]
fn odd<V: Vector>(x: V, values: V) -> V {
    V::select(x.eq(V::zero()), x, values)
}

#[inline(always)]
pub(crate) fn sin<V: Vector>(x: V) -> V {
    let (n, sine, cosine) = quarter_turns(x);
    at_any_angle(x, odd(x, turned(n, sine, cosine)), f64::sin)
}

#[inline(always)]
pub(crate) fn cos<V: Vector>(x: V) -> V {
    let (n, sine, cosine) = quarter_turns(x);
    at_any_angle(x, turned(n.add(V::splat(1.0)), sine, cosine), f64::cos)
}

#[inline(always)]
pub(crate) fn tan<V: Vector>(x: V) -> V {
    let (n, sine, cosine) = quarter_turns(x);
    let quotient = turned(n, sine, cosine).div(turned(n.add(V::splat(1.0)), sine, cosine));
    at_any_angle(x, odd(x, quotient), f64::tan)
}

#[inline(always)]
pub(crate) fn atan<V: Vector>(x: V) -> V {
    // Beyond 1, atan x = π/2 − atan(1/x).
    let (one, size) = (V::splat(1.0), x.abs());
    let is_steep = one.lt(size);
    let r = V::select(is_steep, one.div(size), size);
    let square = r.mul(r);
    let high =
        polynomial(square, [0.002_920_683_7, -0.016_367_896, 0.043_211_814, -0.075_522_11, 0.106_660_03]);
    let low = polynomial(square, [-0.142_110_56, 0.199_937_73, -0.333_331_53]);
    let near = high.mul_add(square.mul(square).mul(square), low).mul_add(square.mul(r), r);
    let angle = V::select(is_steep, V::splat(FRAC_PI_2).sub(near), near);
    odd(x, V::select(x.lt(V::zero()), V::zero().sub(angle), angle))
}

/// Like its formula, a GELU is right to a few units in the last place of `x`, not of a result that is far smaller.
#[inline(always)]
pub(crate) fn gelu<V: Vector>(x: V) -> V {
    let half = V::splat(0.5);
    x.mul(erf(x.mul(V::splat(FRAC_1_SQRT_2))).mul_add(half, half))
}

#[inline(always)]
pub(crate) fn gelu_tanh<V: Vector>(x: V) -> V {
    let (half, [linear, cubic]) = (V::splat(0.5), Func::GELU_CUBIC);
    x.mul(tanh(x.mul(polynomial(x.mul(x), [cubic as f32, linear as f32]))).mul_add(half, half))
}

/// `a / b` for a positive `b` of ordinary size, given `1 / b`. One exact correction makes it round as division
/// does, at a quarter of the cost.
#[inline(always)]
pub(crate) fn divide_by_reciprocal<V: Vector>(a: V, b: V, reciprocal: V) -> V {
    let estimate = a.mul(reciprocal);
    let excess = estimate.mul_add(b, V::splat(-0.0).sub(a));
    let corrected = excess.mul_add(V::splat(-0.0).sub(reciprocal), estimate);
    V::select(corrected.eq(corrected), corrected, estimate)
}
