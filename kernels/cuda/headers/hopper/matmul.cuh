// The matrix product on Hopper, for plain, batched and per-head products of 16-bit operands. A block stays on its
// multiprocessor and takes tile after tile, so the next one's operands arrive during this one's epilogue.
//
// The step gives:
//   Math, A, B, Finish                            see hopper/wgmma.cuh and epilogue.cuh
//   ROWS, COLUMNS, STAGES, GROUPS                 a tile, the slots in the ring, and the consumer warpgroups
//   ALTERNATE                                     whether groups take whole tiles in turn, or share each one's rows
//   RESIDENT                                      if not 0, the slices of depth in B, which is then read only once
//   batches(), rows(), columns(), depth()         the product's extents
#pragma once
#include "gemm.cuh"
#include "hopper/drain.cuh"

template <class S> struct HopperProduct {
    static constexpr int DEPTH = 64, SHARERS = S::ALTERNATE ? 1 : S::GROUPS, GROUP_ROWS = S::ROWS / SHARERS;
    using ATile = Panels<S::ROWS, DEPTH, S::A::DEPTH_MAJOR>;
    using BTile = Panels<S::COLUMNS, DEPTH, S::B::DEPTH_MAJOR>;
    static constexpr int SLOT = ATile::BYTES + (S::RESIDENT ? 0 : BTile::BYTES), KEPT = S::RESIDENT * BTile::BYTES;
    using Stream = Ring<KEPT, SLOT, S::STAGES, KEPT + S::STAGES * SLOT>;
    using Kept = Ring<0, KEPT, 1, Stream::BARRIERS_END>;
    static_assert(Kept::BARRIERS_END <= S::SHARED_BYTES);

    const S& step;
    // The block takes the tiles from `first` to before `end`, `stride` apart.
    int first = blockIdx.x, stride = gridDim.x, end;
    // With a resident B, the batch and columns that all of them share. Neighbouring blocks take the same rows of
    // neighbouring heads, so that together they pass through memory in order.
    Place strip = {};

    DEVICE explicit HopperProduct(const S& step) : step(step), end(tiles_in(step.rows(), S::ROWS)) {
        const int across = tiles_in(step.columns(), S::COLUMNS);
        if constexpr (S::RESIDENT > 0) {
            strip.column = take_digit(first, across) * S::COLUMNS;
            strip.batch = take_digit(first, step.batches());
            stride = quotient(stride, across * step.batches());
        } else {
            end *= across * step.batches();
        }
    }

    DEVICE Place place_of(int tile) const {
        if constexpr (S::RESIDENT > 0) return {strip.batch, tile * S::ROWS, strip.column};
        else return own_place<S::ROWS, S::COLUMNS>(step.rows(), step.columns(), tile);
    }

    DEVICE int slices() const { return tiles_in(step.depth(), DEPTH); }

    DEVICE void initialise() const {
        Stream::initialise(SHARERS);
        Kept::initialise(S::GROUPS);
    }

    DEVICE void produce() const {
        const auto fetch_b = [&](int to, Barrier barrier, Place place, int slice) {
            BTile{to}.fill(step, typename S::B{}, barrier, place.batch, place.column, slice * DEPTH);
        };
        if constexpr (S::RESIDENT > 0) {
            Kept::fill(0, [&](int slot, Barrier barrier) {
                EACH(S::RESIDENT) fetch_b(slot + e * BTile::BYTES, barrier, strip, e);
            });
        }
        u32 use = 0;
        ROLLED for (int tile = first; tile < end; tile += stride) {
            const Place place = place_of(tile);
            ROLLED for (int slice = 0; slice < slices(); ++slice) {
                Stream::fill(use++, [&](int slot, Barrier barrier) {
                    ATile{slot}.fill(step, typename S::A{}, barrier, place.batch, place.row, slice * DEPTH);
                    if constexpr (S::RESIDENT == 0) fetch_b(slot + ATile::BYTES, barrier, place, slice);
                });
            }
        }
    }

    DEVICE void consume(int group) const {
        constexpr int TAKERS = S::GROUPS / SHARERS, BANDS = GROUP_ROWS / 64;
        const int taker = S::ALTERNATE ? group : 0, first_row = S::ALTERNATE ? 0 : group * GROUP_ROWS;
        // Turns also keep a group from waiting on a slot more than a phase ahead.
        const Turns<TAKERS> turns{taker};
        if constexpr (S::RESIDENT > 0) Kept::await(0);
        u32 use = taker * slices();
        GroupSums<S, S::COLUMNS> sums[BANDS];
        EACH(BANDS) sums[e] = GroupSums<S, S::COLUMNS>::zeros();
        ROLLED for (int tile = first + taker * stride; tile < end; tile += TAKERS * stride) {
            if (tile != first) turns.take();
            EACH(BANDS) sums[e].pin();
            ROLLED for (int slice = 0; slice < slices(); ++slice, ++use) {
                const ATile a{Stream::slot(use)};
                const BTile b{S::RESIDENT ? slice * BTile::BYTES : a.start + ATile::BYTES};
                Stream::await(use);
                begin_products();
                EACH(BANDS) sums[e].multiply(a, first_row + 64 * e, b, slice > 0);
                commit_products();
                await_products<1>();
                Stream::release(use - 1, slice > 0);
            }
            if (tile + stride < end) turns.pass();
            await_products<0>();
            EACH(BANDS) sums[e].pin();
            Stream::release(use - 1);
            use += (TAKERS - 1) * slices();

            const Place place = place_of(tile);
            EACH(BANDS) {
                drain<S::Finish::RUN>(sums[e], place.row + first_row + 64 * e, place.column, step.rows(), step.columns(),
                                      [&](int row, int column, auto run) { step.finish(place.batch, row, column, run); });
            }
        }
    }
};

template <class S> DEVICE void hopper_product(const S& step) { specialise<S::GROUPS, 40>(HopperProduct<S>(step)); }
