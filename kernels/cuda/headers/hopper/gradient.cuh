// What the two kernels of a fold's gradient share. Each recomputes a tile of weights P, which in a softmax needs the
// forward pass's statistics, and turns the gradient of P into that of the products. With no values there is no such
// gradient, and the slope is all of theirs.
//
// The step gives what hopper/attention.cuh asks for, without the epilogue and the results for rows, and:
//   O                                             the operand that is the output's gradient
//   row_max(), row_log_sum(), row_dot()           of a batch and a query; 0 where the fold has none
//   gain(), SLOPES, slope()                       the score's derivative: a constant, times a modifier if SLOPES
#pragma once
#include "hopper/drain.cuh"
#include "hopper/online_softmax.cuh"
#include "hopper/tile_scheduler.cuh"
#include "probability.cuh"

// All that a query's probabilities and their gradients depend on.
struct QueryStats {
    f32 max, log_sum, dot;
    Span band;

    // A query past the end sees no key.
    template <class S> static DEVICE QueryStats of(const S& step, int batch, int query) {
        const int last = least(query, step.queries() - 1);
        QueryStats stats = {step.row_max(batch, last), step.row_log_sum(batch, last), step.row_dot(batch, last),
                            step.band(batch, last)};
        const bool is_nan = !(fabs(stats.max) < infinity<f32>());
        if (is_cleared<S::CLEARED>(stats.max) || query != last) stats.band = {0, 0};
        if (is_nan) stats.max -= stats.max;
        if (is_nan || query != last) stats.dot = 0;
        return stats;
    }

    // Whether both statistics may be rounded into one `offset`; see `exponentiate`.
    DEVICE bool is_moderate() const { return fabs(max) <= 128; }
    DEVICE f32 offset() const { return -(max + log_sum) * LOG2_E; }
};

template <class S> constexpr bool has_probabilities = S::VALUES && S::Fold::IS_SOFTMAX;

// A weight, and its derivative by the product.
struct Weight {
    f32 plain, sloped;

    // For the folds whose weight is the score itself, or that have none.
    template <class S> static DEVICE Weight bare(const S& step, int batch, int query, int key, f32 product) {
        const f32 score = step.score(batch, query, key, splat<1>(product));
        if constexpr (S::SLOPES) return {score, step.slope(batch, query, key, splat<1>(product))};
        else return {score, 1};
    }

    // A score with no weight passes no gradient on, even where its slope is not finite.
    template <class S> static DEVICE Weight of(const S& step, int batch, int query, int key, f32 product, f32 weight) {
        if constexpr (S::SLOPES) return {weight, chained(weight, step.slope(batch, query, key, splat<1>(product)))};
        else return {weight, weight};
    }

    // For a moderate query whose band holds the key.
    template <class S> static DEVICE Weight fast(const S& step, int batch, int query, int key, f32 product, f32 offset) {
        if constexpr (!has_probabilities<S>) return bare(step, batch, query, key, product);
        const f32 score = step.score(batch, query, key, splat<1>(product));
        const f32 weight = power_of_two(fmaf(score, step.scale() * LOG2_E, offset));
        return of(step, batch, query, key, product, weight);
    }

    // For any query and key, even past the end.
    template <class S>
    static DEVICE Weight general(const S& step, int batch, int query, int key, f32 product, const QueryStats& stats) {
        const bool seen = stats.band.holds(key);
        query = least(query, step.queries() - 1), key = least(key, step.keys() - 1);
        if constexpr (!has_probabilities<S>) {
            const Weight weight = bare(step, batch, query, key, product);
            return seen ? weight : Weight{};
        }
        const f32 score = __fmul_rn(step.score(batch, query, key, splat<1>(product)), step.scale());
        // A huge score that the forward pass rounded otherwise must not give a probability above 1.
        const f32 exponent = op::sub(op::min(op::sub(score, stats.max), 0.0f), stats.log_sum);
        return of(step, batch, query, key, product, seen ? power_of_two(exponent * LOG2_E) : 0);
    }
};

// The gradient of a product, from that of its weight. A probability has already cleared a slope that is not finite.
template <class S> DEVICE f32 product_gradient(f32 sloped, f32 of_weight) {
    return S::SLOPES && !has_probabilities<S> ? chained(of_weight, sloped) : sloped * of_weight;
}

template <class S> DEVICE f32 dropout_or_one(const S& step, int batch, int query, int key) {
    if constexpr (S::DROPS) return step.dropout(batch, least(query, step.queries() - 1), least(key, step.keys() - 1));
    else return 1;
}
