// With too few queries to fill the GPU, several warps and blocks share the keys of each, and their results are merged
// in the same launch: first within each block, and then by the last block to arrive. The order is fixed.
#pragma once
#include "arrival.cuh"
#include "softmax.cuh"
#include "tile.cuh"

// What a share of the keys gives one query, for RUN neighbouring columns. The values are not yet normalised. The row's
// maximum and sum stay apart, since a maximum of the lowest f32 would swallow the sum's logarithm.
template <class T> struct Partial {
    static constexpr int RUN = 16 / sizeof(T);

    Row<T> row;
    Pack<T, RUN> values = {};

    DEVICE void absorb(const Partial& other, T scale) {
        const T max = op::max(row.max, other.row.max), origin = softmax_origin(max);
        const T own = softmax_weight(row.max, origin, scale), others = softmax_weight(other.row.max, origin, scale);
        row = {max, row.sum * own + other.row.sum * others};
        EACH(RUN) values[e] = values[e] * own + other.values[e] * others;
    }
};

// The partial results of a tile of queries, in shared memory or in the workspace. Each query has its values, and then
// its row's maximum and sum. `Tile::partial_bytes` in attention/tile.rs must agree.
template <class T, int QUERIES, int WIDTH> struct Partials {
    using Run = Pack<T, Partial<T>::RUN>;
    static constexpr int PITCH = WIDTH + Partial<T>::RUN, BYTES = QUERIES * PITCH * sizeof(T);

    T* start;

    DEVICE T* values(int query, int column) const { return start + query * PITCH + column; }
    DEVICE Run* run(int query, int column) const { return reinterpret_cast<Run*>(values(query, column)); }
    DEVICE Row<T>* row(int query) const { return reinterpret_cast<Row<T>*>(values(query, WIDTH)); }

    DEVICE Partial<T> read_shared(int query, int column) const {
        return {*row(query), load<T, Partial<T>::RUN>(values(query, column))};
    }

    DEVICE Partial<T> read_global(int query, int column) const {
        return {load_part(row(query)), load_part(run(query, column))};
    }

    DEVICE void write_global(int query, int column, const Partial<T>& partial) const {
        if (column == 0) store_part(row(query), partial.row);
        store_part(run(query, column), partial.values);
    }
};

// Merges `read(0)` to `read(count - 1)`. It reads AT_ONCE of them before it uses any, so that their latencies overlap.
template <int AT_ONCE, class T, class Read> DEVICE Partial<T> merge_partials(int count, T scale, Read read) {
    Partial<T> merged;
    ROLLED for (int first = 0; first < count; first += AT_ONCE) {
        Partial<T> parts[AT_ONCE];
        EACH(AT_ONCE) {
            if (first + e < count) parts[e] = read(first + e);
        }
        EACH(AT_ONCE) merged.absorb(parts[e], scale);
    }
    return merged;
}
