//! Elementary functions of vectors, right to a few units in the last place over all of `f32`.
//!
//! Coefficients come highest power first, and are minimax fits of the relative error on the stated interval.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E, LOG10_E, SQRT_2};

use einfuse_plan::Func;

use super::Vector;

/// ln 2 in two parts, the first short enough that its small multiples are exact.
const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
/// Likewise, log₁₀ 2.
const LOG10_2: (f32, f32) = (77.0 / 256.0, 2.487_456_6e-4);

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
    let no_fraction = V::splat(12_582_912.0);
    x.mul_add(V::splat(LOG2_E), no_fraction).sub(no_fraction)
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
