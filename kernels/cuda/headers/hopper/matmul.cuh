// The matrix product on Hopper, for plain, batched, per-head and grouped products of 16-bit operands. A block stays on
// its multiprocessor and takes tile after tile, so the next one's operands arrive during this one's epilogue.
//
// The step gives:
//   Math, A, B, Finish                            see hopper/wgmma.cuh and epilogue.cuh
//   ROWS, COLUMNS, STAGES, GROUPS                 a tile, the slots in the ring, and the consumer warpgroups
//   ALTERNATE                                     whether groups take whole tiles in turn, or share each one's rows
//   RESIDENT                                      if not 0, the slices of depth in B, which is then read only once
//   SPLITS                                        whether `splits` blocks may share a tile's depth: see arrival.cuh
//   B_IS_WEIGHT                                   whether B may be fetched before the launch ahead has ended
//   PERIOD, HAS_PAIRED_MAP                        see below
//   batches(), rows(), columns(), depth()         the product's extents
//   GROUPED                                       see place.cuh; only the rows may be, and B is then never fetched ahead
//
// A paired product is one wide product, whose COLUMNS come from its two sides in turn, PERIOD at a time. Either memory
// holds them so, as it does the halves of rotary heads, and B covers both; or `Paired` has a tensor map of its own, and
// fills the second half of B's tile.
#pragma once
#include "gemm.cuh"
#include "hopper/drain.cuh"

