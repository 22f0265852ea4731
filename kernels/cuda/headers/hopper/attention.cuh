// A streamed fold, by FlashAttention-3's forward pass. Each consumer warpgroup has 64 queries, and the producer streams
// keys and any values past all of them. The tensor cores are kept busy in two ways: a group works out the weights of
// one tile during its product with the values of the tile before, and the groups issue their products in turn.
//
// The step gives what attention.cuh asks for, but:
//   Q, K, V                                       see hopper/wgmma.cuh; all are contiguous along the head
//   QUERIES, KEYS, DEPTH, WIDTH                   a tile, which covers the head; with no values its WIDTH is 0
//   STAGES, DROPS, dropout()                      the slots for each of K and V, and a weight's factor
//   LONGEST, RANGED, batches()                    see hopper/tile_scheduler.cuh
#pragma once
#include "hopper/drain.cuh"
#include "hopper/online_softmax.cuh"
#include "hopper/tile_scheduler.cuh"

template <class S> struct HopperFlash {
    static constexpr int GROUPS = S::QUERIES / 64;
    using QTile = Panels<S::QUERIES, S::DEPTH, true>;
    using KTile = Panels<S::KEYS, S::DEPTH, true>;
    using VTile = Panels<S::WIDTH, S::KEYS, false>;
    using Queries = Ring<0, QTile::BYTES, 1, QTile::BYTES + S::STAGES * (KTile::BYTES + VTile::BYTES)>;
    using Keys = Ring<Queries::END, KTile::BYTES, S::STAGES, Queries::BARRIERS_END>;
    using Values = Ring<Keys::END, VTile::BYTES, S::STAGES, Keys::BARRIERS_END>;
    using Scores = GroupSums<S, S::KEYS>;
    using Results = GroupSums<S, greatest(S::WIDTH, 8)>;
    using Terms = typename Row<S>::Terms[2][Scores::OWN_COLUMNS];
    using Range = TileRange<S::LISTED, S::KEYS>;
    static_assert(Values::BARRIERS_END <= S::SHARED_BYTES && S::STAGES > 1);

    const S& step;

    DEVICE TileScheduler<S::LONGEST> scheduler() const {
        return {step.batches(), tiles_in(step.queries(), S::QUERIES)};
    }

    DEVICE void initialise() const {
        Queries::initialise(GROUPS);
        Keys::initialise(GROUPS);
        Values::initialise(GROUPS);
    }

    // In the order of use, except that Q comes second: its slot is the last to be vacated.
    DEVICE void produce() const {
        u32 used = 0;
        scheduler().each([&](int wave, int batch, int query_tile) {
            const Range range(block_reach(step, batch, query_tile * S::QUERIES));
            const auto fetch_keys = [&](int tile) {
                const int first_key = range.start(tile);
                Keys::fill(used + tile, [&](int slot, Barrier barrier) {
                    KTile{slot}.fill(step, typename S::K{}, barrier, batch, first_key, 0);
                });
            };
            fetch_keys(0);
            Queries::fill(wave, [&](int slot, Barrier barrier) {
                QTile{slot}.fill(step, typename S::Q{}, barrier, batch, query_tile * S::QUERIES, 0);
            });
            ROLLED for (int tile = 0; tile < range.count; ++tile) {
                if (tile + 1 < range.count) fetch_keys(tile + 1);
                if constexpr (S::VALUES) {
                    const int first_key = range.start(tile);
                    Values::fill(used + tile, [&](int slot, Barrier barrier) {
                        VTile{slot}.fill(step, typename S::V{}, barrier, batch, 0, first_key);
                    });
                }
            }
            used += range.count;
        });
    }

    // Positions past the end repeat the last one's modifier, so that its loads stay in bounds.
    template <bool MASKED>
    DEVICE void modify(Scores& scores, Terms& terms, Row<S> (&rows)[2], int batch, int first_query,
                       int first_key) const {
        UNROLL for (int i = 0; i < 2; ++i) {
            const int query = least(first_query + Scores::row(i), step.queries() - 1);
            // Measured from the lane's first key, each end of the band is compared with constants.
            const int own_key = first_key + Scores::column(0);
            const Span band = MASKED ? step.band(batch, query) : Span{};
            const Span seen = {band.begin - own_key, band.end - own_key};
            EACH(Scores::OWN_COLUMNS) {
                const int ahead = e / 2 * 8 + e % 2;
                const int key = MASKED ? least(own_key + ahead, step.keys() - 1) : own_key + ahead;
                const auto product = splat<1>(scores.value[i][e]);
                const f32 score = step.score(batch, query, key, product);
                const bool is_seen = !MASKED || seen.holds(ahead);
                scores.value[i][e] = is_seen ? score : S::Fold::hidden();
                if constexpr (S::SUMS > 0) {
                    const auto all = step.terms(batch, query, key, product);
                    terms[i][e] = is_seen ? all : splat<S::SUMS>(0.0f);
                    rows[i].add_terms(terms[i][e], scores.value[i][e]);
                }
            }
        }
    }

    DEVICE void drop(Scores& weights, int batch, int first_query, int first_key) const {
        weights.each([&](f32& weight, int i, int j) {
            const int query = least(first_query + Scores::row(i), step.queries() - 1);
            weight *= step.dropout(batch, query, least(first_key + Scores::column(j), step.keys() - 1));
        });
    }

    DEVICE void consume(int group) const {
        const Turns<GROUPS> turns{group};
        turns.begin();
        u32 used = 0;
        scheduler().each([&](int wave, int batch, int query_tile) {
            const Range range(block_reach(step, batch, query_tile * S::QUERIES));
            const int first_query = query_tile * S::QUERIES + 64 * group;
            Row<S> rows[2];
            Results results = Results::zeros();
            Fragments<S::KEYS> weights;

            const auto start_scores = [&](Scores& scores, int tile) {
                Keys::await(used + tile);
                turns.take();
                scores.pin();
                begin_products();
                scores.multiply(QTile{Queries::slot(0)}, 64 * group, KTile{Keys::slot(used + tile)}, false);
                commit_products();
            };
            const auto start_values = [&](int tile) {
                Values::await(used + tile);
                begin_products();
                if constexpr (S::VALUES) results.multiply(weights, VTile{Values::slot(used + tile)}, tile > 0);
                commit_products();
            };
            const auto weigh = [&](Scores& scores, int tile) {
                scores.pin();
                Keys::release(used + tile);
                Queries::release(wave, tile == range.count - 1);
                const int first_key = range.start(tile);
                Terms terms;
                if (range.is_masked(first_key)) modify<true>(scores, terms, rows, batch, first_query, first_key);
                else modify<false>(scores, terms, rows, batch, first_query, first_key);
                if constexpr (S::FINDS_WINNER) EACH(2) rows[e].template challenge<Scores>(scores.value[e], first_key);
                const auto shrink = absorb(rows, scores.value, step.scale());
                if constexpr (S::SUMS > 0) EACH(2) rows[e].add_waiting(terms[e], scores.value[e], shrink[e]);
                if constexpr (S::DROPS) drop(scores, batch, first_query, first_key);
                if constexpr (S::VALUES) scores.pin();
                return shrink;
            };
            const auto end_values = [&](int tile) {
                await_products<0>();
                results.pin();
                weights.pin();
                Values::release(used + tile);
            };

            Queries::await(wave);
            // With no values, only the other groups' products run while this one folds a tile.
            const auto fold_alone = [&](Scores& scores, int tile) {
                start_scores(scores, tile);
                turns.pass();
                await_products<0>();
                weigh(scores, tile);
            };
            if constexpr (S::VALUES) {
                Scores first;
                fold_alone(first, 0);
                first.round_into(weights);
                results.pin();
                weights.pin();
                ROLLED for (int tile = 1; tile < range.count; ++tile) {
                    Scores scores;
                    start_scores(scores, tile);
                    start_values(tile - 1);
                    turns.pass();
                    await_products<1>();
                    const auto shrink = weigh(scores, tile);
                    // This passes at once. Its branch keeps the assembler from moving the wait above the exponentials.
                    Values::await(used + tile - 1);
                    end_values(tile - 1);
                    scores.round_into(weights);
                    results.each([&](f32& sum, int i, int) { sum *= shrink[i]; });
                    results.pin();
                    weights.pin();
                }
                start_values(range.count - 1);
                EACH(2) rows[e].complete();
                end_values(range.count - 1);
            } else {
                ROLLED for (int tile = 0; tile < range.count; ++tile) {
                    Scores scores;
                    fold_alone(scores, tile);
                }
                EACH(2) rows[e].complete();
            }
            used += range.count;
            finish(results, rows, batch, first_query);
        });
        turns.end();
    }

    DEVICE void finish(Results& results, const Row<S> (&rows)[2], int batch, int first_query) const {
        UNROLL for (int i = 0; i < 2; ++i) {
            const int query = first_query + Results::row(i);
            if (lane_in_quad() == 0 && query < step.queries()) rows[i].keep(step, batch, query);
            EACH(Results::OWN_COLUMNS) {
                results.value[i][e] = rows[i].template normalise<S::CLEARED>(results.value[i][e]);
            }
        }
        if constexpr (S::VALUES) {
            drain<typename S::Finish>(step, results, batch, first_query, 0, step.queries(), step.width());
        }
    }
};

template <class S> DEVICE void hopper_attend(const S& step) {
    constexpr int GROUPS = HopperFlash<S>::GROUPS;
    specialise<GROUPS, GROUPS == 3 ? 32 : 24>(HopperFlash<S>{step});
}
