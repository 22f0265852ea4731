// Recomputes the probabilities of softmax attention from the statistics that its forward pass kept.
#pragma once
#include "func.cuh"

// The rows that give zeros where their softmax is NaN: none, those whose scores are all -inf, or all of them.
enum class ClearedRows { None, Empty, Nan };

template <ClearedRows CLEARED, class T> DEVICE bool is_cleared(T max) {
    if constexpr (CLEARED == ClearedRows::Nan) return !(fabs(max) < infinity<T>());
    else return CLEARED == ClearedRows::Empty && max == -infinity<T>();
}

// What a gradient needs to know of a query. It is read from shared memory as one vector.
template <class T> struct alignas(16) Statistics {
    // Exponents are in base 2 for f32.
    static constexpr T BASE = is_same<T, f32> ? 1.44269504f : 1;

    T max, log_sum, dot;
    // The greatest exponent, which replaces a NaN one: 0 as a rule, -inf in a row of zeros, and NaN in a row of NaN.
    // It also stops a score that another kernel rounded otherwise from giving a probability above 1.
    T ceiling;

    static DEVICE Statistics of_zeros() { return {0, 0, 0, -infinity<T>()}; }

    template <ClearedRows CLEARED> static DEVICE Statistics of(T max, T log_sum, T dot) {
        if (fabs(max) < infinity<T>()) return {max, log_sum * BASE, dot, 0};
        const T nan = T(__int_as_float(0x7fffffff));
        return is_cleared<CLEARED>(max) ? of_zeros() : Statistics{nan, nan, dot, nan};
    }

    // The score is rounded as the maximum was, and the difference comes first, as in `softmax_weight`.
    DEVICE T probability(T score, T scale) const {
        if constexpr (is_same<T, f32>) {
            const f32 exponent = fminf(fmaf(op::sub(__fmul_rn(score, scale), max), BASE, -log_sum), ceiling);
            f32 weight;
            asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"(exponent));
            return weight;
        } else {
            return exp(fmin(op::sub(__dmul_rn(score, scale), max) - log_sum, ceiling));
        }
    }
};

// A score with no gradient passes none on, even where its slope is not finite.
template <class T> DEVICE T chained(T grad, T slope) { return grad == 0 ? T(0) : grad * slope; }
