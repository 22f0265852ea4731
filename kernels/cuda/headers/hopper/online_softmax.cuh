// The online softmax, cut to the fewest instructions: at Hopper's rate of products, it is what limits attention.
#pragma once
#include "streamed_fold.cuh"

constexpr f32 LOG2_E = 1.44269504f;

DEVICE f32 power_of_two(f32 exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}

// What score modifiers call in place of CUDA's functions. Each errs less than the rounding of Q and K does.
namespace for_bf16 {
DEVICE f32 tanh(f32 x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE f64 tanh(f64 x) { return ::tanh(x); }
}  // namespace for_bf16

namespace for_f16 {
DEVICE f32 tanh(f32 x) {
    f32 inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power_of_two(2 * LOG2_E * x)));
    // Near 0 the difference would cancel.
    return fabs(x) < 0.03f ? x - x * x * x * (1.0f / 3) : 1 - 2 * inverse;
}
DEVICE f64 tanh(f64 x) { return ::tanh(x); }
}  // namespace for_f16

// Turns scores into exp(scale * (score - origin)), with one multiply-add before each exponential. That rounds the
// origin's term by itself, which is harmless only while it is small. A warp with a large one subtracts first, as
// `softmax_weight` does.
template <int COUNT> DEVICE void exponentiate(f32 (&scores)[2][COUNT], const f32 (&origin)[2], f32 scale) {
    const f32 factor = scale * LOG2_E;
    f32 offset[2] = {origin[0] * factor, origin[1] * factor};
    if (__any_sync(WHOLE_WARP, fmaxf(fabs(offset[0]), fabs(offset[1])) > 128)) {
        EACH(2 * COUNT) scores[e % 2][e / 2] = op::sub(scores[e % 2][e / 2], origin[e % 2]);
        offset[0] = offset[1] = 0;
    }
    EACH(2 * COUNT) scores[e % 2][e / 2] = power_of_two(fmaf(scores[e % 2][e / 2], factor, -offset[e % 2]));
}

template <class S, int COUNT>
DEVICE Pack<f32, 2> absorb_softmax(Row<S> (&rows)[2], f32 (&scores)[2][COUNT], f32 scale) {
    Pack<f32, 2> shrink;
    f32 origin[2];
    UNROLL for (int i = 0; i < 2; ++i) {
        // Two chains, since a scheduler has no other warp in this phase to hide their latency.
        f32 peaks[2] = {rows[i].max, scores[i][0]};
        EACH(COUNT - 1) peaks[e % 2] = op::max(peaks[e % 2], scores[i][e + 1]);
        const f32 max = across_lanes(op::max(peaks[0], peaks[1]), 4, Max());
        origin[i] = softmax_origin(max);
        shrink[i] = softmax_weight(rows[i].max, origin[i], scale);
        rows[i].max = max, rows[i].sum *= shrink[i];
    }
    exponentiate(scores, origin, scale);
    EACH(2 * COUNT) rows[e % 2].sum += scores[e % 2][e / 2];
    return shrink;
}

// A fold's `absorb` for both of a lane's rows.
template <class S, int COUNT> DEVICE Pack<f32, 2> absorb(Row<S> (&rows)[2], f32 (&scores)[2][COUNT], f32 scale) {
    if constexpr (S::Fold::IS_SOFTMAX) return absorb_softmax(rows, scores, scale);
    else return {rows[0].absorb(scores[0], scale), rows[1].absorb(scores[1], scale)};
}
