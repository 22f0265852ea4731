// Lets the last of several blocks finish a sum that they share, within one launch and in a fixed order.
//
// Each leaves its part in the workspace and then counts its arrival. The one that finds all the others counted reads
// every part, its own too, in the order of their numbers, so the result does not depend on which block was last. No
// block waits for another. The step's `counters` are zero when a launch starts, and the last arrival zeroes its own.
#pragma once
#include "fold.cuh"
#include "index.cuh"

// How many counters a step has. `COUNTERS` in source.rs must agree.
constexpr int COUNTERS = 1 << 16;

// Releases what its team wrote before the team's last barrier, and acquires what the earlier arrivals released.
DEVICE bool count_arrival(u32* counter, int arrivals) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(__cvta_generic_to_global(counter)), "r"(arrivals - 1)
                 : "memory");
    return earlier == arrivals - 1;
}

// The threads that arrive as one. All of them must call `is_last`, and all get the same answer.
struct WholeBlock {
    static DEVICE int size() { return blockDim.x * blockDim.y; }
    static DEVICE int member() { return threadIdx.y * blockDim.x + threadIdx.x; }

    static DEVICE bool is_last(u32* counter, int arrivals) {
        __syncthreads();
        return __syncthreads_or(member() == 0 && count_arrival(counter, arrivals));
    }
};

struct WholeWarp {
    static DEVICE int size() { return 32; }
    static DEVICE int member() { return threadIdx.x % 32; }

    static DEVICE bool is_last(u32* counter, int arrivals) {
        __syncwarp();
        const bool is_last = __any_sync(WHOLE_WARP, member() == 0 && count_arrival(counter, arrivals));
        // A vote orders no memory.
        __syncwarp();
        return is_last;
    }
};

// Parts go straight to L2 and come straight from it. A T has a multiple of 4 bytes, and moves 16 at a time if it can,
// so it must then be aligned to 16.
template <class T> DEVICE void store_part(T* to, const T& part) {
    const auto words = bit_cast<Pack<u32, sizeof(T) / 4>>(part);
    constexpr int AT_ONCE = sizeof(T) % 16 == 0 ? 4 : 1;
    UNROLL for (int w = 0; w < sizeof(T) / 4; w += AT_ONCE) {
        const u64 address = __cvta_generic_to_global(to) + 4 * w;
        if constexpr (AT_ONCE == 4) {
            asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[w]),
                         "r"(words[w + 1]), "r"(words[w + 2]), "r"(words[w + 3]));
        } else {
            asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(address), "r"(words[w]));
        }
    }
}

template <class T> DEVICE T load_part(const T* from) {
    Pack<u32, sizeof(T) / 4> words;
    constexpr int AT_ONCE = sizeof(T) % 16 == 0 ? 4 : 1;
    UNROLL for (int w = 0; w < sizeof(T) / 4; w += AT_ONCE) {
        const u64 address = __cvta_generic_to_global(from) + 4 * w;
        if constexpr (AT_ONCE == 4) {
            asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[w]), "=r"(words[w + 1]), "=r"(words[w + 2]), "=r"(words[w + 3])
                         : "l"(address));
        } else {
            asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(words[w]) : "l"(address));
        }
    }
    return bit_cast<T>(words);
}

// One team adds up at most this many parts. More are added as a tree, since a multiprocessor reads them slowly.
constexpr int FAN_IN = 8;

// Adds up the sums of `step.splits` teams that share the depth of one product, of which the caller is number `split`.
// It is true in the one team that is left with the whole. `sum(n)` is a reference to the nth of a thread's COUNT sums,
// which must fill whole 16-byte words.
//
// `slot` numbers the products that are shared in this way. Each takes `splits` counters, and room for `splits` times
// its team's sums from the start of the workspace.
template <class Team, class T, int COUNT, class Step, class Sum>
DEVICE bool add_splits(const Step& step, int slot, int split, Sum sum) {
    constexpr int RUN = 16 / sizeof(T), RUNS = COUNT / RUN;
    static_assert(COUNT % RUN == 0);
    const int splits = step.splits;
    const auto part = [&](int split) {
        return static_cast<Pack<T, RUN>*>(step.workspace) + i64(slot * splits + split) * RUNS * Team::size() +
               Team::member();
    };
    // At each level the parts are `spacing` apart, and the sum of a group takes the place of its first part.
    ROLLED for (int spacing = 1; spacing < splits; spacing *= FAN_IN) {
        const int first = split - modulo(split, spacing * FAN_IN);
        const int count = least(tiles_in(splits - first, spacing), FAN_IN);
        if (count == 1) continue;
        UNROLL for (int run = 0; run < RUNS; ++run) {
            Pack<T, RUN> own;
            EACH(RUN) own[e] = sum(run * RUN + e);
            store_part(part(split) + run * Team::size(), own);
        }
        // No two groups have the same second part, so its number serves for their counter.
        if (!Team::is_last(step.counters + slot * splits + first + spacing, count)) return false;
        EACH(COUNT) sum(e) = 0;
        constexpr int UNROLLED = RUNS <= 2 ? FAN_IN : RUNS <= 8 ? 2 : 1;
#pragma unroll UNROLLED
        for (int n = 0; n < count; ++n) {
            UNROLL for (int run = 0; run < RUNS; ++run) {
                const auto more = load_part(part(first + n * spacing) + run * Team::size());
                EACH(RUN) sum(run * RUN + e) = op::add(sum(run * RUN + e), more[e]);
            }
        }
        split = first;
    }
    return true;
}
