// Greedy non-maximum suppression, with a block for each class of each image. The block takes the boxes in order of
// their scores, one for each thread, and stops at the threshold. No table of overlaps is stored.
#pragma once
#include "fold.cuh"

// routine/suppression.rs must agree.
constexpr int SUPPRESSION_THREADS = 256;

struct alignas(16) Box {
    f32 top, left, bottom, right;

    DEVICE f32 area() const { return __fmul_rn(bottom - top, right - left); }

    // No product is fused with a sum, so that a box at the threshold fares as it does on the CPU.
    DEVICE bool covers(const Box& other, f32 most_overlap) const {
        const Box shared{fmaxf(top, other.top), fmaxf(left, other.left), fminf(bottom, other.bottom),
                         fminf(right, other.right)};
        return shared.top < shared.bottom && shared.left < shared.right &&
               __fdiv_rn(shared.area(), area() + other.area() - shared.area()) > most_overlap;
    }
};

DEVICE void suppress_class(const f32* scores, const f32* corners, const f32* thresholds, const i64* limit,
                           const i64* order, i32* kept, int classes, int boxes, int capacity) {
    constexpr int THREADS = SUPPRESSION_THREADS, WARPS = THREADS / 32;
    __shared__ Box shown[THREADS];
    __shared__ u32 survivors[WARPS];
    const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
    const i64 row = blockIdx.x, image = blockIdx.x / classes;
    scores += row * boxes, order += row * boxes, kept += row * capacity;
    const auto box_at = [=](int position) {
        return bit_cast<Box>(load<f32, 4, 1>(corners + 4 * (image * boxes + position)));
    };
    const f32 most_overlap = thresholds[0], threshold = thresholds[1];
    const int most = least<i64>(greatest<i64>(*limit, 0), capacity);

    int count = 0;
    for (int first = 0; first < boxes && count < most; first += THREADS) {
        const bool is_inside = first + thread < boxes;
        const int position = is_inside ? order[first + thread] : 0;
        const f32 score = scores[position];
        bool is_alive = is_inside && (score > threshold || threshold != threshold);
        // NaNs come first, so boxes that pass may yet follow them.
        if (!__syncthreads_or(is_alive || (is_inside && score != score))) break;
        const Box own = box_at(position);

        for (int earlier = 0; earlier < count; earlier += THREADS) {
            const int some = least(count - earlier, THREADS);
            if (thread < some) shown[thread] = box_at(kept[earlier + thread]);
            __syncthreads();
            for (int n = 0; n < some && is_alive; ++n) is_alive = !shown[n].covers(own, most_overlap);
            __syncthreads();
        }
        shown[thread] = own;
        __syncthreads();

        // Each warp in turn settles its own boxes, and the later warps then face its survivors.
        ROLLED for (int turn = 0; turn < WARPS; ++turn) {
            const Box* const of_turn = shown + 32 * turn;
            if (warp == turn) {
                u32 alive = __ballot_sync(WHOLE_WARP, is_alive);
                for (u32 unsettled = alive; unsettled != 0;) {
                    const int best = __ffs(unsettled) - 1;
                    if (is_alive && lane > best) is_alive = !of_turn[best].covers(own, most_overlap);
                    alive = __ballot_sync(WHOLE_WARP, is_alive);
                    unsettled = alive & (~1u << best);
                }
                const int slot = count + __popc(alive & ((1u << lane) - 1));
                if (is_alive && slot < most) kept[slot] = position;
                if (lane == 0) survivors[turn] = alive;
            }
            __syncthreads();
            count += __popc(survivors[turn]);
            for (u32 left = survivors[turn]; warp > turn && left != 0 && is_alive; left &= left - 1) {
                is_alive = !of_turn[__ffs(left) - 1].covers(own, most_overlap);
            }
        }
    }
    for (int slot = least(count, most) + thread; slot < capacity; slot += THREADS) kept[slot] = -1;
}
