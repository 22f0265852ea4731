// A streamed fold's gradient, by FlashAttention-2's backward pass. Its two kernels are mirror images. A block keeps a
// tile of its own rows, and streams tiles of the other side past it:
//
//                    own       streamed    recomputed               summed
//   for queries      Q, dO     K, V        S = Q K', dP = dO V'     dQ += dS K
//   for keys         K, V      Q, dO       S' = K Q', dP' = V dO'   dK += dS' Q, dV += P' dO
//
// So each of these sums has one owner, and every run gives the same bits. An operand is "deep" if it has the head's
// depth (Q, K), and "wide" if it has its width (dO, V). A fold with no values has nothing wide, and its dS is 1.
//
// The step gives, besides what mask.cuh and reductions.cuh ask for:
//   Math, OwnDeep, OwnWide, OtherDeep, OtherWide   see product.cuh and tile.cuh
//   FOR_KEYS, QUERIES, KEYS, DEPTH, WIDTH, WARPS   which kernel, and a block's tile
//   WHOLE                                          whether DEPTH and WIDTH cover a head
//   SUMS_DEEP, SUMS_WIDE, KEEPS_OPERANDS           what is wanted: dQ or dK, dV, and gradients of the score's operands
//   DeepFinish, WideFinish                         see epilogue.cuh
//   Fold, VALUES, CLEARED                          as in attention.cuh, and so are score(), scale() and dropout()
//   IS_SPARSE                                      whether a query may need a single key, as under a maximum
//   REDUCES                                        whether `reduce` has any work
//   HAS_SLOPE, slope(batch, query, key, product)   a constant slope is left to `DeepFinish`
//   keep_operands(batch, query, key, product, dS)
//   row_max(), row_log_sum(), row_dot()            of a batch and a query; 0 where the fold has none
//   sharers(), distinct_sharers()                  how many neighbouring batches share their keys, as grouped heads
//                                                  do; and how many of those to ask which keys they need
//
// A head of any size works. Unless it is WHOLE, it is read a piece at a time, and each piece of the results has a
// block of its own.
#pragma once
#include "epilogue.cuh"
#include "mask.cuh"
#include "reductions.cuh"
#include "streamed_fold.cuh"
#include "weights.cuh"

