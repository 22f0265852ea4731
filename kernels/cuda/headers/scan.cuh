// An inclusive running fold along each row. Where `step.splits` blocks share a row, an earlier launch leaves the total
// of each one's share in the workspace. So no block waits for another, and the order of the fold is fixed.
//
// A step has the types `Total` and `Fold`, and `identity()`, `columns()`, `read(at)` and `write(at, total)`.
#pragma once
#include "fold.cuh"
#include "index.cuh"

// The elements that a block takes.
struct Share {
    int split;
    i64 start, end;

    DEVICE Share(i64 columns, int splits) {
        int row = blockIdx.x;
        split = take_digit(row, splits);
        const i64 length = quotient(columns + 32 * splits - 1, 32 * splits) * 32;
        start = row * columns + split * length;
        end = least(start + length, (row + 1) * columns);
    }
};

template <class Step> DEVICE void fold_share(const Step& step) {
    using T = typename Step::Total;
    const typename Step::Fold fold{};
    const Share share(step.columns(), step.splits);
    T total = step.identity();
    for (i64 at = share.start + threadIdx.x; at < share.end; at += blockDim.x) total = fold(total, step.read(at));
    total = across_x(total, blockDim.x, fold);
    if (threadIdx.x == 0) static_cast<T*>(step.workspace)[blockIdx.x] = total;
}

// The block takes its share a piece at a time, and carries the total so far. It has a thread for each split, at least.
template <class Step> DEVICE void scan_share(const Step& step) {
    using T = typename Step::Total;
    __shared__ T of_warp[32];
    const typename Step::Fold fold{};
    const Share share(step.columns(), step.splits);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const T identity = step.identity();
    T carried = identity;
    if (share.split > 0) {
        const T* const totals = static_cast<const T*>(step.workspace) + (blockIdx.x - share.split);
        carried = across_x(threadIdx.x < share.split ? totals[threadIdx.x] : identity, blockDim.x, fold);
    }
    for (i64 first = share.start; first < share.end; first += blockDim.x) {
        const i64 at = first + threadIdx.x;
        const T in_warp = scan_warp(at < share.end ? step.read(at) : identity, fold);
        if (lane == 31) of_warp[warp] = in_warp;
        __syncthreads();
        const T totals = scan_warp(lane < warps ? of_warp[lane] : identity, fold);
        __syncthreads();
        const auto up_to = [=](int last) {
            return shuffle_words(totals, [=](u32 word) { return __shfl_sync(WHOLE_WARP, word, last); });
        };
        const T before = warp == 0 ? carried : fold(carried, up_to(warp - 1));
        if (at < share.end) step.write(at, fold(before, in_warp));
        carried = fold(carried, up_to(31));
    }
}

// Writes one flag's part of a compaction, given how many are set up to and with it. The flags that are clear write the
// zeros, from the end backwards.
DEVICE void compact_flag(i32* result, int flags, int at, bool is_set, int set_so_far) {
    result[is_set ? set_so_far - 1 : flags - 1 - (at - set_so_far)] = is_set ? at : 0;
    if (at == flags - 1) result[flags] = set_so_far;
}
