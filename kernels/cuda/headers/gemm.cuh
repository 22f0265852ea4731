// The tiled matrix product, for every type. Its operands are reached only through the step's address functions, so
// it serves plain, batched, per-head and grouped products and implicit convolutions alike.
//
// The step gives:
//   Math, A, B, Finish                            see product.cuh, tile.cuh, encoded.cuh and epilogue.cuh
//   ROWS, COLUMNS, DEPTH, STAGES                  a block's tile, and how many are in flight
//   ROW_WARPS, COLUMN_WARPS                       how the warps divide it
//   SPLITS                                        whether `splits` blocks may share a tile's depth: see arrival.cuh
//   GROUPED, rows(), columns(), depth()           see place.cuh
//
// A paired product also gives `Paired`, a second B with a tile and warps of its own.
#pragma once
#include "encoded.cuh"
#include "epilogue.cuh"
#include "place.cuh"

// A block's tile, and the slices of its depth from `begin` to before `end`.
template <class S> struct Share {
    int tile, split = 0, begin = 0, end;
    Place place;

    DEVICE explicit Share(const S& step) {
        // Volatile, so that a share which is worked out again holds no register meanwhile.
        asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(tile));
        int tiles = gridDim.x;
        if constexpr (S::SPLITS) {
            split = tile;
            tile = take_digit(split, tiles = quotient(tiles, step.splits));
        }
        place = own_place<S::ROWS, S::COLUMNS>(step, tile, tiles);
        end = tiles_in(place.end_depth - place.first_depth, S::DEPTH);
        if constexpr (S::SPLITS) {
            const int slices = tiles_in(end, step.splits);
            begin = split * slices;
            end = least(begin + slices, end);
        }
    }
};

template <class S> DEVICE void tiled_product(const S& step) {
    using T = typename S::Math::Element;
    using ATile = Tile<T, S::ROWS, S::DEPTH, S::A::DEPTH_MAJOR>;
    using BTile = typename S::B::template Tiled<T, S::COLUMNS, S::DEPTH>;
    constexpr int WARP_ROWS = S::ROWS / S::ROW_WARPS, WARP_COLUMNS = S::COLUMNS / S::COLUMN_WARPS;
    constexpr int SIDES = S::Finish::SIDES, THREADS = 32 * S::ROW_WARPS * S::COLUMN_WARPS * SIDES;
    using Sums = WarpProduct<typename S::Math, ATile, BTile, WARP_ROWS, WARP_COLUMNS>;
    using Results = Staging<typename S::Math::Sum, S::ROWS, S::COLUMNS, 1, typename S::Finish>;
    constexpr int STEPS = S::DEPTH / Sums::STEP, STAGE_BYTES = ATile::BYTES + SIDES * BTile::BYTES;
    static_assert(S::SHARED_BYTES >= greatest(S::STAGES * STAGE_BYTES, Results::BYTES));

    const Share<S> share(step);
    const Place place = share.place;
    // The grid has room for the most tiles that the groups could take.
    if (S::GROUPED == Grouped::ROWS && place.row >= place.end_row) return;
    const auto& operands = operands_at(step, place);
    int warp = threadIdx.x / 32 % (THREADS / 32);
    const int row = take_digit(warp, S::ROW_WARPS) * WARP_ROWS;
    const int column = take_digit(warp, S::COLUMN_WARPS) * WARP_COLUMNS;
    const int side = warp;

    const auto b_tile = [](int stage, int side) { return BTile{stage + ATile::BYTES + side * BTile::BYTES}; };
    const auto fetch = [&](int slice, int stage) {
        // Past the end an asynchronous copy fills a stage that is never used, which costs less than a branch in the
        // main loop. The first stage is read even if a group has no depth.
        const bool is_read = slice < share.end || (S::GROUPED != Grouped::NONE && slice == share.begin);
        if (is_read || (S::A::template COPIES_ASYNC<T> && S::B::template COPIES_ASYNC<T>)) {
            const int depth = place.first_depth + slice * S::DEPTH;
            fill<THREADS>(ATile{stage}, operands, typename S::A{}, place.batch, place.row, depth);
            fill<THREADS>(b_tile(stage, 0), operands, typename S::B{}, place.batch, place.column, depth);
            if constexpr (SIDES == 2) {
                fill<THREADS>(b_tile(stage, 1), operands, typename S::Paired{}, place.batch, place.column, depth);
            }
        }
        commit_copies();
    };
    const auto read = [&](int stage, int depth) {
        return Sums::load(ATile{stage}, row, b_tile(stage, side), column, depth);
    };

    ROLLED for (int n = 0; n < S::STAGES - 1; ++n) fetch(share.begin + n, n * STAGE_BYTES);
    await_copies<S::STAGES - 2>();

    // Fragments are read one step ahead, across the barrier too. So the stage before this one was last read before
    // the latest barrier, and is free to fill.
    Sums sums;
    int stage = 0, vacant = (S::STAGES - 1) * STAGE_BYTES;
    auto fragments = read(stage, 0);
    ROLLED for (int slice = share.begin; slice < share.end; ++slice) {
        fetch(slice + S::STAGES - 1, vacant);
        UNROLL for (int next = 1; next <= STEPS; ++next) {
            if (next == STEPS) {
                await_copies<S::STAGES - 2>();
                vacant = stage;
                if (slice + 1 < share.end) stage = stage == (S::STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
            }
            const auto ahead = read(stage, next % STEPS * Sums::STEP);
            sums.add(fragments);
            fragments = ahead;
        }
    }

    await_copies<0>();
    const Share<S> own(step);
    if constexpr (S::SPLITS) {
        using Sum = typename S::Math::Sum;
        const auto sum = [&](int n) -> Sum& { return sums.value[n / Sums::OWN_COLUMNS][n % Sums::OWN_COLUMNS]; };
        if (!add_splits<WholeBlock, Sum, Sums::OWN_ROWS * Sums::OWN_COLUMNS>(step, own.tile, own.split, sum)) return;
    }
    Results::put(sums, side, row, column);
    __syncthreads();
    Results::template drain<THREADS>(step, own.place.batch, own.place.row, own.place.column, own.place.end_row,
                                     step.columns());
}
