// Folds: over one thread's values, across the threads that share a row, and into memory.
#pragma once
#include "approximate.cuh"

constexpr u32 WHOLE_WARP = 0xffffffff;

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return op::add(a, b); }
};
struct Product {
    template <class T> DEVICE T operator()(T a, T b) const { return op::mul(a, b); }
};
struct Max {
    template <class T> DEVICE T operator()(T a, T b) const { return op::max(a, b); }
};
struct Min {
    template <class T> DEVICE T operator()(T a, T b) const { return op::min(a, b); }
};

// exp(x - max), for a sum that holds a 1. The cheap form loses precision only in terms that are too small to count.
DEVICE f32 term_of_sum_exp(f32 x, f32 max) { return approx::power_of_two(op::sub(x, max) * approx::LOG2_E); }
DEVICE f64 term_of_sum_exp(f64 x, f64 max) { return exp(op::sub(x, max)); }

// A maximum and the sum of exp(x - maximum), found in one pass. A single x is {x, 1}.
template <class T> struct Peak {
    T max, sum;

    // Rescales the sum once for a whole run.
    template <int N> DEVICE void absorb(const Pack<T, N>& run) {
        const T before = max;
        EACH(N) max = op::max(max, run[e]);
        // Under an infinite maximum the sum is not used, but a finite one may still follow -inf.
        const T origin = max == -infinity<T>() ? T(0) : max;
        T more = 0;
        EACH(N) more += term_of_sum_exp(run[e], origin);
        sum = sum * term_of_sum_exp(before, origin) + more;
    }
};

struct Online {
    template <class T> DEVICE Peak<T> operator()(Peak<T> a, Peak<T> b) const {
        // Equal infinities have no difference.
        const T ratio = a.max == b.max ? T(1) : exp(-fabs(op::sub(a.max, b.max)));
        return {op::max(a.max, b.max), a.max < b.max ? a.sum * ratio + b.sum : b.sum * ratio + a.sum};
    }
};

// The plan's `SumExp`, which is 0 under a maximum of -inf and 1 under +inf.
template <class T> DEVICE T sum_exp(T max, T sum) { return fabs(max) == infinity<T>() ? T(max > 0) : sum; }

// Moves any value between lanes, a 32-bit word at a time.
template <class T, class Shuffle> DEVICE T shuffle_words(T value, Shuffle shuffle) {
    Pack<u32, (sizeof(T) + 3) / 4> words = {};
    memcpy(&words, &value, sizeof(T));
    EACH(int(sizeof(words) / 4)) words[e] = shuffle(words[e]);
    memcpy(&value, &words, sizeof(T));
    return value;
}

// Folds within each aligned group of `lanes`, a power of two. The whole warp must call it, and all get the result.
template <class T, class Fold> DEVICE T across_lanes(T value, int lanes, Fold fold) {
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        if (distance >= lanes) continue;
        value =
            fold(value, shuffle_words(value, [=](u32 word) { return __shfl_xor_sync(WHOLE_WARP, word, distance); }));
    }
    return value;
}

// The running fold from the first lane to each. The whole warp must call it.
template <class T, class Fold> DEVICE T scan_warp(T value, Fold fold) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const T earlier = shuffle_words(value, [=](u32 word) { return __shfl_up_sync(WHOLE_WARP, word, distance); });
        if (threadIdx.x % 32 >= distance) value = fold(earlier, value);
    }
    return value;
}

// Folds along threadIdx.x, whose extent `team` is a power of two. If that is several warps, the whole block must
// call it.
template <class T, class Fold> DEVICE T across_x(T value, int team, Fold fold) {
    value = across_lanes(value, least(team, 32), fold);
    if (team <= 32) return value;
    __shared__ T of_warp[32];
    if (threadIdx.x % 32 == 0) of_warp[(threadIdx.y * team + threadIdx.x) / 32] = value;
    __syncthreads();
    value = of_warp[threadIdx.y * (team / 32) + (threadIdx.x & (team / 32 - 1))];
    __syncthreads();
    return across_lanes(value, team / 32, fold);
}

// Folds along threadIdx.y, whose extent is `team`.
template <int THREADS, class T, class Fold> DEVICE T across_y(T value, int team, Fold fold) {
    if (team == 1) return value;
    __shared__ T of_thread[THREADS];
    of_thread[threadIdx.y * blockDim.x + threadIdx.x] = value;
    __syncthreads();
    value = of_thread[threadIdx.x];
    ROLLED for (int member = 1; member < team; ++member) {
        value = fold(value, of_thread[member * blockDim.x + threadIdx.x]);
    }
    __syncthreads();
    return value;
}

// Folds a value into memory that other threads may be folding into. There is no atomic on single bytes, so
// those are left to scatter.cuh, which gives each address one thread.
template <class Stored, class T, class Fold> DEVICE void fold_into(Stored* to, T value, Fold fold) {
    using Word = Bits<sizeof(Stored)>;
    if constexpr (sizeof(Stored) == 1) {
        *to = convert<Stored>(fold(convert<T>(*to), value));
    } else if constexpr (is_same<Fold, Sum> && sizeof(Stored) >= 4) {
        using Added = Choose<is_float<Stored>, Stored, Word>;
        atomicAdd(reinterpret_cast<Added*>(to), Added(value));
    } else {
        // A first guess that is wrong only fetches what is there.
        for (Word expected = 0;;) {
            const Stored folded = convert<Stored>(fold(convert<T>(bit_cast<Stored>(expected)), value));
            const Word found = atomicCAS(reinterpret_cast<Word*>(to), expected, bit_cast<Word>(folded));
            if (found == expected) return;
            expected = found;
        }
    }
}
