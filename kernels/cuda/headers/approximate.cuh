// Cheap functions of an f32, for values that end in 16 bits. `generate/slack.rs` says where each may be used.
//
// All give the NaNs and infinities of the exact functions, and have no branch. Their errors stay relative near 0 and
// in the tails, which rules out `tanh.approx`. The polynomials are minimax fits.
#pragma once
#include "func.cuh"

namespace approx {

constexpr f32 LOG2_E = 1.44269504f;

// These two are one instruction each, and flush a subnormal result to 0.
DEVICE f32 power_of_two(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE f32 reciprocal(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The constant term comes first.
DEVICE f32 polynomial(f32, f32 last) { return last; }
template <class... Rest> DEVICE f32 polynomial(f32 x, f32 first, Rest... rest) {
    return fmaf(polynomial(x, rest...), x, first);
}

// Within a few last places of an f32, so that a sum may follow.

DEVICE f32 exp(f32 x) {
    x *= LOG2_E;
    asm("ex2.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE f32 sigmoid(f32 x) { return reciprocal(1 + power_of_two(x * -LOG2_E)); }

DEVICE f32 tanh(f32 x) {
    const f32 square = x * x, near_zero = x * polynomial(square, 1.0f, -0.33333063f, 0.13314905f, -0.05037195f);
    const f32 elsewhere = fmaf(-2, reciprocal(1 + power_of_two(fabsf(x) * (2 * LOG2_E))), 1);
    return fabsf(x) < 0.3f ? near_zero : copysignf(elsewhere, x);
}

DEVICE f32 one_plus_tanh(f32 x) { return 2 * reciprocal(1 + power_of_two(x * (-2 * LOG2_E))); }

// The polynomial is the logarithm of the tail, and keeps falling beyond its fit. The error is below 4e-7, and relative
// to the tail it is below 1e-4 up to 6, where f16 ends, and 7e-4 up to 13, where bf16 does.
DEVICE f32 normal_cdf(f32 x) {
    const f32 tail = power_of_two(polynomial(fabsf(x), -1.0f, -1.151132822f, -4.589700103e-1f, -5.315989256e-2f,
                                             7.912551053e-3f, -6.939737941e-4f, 6.712360118e-6f, 5.966277513e-6f,
                                             -6.748584838e-7f, 3.199426502e-8f, -5.839030370e-10f));
    return x < 0 ? tail : 1 - tail;
}

DEVICE f32 one_plus_erf(f32 x) { return 2 * normal_cdf(x * 1.41421356f); }

DEVICE f32 gelu(f32 x) { return x * normal_cdf(x); }

DEVICE f32 gelu_tanh(f32 x) {
    constexpr f32 LINEAR = -2 * LOG2_E * 0.7978845608028654f;
    return x * reciprocal(1 + power_of_two(x * fmaf(x * x, LINEAR * 0.044715f, LINEAR)));
}

// Only products may follow these. A quotient or a root that should be whole may miss, and `erf` is within 3e-5.

DEVICE f32 div(f32 a, f32 b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE f32 sqrt(f32 x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE f32 erf(f32 x) {
    x = op::max(op::min(x, 3.0f), -3.0f);
    return x * polynomial(x * x, 1.128353357f, -3.757040501e-1f, 1.116250232e-1f, -2.545597218e-2f, 4.358753096e-3f,
                          -5.357668852e-4f, 4.390934919e-5f, -2.120079671e-6f, 4.520346764e-8f);
}

}  // namespace approx
