// FlashAttention-2, forward. A block takes a tile of queries, and streams the keys and values past it. Each warp
// owns whole rows, so the softmax needs no more than shuffles within a quad.
//
// The step gives:
//   Math, Q, K, V, Finish                         see product.cuh, tile.cuh and epilogue.cuh; V's depth is the keys
//   QUERIES, KEYS, DEPTH, WIDTH, WARPS            a block's tile
//   WHOLE_DEPTH                                   whether DEPTH covers a head, so that Q stays in shared memory
//   SPLITS, SKIPS, CLEARED                        see split.cuh, mask.cuh and probability.cuh
//   queries(), keys(), depth(), width()           the extents
//   score(batch, query, key, product), scale()    the score is the product of these two
//   dropout(batch, query, key)                    what a probability is multiplied by, which may be just 1
//   keep_statistics(batch, query, max, log_sum)
//
// A head of any size works. Values wider than WIDTH are cut into slices, each with a block of its own, and a depth
// past DEPTH is read a piece at a time.
#pragma once
#include "epilogue.cuh"
#include "mask.cuh"
#include "split.cuh"
#include "weights.cuh"

template <class S> struct Flash {
    using Element = typename S::Math::Element;
    using T = typename S::Math::Sum;
    static constexpr int THREADS = 32 * S::WARPS, WARP_ROWS = S::QUERIES / S::WARPS;
    static constexpr bool WEIGHTS_IN_REGISTERS = is_half<Element>;

    using QTile = Tile<Element, S::QUERIES, S::DEPTH, S::Q::DEPTH_MAJOR>;
    using KTile = Tile<Element, S::KEYS, S::DEPTH, S::K::DEPTH_MAJOR>;
    using VTile = Tile<Element, S::WIDTH, S::KEYS, S::V::DEPTH_MAJOR>;
    using PTile = Tile<Element, S::QUERIES, S::KEYS, true>;
    using Scores = WarpProduct<typename S::Math, QTile, KTile, WARP_ROWS, S::KEYS>;
    using Values = WarpProduct<typename S::Math, PTile, VTile, WARP_ROWS, S::WIDTH>;
    using Results = Staging<T, S::QUERIES, S::WIDTH, 1, typename S::Finish>;
    static constexpr int OWN_ROWS = Scores::OWN_ROWS;
    static constexpr int Q_AT = 0, K_AT = QTile::BYTES, V_AT = K_AT + KTile::BYTES, P_AT = V_AT + VTile::BYTES;
    static_assert(S::SHARED_BYTES >= greatest(P_AT + (WEIGHTS_IN_REGISTERS ? 0 : PTile::BYTES), Results::BYTES));
    static_assert(S::Math::TENSOR_CORES || S::Q::DEPTH_MAJOR, "a lane must hold the same rows of both products");

    const S& step;
    int batch, first_query, first_column, split = 0, splits = 1;
    // The warp's first row in the block's tile.
    int first_row;
    Row<T> rows[OWN_ROWS];
    Values values;

    DEVICE explicit Flash(const S& step) : step(step), batch(blockIdx.x) {
        if constexpr (S::SPLITS) split = take_digit(batch, splits = step.splits);
        first_column = take_digit(batch, tiles_in(step.width(), S::WIDTH)) * S::WIDTH;
        // Under a causal mask the last queries have the most to do, so they start first.
        const int tiles = tiles_in(step.queries(), S::QUERIES);
        first_query = (tiles - 1 - take_digit(batch, tiles)) * S::QUERIES;
        first_row = threadIdx.x / 32 % S::WARPS * WARP_ROWS;
    }

    DEVICE int query(int i) const { return first_query + first_row + Scores::row(i); }

    DEVICE void fetch_queries(int depth) {
        fill<THREADS>(QTile{Q_AT}, step, typename S::Q{}, batch, first_query, depth);
    }
    DEVICE void fetch_keys(int key, int depth) { fill<THREADS>(KTile{K_AT}, step, typename S::K{}, batch, key, depth); }
    DEVICE void fetch_values(int key) { fill<THREADS>(VTile{V_AT}, step, typename S::V{}, batch, first_column, key); }

    DEVICE void add_scores(Scores& scores) const {
        multiply_tiles<typename S::Math, S::DEPTH>(scores, QTile{Q_AT}, first_row, KTile{K_AT});
    }

    template <bool MASKED> DEVICE void modify(Scores& scores, int first_key) {
        UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
            // Rows past the end repeat the last one's modifier, so that its loads stay in bounds.
            const int own_query = least(query(i), step.queries() - 1);
            const Span band = MASKED ? step.band(batch, own_query) : Span{};
            EACH(Scores::OWN_COLUMNS) {
                const int key = first_key + Scores::column(e);
                T& score = scores.value[i][e];
                const bool seen = !MASKED || band.holds(key);
                score = seen ? step.score(batch, own_query, key, splat<1>(score)) : -infinity<T>();
            }
        }
    }

    // Positions past the end repeat the last, so that loads stay in bounds.
    DEVICE void drop(Scores& weights, int first_key) const {
        UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
            EACH(Scores::OWN_COLUMNS) {
                const int key = least(first_key + Scores::column(e), step.keys() - 1);
                weights.value[i][e] *= step.dropout(batch, least(query(i), step.queries() - 1), key);
            }
        }
    }

    // K and V have one tile each. Either is fetched while the product with the other runs.
    DEVICE void attend() {
        const Reach reach = reach_of(step, batch, first_query);
        const int first_tile = quotient(reach.visited.begin, S::KEYS);
        const int share = tiles_in(greatest(tiles_in(reach.visited.end, S::KEYS) - first_tile, 0), splits);
        const int begin = (first_tile + split * share) * S::KEYS;
        const int end = least(begin + share * S::KEYS, reach.visited.end);
        // A warp with no query only helps with the copies.
        const bool busy = !S::SPLITS || first_query + first_row < step.queries();

        if (S::WHOLE_DEPTH && begin < end) {
            fetch_queries(0);
            fetch_keys(begin, 0);
            commit_copies();
        }
        ROLLED for (int key = begin; key < end; key += S::KEYS) {
            Scores scores;
            await_copies<0>();
            fetch_values(key);
            commit_copies();
            if constexpr (S::WHOLE_DEPTH) {
                if (busy) add_scores(scores);
                await_copies<0>();
                if (key + S::KEYS < end) fetch_keys(key + S::KEYS, 0);
                commit_copies();
            } else {
                ROLLED for (int depth = 0; depth < step.depth(); depth += S::DEPTH) {
                    fetch_queries(depth);
                    fetch_keys(key, depth);
                    commit_copies();
                    await_copies<0>();
                    if (busy) add_scores(scores);
                    __syncthreads();
                }
            }
            if (!busy) continue;

            if (reach.unmasked.holds(Span{key, key + S::KEYS})) modify<false>(scores, key);
            else modify<true>(scores, key);
            UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
                const T shrink = rows[i].absorb(scores.value[i], step.scale());
                EACH(Values::OWN_COLUMNS) values.value[i][e] *= shrink;
            }
            drop(scores, key);
            add_weighted<typename S::Math>(values, scores, PTile{P_AT}, first_row, VTile{V_AT});
        }
        EACH(OWN_ROWS) rows[e].complete();
    }

    DEVICE bool keeps_statistics() const { return first_column == 0 && lane_in_quad() == 0; }

    DEVICE void leave_partial() {
        UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
            if (query(i) >= step.queries()) continue;
            T* partial = partial_of(step, batch, query(i), split);
            if (keeps_statistics()) {
                partial[0] = rows[i].max;
                partial[1] = rows[i].sum;
            }
            EACH(Values::OWN_COLUMNS) {
                const int column = first_column + Values::column(e);
                if (column < step.width()) partial[2 + column] = values.value[i][e];
            }
        }
    }

    DEVICE void finish() {
        UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
            if (keeps_statistics() && query(i) < step.queries()) {
                step.keep_statistics(batch, query(i), rows[i].max * step.scale(), rows[i].log_sum());
            }
            EACH(Values::OWN_COLUMNS)
                values.value[i][e] = rows[i].template normalise<S::CLEARED>(values.value[i][e]);
        }
        await_copies<0>();
        Results::put(values, 0, first_row, 0);
        __syncthreads();
        Results::template drain<THREADS>(step, batch, first_query, first_column, step.queries(), step.width());
    }
};

template <class S> DEVICE void attend(const S& step) {
    Flash<S> flash(step);
    flash.attend();
    if constexpr (S::SPLITS) {
        if (flash.splits > 1) return flash.leave_partial();
    }
    flash.finish();
}