template <class S> struct HopperProduct {
    static constexpr int DEPTH = 64, SHARERS = S::ALTERNATE ? 1 : S::GROUPS, GROUP_ROWS = S::ROWS / SHARERS;
    using ATile = Panels<S::ROWS, DEPTH, S::A::DEPTH_MAJOR>;
    using BTile = Panels<S::COLUMNS, DEPTH, S::B::DEPTH_MAJOR>;
    // The product's columns in a tile.
    static constexpr int SIDES = S::Finish::SIDES, WIDTH = S::COLUMNS / SIDES;
    static constexpr int SLOT = ATile::BYTES + (S::RESIDENT ? 0 : BTile::BYTES), KEPT = S::RESIDENT * BTile::BYTES;
    using Stream = Ring<KEPT, SLOT, S::STAGES, KEPT + S::STAGES * SLOT>;
    using Kept = Ring<0, KEPT, 1, Stream::BARRIERS_END>;
    static_assert(Kept::BARRIERS_END <= S::SHARED_BYTES);

    const S& step;
    // The block takes the tiles from `first` to before `end`, `stride` apart. Each share of the depth counts as one.
    int first = blockIdx.x, stride = gridDim.x, end;
    // With a resident B, the batch and columns that all of them share. Neighbouring blocks take the same rows of
    // neighbouring heads, so that together they pass through memory in order.
    Place strip = {};

    DEVICE explicit HopperProduct(const S& step) : step(step), end(tiles_in(step.rows(), S::ROWS)) {
        const int across = tiles_in(step.columns(), WIDTH);
        if constexpr (S::RESIDENT > 0) {
            strip.column = take_digit(first, across) * WIDTH;
            strip.batch = take_digit(first, step.batches());
            stride = quotient(stride, across * step.batches());
        } else {
            end *= across * step.batches() * splits();
        }
    }

    // Groups decide how many tiles there are. The whole warp must call it, once the launch ahead has ended.
    DEVICE int end_tile() const {
        if constexpr (S::GROUPED == Grouped::NONE) return end;
        else return RowTiles<S::ROWS>(step, 0).count * tiles_in(step.columns(), WIDTH) * splits();
    }

    DEVICE int splits() const {
        if constexpr (S::SPLITS) return step.splits;
        else return 1;
    }

    // Every share has this many, so the last may run past the depth, where TMA gives zeros.
    DEVICE int slices() const { return tiles_in(tiles_in(step.depth(), DEPTH), splits()); }

    DEVICE int split_of(int tile) const { return modulo(tile, splits()); }
    DEVICE int depth_of(int tile, int slice) const { return (split_of(tile) * slices() + slice) * DEPTH; }

    DEVICE Place place_of(int tile, int end) const {
        if constexpr (S::RESIDENT > 0) return place_at<S::ROWS>(step, strip.batch, tile, strip.column);
        else return own_place<S::ROWS, WIDTH>(step, quotient(tile, splits()), quotient(end, splits()));
    }

    DEVICE void initialise() const {
        Stream::initialise(SHARERS);
        Kept::initialise(S::GROUPS);
    }

    DEVICE void fetch_b(int to, Barrier barrier, Place place, int depth) const {
        if constexpr (S::HAS_PAIRED_MAP) {
            using Half = Panels<WIDTH, DEPTH, BTile::DEPTH_MAJOR>;
            Half{to}.fill(step, typename S::B{}, barrier, place.batch, place.column, depth);
            Half{to + Half::BYTES}.fill(step, typename S::Paired{}, barrier, place.batch, place.column, depth);
        } else {
            BTile{to}.fill(step, typename S::B{}, barrier, place.batch, SIDES * place.column, depth);
        }
    }

    // The first uses of the ring, whose B is fetched ahead of their A.
    DEVICE int early_uses() const { return S::B_IS_WEIGHT && S::RESIDENT == 0 ? least(S::STAGES, slices()) : 0; }

    // Starts the copies of B that need no slot to be vacated.
    DEVICE void fetch_ahead() const {
        if constexpr (S::RESIDENT > 0) {
            Kept::fill(0, [&](int slot, Barrier barrier) {
                EACH(S::RESIDENT) fetch_b(slot + e * BTile::BYTES, barrier, strip, e * DEPTH);
            });
        }
        const Place place = place_of(first, end);
        ROLLED for (int use = 0; use < early_uses(); ++use) {
            Stream::fill(use, [&](int slot, Barrier barrier) {
                fetch_b(slot + ATile::BYTES, barrier, place, depth_of(first, use));
            });
        }
    }

    DEVICE void produce() const {
        if constexpr (!S::B_IS_WEIGHT && S::RESIDENT > 0) fetch_ahead();
        const int end = end_tile();
        u32 use = 0;
        ROLLED for (int tile = first; tile < end; tile += stride) {
            const Place place = place_of(tile, end);
            // Rows in no group are fetched from past the depth, where TMA gives zeros and reads no memory.
            const bool has_terms = S::GROUPED == Grouped::NONE || place.end_depth > 0;
            const int first_depth = has_terms ? depth_of(tile, 0) : tiles_in(step.depth(), DEPTH) * DEPTH;
            ROLLED for (int slice = 0; slice < slices(); ++slice, ++use) {
                const int depth = first_depth + slice * DEPTH;
                const auto fetch_a = [&](int slot, Barrier barrier) {
                    ATile{slot}.fill(step, typename S::A{}, barrier, place.batch, place.row, depth);
                };
                if (use < early_uses()) {
                    if (elected()) fetch_a(Stream::slot(use), Stream::full(use));
                    __syncwarp();
                    continue;
                }
                Stream::fill(use, [&](int slot, Barrier barrier) {
                    fetch_a(slot, barrier);
                    if constexpr (S::RESIDENT == 0) fetch_b(slot + ATile::BYTES, barrier, place, depth);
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
        const int end = end_tile();
        u32 use = taker * slices();
        ROLLED for (int tile = first + taker * stride; tile < end; tile += TAKERS * stride) {
            // Sums that went on to the next tile would hold their registers all through the epilogue.
            GroupSums<S, S::COLUMNS> sums[BANDS];
            EACH(BANDS) sums[e] = GroupSums<S, S::COLUMNS>::zeros();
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

            if constexpr (S::SPLITS) {
                // A warp meets the warps with the same rows in other blocks. Its sums go in their registers' order.
                constexpr int WARPS = 4 * SHARERS, IN_A_BAND = S::COLUMNS / 2;
                const int slot = quotient(tile, splits()) * WARPS + threadIdx.x / 32 % WARPS;
                const auto sum = [&](int n) -> f32& {
                    return sums[n / IN_A_BAND].value[n / 2 % 2][n % IN_A_BAND / 4 * 2 + n % 2];
                };
                if (!add_splits<WholeWarp, f32, BANDS * IN_A_BAND>(step, slot, split_of(tile), sum)) continue;
            }
            const Place place = place_of(tile, end);
            EACH(BANDS) {
                drain<typename S::Finish, S::PERIOD>(step, sums[e], place.batch, place.row + first_row + 64 * e,
                                                     place.column, place.end_row, step.columns());
            }
        }
    }
};

template <class S> DEVICE void hopper_product(const S& step) {
    const HopperProduct<S> product(step);
    specialise<S::GROUPS, 40>(product, [&] {
        if constexpr (S::B_IS_WEIGHT) product.fetch_ahead();
    });
}
