// The states of linear attention. A state's columns are independent, so a block takes 32 of them through all chunks,
// with a lane for each. It reads each state back from the result, and keeps a chunk's updates in shared memory.
#pragma once
#include "index.cuh"

template <class Step> DEVICE void carry_states(const Step& step) {
    constexpr int TOKENS = Step::TOKENS, DEPTH = Step::DEPTH, WIDTH = Step::WIDTH, WARPS = Step::WARPS;
    // A warp reads so much of a key at once, and updates so many tokens at once.
    constexpr int VECTOR = DEPTH % 4 == 0 ? 4 : 1, GROUP = TOKENS % 4 == 0 ? 4 : 1;
    __shared__ f32 updates[TOKENS][32];
    int head = blockIdx.x;
    const int lane = threadIdx.x, warp = threadIdx.y, column = take_digit(head, tiles_in(WIDTH, 32)) * 32 + lane;
    const bool is_inside = column < WIDTH;

    f32* state = step.result() + i64(head) * (step.chunks() + 1) * DEPTH * WIDTH + column;
    for (int k = warp; k < DEPTH && is_inside; k += WARPS) {
        state[k * WIDTH] = step.initial()[(i64(head) * DEPTH + k) * WIDTH + column];
    }
    ROLLED for (int n = 0; n < step.chunks(); ++n, state += DEPTH * WIDTH) {
        const i64 chunk = i64(head) * step.chunks() + n;
        __syncthreads();
        ROLLED for (int first = warp * GROUP; first < TOKENS && is_inside; first += WARPS * GROUP) {
            const i64 token = chunk * TOKENS + first;
            f32 sums[GROUP];
            EACH(GROUP) sums[e] = step.values()[(token + e) * WIDTH + column];
            if constexpr (Step::RECALLS) {
#pragma unroll 4
                for (int k = 0; k < DEPTH; k += VECTOR) {
                    f32 held[VECTOR];
                    EACH(VECTOR) held[e] = state[(k + e) * WIDTH];
                    UNROLL for (int t = 0; t < GROUP; ++t) {
                        const auto factors = load<f32, VECTOR>(step.recall() + (token + t) * DEPTH + k);
                        EACH(VECTOR) sums[t] += factors[e] * held[e];
                    }
                }
            }
            EACH(GROUP) updates[first + e][lane] = sums[e];
        }
        __syncthreads();
        ROLLED for (int k = warp * VECTOR; k < DEPTH && is_inside; k += WARPS * VECTOR) {
            f32 sums[VECTOR];
            EACH(VECTOR) sums[e] = state[(k + e) * WIDTH] * step.decays()[chunk * DEPTH + k + e];
#pragma unroll 8
            for (int t = 0; t < TOKENS; ++t) {
                const auto key = load<f32, VECTOR>(step.keys() + (chunk * TOKENS + t) * DEPTH + k);
                EACH(VECTOR) sums[e] += key[e] * updates[t][lane];
            }
            EACH(VECTOR) state[(DEPTH + k + e) * WIDTH] = sums[e];
        }
    }
}
