// A streamed fold, by FlashAttention-2's forward pass. A block takes a tile of queries, and streams the keys and any
// values past it. Each warp owns whole rows, so a fold needs no more than shuffles within a quad.
//
// The step gives, besides what streamed_fold.cuh asks for:
//   Math, Q, K, V, Finish                         see product.cuh, tile.cuh and epilogue.cuh; V's depth is the keys
//   QUERIES, KEYS, DEPTH, WIDTH, WARPS            a block's tile
//   WHOLE_DEPTH                                   whether DEPTH covers a head, so that Q stays in shared memory
//   SPLITS                                        whether the warps share the keys, and not the queries: see split.cuh
//   SKIPS, LISTED, CLEARED                        see mask.cuh and probability.cuh
//   queries(), keys(), depth(), width()           the extents
//   score(batch, query, key, product), scale()    the score is the product of these two
//   dropout(batch, query, key)                    what a weight is multiplied by, which may be just 1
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
    // A team has tiles of its own. Where the keys are split, each warp is one, and never waits for another.
    static constexpr int THREADS = 32 * S::WARPS, TEAMS = S::SPLITS ? S::WARPS : 1, TEAM = THREADS / TEAMS;
    static constexpr int WARP_ROWS = S::QUERIES / (TEAM / 32);
    static constexpr bool WEIGHTS_IN_REGISTERS = is_half<Element> || !S::VALUES;

    using QTile = Tile<Element, S::QUERIES, S::DEPTH, S::Q::DEPTH_MAJOR>;
    using KTile = Tile<Element, S::KEYS, S::DEPTH, S::K::DEPTH_MAJOR>;
    using VTile = Tile<Element, S::WIDTH, S::KEYS, S::V::DEPTH_MAJOR>;
    using PTile = Tile<Element, S::QUERIES, S::KEYS, true>;
    using Scores = WarpProduct<typename S::Math, QTile, KTile, WARP_ROWS, S::KEYS>;
    using Values = WarpProduct<typename S::Math, PTile, VTile, WARP_ROWS, S::WIDTH>;
    using Results = Staging<T, S::QUERIES, S::WIDTH, 1, typename S::Finish>;
    static constexpr int OWN_ROWS = Scores::OWN_ROWS;
    using Terms = typename Row<S>::Terms[OWN_ROWS][Scores::OWN_COLUMNS];
    static constexpr int Q_AT = 0, K_AT = QTile::BYTES, V_AT = K_AT + KTile::BYTES;
    static constexpr int P_AT = V_AT + (S::VALUES ? VTile::BYTES : 0);
    // A warp's partial results take the place of its tiles, and are still being read while the results are staged.
    using Parts = Partials<S>;
    static constexpr int TEAMS_AT = S::SPLITS ? Results::BYTES : 0;
    static constexpr int TEAM_BYTES =
        greatest(P_AT + (WEIGHTS_IN_REGISTERS ? 0 : PTile::BYTES), S::SPLITS ? Parts::BYTES : Results::BYTES);
    static_assert(S::SHARED_BYTES >= TEAMS_AT + TEAMS * TEAM_BYTES);
    static_assert(S::Math::TENSOR_CORES || S::Q::DEPTH_MAJOR, "a lane must hold the same rows of both products");

    const S& step;
    int batch, first_query, first_column;
    // The block is number `split` of those that share its queries, of which the first `splits` have keys to visit.
    int split = 0, splits = 1;
    // The warp's team, where that team's tiles start, and the warp's first row in them.
    int team, tiles_at, first_row;
    Row<S> rows[OWN_ROWS];
    Values values;

    DEVICE explicit Flash(const S& step) : step(step), batch(blockIdx.x) {
        if constexpr (S::SPLITS) split = take_digit(batch, splits = step.splits);
        first_column = take_digit(batch, tiles_in(step.width(), S::WIDTH)) * S::WIDTH;
        // Under a causal mask the last queries have the most to do, so they start first.
        const int tiles = tiles_in(step.queries(), S::QUERIES);
        first_query = (tiles - 1 - take_digit(batch, tiles)) * S::QUERIES;
        team = threadIdx.x / TEAM % TEAMS;
        tiles_at = TEAMS_AT + team * TEAM_BYTES;
        first_row = threadIdx.x % TEAM / 32 * WARP_ROWS;
    }

    DEVICE int query(int i) const { return first_query + first_row + Scores::row(i); }

    DEVICE void fetch_queries(int depth) {
        fill<TEAM>(QTile{tiles_at + Q_AT}, step, typename S::Q{}, batch, first_query, depth);
    }
    DEVICE void fetch_keys(int key, int depth) {
        fill<TEAM>(KTile{tiles_at + K_AT}, step, typename S::K{}, batch, key, depth);
    }
    DEVICE void fetch_values(int key) {
        if constexpr (S::VALUES) fill<TEAM>(VTile{tiles_at + V_AT}, step, typename S::V{}, batch, first_column, key);
    }

    DEVICE void add_scores(Scores& scores) const {
        multiply_tiles<typename S::Math, S::DEPTH>(scores, QTile{tiles_at + Q_AT}, first_row, KTile{tiles_at + K_AT});
    }

    template <bool MASKED> DEVICE void modify(Scores& scores, Terms& terms, int first_key) {
        UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
            // Rows past the end repeat the last one's modifier, so that its loads stay in bounds.
            const int own_query = least(query(i), step.queries() - 1);
            const Span band = MASKED ? step.band(batch, own_query) : Span{};
            EACH(Scores::OWN_COLUMNS) {
                const int key = first_key + Scores::column(e);
                T& score = scores.value[i][e];
                const bool seen = !MASKED || band.holds(key);
                const auto product = splat<1>(score);
                score = seen ? step.score(batch, own_query, key, product) : S::Fold::hidden();
                if constexpr (S::SUMS > 0) {
                    terms[i][e] = seen ? step.terms(batch, own_query, key, product) : splat<S::SUMS>(T(0));
                    rows[i].add_terms(terms[i][e], score);
                }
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

    // The team's keys. They are a share of those that the masks leave, so a cache's empty slots take no team's time.
    DEVICE Span own_keys(Span visited) {
        const int first_tile = quotient(visited.begin, S::KEYS);
        if constexpr (!S::SPLITS) return {first_tile * S::KEYS, visited.end};
        const int tiles = greatest(tiles_in(visited.end, S::KEYS) - first_tile, 1);
        const int share = tiles_in(tiles, splits * TEAMS);
        splits = tiles_in(tiles, share * TEAMS);
        const int begin = (first_tile + (split * TEAMS + team) * share) * S::KEYS;
        return {begin, least(begin + share * S::KEYS, visited.end)};
    }

    // K and V have one tile each. Either is fetched while the product with the other runs. A lone warp's barriers are
    // nearly free, so it starts each copy as soon as the tile is vacant, without waiting for the other copy.
    DEVICE void attend() {
        const Reach reach = reach_of(step, batch, first_query);
        const auto [begin, end] = own_keys(reach.visited);
        const auto key_at = [&](int position) { return reach.locate<S::LISTED, S::KEYS>(position); };
        if (S::WHOLE_DEPTH && begin < end) {
            fetch_keys(key_at(begin), 0);
            fetch_queries(0);
            commit_copies();
        }
        ROLLED for (int position = begin; position < end; position += S::KEYS) {
            const int key = key_at(position);
            Scores scores;
            S::SPLITS ? synchronise<TEAM>() : await_copies<0, TEAM>();
            fetch_values(key);
            commit_copies();
            if constexpr (S::WHOLE_DEPTH) {
                if constexpr (S::SPLITS) await_copies<1, TEAM>();
                add_scores(scores);
                S::SPLITS ? synchronise<TEAM>() : await_copies<0, TEAM>();
                if (position + S::KEYS < end) fetch_keys(key_at(position + S::KEYS), 0);
            } else {
                ROLLED for (int depth = 0; depth < step.depth(); depth += S::DEPTH) {
                    fetch_queries(depth);
                    fetch_keys(key, depth);
                    commit_copies();
                    await_copies<0, TEAM>();
                    add_scores(scores);
                    synchronise<TEAM>();
                }
            }
            commit_copies();

            Terms terms;
            if (reach.unmasked.holds(Span{key, key + S::KEYS})) modify<false>(scores, terms, key);
            else modify<true>(scores, terms, key);
            UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
                if constexpr (S::FINDS_WINNER) rows[i].template challenge<Scores>(scores.value[i], key);
                const T shrink = rows[i].absorb(scores.value[i], step.scale());
                if constexpr (S::SUMS > 0) rows[i].add_waiting(terms[i], scores.value[i], shrink);
                EACH(Values::OWN_COLUMNS) values.value[i][e] *= shrink;
            }
            if constexpr (!S::VALUES) continue;
            drop(scores, key);
            if constexpr (S::SPLITS) await_copies<1, TEAM>();
            add_weighted<typename S::Math>(values, scores, PTile{tiles_at + P_AT}, first_row, VTile{tiles_at + V_AT});
        }
        EACH(OWN_ROWS) rows[e].complete();
    }

    DEVICE void keep_row(int query, const Row<S>& row) const {
        if (first_column == 0) row.keep(step, batch, query);
    }

    // Normalises the results, and leaves them for the epilogue.
    DEVICE void stage() {
        UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
            if (lane_in_quad() == 0 && query(i) < step.queries()) keep_row(query(i), rows[i]);
            EACH(Values::OWN_COLUMNS)
                values.value[i][e] = rows[i].template normalise<S::CLEARED>(values.value[i][e]);
        }
        if constexpr (!S::VALUES) return;
        await_copies<0>();
        Results::put(values, 0, first_row, 0);
    }

    // The same after merging the splits. It is true in the one block that is left with the results.
    DEVICE bool merge_and_stage() {
        constexpr int RUN = Partial<S>::RUN, RUNS = S::WIDTH / RUN;
        const auto of_team = [](int team) { return Parts{shared_pointer<T>(TEAMS_AT + team * TEAM_BYTES)}; };
        const auto of_split = [&](int other) {
            const i64 block = blockIdx.x - split + other;
            return Parts{static_cast<T*>(step.workspace) + block * (Parts::BYTES / sizeof(T))};
        };
        const auto each_run = [&](auto work) {
            const int runs = least(step.queries() - first_query, S::QUERIES) * RUNS;
            ROLLED for (int run = threadIdx.x; run < runs; run += THREADS) work(run / RUNS, run % RUNS * RUN);
        };
        const auto stage_run = [&](int row, int column, const Partial<S>& whole) {
            if (column == 0) keep_row(first_query + row, whole.row);
            EACH(RUN) *Results::sum_at(0, row, column + e) = whole.row.template normalise<S::CLEARED>(whole.values[e]);
        };

        await_copies<0, TEAM>();
        UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
            if (lane_in_quad() == 0) of_team(team).write_shared(Scores::row(i), rows[i]);
            EACH(Values::OWN_COLUMNS) *of_team(team).values(Values::row(i), Values::column(e)) = values.value[i][e];
        }
        __syncthreads();
        each_run([&](int row, int column) {
            const auto read = [&](int team) { return of_team(team).read_shared(row, column); };
            const auto merged = merge_partials<TEAMS, S>(TEAMS, step.scale(), read);
            splits == 1 ? stage_run(row, column, merged) : of_split(split).write_global(row, column, merged);
        });
        if (splits == 1) return true;
        if (!WholeBlock::is_last(step.counters + (blockIdx.x - split), splits)) return false;
        each_run([&](int row, int column) {
            const auto read = [&](int split) { return of_split(split).read_global(row, column); };
            stage_run(row, column, merge_partials<FAN_IN, S>(splits, step.scale(), read));
        });
        return true;
    }

    DEVICE void finish() {
        if constexpr (!S::SPLITS) stage();
        else if (split >= splits || !merge_and_stage()) return;
        if constexpr (!S::VALUES) return;
        __syncthreads();
        Results::template drain<THREADS>(step, batch, first_query, first_column, step.queries(), step.width());
    }
};

template <class S> DEVICE void attend(const S& step) {
    Flash<S> flash(step);
    flash.attend();
    flash.finish();
}
