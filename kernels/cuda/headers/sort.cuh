// Sorting and top-k, as a merge sort that keeps only the first `count` of each run.
//
// A block sorts a tile of a long row, or several short rows, with a bitonic network. Each further launch merges the
// runs of a row, several into one. No two items are equal, so the result is stable and nothing depends on timing.
#pragma once
#include "fold.cuh"
#include "index.cuh"

// routine/sort.rs must agree.
constexpr int SORT_TILE = 1024, MERGED_RUNS = 8;

template <class T> using Key = Choose<sizeof(T) == 8, u64, u32>;

// An unsigned number that rises with x. The two zeros have the same one, and NaN has the greatest.
template <class T> DEVICE Key<T> key_of(T x) {
    constexpr Key<T> SIGN = Key<T>(1) << (8 * sizeof(Key<T>) - 1);
    if constexpr (is_half<T>) {
        return key_of(convert<f32>(x));
    } else if constexpr (is_float<T>) {
        const Key<T> bits = bit_cast<Key<T>>(x), magnitude = bits & ~SIGN;
        return x != x ? ~Key<T>(0) : bits == magnitude ? SIGN + magnitude : SIGN - magnitude;
    } else {
        return is_signed<T> ? Key<T>(x) ^ SIGN : Key<T>(x);
    }
}

template <class K> struct alignas(2 * sizeof(K)) Item {
    K position, key;

    // It comes after every element's item.
    static DEVICE Item last() { return {~K(0), ~K(0)}; }

    DEVICE bool operator<(const Item& other) const {
        if constexpr (sizeof(K) == 4) return bit_cast<u64>(*this) < bit_cast<u64>(other);
        else return key < other.key || (key == other.key && position < other.position);
    }
};

// Sorts one item from each thread along threadIdx.x, whose extent is a power of two. The whole block must call it.
template <class K> DEVICE Item<K> sort_across_x(Item<K> item) {
    // The exchanges alternate between two tables, so that each needs only one barrier.
    __shared__ Item<K> shown[2][SORT_TILE];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    int table = 0;
    ROLLED for (int size = 2; size <= blockDim.x; size *= 2) {
        const auto keep_one = [&](const Item<K> other, int distance) {
            const bool takes_lesser = !(threadIdx.x & distance) == !(threadIdx.x & size);
            if ((other < item) == takes_lesser) item = other;
        };
        ROLLED for (int distance = size / 2; distance >= 32; distance /= 2, table ^= 1) {
            shown[table][thread] = item;
            __syncthreads();
            keep_one(shown[table][thread ^ distance], distance);
        }
        UNROLL for (int distance = 16; distance > 0; distance /= 2) {
            if (distance >= size) continue;
            const auto exchange = [=](u32 word) { return __shfl_xor_sync(WHOLE_WARP, word, distance); };
            keep_one(shuffle_words(item, exchange), distance);
        }
    }
    return item;
}

// The rows of a sort, whose elements are of type T.
template <class T> struct SortedRows {
    using Sorted = Item<Key<T>>;

    i64 rows;
    u32 columns, count;
    i64* positions;
    void* workspace;

    // Where a round of merging finds a row's runs. The rounds alternate between two halves of the workspace.
    DEVICE Sorted* runs_of(i64 row, int round) const {
        const i64 pitch = i64(tiles_in(columns, SORT_TILE)) * least<u32>(count, SORT_TILE);
        return static_cast<Sorted*>(workspace) + (round % 2 * rows + row) * pitch;
    }

    DEVICE void sort_tile(const T* input, bool is_descending) const {
        int block = blockIdx.x;
        const u32 tile = take_digit(block, tiles_in(columns, SORT_TILE)), column = tile * SORT_TILE + threadIdx.x;
        const i64 row = i64(block) * blockDim.y + threadIdx.y;
        const bool is_inside = row < rows && column < columns;
        Sorted item = Sorted::last();
        if (is_inside) {
            const Key<T> key = key_of(input[row * columns + column]);
            item = {column, is_descending ? ~key : key};
        }
        item = sort_across_x(item);
        if (!is_inside || threadIdx.x >= count) return;
        if (columns <= SORT_TILE) positions[row * count + threadIdx.x] = item.position;
        else runs_of(row, 0)[tile * least<u32>(count, SORT_TILE) + threadIdx.x] = item;
    }

    // Each thread takes an item, and counts those that come before it by a binary search in each run of its group.
    DEVICE void merge_runs(int round) const {
        u32 span = SORT_TILE;
        for (int earlier = 0; earlier < round; ++earlier) span *= MERGED_RUNS;
        const u32 longest = least(count, span), runs = (columns - 1) / span + 1;
        const auto length_of = [&](u32 run) { return run < runs ? least(longest, columns - run * span) : 0; };
        const u32 items = (runs - 1) * longest + length_of(runs - 1);

        int row = blockIdx.x;
        const u32 own = take_digit(row, tiles_in(items, blockDim.x)) * blockDim.x + threadIdx.x;
        if (own >= items) return;
        const Sorted* const from = runs_of(row, round);
        const Sorted item = from[own];
        const u32 group = own / longest / MERGED_RUNS, first = group * MERGED_RUNS;

        // The searches go in step, so that their loads overlap.
        u32 lengths[MERGED_RUNS], before[MERGED_RUNS] = {};
        EACH(MERGED_RUNS) lengths[e] = length_of(first + e);
        ROLLED for (u32 stride = 1u << (31 - __clz(longest)); stride > 0; stride /= 2) {
            Sorted probes[MERGED_RUNS];
            EACH(MERGED_RUNS) {
                const u32 at = before[e] + stride - 1;
                probes[e] = Sorted::last();
                if (at < lengths[e]) probes[e] = from[(first + e) * longest + at];
            }
            EACH(MERGED_RUNS) before[e] += probes[e] < item ? stride : 0;
        }
        u32 rank = 0;
        EACH(MERGED_RUNS) rank += before[e];
        if (rank >= count) return;
        if (runs <= MERGED_RUNS) positions[i64(row) * count + rank] = item.position;
        else runs_of(row, round + 1)[group * least(count, span * MERGED_RUNS) + rank] = item;
    }
};
