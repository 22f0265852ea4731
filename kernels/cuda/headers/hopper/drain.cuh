// Takes a warpgroup's sums to an epilogue without shared memory, which the producer is filling for the next tile.
//
// A lane holds pairs of neighbours. The lanes of a quad trade them until each has whole runs, so that a quad's
// store covers 64 contiguous bytes.
#pragma once
#include "epilogue.cuh"
#include "hopper/wgmma.cuh"

// Transposes each PAIRS x PAIRS block of pairs between a lane's registers and its neighbours.
template <int PAIRS, int COUNT> DEVICE void trade_pairs(f32 (&values)[COUNT]) {
    UNROLL for (int distance = 1; distance < PAIRS; distance *= 2) {
        const bool upper = lane_in_quad() & distance;
        EACH(COUNT) {
            if (e / 2 & distance) continue;
            const f32 low = values[e], high = values[e + 2 * distance];
            const f32 received = __shfl_xor_sync(WHOLE_WARP, upper ? low : high, distance);
            values[e] = upper ? received : low;
            values[e + 2 * distance] = upper ? high : received;
        }
    }
}

// Calls `finish(row, column, run)` on those of the sums that lie within `rows` x `columns`, and reorders them.
template <int RUN, class Sums, class Finish>
DEVICE void drain(Sums& sums, int first_row, int first_column, int rows, int columns, Finish finish) {
    constexpr int PAIRS = greatest(RUN / 2, 1);
    const int own_column = lane_in_quad() % PAIRS * 8 + lane_in_quad() / PAIRS * 2 * PAIRS;
    // Where this is known when compiling, no branch comes between a row's loads.
    const bool whole = columns % Sums::COLUMNS == 0;
    UNROLL for (int i = 0; i < 2; ++i) {
        trade_pairs<PAIRS>(sums.value[i]);
        const int row = first_row + Sums::row(i);
        if (row >= rows) continue;
        UNROLL for (int j = 0; j < Sums::OWN_COLUMNS; j += RUN) {
            const int column = first_column + own_column + j / 2 * 8 + j % 2;
            Pack<f32, RUN> run;
            EACH(RUN) run[e] = sums.value[i][j + e];
            if (whole || column < columns) finish(row, column, run);
        }
    }
    __syncwarp();
}
