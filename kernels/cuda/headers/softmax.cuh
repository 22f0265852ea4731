// The weights of an online softmax.
#pragma once
#include "func.cuh"

// exp(scale * (score - max)). The difference comes first: the lowest f32 times log2(e) would overflow, and a row
// masked by it throughout must come out uniform. This order also keeps huge scores exact.
template <class T> DEVICE T softmax_weight(T score, T max, T scale) {
    if constexpr (is_same<T, f32>) {
        f32 weight;
        asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"(op::sub(score, max) * (scale * 1.44269504f)));
        return weight;
    } else {
        return exp(op::sub(score, max) * scale);
    }
}

// What to measure scores from. While all are -inf that is 0, so that their weights are 0 and not NaN.
template <class T> DEVICE T softmax_origin(T max) { return max == -infinity<T>() ? T(0) : max; }
