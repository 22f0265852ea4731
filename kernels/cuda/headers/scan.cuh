// An inclusive running fold, with a block for each row.
#pragma once
#include "fold.cuh"

template <class T, class Fold> DEVICE T scan_warp(T value, Fold fold) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const T earlier = shuffle_words(value, [=](u32 word) { return __shfl_up_sync(WHOLE_WARP, word, distance); });
        if (threadIdx.x % 32 >= distance) value = fold(earlier, value);
    }
    return value;
}

// The block takes the row a piece at a time, and carries the total so far.
template <class T, class In, class Out, class Fold>
DEVICE void scan_row(const In* input, Out* output, i64 columns, T identity, Fold fold) {
    __shared__ T of_warp[32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const i64 row = blockIdx.x * columns;
    T carried = identity;
    for (i64 first = 0; first < columns; first += blockDim.x) {
        const i64 column = first + threadIdx.x;
        const T in_warp = scan_warp(column < columns ? convert<T>(input[row + column]) : identity, fold);
        if (lane == 31) of_warp[warp] = in_warp;
        __syncthreads();
        const T totals = scan_warp(lane < warps ? of_warp[lane] : identity, fold);
        __syncthreads();
        const auto up_to = [=](int last) {
            return shuffle_words(totals, [=](u32 word) { return __shfl_sync(WHOLE_WARP, word, last); });
        };
        const T before = warp == 0 ? carried : fold(carried, up_to(warp - 1));
        if (column < columns) output[row + column] = convert<Out>(fold(before, in_warp));
        carried = fold(carried, up_to(31));
    }
}