template <class S> struct Gradient {
    using Math = typename S::Math;
    using Element = typename Math::Element;
    using T = typename Math::Sum;
    using Known = Statistics<T>;
    static constexpr bool FOR_KEYS = S::FOR_KEYS, HAS_PROBABILITIES = S::VALUES && S::Fold::IS_SOFTMAX;
    static constexpr bool NEEDS_SCORE_GRADS = S::VALUES && (S::SUMS_DEEP || S::KEEPS_OPERANDS || S::REDUCES);
    static constexpr int OWN = FOR_KEYS ? S::KEYS : S::QUERIES, OTHER = FOR_KEYS ? S::QUERIES : S::KEYS;
    static constexpr int THREADS = 32 * S::WARPS, WARP_ROWS = OWN / S::WARPS, STAGES = S::WHOLE ? 2 : 1;

    using OwnDeep = Tile<Element, OWN, S::DEPTH, S::OwnDeep::DEPTH_MAJOR>;
    using OwnWide = Tile<Element, OWN, S::WIDTH, S::OwnWide::DEPTH_MAJOR>;
    using OtherDeep = Tile<Element, OTHER, S::DEPTH, S::OtherDeep::DEPTH_MAJOR, true>;
    using OtherWide = Tile<Element, OTHER, S::WIDTH, S::OtherWide::DEPTH_MAJOR, true>;
    using Spare = Tile<Element, OWN, OTHER, true>;
    using Scores = WarpProduct<Math, OwnDeep, OtherDeep, WARP_ROWS, OTHER>;
    using Grads = WarpProduct<Math, OwnWide, OtherWide, WARP_ROWS, OTHER>;
    using DeepSums = WarpProduct<Math, Spare, typename OtherDeep::Turned, WARP_ROWS, S::DEPTH>;
    using WideSums = WarpProduct<Math, Spare, typename OtherWide::Turned, WARP_ROWS, S::WIDTH>;
    using TileDiagonals = Diagonals<T, Scores, S::DIAGONALS>;
    static constexpr int OWN_ROWS = Scores::OWN_ROWS;
    static_assert(Math::TENSOR_CORES || (OwnDeep::DEPTH_MAJOR && OwnWide::DEPTH_MAJOR && OtherDeep::DEPTH_MAJOR &&
                                         OtherWide::DEPTH_MAJOR),
                  "a lane must hold the same elements of both products");

    // The block's own tiles come first in shared memory, and then the stages of the stream.
    static constexpr int SPARE_AT = OwnDeep::BYTES + (NEEDS_SCORE_GRADS ? OwnWide::BYTES : 0);
    static constexpr int STREAM_AT = SPARE_AT + (is_half<Element> ? 0 : Spare::BYTES);
    static constexpr int STAGE_BYTES =
        OtherDeep::BYTES + (S::VALUES ? OtherWide::BYTES + (FOR_KEYS ? OTHER * sizeof(Known) : 0) : 0);
    static_assert(!S::IS_SPARSE || !S::VALUES, "a warp that skips a tile fetches no statistics for the next");
    static_assert(S::SHARED_BYTES >= STREAM_AT + STAGES * STAGE_BYTES && OTHER <= THREADS);

    struct Stage {
        int start = STREAM_AT;

        DEVICE Stage other() const { return {2 * STREAM_AT + STAGE_BYTES - start}; }
        DEVICE OtherDeep deep() const { return {start}; }
        DEVICE OtherWide wide() const { return {start + OtherDeep::BYTES}; }
        DEVICE Known* known() const { return shared_pointer<Known>(wide().start + OtherWide::BYTES); }
    };

    // Where a streamed tile starts: in `reach.visited`, or once it has been located, on its side.
    struct Stop {
        int batch, first;
    };

    const S& step;
    int first_batch, first_own, piece = 0;
    // The warp's first row in the block's tile.
    int first_row;
    // The part of the other side that is streamed, and for queries the keys that need no mask.
    Reach reach;
    // Of the lane's own queries.
    Known known[OWN_ROWS];
    DeepSums deep_sums;
    WideSums wide_sums;
    Pack<T, greatest(S::TOTALS, 1)> totals[OWN_ROWS] = {};

    DEVICE explicit Gradient(const S& step) : step(step) {
        int block = blockIdx.x;
        if constexpr (!S::WHOLE) piece = take_digit(block, step.pieces());
        // Under a causal mask the first keys and the last queries have the most to do, so they start first.
        const int tiles = tiles_in(own_extent(), OWN), tile = take_digit(block, tiles);
        first_own = (FOR_KEYS ? tile : tiles - 1 - tile) * OWN;
        first_batch = block * step.sharers();
        first_row = threadIdx.x / 32 % S::WARPS * WARP_ROWS;
        if constexpr (FOR_KEYS && S::LISTED) {
            reach = listed_reach<true>(step, first_batch, first_own, {});
        } else if constexpr (FOR_KEYS) {
            reach.visited = queries_that_need();
        } else {
            reach = reach_of(step, first_batch, first_own);
            EACH(OWN_ROWS) known[e] = recall(first_batch, own(e));
        }
        reach.visited.begin = quotient(reach.visited.begin, OTHER) * OTHER;
    }

    DEVICE int own_extent() const { return FOR_KEYS ? step.keys() : step.queries(); }
    DEVICE int own(int i) const { return first_own + first_row + Scores::row(i); }

    // A span that covers every query that needs one of the block's keys.
    DEVICE Span queries_that_need() const {
        if constexpr (!S::SKIPS) return {0, step.queries()};
        const Span keys = {first_own, first_own + OWN};
        Span found = {step.queries(), 0};
        ROLLED for (int sharer = 0; sharer < step.distinct_sharers(); ++sharer) {
#pragma unroll 4
            for (int query = threadIdx.x; query < step.queries(); query += THREADS) {
                const Span common = Intersect()(step.needed(first_batch + sharer, query), keys);
                if (common.begin < common.end) found = Cover()(found, Span{query, query + 1});
            }
        }
        found = across_x(found, THREADS, Cover());
        return found.begin < found.end ? found : Span{0, 0};
    }

    DEVICE Known recall(int batch, int query) const {
        if (query >= step.queries()) return Known::of_zeros();
        return Known::template of<S::CLEARED>(step.row_max(batch, query), step.row_log_sum(batch, query),
                                              step.row_dot(batch, query));
    }

    // Whether every element of the warp's part of a tile exists and lies in the band.
    DEVICE bool is_unmasked(Stop stop) const {
        if constexpr (!FOR_KEYS) return reach.unmasked.holds(Span{stop.first, stop.first + OTHER});
        const Span keys = {first_own + first_row, first_own + first_row + WARP_ROWS};
        if (keys.end > step.keys() || stop.first + OTHER > step.queries()) return false;
        if constexpr (!S::SKIPS) return true;
        bool holds = true;
        EACH((OTHER + 31) / 32) holds &= step.band(stop.batch, stop.first + (32 * e + own_lane()) % OTHER).holds(keys);
        return __all_sync(WHOLE_WARP, holds);
    }

    // Whether the warp's part of a tile has any work. Scattered keys leave few tiles that a whole block can skip.
    DEVICE bool is_needed(Stop stop) const {
        if constexpr (!S::IS_SPARSE) return true;
        constexpr int QUERIES = FOR_KEYS ? OTHER : WARP_ROWS, KEYS = FOR_KEYS ? WARP_ROWS : OTHER;
        const int first_query = FOR_KEYS ? stop.first : first_own + first_row;
        const int first_key = FOR_KEYS ? first_own + first_row : stop.first;
        bool needs = false;
        EACH((QUERIES + 31) / 32) {
            const int query = least(first_query + (32 * e + own_lane()) % QUERIES, step.queries() - 1);
            const Span common = Intersect()(step.needed(stop.batch, query), Span{first_key, first_key + KEYS});
            needs |= common.begin < common.end;
        }
        return __any_sync(WHOLE_WARP, needs);
    }

    // Turns products into weights after dropout, and their gradients into those of the products.
    template <bool MASKED>
    DEVICE void differentiate(Scores& scores, Grads& grads, TileDiagonals& diagonals, Stop stop, Stage stage) {
        UNROLL for (int j = 0; j < Scores::OWN_COLUMNS; ++j) {
            const int other = stop.first + Scores::column(j), batch = stop.batch;
            const Known streamed = FOR_KEYS && S::VALUES ? stage.known()[Scores::column(j)] : Known{};
            UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
                const Known& row = FOR_KEYS ? streamed : known[i];
                const int real_query = FOR_KEYS ? other : own(i), key = FOR_KEYS ? own(i) : other;
                // Queries past the end repeat the last one's modifier, so that its loads stay in bounds.
                const int query = FOR_KEYS && !MASKED ? other : least(real_query, step.queries() - 1);
                const auto product = splat<1>(scores.value[i][j]);
                T kept = 0, grad = 0;
                // Past the end a probability is 0 by itself, and a query's own sums are not stored.
                const bool counts = HAS_PROBABILITIES || !FOR_KEYS || query == real_query;
                if (!MASKED || (counts && step.band(batch, query).holds(key))) {
                    const T score = step.score(batch, query, key, product);
                    const T weight = HAS_PROBABILITIES ? row.probability(score, step.scale()) : score;
                    const T dropout = step.dropout(batch, query, key);
                    kept = weight * dropout;
                    grad = S::VALUES ? grads.value[i][j] * dropout - row.dot : T(1);
                    if constexpr (HAS_PROBABILITIES) grad = weight * grad;
                    if ((S::KEEPS_OPERANDS || S::REDUCES) && piece == 0 && query == real_query) {
                        step.keep_operands(batch, query, key, product, grad);
                        const auto terms = step.reduce(batch, query, key, product, grad);
                        EACH(S::TOTALS) totals[i][e] += terms[e];
                        EACH(S::DIAGONALS) diagonals.add(e, i, j, terms[S::TOTALS + e]);
                    }
                    if (S::HAS_SLOPE) grad = chained(grad, step.slope(batch, query, key, product));
                }
                scores.value[i][j] = kept;
                grads.value[i][j] = grad;
            }
        }
    }

    DEVICE void fetch_own_deep(int depth) {
        fill<THREADS>(OwnDeep{0}, step, typename S::OwnDeep{}, first_batch, first_own, depth);
    }
    DEVICE void fetch_own_wide(int width) {
        fill<THREADS>(OwnWide{OwnDeep::BYTES}, step, typename S::OwnWide{}, first_batch, first_own, width);
    }
    DEVICE void fetch_deep(Stage to, Stop stop, int depth) {
        fill<THREADS>(to.deep(), step, typename S::OtherDeep{}, stop.batch, stop.first, depth);
    }
    DEVICE void fetch_wide(Stage to, Stop stop, int width) {
        if constexpr (S::VALUES) fill<THREADS>(to.wide(), step, typename S::OtherWide{}, stop.batch, stop.first, width);
    }
    DEVICE bool fetches_known() const { return FOR_KEYS && S::VALUES && threadIdx.x < OTHER; }

    DEVICE void add_scores(Scores& scores, Stage stage) const {
        multiply_tiles<Math, S::DEPTH>(scores, OwnDeep{0}, first_row, stage.deep());
    }
    DEVICE void add_grads(Grads& grads, Stage stage) const {
        multiply_tiles<Math, S::WIDTH>(grads, OwnWide{OwnDeep::BYTES}, first_row, stage.wide());
    }

    DEVICE void accumulate(Scores& scores, Grads& grads, Stop stop, Stage stage) {
        TileDiagonals diagonals;
        if (is_unmasked(stop)) differentiate<false>(scores, grads, diagonals, stop, stage);
        else differentiate<true>(scores, grads, diagonals, stop, stage);
        if constexpr (S::DIAGONALS > 0) diagonals.flush(step, stop.batch, first_own + first_row, stop.first);
        const Spare spare = {SPARE_AT};
        if constexpr (S::SUMS_WIDE) add_weighted<Math>(wide_sums, scores, spare, first_row, stage.wide().turned());
        if constexpr (S::SUMS_WIDE && S::SUMS_DEEP && !is_half<Element>) __syncwarp();
        if constexpr (S::SUMS_DEEP) add_weighted<Math>(deep_sums, grads, spare, first_row, stage.deep().turned());
    }

    DEVICE Stop after(Stop stop) const {
        const bool wraps = FOR_KEYS && stop.first + OTHER >= reach.visited.end;
        return wraps ? Stop{stop.batch + 1, reach.visited.begin} : Stop{stop.batch, stop.first + OTHER};
    }
    DEVICE Stop locate(Stop stop) const { return {stop.batch, reach.locate<S::LISTED, OTHER>(stop.first)}; }
    DEVICE bool is_visited(Stop stop) const {
        return stop.first < reach.visited.end && stop.batch < first_batch + step.sharers();
    }

    // One stage is fetched while the other is used.
    DEVICE void stream_whole(Stop position) {
        Stage stage;
        const Stop start = locate(position);
        fetch_own_deep(0);
        if constexpr (NEEDS_SCORE_GRADS) fetch_own_wide(0);
        fetch_deep(stage, start, 0);
        fetch_wide(stage, start, 0);
        commit_copies();
        if (fetches_known()) stage.known()[threadIdx.x] = recall(start.batch, start.first + threadIdx.x);
        ROLLED for (bool more = true; more; position = after(position), stage = stage.other()) {
            more = is_visited(after(position));
            const Stop stop = locate(position), next = more ? locate(after(position)) : after(position);
            const bool has_work = is_needed(stop);
            await_copies<0>();
            if (more) {
                fetch_deep(stage.other(), next, 0);
                fetch_wide(stage.other(), next, 0);
                commit_copies();
            }
            if (!has_work) continue;
            // These loads are not needed until the products are done.
            const int query = least<int>(next.first + threadIdx.x, step.queries() - 1);
            T max = 0, log_sum = 0, dot = 0;
            if (more && fetches_known()) {
                max = step.row_max(next.batch, query);
                log_sum = step.row_log_sum(next.batch, query);
                dot = step.row_dot(next.batch, query);
            }
            Scores scores;
            Grads grads;
            add_scores(scores, stage);
            if constexpr (NEEDS_SCORE_GRADS) add_grads(grads, stage);
            if (more && fetches_known()) {
                const Known recalled = Known::template of<S::CLEARED>(max, log_sum, dot);
                stage.other().known()[threadIdx.x] = query == next.first + threadIdx.x ? recalled : Known::of_zeros();
            }
            accumulate(scores, grads, stop, stage);
        }
    }

    // Runs copies once every warp is done with what they replace, and waits for them.
    template <class Copies> static DEVICE void replace(Copies copies) {
        __syncthreads();
        copies();
        commit_copies();
        await_copies<0>();
    }

    DEVICE void stream_in_pieces(Stop position) {
        const Stage stage;
        ROLLED for (; is_visited(position); position = after(position)) {
            const Stop stop = locate(position);
            Scores scores;
            Grads grads;
            ROLLED for (int depth = 0; depth < step.depth(); depth += S::DEPTH) {
                replace([&] { fetch_own_deep(depth), fetch_deep(stage, stop, depth); });
                add_scores(scores, stage);
            }
            ROLLED for (int width = 0; NEEDS_SCORE_GRADS && width < step.width(); width += S::WIDTH) {
                replace([&] { fetch_own_wide(width), fetch_wide(stage, stop, width); });
                add_grads(grads, stage);
            }
            replace([&] {
                if (S::SUMS_DEEP) fetch_deep(stage, stop, piece * S::DEPTH);
                if (S::SUMS_WIDE) fetch_wide(stage, stop, piece * S::WIDTH);
                if (fetches_known()) stage.known()[threadIdx.x] = recall(stop.batch, stop.first + threadIdx.x);
            });
            accumulate(scores, grads, stop, stage);
        }
    }

    DEVICE void keep_totals() {
        UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
            EACH(S::TOTALS) totals[i][e] = across_lanes(totals[i][e], 4, Sum());
            if (piece == 0 && lane_in_quad() == 0 && own(i) < own_extent()) {
                step.keep_totals(first_batch, own(i), totals[i]);
            }
        }
    }

    template <bool DEEP, class Finish, class Sums> DEVICE void keep(const Sums& sums, int columns) const {
        constexpr int COLUMNS = DEEP ? S::DEPTH : S::WIDTH;
        using Results = Staging<T, OWN, COLUMNS, 1, Finish>;
        static_assert(S::SHARED_BYTES >= Results::BYTES);
        __syncthreads();
        Results::put(sums, 0, first_row, 0);
        __syncthreads();
        Results::template drain<THREADS>(step, first_batch, first_own, piece * COLUMNS, own_extent(), columns);
    }
};

template <class S> DEVICE void differentiate_attention(const S& step) {
    Gradient<S> gradient(step);
    const typename Gradient<S>::Stop start = {gradient.first_batch, gradient.reach.visited.begin};
    if constexpr (!S::WHOLE) gradient.stream_in_pieces(start);
    else if (gradient.is_visited(start)) gradient.stream_whole(start);
    if constexpr (S::TOTALS > 0) gradient.keep_totals();
    if constexpr (S::SUMS_DEEP) gradient.template keep<true, typename S::DeepFinish>(gradient.deep_sums, step.depth());
    if constexpr (S::SUMS_WIDE) gradient.template keep<false, typename S::WideFinish>(gradient.wide_sums, step.width());
}
