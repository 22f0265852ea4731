// With too few queries to fill the GPU, several warps and blocks share the keys of each, and their results are merged
// in the same launch: first within each block, and then by the last block to arrive. The order is fixed.
#pragma once
#include "arrival.cuh"
#include "streamed_fold.cuh"
#include "tile.cuh"

// What a share of the keys gives one query, for RUN neighbouring columns. The values are not yet normalised. The row's
// maximum and sum stay apart, since a maximum of the lowest f32 would swallow the sum's logarithm.
template <class S> struct Partial {
    using T = typename S::Math::Sum;
    static constexpr int RUN = 16 / sizeof(T);

    Row<S> row;
    Pack<T, RUN> values = {};

    DEVICE void absorb(const Partial& other, T scale) {
        const Pack<T, 2> factors = row.merge(other.row, scale);
        EACH(RUN) values[e] = values[e] * factors[0] + other.values[e] * factors[1];
    }
};

// The partial results of a tile of queries, in shared memory or in the workspace. Each query has its values, and then
// its row. `Tile::partial_bytes` in attention/tile.rs must agree.
template <class S> struct Partials {
    using T = typename S::Math::Sum;
    using Run = Pack<T, Partial<S>::RUN>;
    static constexpr int ROW_RUNS = (sizeof(Row<S>) + 15) / 16, PITCH = S::WIDTH + ROW_RUNS * Partial<S>::RUN;
    static constexpr int BYTES = S::QUERIES * PITCH * sizeof(T);

    T* start;

    DEVICE T* values(int query, int column) const { return start + query * PITCH + column; }
    DEVICE Run* run(int query, int column) const { return reinterpret_cast<Run*>(values(query, column)); }
    DEVICE Row<S>* row(int query) const { return reinterpret_cast<Row<S>*>(values(query, S::WIDTH)); }

    // It fills whole runs, since the compiler may read them whole.
    DEVICE void write_shared(int query, const Row<S>& own) const {
        Pack<Run, ROW_RUNS> padded = {};
        memcpy(&padded, &own, sizeof(own));
        EACH(ROW_RUNS) run(query, S::WIDTH)[e] = padded[e];
    }

    DEVICE Partial<S> read_shared(int query, int column) const {
        return {*row(query), load<T, Partial<S>::RUN>(values(query, column))};
    }

    DEVICE Partial<S> read_global(int query, int column) const {
        return {load_part(row(query)), load_part(run(query, column))};
    }

    DEVICE void write_global(int query, int column, const Partial<S>& partial) const {
        if (column == 0) store_part(row(query), partial.row);
        store_part(run(query, column), partial.values);
    }
};

// Merges `read(0)` to `read(count - 1)`. It reads AT_ONCE of them before it uses any, so that their latencies overlap.
template <int AT_ONCE, class S, class T, class Read> DEVICE Partial<S> merge_partials(int count, T scale, Read read) {
    Partial<S> merged;
    ROLLED for (int first = 0; first < count; first += AT_ONCE) {
        Partial<S> parts[AT_ONCE];
        EACH(AT_ONCE) {
            if (first + e < count) parts[e] = read(first + e);
        }
        EACH(AT_ONCE) merged.absorb(parts[e], scale);
    }
    return merged;
}
