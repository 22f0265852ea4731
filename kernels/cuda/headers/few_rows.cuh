// A product with 16 rows at most, whose time goes in reading B. A block takes a strip of columns and streams it through
// a ring in shared memory, once. Its warps share the depth, and so do several blocks if the strips are few.
//
// The ring is filled while the launch ahead still runs. So memory stays busy between two launches, and a small weight
// has arrived whole by the time that A is ready.
//
// The step gives:
//   Math, A, B, Finish                            see product.cuh, tile.cuh, encoded.cuh and epilogue.cuh
//   ROWS, COLUMNS, DEPTH, STAGES                  a block's tile, and the slots in its ring
//   COLUMN_WARPS, DEPTH_WARPS                     how the warps divide the tile
//   FETCHES_EARLY                                 whether B is to be read before the launch ahead has ended
//   SPLITS                                        whether `splits` blocks share the depth: see arrival.cuh
//   HAS_TAIL                                      whether the last block may `run_tail()`: see row/tail.rs
//   GROUPED, rows(), columns(), depth()           see place.cuh; only the rows may be grouped
//
// A paired product also gives `Paired`, a second B with the same kind of tile.
#pragma once
#include "arrival.cuh"
#include "dependent_launch.cuh"
#include "epilogue.cuh"
#include "narrow_product.cuh"
#include "place.cuh"

