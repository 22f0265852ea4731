// The online softmax of attention. Scores are held before their last constant factor, the step's `scale()`.
#pragma once
#include "fold.cuh"
#include "probability.cuh"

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

// A row's greatest score and the sum of its weights. A NaN or +inf score makes the sum NaN.
template <class T> struct Row {
    T max = -infinity<T>(), sum = 0;

    // Takes in a quad's scores and turns them into weights. Gives the factor that earlier weights shrink by.
    // Each lane keeps its own part of the sum until `complete`.
    template <int COUNT> DEVICE T absorb(T (&scores)[COUNT], T scale) {
        const T before = max;
        EACH(COUNT) max = op::max(max, scores[e]);
        max = across_lanes(max, 4, Max());
        const T origin = softmax_origin(max), shrink = softmax_weight(before, origin, scale);
        sum *= shrink;
        EACH(COUNT) sum += scores[e] = softmax_weight(scores[e], origin, scale);
        return shrink;
    }

    DEVICE void complete() { sum = across_lanes(sum, 4, Sum()); }

    // Where the softmax is NaN, the sum is 0 or NaN, and this gives NaN unless the row is cleared.
    template <ClearedRows CLEARED> DEVICE T normalise(T weighted) const {
        return is_cleared<CLEARED>(max) ? T(0) : weighted * (1 / sum);
    }

    DEVICE T log_sum() const { return max == infinity<T>() ? T(0) : log(sum); }
};
