// The plan's scalar functions, with the meaning that `Func::eval` gives them. CUDA's own overloads serve for the
// rest (`exp`, `erf`, ...), at full precision.
#pragma once
#include "types.cuh"

namespace op {

// Integers wrap, which C++ promises only of unsigned types that are not promoted.
template <class T> using Wrapping = Choose<is_float<T>, T, Choose<sizeof(T) == 8, u64, u32>>;

template <class T> DEVICE T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> DEVICE T sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> DEVICE T mul(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> DEVICE T neg(T a) { return T(-Wrapping<T>(a)); }

// Never fused with the product before it. In x - max(x), the unrounded x could exceed its own maximum.
DEVICE f32 sub(f32 a, f32 b) { return __fsub_rn(a, b); }
DEVICE f64 sub(f64 a, f64 b) { return __dsub_rn(a, b); }

template <class T> DEVICE T abs(T a) {
    if constexpr (is_float<T>) return fabs(a);
    else if constexpr (is_signed<T>) return a < 0 ? neg(a) : a;
    else return a;
}

template <class T> DEVICE T div(T a, T b) {
    if constexpr (is_float<T>) return a / b;
    else return b == 0 ? T(0) : is_signed<T> && b == T(-1) ? neg(a) : T(a / b);
}

template <class T> DEVICE T rem(T a, T b) {
    if constexpr (is_float<T>) return fmod(a, b);
    else return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}

template <class T> DEVICE T pow(T base, T exponent) {
    if constexpr (is_float<T>) {
        return exponent == 2 ? base * base : exponent == 3 ? base * base * base : ::pow(base, exponent);
    } else {
        if constexpr (is_signed<T>) {
            if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : T(1)) : T(0);
        }
        T power = 1;
        for (; exponent != 0; exponent >>= 1, base = mul(base, base)) {
            if (exponent & 1) power = mul(power, base);
        }
        return power;
    }
}

template <class T> DEVICE T max(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T min(T a, T b) { return a < b || a != a ? a : b; }

DEVICE f32 max(f32 a, f32 b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE f32 min(f32 a, f32 b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

template <class T> DEVICE T complement(T a) { return T(~a); }
DEVICE bool complement(bool a) { return !a; }

template <class T> DEVICE T shl(T a, T count) { return u64(count) < 8 * sizeof(T) ? T(Wrapping<T>(a) << count) : T(0); }

template <class T> DEVICE T shr(T a, T count) {
    constexpr int BITS = 8 * sizeof(T);
    return u64(count) < BITS ? T(a >> count) : is_signed<T> ? T(a >> (BITS - 1)) : T(0);
}

template <class T> DEVICE T sigmoid(T a) { return 1 / (1 + exp(-a)); }

template <class T> DEVICE T gelu(T a) { return a / 2 * (1 + erf(a * T(0.7071067811865476))); }
template <class T> DEVICE T gelu_tanh(T a) {
    return a / 2 * (1 + tanh(a * (T(0.7978845608028654) + T(0.7978845608028654 * 0.044715) * a * a)));
}

// In f32, CUDA's misses some whole results: it makes 9.000001 of 1e9.
template <class T> DEVICE T log10(T a) { return T(::log10(f64(a))); }

}  // namespace op