template <class S> struct FewRows {
    using Sum = typename S::Math::Sum;
    static constexpr int SIDES = S::Finish::SIDES, THREADS = 32 * S::COLUMN_WARPS * S::DEPTH_WARPS;
    static constexpr int WARP_COLUMNS = S::COLUMNS / S::COLUMN_WARPS, WARP_DEPTH = S::DEPTH / S::DEPTH_WARPS;

    // Each operand is held as it is stored, so that its copies are asynchronous whatever the math.
    template <class From, int OUTER>
    using TileOf = typename From::template Tiled<typename From::Stored, OUTER, S::DEPTH>;
    using ATile = TileOf<typename S::A, S::ROWS>;
    using BTile = TileOf<typename S::B, S::COLUMNS>;
    using Sums = NarrowProduct<typename S::Math, ATile, BTile, S::ROWS, WARP_COLUMNS>;
    static constexpr int A_AT = SIDES * BTile::BYTES, STAGE_BYTES = A_AT + ATile::BYTES;
    static_assert(WARP_DEPTH % Sums::STEP == 0);

    // In the end each thread adds up the warps' parts of one run of sums. The parts lie after the staged results.
    using Results = Staging<Sum, S::ROWS, S::COLUMNS, 1, typename S::Finish>;
    static constexpr int SUMS = S::ROWS * SIDES * S::COLUMNS, RUN = greatest(SUMS / THREADS, 4), RUNS = SUMS / RUN;
    using Run = Pack<Sum, RUN>;
    static_assert(S::SHARED_BYTES >= S::STAGES * STAGE_BYTES);
    static_assert(S::SHARED_BYTES >= Results::BYTES + S::DEPTH_WARPS * SUMS * sizeof(Sum));

    const S& step;
    Place place;
    int split = 0, splits = 1;
    // The warp's first column in the tile, and its part of the tile's depth.
    int column, part;
    Sums sums[SIDES];

    DEVICE explicit FewRows(const S& step) : step(step), part(threadIdx.x % THREADS / 32) {
        int batch = blockIdx.x;
        if constexpr (S::SPLITS) split = take_digit(batch, splits = step.splits);
        const int first_column = take_digit(batch, tiles_in(step.columns(), S::COLUMNS)) * S::COLUMNS;
        // Each group that has rows is one tile. A block that is left over has neither rows nor depth.
        constexpr bool IS_GROUPED = S::GROUPED == Grouped::ROWS;
        if constexpr (IS_GROUPED) await_predecessor();
        place = place_at<S::ROWS>(step, batch, IS_GROUPED ? batch : 0, first_column);
        column = take_digit(part, S::COLUMN_WARPS) * WARP_COLUMNS;
    }

    DEVICE int rows() const { return place.end_row - place.row; }

    DEVICE void fetch_weights(int tile, int stage) {
        const int depth = tile * S::DEPTH;
        fill<THREADS>(BTile{stage}, step, typename S::B{}, place.batch, place.column, depth);
        if constexpr (SIDES == 2) {
            fill<THREADS>(BTile{stage + BTile::BYTES}, step, typename S::Paired{}, place.batch, place.column, depth);
        }
    }

    DEVICE void fetch_rows(int tile, int stage) {
        const auto& operands = operands_at(step, place);
        fill<THREADS>(ATile{stage + A_AT}, operands, typename S::A{}, place.batch, place.row, tile * S::DEPTH);
    }

    DEVICE void add(int stage) {
        // A scalar step for several rows is long enough to hide its own loads.
        constexpr int UNROLLED = S::Math::TENSOR_CORES || S::ROWS == 1 ? WARP_DEPTH / Sums::STEP : 1;
#pragma unroll UNROLLED
        for (int depth = 0; depth < WARP_DEPTH; depth += Sums::STEP) {
            EACH(SIDES) {
                const BTile b = {stage + e * BTile::BYTES};
                sums[e].add(ATile{stage + A_AT}, rows(), b, column, part * WARP_DEPTH + depth);
            }
        }
    }

    DEVICE void stream() {
        const i64 tiles = tiles_in(place.end_depth, S::DEPTH);
        const int begin = quotient(split * tiles, splits), end = quotient((split + 1) * tiles, splits);
        if constexpr (S::FETCHES_EARLY) {
            ROLLED for (int n = 0; n < least(S::STAGES, end - begin); ++n) fetch_weights(begin + n, n * STAGE_BYTES);
        }
        await_predecessor();
        ROLLED for (int n = 0; n < S::STAGES; ++n) {
            if (begin + n < end) {
                if constexpr (!S::FETCHES_EARLY) fetch_weights(begin + n, n * STAGE_BYTES);
                fetch_rows(begin + n, n * STAGE_BYTES);
            }
            commit_copies();
        }

        // From the second turn on, the barrier shows that the slot before this one is vacant.
        int stage = 0, vacant = 0;
        ROLLED for (int tile = begin; tile < end; ++tile) {
            await_copies<S::STAGES - 2>();
            if (tile > begin) {
                if (const int ahead = tile + S::STAGES - 1; ahead < end) {
                    fetch_weights(ahead, vacant);
                    fetch_rows(ahead, vacant);
                }
                commit_copies();
            }
            add(stage);
            vacant = stage;
            stage = stage == (S::STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
        }
    }

    static DEVICE void accumulate(Run& total, const Run& more) { EACH(RUN) total[e] = op::add(total[e], more[e]); }

    // The thread's run of the block's sums, which lie by row, side and column.
    DEVICE Run add_warps(bool has_run) const {
        Sum* const parts = shared_pointer<Sum>(Results::BYTES);
        Sum* const own = parts + part * SUMS + column;
        await_copies<0>();
        EACH(SIDES) {
            sums[e].each_sum([&](int row, int column, Sum sum) { own[(row * SIDES + e) * S::COLUMNS + column] = sum; });
        }
        __syncthreads();
        Run total = {};
        if (has_run) EACH(S::DEPTH_WARPS) accumulate(total, load<Sum, RUN>(parts + e * SUMS + RUN * threadIdx.x));
        return total;
    }

    // Adds the runs of the other blocks in the strip, and is true in the one that is left with the whole. Unlike
    // `add_splits`, it moves only the rows that exist, or else a single row's parts would rival its packed weights.
    DEVICE bool add_blocks(Run& total, bool has_run) const {
        const int first = blockIdx.x - split;
        Run* const parts = static_cast<Run*>(step.workspace) + i64(first) * RUNS + threadIdx.x;
        if (has_run) store_part(parts + split * RUNS, total);
        if (!WholeBlock::is_last(step.counters + first, splits)) return false;
        total = {};
        ROLLED for (int n = 0; has_run && n < splits; n += FAN_IN) {
            Run more[FAN_IN];
            EACH(FAN_IN) more[e] = n + e < splits ? load_part(parts + (n + e) * RUNS) : Run{};
            EACH(FAN_IN) accumulate(total, more[e]);
        }
        return true;
    }

    DEVICE void finish() const {
        int row = RUN * threadIdx.x;
        const int column = take_digit(row, S::COLUMNS), side = take_digit(row, SIDES);
        const bool has_run = row < rows();
        Run total = add_warps(has_run);
        if constexpr (S::SPLITS) {
            if (splits > 1 && !add_blocks(total, has_run)) return;
        }
        if (has_run) EACH(RUN) *Results::sum_at(side, row, column + e) = total[e];
        __syncthreads();
        Results::template drain<THREADS>(step, place.batch, place.row, place.column, place.end_row, step.columns());
        if constexpr (S::HAS_TAIL) {
            // The splits have the first counters, and totals the upper half.
            u32* const counter = step.counters + COUNTERS / 2 - 1;
            if (step.runs_tail() && WholeBlock::is_last(counter, quotient(int(gridDim.x), splits))) step.run_tail();
        }
    }
};

template <class S> DEVICE void few_rows_product(const S& step) {
    FewRows<S> product(step);
    product.stream();
    product.finish();
}
