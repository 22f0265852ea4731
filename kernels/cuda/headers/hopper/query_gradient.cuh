// dQ. Each consumer warpgroup has 64 queries, and the producer streams keys and values past all of them.
//
// The step gives what hopper/gradient.cuh asks for, and the epilogue `Dq`, `dq()`.
#pragma once
#include "hopper/gradient.cuh"

template <class S> struct QueryGradient {
    static constexpr int GROUPS = S::QUERIES / 64;
    using QTile = Panels<S::QUERIES, S::DEPTH, true>;
    using OTile = Panels<S::QUERIES, S::WIDTH, true>;
    using KTile = Panels<S::KEYS, S::DEPTH, true>;
    using VTile = Panels<S::KEYS, S::WIDTH, true>;
    static constexpr int OWN_BYTES = QTile::BYTES + OTile::BYTES;
    using Own = Ring<0, OWN_BYTES, 1, OWN_BYTES + S::STAGES * (KTile::BYTES + VTile::BYTES)>;
    using Keys = Ring<Own::END, KTile::BYTES, S::STAGES, Own::BARRIERS_END>;
    using Values = Ring<Keys::END, VTile::BYTES, S::STAGES, Keys::BARRIERS_END>;
    using Scores = GroupSums<S, S::KEYS>;
    using Results = GroupSums<S, KTile::COUNT * KTile::WIDE>;
    static_assert(Values::BARRIERS_END <= S::SHARED_BYTES);

    const S& step;

    DEVICE TileScheduler<S::LONGEST> scheduler() const {
        return {step.batches(), tiles_in(step.queries(), S::QUERIES)};
    }

    DEVICE void initialise() const {
        Own::initialise(GROUPS);
        Keys::initialise(GROUPS);
        Values::initialise(GROUPS);
    }

    DEVICE void produce() const {
        u32 use = 0;
        scheduler().each([&](int wave, int batch, int query_tile) {
            const int first_query = query_tile * S::QUERIES;
            const TileRange<S::LISTED, S::KEYS> range(block_reach(step, batch, first_query));
            ROLLED for (int tile = 0; tile < range.count; ++tile, ++use) {
                const int first_key = range.start(tile);
                Keys::fill(use, [&](int slot, Barrier barrier) {
                    KTile{slot}.fill(step, typename S::K{}, barrier, batch, first_key, 0);
                });
                if constexpr (S::VALUES) {
                    Values::fill(use, [&](int slot, Barrier barrier) {
                        VTile{slot}.fill(step, typename S::V{}, barrier, batch, first_key, 0);
                    });
                }
                if (tile > 0) continue;
                Own::fill(wave, [&](int slot, Barrier barrier) {
                    QTile{slot}.fill(step, typename S::Q{}, barrier, batch, first_query, 0);
                    const OTile outputs{slot + QTile::BYTES};
                    if constexpr (S::VALUES) outputs.fill(step, typename S::O{}, barrier, batch, first_query, 0);
                });
            }
        });
    }

    DEVICE void consume(int group) const {
        u32 use = 0;
        scheduler().each([&](int wave, int batch, int query_tile) {
            const int first_query = query_tile * S::QUERIES + 64 * group;
            const TileRange<S::LISTED, S::KEYS> range(block_reach(step, batch, query_tile * S::QUERIES));
            const int queries[2] = {first_query + Scores::row(0), first_query + Scores::row(1)};
            const QueryStats stats[2] = {QueryStats::of(step, batch, queries[0]), QueryStats::of(step, batch, queries[1])};
            // A query past the end may take the quick way: its row is not stored.
            const bool moderate = __all_sync(WHOLE_WARP, stats[0].is_moderate() && stats[1].is_moderate());
            Results results = Results::zeros();
            results.pin();
            Own::await(wave);
            ROLLED for (int tile = 0; tile < range.count; ++tile, ++use) {
                const KTile keys{Keys::slot(use)};
                Scores scores, gradients;
                scores.pin();
                if constexpr (S::VALUES) gradients.pin();
                Keys::await(use);
                begin_products();
                scores.multiply(QTile{0}, 64 * group, keys, false);
                commit_products();
                if constexpr (S::VALUES) {
                    Values::await(use);
                    begin_products();
                    gradients.multiply(OTile{QTile::BYTES}, 64 * group, VTile{Values::slot(use)}, false);
                    commit_products();
                }

                const int first_key = range.start(tile);
                await_products<S::VALUES>();
                scores.pin();
                const auto key = [&](int j) { return first_key + Scores::column(j); };
                if (moderate && !range.is_masked(first_key)) {
                    scores.each([&](f32& score, int i, int j) {
                        const int query = least(queries[i], step.queries() - 1);
                        score = Weight::fast(step, batch, query, key(j), score, stats[i].offset()).sloped;
                    });
                } else {
                    scores.each([&](f32& score, int i, int j) {
                        score = Weight::general(step, batch, queries[i], key(j), score, stats[i]).sloped;
                    });
                }
                scores.pin();

                if constexpr (S::VALUES) {
                    await_products<0>();
                    gradients.pin();
                    Values::release(use);
                }
                Own::release(wave, tile == range.count - 1);
                if constexpr (S::VALUES) {
                    scores.each([&](f32& score, int i, int j) {
                        const f32 dropout = dropout_or_one(step, batch, queries[i], key(j));
                        score = product_gradient<S>(score, dropout * gradients.value[i][j] - stats[i].dot);
                    });
                }
                Fragments<S::KEYS> rounded;
                scores.round_into(rounded);
                rounded.pin();
                begin_products();
                results.multiply(rounded, keys.transposed(), tile > 0);
                commit_products();
                await_products<0>();
                results.pin();
                rounded.pin();
                Keys::release(use);
            }
            results.each([&](f32& sum, int, int) { sum *= step.gain(); });
            drain<typename S::Dq>(step, results, batch, first_query, 0, step.queries(), step.depth());
        });
    }
};

template <class S> DEVICE void hopper_query_gradient(const S& step) {
    specialise<QueryGradient<S>::GROUPS, 24>(QueryGradient<S>{step});
}
