// Takes a block's sums through shared memory to the step's epilogue.
//
// In registers a lane has two neighbouring sums at most. From shared memory it can take a whole run along whichever
// side the results are contiguous on, so the epilogue's loads and stores are wide and coalesced, and its code is
// one short loop instead of a copy for each register.
#pragma once
#include "func.cuh"
#include "tile.cuh"

// How generated code describes an epilogue, which the step runs as
//
//   void finish(batch, row, column, Pack<T, RUN> sums)
//
// The runs lie along the rows or the columns. AT_ONCE of them are unrolled, so that their loads overlap.
template <bool ALONG_ROWS_, int RUN_, int AT_ONCE_> struct Epilogue {
    static constexpr bool ALONG_ROWS = ALONG_ROWS_;
    static constexpr int RUN = RUN_, AT_ONCE = AT_ONCE_;
};

// ROWS x COLUMNS sums at the start of shared memory, in PARTS that are still to be added up.
template <class T, int ROWS, int COLUMNS, int PARTS, class Shape> struct Staging {
    static constexpr bool ALONG_ROWS = Shape::ALONG_ROWS;
    static constexpr int LINES = ALONG_ROWS ? COLUMNS : ROWS, LENGTH = ALONG_ROWS ? ROWS : COLUMNS;
    // The padding spreads what a warp writes at once over all the banks.
    static constexpr int PITCH = LENGTH + (ALONG_ROWS ? 4 : 8), BYTES = PARTS * LINES * PITCH * sizeof(T);
    static constexpr int RUN = Shape::RUN, RUNS = LENGTH / RUN;

    static DEVICE T* at(int part, int line, int position) {
        return shared_pointer<T>(((part * LINES + line) * PITCH + position) * int(sizeof(T)));
    }

    template <class Sums> static DEVICE void put(const Sums& sums, int part, int first_row, int first_column) {
        UNROLL for (int i = 0; i < Sums::OWN_ROWS; ++i) {
            EACH(Sums::OWN_COLUMNS) {
                const int row = first_row + Sums::row(i), column = first_column + Sums::column(e);
                *(ALONG_ROWS ? at(part, column, row) : at(part, row, column)) = sums.value[i][e];
            }
        }
    }

    // Runs the epilogue on those of the sums that lie within `rows` x `columns`.
    template <int THREADS, class Step>
    static DEVICE void drain(const Step& step, int batch, int first_row, int first_column, int rows, int columns) {
        const auto finish = [&](u32 run, bool checked) {
            const int line = run / RUNS, position = run % RUNS * RUN;
            const int row = first_row + (ALONG_ROWS ? position : line);
            const int column = first_column + (ALONG_ROWS ? line : position);
            if (checked && (row >= rows || column >= columns)) return;
            auto sums = load<T, RUN>(at(0, line, position));
            UNROLL for (int part = 1; part < PARTS; ++part) {
                const auto more = load<T, RUN>(at(part, line, position));
                EACH(RUN) sums[e] = op::add(sums[e], more[e]);
            }
            step.finish(batch, row, column, sums);
        };
        constexpr int ALL = LINES * RUNS, AT_ONCE = Shape::AT_ONCE;
        if constexpr (AT_ONCE > 1 && ALL % (AT_ONCE * THREADS) == 0) {
            // With no branch between them, all the loads can start before the first is used.
            if (first_row + ROWS <= rows && first_column + COLUMNS <= columns) {
                ROLLED for (int run = 0; run < ALL; run += AT_ONCE * THREADS) {
                    EACH(AT_ONCE) finish(run + e * THREADS + threadIdx.x, false);
                }
                return;
            }
        }
        ROLLED for (u32 run = threadIdx.x; run < ALL; run += THREADS) finish(run, true);
    }
};
