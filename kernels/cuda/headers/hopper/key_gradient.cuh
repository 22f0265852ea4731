// dK and dV. Each consumer warpgroup has 64 keys, and the producer streams past all of them the queries of every
// head that shares those keys, with their gradients and statistics. Scores are computed transposed, so that P and dS
// are first operands, and never leave registers.
//
// The step gives what hopper/gradient.cuh asks for, and:
//   sharers()                                     how many neighbouring batches have the same keys
//   WANTS_K, Dk, dk(), WANTS_V, Dv, dv()          the epilogues
#pragma once
#include "hopper/gradient.cuh"

template <class S> struct KeyGradient {
    static constexpr int GROUPS = S::KEYS / 64;
    using KTile = Panels<S::KEYS, S::DEPTH, true>;
    using VTile = Panels<S::KEYS, S::WIDTH, true>;
    using QTile = Panels<S::QUERIES, S::DEPTH, true>;
    using OTile = Panels<S::QUERIES, S::WIDTH, true>;
    static constexpr int OWN_BYTES = KTile::BYTES + VTile::BYTES, SLOT = QTile::BYTES + OTile::BYTES;
    using Own = Ring<0, OWN_BYTES, 1, OWN_BYTES + S::STAGES * SLOT>;
    using Stream = Ring<Own::END, SLOT, S::STAGES, Own::BARRIERS_END>;
    using Scores = GroupSums<S, S::QUERIES>;

    // What the producer's own lanes add to each slot of the stream. Consumers learn all of the range from it.
    struct alignas(16) SlotHeader {
        f32 offset[S::QUERIES], dot[S::QUERIES], max[S::QUERIES], log_sum[S::QUERIES];
        int band_begin[S::QUERIES], band_end[S::QUERIES];
        int batch, first_query, is_plain, is_last;
    };
    static_assert(Stream::BARRIERS_END + S::STAGES * sizeof(SlotHeader) <= S::SHARED_BYTES && S::QUERIES % 32 == 0);

    const S& step;

    static DEVICE SlotHeader& header_of(u32 use) {
        return shared_pointer<SlotHeader>(Stream::BARRIERS_END)[use % S::STAGES];
    }

    DEVICE TileScheduler<S::LONGEST> scheduler() const {
        return {quotient(step.batches(), step.sharers()), tiles_in(step.keys(), S::KEYS)};
    }

    DEVICE void initialise() const {
        Own::initialise(GROUPS);
        Stream::initialise(GROUPS, 1 + 32);
    }

    // The queries that may need some of `keys`.
    DEVICE Reach visitors(int first_batch, Span keys) const {
        if constexpr (!S::SKIPS) return {{0, step.queries()}};
        if constexpr (S::LISTED) return listed_reach<true>(step, first_batch, keys.begin, {});
        // As in `block_reach`, the ends of a run of queries speak for all of it.
        constexpr int RUN = S::RANGED ? 1 : 64;
        Span found = {step.queries(), 0};
        ROLLED for (int batch = first_batch; batch < first_batch + step.sharers(); ++batch) {
#pragma unroll 2
            for (int query = own_lane() * RUN; query < step.queries(); query += 32 * RUN) {
                const int end = least(query + RUN, step.queries());
                const Span needed = Cover()(step.needed(batch, query), step.needed(batch, end - 1));
                if (needed.begin < keys.end && keys.begin < needed.end) found = Cover()(found, Span{query, end});
            }
        }
        found = across_lanes(found, 32, Cover());
        return {{uniform(found.begin), uniform(found.end)}};
    }

    DEVICE void fetch_queries(u32 use, int batch, int first_query, Span keys, bool is_last) const {
        Stream::fill(use, [&](int slot, Barrier barrier) {
            QTile{slot}.fill(step, typename S::Q{}, barrier, batch, first_query, 0);
            const OTile outputs{slot + QTile::BYTES};
            if constexpr (S::VALUES) outputs.fill(step, typename S::O{}, barrier, batch, first_query, 0);
        });
        SlotHeader& header = header_of(use);
        bool is_plain = true;
#pragma unroll 2
        for (int at = own_lane(); at < S::QUERIES + own_lane(); at += 32) {
            const QueryStats stats = QueryStats::of(step, batch, first_query + at);
            is_plain &= stats.is_moderate() && stats.band.holds(keys);
            header.offset[at] = stats.offset(), header.dot[at] = stats.dot;
            header.max[at] = stats.max, header.log_sum[at] = stats.log_sum;
            header.band_begin[at] = stats.band.begin, header.band_end[at] = stats.band.end;
        }
        is_plain = __all_sync(WHOLE_WARP, is_plain);
        if (own_lane() == 0) {
            header.batch = batch, header.first_query = first_query;
            header.is_plain = is_plain, header.is_last = is_last;
        }
        Stream::full(use).arrive_if(true);
    }

    DEVICE void produce() const {
        u32 use = 0;
        scheduler().each([&](int wave, int shared_batch, int key_tile) {
            const int first_batch = shared_batch * step.sharers();
            const Span keys = {key_tile * S::KEYS, (key_tile + 1) * S::KEYS};
            const TileRange<S::LISTED, S::QUERIES> range(visitors(first_batch, keys));
            ROLLED for (int sharer = 0; sharer < step.sharers(); ++sharer) {
                ROLLED for (int tile = 0; tile < range.count; ++tile) {
                    const bool is_last = sharer == step.sharers() - 1 && tile == range.count - 1;
                    fetch_queries(use++, first_batch + sharer, range.start(tile), keys, is_last);
                    if (sharer > 0 || tile > 0) continue;
                    Own::fill(wave, [&](int slot, Barrier barrier) {
                        KTile{slot}.fill(step, typename S::K{}, barrier, first_batch, keys.begin, 0);
                        const VTile values{slot + KTile::BYTES};
                        if constexpr (S::VALUES) values.fill(step, typename S::V{}, barrier, first_batch, keys.begin, 0);
                    });
                }
            }
        });
    }

    // Rounds P times its dropout into `kept`, and leaves the derivative of P in `scores`. With dropout, `gradients`
    // must have landed, and takes the factor too, so that it is drawn only once.
    template <bool PLAIN>
    DEVICE void weigh(Scores& scores, Scores& gradients, Fragments<S::QUERIES>& kept, const SlotHeader& header,
                      int first_key) const {
        const int batch = header.batch, first_query = header.first_query;
        Scores weights;
        scores.each([&](f32& score, int i, int j) {
            const int at = Scores::column(j), query = first_query + at, key = first_key + Scores::row(i);
            const QueryStats stats = {header.max[at], header.log_sum[at], 0,
                                      {header.band_begin[at], header.band_end[at]}};
            const Weight weight = PLAIN ? Weight::fast(step, batch, query, key, score, header.offset[at])
                                        : Weight::general(step, batch, query, key, score, stats);
            const f32 dropout = dropout_or_one(step, batch, query, key);
            if constexpr (S::DROPS && S::WANTS_K) gradients.value[i][j] *= dropout;
            weights.value[i][j] = weight.plain * dropout;
            score = weight.sloped;
        });
        weights.round_into(kept);
    }

    DEVICE void consume(int group) const {
        u32 use = 0;
        scheduler().each([&](int wave, int shared_batch, int key_tile) {
            const int first_key = key_tile * S::KEYS + 64 * group;
            auto dk = GroupSums<S, QTile::COUNT * QTile::WIDE>::zeros();
            auto dv = GroupSums<S, greatest(OTile::COUNT * OTile::WIDE, 8)>::zeros();
            dk.pin();
            dv.pin();
            Own::await(wave);
            ROLLED for (bool begun = false, ended = false; !ended; begun = true, ++use) {
                const QTile queries{Stream::slot(use)};
                const OTile outputs{queries.start + QTile::BYTES};
                const SlotHeader& header = header_of(use);
                Scores scores, gradients;
                scores.pin();
                if constexpr (S::VALUES) gradients.pin();
                Stream::await(use);
                begin_products();
                scores.multiply(KTile{0}, 64 * group, queries, false);
                commit_products();
                if constexpr (S::VALUES) {
                    if constexpr (S::WANTS_K) gradients.multiply(VTile{KTile::BYTES}, 64 * group, outputs, false);
                    commit_products();
                }
                ended = uniform(header.is_last);
                const bool is_plain = uniform(header.is_plain);

                await_products<S::VALUES && !S::DROPS>();
                scores.pin();
                if constexpr (S::DROPS) gradients.pin();
                Fragments<S::QUERIES> kept, sloped;
                if (is_plain) weigh<true>(scores, gradients, kept, header, first_key);
                else weigh<false>(scores, gradients, kept, header, first_key);
                if constexpr (S::VALUES) {
                    kept.pin();
                    await_products<0>();
                    gradients.pin();
                }
                Own::release(wave, ended);
                if constexpr (S::WANTS_V) {
                    begin_products();
                    dv.multiply(kept, outputs.transposed(), begun);
                    commit_products();
                }
                if constexpr (S::WANTS_K) {
                    scores.each([&](f32& score, int i, int j) {
                        if constexpr (S::VALUES) {
                            score = product_gradient<S>(score, gradients.value[i][j] - header.dot[Scores::column(j)]);
                        }
                    });
                    scores.round_into(sloped);
                    sloped.pin();
                    begin_products();
                    dk.multiply(sloped, queries.transposed(), begun);
                    commit_products();
                }
                await_products<0>();
                dk.pin();
                dv.pin();
                if constexpr (S::VALUES) kept.pin();
                sloped.pin();
                // The release speaks for every lane's reads of the header.
                __syncwarp();
                Stream::release(use);
            }
            const int batch = shared_batch * step.sharers();
            if constexpr (S::WANTS_V) {
                drain<typename S::Dv>(step, dv, batch, first_key, 0, step.keys(), step.width());
            }
            if constexpr (S::WANTS_K) {
                dk.each([&](f32& sum, int, int) { sum *= step.gain(); });
                drain<typename S::Dk>(step, dk, batch, first_key, 0, step.keys(), step.depth());
            }
        });
    }
};

template <class S> DEVICE void hopper_key_gradient(const S& step) {
    specialise<KeyGradient<S>::GROUPS, 40>(KeyGradient<S>{step});
}
